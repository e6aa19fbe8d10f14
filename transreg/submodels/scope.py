"""One R factor that spans a scope of models, from which each least-squares submodel is solved without a pass."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from transreg.columns import Codes, Contrast, Floats
from transreg.errors import TransregError, warn
from transreg.estimators.glm.fit import fit_basis, warn_if_infinite
from transreg.estimators.glm.model import GeneralisedModel
from transreg.estimators.linear.fit import warn_if_aliased, warn_if_perfect
from transreg.estimators.linear.model import LinearModel
from transreg.estimators.refit import refit_model
from transreg.estimators.update import select_contrasts
from transreg.formula import Terms
from transreg.linalg.householder import compute_r_factor
from transreg.linalg.r_factor import RFactor, compute_column_norms, create_identity_centring
from transreg.matrix.centring import CentredDesign, centre_design
from transreg.matrix.coding import find_fully_coded_factors
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.learn import learn_design
from transreg.matrix.level_scan import scan_levels
from transreg.matrix.model_spec import ModelSpec
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import RFactorModel
from transreg.solvers.glm.irls import enable_frame_cache
from transreg.solvers.least_squares import factorize_design
from transreg.submodels.design_model import get_design_model
from transreg.submodels.marginality import TermKey, build_term_keys
from transreg.submodels.recoding import CodedTerm, Recoder, get_coded_term, has_incomplete_contrasts, may_recode
from transreg.submodels.sums_of_squares import DevianceChange, compute_addition_changes

_MIN_RELIABLE_RSS_RATIO = 1e-10  # a term that reduces the RSS by a larger factor is checked with a full solve
_RECODING_NOISE = 1e-9  # relative error that absorbing factors may leave in a combination of columns


class SubmodelFactory:
    """The R factor of the columns of `model` and of `scope`. Construction takes one pass if `scope` has a new term.

    Learned transform state is not re-estimated, and submodels treat breakpoints as known.
    """

    def __init__(self, model: FittedModel, scope: Terms | None = None) -> None:
        self._model, design_model = model, get_design_model(model)
        self._power = design_model.power
        terms = model.design.terms
        if scope is not None and not set(scope.absorbed_labels) <= set(terms.absorbed_labels):
            raise TransregError("a scope cannot add absorbed factors. Fit both models, and compare them with anova.")
        if scope is not None and not set(scope.random) <= set(terms.random):
            raise TransregError("a scope cannot add random effects. Fit both models, and compare them with anova.")
        all_terms = terms if scope is None else add_terms(terms, scope, range(len(scope.terms)))
        self._variables = {variable.label: variable for variable in model.design.variables}
        self._basis, self._triangle = design_model.basis, design_model.r_factor
        self._counts, self._rows = model.counts, model.fitting_data
        incomplete = may_recode(model.design) and any(map(has_incomplete_contrasts, model.design.variables))
        if incomplete or len(all_terms.terms) > len(terms.terms):
            self._factorise_scope(all_terms, scope or terms)
        self._recoder = Recoder(self.design, self._triangle)
        self._lower = {
            column: series[:degree] for series in self._basis.raw_powers for degree, column in enumerate(series)
        }

    @property
    def design(self) -> Design:
        return self._basis.design

    @property
    def breakpoint_terms(self) -> tuple[str, ...]:
        """The labels of the terms whose breakpoints the original model estimated."""
        return self._model.breakpoint_terms

    def build_design(self, terms: Terms) -> Design:
        """Return the design of `terms`, a subset of the scope, which omits the same incomplete rows as the scope."""
        variables = tuple(self._variables[label] for label in terms.variable_labels)
        required = self.design.required
        if self._counts.omitted:
            unused = self._variables.keys() - set(terms.variable_labels)
            candidates = (*required, *(variable for variable in self.design.variables if variable.label in unused))
            required = tuple({variable.label: variable for variable in candidates}.values())
        return replace(self.design, terms=terms, variables=variables, required=required)

    def fit_design(self, design: Design) -> FittedModel:
        """Return the model for a `design` within the scope. Unless it is least squares, it is refitted."""
        model, linear = self._model, self.solve_design(design)
        if model.has_capability(Capability.SUMS_OF_SQUARES):
            if linear.basis.means is not None and np.isnan(linear.basis.means[:, 0]).any():
                return replace(linear, r_factor=factorize_design(linear.get_fitting_data(), linear.basis).r_factor)
            return linear
        if model.has_capability(Capability.DEVIANCE_REFITS):
            return fit_basis(
                linear.spec,
                linear.data_name,
                linear.get_fitting_data(),
                linear.basis,
                enable_frame_cache(linear.get_fitting_data()),
            )
        if design.terms.labels == model.design.terms.labels and linear.counts.fitted == model.counts.fitted:
            return model
        return refit_model(model, replace(linear.spec, formula=design.terms.to_text()))

    def build_rows_and_basis(self, design: Design) -> tuple[FittingData, CentredDesign]:
        linear = self.solve_design(design)
        return linear.get_fitting_data(), linear.basis

    def solve_design(self, design: Design) -> RFactorModel:
        """Return the least-squares fit of `design`, without a pass. Recoded columns lack their level means."""
        width = len(design.names)
        columns, sources = np.empty((len(self._triangle.r), width + 1)), np.full(width + 1, self._triangle.width)
        columns[:, -1] = self._triangle.r[:, -1]
        for part in design.term_blocks:
            columns[:, part.column_slice], sources[part.column_slice] = self._build_term_columns(
                get_coded_term(design, part)
            )
        column_by_source = {source: column for column, source in enumerate(sources.tolist())}
        raw_powers = tuple(
            series for old in self._basis.raw_powers if len(series := _find_retained_powers(old, column_by_source)) > 1
        )
        supported = {int(sources[column]) for series in raw_powers for column in series}
        self._uncentre_powers(columns, sources, supported)
        basis = CentredDesign(design, np.where(sources < 0, 0, self._basis.shift[sources]), raw_powers)
        triangle = RFactor(compute_r_factor(columns), width, self._triangle.row_count, basis.centring)
        if self._triangle.absorbed is not None:
            absorbed = self._triangle.absorbed.select_columns(sources)
            changed = [
                source < 0 or bool(self._lower.get(source) and source not in supported) for source in sources.tolist()
            ]
            absorbed.means[changed], absorbed.noise[changed] = (
                np.nan,
                _RECODING_NOISE * compute_column_norms(columns[:, changed]),
            )
            triangle = replace(triangle, absorbed=absorbed)
        old = self._model
        required = tuple(variable.label for variable in design.required)
        contrasts = select_contrasts(old.spec.contrasts, old.design.terms, design.terms)
        spec = replace(old.spec, formula=design.terms.text, required=required, contrasts=contrasts)
        rows = None if self._rows is None else FittingData(design, self._rows.source)
        return LinearModel(
            spec=spec,
            data_name=old.data_name,
            basis=basis,
            r_factor=triangle,
            counts=self._counts,
            fitting_data=rows,
            power=self._power,
        )

    def build_design_columns(self, design: Design) -> Floats:
        """Return the uncentred columns of a `design` within the scope, in the coordinates of the scope's R factor."""
        term_columns = (self._build_term_columns(get_coded_term(design, part)) for part in design.term_blocks)
        raw = [columns if (indices < 0).any() else self._triangle.raw[:, indices] for columns, indices in term_columns]
        return np.hstack([np.zeros((len(self._triangle.r), 0)), *raw])

    def build_indicator_columns(self, positions: Sequence[int]) -> Floats:
        """Return `build_design_columns` of the scope's terms at `positions`, with an indicator for every level."""
        variables, columns = self.design.variables, []
        for position in positions:
            term = {variables[i].label: variables[i].build_coding(True)[0] for i in self.design.terms.terms[position]}
            centred, indices = self._build_term_columns(term)
            columns.append(centred if (indices < 0).any() else self._triangle.raw[:, indices])
        return np.hstack(columns)

    def compute_additions(self, model: RFactorModel, scope: Terms, candidates: Sequence[int]) -> list[DevianceChange]:
        """Return the change in RSS from adding each of the `candidates` of `scope` to the least-squares `model`."""
        design = model.design

        present = [self._build_term_columns(get_coded_term(design, part)) for part in design.term_blocks]
        sources = {source for _, term_sources in present for source in term_sources.tolist()}
        candidate_columns = [
            self._build_term_columns(self._code_added_term(design, scope, term)) for term in candidates
        ]
        for columns, term_sources in (*present, *candidate_columns):
            if any(map(self._lower.get, term_sources.tolist())):
                available = sources.union(term_sources.tolist())
                self._uncentre_powers(
                    columns,
                    term_sources,
                    {source for source, lower in self._lower.items() if available.issuperset(lower)},
                )
        all_columns, origins = (
            np.concatenate(arrays, axis=-1) for arrays in zip(*present, *candidate_columns, strict=True)
        )
        uncentred = RFactor(all_columns, len(origins), 0, create_identity_centring(len(origins)))
        noise = np.where(origins < 0, uncentred.noise, self._triangle.noise[origins])
        current, groups = all_columns[:, : len(design.names)], [columns for columns, _ in candidate_columns]
        changes = compute_addition_changes(current, noise, groups, self._triangle.r[:, -1], self._triangle.max_rank)
        if model.solution.is_perfect:
            return [DevianceChange(change.df, 0.0, 0.0) for change in changes]
        for position, term in enumerate(candidates):
            # Only a full solve distinguishes rounding error from small residuals.
            if changes[position].deviance < _MIN_RELIABLE_RSS_RATIO * model.solution.rss:
                larger = self.fit_design(self.build_design(add_terms(design.terms, scope, [term])))
                changes[position] = changes[position]._replace(deviance=larger.statistics.deviance)
        return changes

    def _factorise_scope(self, all_terms: Terms, scope: Terms) -> None:
        model = self._model
        new_terms = scope.with_terms(
            [i] for i, label in enumerate(scope.variable_labels) if label not in self._variables
        )
        new_terms = replace(new_terms, response=None, offsets=(), removed=(), notes=(), absorbed=(), random=())
        learned, source = learn_design(
            ModelSpec(new_terms.text, env=model.spec.env, allows_smooths=model.spec.allows_smooths),
            new_terms,
            model.get_fitting_data().source,
        )
        self._variables.update({variable.label: variable for variable in learned.variables})
        variables = tuple(self._variables[label] for label in all_terms.variable_labels)
        design = replace(model.design, terms=all_terms, variables=variables)
        rows, sample = scan_levels(design, source.select(tuple(design.inputs)))
        self._variables = {variable.label: variable for variable in rows.design.variables}
        # Incomplete contrasts would not span a submodel in which the factor has a column for every level.
        complete_variables = tuple(
            replace(v, contrast=Contrast("contr.sum")) if has_incomplete_contrasts(v) else v
            for v in rows.design.variables
        )
        self._basis, self._rows = centre_design(replace(rows.design, variables=complete_variables), sample), rows
        self._triangle, self._counts, _ = factorize_design(rows, self._basis)
        if self._counts.fitted < model.counts.fitted:
            warn(
                f"terms of the scope are missing in some rows, so every model is fitted to the {self._counts.fitted:,} "
                f"of the {model.counts.fitted:,} rows that have them all."
            )

    def _build_term_columns(self, term: CodedTerm) -> tuple[Floats, Codes]:
        """Return the centred columns of `term`, and each one's index in the scope, or -1 for a linear combination."""
        if (indices := self._recoder.find_columns(term)) is not None:
            return self._triangle.r[:, indices], indices
        columns = self._recoder.build_columns(term)
        return columns, np.full(columns.shape[1], -1)

    def _uncentre_powers(self, columns: Floats, sources: Codes, supported: set[int]) -> None:
        """Replace powers of a centred x by raw powers, in place, unless all their lower powers are in `supported`."""
        for position, source in enumerate(sources.tolist()):
            if self._lower.get(source) and source not in supported:
                constant = self._basis.shift[source] * self._triangle.r[:, 0] * self.design.terms.intercept
                columns[:, position] = self._triangle.raw[:, source] - constant

    def _code_added_term(self, design: Design, scope: Terms, candidate: int) -> CodedTerm:
        """Return term `candidate` of `scope`, with the coding that it would have if added to `design`."""
        variables = [self._variables[scope.variable_labels[index]] for index in scope.terms[candidate]]
        if not any(variable.is_factor for variable in variables):
            return dict.fromkeys(variable.label for variable in variables)
        index_by_label = {label: index for index, label in enumerate(design.terms.variable_labels)}
        term = tuple(index_by_label.setdefault(variable.label, len(index_by_label)) for variable in variables)
        earlier = [other for other in design.terms.terms if len(other) <= len(term)]
        factors = {index for label, index in index_by_label.items() if self._variables[label].is_factor}
        full = find_fully_coded_factors([*earlier, term], factors, design.terms.has_constant)
        return {v.label: v.build_coding((len(earlier), i) in full)[0] for v, i in zip(variables, term, strict=True)}


def warn_about_submodel(model: FittedModel) -> None:
    """Emit the warnings that fitting `model` directly would have emitted."""
    warn_if_aliased(model)
    warn_if_perfect(model)
    if isinstance(model, GeneralisedModel):
        warn_if_infinite(model)


def get_term_keys(terms: Terms) -> list[TermKey]:
    return build_term_keys(terms.variable_labels, terms.terms)


def add_terms(terms: Terms, other: Terms, positions: Iterable[int]) -> Terms:
    """Return `terms` with the terms of `other` at `positions` added, ordered as `update` would."""
    keys, present = get_term_keys(other), set(get_term_keys(terms))
    index_by_label = {label: index for index, label in enumerate(terms.variable_labels)}
    nodes = dict(zip((*other.variable_labels, *index_by_label), (*other.variables, *terms.variables), strict=True))
    added = [
        tuple(
            sorted(
                index_by_label.setdefault(other.variable_labels[index], len(index_by_label))
                for index in other.terms[position]
            )
        )
        for position in positions
        if keys[position] not in present
    ]
    variables = tuple(nodes[label] for label in index_by_label)
    return _renumber_variables(
        replace(terms, variables=variables, terms=tuple(sorted((*terms.terms, *added), key=len)))
    )


def remove_terms(terms: Terms, positions: Iterable[int]) -> Terms:
    """Return `terms` without those at `positions`, ordered as `update` would."""
    dropped = set(positions)
    return _renumber_variables(
        terms.with_terms(term for position, term in enumerate(terms.terms) if position not in dropped)
    )


def _renumber_variables(terms: Terms) -> Terms:
    """Return `terms` with variables in order of first appearance. The text is not updated, which saves a parse."""
    new_indices = {old: new for new, old in enumerate(dict.fromkeys(index for term in terms.terms for index in term))}
    renumbered = tuple(tuple(sorted(new_indices[index] for index in term)) for term in terms.terms)
    return replace(terms, variables=tuple(terms.variables[old] for old in new_indices), terms=renumbered)


def _find_retained_powers(series: tuple[int, ...], column_by_source: dict[int, int]) -> tuple[int, ...]:
    """Return the new indices of the longest prefix of the raw powers `series` that is present and in order."""
    indices = [column_by_source.get(column, -1) for column in series]
    return tuple(
        new for _, new in takewhile(lambda pair: pair[0] < pair[1], zip([-1, *indices], indices, strict=False))
    )
