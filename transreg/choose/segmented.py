"""`segmented`: piecewise-linear regression with estimated breakpoints."""

import numbers

import numpy as np

from transreg.errors import TransregError, format_list, warn
from transreg.estimators.linear.fit import warn_if_aliased, warn_if_perfect
from transreg.estimators.refit import add_breakpoints
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel, check_model
from transreg.public import public
from transreg.reference_grid.predictors import find_term

MAX_BREAKPOINTS = 10


@public
def segmented(model: FittedModel, variable: str, breaks: int = 1) -> FittedModel:
    """The model with the line in `variable` broken at its least-squares breakpoints. It needs no starting values.

    The result is a model with a `hinge` term for each change of slope. Its `.breakpoints` is a frame of their places
    with standard errors and intervals, and every other standard error and degree of freedom allows for them too.
    For breaks in a second variable, call `segmented` again on the result.

    >>> from transreg import datasets, lm
    >>> broken = segmented(lm("hwy ~ displ", datasets.load("mpg")), "displ")
    >>> broken.formula
    'hwy ~ displ + hinge(displ, 4.82194)'
    >>> broken.breakpoints.round(2)
           estimate  std_error  conf_low  conf_high
    displ      4.82       0.16       4.5       5.14
    """
    check_model(model)
    model.require_capability(
        Capability.BREAKPOINT_SEARCH, "segmented", "For known breakpoints, add hinge(x, place) terms."
    )
    term = find_term(model.design, variable, "segmented")
    if not isinstance(breaks, numbers.Integral) or isinstance(breaks, bool) or not 1 <= breaks <= MAX_BREAKPOINTS:
        raise TransregError(
            f"breaks is how many breakpoints to estimate, from 1 to {MAX_BREAKPOINTS}, not {breaks!r:.60}. "
            f"For a break at a known place, add hinge({term}, place) to the formula."
        )
    if term in model.breakpoint_terms:
        raise TransregError(f"{term} is itself an estimated break. Name its variable, and ask for more breaks.")
    result = add_breakpoints(model, term, int(breaks))
    warn_if_aliased(result)
    warn_if_perfect(result)
    errors = result.breakpoints["std_error"].to_numpy()
    if undetermined := [hinge for hinge, error in zip(result.breakpoint_terms, errors, strict=True) if np.isnan(error)]:
        warn(f"the data does not determine the place of {format_list(undetermined)}, so its standard error is NaN.")
    return result
