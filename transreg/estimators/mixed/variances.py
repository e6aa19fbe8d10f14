"""Descriptions of the estimated variances: by block, as shares of the total, and on the boundary."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.errors import format_list
from transreg.estimators.mixed.rows import compute_average_variance
from transreg.matrix.centring import CentredDesign
from transreg.matrix.design import INTERCEPT
from transreg.printing import format_number, round_significant
from transreg.printing.labels import apply_labels
from transreg.printing.mixed import BlockCovariance
from transreg.solvers.variance_components.components import VarianceComponents

_MIN_FIXED_SHARE = 1e-12  # a smaller share is rounding error


class VarianceShares(NamedTuple):
    """The fractions of the left side's variance due to the fixed effects, each random factor and the residual."""

    fixed: float
    factors: tuple[float, ...]
    residual: float


def list_block_covariances(components: VarianceComponents, dispersion: float) -> list[BlockCovariance]:
    """Return the covariance of each block, in the order of `MixedSystem.blocks`, without aliased effects."""
    designs = [(factor.label, design) for factor in components.factors for design in factor.blocks]
    return [
        BlockCovariance(
            label,
            tuple(name for name, is_estimable in zip(design.names, block.is_estimable, strict=True) if is_estimable),
            dispersion * components.compute_block_covariance(index),
        )
        for index, ((label, design), block) in enumerate(zip(designs, components.system.blocks, strict=True))
    ]


def compute_variance_shares(
    components: VarianceComponents, basis: CentredDesign, coefficients: Floats, dispersion: float
) -> VarianceShares:
    """Return the shares over the weighted fitted rows, given the `coefficients` of the centred columns of `basis`.

    Without an intercept, the fixed effects' variation is about zero, as in the R-squared of a linear model.
    """
    sums = components.sums
    fitted = (sums.r_factor.r[:, :-1] @ coefficients)[int(basis.design.terms.intercept) :]
    fixed, residual = float(fitted @ fitted) / sums.weight, dispersion * components.system.row_count / sums.weight
    factors = [dispersion * compute_average_variance(components, index) for index in range(len(components.factors))]
    total = fixed + sum(factors) + residual
    return VarianceShares(fixed / total, tuple(variance / total for variance in factors), residual / total)


def format_singular_notes(components: VarianceComponents) -> tuple[str, ...]:
    """Return a line for each block whose estimate is on the boundary of the parameter space."""
    blocks = list_block_covariances(components, 1.0) if components.singular_blocks else []
    return tuple(
        f"Boundary (singular) fit: {describe_singular_block(blocks[index])}." for index in components.singular_blocks
    )


def describe_singular_block(block: BlockCovariance) -> str:
    """Return a clause that says how the covariance of `block` is singular."""
    effects = f"{format_list(block.names)} by {block.group}"
    if not block.matrix.any():
        return f"the variance of {effects} is estimated as zero"
    if len(block.names) == 2:
        return f"the correlation of {effects} is estimated as {int(np.sign(block.matrix[0, 1]))}"
    return f"a combination of {effects} has an estimated variance of zero"


def write_variation_sentences(
    blocks: Sequence[BlockCovariance], shares: VarianceShares, response_name: str, labels: Mapping[str, str]
) -> Iterator[str]:
    """Yield how the variation that the fixed effects leave is divided, and how much each random slope varies."""
    groups = [apply_labels(group, labels) for group in dict.fromkeys(block.group for block in blocks)]
    percentages = [f"{share / (1 - shares.fixed):.0%}" for share in (*shares.factors, shares.residual)]
    parts = [f"{percentage} between levels of {group}" for percentage, group in zip(percentages, groups, strict=False)]
    parts[0] = parts[0].replace(" between", " lies between", 1)
    unexplained = " that the predictors leave unexplained" if shares.fixed > _MIN_FIXED_SHARE else ""
    yield f"Of the variation in {response_name}{unexplained}, {', '.join(parts)} and {percentages[-1]} within them."
    for group, names, matrix in blocks:
        for name, variance in zip(names, matrix.diagonal().tolist(), strict=True):
            if name != INTERCEPT and variance > 0:
                yield (
                    f"The coefficient of {apply_labels(name, labels)} varies between levels of "
                    f"{apply_labels(group, labels)}, with a standard deviation of {_format_deviation(variance)}."
                )


def format_deviation_note(blocks: Sequence[BlockCovariance], dispersion: float) -> str:
    """Return one line with the standard deviation of each random effect and of the residuals."""
    effects = (
        f"{group if name == INTERCEPT else f'{name} by {group}'} {_format_deviation(variance)}"
        for group, names, matrix in blocks
        for name, variance in zip(names, matrix.diagonal().tolist(), strict=True)
    )
    return f"Standard deviations of the random effects: {', '.join(effects)}; residual {_format_deviation(dispersion)}"


def _format_deviation(variance: float) -> str:
    return format_number(round_significant(math.sqrt(variance), 3))
