"""Polynomials: orthogonal or raw, in one variable or several."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from transreg.columns import Factor, Floats, Matrix, Value
from transreg.errors import TransregError, format_count
from transreg.passes.scheduler import PassGenerator, measure, run_concurrently
from transreg.transforms.arguments import (
    MAX_RESULT_COLUMNS,
    Argument,
    build_numbered_labels,
    describe_expression,
    parse_boolean_argument,
    parse_integer_argument,
)
from transreg.transforms.conversions import AsNumeric
from transreg.transforms.expression import Expr, Transform, apply_transform, bind_transform
from transreg.transforms.matrices import split_columns
from transreg.transforms.orthogonal import QuadratureRule, QuadratureStatistic
from transreg.transforms.registry import register

# Limits far above real use, which bound time and memory.
MAX_POLY_DEGREE = 100
_MAX_VARIABLES = 100


@dataclass(frozen=True)
class RawPoly(Transform):
    saved_as = "raw_poly"

    degree: int

    def apply(self, x: Floats) -> Matrix:
        powers = np.empty((self.degree, len(x)))
        powers[0] = x
        for k in range(1, self.degree):
            np.multiply(powers[k - 1], x, out=powers[k])
        return Matrix(powers, build_numbered_labels(self.degree))

    def partial_derivatives(self) -> tuple[Transform]:
        return (_PolySlope(self),)

    def differentiate_basis(self, x: Floats, basis: Floats) -> Floats:
        """Return k x^(k - 1) for k = 1 to `degree`, with the shape of `basis`: (degree, rows)."""
        return np.asarray(np.vstack([np.ones(len(x)), basis[:-1]]) * np.arange(1, self.degree + 1)[:, None])

    def has_valid_state(self, *prototypes: Value) -> bool:
        return self.degree <= MAX_POLY_DEGREE


@dataclass(frozen=True)
class OrthogonalPoly(Transform):
    """Polynomials that are orthonormal over the `size` training values. The fields are those of a `Recurrence`."""

    saved_as = "poly"

    centre: float
    size: float
    alpha: tuple[float, ...]
    beta: tuple[float, ...]

    @cached_property
    def _linear_factors(self) -> tuple[Floats, Floats]:
        """The root and slope of the linear factor in each step of the recurrence, both of shape (degree, 1).

        The first slope includes the constant polynomial, 1 / sqrt(size).
        """
        slopes = 1 / np.array(self.beta)[:, None]
        slopes[0] /= math.sqrt(self.size)
        return np.array(self.alpha)[:, None], slopes

    def apply(self, x: Floats) -> Matrix:
        roots, slopes = self._linear_factors
        basis = (x - self.centre) - roots
        basis *= slopes
        second_previous: Floats | float = 1 / math.sqrt(self.size)
        for k, (previous, current) in enumerate(pairwise(basis)):
            current *= previous
            current -= second_previous * (self.beta[k] / self.beta[k + 1])
            second_previous = previous
        return Matrix(basis, build_numbered_labels(len(basis)))

    def partial_derivatives(self) -> tuple[Transform]:
        return (_PolySlope(self),)

    def differentiate_basis(self, x: Floats, basis: Floats) -> Floats:
        """Return the derivatives of `basis` at `x`, of shape (degree, rows), from the differentiated recurrence.

        beta[k] q'[k + 1] = q[k] + (x - centre - alpha[k]) q'[k] - beta[k - 1] q'[k - 1]
        """
        slopes = np.zeros((len(self.beta) + 2, len(x)))  # of the polynomials of degree -1, 0, 1 and so on
        for k, (alpha, beta) in enumerate(zip(self.alpha, self.beta, strict=True)):
            value = basis[k - 1] if k else 1 / math.sqrt(self.size)
            slopes[k + 2] = (value + (x - self.centre - alpha) * slopes[k + 1] - self.beta[k - 1] * slopes[k]) / beta
        return slopes[2:]

    def has_valid_state(self, *prototypes: Value) -> bool:
        return len(self.alpha) == len(self.beta) and min(self.size, *self.beta) > 0


@dataclass(frozen=True)
class _PolySlope(Transform):
    poly: RawPoly | OrthogonalPoly

    def apply(self, x: Floats) -> Matrix:
        basis = self.poly.apply(x)
        return replace(basis, values=self.poly.differentiate_basis(x, basis.values))


@dataclass(frozen=True)
class PolyProducts(Transform):
    """The products of one polynomial per variable whose total degree is at most `degree`."""

    saved_as = "poly_products"

    variable_count: int
    degree: int

    @cached_property
    def powers(self) -> list[tuple[int, ...]]:
        """Each column's degree in each variable, in R's order: the first variable varies fastest."""
        exponents: list[tuple[int, ...]] = [()]
        for _ in range(self.variable_count):
            exponents = [(k, *later) for later in exponents for k in range(self.degree - sum(later) + 1)]
        return exponents[1:]

    def apply(self, *bases: Matrix) -> Matrix:
        products = np.ones((len(self.powers), bases[0].values.shape[1]))
        for product, powers in zip(products, self.powers, strict=True):
            for basis, k in zip(bases, powers, strict=True):
                if k:
                    product *= basis.values[k - 1]
        return Matrix(products, tuple(".".join(map(str, powers)) for powers in self.powers))

    def build_tangent(self, expr: Expr, *slopes: Argument) -> Argument:
        return apply_transform(_ProductsSlope(self), *expr.arguments, *slopes)

    def has_valid_state(self, *prototypes: Value) -> bool:
        widths = [len(basis.labels) if isinstance(basis, Matrix) else 0 for basis in prototypes]
        has_valid_shape = len(widths) == self.variable_count <= _MAX_VARIABLES and set(widths) == {self.degree}
        return has_valid_shape and math.comb(self.variable_count + self.degree, self.degree) - 1 <= MAX_RESULT_COLUMNS


@dataclass(frozen=True)
class _ProductsSlope(Transform):
    """The derivative of `products` by the product rule. The arguments are the bases, followed by their derivatives."""

    products: PolyProducts

    def apply(self, *values: Matrix) -> Matrix:
        bases, slopes = values[: len(values) // 2], values[len(values) // 2 :]
        terms = [self.products.apply(*bases[:k], slope, *bases[k + 1 :]) for k, slope in enumerate(slopes)]
        present = np.array(self.products.powers).T[:, :, None] > 0
        return replace(terms[0], values=np.where(present, [term.values for term in terms], 0.0).sum(axis=0))


@register("poly", "polym")
def learn_poly(
    x: Argument,
    *more: Argument,
    degree: Argument = 1,
    coefs: Argument = None,
    raw: Argument = False,
    simple: Argument = False,
) -> PassGenerator[Expr]:
    if coefs is not None:
        raise TransregError("coefs is not needed, because the model keeps the polynomials for new data. Leave it out.")
    if more and not isinstance(more[-1], Expr):
        degree, more = more[-1], more[:-1]
    total_degree, is_raw = (
        parse_integer_argument("the degree", degree, 1, MAX_POLY_DEGREE),
        parse_boolean_argument("raw", raw),
    )
    if not all(isinstance(argument, Expr) for argument in more):
        raise TransregError("arguments after the degree need their names, as in poly(x, 2, raw = TRUE).")
    variables = [part for argument in (x, *more) for part in split_columns(_convert_factor_to_scores(argument))]
    if len(variables) > _MAX_VARIABLES:
        raise TransregError(f"a polynomial can have at most {_MAX_VARIABLES} variables, not {len(variables):,}.")
    if (count := math.comb(len(variables) + total_degree, total_degree) - 1) > MAX_RESULT_COLUMNS:
        raise TransregError(f"this would make {count:,} columns, and the limit is {MAX_RESULT_COLUMNS:,}.")
    if is_raw:
        bases = [bind_transform(RawPoly(total_degree), variable) for variable in variables]
    else:
        bases = yield from run_concurrently(_learn_orthogonal_poly(variable, total_degree) for variable in variables)
    return bases[0] if len(bases) == 1 else bind_transform(PolyProducts(len(bases), total_degree), *bases)


def _convert_factor_to_scores(x: Argument) -> Argument:
    return bind_transform(AsNumeric(), x) if isinstance(x, Expr) and isinstance(x.prototype, Factor) else x


def _learn_orthogonal_poly(x: Expr, degree: int) -> PassGenerator[Expr]:
    summary = yield from measure(QuadratureStatistic(degree), x)
    if isinstance(summary, QuadratureRule):
        raise TransregError(
            "the degree must be less than the number of distinct values, and "
            f"{describe_expression(x)} has {format_count(len(summary.nodes), 'distinct value')}."
        )
    if len(summary.beta) < degree:
        raise TransregError(
            f"the values of {describe_expression(x)} are too extreme for this degree. Rescale or transform them."
        )
    return bind_transform(
        OrthogonalPoly(summary.centre, summary.size, tuple(summary.alpha[:degree]), tuple(summary.beta)), x
    )
