"""The second stage, from the first stage's R factor alone.

With P the projection on the instruments, b = (X'PX)^-1 X'Py, and its ordinary covariance is s^2 (X'PX)^-1, where s^2
comes from the structural residuals y - Xb.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.errors import DataError, format_count, format_list
from transreg.estimators.instrumental.first_stage import FirstStage
from transreg.linalg.householder import compute_r_factor
from transreg.linalg.r_factor import RFactor, solve_r_factor
from transreg.linalg.rank import reduce_rank
from transreg.matrix.centring import CentredDesign


class InstrumentProjection(NamedTuple):
    """The projection of the centred structural [X, y] on the centred instruments Z."""

    coordinates: Floats  # (rank of Z, structural columns + 1), in an orthonormal basis of Z
    coefficients: Floats  # (instruments, structural columns): PX = Z @ coefficients
    is_estimable: np.ndarray  # for each instrument, whether it is not aliased


def project_on_instruments(first_stage: FirstStage) -> InstrumentProjection:
    r_factor = first_stage.r_factor
    is_estimable, r, inverse = reduce_rank(r_factor.r, r_factor.noise, r_factor.max_rank)
    coordinates = r[: len(inverse), [*first_stage.structural_columns, r_factor.width]]
    coefficients = np.zeros((r_factor.width, len(first_stage.structural_columns)))
    coefficients[is_estimable] = inverse @ coordinates[:, :-1]
    return InstrumentProjection(coordinates, coefficients, is_estimable)


def select_structural_columns(first_stage: FirstStage, basis: CentredDesign) -> RFactor:
    """Return the R factor of the unprojected [X, y], which is that of ordinary least squares."""
    full = first_stage.r_factor
    columns = np.append(first_stage.structural_columns, full.width)
    absorbed = None if full.absorbed is None else full.absorbed.select_columns(columns)
    r = compute_r_factor(full.r[:, columns])
    return RFactor(r, len(columns) - 1, full.row_count, basis.centring, None, absorbed)


def solve_second_stage(first_stage: FirstStage, structural: RFactor, basis: CentredDesign) -> RFactor:
    """Return the R factor of PX with a response column that gives the estimates and the structural residual norm."""
    projection, width = project_on_instruments(first_stage), structural.width
    coordinates = np.pad(projection.coordinates, ((0, width + 1), (0, 0)))
    is_estimable = solve_r_factor(structural).is_estimable
    coordinates[:, :-1] *= is_estimable  # a column is aliased as in least squares, before it is projected
    # A projection may be far shorter than its column, so its rank is judged by the column's rounding error.
    r = compute_r_factor(coordinates)
    projected_rank = reduce_rank(r, structural.noise, structural.max_rank).is_estimable.sum()
    # Controls that span every row leave no instrument, and yet keep the rank.
    if projected_rank < is_estimable.sum() or not projection.is_estimable[first_stage.is_excluded].any():
        raise _build_identification_error(first_stage, projection, basis)
    coefficients = solve_r_factor(replace(structural, r=r)).working
    r = compute_r_factor(np.pad(projection.coordinates, ((0, width + 1), (0, 0))))
    r[:, width] = r[:, :width] @ coefficients
    r[width, width] = np.linalg.norm(structural.r[:, width] - structural.r[:, :width] @ coefficients)
    return replace(structural, r=r)


def _build_identification_error(
    first_stage: FirstStage, projection: InstrumentProjection, basis: CentredDesign
) -> DataError:
    endogenous = np.array(basis.design.names)[first_stage.is_endogenous].tolist()
    names, is_excluded = np.array(first_stage.basis.design.names), first_stage.is_excluded
    usable = names[is_excluded & projection.is_estimable].tolist()
    message = f"the model is not identified: it has {format_count(len(endogenous), 'endogenous column')} "
    message += f"({format_list(endogenous)}) and {format_count(len(usable), 'usable instrument')}"
    message += f" ({format_list(usable)})." if usable else "."
    if redundant := names[is_excluded & ~projection.is_estimable].tolist():
        message += f" The controls, absorbed factors and other instruments already determine {format_list(redundant)}."
    if len(usable) >= len(endogenous):
        return DataError(f"{message} Those instruments do not predict each endogenous column separately.")
    return DataError(f"{message} Each endogenous column needs an instrument that is not also a control.")
