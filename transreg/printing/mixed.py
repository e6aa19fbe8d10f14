"""The printed layouts of a linear mixed model and of its summary, after lme4 and lmerTest."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from transreg.printing.blocks import DocumentBlock, Grid, GridColumn, Lines
from transreg.printing.models import build_estimate_blocks, build_residual_block, format_omitted_lines
from transreg.printing.numbers import format_numbers
from transreg.printing.significance import SUMMARY_DIGITS, build_coefficient_blocks

MAX_CORRELATED_EFFECTS = 12  # lme4 prints no table of correlations for more fixed effects


class BlockCovariance(NamedTuple):
    """The covariance `matrix` of the random effects `names` over the levels of `group`."""

    group: str
    names: tuple[str, ...]
    matrix: NDArray[np.float64]

    @property
    def correlations(self) -> NDArray[np.float64]:
        """The correlation matrix, with NaN where a variance is zero."""
        deviations = np.sqrt(np.where(self.matrix.diagonal() > 0, self.matrix.diagonal(), np.nan))
        return (self.matrix / deviations / deviations[:, None]).clip(-1, 1)


class MixedFitDescription(NamedTuple):
    """What both layouts print before the fixed effects. `criteria` and `level_counts` are keyed by their labels."""

    call: str
    reml: bool
    criteria: Mapping[str, float]
    blocks: Sequence[BlockCovariance]
    dispersion: float
    row_count: int
    omitted: int
    level_counts: Mapping[str, int]


def build_mixed_model_blocks(
    fit: MixedFitDescription, names: Sequence[str], values: ArrayLike, notes: Sequence[str]
) -> tuple[DocumentBlock, ...]:
    """Return the printed model: the variances, and the fixed effects `names` with their `values`."""
    estimates = build_estimate_blocks(names, values)[1:]
    return (
        _build_heading(fit),
        *_build_variance_blocks(fit),
        Lines(("Fixed effects:",)),
        *estimates,
        Lines((*notes, "")),
    )


def build_mixed_summary_blocks(
    fit: MixedFitDescription,
    scaled_residuals: ArrayLike,
    residual_labels: Sequence[str] | None,
    names: Sequence[str],
    coefficients: ArrayLike,
    headers: Sequence[str],
    vcov: NDArray[np.float64] | None,
    notes: Sequence[str],
) -> tuple[DocumentBlock, ...]:
    """Return the printed summary. `coefficients` has shape (len(names), len(headers)), and `vcov` is optional."""
    return (
        _build_heading(fit, ". t-tests use Satterthwaite's method"),
        Lines(("Scaled residuals:",)),
        build_residual_block(scaled_residuals, residual_labels),
        Lines(("",)),
        *_build_variance_blocks(fit),
        Lines(("Fixed effects:" if names else "No fixed effects",)),
        *(build_coefficient_blocks(names, coefficients, headers) if names else ()),
        *(() if vcov is None else _build_correlation_blocks(names, vcov)),
        Lines(("", *notes, "") if notes else ("",)),
    )


def _build_correlation_blocks(names: Sequence[str], vcov: NDArray[np.float64]) -> tuple[DocumentBlock, ...]:
    """Return the lower triangle of the correlations of the estimable coefficients, or no block if there is only one."""
    indices = np.flatnonzero(vcov.diagonal() > 0)
    labels = tuple(names[index] for index in indices.tolist())
    correlations = BlockCovariance("", labels, vcov[np.ix_(indices, indices)]).correlations.round(3) + 0.0  # not -0
    columns = tuple(
        GridColumn(label, ("",) * column + tuple(f"{value:.3f}" for value in correlations[column + 1 :, column]))
        for column, label in enumerate(labels[:-1])
    )
    return (Lines(("", "Correlation of Fixed Effects:")), Grid(labels[1:], columns)) if columns else ()


def _build_heading(fit: MixedFitDescription, suffix: str = "") -> Lines:
    title = f"Linear mixed model fit by {'REML' if fit.reml else 'maximum likelihood'}{suffix}"
    criteria = ", ".join(f"{name}: {value:.1f}" for name, value in fit.criteria.items())
    return Lines(("", title, "", "Call:", fit.call, "", criteria, ""))


def _build_variance_blocks(fit: MixedFitDescription) -> tuple[DocumentBlock, ...]:
    """Return the table of variances, with the groups in descending order of their levels as in lme4."""
    blocks = sorted(fit.blocks, key=lambda block: -fit.level_counts[block.group])
    blocks.append(BlockCovariance("Residual", ("",), np.array([[fit.dispersion]])))
    effects = [(block, index) for block in blocks for index in range(len(block.names))]
    variances = np.array([block.matrix[index, index] for block, index in effects])
    columns = [
        GridColumn("Groups", tuple("" if index else block.group for block, index in effects), left=True),
        GridColumn("Name", tuple(block.names[index] for block, index in effects), left=True),
        GridColumn("Variance", tuple(format_numbers(variances, SUMMARY_DIGITS))),
        GridColumn("Std.Dev.", tuple(format_numbers(np.sqrt(variances), SUMMARY_DIGITS))),
    ]
    for other in range(max(len(block.names) for block in blocks) - 1):
        cells = (f"{block.correlations[index, other]:.2f}" if other < index else "" for block, index in effects)
        columns.append(GridColumn("" if other else "Corr", tuple(cell.replace("nan", "NaN") for cell in cells)))
    groups = "; ".join(
        f"{label}, {count}" for label, count in sorted(fit.level_counts.items(), key=lambda item: -item[1])
    )
    footer = f"Number of obs: {fit.row_count}, groups:  {groups}", *format_omitted_lines(fit.omitted), ""
    return Lines(("Random effects:",)), Grid(("",) * len(effects), tuple(columns)), Lines(footer)
