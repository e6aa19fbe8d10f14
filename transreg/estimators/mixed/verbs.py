"""`ranef` and `var_corr`: the random effects of a mixed model and their covariances."""

import math
from itertools import combinations

import numpy as np
import pandas as pd

from transreg.errors import TransregError
from transreg.estimators.fixef import build_level_index
from transreg.estimators.mixed.model import MixedModel
from transreg.estimators.mixed.variances import list_block_covariances
from transreg.models.model import FittedModel, check_model
from transreg.models.random_effects import RandomEffects
from transreg.public import public


@public
def ranef(model: FittedModel) -> RandomEffects:
    """Return the predicted random effects: for each grouping factor, a frame with a row for each level.

    The result is a dict. Its `std_errors` has the conditional standard deviations, and `plot` draws both.

    >>> from transreg import datasets, lmer
    >>> m = lmer("mpg ~ wt + (1 | cyl)", datasets.load("mtcars"))
    >>> ranef(m)["cyl"]["(Intercept)"].round(2).to_dict()
    {4: 2.96, 6: -0.73, 8: -2.23}
    """
    mixed = _as_mixed_model(model, "ranef")
    components, sigma = mixed.components, mixed.statistics.sigma
    blocks = list_block_covariances(components, 1.0)
    effects, std_errors = {}, {}
    for factor in sorted(components.factors, key=lambda factor: -len(factor.grouping)):
        indices = [index for index, block in enumerate(blocks) if block.group == factor.label]
        names = [name for index in indices for name in blocks[index].names]
        levels = build_level_index(factor, np.arange(len(factor.grouping)))
        means = np.vstack([components.compute_block_effects(index) for index in indices])
        variances = np.vstack([components.compute_block_variances(index) for index in indices])
        effects[factor.label] = pd.DataFrame(means.T + 0.0, levels, names)  # adding zero turns -0.0 into 0.0
        std_errors[factor.label] = pd.DataFrame(sigma * np.sqrt(variances.T.clip(0)), levels, names)
    return RandomEffects(effects, std_errors)


@public
def var_corr(model: FittedModel) -> pd.DataFrame:
    """Return a row for each variance and covariance of the random effects. `sigma` gives the residual's.

    A variance has `term1` equal to `term2`, and an `sd`. A covariance has a `correlation`.

    >>> from transreg import datasets, lmer
    >>> var_corr(lmer("mpg ~ wt + (1 | cyl)", datasets.load("mtcars"))).round(2)
      group        term1        term2  covariance    sd  correlation
    0   cyl  (Intercept)  (Intercept)        8.08  2.84          NaN
    """
    mixed = _as_mixed_model(model, "var_corr")
    level_counts = {factor.label: len(factor.grouping) for factor in mixed.design.random}
    blocks, rows = list_block_covariances(mixed.components, mixed.statistics.dispersion), []
    for block in sorted(blocks, key=lambda block: -level_counts[block.group]):
        group, names, matrix = block
        for name, variance in zip(names, matrix.diagonal().tolist(), strict=True):
            rows.append((group, name, name, variance, math.sqrt(variance), math.nan))
        for a, b in combinations(range(len(names)), 2):
            rows.append((group, names[a], names[b], matrix[a, b], math.nan, block.correlations[a, b]))
    return pd.DataFrame(rows, columns=["group", "term1", "term2", "covariance", "sd", "correlation"])


def _as_mixed_model(model: FittedModel, verb: str) -> MixedModel:
    check_model(model)
    if not isinstance(model, MixedModel):
        raise TransregError(f'{verb} needs a mixed model, such as lmer("y ~ x + (1 | g)", data).')
    return model
