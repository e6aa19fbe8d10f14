"""R's printed layouts of a generalised linear model and of its summary."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from transreg.printing.blocks import DocumentBlock, Lines
from transreg.printing.models import build_estimate_blocks, format_coefficient_heading, format_omitted_lines
from transreg.printing.numbers import format_number, format_numbers, round_significant
from transreg.printing.significance import SUMMARY_DIGITS, build_coefficient_blocks


class DevianceSummary(NamedTuple):
    null: float
    df_null: int
    residual: float
    df_residual: float
    omitted: int
    aic: float


def build_glm_blocks(
    call: Sequence[str], names: Sequence[str], values: ArrayLike, deviances: DevianceSummary, notes: Sequence[str]
) -> tuple[DocumentBlock, ...]:
    """Return the blocks of R's `print` for a GLM with the coefficient `names` and `values`."""
    null, residual = (format_number(round_significant(x, SUMMARY_DIGITS)) for x in (deviances.null, deviances.residual))
    (aic,) = format_numbers([round_significant(deviances.aic, SUMMARY_DIGITS)], nan="NA")
    footer = (
        f"Degrees of Freedom: {deviances.df_null} Total (i.e. Null);  {deviances.df_residual} Residual",
        *format_omitted_lines(deviances.omitted),
        f"Null Deviance:\t    {null} ",
        f"Residual Deviance: {residual} \tAIC: {aic}",
    )
    blank_lines = ("",) if names else ("", "")
    heading = Lines(("", f"Call:  {call[0]}", *call[1:], ""))
    return heading, *build_estimate_blocks(names, values), Lines((*blank_lines, *footer, *notes))


def build_glm_summary_blocks(
    *,
    call: Sequence[str],
    names: Sequence[str],
    coefficients: ArrayLike,
    headers: Sequence[str],
    family: str,
    dispersion: float,
    deviances: DevianceSummary,
    iterations: int,
    notes: Sequence[str],
) -> tuple[DocumentBlock, ...]:
    """Return the blocks of R's `summary` for a GLM. `coefficients` has shape (len(names), len(headers))."""
    aliased_count = int(np.isnan(np.reshape(coefficients, (-1, len(headers)))[:, 0]).sum())
    null, residual = format_numbers([deviances.null, deviances.residual], SUMMARY_DIGITS + 1)
    width = len(str(deviances.df_null))
    footer = (
        "",
        f"(Dispersion parameter for {family} family taken to be {format_number(dispersion)})",
        "",
        f"    Null deviance: {null}  on {deviances.df_null}  degrees of freedom",
        f"Residual deviance: {residual}  on {deviances.df_residual:>{width}}  degrees of freedom",
        *format_omitted_lines(deviances.omitted),
        f"AIC: {format_numbers([deviances.aic], SUMMARY_DIGITS + 1, nan='NA')[0]}",
        "",
        f"Number of Fisher Scoring iterations: {iterations}",
        "",
    )
    return (
        Lines(("", "Call:", *call, "", format_coefficient_heading(len(names), aliased_count))),
        *(build_coefficient_blocks(names, coefficients, headers) if len(names) else ()),
        Lines((*footer, *notes)),
    )


def format_theta_lines(theta: float, std_error: float, log_lik: float) -> tuple[str, ...]:
    """Return the footer of MASS's negative binomial summary. The decimals show three digits of `std_error`."""
    decimals = max(2 - math.floor(math.log10(std_error)), 0) if std_error > 0 else 0
    estimate, error_text = (f"{x:.{decimals}f}" if math.isfinite(x) else format_number(x) for x in (theta, std_error))
    twice_log_lik = format_number(round(2 * log_lik, 3))
    return (
        "",
        f"              Theta:  {estimate} ",
        f"          Std. Err.:  {error_text} ",
        "",
        f" 2 x log-likelihood:  {round(2 * log_lik, 3):.{max(decimals, len(twice_log_lik.partition('.')[2]))}f} ",
    )
