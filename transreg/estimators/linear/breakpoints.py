"""Least-squares estimation of the breakpoints of hinge terms."""

import math
import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats, Mask
from transreg.errors import DataError, format_count, warn
from transreg.estimators.linear.fit import fit_design, learn_model_design
from transreg.estimators.linear.model import LinearModel
from transreg.formula import deparse_expression, format_label, parse_expression, parse_formula
from transreg.formula.deparse import join_sides
from transreg.linalg.distributions import compute_t_critical_value
from transreg.linalg.hinge_search import (
    Breakpoints,
    compute_profile_intervals,
    compute_segment_thresholds,
    find_best_breakpoints,
    find_unresolved_intervals,
    refine_breakpoints,
)
from transreg.linalg.hinges import HingeGram, build_hinge_gram, compute_bin_sums
from transreg.linalg.rank import reduce_rank
from transreg.matrix.learn import expand_formula
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.model_spec import ModelSpec
from transreg.models.capabilities import Capability
from transreg.models.parameters import BREAKPOINT_CONFIDENCE_LEVEL, Breakpoint, StepEvaluator
from transreg.models.row_results import build_working_residuals
from transreg.printing import as_character
from transreg.solvers.least_squares import factorize_with_columns
from transreg.sources import Source
from transreg.transforms.powers import Hinge

_MAX_NEW_EDGES = 2048  # bin edges that one refinement may add
_MAX_BIN_SUMS = 2**20  # edges times columns
_MAX_REFINEMENTS = 12
_MAX_ALTERNATIONS = 100
_LABEL_DIGITS = 6  # significant digits in a hinge's label, relative to the variable's range
_RELATIVE_TOLERANCE = 1e-7  # the alternation has converged when no breakpoint moves by this fraction of the range


class BrokenLine(NamedTuple):
    """One variable's breakpoint `locations`, their step `thresholds`, its range `span`, and profile intervals."""

    locations: Breakpoints
    thresholds: Breakpoints
    span: float
    profiles: tuple[Breakpoints, ...] = ()

    def format_labels(self, variable: str) -> list[str]:
        """Return the labels of the hinge terms in `variable`, with enough digits to distinguish the locations."""
        resolution = min(
            [
                self.span,
                *np.diff(self.locations) * 1e4,
                *(abs(location) * 1e2 for location in self.locations if location),
            ]
        )
        digits = _LABEL_DIGITS - math.ceil(math.log10(resolution))
        return [
            format_label(parse_expression(f"hinge({variable}, {as_character(round(location, digits))})"))
            for location in self.locations
        ]


def estimate_breakpoints(
    base_model: LinearModel, counts: Mapping[str, int], starts: Mapping[str, BrokenLine] | None = None
) -> LinearModel:
    """Return `base_model` with `counts[term]` least-squares hinges added for each term.

    With several variables, or an estimated power, each is optimised in turn until the breakpoints converge.
    """
    base_model.require_capability(Capability.BREAKPOINT_SEARCH, "the search for a breakpoint", "Or add hinge() terms.")
    if (df := base_model.statistics.residual_df - 2 * sum(counts.values())) < 1:
        raise DataError(
            f"{format_count(sum(counts.values()), 'breakpoint')} would leave no residual degrees of freedom: each "
            f"takes 2, and the model has {base_model.statistics.residual_df}."
        )
    fit_arguments = base_model.spec, base_model.get_fitting_data().source, base_model.data_name
    lines, model = dict(starts or {}), base_model
    for _ in range(_MAX_ALTERNATIONS):
        previous_lines = dict(lines)
        for variable, count in counts.items():
            others = {name: line for name, line in lines.items() if name != variable}
            has_fixed_terms = others or model.power != base_model.power
            base = (
                fit_with_hinges(_fix_response_power(base_model, model), *fit_arguments[1:], others)
                if has_fixed_terms
                else base_model
            )
            lines[variable] = _search_breakpoints(base, variable, count, df)
        model = fit_with_hinges(*fit_arguments, lines)
        if (len(counts) == 1 and base_model.power is None) or _has_converged(previous_lines, lines):
            break
    else:
        warn("the breakpoints were still moving when the search ended, so the data says little about them.")
    return attach_breakpoint_variance(model, lines)


def fit_with_hinges(spec: ModelSpec, source: Source, data_name: str, lines: Mapping[str, BrokenLine]) -> LinearModel:
    """Fit `spec` with the hinges of `lines` added. Their locations are exact although their labels are rounded."""
    locations = {
        name: location
        for term, line in lines.items()
        for name, location in zip(line.format_labels(term), line.locations, strict=True)
    }
    spec = replace(
        spec, formula=" + ".join([expand_formula(spec.formula, source).format_with_dot_expanded(), *locations])
    )
    design, source = learn_model_design(spec, source)
    variables = tuple(
        replace(variable, expr=replace(variable.expr, transform=Hinge(locations[variable.label])))
        if variable.label in locations
        else variable
        for variable in design.variables
    )
    return fit_design(spec, replace(design, variables=variables), source, data_name)


def attach_breakpoint_variance(model: LinearModel, lines: Mapping[str, BrokenLine]) -> LinearModel:
    """Mark the hinges of `lines` as estimated, and compute their contribution to the covariance in one pass."""
    breaks = [
        Breakpoint(variable, hinge, line.locations[k], line.thresholds[k], (), *line.profiles[k : k + 1])
        for variable, line in lines.items()
        for k, hinge in enumerate(line.format_labels(variable))
    ]
    if not breaks:
        return model
    triangle = factorize_with_columns(
        model.get_fitting_data(), model.basis, StepEvaluator(model.design, breaks), len(breaks)
    )
    augmented = replace(triangle, width=len(triangle.r))
    is_estimable, _, inverse = reduce_rank(augmented.r, augmented.noise, augmented.row_count)
    root = np.zeros((len(is_estimable), len(is_estimable)))
    root[np.ix_(is_estimable, is_estimable)] = inverse
    columns = root[:, triangle.width :].T.tolist()
    return replace(
        model,
        estimated_breakpoints=tuple(
            breakpoint._replace(root=tuple(root_column))
            for breakpoint, root_column in zip(breaks, columns, strict=True)
        ),
    )


def _fix_response_power(base_model: LinearModel, latest: LinearModel) -> ModelSpec:
    """Return the specification of `base_model` with any estimated power fixed at its value in `latest`."""
    return replace(
        base_model.spec,
        formula=join_sides(latest.response, deparse_expression(parse_formula(base_model.formula).right)),
    )


def _has_converged(earlier: Mapping[str, BrokenLine], later: Mapping[str, BrokenLine]) -> bool:
    return earlier.keys() == later.keys() and all(
        np.abs(np.subtract(line.locations, earlier[name].locations)).max() <= _RELATIVE_TOLERANCE * line.span
        for name, line in later.items()
    )


def _search_breakpoints(model: LinearModel, variable: str, count: int, df: float) -> BrokenLine:
    """Find `count` breakpoints in `variable` from binned sums, subdividing bins that may contain a better fit."""
    if model.solution.is_perfect:
        raise DataError(f"the model fits perfectly without a breakpoint in {variable}, so there is none to find.")
    index = model.design.terms.variable_labels.index(variable)
    edges = _sample_distinct_values(model, index, np.zeros(0), np.ones(1, bool))
    if len(edges) < 2 * count + 2:
        raise DataError(
            f"{variable} has {format_count(len(edges), 'distinct value')}, and a broken line with "
            f"{format_count(count, 'breakpoint')} needs {2 * count + 2}: two for each segment."
        )
    hinges = _accumulate_hinge_sums(model, index, edges)
    locations = find_best_breakpoints(hinges, count)
    if not hinges.compute_gain(locations) > 0:
        raise DataError(f"the model's other terms already fit any bend in {variable}. Take them out first.")

    def compute_rss_margin() -> float:
        """Return the increase in RSS at which an F test on `df` degrees of freedom rejects a location."""
        return (
            max(model.solution.rss - hinges.compute_gain(locations), 0)
            / df
            * compute_t_critical_value(BREAKPOINT_CONFIDENCE_LEVEL, df) ** 2
        )

    for _ in range(_MAX_REFINEMENTS):
        if not (is_unresolved := find_unresolved_intervals(hinges, locations, compute_rss_margin())).any():
            break
        edges = np.union1d(edges, _sample_distinct_values(model, index, edges, np.pad(is_unresolved, 1)))
        hinges = _accumulate_hinge_sums(model, index, edges)
        locations = refine_breakpoints(hinges, locations)
    return BrokenLine(
        locations,
        compute_segment_thresholds(edges, locations),
        float(edges[-1] - edges[0]),
        compute_profile_intervals(hinges, locations, compute_rss_margin()),
    )


def _sample_distinct_values(model: LinearModel, index: int, edges: Floats, is_selected: Mask) -> Floats:
    """Return a bounded number of distinct values of variable `index` from the selected intervals between `edges`."""
    max_count = min(max(_MAX_BIN_SUMS // len(model.design.names), 128), _MAX_NEW_EDGES)
    boundaries = edges[np.flatnonzero(np.diff(is_selected))]  # far fewer values to search than `edges`

    def thin_values(*parts: Floats) -> Floats:
        values = np.concatenate(parts)
        values.sort()
        values = values[np.diff(values, prepend=-np.inf) > 0]
        if len(values) <= max_count:
            return values
        inner = np.linspace(1, len(values) - 2, max_count - 2).round().astype(np.intp)
        return np.concatenate([values[:1], values[inner], values[-1:]])

    def summarise_frame(frame: ModelFrame) -> Floats:
        x = frame.values[index] if frame.weights is None else frame.values[index][frame.weights > 0]
        return thin_values(x[boundaries.searchsorted(x, "right") % 2 == 1] if len(boundaries) else x)

    return model.get_fitting_data().reduce(summarise_frame, thin_values)


def _accumulate_hinge_sums(model: LinearModel, index: int, edges: Floats) -> HingeGram:
    """Return the sums that give the RSS reduction of any hinge in variable `index`, binned by `edges`."""
    orthonormal, residuals = model.build_orthonormal_product(), build_working_residuals(model)

    def summarise_frame(frame: ModelFrame) -> Floats:
        x, weights, errors = frame.values[index], frame.weights, residuals(frame)
        sums = (
            compute_bin_sums(edges, x[rows], None if weights is None else weights[rows], errors[rows], basis)
            for rows, basis in orthonormal.iter_chunks(frame)
        )
        return reduce(operator.add, sums)

    return build_hinge_gram(
        edges, model.get_fitting_data().reduce(summarise_frame, operator.add), model.design.terms.intercept
    )
