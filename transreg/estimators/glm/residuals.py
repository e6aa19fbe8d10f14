"""The residuals of a generalised linear model."""

import numpy as np
from scipy import special

from transreg.columns import Floats
from transreg.matrix.model_frame import ModelFrame
from transreg.models.response_model import ResponseModel
from transreg.passes.hashing import hash_rows

_MIN_TAIL_PROBABILITY = 1e-16  # keeps quantile residuals finite


def compute_glm_residuals(
    response_model: ResponseModel,
    residual_type: str | None,
    frame: ModelFrame,
    eta: Floats,
    dispersion: float,
    is_perfect: bool,
) -> Floats:
    """Return the residuals of `residual_type` (deviance if None) for `frame`, whose linear predictor is `eta`.

    The random part of a quantile residual is a hash of the row's index, so it does not depend on the block size.
    """
    family, link, y = response_model.family, response_model.link, frame.response
    assert y is not None
    weights, mu = np.ones(frame.size) if frame.weights is None else frame.weights, link.inverse(eta)
    difference, clipped_mu = y - mu, family.clip_mean(mu)
    if is_perfect:
        difference[weights > 0] = 0
    match residual_type:
        case "response":
            return difference
        case "working":
            return difference / link.mean_derivative(eta, clipped_mu)
        case "pearson":
            return difference * np.sqrt(weights / family.compute_variance(clipped_mu))
        case "quantile":
            lower, upper = family.compute_cdf_bounds(y, clipped_mu, weights, dispersion)
            uniform = hash_rows([frame.block.start + frame.get_block_indices(np.ones(frame.size, bool))]) / 2.0**64
            probability = lower + uniform * (upper - lower)
            return special.ndtri(np.clip(probability, _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY))
    return np.sign(difference) * np.sqrt(np.maximum(weights * family.compute_unit_deviance(y, clipped_mu), 0))
