"""R's summary of a model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from transreg.columns import Floats
from transreg.covariance.selection import resolve_covariance
from transreg.errors import check_choice
from transreg.estimators.linear.fit import warn_if_perfect
from transreg.inference.coefficients import compute_coefficient_tests
from transreg.linalg.distributions import check_level
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel, check_model
from transreg.printing import DocumentBlock, Table
from transreg.public import public
from transreg.sources.results import as_index, label_values
lazy from transreg.inference.alm import build_alm_blocks, compute_alm_criteria, format_alm_headers


@dataclass(frozen=True, eq=False, repr=False)
class CoefficientSummary(Table):
    """The result of `summary`. `_values` has shape (headers, coefficients).

    The printed blocks and the attributes are computed on request, because some take a pass over the rows. Pickling
    evaluates them, so that a pickle refers to neither the model nor its training data.
    """

    _names: tuple[str, ...]
    _headers: Sequence[str]
    _values: Floats
    _format_blocks: Callable[[], Sequence[DocumentBlock]]
    _attributes: Mapping[str, Callable[[], Any]]

    def build_blocks(self) -> Sequence[DocumentBlock]:
        return self._format_blocks()

    def to_frame(self) -> pd.DataFrame:
        """Return the coefficient table. As in R, aliased coefficients have no row."""
        is_estimable = ~np.isnan(self._values[0])
        index = as_index(self._names)[is_estimable]
        return label_values(self._values[:, is_estimable], index, self._headers)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._attributes:
            return object.__getattribute__(self, name)
        return self._attributes[name]()

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._attributes]

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: partial(_get_constant, compute()) for name, compute in self._attributes.items()}
        return type(self), (
            self._names,
            self._headers,
            self._values,
            partial(_get_constant, self.build_blocks()),
            attributes,
        )


def _get_constant[T](value: T) -> T:
    return value


@public
def summary(
    model: FittedModel, *, vcov: object = None, cluster: object = None, style: str = "lm", level: float = 0.95
) -> Any:
    """R's summary table, with `.sigma`, `.r_squared`, `.adj_r_squared` and `.f_statistic`.

    That of a glm has `.dispersion`, `.deviance`, `.null_deviance` and `.aic` instead.

    `vcov` and `cluster` are as in `lm` and override the model's, and `vcov` may also be a matrix. With such errors
    the F statistic is a Wald test. `style="alm"` is greybox's layout, with bounds at `level`.

    >>> from transreg import datasets, lm
    >>> m = lm("dist ~ speed", datasets.load("cars"))
    >>> table = summary(m)
    >>> round(table.r_squared, 4), round(table.f_statistic.value, 2)
    (0.6511, 89.57)
    >>> round(summary(m, vcov="HC3").f_statistic.value, 2)
    84.6
    """
    check_model(model)
    check_choice("style", style, ("lm", "alm"))
    check_level(level)
    if style == "alm":
        model.require_capability(Capability.SUMS_OF_SQUARES, 'style="alm"')
    warn_if_perfect(model)
    covariance = resolve_covariance(model, vcov, cluster)
    estimate, attributes = model.estimate_coefficients(covariance), model.get_summary_attributes(covariance)
    values = compute_coefficient_tests(model, estimate)
    if style == "alm":
        values = np.vstack([values[:2], *estimate.compute_interval(level)])
        format_blocks = partial(build_alm_blocks, model, values, level, (*covariance.notes, *model.notes))
        attributes = {**attributes, "criteria": partial(compute_alm_criteria, model)}
        return CoefficientSummary(model.design.names, format_alm_headers(level), values, format_blocks, attributes)
    letter = "z" if np.all(estimate.df == math.inf) else "t"
    headers: tuple[str, ...] = "Estimate", "Std. Error", f"{letter} value", f"Pr(>|{letter}|)"
    if covariance.df_approximation is not None:
        headers = *headers[:2], "df", *headers[2:]
        values = np.insert(values, 2, np.where(np.isnan(values[1]), np.nan, estimate.df), axis=0)
    format_summary = partial(model.format_summary, values, headers, covariance)
    return CoefficientSummary(
        model.design.names[model.parametric_columns],
        headers,
        values[:, model.parametric_columns],
        format_summary,
        attributes,
    )
