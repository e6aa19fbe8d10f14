"""The side-by-side regression table that `modelsummary` returns."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from transreg.printing.blocks import DocumentBlock, Grid, GridColumn, Lines
from transreg.printing.labels import Labels
from transreg.printing.numbers import format_number, format_pvalues
from transreg.printing.tables import Table

# For each column of `glance`: its label, and its decimals (None if they depend on the magnitude).
STATISTICS: Mapping[str, tuple[str, int | None]] = {
    "nobs": ("Observations", 0),
    "r_squared": ("R²", 3),
    "pseudo_r_squared": ("Pseudo R²", 3),
    "adj_r_squared": ("Adjusted R²", 3),
    "within_pseudo_r_squared": ("Within pseudo R²", 3),
    "within_r_squared": ("Within R²", 3),
    "r_squared_marginal": ("Marginal R²", 3),
    "r_squared_conditional": ("Conditional R²", 3),
    "icc": ("ICC", 3),
    "log_lik": ("Log-likelihood", 1),
    "aic": ("AIC", 1),
    "bic": ("BIC", 1),
    "sigma": ("Residual SD", None),
    "statistic": ("F", None),
    "p_value": ("p-value of F", None),
    "deviance": ("Deviance", None),
    "null_deviance": ("Null deviance", None),
    "df": ("Model df", 0),
    "df_residual": ("Residual df", 0),
    "df_null": ("Null df", 0),
}
_DEFAULT_DECIMALS, _MAX_FIXED_DECIMALS = 3, 8


class CoefficientRow(NamedTuple):
    name: str
    label: str


class ModelColumn(NamedTuple):
    """One model's column. `estimates` has `tidy`'s columns and `is_ratio`, indexed by table row.

    `absorbed` maps each absorbed factor's set of variables to its label, so that a:b matches b:a. It is None for a
    table of effects. `omitted_terms` have no row.
    """

    response: str
    family: str
    estimates: pd.DataFrame
    exponentiated: bool
    absorbed: Mapping[frozenset[str], str] | None
    covariance_label: str
    covariance_title: str
    notes: tuple[str, ...]
    name: str = ""
    statistics: Mapping[str, float] = frozendict()
    omitted_terms: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class ModelTable(Table):
    """The result of `modelsummary`. It shows confidence intervals if `level` is set, and otherwise standard errors."""

    rows: tuple[CoefficientRow, ...]
    models: tuple[ModelColumn, ...]
    level: float | None
    stars: Mapping[str, float]
    digits: int | None
    labels: Labels

    def to_frame(self) -> pd.DataFrame:
        """Return one column per model, indexed by (coefficient, column of `tidy`) or by ("", column of `glance`)."""
        kinds = ["estimate", "std_error", "p_value"]
        if self.level is not None:
            kinds += ["conf_low", "conf_high"]
        keys = self._statistic_keys
        index = [*((row.name, kind) for row in self.rows for kind in kinds), *(("", key) for key in keys)]
        columns = {
            model.name: [
                *model.estimates.reindex(range(len(self.rows)))[kinds].to_numpy().ravel(),
                *(model.statistics.get(key, math.nan) for key in keys),
            ]
            for model in self.models
        }
        return pd.DataFrame(columns, pd.MultiIndex.from_tuples(index, names=["term", "statistic"]), dtype=float)

    def build_blocks(self) -> Sequence[DocumentBlock]:
        header, body, footer = (
            list(self._iter_header_rows()),
            list(self._iter_coefficient_rows()),
            list(self._iter_footer_rows()),
        )
        labels, *cells = zip(*header, *body, *footer, strict=True)
        columns = (
            GridColumn(model.name, model_cells, decimal=True)
            for model, model_cells in zip(self.models, cells, strict=True)
        )
        grid = Grid(labels, tuple(columns), rules=(len(header), len(header) + len(body)))
        return grid, Lines(tuple(self._iter_notes()), is_footnote=True)

    def build_compact_blocks(self) -> Sequence[DocumentBlock]:
        """Return the blocks for the first model alone, with each coefficient on one line."""
        records = self.models[0].estimates.to_dict("index")
        estimates, uncertainties = (
            zip(*(self._format_estimate(record) for record in records.values()), strict=True) if records else ((), ())
        )
        columns = (
            GridColumn("Estimate", estimates, decimal=True),
            GridColumn("Interval" if self.level else "Std. error", uncertainties),
        )
        return Grid(tuple(self.rows[k].label for k in self.models[0].estimates.index), columns), Lines(
            tuple(self._iter_notes()), is_footnote=True
        )

    @property
    def _statistic_keys(self) -> list[str]:
        keys = (key for model in self.models for key in model.statistics)
        defined = {key for model in self.models for key, value in model.statistics.items() if not math.isnan(value)}
        return [key for key in dict.fromkeys(keys) if key in defined]

    @property
    def _likelihood_samples(self) -> set[tuple[str, float | None]]:
        """The response and row count of each model whose likelihood is displayed."""
        models = (model for model in self.models if {"log_lik", "aic", "bic"} & model.statistics.keys())
        return {(model.response, model.statistics.get("nobs")) for model in models}

    def _iter_header_rows(self) -> Iterator[Sequence[str]]:
        yield "Response", *(model.response for model in self.models)
        if any(model.family for model in self.models):
            yield "Model", *(model.family or "linear" for model in self.models)

    def _iter_coefficient_rows(self) -> Iterator[Sequence[str]]:
        records = [model.estimates.to_dict("index") for model in self.models]
        for index, row in enumerate(self.rows):
            cells = (self._format_estimate(by_row[index]) if index in by_row else ("", "") for by_row in records)
            estimates, uncertainties = zip(*cells, strict=True)
            yield row.label, *estimates
            yield "", *uncertainties

    def _format_estimate(self, record: Mapping[Any, float]) -> tuple[str, str]:
        """Return the estimate with its stars, and its standard error or interval."""
        estimate, error = record["estimate"], record["std_error"]
        if not math.isfinite(estimate):
            return _format_value(estimate, 0), ""
        decimals = _choose_decimals(error if error > 0 else estimate) if self.digits is None else self.digits
        stars = [star for star, limit in self.stars.items() if record["p_value"] < limit]
        if self.level is None:
            uncertainty = f"({_format_value(error, decimals)})"
        else:
            # A limit that rounds to zero would lose its sign.
            limits = record["conf_low"], record["conf_high"]
            rounds_to_zero = [self.digits is None and 0 < abs(bound) < 0.5 / 10**decimals for bound in limits]
            low, high = (
                f"{bound:.1g}" if is_tiny else _format_value(bound, decimals)
                for bound, is_tiny in zip(limits, rounds_to_zero, strict=True)
            )
            uncertainty = f"[{low}, {high}]"
        return _format_value(estimate, decimals) + "".join(stars[-1:]), uncertainty

    def _iter_footer_rows(self) -> Iterator[Sequence[str]]:
        absorbed = [model.absorbed for model in self.models]
        for factor, name in {factor: name for item in filter(None, absorbed) for factor, name in item.items()}.items():
            cells = ("" if item is None else "Yes" if factor in item else "No" for item in absorbed)
            yield f"Fixed effects: {name}", *cells
        for key in self._statistic_keys:
            label, decimals = STATISTICS.get(key, (key, None))
            values = (model.statistics.get(key, math.nan) for model in self.models)
            yield self.labels.get(key, label), *(_format_statistic(key, value, decimals) for value in values)
        yield "Standard errors", *(model.covariance_label for model in self.models)

    def _iter_notes(self) -> Iterator[str]:
        uncertainty = (
            "Standard errors" if self.level is None else f"{format_number(100 * self.level)}% confidence intervals"
        )
        yield f"{uncertainty} are in brackets."
        yield from self._merge_notes([f"Errors are {model.covariance_title}"] for model in self.models)
        delta = ", with errors by the delta method" if self.level is None else ""
        yield from self._merge_notes(
            [f"Estimates are exponentiated{delta}"] if model.exponentiated else [] for model in self.models
        )
        yield from self._merge_notes(
            [f"Fitted but not shown: {', '.join(model.omitted_terms)}"] if model.omitted_terms else []
            for model in self.models
        )
        yield from self._merge_notes(model.notes for model in self.models)
        estimates = [value for model in self.models for value in model.estimates["estimate"]]
        if any(map(math.isnan, estimates)):
            yield "NA: the data cannot tell this coefficient apart from the other terms."
        if {"log_lik", "aic", "bic"} & set(self._statistic_keys) and len(self._likelihood_samples) > 1:
            yield "Likelihoods and criteria cannot be compared across different responses or rows."
        if self.stars:
            yield ", ".join(f"{mark} p < {limit:g}" for mark, limit in self.stars.items())

    def _merge_notes(self, notes: Iterable[Sequence[str]]) -> Iterator[str]:
        """Yield each distinct note once, prefixed by its models' names unless it applies to all of them."""
        models_by_note: dict[str, list[str]] = {}
        for model, model_notes in zip(self.models, notes, strict=True):
            for note in model_notes:
                models_by_note.setdefault(note.rstrip("."), []).append(model.name)
        for note, names in models_by_note.items():
            yield f"{note}." if len(names) == len(self.models) else f"{', '.join(names)}: {note}."


def _choose_decimals(value: float) -> int:
    """Return 3 decimals, adjusted so that `value` shows between two and four significant digits."""
    if not value or not math.isfinite(value):
        return _DEFAULT_DECIMALS
    magnitude = math.floor(math.log10(abs(value)))
    return max(min(_DEFAULT_DECIMALS, 3 - magnitude), 1 - magnitude, 0)


def _format_value(value: float, decimals: int) -> str:
    if not math.isfinite(value):
        return "NA" if math.isnan(value) else format_number(value)
    if value and (abs(value) >= 1e12 or (decimals > _MAX_FIXED_DECIMALS and abs(value) < 1e-4)):
        return f"{value:.2e}"
    return f"{value:z.{min(decimals, 15)}f}"


def _format_statistic(key: str, value: float, decimals: int | None) -> str:
    if math.isnan(value):
        return ""
    if key == "p_value":
        return format_pvalues([value], 2)[0]
    return (
        f"{value:,.0f}"
        if decimals == 0
        else _format_value(value, _choose_decimals(value) if decimals is None else decimals)
    )
