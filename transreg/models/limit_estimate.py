"""Estimates that are infinite under separation, but whose contrasts may be finite."""

from dataclasses import dataclass, field, replace
from typing import Any, override

import numpy as np

from transreg.columns import Floats
from transreg.models.estimate import Estimate
from transreg.solvers.glm.scoring import compute_eta_limits


@dataclass(frozen=True, eq=False)
class LimitEstimate(Estimate):
    """The limit of `finite_part` along the separating directions, which its last `direction_count` aliasing rows hold.

    Linear operations apply to `finite_part` before the limit is taken, so infinite terms can cancel. `replace` resets
    `finite_part` to None, after which they apply to the limits.
    """

    finite_part: Estimate | None = field(default=None, init=False)
    direction_count: int = field(default=0, init=False)

    @override
    def __getitem__(self, index: Any) -> Estimate:
        selected = super().__getitem__(index)
        if self.finite_part is None:
            return selected
        return attach_finite_part(selected, self.finite_part[index], self.direction_count)

    @override
    def __add__(self, other: Estimate) -> Estimate:
        if self.finite_part is None or not isinstance(other, LimitEstimate) or other.finite_part is None:
            return super().__add__(other)
        return take_limit(self.finite_part + other.finite_part, self.direction_count)

    @override
    def __mul__(self, factor: float | Floats) -> Estimate:
        if self.finite_part is None:
            return super().__mul__(factor)
        return attach_finite_part(super().__mul__(factor), self.finite_part * factor, self.direction_count)

    @override
    def combine_linearly(self, weights: Any) -> Estimate:
        if self.finite_part is None:
            return super().combine_linearly(weights)
        return take_limit(self.finite_part.combine_linearly(weights), self.direction_count)

    @override
    def add_constant(self, constant: float) -> Estimate:
        if self.finite_part is None:
            return super().add_constant(constant)
        return take_limit(self.finite_part.add_constant(constant), self.direction_count)


def take_limit(finite_part: Estimate, direction_count: int) -> Estimate:
    """Return the limit of `finite_part`: infinite, with a zero Jacobian, where a separating direction changes it."""
    aliasing, projections = np.split(finite_part.aliasing, [-direction_count])
    limits = np.asarray(compute_eta_limits(projections))
    masked = replace(finite_part, aliasing=aliasing) * np.where(limits == 0, 1.0, 0.0)
    return attach_finite_part(replace(masked, value=finite_part.value + limits), finite_part, direction_count)


def attach_finite_part(limit: Estimate, finite_part: Estimate, direction_count: int) -> Estimate:
    """Return `limit` as the `LimitEstimate` of `finite_part`."""
    result = LimitEstimate(limit.value, limit.jacobian, limit.aliasing, limit.covariance)
    vars(result).update(finite_part=finite_part, direction_count=direction_count)
    return result


def get_finite_part(estimate: Estimate) -> Estimate | None:
    """Return the finite part of `estimate` if any of its values is infinite under separation, or else None."""
    return estimate.finite_part if isinstance(estimate, LimitEstimate) and np.isinf(estimate.value).any() else None
