"""Monotone maps between a response and scores that are standard normal if the model's distribution is right.

Each uses only the mean and variance that the model gives a row. The scores of a discrete response are the randomised
quantile residuals of Dunn and Smyth (1996).
"""

from typing import Any, Literal, NamedTuple

import numpy as np
lazy from scipy import special, stats

from transreg.columns import Floats
from transreg.models.response_model import ResponseModel, Support
from transreg.solvers.glm.families import is_integer_valued

DistributionName = Literal["normal", "count", "gamma", "trials", "beta"]

_MIN_TAIL = 1e-12  # probabilities are clipped this far from 0 and 1
_MIN_MEAN = 1e-12
_MIN_OVERDISPERSION = 1 + 1e-6  # at this ratio of variance to mean, a negative binomial is in effect a Poisson
_MAX_BETA_VARIANCE = 0.99  # as a fraction of the variance of a 0/1 response with the same mean


class ReferenceDistribution(NamedTuple):
    """A two-parameter distribution on the response's support.

    "count" is negative binomial. "trials" is a proportion of whole trials: a beta variable cut into trials + 1 equal
    cells. Under "gamma", values below `resolution` are zero.
    """

    name: DistributionName
    resolution: float = 0.0

    def to_scores(self, y: Floats, mean: Floats, variance: Floats, trials: Floats, uniforms: Floats) -> Floats:
        """Return the score of each `y`. `uniforms` select a point within the probability of a discrete value."""
        if self.name == "normal":
            return (y - mean) / np.sqrt(variance)
        match self.name:
            case "count":
                ends = np.round(y) - 1, np.round(y)
            case "trials":
                ends = y * trials / (trials + 1), (y * trials + 1) / (trials + 1)
            case _:
                ends = y, np.maximum(y, self.resolution)
        distribution, parameters = self._get_parameters(mean, variance, trials)
        below, through = (distribution.cdf(end, *parameters) for end in ends)
        return special.ndtri((below + uniforms * (through - below)).clip(_MIN_TAIL, 1 - _MIN_TAIL))  # type: ignore[no-any-return]

    def from_scores(self, scores: Floats, mean: Floats, variance: Floats, trials: Floats) -> Floats:
        """Return the response at each of `scores`, which is a whole number of events if it is discrete."""
        if self.name == "normal":
            return mean + scores * np.sqrt(variance)  # type: ignore[no-any-return]
        distribution, parameters = self._get_parameters(mean, variance, trials)
        y: Floats = distribution.ppf(special.ndtr(scores).clip(_MIN_TAIL, 1 - _MIN_TAIL), *parameters)
        if self.name == "trials":
            return np.minimum(np.floor(y * (trials + 1)) / trials, 1)
        return np.where(y < self.resolution, 0, y)

    def _get_parameters(self, mean: Floats, variance: Floats, trials: Floats) -> tuple[Any, tuple[Any, ...]]:
        """Return the SciPy distribution, and its parameters by the method of moments."""
        mean = np.maximum(mean, _MIN_MEAN)
        if self.name == "count":
            ratio = np.maximum(variance / mean, _MIN_OVERDISPERSION)
            return stats.nbinom, (mean / (ratio - 1), 1 / ratio)
        if self.name == "gamma":
            return stats.gamma, (mean * mean / variance, 0, variance / mean)
        if self.name == "trials":  # the moments of (successes + U) / (trials + 1), for a uniform U
            mean, variance = (trials * mean + 0.5) / (trials + 1), (trials**2 * variance + 1 / 12) / (trials + 1) ** 2
        mean = np.minimum(mean, 1 - _MIN_MEAN)
        size = np.maximum(mean * (1 - mean) / variance, 1 / _MAX_BETA_VARIANCE) - 1
        return stats.beta, (mean * size, (1 - mean) * size)


def choose_reference_distribution(response: ResponseModel, y: Floats, weights: Floats | None) -> ReferenceDistribution:
    """Return the distribution for the support of `response`, which is discrete if the observed `y` are."""
    if response.support is Support.REAL:
        return ReferenceDistribution("normal")
    if response.support is Support.PROPORTION:
        has_trials = weights is not None and is_integer_valued(np.append(weights, weights * y), 1e-3).all()
        return ReferenceDistribution("trials" if has_trials else "beta")
    if response.support is not Support.POSITIVE and response.family.name != "tweedie" and is_integer_valued(y).all():
        return ReferenceDistribution("count")
    return ReferenceDistribution("gamma", float(y[y > 0].min(initial=y.max())) if y.min() == 0 else 0.0)
