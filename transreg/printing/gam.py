"""mgcv's printed layouts of a generalised additive model and of its summary."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from transreg.printing.blocks import DocumentBlock, GridColumn, Lines
from transreg.printing.numbers import format_general, format_number, format_numbers, format_pvalues, round_to_smallest
from transreg.printing.significance import SUMMARY_DIGITS, build_starred_grid, format_statistics


def build_gam_heading(family: str, link: str, formula: str) -> Lines:
    return Lines(("", f"Family: {family} ", f"Link function: {link} ", "", "Formula:", formula))


def format_edf_lines(edf: Sequence[float], total: float, score: float, rank_text: str) -> tuple[str, ...]:
    """Return the body of a printed model. `rank_text` is such as "45/46", or empty at full rank."""
    cells = " ".join(format_numbers([round(value, 4) for value in edf], 3))
    totals = (
        ("", "Estimated degrees of freedom:", f"{cells}  total = {format_number(round(total, 2))} ")
        if edf
        else (f"Total model degrees of freedom {format_number(total)} ",)
    )
    return *totals, "", f"REML score: {format_number(score)}     {f'rank: {rank_text}' if rank_text else ''}"


def build_smooth_test_blocks(labels: Sequence[str], table: ArrayLike, statistic_header: str) -> list[DocumentBlock]:
    """Return the tests of the smooths. `table` has the edf, reference df, statistic and p-value for each label."""
    if not labels:
        return []
    edf, ref_df, statistics, p_values = np.asarray(table, dtype=float).T.tolist()
    columns = (
        GridColumn("edf", tuple(format_numbers(round_to_smallest(edf, SUMMARY_DIGITS), SUMMARY_DIGITS))),
        GridColumn("Ref.df", tuple(format_numbers(ref_df, SUMMARY_DIGITS))),
        GridColumn(statistic_header, tuple(format_statistics(statistics, SUMMARY_DIGITS))),
        GridColumn("p-value", tuple(format_pvalues(p_values, SUMMARY_DIGITS - 1))),
    )
    return [Lines(("", "Approximate significance of smooth terms:")), build_starred_grid(labels, columns, p_values)]


def format_gam_footer(
    adj_r_squared: float, deviance_explained: float, score: float, dispersion: float, row_count: int, rank_text: str
) -> tuple[str, ...]:
    return (
        "",
        *([f"Rank: {rank_text}"] if rank_text else []),
        f"R-sq.(adj) =  {format_general(adj_r_squared, 3):>5}   "
        f"Deviance explained = {format_general(100 * deviance_explained, 3):>4}%",
        f"-REML = {format_general(score, 5):>6}  Scale est. = {format_general(dispersion, 5):<8}  n = {row_count}",
    )
