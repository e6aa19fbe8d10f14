"""Row-wise functions with no learned state."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import scipy

from transreg.columns import (
    Factor,
    Floats,
    Logical,
    Text,
    Value,
    get_remainders,
    is_missing,
    recode_labels,
    with_remainders,
)
from transreg.errors import TransregError
from transreg.linalg.distributions import defer_special
from transreg.transforms.arguments import Argument, as_single_column, parse_boolean_argument
from transreg.transforms.expression import (
    Expr,
    Monomial,
    Transform,
    apply_transform,
    as_items,
    as_numbers,
    as_value,
    get_operands,
)
from transreg.transforms.monotone import POSITIVE_REALS, REAL_LINE, Affine, Interval, Monotone, PowerLaw
from transreg.transforms.operators import Arithmetic, Logic, Not, apply_binary_operator, apply_elementwise
from transreg.transforms.registry import register
from transreg.transforms.text import as_text

_MAX_DECIMAL_EXPONENT = 308  # of a finite float64
_FLOAT_DIGITS = 15  # rounding to more significant digits leaves a float64 unchanged
_MAX_SIGNIF_DIGITS = 22  # the limit in R's documentation of signif


def _round_to_decimals(x: Floats, digits: Floats) -> Floats:
    """Return `x` rounded to `digits` decimals: the nearer float64 candidate, or the even one in a tie."""
    digits = np.floor(digits + 0.5)
    magnitude, shift = np.abs(x), 10.0 ** np.clip(digits, -_MAX_DECIMAL_EXPONENT, _MAX_DECIMAL_EXPONENT)
    units = np.floor(magnitude * shift)
    down, up = units / shift, np.ceil(magnitude * shift) / shift
    distance_difference = (up - magnitude) - (magnitude - down)
    rounded = np.copysign(
        np.where((distance_difference < 0) | ((distance_difference == 0) & (units % 2 == 1)), up, down), x
    )
    return np.where(digits + (np.frexp(x)[1] - 0.5) * np.log10(2) > _FLOAT_DIGITS, x, rounded)


def _round_to_significant_digits(x: Floats, digits: Floats) -> Floats:
    decimals = np.clip(np.rint(digits), 1, _MAX_SIGNIF_DIGITS) - 1 - np.floor(np.log10(np.abs(x)))
    shift = 10.0 ** np.abs(decimals)
    rounded = np.where(decimals > 0, np.rint(x * shift) / shift, np.rint(x / shift) * shift)
    return np.where(np.isinf(shift), x, rounded)


def _compute_log_with_base(x: Floats, base: Floats) -> Floats:
    exact = {10.0: np.log10, 2.0: np.log2}.get(base.item()) if base.shape == (1,) else None
    result: Floats = exact(x) if exact else np.log(x) / np.log(base)
    return result


def _compute_binomial_coefficient(n: Floats, k: Floats) -> Floats:
    """Return n (n - 1) ... (n - k + 1) / k! for any real `n`, with `k` rounded to an integer."""
    k = np.rint(k)
    count = np.where(n < 0, (-1) ** k * scipy.special.binom(k - n - 1, k), scipy.special.binom(n, k))
    return np.where((k < 0) & (n == n), 0.0, np.where(n == np.rint(n), np.rint(count), count))


def _reduce_columns(function: Callable[[Floats, Floats], Floats], *columns: Floats) -> Floats:
    return reduce(function, columns)


def _invert_atan(u: Floats) -> Floats:
    """Return tan(u), or an infinity of the sign of `u` where |u| >= pi / 2."""
    return np.where(np.abs(u) >= math.pi / 2, np.copysign(math.inf, u), np.tan(u))


class ElementaryFunction(NamedTuple):
    """A function of x, or of x and k, with its partial derivatives, and its inverse if it is monotone on `domain`."""

    compute: Callable[..., Floats]
    partials: tuple[str, ...] | None = None  # None means numerical differentiation
    inverse: Callable[[Floats], Floats] | None = None
    domain: Interval = REAL_LINE
    arity: int | None = 1  # None means variadic


_SIGNED_UNIT_INTERVAL, _UNIT_INTERVAL = (-1.0, 1.0), (0.0, 1.0)

# Formulas call these by name, with one argument.
_UNARY_FUNCTIONS = {
    "log2": ElementaryFunction(np.log2, ("1/log(2)/x",)),
    "log10": ElementaryFunction(np.log10, ("1/log(10)/x",)),
    "log1p": ElementaryFunction(np.log1p, ("1/(1 + x)",), np.expm1, (-1.0, math.inf)),
    "exp": ElementaryFunction(np.exp, ("exp(x)",), np.log),
    "expm1": ElementaryFunction(np.expm1, ("exp(x)",), np.log1p),
    "sqrt": ElementaryFunction(np.sqrt, ("0.5/sqrt(x)",)),
    "abs": ElementaryFunction(np.abs, ("sign(x)",)),
    "sign": ElementaryFunction(np.sign, ()),
    "floor": ElementaryFunction(np.floor, ()),
    "ceiling": ElementaryFunction(np.ceil, ()),
    "trunc": ElementaryFunction(lambda x: with_remainders(np.trunc(x), get_remainders(x)), ()),
    "sin": ElementaryFunction(np.sin, ("cos(x)",)),
    "cos": ElementaryFunction(np.cos, ("-sin(x)",)),
    "tan": ElementaryFunction(np.tan, ("1/cos(x)^2",)),
    "asin": ElementaryFunction(np.arcsin, ("1/sqrt(1 - x^2)",), np.sin, _SIGNED_UNIT_INTERVAL),
    "acos": ElementaryFunction(np.arccos, ("-1/sqrt(1 - x^2)",), np.cos, _SIGNED_UNIT_INTERVAL),
    "atan": ElementaryFunction(np.arctan, ("1/(1 + x^2)",), _invert_atan),
    "sinh": ElementaryFunction(np.sinh, ("cosh(x)",), np.arcsinh),
    "cosh": ElementaryFunction(np.cosh, ("sinh(x)",)),
    "tanh": ElementaryFunction(np.tanh, ("1/cosh(x)^2",), np.arctanh),
    "asinh": ElementaryFunction(np.arcsinh, ("1/sqrt(x^2 + 1)",), np.sinh),
    "acosh": ElementaryFunction(np.arccosh, ("1/sqrt(x^2 - 1)",), np.cosh, (1.0, math.inf)),
    "atanh": ElementaryFunction(np.arctanh, ("1/(1 - x^2)",), np.tanh, _SIGNED_UNIT_INTERVAL),
    "gamma": ElementaryFunction(defer_special("gamma")),
    "lgamma": ElementaryFunction(defer_special("gammaln")),
    "digamma": ElementaryFunction(defer_special("digamma")),
    "factorial": ElementaryFunction(lambda x: scipy.special.gamma(x + 1)),
    "lfactorial": ElementaryFunction(lambda x: scipy.special.gammaln(x + 1)),
    # In degrees, whole and half turns are exact.
    "sinpi": ElementaryFunction(lambda x: scipy.special.sindg(180 * np.fmod(x, 2)), ("pi*cospi(x)",)),
    "cospi": ElementaryFunction(lambda x: scipy.special.cosdg(180 * np.fmod(x, 2)), ("-pi*sinpi(x)",)),
}
ROWWISE_FUNCTIONS = {
    **_UNARY_FUNCTIONS,
    "negate": ElementaryFunction(np.negative, ("-1",)),
    "log": ElementaryFunction(np.log, ("1/x",), np.exp, POSITIVE_REALS),
    "log.base": ElementaryFunction(_compute_log_with_base, ("1/log(k)/x", "-log(x)/k/log(k)^2"), arity=2),
    "atan2": ElementaryFunction(np.arctan2, ("k/(x^2 + k^2)", "-x/(x^2 + k^2)"), arity=2),
    "rint": ElementaryFunction(np.rint, ()),
    "round": ElementaryFunction(_round_to_decimals, (), arity=2),
    "signif": ElementaryFunction(_round_to_significant_digits, (), arity=2),
    "pmin": ElementaryFunction(partial(_reduce_columns, np.minimum), arity=None),
    "pmax": ElementaryFunction(partial(_reduce_columns, np.maximum), arity=None),
    "pmin.na.rm": ElementaryFunction(partial(_reduce_columns, np.fmin), arity=None),
    "pmax.na.rm": ElementaryFunction(partial(_reduce_columns, np.fmax), arity=None),
    "choose": ElementaryFunction(_compute_binomial_coefficient, arity=2),
    "dnorm": ElementaryFunction(lambda z: np.exp(-z * z / 2) / math.sqrt(math.tau), ("-x*dnorm(x)",)),
    "dnorm.log": ElementaryFunction(lambda z: -(z * z + math.log(math.tau)) / 2, ("-x",)),
    "pnorm": ElementaryFunction(defer_special("ndtr"), ("dnorm(x)",), defer_special("ndtri")),
    "pnorm.log": ElementaryFunction(defer_special("log_ndtr")),
    "qnorm": ElementaryFunction(
        defer_special("ndtri"), ("exp(qnorm(x)^2/2)*sqrt(2*pi)",), defer_special("ndtr"), _UNIT_INTERVAL
    ),
    "qnorm.log": ElementaryFunction(defer_special("ndtri_exp")),
    "plogis": ElementaryFunction(defer_special("expit"), ("plogis(x)*plogis(-x)",), defer_special("logit")),
    "plogis.log": ElementaryFunction(defer_special("log_expit")),
    "qlogis": ElementaryFunction(defer_special("logit"), ("1/x/(1 - x)",), defer_special("expit"), _UNIT_INTERVAL),
    "qlogis.log": ElementaryFunction(lambda p: p - np.log(-np.expm1(p))),
    # The scale parameter of a distribution, which is undefined if negative. The name is a key in saved files.
    "spread": ElementaryFunction(lambda scale: np.where(scale < 0, np.nan, scale), ("1",)),
}


@dataclass(frozen=True)
class Rowwise(Transform):
    """The function `name` in `ROWWISE_FUNCTIONS`."""

    saved_as = "function"

    name: str

    def apply(self, *values: Value) -> Value:
        return apply_elementwise(ROWWISE_FUNCTIONS[self.name].compute, values)

    def partial_derivatives(self) -> tuple[str, ...] | None:
        return ROWWISE_FUNCTIONS[self.name].partials

    def build_tangent(self, expr: Expr, *slopes: Argument) -> Argument:
        return apply_transform(_ExtremumSlope(), expr, *get_operands(expr), *slopes) if self._is_extremum else None

    def split_into_monotone_steps(self, *arguments: Any) -> list[Monotone] | None:
        match self.name:
            case "negate":
                return [Affine(-1)]
            case "sqrt":
                return [PowerLaw(0.5)]
            case "log2" | "log10" | "log.base" if isinstance(arguments[0], Expr):
                return [
                    InvertibleFunction("log"),
                    Affine(1 / np.log(arguments[1] if len(arguments) > 1 else float(self.name[3:]))),
                ]
        return [InvertibleFunction(self.name)] if ROWWISE_FUNCTIONS[self.name].inverse else None

    def as_monomial(self, atom: Monomial, *arguments: Any) -> Monomial:
        varying = [argument for argument in arguments if isinstance(argument, Counter)]
        if self.name == "negate":
            return varying[0]
        return atom + varying[0] if self._is_extremum and len(varying) == 1 else atom  # pmax(x - 4, 0) is a hinge

    def has_valid_state(self, *prototypes: Value) -> bool:
        return ROWWISE_FUNCTIONS[self.name].arity in (
            None,
            len(prototypes),
        )  # a ufunc would use an extra argument as out=

    @property
    def _is_extremum(self) -> bool:
        return self.name.startswith(("pmin", "pmax"))


@dataclass(frozen=True)
class InvertibleFunction:
    """The function `name` in `ROWWISE_FUNCTIONS`, which must have an inverse, as a monotone step."""

    name: str

    @property
    def domain(self) -> Interval:
        return ROWWISE_FUNCTIONS[self.name].domain

    def forward(self, x: Floats) -> Floats:
        return ROWWISE_FUNCTIONS[self.name].compute(x)

    def inverse(self, u: Floats) -> Floats:
        inverse = ROWWISE_FUNCTIONS[self.name].inverse
        assert inverse is not None
        return inverse(u)


@dataclass(frozen=True)
class _ExtremumSlope(Transform):
    """The derivative of `pmin` or `pmax`: that of the selected candidate, averaged over ties.

    The arguments are the extremum, the candidates, and the candidates' derivatives.
    """

    def apply(self, *values: Value) -> Value:
        return apply_elementwise(self._select_slope, values)

    def _select_slope(self, result: Floats, *candidates_and_slopes: Floats) -> Floats:
        is_selected = [candidate == result for candidate in candidates_and_slopes[: len(candidates_and_slopes) // 2]]
        slopes = (
            np.where(mask, slope, 0.0)
            for mask, slope in zip(is_selected, candidates_and_slopes[len(is_selected) :], strict=True)
        )
        return np.asarray(sum(slopes) / sum(mask * 1.0 for mask in is_selected))


@dataclass(frozen=True)
class IfElse(Transform):
    """`ifelse`. `kind` is fixed at learning, since a block of one missing row cannot be told from the constant NA."""

    saved_as = "ifelse"

    kind: str  # numbers, logical or text

    def apply(self, test: Value, yes: Value, no: Value) -> Value:
        condition, yes, no = as_numbers(as_single_column(test)), as_single_column(yes), as_single_column(no)
        if self.kind == "text":
            yes, no = as_text(yes), as_text(no)
            labels = tuple(dict.fromkeys(yes.labels + no.labels))
            codes = np.where(condition != 0, recode_labels(yes, labels), recode_labels(no, labels))
            return Text(np.where(np.isnan(condition), -1, codes), labels)
        selected = np.where(np.isnan(condition), np.nan, np.where(condition != 0, as_numbers(yes), as_numbers(no)))
        remainders = get_remainders(yes), get_remainders(no)
        if any(remainder is not None for remainder in remainders):
            return with_remainders(
                selected,
                np.where(condition != 0, *(0.0 if remainder is None else remainder for remainder in remainders)),
            )
        return Logical(selected) if self.kind == "logical" else selected

    def build_tangent(self, expr: Expr, *slopes: Argument) -> Argument:
        return apply_transform(self, get_operands(expr)[0], *slopes[1:])


@dataclass(frozen=True)
class IsNa(Transform):
    saved_as = "is_na"

    def apply(self, x: Value) -> Logical:
        return Logical(is_missing(as_single_column(x)).astype(float))


@dataclass(frozen=True)
class IsFinite(Transform):
    saved_as = "is_finite"

    def apply(self, x: Value) -> Logical:
        return Logical(np.isfinite(as_numbers(as_single_column(x))).astype(float))


def apply_unary_function(name: str, x: Argument) -> Argument:
    return apply_transform(Rowwise(name), x)


for _name in _UNARY_FUNCTIONS:
    register(_name)(partial(apply_unary_function, _name))


@register("I", "offset", "identity")
def apply_identity(x: Argument) -> Argument:
    return x


@register("log", "logb")
def build_log(x: Argument, base: Argument = None) -> Argument:
    return apply_transform(Rowwise("log"), x) if base is None else apply_transform(Rowwise("log.base"), x, base)


@register("round")
def build_round(x: Argument, digits: Argument = 0.0) -> Argument:
    return apply_transform(Rowwise("rint"), x) if digits == 0 else apply_transform(Rowwise("round"), x, digits)


@register("signif")
def build_signif(x: Argument, digits: Argument = 6.0) -> Argument:
    return apply_transform(Rowwise("signif"), x, digits)


@register("atan2")
def build_atan2(y: Argument, x: Argument) -> Argument:
    return apply_transform(Rowwise("atan2"), y, x)


@register("choose")
def build_choose(n: Argument, k: Argument) -> Argument:
    return apply_transform(Rowwise("choose"), n, k)


def _build_extremum(name: str, *values: Argument, na_rm: Argument = False) -> Argument:
    if not values:
        raise TransregError("there are no arguments.")
    return apply_transform(Rowwise(f"{name}.na.rm" if parse_boolean_argument("na.rm", na_rm) else name), *values)


register("pmin")(partial(_build_extremum, "pmin"))
register("pmax")(partial(_build_extremum, "pmax"))


@register("np.power")
def build_power(x1: Argument, x2: Argument) -> Argument:
    return apply_transform(Arithmetic(("^",)), x1, x2)


@register("np.square")
def build_square(x: Argument) -> Argument:
    return build_power(x, 2.0)


@register("np.clip")
def build_clip(a: Argument, a_min: Argument = None, a_max: Argument = None) -> Argument:
    bounded_below = a if a_min is None else _build_extremum("pmax", a, a_min)
    return bounded_below if a_max is None else _build_extremum("pmin", bounded_below, a_max)


@register("is.na")
def is_na(x: Argument) -> Argument:
    return apply_transform(IsNa(), x)


@register("is.finite")
def is_finite(x: Argument) -> Argument:
    return apply_transform(IsFinite(), x)


@register("complete.cases")
def build_complete_cases(x: Argument, *more: Argument) -> Argument:
    return apply_transform(Not(), apply_transform(Logic("|"), *map(is_na, (x, *more))))


@register("xor")
def build_xor(x: Argument, y: Argument) -> Argument:
    return apply_binary_operator("!=", apply_transform(Not(), x), apply_transform(Not(), y))


@register("is.element")
def is_element(el: Argument, table: Argument) -> Argument:
    return apply_binary_operator("%in%", el, table)


@register("ifelse")
def build_ifelse(test: Argument, yes: Argument, no: Argument) -> Argument:
    prototypes = [
        branch.prototype if isinstance(branch, Expr) else as_value(branch)
        for branch in (yes, no)
        if isinstance(branch, Expr) or any(item == item for item in as_items(branch))
    ]
    if any(isinstance(prototype, Text | Factor) for prototype in prototypes):
        return apply_transform(IfElse("text"), test, yes, no)
    is_logical = all(isinstance(prototype, Logical) for prototype in prototypes)
    return apply_transform(IfElse("logical" if is_logical else "numbers"), test, yes, no)
