"""R's printed layouts of a linear model and of its summary."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from transreg.printing.blocks import DocumentBlock, Lines, NamedVector
from transreg.printing.numbers import (
    format_general,
    format_number,
    format_numbers,
    format_pvalues,
    round_significant,
    round_to_largest,
)
from transreg.printing.significance import SUMMARY_DIGITS, T_TEST_HEADERS, build_coefficient_blocks

_CONSOLE_WIDTH = 80
_RESIDUAL_RTOL = 1e-9  # a residual below this fraction of the largest is printed as 0
_QUARTILES = ("Min", "1Q", "Median", "3Q", "Max")


def build_model_blocks(
    call: str, names: Sequence[str], values: ArrayLike, notes: Sequence[str] = ()
) -> tuple[DocumentBlock, ...]:
    """Return the blocks of R's `print` for a linear model: the call and the coefficients.

    >>> from transreg.printing import render_text
    >>> blocks = build_model_blocks("lm(formula = dist ~ speed)", ["(Intercept)", "speed"], [-17.57909, 3.93241])
    >>> print(render_text(blocks).strip())  # doctest: +NORMALIZE_WHITESPACE
    Call:
    lm(formula = dist ~ speed)
    <BLANKLINE>
    Coefficients:
    (Intercept)        speed
        -17.579        3.932
    """
    return Lines(("", "Call:", call, "")), *build_estimate_blocks(names, values), Lines((*notes, ""))


def build_estimate_blocks(names: Sequence[str], values: ArrayLike) -> tuple[DocumentBlock, ...]:
    cells = format_numbers(np.asarray(values, dtype=float), SUMMARY_DIGITS, nan="NA")
    heading = Lines(("Coefficients:" if cells else "No coefficients",))
    return heading, NamedVector(tuple(names), tuple(cells), gap=2, width=_CONSOLE_WIDTH)


def format_omitted_lines(omitted_count: int) -> list[str]:
    return (
        [f"  ({omitted_count} observation{'' if omitted_count == 1 else 's'} deleted due to missingness)"]
        if omitted_count
        else []
    )


def build_summary_blocks(
    *,
    call: str,
    residuals: ArrayLike,
    residual_labels: Sequence[str] | None,
    weighted: bool,
    names: Sequence[str],
    coefficients: ArrayLike,
    aliased: ArrayLike,
    sigma: float,
    df_residual: int,
    omitted: int,
    r_squared: float,
    adj_r_squared: float,
    f_statistic: tuple[float, float, float] | None,
    f_p_value: float,
    notes: Sequence[str] = (),
    headers: Sequence[str] = T_TEST_HEADERS,
) -> tuple[DocumentBlock, ...]:
    """Return the blocks of R's `summary`. `residuals` has five quantiles, or one value per `residual_labels`.

    >>> from transreg.printing import render_text
    >>> blocks = build_summary_blocks(
    ...     call="lm(formula = y ~ 1)", residuals=[-1, 1], residual_labels=("1", "2"), weighted=False,
    ...     names=["(Intercept)"], coefficients=[[2, 1, 2, 0.2952]], aliased=[False], sigma=2**0.5,
    ...     df_residual=1, omitted=0, r_squared=0, adj_r_squared=0, f_statistic=None, f_p_value=float("nan"),
    ... )
    >>> render_text(blocks).splitlines()[-1]
    'Residual standard error: 1.414 on 1 degrees of freedom'
    """
    aliased_count = int(np.count_nonzero(aliased))
    sigma_text = format_number(round_significant(sigma, SUMMARY_DIGITS))
    footer = [f"Residual standard error: {sigma_text} on {int(df_residual)} degrees of freedom"]
    footer += format_omitted_lines(omitted)
    if f_statistic is not None:
        footer += _format_fit_lines(r_squared, adj_r_squared, f_statistic, f_p_value)
    return (
        Lines(("", "Call:", call, "", "Weighted Residuals:" if weighted else "Residuals:")),
        build_residual_block(residuals, residual_labels)
        if df_residual > 0
        else Lines((f"ALL {len(names) - aliased_count} residuals are 0: no residual degrees of freedom!",)),
        Lines(("", format_coefficient_heading(len(names), aliased_count))),
        *(build_coefficient_blocks(names, coefficients, headers) if len(names) else ()),
        Lines(("", *footer, *notes, "")),
    )


def build_residual_block(residuals: ArrayLike, labels: Sequence[str] | None) -> NamedVector:
    values = np.asarray(residuals, dtype=float).tolist()
    if labels is None:
        labels, values = _QUARTILES, round_to_largest(values, SUMMARY_DIGITS + 1)
    else:  # a row with its own coefficient is fitted exactly, so its residual is rounding error
        tolerance = _RESIDUAL_RTOL * max(map(abs, values), default=0)
        values = [0.0 if abs(value) < tolerance else value for value in values]
    return NamedVector(tuple(labels), tuple(format_numbers(values, SUMMARY_DIGITS)))


def format_coefficient_heading(coefficient_count: int, aliased_count: int) -> str:
    if aliased_count:
        return f"Coefficients: ({aliased_count} not defined because of singularities)"
    return "Coefficients:" if coefficient_count else "No Coefficients"


def _format_fit_lines(
    r_squared: float, adjusted: float, f_statistic: tuple[float, float, float], p_value: float
) -> list[str]:
    multiple, adjusted_text, f = (format_general(x, SUMMARY_DIGITS) for x in (r_squared, adjusted, f_statistic[0]))
    numerator, denominator = (format_number(round(df, 1)) for df in f_statistic[1:])
    return [
        f"Multiple R-squared:  {multiple},\tAdjusted R-squared:  {adjusted_text} ",
        f"F-statistic: {f} on {numerator} and {denominator} DF,  "
        f"p-value: {format_pvalues([p_value], SUMMARY_DIGITS)[0]}",
    ]
