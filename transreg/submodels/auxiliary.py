"""Auxiliary regressions: of a function of the residuals on the design, and of each term on the others."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from transreg.columns import Floats
from transreg.errors import DataError, TransregError, format_count
from transreg.linalg import group_means
from transreg.linalg.distributions import compute_koenker_statistic
from transreg.linalg.householder import compute_r_factor
from transreg.linalg.r_factor import RFactor, solve_r_factor
from transreg.matrix.centring import CentredDesign, ColumnWriter, build_uncentred_design, centre_design
from transreg.matrix.design import Variable
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.learn import expand_formula, learn_design
from transreg.matrix.level_scan import scan_levels
from transreg.matrix.model_frame import ModelFrame, build_model_frame, raise_row_errors
from transreg.matrix.model_spec import ModelSpec
from transreg.models.fit_statistics import compute_explained_variation
from transreg.models.model import FittedModel
from transreg.models.parameters import StepEvaluator
from transreg.models.r_factor_model import RFactorModel, as_r_factor_model
from transreg.models.row_results import build_working_residuals
from transreg.solvers.least_squares import factorize_with_columns
from transreg.transforms import Rowwise, bind_transform

_MIN_R_SQUARED = 1e-20  # a smaller fraction of a sum of squares is rounding error


def compute_breusch_pagan(model: FittedModel, varformula: str | None, studentize: bool) -> tuple[float, int]:
    """Return the chi-squared statistic and its df, from regressing e^2 / mean(e^2) - 1 on the variance design."""
    rows, basis = _build_variance_design(model, varformula)
    design, residuals, row_count = model.design, build_working_residuals(model, weighted=True), model.counts.positive
    residual_scale, shares_frames = math.sqrt(model.solution.rss / row_count) or 1, rows is model.get_fitting_data()
    needs_constant = not basis.design.terms.has_constant

    def evaluate_columns(frame: ModelFrame) -> Floats:
        model_frame = frame if shares_frames else build_model_frame(design, frame.block)
        raise_row_errors(frame.row_errors)
        if model_frame.size != frame.size:
            raise DataError("varformula has missing values in fitted rows. Fill them in, or refit without those rows.")
        excess = (
            residuals(model_frame) / residual_scale
        ) ** 2 - 1  # its mean is zero, so the constant explains none of it
        return np.array([np.ones(frame.size), excess]) if needs_constant else excess[None]

    triangle = _factorise_with_columns(rows, basis, evaluate_columns, added_count=int(needs_constant))
    if (df := (solution := solve_r_factor(triangle)).rank + triangle.absorbed_rank - 1) < 1:
        raise TransregError('the variance has nothing to change with here. Name some columns, as in varformula="~ x".')
    explained_squares = float(solution.effects @ solution.effects) + triangle.absorbed_norm**2
    total = (
        explained_squares + solution.rss if studentize else 2 * row_count
    )  # a squared standard normal has variance 2
    statistic = (
        math.nan if model.solution.is_perfect else compute_koenker_statistic(explained_squares, total, row_count)
    )
    return statistic, df


def compute_ramsey_reset(model: FittedModel, powers: list[int], type: str) -> tuple[float, int, float]:
    """Return the RESET F statistic for adding `powers`, and its numerator and denominator df."""
    model = as_r_factor_model(model)
    evaluate_bases, base_count = (
        _build_fitted_evaluator(model)
        if type == "fitted"
        else _build_regressor_evaluator(model, powers, type == "princomp")
    )
    steps, residuals = StepEvaluator(model.design, model.estimated_breakpoints), build_working_residuals(model)

    def evaluate_columns(frame: ModelFrame) -> Floats:
        values = evaluate_bases(frame)
        raised = (math.prod([values] * (exponent - 1), start=values) for exponent in powers)
        return np.vstack([*steps(frame), *raised, residuals(frame)])

    added_count = base_count * len(powers)
    solution = solve_r_factor(
        _factorise_with_columns(
            model.get_fitting_data(), model.basis, evaluate_columns, len(model.estimated_breakpoints) + added_count
        )
    )
    is_constant_fit = (
        type == "fitted" and compute_explained_variation(model).r_squared <= _MIN_R_SQUARED
    )  # the centred fit would be rounding error
    numerator = 0 if is_constant_fit else int(solution.is_estimable[-added_count:].sum())
    denominator = model.statistics.residual_df - numerator
    if not numerator or denominator < 1:
        raise TransregError(
            f"RESET needs more rows: the fit has only {format_count(model.statistics.residual_df, 'residual degree')} "
            f"of freedom."
            if denominator < 1
            else "RESET has nothing to add: the model already spans those powers, as a model of group means does."
        )
    explained_squares = float((solution.effects[-numerator:] ** 2).sum())
    if not solution.rss:
        return math.inf if explained_squares else math.nan, numerator, denominator
    return explained_squares / numerator / (solution.rss / denominator), numerator, denominator


def compute_variance_inflation(model: FittedModel) -> Floats:
    """Return each term's generalised variance inflation factor (Fox and Monette 1992). No column may be aliased."""
    model = as_r_factor_model(model)
    design, solution = model.design, model.solution
    start = int(design.terms.intercept)
    # Below the intercept's row, R is the factor of the centred columns. A term's generalised variance is the squared
    # volume of its rows of R^-1. Without other terms it would be the inverse squared volume of its columns of R.
    centred = _factorise_centred_design(model) if design.absorbed else model.r_factor.raw[start:]
    root, parts = solution.root, design.non_intercept_blocks
    # A term and its complement have the same factor, so the one with fewer columns is used.
    all_columns = np.arange(start, len(design.names))
    column_sets = (min(part.columns, np.delete(all_columns, part.columns - start), key=len) for part in parts)
    log_factors = [
        _compute_log_volume(centred[:, columns]) + _compute_log_volume(root[columns].T) for columns in column_sets
    ]
    return np.asarray(np.exp(2 * np.array(log_factors)))


def _factorise_with_columns(
    rows: FittingData, basis: CentredDesign, columns: Callable[[ModelFrame], Floats], added_count: int
) -> RFactor:
    """Return the R factor for regressing the last of `columns` on the design and the `added_count` others."""
    triangle = factorize_with_columns(rows, basis, columns, added_count + 1)
    return replace(triangle, width=triangle.width + added_count)


def _build_variance_design(model: FittedModel, varformula: str | None) -> tuple[FittingData, CentredDesign]:
    """Return the fitting data and basis of the variance regression, in which every positive weight becomes 1."""
    mean_design, source = model.design, model.get_fitting_data().source
    if varformula is None and mean_design.weights is None:
        return model.get_fitting_data(), model.basis
    design, unit_weights = mean_design, None
    if mean_design.weights is not None:
        unit_weights = Variable("weights", bind_transform(Rowwise("sign"), mean_design.weights.expr))
    if varformula is not None:
        text = f"~ {varformula}" if isinstance(varformula, str) and "~" not in varformula else varformula
        if (terms := expand_formula(text, source)).response is not None:
            raise TransregError(f'varformula has no left side. Write it as in "~ x + z", not "{text}".')
        design, _ = learn_design(ModelSpec(text, env=model.spec.env), terms, source)
    design = replace(design, weights=unit_weights, subset=mean_design.subset, required=mean_design.row_variables)
    if varformula is None:
        return FittingData(design, source), model.basis
    rows, sample = scan_levels(design, source.select(tuple(design.inputs)))
    return rows, centre_design(rows.design, sample)


def _build_fitted_evaluator(model: RFactorModel) -> tuple[Callable[[ModelFrame], Floats], int]:
    """Return an evaluator of the fitted values, and its column count of 1.

    As in lmtest, the values are centred if there is an intercept. They are scaled so that powers do not overflow.
    """
    product, triangle = model.fitted_product, model.r_factor
    mean = model.solution.effects[0] / triangle.r[0, 0] if model.design.terms.intercept else 0.0
    if triangle.absorbed is not None:
        mean = triangle.absorbed.means[-1, 0]
    scale = triangle.column_norms[1][-1] / math.sqrt(model.counts.weight) or 1
    return lambda frame: (product(frame) - mean) / scale, 1


def _build_regressor_evaluator(
    model: FittedModel, powers: list[int], principal: bool
) -> tuple[Callable[[ModelFrame], Floats], int]:
    """Return an evaluator of the numeric variables, or of their first `principal` component, and its column count."""
    design = model.design
    numeric = [index for index, variable in enumerate(design.variables) if not variable.is_factor]
    if not numeric:
        raise TransregError("RESET takes powers of numeric regressors, and this model has none.")
    main_effect_shifts = {part.variables: model.basis.shift[part.column_slice] for part in design.non_intercept_blocks}
    # Centring improves accuracy. It leaves the test unchanged if the fit includes every lower power and a constant.
    are_consecutive = powers == list(range(2, len(powers) + 2))
    can_centre = (
        design.terms.has_constant and are_consecutive and all((index,) in main_effect_shifts for index in numeric)
    )
    shift = np.concatenate([main_effect_shifts[index,] for index in numeric])[:, None] if can_centre else 0.0

    def evaluate_regressors(frame: ModelFrame) -> Floats:
        return np.vstack([frame.values[index] for index in numeric]) - shift

    if not principal:
        return evaluate_regressors, sum(design.variables[index].count_columns(False) for index in numeric)
    moments = model.get_fitting_data().reduce(
        lambda frame: group_means.compute_group_means(
            evaluate_regressors(frame), frame.weights, np.zeros(frame.size, np.intp), 1
        ),
        group_means.merge_group_means,
    )
    axis = np.linalg.svd(moments.within)[2][:1]
    return lambda frame: axis @ evaluate_regressors(frame), 1


def _factorise_centred_design(model: FittedModel) -> Floats:
    """Return the R factor of the columns about their overall means, including the variation between absorbed levels."""
    filler, working = (
        ColumnWriter(build_uncentred_design(model.design), model.design.term_blocks),
        model.build_working_evaluator(),
    )

    def summarise_frame(frame: ModelFrame) -> group_means.GroupMeans:
        columns = filler.write_columns(frame.values, slice(None), np.empty((len(filler.columns), frame.size)))
        return group_means.compute_group_means(columns, working(frame).weights, np.zeros(frame.size, np.intp), 1)

    return model.get_fitting_data().reduce(summarise_frame, group_means.merge_group_means).within


def _compute_log_volume(vectors: Floats) -> float:
    """Return log(det(V'V)) / 2 for the columns V of `vectors`."""
    return float(np.log(np.abs(compute_r_factor(vectors).diagonal())).sum())
