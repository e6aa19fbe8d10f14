"""The sampling error of a calibrated mean: the calibration's sandwich, and what it leaves of the initial mean's."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.covariance.selection import resolve_covariance
from transreg.errors import TransregError
from transreg.estimators.glm.model import GeneralisedModel
from transreg.matrix.design import Design
from transreg.matrix.model_frame import ModelFrame, build_model_frame
from transreg.matrix.model_spec import NeweyWest
from transreg.models.covariance import Covariance
from transreg.models.linear_predictor import LinearPredictor
from transreg.models.model import FittedModel
from transreg.retransformation.initial_mean import InitialMean
from transreg.retransformation.spread import has_cheap_leverages, is_unpenalised_regression


def choose_robust_kind(design: Design) -> str:
    """Return "HC3", or "HC1" if secondary fixed effects have too many levels to compute leverages."""
    return "HC3" if has_cheap_leverages(design) else "HC1"


def resolve_sandwich(calibrated: FittedModel, vcov: object, cluster: object, adjusts_df: bool) -> Covariance:
    """Return the robust covariance. With `adjusts_df`, that of independent rows has the df that heavy tails leave."""
    if not isinstance(vcov, str | NeweyWest | None):
        raise TransregError(
            "the mean on the original scale has parameters of its own, which a supplied matrix does not cover. "
            'Name a kind of error, such as vcov="HC3", or use target="smearing".'
        )
    arguments = (choose_robust_kind(calibrated.design), False) if vcov in ("iid", "const") else (vcov, cluster)
    covariance = resolve_covariance(calibrated, *arguments)
    if not adjusts_df or not has_independent_rows(covariance):
        return covariance
    return replace(covariance, df=min(covariance.df, get_score_shape(calibrated).df))


def resolve_model_covariance(model: FittedModel, vcov: object, cluster: object) -> Covariance | None:
    """Return the covariance of `model` if its calibration lacks some columns, as with smooths or instruments."""
    return None if is_unpenalised_regression(model) else resolve_covariance(model, vcov, cluster)


def has_independent_rows(covariance: Covariance) -> bool:
    return covariance.kind.startswith("HC") and not covariance.cluster_names


class ScoreShape(NamedTuple):
    """The effective number of rows in the sum of the squared scores (Kish, 1965), and the skewness of the scores' sum.

    `df` is under half of Satterthwaite's value, which is too high because a sample understates a heavy tail.
    """

    df: float
    skewness: float


def get_score_shape(calibrated: FittedModel) -> ScoreShape:
    return calibrated.get_or_build("score shape", lambda: _estimate_score_shape(calibrated))


def _estimate_score_shape(calibrated: FittedModel) -> ScoreShape:
    compute_working, unit = calibrated.build_working_evaluator(), calibrated.statistics.sigma or 1.0

    def sum_powers(frame: ModelFrame) -> Floats:
        residuals, weights = compute_working(frame)
        scores = residuals / unit * (1 if weights is None else weights)
        squares = np.square(scores)
        return np.array([squares.sum(), squares @ scores, squares @ squares])

    power_sums: Floats = calibrated.get_fitting_data().reduce(sum_powers, np.add)
    second, third, fourth = power_sums
    if not 0 < fourth < math.inf:
        return ScoreShape(math.inf, 0.0)
    return ScoreShape(float(second**2 / fourth), float(third / second**1.5))


def build_model_predictor(model: FittedModel, initial_mean: InitialMean) -> LinearPredictor | None:
    """Return the model's linear predictor with its errors, or None if the calibration removes them all."""
    if initial_mean.is_linear and not model.breakpoint_terms and is_unpenalised_regression(model):
        return None
    return model.build_linear_predictor(model.get_default_covariance(), original_scale=True)


def count_initial_errors(model: FittedModel, initial_mean: InitialMean, predictor: LinearPredictor | None) -> int:
    """Return the number of parameters in the Jacobian of link(m), given the result of `build_model_predictor`."""
    model_count = 0 if predictor is None else model.covariance_size + (predictor.power is not None)
    return model_count + initial_mean.spread_error_count


def regress_initial_errors(
    model: FittedModel, initial_mean: InitialMean, calibrated: GeneralisedModel
) -> Floats | None:
    """Return the coefficients of link(m)'s Jacobian on the calibration's columns, or None if it is in their span."""
    design, predictor = model.design, build_model_predictor(model, initial_mean)
    if not (count := count_initial_errors(model, initial_mean, predictor)):
        return None
    if initial_mean.compute_latent_variance is not None:
        # The calibration's errors ignore the random effects, so the model's errors count in full.
        return np.zeros((calibrated.design.parameter_count, count))
    r_factor = calibrated.compute_extended_r_factor(
        lambda frame: initial_mean.linearise(build_model_frame(design, frame.block), predictor)[1], count
    )
    r, root, width = r_factor.r, calibrated.solution.working_root, calibrated.r_factor.width
    working: Floats = root @ (root.T @ (r[:, :width].T @ r[:, width:]))
    if not design.absorbed:  # Model kind: fixed effects add a parameter per level
        return working
    return np.array([r_factor.append_level_effects(column, k) for k, column in enumerate(working.T)]).T
