"""Each coefficient's standard error, test and interval."""

from functools import lru_cache

import numpy as np
import pandas as pd

from transreg.columns import Floats
from transreg.covariance.selection import resolve_covariance
from transreg.errors import TransregError, format_list, suggest_name
from transreg.linalg.distributions import check_level
from transreg.models.estimate import Estimate
from transreg.models.model import FittedModel, check_model
from transreg.printing import format_numbers
from transreg.public import public
from transreg.sources.results import as_index, label_values


def compute_coefficient_tests(model: FittedModel, estimate: Estimate) -> Floats:
    """Return the estimates, standard errors, test statistics and p-values, with shape (4, coefficients)."""
    tests = np.array([estimate.value, estimate.std_error, estimate.statistic, estimate.p_value])
    for label in model.breakpoint_terms:
        tests[3, model.design.names.index(label)] = np.nan
    return tests


@public
def vcov(model: FittedModel, type: object = None, cluster: object = None, *, vcov: object = None) -> pd.DataFrame:
    """The covariance matrix of the coefficients: the model's own, or for a `type` "iid", "HC0" to "HC3" or Newey-West.

    `cluster` allows for any correlation within clusters, by Bell and McCaffrey's CR2 unless `type` is given. It is
    a column or an expression such as "firm", two ways such as "firm + year",
    or a label for each row. `vcov` is another name for `type`, as the other verbs have it.

    >>> from transreg import datasets, lm
    >>> m = lm("dist ~ speed", datasets.load("cars"))
    >>> vcov(m).round(3)
                 (Intercept)  speed
    (Intercept)       45.677 -2.659
    speed             -2.659  0.173
    >>> vcov(m, type="HC3").round(3)
                 (Intercept)  speed
    (Intercept)       35.186 -2.390
    speed             -2.390  0.183
    """
    check_model(model)
    if type is not None and vcov is not None:
        raise TransregError("type and vcov are two names for one argument. Give only one.")
    covariance = (
        resolve_covariance(model, vcov, cluster) if type is None else resolve_covariance(model, type, cluster, "type")
    )
    matrix = model.estimate_coefficients(covariance).compute_vcov()
    return label_values(matrix, as_index(model.design.names), model.design.names)  # type: ignore[no-any-return]


@public
def confint(
    model: FittedModel,
    parm: object = None,
    level: float = 0.95,
    *,
    method: str | None = None,
    vcov: object = None,
    cluster: object = None,
) -> pd.DataFrame:
    """A confidence interval for each coefficient, or those that `parm` names. `vcov` and `cluster` are as in `summary`.

    A glm's intervals profile the likelihood, unless its errors are robust or `method` is "wald". With instruments,
    `method="anderson-rubin"` gives the endogenous coefficient an interval that is valid even if they are weak.

    >>> from transreg import datasets, lm
    >>> confint(lm("dist ~ speed", datasets.load("cars"))).round(2)
                 2.5 %  97.5 %
    (Intercept) -31.17   -3.99
    speed         3.10    4.77
    """
    check_model(model)
    check_level(level)
    names = model.design.names
    columns = list(range(len(names))) if parm is None else _find_coefficient_indices(parm, names)
    estimate = model.estimate_coefficients(resolve_covariance(model, vcov, cluster))
    limits = model.compute_confidence_intervals(estimate, columns, level, method)
    index = as_index(tuple(names[column] for column in columns))
    return label_values(limits, index, _format_limit_headers(level))  # type: ignore[no-any-return]


@lru_cache(maxsize=8)
def _format_limit_headers(level: float) -> tuple[str, ...]:
    return tuple(f"{percent.strip()} %" for percent in format_numbers([50 - 50 * level, 50 + 50 * level], 3))


def _find_coefficient_indices(parm: object, names: tuple[str, ...]) -> list[int]:
    """Return the indices of the names in `parm`. Numbers are rejected, because R counts from 1 and Python from 0."""
    requested = np.ravel(np.asarray(parm, object)).tolist()
    for name in requested:
        if not isinstance(name, str):
            raise TransregError(
                f"parm must name coefficients, not be {name!r:.60}. For another level, write confint(m, level=0.9)."
            )
        if name not in names:
            raise TransregError(
                f"there is no coefficient named {name}.{suggest_name(name, names)} "
                f"The coefficients are {format_list(names)}."
            )
    return [names.index(name) for name in requested]
