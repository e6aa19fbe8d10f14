"""The few numbers that `interpret` computes from the fitted rows. A saved model keeps those of the default changes."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats, Mask
from transreg.diagnostics.panel import list_grouping_factors
from transreg.diagnostics.residual_statistics import compute_dispersion_test
from transreg.diagnostics.response_kind import summarise_response
from transreg.matrix.model_frame import ModelFrame
from transreg.models.model import FittedModel
from transreg.models.row_results import learn_from_rows
from transreg.passes.quantiles import compute_order_statistics
from transreg.reference_grid.groups import CellValue, build_grouping
from transreg.reference_grid.predictor_summaries import get_predictor_groups
from transreg.transforms.expression import as_numbers

_PERCENTILES = (5, 25, 75, 95)
_DIGEST_BYTES = 8
_MAX_QUASI_COUNT_MEAN = 100  # whole numbers with a larger mean are as likely to be amounts of money
_MAX_COUNT_DISPERSION = 100  # a Poisson model with more is likelier to be of amounts, as in a gravity model


class SavedRowStatistics(NamedTuple):
    """Values by the digest of their key."""

    values: Mapping[str, tuple[float, ...]]


@dataclass(frozen=True, eq=False)
class RowStatistics:
    """Computes statistics of the rows of `model` and collects them in `values`, or without rows looks them up there."""

    model: FittedModel
    values: dict[str, tuple[float, ...]]

    @classmethod
    def from_model(cls, model: FittedModel) -> RowStatistics:
        saved = model.summaries.get(SavedRowStatistics) if model.fitting_data is None else None
        return cls(model, dict(saved.values) if saved else {})

    def get_values(self, key: object, compute: Callable[[], Iterable[float]]) -> tuple[float, ...]:
        """Return the values for the JSON value `key`, or () if they were not saved and the model has no rows."""
        if (digest := _compute_digest(key)) not in self.values and self.model.fitting_data is not None:
            self.values[digest] = tuple(map(float, compute()))
        return self.values.get(digest, ())

    def get_percentiles(self, name: str, moderator_values: Mapping[str, CellValue]) -> tuple[float, ...]:
        """Return the 5th, 25th, 75th and 95th percentiles of the column `name` in the groups of `moderator_values`."""

        def compute_percentiles() -> list[float]:
            read_values = partial(_read_selected_values, name, build_row_filter(self.model, moderator_values))
            learner = compute_order_statistics(read_values, _compute_percentile_ranks)
            return learn_from_rows(self.model.get_fitting_data(), learner)[1]  # type: ignore[no-any-return]

        return self.get_values(("percentiles", name, moderator_values), compute_percentiles)

    def is_constant_within_levels(self, name: str) -> bool:
        """Return whether the two-group column `name` is constant within each level of an absorbed or larger factor."""
        factors = list_grouping_factors(self.model)
        if not (factors := [factor for factor in factors if factor.variable_index is None or factor.level_count > 2]):
            return False
        grouping = build_grouping(self.model.design, name)

        def mark_levels(frame: ModelFrame) -> dict[object, list[Mask]]:
            codes, groups = grouping.split_column(frame.get_column(name))
            return {
                group.label: [
                    np.bincount(factor.get_codes(frame)[codes == code], minlength=factor.level_count) > 0
                    for factor in factors
                ]
                for code, group in enumerate(groups)
            }

        def merge_marks(a: dict[object, list[Mask]], b: dict[object, list[Mask]]) -> dict[object, list[Mask]]:
            return a | b | {key: list(map(np.logical_or, a[key], b[key], strict=True)) for key in a.keys() & b.keys()}

        def compute_flag() -> list[float]:
            marks = self.model.get_fitting_data().reduce(mark_levels, merge_marks)
            return [any(np.sum(factor_marks, axis=0).max() == 1 for factor_marks in zip(*marks.values(), strict=True))]

        return any(self.get_values(("absorbed", name), compute_flag))

    def is_count_response(self) -> bool:
        """Return whether the response of a model for counts or non-negative amounts is a count."""
        is_discrete = self.model.response_model.is_discrete

        def compute_flag() -> list[float]:
            values, dispersion_test = summarise_response(self.model), compute_dispersion_test(self.model)
            fits_counts = is_discrete and not (dispersion_test and dispersion_test.effect_size > _MAX_COUNT_DISPERSION)
            return [values.is_integer and (fits_counts or values.total <= _MAX_QUASI_COUNT_MEAN * values.row_count)]

        return any(self.get_values("count", compute_flag) or [is_discrete])


def build_row_filter(model: FittedModel, moderator_values: Mapping[str, CellValue]) -> Callable[[ModelFrame], Mask]:
    """Return an evaluator of the mask of rows with positive weight in the groups that `moderator_values` names."""
    filters = []
    for name, value in moderator_values.items():
        if (groups := get_predictor_groups(model, name)) and value in groups.values:
            label = groups.labels[groups.values.index(value)] if groups.labels else None
            filters.append((build_grouping(model.design, name), value, label))

    def select_rows(frame: ModelFrame) -> Mask:
        is_selected = np.ones(frame.size, bool) if frame.weights is None else frame.weights > 0
        for grouping, value, label in filters:
            codes, groups = grouping.split_column(frame.get_column(grouping.name))
            is_selected &= np.array([group.value == value or group.label == label for group in groups], bool)[codes]
        return is_selected

    return select_rows


def _read_selected_values(name: str, select_rows: Callable[[ModelFrame], Mask], frame: ModelFrame) -> Floats:
    return as_numbers(frame.get_column(name))[select_rows(frame)]


def _compute_percentile_ranks(count: int) -> list[int]:
    """Return the zero-based ranks of `_PERCENTILES` among `count` values, as R's quantile(type = 1)."""
    return [max(-(-count * percentile // 100) - 1, 0) for percentile in _PERCENTILES]


def _compute_digest(key: object) -> str:
    """Return a digest of `key`, so that a saved file does not repeat the levels in it."""
    return hashlib.blake2b(json.dumps(key, sort_keys=True).encode(), digest_size=_DIGEST_BYTES).hexdigest()
