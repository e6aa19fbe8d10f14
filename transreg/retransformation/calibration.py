"""The expected response of a model with a transformed left side, under constant or varying spread.

An initial mean m(x) averages the inverse transform over the errors that `spread.py` gives the row. The response is then
regressed on the model's columns with link(m) as an offset: by quasi-Poisson if it is bounded on one side,
quasi-binomial if on both, and least squares if on neither. The score equations of this calibration make the fitted
means sum to the observed totals, overall and in each of the model's groups. Its covariance is a sandwich.

If a score test is significant, link(m) is also a column: after the asinh of profits and losses, m can be many times
too steep, which no combination of the model's columns corrects.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats, Mask
from transreg.errors import DataError
from transreg.estimators.glm.fit import fit_basis
from transreg.estimators.glm.model import GeneralisedModel, IrlsResult
from transreg.formula.ast import Name
from transreg.linalg.r_factor import RFactor
from transreg.linalg.residual_factor import compute_residual_factor
from transreg.matrix.centring import CentredDesign
from transreg.matrix.design import Design, Variable
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame, build_model_frame
from transreg.matrix.term_subset import drop_term_columns
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.model import FittedModel
from transreg.models.response_inversion import get_response_range
from transreg.models.scale import ResponseScale
from transreg.passes.hashing import hash_rows
from transreg.retransformation.calibration_errors import (
    choose_robust_kind,
)
from transreg.retransformation.initial_mean import InitialMean, infer_support
from transreg.retransformation.second_order import SecondOrderTerms
from transreg.retransformation.smearing import get_smearing_estimator
from transreg.retransformation.spread import get_spread, is_unpenalised_regression
from transreg.solvers.glm.irls import enable_frame_cache
from transreg.sources import Block
from transreg.transforms.expression import Constant, Expr

_FAMILIES = {"identity": "gaussian", "log": "quasipoisson", "logit": "quasibinomial"}
_MIN_SCORE_T = 2  # an unnecessary link(m) column adds 20% to the errors
_MAX_NOISY_SPREAD_ROWS = 2**13  # with more rows, the sampling variance of the spread is negligible


class Calibration(NamedTuple):
    """The state that gives the mean without the data. See `CalibratedMean` and `InitialMean` for the fields."""

    r_factor: RFactor
    scoring: IrlsResult
    covariance: Covariance | None
    error_coefficients: Floats | None
    is_rescaled: bool
    second_order: SecondOrderTerms | None = None
    uses_spread: bool = False  # false in a file of format version 2
    skewness: float = 0.0
    is_saturated: bool = False


class WeightedCalibration(Calibration):
    """The calibration for rows whose weights are known."""


class SmearingMeanMarker(NamedTuple):
    """Marks a model saved in format version 1, whose mean was Duan's estimate."""


@dataclass(frozen=True, eq=False)
class _CalibrationData(FittingData):
    model_design: Design = field(kw_only=True)
    initial_mean: InitialMean = field(kw_only=True)

    def build_frame_reader(self) -> Callable[[Block], ModelFrame]:
        design, initial_mean, (origin, unit, *_) = self.model_design, self.initial_mean, self.initial_mean.support

        def read_block(block: Block) -> ModelFrame:
            frame = initial_mean(build_model_frame(design, block))
            assert frame.offset is not None
            if (is_undefined := ~np.isfinite(frame.offset)).any():
                raise build_undefined_mean_error(initial_mean.scale, frame, is_undefined, "the fit takes")
            return replace(frame, response=(initial_mean.scale.get_observed(frame) - origin) / unit)

        return read_block


def build_calibration_design(
    model: FittedModel, second: SecondOrderTerms | None, rescaled: bool, by_weight: bool
) -> CentredDesign:
    """Return the model's centred design, extended by any intercept, `second`, link(m) and 1 / weight.

    Refitting a term would undo its penalty, so a penalised model keeps only its groups, and one with instruments none.
    """
    design, terms = model.design, model.design.terms
    labels = [] if _has_calibration_constant(model) else ["(constant)"]
    if second is not None:
        labels += [f"(spread {k})" for k in range(len(second.terms))]
    if rescaled:
        labels.append("(start)")
    if by_weight:
        labels.append("(1/weights)")
    extra_variables = tuple(Variable(label, Expr(Constant(1.0), (), np.ones(1))) for label in labels)
    extra_terms = tuple((len(design.variables) + k,) for k in range(len(labels)))
    terms = replace(terms, variables=(*terms.variables, *map(Name, labels)), terms=(*terms.terms, *extra_terms))
    extended_design = replace(design, terms=terms, variables=(*design.variables, *extra_variables))
    basis = CentredDesign(
        extended_design, np.append(model.basis.shift[:-1], np.zeros(len(labels) + 1)), model.basis.raw_powers
    )
    if is_unpenalised_regression(model):
        return basis
    keeps_groups, blocks = model.has_capability(Capability.CONDITIONAL_MEAN), design.non_intercept_blocks
    return drop_term_columns(
        basis, [k for k, block in enumerate(blocks) if not (keeps_groups and block.is_categorical)]
    )


def _has_calibration_constant(model: FittedModel) -> bool:
    """Return whether the model's columns that the calibration keeps span a constant."""
    terms = model.design.terms
    return terms.has_constant if model.has_capability(Capability.CONDITIONAL_MEAN) else bool(terms.intercept)


def build_undefined_mean_error(scale: ResponseScale, frame: ModelFrame, is_undefined: Mask, cause: str) -> DataError:
    return DataError(
        f"the mean of {scale.variable} does not exist for "
        f"{frame.block.sample_rows(frame.get_block_indices(is_undefined))}: {cause} "
        f'{scale.label} to where {scale.variable} is infinite. Use target="median", or a milder transformation such as '
        "a log."
    )


def calibration_uses_spread(model: FittedModel, kind: type[Calibration]) -> bool:
    return kind not in model.summaries or bool(model.summaries[kind].uses_spread)


def is_saturated_log_model(model: FittedModel, kind: type[Calibration]) -> bool:
    """Return whether a log model has a coefficient for each cell, so that the calibration absorbs any spread."""
    if kind in model.summaries:
        return bool(model.summaries[kind].is_saturated)
    design, rank = model.design, model.solution.rank
    is_log_model = model.response_scale.exponential_rate is not None and is_unpenalised_regression(model)
    if not is_log_model or design.absorbed or design.offsets or not design.variables:
        return False
    return all(variable.is_factor for variable in design.variables) and rank == len(
        model.get_fitting_data().reduce(
            lambda frame: np.unique(hash_rows(frame.values))[: rank + 1], lambda a, b: np.union1d(a, b)[: rank + 1]
        )
    )


def get_calibration(model: FittedModel, by_weight: bool) -> tuple[InitialMean, GeneralisedModel]:
    model, kind = model.full_model, WeightedCalibration if by_weight else Calibration

    def build_calibration() -> tuple[InitialMean, GeneralisedModel]:
        scale, counts, support = model.response_scale, model.counts, infer_support(model)
        saved, latent_variance = model.summaries.get(kind), model.build_latent_variance_evaluator()
        # With zeros under log(y + c), the spread would make the mean depend on c.
        depends_on_shift = (
            scale.exponential_rate is not None and get_response_range(model, scale.leaf).minimum == support.origin
        )
        uses_spread = calibration_uses_spread(model, kind) and model.has_capability(Capability.CONDITIONAL_MEAN)
        needs_spread = uses_spread and not depends_on_shift and not is_saturated_log_model(model, kind)
        spread = get_spread(model, uses_weights=False) if needs_spread else None
        unit = math.sqrt(counts.positive / counts.weight)
        initial_mean = InitialMean(
            linear=model.build_linear_predictor(None, check_estimability=False),
            scale=scale,
            sigma=model.statistics.sigma,
            smearing_estimator=None,
            spread=None if spread is None or (spread.is_constant and latent_variance is None) else spread,
            compute_latent_variance=latent_variance,
            has_noisy_spread=counts.positive <= _MAX_NOISY_SPREAD_ROWS,
            support=support,
            adds_intercept=not _has_calibration_constant(model),
            weight_range=counts.weight_range if by_weight else None,
        )
        if not (scale.has_pole or initial_mean.is_linear):
            initial_mean = replace(initial_mean, smearing_estimator=get_smearing_estimator(model, scale, unit))
        if saved is not None:
            initial_mean = replace(initial_mean, is_rescaled=saved.is_rescaled, second_order=saved.second_order)
            return _fit_calibration(model, initial_mean, saved if model.fitting_data is None else None)
        first_fit = _fit_calibration(model, initial_mean)
        # Between two bounds m saturates, so columns that offset a rescaled m would make the mean non-monotone.
        can_rescale = is_unpenalised_regression(model) and not initial_mean.is_linear and support.link != "logit"
        if can_rescale and _needs_rescaling(first_fit[1], _MIN_SCORE_T):
            return _fit_calibration(model, replace(initial_mean, is_rescaled=True))
        return first_fit

    return model.get_or_build(("calibration", by_weight), build_calibration)


def _fit_calibration(
    model: FittedModel, initial_mean: InitialMean, saved: Calibration | None = None
) -> tuple[InitialMean, GeneralisedModel]:
    basis = build_calibration_design(
        model, initial_mean.second_order, initial_mean.is_rescaled, initial_mean.weight_range is not None
    )
    link = initial_mean.support.link
    kind = model.spec.vcov or (None if model.spec.cluster else choose_robust_kind(model.design))
    spec = replace(model.spec, family=_FAMILIES[link], link=link, vcov=kind, bias_correction=False)
    if saved is not None:
        return initial_mean, GeneralisedModel(
            spec=spec,
            data_name=model.data_name,
            basis=basis,
            r_factor=saved.r_factor,
            counts=model.counts,
            fitting_data=None,
            irls_result=saved.scoring,
        )
    rows = _CalibrationData(
        basis.design, model.get_fitting_data().source, model_design=model.design, initial_mean=initial_mean
    )
    return initial_mean, fit_basis(spec, model.data_name, rows, basis, enable_frame_cache(rows))


def _needs_rescaling(calibrated: GeneralisedModel, threshold: float) -> bool:
    """Return whether the score test of the offset as an extra column has |t| > `threshold`."""
    working = calibrated.build_working_evaluator()
    r_factor = calibrated.compute_extended_r_factor(lambda frame: np.array([frame.offset, working(frame).values]), 2)
    column, residual = compute_residual_factor(r_factor).T
    explained, total = (column @ residual) ** 2, (column @ column) * (residual @ residual)
    return bool(explained * (calibrated.dispersion_df - 1) > threshold**2 * max(total - explained, 0))


def has_varying_weights(model: FittedModel) -> bool:
    return model.counts.weight_range[0] < model.counts.weight_range[1]
