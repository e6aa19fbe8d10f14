"""Absorbed levels that a generalised linear model would predict perfectly, such as a firm whose counts are all zero.

Their effects are infinite and their rows carry no information on the coefficients, so they are dropped, as in fixest.
"""

from dataclasses import replace

import numpy as np

from transreg.columns import Floats
from transreg.errors import DataError
from transreg.linalg.group_sums import GroupSums, merge_sums, sum_by_group
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.solvers.glm.links import Link


def drop_perfect_groups(rows: FittingData, link: Link) -> tuple[Design, tuple[Floats, ...]]:
    """Return the design without those levels, and the directions of separation that they give the original design.

    Dropping some levels can create others, so passes repeat until none remain.
    """
    original, directions = rows.design, []
    parameter_indices = [original.width + np.arange(part.start, part.stop) for part in original.level_slices]
    while rows.design.absorbed and not np.isnan(link.limits).all():
        factors, counts = list(rows.design.absorbed), _count_rows_at_limits(rows, link)
        perfect_masks = [(np.abs(limit_balance) == count) & (count > 0) for count, limit_balance in counts]
        if (k := next((k for k, is_perfect in enumerate(perfect_masks) if is_perfect.any()), None)) is None:
            break
        count, is_perfect = counts[k][0], perfect_masks[k]
        if count[is_perfect].sum() == count.sum():
            raise DataError(
                f"there is nothing to fit: the levels of {factors[k].label} alone predict the response perfectly, "
                "as it never varies within one. Leave that factor out."
            )
        directions.append(np.zeros(original.parameter_count))
        directions[-1][parameter_indices[k]] = np.sign(counts[k][1]) * is_perfect
        parameter_indices[k] = parameter_indices[k][~is_perfect]
        factors[k] = replace(
            factors[k],
            grouping=factors[k].grouping.select_levels(~is_perfect),
            dropped_levels=factors[k].dropped_levels + int(is_perfect.sum()),
            dropped_rows=factors[k].dropped_rows + int(count[is_perfect].sum()),
        )
        rows = replace(rows, design=replace(rows.design, absorbed=tuple(factors)))
    return rows.design, tuple(directions)


def _count_rows_at_limits(rows: FittingData, link: Link) -> list[Floats]:
    """Return a (2, levels) array per factor: the rows with weight, and those at the upper limit minus the lower."""
    sizes, (low, high) = [len(factor.grouping) for factor in rows.design.absorbed], link.limits

    def sum_frame(frame: ModelFrame) -> list[GroupSums]:
        assert frame.response is not None
        limit_balance = (frame.response == high).astype(float) - (frame.response == low)
        has_weight = None if frame.weights is None else np.sign(frame.weights)
        columns = [has_weight, limit_balance if has_weight is None else limit_balance * has_weight]
        return [sum_by_group(codes, columns, size) for codes, size in zip(frame.groups, sizes, strict=True)]

    return [
        group_sums.sums for group_sums in rows.reduce(sum_frame, lambda a, b: list(map(merge_sums, a, b, strict=True)))
    ]
