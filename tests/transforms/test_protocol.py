"""The `Transform` hooks for derivatives, inverses, knots and margins, which must not collide with a user's fields."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

import transreg as tr
from transreg.transforms.expression import list_knots
from transreg.transforms.registry import FUNCTIONS, inspect_function
from transreg.transforms.rowwise import ROWWISE_FUNCTIONS

CARS = tr.datasets.load("cars")


@dataclass(frozen=True)
class Bend(tr.Transform):
    at: float

    @classmethod
    def learn(cls, x, at):
        return cls(at)

    def apply(self, x):
        return np.maximum(x - self.at, 0) ** 2

    def partial_derivatives(self):
        return ["2 * pmax(x - at, 0)"]

    def knot_places(self):
        return [self.at]

    def as_monomial(self, atom, x):
        return atom + x


@dataclass(frozen=True, eq=False)
class Lookup(tr.Transform):
    knots: np.ndarray
    domain: list
    derivative: dict

    def apply(self, x):
        return np.interp(x, self.knots, self.domain)


def test_transform_hooks_define_slopes_knots_and_margins(monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "bend", inspect_function(Bend.learn))
    model = tr.lm("dist ~ speed + bend(speed, 15)", CARS)
    _, linear_coefficient, bend_coefficient = tr.coef(model)
    assert_allclose(
        tr.slopes(model, "speed", {"speed": [10, 20]})["estimate"],
        [linear_coefficient, linear_coefficient + 10 * bend_coefficient],
        rtol=1e-14,
    )
    assert list_knots(model.design.variables[1].expr, "speed") == [15]
    assert tr.drop1(model).to_frame().index.tolist() == ["<none>", "bend(speed, 15)"]


def test_transform_without_hooks_uses_numerical_defaults(monkeypatch):
    monkeypatch.setitem(
        FUNCTIONS, "lookup", inspect_function(lambda x: Lookup(np.array([0, 15, 200]), [0, 30, 215], {}))
    )
    model = tr.lm("lookup(dist) ~ speed + lookup(speed)", CARS)
    _, linear_coefficient, lookup_coefficient = tr.coef(model)
    assert_allclose(
        tr.slopes(model, "speed", {"speed": [10, 20]})["estimate"],
        [linear_coefficient + 2 * lookup_coefficient, linear_coefficient + lookup_coefficient],
    )
    assert_allclose(tr.predict(model, {"speed": [20]}, scale="original"), tr.predict(model, {"speed": [20]}) - 15)
    assert len(tr.drop1(model).to_frame()) == 3


@pytest.mark.parametrize("name", [name for name, function in ROWWISE_FUNCTIONS.items() if function.inverse])
def test_elementary_inverse_round_trips(name):
    compute, _, inverse, (low, high), _ = ROWWISE_FUNCTIONS[name]
    x = np.linspace(max(low, -2), min(high, 2), 9)[1:-1]
    assert_allclose(inverse(compute(x)), x, rtol=1e-12, atol=1e-15)


def test_register_accepts_forward_reference_to_class():
    @tr.register("from_median")
    @dataclass(frozen=True)
    class FromMedian(tr.Transform):
        median: float

        @classmethod
        def learn(cls, x) -> Generator[list, list, FromMedian]:
            (median,) = yield from tr.quantiles(x, [0.5])
            return cls(median)

        def apply(self, x):
            return x - self.median

    assert tr.model_matrix("~ from_median(x) - 1", {"x": [1, 2, 9]}).iloc[:, 0].tolist() == [-1, 0, 7]
