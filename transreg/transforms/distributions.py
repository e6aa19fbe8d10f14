"""The normal and logistic distributions."""

from transreg.transforms.arguments import Argument, parse_boolean_argument
from transreg.transforms.expression import apply_transform
from transreg.transforms.operators import Arithmetic
from transreg.transforms.registry import register
from transreg.transforms.rowwise import apply_unary_function


@register("dnorm")
def build_dnorm(x: Argument, mean: Argument = 0.0, sd: Argument = 1.0, log: Argument = False) -> Argument:
    if (mean, sd) == (0, 1):
        return apply_unary_function("dnorm.log" if parse_boolean_argument("log", log) else "dnorm", x)
    standard_density = build_dnorm(
        apply_transform(Arithmetic(("-", "/")), x, mean, apply_unary_function("spread", sd)), log=log
    )
    return apply_transform(
        Arithmetic(("-" if log else "/",)), standard_density, apply_unary_function("log", sd) if log else sd
    )


@register("pnorm")
def build_pnorm(
    q: Argument, mean: Argument = 0.0, sd: Argument = 1.0, lower_tail: Argument = True, log_p: Argument = False
) -> Argument:
    return _build_cdf("pnorm", q, mean, sd, lower_tail, log_p)


@register("plogis")
def build_plogis(
    q: Argument, location: Argument = 0.0, scale: Argument = 1.0, lower_tail: Argument = True, log_p: Argument = False
) -> Argument:
    return _build_cdf("plogis", q, location, scale, lower_tail, log_p)


@register("qnorm")
def build_qnorm(
    p: Argument, mean: Argument = 0.0, sd: Argument = 1.0, lower_tail: Argument = True, log_p: Argument = False
) -> Argument:
    return _build_inverse_cdf("qnorm", p, mean, sd, lower_tail, log_p)


@register("qlogis")
def build_qlogis(
    p: Argument, location: Argument = 0.0, scale: Argument = 1.0, lower_tail: Argument = True, log_p: Argument = False
) -> Argument:
    return _build_inverse_cdf("qlogis", p, location, scale, lower_tail, log_p)


# Both distributions are symmetric, so the upper tail at z is the lower tail at -z.


def _build_cdf(
    name: str, q: Argument, location: Argument, scale: Argument, lower_tail: Argument, log_p: Argument
) -> Argument:
    if (location, scale) != (0, 1):
        q = apply_transform(Arithmetic(("-", "/")), q, location, apply_unary_function("spread", scale))
    return apply_unary_function(
        f"{name}.log" if parse_boolean_argument("log.p", log_p) else name,
        q if parse_boolean_argument("lower.tail", lower_tail) else apply_unary_function("negate", q),
    )


def _build_inverse_cdf(
    name: str, p: Argument, location: Argument, scale: Argument, lower_tail: Argument, log_p: Argument
) -> Argument:
    q = apply_unary_function(f"{name}.log" if parse_boolean_argument("log.p", log_p) else name, p)
    q = q if parse_boolean_argument("lower.tail", lower_tail) else apply_unary_function("negate", q)
    return (
        q
        if (location, scale) == (0, 1)
        else apply_transform(Arithmetic(("*", "+")), q, apply_unary_function("spread", scale), location)
    )
