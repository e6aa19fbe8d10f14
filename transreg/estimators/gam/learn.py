"""Learning the basis of each smooth from the fitted rows: one pass for its knots, and one for its centring."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from transreg.columns import Factor, Floats, Mask
from transreg.errors import DataError, TransregError, format_count, format_list
from transreg.estimators.gam.orientation import compute_leading_column
from transreg.matrix.design import Design, Variable
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.models.row_results import learn_from_rows
from transreg.passes.hashing import HASH_MODULUS, hash_rows, sort_distinct_hashes
from transreg.passes.scheduler import PassGenerator, measure, run_concurrently
from transreg.printing import format_number
from transreg.transforms.expression import bind_transform
from transreg.transforms.smooth_bases import (
    CubicBasis,
    Margin,
    SmoothBasis,
    build_cubic_margin,
    build_thin_plate_margin,
    parameterise_by_values,
)
from transreg.transforms.smooths import Smooth, SmoothRequest, evaluate_tensor_product

_MAX_DISTINCT = 2**14  # distinct values that are kept to place knots; any more are sampled
_MAX_THIN_PLATE_POINTS = 2**12  # and for a thin plate spline, which samples its knots anyway
_MAX_EXACT_KNOTS = 2000  # a thin plate spline has a knot at each distinct value, up to mgcv's limit
_SAMPLED_KNOTS = 500  # and beyond it has this many, or four for each column


class _PointSummary(NamedTuple):
    """The distinct `points` with the lowest hashes, of shape (variables, points), and each variable's moments."""

    points: Floats
    row_count: int
    means: Floats
    squares: Floats
    minima: Floats
    maxima: Floats


@dataclass(frozen=True)
class _PointStatistic:
    """Summarises an array of shape (variables, rows). The sample depends on neither the blocks nor their order."""

    max_count: int

    def summarise(self, values: Floats) -> _PointSummary:
        means = values.sum(axis=1) / max(values.shape[1], 1)
        deviations = values - means[:, None]
        extremes = values.min(axis=1, initial=np.inf), values.max(axis=1, initial=-np.inf)
        squares = np.einsum("ij,ij->i", deviations, deviations)
        return _PointSummary(
            _sample_distinct_points(values, self.max_count), values.shape[1], means, squares, *extremes
        )

    def merge(self, first: _PointSummary, second: _PointSummary) -> _PointSummary:
        row_count, difference = first.row_count + second.row_count, second.means - first.means
        fraction = second.row_count / max(row_count, 1)
        return _PointSummary(
            _sample_distinct_points(np.hstack([first.points, second.points]), self.max_count),
            row_count,
            first.means + fraction * difference,
            first.squares + second.squares + first.row_count * fraction * difference**2,
            np.minimum(first.minima, second.minima),
            np.maximum(first.maxima, second.maxima),
        )


def _sample_distinct_points(values: Floats, max_count: int) -> Floats:
    """Return the `max_count` distinct columns of `values` with the lowest hashes, or all if there are fewer."""
    hashes = hash_rows(values)
    # Unless there are many ties, the lowest hashes lie below this limit, and the others need not be sorted.
    limit = min(HASH_MODULUS * 5 * max_count // (4 * len(hashes) or 1), HASH_MODULUS - 1)
    if len(distinct := sort_distinct_hashes(hashes[hashes <= limit])) < max_count and limit < HASH_MODULUS - 1:
        distinct = sort_distinct_hashes(hashes)
    indices = np.flatnonzero(hashes <= distinct[:max_count].max(initial=0))
    if len(indices) > min(len(distinct), max_count):
        indices = indices[~pd.Index(hashes.take(indices)).duplicated()]
    return values.take(indices, axis=1)


class _ColumnSums:
    """The sums over the rows of the tensor product of `margins`."""

    def __init__(self, margins: Sequence[SmoothBasis]) -> None:
        self._margins = margins

    def summarise(self, values: Floats) -> Floats:
        match self._margins:
            case [CubicBasis() as margin]:
                return margin.sum_columns(values[0])
        return np.asarray(evaluate_tensor_product(self._margins, list(values)) @ np.ones(values.shape[1]))

    def merge(self, first: Floats, second: Floats) -> Floats:
        return first + second


class _ColumnSquares(_ColumnSums):
    """The sums of squares of the same columns."""

    def summarise(self, values: Floats) -> Floats:
        columns = evaluate_tensor_product(self._margins, list(values))
        return np.asarray(np.einsum("ij,ij->i", columns, columns))


def learn_smooths(rows: FittingData, knots: Mapping[str, tuple[float, ...]]) -> Design:
    """Return the design of `rows` with each `SmoothRequest` replaced by a `Smooth`. `knots` is keyed by variable."""
    variables = list(rows.design.variables)
    indices = [index for index, variable in enumerate(variables) if isinstance(variable.expr.transform, SmoothRequest)]
    learners = (_learn_smooth(index, variables[index], knots) for index in indices)
    with rows.source.limit_blas_threads():
        for index, variable in zip(indices, learn_from_rows(rows, run_concurrently(learners)), strict=True):
            variables[index] = variable
    return replace(rows.design, variables=tuple(variables))


def _learn_smooth(index: int, variable: Variable, knots: Mapping[str, tuple[float, ...]]) -> PassGenerator[Variable]:
    request, arguments = variable.expr.transform, variable.expr.arguments
    assert isinstance(request, SmoothRequest)
    dimension, margin_count = len(request.names), len(request.bases)
    spans = [slice(0, dimension)] if margin_count == 1 else [slice(k, k + 1) for k in range(dimension)]

    def read_values(span: slice) -> object:
        def read_frame(frame: ModelFrame) -> Floats:
            return np.atleast_2d(frame.values[index])[span]  # type: ignore[no-any-return]

        return read_frame

    by_spans = [slice(dimension, None)] if request.by_name else []
    is_thin_plate = request.bases == ("tp",)
    statistic = _PointStatistic(_MAX_THIN_PLATE_POINTS if is_thin_plate else _MAX_DISTINCT)
    summaries = yield from run_concurrently(measure(statistic, read_values(span)) for span in spans + by_spans)
    margins = [
        _build_margin(request, position, request.names[span], summaries[position], knots)
        for position, span in enumerate(spans)
    ]
    bases = tuple(margin.basis for margin in margins)
    penalties = np.array([_expand_penalty(margins, position) for position in range(margin_count)])
    combination = np.eye(penalties.shape[1])
    suffixes: tuple[str, ...] = ("" if request.by_name is None else f":{request.by_name}",)
    by_levels: tuple[str, ...] = ()
    if request.by_name and isinstance(by := arguments[-1].prototype, Factor):
        by_levels = tuple(by.labels[int(code)] for code in np.sort(summaries[-1].points[0]))
        suffixes = tuple(suffixes[0] + level for level in by_levels[by.ordered and len(by_levels) > 1 :])
    has_mgcv_knots = not is_thin_plate or summaries[0].points.shape[1] <= _MAX_EXACT_KNOTS
    statistics: dict[str, _ColumnSums] = {}
    if request.by_name is None or by_levels or summaries[-1].points.shape[1] == 1:
        statistics["sums"] = _ColumnSums(bases)
    if is_thin_plate and has_mgcv_knots:  # mgcv gives these columns equal norms
        statistics["squares"] = _ColumnSquares([bases[0].combine_columns(margins[0].to_conventional)])
    results = yield from run_concurrently(measure(s, read_values(slice(0, dimension))) for s in statistics.values())
    sums, squares = map(dict(zip(statistics, results, strict=True)).get, ("sums", "squares"))
    if sums is not None:
        combination, penalties = _build_centring(sums, ~penalties[:, :-1].any(axis=0)), penalties[:, :-1]
    leading_column = compute_leading_column(margins, combination, squares, sums) if has_mgcv_knots else None
    penalties = penalties / penalties.max(axis=1, keepdims=True)
    smooth = Smooth(request.label, bases, combination, penalties, suffixes, by_levels, leading_column)
    return Variable(variable.label, bind_transform(smooth, *arguments))


def _expand_penalty(margins: Sequence[Margin], position: int) -> Floats:
    """Return the diagonal of the Kronecker product of one margin's penalty with identities for the others."""
    factors = [margin.penalty if k == position else np.ones(len(margin.penalty)) for k, margin in enumerate(margins)]
    return np.asarray(reduce(np.multiply.outer, factors).ravel())


def _build_centring(sums: Floats, is_unpenalised: Mask) -> Floats:
    """Return combinations of the columns that sum to zero, given their `sums`. The last column is the constant.

    The constant has no penalty, so subtracting it keeps every penalty diagonal. The unpenalised combinations are made
    orthonormal, which gives the REML score the same additive constant as mgcv's.
    """
    combination = np.eye(len(sums))[:-1]
    combination[:, -1] = -sums[:-1] / sums[-1]
    unpenalised = combination[is_unpenalised]
    combination[is_unpenalised] = np.linalg.solve(np.linalg.cholesky(unpenalised @ unpenalised.T), unpenalised)
    return combination


def _build_margin(
    request: SmoothRequest,
    position: int,
    names: Sequence[str],
    summary: _PointSummary,
    knots: Mapping[str, tuple[float, ...]],
) -> Margin:
    """Return the basis for the variables `names`, which are the margin of `request` at `position`."""
    basis, size, supplied = request.bases[position], request.sizes[position], [knots.get(name) for name in names]
    distinct_count, subject = summary.points.shape[1], " and ".join(names)
    if distinct_count < (3 if all(supplied) else size) or (summary.minima == summary.maxima).any():
        is_smoothable = distinct_count >= 4 - (basis != "cc" and len(names) == 1) and (summary.squares > 0).all()
        advice = f"Write k = {distinct_count} or less" if is_smoothable else "Write it as an ordinary term"
        raise DataError(
            f"in {request.label}, k = {size} is more than the {format_count(distinct_count, 'distinct value')} of "
            f"{subject} in the fitted rows. {advice}."
        )
    if basis != "tp":
        return build_cubic_margin(_place_cubic_knots(request, position, summary, supplied[0]), basis == "cc")
    points = _place_thin_plate_knots(summary, size)
    if any(supplied):
        if len({len(values or ()) for values in supplied}) > 1 or len(set(zip(*supplied, strict=True))) < size:
            raise TransregError(f"in {request.label}, knots needs at least k = {size} distinct points for {subject}.")
        points = np.unique(np.array(supplied), axis=1)
    margin = build_thin_plate_margin(points, size, summary.means, np.sqrt(summary.squares / summary.row_count))
    if len(request.bases) == 1:
        return margin
    return parameterise_by_values(margin, np.linspace(summary.minima[0], summary.maxima[0], size))


def _place_thin_plate_knots(summary: _PointSummary, size: int) -> Floats:
    """Return the distinct points in order or, if they are too many, an even selection of them."""
    points = summary.points.take(np.lexsort(summary.points[::-1]), axis=1)
    if points.shape[1] <= _MAX_EXACT_KNOTS:
        return points
    count = max(_SAMPLED_KNOTS, 4 * size)
    return points.take(((np.arange(count) + 0.5) * points.shape[1] / count).astype(np.intp), axis=1)  # type: ignore[no-any-return]


def _place_cubic_knots(
    request: SmoothRequest, position: int, summary: _PointSummary, supplied: tuple[float, ...] | None
) -> Floats:
    """Return the `supplied` knots, or quantiles of the distinct values. Two knots of a cyclic basis are its ends."""
    name, size, is_cyclic = request.names[position], request.sizes[position], request.bases[position] == "cc"
    low, high = float(summary.minima[0]), float(summary.maxima[0])
    if supplied is not None and len(set(supplied)) == len(supplied) == size:
        return np.sort(supplied)
    if supplied is not None and not (is_cyclic and len(supplied) == 2):
        alternative = ", or the two ends of the cycle" if is_cyclic else ""
        raise TransregError(f"in {request.label}, knots needs k = {size} distinct values for {name}{alternative}.")
    if supplied is not None and not min(supplied) <= low <= high <= max(supplied):
        raise DataError(
            f"in {request.label}, the ends of the cycle, {format_list([format_number(end) for end in supplied])}, must "
            f"enclose {name}, which runs from {format_number(low)} to {format_number(high)}."
        )
    distinct = np.unique(np.append(summary.points, (low, high, *(supplied or ()))))
    return np.interp(np.linspace(0, len(distinct) - 1, size), np.arange(len(distinct)), distinct)  # type: ignore[no-any-return]
