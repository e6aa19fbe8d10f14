"""Predictions, and differences between counterfactual predictions, averaged over the fitted rows."""

import math
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd

from transreg.columns import Matrix
from transreg.covariance.selection import resolve_covariance
from transreg.effects.average_effects import (
    ProbabilityComparer,
    build_average_columns,
    build_average_estimator,
    estimate_average_effects,
)
from transreg.effects.contrasts import Estimates
from transreg.effects.means import Means, build_key_columns, describe_means
from transreg.effects.probability_intervals import compute_probability_interval
from transreg.effects.result_frames import build_result_frame
from transreg.effects.scenarios import Scenario, average_scenarios, build_scenario_pair
from transreg.errors import TransregError, add_hint
from transreg.linalg.distributions import check_level
from transreg.matrix.design import Design
from transreg.matrix.model_spec import ARRAY_ARGUMENT_COLUMNS
from transreg.models.estimate import Estimate
from transreg.models.model import FittedModel, check_model
from transreg.public import public
from transreg.reference_grid.changes import PredictorChange, build_additive_change, list_reference_changes, parse_change
from transreg.reference_grid.effect_measure import is_binomial, is_separated
from transreg.reference_grid.grid import (
    check_grid_size,
    parse_predictor_mapping,
    parse_values,
    uses_column,
)
from transreg.reference_grid.groups import CellValue
from transreg.reference_grid.predictor_summaries import (
    as_names,
    get_predictor_groups,
    is_absorbed,
    list_predictor_names,
    parse_predictor_names,
    summarise_predictors,
)
from transreg.reference_grid.value_formatting import format_conjunction
from transreg.retransformation.mean import needs_calibration
from transreg.sources.source import warn_row_errors


@public
@np.errstate(all="ignore")
def avg_predictions(
    model: FittedModel,
    variables: str | Sequence[str] | Mapping[str, object] | None = None,
    by: str | Sequence[str] | None = None,
    *,
    weighted: bool = False,
    target: str = "mean",
    level: float = 0.95,
    vcov: object = None,
    cluster: object = None,
) -> Means:
    """The mean response in its own units, averaged over the fitted rows with every row set to each level in turn.

    A dict gives the values to use, and a number is otherwise set to its quartiles. `by` averages within the groups of
    any columns of the data, and a `weighted` average uses the fit's weights or trials.
    `pairs` and `contrast` compare the results. After a transformed left side the mean comes from a second fit, as in
    `predict`, unless `target="smearing"`, which uses the model's own coefficients.

    >>> from transreg import datasets, lm
    >>> m = lm("mpg ~ factor(cyl) + wt", datasets.load("mtcars"))
    >>> avg_predictions(m, "cyl").to_frame().round(1)
       cyl  estimate  std_error  conf_low  conf_high
    0  4.0      23.7        1.0      21.5       25.8
    1  6.0      19.4        1.0      17.4       21.4
    2  8.0      17.6        0.9      15.8       19.5
    """
    check_model(model)
    check_level(level)
    groups, design = as_names("by", by), model.design
    if isinstance(variables, Mapping):
        values = {
            name: parse_values(model, name, argument)
            for name, argument in parse_predictor_mapping(design, "variables", variables).items()
        }
    else:
        values = {
            name: _list_default_values(model, name) for name in parse_predictor_names(design, "variables", variables)
        }
    groups = tuple(name for name in groups if name not in values)  # marginaleffects allows a name in both arguments
    check_grid_size(len(design.names), math.prod(map(len, values.values())))
    combinations = list(product(*values.values()))
    scenarios = [Scenario(tuple(zip(values, combination, strict=True))) for combination in combinations]
    fit = model.get_all_rows_model()
    mean, errors = build_average_estimator(fit, vcov, cluster, target)
    averages = average_scenarios(fit, mean, scenarios, groups, weighted, errors)
    warn_row_errors(averages.row_errors)
    keys = build_key_columns(model, dict(zip(values, zip(*combinations, strict=True), strict=True)), len(combinations))
    comparer = None
    names, groups = (tuple(values), groups) if values else (groups, ())
    title = f"Average predictions of {model.response_scale.variable}"
    numbers = build_average_columns(fit, averages.estimate, level)
    if is_binomial(model) and (has_errors := np.isfinite(numbers["std_error"])).any():
        limits = compute_probability_interval(averages.estimate, level)
        numbers["conf_low"], numbers["conf_high"] = np.where(has_errors, limits, np.nan)
        if values:
            comparer = ProbabilityComparer(fit, scenarios, averages, resolve_covariance(fit, vcov, cluster), weighted)
    keys = _cross_join(keys, averages.keys)
    return Means(
        describe_means(model, original=True),
        names,
        groups,
        keys,
        averages.estimate,
        numbers,
        level,
        "original",
        title,
        _list_notes(model, averages.estimate, target),
        are_probabilities=is_binomial(model),
        comparer=comparer,
    )


@public
@np.errstate(all="ignore")
def avg_comparisons(
    model: FittedModel,
    changes: str | Sequence[str] | Mapping[str, object] | None = None,
    by: str | Sequence[str] | None = None,
    *,
    effect: str = "difference",
    weighted: bool = False,
    target: str = "mean",
    level: float = 0.95,
    vcov: object = None,
    cluster: object = None,
) -> Estimates:
    """The difference in the mean response that each change makes, averaged over the fitted rows.

    Changes are written as for `interpret`, and an amount or a multiple starts from each row's own value. A variable
    that is only named goes up by 1, or from its reference group to each of the others. `effect="ratio"` divides the
    two averages. `target` is as in `avg_predictions`.

    >>> from transreg import datasets, lm
    >>> m = lm("len ~ supp * dose", datasets.load("ToothGrowth"))
    >>> avg_comparisons(m).to_frame().round(2)
      variable    change  estimate  std_error  conf_low  conf_high
    0     supp  OJ to VC     -3.70       1.05     -5.81      -1.59
    1     dose        +1      9.76       0.85      8.07      11.46
    """
    check_model(model)
    check_level(level)
    design = model.design
    arguments = (
        parse_changes_argument(design, changes)
        if changes is not None
        else dict.fromkeys(list_changeable_predictors(design))
    )
    requested: list[tuple[str, PredictorChange]] = []
    for name, argument in arguments.items():
        if argument is not None:
            requested.append((name, parse_change(model, name, argument)))
        elif groups := get_predictor_groups(model, name):
            requested += [(name, change) for change in list_reference_changes(model, groups)]
        else:
            requested.append((name, build_additive_change(model, name, 1)))
    if not requested:
        raise TransregError("there is no predictor to change. Use avg_predictions for the average itself.")
    pairs = [build_scenario_pair(*named_change) for named_change in requested]
    averages = estimate_average_effects(
        model, pairs, level, vcov, cluster, by=as_names("by", by), weighted=weighted, effect=effect, target=target
    )
    warn_row_errors(averages.row_errors)
    labels = pd.DataFrame([(name, change.label) for name, change in requested], columns=["variable", "change"])
    rows = _cross_join(labels, averages.keys)
    columns, notes = averages.columns, _list_notes(model, averages.estimate, target)
    if names := list(dict.fromkeys(rows.iloc[averages.disagrees, 0])):
        notes += (
            f"For {format_conjunction(names)}, the mean of {model.response_scale.variable} and the model's own scale, "
            f"{model.response_scale.label}, disagree in sign or significance. They are different quantities.",
        )
    if effect == "ratio":
        notes += ("Each is a ratio of two averages, with its interval made on the log scale.",)
    frame = build_result_frame(rows.iloc[:, labels.shape[1] :], columns, leading=rows.iloc[:, : labels.shape[1]])
    order = np.lexsort((np.tile(averages.keys.index, len(requested)), pd.factorize(frame.iloc[:, 0])[0]))
    frame = frame.iloc[order].reset_index(drop=True)  # by variable, group and change, as in marginaleffects
    return Estimates(
        f"{'Ratios of' if effect == 'ratio' else 'Average differences in'} mean {model.response_scale.variable}",
        frame,
        averages.estimate[order],
        level,
        notes,
        effect == "ratio",
        model.response_scale.variable,
    )


def parse_changes_argument(design: Design, changes: object) -> dict[str, object]:
    """Return each variable's unparsed change in `changes`, or None for a variable that is only named."""
    if isinstance(changes, Mapping):
        return parse_predictor_mapping(design, "changes", changes)
    return dict.fromkeys(parse_predictor_names(design, "changes", changes))


def list_changeable_predictors(design: Design) -> list[str]:
    """Return the predictors that occur in a term and are neither matrices nor absorbed."""
    names = (
        name
        for name in list_predictor_names(design)
        if not isinstance(design.inputs[name], Matrix) and not is_absorbed(design, name)
    )
    return [
        name
        for name in names
        if name != ARRAY_ARGUMENT_COLUMNS["offset"]
        and any(uses_column(variable, name) for variable in design.variables)
    ]


def _list_notes(model: FittedModel, estimate: Estimate, target: str) -> tuple[str, ...]:
    """Return the notes on the fit that the averages come from, and on any errors that are missing or too small."""
    notes, scale = [], model.response_scale
    if target == "smearing":
        notes.append(
            f"These are about the mean of {scale.variable}, from the coefficients of {scale.label} and Duan's "
            f"smearing, "
            "which assumes a constant spread."
        )
    elif needs_calibration(model):
        note = f"These are about the mean of {scale.variable}, from a second fit of its own values to the same terms."
        hint = f'For the coefficients of {scale.label}, use target="smearing".'
        notes.append(note if model.random_effect_groups else add_hint(note, hint))
    if is_separated(model):
        notes.append("Some rows are predicted perfectly. The errors take that as certain, so are too small.")
    if not estimate.covariance.can_cover(estimate.jacobian):
        notes.append("There are too many averages of absorbed levels for standard errors. Use fewer groups in by=.")
    return tuple(notes)


def _list_default_values(model: FittedModel, name: str) -> list[CellValue]:
    groups = get_predictor_groups(model, name)
    return list(groups.values if groups else dict.fromkeys(summarise_predictors(model)[name].quartiles))


def _cross_join(outer: pd.DataFrame, inner: pd.DataFrame) -> pd.DataFrame:
    outer_rows, inner_rows = np.divmod(np.arange(len(outer) * len(inner)), len(inner))
    return pd.concat(
        [outer.iloc[outer_rows].reset_index(drop=True), inner.iloc[inner_rows].reset_index(drop=True)], axis=1
    )
