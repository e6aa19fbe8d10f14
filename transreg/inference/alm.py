"""A summary in the layout of greybox's `alm(loss = "MSE")`: intervals and information criteria, without p-values."""

from collections.abc import Iterable, Sequence

from transreg.columns import Floats
from transreg.formula import deparse_expression
from transreg.models.fit_statistics import compute_information_criteria
from transreg.models.model import FittedModel
from transreg.printing import (
    DocumentBlock,
    Grid,
    GridColumn,
    Lines,
    NamedVector,
    format_number,
    format_numbers,
    round_decimals,
)

_DECIMALS = 4


def format_alm_headers(level: float) -> tuple[str, ...]:
    lower, upper = format_number(50 - 50 * level), format_number(50 + 50 * level)
    return "Estimate", "Std. Error", f"Lower {lower}%", f"Upper {upper}%"


def compute_alm_criteria(model: FittedModel) -> dict[str, float]:
    """Return AIC, AICc, BIC and BICc. As in greybox for this loss, sigma is not counted as a parameter."""
    values = compute_information_criteria(
        model.log_likelihood, int(model.statistics.parameter_count) - 1, model.counts.positive
    )
    return dict(zip(("AIC", "AICc", "BIC", "BICc"), values, strict=True))


def build_alm_blocks(
    model: FittedModel, values: Floats, level: float, notes: Sequence[str]
) -> tuple[DocumentBlock, ...]:
    """Return the printed blocks. `values` has shape (4, coefficients): estimates, standard errors and both bounds."""
    columns = [
        GridColumn(header, _format_cells(column))
        for header, column in zip(format_alm_headers(level), values, strict=True)
    ]
    stars = tuple("*" if lower > 0 or upper < 0 else " " for lower, upper in values[2:].T)
    criteria = compute_alm_criteria(model)
    heading = (
        f"Response variable: {deparse_expression(model.response)}",
        "Distribution used in the estimation: Normal",
        "Loss function used in estimation: MSE",
        "Coefficients:",
    )
    footer = (
        *notes,
        "",
        f"Error standard deviation: {_format_cells([model.statistics.sigma])[0]}",
        f"Sample size: {model.counts.positive}",
        f"Number of estimated parameters: {model.statistics.parameter_count - 1}",
        f"Number of degrees of freedom: {model.statistics.residual_df}",
        "Information criteria:",
    )
    table = Grid(model.design.names, (*columns, GridColumn("", stars)))
    return Lines(heading), table, Lines(footer), NamedVector(tuple(criteria), _format_cells(criteria.values()))


def _format_cells(values: Iterable[float]) -> tuple[str, ...]:
    return tuple(format_numbers([round_decimals(value, _DECIMALS) for value in values], nan="NA"))
