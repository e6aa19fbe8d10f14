"""Records of the state of the built-in transforms. A transform with no fields needs none."""

from typing import Any, Self

from transreg.saving.constants import ContrastRecord, SavedScalar
from transreg.saving.records import Real, ValueRecord
from transreg.saving.smooths import SmoothRecord
from transreg.transforms.cut import Cut, FindInterval
from transreg.transforms.dates import DateText
from transreg.transforms.expression import ColumnReference, Constant, Transform
from transreg.transforms.factors import Categorise, Interaction, WithContrast
from transreg.transforms.indexing import MatrixColumns
from transreg.transforms.indicators import LevelIndicators
from transreg.transforms.matrices import Cbind, MatrixColumn, Standardise
from transreg.transforms.operators import Arithmetic, Comparison, Logic, Membership
from transreg.transforms.patterns import PatternMatch
from transreg.transforms.poly import OrthogonalPoly, PolyProducts, RawPoly
from transreg.transforms.powers import BoxCox, Hinge, YeoJohnson
from transreg.transforms.rowwise import IfElse, Rowwise
from transreg.transforms.smooths import Smooth
from transreg.transforms.splines import BSpline, NaturalSpline
from transreg.transforms.strings import Paste, StringFunction


class ColumnReferenceRecord(ValueRecord[ColumnReference], frozen=True):
    name: str

    @classmethod
    def from_value(cls, transform: ColumnReference, /) -> Self:
        return cls(transform.name)

    def to_value(self) -> ColumnReference:
        return ColumnReference(self.name)


class ConstantRecord(ValueRecord[Constant], frozen=True):
    value: SavedScalar

    @classmethod
    def from_value(cls, transform: Constant, /) -> Self:
        return cls(transform.value)

    def to_value(self) -> Constant:
        return Constant(self.value)


class ArithmeticRecord(ValueRecord[Arithmetic], frozen=True):
    operators: tuple[str, ...]

    @classmethod
    def from_value(cls, transform: Arithmetic, /) -> Self:
        return cls(transform.operators)

    def to_value(self) -> Arithmetic:
        return Arithmetic(self.operators)


class ComparisonRecord(ValueRecord[Comparison], frozen=True):
    operator: str

    @classmethod
    def from_value(cls, transform: Comparison, /) -> Self:
        return cls(transform.operator)

    def to_value(self) -> Comparison:
        return Comparison(self.operator)


class LogicRecord(ValueRecord[Logic], frozen=True):
    operator: str

    @classmethod
    def from_value(cls, transform: Logic, /) -> Self:
        return cls(transform.operator)

    def to_value(self) -> Logic:
        return Logic(self.operator)


class MembershipRecord(ValueRecord[Membership], frozen=True):
    members: tuple[float | int | str, ...]
    textual: bool
    missing: bool

    @classmethod
    def from_value(cls, transform: Membership, /) -> Self:
        return cls(transform.members, transform.textual, transform.includes_missing)

    def to_value(self) -> Membership:
        return Membership(self.members, self.textual, self.missing)


class FunctionRecord(ValueRecord[Rowwise], frozen=True):
    name: str

    @classmethod
    def from_value(cls, transform: Rowwise, /) -> Self:
        return cls(transform.name)

    def to_value(self) -> Rowwise:
        return Rowwise(self.name)


class IfElseRecord(ValueRecord[IfElse], frozen=True):
    kind: str

    @classmethod
    def from_value(cls, transform: IfElse, /) -> Self:
        return cls(transform.kind)

    def to_value(self) -> IfElse:
        return IfElse(self.kind)


class FactorRecord(ValueRecord[Categorise], frozen=True):
    name: str
    values: tuple[str, ...]
    codes: tuple[int, ...]
    labels: tuple[str, ...]
    ordered: bool = False
    strict: bool = True
    missing: int = -1

    @classmethod
    def from_value(cls, transform: Categorise, /) -> Self:
        return cls(
            transform.name,
            transform.values,
            transform.codes,
            transform.labels,
            transform.ordered,
            transform.strict,
            transform.missing_code,
        )

    def to_value(self) -> Categorise:
        return Categorise(self.name, self.values, self.codes, self.labels, self.ordered, self.strict, self.missing)


class InteractionRecord(ValueRecord[Interaction], frozen=True):
    levels: tuple[tuple[str, ...], ...]
    separator: str
    lexical: bool

    @classmethod
    def from_value(cls, transform: Interaction, /) -> Self:
        return cls(transform.levels, transform.separator, transform.lexical)

    def to_value(self) -> Interaction:
        return Interaction(self.levels, self.separator, self.lexical)


class ContrastAssignmentRecord(ValueRecord[WithContrast], frozen=True):
    contrast: ContrastRecord

    @classmethod
    def from_value(cls, transform: WithContrast, /) -> Self:
        return cls(ContrastRecord.from_value(transform.contrast))

    def to_value(self) -> WithContrast:
        return WithContrast(self.contrast.to_value())


class CutRecord(ValueRecord[Cut], frozen=True):
    breaks: tuple[float, ...]
    names: tuple[str, ...]
    right: bool
    include_lowest: bool
    ordered: bool

    @classmethod
    def from_value(cls, transform: Cut, /) -> Self:
        return cls(transform.breaks, transform.names, transform.right, transform.include_lowest, transform.ordered)

    def to_value(self) -> Cut:
        return Cut(self.breaks, self.names, self.right, self.include_lowest, self.ordered)


class FindIntervalRecord(ValueRecord[FindInterval], frozen=True):
    points: tuple[float, ...]
    left_open: bool

    @classmethod
    def from_value(cls, transform: FindInterval, /) -> Self:
        return cls(transform.points, transform.left_open)

    def to_value(self) -> FindInterval:
        return FindInterval(self.points, self.left_open)


class DateFormatRecord(ValueRecord[DateText], frozen=True):
    pattern: str

    @classmethod
    def from_value(cls, transform: DateText, /) -> Self:
        return cls(transform.pattern)

    def to_value(self) -> DateText:
        return DateText(self.pattern)


class MatrixColumnRecord(ValueRecord[MatrixColumn], frozen=True):
    position: int

    @classmethod
    def from_value(cls, transform: MatrixColumn, /) -> Self:
        return cls(transform.position)

    def to_value(self) -> MatrixColumn:
        return MatrixColumn(self.position)


class StandardiseRecord(ValueRecord[Standardise], frozen=True):
    centres: tuple[float, ...]
    scales: tuple[float, ...]

    @classmethod
    def from_value(cls, transform: Standardise, /) -> Self:
        return cls(transform.centres, transform.scales)

    def to_value(self) -> Standardise:
        return Standardise(self.centres, self.scales)


class CbindRecord(ValueRecord[Cbind], frozen=True):
    labels: tuple[str, ...]

    @classmethod
    def from_value(cls, transform: Cbind, /) -> Self:
        return cls(transform.labels)

    def to_value(self) -> Cbind:
        return Cbind(self.labels)


class LevelIndicatorsRecord(ValueRecord[LevelIndicators], frozen=True):
    names: tuple[str, ...]
    levels: tuple[tuple[str, ...], ...]

    @classmethod
    def from_value(cls, transform: LevelIndicators, /) -> Self:
        return cls(transform.names, transform.levels)

    def to_value(self) -> LevelIndicators:
        return LevelIndicators(self.names, self.levels)


class MatrixColumnsRecord(ValueRecord[MatrixColumns], frozen=True):
    positions: tuple[int, ...]

    @classmethod
    def from_value(cls, transform: MatrixColumns, /) -> Self:
        return cls(transform.positions)

    def to_value(self) -> MatrixColumns:
        return MatrixColumns(self.positions)


class PatternMatchRecord(ValueRecord[PatternMatch], frozen=True):
    pattern: str
    ignore_case: bool
    syntax: str

    @classmethod
    def from_value(cls, transform: PatternMatch, /) -> Self:
        return cls(transform.pattern, transform.ignore_case, transform.syntax)

    def to_value(self) -> PatternMatch:
        return PatternMatch(self.pattern, self.ignore_case, self.syntax)


class PasteRecord(ValueRecord[Paste], frozen=True):
    separator: str

    @classmethod
    def from_value(cls, transform: Paste, /) -> Self:
        return cls(transform.separator)

    def to_value(self) -> Paste:
        return Paste(self.separator)


class StringFunctionRecord(ValueRecord[StringFunction], frozen=True):
    function: str
    first: int = 1
    last: int = 1

    @classmethod
    def from_value(cls, transform: StringFunction, /) -> Self:
        return cls(transform.function, transform.first, transform.last)

    def to_value(self) -> StringFunction:
        return StringFunction(self.function, self.first, self.last)


class RawPolyRecord(ValueRecord[RawPoly], frozen=True):
    degree: int

    @classmethod
    def from_value(cls, transform: RawPoly, /) -> Self:
        return cls(transform.degree)

    def to_value(self) -> RawPoly:
        return RawPoly(self.degree)


class OrthogonalPolyRecord(ValueRecord[OrthogonalPoly], frozen=True):
    centre: Real
    size: Real
    alpha: tuple[float, ...]
    beta: tuple[float, ...]

    @classmethod
    def from_value(cls, transform: OrthogonalPoly, /) -> Self:
        return cls(transform.centre, transform.size, transform.alpha, transform.beta)

    def to_value(self) -> OrthogonalPoly:
        return OrthogonalPoly(self.centre, self.size, self.alpha, self.beta)


class PolyProductsRecord(ValueRecord[PolyProducts], frozen=True):
    variables: int
    degree: int

    @classmethod
    def from_value(cls, transform: PolyProducts, /) -> Self:
        return cls(transform.variable_count, transform.degree)

    def to_value(self) -> PolyProducts:
        return PolyProducts(self.variables, self.degree)


class BoxCoxRecord(ValueRecord[BoxCox], frozen=True):
    power: Real

    @classmethod
    def from_value(cls, transform: BoxCox, /) -> Self:
        return cls(transform.power)

    def to_value(self) -> BoxCox:
        return BoxCox(self.power)


class YeoJohnsonRecord(ValueRecord[YeoJohnson], frozen=True):
    power: Real

    @classmethod
    def from_value(cls, transform: YeoJohnson, /) -> Self:
        return cls(transform.power)

    def to_value(self) -> YeoJohnson:
        return YeoJohnson(self.power)


class HingeRecord(ValueRecord[Hinge], frozen=True):
    at: Real

    @classmethod
    def from_value(cls, transform: Hinge, /) -> Self:
        return cls(transform.at)

    def to_value(self) -> Hinge:
        return Hinge(self.at)


class BSplineRecord(ValueRecord[BSpline], frozen=True):
    knots: tuple[float, ...]
    boundary: tuple[float, ...]
    degree: int
    intercept: bool
    watched: str = ""

    @classmethod
    def from_value(cls, transform: BSpline, /) -> Self:
        return cls(transform.knots, transform.boundary, transform.degree, transform.intercept, transform.warning_label)

    def to_value(self) -> BSpline:
        return BSpline(self.knots, self.boundary, self.degree, self.intercept, self.watched)


class NaturalSplineRecord(ValueRecord[NaturalSpline], frozen=True):
    knots: tuple[float, ...]
    boundary: tuple[float, ...]
    intercept: bool

    @classmethod
    def from_value(cls, transform: NaturalSpline, /) -> Self:
        return cls(transform.knots, transform.boundary, transform.intercept)

    def to_value(self) -> NaturalSpline:
        return NaturalSpline(self.knots, self.boundary, self.intercept)


TRANSFORM_RECORDS: dict[type[Transform], type[ValueRecord[Any]]] = {
    ColumnReference: ColumnReferenceRecord,
    Constant: ConstantRecord,
    Arithmetic: ArithmeticRecord,
    Comparison: ComparisonRecord,
    Logic: LogicRecord,
    Membership: MembershipRecord,
    Rowwise: FunctionRecord,
    IfElse: IfElseRecord,
    Categorise: FactorRecord,
    Interaction: InteractionRecord,
    WithContrast: ContrastAssignmentRecord,
    Cut: CutRecord,
    FindInterval: FindIntervalRecord,
    DateText: DateFormatRecord,
    MatrixColumn: MatrixColumnRecord,
    Standardise: StandardiseRecord,
    Cbind: CbindRecord,
    LevelIndicators: LevelIndicatorsRecord,
    MatrixColumns: MatrixColumnsRecord,
    PatternMatch: PatternMatchRecord,
    Paste: PasteRecord,
    StringFunction: StringFunctionRecord,
    RawPoly: RawPolyRecord,
    OrthogonalPoly: OrthogonalPolyRecord,
    PolyProducts: PolyProductsRecord,
    BoxCox: BoxCoxRecord,
    YeoJohnson: YeoJohnsonRecord,
    Hinge: HingeRecord,
    BSpline: BSplineRecord,
    NaturalSpline: NaturalSplineRecord,
    Smooth: SmoothRecord,
}
