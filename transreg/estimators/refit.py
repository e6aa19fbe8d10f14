"""Refitting a model with a changed specification or other data."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from transreg.errors import TransregError, format_list, warn
from transreg.estimators.linear.fit import fit_linear_model
from transreg.estimators.linear.model import LinearModel
from transreg.formula import Terms
from transreg.matrix.learn import expand_formula
from transreg.matrix.model_spec import ModelSpec
from transreg.models.model import FittedModel
from transreg.sources import Source
lazy from transreg.estimators.gam.fit import fit_gam
lazy from transreg.estimators.glm.fit import fit_glm
lazy from transreg.estimators.instrumental.fit import fit_instrumental_model
lazy from transreg.estimators.linear.breakpoints import estimate_breakpoints
lazy from transreg.estimators.mixed.fit import fit_mixed_model


def refit_model(
    model: FittedModel, spec: ModelSpec, source: Source | None = None, data_name: str | None = None
) -> FittedModel:
    """Fit `spec` to `source` (by default the model's data), estimating again every parameter that `model` estimated.

    This is the one function that dispatches on the kind of model.
    """
    source, data_name = source or model.get_fitting_data().source, data_name or model.data_name
    if spec.reml is not None and spec.family is None:
        return fit_mixed_model(spec, source, data_name)
    if spec.allows_smooths:
        return fit_gam(spec, source, data_name)
    if spec.family is None:
        return _refit_linear(model, spec, source, data_name)
    if retained := [
        label for label in model.breakpoint_terms if label in expand_formula(spec.formula, source).variable_labels
    ]:
        raise TransregError(
            f"the breakpoint of {format_list(retained)} was estimated by least squares, and a glm cannot estimate it "
            "again. To treat the breakpoint as known, call glm() with that term in the formula."
        )
    return fit_glm(spec, source, data_name)


def fit_least_squares(spec: ModelSpec, source: Source, data_name: str) -> LinearModel:
    """Fit `spec` by ordinary least squares, or in two stages if its formula has instruments."""
    if expand_formula(spec.formula, source).instruments is None:
        return fit_linear_model(spec, source, data_name)
    return fit_instrumental_model(spec, source, data_name)


def _refit_linear(model: FittedModel, spec: ModelSpec, source: Source, data_name: str) -> FittedModel:
    """Fit a linear model, estimating again each breakpoint whose hinge term `spec` retains."""
    if not (isinstance(model, LinearModel) and model.estimated_breakpoints):
        return fit_least_squares(spec, source, data_name)
    terms = expand_formula(spec.formula, source)
    interacted = {terms.variable_labels[index] for term in terms.terms if len(term) > 1 for index in term}
    retained = [breakpoint for breakpoint in model.estimated_breakpoints if breakpoint.hinge in terms.variable_labels]
    estimable = [
        breakpoint
        for breakpoint in retained
        if breakpoint.hinge not in interacted and breakpoint.variable in terms.labels
    ]
    if fixed := [breakpoint.hinge for breakpoint in retained if breakpoint not in estimable]:
        warn(
            f"the breakpoint of {format_list(fixed)} is now taken as known, so standard errors no longer allow for it. "
            "It can be estimated only beside its own variable, and outside interactions."
        )
    if not estimable:
        return fit_linear_model(spec, source, data_name)
    unsegmented = fit_linear_model(
        replace(spec, formula=remove_terms(terms, {breakpoint.hinge for breakpoint in estimable})), source, data_name
    )
    return estimate_breakpoints(unsegmented, Counter(breakpoint.variable for breakpoint in estimable))


def add_breakpoints(model: FittedModel, term: str, count: int) -> FittedModel:
    """Return `model` with `count` estimated breakpoints in `term`, and those in other terms estimated again."""
    assert isinstance(model, LinearModel)
    counts = {**Counter(breakpoint.variable for breakpoint in model.estimated_breakpoints), term: count}
    if model.estimated_breakpoints:
        spec = replace(model.spec, formula=remove_terms(model.design.terms, model.breakpoint_terms))
        model = fit_linear_model(spec, model.get_fitting_data().source, model.data_name)
    return estimate_breakpoints(model, counts)


def remove_terms(terms: Terms, labels: Collection[str]) -> str:
    """Return the formula of `terms` without the terms named in `labels`."""
    pairs = zip(terms.terms, terms.labels, strict=True)
    return terms.with_terms(term for term, label in pairs if label not in labels).to_text()
