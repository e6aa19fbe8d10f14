"""The smooth terms of a gam: `s()` and `te()`.

A call compiles to a `SmoothRequest`. Its basis depends on the fitted rows, unlike that of `ns`, so `gam` replaces it
with a `Smooth` once those rows are known.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from transreg.columns import Factor, Floats, Logical, Matrix, Text, Value, describe_kind, recode_labels
from transreg.errors import DataError, FormulaError, TransregError, format_list
from transreg.formula import Node, Terms, deparse_expression, parse_formula
from transreg.formula.ast import Call, walk_tree
from transreg.passes.scheduler import PassGenerator, run_concurrently
from transreg.transforms.arguments import Argument, parse_integer_argument, require_column, require_numeric_column
from transreg.transforms.compile import CompileScope, compile_node
from transreg.transforms.expression import Expr, Transform, as_items, as_numbers, bind_transform
from transreg.transforms.factors import learn_factor, learn_implicit_factor
from transreg.transforms.smooth_bases import SmoothBasis

MAX_BASIS_SIZE = 500
_BASIS_NAMES = ("tp", "cr", "cc")
_UNKNOWN_LEVEL = -2
_HINT_BY_BASIS = {"re": " For random effects, use lmer().", "fs": " For a curve in each group, use by = g."}


@dataclass(frozen=True)
class SmoothRequest(Transform):
    """The arguments of a call. `names` has each variable as written, and `bases` and `sizes` an entry per margin."""

    function: str
    names: tuple[str, ...]
    bases: tuple[str, ...]
    sizes: tuple[int, ...]
    by_name: str | None

    @property
    def label(self) -> str:
        return f"{self.function}({','.join(self.names)})"

    def apply(self, *values: Value) -> Matrix:
        """Return the variables and any `by` as rows of numbers. A factor is given by its codes."""
        rows = [np.where(v.codes < 0, np.nan, v.codes) if isinstance(v, Factor) else as_numbers(v) for v in values]
        return Matrix(rows[0][None] if len(rows) == 1 else np.array(rows), ("",) * len(rows))


@dataclass(frozen=True, eq=False)
class Smooth(Transform):
    """The columns `combination` @ (the row-wise tensor product of `margins`), repeated for each curve.

    `penalties` has shape (margins, columns of one curve): each row is the diagonal of a penalty matrix. There is a
    curve for each of `suffixes`, which follow `label` in its name. With a factor `by`, the curves belong to
    the last of `by_levels`, since the first level of an ordered factor has none. A numeric `by` multiplies the curve.
    `leading_column` combines a curve's columns into mgcv's first one, and is None if that is unknown.
    """

    saved_as = "smooth"

    label: str
    margins: tuple[SmoothBasis, ...]
    combination: Floats
    penalties: Floats
    suffixes: tuple[str, ...] = ("",)
    by_levels: tuple[str, ...] = ()
    leading_column: Floats | None = None

    @property
    def dimension(self) -> int:
        """The number of variables, without `by`."""
        return sum(margin.dimension for margin in self.margins)

    def apply(self, *values: Value) -> Matrix:
        return self.evaluate_columns(values, None)

    def partial_derivatives(self) -> Sequence[Transform]:
        return [_SmoothSlope(self, position) for position in range(self.dimension + 1)]

    def has_valid_state(self, *prototypes: Value) -> bool:
        by = prototypes[self.dimension :]
        has_curves = 0 <= len(self.by_levels) - len(self.suffixes) <= 1 if self.by_levels else len(self.suffixes) == 1
        return (
            has_curves
            and len(by) <= 1
            and bool(self.by_levels) == any(isinstance(value, Text | Factor) for value in by)
            and self.combination.shape[1:] == (math.prod(margin.column_count for margin in self.margins),)
            and self.penalties.shape == (len(self.margins), len(self.combination))
            and (self.leading_column is None or self.leading_column.shape == (len(self.combination),))
            and bool((self.penalties >= 0).all() and self.penalties.any(axis=1).all())
        )

    def evaluate_columns(self, values: Sequence[Value], slope_position: int | None) -> Matrix:
        """Return the columns or, unless `slope_position` is None, their derivative in the argument at that position."""
        variables, by = [as_numbers(value) for value in values[: self.dimension]], values[self.dimension :]
        if len(self.margins) > 1:
            columns = self.combination @ evaluate_tensor_product(self.margins, variables, slope_position)
        else:
            columns = evaluate_tensor_product([self._combined_margin], variables, slope_position)
        if by and isinstance(by[0], Text | Factor):
            columns = multiply_rows(self._build_indicators(by[0]), columns)
        elif by and slope_position != self.dimension:
            columns = columns * as_numbers(by[0])
        return Matrix(columns, self._labels)

    @cached_property
    def _combined_margin(self) -> SmoothBasis:
        return self.margins[0].combine_columns(self.combination)

    @cached_property
    def _labels(self) -> tuple[str, ...]:
        return tuple(f"{suffix}.{index + 1}" for suffix in self.suffixes for index in range(len(self.combination)))

    def _build_indicators(self, by: Text | Factor) -> Floats:
        codes = recode_labels(by, self.by_levels, _UNKNOWN_LEVEL)
        if (is_unknown := codes == _UNKNOWN_LEVEL).any():
            raise DataError(
                f"no fitted row has the level {by.labels[by.codes[is_unknown][0]]!r}, so there is no smooth for it. "
                f"The levels are {format_list(self.by_levels)}."
            )
        curve_codes = np.arange(len(self.by_levels))[-len(self.suffixes) :]
        return np.where(codes < 0, np.nan, codes == curve_codes[:, None])


@dataclass(frozen=True)
class _SmoothSlope(Transform):
    """The derivative of each column of `smooth` in its argument at `position`."""

    smooth: Smooth
    position: int

    def apply(self, *values: Value) -> Matrix:
        return self.smooth.evaluate_columns(values, self.position)


def multiply_rows(outer: Floats, inner: Floats) -> Floats:
    """Return the row-wise Kronecker product of two arrays of shape (columns, rows)."""
    product = outer[:, None] * inner
    return product.reshape(len(outer) * len(inner), product.shape[2])


def evaluate_tensor_product(
    margins: Sequence[SmoothBasis], variables: Sequence[Floats], slope_position: int | None = None
) -> Floats:
    """Return the product of the `margins` at `variables`, differentiated in the one at `slope_position` if any."""
    factors, start = [], 0
    for margin in margins:
        arguments = variables[start : start + margin.dimension]
        if slope_position is not None and 0 <= slope_position - start < margin.dimension:
            factors.append(margin.evaluate_slope(slope_position - start, *arguments))
        else:
            factors.append(margin.evaluate_basis(*arguments))
        start += margin.dimension
    return reduce(multiply_rows, factors)


def is_smooth_call(node: Node) -> bool:
    return isinstance(node, Call) and node.function.removeprefix("mgcv::") in ("s", "te")


def has_smooth_term(formula: str) -> bool:
    """Return whether the right side of `formula` calls s() or te()."""
    return any(map(is_smooth_call, walk_tree(parse_formula(formula).right)))


def move_smooths_last(terms: Terms) -> Terms:
    """Return `terms` in mgcv's order, with the smooths after the others."""
    return replace(terms, terms=tuple(sorted(terms.terms, key=lambda term: is_smooth_call(terms.variables[term[0]]))))


def compile_smooth(node: Node, scope: CompileScope) -> PassGenerator[Expr]:
    """Return the call `node` to s() or te() as a `SmoothRequest` of its variables, followed by any `by`."""
    assert isinstance(node, Call)
    function, keywords = node.function.removeprefix("mgcv::"), [name for name in node.names if name is not None]
    if unsupported := [name for name in keywords if name not in ("k", "bs", "by") or keywords.count(name) > 1]:
        message = f"gam does not offer {unsupported[0]} = in {function}(). It takes k, bs and by, once each."
        raise FormulaError(message, scope.text, node.span)
    values = yield from run_concurrently(compile_node(argument, scope) for argument in node.arguments)
    options = dict(zip(node.names, values, strict=True))
    texts = [deparse_expression(argument) for argument in node.arguments]
    variables = [(text, value) for name, text, value in zip(node.names, texts, values, strict=True) if name is None]
    try:
        request = _parse_options(function, tuple(text for text, _ in variables), options.get("k"), options.get("bs"))
        arguments = [_require_smooth_variable(*variable) for variable in variables]
        if options.get("by") is not None:
            request = replace(request, by_name=texts[node.names.index("by")])
            arguments.append((yield from _learn_by_variable(options["by"])))
    except TransregError as error:
        raise FormulaError(f"in {deparse_expression(node)}, {error}", scope.text, node.span) from None
    return bind_transform(request, *arguments)


def _parse_options(function: str, names: tuple[str, ...], k: Argument, bs: Argument) -> SmoothRequest:
    if not names or len(set(names)) < len(names):
        raise TransregError("give each variable once, as in s(x) or te(x, z).")
    is_tensor = function == "te"
    margin_count = len(names) if is_tensor else 1
    bases = _recycle_option("bs", ("cr" if is_tensor else "tp") if bs is None else bs, margin_count)
    for basis in bases:
        if basis not in _BASIS_NAMES:
            hint = _HINT_BY_BASIS.get(str(basis), "")
            raise TransregError(f'gam does not offer bs = "{basis}". The bases are "tp", "cr" and "cc".{hint}')
    is_surface = len(names) > margin_count
    if is_surface and (len(names) > 2 or bases != ("tp",)):
        raise TransregError(
            f'gam does not offer s() of more than two variables, or of two unless bs = "tp". Use '
            f"te({', '.join(names)})."
        )
    default_size = 5 if is_tensor else 30 if is_surface else 10
    sizes = tuple(
        parse_integer_argument("k", size, 4 if is_surface or basis == "cc" else 3, MAX_BASIS_SIZE)
        for size, basis in zip(
            _recycle_option("k", default_size if k in (None, -1) else k, margin_count), bases, strict=True
        )
    )
    if math.prod(sizes) > 4 * MAX_BASIS_SIZE:
        raise TransregError(f"the product of k over the variables can be at most {4 * MAX_BASIS_SIZE:,}.")
    return SmoothRequest(function, names, tuple(map(str, bases)), sizes, None)


def _recycle_option(name: str, value: Argument, count: int) -> tuple[float | str, ...]:
    items = as_items(value)
    if len(items) not in (1, count):
        raise TransregError(f"{name} must be one value{', or one for each variable' if count > 1 else ''}.")
    return items * (count // len(items))


def _require_smooth_variable(text: str, value: Argument) -> Expr:
    if not isinstance(value, Expr):
        raise TransregError(f"{text} is not a column of the data. For the size of the basis, write k = {text}.")
    if isinstance(value.prototype, Text | Factor | Logical):
        raise TransregError(
            f"a smooth needs numbers, but {text} holds {describe_kind(value.prototype)}. Write {text} as an ordinary "
            f"term, or s(x, by = {text}) for a curve in each level."
        )
    if isinstance(value.prototype, Matrix) and len(value.prototype.labels) > 1:
        raise TransregError(f"gam does not offer smooths of a matrix, such as {text}.")
    return require_numeric_column(value)


def _learn_by_variable(value: Argument) -> PassGenerator[Expr]:
    """Return `by` as a factor or as numbers."""
    by = require_column(value)
    if isinstance(by.prototype, Text):
        return (yield from learn_implicit_factor(by, False))
    if isinstance(by.prototype, Logical):
        return (yield from learn_factor(by))
    return by if isinstance(by.prototype, Factor) else require_numeric_column(by)
