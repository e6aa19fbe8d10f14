"""The conditional distribution of the response, given its linear predictor."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

import numpy as np
lazy from scipy import stats

from transreg.columns import Floats
from transreg.solvers.glm.families import FAMILIES, Binomial, Family, Gamma, Gaussian, InverseGaussian, Poisson
from transreg.solvers.glm.links import LINKS, Link


class Support(Enum):
    """The set of values that a family allows for the response."""

    REAL = auto()
    POSITIVE = auto()
    NON_NEGATIVE = auto()
    COUNT = auto()
    PROPORTION = auto()


@dataclass(frozen=True)
class ResponseModel(ABC):
    """The distribution of the left side: its mean is `link.inverse(eta)` and its variance follows `family`.

    It holds no data, so a pass over the rows may carry it.
    """

    family: Family
    link: Link
    success_level: str | None = None
    """The category that counts as 1, for a binomial response with two categories."""

    has_additive_errors: ClassVar[bool]
    """Whether the left side is the linear predictor plus an error.

    If so, any transformation is applied to the response, and inverting it gives a median. Otherwise the link is applied
    to the mean, and inverting it gives that mean.
    """

    @property
    @abstractmethod
    def label(self) -> str:
        """The name of the distribution in a table that compares models, such as "lm" or "binomial (probit)"."""

    @property
    def support(self) -> Support:
        match self.family:
            case Binomial():
                return Support.PROPORTION
            case Poisson():
                return Support.COUNT if self.family.has_likelihood else Support.NON_NEGATIVE
            case Gaussian():
                return Support.REAL
            case Gamma():
                return Support.POSITIVE
        return Support.NON_NEGATIVE

    @property
    def is_gaussian(self) -> bool:
        """Whether the left side is normal with constant variance, under any link."""
        return self.support is Support.REAL

    @property
    def is_discrete(self) -> bool:
        """Whether the likelihood is a probability of whole counts, and not a density."""
        return self.family.has_likelihood and self.support in (Support.COUNT, Support.PROPORTION)

    @property
    def has_estimated_dispersion(self) -> bool:
        return self.family.has_estimated_dispersion

    @property
    def has_equal_dispersion_assumption(self) -> bool:
        """Whether the mean alone fixes the variance, as in the Poisson and binomial families."""
        return self.family.name in ("poisson", "binomial")

    def build_distribution(self, mean: Floats, dispersion: Floats | float) -> Any:
        """Return the frozen SciPy distribution of a continuous left side with this `mean` and `dispersion`."""
        match self.family:
            case InverseGaussian():
                return stats.invgauss(mean * dispersion, scale=1 / dispersion)
            case Gamma():
                return stats.gamma(1 / dispersion, scale=mean * dispersion)
        return stats.norm(mean, np.sqrt(dispersion))


@dataclass(frozen=True)
class AdditiveErrorResponse(ResponseModel):
    """g(y) = eta + error, where g is the transformation written on the left side."""

    family: Family = FAMILIES["gaussian"]
    link: Link = LINKS["identity"]
    has_additive_errors = True

    @property
    def label(self) -> str:
        return "lm"


@dataclass(frozen=True)
class LinkedResponse(ResponseModel):
    """link(E[y]) = eta, with Var(y) = dispersion * family.variance(E[y]) / weight."""

    has_additive_errors = False

    @property
    def label(self) -> str:
        is_default_link = self.link.name == self.family.links[0]
        return self.family.name if is_default_link else f"{self.family.name} ({self.link.name})"
