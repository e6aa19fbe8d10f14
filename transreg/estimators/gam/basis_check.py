"""The check that a smooth's basis is large enough."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from transreg.columns import Floats
from transreg.estimators.gam.curves import Curve
from transreg.formula import deparse_expression
from transreg.formula.ast import Call, Number
from transreg.linalg.distributions import compute_f_p_value
from transreg.linalg.r_factor import compute_column_norms
from transreg.linalg.residual_factor import compute_orthonormal_basis, compute_residual_factor
from transreg.matrix.conform import conform_column
from transreg.matrix.model_frame import ModelFrame
from transreg.models.model_check import ModelCheck
from transreg.models.r_factor_model import RFactorModel
from transreg.transforms.expression import Expr, as_numbers, bind_transform, evaluate_expression, get_input_columns
from transreg.transforms.smooth_bases import CubicBasis, build_cubic_margin
from transreg.transforms.smooths import Smooth

_MIN_USED_FRACTION = 0.5  # of a curve's columns; with fewer degrees of freedom the penalty limits it, and not k
_LEVEL = 0.01
_MIN_ROWS_PER_COLUMN = 3  # with fewer, the larger basis interpolates outliers, and the data could not support it
_MIN_SIZE = 0.1  # the root mean square of the missed shape, in residual standard deviations


def check_basis_size(model: RFactorModel, curves: Sequence[Curve], column_edf: Floats) -> ModelCheck:
    """Return the check of the term with these `curves`: an F test for adding a basis of about twice the size.

    The model's own columns keep their penalty, so this is the test of fixed effects in the equivalent mixed model.
    """
    smooth, variable = curves[0].smooth, model.design.variables[curves[0].variable]
    edf, width = max(float(column_edf[curve.columns].sum()) for curve in curves), len(smooth.combination)
    inputs = [name for argument in variable.expr.arguments[: smooth.dimension] for name in get_input_columns(argument)]
    usage = f"uses {edf:.1f} of the {width} degrees of freedom that k allows"
    name = smooth.label + ("" if len(curves) > 1 else smooth.suffixes[0])
    check = ModelCheck(f"basis of {name}", "ok", f"the curve {usage}", curved_predictors=tuple(dict.fromkeys(inputs)))
    if edf < _MIN_USED_FRACTION * width or model.is_perfect:
        return check
    df, explained, total = _regress_on_columns(model, bind_transform(_refine_smooth(smooth), *variable.expr.arguments))
    residual_df = model.counts.positive - np.count_nonzero(model.penalty == 0) - df
    if not df or residual_df < _MIN_ROWS_PER_COLUMN * df or explained >= total:
        return check
    variance = (total - explained) / residual_df
    statistic, size = explained / df / variance, math.sqrt(max(explained / variance - df, 0) / model.counts.positive)
    p_value = float(compute_f_p_value(statistic, df, residual_df))
    check = check._replace(statistic=statistic, p_value=p_value, size=size)
    if p_value >= _LEVEL:
        return check._replace(finding=f"the curve {usage}, and a larger basis finds nothing more")
    if size < _MIN_SIZE:
        return check._replace(status="negligible", finding=f"the curve {usage}, and misses only slight detail")
    call = model.design.terms.variables[curves[0].variable]
    assert isinstance(call, Call)
    return check._replace(
        status="problem",
        finding=f"k is too small: the curve {usage}, and a larger basis fits better",
        advice=f"Raise k, as in {_format_with_larger_basis(call, smooth)}.",
        implication=(
            f"The relation with {' and '.join(check.curved_predictors)} has more detail than the model can follow."
        ),
    )


def _regress_on_columns(model: RFactorModel, expr: Expr) -> tuple[int, float, float]:
    """Return the rank that `expr` adds, the penalised sum of squares that it explains, and the total, from one pass."""
    compute_working, fitted_product = model.build_working_evaluator(), model.fitted_product
    inputs = get_input_columns(expr)

    def evaluate_columns(frame: ModelFrame) -> Floats:
        columns = {name: conform_column(name, frame.get_column(name), prototype) for name, prototype in inputs.items()}
        values = as_numbers(evaluate_expression(expr, columns))
        return np.vstack([values, fitted_product(frame)[0] + compute_working(frame).values])

    r_factor = model.compute_extended_r_factor(evaluate_columns, len(as_numbers(expr.prototype)) + 1)
    residuals = compute_residual_factor(r_factor)
    axes = compute_orthonormal_basis(residuals[:, :-1], compute_column_norms(r_factor.r[:, r_factor.width : -1]))
    return axes.shape[1], float(np.sum((residuals[:, -1] @ axes) ** 2)), float(residuals[:, -1] @ residuals[:, -1])


def _refine_smooth(smooth: Smooth) -> Smooth:
    """Return a tensor product of cubic splines with about twice the columns of `smooth`, spread as its knots are."""
    margins = []
    for margin in smooth.margins:
        size = math.ceil((2 ** (1 / len(smooth.margins)) * margin.column_count) ** (1 / margin.dimension)) + 1
        for knots in [margin.knots] if isinstance(margin, CubicBasis) else margin.knots + margin.centre[:, None]:
            is_cyclic = isinstance(margin, CubicBasis) and margin.is_cyclic
            margins.append(build_cubic_margin(np.quantile(np.unique(knots), np.linspace(0, 1, size)), is_cyclic).basis)
    return replace(smooth, margins=tuple(margins), combination=np.eye(math.prod(m.column_count for m in margins)))


def _format_with_larger_basis(call: Call, smooth: Smooth) -> str:
    size = max(margin.column_count + (isinstance(margin, CubicBasis) and margin.is_cyclic) for margin in smooth.margins)
    pairs = [pair for pair in zip(call.arguments, call.names, strict=True) if pair[1] != "k"]
    arguments, names = zip(*pairs, (Number(math.ceil(size * 2 ** (1 / len(smooth.margins)))), "k"), strict=True)
    return deparse_expression(Call(call.function, arguments, names))
