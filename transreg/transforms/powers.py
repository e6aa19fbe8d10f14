"""The Box-Cox and Yeo-Johnson power transforms, and the hinge function."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from transreg.columns import Floats
from transreg.errors import TransregError
from transreg.transforms.arguments import (
    Argument,
    get_time_zone,
    is_date_column,
    parse_number_argument,
    parse_vector_argument,
    require_numeric_column,
)
from transreg.transforms.expression import Expr, Monomial, Transform, apply_transform
from transreg.transforms.monotone import POSITIVE_REALS, REAL_LINE, Monotone
from transreg.transforms.registry import register
from transreg.transforms.rowwise import InvertibleFunction
from transreg.transforms.text import parse_iso_date

_NEGLIGIBLE_POWER = 1e-100  # below this, the transform equals the log and the general formula may underflow


@dataclass(frozen=True)
class BoxCox(Transform):
    """(x^power - 1) / power, which tends to log(x) as the power tends to 0."""

    saved_as = "boxcox"
    domain = POSITIVE_REALS

    power: float

    def apply(self, x: Floats) -> Floats:
        return compute_boxcox_from_logs(np.log(x), self.power)

    def partial_derivatives(self) -> tuple[str]:
        return ("x^(power - 1)",)

    def split_into_monotone_steps(self, *arguments: Argument) -> list[Monotone]:
        return [self if self.power else InvertibleFunction("log")]

    def forward(self, x: Floats) -> Floats:
        return self.apply(x)

    def inverse(self, u: Floats) -> Floats:
        return np.exp(_invert_boxcox_to_logs(u, self.power))


@dataclass(frozen=True)
class YeoJohnson(Transform):
    """Box-Cox of 1 + x, mirrored with the power 2 - power for negative x."""

    saved_as = "yeojohnson"
    domain = REAL_LINE

    power: float

    def apply(self, x: Floats) -> Floats:
        logs = np.log1p(np.abs(x))
        return np.where(
            x >= 0, compute_boxcox_from_logs(logs, self.power), -compute_boxcox_from_logs(logs, 2 - self.power)
        )

    def partial_derivatives(self) -> tuple[str]:
        return ("(1 + abs(x))^(sign(x)*(power - 1))",)

    def split_into_monotone_steps(self, *arguments: Argument) -> list[Monotone]:
        return [self]

    def forward(self, x: Floats) -> Floats:
        return self.apply(x)

    def inverse(self, u: Floats) -> Floats:
        return np.where(
            u >= 0,
            np.expm1(_invert_boxcox_to_logs(u, self.power)),
            -np.expm1(_invert_boxcox_to_logs(-u, 2 - self.power)),
        )


@dataclass(frozen=True)
class Hinge(Transform):
    saved_as = "hinge"

    at: float

    def apply(self, x: Floats) -> Floats:
        return np.maximum(x - self.at, 0.0)

    def partial_derivatives(self) -> tuple[str]:
        return ("(1 + sign(x - at))/2",)

    def knot_places(self) -> tuple[float]:
        return (self.at,)

    def as_monomial(self, atom: Monomial, *arguments: Any) -> Monomial:
        """Return x times `atom`, so that x is a margin of the hinge and x^2 is not."""
        return atom + Counter(arguments[0])


POWER_FAMILIES: dict[str, type[BoxCox | YeoJohnson]] = {"boxcox": BoxCox, "yeojohnson": YeoJohnson}
POWER_FAMILY_NAMES = {"boxcox": "Box-Cox", "yeojohnson": "Yeo-Johnson"}


@register("boxcox")
def build_boxcox(x: Argument, lambda_: Argument = None) -> Argument:
    return apply_transform(BoxCox(_parse_lambda(lambda_)), _require_numeric(x))


@register("yeojohnson")
def build_yeojohnson(x: Argument, lambda_: Argument = None) -> Argument:
    return apply_transform(YeoJohnson(_parse_lambda(lambda_)), _require_numeric(x))


@register("hinge")
def build_hinge(x: Argument, at: Argument) -> Argument:
    return apply_transform(
        Hinge(
            parse_iso_date(at, get_time_zone(x) or "")
            if isinstance(at, str) and is_date_column(x)
            else parse_number_argument("at", at)
        ),
        _require_numeric(x),
    )


def compute_boxcox_from_logs(logs: Floats, power: float) -> Floats:
    """Return (x^power - 1) / power, given `logs` = log(x)."""
    return logs if abs(power) < _NEGLIGIBLE_POWER else np.expm1(power * logs) / power


def _invert_boxcox_to_logs(u: Floats, power: float) -> Floats:
    """Return log(x), given `u` = (x^power - 1) / power. It stays accurate as `power` tends to 0."""
    return u if abs(power) < _NEGLIGIBLE_POWER else np.log1p(np.maximum(power * u, -1)) / power


def _parse_lambda(argument: Argument) -> float:
    if argument is None:
        raise TransregError("lambda is missing. It may be left out only when this call is the whole left side.")
    return parse_number_argument("lambda", argument)


def _require_numeric(x: Argument) -> Argument:
    return require_numeric_column(x) if isinstance(x, Expr) else parse_vector_argument("x", x)
