"""`box_tidwell`: least-squares estimates of the powers of predictors (Box and Tidwell 1962)."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from transreg.errors import DataError, TransregError, format_list, warn
from transreg.estimators.linear.power_profile import LogSummary, summarise_logs
from transreg.linalg.distributions import compute_t_critical_value, compute_t_p_value
from transreg.matrix.model_frame import ModelFrame
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel, check_model
from transreg.printing import FrameTable, format_number
from transreg.public import public
from transreg.reference_grid.predictors import find_term, get_single_column_terms
from transreg.submodels.predictor_powers import PowerProblem, estimate_powers
from transreg.transforms.expression import get_input_columns


@public
@np.errstate(all="ignore")
def box_tidwell(model: FittedModel, variables: str | Sequence[str], level: float = 0.95) -> FrameTable:
    """The least-squares power of each of some positive predictors, estimated together. A power of 0 means the log.

    `statistic` and `p_value` are the score test that the power is 1, so that the predictor needs no transformation.

    >>> from transreg import datasets, lm
    >>> box_tidwell(lm("mpg ~ wt", datasets.load("mtcars")), ["wt"]).to_frame().round(3)
        estimate  std_error  conf_low  conf_high  statistic  p_value
    wt    -0.273      0.446    -1.184      0.638      3.213    0.003
    """
    check_model(model)
    model.require_capability(
        Capability.SUMS_OF_SQUARES, "box_tidwell", "Use suggest(m), which tries powers of predictors."
    )
    names = variables if isinstance(variables, Iterable) and not isinstance(variables, str) else [variables]
    terms = list(dict.fromkeys(find_term(model.design, name, "box_tidwell") for name in names))
    df = model.statistics.residual_df - len(terms)
    multiplier = compute_t_critical_value(level, df)
    if not terms:
        raise TransregError('box_tidwell needs at least one predictor, as in box_tidwell(m, ["x"]).')
    if df < 1:
        raise DataError(f"estimating the power of {format_list(terms)} would leave no residual degrees of freedom.")
    problem = _build_power_problem(model, terms)
    start = problem.evaluate_powers(problem.log_ranges)
    if unidentified := [term for term, error in zip(terms, start.errors, strict=True) if not np.isfinite(error)]:
        raise DataError(
            f"no power of {format_list(unidentified)} can be estimated: it has no effect, has under three distinct "
            "values, or is a combination of other terms."
        )
    powers, end, has_converged = estimate_powers(problem, start)
    if not has_converged.all():
        diverged = [term for term, is_converged in zip(terms, has_converged, strict=True) if not is_converged]
        warn(
            f"no finite power of {format_list(diverged)} fits best, so its estimate is NaN. Its effect may be too weak."
        )
    estimates = np.where(has_converged, powers / problem.log_ranges, np.nan)
    errors = np.where(has_converged, (end.rss / df) ** 0.5 * end.errors / problem.log_ranges, np.nan)
    statistics = start.scores / ((start.linearised.rss / df) ** 0.5 or np.nan)
    columns = {
        "estimate": estimates,
        "std_error": errors,
        "conf_low": estimates - multiplier * errors,
        "conf_high": estimates + multiplier * errors,
        "statistic": statistics,
        "p_value": compute_t_p_value(statistics, df),
    }
    heading = f"Box-Tidwell powers of the predictors, with {format_number(100 * level)}% intervals", ""
    notes = "", "A power of 0 is the log. The test is of a power of 1, which is no transformation."
    return FrameTable(heading, pd.DataFrame(columns, index=terms), notes=notes)


def _build_power_problem(model: FittedModel, terms: Sequence[str]) -> PowerProblem:
    """Return the `PowerProblem` for `terms`, after checking that each is positive and appears in no other term."""
    design, index_by_term = model.design, get_single_column_terms(model.design)
    indices = tuple(index_by_term[term] for term in terms)
    for term, index in zip(terms, indices, strict=True):
        input_columns = get_input_columns(design.variables[index].expr).keys()
        related_indices = {
            i for i, variable in enumerate(design.variables) if get_input_columns(variable.expr).keys() == input_columns
        }
        if related_terms := [
            block.label
            for block in design.non_intercept_blocks
            if block.label != term and related_indices & set(block.variables)
        ]:
            raise TransregError(
                f"box_tidwell needs {term} in just one term, but it is also in {format_list(related_terms)}. "
                "Remove those terms, or use suggest(), which keeps interactions."
            )

    def summarise_frame(frame: ModelFrame) -> list[tuple[LogSummary, float]]:
        values = [frame.values[index] for index in indices]
        return [(summarise_logs(np.log(x), frame.weights), x.min(initial=np.inf)) for x in values]

    def merge_summaries(
        first: list[tuple[LogSummary, float]], second: list[tuple[LogSummary, float]]
    ) -> list[tuple[LogSummary, float]]:
        return [(a.merge(b), min(low, other)) for (a, low), (b, other) in zip(first, second, strict=True)]

    summaries = model.get_fitting_data().reduce(summarise_frame, merge_summaries)
    for term, (_, minimum) in zip(terms, summaries, strict=True):
        if minimum <= 0:
            raise DataError(
                f"a power needs positive values, and {term} goes down to {format_number(minimum)}. Shift it in the "
                f"formula, as in I({term} + {format_number(np.floor(1 - minimum))}), and name that term."
            )
    centres = np.array([logs.total / logs.row_count for logs, _ in summaries])
    half_ranges = np.array(
        [
            max(logs.maximum - centre, centre - logs.minimum)
            for (logs, _), centre in zip(summaries, centres, strict=True)
        ]
    )
    return PowerProblem(model, indices, centres, np.where(half_ranges > 0, half_ranges, 1))
