"""Simulation: from `y ~ x + z` on 300 rows, `suggest` finds a model that predicts about as well as the true one."""

import numpy as np
import pandas as pd
import pytest

from transreg import lm, predict, segmented, suggest

# The true formula, and y from x, z and standard normal noise.
TRUE_MODELS = {
    "log-log": ("log(y) ~ log(x) + log(z)", lambda x, z, e: np.exp(0.5 + 1.5 * np.log(x) - 0.7 * np.log(z) + 0.2 * e)),
    "square root": ("sqrt(y) ~ x + z", lambda x, z, e: (3 + 0.8 * x + 0.4 * z + 0.5 * e) ** 2),
    "reciprocal": ("1/y ~ x + z", lambda x, z, e: 1 / (0.2 + 0.08 * x + 0.03 * z + 0.02 * e)),
    "log x": ("y ~ log(x) + z", lambda x, z, e: 10 + 5 * np.log(x) + z + 0.7 * e),
    "quadratic": ("y ~ x + I(x^2) + z", lambda x, z, e: 20 + 0.4 * (x - 4) ** 2 + z + e),
    "hinge": ("y ~ x + z", lambda x, z, e: 10 + 0.3 * x + 2.5 * np.maximum(x - 6, 0) + z + e),
    "linear": ("y ~ x + z", lambda x, z, e: 10 + 2 * x + z + 1.5 * e),
}


def run_simulation(case, seed, noise=1.0, rows=300, skewed=False):
    """Return the ratio of the suggestion's test RMSE to the true model's, and whether the model was unchanged."""
    formula, generate_response = TRUE_MODELS[case]
    rng = np.random.default_rng(seed)
    size = rows + 2000
    x = np.exp(rng.normal(1.4, 0.5, size)) if skewed else rng.uniform(1, 10, size)
    z = rng.uniform(1, 5, size)
    data = pd.DataFrame({"x": x, "z": z, "y": generate_response(x, z, noise * rng.normal(size=size))})
    train, test = data.iloc[:rows], data.iloc[rows:]
    initial, truth = lm("y ~ x + z", train), lm(formula, train)
    best = suggest(initial).best
    models = best, segmented(truth, "x") if case == "hinge" else truth
    suggested_error, true_error = (
        np.sqrt(np.mean((test["y"] - predict(model, test, scale="original")) ** 2)) for model in models
    )
    return suggested_error / true_error, best is initial


@pytest.mark.parametrize("case", TRUE_MODELS)
def test_suggestion_predicts_within_five_percent_of_the_true_form(case):
    ratios, is_unchanged = np.array([run_simulation(case, seed) for seed in range(10)]).T
    assert ratios.max() < 1.05
    assert list(is_unchanged) == [case == "linear"] * len(is_unchanged)


def test_growing_spread_gets_robust_errors_and_no_transform():
    rng = np.random.default_rng(0)
    for _ in range(3):
        x = rng.uniform(1, 10, 400)
        result = suggest(lm("y ~ x", {"x": x, "y": 20 + 3 * x + 0.7 * x * rng.normal(size=400)}))
        assert (result.best.formula, result.best.spec.vcov, result.best.spec.chosen_by) == ("y ~ x", "HC3", None)
        assert "robust errors" in result.notes[0]


def test_random_walk_gets_no_curve_but_a_curved_trend_does():
    rng, t = np.random.default_rng(1), np.arange(100)
    walks = 100 + 0.3 * t + rng.normal(size=(6, 100)).cumsum(axis=1)
    assert sum(suggest(lm("y ~ t", {"t": t, "y": y})).best.formula.endswith("~ t") for y in walks) >= 5
    errors = np.convolve(rng.normal(size=109), 0.5 ** np.arange(10), "valid")
    assert suggest(lm("y ~ t", {"t": t, "y": (t - 40) ** 2 / 200 + errors})).best.formula.startswith("y ~ t + ")
