"""`boxcox`: the maximum-likelihood power of the response (Box and Cox 1964)."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from transreg.errors import TransregError, add_hint, check_choice
from transreg.estimators.linear.fit import check_power_precision
from transreg.estimators.linear.power_profile import PowerProfile, build_model_power_profile
from transreg.estimators.refit import refit_model
from transreg.formula import Node, deparse_expression, parse_expression, parse_formula
from transreg.formula.ast import Call, Chain, Name, Unary
from transreg.formula.deparse import join_sides
from transreg.linalg.distributions import check_level, compute_chi_squared_p_value
from transreg.matrix.design import Variable
from transreg.matrix.fitting_data import FittingData
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel, check_model
from transreg.printing import DocumentBlock, FrameTable, Table, as_character, format_number
from transreg.public import public
from transreg.transforms.powers import POWER_FAMILIES, POWER_FAMILY_NAMES

_PROFILE_POINTS = 101
_PROFILE_RANGE_FACTOR = 2.5  # the width of the tabulated profile, as a multiple of the confidence interval's


@dataclass(frozen=True, eq=False, repr=False)
class PowerEstimate(Table):
    """The result of `boxcox`. `response` is the expression being transformed, and `log_lik` the profile's maximum.

    A pickle has the tabulated `profile` and no training data, so it can be printed and plotted but not refitted.
    """

    model: FittedModel
    family: str
    response: str
    level: float
    estimate: float
    conf_int: tuple[float, float]
    rounded: float
    log_lik: float
    _profile: PowerProfile | None  # None after unpickling, because it refers to the training data

    @property
    def profile(self) -> pd.DataFrame:
        """The `log_lik` at each `power` around the estimate, on the scale of `compare`."""
        return self._profile_table.copy()

    @cached_property
    def _profile_table(self) -> pd.DataFrame:
        assert self._profile is not None
        gaps = [_PROFILE_RANGE_FACTOR * (end - self.estimate) for end in self.conf_int]
        low, high = (gap if math.isfinite(gap) else math.copysign(2, gap) for gap in gaps)
        half = np.linspace(0, 1, _PROFILE_POINTS // 2 + 1)
        powers = self._profile.select_representable(self.estimate + np.append(low * half[:0:-1], high * half))
        return pd.DataFrame({"power": powers, "log_lik": self._profile.compute_log_likelihood(powers)})

    def refit(self, power: float | None = None) -> FittedModel:
        """The model with the response raised to `power`, which is `rounded` unless given."""
        power = self.rounded if power is None else power
        if isinstance(power, bool) or not isinstance(power, numbers.Real) or not math.isfinite(power):
            raise TransregError(f"power must be a number, not {power!r}.")
        if self._profile is None:
            raise TransregError(
                "refit() requires the training data, which a pickled boxcox result does not contain. "
                "Call boxcox(model) again, or call refit() before pickling."
            )
        model, left = self.model, self._build_left_side(float(power))
        if isinstance(left, Call) and left.function == self.family:
            check_power_precision(self._profile, power)
        formula = join_sides(left, deparse_expression(parse_formula(model.formula).right))
        return refit_model(
            model, replace(model.spec, formula=formula), model.get_fitting_data().source, model.data_name
        )

    def __getstate__(self) -> dict[str, Any]:
        tables = {"_profile_table": self._profile_table, "_test_table": self._test_table}
        return vars(self) | tables | {"model": self.model.with_fields(fitting_data=None), "_profile": None}

    def to_frame(self) -> pd.DataFrame:
        values = self.estimate, *self.conf_int, self.rounded
        return pd.DataFrame([values], [self.response], ["estimate", "conf_low", "conf_high", "rounded"])

    def build_blocks(self) -> Sequence[DocumentBlock]:
        interval = f"{format_number(100 * self.level)}% profile-likelihood interval"
        heading = f"{POWER_FAMILY_NAMES[self.family]} power of the response, with a {interval}", ""
        notes = [
            "",
            f"The simplest response inside the interval is {deparse_expression(self._build_left_side(self.rounded))}.",
        ]
        if not isinstance(parse_expression(self.response), Name):
            notes.append(f"These are powers of {self.response} as a whole, so 1 leaves it as it is.")
            if not (scale := self.model.response_scale).is_linear:
                hint = f"For powers of {scale.variable} itself, fit it untransformed first, or use suggest(m)."
                notes.append(add_hint("", hint))
        if self.model.design.offsets:
            notes.append("The offset is taken to be on the transformed scale at every power.")
        tests = self._test_table.rename(columns={"statistic": "LRT"})
        return (
            *FrameTable(heading, self.to_frame(), notes=tuple(notes)).build_blocks(),
            *FrameTable(("", "Likelihood-ratio tests"), tests).build_blocks(),
        )

    @cached_property
    def _test_table(self) -> pd.DataFrame:
        assert self._profile is not None
        statistics = np.maximum(2 * (self.log_lik - self._profile.compute_log_likelihood([0.0, 1.0])), 0)
        names = ["power 0 (log)" if self.family == "boxcox" else "power 0", "power 1 (no change)"]
        return pd.DataFrame(
            {"statistic": statistics, "df": 1, "p_value": compute_chi_squared_p_value(statistics, 1)}, names
        )

    def _build_left_side(self, power: float) -> Node:
        """Return a simple power of the response if that gives the same fit, and otherwise a call of the family."""
        design, base = self.model.design, parse_expression(self.response)
        is_shift_invariant = design.terms.has_constant and not design.offsets
        if (self.family == "boxcox" and (is_shift_invariant or power == 0)) or (self.family != "boxcox" and power == 1):
            return parse_expression(format_power_expression(base, power))
        return parse_expression(f"{self.family}({self.response}, {_format_exponent(power)})")


@public
def boxcox(model: FittedModel, family: str = "boxcox", level: float = 0.95) -> PowerEstimate:
    """The maximum-likelihood power of the response, given the model's predictors.

    The result has `.estimate`, the profile-likelihood `.conf_int`, `.rounded` (the simplest familiar power inside it),
    the `.profile` and `.refit()`. `family="yeojohnson"` allows zero and negative values. As in R, the powers are of
    the left side as written, except that a `boxcox()` or `yeojohnson()` around it is taken off first.

    >>> from transreg import datasets, lm
    >>> result = boxcox(lm("dist ~ speed", datasets.load("cars")))
    >>> round(result.estimate, 2), [round(bound, 2) for bound in result.conf_int], result.refit().formula
    (0.43, [0.22, 0.67], 'sqrt(dist) ~ speed')
    """
    check_model(model)
    model.require_capability(Capability.RESPONSE_POWER, "boxcox")
    check_choice("family", family, tuple(POWER_FAMILIES))
    check_level(level)
    fitting_data = _get_untransformed_data(model)
    profile = build_model_power_profile(model, fitting_data, family)
    bounds = profile.compute_interval(float(special.chdtri(1, 1 - level)) / 2)
    max_log_lik = float(profile.compute_log_likelihood(profile.estimate)[0])
    rounded = profile.choose_conventional_power(*bounds)
    return PowerEstimate(model, family, profile.label, level, profile.estimate, bounds, rounded, max_log_lik, profile)


def format_power_expression(base: Node, power: float) -> str:
    """Return the conventional formula text for `base` raised to `power`, with log for 0."""
    text = deparse_expression(base)
    operand = f"({text})" if isinstance(base, Chain | Unary) else text
    conventional_forms = {1: text, 0: f"log({text})", 0.5: f"sqrt({text})", -1: f"1/{operand}", -0.5: f"1/sqrt({text})"}
    return conventional_forms.get(power) or (
        f"{operand}^(1/3)" if power == 1 / 3 else f"{operand}^{as_character(power)}"
    )


def _format_exponent(power: float) -> str:
    return "1/3" if power == 1 / 3 else as_character(power)


def _get_untransformed_data(model: FittedModel) -> FittingData:
    """Return the fitting data with any outer boxcox() or yeojohnson() removed from the response."""
    design, left = model.design, model.design.terms.response
    assert design.response is not None
    expr = design.response.expr
    if not isinstance(left, Call) or not isinstance(expr.transform, tuple(POWER_FAMILIES.values())):
        return model.get_fitting_data()
    inner = left.arguments[left.names.index("x" if "x" in left.names else None)]
    return FittingData(
        replace(design, response=Variable(deparse_expression(inner), expr.arguments[0])),
        model.get_fitting_data().source,
    )
