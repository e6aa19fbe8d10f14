"""The curves of a gam, each with its columns, penalties, effective degrees of freedom and test."""

import math
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.linalg.quadratic_forms import compute_mixture_p_value
from transreg.matrix.design import Design
from transreg.transforms.smooths import Smooth

_RANK_TOLERANCE = 1e-13  # relative to the largest eigenvalue of a curve's covariance


class Curve(NamedTuple):
    """One smooth function: a smooth term, or one level of a term with a factor `by`. `variable` indexes the design."""

    label: str
    columns: slice
    variable: int
    smooth: Smooth

    @property
    def is_fully_penalised(self) -> bool:
        """Whether the penalty shrinks the curve to zero, as for a cyclic spline, and not to a line."""
        return bool(self.smooth.penalties.any(axis=0).all())


class CurveTest(NamedTuple):
    """The test that a curve is zero. `statistic` is on the chi-squared scale."""

    ref_df: float
    statistic: float
    p_value: float
    denominator_df: float = math.inf


def list_curves(design: Design) -> tuple[Curve, ...]:
    curves = []
    for block in design.non_intercept_blocks:
        variable = design.variables[block.variables[0]]
        if isinstance(smooth := variable.expr.transform, Smooth):
            width = len(smooth.combination)
            for position, suffix in enumerate(smooth.suffixes):
                columns = slice(block.start + position * width, block.start + (position + 1) * width)
                curves.append(Curve(smooth.label + suffix, columns, block.variables[0], smooth))
    return tuple(curves)


def build_penalties(design: Design) -> Floats:
    """Return the diagonal of each penalty matrix, of shape (smoothing parameters, columns)."""
    blocks = [
        np.pad(curve.smooth.penalties, ((0, 0), (curve.columns.start, design.width - curve.columns.stop)))
        for curve in list_curves(design)
    ]
    return np.vstack([np.zeros((0, design.width)), *blocks])


def run_truncated_wald_test(
    values: Floats, covariance: Floats, rank: float, denominator_df: float, orientation: Floats
) -> CurveTest:
    """Return the test of Wood (2013a), which inverts `covariance` to a fractional `rank`.

    `values` are the curve's fitted values in an orthonormal basis. The statistic has a cross term whose sign is
    arbitrary, so the p-value is the mean over both signs. The statistic has the sign given by principal axes that point
    along `orientation`, and has no cross term if that is zero.
    """
    if not np.isfinite(covariance).all() or not covariance.any():
        return CurveTest(rank, math.nan, math.nan)
    variances, axes = (part[..., ::-1] for part in np.linalg.eigh(covariance))
    available = int(np.count_nonzero(variances > _RANK_TOLERANCE * variances[0]))
    scores = np.append(values @ axes[:, :available] / np.sqrt(variances[:available]), 0)
    rank = min(max(rank, 1), available)
    whole, fraction = int(rank), rank % 1
    statistic = scores[:whole] @ scores[:whole] + fraction * scores[whole] ** 2
    cross_term = math.sqrt(2 * fraction * (1 - fraction)) * scores[whole - 1] * scores[whole]
    larger = (1 + fraction + math.sqrt(1 - fraction**2)) / 2
    weights = np.append(np.ones(whole - 1), (larger, max(1 + fraction - larger, 0)))
    p_values = [
        compute_mixture_p_value(statistic + term, weights, denominator_df) for term in (cross_term, -cross_term)
    ]
    sign = np.sign(orientation @ axes[:, whole - 1 : whole + 1]).prod()
    return CurveTest(rank, float(statistic + sign * cross_term), sum(p_values) / 2, denominator_df)


def run_variance_component_test(
    coefficients: Floats, information: Floats, null_covariance: Floats, denominator_df: float
) -> CurveTest:
    """Return the test of Wood (2013b) for a fully penalised curve, whose statistic is b' `information` b."""
    if not (np.isfinite(null_covariance).all() and np.isfinite(information).all()):
        return CurveTest(len(coefficients), math.nan, math.nan)
    values, vectors = np.linalg.eigh(information)
    root = vectors * np.sqrt(values.clip(0))
    weights, statistic = np.linalg.eigvalsh(root.T @ null_covariance @ root), np.sum((coefficients @ root) ** 2)
    p_value = compute_mixture_p_value(statistic, weights.clip(0), denominator_df)
    return CurveTest(len(coefficients), float(statistic), p_value, denominator_df)
