"""Wald tests of whether one predictor's effect varies with others, or is curved."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from transreg.columns import Floats
from transreg.linalg.distributions import compute_chi_squared_p_value, compute_f_p_value
from transreg.linalg.quadratic_forms import compute_mixture_p_value
from transreg.models.estimate import Estimate, concatenate_estimates
from transreg.models.model import FittedModel
from transreg.reference_grid.functional_form import get_functional_form, is_factor_input
from transreg.reference_grid.grid import ReferenceGrid, build_difference_matrix, uses_column
from transreg.reference_grid.groups import CellValue
from transreg.reference_grid.predictor_summaries import get_predictor_groups, list_term_columns, summarise_predictors

ALPHA = 0.05

_MAX_GRID_ROWS = 5_000  # grid rows, above which a test would cost more than the fit
_MAX_UNDEFINED_ROWS = 500  # the same for those without a value, whose cost is quadratic
_PROBE_FRACTIONS = np.array(
    [0, 0.236, 0.472, 0.764]
)  # between quartiles; an even grid could alias with a periodic term
_RANK_TOLERANCE = 1e-9  # relative singular value below which a direction is rounding error
_MIN_MATRIX_SCALE = 1e-3  # floor on that scale, so that a matrix of pure rounding error has rank 0
_UNDEFINED_ALIASING = 1e9  # far above the estimability bound of 1, even after small contrast weights


class ShapeTest(NamedTuple):
    """A Wald test. `p_value` is NaN if there is no restriction, or the covariance cannot test them."""

    restriction_count: int
    p_value: float


_UNTESTED = ShapeTest(1, math.nan)


def run_joint_test(model: FittedModel, estimate: Estimate) -> ShapeTest:
    """Return the Wald test that every estimable linear combination of `estimate` is zero."""
    basis = find_estimable_basis(estimate)
    if not (count := len(basis)):
        return ShapeTest(0, math.nan)
    if model.penalty is not None:
        return ShapeTest(count, _compute_penalised_p_value(model, basis))
    statistic, df = basis.compute_wald_statistic(), basis.compute_joint_df()
    return ShapeTest(
        count,
        float(
            compute_f_p_value(statistic / count, count, df)
            if df < math.inf
            else compute_chi_squared_p_value(statistic, count)
        ),
    )


def _compute_penalised_p_value(model: FittedModel, basis: Estimate) -> float:
    """Return the p-value of the Wald statistic of shrunken estimates, whose Bayesian covariance includes their bias.

    Under the null hypothesis they have no bias, so the statistic is a weighted sum of chi-squared variables.
    """
    directions, r_factor = np.linalg.qr(basis.jacobian)
    scores = np.linalg.solve(r_factor.T, basis.value)
    shrinkage = model.compute_penalty_root() @ directions[: model.covariance_size]
    variance = basis.covariance.compute_matrix(directions) - model.statistics.dispersion * shrinkage.T @ shrinkage
    if not np.isfinite(variance).all():
        return math.nan
    return compute_mixture_p_value(scores @ scores, np.linalg.eigvalsh(variance).clip(0), basis.covariance.df)


def run_interaction_tests(
    model: FittedModel, grid: ReferenceGrid, name: str
) -> tuple[ShapeTest | None, dict[str, ShapeTest]]:
    """Return tests that the effect of `name` is constant: over all moderators jointly, and over each.

    The first is None with no moderator, or if the only constant effect is zero, as with x/z or x:z alone.
    """
    moderators = get_functional_form(model, name).moderators
    contrasts = [
        contrast
        for other in moderators
        if (contrast := _build_contrasts(model, grid, {name: None, other: None})) is not None
    ]
    if (
        not moderators
        or len(contrasts) < len(moderators)
        or (main_contrasts := _build_contrasts(model, grid, {name: None})) is None
    ):
        return _UNTESTED if moderators else None, dict.fromkeys(moderators, _UNTESTED)
    contrasts = [find_estimable_basis(contrast) for contrast in contrasts]
    moderator_tests = {
        name: run_joint_test(model, contrast) for name, contrast in zip(moderators, contrasts, strict=True)
    }
    test = (
        moderator_tests[moderators[0]]
        if len(moderator_tests) == 1
        else run_joint_test(model, concatenate_estimates(contrasts))
    )
    is_imposed = model.is_estimable.all() and test.restriction_count == len(find_estimable_basis(main_contrasts))
    return None if is_imposed else test, moderator_tests


def run_curvature_test(model: FittedModel, grid: ReferenceGrid, name: str) -> tuple[ShapeTest, bool] | None:
    """Return the test of linearity in `name`, or else in its log, and whether the log was used.

    Return None if the model nests neither, or if the test would not have its nominal level.
    """
    x = np.array(_list_probe_values(model, name), float)
    if any(
        variable.label in model.terms_without_wald_test and uses_column(variable, name)
        for variable in model.design.variables
    ):
        return None
    if (main_contrasts := _build_contrasts(model, grid, {name: None})) is None or len(x) < 3:
        return None
    effect_df = len(find_estimable_basis(main_contrasts))
    for is_log in (False, True) if x[0] > 0 else (False,):
        line = np.log(x) if is_log else x - x[0]
        nonlinear_weights = np.linalg.qr(np.column_stack([np.ones(len(x)), line]), "complete")[0][:, 2:].T
        contrasts = _build_contrasts(model, grid, {name: nonlinear_weights})
        if contrasts is not None and 0 < (test := run_joint_test(model, contrasts)).restriction_count < effect_df:
            return test, is_log
    return None


def _build_contrasts(model: FittedModel, grid: ReferenceGrid, axes: Mapping[str, Floats | None]) -> Estimate | None:
    """Return contrasts along `axes`, at all probe values of the columns that share their terms, or None if too many.

    `axes` maps a column to its contrast weights, or to None for successive differences.
    """
    terms = {term for term in list_term_columns(grid.design) if term.issuperset(axes)}
    blocks = []
    for term in sorted((term for term in terms if not any(term < other for other in terms)), key=sorted):
        values = {name: _list_probe_values(model, name) for name in sorted(term)}
        if math.prod(map(len, values.values())) > _MAX_GRID_ROWS:
            return None
        factors: list[Any] = [
            sparse.identity(len(probes))
            if name not in axes
            else build_successive_differences(len(probes))
            if axes[name] is None
            else axes[name]
            for name, probes in values.items()
        ]
        points = dict(zip(values, zip(*product(*values.values()), strict=True), strict=True))
        weights = sparse.csr_array(reduce(lambda a, b: sparse.kron(a, b, "csr"), factors))
        blocks.append((grid.evaluate_at(points), weights))
    if not blocks:
        return None
    cells = concatenate_estimates([estimate for estimate, _ in blocks])
    undefined = np.flatnonzero(~np.isfinite(cells.value))  # treated like empty cells, so they may cancel
    if len(undefined) > _MAX_UNDEFINED_ROWS:
        return None
    aliasing = np.vstack([cells.aliasing, _UNDEFINED_ALIASING * (undefined[:, None] == np.arange(len(cells)))])
    cells = replace(cells, value=np.nan_to_num(cells.value, posinf=0, neginf=0), aliasing=aliasing)
    return cells.combine_linearly(sparse.csr_array(sparse.block_diag([weights for _, weights in blocks])))


def build_successive_differences(count: int) -> Any:
    """Return the sparse matrix of shape (count - 1, count) that takes first differences."""
    return build_difference_matrix(np.arange(1, count), np.arange(count - 1), count)


def _list_probe_values(model: FittedModel, name: str) -> Sequence[CellValue]:
    """Return enough values of the column `name` to span the model's terms in it."""
    if groups := get_predictor_groups(model, name):
        return groups.values
    if not (quartiles := np.array(summarise_predictors(model)[name].quartiles)).size:
        return (None,)
    if get_functional_form(model, name).is_linear:
        return quartiles[[0, -1]].tolist()  # type: ignore[no-any-return]
    interior = (
        ()
        if is_factor_input(model.design, name)
        else (quartiles[:-1] + _PROBE_FRACTIONS[:, None] * np.diff(quartiles)).ravel()
    )
    return np.unique([*quartiles, *interior]).tolist()  # type: ignore[no-any-return]


def find_estimable_basis(estimate: Estimate) -> Estimate:
    """Return a basis for the estimable linear combinations of `estimate`."""
    estimate = estimate[np.isfinite(estimate.value)]
    aliasing = estimate.aliasing[(np.abs(estimate.aliasing) > 1).any(axis=1)]
    aliased_directions = _compute_row_space(aliasing / np.abs(aliasing).max(axis=1, keepdims=True, initial=1), 1)
    jacobian = estimate.jacobian - (estimate.jacobian @ aliased_directions.T) @ aliased_directions
    basis = estimate.combine_linearly(_compute_row_space(jacobian, np.abs(estimate.jacobian).max(initial=0)))
    return Estimate(basis.value, basis.jacobian, basis.aliasing[:0], basis.covariance)


def _compute_row_space(matrix: Floats, scale: float) -> Floats:
    if not matrix.size:
        return matrix[:0]
    _, singular_values, axes = np.linalg.svd(matrix, full_matrices=False)
    return axes[singular_values > _RANK_TOLERANCE * max(scale, _MIN_MATRIX_SCALE) * math.sqrt(matrix.shape[1])]
