"""Exact quantiles in bounded memory, by multi-pass selection (Munro and Paterson, 1980).

The first pass reduces the sorted values to a sketch with a bounded rank error, and each later pass keeps only the
values that the sketch cannot exclude. One block takes one pass, up to tens of millions of rows take two, and each
further pass multiplies that limit by about ten thousand.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transreg.columns import Codes, Floats, Value, describe_kind
from transreg.errors import TransregError
from transreg.passes.scheduler import PassGenerator, measure
from transreg.public import public

FIRST_SKETCH = 2**13
LATER_SKETCH = 2**20  # values for all ranks together, so memory does not grow with their number
_MAX_COMPARED_BRACKETS = 6  # with more brackets, sorting a block is cheaper than comparing it with every edge

Bracket = tuple[float, float]


class QuantileSketch(NamedTuple):
    """Every `step`-th of the `size` sorted values strictly inside any bracket. Ranks undercount by at most `error`."""

    values: Floats
    size: int
    counts_below: Codes  # for each bracket, the counts of values before its interior and before its upper end
    minimum: float
    maximum: float
    step: int = 1
    error: int = 0

    def thin_to_step(self, step: int) -> QuantileSketch:
        """Return the sketch with every `step`-th of the original values. `step` is a multiple of the current one."""
        stride = step // self.step
        added_error = min(stride - 1, len(self.values)) * self.step
        return self._replace(values=self.values[stride - 1 :: stride], step=step, error=self.error + added_error)

    def bracket_rank(self, rank: int) -> Bracket:
        """Return a closed interval containing the value at `rank`. Its ends are data values, so ties cannot stall."""
        if rank in (0, self.size - 1):
            end = self.maximum if rank else self.minimum
            return end, end
        low, high = min((rank - self.error) // self.step, len(self.values) - 1), rank // self.step
        return (
            float(self.values[low]) if low >= 0 else self.minimum,
            float(self.values[high]) if high < len(self.values) else self.maximum,
        )


@dataclass(frozen=True, eq=False)
class SketchStatistic:
    """Sketches, in at most `capacity` values, those in the half-open intervals whose sorted ends are `edges`."""

    edges: Floats
    capacity: int

    def summarise(self, values: Value) -> QuantileSketch:
        if not isinstance(values, np.ndarray):
            raise TransregError(f"quantiles need numbers, but were given {describe_kind(values)}.")
        if self.edges[-1] < math.inf and len(self.edges) <= 2 * _MAX_COMPARED_BRACKETS:
            before = values < self.edges[:, None]
            counts_below = np.array([np.count_nonzero(row) for row in before])
            inside = np.sort(values[np.logical_xor.reduce(before)])  # before an odd number of edges
        else:
            ordered = np.sort(values)
            counts_below = ordered.searchsorted(self.edges)
            inside = np.concatenate([ordered[start:stop] for start, stop in counts_below.reshape(-1, 2).tolist()])
        ends = (float(inside[0]), float(inside[-1])) if len(inside) else (math.inf, -math.inf)
        return QuantileSketch(inside, len(inside), counts_below, *ends)

    def merge(self, first: QuantileSketch, second: QuantileSketch) -> QuantileSketch:
        size, step = first.size + second.size, max(first.step, second.step)
        while size > self.capacity * step:
            step *= 2
        first, second = first.thin_to_step(step), second.thin_to_step(step)
        values = np.concatenate([first.values, second.values])
        values.sort()
        ends = min(first.minimum, second.minimum), max(first.maximum, second.maximum)
        return QuantileSketch(
            values, size, first.counts_below + second.counts_below, *ends, step, first.error + second.error
        )


def compute_order_statistics(
    argument: object, choose: Callable[[int], Sequence[int]]
) -> PassGenerator[tuple[int, list[float]]]:
    """Return the count of finite values of `argument`, and the values at the zero-based ranks `choose(count)`."""
    sketch = yield from _request_sketch(argument, [(-math.inf, math.inf)], FIRST_SKETCH)
    count, infinite_count = sketch.size, int(sketch.counts_below[0])
    ranks = choose(count) if count else ()
    bounds = {rank: sketch.bracket_rank(rank) for rank in ranks}
    while unresolved := {rank: interval for rank, interval in bounds.items() if interval[0] < interval[1]}:
        brackets = _merge_overlapping(unresolved.values())
        sketch = yield from _request_sketch(argument, brackets, LATER_SKETCH)
        starts, stops = sketch.counts_below[::2] - infinite_count, sketch.counts_below[1::2] - infinite_count
        skipped = stops - np.cumsum(stops - starts)  # the count of values before each bracket that are in no bracket
        bracket_indices = (
            np.searchsorted([low for low, _ in brackets], [low for low, _ in unresolved.values()], "right") - 1
        )
        for rank, bracket_index in zip(unresolved, bracket_indices.tolist(), strict=True):
            low, high = brackets[bracket_index]
            if starts[bracket_index] <= rank < stops[bracket_index]:
                interval = sketch.bracket_rank(rank - int(skipped[bracket_index]))
                bounds[rank] = max(interval[0], low), min(interval[1], high)
            else:
                bounds[rank] = (low, low) if rank < starts[bracket_index] else (high, high)
    return count, [bounds[rank][0] for rank in ranks]


@public
def quantiles(argument: object, probabilities: Sequence[float]) -> PassGenerator[tuple[float, ...]]:
    """Return R's type 7 quantiles of the finite values of `argument`, or NaN if there are none. Use with `yield from`.

    `Transform` shows it in a function for formulas. Here it is run directly, on a single block:

    >>> import numpy as np
    >>> from transreg.passes.scheduler import run_passes
    >>> block = {"x": np.array([1.0, 2.0, 4.0])}
    >>> learner = quantiles("x", [0.5, 0.75])
    >>> run_passes(learner, lambda summarise, merge: summarise(block), lambda name, block: block[name])
    (2.0, 3.0)
    """
    if not all(0 <= p <= 1 for p in probabilities):
        raise TransregError("the probabilities of quantiles must be between 0 and 1.")

    def get_adjacent_ranks(count: int) -> list[int]:
        return [side(1 + (count - 1) * p) - 1 for p in probabilities for side in (math.floor, math.ceil)]

    count, values = yield from compute_order_statistics(argument, get_adjacent_ranks)
    if not count:
        return (math.nan,) * len(probabilities)
    fractions = [(1 + (count - 1) * p) % 1 for p in probabilities]
    pairs = zip(values[::2], values[1::2], fractions, strict=True)
    return tuple(low if low == high else (1 - fraction) * low + fraction * high for low, high, fraction in pairs)


def _request_sketch(argument: object, brackets: Sequence[Bracket], capacity: int) -> PassGenerator[QuantileSketch]:
    edges = [edge for low, high in brackets for edge in (math.nextafter(low, math.inf), high)]
    return measure(SketchStatistic(np.array(edges), capacity), argument)


def _merge_overlapping(brackets: Iterable[Bracket]) -> list[Bracket]:
    """Return `brackets` sorted, with overlapping ones merged."""
    merged: list[Bracket] = []
    for low, high in sorted(brackets):
        if merged and low < merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], high)
        else:
            merged.append((low, high))
    return merged
