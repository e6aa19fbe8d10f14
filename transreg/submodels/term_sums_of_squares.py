"""The degrees of freedom and sums of squares of terms, of types 1 to 3 and by variable, from one R factor."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from transreg.formula import Terms, format_label
from transreg.formula.ast import Name
from transreg.linalg.r_factor import LeastSquaresSolution, solve_r_factor
from transreg.matrix.design import Design
from transreg.models.r_factor_model import RFactorModel
from transreg.submodels.recoding import has_incomplete_contrasts, may_recode
from transreg.submodels.scope import SubmodelFactory, remove_terms
from transreg.submodels.sums_of_squares import DevianceChange, compute_removal_changes
from transreg.transforms.expression import get_input_columns


def compute_type_one_changes(model: RFactorModel) -> dict[str, DevianceChange]:
    """Return the change from each term that is not wholly aliased, given the earlier terms."""
    is_estimable, squares = model.is_estimable, np.zeros(len(model.is_estimable))
    squares[is_estimable] = model.solution.effects**2
    return {
        term.label: DevianceChange(
            int(is_estimable[term.column_slice].sum()), float(squares[term.column_slice].sum()), math.nan
        )
        for term in model.design.non_intercept_blocks
        if is_estimable[term.column_slice].any()
    }


def compute_type_two_changes(model: RFactorModel) -> dict[str, DevianceChange]:
    """Return the change from each term, given all the others except the interactions that contain it."""
    design, terms = model.design, model.design.non_intercept_blocks
    positions_by_containers: defaultdict[frozenset[int], list[int]] = defaultdict(list)
    for position, containers in enumerate(find_containing_terms(design.terms)):
        positions_by_containers[containers].append(position)
    changes: dict[int, DevianceChange] = {}
    for containers, positions in positions_by_containers.items():
        is_retained = np.ones(len(design.names), bool)
        for position in containers:
            is_retained[terms[position].column_slice] = False
        triangle = model.r_factor.select_columns(np.flatnonzero(is_retained)) if containers else model.r_factor
        solution = solve_r_factor(triangle) if containers else _solve_with_known_breakpoints(model)
        groups = [np.cumsum(is_retained)[terms[position].column_slice] - 1 for position in positions]
        changes.update(zip(positions, compute_removal_changes(triangle, solution, groups), strict=True))
    return {term.label: changes[position] for position, term in enumerate(terms)}


def compute_type_three_changes(model: RFactorModel) -> dict[str, DevianceChange]:
    """Return the change from each term and the intercept, given all the others, under sum-to-zero contrasts."""
    centred, design = model, model.design
    if any(variable.is_factor for variable in design.variables):
        centred = SubmodelFactory(model).solve_design(centre_contrasts(design))
    groups = [term.columns for term in design.term_blocks]
    changes = compute_removal_changes(centred.r_factor, _solve_with_known_breakpoints(centred), groups)
    return {term.label: change for term, change in zip(design.term_blocks, changes, strict=True)}


def compute_variable_changes(model: RFactorModel) -> dict[str, DevianceChange]:
    """Return, for each data column, the change from removing every term that reads it."""
    design, positions_by_column = model.design, group_terms_by_column(model.design)
    if not needs_recoding(design):
        return dict(
            zip(positions_by_column, compute_group_changes(model, [*positions_by_column.values()]), strict=True)
        )
    submodels, full, changes = SubmodelFactory(model), model.solution, {}
    for name, positions in positions_by_column.items():
        reduced = submodels.solve_design(submodels.build_design(remove_terms(design.terms, positions))).solution
        df = full.rank - reduced.rank
        changes[name] = DevianceChange(df, max(reduced.rss - full.rss, 0.0) if df else 0.0, reduced.rss)
    return changes


def compute_group_changes(model: RFactorModel, groups: Sequence[Sequence[int]]) -> list[DevianceChange]:
    """Return the change from removing the columns of each of the `groups` of term positions."""
    terms = model.design.non_intercept_blocks
    columns = [np.concatenate([terms[position].columns for position in group]) for group in groups]
    return compute_removal_changes(model.r_factor, _solve_with_known_breakpoints(model), columns)


# Keyed by `anova`'s type, or "variable". The degrees of freedom count columns only, and not estimated breakpoints.
CHANGES_BY_HYPOTHESIS = {
    1: compute_type_one_changes,
    2: compute_type_two_changes,
    3: compute_type_three_changes,
    "variable": compute_variable_changes,
}


def find_containing_terms(terms: Terms) -> list[frozenset[int]]:
    """Return, for each term, the positions of the interactions that contain it."""
    positions_by_variable: defaultdict[int, set[int]] = defaultdict(set)
    for position, term in enumerate(terms.terms):
        for index in term:
            positions_by_variable[index].add(position)
    return [
        frozenset(set.intersection(*(positions_by_variable[index] for index in term)) - {position})
        for position, term in enumerate(terms.terms)
    ]


def group_terms_by_column(design: Design) -> dict[str, list[int]]:
    """Return the positions of the terms that read each data column."""
    positions_by_column: defaultdict[str, list[int]] = defaultdict(list)
    for position, term in enumerate(design.terms.terms):
        for name in dict.fromkeys(name for index in term for name in get_input_columns(design.variables[index].expr)):
            positions_by_column[format_label(Name(name))].append(position)
    return positions_by_column


def needs_recoding(design: Design) -> bool:
    """Return whether a submodel must be coded afresh. Incomplete contrasts are not: they could gain columns."""
    return may_recode(design) and not any(map(has_incomplete_contrasts, design.variables))


def centre_contrasts(design: Design) -> Design:
    """Return `design` with each factor's contrasts centred, so that they span the space of sum contrasts."""
    variables = (replace(variable, has_centred_contrasts=True) for variable in design.variables)
    return replace(design, variables=tuple(variables))


def _solve_with_known_breakpoints(model: RFactorModel) -> LeastSquaresSolution:
    return solve_r_factor(model.r_factor) if model.estimated_breakpoints else model.solution
