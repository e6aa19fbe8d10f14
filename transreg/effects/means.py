"""Estimated marginal means: the fit at each level of some variables, averaged over a balanced grid of the others."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logit

from transreg.columns import Days, Floats, Logical, Matrix
from transreg.covariance.selection import resolve_covariance
from transreg.effects.average_effects import ProbabilityComparer
from transreg.effects.result_frames import build_result_frame
from transreg.errors import TransregError, check_choice
from transreg.linalg.distributions import check_level
from transreg.linalg.group_sums import sum_by_code
from transreg.matrix.model_frame import ModelFrame, build_model_frame
from transreg.models.covariance import Covariance
from transreg.models.estimate import Estimate
from transreg.models.linear_predictor import RowEstimator
from transreg.models.model import FittedModel, check_model
from transreg.models.response_inversion import SCALES
from transreg.models.scale import ResponseScale
from transreg.printing import DocumentBlock, FrameTable, Table
from transreg.public import public
from transreg.reference_grid.effect_measure import get_effect_measure
from transreg.reference_grid.functional_form import is_factor_input
from transreg.reference_grid.grid import (
    GridMargin,
    ReferenceGrid,
    as_block,
    build_margin,
    check_grid_size,
    get_grid_design,
    parse_predictor_mapping,
    parse_values,
)
from transreg.reference_grid.groups import (
    CellValue,
    Group,
    Grouping,
    GroupKey,
    build_grouping,
    group_rows,
    list_grouping_expressions,
    merge_by_key,
)
from transreg.reference_grid.predictor_summaries import (
    get_grouped_predictors,
    get_predictor_groups,
    get_predictor_means,
    list_predictor_names,
    list_term_columns,
    parse_predictor_names,
)
from transreg.reference_grid.response_label import ResponseLabel, build_response_label
from transreg.reference_grid.value_formatting import (
    format_assignments,
    format_conjunction,
    format_decimal,
    format_group_label,
    to_frame_value,
)
from transreg.transforms.expression import get_input_columns

_MAX_BIAS_IN_ERRORS = 0.5  # a 95% interval then covers 92%
_MAX_MEANS = 250_000  # each is a row of a table, built in Python
_RATIO_TOLERANCE = 1e-10  # relative rounding error in the slope of a log against the model scale
_NON_ESTIMABLE_NOTE = "NA: the fit does not determine it, as when a cell is empty or one factor is nested in another."


class MeansDescription(NamedTuple):
    """The properties of the model that `contrast` and `plot` need.

    exp(`log_slope` * d) is a ratio, titled `ratio_title`, for a contrast d on the model scale. If there is no such
    ratio, `log_slope` is 0. `input_names` are the columns that a plot's `labels` may rename, and
    `continuous_names` those that no term uses as a factor.
    """

    variable: str
    model_scale_label: str
    log_slope: float
    ratio_title: str
    axis_label: ResponseLabel
    input_names: tuple[str, ...]
    continuous_names: tuple[str, ...]
    is_slope: bool = False


def describe_means(model: FittedModel, original: bool) -> MeansDescription:
    """Return the description of means on the response's scale if `original`, and otherwise on the model scale."""
    scale, axis_label = model.response_scale, build_response_label(model, original)
    log_slope, ratio_title = _detect_ratio_scale(model) if original else (0.0, "")
    names = tuple(model.design.inputs)
    continuous_names = tuple(name for name in names if not is_factor_input(model.design, name))
    return MeansDescription(scale.variable, scale.label, log_slope, ratio_title, axis_label, names, continuous_names)


def _detect_ratio_scale(model: FittedModel) -> tuple[float, str]:
    """Return the b for which exp(b d) is a ratio for a contrast d, and its title. b is 0 except for a log or logit."""
    y = np.array([0.1, 0.3, 0.4, 0.7])  # unevenly spaced probes that are valid for both a log and a logit
    for upper_limit, logs, is_odds in ((1, np.log(y), False), (1, logit(y), True), (100, logit(y), True)):
        slopes = np.diff(logs) / np.diff(model.response_scale.apply_forward(upper_limit * y))
        if np.isfinite(slopes).all() and np.allclose(slopes, slopes[0], rtol=_RATIO_TOLERANCE, atol=0):
            measure = get_effect_measure(model)
            return float(
                slopes[0]
            ), f"Odds ratios of {measure.subject}" if is_odds else f"Ratios of {measure.plural_label}"
    return 0.0, ""


@dataclass(frozen=True, repr=False, eq=False)
class Means(Table):
    """What `emmeans` and `avg_predictions` return. `pairs` and `contrast` compare its rows within each `by` group.

    `keys` has each row's values of `variables` and `by`, and `numbers` the result columns. Contrasts are computed from
    `estimate`, which is on the model scale if `transformed`. Only the `comparer` of averaged probabilities refers to
    the model and its rows, and a pickle omits it.
    """

    description: MeansDescription
    variables: tuple[str, ...]
    by: tuple[str, ...]
    keys: pd.DataFrame
    estimate: Estimate
    numbers: Mapping[str, Floats]
    level: float
    scale: str
    title: str
    notes: tuple[str, ...] = ()
    transformed: bool = False
    are_probabilities: bool = False
    comparer: ProbabilityComparer | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"comparer": None}

    @property
    def response(self) -> str:
        """The name of the quantity that is averaged."""
        return self.description.variable if self.scale == "original" else self.description.model_scale_label

    @property
    def errors(self) -> str:
        """The name of the standard errors, unless they are the ordinary ones."""
        return self.estimate.covariance.title

    def to_frame(self) -> pd.DataFrame:
        return build_result_frame(self.keys, self.numbers)

    def build_blocks(self) -> Sequence[DocumentBlock]:
        return build_estimate_table(self.title, self.to_frame(), self.estimate, self.notes, self.level).build_blocks()


def build_estimate_table(
    title: str, frame: pd.DataFrame, estimate: Estimate, notes: Sequence[str], level: float
) -> FrameTable:
    """Return the printable table of `frame`, with `notes` and notes on estimability, the covariance and `level`."""
    missing_notes = (_NON_ESTIMABLE_NOTE,) if np.isnan(estimate.estimate).any() else ()
    all_notes = (
        *notes,
        *missing_notes,
        *estimate.covariance.notes,
        f"Confidence level: {format_decimal(100 * level)}%",
    )
    displayed = frame.set_axis([""] * len(frame)) if isinstance(frame.index, pd.RangeIndex) else frame
    return FrameTable((title,), displayed, notes=("", *all_notes))


@public
@np.errstate(all="ignore")
def emmeans(
    model: FittedModel,
    variables: str | Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    at: Mapping[str, object] | None = None,
    weights: str = "equal",
    scale: str = "model",
    *,
    level: float = 0.95,
    vcov: object = None,
    cluster: object = None,
) -> Means:
    """The fit at each combination of the variables, with other factors averaged over and numbers at their means.

    `at` gives a value or a list of them for any predictor. The averages weight levels equally, or in "proportional"
    shares of the data. They are made on the model's scale, and `scale="original"` then undoes the left side or link.

    >>> from transreg import datasets, lm
    >>> m = lm("breaks ~ wool + tension", datasets.load("warpbreaks"))
    >>> emmeans(m, "tension").to_frame().round(1)
      tension  estimate  std_error    df  conf_low  conf_high
    0       L      36.4        2.7  50.0      30.9       41.9
    1       M      26.4        2.7  50.0      20.9       31.9
    2       H      21.7        2.7  50.0      16.2       27.2
    """
    check_model(model)
    check_choice("weights", weights, ("equal", "proportional"))
    check_choice("scale", scale, SCALES)
    check_level(level)
    design, original, groups = (
        get_grid_design(model),
        scale == "original",
        parse_predictor_names(model.design, "by", by),
    )
    response = model.get_original_scale() if original else model.response_scale
    names = tuple(name for name in parse_predictor_names(design, "variables", variables) if name not in groups)
    at_values = {
        name: parse_values(model, name, values) for name, values in parse_predictor_mapping(design, "at", at).items()
    }
    linear = model.build_linear_predictor(resolve_means_covariance(model, vcov, cluster), original)
    estimate, keys, notes = compute_marginal_means(model, linear, names, groups, at_values, weights)

    columns = _back_transform(response, estimate, level) if original else estimate.to_columns(level)
    if (is_biased := model.average_level_bias > _MAX_BIAS_IN_ERRORS * estimate.std_error).any():
        columns |= {name: np.where(is_biased, np.nan, columns[name]) for name in ("conf_low", "conf_high")}
        notes.append(
            "The absorbed levels have too few rows for an interval: the bias of their average rivals its error. "
            "Contrasts and avg_predictions are not affected."
        )
    df = estimate.df_column
    numbers = {"estimate": columns["estimate"], "std_error": columns["std_error"], "df": df, **columns}
    transformed, title = original and not response.is_linear, f"Marginal means of {response.label}"
    # Model kind: a link applies to the mean of y, whereas a transformation applies to y.
    if not model.response_model.has_additive_errors and not response.is_linear:
        link_note = "" if original else f", on the {model.response_model.link.name} scale"
        title = f"Marginal {get_effect_measure(model).plural_label}{link_note}"
    if transformed:  # contrasts stay on the model's scale, where an estimated power counts as known
        if model.response_model.has_additive_errors:
            title = f"{title}, turned back into {get_effect_measure(model).plural_label}"
        if model.get_auxiliary_parameter("lambda") is not None:
            estimate = replace(estimate, jacobian=estimate.jacobian[: estimate.covariance.size])
    elif original:
        title = f"Marginal means of {response.variable}"
        estimate = replace(
            estimate * (1 / response.compute_slope(np.ones(1))[0]), value=response.apply_inverse(estimate.value)
        )
    return Means(
        describe_means(model, original),
        names,
        groups,
        keys,
        estimate,
        numbers,
        level,
        scale,
        title,
        tuple(notes),
        transformed,
    )


def resolve_means_covariance(model: FittedModel, vcov: object, cluster: object) -> Covariance:
    """Return the covariance. As in emmeans, the quasi and inverse Gaussian families get infinite degrees of freedom."""
    covariance = resolve_covariance(model, vcov, cluster)
    # Model kind: emmeans uses the t distribution for these two families only.
    uses_normal = (
        model.response_model.family.name not in ("gaussian", "Gamma") and covariance.df == model.statistics.residual_df
    )
    return replace(covariance, df=math.inf) if uses_normal and covariance.df_approximation is None else covariance


def compute_marginal_means(
    model: FittedModel,
    linear: RowEstimator,
    names: Sequence[str],
    by: Sequence[str],
    at_values: Mapping[str, Sequence[CellValue]],
    weights: str,
) -> tuple[Estimate, pd.DataFrame, list[str]]:
    """Return the means, with the first of `names` varying fastest, their key columns, and notes on the grid."""
    design, key_names = get_grid_design(model), (*names, *by)
    values = {
        name: at_values.get(name) or _list_grid_values(model, name, name in key_names)
        for name in list_predictor_names(design)
    }
    averaged_names = [name for name in values if name not in key_names and len(values[name]) > 1]
    margins = (
        _build_proportional_margins(model, values, averaged_names, at_values)
        if weights == "proportional" and averaged_names
        else []
    )
    margins += [
        build_margin(name, values[name])
        for name in averaged_names
        if not any(name in existing.names for existing in margins)
    ]
    if (mean_count := math.prod(len(values[name]) for name in key_names)) > _MAX_MEANS:
        raise TransregError(
            f"this would need {mean_count:,} estimates at once, and the limit is {_MAX_MEANS:,}. Name fewer variables, "
            "or give fewer values in at=. For a larger grid, pass its rows to predict."
        )
    check_grid_size(len(design.names), mean_count)
    rows = [row[::-1] for row in product(*(values[name] for name in key_names[::-1]))]
    points = dict(zip(key_names, zip(*rows, strict=True), strict=True))
    grid = ReferenceGrid(design, linear, {name: candidates[0] for name, candidates in values.items()})
    estimate, notes = grid.average_at(points, margins), _list_averaging_notes(model, names, averaged_names, weights)

    fixed_names = [name for name in values if name not in (*key_names, *averaged_names)]
    if (
        shift := _compute_offset_shift(model, grid, [name for name in fixed_names if name not in at_values])
    ) is not None:
        estimate = estimate.add_constant(shift)
        fixed_names = [name for name in fixed_names if name in replace(design, offsets=design.offsets[:-1]).inputs]
        notes.append(f"The offset is at its mean, {format_decimal(get_predictor_means(model).offset_mean or 0.0, 4)}.")
    if fixed_names:
        notes.append(f"Held at {format_assignments(design, fixed_names, grid.fixed_values)}.")
    if absorbed := model.design.terms.absorbed_labels:
        notes.append(f"The effects of {format_conjunction(absorbed)} are at their average over the fitted rows.")
    return estimate, build_key_columns(model, points, len(rows)), notes


def build_key_columns(model: FittedModel, points: Mapping[str, Sequence[CellValue]], row_count: int) -> pd.DataFrame:
    """Return a frame with the displayed value of each predictor at `points`."""
    columns = {}
    for name, values in points.items():
        prototype, column = model.design.inputs[name], get_grouped_predictors(model).get(name)
        displayed = {
            value: to_frame_value(prototype, value, format_group_label(prototype, column, value)) for value in {*values}
        }
        columns[name] = [displayed[value] for value in values]
    return pd.DataFrame(columns, index=pd.RangeIndex(row_count))


def _list_grid_values(model: FittedModel, name: str, is_key: bool) -> list[CellValue]:
    """Return the grid values of `name`. As in emmeans, a number is at its mean even if used only as in x > 3."""
    design = model.design
    if isinstance(design.inputs[name], Matrix):
        raise TransregError(f"{name} is a matrix, which has no level to be held at. Put its columns in the data.")
    if name in get_grouped_predictors(model) and (
        is_key or not all(isinstance(expr.prototype, Logical) for expr in list_grouping_expressions(design, name))
    ):
        return list(get_grouped_predictors(model)[name].values)
    if isinstance(design.inputs[name], np.ndarray | Days) and not is_factor_input(design, name):
        moment = next(column for column in get_predictor_means(model).columns if column.name == name)
        return list(moment.binary_values or [moment.mean])
    if name in get_grouped_predictors(model):
        return list(get_grouped_predictors(model)[name].values)
    return [
        key[0].value for key in sorted(_tabulate_weights(model, [Grouping(name, ())]))
    ]  # as under interaction(g, x)


def _build_proportional_margins(
    model: FittedModel,
    values: Mapping[str, Sequence[CellValue]],
    averaged_names: Sequence[str],
    at_values: Mapping[str, Sequence[CellValue]],
) -> list[GridMargin]:
    """Return the row weight of each combination of groups of `averaged_names`, among the levels in `at_values`."""
    groups = {name: column for name in values if (column := get_predictor_groups(model, name))}
    selected = {
        name: levels for name, levels in at_values.items() if name in groups and {*levels} <= {*groups[name].values}
    }
    names = [name for name in averaged_names if name in selected or name not in at_values]
    has_interaction = any(len(term.intersection(names)) > 1 for term in list_term_columns(model.design))
    if not (selected or has_interaction or model.design.weights) and {*names} <= {*groups}:
        return [build_margin(name, groups[name].values, groups[name].counts) for name in names]  # needs no data pass
    names += [name for name in selected if name not in names]
    table = _tabulate_weights(model, [build_grouping(model.design, name) for name in names])
    grid_values = [_map_grid_values(model, name, {key[k] for key in table}) for k, name in enumerate(names)]
    weights = {tuple(map(dict.__getitem__, grid_values, key, strict=True)): weight for key, weight in table.items()}
    weights = {
        key: weight
        for key, weight in weights.items()
        if all(value in selected[name] for name, value in zip(names, key, strict=True) if name in selected)
    }
    if not weights:
        raise TransregError('no fitted row has the levels in at=, so they have no proportions. Use weights="equal".')
    return [GridMargin(tuple(names), weights).sum_to(averaged_names)]


def _map_grid_values(model: FittedModel, name: str, groups: set[Group]) -> dict[Group, CellValue]:
    """Return the value that represents each of `groups` in the grid."""
    column = get_grouped_predictors(model).get(name)
    return dict(zip(sorted(groups), column.values, strict=True)) if column else {group: group.value for group in groups}


def _tabulate_weights(model: FittedModel, groupings: Sequence[Grouping]) -> dict[GroupKey, float]:
    return model.get_fitting_data().reduce(
        partial(_sum_weights_by_group, groupings), partial(merge_by_key, merge=operator.add)
    )


def _sum_weights_by_group(groupings: Sequence[Grouping], frame: ModelFrame) -> dict[GroupKey, float]:
    codes, keys = group_rows(frame, groupings)
    weights = None if frame.weights is None else frame.weights[frame.weights > 0]
    return dict(zip(keys, sum_by_code(codes, weights, len(keys)).tolist(), strict=True))


def _compute_offset_shift(model: FittedModel, grid: ReferenceGrid, default_names: Sequence[str]) -> float | None:
    """Return the shift that puts an `offset` argument at its mean, as in emmeans, or None if none applies.

    An offset in the formula is evaluated at the means of its columns.
    """
    if not model.spec.offset or not {*get_input_columns(grid.design.offsets[-1].expr)} <= {*default_names}:
        return None
    offset_design = replace(grid.design, variables=(), offsets=grid.design.offsets[-1:])
    grid_offset = build_model_frame(offset_design, as_block(offset_design, grid.fixed_values)).offset
    return (
        None
        if grid_offset is None or not len(grid_offset)
        else (get_predictor_means(model).offset_mean or 0.0) - float(grid_offset[0])
    )


def _back_transform(scale: ResponseScale, estimate: Estimate, level: float) -> dict[str, Floats]:
    fit = estimate.estimate
    values = scale.apply_inverse(fit)
    low, high = scale.invert_interval(*estimate.compute_interval(level))
    errors = estimate.std_error * np.abs(scale.compute_inverse_slope(fit, values))
    return {"estimate": values, "std_error": errors, "conf_low": low, "conf_high": high}


def _list_averaging_notes(
    model: FittedModel, names: Sequence[str], averaged_names: Sequence[str], weights: str
) -> list[str]:
    notes = [f"Averaged over {format_conjunction(averaged_names)}, with {weights} weights."] if averaged_names else []
    for name in names:
        terms = [term for term in list_term_columns(model.design) if name in term]
        if others := [other for other in averaged_names if any(other in term for term in terms)]:
            notes.append(
                f"{name} interacts with {format_conjunction(others)}, so these averages can hide differences. "
                f"See them with by={others[0] if len(others) == 1 else others!r}."
            )
    return notes
