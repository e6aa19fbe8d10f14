"""The steps of `lm` and `glm` that follow the parsing of their arguments."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from transreg.covariance.selection import attach_covariance
from transreg.estimators.linear.fit import find_free_power, learn_model_design, warn_if_aliased, warn_if_perfect
from transreg.formula import expand_terms, has_dot, parse_formula
from transreg.matrix.learn import expand_formula
from transreg.matrix.model_spec import ModelSpec
from transreg.models.model import FittedModel
from transreg.sources import Source
lazy from transreg.estimators.grouped import fit_groups, parse_by_argument
lazy from transreg.estimators.linear.stacked import estimate_groups
lazy from transreg.estimators.shared_design import bind_attached_arguments, learn_shared_design
lazy from transreg.models.grouped import GroupedModels
lazy from transreg.sources.derived import SharedState


@dataclass(frozen=True, eq=False)
class FitRequest:
    """The fitting function `fit`, and its arguments other than the data."""

    fit: Callable[[ModelSpec, Source, str], FittedModel]
    spec: ModelSpec
    data_name: str
    vcov: object
    cluster: object

    def run_fit(self, source: Source, by: object) -> FittedModel | GroupedModels:
        """Return one model of `source` if `by` is None, and otherwise one for each of its groups."""
        return self.fit_rows(source) if by is None else self._fit_groups(source, parse_by_argument(by, source))

    def fit_rows(self, source: Source) -> FittedModel:
        """Return the model of `source` with its covariance, and emit its warnings."""
        model = self.fit(self.spec, source, self.data_name)
        warn_if_aliased(model)
        warn_if_perfect(model)
        return attach_covariance(model, self.vcov, self.cluster)

    def _fit_groups(self, source: Source, by_names: list[str]) -> GroupedModels:
        spec, terms = self.spec, expand_formula(self.spec.formula, source)
        if has_dot(formula := parse_formula(spec.formula)):  # it excludes `by_names`, which are constant in a group
            columns = (name for name in source.columns if name not in by_names and not name.startswith("("))
            terms = expand_terms(formula, tuple(columns))
            spec = replace(spec, formula=terms.to_text())
        if find_free_power(terms.response, spec):  # one power gives all groups the same scale
            response = self.fit(spec, source, self.data_name).response
            spec = replace(spec, formula=replace(terms, response=response).to_text())
        design, source = learn_model_design(spec, source)
        spec, shared = bind_attached_arguments(spec, design), SharedState(source)
        design = learn_shared_design(spec, shared, lambda *_: (design, source))
        is_ordinary = spec.family is None and terms.instruments is None and not design.absorbed
        estimate = estimate_groups if is_ordinary and self.vcov is None and self.cluster is None else None
        return fit_groups(
            by_names, design, shared, replace(self, spec=spec).fit_rows, (self.vcov, self.cluster), estimate
        )
