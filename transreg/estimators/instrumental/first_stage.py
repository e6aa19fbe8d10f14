"""The first stage: the regression of each endogenous column, and of the response, on all the instruments.

The instruments are the exogenous columns and the excluded instruments. As in `AER::ivreg`, a column of the structural
design is exogenous if the instruments include a column of the same name.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from transreg.columns import Codes, Floats
from transreg.formula.terms import expand_first_stage
from transreg.linalg.householder import compute_r_factor
from transreg.linalg.r_factor import Centring, RFactor
from transreg.matrix.centring import CentredDesign, ColumnWriter
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.solvers.least_squares import RowCounts, WorkingResponse, compute_centred_response, factorize_design


@dataclass(frozen=True)
class FrameConverter:
    """Converts the frames of one design to those of another with the same rows, by reordering their variables."""

    variable_indices: tuple[int, ...]
    required_indices: tuple[int, ...]

    @classmethod
    def from_designs(cls, source: Design, target: Design) -> FrameConverter:
        indices = {variable: index for index, variable in enumerate((*source.variables, *source.required))}
        return cls(*(tuple(indices[variable] for variable in group) for group in (target.variables, target.required)))

    def __call__(self, frame: ModelFrame) -> ModelFrame:
        arrays = (*frame.values, *frame.required_values)
        return replace(
            frame,
            values=tuple(arrays[index] for index in self.variable_indices),
            required_values=tuple(arrays[index] for index in self.required_indices),
        )


class FirstStage(NamedTuple):
    """`r_factor` is that of [Z, y, X_e], for the instruments Z of `basis` and the endogenous columns X_e.

    `structural_columns` has the index in it of each column of the structural design.
    """

    basis: CentredDesign
    r_factor: RFactor
    structural_columns: Codes
    counts: RowCounts

    @property
    def is_endogenous(self) -> np.ndarray:
        """For each structural column, whether it is endogenous."""
        return self.structural_columns >= self.r_factor.width

    @property
    def is_excluded(self) -> np.ndarray:
        """For each instrument, whether it is absent from the structural design."""
        return ~np.isin(np.arange(self.r_factor.width), self.structural_columns)

    def combine_responses(self, weights: Floats) -> RFactor:
        """Return the R factor of Z and the single response [y, X_e] @ `weights`."""
        full, width = self.r_factor, self.r_factor.width
        r = compute_r_factor(np.column_stack([full.r[:, :width], full.r[:, width:] @ weights]))
        absorbed = full.absorbed
        if absorbed is not None:
            absorbed = absorbed._replace(
                means=np.vstack([absorbed.means[:width], weights @ absorbed.means[width:]]),
                noise=np.append(absorbed.noise[:width], np.abs(weights) @ absorbed.noise[width:]),
            )
        rows, forward, backward = full.centring
        centring = Centring(rows, forward[:, : width + 1], backward[:, : width + 1])
        return RFactor(r, width, full.row_count, centring, None, absorbed)


def build_instrument_design(design: Design) -> Design:
    """Return the design of the instruments, given the structural `design`, which requires their variables."""
    terms = expand_first_stage(design.terms)
    by_label = {variable.label: variable for variable in (*design.required, *design.variables)}
    variables = tuple(by_label[label] for label in terms.variable_labels)
    required = tuple(variable for variable in (*design.variables, *design.required) if variable not in variables)
    return replace(design, terms=terms, variables=variables, required=required)


def select_shared_raw_powers(basis: CentredDesign, instrument_design: Design) -> CentredDesign:
    """Return `basis` with only its wholly exogenous series of raw powers, which the instruments share."""
    names = set(instrument_design.names)
    series = (columns for columns in basis.raw_powers if all(basis.design.names[j] in names for j in columns))
    return replace(basis, raw_powers=tuple(series))


def build_response_evaluator(basis: CentredDesign, is_endogenous: np.ndarray) -> Callable[[ModelFrame], Floats]:
    """Return a function from a structural frame to the centred [y, X_e], of shape (1 + endogenous columns, rows)."""
    blocks = [block for block in basis.design.term_blocks if is_endogenous[block.column_slice].any()]
    writer = ColumnWriter(replace(basis, raw_powers=()), blocks)
    selected = np.append(True, is_endogenous[writer.columns])

    def evaluate_responses(frame: ModelFrame) -> Floats:
        columns = np.empty((len(selected), frame.size))
        columns[0] = compute_centred_response(basis, frame)
        writer.write_columns(frame.values, slice(None), columns[1:])
        return columns if selected.all() else columns[selected]

    return evaluate_responses


def fit_first_stage(rows: FittingData, basis: CentredDesign) -> FirstStage:
    """Return the first stage of the structural design `basis`, from one pass over `rows`."""
    design = build_instrument_design(rows.design)
    index_by_name = {name: index for index, name in enumerate(design.names)}
    columns = np.array([index_by_name.get(name, -1) for name in basis.design.names], np.intp)
    is_endogenous = columns < 0
    columns[is_endogenous] = design.width + 1 + np.arange(is_endogenous.sum())
    shift = np.zeros(design.width + 1)
    shift[columns[~is_endogenous]] = basis.shift[:-1][~is_endogenous]
    raw_powers = tuple(tuple(columns[list(series)].tolist()) for series in basis.raw_powers)
    instrument_basis = CentredDesign(design, shift, raw_powers)
    to_structural = FrameConverter.from_designs(design, rows.design)
    evaluate_responses = build_response_evaluator(basis, is_endogenous)
    r_factor, counts, _ = factorize_design(
        FittingData(design, rows.source),
        instrument_basis,
        lambda frame: WorkingResponse(evaluate_responses(to_structural(frame)), frame.weights),
        1 + int(is_endogenous.sum()),
    )
    return FirstStage(instrument_basis, r_factor, columns, counts)
