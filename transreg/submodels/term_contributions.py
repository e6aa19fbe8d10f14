"""Each term's contribution to a prediction, as in R's predict(type = "terms")."""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.errors import TransregError
from transreg.estimators.fixef import compute_level_effects
from transreg.matrix.centring import ColumnWriter, build_uncentred_design, iter_chunks
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import DesignProduct
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import as_r_factor_model


class ColumnMeans(NamedTuple):
    """The mean of each design column over the fitted rows. As in R, the means are unweighted."""

    values: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class TermContributions:
    """`product` minus `centre` has a row per term, followed, if errors are needed, by the centred design columns.

    `term_slices` locate each term among those columns. `inverse_r_factor` is R^-1 for the uncentred design.
    """

    product: DesignProduct
    centre: Floats
    term_slices: tuple[slice, ...]
    inverse_r_factor: Floats
    constant: float

    def __call__(self, frame: ModelFrame, covariance: Covariance | None) -> Floats:
        """Return a row per term, followed by a row of standard errors per term if `covariance` is not None."""
        term_count = len(self.term_slices)

        def reduce_columns(columns: Floats) -> Floats:
            columns -= self.centre[:, None]
            if covariance is None or not term_count:
                return columns[:term_count]
            errors = (
                covariance.compute_std_errors(self.inverse_r_factor[span].T @ columns[term_count:][span])
                for span in self.term_slices
            )
            return np.vstack([columns[:term_count], *errors])

        return self.product(frame, reduce_columns)


def get_term_contributions(model: FittedModel, with_errors: bool) -> TermContributions:
    """Return the cached evaluator of term contributions, which can compute standard errors if `with_errors`."""

    def build_contributions() -> TermContributions:
        term_blocks, solution = model.design.non_intercept_blocks, model.solution
        if np.isinf(solution.coefficients).any():
            raise TransregError('under separation a term is infinite in every row. Omit type="terms".')
        coefficients, column_count = np.nan_to_num(solution.coefficients), len(solution.coefficients)
        means = np.array(get_column_means(model).values) if model.design.terms.has_constant else np.zeros(column_count)
        matrix = np.eye(column_count, len(term_blocks) + (column_count if with_errors else 0), len(term_blocks))
        for k, block in enumerate(term_blocks):
            matrix[block.column_slice, k] = coefficients[block.column_slice]
        product, spans = (
            DesignProduct(build_uncentred_design(model.design), matrix),
            tuple(block.column_slice for block in term_blocks),
        )
        # Model kind: the effect of the reference level of a fixed effect takes the place of the intercept.
        constant = means @ coefficients + (compute_level_effects(model)[0] if model.design.absorbed else 0)
        return TermContributions(product, means @ matrix, spans, solution.root, float(constant))

    return model.get_or_build(("shares", with_errors), build_contributions)


def get_column_means(model: FittedModel) -> ColumnMeans:
    """Return the design's column means. The model must have an intercept."""

    def compute_means() -> ColumnMeans:
        if (means := _read_column_means(model)) is not None:
            return ColumnMeans(tuple(means.tolist()))
        filler = ColumnWriter(build_uncentred_design(model.design), model.design.term_blocks)
        width = len(filler.columns)

        def sum_columns(frame: ModelFrame) -> Floats:
            chunks = iter_chunks(frame.size, width)
            filled = (
                filler.write_columns(frame.values, rows, np.empty((width, rows.stop - rows.start))) for rows in chunks
            )
            return np.sum([columns.sum(axis=1) for columns in filled], axis=0)

        return ColumnMeans(
            tuple((model.get_fitting_data().reduce(sum_columns, operator.add) / model.counts.fitted).tolist())
        )

    return model.get_or_compute_summary(ColumnMeans, compute_means)


def _read_column_means(model: FittedModel) -> Floats | None:
    """Return the unweighted column means of a model with a constant, or None if its R factor does not have them.

    The first row of R is sqrt(n) times the means only if the rows are neither weighted nor demeaned within levels.
    """
    if not model.has_capability(Capability.SUMS_OF_SQUARES) or model.design.weights or model.design.absorbed:
        return None
    first_row = as_r_factor_model(model).r_factor.raw[0, : len(model.design.names)]
    means: Floats = first_row / first_row[0]
    return means
