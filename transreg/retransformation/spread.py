"""The distribution of a row's error, which gives calibrated prediction intervals and the mean after a transformation.

It is a location-scale model, score = s(x) (l(x) + z). The score is the residual in units of the model's own standard
deviation, or its normal score in a glm. log s and l are additive in the fit, the variables and the log weight, and z
has one distribution of any shape. All three are learned from a seeded sample of rows, in one pass.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import special

from transreg.columns import Floats
from transreg.matrix.design import Design
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.sampling import reduce_sample
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel
from transreg.models.response_model import Support
from transreg.passes.hashing import hash_rows
from transreg.passes.threads import serial_blas
from transreg.retransformation.additive import AdditiveFunction, AdditiveSmoother
from transreg.retransformation.normal_scores import ReferenceDistribution, choose_reference_distribution
from transreg.solvers.glm.links import Link
from transreg.transforms.expression import as_numbers, get_input_columns

# Absorbed factor j has the key ABSORBED_KEY - j. Any other feature's key is the index of its variable in the design.
FIT_KEY, WEIGHT_KEY, ABSORBED_KEY = -1, -2, -3
QUANTILE_SCORES = np.linspace(-6, 6, 97)  # the normal scores at which the quantiles of z are stored
NODE_COUNT = 12  # of the quadrature rule for z, whose cells are half a normal score wide

_SAMPLE_ROWS = 2**14  # the standard error of a 5% tail is then 0.17%
_MAX_VARIABLE_COUNT = 32
_MAX_LEVEL_COUNT = 32  # a factor with more levels affects the spread only through the fit
_MAX_LEVERAGE = 0.99  # the residual of a row with more says nothing about the spread
_MAX_LEVERAGE_FLOPS = 2**27  # beyond these, sampled rows get the average leverage
_MAX_SECONDARY_LEVELS = 200  # levels outside the largest fixed effect, above which leverages are too slow
_MIN_ROW_COUNT = 3
_NORMAL_PRIOR_DF = 10  # at these residual degrees of freedom, the observed and t quantiles have equal weight


class Spread(NamedTuple):
    """The model of the errors. `quantiles` are those of z at `QUANTILE_SCORES`, and `nodes` its quadrature points.

    `directions` combine the columns of a basis such as ns(x, 3) into one feature. `floor` is the left side at a
    response of zero if no response was negative, and otherwise -inf.
    """

    log_spread: AdditiveFunction
    location: AdditiveFunction
    directions: Mapping[int, Floats]
    quantiles: Floats
    nodes: Floats
    reference: ReferenceDistribution
    floor: float

    @property
    def is_constant(self) -> bool:
        return not (self.log_spread.terms or self.location.terms)

    def compute_features(self, frame: ModelFrame, fit: Floats) -> dict[int, Any]:
        """Return the features that the terms use, by key, given the linear predictor `fit` of `frame`."""
        keys = {term.key for term in (*self.log_spread.terms, *self.location.terms)}
        features = {key: _read_feature(frame, fit, key) for key in keys}
        return features | {key: self.directions[key] @ features[key] for key in keys & self.directions.keys()}

    def compute_location_and_scale(self, frame: ModelFrame, fit: Floats) -> tuple[Floats, Floats]:
        """Return l(x) and s(x) for each row of `frame`."""
        features = self.compute_features(frame, fit)
        return self.location.evaluate(features, frame.size)[0], np.exp(
            self.log_spread.evaluate(features, frame.size)[0]
        )

    def get_quantile(self, probability: float) -> float:
        return float(np.interp(special.ndtri(probability), QUANTILE_SCORES, self.quantiles))


class UnweightedSpread(Spread):
    """The spread of a weighted fit's residuals in rows whose weights are not known."""


class _Sample(NamedTuple):
    """Sampled rows. `leverages` count the error of the fit and of any random effects."""

    response: Floats
    fit: Floats
    leverages: Floats
    weights: Floats
    features: dict[int, Any]
    inputs: dict[int, Floats]  # the data column from which each basis of several columns is computed


def get_spread(model: FittedModel, uses_weights: bool = True) -> Spread | None:
    """Return the model of the errors, or None if there is too little residual variation to learn one."""
    model = model.full_model
    spread_type = Spread if uses_weights or model.design.weights is None else UnweightedSpread
    if not model.statistics.residual_df > 0 or model.is_perfect:
        return None
    if spread_type not in model.summaries and model.fitting_data is None:
        return None
    return model.get_or_compute_summary(spread_type, lambda: _learn_spread(model, spread_type))  # type: ignore[arg-type, return-value]


def is_unpenalised_regression(model: FittedModel) -> bool:
    """Return whether the residuals are orthogonal to every column, with no penalty, instrument or random effect."""
    return model.has_capability(Capability.SUMS_OF_SQUARES) or model.has_capability(Capability.DEVIANCE_REFITS)


def is_binary(model: FittedModel) -> bool:
    """Return whether each response is one success or failure."""
    response = model.response_model
    return response.support is Support.PROPORTION and response.is_discrete and model.design.weights is None


def get_observed_dispersion(model: FittedModel) -> float:
    """Return the dispersion that the residuals show, even if the family fixes it at 1."""
    statistics = model.statistics
    if model.response_model.has_estimated_dispersion or not statistics.residual_df > 0:
        return statistics.dispersion
    return statistics.pearson_statistic / statistics.residual_df


def compute_mean_and_slope(link: Link, fit: Floats) -> tuple[Floats, Floats]:
    """Return the mean of the left side and its derivative in `fit` under `link`."""
    mean = link.inverse(fit)
    return mean, np.abs(link.mean_derivative(fit, mean)) * np.ones(len(fit))


def get_node_masses() -> Floats:
    """Return the probability of each of `Spread.nodes`."""
    edges = special.ndtr((np.arange(1, NODE_COUNT) - NODE_COUNT / 2) / 2)
    return np.diff(edges, prepend=0, append=1)


def list_feature_variables(design: Design) -> list[int]:
    """Return the indices of the variables on which the spread may depend."""
    used = sorted({k for block in design.non_intercept_blocks for k in block.variables})
    return [k for k in used if len(design.variables[k].levels) <= _MAX_LEVEL_COUNT][:_MAX_VARIABLE_COUNT]


def get_absorbed_level_counts(design: Design) -> dict[int, int]:
    """Return the number of levels of each absorbed factor on which the spread may depend, by key."""
    counts = (len(factor.grouping) for factor in design.absorbed)
    return {ABSORBED_KEY - index: count for index, count in enumerate(counts) if count <= _MAX_LEVEL_COUNT}


def _read_feature(frame: ModelFrame, fit: Floats, key: int) -> Any:
    if key == FIT_KEY:
        return fit if frame.offset is None else fit - frame.offset
    if key == WEIGHT_KEY:
        return np.zeros(frame.size) if frame.weights is None else np.log(frame.weights)
    if key <= ABSORBED_KEY:
        return frame.groups[ABSORBED_KEY - key] if frame.groups else None
    return frame.values[key]


def _build_leverage_evaluator(model: FittedModel) -> Callable[[ModelFrame], Floats]:
    """Return a function that gives each row's variance of the fit as a fraction of that of the response."""
    flop_count = min(model.counts.positive, _SAMPLE_ROWS) * model.covariance_size**2
    if flop_count > _MAX_LEVERAGE_FLOPS or not has_cheap_leverages(model.design):
        average = get_average_leverage(model)
        return lambda frame: np.full(frame.size, average)
    if not has_row_errors(model):
        evaluator = model.build_score_evaluator(leverage=True)
        return lambda frame: evaluator(frame).hat if frame.size else np.zeros(0)
    linear = model.build_linear_predictor(model.get_default_covariance(), False, False)
    compute_latent_variance = model.build_latent_variance_evaluator()
    response, dispersion = model.response_model, model.statistics.dispersion

    def compute_leverages(frame: ModelFrame) -> Floats:
        fit, error = linear.evaluate_columns(frame, lambda eta: (eta.value, eta.std_error))
        variance = error**2 + (0 if compute_latent_variance is None else compute_latent_variance(frame))
        (mean, slope), weights = compute_mean_and_slope(response.link, fit), frame.weights
        ratios = variance * slope**2 / (dispersion * response.family.compute_variance(mean))
        return np.asarray(ratios if weights is None else ratios * weights)

    return compute_leverages


def _draw_sample(model: FittedModel, keys: list[int]) -> _Sample:
    """Return at most about `_SAMPLE_ROWS` rows of positive weight, with the features at `keys`."""
    design, fraction = model.design, _SAMPLE_ROWS / model.counts.positive
    linear = model.build_linear_predictor(None, False, False)
    compute_leverages, input_names = _build_leverage_evaluator(model), {}
    for key in (key for key in keys if key >= 0 and not design.variables[key].is_factor):
        inputs = get_input_columns(design.variables[key].expr)
        numeric_names = [name for name, prototype in inputs.items() if isinstance(prototype, np.ndarray)]
        if numeric_names and design.variables[key].count_columns(False) > 1:
            input_names[key] = numeric_names[0]

    def sample_frame(frame: ModelFrame) -> list[_Sample]:
        if frame.weights is not None:
            frame = frame.select_rows(np.flatnonzero(frame.weights))
        (fit,) = linear.evaluate_columns(frame, lambda eta: (eta.value,))
        weights = np.ones(frame.size) if frame.weights is None else frame.weights
        features = {key: _read_feature(frame, fit, key) for key in keys}
        inputs = {key: as_numbers(frame.get_column(name)) for key, name in input_names.items()}
        assert frame.response is not None
        return [_Sample(frame.response, fit, compute_leverages(frame), weights, features, inputs)]

    *columns, feature_parts, input_parts = zip(
        *reduce_sample(model.get_fitting_data(), fraction, sample_frame, operator.add), strict=True
    )
    mappings = (
        {key: np.concatenate([part[key] for part in parts], axis=-1) for key in parts[0]}
        for parts in (feature_parts, input_parts)
    )
    return _Sample(*map(np.concatenate, columns), *mappings)  # type: ignore[arg-type]


def _draw_uniforms(sample: _Sample) -> Floats:
    """Return a pseudo-random uniform for each row, by its rank, so that the order of the rows has no effect."""
    order = np.lexsort((sample.weights, sample.fit.astype(np.float32), sample.response))  # ignores rounding error
    return np.asarray(hash_rows([np.argsort(order)]) / 2.0**64)


def has_row_errors(model: FittedModel) -> bool:
    """Return whether each fitted value has a standard error."""
    return not model.design.absorbed


def has_cheap_leverages(design: Design) -> bool:
    """Return whether the absorbed factors other than the largest have few enough levels to compute leverages."""
    return sum(sorted(len(factor.grouping) for factor in design.absorbed)[:-1]) <= _MAX_SECONDARY_LEVELS


def get_average_leverage(model: FittedModel) -> float:
    return min(model.statistics.effective_df / model.counts.positive, _MAX_LEVERAGE / 1.01)


@np.errstate(all="ignore")
def _learn_spread(model: FittedModel, spread_type: type[Spread]) -> Spread | None:
    design, response = model.design, model.response_model
    uses_weights = spread_type is Spread and design.weights is not None
    level_counts = get_absorbed_level_counts(design)
    keys = [FIT_KEY, *level_counts, *list_feature_variables(design), *([WEIGHT_KEY] if uses_weights else [])]
    sample = _draw_sample(model, keys)
    mean, leverages = response.link.inverse(sample.fit), sample.leverages
    unit_variance = response.family.compute_variance(mean) / sample.weights
    reference = choose_reference_distribution(response, sample.response, sample.weights if design.weights else None)
    variance = get_observed_dispersion(model) * unit_variance * (1 if uses_weights else sample.weights)
    scores = reference.to_scores(sample.response, mean, variance, sample.weights, _draw_uniforms(sample))
    scores = scores / np.sqrt(1 - leverages)
    is_usable = (leverages < _MAX_LEVERAGE) & np.isfinite(scores) & np.isfinite(sample.fit)
    if len(scores := scores[is_usable]) < _MIN_ROW_COUNT or not scores.any():
        return None
    features = {key: values[..., is_usable] for key, values in sample.features.items()}
    level_counts |= {k: len(design.variables[k].levels) for k in features if k >= 0 and design.variables[k].is_factor}
    with serial_blas:
        directions = {
            key: _find_direction(values, sample.inputs[key][is_usable] if key in sample.inputs else None)
            for key, values in features.items()
            if values.ndim == 2
        }
        features |= {key: direction @ features[key] for key, direction in directions.items()}
        smoother = AdditiveSmoother(features, level_counts, len(scores))
        log_spread = smoother.fit_log_spread(np.abs(scores))
        location, z = AdditiveFunction(np.zeros(1)), scores * np.exp(-log_spread.held_out)
        # A penalised or instrumented fit leaves a trend in its residuals by design, and so does ignoring weights.
        if is_unpenalised_regression(model) and spread_type is Spread:
            trend = smoother.fit_location(scores * np.exp(-log_spread.fitted))
            if trend.function.terms:
                log_spread = smoother.fit_log_spread(np.abs(scores - np.exp(log_spread.fitted) * trend.held_out))
                trend = smoother.fit_location(scores * np.exp(-log_spread.fitted))
                location, z = trend.function, scores * np.exp(-log_spread.held_out) - trend.held_out
    z = np.sort(z)
    quantiles = _estimate_quantiles(z, min(model.statistics.residual_df, len(z)))
    directions = {
        t.key: directions[t.key] for t in (*log_spread.function.terms, *location.terms) if t.key in directions
    }
    floor = _find_floor(model, sample.response)
    return spread_type(log_spread.function, location, directions, quantiles, _compute_nodes(z), reference, floor)


def _find_direction(columns: Floats, input_values: Floats | None) -> Floats:
    """Return the combination of a basis's `columns` that is closest to linear in its input, or else the first one."""
    if input_values is None or not np.isfinite(input_values).all():
        return np.eye(len(columns))[0]
    centred = columns - columns.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(centred, axis=1).clip(1e-300)
    centred /= norms[:, None]
    products = centred @ (input_values - input_values.mean())
    return np.linalg.lstsq(centred @ centred.T, products, rcond=1e-8)[0] / norms  # type: ignore[no-any-return]


def _find_floor(model: FittedModel, left_side: Floats) -> float:
    # Model kind: a link does not transform the response.
    scale = model.response_scale if model.response_model.has_additive_errors else None
    floor = 0.0 if scale is None else float(scale.apply_forward(np.zeros(1))[0])
    return floor if (scale is None or scale.is_increasing) and left_side.min() >= floor else -math.inf


def _estimate_quantiles(z: Floats, df: float) -> Floats:
    """Return the quantiles of a new value at `QUANTILE_SCORES`, given the sorted sample `z`.

    A new value is below the k-th of n with probability k / (n + 1). Beyond the sample each tail is exponential, with
    an estimated scale. With few degrees of freedom `df`, the result moves to Student's t.
    """
    count, probabilities = len(z), special.ndtr(QUANTILE_SCORES)
    observed = np.interp(probabilities * (count + 1), np.arange(1, count + 1), z)
    tail_count = min(math.isqrt(count) + 1, count - 1)
    for sign, tail in ((1, z[::-1]), (-1, -z)):
        total_excess = (tail[:tail_count] - tail[tail_count]).sum()
        expected_counts = np.minimum(special.ndtr(-sign * QUANTILE_SCORES) * (count + 1), 1)
        observed += sign * total_excess * (expected_counts ** (-1 / tail_count) - 1)
    weight = df**2 / (df**2 + _NORMAL_PRIOR_DF**2)
    return weight * observed + (1 - weight) * math.sqrt(z @ z / count) * special.stdtrit(df, probabilities)


def _compute_nodes(z: Floats) -> Floats:
    """Return the mean of the sorted `z` in each cell of `get_node_masses`, rescaled to the variance of `z`."""
    masses = get_node_masses()
    totals = np.interp(np.cumsum(masses) * len(z), np.arange(len(z) + 1), np.append(0, np.cumsum(z)))
    deviations = np.diff(totals, prepend=0) / (masses * len(z)) - z.mean()
    return z.mean() + deviations * z.std() / (math.sqrt(masses @ deviations**2) or 1)  # type: ignore[no-any-return]
