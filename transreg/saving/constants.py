"""Records of the constants that a formula can hold: scalars, vectors and contrasts."""

from typing import Self

from transreg.columns import Contrast
from transreg.saving.records import ValueRecord
from transreg.transforms.expression import ConstantValue

SavedScalar = float | int | bool | str  # int, because a label of 18 digits does not fit a float


class ContrastRecord(ValueRecord[Contrast], frozen=True):
    family: str
    base: int = 1
    numbered: bool = False
    how_many: int | None = None
    matrix: tuple[tuple[float, ...], ...] = ()
    names: tuple[str, ...] = ()

    @classmethod
    def from_value(cls, contrast: Contrast, /) -> Self:
        return cls(
            contrast.family, contrast.base, contrast.numbered, contrast.how_many, contrast.matrix, contrast.names
        )

    def to_value(self) -> Contrast:
        return Contrast(self.family, self.base, self.numbered, self.how_many, self.matrix, self.names)


SavedConstant = SavedScalar | tuple[SavedScalar, ...] | ContrastRecord | None


def to_saved_constant(constant: ConstantValue) -> SavedConstant:
    return ContrastRecord.from_value(constant) if isinstance(constant, Contrast) else constant


def from_saved_constant(constant: SavedConstant) -> ConstantValue:
    return constant.to_value() if isinstance(constant, ContrastRecord) else constant
