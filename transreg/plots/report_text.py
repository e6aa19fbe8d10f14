"""The report's sentences about a model: unescaped text for a reader who is not a programmer."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from transreg.covariance.selection import resolve_covariance
from transreg.errors import TransregError, format_count
from transreg.inference.coefficient_rows import iter_coefficients
from transreg.inference.modelsummary import format_reader_note, iter_row_arguments
from transreg.inference.notes import format_response
from transreg.inference.tidy import glance
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel
from transreg.plots.verbs import list_plottable_predictors
from transreg.printing import DocumentBlock, Lines
from transreg.printing.labels import Labels, apply_labels, relabel_covariance_title
from transreg.reference_grid.effect_measure import get_effect_measure, is_binomial
from transreg.reference_grid.grid import uses_column
from transreg.reference_grid.value_formatting import format_conjunction

READING_GUIDE = (
    "These are associations in the data, which need not be causes. Each 95% confidence interval (CI) is the range of "
    "values that the data support."
)
PREDICTION_GUIDE = (
    "The confidence intervals are for averages. Single cases vary more, and here not as a normal distribution of "
    "constant spread would. So the range that should hold 95% of them is calibrated to the model's own errors."
)

_MAX_TITLE_PREDICTORS = 3
_CODE_FREE_SENTENCE = re.compile(r"[^\W_]+(?:(?:[,:;]? |['-])[^\W_]+)*\.(?=\s|$)")
_SEARCH_DESCRIPTIONS = {
    "step": "chosen by a stepwise search of",
    "suggest": "suggested by a search over forms of the model on",
}


def list_estimated_predictors(model: FittedModel) -> list[str]:
    """Return the plottable predictors, excluding those that appear only in an offset."""
    return [
        name
        for name in list_plottable_predictors(model)
        if any(uses_column(variable, name) for variable in model.design.variables)
    ]


def format_title(model: FittedModel, labels: Labels) -> str:
    name, outcome = model.response_scale.variable, get_effect_measure(model)
    response = labels.get(name) or apply_labels(name if name in model.design.inputs else outcome.subject, labels)
    response = response[2:-1] if re.fullmatch(r"I\([^()]*\)", response) else response
    names = [labels.get(name, name) for name in list_estimated_predictors(model)]
    if not names:
        return f"The level of {response}"
    predictors = format_conjunction(names) if len(names) <= _MAX_TITLE_PREDICTORS else f"{len(names)} variables"
    return f"How {response} varies with {predictors}"


def format_sample_size(model: FittedModel) -> str:
    constant_outcome_count = sum(factor.dropped_rows for factor in model.design.absorbed)
    reasons = {
        "with missing values": model.counts.omitted,
        "in groups whose outcome never varies": constant_outcome_count,
    }
    counts = [f"{count:,} {cause}" for cause, count in reasons.items() if count]
    exclusions = f", after leaving out {' and '.join(counts)}" if counts else ""
    return f"From {format_count(model.counts.positive, 'observation')}{exclusions}."


def format_caution(names: Sequence[str], labels: Labels) -> str:
    """Return the note for a table that has rows for `names`, whose effects the checks contradict."""
    listed = format_conjunction([labels.get(name, name) for name in names])
    return f"Do not rely on the figures for {listed}: the model fails its checks there." if names else ""


def format_search_note(model: FittedModel) -> str:
    if model.spec.chosen_by is None:
        return ""
    return (
        f"The formula was {_SEARCH_DESCRIPTIONS[model.spec.chosen_by]} these same data. That makes the "
        "intervals too narrow and the p-values too small, so confirm the findings on new data."
    )


def format_coefficient_units(model: FittedModel, labels: Labels) -> str:
    name = _format_response(model, labels)
    if is_binomial(model):
        name = f"the probability of {apply_labels(get_effect_measure(model).subject, labels)}"
    if (link_name := model.response_model.link.name) != "identity":
        return f"Each estimate is a difference in {name} on the {link_name} scale."
    return f"Each estimate is a difference in {name} for one unit of its term."


def format_diagnostics_caption(model: FittedModel) -> str:
    if not model.response_model.has_additive_errors:
        return "How the observations depart from the fit. There should be no pattern, and no one row should dominate."
    return "The residuals should show no bend and an even spread, and lie along the line of the Q-Q plot."


def format_ratio_note(model: FittedModel) -> str:
    """Return the meaning of the exponentiated coefficients, or "" if the link does not make them ratios."""
    link = model.response_model.link.name
    if link not in ("logit", "log"):
        return ""
    quantity = "odds" if link == "logit" else "expected value"
    baseline = " The intercept is a baseline, not a ratio." if "(Intercept)" in model.design.names else ""
    return f"Each estimate multiplies the {quantity} for one unit of its term, so 1 means no association.{baseline}"


def format_term_notes(model: FittedModel) -> str:
    """Return the sentences on coefficients that cannot be read alone, each with a leading space."""
    rows = list(iter_coefficients(model.design, {}))[model.parametric_columns]
    interacted = {part for row in rows if len(row.key) > 1 for part in row.key}
    notes = " The terms of a curve mean little one by one." if any(row.is_basis for row in rows) else ""
    if any(len(row.key) == 1 and row.key[0] in interacted for row in rows):
        notes += (
            " For a variable in an interaction, its own row applies only where the other variable is zero or at its "
            "reference level."
        )
    return notes


def iter_method_entries(model: FittedModel, labels: Labels) -> Iterator[tuple[str, str]]:
    yield "Model", model.describe_method(_format_response(model, labels))
    yield "Formula", model.formula
    if label_definitions := [f"{name} is {labels[name]}" for name in model.design.inputs if name in labels]:
        yield "Names", "; ".join(label_definitions)
    if absorbed := model.design.terms.absorbed_labels:
        yield (
            "Fixed effects",
            f"A separate level for each {format_conjunction([apply_labels(name, labels) for name in absorbed])}",
        )
    yield "Observations", f"{model.counts.positive:,}"
    yield from iter_row_arguments(model, labels)
    errors = relabel_covariance_title(resolve_covariance(model).title, labels)
    if groups := [apply_labels(name, labels) for name in model.random_effect_groups]:
        errors = f"from the model, which allows for dependence within each level of {format_conjunction(groups)}"
    yield "Standard errors", errors or "ordinary, which takes the observations to be independent"
    r_squared = glance(model).iloc[0].get("r_squared", math.nan)
    is_fraction = model.design.terms.has_constant and model.has_capability(Capability.CONDITIONAL_MEAN)
    if not math.isnan(r_squared) and list_plottable_predictors(model) and is_fraction:
        subject = "The model, with its fixed effects," if absorbed else "The model"
        yield "Fit", f"{subject} accounts for {r_squared:.1%} of the variance of {_format_response(model, labels)}"
    for note in filter(None, (*(format_reader_note(note, labels) for note in model.notes), format_search_note(model))):
        yield "Note", note


def _format_response(model: FittedModel, labels: Labels) -> str:
    has_power = model.get_auxiliary_parameter("lambda") is not None
    name = model.response_scale.variable if has_power else format_response(model)
    return ("a power of " if has_power else "") + (labels.get(name) or apply_labels(name, labels))


def format_error_reason(error: TransregError) -> str:
    """Return the first sentence of `error` if it contains no code, and otherwise a generic reason.

    >>> messages = "there are too few rows. Use lm(...).", "plot(m) needs x=."
    >>> tuple(format_error_reason(TransregError(message)) for message in messages)
    ('there are too few rows.', 'it does not apply to this model.')
    """
    match = _CODE_FREE_SENTENCE.match(str(error))
    return match[0] if match else "it does not apply to this model."


def strip_call(blocks: Sequence[DocumentBlock]) -> list[DocumentBlock]:
    """Return the `blocks` of a summary without the opening "Call:" lines, if it has them."""
    first, *others = blocks
    assert isinstance(first, Lines)
    if "Call:" not in first.lines:
        return list(blocks)
    return [replace(first, lines=first.lines[first.lines.index("", first.lines.index("Call:")) :]), *others]
