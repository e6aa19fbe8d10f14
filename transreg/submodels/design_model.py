"""Least-squares stand-ins for any model, which describe the geometry of its design."""

from transreg.estimators.linear.model import LinearModel
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import RFactorModel, as_r_factor_model
from transreg.solvers.least_squares import factorize_design


def as_least_squares(model: FittedModel) -> RFactorModel:
    """Return the least-squares fit of the design and response of `model`, under its prior weights.

    Unless `model` is that fit or holds its R factor, this takes one pass, which is cached. Such R factors are
    comparable between models, whereas a glm's depends on its own working weights.
    """
    if model.has_capability(Capability.SUMS_OF_SQUARES):
        return as_r_factor_model(model)

    def fit_least_squares() -> RFactorModel:
        triangle = model.least_squares_r_factor or factorize_design(model.get_fitting_data(), model.basis).r_factor
        return LinearModel(
            spec=model.spec,
            data_name=model.data_name,
            basis=model.basis,
            r_factor=triangle,
            counts=model.counts,
            fitting_data=model.fitting_data,
        )

    return model.get_or_build(LinearModel, fit_least_squares)


def get_design_model(model: FittedModel) -> RFactorModel:
    """Return a model whose R factor is that of the design columns of `model`, without a pass for an lm or a glm."""
    if model.has_capability(Capability.DEVIANCE_REFITS):
        return as_r_factor_model(model)
    return as_least_squares(model)
