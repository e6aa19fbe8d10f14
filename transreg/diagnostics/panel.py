"""Checks of grouped rows: dependence within groups, and staggered adoption."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Codes, Floats
from transreg.covariance.clusters import learn_clusters
from transreg.diagnostics.residual_statistics import (
    CheckedPredictor,
    CheckStatistic,
    build_influence_evaluator,
    compute_lag_test,
)
from transreg.linalg.distributions import compute_chi_squared_p_value
from transreg.matrix.model_frame import ModelFrame
from transreg.models.model import FittedModel

MIN_CLUSTERS = 8

_MAX_TESTED_COEFFICIENTS = 10  # bounds the memory, which is this times the number of levels


class GroupingFactor(NamedTuple):
    """An absorbed factor, or a factor term in no interaction, which is then the design variable `variable_index`."""

    label: str
    level_count: int
    get_codes: Callable[[ModelFrame], Codes]
    variable_index: int | None = None

    @property
    def group_expression(self) -> str:
        """`label` without a call of factor(), which a grouping does not need."""
        match = re.fullmatch(r"(?:as\.)?factor\(([\w.]+)\)", self.label)
        return match[1] if match else self.label


class GroupDependence(NamedTuple):
    """The test of dependence within the levels of `factor`. `is_contiguous` is true if the rows are sorted by it."""

    factor: GroupingFactor
    test: CheckStatistic
    is_contiguous: bool


def list_grouping_factors(model: FittedModel) -> list[GroupingFactor]:
    """Return the factors that may be the units or periods of a panel."""
    design = model.design
    interacted = {index for term in design.terms.terms if len(term) > 1 for index in term}
    absorbed = (
        GroupingFactor(factor.label, len(factor.grouping), _build_code_getter("groups", index))
        for index, factor in enumerate(design.absorbed)
    )
    terms = (
        GroupingFactor(variable.label, len(variable.levels), _build_code_getter("values", index), index)
        for index, variable in enumerate(design.variables)
        if variable.is_factor and index not in interacted
    )
    return [*absorbed, *terms]


def compute_group_dependence(model: FittedModel) -> list[GroupDependence]:
    """Test each factor with many levels for dependence within them, in one pass.

    The effect size is the largest design effect of another term's coefficient: its clustered variance divided by its
    HC2 variance. For independent rows that ratio is about chi-squared / df, with Satterthwaite's (1946) df.
    """
    coefficients, tested = model.estimate_coefficients(model.get_default_covariance()), []
    factors = [
        factor for factor in list_grouping_factors(model) if MIN_CLUSTERS <= factor.level_count < model.counts.positive
    ]
    for factor in factors:
        blocks = [block for block in model.design.non_intercept_blocks if factor.variable_index not in block.variables]
        columns = [j for block in blocks for j in block.columns if np.isfinite(coefficients.value[j])]
        if columns:
            tested.append((factor, coefficients.jacobian[:, columns[:_MAX_TESTED_COEFFICIENTS]].T))
    if not tested:
        return []
    evaluator = build_influence_evaluator(model)

    def sum_frame(frame: ModelFrame) -> list[Floats]:
        """Return, by level, the sums of each score and of its squared HC2 form, and the count of adjacent pairs."""
        chunks: list[list[Floats]] = [[] for _ in tested]
        for _, q, influence in evaluator.iter_scores(frame):
            for factor_chunks, (_, directions) in zip(chunks, tested, strict=True):
                scores = np.nan_to_num(directions @ q * influence.residual)
                factor_chunks.append(np.vstack([scores, np.nan_to_num(scores**2 / influence.one_minus_hat)]))
        sums = []
        for factor_chunks, (factor, directions) in zip(chunks, tested, strict=True):
            codes = factor.get_codes(frame)
            values = np.hstack([np.zeros((2 * len(directions), 0)), *factor_chunks])
            level_changes = np.diff(codes, prepend=codes[:1]) != 0
            sums.append(np.array([np.bincount(codes, row, factor.level_count) for row in (*values, level_changes)]))
        return sums

    totals = model.get_fitting_data().reduce(sum_frame, lambda a, b: list(map(operator.add, a, b, strict=True)))
    results = []
    for (factor, _), total in zip(tested, totals, strict=True):
        scores, variances = np.split(total[:-1], 2)
        with np.errstate(all="ignore"):
            ratios = np.nan_to_num((scores**2).sum(axis=1) / variances.sum(axis=1))
            df = np.nan_to_num(variances.sum(axis=1) ** 2 / (variances**2).sum(axis=1), nan=1)
        p_values = np.array([compute_chi_squared_p_value(ratio * k, k) for ratio, k in zip(ratios, df, strict=True)])
        j = int(p_values.argmin())
        test = CheckStatistic(float(ratios[j] * df[j]), float(p_values[j]), float(ratios[j]))
        is_contiguous = bool(total[-1].sum() < factor.level_count)
        results.append(GroupDependence(factor, test.adjust_bonferroni(len(ratios) * len(tested)), is_contiguous))
    return results


def compute_between_cluster_test(model: FittedModel) -> CheckStatistic | None:
    """Return the test of the part of the lag-1 autocorrelation that is between rows of different clusters."""
    evaluator = build_influence_evaluator(model)
    clustering, rows = learn_clusters(model, model.spec.cluster, model.get_fitting_data().source)

    def sum_frame(frame: ModelFrame) -> Floats:
        if not frame.size:
            return np.zeros(3)
        z = np.nan_to_num(evaluator(frame).standardised)
        keys = np.array(clustering.compute_keys(frame, z != 0)[0])
        products = (z[1:] * z[:-1])[(keys[:, 1:] != keys[:, :-1]).all(axis=0)]
        return np.array([products.sum(), products @ products, z @ z])

    return compute_lag_test(*rows.reduce(sum_frame, operator.add))


def is_nested_in_clusters(model: FittedModel, factor: GroupingFactor) -> bool:
    """Return whether, in some dimension of the model's clusters, each level of `factor` lies in one cluster."""
    clustering, rows = learn_clusters(model, model.spec.cluster, model.get_fitting_data().source)

    def find_key_ranges(frame: ModelFrame) -> list[Any]:
        """Return each level's largest key, and the complement of its smallest, in each dimension."""
        has_weight = np.ones(frame.size, bool) if frame.weights is None else frame.weights > 0
        keys, codes = clustering.compute_keys(frame, has_weight)[0], factor.get_codes(frame)[has_weight]
        maxima = np.zeros((len(keys), 2, factor.level_count), np.uint64)
        for dimension_maxima, dimension_keys in zip(maxima, keys, strict=True):
            np.maximum.at(dimension_maxima[0], codes, dimension_keys[has_weight])
            np.maximum.at(dimension_maxima[1], codes, ~dimension_keys[has_weight])
        return list(maxima)

    return any((largest <= ~complement).all() for largest, complement in rows.reduce(find_key_ranges, _merge_maxima))


def count_adoption_dates(model: FittedModel, treatment: CheckedPredictor, low: float, high: float) -> int:
    """Return the number of periods in which units switch `treatment` from `low` to `high` for good, or else 0.

    Units and periods are any two grouping factors. With two or more dates, the two-way fixed-effects estimate uses
    treated units as controls (Goodman-Bacon 2021).
    """
    factors = [factor for factor in list_grouping_factors(model) if factor.level_count > 2]
    pairs = list(permutations(factors, 2))
    if not pairs:
        return 0
    indices = {factor: np.arange(factor.level_count, dtype=float) for factor in factors}
    if date_count := _count_switch_times(model, treatment, low, high, pairs, indices):
        return date_count

    def count_rows(frame: ModelFrame) -> list[Floats]:
        weights = treatment.evaluate_values(frame) == high, np.ones(frame.size)
        return [np.array([np.bincount(f.get_codes(frame), w, f.level_count) for w in weights]) for f in factors]

    # Periods such as month names do not sort by time, but the share of treated rows rises with it.
    counts = model.get_fitting_data().reduce(count_rows, lambda a, b: list(map(operator.add, a, b, strict=True)))
    shares = {factor: treated / np.maximum(total, 1) for factor, (treated, total) in zip(factors, counts, strict=True)}
    pairs = [(unit, period) for unit, period in pairs if unit.level_count >= max(period.level_count, MIN_CLUSTERS)]
    return _count_switch_times(model, treatment, low, high, pairs, shares) if pairs else 0


def _count_switch_times(
    model: FittedModel,
    treatment: CheckedPredictor,
    low: float,
    high: float,
    pairs: Sequence[tuple[GroupingFactor, GroupingFactor]],
    times: Mapping[GroupingFactor, Floats],
) -> int:
    """Return the most adoption dates among the (unit, period) `pairs`, given the `times` of each factor's levels."""

    def summarise_frame(frame: ModelFrame) -> list[Floats]:
        """Return, for each pair and unit, the last untreated period and the negative of the first treated one."""
        values, extremes = treatment.evaluate_values(frame), []
        for unit, period in pairs:
            units, periods = unit.get_codes(frame), times[period][period.get_codes(frame)]
            latest = np.full((2, unit.level_count), -np.inf)
            np.maximum.at(latest[0], units[values != high], periods[values != high])
            np.maximum.at(latest[1], units[values != low], -periods[values != low])
            extremes.append(latest)
        return extremes

    counts = [0]
    for last_untreated, negated in model.get_fitting_data().reduce(summarise_frame, _merge_maxima):
        if (last_untreated < -negated).all():  # a third value counts as both, and so fails this
            switches = np.isfinite(last_untreated) & np.isfinite(negated)
            # In an unbalanced panel, first treated periods may differ although one date fits every unit.
            has_one_date = last_untreated[switches].max(initial=-1) < (-negated[switches]).min(initial=np.inf)
            counts.append(0 if has_one_date else len(np.unique(negated[switches])))
    return max(counts)


def _merge_maxima(first: Sequence[Floats], second: Sequence[Floats]) -> list[Floats]:
    return list(map(np.maximum, first, second, strict=True))


def _build_code_getter(attribute: str, index: int) -> Callable[[ModelFrame], Any]:
    return lambda frame: getattr(frame, attribute)[index]
