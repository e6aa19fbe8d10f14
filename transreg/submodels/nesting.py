"""Checks that models are comparable: fitted to the same rows, with one nested in the other."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from transreg.columns import Floats
from transreg.covariance.wald import compute_complement_axes
from transreg.errors import DataError, TransregError
from transreg.formula import Node, deparse_expression
from transreg.formula.ast import Call
from transreg.linalg.r_factor import compute_column_norms, solve_r_factor
from transreg.linalg.rank import reduce_rank
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame, build_model_frame
from transreg.matrix.product import DesignProduct
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import RFactorModel
from transreg.solvers.least_squares import (
    WorkingResponse,
    compute_centred_response,
    factorize_design,
    factorize_with_columns,
)
from transreg.submodels.design_model import as_least_squares, get_design_model
from transreg.submodels.recoding import is_full_coding

_EQUALITY_TOLERANCE = 1e-11  # relative difference below which two sums over the same rows are equal
_PROBE_TOLERANCE = 1e-7  # relative difference in a probe's norm above which two data sets differ
_MAX_GATHERED_ROWS = 2**22  # held in memory when one source cannot supply both models
_TOTAL_TOLERANCE = 1e-9  # relative difference allowed between totals that were summed in different orders
_STORED_NOISE = 1e-14  # rounding error relative to the norm of the response as stored
_CENTRED_NOISE = 1e-12  # rounding error relative to the norm of the centred response
_ADVICE = ", and then use anova() or compare()"

_ProbeEvaluator = Callable[[ModelFrame], Floats]


def check_same_rows(models: Sequence[FittedModel], advice: str = "", *, weights: bool = True) -> None:
    """Raise if the models' rows, response values or (if `weights`) weights differ. `advice` ends the message."""
    first = models[0].counts
    for model_number, other in enumerate((model.counts for model in models[1:]), 2):
        positions_differ = first.total == other.total and first.positions != other.positions
        if first.fitted != other.fitted or positions_differ or first.checksum != other.checksum:
            raise TransregError(
                f"models 1 and {model_number} were fitted to different rows "
                f"({first.fitted:,} and {other.fitted:,} of them), "
                "or to different values of the response. Drop incomplete rows first, and refit both to the same "
                f"data{advice}."
            )
        pairs = (first.weight, other.weight), (first.log_weights, other.log_weights)
        if weights and not all(
            math.isclose(a, b, rel_tol=_TOTAL_TOLERANCE, abs_tol=_TOTAL_TOLERANCE) for a, b in pairs
        ):
            raise TransregError(
                f"models 1 and {model_number} have different weights. Refit both with the same ones{advice}."
            )


def check_same_response(models: Sequence[FittedModel]) -> None:
    """Raise unless the models share a family, link, response, rows and weights, so that deviances are comparable."""
    kinds = list(dict.fromkeys(_describe_family(model) for model in models))
    if len(kinds) > 1:
        raise TransregError(f"anova needs one family and link, but was given {kinds[0]} and {kinds[1]}. Use compare().")
    responses = list(dict.fromkeys(deparse_expression(model.response) for model in models))
    if len(responses) > 1:
        raise TransregError(
            f"an F test needs one response, but these models have {responses[0]} and {responses[1]}. "
            "Use compare(), which puts transformations of a response on one scale."
        )
    check_same_rows(models, _ADVICE)
    # Counts and checksums miss permuted weights and a changed constant in env. The response's norm detects both.
    numbered_fits = [
        (number, as_least_squares(model))
        for number, model in enumerate(models, 1)
        if not (model.design.offsets or _lacks_least_squares_fit(model))
    ]
    centred = all(model.design.terms.has_constant for _, model in numbered_fits)
    numbered_fits = [(number, model) for number, model in numbered_fits if centred or not model.design.absorbed]
    lengths = [_compute_response_norm(model, centred) for _, model in numbered_fits]
    for (number, model), length in zip(numbered_fits, lengths, strict=True):
        if not math.isclose(
            length, lengths[0], rel_tol=_TOTAL_TOLERANCE, abs_tol=_STORED_NOISE * model.r_factor.column_norms[0][-1]
        ):
            raise TransregError(
                f"models {numbered_fits[0][0]} and {number} were fitted to different rows, weights or values of "
                f"{responses[0]}. Refit both to the same ones{_ADVICE}."
            )


def _describe_family(model: FittedModel) -> str:
    """Return "lm", or the family of `model` with its link and any fixed parameter."""
    spec = model.spec
    details = filter(None, (spec.link, spec.theta, spec.variance_power))
    return f"{spec.family} ({', '.join(map(str, details))})" if spec.family else "lm"


def _compute_response_norm(model: RFactorModel, centred: bool) -> float:
    triangle = model.r_factor
    within = compute_column_norms(triangle.raw[centred and model.design.terms.intercept :, -1:])[0]
    return math.hypot(within, 0 if triangle.absorbed is None else math.sqrt(triangle.absorbed.explained))


def find_unnested_rows(models: Sequence[FittedModel], test_name: str) -> tuple[list[int], tuple[str, ...]]:
    """Return the rows of a comparison table that can have no test, and notes that explain why.

    A row's two models must be nested, and both must be nested in the largest model.
    """
    largest = min(range(len(models)), key=lambda position: models[position].statistics.residual_df)
    nesting_by_pair: dict[tuple[int, int], bool | None] = {}
    reasons = {}
    for row in range(1, len(models)):
        large, small = sorted((row - 1, row), key=lambda position: models[position].statistics.residual_df)
        for inner, outer in ((small, large), (large, largest)):
            if (inner, outer) not in nesting_by_pair:
                nesting_by_pair[inner, outer] = _is_submodel(models[inner], models[outer])
            if not (is_within := nesting_by_pair[inner, outer]):
                relation = "was fitted to other data than" if is_within is None else "is not nested in"
                reasons[row] = f"Model {inner + 1} {relation} model {outer + 1}"
                break
    notes = tuple(f"{reason}, so row {row + 1} has no {test_name}." for row, reason in reasons.items())
    return list(reasons), (*notes, "Use compare() to rank models that are not nested.") if notes else ()


def compute_score_statistic(small: FittedModel, large: FittedModel) -> float:
    """Return Rao's statistic times the dispersion: what `large` explains of the working residuals of `small`."""
    if small.statistics.residual_df == large.statistics.residual_df:
        return 0.0
    working = small.build_working_evaluator()

    def evaluate_working(frame: ModelFrame) -> Floats:
        return np.array(working(frame))

    shares_frames = (
        small.design.variables is large.design.variables
        and small.get_fitting_data().source is large.get_fitting_data().source
    )
    shares_source = small.design.inputs.keys() <= set(large.get_fitting_data().source.names)
    paired = (
        (large.get_fitting_data(), evaluate_working)
        if shares_frames
        else (_pair_by_source if shares_source else _pair_by_position)(small, large, evaluate_working, 2)
    )
    assert paired is not None  # or they would not have been found nested
    rows, probes = paired
    solution = solve_r_factor(
        triangle := factorize_design(rows, large.basis, lambda frame: WorkingResponse(*probes(frame))).r_factor
    )
    explained = float(solution.effects @ solution.effects) + triangle.absorbed_norm**2
    return explained if explained > _EQUALITY_TOLERANCE * solution.rss else 0.0


def _lacks_least_squares_fit(model: FittedModel) -> bool:
    """Return whether `as_least_squares` would need training data that `model` does not have."""
    return model.fitting_data is None and not model.has_capability(Capability.SUMS_OF_SQUARES)


def _is_submodel(small: FittedModel, large: FittedModel) -> bool | None:
    """Return `is_nested` for any two models. One that lacks a least-squares fit is compared by column names."""
    has_same_names = set(_build_column_keys(small.design)) <= set(
        _build_column_keys(large.design)
    ) and _has_same_fixed_effects(small, large)
    offsets = [sorted(offset.label for offset in model.design.offsets) for model in (small, large)]
    if (
        has_same_names
        and offsets[0] == offsets[1]
        and (_lacks_least_squares_fit(small) or _lacks_least_squares_fit(large))
    ):
        return True
    return is_nested(as_least_squares(small), as_least_squares(large))


def is_nested(small: RFactorModel, large: RFactorModel) -> bool | None:
    """Return whether the column space of `large` contains that of `small`, or None if their rows cannot be paired."""
    if small is large or _has_matching_columns(small, large):
        return True
    for pairing in (_pair_by_source, _pair_by_position):
        if (paired := pairing(small, large, _build_probe_evaluator(small, large), 3)) is not None and (
            is_spanned := _is_spanned(small, large, *paired)
        ) is not None:
            return is_spanned
    return None


def compute_nested_axes(
    small: RFactorModel, large: RFactorModel, largest: RFactorModel
) -> tuple[Floats, Floats | float]:
    """Return the axes that `large` adds to `small`, and the offsets' difference, in the Q coordinates of `largest`."""
    if small.r_factor.absorbed_rank != largest.r_factor.absorbed_rank:
        raise TransregError(
            "a Wald test of absorbed factors needs the covariance of their levels, which is not estimated. "
            'vcov="iid" gives the ordinary F test.'
        )
    inner, shift = _project_submodel(small, largest)
    df = large.solution.rank - small.solution.rank
    if large is not largest:  # the directions that only `largest` has are unrestricted
        outer = np.linalg.svd(_project_submodel(large, largest)[0])[0]
        inner = np.hstack([inner, outer[:, large.solution.rank :]])
    return compute_complement_axes(inner, df), shift


def _project_submodel(small: RFactorModel, large: RFactorModel) -> tuple[Floats, Floats | float]:
    """Return the orthonormal columns of `small` and the difference of the offsets, in the Q coordinates of `large`."""
    rank = small.solution.rank
    if (
        not (small.design.offsets or large.design.offsets)
        and _build_column_keys(small.design) == _build_column_keys(large.design)[: len(small.design.names)]
        and _has_matching_columns(small, large)
    ):
        return np.eye(large.solution.rank, rank), 0.0
    product, working = (
        DesignProduct(small.basis, small.solution.working_root[:, :rank]),
        large.build_working_evaluator(),
    )

    def evaluate_columns(frame: ModelFrame) -> Floats:
        return np.vstack([product(frame), np.zeros(frame.size) if frame.offset is None else frame.offset])

    shares_source = small.design.inputs.keys() <= set(large.get_fitting_data().source.names)
    paired = (_pair_by_source if shares_source else _pair_by_position)(small, large, evaluate_columns, rank + 1)
    assert paired is not None  # or they would not have been found nested
    rows, probes = paired

    def evaluate_responses(frame: ModelFrame) -> WorkingResponse:
        columns = probes(frame)
        offset_difference = -columns[-1] if frame.offset is None else frame.offset - columns[-1]
        return WorkingResponse(np.vstack([columns[:-1], offset_difference]), working(frame).weights)

    triangle = factorize_design(rows, large.basis, evaluate_responses, rank + 1).r_factor
    width = triangle.width
    projections = large.solution.working_root[:, : large.solution.rank].T @ (
        triangle.r[:, :width].T @ triangle.r[:, width:]
    )
    return projections[:, :-1], projections[:, -1]


def _has_matching_columns(small: RFactorModel, large: RFactorModel) -> bool:
    """Return whether each column of `small`, and its response, has a match in `large`, from the R factors alone.

    Matching columns have the same name, norm and inner product with the response (centred if both models have an
    intercept), which shows that they come from the same data.
    """
    intercept = small.design.terms.intercept
    index_by_name = {name: index for index, name in enumerate(_build_column_keys(large.design))}
    matches = [index_by_name.get(name, -1) for name in _build_column_keys(small.design)]
    if -1 in matches or not _has_same_fixed_effects(small, large):
        return False
    fingerprints = []
    for columns in (
        small.r_factor.raw[intercept:, intercept:],
        large.r_factor.raw[intercept:, [*matches[intercept:], -1]],
    ):
        lengths = compute_column_norms(columns)
        fingerprints.append(np.array([lengths, (columns[:, -1] / lengths[-1]) @ columns if lengths[-1] else lengths]))
    return bool((np.abs(fingerprints[0] - fingerprints[1]) <= _EQUALITY_TOLERANCE * fingerprints[0][0]).all())


def _has_same_fixed_effects(small: FittedModel, large: FittedModel) -> bool:
    if not (small.design.absorbed and large.design.absorbed):
        return not (small.design.absorbed or large.design.absorbed)
    ranks = {get_design_model(model).r_factor.absorbed_rank for model in (small, large)}
    return small.design.terms.absorbed == large.design.terms.absorbed and len(ranks) == 1


def _build_column_keys(design: Design) -> list[frozenset[tuple[object, str]]]:
    """Return column keys that ignore the order within an interaction and the degree of a polynomial."""
    keys: list[frozenset[tuple[object, str]]] = []
    for part in design.term_blocks:
        variable_keys = []
        for index, coding in zip(part.variables, part.codings, strict=True):
            variable = design.variables[index]
            stem = _get_polynomial_key(design.terms.variables[index]) or variable.label
            variable_keys.append([(stem, suffix or "1") for suffix in variable.build_coding(is_full_coding(coding))[1]])
        keys += map(frozenset, product(*reversed(variable_keys)))
    return keys


def _get_polynomial_key(node: Node) -> tuple[str, str] | None:
    return (
        ("poly", deparse_expression(node.arguments[0])) if isinstance(node, Call) and node.function == "poly" else None
    )


def _is_spanned(small: RFactorModel, large: RFactorModel, rows: FittingData, probes: _ProbeEvaluator) -> bool | None:
    """Return whether `large` spans a random combination of the columns of `small` and the difference of the responses.

    This takes one pass. The result is None if the norms of `probes` over `rows` differ from those over the training
    data of `small`, which means that the data differ.
    """
    basis = large.basis

    def evaluate_responses(frame: ModelFrame) -> Floats:
        combination, response, residual = probes(frame)
        return np.array([combination, response - compute_centred_response(basis, frame), residual])

    triangle = factorize_with_columns(rows, basis, evaluate_responses, 3)
    width, solution = triangle.width, solve_r_factor(small.r_factor)
    norms, absorption_noise = (
        triangle.column_norms[1][width:],
        np.broadcast_to(triangle.absorbed_noise, len(triangle.r))[width:],
    )
    if triangle.absorbed is not None:  # absorbing other factors shrinks the probes, so use their norms before that
        norms = np.sqrt(
            rows.reduce(lambda frame: _sum_weighted_squares(evaluate_responses(frame), frame.weights), operator.add)
        )
    rounding = small.r_factor.noise @ np.abs(_build_probe_coefficients(small))
    expected = np.array([math.sqrt((solution.rank > 0) + bool(small.r_factor.absorbed_norm)), math.sqrt(solution.rss)])
    if (
        np.abs(norms[::2] - expected) > _PROBE_TOLERANCE * expected + rounding + [0, _compute_response_noise(small)]
    ).any():
        return None
    is_estimable, r, inverse = reduce_rank(triangle.r, triangle.noise, triangle.max_rank)
    rank, targets = len(inverse), r[:, width : width + 2]
    propagated_noise = triangle.noise[is_estimable] @ np.abs(inverse @ targets[:rank])
    probe_noise = [rounding[0], _compute_response_noise(small) + _compute_response_noise(large)]
    return bool(
        rank == triangle.max_rank
        or (compute_column_norms(targets[rank:]) <= propagated_noise + probe_noise + absorption_noise[:2]).all()
    )


def _sum_weighted_squares(columns: Floats, weights: Floats | None) -> Floats:
    return np.square(columns) @ (np.ones(columns.shape[1]) if weights is None else weights)  # type: ignore[no-any-return]


def _compute_response_noise(model: RFactorModel) -> float:
    """Return a bound on the rounding error in the norm of the response."""
    stored, working = model.r_factor.column_norms
    return float(
        _STORED_NOISE * stored[-1] + _CENTRED_NOISE * working[-1] + np.ravel(model.r_factor.absorbed_noise)[-1]
    )


def _build_probe_coefficients(model: RFactorModel) -> Floats:
    """Return centred coefficients, shape (columns, 2), of a seeded random unit-norm fit and of the actual fit."""
    solution = solve_r_factor(model.r_factor)
    direction = np.random.default_rng(0).uniform(1, 2, solution.rank)
    return np.column_stack([solution.working_root @ (direction / (np.linalg.norm(direction) or 1)), solution.working])


def _build_probe_evaluator(small: RFactorModel, large: RFactorModel) -> _ProbeEvaluator:
    """Return an evaluator of the random fit of `small`, its response on the origin of `large`, and its residual."""
    basis, levels = small.basis, small.basis.response_means
    if levels is not None:  # the response's level means act as a random combination of the dummies
        levels = levels / np.array([[small.r_factor.absorbed_norm or 1.0], [1.0]])
    fits = DesignProduct(basis, _build_probe_coefficients(small), levels)
    origin = 0.0 if large.design.terms.has_constant else basis.shift[-1]  # an intercept absorbs any shift

    def evaluate_probes(frame: ModelFrame) -> Floats:
        (combination, fit), response = fits(frame), compute_centred_response(basis, frame)
        return np.array([combination, response + origin, response - fit])

    return evaluate_probes


def _pair_by_source(
    small: FittedModel, large: FittedModel, evaluate: _ProbeEvaluator, count: int
) -> tuple[FittingData, _ProbeEvaluator] | None:
    """Return rows and an evaluator that apply `evaluate` to the data of `large`, or None if it lacks a column."""
    design, source = (
        replace(small.design, weights=None, subset=None, required=(), na_action="omit"),
        large.get_fitting_data().source,
    )
    if not design.inputs.keys() <= set(source.names):
        return None
    if not design.inputs.keys() <= source.prototypes.keys():
        source = source.select(tuple({**large.design.inputs, **design.inputs}))

    def evaluate_probes(frame: ModelFrame) -> Floats:
        block = replace(frame.block, columns={name: frame.get_column(name) for name in design.inputs}, size=frame.size)
        try:
            small_frame = replace(build_model_frame(design, block), weights=frame.weights)
        except DataError:  # a column with another type or other levels means different data
            return np.zeros((count, frame.size))
        return evaluate(small_frame) if small_frame.size == frame.size else np.zeros((count, frame.size))

    return FittingData(large.design, source), evaluate_probes


def _pair_by_position(
    small: FittedModel, large: FittedModel, evaluate: _ProbeEvaluator, count: int
) -> tuple[FittingData, _ProbeEvaluator] | None:
    """Return rows and an evaluator that pair two data sets by row order, as R does, or None if they are too large."""
    if large.counts.fitted > _MAX_GATHERED_ROWS or large.get_fitting_data().source.size is None:
        return None
    values = np.concatenate(small.get_fitting_data().reduce(lambda frame: [evaluate(frame)], operator.add), axis=1)
    starts, sizes = zip(
        *large.get_fitting_data().reduce(lambda frame: [(frame.block.start, frame.size)], operator.add), strict=True
    )
    values_by_block = dict(zip(starts, np.split(values, np.cumsum(sizes)[:-1], axis=1), strict=True))
    return large.get_fitting_data(), lambda frame: values_by_block[frame.block.start]
