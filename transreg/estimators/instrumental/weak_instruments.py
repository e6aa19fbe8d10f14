"""Tests of the instruments' strength, and the Anderson-Rubin (1949) confidence set, under any covariance."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from transreg.columns import Floats
from transreg.linalg.distributions import compute_f_p_value

_GRID_SIZE = 2001  # angles at which the Anderson-Rubin statistic is evaluated, to bracket the limits of its set


class InstrumentEffects(NamedTuple):
    """The coefficients of the k excluded instruments in one regression on all the instruments."""

    values: Floats
    vcov: Floats
    df: float  # the denominator degrees of freedom of their joint test
    statistic: float  # the F statistic of that test


type EffectsEstimator = Callable[[Floats], InstrumentEffects]
"""Returns the effects for the response [y, X_e] @ weights, given the weights."""


class FirstStageTests(NamedTuple):
    """For each endogenous column in `names`, the F test that its `instrument_count` excluded instruments are zero."""

    names: tuple[str, ...]
    statistics: tuple[float, ...]
    p_values: tuple[float, ...]
    instrument_count: int


class AndersonRubinCurve(NamedTuple):
    """The Anderson-Rubin statistic at each coefficient b = `estimate` + t * `unit` of the one endogenous column x.

    With u the residuals at `estimate`, the instruments' effects on y - xb are `residual_effects` - t * `slope_effects`,
    and their covariance is V0 + t V1 + t^2 V2 for the three `vcov_terms`, since a sandwich is quadratic in its
    residuals.
    """

    estimate: float
    unit: float
    residual_effects: Floats
    slope_effects: Floats
    vcov_terms: Floats
    df: float

    def compute_p_values(self, angles: Floats) -> Floats:
        """Return the p-value at each t = tan(angle). The angle makes the unbounded line a closed interval."""
        cosines, sines = np.cos(angles), np.sin(angles)
        effects = np.outer(cosines, self.residual_effects) - np.outer(sines, self.slope_effects)
        vcov = np.einsum("ta,tij->aij", [cosines**2, cosines * sines, sines**2], self.vcov_terms)
        statistics = np.einsum("ai,aij,aj->a", effects, np.linalg.pinv(vcov, hermitian=True), effects)
        count = len(self.slope_effects)
        return np.asarray(compute_f_p_value(statistics / count, count, self.df))

    def compute_interval(self, level: float) -> tuple[float, float]:
        """Return the smallest interval that contains the confidence set at `level`, or NaN if the set is empty."""
        if not (np.isfinite(self.vcov_terms).all() and self.df > 0):
            return math.nan, math.nan
        angles = np.linspace(-math.pi / 2, math.pi / 2, _GRID_SIZE)
        accepted = np.flatnonzero(self.compute_p_values(angles) >= 1 - level)
        if not len(accepted):
            return math.nan, math.nan
        if accepted[0] == 0:  # both ends of the grid are the point at infinity
            return -math.inf, math.inf

        def find_limit(inside: int, outside: int) -> float:
            angle = scipy.optimize.brentq(
                lambda angle: self.compute_p_values(np.array([angle]))[0] - (1 - level), *angles[[inside, outside]]
            )
            return self.estimate + math.tan(angle) * self.unit

        first, last = int(accepted[0]), int(accepted[-1])
        return find_limit(first, first - 1), find_limit(last, last + 1)


def run_first_stage_tests(estimate_effects: EffectsEstimator, names: tuple[str, ...]) -> FirstStageTests:
    effects = [estimate_effects(weights) for weights in np.eye(len(names) + 1)[1:]]
    count = len(effects[0].values)
    p_values = (float(compute_f_p_value(effect.statistic, count, effect.df)) for effect in effects)
    return FirstStageTests(names, tuple(effect.statistic for effect in effects), tuple(p_values), count)


def build_anderson_rubin_curve(estimate_effects: EffectsEstimator, estimate: float, unit: float) -> AndersonRubinCurve:
    """Return the curve around `estimate`, whose ordinary standard error is `unit`, from three regressions."""
    residual, slope, below = (
        estimate_effects(np.array(weights)) for weights in ([1, -estimate], [0, unit], [1, -estimate - unit])
    )
    terms = np.array([residual.vcov, below.vcov - residual.vcov - slope.vcov, slope.vcov])
    return AndersonRubinCurve(estimate, unit, residual.values, slope.values, terms, residual.df)
