"""The headings, notes and warnings that tables of tests share."""

import math

from transreg.errors import warn
from transreg.formula import deparse_expression
from transreg.formula.ast import Name
from transreg.models.covariance import Covariance
from transreg.models.model import FittedModel


def format_response(model: FittedModel) -> str:
    """Return the left side as in R's headings, where a bare name has no back-quotes."""
    response = model.design.terms.response
    assert response is not None
    return response.name if isinstance(response, Name) else deparse_expression(response)


def format_fixed_parameter_notes(model: FittedModel) -> tuple[str, ...]:
    """Return the notes for a table whose submodels all use the model's estimated power, breakpoints or theta."""
    notes = dict.fromkeys(parameter.fixed_value_note for parameter in model.list_auxiliary_parameters())
    if model.likelihood_ratio_scale > model.statistics.dispersion:
        scale = model.likelihood_ratio_scale
        return *notes, f"Tests divide each deviance by {scale:.4g}, which corrects for incidental-parameter bias."
    return tuple(notes)


def format_wald_notes(covariance: Covariance, denominator_df: float) -> tuple[str, ...]:
    """Return the note that names a robust `covariance`, with the `denominator_df` of its tests if that is finite."""
    if covariance.is_ordinary and (covariance.df_approximation is None or math.isinf(denominator_df)):
        return ()
    df_clause = (
        f", on {round(denominator_df, 1):,.15g} denominator degrees of freedom" if math.isfinite(denominator_df) else ""
    )
    method = (
        "The degrees of freedom are Satterthwaite's."
        if covariance.is_ordinary
        else f"Standard errors: {covariance.title}"
    )
    return (f"Wald tests{df_clause}. {method}",)


def warn_if_dispersion_is_known(model: FittedModel, test: str | None) -> None:
    """Warn if `test` is "F" although the family fixes the dispersion."""
    if test == "F" and not model.response_model.has_estimated_dispersion:
        family_name = model.response_model.family.name
        warn(f'an F test is for an estimated dispersion, but that of {family_name} is 1. Use test="Chisq".')
