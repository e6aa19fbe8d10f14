"""Records of a learned design: the type of each data column, and each variable's steps, levels and contrast."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Literal, Self

import msgspec
import numpy as np

from transreg.columns import Days, Factor, Logical, Matrix, Text, Value
from transreg.formula import Terms, expand_terms, parse_formula
from transreg.formula.random_terms import expand_random_terms, format_group_label
from transreg.matrix.design import AbsorbedFactor, Design, RandomFactor, Variable
from transreg.matrix.levels import ColumnLevels, CrossedLevels
from transreg.saving.constants import ContrastRecord
from transreg.saving.expressions import SavedStep, read_steps, write_steps
from transreg.saving.privacy import drop_unfitted_levels
from transreg.saving.records import ArrayRecord, Record, ValueRecord, to_optional, validate
from transreg.transforms.compile import ConstantBudget
from transreg.transforms.expression import get_input_columns
from transreg.transforms.smooths import move_smooths_last

# A sparse design may list millions of levels, and several steps of a variable are each charged for all of them.
_BUDGET_PER_LEVEL = 10


class ColumnTypeRecord(ValueRecord[Value], frozen=True):
    """The type of a data column, from its zero-row prototype.

    A categorical's `labels` are part of its type. Those of a text column are row values, so they are not saved.
    """

    kind: Literal["numbers", "logical", "dates", "durations", "text", "categories", "ordered", "matrix"]
    labels: tuple[str, ...] = ()
    zone: str = ""

    @classmethod
    def from_value(cls, prototype: Value, /) -> Self:
        if isinstance(prototype, Factor):
            return cls("ordered" if prototype.ordered else "categories", prototype.labels)
        if isinstance(prototype, Matrix):
            return cls("matrix", prototype.labels)
        if isinstance(prototype, Days):
            return cls("dates" if prototype.dated else "durations", zone=prototype.zone)
        if isinstance(prototype, Text):
            return cls("text")
        return cls("logical" if isinstance(prototype, Logical) else "numbers")

    def to_value(self) -> Value:
        numbers, codes = np.zeros(0), np.zeros(0, np.intp)
        match self.kind:
            case "categories" | "ordered":
                return Factor(codes, self.labels, self.kind == "ordered")
            case "matrix":
                return Matrix(np.zeros((len(self.labels), 0)), self.labels)
            case "dates" | "durations":
                return Days(numbers, self.kind == "dates", self.zone)
            case "text":
                return Text(codes, ())
            case "logical":
                return Logical(numbers)
        return numbers


class VariableRecord(Record, frozen=True):
    label: str
    steps: tuple[SavedStep, ...]
    levels: tuple[str, ...]
    contrast: ContrastRecord | None

    @classmethod
    def from_variable(cls, variable: Variable) -> Self:
        contrast = ContrastRecord.from_optional(variable.contrast)
        return cls(variable.label, write_steps(variable.expr), variable.levels, contrast)


class LevelsRecord(ValueRecord[ColumnLevels], frozen=True):
    """Distinct values, as either `labels` or ascending `numbers`. `remainders` keep long integers exact."""

    labels: tuple[str, ...] = ()
    numbers: ArrayRecord = msgspec.field(default_factory=lambda: ArrayRecord((0,), []))
    remainders: ArrayRecord | None = None

    @classmethod
    def from_value(cls, levels: ColumnLevels, /) -> Self:
        return cls(levels.labels, ArrayRecord.from_value(levels.numbers), ArrayRecord.from_optional(levels.remainders))

    def to_value(self) -> ColumnLevels:
        return ColumnLevels(self.labels, self.numbers.to_value(), to_optional(self.remainders))


class GroupingRecord(ValueRecord[CrossedLevels], frozen=True):
    """The `levels` of each variable of an absorbed factor, and the observed `pairs` as each variable is crossed in."""

    levels: tuple[LevelsRecord, ...]
    pairs: tuple[LevelsRecord, ...] = ()

    @classmethod
    def from_value(cls, grouping: CrossedLevels, /) -> Self:
        return cls(
            tuple(map(LevelsRecord.from_value, grouping.levels)), tuple(map(LevelsRecord.from_value, grouping.pairs))
        )

    def to_value(self) -> CrossedLevels:
        return CrossedLevels(
            tuple(map(LevelsRecord.to_value, self.levels)), tuple(map(LevelsRecord.to_value, self.pairs))
        )


class AbsorbedFactorRecord(Record, frozen=True):
    label: str
    variables: tuple[VariableRecord, ...]
    grouping: GroupingRecord
    dropped_levels: int
    dropped_rows: int

    @classmethod
    def from_factor(cls, factor: AbsorbedFactor) -> Self:
        variables = tuple(map(VariableRecord.from_variable, factor.variables))
        grouping = GroupingRecord.from_value(factor.grouping)
        return cls(factor.label, variables, grouping, factor.dropped_levels, factor.dropped_rows)


class RandomFactorRecord(Record, frozen=True):
    """`effects` has the variables of the factor's slopes."""

    label: str
    variables: tuple[VariableRecord, ...]
    grouping: GroupingRecord
    effects: tuple[VariableRecord, ...]

    @classmethod
    def from_factor(cls, factor: RandomFactor) -> Self:
        variables, effects = (
            tuple(map(VariableRecord.from_variable, part)) for part in (factor.variables, factor.effect_variables)
        )
        return cls(factor.label, variables, GroupingRecord.from_value(factor.grouping), effects)


class DesignRecord(Record, frozen=True):
    """`dot` has the columns that `.` expanded to. The subset is not saved, because its state may list identifiers."""

    formula: str
    dot: tuple[str, ...]
    terms: tuple[str, ...]
    columns: dict[str, ColumnTypeRecord]
    variables: tuple[VariableRecord, ...]
    response: VariableRecord | None
    offsets: tuple[VariableRecord, ...]
    weights: VariableRecord | None
    absorbed: tuple[AbsorbedFactorRecord, ...] = ()
    coding_version: int = 2
    random: tuple[RandomFactorRecord, ...] = ()

    @classmethod
    def from_design(cls, design: Design, formula: str) -> Self:
        design = drop_unfitted_levels(replace(design, subset=None, required=()))
        return cls(
            formula,
            design.terms.dot_columns,
            design.terms.labels,
            {name: ColumnTypeRecord.from_value(prototype) for name, prototype in design.inputs.items()},
            tuple(map(VariableRecord.from_variable, design.variables)),
            None if design.response is None else VariableRecord.from_variable(design.response),
            tuple(map(VariableRecord.from_variable, design.offsets)),
            None if design.weights is None else VariableRecord.from_variable(design.weights),
            tuple(map(AbsorbedFactorRecord.from_factor, design.absorbed)),
            design.coding_version,
            tuple(map(RandomFactorRecord.from_factor, design.random)),
        )

    def to_design(self, env: Mapping[str, object], na_action: str = "omit") -> Design:
        """Return the validated design, taking the user's functions from `env`."""
        terms, budget = expand_terms(parse_formula(self.formula), self.dot), ConstantBudget()
        budget.remaining += _BUDGET_PER_LEVEL * sum(len(record.levels) for record in self.variables)
        if self.terms != terms.labels:  # a gam has its own order
            terms = move_smooths_last(terms)
        prototypes = {name: column.to_value() for name, column in self.columns.items()}

        def read_variable(record: VariableRecord) -> Variable:
            return Variable(record.label, read_steps(record.steps, prototypes, env, budget))

        def read_predictor(record: VariableRecord) -> Variable:
            variable = Variable(record.label, read_variable(record).expr, record.levels, to_optional(record.contrast))
            is_valid = _has_valid_coding(variable) and get_input_columns(variable.expr)
            validate(is_valid, f"the levels of {record.label:.60} are inconsistent with its steps")
            return variable

        def read_numeric(record: VariableRecord) -> Variable:
            variable = read_variable(record)
            is_numeric = not isinstance(variable.expr.prototype, Text | Factor)
            validate(
                is_numeric and variable.count_columns(full=False) == 1, f"{record.label:.60} is not one numeric column"
            )
            return variable

        def read_grouping(
            record: AbsorbedFactorRecord | RandomFactorRecord,
        ) -> tuple[tuple[Variable, ...], CrossedLevels]:
            variables, grouping = tuple(map(read_variable, record.variables)), record.grouping.to_value()
            is_valid = _is_valid_grouping(grouping, variables)
            validate(is_valid, f"the levels of {record.label:.60} are inconsistent with its steps")
            return variables, grouping

        def read_absorbed(record: AbsorbedFactorRecord) -> AbsorbedFactor:
            return AbsorbedFactor(record.label, *read_grouping(record), record.dropped_levels, record.dropped_rows)

        def read_random(record: RandomFactorRecord, blocks: Sequence[Terms]) -> RandomFactor:
            labels = [label for block in blocks for label in block.variable_labels]
            validate([effect.label for effect in record.effects] == labels, "the slopes do not match the formula")
            effects = map(read_predictor, record.effects)
            designs = tuple(Design(block, tuple(islice(effects, len(block.variables)))) for block in blocks)
            return RandomFactor(record.label, *read_grouping(record), designs)

        groups = expand_random_terms(terms)
        validate(
            [record.label for record in self.random] == [*map(format_group_label, groups)],
            "the random factors do not match the formula",
        )
        validate(
            tuple(record.label for record in self.absorbed) == terms.absorbed_labels,
            "the absorbed factors do not match the formula",
        )
        validate(
            self.terms == terms.labels
            and tuple(record.label for record in self.variables) == terms.variable_labels
            and (self.response is None) == (terms.response is None),
            "the terms do not match the formula",
        )
        return Design(
            terms,
            tuple(map(read_predictor, self.variables)),
            None if self.response is None else read_numeric(self.response),
            tuple(map(read_numeric, self.offsets)),
            None if self.weights is None else read_numeric(self.weights),
            na_action=na_action,
            absorbed=tuple(map(read_absorbed, self.absorbed)),
            coding_version=self.coding_version,
            random=tuple(map(read_random, self.random, groups.values(), strict=True)),
        )


def _has_valid_coding(variable: Variable) -> bool:
    """Return whether the levels and contrast of `variable` agree with the type of its expression."""
    prototype, levels = variable.expr.prototype, variable.levels
    if variable.contrast and variable.contrast.how_many is not None and variable.contrast.how_many < 1:
        return False
    if isinstance(prototype, Logical):
        return variable.is_factor and levels == ("FALSE", "TRUE")
    if isinstance(prototype, Factor):
        return variable.is_factor and 1 < len(levels) == len(set(levels).intersection(prototype.labels))
    return not (isinstance(prototype, Text) or variable.is_factor or levels)


def _is_valid_grouping(grouping: CrossedLevels, variables: tuple[Variable, ...]) -> bool:
    """Return whether the levels of `grouping` are sorted, in range, and of the types that `variables` produce."""
    all_levels: tuple[ColumnLevels, ...] = grouping.levels + grouping.pairs
    for levels in all_levels:
        # Complex numbers sort by their real part and then their imaginary part, as a number and its remainder do.
        keys = levels.numbers if levels.remainders is None else levels.numbers + 1j * levels.remainders
        is_ascending = keys.shape == (len(levels.numbers),) and np.array_equal(np.unique(keys), keys)
        if not is_ascending or not np.isfinite(keys).all() or bool(levels.labels) == bool(len(keys)):
            return False
    has_labels = [isinstance(variable.expr.prototype, Text | Factor) for variable in variables]
    codes_and_levels = zip(grouping.decode_levels(), grouping.levels, strict=True)
    is_in_range = all(0 <= codes.min() <= codes.max() < len(levels) for codes, levels in codes_and_levels)
    return is_in_range and has_labels == [bool(levels.labels) for levels in grouping.levels]
