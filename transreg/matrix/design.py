"""The design: a formula with all the state that it learned from the data, and the layout of its matrix."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np

from transreg.columns import Codes, Contrast, Floats, Matrix, Text, Value
from transreg.errors import DataError, TransregError
from transreg.formula import Terms
from transreg.matrix.coding import find_fully_coded_factors
from transreg.matrix.levels import CrossedLevels
from transreg.transforms.contrasts import SparseContrast, build_sparse_contrast
from transreg.transforms.expression import ColumnReference, Expr, get_input_columns
from transreg.transforms.factors import Categorise
from transreg.transforms.indicators import LevelIndicators
from transreg.transforms.smooths import Smooth

MAX_COLUMNS = 10_000  # of a dense matrix, and so of a model
_MAX_SHARED_LEVELS = 256  # of all factors in a cached layout, whose codings grow as the square
INTERCEPT = "(Intercept)"
_WIDTH_ADVICE = (
    "Absorb a factor of many levels, as in y ~ x | firm. "
    "Or leave out identifiers, merge rare levels or use fewer interactions."
)

# A variable's column prefix, the labels of its numeric columns, its levels and its contrast.
VariableShape = tuple[str, tuple[str, ...], tuple[str, ...], Contrast | None, bool]


@dataclass(frozen=True, eq=False)
class Variable:
    """One expression of the formula. A factor has the `levels` of the fitted rows, and a `contrast`."""

    label: str
    expr: Expr
    levels: tuple[str, ...] = ()
    contrast: Contrast | None = None
    has_centred_contrasts: bool = False  # so that they span the space of sum contrasts, for type 3 tests

    @cached_property
    def is_factor(self) -> bool:
        return self.contrast is not None

    @cached_property
    def inputs(self) -> dict[str, Value]:
        """The data columns that `expr` reads, each with a prototype of its type."""
        return get_input_columns(self.expr)

    @cached_property
    def shape(self) -> VariableShape:
        prototype = self.expr.prototype
        return (
            self.column_prefix,
            prototype.labels if type(prototype) is Matrix else ("",),
            self.levels,
            self.contrast,
            self.has_centred_contrasts,
        )

    @property
    def column_prefix(self) -> str:
        """The start of each column's name. As in mgcv, that of a smooth omits its options, and `i()` has none."""
        if isinstance(self.expr.transform, LevelIndicators):
            return ""
        return self.expr.transform.label if isinstance(self.expr.transform, Smooth) else self.label

    def count_columns(self, full: bool) -> int:
        """Return the number of columns without building them. `full` requests an indicator for every level."""
        if self.contrast is None:
            return len(self.expr.prototype.labels) if isinstance(self.expr.prototype, Matrix) else 1
        max_count = len(self.levels) - (not full)
        return max_count if full else min(self.contrast.how_many or max_count, max_count)

    def build_coding(self, full: bool) -> tuple[Floats | None, Sequence[str]]:
        """Return a factor's coding matrix, shape (columns, levels), or None if numeric, and the name suffixes."""
        matrix = None if self.contrast is None else np.eye(len(self.levels)) if full else self._contrasts
        return matrix, self.get_column_suffixes(full)

    def get_column_suffixes(self, full: bool) -> Sequence[str]:
        if self.contrast is None:
            prototype = self.expr.prototype
            if isinstance(prototype, Matrix) and (len(prototype.labels) > 1 or not self.column_prefix):
                return prototype.labels
            return ("",)
        return self.levels if full else self.contrast_entries.names

    @cached_property
    def contrast_entries(self) -> SparseContrast:
        assert self.contrast is not None
        try:
            return build_sparse_contrast(self.contrast, self.levels)
        except TransregError as error:
            raise TransregError(f"in the contrasts of {self.label}: {error}") from None

    @cached_property
    def _contrasts(self) -> Floats:
        matrix = np.ascontiguousarray(self.contrast_entries.to_dense(len(self.levels)).T)
        return matrix - matrix.mean(axis=1, keepdims=True) if self.has_centred_contrasts else matrix


@dataclass(frozen=True, eq=False)
class TermBlock:
    """The columns of one term, or of the intercept (no variables). See `Variable.build_coding` for `codings`."""

    label: str
    variables: tuple[int, ...]
    codings: tuple[Floats | None, ...]
    start: int
    names: tuple[str, ...]

    @cached_property
    def column_slice(self) -> slice:
        return slice(self.start, self.start + len(self.names))

    @cached_property
    def width(self) -> int:
        return len(self.names)

    @property
    def columns(self) -> Codes:
        return np.arange(self.start, self.start + len(self.names))

    @cached_property
    def is_main_effect(self) -> bool:
        return len(self.variables) == 1

    @cached_property
    def is_numeric(self) -> bool:
        return bool(self.codings) and all(coding is None for coding in self.codings)

    @cached_property
    def is_categorical(self) -> bool:
        """Whether all its variables are factors, which is true of the intercept."""
        return all(coding is not None for coding in self.codings)

    def evaluate_columns(self, variables: Sequence[Any] | Mapping[int, Any], rows: slice) -> Any:
        """Return values that broadcast to shape (columns, rows). The first variable's columns vary fastest."""
        result: Any = 1.0
        for position, (index, coding) in enumerate(zip(self.variables, self.codings, strict=True)):
            columns = variables[index][..., rows]
            if coding is not None:
                columns = coding.take(columns, axis=1)
            if position == 0:
                result = columns
            elif columns.ndim == 1 or result.ndim == 1:
                result = columns * result
            else:
                result = (columns[:, None] * result).reshape(len(columns) * len(result), columns.shape[1])
        return result


@dataclass(frozen=True, eq=False)
class ColumnLayout:
    """The codings, positions and names of a design's columns. They depend on no learned number, so fits can share them.

    The first four fields are those of `Terms`.
    """

    terms: tuple[tuple[int, ...], ...]
    labels: tuple[str, ...]
    intercept: bool
    has_constant: bool
    coding_version: int
    variables: tuple[Variable, ...]

    @cached_property
    def coded_terms(self) -> dict[str, tuple[tuple[int, bool], ...]]:
        """Each term's (variable index, is fully coded) pairs, by label, with the intercept first."""
        factors = {index for index, variable in enumerate(self.variables) if variable.is_factor}
        full = (
            find_fully_coded_factors(self.terms, factors, self.has_constant, self.coding_version) if factors else set()
        )
        coded = (tuple((i, (position, i) in full) for i in term) for position, term in enumerate(self.terms))
        by_label = dict(zip(self.labels, coded, strict=True))
        return {INTERCEPT: (), **by_label} if self.intercept else by_label

    @cached_property
    def slices(self) -> dict[str, slice]:
        """Each term's slice of the columns, computed without building them."""
        widths = (
            math.prod(self.variables[i].count_columns(full) for i, full in term) for term in self.coded_terms.values()
        )
        ends = pairwise(accumulate(widths, initial=0))
        return {label: slice(*span) for label, span in zip(self.coded_terms, ends, strict=True)}

    @cached_property
    def width(self) -> int:
        return max((span.stop for span in self.slices.values()), default=0)

    @cached_property
    def term_blocks(self) -> tuple[TermBlock, ...]:
        return tuple(
            TermBlock(
                label,
                tuple(index for index, _ in term),
                tuple(self.variables[index].build_coding(full)[0] for index, full in term),
                self.slices[label].start,
                self.build_column_names(label),
            )
            for label, term in self.coded_terms.items()
        )

    def build_column_names(self, label: str) -> tuple[str, ...]:
        """Return the column names of the term `label`."""
        variables = [(self.variables[index], full) for index, full in self.coded_terms[label]]
        name_parts = [
            [variable.column_prefix + suffix for suffix in variable.get_column_suffixes(full)]
            for variable, full in variables
        ]
        return tuple(":".join(reversed(combination)) or label for combination in product(*reversed(name_parts)))


@lru_cache(maxsize=64)
def _build_shared_layout(fields: tuple[Any, ...], shapes: tuple[VariableShape, ...]) -> ColumnLayout:
    """Return the layout with the leading `fields`, for placeholder variables of `shapes` that hold no learned state."""
    terms, labels, intercept, has_constant, coding_version = fields
    variables = tuple(
        Variable(label, Expr(ColumnReference(label), (), Matrix(np.empty((len(suffixes), 0)), suffixes)), *coding)
        for label, suffixes, coding in ((shape[0], shape[1], shape[2:]) for shape in shapes)
    )
    return ColumnLayout(terms, labels, intercept, has_constant, coding_version, variables)


@dataclass(frozen=True, eq=False)
class AbsorbedFactor:
    """A factor after the bar. `glm` drops the levels that it would predict perfectly, with their rows."""

    label: str
    variables: tuple[Variable, ...]
    grouping: CrossedLevels
    dropped_levels: int = 0
    dropped_rows: int = 0


@dataclass(frozen=True, eq=False)
class RandomFactor:
    """A grouping factor of a mixed model. Each of `blocks` has the columns of a set of correlated random effects."""

    label: str
    variables: tuple[Variable, ...]
    grouping: CrossedLevels
    blocks: tuple[Design, ...]

    @cached_property
    def effect_variables(self) -> tuple[Variable, ...]:
        return tuple(variable for block in self.blocks for variable in block.variables)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The column names of all `blocks`."""
        return tuple(name for block in self.blocks for name in block.names)

    def evaluate_columns(self, values: Sequence[Any], rows: slice, row_count: int) -> Floats:
        """Return the columns, shape (len(names), `row_count`), for `rows` of the `values` of `effect_variables`."""
        columns, start = np.empty((len(self.names), row_count)), 0
        for block in self.blocks:
            for term in block.term_blocks:
                columns[start:][term.column_slice] = term.evaluate_columns(values, rows)
            values, start = values[len(block.variables) :], start + block.width
        return columns


@dataclass(frozen=True, eq=False)
class Design:
    """A learned formula, whose `variables` correspond to `terms.variables`.

    A row is used if `subset` is true and no variable, including those in `required`, is missing.
    """

    terms: Terms
    variables: tuple[Variable, ...]
    response: Variable | None = None
    offsets: tuple[Variable, ...] = ()
    weights: Variable | None = None
    subset: Variable | None = None
    required: tuple[Variable, ...] = ()
    na_action: str = "omit"
    absorbed: tuple[AbsorbedFactor, ...] = ()
    coding_version: int = 2  # see `find_fully_coded_factors` and `as_version_1`
    random: tuple[RandomFactor, ...] = ()
    predicts_random: bool = False  # whether `prediction_design` retains `random`

    @cached_property
    def row_variables(self) -> tuple[Variable, ...]:
        """What is evaluated per row, in order: variables, offsets, response, weights, required, absorbed, random."""
        optional = [variable for variable in (self.response, self.weights) if variable is not None]
        grouping = [variable for factor in self.grouping_factors for variable in factor.variables]
        effects = [variable for factor in self.random for variable in factor.effect_variables]
        return (*self.variables, *self.offsets, *optional, *self.required, *grouping, *effects)

    @property
    def grouping_factors(self) -> tuple[AbsorbedFactor | RandomFactor, ...]:
        return *self.absorbed, *self.random

    @property
    def without_absorbed(self) -> Design:
        """The same columns without absorbed or random factors. Rows are then evaluated at their average effect."""
        return self._unabsorbed if self.absorbed or self.random else self  # caching self would create a reference cycle

    @cached_property
    def _unabsorbed(self) -> Design:
        return replace(self, absorbed=(), random=())

    @property
    def parameter_count(self) -> int:
        """The length of a parameter vector: the coefficients followed by any absorbed effects."""
        return self.width + (self.level_slices[-1].stop if self.absorbed else 0)

    @cached_property
    def level_slices(self) -> tuple[slice, ...]:
        """Each absorbed factor's slice of an array by level, whose first entry is the average."""
        ends = accumulate([len(factor.grouping) for factor in self.absorbed], initial=1)
        return tuple(slice(*span) for span in pairwise(ends))

    @cached_property
    def inputs(self) -> dict[str, Value]:
        """The data columns that are read, each with a prototype of its type."""
        variables = self.row_variables if self.subset is None else (*self.row_variables, self.subset)
        inputs: dict[str, Value] = {}
        for variable in variables:
            inputs |= variable.inputs
        if Text in set(map(type, inputs.values())):
            inputs |= self._find_na_level_prototypes(variables, inputs)
        # Absorbed categories are read as text, unless a term also reads them.
        return inputs | self.without_absorbed.inputs if self.absorbed or self.random else inputs

    def _find_na_level_prototypes(self, variables: Sequence[Variable], inputs: Mapping[str, Value]) -> dict[str, Text]:
        """Return a prototype for each text column of `inputs` in which a file's NA must be read as a level."""
        grouped = (
            pair
            for factor in self.grouping_factors
            for pair in zip(factor.variables, factor.grouping.levels, strict=True)
        )
        columns_with_na_level = [
            name for variable, levels in grouped if "NA" in levels.labels for name in get_input_columns(variable.expr)
        ]
        columns_with_na_level += [name for variable in variables for name in _find_columns_with_na_level(variable.expr)]
        prototype = Text(np.empty(0, np.intp), ("NA",))
        return {name: prototype for name in columns_with_na_level if isinstance(inputs[name], Text)}

    @cached_property
    def layout(self) -> ColumnLayout:
        """The layout of the columns, which is shared by all designs with the same terms, types and levels."""
        terms, variables = self.terms, self.variables
        fields = terms.terms, terms.labels, terms.intercept, terms.has_constant, self.coding_version
        is_plain = set(map(type, variables)) <= {Variable}  # a subclass may code its levels in another way
        if is_plain and sum([len(variable.levels) for variable in variables if variable.levels]) <= _MAX_SHARED_LEVELS:
            return _build_shared_layout(fields, tuple([variable.shape for variable in variables]))
        return ColumnLayout(*fields, variables)

    @property
    def coded_terms(self) -> dict[str, tuple[tuple[int, bool], ...]]:
        return self.layout.coded_terms

    @property
    def slices(self) -> dict[str, slice]:
        return self.layout.slices

    @property
    def width(self) -> int:
        return self.layout.width

    @cached_property
    def term_blocks(self) -> tuple[TermBlock, ...]:
        self.check_width(MAX_COLUMNS)
        return self.layout.term_blocks

    def build_column_names(self, label: str) -> tuple[str, ...]:
        """Return the column names of the term `label`."""
        return self.layout.build_column_names(label)

    @property
    def non_intercept_blocks(self) -> tuple[TermBlock, ...]:
        """The term blocks without the intercept, which correspond to `terms.terms`."""
        return self.term_blocks[self.terms.intercept :]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple([name for block in self.term_blocks for name in block.names])

    @cached_property
    def prediction_design(self) -> Design:
        """The same columns, without the response, weights and row filters that a prediction does not need."""
        random = self.random if self.predicts_random else ()
        return replace(self, response=None, weights=None, subset=None, required=(), na_action="omit", random=random)

    def check_width(self, max_columns: int, advice: str = _WIDTH_ADVICE) -> None:
        """Raise DataError, naming the widest term and ending in `advice`, if there are more than `max_columns`."""
        if self.width <= max_columns:
            return
        count, widest = max((span.stop - span.start, label) for label, span in self.slices.items())
        factors = [self.variables[index] for index, _ in self.coded_terms[widest] if self.variables[index].is_factor]
        cause = "".join(f" {factor.label} has {len(factor.levels):,} levels." for factor in factors)
        raise DataError(
            f"the model would have {self.width:,} columns, and the limit is {max_columns:,}. "
            f"The widest term is {widest}, with {count:,}.{cause} {advice}"
        )


def _find_columns_with_na_level(expr: Expr) -> list[str]:
    """Return the columns of `expr` in which the string "NA" is a level, such as Namibia's country code."""
    if isinstance(expr.transform, Categorise) and "NA" in expr.transform.values:
        return list(get_input_columns(expr))
    return [name for argument in expr.arguments for name in _find_columns_with_na_level(argument)]
