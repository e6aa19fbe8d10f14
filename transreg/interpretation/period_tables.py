"""The table of an event study's differences in differences, and the sentences on its assumption."""

import math

from transreg.interpretation.effect_summaries import PeriodEffects, PredictorEffects
from transreg.interpretation.shape_tests import ALPHA
from transreg.printing import Grid, GridColumn
from transreg.printing.labels import Labels, apply_labels
from transreg.reference_grid.effect_measure import EffectMeasure
from transreg.reference_grid.value_formatting import format_decimal, format_p_clause

_DEFAULT_DECIMALS = 2
_RELATIVE_TIME_CAUTION = (
    "If treatment starts at different times and its effect differs among those groups, each estimate also picks up "
    "effects from other periods."
)


def build_period_table(summary: PredictorEffects, outcome: EffectMeasure, level: float, labels: Labels) -> Grid:
    """Return a row for each period, with decimals for two significant digits of the narrowest interval's width."""
    periods = summary.periods
    assert periods is not None
    widths = [effect.high - effect.low for effect in summary.effects if 0 < effect.high - effect.low < math.inf]
    decimals = max(0, 1 - math.floor(math.log10(min(widths)))) if widths else _DEFAULT_DECIMALS

    def format_value(value: float) -> str:
        return "NA" if math.isnan(value) else f"{value:z.{decimals}f}"

    rows = [
        (period, format_value(effect.estimate), f"{format_value(effect.low)} to {format_value(effect.high)}")
        for period, effect in zip(periods.levels, summary.effects, strict=True)
    ]
    rows.insert(periods.earlier_count, (str(periods.study.term.reference), "reference", ""))
    headers = (
        apply_labels(periods.study.term.names[0], labels),
        "ratio" if outcome.base else "difference",
        f"{format_decimal(100 * level)}% CI",
    )
    return Grid(("",) * len(rows), tuple(map(GridColumn, headers, zip(*rows, strict=True), strict=True)))


def write_parallel_trend_sentences(periods: PeriodEffects, reference: str) -> list[str]:
    """Return the assumption of parallel trends, and its test in the periods before `reference`, such as "year = 5"."""
    sentences = ["These are effects only if the groups would otherwise have changed in parallel."]
    if (test := periods.earlier_test) is None or math.isnan(test.p_value):
        sentences.append(f"The periods before {reference} give no test of that.")
    else:
        evidence = f"joint test of {test.restriction_count} periods, " if test.restriction_count > 1 else ""
        evidence += format_p_clause(test.p_value)
        sentences.append(
            f"Before {reference} they did not ({evidence}), so the later estimates may not be effects."
            if test.p_value < ALPHA
            else f"Before {reference} there is no clear departure from that ({evidence}), which does not prove it."
        )
    return [" ".join(sentences), *([_RELATIVE_TIME_CAUTION] if periods.study.is_relative else [])]
