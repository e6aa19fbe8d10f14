"""`lm`: fit a linear model from the user's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, overload

from transreg.estimators.fit_request import FitRequest
from transreg.estimators.linear.fit import build_model_spec, find_data_name
from transreg.estimators.linear.model import LinearModel
from transreg.estimators.refit import fit_least_squares
from transreg.public import public
lazy from transreg.models.grouped import GroupedModels


@overload
def lm(
    formula: str,
    data: object,
    *,
    weights: object = None,
    subset: object = None,
    offset: object = None,
    na_action: str = "omit",
    contrasts: Mapping[str, Any] | None = None,
    env: Mapping[str, object] | None = None,
    vcov: object = None,
    cluster: object = None,
    by: None = None,
) -> LinearModel: ...
@overload
def lm(
    formula: str,
    data: object,
    *,
    weights: object = None,
    subset: object = None,
    offset: object = None,
    na_action: str = "omit",
    contrasts: Mapping[str, Any] | None = None,
    env: Mapping[str, object] | None = None,
    vcov: object = None,
    cluster: object = None,
    by: str | Sequence[str],
) -> GroupedModels: ...
@public
def lm(
    formula: str,
    data: object,
    *,
    weights: object = None,
    subset: object = None,
    offset: object = None,
    na_action: str = "omit",
    contrasts: Mapping[str, Any] | None = None,
    env: Mapping[str, object] | None = None,
    vcov: object = None,
    cluster: object = None,
    by: str | Sequence[str] | None = None,
) -> Any:
    """Fit a linear model by least squares, from a formula in R's language.

    `weights`, `subset` and `offset` are each an expression as text, such as "1/x", or an array with a value for each
    row. `na_action` handles rows with missing values: "omit" drops them, "exclude" drops them but pads row results
    with NaN, and "fail" raises an error. `contrasts` maps a factor to a name such as "contr.sum" or
    to a matrix. `env` supplies constants and row-wise functions.

    `vcov` and `cluster` choose the errors that every verb will use: "HC0" to "HC3" for unequal spread, `newey_west()`
    for a time series, or a column such as "firm" whose rows may be correlated.

    A left side of `boxcox(y)` or `yeojohnson(y)` has its power estimated by maximum likelihood, and then frozen.
    `y ~ x | firm` absorbs a factor, and `y ~ w | x ~ z` fits by two-stage least squares with `z` as instrument for `x`.

    `by` names one or more columns. The result is then a mapping from each group of rows to its model, with one design
    for all groups. `coef`, `tidy`, `glance` and `predict` accept it, and `.failures` has the groups with no fit.

    >>> from transreg import coef, datasets
    >>> m = lm("log(dist) ~ log(speed)", datasets.load("cars"))
    >>> coef(m).round(4).to_dict()
    {'(Intercept)': -0.7297, 'log(speed)': 1.6024}
    """
    spec, source = build_model_spec(formula, data, weights, subset, offset, na_action, contrasts, env)
    return FitRequest(fit_least_squares, spec, find_data_name(data), vcov, cluster).run_fit(source, by)
