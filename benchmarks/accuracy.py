"""Correct digits on ill-conditioned problems, judged by 400-digit arithmetic, beside R's and statsmodels'.

    python benchmarks/accuracy.py

Each figure is the median, over seeded data sets, of the fewest correct digits in any coefficient or standard error.
Exits with 1 if transreg is more than half a digit behind R in any row.
"""

import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import mpmath
import numpy as np
import pandas as pd
from harness import Python, R, measure_contender

import transreg as tr

SEEDS, SIZE = 9, 120


class Problem(NamedTuple):
    """`draw` makes the predictors, and `row` makes a row of the design matrix from them, in any arithmetic."""

    name: str
    formula: str
    draw: Callable
    row: Callable
    noise: float = 0.1
    level: float = 0.0


def compute_powers(x, degree):
    return [x**k for k in range(degree + 1)]


def build_uniform_sampler(low, high):
    return lambda rng: {"x": rng.uniform(low, high, SIZE)}


def draw_years(rng):
    return {"x": rng.integers(1990, 2025, SIZE).astype(float), "z": rng.integers(2, size=SIZE).astype(float)}


def draw_large_offsets(rng):
    return {"x": 1e6 + rng.normal(size=SIZE), "z": 1e5 + rng.normal(size=SIZE)}


def draw_collinear(rng):
    x = rng.normal(size=SIZE)
    return {"x": x, "z": x + 1e-6 * rng.normal(size=SIZE)}


def draw_extreme_scales(rng):
    return {"x": 1e-90 * rng.normal(size=SIZE), "z": 1e90 * rng.normal(size=SIZE)}


def build_polynomial_problem(name, degree, draw):
    return Problem(name, f"y ~ poly(x, {degree}, raw = TRUE)", draw, lambda x, z=0: compute_powers(x, degree))


PROBLEMS = [
    build_polynomial_problem("degree 5, x from 0 to 20", 5, build_uniform_sampler(0, 20)),
    build_polynomial_problem("degree 10, x from 0 to 1", 10, build_uniform_sampler(0, 1)),
    build_polynomial_problem("degree 15, x from -1 to 1", 15, build_uniform_sampler(-1, 1)),
    build_polynomial_problem("degree 12, x from 3 to 9", 12, build_uniform_sampler(3, 9)),
    build_polynomial_problem("degree 6, skewed x", 6, lambda rng: {"x": rng.lognormal(0, 1.5, SIZE)}),
    Problem("cubic in calendar years", "y ~ x + I(x^2) + I(x^3)", draw_years, lambda x, z: compute_powers(x, 3)),
    build_polynomial_problem("quintic in calendar years", 5, draw_years),
    Problem("the cubic, highest power first", "y ~ I(x^3) + I(x^2) + x", draw_years, lambda x, z: [1, x**3, x**2, x]),
    Problem(
        "quadratic in years, by group",
        "y ~ (x + I(x^2)) * factor(z)",
        draw_years,
        lambda x, z: [1, x, x**2, z, x * z, x**2 * z],
    ),
    Problem(
        "quadratic in years, no intercept",
        "y ~ 0 + factor(z) + x + I(x^2)",
        draw_years,
        lambda x, z: [1 - z, z, x, x**2],
    ),
    Problem("line in an hour of timestamps", "y ~ x", build_uniform_sampler(1.7e9, 1.7e9 + 3600), lambda x: [1, x]),
    Problem(
        "quadratic in a day of timestamps",
        "y ~ x + I(x^2)",
        build_uniform_sampler(1.7e9, 1.7e9 + 86400),
        lambda x: compute_powers(x, 2),
    ),
    Problem("predictors near 1e6 and 1e5", "y ~ x + z", draw_large_offsets, lambda x, z: [1, x, z]),
    Problem("the same, with their product", "y ~ x * z", draw_large_offsets, lambda x, z: [1, x, z, x * z]),
    Problem("response near 1e10", "y ~ x", build_uniform_sampler(0, 1), lambda x: [1, x], level=1e10),
    Problem("predictors 1e-6 apart", "y ~ x + z", draw_collinear, lambda x, z: [1, x, z]),
    Problem("scales of 1e-90 and 1e90", "y ~ x + z", draw_extreme_scales, lambda x, z: [1, x, z]),
    Problem("noise of 1e-9", "y ~ x", build_uniform_sampler(0, 1), lambda x: [1, x], noise=1e-9),
]


def generate_data(problem, seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(problem.draw(rng))
    scores = (data - data.mean()) / data.std()
    return data.assign(y=problem.level + 1 + scores.sum(axis=1) + problem.noise * rng.normal(size=SIZE))


@mpmath.workdps(400)
def solve_exactly(problem, data):
    """Return the coefficients and then their standard errors. At this precision the normal equations lose nothing."""
    x = mpmath.matrix([problem.row(*map(mpmath.mpf, row)) for row in data.drop(columns="y").to_numpy().tolist()])
    y = mpmath.matrix(data["y"].tolist())
    inverse = (x.T * x) ** -1
    estimates = inverse * (x.T * y)
    sigma = mpmath.norm(y - x * estimates) / mpmath.sqrt(x.rows - x.cols)
    return np.array([*estimates, *(sigma * mpmath.sqrt(inverse[j, j]) for j in range(x.cols))], float)


def count_correct_digits(result, truth):
    """A dropped column counts as no digits."""
    errors = np.nan_to_num(np.abs(np.array(result, float) / truth - 1), nan=1)
    return -np.log10(np.clip(errors.max(axis=-1), 1e-16, 1)) + 0.0


def fit_transreg(problem, data):
    table = tr.tidy(tr.lm(problem.formula, data))
    return [*table["estimate"], *table["std_error"]]


def build_contenders(problem):
    def build_seed_loop(fit):
        return Python(lambda data: [fit(problem, part.drop(columns="seed")) for _, part in data.groupby("seed")])

    def fit_statsmodels(problem, data):
        from statsmodels.api import OLS

        x = np.array([problem.row(*row) for row in data.drop(columns="y").to_numpy().tolist()], float)
        with warnings.catch_warnings(action="ignore"):
            model = OLS(data["y"].to_numpy(), x).fit()
        return [*model.params, *model.bse]

    lm = f"function(part) {{ m <- lm({problem.formula}, part); c(coef(m), sqrt(diag(vcov(m)))) }}"
    return build_seed_loop(fit_transreg), R(f"unlist(lapply(split(d, d$seed), {lm}))"), build_seed_loop(fit_statsmodels)


def main():
    print("| problem | formula | transreg | R | statsmodels |\n|---|---|--:|--:|--:|")
    is_less_accurate = False
    for problem in PROBLEMS:
        tables = [generate_data(problem, seed) for seed in range(SEEDS)]
        truth = np.array([solve_exactly(problem, data) for data in tables])
        stacked = pd.concat(data.assign(seed=seed) for seed, data in enumerate(tables))
        results = [measure_contender(contender, stacked, once=True) for contender in build_contenders(problem)]
        scores = [
            np.median(count_correct_digits(np.reshape(r.answer, truth.shape), truth)) if r else np.nan for r in results
        ]
        is_less_accurate |= bool(scores[0] < scores[1] - 0.5)
        print(
            f"| {problem.name} | `{problem.formula}` | {' | '.join(f'{score:.1f}' for score in scores)} |", flush=True
        )
    return int(is_less_accurate)


if __name__ == "__main__":
    sys.exit(main())
