"""The estimated effects of the levels of absorbed factors."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from transreg.columns import Codes, Days, Floats, Logical, Value, with_remainders
from transreg.errors import TransregError, warn
from transreg.matrix.design import AbsorbedFactor, RandomFactor
from transreg.matrix.levels import ColumnLevels
from transreg.models.fit_statistics import coef
from transreg.models.model import FittedModel, check_model
from transreg.models.r_factor_model import RFactorModel
from transreg.public import public
from transreg.sources.restore import to_series


@public
def fixef(model: FittedModel) -> dict[str, pd.Series[float]] | pd.Series[float]:
    """Return the effect of each level of each absorbed factor, on the model's scale.

    A row's fit is its terms times `coef(model)`, plus the effects of its levels. The first factor includes the
    constant, and the first level of each other factor is zero. If the rows do not connect all the levels, each
    connected component has its own reference, and effects are comparable only within a component. For a mixed
    model it returns `coef(model)`, as in lme4.

    >>> from transreg import datasets, lm
    >>> m = lm("mpg ~ wt | cyl", datasets.load("mtcars"))
    >>> fixef(m)["cyl"].round(2).to_dict()
    {4: 33.99, 6: 29.74, 8: 27.92}
    """
    check_model(model)
    if model.design.random:
        return coef(model)
    if not isinstance(model, RFactorModel) or (absorbed := model.r_factor.absorbed) is None:
        raise TransregError("this model absorbs no factors. They go after a bar, as in y ~ x | firm + year.")
    factors, level_slices = model.design.absorbed, model.design.level_slices
    values, observed_levels = (
        compute_level_effects(model),
        [np.flatnonzero(absorbed.weights[span]) for span in level_slices],
    )
    if not len(observed_levels[0]):
        raise TransregError("every row is predicted perfectly, so no absorbed level has a finite effect.")
    first, *others = effects = [
        values[span][level_values] for span, level_values in zip(level_slices, observed_levels, strict=True)
    ]
    if len(factors) == 2:  # the null vector labels the connected components
        components = (
            -absorbed.null[level_slices[0]][observed_levels[0]],
            absorbed.null[level_slices[1]][observed_levels[1]],
        )
        component_labels, reference = np.unique(components[1], return_index=True)
        shifts = others[0][reference]
        first += shifts[np.searchsorted(component_labels, components[0])]
        others[0] -= shifts[np.searchsorted(component_labels, components[1])]
    for level_values in others:
        first += level_values[0]
        level_values -= level_values[0]
    if (redundant_count := sum(map(len, observed_levels)) - len(others) - absorbed.rank) > 0:
        warn(
            f"{redundant_count:,} more of the absorbed levels are redundant than the usual one for each factor, "
            f"because factors "
            "are nested or the rows do not connect them. Some differences between these effects are arbitrary."
        )
    return {
        factor.label: pd.Series(level_values, build_level_index(factor, level_codes), name=factor.label)
        for factor, level_values, level_codes in zip(factors, effects, observed_levels, strict=True)
    }


def compute_level_effects(model: FittedModel) -> Floats:
    """Return each level's effect in the model with uncentred columns."""
    basis, solution = model.basis, model.solution
    assert basis.means is not None
    centred_coefficients = np.nan_to_num(solution.coefficients, posinf=0, neginf=0)
    centred_coefficients[basis.centring.rows] += basis.centring.forward[:, :-1] @ centred_coefficients
    centred_origin = -basis.shift[:-1]
    for series in basis.raw_powers:
        centred_origin[list(series)] = centred_origin[series[0]] ** np.arange(1, len(series) + 1)
    effects: Floats = basis.means[-1] - centred_coefficients @ basis.means[:-1]
    effects[: model.design.level_slices[0].stop] += basis.shift[-1] + centred_origin @ centred_coefficients
    return effects


def build_level_index(factor: AbsorbedFactor | RandomFactor, level_codes: Codes) -> pd.Index[Any]:
    """Return the labels of the levels `level_codes` of `factor`, with one index level for each of its variables."""
    parts = zip(factor.variables, factor.grouping.levels, factor.grouping.decode_levels(), strict=True)
    indexes = [
        _build_level_labels(levels, variable.expr.prototype).take(codes[level_codes]).rename(variable.label)
        for variable, levels, codes in parts
    ]
    return indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_arrays(indexes)


def _build_level_labels(levels: ColumnLevels, example: Value) -> Any:
    if levels.labels:
        return pd.Index(levels.labels)
    if isinstance(example, Days):
        return pd.Index(to_series(Days(levels.numbers, example.dated, example.zone)))
    if isinstance(example, Logical):
        return pd.Index(levels.numbers == 1)
    if levels.remainders is None and not (levels.numbers % 1).any():
        return pd.Index(levels.numbers.astype(np.int64))
    return pd.Index(to_series(with_remainders(levels.numbers, levels.remainders)))
