"""The columns of a term under any factor coding, from the R factor of a model that spans them.

A factor's columns are linear combinations of a constant and its contrasts. Expanding the product expresses a term as a
sum of components, in each of which some factors are omitted and the others have contrasts. The model contains each
component in some term: either the component itself, or one with additional factors whose indicators sum to one.
"""

from collections.abc import Mapping
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from transreg.columns import Codes, Floats
from transreg.linalg.r_factor import RFactor, compute_column_norms
from transreg.matrix.design import Design, TermBlock, Variable
from transreg.submodels.marginality import TermKey

CodedTerm = Mapping[str, Floats | None]  # variable label -> (columns, levels) matrix, or None if numeric

_CANCELLATION_TOLERANCE = 1e-13  # a column shorter than this fraction of its summands is rounding error
_CODING_TOLERANCE = 1e-14  # relative difference below which two codings differ only by a constant


def get_coded_term(design: Design, part: TermBlock) -> CodedTerm:
    return {design.variables[index].label: coding for index, coding in zip(part.variables, part.codings, strict=True)}


def is_full_coding(coding: Floats | None) -> bool:
    """Return whether `coding` has a column for every level of its factor."""
    return coding is not None and len(coding) == coding.shape[1]


def _is_same_coding(first: Floats | None, second: Floats | None) -> bool:
    if first is None or second is None:
        return first is second
    return first is second or (is_full_coding(first) and is_full_coding(second)) or np.array_equal(first, second)


def has_incomplete_contrasts(variable: Variable) -> bool:
    """Return whether the contrasts of `variable` span fewer than levels - 1 dimensions."""
    if variable.contrast is None or (variable.contrast.family != "matrix" and variable.contrast.how_many is None):
        return False
    return bool(np.linalg.matrix_rank(_stack_constant_and_contrasts(variable)) < len(variable.levels))


def may_recode(design: Design) -> bool:
    """Return whether removing terms, highest order first, can change the coding of the remaining terms."""
    return any(is_full_coding(coding) for part in design.term_blocks for coding in part.codings)


class Recoder:
    """Builds the columns of a term in the coordinates of the rows of the R factor `triangle`."""

    def __init__(self, design: Design, triangle: RFactor) -> None:
        self._triangle, self._absorbs = triangle, bool(design.absorbed)
        self._variables = {variable.label: variable for variable in design.variables}
        terms = ((part, get_coded_term(design, part)) for part in design.term_blocks)
        self._parts = {frozenset(term): (part, term) for part, term in terms}

    def find_columns(self, term: CodedTerm) -> Codes | None:
        """Return the indices of the columns of `term`, or None unless the model has it with the same coding."""
        if (entry := self._parts.get(frozenset(term))) is None:
            return None
        part, model_term = entry
        if not all(_is_same_coding(model_term[name], coding) for name, coding in term.items()):
            return None
        return part.columns if len(term) < 2 else part.start + self._compute_permutation([*model_term], term)

    def build_columns(self, term: CodedTerm) -> Floats:
        """Return the uncentred columns of `term`, as linear combinations of the model's."""
        decompositions = {name: self._decompose_coding(name, coding) for name, coding in term.items()}
        columns: Floats = np.zeros(1)
        bound: Floats = np.zeros(1)
        for present in product(
            *((True, False) if decomposition[0].any() else (True,) for decomposition in decompositions.values())
        ):
            loadings = {
                name: decomposition[is_present]
                for (name, decomposition), is_present in zip(decompositions.items(), present, strict=True)
            }
            component = frozenset(name for name, is_present in zip(term, present, strict=True) if is_present)
            if self._absorbs and not component:  # absorbed factors annihilate a constant
                continue
            span, matrix = self._find_component(component, loadings, term)
            columns = columns + self._triangle.raw[:, span] @ matrix
            bound = bound + self._lengths[span] @ np.abs(matrix)
        columns[:, compute_column_norms(columns) <= _CANCELLATION_TOLERANCE * bound] = (
            0  # an empty cell must be exactly zero
        )
        return columns

    @cached_property
    def _lengths(self) -> Floats:
        return compute_column_norms(self._triangle.raw) + self._triangle.absorbed_noise / _CANCELLATION_TOLERANCE

    def _decompose_coding(self, name: str, coding: Floats | None) -> tuple[Floats, Floats]:
        """Return the loadings of `coding` on the constant, and on the variable's columns in the model."""
        variable = self._variables[name]
        contrasts, width = variable.build_coding(False)[0], variable.count_columns(False)
        if coding is None or contrasts is None:
            return np.zeros((1, width)), np.eye(width)
        if (
            coding.shape == contrasts.shape
            and np.abs(np.diff(coding - contrasts)).max() <= _CODING_TOLERANCE * abs(coding).max()
        ):
            return (coding - contrasts)[:, :1].T, np.eye(width)
        loadings = np.asarray(np.linalg.solve(_stack_constant_and_contrasts(variable).T, coding.T), np.float64)
        return loadings[:1], loadings[1:]

    def _find_component(
        self, component: TermKey, loadings: Mapping[str, Floats], term: CodedTerm
    ) -> tuple[slice, Floats]:
        """Return a slice of the model's columns, and the matrix that maps them to the `component` of `term`."""
        part, model_term = next(
            (part, model_term)
            for key, (part, model_term) in self._parts.items()
            if component <= key and all(is_full_coding(model_term[name]) for name in key - component)
        )
        matrices = {}
        for name, coding in model_term.items():
            matrices[name] = loadings[name] if name in component else loadings.get(name, np.ones((1, 1)))
            if is_full_coding(coding):
                levels = _stack_constant_and_contrasts(self._variables[name]).T
                matrices[name] = (levels[:, 1:] if name in component else levels[:, :1]) @ matrices[name]
        matrices.update({name: loading for name, loading in loadings.items() if name not in model_term})
        matrix: Any = np.ones((1, 1))
        for variable_matrix in matrices.values():
            matrix = np.kron(variable_matrix, matrix)
        return part.column_slice, matrix[
            :, self._compute_permutation([name for name in matrices if name in term], term)
        ]

    def _compute_permutation(self, order: list[str], term: CodedTerm) -> Codes:
        """Return the index that each column of `term` has when its variables are in `order`."""
        widths = {
            n: self._variables[n].count_columns(False) if coding is None else len(coding) for n, coding in term.items()
        }
        shape = [widths[name] for name in order]
        grid = np.arange(np.prod(shape, dtype=np.intp)).reshape(shape, order="F")
        return grid.transpose([order.index(name) for name in term]).ravel("F")


def _stack_constant_and_contrasts(variable: Variable) -> Floats:
    contrasts = variable.build_coding(False)[0]
    assert contrasts is not None
    return np.vstack([np.ones(len(variable.levels)), contrasts])
