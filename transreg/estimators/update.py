"""`update`: refit a model with a changed formula, data or argument."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from transreg.columns import Contrast
from transreg.covariance.selection import attach_covariance
from transreg.errors import FormulaError, TransregError, check_choice, suggest_name
from transreg.estimators.linear.fit import (
    find_data_name,
    parse_contrasts,
    parse_name_mapping,
    warn_if_aliased,
    warn_if_perfect,
)
from transreg.estimators.refit import refit_model
from transreg.formula import Terms, expand_terms, format_label, parse_expression, parse_formula, update_formula
from transreg.formula.algebra import list_leaves
from transreg.formula.ast import Name
from transreg.matrix.learn import attach_argument, expand_formula
from transreg.matrix.model_spec import ARRAY_ARGUMENT_COLUMNS, ModelSpec
from transreg.models.model import FittedModel, check_model
from transreg.public import public
from transreg.sources import BlockResult, Source, open_source
from transreg.transforms.expression import as_numbers

_FAMILY_ARGUMENTS = "theta", "variance_power", "bias_correction"
_ARGUMENTS = (
    *ARRAY_ARGUMENT_COLUMNS,
    "na_action",
    "contrasts",
    "env",
    "vcov",
    "cluster",
    "family",
    "link",
    "reml",
    *_FAMILY_ARGUMENTS,
)


@public
def update(model: FittedModel, formula: str | None = None, data: object = None, **changes: Any) -> FittedModel:
    """Fit a model again with another formula, other data, or new values for the other arguments of its function.

    A dot in `formula` stands for that side of the old one. Whatever is not named stays, and `None` takes away the
    weights, subset, offset, contrasts, vcov or cluster. Names in `env` are added to the old ones.

    >>> from transreg import datasets, lm
    >>> m = lm("mpg ~ wt * hp", datasets.load("mtcars"), weights="1 / wt")
    >>> update(m, "log(.) ~ . - wt:hp", subset="cyl > 4").call
    'lm(formula = log(mpg) ~ wt + hp, data = data, subset = cyl > 4, weights = 1/wt)'
    """
    check_model(model)
    for name in changes.keys() - set(_ARGUMENTS):
        raise TransregError(f"update has no argument named {name}.{suggest_name(name, _ARGUMENTS)}")
    old = model.spec
    vcov, cluster = changes.get("vcov"), changes.get("cluster")
    if "cluster" in changes and cluster is None:
        cluster = False
    if "vcov" in changes and vcov is None:
        model = model.with_fields(spec=(old := replace(old, vcov=None)))
    if formula is None and data is None and changes and changes.keys() <= {"vcov", "cluster"}:
        return attach_covariance(model, vcov, cluster)
    check_choice("na_action", na_action := changes.get("na_action", old.na_action), ("omit", "exclude", "fail"))
    text = old.formula if formula is None else update_formula(model.design.terms, formula)
    source = model.get_fitting_data().source if data is None else open_source(data)
    env = {**old.env, **parse_name_mapping("env", changes.get("env"))}
    if formula is not None:
        _check_names(formula, model.design.terms, source, env)
    arguments: dict[str, Any] = {}
    for role, column in ARRAY_ARGUMENT_COLUMNS.items():
        value = changes.get(role, getattr(old, role))
        if data is not None and role not in changes and value == f"`{column}`":
            value = _copy_array_argument(model, role, source)
        arguments[role], source = attach_argument(role, value, source)
    if "contrasts" in changes:
        contrasts = parse_contrasts(changes["contrasts"])
    else:
        contrasts = select_contrasts(old.contrasts, model.design.terms, expand_formula(text, source))
    required = old.required if data is None else ()  # they fix the rows of a search on the old data
    spec = replace(old, formula=text, na_action=na_action, contrasts=contrasts, env=env, required=required, **arguments)
    if data is not None:  # the search did not use these data
        spec = replace(spec, chosen_by=None)
    if changes.keys() & {"family", "link"}:  # another family has its own default link
        spec = replace(spec, family=changes.get("family", old.family), link=changes.get("link"))
        if spec.family is None and spec.link is not None:
            raise TransregError('a link needs a family. Give both, as in family="gaussian", link="log".')
    if spec.family != old.family:
        spec = replace(spec, theta=None, variance_power=None)
    if family_changes := {name: changes[name] for name in _FAMILY_ARGUMENTS if name in changes}:
        if spec.family is None:
            raise TransregError(f"{next(iter(family_changes))} is an argument of glm, so it needs a family.")
        spec = replace(spec, **family_changes)
    spec = _select_mixed_fit(spec, changes)
    updated = refit_model(
        model, spec.copy_env_vectors(), source, model.data_name if data is None else find_data_name(data)
    )
    warn_if_aliased(updated)
    warn_if_perfect(updated)
    return attach_covariance(updated, vcov, cluster)


def _select_mixed_fit(spec: ModelSpec, changes: Mapping[str, Any]) -> ModelSpec:
    """Return `spec` as that of a mixed model if its formula has a random-effect term and it has no family."""
    if spec.family is None and expand_terms(parse_formula(spec.formula)).random:
        check_choice("reml", reml := changes.get("reml", spec.reml is not False), (True, False))
        return replace(spec, reml=bool(reml))
    if "reml" in changes:
        raise TransregError("reml is an argument of lmer, so it needs a random-effect term such as (1 | g).")
    return replace(spec, reml=None)


def select_contrasts(contrasts: Mapping[str, Contrast], old: Terms, new: Terms) -> dict[str, Contrast]:
    """Return those `contrasts` of the `old` formula whose factors the `new` formula has."""

    def get_variable_label(key: str) -> str:
        return (
            format_label(Name(key))
            if format_label(Name(key)) in old.variable_labels
            else format_label(parse_expression(key))
        )

    return {key: contrast for key, contrast in contrasts.items() if get_variable_label(key) in new.variable_labels}


def _check_names(formula: str, old: Terms, source: Source, env: Mapping[str, object]) -> None:
    """Raise `FormulaError` for an unknown name in `formula`, since a misspelt `. - z` would silently keep z."""
    known = {".", *source.names, *env, *(node.name for node in old.variables if isinstance(node, Name))}
    for node in list_leaves(parse_formula(formula).right):
        if isinstance(node, Name) and node.name not in known:
            message = f"there is no column named {node.name}.{suggest_name(node.name, source.names)}"
            raise FormulaError(message, formula, node.span)


def _copy_array_argument(model: FittedModel, role: str, source: Source) -> Any:
    """Return the array that was passed as the argument `role`, with the old data's index so that rows align."""
    column = ARRAY_ARGUMENT_COLUMNS[role]
    if model.fitting_data is None or source.size not in (None, model.counts.total):
        raise TransregError(
            f"{role} was an array with a value for each of the old rows, so it does not carry over to this data. "
            f"Pass {role}= again, or {role}=None."
        )
    old = model.get_fitting_data().source.select((column,))
    values = old.map_rows(lambda block: BlockResult(np.atleast_2d(as_numbers(block.columns[column])), None, {}), None)
    return values == 1 if role == "subset" else values
