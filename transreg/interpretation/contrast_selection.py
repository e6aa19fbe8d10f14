"""Selection of the contrasts that `interpret` reports, so that they stay within the supporting data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transreg.columns import Days
from transreg.errors import TransregError
from transreg.models.model import FittedModel
from transreg.reference_grid.changes import PredictorChange, build_endpoint_change
from transreg.reference_grid.functional_form import FunctionalForm, is_factor_input
from transreg.reference_grid.groups import CellValue
from transreg.reference_grid.predictor_summaries import (
    get_available_moments,
    get_predictor_groups,
    summarise_predictors,
)
from transreg.reference_grid.value_formatting import format_decimal, round_to_range

ValueRange = tuple[float, float]

_MAX_SPLIT_EFFECTS, _MAX_MODERATOR_VALUES = (
    12,
    6,
)  # total effects and moderator values that are still readable for an interaction
_FRACTION_TOLERANCE = 1e-9  # rounding error in a change that spans exactly the whole range
_MIN_INTEGER_WIDTH, _MAX_INTEGER_WIDTH = 4, 200  # an integer has too few digits below this, and too many above


class ContrastSpec(NamedTuple):
    """A `change`, with some moderators at `moderator_values` and those in `averaged_over` averaged over their groups.

    The contrast is evaluated between `endpoints`. If the effect does not depend on the starting value, it is
    `range_fraction` times that contrast. `endpoint_rule` is "median", "quartiles", "range", "segment",
    "piece" or "". A piece is the `straight_range` between breakpoints.
    `is_overall` is false for one of several contrasts that describe an interaction. An average over a single
    moderator omits `excluded_groups`. `second_difference` is another column with its two values, over which the
    contrast is differenced again.
    """

    change: PredictorChange
    endpoints: tuple[CellValue, CellValue]
    moderator_values: Mapping[str, CellValue]
    averaged_over: tuple[str, ...]
    range_fraction: float | None = None
    endpoint_rule: str = ""
    is_overall: bool = True
    excluded_groups: tuple[CellValue, ...] = ()
    second_difference: tuple[str, CellValue, CellValue] | None = None
    straight_range: ValueRange | None = None


@dataclass(frozen=True, eq=False)
class ContrastPlanner:
    """Builds contrasts for the column `name`, with the others at `fixed_values`, of which the user set `fixed_names`.

    Endpoints are moved into the data only if `uses_default_changes`.
    """

    model: FittedModel
    name: str
    form: FunctionalForm
    fixed_values: Mapping[str, CellValue]
    fixed_names: frozenset[str]
    uses_default_changes: bool

    def build_overall_spec(self, change: PredictorChange) -> ContrastSpec:
        """Return the contrast for `change`, averaged over grouped moderators and at the means of numeric ones."""
        averaged = tuple(
            name
            for name in self.form.moderators
            if name not in self.fixed_names and get_predictor_groups(self.model, name)
        )
        moderator_values = {
            name: self._get_moderator_centre(name) for name in self.form.moderators if name not in averaged
        }
        return self._build_spec(change, moderator_values, averaged)

    def split_by_moderator(self, specs: Sequence[ContrastSpec], moderator: str) -> list[ContrastSpec]:
        """Return `specs` in each group of `moderator`, or at a low and a high value, or none if too many."""
        groups, quartiles = (
            get_predictor_groups(self.model, moderator),
            summarise_predictors(self.model)[moderator].quartiles[1:4:2],
        )
        if groups:
            settings = [(spec, value) for value in groups.values[: _MAX_SPLIT_EFFECTS + 1] for spec in specs]
        else:
            settings = []
            for spec in specs:
                low, high = self.find_common_support(spec).get(moderator, (-math.inf, math.inf))
                if not all(low <= value <= high for value in quartiles):
                    values = [
                        self.choose_round_value(moderator, low, high, fraction)
                        for fraction in (0.25, 0.75)
                        if low < high
                    ]
                else:
                    values = list(quartiles)
                settings += [(spec, value) for value in dict.fromkeys(values)]
        if len(settings) > min(_MAX_SPLIT_EFFECTS, _MAX_MODERATOR_VALUES * len(specs)):
            return []
        averaged = tuple(name for name in specs[0].averaged_over if name != moderator)
        split_specs = (
            self._build_spec(spec.change, {**spec.moderator_values, moderator: value}, averaged)
            for spec, value in settings
        )
        return [spec._replace(is_overall=False) for spec in split_specs]

    def choose_round_value(self, name: str, low: float, high: float, fraction: float) -> float:
        """Return a round value of the column `name` at about `fraction` of the way from `low` to `high`."""
        value, quartiles = low + fraction * (high - low), summarise_predictors(self.model)[name].quartiles
        is_integer = isinstance(self.model.design.inputs[name], Days) or all(
            quartile % 1 == 0 for quartile in quartiles
        )
        value = (
            float(round(value))
            if is_integer and _MIN_INTEGER_WIDTH <= high - low < _MAX_INTEGER_WIDTH
            else round_to_range(value, high - low)
        )
        return min(max(value, low), high)

    def round_value(self, name: str, value: float, width: float) -> float:
        """Return the observed `value` of the column `name` rounded to suit `width`, if that stays in the data."""
        low, *_, high = summarise_predictors(self.model)[name].quartiles
        is_exact = isinstance(self.model.design.inputs[name], Days) or is_factor_input(self.model.design, name)
        return value if is_exact or not low <= (rounded := round_to_range(value, width)) <= high else rounded

    def find_common_support(self, spec: ContrastSpec) -> dict[str, ValueRange]:
        """Return each numeric column's range that is common to the groups involved in `spec`."""
        ranges: dict[str, ValueRange] = {}
        for group_ranges in get_available_moments(self.model).group_ranges:
            groups = get_predictor_groups(self.model, group_ranges.group_column)
            if groups is None or self.name not in (group_ranges.group_column, group_ranges.numeric_column):
                continue
            relevant_groups: Sequence[CellValue] = spec.endpoints
            if group_ranges.numeric_column == self.name:
                relevant_groups = (
                    groups.values
                    if group_ranges.group_column in spec.averaged_over
                    else [spec.moderator_values.get(group_ranges.group_column)]
                )
            for k in (groups.values.index(value) for value in relevant_groups if value in groups.values):
                low, high = ranges.get(group_ranges.numeric_column, (-math.inf, math.inf))
                ranges[group_ranges.numeric_column] = (
                    float(np.fmax(low, group_ranges.minima[k])),
                    float(np.fmin(high, group_ranges.maxima[k])),
                )
        return ranges

    def find_extrapolations(self, spec: ContrastSpec) -> dict[str, ValueRange]:
        """Return the supported range of each column in which `spec` extrapolates."""
        used: dict[str, Sequence[CellValue]] = {name: [value] for name, value in spec.moderator_values.items()}
        supported = self.find_common_support(spec)
        if spec.range_fraction is None:
            used[self.name] = spec.endpoints
        else:
            supported.pop(self.name, None)
            used[self.name] = [math.inf] if abs(spec.range_fraction) > 1 + _FRACTION_TOLERANCE else []
        full_ranges = {
            name: (quartiles[0], quartiles[-1])
            for name in used
            if (quartiles := summarise_predictors(self.model)[name].quartiles)
        }
        return {
            name: (low, high)
            for name, (low, high) in (full_ranges | supported).items()
            if not all(low <= value <= high for value in used.get(name, ()) if isinstance(value, float))
        }

    def _get_moderator_centre(self, name: str) -> CellValue:
        """Return the mean, where an effect linear in `name` is at its average, or if unsafe the fixed value."""
        if name in self.fixed_names or name in self.form.coupled or is_factor_input(self.model.design, name):
            return self.fixed_values[name]
        return next(
            (column.mean for column in get_available_moments(self.model).columns if column.name == name),
            self.fixed_values[name],
        )

    def _build_spec(
        self, change: PredictorChange, moderator_values: Mapping[str, CellValue], averaged: tuple[str, ...]
    ) -> ContrastSpec:
        """Return the contrast for `change`, with default values moved into the supported range where possible."""
        quartiles = summarise_predictors(self.model)[self.name].quartiles
        if change.endpoints is None:
            endpoints, fraction = self._choose_endpoints(change)
            return ContrastSpec(
                change, endpoints, moderator_values, averaged, fraction, "median" if fraction is None else ""
            )
        is_movable = self.uses_default_changes and not get_predictor_groups(self.model, self.name)
        rule = "" if not is_movable else "quartiles" if quartiles[1] < quartiles[3] else "range"
        spec = ContrastSpec(change, change.endpoints, moderator_values, averaged, endpoint_rule=rule)
        for name, (low, high) in self.find_extrapolations(spec).items():
            if name == self.name and is_movable and low < high and not averaged:
                endpoints = (
                    self.choose_round_value(name, low, high, 0.25),
                    self.choose_round_value(name, low, high, 0.75),
                )
                spec = spec._replace(
                    change=build_endpoint_change(self.model, name, *endpoints), endpoints=endpoints, endpoint_rule=""
                )
            elif name != self.name and name not in self.fixed_names and low <= high:
                spec = spec._replace(
                    moderator_values={**spec.moderator_values, name: self.choose_round_value(name, low, high, 0.5)}
                )
        return spec

    def _choose_endpoints(self, change: PredictorChange) -> tuple[ValueRange, float | None]:
        """Return the full range and `change` as a fraction of it if exact, or else endpoints from the median."""
        low, _, median, _, high = summarise_predictors(self.model)[self.name].quartiles
        if self.form.is_linear and change.increment and high > low:
            return (low, high), change.increment / (high - low)
        if self.form.is_logarithmic and not change.increment:
            return (low, high), math.log(change.multiplier) / math.log(high / low)
        if not change.increment and median <= 0:
            raise TransregError(
                f"the effect of {change.label} in {self.name} depends on where it starts, and its median, "
                f"{format_decimal(median)}, is not positive. Give a pair (from, to)."
            )
        return (median, median * change.multiplier + change.increment), None
