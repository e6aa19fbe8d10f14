"""Monotone functions with closed-form inverses: the steps into which an invertible transform decomposes."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from transreg.columns import Floats

Interval = tuple[float, float]

REAL_LINE, POSITIVE_REALS = (-math.inf, math.inf), (0.0, math.inf)


class Monotone(Protocol):
    """A function that is strictly monotone on its `domain`."""

    @property
    def domain(self) -> Interval: ...

    def forward(self, x: Floats) -> Floats: ...

    def inverse(self, u: Floats) -> Floats: ...


@dataclass(frozen=True)
class Affine:
    slope: float
    intercept: float = 0.0
    domain = REAL_LINE

    def forward(self, x: Floats) -> Floats:
        return x * self.slope + self.intercept

    def inverse(self, u: Floats) -> Floats:
        return (u - self.intercept) / self.slope


@dataclass(frozen=True)
class Exponential:
    domain = REAL_LINE

    def forward(self, x: Floats) -> Floats:
        return np.exp(x)

    def inverse(self, u: Floats) -> Floats:
        return np.log(u)


@dataclass(frozen=True)
class PowerLaw:
    """x^exponent, for positive x if `side` is 1, negative x if it is -1, or all x if it is 0."""

    exponent: float
    side: int = 1

    @property
    def domain(self) -> Interval:
        return {1: POSITIVE_REALS, 0: REAL_LINE, -1: (-math.inf, -0.0)}[self.side]

    def forward(self, x: Floats) -> Floats:
        fixed_sign = self.side if self.exponent % 2 else 1
        sign = fixed_sign if self.side else np.sign(x)
        return sign * compute_power(np.abs(x), np.array([self.exponent]))

    def inverse(self, u: Floats) -> Floats:
        root = compute_power(np.abs(u), np.array([1 / self.exponent]))
        return root if self.side == 1 else np.copysign(root, self.side or u)


def compute_power(x: Floats, k: Floats) -> Floats:
    """Return x^k. The common exponents use arithmetic, which is much faster than `np.power` and within one rounding."""
    match k.item() if k.shape == (1,) else None:
        case 2:
            return x * x
        case 3:
            return x * x * x
        case -1:
            return 1 / x
        case 0.5:
            return np.sqrt(x)
    return np.power(x, k)
