"""Further initial values for a likelihood that may have several local maxima."""

import math
from collections.abc import Iterator

import numpy as np

from transreg.columns import Floats
from transreg.linalg.r_factor import solve_r_factor
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.passes.hashing import hash_rows
from transreg.solvers.glm.families import Binomial, Family, Gamma, Gaussian, InverseGaussian, NegativeBinomial, Tweedie
from transreg.solvers.glm.links import Link
from transreg.solvers.glm.scoring import GlmLikelihood
from transreg.solvers.least_squares import WorkingResponse, factorize_design

_RANDOM_FIT_COUNT = 6
_WEIGHT_EXPONENT = 4  # the weights u^-4, for uniform u, are dominated by a few rows
_PERTURBATION = 0.1  # relative to each parameter
_INITIAL_MEAN_FRACTION = 0.01  # of the mean response, mixed into each row's so that its link is finite
_LINK_POWERS = {"1/mu^2": -2, "inverse": -1, "log": 0, "sqrt": 0.5, "identity": 1}


def is_concave(family: Family, link: Link) -> bool:
    """Return whether the log-likelihood is concave in eta for every response, so that it has one maximum.

    With V(mu) = mu^p and eta = mu^k, that holds for 1 - p <= k <= 2 - p.
    """
    match family:
        case Binomial():
            return link.name != "cauchit"
        case Gaussian():
            return link.name == "identity"
        case NegativeBinomial() if math.isfinite(family.theta):
            return link.name == "log"
        case Tweedie():
            power = family.variance_power
        case _:
            power = 3 if isinstance(family, InverseGaussian) else 2 if isinstance(family, Gamma) else 1
    return 1 - power <= _LINK_POWERS[link.name] <= 2 - power


def iter_starts(rows: FittingData, likelihood: GlmLikelihood, parameters: Floats, mean: float) -> Iterator[Floats]:
    """Yield seeded initial parameters, given those of one maximum and the `mean` response.

    The first perturbs `parameters`, which leaves a saddle point. The next fits a constant mean. The others fit link(y)
    under weights that a few rows dominate, like the elemental subsets of robust regression (Rousseeuw and Leroy 1987).
    """
    yield parameters * np.random.default_rng(0).normal(1, _PERTURBATION, len(parameters))
    family, link = likelihood.family, likelihood.link
    for seed in range(1 + _RANDOM_FIT_COUNT):

        def build_working_response(frame: ModelFrame, seed: int = seed) -> WorkingResponse:
            assert frame.response is not None
            fraction = _INITIAL_MEAN_FRACTION if seed else 1.0
            eta = link.forward(family.clip_mean((1 - fraction) * frame.response + fraction * mean))
            indices = frame.block.start + frame.get_block_indices(np.ones(frame.size, bool))
            uniform = hash_rows([indices, np.full(frame.size, seed)]) / 2.0**64
            weights = np.where(np.isfinite(eta), (uniform + 0.01) ** -_WEIGHT_EXPONENT if seed else 1.0, 0)
            response = np.where(np.isfinite(eta), eta if frame.offset is None else eta - frame.offset, 0)
            return WorkingResponse(response, weights if frame.weights is None else weights * frame.weights)

        r_factor = factorize_design(rows, likelihood.basis, build_working_response).r_factor
        yield r_factor.append_level_effects(solve_r_factor(r_factor).working)
