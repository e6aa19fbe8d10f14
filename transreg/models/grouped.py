"""The mapping from each group to its model that `lm(by=)` and `glm(by=)` return."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from transreg.columns import Codes, Floats, Mask, Value
from transreg.errors import TransregError, format_count
from transreg.matrix.conform import conform_column
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.levels import CrossedLevels
from transreg.models.model import FittedModel
from transreg.printing import DocumentBlock, FrameTable, render_html, render_text
from transreg.sources import Block
from transreg.transforms.text import as_text

_MAX_PRINTED_GROUPS = 10
_ALIASING_TOLERANCE = 1e-7  # the relative size below which a column takes no part in a linear dependence


class GroupEstimates(NamedTuple):
    """Least-squares results with a row for each group code. They are valid only where `is_regular`."""

    is_regular: Mask
    coefficients: Floats
    std_errors: Floats
    measures: Mapping[str, Any]  # the columns of `glance`


@dataclass(frozen=True, eq=False)
class GroupEncoder:
    """Maps each row of a block to the code of its group in `levels`, or to -1. `inputs` has the columns' prototypes."""

    inputs: Mapping[str, Value]
    levels: CrossedLevels

    def __call__(self, block: Block) -> Codes:
        values = [
            as_text(block.columns[name])
            if hasattr(prototype, "codes")
            else conform_column(name, block.columns[name], prototype)
            for name, prototype in self.inputs.items()
        ]
        return self.levels.encode_values(values)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupedModels(Mapping[Any, FittedModel], ABC):
    """A mapping from each group to its model. A key is a value of `by`, or a tuple if `by` has several columns.

    `failures` maps each group that could not be fitted to the reason, and `warnings` maps a fitted group to its own.
    """

    formula: str
    rows: FittingData  # the shared design, and the rows of all groups
    encoder: GroupEncoder
    groups: pd.DataFrame  # the `by` columns of the fitted groups, indexed by code
    estimates: GroupEstimates | None
    failures: Mapping[Any, str]
    warnings: Mapping[Any, str]

    __eq__, __hash__ = object.__eq__, object.__hash__  # comparing items would build every model

    @abstractmethod
    def iter_models(self, codes: Iterable[int], needs_rows: bool = False) -> Iterator[FittedModel]:
        """Yield the models of the groups `codes`. If `needs_rows`, their rows are loaded by passes that they share."""

    @cached_property
    def _code_by_key(self) -> dict[Any, int]:
        return dict(zip(list_group_keys(self.groups), self.groups.index.tolist(), strict=True))

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._code_by_key)

    def __contains__(self, key: object) -> bool:
        return self._find_code(key) is not None

    def __getitem__(self, key: Any) -> FittedModel:
        if (code := self._find_code(key)) is None:
            raise KeyError(f"the group {key!r} was not fitted: {self.failures[key]}" if key in self.failures else key)
        return next(self.iter_models([code]))

    def values(self) -> list[FittedModel]:  # type: ignore[override]
        return list(self.iter_models(self.groups.index))

    def items(self) -> list[tuple[Any, FittedModel]]:  # type: ignore[override]
        return list(zip(self, self.values(), strict=True))

    def _find_code(self, key: Any) -> int | None:
        """Return the code of `key`. Categories are stored as text, so the category 4 also matches "4"."""
        parts = key if isinstance(key, tuple) else (key,)
        if len(parts) != len(self.encoder.inputs):
            return None
        pairs = zip(parts, self.encoder.inputs.values(), strict=True)
        stored = tuple(str(part) if hasattr(prototype, "codes") else part for part, prototype in pairs)
        return self._code_by_key.get(stored if len(stored) > 1 else stored[0])

    def split_codes(self, uses_estimates: bool = True) -> tuple[Codes, Codes]:
        """Return the codes of the groups that `estimates` covers, and of those that need their own model."""
        codes = self.groups.index.to_numpy()
        if self.estimates is None or not uses_estimates:
            return codes[:0], codes
        return codes[self.estimates.is_regular[codes]], codes[~self.estimates.is_regular[codes]]

    def label_rows(self, frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Return the rows of `frames`, which are indexed by group code, in order and after the groups' columns."""
        frame = pd.concat([frame for frame in frames if len(frame)] or frames).sort_index(kind="stable")
        labels = self.groups.loc[frame.index].rename(columns=lambda name: f"{name}_group" if name in frame else name)
        return pd.concat([labels.reset_index(drop=True), frame.reset_index(drop=True)], axis=1)

    def build_coefficient_frame(self) -> pd.DataFrame:
        """Return a row for each group, with its columns and then its coefficients."""
        names, (stacked_codes, other_codes) = list(self.rows.design.names), self.split_codes()
        frames = (
            [pd.DataFrame(self.estimates.coefficients[stacked_codes], stacked_codes, names)] if self.estimates else []
        )
        others = [get_comparable_estimates(model) for model in self.iter_models(other_codes)]
        return self.label_rows([*frames, pd.DataFrame(others, other_codes, names)])

    def build_blocks(self) -> Sequence[DocumentBlock]:
        heading = f"{format_count(len(self), 'model')} of {self.formula}, by {' and '.join(self.groups.columns)}", ""
        notes = [f"... and {len(self) - _MAX_PRINTED_GROUPS:,} more"] if len(self) > _MAX_PRINTED_GROUPS else []
        if self.failures:
            notes.append(f"{format_count(len(self.failures), 'group')} could not be fitted: see .failures")
        frame = self.build_coefficient_frame().head(_MAX_PRINTED_GROUPS)
        return FrameTable(heading, frame, notes=tuple(notes)).build_blocks()

    def __repr__(self) -> str:
        return render_text(self.build_blocks())

    def _repr_html_(self) -> str:
        return render_html(self.build_blocks())


def list_group_keys(groups: pd.DataFrame) -> list[Any]:
    """Return the key of each row of `groups`: its value, or a tuple for several columns."""
    columns = [column.tolist() for _, column in groups.items()]
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def find_redefined_coefficients(model: FittedModel) -> Mask:
    """Return which coefficients have another meaning because the rows lack a level of a factor.

    Without the reference level, for example, the last level is aliased and the others become differences from it.
    """
    design, solution = model.design, model.solution
    is_redefined = np.zeros(len(design.names), bool)
    if solution.is_estimable.all() or not solution.null.size:
        return is_redefined
    is_factor_column = np.zeros_like(is_redefined)
    for block in design.non_intercept_blocks:
        is_factor_column[block.column_slice] = not block.is_numeric
    centring, null = model.basis.centring, solution.null.copy()
    null[centring.rows] += centring.backward[:, : len(null)] @ solution.null
    null = np.abs(null[:, is_factor_column[~solution.is_estimable]])
    return np.asarray((null > _ALIASING_TOLERANCE).any(axis=1) & solution.is_estimable)


def get_comparable_estimates(model: FittedModel) -> Floats:
    """Return the coefficients of `model`, with NaN for those whose meaning differs from that in the shared design."""
    return np.where(find_redefined_coefficients(model), np.nan, model.estimates)


def check_group_argument(name: str, value: object) -> None:
    """Raise `TransregError` unless `value`, the argument `name` of a call for several groups, names columns."""
    items = value if isinstance(value, list | tuple) else [value]
    if not (value is None or value is False or all(isinstance(item, str) for item in items)):
        raise TransregError(f'with by=, {name} must name columns, as in {name}="firm", not be {value!r:.60}.')
