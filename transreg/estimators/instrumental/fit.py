"""Fitting a linear model whose formula has instruments."""

from transreg.errors import FormulaError
from transreg.estimators.instrumental.first_stage import (
    FirstStage,
    build_instrument_design,
    fit_first_stage,
    select_shared_raw_powers,
)
from transreg.estimators.instrumental.model import InstrumentalModel
from transreg.estimators.instrumental.second_stage import select_structural_columns, solve_second_stage
from transreg.estimators.linear.fit import find_free_power, learn_model_design
from transreg.formula import Terms
from transreg.formula.ast import list_variable_names
from transreg.formula.instruments import TermNodes
from transreg.matrix.centring import centre_design
from transreg.matrix.level_scan import scan_levels
from transreg.matrix.model_spec import ModelSpec
from transreg.sources import Source


def fit_instrumental_model(spec: ModelSpec, source: Source, data_name: str) -> InstrumentalModel:
    """Learn the design of `spec` from `source`, and fit it by two-stage least squares."""
    design, source = learn_model_design(spec, source)
    if call := find_free_power(design.terms.response, spec):
        message = "a model with instruments has no likelihood from which to estimate a power. Give the power."
        raise FormulaError(message, design.terms.text, call.span)
    _check_exogenous_terms(design.terms)
    rows, sample = scan_levels(design, source)
    basis = select_shared_raw_powers(centre_design(rows.design, sample), build_instrument_design(rows.design))
    first_stage = fit_first_stage(rows, basis)
    structural = select_structural_columns(first_stage, basis)
    response = structural.r[int(design.terms.intercept) :, -1]
    model = InstrumentalModel(
        spec=spec,
        data_name=data_name,
        basis=basis,
        r_factor=solve_second_stage(first_stage, structural, basis),
        counts=first_stage.counts,
        fitting_data=rows,
        total_squares=float(response @ response),
    )
    model.summaries[FirstStage] = first_stage
    return model


def _check_exogenous_terms(terms: Terms) -> None:
    """Raise `FormulaError` for a control or instrument that is computed from an endogenous term, such as its square."""
    assert terms.instruments is not None
    clause = terms.instruments

    def list_columns(term: TermNodes) -> set[str]:
        return {name for node in term for name in list_variable_names(node)}

    for term in (*(term for term in terms.term_nodes if not clause.is_endogenous(term)), *clause.excluded):
        if any(list_columns(endogenous) <= list_columns(term) for endogenous in clause.endogenous):
            message = (
                "this term is computed from an endogenous variable, so it cannot be a control or an instrument. "
                "List it among the endogenous terms, with an instrument of its own."
            )
            raise FormulaError(message, terms.text, term[0].span)
