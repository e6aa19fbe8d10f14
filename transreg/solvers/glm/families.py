"""Exponential families: the variance as a function of the mean, with the corresponding deviance and likelihood."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy

from transreg.columns import Floats, Mask
from transreg.errors import TransregError, format_list, suggest_name
from transreg.printing import format_number
from transreg.solvers.glm.links import LINKS, Link

_EPSILON = float(np.finfo(float).eps)
_MIN_MEAN = 1e-100  # its cube, the inverse Gaussian variance, is still a normal float


@dataclass(frozen=True)
class Family(ABC):
    """A family with Var(y) = dispersion * V(mu) / weight. The first of `links` is the default link."""

    name: ClassVar[str]
    links: ClassVar[tuple[str, ...]]
    has_estimated_dispersion: ClassVar[bool] = True  # if false, the dispersion is 1
    has_likelihood: ClassVar[bool] = True
    mean_range: ClassVar[tuple[float, float]] = (0, math.inf)
    invalid_response_message: ClassVar[tuple[str, str]] = (
        "",
        "",
    )  # the error text for an invalid response: (cause, remedy)

    @property
    def title(self) -> str:
        """The family's name in R's printed tables."""
        return self.name

    @property
    def has_dispersion_in_likelihood(self) -> bool:
        """Whether the log-likelihood depends on an estimated dispersion, which information criteria then count."""
        return self.has_estimated_dispersion

    @abstractmethod
    def compute_variance(self, mu: Floats) -> Floats:
        """Return the variance function V(mu)."""

    @abstractmethod
    def compute_unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        """Return each row's deviance at weight 1."""

    @abstractmethod
    def compute_log_density(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> Floats:
        """Return each row's contribution to the log-likelihood, by R's conventions. `weights` must be positive."""

    @abstractmethod
    def compute_cdf_bounds(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> tuple[Floats, Floats]:
        """Return P(Y < y) and P(Y <= y)."""

    def get_dispersion_divisor(self, row_count: int, weight: float) -> float:
        """Return the divisor of the deviance in the dispersion estimate that the log-likelihood uses."""
        return weight

    def is_invalid_response(self, y: Floats) -> Mask:
        return (y < self.mean_range[0]) | (y > self.mean_range[1])

    def compute_initial_mean(self, y: Floats, weights: Floats | float, mean: float) -> Floats:
        """Return initial means for IRLS: `y`, shifted away from values where the link or the variance is singular."""
        return y

    def clip_mean(self, mu: Floats) -> Floats:
        """Return `mu` clipped away from the ends of its range, where the variance is zero."""
        return np.maximum(mu, _MIN_MEAN)


class Gaussian(Family):
    name, links, mean_range = "gaussian", ("identity", "log", "inverse", "sqrt"), (-math.inf, math.inf)

    def compute_variance(self, mu: Floats) -> Floats:
        return np.ones_like(mu)

    def compute_unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        return np.square(y - mu)

    def compute_log_density(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> Floats:
        return -(np.log(2 * np.pi * dispersion / weights) + 1) / 2

    def compute_cdf_bounds(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> tuple[Floats, Floats]:
        return (scipy.special.ndtr((y - mu) * np.sqrt(weights / dispersion)),) * 2

    def get_dispersion_divisor(self, row_count: int, weight: float) -> float:
        return row_count

    def clip_mean(self, mu: Floats) -> Floats:
        return mu


class Binomial(Family):
    """The response is the proportion of successes, and the weights are the numbers of trials."""

    name, links = "binomial", ("logit", "probit", "cloglog", "cauchit", "log", "identity")
    has_estimated_dispersion, mean_range = False, (0, 1)
    invalid_response_message = (
        "is outside 0 to 1",
        "A binomial response is 0 and 1, two categories, a proportion, or cbind(successes, failures) with no negative "
        'count. For counts with no upper limit, use family="poisson".',
    )

    def compute_variance(self, mu: Floats) -> Floats:
        return mu * (1 - mu)

    def compute_unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        return 2 * (_compute_y_log_ratio(y, mu) + _compute_y_log_ratio(1 - y, 1 - mu))

    def compute_log_density(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> Floats:
        trials, successes = np.round(weights), np.round(weights * y)
        log_binomial_coefficient = -np.log1p(trials) - scipy.special.betaln(successes + 1, trials - successes + 1)
        return (
            log_binomial_coefficient
            + scipy.special.xlogy(successes, mu)
            + scipy.special.xlog1py(trials - successes, -mu)
        )

    def compute_cdf_bounds(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> tuple[Floats, Floats]:
        trials = np.maximum(np.round(weights), 1)
        return _compute_discrete_cdf_bounds(
            y * trials, lambda k: np.where(k < trials, scipy.special.betainc(trials - k, k + 1, 1 - mu), 1)
        )

    def compute_initial_mean(self, y: Floats, weights: Floats | float, mean: float) -> Floats:
        return (weights * y + 0.5) / (weights + 1)

    def clip_mean(self, mu: Floats) -> Floats:
        return np.minimum(np.maximum(mu, _EPSILON), 1 - _EPSILON)


class QuasiBinomial(Binomial):
    name, has_estimated_dispersion, has_likelihood = "quasibinomial", True, False


class Poisson(Family):
    name, links, has_estimated_dispersion = "poisson", ("log", "identity", "sqrt", "inverse"), False
    invalid_response_message = ("is negative", 'This family is for counts and amounts. Use family="gaussian", or lm.')

    def compute_variance(self, mu: Floats) -> Floats:
        return mu

    def compute_unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        return 2 * (_compute_y_log_ratio(y, mu) - (y - mu))

    def compute_log_density(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> Floats:
        return weights * np.where(is_integer_valued(y), _compute_poisson_log_density(y, mu), -np.inf)

    def compute_cdf_bounds(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> tuple[Floats, Floats]:
        return _compute_discrete_cdf_bounds(y, lambda k: scipy.special.pdtr(k, mu))

    def compute_initial_mean(self, y: Floats, weights: Floats | float, mean: float) -> Floats:
        return y + 0.1 * (min(mean, 1) or 1)


class QuasiPoisson(Poisson):
    name, has_estimated_dispersion, has_likelihood = "quasipoisson", True, False


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """Var(y) = mu + mu^2 / theta. An infinite theta is the Poisson family."""

    name = "negbin"
    theta: float = math.inf

    @property
    def title(self) -> str:
        return f"Negative Binomial({format_number(round(self.theta, 4), 15)})"

    def compute_variance(self, mu: Floats) -> Floats:
        return mu + mu * mu / self.theta

    def compute_unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        if math.isinf(self.theta):
            return super().compute_unit_deviance(y, mu)
        return 2 * (_compute_y_log_ratio(y, mu) - (y + self.theta) * np.log1p((y - mu) / (mu + self.theta)))  # type: ignore[no-any-return]

    def compute_log_density(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> Floats:
        if math.isinf(theta := self.theta):
            return weights * _compute_poisson_log_density(y, mu)
        log_coefficient = -np.log(y + theta) - scipy.special.betaln(theta, y + 1)
        return weights * (log_coefficient - theta * np.log1p(mu / theta) + scipy.special.xlogy(y, mu / (mu + theta)))

    def compute_cdf_bounds(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> tuple[Floats, Floats]:
        if math.isinf(theta := self.theta):
            return super().compute_cdf_bounds(y, mu, weights, dispersion)
        return _compute_discrete_cdf_bounds(y, lambda k: scipy.special.betainc(theta, k + 1, theta / (theta + mu)))


class FixedNegativeBinomial(NegativeBinomial):
    """A given theta. As with MASS::negative.binomial, tests use the Pearson dispersion, and the likelihood does not."""

    has_estimated_dispersion = True

    @property
    def has_dispersion_in_likelihood(self) -> bool:
        return False


@dataclass(frozen=True)
class Tweedie(Family):
    """V(mu) = mu^`variance_power`, fitted by quasi-likelihood. Between 1 and 2 the response may have exact zeros."""

    name, links, has_likelihood = "tweedie", ("log", "identity", "sqrt", "inverse"), False
    invalid_response_message = (
        "is outside the family's range",
        "A Tweedie response is positive, or may be zero if variance_power is below 2.",
    )
    variance_power: float = 1.5

    @property
    def title(self) -> str:
        return "Tweedie"

    def compute_variance(self, mu: Floats) -> Floats:
        return mu**self.variance_power

    def compute_unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        """Return 2 times the integral of (y - t) / V(t) from mu to y. The Box-Cox form is also exact at 1 and 2."""
        power, ratio = self.variance_power, y / mu
        first = ratio * scipy.special.boxcox(np.where(y > 0, ratio, 1), 1 - power)
        return 2 * mu ** (2 - power) * (first - scipy.special.boxcox(ratio, 2 - power))

    def compute_log_density(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> Floats:
        return np.full_like(mu, np.nan)

    def compute_cdf_bounds(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> tuple[Floats, Floats]:
        return (np.full_like(mu, np.nan),) * 2

    def is_invalid_response(self, y: Floats) -> Mask:
        return y < 0 if self.variance_power < 2 else y <= 0

    def compute_initial_mean(self, y: Floats, weights: Floats | float, mean: float) -> Floats:
        return y + 0.1 * (mean or 1)


class Gamma(Family):
    name = "Gamma"
    links: ClassVar[tuple[str, ...]] = ("inverse", "log", "identity", "sqrt")
    invalid_response_message = (
        "is zero or negative",
        'This family is for positive amounts. For amounts with zeros, use family="quasipoisson".',
    )

    def compute_variance(self, mu: Floats) -> Floats:
        return mu * mu

    def compute_unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        ratio = y / mu
        return 2 * (ratio - 1 - np.log(ratio))

    def compute_log_density(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> Floats:
        scaled = y / (mu * dispersion)
        return weights * (np.log(scaled) / dispersion - scaled - np.log(y) - math.lgamma(1 / dispersion))  # type: ignore[no-any-return]

    def compute_cdf_bounds(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> tuple[Floats, Floats]:
        return (scipy.special.gammainc(weights / dispersion, weights / dispersion * y / mu),) * 2

    def is_invalid_response(self, y: Floats) -> Mask:
        return y <= 0


class InverseGaussian(Gamma):
    name, links = "inverse.gaussian", ("1/mu^2", "inverse", "log", "identity", "sqrt")

    def compute_variance(self, mu: Floats) -> Floats:
        return mu * mu * mu

    def compute_unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        return np.square((y - mu) / mu) / y

    def compute_log_density(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> Floats:
        return -weights * (math.log(2 * math.pi * dispersion) + 1 + 3 * np.log(y)) / 2

    def compute_cdf_bounds(self, y: Floats, mu: Floats, weights: Floats, dispersion: float) -> tuple[Floats, Floats]:
        shape = weights / dispersion
        root = np.sqrt(shape / y)
        mirrored = np.exp(2 * shape / mu + scipy.special.log_ndtr(-root * (y / mu + 1)))
        return (scipy.special.ndtr(root * (y / mu - 1)) + mirrored,) * 2


FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        Gaussian(),
        Binomial(),
        QuasiBinomial(),
        Poisson(),
        QuasiPoisson(),
        Gamma(),
        InverseGaussian(),
        NegativeBinomial(),
        Tweedie(),
    )
}


def resolve_family_and_link(
    family: object, link: object = None, theta: object = None, variance_power: object = None
) -> tuple[Family, Link]:
    """Return the objects for the case-insensitive names `family` and `link`. None selects the default link.

    `theta` fixes the shape of "negbin", and "tweedie" requires `variance_power`.
    """
    names = {name.lower(): name for name in FAMILIES}
    if not isinstance(family, str) or family.lower() not in names:
        hint = suggest_name(family, FAMILIES) if isinstance(family, str) else ""
        hint = ' Pass link separately, as in family="binomial", link="probit".' if "(" in f"{family!r:.30}" else hint
        raise TransregError(f"family must be one of {', '.join(map(repr, FAMILIES))}, not {family!r:.60}.{hint}")
    resolved = _apply_parameters(FAMILIES[names[family.lower()]], theta, variance_power)
    if link is None:
        return resolved, LINKS[resolved.links[0]]
    if not isinstance(link, str) or link.lower() not in resolved.links:
        choices = format_list([repr(name) for name in resolved.links])
        raise TransregError(f"the link of the {resolved.name} family must be one of {choices}, not {link!r:.60}.")
    return resolved, LINKS[link.lower()]


def _apply_parameters(family: Family, theta: object, variance_power: object) -> Family:
    """Return `family` with its `theta` or `variance_power`. Raise `TransregError` if either is invalid for it."""

    def as_finite_number(value: object) -> float:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        return float(value) if is_number and abs(value) < 1e300 else math.nan  # type: ignore[arg-type]

    for name, value, owner in (("theta", theta, "negbin"), ("variance_power", variance_power, "tweedie")):
        if value is not None and family.name != owner:
            raise TransregError(f'{name} applies only to family="{owner}", but family is "{family.name}".')
    if isinstance(family, Tweedie):
        if not (power := as_finite_number(variance_power)) >= 1:
            raise TransregError(
                f'family="tweedie" needs a variance_power of at least 1, not {variance_power!r:.60}. '
                "For amounts with exact zeros, use one between 1 and 2, as in variance_power=1.5."
            )
        return Tweedie(power)
    if theta is None:
        return family
    if not (shape := as_finite_number(theta)) > 0:
        raise TransregError(f"theta must be a positive, finite number, not {theta!r:.60}. Omit it to estimate it.")
    return FixedNegativeBinomial(shape)


def is_integer_valued(counts: Floats, tolerance: float = 1e-7) -> Mask:
    return np.abs(counts - np.round(counts)) <= tolerance + 1e-12 * counts  # type: ignore[no-any-return]


def _compute_discrete_cdf_bounds(counts: Floats, cdf: Callable[[Floats], Any]) -> tuple[Floats, Floats]:
    counts = np.round(counts)
    return np.where(counts > 0, cdf(counts - 1), 0), cdf(counts)


def _compute_y_log_ratio(y: Floats, mu: Floats) -> Floats:
    """Return y log(y / mu), which is 0 at y = 0."""
    return y * np.log(np.maximum(y, _MIN_MEAN) / mu)


def _compute_poisson_log_density(y: Floats, mu: Floats) -> Floats:
    return scipy.special.xlogy(y, mu) - mu - scipy.special.gammaln(y + 1)
