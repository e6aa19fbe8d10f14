"""Binning of rows along an axis, for a binary response or too many rows to draw individually."""

from typing import NamedTuple

import numpy as np

from transreg.columns import Codes, Floats
from transreg.linalg.group_sums import sum_by_code

_MIN_BINS, _MAX_BINS = 4, 30


class Bins(NamedTuple):
    """`codes` has each row's bin index, or -1 for none. `median_rows` has the index of each bin's median row."""

    codes: Codes
    median_rows: Codes

    def sum_values(self, values: Floats) -> Floats:
        return sum_by_code(self.codes + 1, values, len(self.median_rows) + 1)[1:]

    @np.errstate(all="ignore")
    def average_values(self, values: Floats, weights: Floats) -> Floats:
        return self.sum_values(np.where(weights > 0, values, 0) * weights) / self.sum_values(weights)


def assign_bins(x: Floats, grouped: bool = False, panel_fraction: float = 1.0) -> Bins:
    """Return bins of about equal counts that keep ties together; one for each value if `grouped` or there are few.

    The bin count is sqrt(n) / 2, from `_MIN_BINS` to `_MAX_BINS` times the series' `panel_fraction`.
    """
    rows = np.flatnonzero(np.isfinite(x))
    rows = rows[np.argsort(x[rows], kind="stable")]
    _, bin_codes, counts = np.unique(x[rows], return_inverse=True, return_counts=True)
    max_bins = max(min(np.sqrt(len(rows)) / 2, _MAX_BINS * panel_fraction), _MIN_BINS)
    if not grouped and len(counts) > max_bins:
        centres = (np.cumsum(counts) - counts / 2) / len(rows)
        bin_codes = np.unique((centres * int(max_bins)).astype(np.intp), return_inverse=True)[1][bin_codes]
    codes, sizes = np.full(len(x), -1, np.intp), np.bincount(bin_codes)
    codes[rows] = bin_codes
    return Bins(codes, rows[np.cumsum(sizes) - (sizes + 1) // 2])
