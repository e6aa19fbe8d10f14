"""The estimated contrasts and shape tests that summarise one predictor's effect."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.effects import multiplicity
from transreg.errors import TransregError
from transreg.interpretation import shape_tests
from transreg.interpretation.contrast_selection import ContrastPlanner, ContrastSpec, ValueRange
from transreg.interpretation.row_statistics import RowStatistics
from transreg.interpretation.shape_tests import ALPHA, ShapeTest
from transreg.interpretation.supported_extrema import (
    MAX_EXTREMA,
    CurveExtremum,
    find_supported_extrema,
)
from transreg.models.covariance import Covariance
from transreg.models.estimate import Estimate, concatenate_estimates
from transreg.models.model import FittedModel
from transreg.printing import round_significant
from transreg.reference_grid.changes import (
    build_additive_change,
    build_endpoint_change,
    list_default_changes,
    parse_change,
)
from transreg.reference_grid.effect_measure import EffectMeasure
from transreg.reference_grid.event_studies import EventStudy, find_event_study, list_period_values
from transreg.reference_grid.functional_form import get_functional_form
from transreg.reference_grid.grid import (
    GridMargin,
    ReferenceGrid,
    build_difference_matrix,
    build_margin,
    get_grid_design,
    uses_column,
)
from transreg.reference_grid.groups import CellValue
from transreg.reference_grid.predictor_summaries import (
    PredictorSummary,
    get_predictor_groups,
    list_term_columns,
    summarise_predictors,
)
from transreg.reference_grid.value_formatting import format_predictor_value

_MAX_GROUPS, _MAX_GROUPS_IF_NAMED = 5, 12  # with more groups, only the extremes are reported
_PIECE_MARGIN = 0.01  # the fraction of a straight piece that is left out at each end, to avoid the breakpoints
_MAX_CONTRAST_LEVERAGE = 2 + 1e-6  # the bound for two fitted rows of a linear model, plus rounding error


class ContrastEffect(NamedTuple):
    """The estimate of `spec`. It is NaN if the compared groups do not overlap in `disjoint_column`.

    `extrapolations` is from `ContrastPlanner.find_extrapolations`. With `has_high_leverage`, the compared points are
    further apart than any two fitted rows. `average` is the change in the response's mean or probability, averaged over
    the rows, with its limits.
    """

    spec: ContrastSpec
    estimate: float
    low: float
    high: float
    extrapolations: Mapping[str, ValueRange]
    has_high_leverage: bool = False
    disjoint_column: str = ""
    extrema: tuple[CurveExtremum, ...] = ()
    average: tuple[float, float, float] | None = None


class GroupExtremes(NamedTuple):
    """For many groups: the test of equality, and the contrast of the highest with the lowest."""

    group_count: int
    test: ShapeTest
    widest_contrast: ContrastEffect | None


class PeriodEffects(NamedTuple):
    """The level of `study` for each effect, and the joint test of the first `earlier_count`, before the reference."""

    study: EventStudy
    levels: tuple[str, ...]
    earlier_count: int
    earlier_test: ShapeTest | None


class PredictorEffects(NamedTuple):
    """A predictor's effects, and tests of whether they vary with its `moderators` or, if `is_curved`, with itself.

    A test is None if the formula admits no constant effect. With `is_offset_only`, the effect is not estimated.
    `periods` is set for an event study. `group_test` is the joint test of several groups' contrasts with the reference.
    """

    name: str
    effects: tuple[ContrastEffect, ...]
    moderators: tuple[str, ...]
    interaction: ShapeTest | None
    is_curved: bool
    curvature: tuple[ShapeTest, bool] | None
    extremes: GroupExtremes | None
    is_offset_only: bool
    periods: PeriodEffects | None = None
    group_test: ShapeTest | None = None

    @property
    def partner(self) -> str | None:
        """The other column of a difference in differences, or None if the effects are of another kind."""
        second_difference = self.effects[0].spec.second_difference if self.effects else None
        return second_difference[0] if second_difference else None


@dataclass(frozen=True, eq=False)
class EffectSummariser:
    """Estimates effects on `model_scale_grid`, or on `original_scale_grid` if they must be back-transformed."""

    model: FittedModel
    outcome: EffectMeasure
    model_scale_grid: ReferenceGrid
    original_scale_grid: ReferenceGrid
    level: float
    fixed_names: frozenset[str]
    row_statistics: RowStatistics
    covariance: Covariance

    @property
    def interval_key(self) -> object:
        """A JSON value that identifies the kind of interval."""
        return self.level, self.covariance.kind, self.covariance.cluster_names

    def with_model(self, model: FittedModel, covariance: Covariance) -> EffectSummariser:
        """Return the summariser of another fit of the same formula, at the same fixed values."""
        grids = build_grids(model, covariance, self.outcome, self.model_scale_grid.fixed_values)
        return replace(
            self, model=model, model_scale_grid=grids[0], original_scale_grid=grids[1], covariance=covariance
        )

    def summarise_predictor(self, name: str, change_argument: object, is_named: bool) -> PredictorEffects:
        """Return the effects of `change_argument`, or of the default changes if None. `is_named` lists more groups."""
        model, model_form = self.model, get_functional_form(self.model, name)
        form = model_form._replace(is_linear=False, is_logarithmic=False) if self.outcome.is_nonlinear else model_form
        planner = ContrastPlanner(
            model, name, form, self.original_scale_grid.fixed_values, self.fixed_names, change_argument is None
        )
        changes = (
            list_default_changes(model, name, form)
            if change_argument is None
            else [parse_change(model, name, change_argument)]
        )
        specs, groups = [planner.build_overall_spec(change) for change in changes], get_predictor_groups(model, name)
        if change_argument is not None and not groups:
            self._check_defined(name, specs[0])
        if specs and (period_summary := self._summarise_event_study(planner, specs[0])):
            return period_summary
        if double_differences := self._estimate_double_difference(planner, specs):
            other_moderators = (*specs[0].moderator_values, *specs[0].averaged_over)
            return PredictorEffects(name, tuple(double_differences), other_moderators, None, False, None, None, False)
        effects = self._estimate_effects(planner, specs)

        extremes = group_test = None
        interaction, moderator_tests = (
            shape_tests.run_interaction_tests(model, self.model_scale_grid, name) if effects else (None, {})
        )
        if groups and len(changes) >= (_MAX_GROUPS_IF_NAMED if is_named else _MAX_GROUPS):
            extremes = self._compare_extreme_groups(planner, groups, specs[0])
        elif moderator_tests:
            effects = self._add_moderated_effects(planner, effects, interaction, moderator_tests)
        elif groups and len(specs) > 1:
            group_test = shape_tests.run_joint_test(model, self._compute_contrasts(name, specs)[0])

        is_straight = model_form.is_linear or (model_form.is_logarithmic and self.outcome.is_nonlinear)
        is_curved = not (groups or is_straight or all(spec.range_fraction is not None for spec in specs))
        curvature = shape_tests.run_curvature_test(model, self.model_scale_grid, name) if is_curved else None
        if is_curved:
            may_be_straight = curvature is not None and not curvature[1] and curvature[0].p_value >= ALPHA
            effects = [
                segment
                for effect in effects
                for segment in self._split_at_breakpoints(planner, effect.spec)
                or self._split_curve(planner, effect, may_be_straight)
            ]
        is_offset_only = not any(uses_column(variable, name) for variable in model.design.variables)
        return PredictorEffects(
            name,
            tuple(effects),
            form.moderators,
            interaction,
            is_curved,
            curvature,
            extremes,
            is_offset_only,
            None,
            group_test,
        )

    def _summarise_event_study(self, planner: ContrastPlanner, template: ContrastSpec) -> PredictorEffects | None:
        """Return the effect of `template` in each period against the reference, or None if there is no event study."""
        name, study = planner.name, find_event_study(self.model, planner.name)
        if study is None or name != study.columns[-1] or study.period in self.fixed_names:
            return None
        values, period = list_period_values(self.model, study), study.period
        if study.term.reference not in values or not (study.treatment or planner.uses_default_changes):
            return None
        reference = values[study.term.reference]
        levels = tuple(level for level in values if level in study.term.estimated_levels)
        template = template._replace(
            moderator_values={key: value for key, value in template.moderator_values.items() if key != period},
            averaged_over=tuple(key for key in template.averaged_over if key != period),
        )
        specs = [
            template._replace(second_difference=(period, reference, value))
            if study.treatment
            else template._replace(
                change=build_endpoint_change(self.model, name, reference, value), endpoints=(reference, value)
            )
            for value in map(values.__getitem__, levels)
        ]
        earlier_count = len({*levels} & {*list(values)[: list(values).index(study.term.reference)]})
        earlier = [self._compute_contrasts(name, [spec])[0] for spec in specs[:earlier_count]]
        test = shape_tests.run_joint_test(self.model, concatenate_estimates(earlier)) if earlier else None
        effects = tuple(self._estimate_effects(planner, [spec])[0] for spec in specs)
        moderators, periods = (
            (*template.moderator_values, *template.averaged_over),
            PeriodEffects(study, levels, earlier_count, test),
        )
        return PredictorEffects(name, effects, moderators, None, False, None, None, False, periods)

    def _estimate_double_difference(
        self, planner: ContrastPlanner, specs: Sequence[ContrastSpec]
    ) -> list[ContrastEffect]:
        """Return the difference in differences, if the column is in a product of two-valued ones and is absorbed."""
        model, name, is_absorbed = self.model, planner.name, self.row_statistics.is_constant_within_levels
        groups = get_predictor_groups(model, name)
        if not (groups and len(groups.values) == 2 and planner.form.moderators):
            return []
        for other in planner.form.moderators if is_absorbed(name) else ():
            other_groups = get_predictor_groups(model, other)
            if not other_groups or len(other_groups.values) != 2:
                continue
            if frozenset([other]) in list_term_columns(model.design) or is_absorbed(other):
                spec = specs[0]._replace(
                    moderator_values={key: value for key, value in specs[0].moderator_values.items() if key != other},
                    averaged_over=tuple(key for key in specs[0].averaged_over if key != other),
                    second_difference=(other, other_groups.values[0], other_groups.values[1]),
                )
                if math.isfinite((effects := self._estimate_effects(planner, [spec]))[0].estimate):
                    return effects
        return []

    def _split_at_breakpoints(self, planner: ContrastPlanner, spec: ContrastSpec) -> list[ContrastEffect]:
        """Return the slope of each straight piece between estimated breakpoints, or [] for any other curve."""
        model, name = self.model, planner.name
        labels = {variable.label for variable in model.design.variables if uses_column(variable, name)}
        if (
            self.outcome.is_nonlinear
            or not planner.uses_default_changes
            or labels - {*model.breakpoint_terms} != {name}
        ):
            return []
        low, *_, high = summarise_predictors(model)[name].quartiles
        locations = sorted(model.breakpoints["estimate"][model.breakpoints.index == name])
        (change,), pieces = list_default_changes(model, name, planner.form._replace(is_linear=True)), []
        for start, end in pairwise([low, *locations, high] if locations else []):
            margin = _PIECE_MARGIN * (end - start)
            if (width := end - start - 2 * margin) > 0:
                step = min(change.increment, 10 ** math.floor(math.log10(width)))
                pieces.append(
                    spec._replace(
                        change=build_additive_change(model, name, step),
                        endpoints=(start + margin, end - margin),
                        range_fraction=step / width,
                        endpoint_rule="piece",
                        straight_range=(start, end),
                    )
                )
        return self._estimate_effects(planner, pieces)

    def _add_moderated_effects(
        self,
        planner: ContrastPlanner,
        effects: list[ContrastEffect],
        interaction: ShapeTest | None,
        moderator_tests: Mapping[str, ShapeTest],
    ) -> list[ContrastEffect]:
        """Add effects at each value of the most significant moderator, unless the average is reliable and constant."""
        is_unreliable = [
            bool(effect.extrapolations.keys() - self.fixed_names) or math.isnan(effect.estimate) for effect in effects
        ]
        is_constant = interaction is not None and (interaction.p_value >= ALPHA or not interaction.restriction_count)
        if is_constant and not any(is_unreliable):
            return effects
        candidates = [
            name for name in moderator_tests if name not in self.fixed_names and name not in planner.form.coupled
        ]
        unsplit_specs = [
            effect.spec
            for effect, unreliable in zip(effects, is_unreliable, strict=True)
            if unreliable or not is_constant
        ]
        for moderator in sorted(candidates, key=lambda name: np.nan_to_num(moderator_tests[name].p_value, nan=2)):
            if specs := planner.split_by_moderator(unsplit_specs, moderator):
                retained = [
                    effect
                    for effect, unreliable in zip(effects, is_unreliable, strict=True)
                    if not (unreliable and effect.spec.averaged_over)
                ]
                combined = [*retained, *self._estimate_effects(planner, specs)]
                order = [effect.spec.change for effect in effects]
                by_change = moderator not in effects[0].spec.averaged_over and get_predictor_groups(
                    self.model, planner.name
                )
                return sorted(combined, key=lambda effect: order.index(effect.spec.change)) if by_change else combined
        return [self._drop_non_estimable_groups(planner, effect) for effect in effects]

    def _drop_non_estimable_groups(self, planner: ContrastPlanner, effect: ContrastEffect) -> ContrastEffect:
        """Return `effect`, or if it is not estimable, its average over only the groups in which it is."""
        spec = effect.spec
        groups = get_predictor_groups(self.model, spec.averaged_over[0]) if len(spec.averaged_over) == 1 else None
        if groups is None or not math.isnan(effect.estimate) or effect.disjoint_column:
            return effect
        group_specs = [
            spec._replace(moderator_values={**spec.moderator_values, groups.name: value}, averaged_over=())
            for value in groups.values
        ]
        group_effects = zip(groups.values, self._estimate_effects(planner, group_specs), strict=True)
        excluded = tuple(value for value, group_effect in group_effects if math.isnan(group_effect.estimate))
        return (
            effect
            if len(excluded) == len(group_specs)
            else self._estimate_effects(planner, [spec._replace(excluded_groups=excluded)])[0]
        )

    def _split_curve(
        self, planner: ContrastPlanner, effect: ContrastEffect, may_be_straight: bool
    ) -> list[ContrastEffect]:
        """Replace a default contrast with segments from the 5th to the 95th percentile.

        They end at the extrema, or with none at the quartiles. If the curve `may_be_straight`, one segment suffices.
        """
        spec, name = effect.spec, planner.name
        if spec.range_fraction is not None or math.isnan(effect.estimate):
            return [effect]
        quartiles = summarise_predictors(self.model)[name].quartiles
        low, *inner, high = self.row_statistics.get_percentiles(name, spec.moderator_values) or quartiles[1:4:2]
        support_low, support_high = planner.find_common_support(spec).get(name, (low, high))
        low, high = max(low, support_low), min(high, support_high)
        if low >= high:
            return [effect]
        unrounded = find_supported_extrema(
            self.row_statistics,
            self.model_scale_grid,
            name,
            (low, high),
            spec.moderator_values,
            self._build_margins(spec),
        )
        extrema = [
            extremum._replace(
                location=planner.choose_round_value(name, low, high, (extremum.location - low) / (high - low))
            )
            for extremum in unrounded
        ]
        if not planner.uses_default_changes or not (extrema or spec.change.endpoints):
            first, last = sorted(float(end or 0) for end in spec.endpoints)
            return [
                effect._replace(extrema=tuple(extremum for extremum in extrema if first < extremum.location < last))
            ]
        inner = [] if may_be_straight else [value for value in inner if low < value < high]
        first, *middle, last = (planner.round_value(name, value, high - low) for value in (low, *inner, high))
        boundaries = [first, *([extremum.location for extremum in extrema] or middle), last]
        segments = [
            spec._replace(
                change=build_endpoint_change(self.model, name, *endpoints), endpoints=endpoints, endpoint_rule="segment"
            )
            for endpoints in pairwise(sorted(set(boundaries)))
        ]
        effects = self._estimate_effects(planner, segments) or [effect]
        if len(extrema) > MAX_EXTREMA:  # a seasonal curve: report only the largest rise and the largest fall
            sizes = [round_significant(segment_effect.estimate, 3) for segment_effect in effects]
            effects = [effects[k] for k in sorted({sizes.index(min(sizes)), sizes.index(max(sizes))})]
        first_effect, *others = effects
        return [first_effect._replace(extrema=tuple(extrema)), *others]

    def _compare_extreme_groups(
        self, planner: ContrastPlanner, groups: PredictorSummary, template: ContrastSpec
    ) -> GroupExtremes:
        """Compare the highest group with the lowest. They are selected from the data, so the interval is Tukey's."""
        values, count = groups.values, len(groups.values)
        points = {**{name: [value] * count for name, value in template.moderator_values.items()}, planner.name: values}
        differences = self.model_scale_grid.average_at(
            points,
            self._build_margins(template),
            build_difference_matrix(np.arange(count), np.zeros(count, int), count),
        )
        test, levels = (
            shape_tests.run_joint_test(self.model, differences),
            differences.estimate * (1 if self.outcome.scale.is_increasing else -1),
        )
        if not np.isfinite(levels).all():
            return GroupExtremes(count, test, None)
        change = build_endpoint_change(self.model, planner.name, values[levels.argmin()], values[levels.argmax()])
        multiplier = multiplicity.find_critical_value(
            multiplicity.build_tukey_tail(count, differences.min_df), self.level, differences.min_df
        )
        spec = template._replace(change=change, endpoints=change.endpoints or template.endpoints)
        (widest,) = self._estimate_effects(planner, [spec], multiplier if test.p_value < ALPHA else math.nan)
        return GroupExtremes(count, test, widest)

    @np.errstate(all="ignore")
    def _estimate_effects(
        self, planner: ContrastPlanner, specs: Sequence[ContrastSpec], multiplier: float | None = None
    ) -> list[ContrastEffect]:
        """Estimate `specs`, which must average over the same moderators. `multiplier` overrides the t quantile."""
        if not specs:
            return []
        limits, change = self.compute_limits(planner.name, specs, multiplier)
        effects = []
        for spec, has_high_leverage, spec_limits in zip(
            specs, self._compute_leverages(change) > _MAX_CONTRAST_LEVERAGE, limits.T.tolist(), strict=True
        ):
            extrapolations = planner.find_extrapolations(spec)
            disjoint = [name for name, (low, high) in extrapolations.items() if low > high and name != planner.name]
            if disjoint and disjoint[0] not in self.fixed_names:
                effects.append(
                    ContrastEffect(spec, math.nan, math.nan, math.nan, extrapolations, disjoint_column=disjoint[0])
                )
            else:
                effects.append(
                    ContrastEffect(
                        spec,
                        *self.scale_limits(spec, spec_limits),
                        extrapolations,
                        has_high_leverage and not (spec.range_fraction or spec.second_difference),
                    )
                )
        return effects

    @np.errstate(all="ignore")
    def compute_limits(
        self, name: str, specs: Sequence[ContrastSpec], multiplier: float | None = None
    ) -> tuple[Floats, Estimate]:
        """Return the estimates and limits of `specs`, of shape (3, len(specs)), and the contrasts on the model scale.

        The first are between the endpoints, and are back-transformed only if the effect measure is nonlinear.
        """
        change, estimate = self._compute_contrasts(name, specs)
        if multiplier is not None:
            low, high = estimate.estimate + multiplier * np.outer([-1, 1], estimate.std_error)
        elif self.outcome.is_nonlinear:
            low, high = estimate.compute_interval(self.level)
        else:
            low, high = self.model.compute_effect_interval(estimate, self.level)
        return np.array([estimate.estimate, low, high]), change

    @np.errstate(all="ignore")
    def scale_limits(self, spec: ContrastSpec, limits: Sequence[float]) -> tuple[float, float, float]:
        """Return a column of `compute_limits` as the effect of the change of `spec`, in the effect measure."""
        outcome, numbers = self.outcome, np.array(limits)
        if not outcome.is_nonlinear:
            unit = 1 if outcome.base else float(outcome.scale.compute_slope(np.ones(1))[0])
            numbers *= (1 if spec.range_fraction is None else spec.range_fraction) / unit
        value, *bounds = (outcome.base**numbers if outcome.base else numbers).tolist()
        return value, min(bounds), max(bounds)

    def _compute_contrasts(self, name: str, specs: Sequence[ContrastSpec]) -> tuple[Estimate, Estimate]:
        """Return the contrasts on the model scale, and again back-transformed if the effect measure is nonlinear."""
        if specs[0].second_difference:
            (spec,), (other, *values) = specs, specs[0].second_difference
            before, after = (
                self._compute_contrasts(
                    name,
                    [
                        spec._replace(
                            moderator_values={**spec.moderator_values, str(other): value}, second_difference=None
                        )
                    ],
                )
                for value in values
            )
            return after[0] - before[0], after[1] - before[1]
        count, margins = len(specs), self._build_margins(specs[0])
        points = {other: [spec.moderator_values[other] for spec in specs] * 2 for other in specs[0].moderator_values}
        points[name] = [spec.endpoints[k] for k in (0, 1) for spec in specs]
        change = self.model_scale_grid.average_at(
            points, margins, build_difference_matrix(np.arange(count) + count, np.arange(count), 2 * count)
        )
        if not self.outcome.is_nonlinear:
            return change, change
        responses = self._back_transform(self.original_scale_grid.average_at(points, margins))
        return change, responses[count:] - responses[:count]

    def _back_transform(self, fit: Estimate) -> Estimate:
        """Return the inverse transform of `fit`, with NaN where it is outside the range of the left side."""
        response = self.outcome.scale.apply_inverse(fit.value)
        slope = self.outcome.scale.compute_inverse_slope(fit.value, response)
        return fit.map_values(np.where((slope == 0) & np.isfinite(fit.value), np.nan, response), slope)

    def _compute_leverages(self, change: Estimate) -> Floats:
        """Return each contrast's ordinary variance relative to that of a row of average weight."""
        counts = self.model.counts
        # Model kind: under a link, a row's working weight depends on its fit, so this has no fixed bound.
        scale = counts.weight / counts.positive if self.model.response_model.has_additive_errors else 0
        return np.asarray(scale * (change.jacobian**2).sum(axis=0))

    def _build_margins(self, spec: ContrastSpec) -> list[GridMargin]:
        columns = filter(None, (get_predictor_groups(self.model, name) for name in spec.averaged_over))
        included = {
            column.name: [
                pair for pair in zip(column.values, column.counts, strict=True) if pair[0] not in spec.excluded_groups
            ]
            for column in columns
        }
        return [build_margin(name, *zip(*pairs, strict=True)) for name, pairs in included.items()]

    def _check_defined(self, name: str, spec: ContrastSpec) -> None:
        if (undefined := np.isnan(self.model_scale_grid.evaluate_at({name: spec.endpoints}).value)).any():
            value = format_predictor_value(self.model.design.inputs[name], spec.endpoints[int(undefined.argmax())])
            raise TransregError(f"the model's terms are undefined where {name} is {value}. Choose another change.")


def build_grids(
    model: FittedModel, covariance: Covariance, outcome: EffectMeasure, fixed_values: Mapping[str, CellValue]
) -> tuple[ReferenceGrid, ReferenceGrid]:
    """Return the grid on the model scale, and the one to back-transform if `outcome` is nonlinear."""
    grid = ReferenceGrid(get_grid_design(model), model.build_linear_predictor(covariance), fixed_values)
    if not outcome.is_nonlinear:
        return grid, grid
    return grid, replace(grid, predictor=model.build_linear_predictor(covariance, original_scale=True))
