"""A link function as a `ResponseScale`, so that verbs invert it as they do a transformed left side."""

import math
from dataclasses import dataclass, field

import numpy as np

from transreg.columns import Floats
from transreg.matrix.design import Variable
from transreg.models.scale import ResponseScale
from transreg.solvers.glm.families import Family
from transreg.solvers.glm.links import Link
from transreg.transforms.expression import ColumnReference, Expr
from transreg.transforms.monotone import REAL_LINE, Interval, Monotone
from transreg.transforms.rowwise import InvertibleFunction

_STEPS: dict[str, tuple[Monotone, ...]] = {
    "identity": (),
    "log": (InvertibleFunction("log"),),
    "logit": (InvertibleFunction("qlogis"),),
}


@dataclass(frozen=True)
class _LinkStep:
    """A link function as one monotone step."""

    link: Link
    domain: Interval

    def forward(self, x: Floats) -> Floats:
        return self.link.forward(x)

    def inverse(self, u: Floats) -> Floats:
        return self.link.inverse(u)


@dataclass(frozen=True, eq=False)
class LinkScale(ResponseScale):
    """A scale whose variable is the mean of the left side."""

    link: Link = field(kw_only=True)

    @np.errstate(all="ignore")
    def compute_slope(self, y: Floats) -> Floats:
        return 1 / self.link.mean_derivative(self.link.forward(y), y)

    def _compute_interior_inverse_slope(self, u: Floats, y: Floats) -> Floats:
        return self.link.mean_derivative(u, y)  # from u, since a probability may have rounded to 1

    @np.errstate(all="ignore")
    def compute_inverse_curvature(self, u: Floats, y: Floats, slope: Floats) -> Floats:
        return np.where(slope == 0, 0, self.link.mean_second_derivative(u, y))


def build_link_scale(response: Variable, family: Family, link: Link) -> LinkScale:
    """Return the scale from the mean of `response` to the linear predictor."""
    name, is_decreasing = response.label, link.name in ("inverse", "1/mu^2")
    is_positive = link.min_eta == 0 or (is_decreasing and family.mean_range[0] == 0)
    steps = _STEPS.get(link.name, (_LinkStep(link, family.mean_range),))
    images = ((0.0, math.inf) if is_positive else REAL_LINE,) * len(steps)
    label = f"{link.name}({name})" if steps else name
    return LinkScale(
        name,
        label,
        Expr(ColumnReference(name), (), np.empty(0)),
        response.expr,
        steps,
        images,
        not is_decreasing,
        link=link,
    )
