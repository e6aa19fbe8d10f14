"""Selection of a covariance from the `vcov` and `cluster` arguments of a model or a verb."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from transreg.columns import Mask
from transreg.errors import TransregError, check_choice, format_list, warn
from transreg.matrix.model_spec import NeweyWest
from transreg.models.covariance import NEWEY_WEST, Covariance, Meat
from transreg.models.model import FittedModel
from transreg.sources import Source
lazy from transreg.covariance.clusters import attach_clusters, learn_clusters
lazy from transreg.covariance.cr2 import compute_cr2_meat
lazy from transreg.covariance.newey_west import compute_newey_west_meat, learn_time_variable
lazy from transreg.covariance.sandwich import LEVERAGE_EXPONENTS, compute_cluster_meat, compute_row_meat

_ORDINARY_TYPES = ("iid", "const")
_SYMMETRY_TOLERANCE = 1e-6  # on the correlation scale, so that a matrix rounded to 7 digits is accepted


def resolve_covariance(
    model: FittedModel, vcov: object = None, cluster: object = None, argument: str = "vcov"
) -> Covariance:
    """Return the covariance that `vcov` and `cluster` select, or the model's default if both are None.

    A type from "HC0" to "HC3" alone keeps the model's clusters, and `cluster=False` removes them. `argument` is the
    name of the `vcov` parameter in error messages.
    """
    spec = model.spec
    if vcov is None and cluster is None:
        if spec.vcov is None and not spec.cluster:
            return model.get_default_covariance()
        return model.get_or_compute_summary(
            Covariance, lambda: _estimate_covariance(model, spec.vcov, spec.cluster, model.get_fitting_data().source)
        )
    if not isinstance(vcov, str | NeweyWest | None) and argument == "vcov":
        if cluster is not None:
            raise TransregError('with cluster=, vcov must name a type such as "HC1". A matrix is used unchanged.')
        return _build_supplied_covariance(model, vcov)
    kind, cluster_expressions, source = _merge_arguments(model, vcov, cluster, argument)
    if (kind, cluster_expressions) == (spec.vcov, spec.cluster) and (cluster is None or isinstance(cluster, str)):
        return resolve_covariance(model)
    if kind is None and not cluster_expressions:
        return model.get_default_covariance()
    arguments = kind, cluster_expressions, source or model.get_fitting_data().source
    covariance = _estimate_covariance(model, *arguments)
    _get_arguments_by_covariance(model)[covariance] = arguments
    return covariance


def resolve_matching_covariance(auxiliary: FittedModel, model: FittedModel, covariance: Covariance) -> Covariance:
    """Return the covariance of `auxiliary`, a fit to the rows of `model`, by the estimator that gave `covariance`.

    `auxiliary` has the specification of `model`. If `covariance` is a supplied matrix, the model's own estimator is
    used.
    """
    if covariance.is_ordinary:
        return auxiliary.get_default_covariance()
    arguments = _get_arguments_by_covariance(model).get(covariance)
    return resolve_covariance(auxiliary) if arguments is None else _estimate_covariance(auxiliary, *arguments)


def _get_arguments_by_covariance(model: FittedModel) -> WeakKeyDictionary[Covariance, Any]:
    """Return the arguments of each live covariance that overrode the model's. A covariance itself holds no data."""
    return model.get_or_build("covariance arguments", WeakKeyDictionary)


def attach_covariance(model: FittedModel, vcov: object = None, cluster: object = None) -> FittedModel:
    """Return a copy of `model` whose default covariance is that of `vcov` and `cluster`, estimated immediately."""
    if vcov is None and cluster is None and model.spec.vcov is None and not model.spec.cluster:
        return model
    if not isinstance(vcov, str | NeweyWest | None):
        raise TransregError(
            'a model\'s vcov is "iid", a type from "HC0" to "HC3", or newey_west(), since a refit must estimate it '
            "again. Pass a matrix to the verb instead, as in summary(m, vcov=matrix)."
        )
    kind, cluster_expressions, source = _merge_arguments(model, vcov, cluster, "vcov")
    rows = replace(model.get_fitting_data(), source=source) if source else model.get_fitting_data()
    if cluster_expressions:  # the fitting data must include the cluster columns
        rows = learn_clusters(model, cluster_expressions, rows.source)[1]
    elif isinstance(kind, NeweyWest):
        rows = learn_time_variable(model, kind, rows.source)[1]
    spec = replace(model.spec, vcov=kind, cluster=cluster_expressions, has_ordinary_errors=vcov in _ORDINARY_TYPES)
    updated = model.with_fields(spec=spec, fitting_data=rows)
    updated.summaries.pop(Covariance, None)
    resolve_covariance(updated)
    return updated


def _merge_arguments(
    model: FittedModel, vcov: Any, cluster: object, argument: str
) -> tuple[str | NeweyWest | None, tuple[str, ...], Source | None]:
    """Return the type and cluster expressions, with the model's as defaults, and the source if `cluster` was passed."""
    spec, has_cluster = model.spec, cluster is not None and cluster is not False
    if isinstance(vcov, str) and vcov.lower() in ("cr2", "cluster"):
        raise TransregError(
            f'clustered errors are chosen by cluster="firm", which gives CR2. Omit {argument}="{vcov}".'
        )
    if not isinstance(vcov, NeweyWest):
        check_choice(argument, vcov, (None, *LEVERAGE_EXPONENTS, *(() if has_cluster else _ORDINARY_TYPES)))
    elif has_cluster:
        raise TransregError(
            'newey_west and cluster= are two kinds of error. For a panel, newey_west(time="year") allows for '
            "correlation across units and over time, and cluster= for any correlation within a unit. Give one."
        )
    if vcov in _ORDINARY_TYPES:
        return None, (), None
    if model.random_effect_groups and (vcov is not None or has_cluster):
        raise TransregError(
            "robust and clustered errors do not apply to a mixed model, whose own errors allow for its groups. "
            "For them, use lm with cluster=."
        )
    if has_cluster:
        return vcov or (spec.vcov if spec.cluster else None), *attach_clusters(model, cluster)
    keeps_clusters = cluster is None and not isinstance(vcov, NeweyWest)
    return spec.vcov if vcov is None else vcov, spec.cluster if keeps_clusters else (), None


def _estimate_covariance(
    model: FittedModel, kind: str | NeweyWest | None, cluster_expressions: tuple[str, ...], source: Source
) -> Covariance:
    """Return the robust covariance, and warn about each coefficient whose standard error is NaN."""
    result, unit_leverage_rows = model.get_default_covariance(), None
    clustering = learn_clusters(model, cluster_expressions, source) if cluster_expressions else None
    if model.statistics.residual_df <= 0 or not model.covariance_size:  # no estimator is defined
        if cluster_expressions and model.solution.rank:
            warn("the clustered standard errors are NaN: the fit has no residual degrees of freedom.")
        return replace(result, sigma=np.nan) if model.solution.rank else result
    if isinstance(kind, NeweyWest):
        meat, df, title = compute_newey_west_meat(model, kind, source)
        result = replace(result, kind=NEWEY_WEST, title=title, df=min(df, model.statistics.residual_df))
    elif clustering is None:
        assert kind is not None
        meat, unit_leverage_rows = compute_row_meat(model, kind)
        result = replace(result, kind=kind, title=f"heteroskedasticity-consistent ({kind})")
    else:
        with source.limit_blas_threads():
            if kind is None:
                meat, df_approximation = compute_cr2_meat(model, *clustering)
                result = replace(result, df_approximation=df_approximation)
            else:
                meat = compute_cluster_meat(model, kind, *clustering)
        kind, names = kind or "CR2", tuple(clustering[0].labels)
        descriptions = (f"{name} ({count:,} clusters)" for name, count in zip(names, meat.cluster_counts, strict=True))
        title = f"clustered ({kind}) by {' and '.join(descriptions)}"
        result = replace(result, kind=kind, title=title, cluster_names=names, df=min(meat.cluster_counts) - 1)
    if meat.leverage_one.size and (model.is_perfect or LEVERAGE_EXPONENTS.get(result.kind) == 0):
        if not model.is_perfect:
            warn(
                f"the leverage is 1 in {unit_leverage_rows}. "
                f"{kind} takes such a row to be free of error, and may be too low."
            )
        meat = meat._replace(leverage_one=meat.leverage_one[:, :0])
    result = replace(result, meat=_add_smoothing_bias(model, meat))
    coefficients = model.estimate_coefficients(result)
    nan_indices = np.flatnonzero(np.isfinite(coefficients.value) & np.isnan(coefficients.std_error))
    if nan_names := [model.design.names[j] for j in nan_indices]:
        reason = _explain_nan_error(meat, unit_leverage_rows)
        warn(f"the {result.kind} standard error is NaN for {format_list(nan_names)}: {reason}")
    return result


def _add_smoothing_bias(model: FittedModel, meat: Meat) -> Meat:
    """Return `meat` plus the squared bias of any penalty S, V S V / phi, which the Bayesian covariance V includes."""
    if model.penalty is None:
        return meat
    root = model.solution.working_root
    bias = model.statistics.dispersion * (root.T * model.penalty) @ root
    return meat._replace(matrix=meat.matrix + bias, unsigned_diagonal=meat.unsigned_diagonal + bias.diagonal())


def _explain_nan_error(meat: Meat, unit_leverage_rows: object) -> str:
    if meat.leverage_one.size and meat.cluster_counts:
        return (
            "one cluster alone decides the estimate, so no other cluster shows how much it varies. "
            "Merge rare levels, or write the cluster after the bar if it is also a term."
        )
    if meat.leverage_one.size:
        return (
            f"the leverage is 1 in {unit_leverage_rows}, so leaving that out leaves no estimate to compare with. "
            "Merge rare levels."
        )
    if len(meat.cluster_counts) > 1:
        return "clustering in several ways gave a variance that is not positive. Use only the coarsest one."
    if meat.cluster_counts:
        return "the residuals that determine it sum to zero in every cluster, as when the cluster is also a term."
    return "the residuals that determine it are all zero."


def _build_supplied_covariance(model: FittedModel, supplied: Any) -> Covariance:
    """Return a covariance from a matrix for all coefficients or, as R's sandwich returns, for the estimable ones.

    A DataFrame is matched by its labels.
    """
    is_estimable = model.solution.is_estimable
    names = pd.Index(model.design.names)
    if isinstance(supplied, pd.DataFrame) and not isinstance(supplied.columns, pd.RangeIndex):
        supplied = _align_by_name(supplied, names, is_estimable)
    try:
        matrix = np.array(supplied, float)
    except TypeError, ValueError:
        matrix = np.zeros(0)
    rank = int(is_estimable.sum())
    if matrix.shape == (len(is_estimable), len(is_estimable)):
        matrix = matrix[np.ix_(is_estimable, is_estimable)]
    if matrix.shape != (rank, rank):
        raise TransregError(
            f'vcov must be a type from "HC0" to "HC3", or a {rank} by {rank} matrix of numbers, not {supplied!r:.60}.'
        )
    is_unknown = np.isnan(matrix.diagonal())
    matrix[is_unknown] = matrix[:, is_unknown] = 0
    if not np.isfinite(matrix).all() or (matrix.diagonal() < 0).any():
        raise TransregError(
            "vcov is not a covariance matrix: it has a negative variance or an entry that is not finite."
        )
    scale = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    correlation = matrix / scale / scale[:, None]
    if not np.allclose(correlation, correlation.T, rtol=0, atol=_SYMMETRY_TOLERANCE):
        raise TransregError("vcov is not a covariance matrix: it is not symmetric.")
    rotation = np.zeros((rank, model.covariance_size))
    rotation[:, :rank] = scale[:, None] * np.linalg.inv(model.solution.root[is_estimable, :rank]).T
    meat = Meat(correlation, correlation.diagonal(), np.eye(rank)[:, is_unknown])
    title = "from the supplied covariance matrix"
    levels_from = rank if model.design.absorbed else None
    return replace(
        model.get_default_covariance(),
        meat=meat,
        kind="supplied",
        title=title,
        rotation=rotation,
        uncovered_start=levels_from,
    )


def _align_by_name(supplied: pd.DataFrame, names: pd.Index[str], is_estimable: Mask) -> pd.DataFrame:
    if supplied.columns.equals(names) or supplied.columns.equals(names[is_estimable]):
        return supplied
    if not (supplied.columns.is_unique and supplied.index.is_unique):
        raise TransregError("vcov repeats a label. To match by position, use .to_numpy() on it.")
    if missing_names := [
        name for name in names[is_estimable] if name not in supplied.columns or name not in supplied.index
    ]:
        raise TransregError(
            f"vcov has no row and column for {format_list(missing_names)}. To match by position, use .to_numpy()."
        )
    return supplied.loc[names[is_estimable], names[is_estimable]]
