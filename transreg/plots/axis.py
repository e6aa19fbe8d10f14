"""The mapping of a numeric, date or categorical column to a plot axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.dates
import numpy as np
import pandas as pd
from matplotlib import ticker

from transreg.columns import MIXED_ZONES, Days, Factor, Floats, Logical, Text, Value
from transreg.models.model import FittedModel
from transreg.plots.figure import Presentation, estimate_length_inches, truncate_text, wrap_text
from transreg.printing.collation import compute_collation_key
from transreg.reference_grid.curves import ColumnArray
from transreg.reference_grid.groups import CellValue, list_grouping_expressions
from transreg.reference_grid.predictor_summaries import summarise_predictors
from transreg.reference_grid.value_formatting import format_predictor_value
from transreg.transforms.zones import load_time_zone

dates: Any = matplotlib.dates  # the module has no type stubs

_MAX_TICK_LABELS = 20
_CHARACTERS_PER_INCH = 11


@dataclass(frozen=True, eq=False)
class DataAxis:
    """An axis for a column of the type of `prototype`. Categorical values, `groups`, are drawn at 0, 1, 2 and so on."""

    title: str
    prototype: Value
    groups: tuple[CellValue, ...] = ()

    @property
    def is_dated(self) -> bool:
        return isinstance(self.prototype, Days) and self.prototype.dated and not self.groups

    def to_coordinates(self, column: ColumnArray | Sequence[CellValue]) -> Floats:
        """Return the axis coordinate of each value in `column`; NaN for a value that is not in `groups`."""
        if not self.groups:
            epoch = float(dates.date2num(np.datetime64("1970-01-01"))) if self.is_dated else 0.0
            values: Floats = np.asarray(column, float)
            return values + epoch
        coordinate_by_group = {group: float(index) for index, group in enumerate(self.groups)}
        codes, distinct = pd.factorize(np.asarray(column))
        coordinates: Floats = np.array([coordinate_by_group.get(value, np.nan) for value in (*distinct.tolist(), None)])
        return np.asarray(coordinates[codes], float)

    def apply_to(self, axis: Any) -> None:
        """Set the label and ticks of the matplotlib `axis`."""
        max_characters = int(_CHARACTERS_PER_INCH * estimate_length_inches(axis))
        unit = " (days)" if isinstance(self.prototype, Days) and not self.prototype.dated and not self.groups else ""
        if self.groups:
            step = -(-len(self.groups) // _MAX_TICK_LABELS)
            unit = f" ({len(self.groups):,} groups)" if step > 1 else ""
            labels = [truncate_text(format_predictor_value(self.prototype, group), 16) for group in self.groups[::step]]
            is_crowded = len(labels) * (max(map(len, labels)) + 1) > max_characters
            slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
            style = {} if not is_crowded else slanted if len(labels) <= 10 else {"rotation": 90, "fontsize": "x-small"}
            axis.set_ticks(range(0, len(self.groups), step), labels, **style)
            margin = max(0.5, 0.01 * len(self.groups))
            axis.axes.set_xlim(-margin, len(self.groups) - 1 + margin)
        elif self.is_dated:
            zone = getattr(self.prototype, "zone", "")
            timezone = load_time_zone("UTC" if zone in ("", MIXED_ZONES) else zone)
            axis.set_major_locator(locator := dates.AutoDateLocator(tz=timezone, minticks=2, maxticks=6))
            axis.set_major_formatter(dates.ConciseDateFormatter(locator, tz=timezone))
        else:
            axis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10]))
        axis.set_label_text(wrap_text(self.title + unit, max_characters, 2))


def apply_log_scale(axis: Any) -> None:
    """Make the matplotlib `axis` logarithmic, with round numbers at its ticks. Call this after drawing."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_locator(_RoundLogLocator())
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.9g}"))
    axis.set_minor_locator(ticker.NullLocator())


class _RoundLogLocator(ticker.Locator):
    """Ticks at 1, 2 and 5 times a power of ten. They are fewer on a wide range, and evenly spaced on a narrow one."""

    def __call__(self) -> Any:
        low, high = sorted(self.axis.get_view_interval())  # type: ignore[union-attr]
        if high < 6 * low:
            ticks = np.asarray(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high))
            return ticks[ticks > 0]
        multiples = (1.0, 2.0, 5.0) if high < 500 * low else (1.0,)
        return ticker.LogLocator(subs=multiples, numticks=9).tick_values(low, high)


def build_numeric_axis(title: str) -> DataAxis:
    return DataAxis(title, np.empty(0))


def build_predictor_axis(
    models: Sequence[FittedModel], name: str, column: ColumnArray, presentation: Presentation
) -> DataAxis:
    """Return the axis for predictor `name`.

    A numeric column is categorical only if every model has a level for each value: factor(x), but not cut(x, 3).
    """
    prototype, title = models[0].design.inputs[name], presentation.labels.get(name, name)
    if not isinstance(prototype, Text | Factor | Logical) and not all(
        list_grouping_expressions(model.design, name) for model in models
    ):
        return DataAxis(title, prototype)
    observed = [None if pd.isna(value) else value for value in pd.unique(column).tolist()]
    levels = summarise_predictors(models[0])[name].values
    if levels and set(observed) <= set(levels):
        return DataAxis(title, prototype, levels)
    missing_level = (None,) if None in observed else ()
    if isinstance(prototype, Logical):
        return DataAxis(title, prototype, (0.0, 1.0, *missing_level))
    if not isinstance(prototype, Text | Factor):
        return DataAxis(title, prototype)
    present = {*observed, *levels} - {None}
    order = prototype.labels if isinstance(prototype, Factor) else sorted(map(str, present), key=compute_collation_key)
    return DataAxis(title, prototype, (*(label for label in order if label in present), *missing_level))
