"""The columns of statistics and p-values in tables of `TermTest` rows."""

import math
from collections.abc import Sequence

import numpy as np

from transreg.columns import Floats
from transreg.linalg.distributions import compute_chi_squared_p_value, compute_f_p_value
from transreg.submodels.term_tester import TermTest


def build_f_columns(rows: Sequence[TermTest], header: str = "F value") -> dict[str, Floats]:
    """Return the F statistics under `header`, and their p-values."""
    df, denominator_df = _get_numerator_df(rows), np.array([row.denominator_df for row in rows], float)
    f_values = np.array([row.statistic for row in rows], float) / df
    p_values = np.where(
        np.isinf(denominator_df),
        compute_chi_squared_p_value(f_values * df, df),
        compute_f_p_value(f_values, df, denominator_df),
    )
    return {header: f_values, "Pr(>F)": _apply_exact_p_values(rows, p_values)}


def build_denominator_df_column(rows: Sequence[TermTest]) -> dict[str, Floats]:
    """Return a column of the denominator df if that differs between the tested rows, and otherwise no column."""
    if not math.isnan(get_shared_denominator_df(rows, math.inf)):
        return {}
    return {"Den Df": np.array([row.denominator_df if _is_tested(row) else math.nan for row in rows])}


def get_shared_denominator_df(rows: Sequence[TermTest], default: float) -> float:
    """Return the denominator df of the tested rows: NaN if it differs between them, and `default` if there are none."""
    values = {row.denominator_df for row in rows if _is_tested(row)} or {default}
    return values.pop() if len(values) == 1 else math.nan


def compute_chi_squared_p_values(rows: Sequence[TermTest]) -> Floats:
    statistics = np.array([row.statistic for row in rows], float)
    return _apply_exact_p_values(rows, compute_chi_squared_p_value(statistics, _get_numerator_df(rows)))


def _is_tested(row: TermTest) -> bool:
    return bool(row.df) and not math.isnan(row.statistic)


def _get_numerator_df(rows: Sequence[TermTest]) -> Floats:
    return np.array([abs(row.df) or math.nan for row in rows], float)


def _apply_exact_p_values(rows: Sequence[TermTest], p_values: Floats) -> Floats:
    """Return `p_values`, except where a row specifies its own."""
    pairs = zip(rows, p_values.tolist(), strict=True)
    return np.array([p_value if row.p_value is None else row.p_value for row, p_value in pairs], float)
