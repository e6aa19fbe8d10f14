"""Link functions: eta = link(mu), between the mean and the linear predictor."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from transreg.columns import Floats
from transreg.linalg.distributions import defer_special

_ArrayFunction = Callable[[Floats], Floats]

_EPSILON = float(np.finfo(float).eps)
_MAX_EXPONENT = 700  # exp overflows float64 above 709


@dataclass(frozen=True)
class Link:
    """A link function. `mean_derivative` and `mean_second_derivative` take (eta, mu) and differentiate mu by eta.

    The mean is defined only for eta > `min_eta`. `limits` has the means approached as eta goes to minus and plus
    infinity, or NaN where no response can equal that limit.
    """

    name: str
    forward: Callable[[Floats], Floats]
    inverse: Callable[[Floats], Floats]
    mean_derivative: Callable[[Floats, Floats], Floats]
    mean_second_derivative: Callable[[Floats, Floats], Floats]
    limits: tuple[float, float] = (math.nan, math.nan)
    min_eta: float = -math.inf

    @property
    def has_limits(self) -> bool:
        return not math.isnan(self.limits[0])

    def __reduce__(self) -> tuple[Callable[[str], Link], tuple[str]]:
        return get_link, (self.name,)


def _build_power_link(name: str, k: float, min_eta: float = -math.inf) -> Link:
    """Return the link with mu = eta^k."""
    return Link(
        name,
        lambda mu: mu ** (1 / k),
        lambda eta: eta**k,
        lambda eta, mu: k * eta ** (k - 1),
        lambda eta, mu: k * (k - 1) * eta ** (k - 2 if k != 1 else 0),
        min_eta=min_eta,
    )


def _build_quantile_link(
    name: str, quantile: _ArrayFunction, cdf: _ArrayFunction, pdf: _ArrayFunction, log_pdf_derivative: _ArrayFunction
) -> Link:
    """Return the link with mu = cdf(eta). The density is bounded below, because working residuals divide by it."""
    return Link(
        name,
        quantile,
        cdf,
        lambda eta, mu: np.maximum(pdf(eta), _EPSILON),
        lambda eta, mu: pdf(eta) * log_pdf_derivative(eta),
        (0, 1),
    )


LINKS = {
    link.name: link
    for link in (
        _build_power_link("identity", 1),
        _build_power_link("sqrt", 2, min_eta=0),
        _build_power_link("inverse", -1),
        _build_power_link("1/mu^2", -0.5, min_eta=0),
        Link("log", np.log, np.exp, lambda eta, mu: mu, lambda eta, mu: mu, (0, math.nan)),
        Link(
            "logit",
            defer_special("logit"),
            lambda eta: 1 / (1 + np.exp(-eta)),
            lambda eta, mu: mu * (1 - mu),
            lambda eta, mu: mu * (1 - mu) * (1 - 2 * mu),
            (0, 1),
        ),
        _build_quantile_link(
            "probit",
            defer_special("ndtri"),
            defer_special("ndtr"),
            lambda eta: np.exp(-0.5 * eta * eta) / math.sqrt(2 * math.pi),
            np.negative,
        ),
        _build_quantile_link(
            "cloglog",
            lambda mu: np.log(-np.log1p(-mu)),
            lambda eta: -np.expm1(-np.exp(eta)),
            lambda eta: np.exp(eta - np.exp(eta)),
            lambda eta: -np.expm1(np.minimum(eta, _MAX_EXPONENT)),
        ),
        _build_quantile_link(
            "cauchit",
            lambda mu: np.tan(np.pi * (mu - 0.5)),
            lambda eta: np.arctan2(1, -eta) / np.pi,
            lambda eta: 1 / (np.pi * (1 + eta * eta)),
            lambda eta: -2 * eta / (1 + eta * eta),
        ),
    )
}


def get_link(name: str) -> Link:
    return LINKS[name]
