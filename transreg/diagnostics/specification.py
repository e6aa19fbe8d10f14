"""Specification tests: Breusch-Pagan, RESET and Breusch-Godfrey."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from transreg.covariance.newey_west import regress_on_lagged_residuals
from transreg.errors import TransregError, check_choice
from transreg.estimators.linear.fit import warn_if_perfect
from transreg.linalg.distributions import compute_chi_squared_p_value, compute_f_p_value
from transreg.models.capabilities import Capability
from transreg.models.fit_statistics import divide_or_nan
from transreg.models.model import FittedModel, check_model
from transreg.printing import DocumentBlock, Lines, Table, format_number, format_pvalues
from transreg.public import public
from transreg.submodels.auxiliary import compute_breusch_pagan, compute_ramsey_reset

_MAX_POWER = 20
_MAX_ORDER = 1000


@dataclass(frozen=True, eq=False, repr=False)
class SpecificationTest(Table):
    """A test result that prints like R's htest. `df` is a pair for an F test, and an integer for a chi-squared test."""

    method: str
    formula: str
    symbol: str
    statistic: float
    df: int | tuple[int, float]
    p_value: float

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"statistic": self.statistic, **self._df_by_name, "p_value": self.p_value}, [self.symbol])

    def build_blocks(self) -> Sequence[DocumentBlock]:
        (p_value,) = format_pvalues([self.p_value], 4)
        results = [f"{self.symbol} = {format_number(self.statistic, 5)}"]
        results += [f"{name} = {value}" for name, value in self._df_by_name.items()]
        results += [f"p-value {p_value if p_value.startswith('<') else '= ' + p_value}"]
        return (Lines(("", f"\t{self.method}", "", f"data:  {self.formula}", ", ".join(results), "")),)

    @property
    def _df_by_name(self) -> dict[str, float]:
        return {"df": self.df} if isinstance(self.df, int) else {"df1": self.df[0], "df2": self.df[1]}


@public
def bp_test(model: FittedModel, varformula: str | None = None, studentize: bool = True) -> SpecificationTest:
    """The Breusch-Pagan test that the variance is constant, against its changing with the model's own columns.

    `varformula`, such as "~ x + I(x^2)", names other columns for it to change with. Koenker's `studentize`d form does
    not need normal errors. After a weighted fit the weighted residuals are tested: have the weights done their job?

    >>> from transreg import datasets, lm
    >>> result = bp_test(lm("dist ~ speed", datasets.load("cars")))
    >>> round(result.statistic, 4), result.df, round(result.p_value, 5)
    (3.2149, 1, 0.07297)
    """
    check_model(model)
    model.require_capability(Capability.SUMS_OF_SQUARES, "bp_test", "Use diagnose(m), which checks the variance.")
    check_choice("studentize", studentize, (True, False))
    warn_if_perfect(model)
    statistic, df = compute_breusch_pagan(model, varformula, studentize)
    method = f"{'studentized ' if studentize else ''}Breusch-Pagan test"
    return SpecificationTest(
        method, model.formula, "BP", statistic, df, float(compute_chi_squared_p_value(statistic, df))
    )


@public
def reset_test(model: FittedModel, power: int | Sequence[int] = (2, 3), type: str = "fitted") -> SpecificationTest:
    """Ramsey's RESET: an F test of whether adding powers would improve the fit, which is a sign of curvature.

    The powers are of the "fitted" values (less any offset), of each numeric "regressor", or of the regressors' first
    principal component, "princomp". Those that the model already holds count for no degrees of freedom.

    >>> from transreg import datasets, lm
    >>> result = reset_test(lm("dist ~ speed", datasets.load("cars")))
    >>> round(result.statistic, 4), result.df, round(result.p_value, 3)
    (1.5554, (2, 46), 0.222)
    """
    check_model(model)
    model.require_capability(Capability.SUMS_OF_SQUARES, "reset_test", "Use diagnose(m), which checks for curvature.")
    check_choice("type", type, ("fitted", "regressor", "princomp"))
    powers = _parse_powers(power)
    warn_if_perfect(model)
    statistic, numerator, denominator = compute_ramsey_reset(model, powers, type)
    p_value = float(compute_f_p_value(statistic, numerator, denominator))
    return SpecificationTest("RESET test", model.formula, "RESET", statistic, (numerator, denominator), p_value)


@public
def bg_test(model: FittedModel, order: int = 1, type: str = "Chisq") -> SpecificationTest:
    """The Breusch-Godfrey test that each residual is unrelated to those of the `order` rows before it.

    The residuals are regressed on the model's columns and on their own lags, which start from zero. `type` is "Chisq"
    or "F". After a weighted fit the weighted residuals are tested. The rows are in the order of the model's
    `newey_west(time=)`, or else as they are stored.

    >>> from transreg import datasets, lm
    >>> result = bg_test(lm("Temp ~ Wind", datasets.load("airquality")))
    >>> round(result.statistic, 3), result.df
    (68.954, 1)
    """
    check_model(model)
    model.require_capability(Capability.SERIAL_CORRELATION_TEST, "bg_test", "For a time series, use vcov=newey_west().")
    check_choice("type", type, ("Chisq", "F"))
    max_order = min(model.statistics.residual_df - 1, _MAX_ORDER)
    if isinstance(order, bool) or not isinstance(order, numbers.Integral) or not 1 <= order <= max_order:
        raise TransregError(f"order must be a whole number from 1 to {max_order} for this model, not {order!r:.60}.")
    warn_if_perfect(model)
    order, (gain, rss) = int(order), regress_on_lagged_residuals(model, int(order))
    method = f"Breusch-Godfrey test for serial correlation of order up to {order}"
    if type == "F":
        df = model.statistics.residual_df - order
        f = divide_or_nan(gain / order, (rss - gain) / df)
        return SpecificationTest(
            method, model.formula, "LM test", f, (order, df), float(compute_f_p_value(f, order, df))
        )
    statistic = model.counts.positive * divide_or_nan(gain, rss)
    p_value = float(compute_chi_squared_p_value(statistic, order))
    return SpecificationTest(method, model.formula, "LM test", statistic, order, p_value)


def _parse_powers(power: Any) -> list[int]:
    powers = np.ravel(np.asarray(power, object)).tolist()
    if not powers or not all(isinstance(value, numbers.Real) and value in range(2, _MAX_POWER + 1) for value in powers):
        raise TransregError(f"power must be whole numbers from 2 to {_MAX_POWER}, such as (2, 3), not {power!r:.60}.")
    return sorted(set(map(int, powers)))
