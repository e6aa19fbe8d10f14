"""The checks of the random effects that `diagnose` adds for a mixed model."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
lazy from scipy import stats

from transreg.columns import Floats
from transreg.estimators.mixed.variances import describe_singular_block, list_block_covariances
from transreg.linalg.distributions import compute_f_p_value
from transreg.models.model_check import ModelCheck
from transreg.solvers.variance_components.components import VarianceComponents

_PROBLEM_P_VALUE, _POSSIBLE_P_VALUE = 0.001, 0.01
_MIN_LEVELS = 5  # with fewer, a variance is too imprecise for its distribution to be checked
_MAX_SHAPIRO_LEVELS = 5000  # the limit of the test's p-value
_NEGLIGIBLE_NON_NORMALITY = 0.02  # of 1 - W
_NEGLIGIBLE_SLOPE_CHANGE = 0.05  # as a fraction of the slopes
_MIN_INFORMATION_SHARE = 1e-6  # a direction with less of its information within or between levels is not compared
_MIN_RELIABILITY = 1e-6  # a level's prediction with a smaller share of the effect's variance is not informative


def iter_random_effect_checks(components: VarianceComponents, dispersion: float) -> Iterator[ModelCheck]:
    """Yield a check of each factor's distribution, and with one factor a check of its independence of the design."""
    for index in range(len(components.factors)):
        yield _check_distribution(components, index, dispersion)
    if len(components.factors) == 1 and (check := _check_exogeneity(components)) is not None:
        yield check


def _check_distribution(components: VarianceComponents, factor: int, dispersion: float) -> ModelCheck:
    """Return the Shapiro-Wilk test of the standardised predictions, with Bonferroni's correction over the effects."""
    label, level_count = components.factors[factor].label, components.system.level_counts[factor]
    name, blocks = f"random effects of {label}", list_block_covariances(components, dispersion)
    if level_count < _MIN_LEVELS:
        advice = (
            f"With so few levels, consider factor({label}) as a fixed effect, unless a predictor is constant in each."
        )
        return ModelCheck(name, "possible", f"{level_count} levels give only a rough estimate of a variance", advice)
    indices = [index for index, block in enumerate(blocks) if block.group == label]
    tests = [
        stats.shapiro(scores[:: -(-len(scores) // _MAX_SHAPIRO_LEVELS)])
        for index in indices
        for scores in _iter_standardised_effects(components, index)
    ]
    singular = [describe_singular_block(blocks[index]) for index in indices if index in components.singular_blocks]
    if not tests:
        return ModelCheck(name, "ok", "; ".join(singular) or "the fixed effects leave no effect to predict")
    statistic, p_value = map(float, min(tests, key=lambda test: test.pvalue))
    p_value = min(p_value * len(tests), 1.0)
    status = _classify_result(p_value, 1 - statistic < _NEGLIGIBLE_NON_NORMALITY)
    finding = (
        "no clear sign of skewness or outlying levels" if status == "ok" else "they are skewed or have outlying levels"
    )
    advice = (
        f"Look for unusual levels of {label} in plot(ranef(m)). A transformed response or a predictor of the levels "
        "may account for them."
    )
    implication = (
        f"The differences between levels of {label} are not normal, so intervals for a new one are unreliable."
    )
    return ModelCheck(
        name, status, "; ".join([finding, *singular]), advice, implication, statistic, p_value, 1 - statistic
    )


def _iter_standardised_effects(components: VarianceComponents, block: int) -> Iterator[Floats]:
    """Yield each effect's predictions, divided by their own standard deviations, if enough of them vary."""
    priors = components.compute_block_covariance(block).diagonal()
    means, variances = components.compute_block_effects(block), components.compute_block_variances(block)
    residual_sd = abs(components.r_factor.r[-1, -1]) / components.criterion.df**0.5
    for prior, effects, conditional in zip(priors, means, variances, strict=True):
        is_informative = prior - conditional > _MIN_RELIABILITY * prior
        scores = effects[is_informative] / np.sqrt(prior - conditional[is_informative]) / residual_sd
        if len(scores) >= _MIN_LEVELS and np.ptp(scores) > _MIN_RELIABILITY:
            yield scores


def _check_exogeneity(components: VarianceComponents) -> ModelCheck | None:
    """Return Hausman's (1978) test that the estimates within and between levels agree, or None if none has both.

    In coordinates where the GLS information is the identity, each eigenvalue s of the information within levels is
    the share that the within estimate has. Its difference from GLS has the variance (1 - s) / s.
    """
    criterion, label = components.criterion, components.factors[0].label
    within = criterion.inverse_r.T @ components.system.within @ criterion.inverse_r
    shares, axes = np.linalg.eigh(within[:-1, :-1])
    is_compared = (shares > _MIN_INFORMATION_SHARE) & (shares < 1 - _MIN_INFORMATION_SHARE)
    shares, axes = shares[is_compared], axes[:, is_compared]
    denominator_df = components.system.level_counts[0] - len(shares) - 1
    if not len(shares) or denominator_df < 1:
        return None
    differences = within[-1, :-1] @ axes / shares
    statistic = criterion.df * float(np.mean(differences**2 * shares / (1 - shares)))
    p_value = float(compute_f_p_value(statistic, len(shares), denominator_df))
    r = components.r_factor.r
    slopes = r[:-1, -1][components.system.is_estimable] / r[-1, -1] @ axes
    size = float(np.linalg.norm(differences) / max(np.linalg.norm(slopes), np.linalg.norm(differences), 1e-300))
    status = _classify_result(p_value, size < _NEGLIGIBLE_SLOPE_CHANGE)
    conclusion = "no clear sign that the slopes differ" if status == "ok" else "the slopes differ"
    advice = (
        f"The effects of {label} are related to the predictors. For the slopes within levels, absorb it with lm and "
        f"y ~ x | {label}, or add each predictor's mean by {label} as a term."
    )
    implication = f"The associations within and between levels of {label} differ, and these estimates mix the two."
    finding = f"{conclusion} within and between levels of {label}"
    return ModelCheck("within and between", status, finding, advice, implication, statistic, p_value, size)


def _classify_result(p_value: float, is_small: bool) -> Literal["ok", "negligible", "possible", "problem"]:
    if not p_value < _POSSIBLE_P_VALUE:
        return "ok"
    return "negligible" if is_small else "problem" if p_value < _PROBLEM_P_VALUE else "possible"
