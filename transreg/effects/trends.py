"""Estimated marginal trends: the slope in one predictor at each level of some variables."""

from collections.abc import Mapping, Sequence

import numpy as np

from transreg.columns import Days, Floats
from transreg.effects.means import Means, compute_marginal_means, describe_means, resolve_means_covariance
from transreg.errors import TransregError, check_choice
from transreg.formula import parse_expression
from transreg.formula.ast import list_variable_names
from transreg.linalg.distributions import check_level
from transreg.matrix.learn import learn_weights
from transreg.models.model import FittedModel, check_model
from transreg.public import public
from transreg.reference_grid.grid import get_grid_design, parse_predictor_mapping, parse_values
from transreg.reference_grid.predictor_summaries import get_predictor_means, parse_predictor_names, summarise_predictors
from transreg.reference_grid.response_label import ResponseLabel
from transreg.sources import open_source
from transreg.transforms.expression import as_numbers, evaluate_expression

_RELATIVE_STEP = 1e-3  # of the predictor's range, for the difference quotient, as in emmeans


@public
@np.errstate(all="ignore")
def emtrends(
    model: FittedModel,
    variables: str | Sequence[str] | None,
    var: str,
    by: str | Sequence[str] | None = None,
    at: Mapping[str, object] | None = None,
    weights: str = "equal",
    *,
    level: float = 0.95,
    vcov: object = None,
    cluster: object = None,
) -> Means:
    """Return the slope in `var` at each combination of `variables`, on the model's scale and the grid of `emmeans`.

    `var` is a numeric predictor, or an expression of one such as "log(x)". `pairs` and `contrast` compare the slopes.

    >>> from transreg import datasets, lm
    >>> m = lm("hwy ~ displ * drv", datasets.load("mpg"))
    >>> emtrends(m, "drv", "displ").to_frame()["estimate"].round(2).tolist()
    [-2.88, -3.6, -0.92]
    """
    check_model(model)
    check_choice("weights", weights, ("equal", "proportional"))
    check_level(level)
    design, groups = get_grid_design(model), parse_predictor_names(model.design, "by", by)
    names = tuple(name for name in parse_predictor_names(design, "variables", variables) if name not in groups)
    at_values = {
        name: parse_values(model, name, values) for name, values in parse_predictor_mapping(design, "at", at).items()
    }
    predictor = _find_numeric_predictor(model, var)
    low, *_, high = summarise_predictors(model)[predictor].quartiles
    mean = next(column.mean for column in get_predictor_means(model).columns if column.name == predictor)
    start, step = np.array(at_values.get(predictor, [mean]), float), _RELATIVE_STEP * (high - low)
    linear = model.build_linear_predictor(resolve_means_covariance(model, vcov, cluster))
    (before, keys, notes), (after, _, _) = (
        compute_marginal_means(model, linear, names, groups, at_values | {predictor: values.tolist()}, weights)
        for values in (start, start + step)
    )
    change: Floats | float = step
    if var != predictor:
        if len(start) > 1 and predictor not in keys:
            raise TransregError(f"with var={var!r} and several values of {predictor}, name {predictor} in variables.")
        points = keys[predictor].to_numpy(float) if predictor in keys else start
        lower, upper = _evaluate_expression(model, var, predictor, np.append(points, points + step)).reshape(2, -1)
        change = upper - lower
    estimate = (after - before) * (1 / change)
    columns, label = estimate.to_columns(level), f"{model.response_scale.label} in {var}"
    numbers = {"estimate": columns["estimate"], "std_error": columns["std_error"], "df": estimate.df_column, **columns}
    description = describe_means(model, original=False)._replace(
        model_scale_label=f"slopes of {label}", axis_label=ResponseLabel("Slope of ", label), is_slope=True
    )
    return Means(
        description, names, groups, keys, estimate, numbers, level, "model", f"Marginal slopes of {label}", tuple(notes)
    )


def _find_numeric_predictor(model: FittedModel, var: object) -> str:
    """Return the one numeric data column that `var` names or is an expression of."""
    design = get_grid_design(model)
    if not isinstance(var, str):
        raise TransregError(f'var must name a numeric predictor, as in emtrends(m, "g", "x"), not be {var!r:.60}.')
    used = [var] if var in design.inputs else list_variable_names(parse_expression(var))
    names = parse_predictor_names(design, "var", [name for name in dict.fromkeys(used) if name not in model.spec.env])
    if len(names) != 1 or not summarise_predictors(model)[names[0]].quartiles:
        raise TransregError(
            f"var must be one numeric predictor or a function of one, but is {var}. Use emmeans for groups."
        )
    if var != names[0] and isinstance(design.inputs[names[0]], Days):
        raise TransregError(f"var must be {names[0]} itself, since it holds times. The slope is then per day.")
    return names[0]


def _evaluate_expression(model: FittedModel, text: str, name: str, values: Floats) -> Floats:
    """Return the expression `text` at `values` of the column `name`. A term of the model keeps its learned state."""
    variable = next((variable for variable in model.design.variables if variable.label == text), None)
    variable = variable or learn_weights(text, open_source({name: values}), model.spec.env)
    return as_numbers(evaluate_expression(variable.expr, {name: values})).ravel()
