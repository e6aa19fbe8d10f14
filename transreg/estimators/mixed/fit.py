"""`lmer`: fit a linear mixed model from the user's arguments."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transreg.errors import DataError, check_choice, warn
from transreg.estimators.linear.fit import (
    build_model_spec,
    find_data_name,
    learn_model_design,
    transform_response,
    warn_if_aliased,
)
from transreg.estimators.mixed.model import MixedModel
from transreg.formula.random_terms import check_mixed_terms, enclose_bare_random_term
from transreg.linalg.r_factor import solve_r_factor
from transreg.matrix.centring import centre_design
from transreg.matrix.learn import expand_formula
from transreg.matrix.model_spec import ModelSpec
from transreg.models.model import FittedModel
from transreg.public import public
from transreg.solvers.variance_components.components import fit_variance_components
from transreg.solvers.variance_components.level_sums import check_identifiable, compute_level_sums
from transreg.sources import Source


@public
def lmer(
    formula: str,
    data: object,
    *,
    reml: bool = True,
    weights: object = None,
    subset: object = None,
    offset: object = None,
    na_action: str = "omit",
    contrasts: Mapping[str, Any] | None = None,
    env: Mapping[str, object] | None = None,
) -> FittedModel:
    """Fit a linear mixed model by REML, or by maximum likelihood if `reml` is False. The rest is as in `lm`.

    `(1 | g)` gives each level of g a random intercept, `(x | g)` adds a correlated slope and `(x || g)` an uncorrelated
    one, and `(1 | a/b)` nests b in a. Tests and intervals use Satterthwaite's degrees of freedom.

    >>> from transreg import coef, datasets
    >>> m = lmer("hwy ~ displ + (1 | manufacturer) + (1 | class)", datasets.load("mpg"))
    >>> coef(m).round(2).to_dict()
    {'(Intercept)': 31.94, 'displ': -2.22}
    """
    check_choice("reml", reml, (True, False))
    spec, source = build_model_spec(formula, data, weights, subset, offset, na_action, contrasts, env)
    spec = replace(spec, formula=enclose_bare_random_term(formula), reml=bool(reml))
    model = fit_mixed_model(spec, source, find_data_name(data))
    warn_if_aliased(model)
    return model


def fit_mixed_model(spec: ModelSpec, source: Source, data_name: str) -> MixedModel:
    """Learn the design of `spec` from `source`, sum it by level in one pass, and estimate the variances."""
    check_mixed_terms(expand_formula(spec.formula, source))
    rows, sample, power = transform_response(spec, *learn_model_design(spec, source))
    basis = centre_design(rows.design, sample)
    sums, factors, counts = compute_level_sums(rows, basis)
    if factors != rows.design.random:
        design = replace(rows.design, random=factors)
        rows, basis = replace(rows, design=design), replace(basis, design=design)
    check_identifiable(factors, sums)
    if solve_r_factor(sums.r_factor).is_perfect:
        raise DataError("the fixed effects reproduce the response exactly, so there is no variance to estimate.")
    with source.limit_blas_threads():
        components = fit_variance_components(factors, sums, bool(spec.reml))
    if not components.estimate.is_identified:
        warn(
            "the data cannot distinguish some variances from one another or from the fixed effects, so other estimates "
            "of them fit equally well. Remove a random effect that another term already spans."
        )
    return MixedModel(
        spec=spec,
        data_name=data_name,
        basis=basis,
        counts=counts,
        fitting_data=rows,
        r_factor=components.r_factor,
        power=power,
        components=components,
    )
