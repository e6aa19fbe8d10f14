"""Numerical derivatives and roots of vectorised functions that have no closed form."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
lazy from scipy.differentiate import derivative
lazy from scipy.optimize.elementwise import find_root

from transreg.columns import Floats

_EPSILON = np.finfo(float).eps
# Initial steps, relative to max(|x|, 1). SciPy stops when its stencil leaves the function's domain or straddles a
# kink, so the elements that did not converge are retried with the next step.
_INITIAL_STEPS = (3e-2, 3e-4, 3e-6, 3e-8)
_STENCIL_SHRINKAGE = 8  # the default stencil's innermost step is its outermost divided by this
_DERIVATIVE_RTOL = 1e-10
_ROOT_RESIDUAL_RTOL = 1e-12  # relative to the smaller residual at the ends of the bracket
_MAX_ROOT_ITERATIONS = 200  # bounds the search for a jump at x = 0, where no relative tolerance can be met


def differentiate_numerically(function: Callable[[Floats], Floats], x: Floats) -> Floats:
    """Return the derivative of `function` at `x`, shape (n,), by adaptive central differences.

    `function` maps shape (n,) to (n,) or (k, n), row by row, and the result has that shape. It is always called with
    all n rows, so it may close over other columns.
    """
    if (values := function(x)).ndim == 1:
        return _differentiate_column(function, x, values)

    def differentiate_output(index: int) -> Floats:
        return _differentiate_column(lambda points: function(points)[index], x, values[index])

    return np.array([differentiate_output(index) for index in range(len(values))])


@np.errstate(all="ignore")
def _differentiate_column(function: Callable[[Floats], Floats], x: Floats, values: Floats) -> Floats:
    """Return the derivative with the smallest estimated error over all iterations. `values` is function(x)."""

    def evaluate_stencil(points: Floats) -> Floats:
        return np.apply_along_axis(function, 0, points)

    best, best_error = np.full(len(x), np.nan), np.full(len(x), np.inf)
    is_pending = np.isfinite(x) & np.isfinite(values)

    def record_best(step: Floats, iterate: Any) -> None:
        # SciPy's estimate omits cancellation, so it is 0 when a tiny step leaves the function's value unchanged.
        error = iterate.error + _EPSILON * np.abs(values) * _STENCIL_SHRINKAGE * 2.0**iterate.nit / step
        is_better = is_pending & (error < best_error)
        best[is_better], best_error[is_better] = iterate.df[is_better], error[is_better]

    magnitudes: Floats = np.fmax(np.abs(x), 1)  # type: ignore[assignment]
    for relative_step in _INITIAL_STEPS:
        if not is_pending.any():
            break
        step = relative_step * magnitudes
        result = derivative(
            evaluate_stencil,
            x,
            initial_step=step,
            tolerances={"rtol": _DERIVATIVE_RTOL},
            preserve_shape=True,
            callback=partial(record_best, step),
        )
        is_pending &= ~result.success
    return best


def find_bracketed_root(function: Callable[[Floats], Floats], target: Floats, low: Floats, high: Floats) -> Floats:
    """Return x with function(x) = `target`, between `low` and `high`, by Chandrupatla's (1997) method.

    All arrays have shape (n,), and `function` is elementwise. The result is NaN where the ends bracket no root.
    """
    return find_root(  # type: ignore[call-overload, no-any-return]
        lambda x, targets: function(x) - targets,
        (np.minimum(low, high), np.maximum(low, high)),
        args=(target,),
        tolerances={"frtol": _ROOT_RESIDUAL_RTOL},
        maxiter=_MAX_ROOT_ITERATIONS,
    ).x
