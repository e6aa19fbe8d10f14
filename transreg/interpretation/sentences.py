"""The sentences that `interpret` writes for each predictor's effects."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from transreg.columns import Days
from transreg.errors import format_list
from transreg.formula import deparse_expression, parse_expression
from transreg.formula.ast import Call, Chain, Node, Parens, String
from transreg.interpretation.contrast_selection import ContrastSpec
from transreg.interpretation.effect_summaries import ContrastEffect, GroupExtremes, PeriodEffects, PredictorEffects
from transreg.interpretation.period_tables import write_parallel_trend_sentences
from transreg.interpretation.shape_tests import ALPHA, ShapeTest
from transreg.interpretation.supported_extrema import MAX_EXTREMA, CurveExtremum
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel
from transreg.printing import round_significant
from transreg.printing.labels import Labels, apply_labels
from transreg.reference_grid.effect_measure import EffectMeasure, is_binomial
from transreg.reference_grid.groups import CellValue, list_grouping_expressions
from transreg.reference_grid.predictor_summaries import (
    get_available_moments,
    get_grouped_predictors,
    get_predictor_groups,
    summarise_predictors,
)
from transreg.reference_grid.value_formatting import (
    format_conjunction,
    format_decimal,
    format_difference,
    format_group_label,
    format_p_clause,
    format_predictor_value,
    format_ratio,
    round_to_range,
)

MAX_NAMED_VARIABLES = 3  # a longer list of variables is written as "the other variables"

_SHORT_DIGITS = 3  # a value with at most this many significant digits is written in full
_COMPARISONS = {  # operator -> (text if true, text if false)
    "==": ("=", "other than"),
    "!=": ("other than", "="),
    "<": ("<", ">="),
    "<=": ("<=", ">"),
    ">": (">", "<="),
    ">=": (">=", "<"),
}
_ENDPOINT_RULE_TEXT = {"quartiles": " (its lower to its upper quartile)", "range": " (its least to its greatest value)"}


@dataclass(frozen=True, eq=False)
class SentenceWriter:
    """Writes sentences. `exact_values` are the numbers that the user supplied, which are never rounded."""

    model: FittedModel
    outcome: EffectMeasure
    level: float
    labels: Labels
    exact_values: frozenset[tuple[str, CellValue]] = frozenset()

    def write_paragraph(self, summary: PredictorEffects) -> tuple[str, ...]:
        name = self.get_label(summary.name)
        if not summary.effects:
            return (f"In these rows {name} does not vary, so it has no effect to estimate.",)
        if summary.extremes:
            return (*self._write_shape_tests(summary), *self._write_group_summary(summary, summary.extremes))
        if all(math.isnan(effect.estimate) and not effect.disjoint_column for effect in summary.effects):
            return (f"The association with {name} has no estimate: the data do not determine it.",)
        if summary.periods:
            return self._write_event_study(summary, summary.periods)
        return (*self._write_shape_tests(summary), *self.write_effects(summary), *self._write_group_test(summary))

    def _write_group_test(self, summary: PredictorEffects) -> list[str]:
        """Return a sentence on the joint test of the groups, if the contrasts with the reference suggest otherwise."""
        test, limits = summary.group_test, [limit for effect in summary.effects for limit in (effect.low, effect.high)]
        if test is None or not all(map(math.isfinite, (test.p_value, *limits))):
            return []
        differ = test.p_value < 1 - self.level
        if differ != all(map(self._includes_null, summary.effects)):
            return []
        finding = "do differ" if differ else "show no clear difference, so one comparison could be chance"
        groups = f"the {len(summary.effects) + 1} groups of {self.get_label(summary.name)}"
        return [f"Taken together, {groups} {finding} (Wald test, {format_p_clause(test.p_value)})."]

    def _write_event_study(self, summary: PredictorEffects, periods: PeriodEffects) -> tuple[str, ...]:
        """Return the sentences that precede the table of `build_period_table`."""
        spec, term = summary.effects[0].spec, periods.study.term
        period = apply_labels(term.names[0], self.labels)
        if periods.study.treatment is None:
            comparison = "compared with the change in the other units"
        elif self._compares_groups(summary.name, spec):
            first, second = (self._format_condition(summary.name, value) for value in spec.endpoints)
            comparison = f"for {second} compared with {first}"
        else:
            comparison = f"that is associated with {self._format_subject(summary.name, spec).rstrip(',')}"
        claim = (
            f"the table gives the difference in differences at each value of {period}"
            f"{', as a ratio' if self.outcome.base else ''}: the change in the {self._quantity} from "
            f"{period} = {term.reference} {comparison}."
        )
        return self._build_sentence(spec, claim), *write_parallel_trend_sentences(
            periods, f"{period} = {term.reference}"
        )

    def write_effects(self, summary: PredictorEffects, condition: str = "") -> list[str]:
        """Return sentences for the effects of `summary`, each opening with `condition`. Related effects share one."""
        lines = []
        for effects in _group_effects(summary.effects):
            spec, caveats = effects[0].spec, self._write_caveats(summary, effects)
            if spec.endpoint_rule == "segment" and effects[0].extrema:
                extrema = self._format_extrema(summary.name, effects[0].extrema)
                lines.append(self._build_sentence(spec, f"the fitted curve turns: it has {extrema}."))
            if len(effects) == 1:
                claim = self._write_effect(summary, effects[0])
            else:
                spec, claim = self._write_related_effects(summary, effects)
            lines.append(" ".join((self._build_sentence(spec, claim, condition), *caveats)))
        return lines

    def format_conditions(self, values: Mapping[str, CellValue]) -> str:
        """Return `values` as "x = 2 and g = a"."""
        return format_conjunction([self._format_condition(name, value) for name, value in values.items()])

    def format_change_label(self, spec: ContrastSpec, name: str) -> str:
        """Return the label of `spec` for the `change` column of the result frame."""
        start = f" from {self._format_value(name, spec.endpoints[0])}" if spec.endpoint_rule == "median" else ""
        unlabelled = replace(self, labels={})
        conditions = ", ".join(
            unlabelled._format_condition(other, value) for other, value in spec.moderator_values.items()
        )
        averaged = f", averaged over {format_conjunction(spec.averaged_over)}" if spec.averaged_over else ""
        if spec.straight_range:
            start = " from {} to {}".format(*(self._format_value(name, value) for value in spec.straight_range))
        if spec.second_difference:
            other, *values = spec.second_difference
            start = ", differenced over {} from {} to {}".format(
                other, *(self._format_value(str(other), value) for value in values)
            )
        return f"{spec.change.label}{start}{' at ' if conditions else ''}{conditions}{averaged}"

    def _write_shape_tests(self, summary: PredictorEffects) -> list[str]:
        """Return sentences on the interaction and curvature that the model allows, with their tests."""
        association, lines = f"the association with {self.get_label(summary.name)}", []
        others, test = self.format_names(summary.moderators).removeprefix("the "), summary.interaction
        if summary.partner:
            return []
        if summary.moderators and test is None:
            lines.append(f"By the form of the model, {association} depends on {others}.")
        if summary.is_curved and summary.curvature is None and not summary.is_offset_only:
            lines.append(self._write_untested_curve(summary))
        if test is not None and test.restriction_count:
            lines.append(f"The model allows {association} to vary with {others}{_format_test_clause(test, 'does')}.")
        if summary.curvature is not None:
            test, is_log = summary.curvature
            shape = "curved, even on a log scale" if is_log else "curved"
            lines.append(f"The model allows {association} to be {shape}{_format_test_clause(test, 'is')}.")
        return lines

    def _write_untested_curve(self, summary: PredictorEffects) -> str:
        name = self.get_label(summary.name)
        if not summary.effects[0].spec.straight_range:
            return f"In this model, the association with {name} can depend on its starting value."
        breakpoints = self.model.breakpoints[self.model.breakpoints.index == summary.name].sort_values("estimate")
        locations = [
            "{} (95% CI {} to {})".format(*(self._format_value(summary.name, value) for value in row))
            for row in breakpoints[["estimate", "conf_low", "conf_high"]].to_numpy().tolist()
        ]
        return f"The model fits straight lines in {name} that meet at {format_conjunction(locations)}."

    def _write_group_summary(self, summary: PredictorEffects, extremes: GroupExtremes) -> list[str]:
        """Return sentences for a predictor with too many groups to list."""
        groups, (_, test, widest) = f"the {extremes.group_count:,} groups of {self.get_label(summary.name)}", extremes
        template, lines = summary.effects[0].spec, []
        if not math.isnan(test.p_value):
            differ = "differ" if test.p_value < ALPHA else "show no clear difference"
            claim = f"{groups} {differ} in the {self._quantity} ({format_p_clause(test.p_value)})."
            lines.append(self._build_sentence(template, claim))
        if widest is not None and math.isfinite(widest.estimate) and not test.p_value >= ALPHA:
            low, high = widest.spec.change.endpoint_labels
            size, interval = self._format_estimate(
                widest.estimate, widest.low, widest.high, ", allowing for all the comparisons"
            )
            among = "" if lines else f" among {groups}"
            claim = f"the widest gap{among} is between {low} and {high}"
            claim = f"{claim}: the {self._quantity} {self._copula} {size} for the latter{interval}."
            lines.append(
                " ".join(
                    (self._build_sentence(template if among else None, claim), *self._write_caveats(summary, [widest]))
                )
            )
        return lines or [f"The data do not determine the differences among {groups}."]

    def _write_effect(self, summary: PredictorEffects, effect: ContrastEffect) -> str:
        """Return the claim for one effect, in lower case."""
        spec, quantity = effect.spec, self._quantity
        first, second = (self._format_condition(summary.name, value) for value in spec.endpoints)
        compares_groups = self._compares_groups(summary.name, spec)
        subject = (
            f"the comparison of {second} with {first}" if compares_groups else self._format_subject(summary.name, spec)
        )
        if effect.disjoint_column:
            rows = f"the rows with {second} and those with {first}"
            return (
                f"{rows} do not overlap in {self.get_label(effect.disjoint_column)}, so the data cannot compare them."
            )
        if math.isnan(effect.estimate):
            return f"{subject} has no estimate: the data do not determine it."
        if _is_infinite(effect):
            return f"{subject} has no finite estimate: some rows are predicted perfectly."
        size, interval = self._format_estimate(effect.estimate, effect.low, effect.high)
        result, than = f"{self._article}{quantity} that {self._copula} {size}", _choose_comparative(size)
        if summary.is_offset_only:
            return f"{subject} gives {result}. The offset assumes this."
        if math.isinf(effect.high - effect.low) and not self.model.has_capability(Capability.CONDITIONAL_MEAN):
            return f"the instruments are too weak to bound the effect of {self.get_label(summary.name)}."
        if spec.second_difference:
            other, before, after = spec.second_difference
            start, end = (self._format_condition(other, value) for value in (before, after))
            verdict = "is not clearly different from zero" if self._includes_null(effect) else "is clear"
            return (
                f"the difference in differences {verdict}: for {second} at {end}, the {quantity} {self._copula} {size} "
                f"{than} if it had changed from {start} as it did for {first}{interval}. This is an effect only if the "
                "two groups would otherwise have changed in parallel."
            )
        if compares_groups and self._includes_null(effect):
            return (
                f"there is no clear difference in the {quantity} between {first} and {second}: the estimate for the "
                f"latter is {size}{interval}."
            )
        if compares_groups:
            return f"the {quantity} {self._copula} {size} for {second} {than} for {first}{interval}."
        if self._includes_null(effect):
            return f"{subject} is not clearly associated with the {quantity}: the estimate is {size}{interval}."
        return f"{subject} is associated with {result}{interval}."

    def _write_related_effects(
        self, summary: PredictorEffects, effects: Sequence[ContrastEffect]
    ) -> tuple[ContrastSpec, str]:
        """Return one claim for several groups, segments or moderator values, and the spec of what they share."""
        name, spec, quantity = summary.name, effects[0].spec, f"{self._quantity} {self._copula}"
        shared = {
            other: value
            for other, value in spec.moderator_values.items()
            if all(effect.spec.moderator_values[other] == value for effect in effects)
        }
        first, second = (self._format_condition(name, value) for value in spec.endpoints)
        if len(shared) < len(spec.moderator_values):
            subject = self._format_subject(name, spec) if not self._compares_groups(name, spec) else ""
            opening = (
                f"{subject} is associated with {self._article}{self._quantity} that {self._copula}"
                if subject
                else f"for {second} compared with {first}, the {quantity}"
            )
        elif self._compares_groups(name, spec):
            opening = f"compared with {first}, the {quantity}"
        else:
            opening = f"as {self.get_label(name)} rises, the {quantity}"
        items = []
        for effect, case in zip(effects, self._format_cases(name, effects), strict=True):
            size, interval = self._format_estimate(effect.estimate, effect.low, effect.high)
            if self._includes_null(effect):
                estimate = "" if self.outcome.ratio_name else f"estimate {size}, "
                size, interval = "not clearly different", f" ({estimate}{interval[2:]}"
            items.append(f"{size} {case}{interval}")
        return spec._replace(moderator_values=shared), f"{opening} {_join_items(items)}."

    def _format_cases(self, name: str, effects: Sequence[ContrastEffect]) -> list[str]:
        """Return a phrase that tells each of the related `effects` from the others."""
        specs, cases = [effect.spec for effect in effects], []
        varying = [
            other for other in specs[0].moderator_values if len({spec.moderator_values[other] for spec in specs}) > 1
        ]
        for spec in specs:
            start, end = (self._format_value(name, value) for value in spec.endpoints)
            if varying:
                cases.append(
                    f"where {self.format_conditions({other: spec.moderator_values[other] for other in varying})}"
                )
            elif self._compares_groups(name, spec):
                condition = self._format_condition(name, spec.endpoints[1])
                level = condition.removeprefix(f"{self.get_label(name)} = ")
                cases.append(f"for {level if sum(map(str.isalpha, level)) > 2 else condition}")
            else:
                cases.append(f"from {start} to {end}")
        return cases

    def _compares_groups(self, name: str, spec: ContrastSpec) -> bool:
        return spec.change.endpoints is not None and get_predictor_groups(self.model, name) is not None

    def _includes_null(self, effect: ContrastEffect) -> bool:
        return effect.low < (1 if self.outcome.base else 0) < effect.high

    def _format_subject(self, name: str, spec: ContrastSpec) -> str:
        change, label = spec.change, self.get_label(name)
        if change.endpoints is not None:
            rule_text = _ENDPOINT_RULE_TEXT.get(spec.endpoint_rule, "")
            first, last = (
                (self._format_value(name, value) for value in change.endpoints) if rule_text else change.endpoint_labels
            )
            return f"a change in {label} from {first} to {last}{rule_text}"
        if change.label.startswith("x"):
            phrases = {2: f"a doubling of {label}", 0.5: f"a halving of {label}"}
            subject = phrases.get(
                change.multiplier, f"a change in {label} by a factor of {format_decimal(change.multiplier)}"
            )
        else:
            subject = f"{'an increase' if change.label[0] == '+' else 'a decrease'} of {change.label[1:]} in {label}"
        values = spec.straight_range or spec.endpoints
        step = abs(values[1] - values[0]) if isinstance(values[0], float) and isinstance(values[1], float) else math.inf
        start, end = (self._format_value(name, value, math.inf if spec.straight_range else step) for value in values)
        if spec.straight_range:
            return f"between {start} and {end}, {subject}"
        return f"{subject}, from its median of {start} to {end}," if spec.endpoint_rule == "median" else subject

    def _build_sentence(self, spec: ContrastSpec | None, claim: str, condition: str = "") -> str:
        """Return `claim` as a sentence, preceded by `condition` and the moderator values of `spec`."""
        moderator_values, averaged = (spec.moderator_values, spec.averaged_over) if spec else ({}, ())
        means = [name for name, value in moderator_values.items() if self._is_mean(name, value)]
        clauses = []
        if len(means) > MAX_NAMED_VARIABLES:
            moderator_values = {name: value for name, value in moderator_values.items() if name not in means}
            clauses.append(
                f"with the {'other ' if moderator_values else ''}variables that it depends on at their means"
            )
        if moderator_values:
            clauses.insert(0, f"where {self.format_conditions(moderator_values)}")
        if averaged:
            clauses.append(f"on average over {self.format_names(averaged)}")
        text = ", ".join(filter(None, [condition, *clauses, claim]))
        return text[0].upper() + text[1:]

    def _write_caveats(self, summary: PredictorEffects, effects: Sequence[ContrastEffect]) -> list[str]:
        """Return the sentences that follow related `effects`, each once."""
        effects = [effect for effect in effects if math.isfinite(effect.estimate) and not _is_infinite(effect)]
        if not effects:
            return []
        cases = self._format_cases(summary.name, effects) if len(effects) > 1 else [""]
        sentences, averages = [], []
        for effect, case in zip(effects, cases, strict=True):
            if average := self._format_average(effect):
                averages.append(f"{average[0]} {case}".rstrip() + average[1])
            subject = f"The figure {case}" if case else "This"
            sentences += [f"{subject} {clause}." for clause in self._list_limitations(summary, effect)]
            if effect.extrema and effect.spec.endpoint_rule != "segment":
                extrema = self._format_extrema(summary.name, effect.extrema)
                sentences.append(f"On the way the fitted curve turns{f' {case}'.rstrip()}: it has {extrema}.")
        if averages and not is_binomial(self.model):
            response = apply_labels(self.outcome.scale.variable, self.labels)
            sentence = f"The ordinary mean of {response}, which gives large values more weight, does not agree"
            if all(effect.average is None or (effect.average[0] > 0) == (effect.estimate > 1) for effect in effects):
                sentence += " on whether this is clear"
            sentences.insert(0, f"{sentence}: averaged over all cases, it is {_join_items(averages)}.")
        elif averages:
            noun = "probability" if self.model.response_model.is_discrete else "proportion"
            sentences.insert(0, f"Averaged over all cases, the {noun} is {_join_items(averages)}.")
        return sentences

    def _format_average(self, effect: ContrastEffect) -> tuple[str, str] | None:
        """Format the average change: a probability's unless it is the effect, and a mean's only if it disagrees."""
        if effect.average is None or not math.isfinite(effect.average[0]):
            return None
        estimate, low, high = effect.average
        if is_binomial(self.model):
            is_repeated = math.isclose(estimate, effect.estimate, rel_tol=1e-6)
            return None if is_repeated else self._format_percentage_points(estimate, low, high)
        if not low < high or (low > 0, high < 0) == (effect.low > 1, effect.high < 1):
            return None
        return format_difference(estimate, low, high, "", self.level, "")

    def _list_limitations(self, summary: PredictorEffects, effect: ContrastEffect) -> list[str]:
        """Return predicates on excluded groups, a missing interval and extrapolation."""
        clauses = []
        if effect.spec.excluded_groups:
            (other,) = effect.spec.averaged_over
            excluded = format_list(
                [self._format_condition(other, value) for value in effect.spec.excluded_groups], MAX_NAMED_VARIABLES
            )
            clauses.append(f"leaves out {excluded}, where the data do not determine it")
        if math.isnan(effect.low):
            clauses.append("has no interval, so it could be chance")
        for name, (low, high) in effect.extrapolations.items():
            quartiles = summarise_predictors(self.model)[name].quartiles
            range_text = f"{self.get_label(name)}, {self._format_value(name, low)} to {self._format_value(name, high)}"
            if low > high:
                clauses.append(f"is an extrapolation, since the groups do not overlap in {self.get_label(name)}")
            elif effect.spec.range_fraction is not None and name == summary.name:
                clauses.append(f"is more than the whole fitted range of {range_text}")
            elif (low, high) == (quartiles[0], quartiles[-1]):
                clauses.append(f"goes beyond the fitted range of {range_text}")
            else:
                clauses.append(f"is an extrapolation, beyond the range that such rows have of {range_text}")
        if effect.has_high_leverage and not effect.extrapolations:
            clauses.append("is an extrapolation, since the data have no two rows like these")
        return clauses

    def _format_extrema(self, name: str, extrema: Sequence[CurveExtremum]) -> str:
        prototype, phrases = self.model.design.inputs[name], []
        for extremum in extrema if len(extrema) <= MAX_EXTREMA else extrema[:2]:
            kind = "minimum" if extremum.is_minimum == self.outcome.scale.is_increasing else "maximum"
            phrases.append(
                f"a {kind} near {self.get_label(name)} = {format_predictor_value(prototype, extremum.location)}"
            )
        return format_conjunction(phrases) + (
            f", and then {len(extrema) - 2} more turns" if len(extrema) > MAX_EXTREMA else ""
        )

    def _format_estimate(self, estimate: float, low: float, high: float, remark: str = "") -> tuple[str, str]:
        """Return a phrase for `estimate`, and its parenthesised interval."""
        outcome = self.outcome
        if outcome.base is not None:
            return format_ratio(estimate, low, high, outcome.ratio_name, self.level, remark)
        if outcome.summary == "probability of":
            return self._format_percentage_points(estimate, low, high, remark)
        return format_difference(estimate, low, high, outcome.unit, self.level, remark)

    def _format_percentage_points(self, estimate: float, low: float, high: float, remark: str = "") -> tuple[str, str]:
        """Format a difference in probability, with its Wald interval clipped to [-1, 1]."""
        bounds = 100 * max(low, -1), 100 * min(high, 1)
        return format_difference(100 * estimate, *bounds, " percentage points", self.level, remark)

    @property
    def _quantity(self) -> str:
        subject = apply_labels(self.outcome.subject, self.labels)
        is_wrapped = subject.startswith("I(") and subject.endswith(")") and subject.count("(") == 1
        return (
            f"{self.outcome.summary} "
            f"{f'of {subject[2:-1]}' if is_wrapped and self.outcome.summary == 'mean' else subject}"
        )

    @property
    def _article(self) -> str:
        return "a " if self._copula == "is" else ""

    @property
    def _copula(self) -> str:
        return "are" if self.outcome.summary == "odds of" else "is"

    def get_label(self, name: str) -> str:
        return self.labels.get(name, name)

    def format_names(self, names: Sequence[str]) -> str:
        return (
            format_conjunction([self.get_label(name) for name in names])
            if len(names) <= MAX_NAMED_VARIABLES
            else "the other variables"
        )

    def _format_condition(self, name: str, value: CellValue) -> str:
        """Return "g = a". A group of several values is named by its interval, or by the term that defines it."""
        design, column = self.model.design, get_grouped_predictors(self.model).get(name)
        prototype, label = design.inputs[name], self._format_value(name, value)
        if column is None or value not in column.values:
            return f"{self.get_label(name)} = {label}"
        if not isinstance(prototype, Days) and column.labels == tuple(
            format_predictor_value(prototype, group_value) for group_value in column.values
        ):
            return f"{self.get_label(name)} = {label}"
        if not isinstance(value, str) and label.startswith(("(", "[")):
            return f"{self.get_label(name)} in {label}"
        terms = [
            variable.label
            for variable in design.variables
            if (variable.expr,) == list_grouping_expressions(design, name)
        ]
        if not terms:
            return f"{self.get_label(name)} = {format_predictor_value(prototype, value)}"
        if label in ("TRUE", "FALSE"):
            return self._format_logical(parse_expression(terms[0]), label == "TRUE")
        return f"{apply_labels(terms[0], self.labels)} = {label}"

    def _format_logical(self, node: Node, is_true: bool) -> str:
        """Return the condition `node` or its negation, such as "x <= 3" where I(x > 3) is false."""
        match node:
            case Call("I", (inner,)) | Parens(inner):
                return self._format_logical(inner, is_true)
            case Chain((left, right), (operator,)) if operator in _COMPARISONS:
                other = (
                    right.value if isinstance(right, String) else apply_labels(deparse_expression(right), self.labels)
                )
                true_text, false_text = _COMPARISONS[operator]
                return (
                    f"{apply_labels(deparse_expression(left), self.labels)} {true_text if is_true else false_text} "
                    f"{other}"
                )
        text = apply_labels(deparse_expression(node), self.labels)
        return text if is_true else f"not ({text})"

    def _is_mean(self, name: str, value: CellValue) -> bool:
        return any(column.name == name and column.mean == value for column in get_available_moments(self.model).columns)

    def _format_value(self, name: str, value: CellValue, max_width: float = math.inf) -> str:
        """Return `value` rounded to suit the predictor's interquartile range, or `max_width` if that is smaller."""
        prototype, quartiles = self.model.design.inputs[name], summarise_predictors(self.model)[name].quartiles
        if not (isinstance(value, float) and quartiles and math.isfinite(value)) or (name, value) in self.exact_values:
            return format_group_label(prototype, get_grouped_predictors(self.model).get(name), value)
        width = min(quartiles[3] - quartiles[1] or quartiles[4] - quartiles[0], max_width)
        if self._is_mean(name, value):
            rounded = (
                float(round(value)) if isinstance(prototype, Days) and width > 10 else round_to_range(value, width)
            )
            return f"{format_predictor_value(prototype, rounded)} (its mean)"
        is_short = isinstance(prototype, Days) or value == round_significant(value, _SHORT_DIGITS) or value % 1 == 0
        return format_predictor_value(
            prototype, value if is_short else round_to_range(value, width) or round_significant(value, 1)
        )


def _group_effects(effects: Sequence[ContrastEffect]) -> list[list[ContrastEffect]]:
    """Return the finite `effects` grouped by their moderator values or, if alone at those, by their change."""

    def get_setting(spec: ContrastSpec) -> object:
        return tuple(spec.moderator_values.items()), spec.averaged_over, spec.straight_range

    counts = Counter(get_setting(effect.spec) for effect in effects)
    groups: dict[object, list[ContrastEffect]] = {}
    for index, effect in enumerate(effects):
        spec = effect.spec
        key: object = index
        if math.isfinite(effect.estimate) and not _is_infinite(effect) and not math.isinf(effect.high - effect.low):
            if counts[get_setting(spec)] > 1 and spec.change.endpoints:
                key = get_setting(spec)
            elif not (spec.is_overall or spec.straight_range):
                key = spec.change, spec.endpoints, spec.averaged_over
        groups.setdefault(key, []).append(effect)
    return list(groups.values())


def _is_infinite(effect: ContrastEffect) -> bool:
    """Return whether the estimate is infinite on the model scale, which a ratio shows as zero with no interval."""
    return math.isinf(effect.estimate) or (effect.estimate == 0 and math.isnan(effect.low))


def _choose_comparative(size: str) -> str:
    return "as" if size.endswith(("high", "same")) else "than"


def _join_items(items: Sequence[str]) -> str:
    """Return `items`, which may contain commas, as "a and b" or "a; b; and c"."""
    return " and ".join(items) if len(items) < 3 else f"{'; '.join(items[:-1])}; and {items[-1]}"


def _format_test_clause(test: ShapeTest, verb: str) -> str:
    if math.isnan(test.p_value):
        return f", though these data cannot test whether it {verb}"
    strength = "and the data show" if test.p_value < ALPHA / 5 else "and the data suggest"
    finding = strength if test.p_value < ALPHA else "but the data give no clear evidence"
    return f", {finding} that it {verb} ({format_p_clause(test.p_value)})"
