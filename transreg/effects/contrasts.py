"""Contrasts among means, with multiplicity-adjusted tests and intervals."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from transreg.columns import Floats
from transreg.effects import multiplicity
from transreg.effects.means import Means, build_estimate_table
from transreg.effects.result_frames import build_result_frame
from transreg.errors import TransregError, check_choice, format_count, format_list, strip_hint, suggest_name
from transreg.linalg.distributions import check_level, compute_t_critical_value
from transreg.models.estimate import Estimate, concatenate_estimates
from transreg.printing import DocumentBlock, Table
from transreg.printing.labels import Labels, apply_labels
from transreg.public import public
from transreg.reference_grid.grid import as_scalar, build_difference_matrix, check_grid_size
from transreg.reference_grid.value_formatting import format_decimal
from transreg.transforms.expression import as_label
from transreg.transforms.text import parse_number

_DEFAULT_ADJUSTMENTS = {
    "pairwise": "tukey",
    "trt.vs.ctrl": "dunnett",
    "consec": "dunnett",
    "poly": "none",
    "eff": "fdr",
}
_ADJUSTMENT_DESCRIPTIONS = {
    "tukey": "Tukey's method",
    "dunnett": "Dunnett's method (the multivariate t)",
    "holm": "Holm's method (Bonferroni's for the intervals)",
    "fdr": "Benjamini and Hochberg's method (Bonferroni's for the intervals)",
    "bonferroni": "Bonferroni's method",
    "sidak": "Sidak's method",
    "none": "",
}
_DEGREE_LABELS = ("linear", "quadratic", "cubic", "quartic", "degree 5", "degree 6")
_ZERO_SUM_TOLERANCE = 1e-9  # relative rounding error in contrast weights that sum to zero


@dataclass(frozen=True, repr=False, eq=False)
class Estimates(Table):
    """A frame of estimates, under a title and over notes that say how they were made.

    `estimate` has the same rows as `frame`, and is on the log scale if `is_ratio`. `response` names the response.
    """

    title: str
    frame: pd.DataFrame
    estimate: Estimate
    level: float
    notes: tuple[str, ...] = ()
    is_ratio: bool = False
    response: str = ""

    def format_keys(self, labels: Labels) -> pd.DataFrame:
        """Return the text of each row's `effect`, such as "a - b" or "x: +1", and of its `by` `group` or ""."""
        keys = self.frame.iloc[:, : list(self.frame).index("estimate")].map(_format_level)
        if keys.columns.empty:
            effects, group_keys = list(map(str, keys.index)), keys
        elif keys.columns[0] == "contrast":
            effects, group_keys = list(keys["contrast"]), keys.iloc[:, 1:]
        else:
            effects = [f"{labels.get(name, name)}: {change}" for name, change in keys.iloc[:, :2].to_numpy()]
            group_keys = keys.iloc[:, 2:]
        groups = [
            ", ".join(
                f"{labels.get(name, name)} = {value}" for name, value in zip(group_keys.columns, row, strict=True)
            )
            for row in group_keys.to_numpy()
        ]
        return pd.DataFrame({"effect": effects, "group": groups})

    def format_title(self, labels: Labels) -> str:
        """Return the title with `labels` applied to the response only, since a column may be named like its words."""
        start, response, end = self.title.rpartition(self.response) if self.response else (self.title, "", "")
        return start + apply_labels(response, labels) + end

    def list_reader_notes(self) -> list[str]:
        """Return the notes without their programming hints."""
        return list(map(strip_hint, self.notes))

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()

    def build_blocks(self) -> Sequence[DocumentBlock]:
        return build_estimate_table(self.title, self.frame, self.estimate, self.notes, self.level).build_blocks()


class _ContrastFamily(NamedTuple):
    """`weights` is a sparse matrix of shape (contrasts, means)."""

    labels: list[str]
    weights: Any


@public
def pairs(
    means: Means, adjust: str | None = "tukey", *, reverse: bool = False, level: float | None = None
) -> Estimates:
    """Return each mean minus each later one within each `by` group, or with `reverse` minus each earlier one.

    >>> from transreg import datasets, emmeans, lm
    >>> m = lm("breaks ~ wool + tension", datasets.load("warpbreaks"))
    >>> pairs(emmeans(m, "tension")).to_frame()[["contrast", "estimate", "p_value"]].round(3)
      contrast  estimate  p_value
    0    L - M    10.000    0.034
    1    L - H    14.722    0.001
    2    M - H     4.722    0.447
    """
    check_choice("reverse", reverse, (False, True))
    return contrast(means, "revpairwise" if reverse else "pairwise", adjust, level=level)


@public
@np.errstate(all="ignore")
def contrast(
    means: Means,
    method: str | Mapping[str, object] = "pairwise",
    adjust: str | None = None,
    *,
    ref: object = None,
    interaction: bool = False,
    level: float | None = None,
) -> Estimates:
    """A family of contrasts among the means in each `by` group.

    `method` is "pairwise", "trt.vs.ctrl" (against the first level, or `ref`), "consec", "poly", "eff" (each mean minus
    their average), or a dict from names to weights. `adjust` is "tukey", "dunnett", "holm", "fdr", "bonferroni",
    "sidak" or "none". `interaction=True` applies `method` to each variable in turn, which gives contrasts of contrasts.
    Means of a log or logit that are on the original scale give ratios.

    >>> from transreg import datasets, emmeans, lm
    >>> means = emmeans(lm("breaks ~ wool + tension", datasets.load("warpbreaks")), "tension")
    >>> contrast(means, {"L - others": [1, -0.5, -0.5]}).to_frame().iloc[:, :3].round(2)
         contrast  estimate  std_error
    0  L - others     12.36       3.35
    """
    if not isinstance(means, Means):
        raise TransregError(f'this compares means, as in pairs(emmeans(m, "g")), but was given {type(means).__name__}.')
    check_level(level := means.level if level is None else level)
    check_choice("adjust", adjust, (None, *_ADJUSTMENT_DESCRIPTIONS))
    if not isinstance(method, Mapping):
        check_choice("method", method, (*_DEFAULT_ADJUSTMENTS, "revpairwise"))
    kind = method.removeprefix("rev") if isinstance(method, str) else ""
    if ref is not None and kind != "trt.vs.ctrl":
        raise TransregError('ref names the control level, so it needs method="trt.vs.ctrl".')
    check_choice("interaction", interaction, (False, True))
    if interaction and (not kind or ref is not None or len(means.variables) < 2):
        raise TransregError(
            'interaction=True needs a named method, no ref, and means of two or more variables, as in emmeans(m, ["a", '
            '"b"]).'
        )
    adjust = adjust or ("none" if interaction else _DEFAULT_ADJUSTMENTS.get(kind, "none"))
    if adjust == "tukey" and (kind != "pairwise" or interaction):  # the studentized range applies only to all pairs
        adjust = "sidak"

    codes = means.keys.groupby(list(means.by), sort=False, dropna=False).ngroup() if means.by else [0] * len(means.keys)
    groups = list(pd.Series(codes).groupby(codes).indices.values())
    levels = means.keys.iloc[groups[0]][list(means.variables)]
    log_slope, ratio_title = means.description.log_slope if means.transformed else 0.0, means.description.ratio_title
    separator = " / " if log_slope else " - "
    if interaction:
        families = (_build_family(means, method, levels[[name]].drop_duplicates(), None, separator) for name in levels)
        family = reduce(partial(_cross_families, len(means.estimate.jacobian)), families)
    else:
        family = _build_family(means, method, levels, ref, separator)
    if np.abs(family.weights.sum(axis=1)).max() > _ZERO_SUM_TOLERANCE * np.abs(family.weights).max():
        log_slope = 0
    check_grid_size(len(means.estimate.jacobian), len(family.labels) * len(groups))
    estimates = [means.estimate[rows].combine_linearly(family.weights) for rows in groups]
    tests = [_adjust_for_multiplicity(group_estimate, family.weights, adjust, level) for group_estimate in estimates]
    estimate, (p_values, multipliers) = concatenate_estimates(estimates), np.hstack(tests)

    value, std_error = estimate.estimate, estimate.std_error
    bounds, notes = value + np.array([[-1], [1]]) * multipliers * std_error, list(means.notes)
    if means.comparer is not None and (indices := _list_differenced_indices(family.weights)):
        adjust_tests = partial(_adjust_for_multiplicity, weights=family.weights, adjust=adjust, level=level)
        link_p_values, bounds = means.comparer.compare_scenarios(indices, adjust_tests)
        p_values = np.where(np.isnan(link_p_values), p_values, link_p_values)
        notes.append("Intervals are those of avg_comparisons, and p-values test the difference on the link scale.")
    elif means.are_probabilities:
        weights = sparse.csr_array(family.weights)
        extremes = (np.tile(part.sum(axis=1), len(groups)) for part in (weights.minimum(0), weights.maximum(0)))
        bounds = np.clip(bounds, *extremes)
    title = f"Contrasts of {means.response}"
    if log_slope:
        value, bounds = np.exp(log_slope * value), np.sort(np.exp(log_slope * bounds), axis=0)
        std_error, title = std_error * value * abs(log_slope), ratio_title
        notes.append("Each test is of a ratio of 1, on the log scale.")
    elif means.transformed:
        title = f"Contrasts of {means.description.model_scale_label}"
        notes.append(f"These are on the model's scale. For differences in {means.response}, use avg_predictions().")
    if kind == "poly":
        notes.append("The polynomials take the levels as equally spaced.")
    if len(family.labels) > 1:
        description = (
            f"adjusted by {_ADJUSTMENT_DESCRIPTIONS[adjust]}" if adjust != "none" else "not adjusted for their number"
        )
        scope = ", within each group" if len(groups) > 1 else ""
        notes.append(f"P-values and intervals are {description}{scope}.")
    sign = -1 if log_slope < 0 else 1
    numbers = {
        "estimate": value,
        "std_error": std_error,
        "df": estimate.df_column,
        "statistic": sign * estimate.statistic,
    }
    numbers |= {"p_value": p_values, "conf_low": bounds[0], "conf_high": bounds[1]}
    keys = means.keys[list(means.by)].iloc[np.repeat([rows[0] for rows in groups], len(family.labels))]
    labels = pd.DataFrame({"contrast": family.labels * len(groups)})
    frame = build_result_frame(keys, numbers, leading=labels)
    return Estimates(title, frame, estimate, level, tuple(notes), bool(log_slope), means.description.variable)


def _list_differenced_indices(weights: Any) -> list[tuple[int, int]]:
    """Return the (subtracted, added) means of each row of `weights`, or [] unless all are differences of two means."""
    rows = sparse.csr_array(weights)
    if (np.diff(rows.indptr) != 2).any() or (np.sort(rows.data.reshape(-1, 2)) != (-1, 1)).any():
        return []
    return list(zip(rows.indices[rows.data < 0].tolist(), rows.indices[rows.data > 0].tolist(), strict=True))


def _adjust_for_multiplicity(estimate: Estimate, weights: Any, adjust: str, level: float) -> Floats:
    """Return p-values and critical values, of shape (2, contrasts), adjusted for the testable contrasts."""
    testable = np.flatnonzero(np.isfinite(estimate.statistic) & np.isfinite(estimate.p_value))
    p_values, tested = estimate.p_value.copy(), estimate[testable]
    multipliers = compute_t_critical_value(level, estimate.df_column)
    if adjust == "none" or len(testable) < 2:
        return np.array([p_values, multipliers])
    build_tail: Callable[[float], multiplicity.TailFunction]
    if adjust == "tukey":
        build_tail = partial(multiplicity.build_tukey_tail, len(np.unique(weights[testable].indices)))
    elif adjust == "dunnett":
        correlation = tested.compute_vcov() / np.outer(tested.std_error, tested.std_error)
        build_tail = partial(multiplicity.build_dunnett_tail, correlation)
    else:
        build_count_tail = multiplicity.build_sidak_tail if adjust == "sidak" else multiplicity.build_bonferroni_tail
        build_tail = partial(build_count_tail, len(testable))
    # The multivariate t has one df. The tails of Bonferroni and Sidak give the same result at any df.
    df = estimate.df_column[testable]
    nodes = multiplicity.select_df_nodes(df) if adjust == "tukey" else np.median(df, keepdims=True)
    p_values[testable], multipliers[testable] = multiplicity.adjust_tests(
        build_tail, nodes, tested.statistic, df, level
    )
    if adjust == "holm":
        p_values[testable] = multiplicity.adjust_holm(tested.p_value)
    elif adjust == "fdr":
        p_values[testable] = multiplicity.adjust_false_discovery_rate(tested.p_value)
    return np.array([p_values, multipliers])


def _cross_families(parameter_count: int, first: _ContrastFamily, second: _ContrastFamily) -> _ContrastFamily:
    """Return each contrast of `first` contrasted by each of `second`. As in the means, `first` varies fastest."""
    check_grid_size(parameter_count, len(first.labels) * len(second.labels))
    labels = [f"{inner} : {outer}" for outer in second.labels for inner in first.labels]
    return _ContrastFamily(labels, sparse.csr_array(sparse.kron(second.weights, first.weights)))


def _build_family(
    means: Means, method: str | Mapping[str, object], levels: pd.DataFrame, ref: object, separator: str
) -> _ContrastFamily:
    count = len(levels)
    label_rows = [[_format_level(value) for value in row] for row in levels.itertuples(index=False)] or [[]]
    level_labels = [" ".join(row) for row in label_rows]
    if isinstance(method, Mapping):
        if not method:
            raise TransregError('method has no contrasts. Give some, as in {"b - a": [-1, 1]}.')
        rows = [_parse_weights(str(name), weights, level_labels) for name, weights in method.items()]
        return _ContrastFamily(list(map(str, method)), sparse.csr_array(np.array(rows)))
    if count < 2:
        raise TransregError(
            'there is only one mean to compare. Name a factor, or give several values, as at={"x": [1, 2]}.'
        )
    if method == "poly":
        if levels.shape[1] > 1:
            raise TransregError("polynomial contrasts are of one variable. Move the others to by=.")
        weights = _build_polynomial_contrasts(count)
        return _ContrastFamily(list(_DEGREE_LABELS[: len(weights)]), sparse.csr_array(weights))
    # As in emmeans, a level that is a number is written after its variable's name.
    is_numeric = [
        all(math.isfinite(parse_number(label)) for label in column) for column in zip(*label_rows, strict=True)
    ]
    prefixes = [str(name) if numeric else "" for name, numeric in zip(levels, is_numeric, strict=True)]
    names = [" ".join(prefix + label for prefix, label in zip(prefixes, row, strict=True)) for row in label_rows]
    if method == "eff":
        check_grid_size(count, count)
        return _ContrastFamily([f"{name} effect" for name in names], sparse.csr_array(np.eye(count) - 1 / count))
    if method == "consec":
        first, second = np.arange(1, count), np.arange(count - 1)
    elif method == "trt.vs.ctrl":
        control = 0 if ref is None else _find_level_index(ref, level_labels)
        first, second = np.delete(np.arange(count), control), np.full(count - 1, control)
    else:
        check_grid_size(len(means.estimate.jacobian), math.comb(count, 2))
        first, second = np.triu_indices(count, 1) if method == "pairwise" else np.tril_indices(count, -1)
    labels = [f"{names[a]}{separator}{names[b]}" for a, b in zip(first.tolist(), second.tolist(), strict=True)]
    return _ContrastFamily(labels, build_difference_matrix(first, second, count))


def _format_level(value: object) -> str:
    scalar = as_scalar(value)
    return (
        format_decimal(scalar)
        if isinstance(scalar, float)
        else as_label(scalar)
        if isinstance(scalar, bool)
        else str(value)
    )


def _find_level_index(level: object, levels: list[str]) -> int:
    if (label := _format_level(level)) not in levels:
        raise TransregError(
            f"there is no level {label}.{suggest_name(label, levels)} The levels are {format_list(levels)}."
        )
    return levels.index(label)


def _parse_weights(name: str, argument: Any, levels: list[str]) -> Floats:
    """Parse `argument`: a weight for each of `levels` in order, or a dict from some levels to weights."""
    if isinstance(argument, Mapping):
        weights_by_index = {_find_level_index(level, levels): weight for level, weight in argument.items()}
        argument = [weights_by_index.get(k, 0) for k in range(len(levels))]
    try:
        weights = np.array(argument, float)
    except TypeError, ValueError:
        weights = np.zeros(0)
    if weights.shape != (len(levels),) or not np.isfinite(weights).all() or not weights.any():
        raise TransregError(
            f"the contrast {name} needs {format_count(len(levels), 'number')}, not all zero, for {format_list(levels)}."
        )
    return weights


def _build_polynomial_contrasts(count: int) -> Floats:
    """Return the discrete Chebyshev polynomials on `count` equally spaced points, scaled to coprime integers.

    They follow P[n+1] = x P[n] - beta P[n-1], with beta = n^2 (count^2 - n^2) / (4 (4 n^2 - 1)).
    """
    x = [Fraction(2 * k - count + 1, 2) for k in range(count)]
    rows = [[Fraction(1)] * count, x]
    for n in range(1, min(count - 1, len(_DEGREE_LABELS))):
        beta = Fraction(n * n * (count * count - n * n), 4 * (4 * n * n - 1))
        rows.append(
            [point * current - beta * previous for point, current, previous in zip(x, rows[-1], rows[-2], strict=True)]
        )
    integer_rows = [[int(value * math.lcm(*(entry.denominator for entry in row))) for value in row] for row in rows[1:]]
    return np.array([[value // math.gcd(*row) for value in row] for row in integer_rows], float)
