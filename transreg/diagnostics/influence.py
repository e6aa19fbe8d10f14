"""Influence measures: the effect on the fit of deleting each row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Floats, Mask
from transreg.errors import check_choice
from transreg.estimators.linear.fit import warn_if_perfect
from transreg.matrix.model_frame import ModelFrame
from transreg.models.fit_statistics import divide_or_nan
from transreg.models.model import FittedModel, check_model
from transreg.models.scores import RowInfluence, WorkingResiduals
from transreg.public import public
from transreg.sources import BlockResult
from transreg.sources.source import RowErrors

_LEVERAGE_ONE_MESSAGE = "the leverage is 1 in", ". The fit must pass through such a row, so its influence is NaN."


class DeletionInfluence(NamedTuple):
    """The influence of a block's rows by Pearson and by deviance residuals, which are identical for least squares.

    For a glm, deletion is approximated by one scoring step, as in R (Williams 1987).
    """

    pearson: RowInfluence
    deviance: RowInfluence  # with sigma = sqrt(deviance / residual df)
    has_known_dispersion: bool = False

    @property
    def standardised(self) -> Floats:
        return self.deviance._replace(sigma=self.pearson.sigma).standardised

    @property
    def studentised(self) -> Floats:
        if self.pearson is self.deviance:
            return self.pearson.studentised
        pearson, deviance = self.pearson, self.deviance.residual
        deviance_change = deviance**2 + pearson.hat * pearson.residual**2 / pearson.one_minus_hat
        signed_root: Floats = np.sign(deviance) * np.sqrt(deviance_change)
        return signed_root / (1 if self.has_known_dispersion else self.deviance.deleted_sigma)


def build_row_influence_evaluator(model: FittedModel) -> Callable[[ModelFrame], DeletionInfluence]:
    """Return a function from a frame of training rows to its `DeletionInfluence`."""
    evaluate_influence = model.build_score_evaluator()
    if model.response_model.has_additive_errors:
        return lambda frame: DeletionInfluence(influence := evaluate_influence(frame), influence)
    evaluate_residuals, deviance_sigma = model.build_residual_evaluator("deviance"), _compute_deviance_sigma(model)
    has_known_dispersion = model.response_model.has_equal_dispersion_assumption  # as in R, negbin's is estimated

    def evaluate_frame(frame: ModelFrame) -> DeletionInfluence:
        influence = evaluate_influence(frame)
        deviance = influence._replace(
            residual=np.where(influence.hat < 1, evaluate_residuals(frame), 0), sigma=deviance_sigma
        )
        pearson = influence._replace(
            residual=np.copysign(influence.residual, deviance.residual)
        )  # for a decreasing link
        return DeletionInfluence(pearson, deviance, has_known_dispersion)

    return evaluate_frame


def collect_leverage_one_errors(frame: ModelFrame, has_leverage_one: Mask) -> RowErrors:
    """Return the row errors that warn of the rows in the mask `has_leverage_one`."""
    return (
        {_LEVERAGE_ONE_MESSAGE: frame.block.sample_rows(frame.get_block_indices(has_leverage_one))}
        if has_leverage_one.any()
        else {}
    )


@public
def hatvalues(model: FittedModel) -> Any:
    """Return each row's leverage: the weight of its own response in its fitted value.

    As in R, rows of zero weight are omitted, and rows padded by na_action="exclude" are 0.

    >>> from transreg import lm
    >>> hatvalues(lm("y ~ x", {"y": [1, 3, 2, 5], "x": [1, 2, 3, 4]})).round(6).tolist()
    [0.7, 0.3, 0.3, 0.7]
    """
    check_model(model)
    evaluate_influence = model.build_score_evaluator()
    return _map_weighted_rows(model, lambda frame: (evaluate_influence(frame).hat, {}), excluded=0)


@public
def rstandard(model: FittedModel, type: str = "deviance") -> Any:
    """Each residual divided by its own standard error. For a glm, `type` is "deviance" or "pearson".

    >>> from transreg import datasets, lm
    >>> rstandard(lm("dist ~ speed", datasets.load("cars"))).head(3).round(3).tolist()
    [0.266, 0.819, -0.401]
    """
    check_choice("type", type, ("deviance", "pearson"))
    return _map_influence_measure(
        model, lambda influence: (influence.pearson if type == "pearson" else influence).standardised
    )


@public
def rstudent(model: FittedModel) -> Any:
    """Return each residual divided by its standard error estimated without that row: the t statistic of an outlier.

    >>> from transreg import datasets, lm
    >>> rstudent(lm("dist ~ speed", datasets.load("cars"))).head(3).round(3).tolist()
    [0.263, 0.816, -0.398]
    """
    return _map_influence_measure(model, lambda influence: influence.studentised)


@public
def cooks_distance(model: FittedModel) -> Any:
    """Return Cook's distance: the scaled change in all fitted values when each row is deleted.

    >>> from transreg import datasets, lm
    >>> distances = cooks_distance(lm("dist ~ speed", datasets.load("cars")))
    >>> int(distances.idxmax()), round(float(distances.max()), 3)
    (48, 0.34)
    """
    return _map_influence_measure(model, lambda influence: influence.pearson.cooks_distance)


@public
def dffits(model: FittedModel) -> Any:
    """Return the change in each row's fitted value when that row is deleted, in standard errors.

    >>> from transreg import datasets, lm
    >>> dffits(lm("dist ~ speed", datasets.load("cars"))).head(3).round(3).tolist()
    [0.095, 0.294, -0.11]
    """
    return _map_influence_measure(model, lambda influence: influence.deviance.dffits)


@public
def dfbetas(model: FittedModel) -> Any:
    """Return the change in each coefficient when each row is deleted, in standard errors. Aliased ones are omitted.

    >>> from transreg import datasets, lm
    >>> dfbetas(lm("dist ~ speed", datasets.load("cars"))).head(2).round(3)
       (Intercept)  speed
    0        0.094 -0.086
    1        0.292 -0.267
    """
    check_model(model)
    warn_if_perfect(model)
    evaluator, is_finite = model.build_score_evaluator(), np.isfinite(model.estimates)
    if not model.response_model.has_additive_errors:
        evaluator = replace(
            evaluator, compute_working=_build_deviance_residual_evaluator(model), sigma=_compute_deviance_sigma(model)
        )
    unscaled = model.estimate_coefficients(replace(model.get_default_covariance(), sigma=1.0))[is_finite]
    directions = (unscaled.jacobian / unscaled.std_error).T

    def evaluate_frame(frame: ModelFrame) -> tuple[Floats, RowErrors]:
        values, leverage_one = np.empty((len(directions), frame.size)), np.empty(frame.size, bool)
        for chunk, q, influence in evaluator.iter_scores(frame):
            deleted_sigma = influence.deleted_sigma
            q *= influence.residual / (influence.one_minus_hat * np.where(deleted_sigma > 0, deleted_sigma, np.nan))
            values[:, chunk], leverage_one[chunk] = directions @ q, influence.hat == 1
        return values, collect_leverage_one_errors(frame, leverage_one)

    names = [name for name, estimated in zip(model.design.names, is_finite, strict=True) if estimated]
    return _map_weighted_rows(model, evaluate_frame, names, excluded=0)


def _compute_deviance_sigma(model: FittedModel) -> float:
    return float(divide_or_nan(model.statistics.deviance, model.statistics.residual_df) ** 0.5)


def _build_deviance_residual_evaluator(model: FittedModel) -> Callable[[ModelFrame], WorkingResiduals]:
    """Return an evaluator of deviance residuals with the scale and sign of working residuals.

    The two differ in sign under a decreasing link.
    """
    working, residuals = model.build_working_evaluator(), model.build_residual_evaluator("deviance")

    def evaluate_frame(frame: ModelFrame) -> WorkingResiduals:
        values, weights = working(frame)
        assert weights is not None
        return WorkingResiduals(
            np.where(weights > 0, np.copysign(residuals(frame), values) / np.sqrt(weights), 0), weights
        )

    return evaluate_frame


def _map_influence_measure(model: FittedModel, measure: Callable[[DeletionInfluence], Floats]) -> Any:
    check_model(model)
    warn_if_perfect(model)
    evaluate_influence = build_row_influence_evaluator(model)

    def evaluate_frame(frame: ModelFrame) -> tuple[Floats, RowErrors]:
        influence = evaluate_influence(frame)
        return measure(influence), collect_leverage_one_errors(frame, influence.pearson.hat == 1)

    return _map_weighted_rows(model, evaluate_frame)


def _map_weighted_rows(
    model: FittedModel,
    evaluate_frame: Callable[[ModelFrame], tuple[Floats, RowErrors]],
    names: Sequence[str] | None = None,
    excluded: float = np.nan,
) -> Any:
    """Return the row result of `evaluate_frame` for rows with positive weight. Padded rows are set to `excluded`."""
    is_padded = model.design.na_action == "exclude"

    def process_frame(frame: ModelFrame) -> BlockResult:
        values, row_errors = evaluate_frame(frame)
        values, is_included, _ = frame.to_block_result(np.atleast_2d(values), is_padded)
        if is_padded and frame.rows is not None:
            values[:, np.delete(np.arange(frame.block.size), frame.rows)] = excluded
        if frame.weights is not None and not frame.weights.all():
            is_included = np.ones(frame.block.size, bool) if is_included is None else is_included.copy()
            is_included[frame.get_block_indices(frame.weights == 0)] = False
        return BlockResult(values, is_included, row_errors)

    return model.get_fitting_data().source.map_rows(model.get_fitting_data().build_block_function(process_frame), names)
