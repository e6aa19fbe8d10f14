"""Search for the breakpoints that minimise the residual sum of squares, from a `HingeGram` and with no data pass.

Each segment must contain two distinct x values, or its line is undetermined. A single breakpoint is found exactly.
For several, a beam search adds one at a time, tries replacing each earlier one by every pair on a grid, and refines the
best starts. An interval is the range between two adjacent `edges`.
"""

from itertools import combinations

import numpy as np
import scipy

from transreg.columns import Floats, Mask
from transreg.linalg.hinges import HingeGram

Breakpoints = tuple[float, ...]

_PAIR_GRID_SIZE = 256  # grid points; the pair search costs their square
_PAIR_START_COUNT = 6
_BEAM_WIDTH = 3  # local optima carried to the next number of breakpoints
_MAX_ITERATIONS = 100
_MIN_GAIN_RATIO = 1 + 1e-13  # a smaller improvement is rounding error


def find_best_breakpoints(hinges: HingeGram, count: int) -> Breakpoints:
    """Return the best `count` breakpoints, in ascending order. `hinges` must have at least 2 * count + 2 edges."""
    if count == 1:
        return _add_best_breakpoint(hinges, ())
    previous_beam: list[Breakpoints] = [()]
    beam = [_add_best_breakpoint(hinges, ())]
    for size in range(2, count + 1):
        bases = [*previous_beam, *(_remove_breakpoints(beam[0], position) for position in beam[0])]
        starts = [
            _space_evenly(hinges.edges, size),
            *(_add_best_breakpoint(hinges, breakpoints) for breakpoints in beam),
        ]
        starts += [start for others in dict.fromkeys(bases) for start in _add_best_pairs(hinges, others)]
        previous_beam, beam = beam, _select_best_optima(hinges, starts, size)
    best = beam[0]
    for pair in combinations(range(count), 2) if count > 2 else ():
        others = _remove_breakpoints(best, *(best[index] for index in pair))
        best = _select_best_optima(hinges, [best, *_add_best_pairs(hinges, others)[:2]], count)[0]
    return best


def refine_breakpoints(hinges: HingeGram, breakpoints: Breakpoints) -> Breakpoints:
    """Return a local optimum from `breakpoints`, alternating exact coordinate updates with a joint update."""
    if len(breakpoints) == 1:
        return _add_best_breakpoint(hinges, ())
    gain = hinges.compute_gain(breakpoints)
    for _ in range(_MAX_ITERATIONS):
        initial_gain = gain
        for index in range(len(breakpoints) + 1):
            candidate = (
                _add_best_breakpoint(hinges, _remove_breakpoints(breakpoints, breakpoints[index]))
                if index < len(breakpoints)
                else _update_jointly(hinges, breakpoints)
            )
            if (
                len(candidate) == len(breakpoints)
                and (candidate_gain := hinges.compute_gain(candidate)) * _MIN_GAIN_RATIO >= gain
            ):
                breakpoints, gain = candidate, candidate_gain
        if gain <= initial_gain * _MIN_GAIN_RATIO:
            break
    return breakpoints


def find_unresolved_intervals(hinges: HingeGram, breakpoints: Breakpoints, margin: float) -> Mask:
    """Return a mask of the intervals to subdivide before `breakpoints` and their profile intervals are exact."""
    is_unresolved = np.zeros(len(hinges.blend_error), bool)
    for position in breakpoints:
        others = _remove_breakpoints(breakpoints, position)
        is_allowed = _find_free_intervals(hinges.edges, others)
        is_unresolved |= hinges.find_unresolved_intervals(others, is_allowed, margin)
    return is_unresolved


def compute_profile_intervals(hinges: HingeGram, breakpoints: Breakpoints, margin: float) -> tuple[Breakpoints, ...]:
    """Return each breakpoint's (low, high) range, between its neighbours, that raises the RSS by at most `margin`."""
    edges, intervals = hinges.edges, []
    for lower_limit, position, upper_limit in zip(
        (edges[0], *breakpoints), breakpoints, (*breakpoints[1:], edges[-1]), strict=False
    ):
        others = _remove_breakpoints(breakpoints, position)
        min_gain = hinges.compute_gain(breakpoints) - (hinges.compute_gain(others) if others else 0) - margin
        candidates: Floats = (
            np.append(hinges.find_positions_with_gain(others, min_gain), position)
            if min_gain > 0
            else np.array([lower_limit, upper_limit])
        )
        is_in_range = (candidates >= lower_limit) & (candidates <= upper_limit)
        candidates = candidates[is_in_range]
        low, high = candidates.min(), candidates.max()  # the fit is constant across an outermost interval
        intervals.append(
            (float(lower_limit if low <= edges[1] else low), float(upper_limit if high >= edges[-2] else high))
        )
    return tuple(intervals)


def compute_segment_thresholds(edges: Floats, breakpoints: Breakpoints) -> Breakpoints:
    """Return the largest x of the segment to the left of each breakpoint.

    An x equal to a breakpoint belongs to the left segment, unless the right one needs it as its second distinct value.
    """
    intervals = _find_latest_intervals(edges, breakpoints)
    return tuple(
        min(position, float(np.nextafter(edges[interval + 1], -np.inf)))
        for position, interval in zip(breakpoints, intervals, strict=True)
    )


def _select_best_optima(hinges: HingeGram, starts: list[Breakpoints], count: int) -> list[Breakpoints]:
    """Return the best distinct local optima with `count` breakpoints that are reached from `starts`."""
    valid_starts = (
        start for start in dict.fromkeys(starts) if len(start) == count and _is_determined(hinges.edges, start)
    )
    optima_by_gain = {
        f"{hinges.compute_gain(breakpoints):.10e}": breakpoints
        for breakpoints in (refine_breakpoints(hinges, start) for start in valid_starts)
    }
    return [optima_by_gain[gain] for gain in sorted(optima_by_gain, key=float, reverse=True)[:_BEAM_WIDTH]]


def _add_best_breakpoint(hinges: HingeGram, others: Breakpoints) -> Breakpoints:
    """Return `others` with the best additional breakpoint, or unchanged if no interval can take one."""
    edges, (gain, fraction) = hinges.edges, hinges.compute_interval_gains(others)
    is_free = _find_free_intervals(edges, others)
    if not is_free.any():
        return others
    interval = int(np.argmax(np.where(is_free, gain, -1)))
    position = (
        edges[interval + 1]
        if fraction[interval] == 1
        else edges[interval] + fraction[interval] * (edges[interval + 1] - edges[interval])
    )
    return tuple(sorted((*others, float(position))))


@np.errstate(all="ignore")
def _update_jointly(hinges: HingeGram, breakpoints: Breakpoints) -> Breakpoints:
    """Return the intersections of unconstrained lines fitted to the segments. A breakpoint on an edge stays fixed."""
    edges, (edge_indices, blend), count = hinges.edges, hinges.build_blend(breakpoints), len(breakpoints)
    free_indices = np.flatnonzero(~np.isin(breakpoints, edges))
    slopes = np.vstack([-np.eye(count), np.eye(count)]) / (edges[edge_indices[count:]] - edges[edge_indices[:count]])
    columns = np.hstack([blend, slopes[:, free_indices]])
    gram = columns.T @ hinges.compute_gram(edge_indices, edge_indices) @ columns
    if not (gram.diagonal() > 0).all():
        return breakpoints
    scale = np.sqrt(gram.diagonal())
    coefficients = (
        np.linalg.lstsq(
            gram / np.outer(scale, scale), hinges.residual_products[edge_indices] @ columns / scale, rcond=None
        )[0]
        / scale
    )
    updated = np.array(breakpoints)
    updated[free_indices] += coefficients[count:] / coefficients[free_indices]
    result = tuple(np.sort(updated).tolist())
    return result if _is_determined(edges, result) else breakpoints


@np.errstate(all="ignore")
def _add_best_pairs(hinges: HingeGram, others: Breakpoints) -> list[Breakpoints]:
    """Return `others` extended by each of the best pairs of grid points that are local maxima of the gain."""
    grid = np.unique(np.linspace(1, len(hinges.edges) - 2, _PAIR_GRID_SIZE).round().astype(np.intp))
    projections, residual_products = hinges.project_out(others, grid)
    gram, min_squared_norms, positions = (
        hinges.compute_gram(grid, grid) - projections.T @ projections,
        hinges.min_squared_norms[grid],
        hinges.edges[grid],
    )
    ranks = np.arange(len(grid), dtype=float)
    if (subdivisions := min(_PAIR_GRID_SIZE // len(grid), 4)) > 1:  # with few edges, subdivide the intervals
        ranks = np.arange((len(grid) - 1) * subdivisions + 1) / subdivisions
        blend = np.maximum(1 - np.abs(np.arange(len(grid))[:, None] - ranks), 0)
        gram, residual_products, min_squared_norms, positions = (
            blend.T @ gram @ blend,
            residual_products @ blend,
            min_squared_norms @ blend,
            positions @ blend,
        )
    squared_norms, is_separated = gram.diagonal(), np.floor(ranks) > np.ceil(ranks)[:, None]
    slope = gram / squared_norms[:, None]
    residual_squared_norms = squared_norms - slope * gram
    gains = (residual_products * residual_products / squared_norms)[:, None] + (
        residual_products - slope * residual_products[:, None]
    ) ** 2 / residual_squared_norms
    gains = np.where(
        is_separated & (squared_norms > min_squared_norms)[:, None] & (residual_squared_norms > min_squared_norms),
        gains,
        0,
    )
    neighbourhood_max = scipy.ndimage.maximum_filter(gains, size=3, mode="constant")
    peaks = np.argwhere((gains == neighbourhood_max) & (gains > 0))
    peaks = peaks[np.argsort(-gains[tuple(peaks.T)], kind="stable")[:_PAIR_START_COUNT]]
    return [tuple(sorted((*others, *positions[peak].tolist()))) for peak in peaks]


def _space_evenly(edges: Floats, count: int) -> Breakpoints:
    """Return `count` breakpoints evenly spaced by rank, which leaves each segment two distinct values."""
    ranks = np.arange(1, count + 1) * len(edges) // (count + 1)
    return tuple(((edges[ranks - 1] + edges[ranks]) / 2).tolist())


def _remove_breakpoints(breakpoints: Breakpoints, *dropped: float) -> Breakpoints:
    return tuple(position for position in breakpoints if position not in dropped)


def _find_earliest_intervals(edges: Floats, breakpoints: Breakpoints) -> list[int]:
    """Return the first interval that each breakpoint can be assigned to, leaving two edges to each earlier segment."""
    intervals = [-1]
    for interval in edges.searchsorted(breakpoints).tolist():
        intervals.append(max(interval - 1, intervals[-1] + 2))
    return intervals[1:]


def _find_latest_intervals(edges: Floats, breakpoints: Breakpoints) -> list[int]:
    mirrored = _find_earliest_intervals(-edges[::-1], tuple(-position for position in reversed(breakpoints)))
    return [len(edges) - 2 - interval for interval in reversed(mirrored)]


def _is_determined(edges: Floats, breakpoints: Breakpoints) -> bool:
    intervals = _find_earliest_intervals(edges, breakpoints)
    is_inside = intervals[-1] <= len(edges) - 3 and all(
        edges[interval] <= position for interval, position in zip(intervals, breakpoints, strict=True)
    )
    return is_inside and len(set(breakpoints)) == len(breakpoints)


def _find_free_intervals(edges: Floats, others: Breakpoints) -> Mask:
    """Return a mask of the intervals in which a breakpoint can be added to `others`."""
    is_free = np.zeros(len(edges) - 1, bool)
    lower_bounds, upper_bounds = (
        [-1, *_find_earliest_intervals(edges, others)],
        [*_find_latest_intervals(edges, others), len(edges) - 1],
    )
    for lower, upper in zip(lower_bounds, upper_bounds, strict=True):
        is_free[lower + 2 : upper - 1] = True
    return is_free
