"""How often `suggest` and `diagnose` raise a false alarm, and how often they find a planted fault.

    python benchmarks/advice.py [--trials 100] [--rows 100] [--only WORD]

Each trial draws x from U(1, 10), z from N(0, 1) and noise e, and fits `y ~ x + z`. It prints the tables in
docs/accuracy.md. Every case has its own seed, so the figures do not depend on which are run.
"""

import argparse
import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal, special

import transreg as tr

NEW_ROWS = 2000


class Scenario(NamedTuple):
    """`mean` gives the true mean of y, and `draw` gives y from the table, that mean and the generator.

    `check` begins the name of the check that should fail. `expects_no_change` is what `suggest` should do.
    """

    mean: Callable
    draw: Callable = lambda d, mean, rng: mean + d.e
    check: str = ""
    expects_no_change: bool = False
    family: str | None = None
    wide: bool = False  # x spans four powers of ten


def compute_linear_mean(d):
    return 10 + d.x + d.z


def compute_rate(d):
    return np.exp(-0.5 + 0.2 * d.x + 0.3 * d.z)


def draw_lognormal(d, mean, rng):
    return mean * np.exp(0.4 * d.e - 0.08)


def draw_with_outlier(d, mean, rng):
    return (mean + d.e) * np.where(d.index == 0, 10, 1)


def draw_poisson(d, mean, rng):
    return rng.poisson(mean)


def draw_bernoulli(d, mean, rng):
    return rng.binomial(1, mean)


CORRECTLY_SPECIFIED = {
    "normal errors": Scenario(compute_linear_mean, expects_no_change=True),
    "no effects at all": Scenario(lambda d: 10 + 0 * d.x, expects_no_change=True),
    "logistic `glm`": Scenario(
        lambda d: special.expit(0.4 * d.x - 2 + 0.5 * d.z), draw_bernoulli, "", True, "binomial"
    ),
    "Poisson `glm`": Scenario(compute_rate, draw_poisson, "", True, "poisson"),
}
ERROR_VIOLATIONS = {
    "one y ten times too large": Scenario(compute_linear_mean, draw_with_outlier, "outliers", True),
    "heavy tails, t(3)": Scenario(
        compute_linear_mean, lambda d, mean, rng: mean + rng.standard_t(3, len(d)), "normality", True
    ),
    "spread rises with z": Scenario(
        compute_linear_mean, lambda d, mean, rng: mean + d.e * np.exp(d.z / 2), "variance by", True
    ),
    "U-shaped spread": Scenario(
        compute_linear_mean, lambda d, mean, rng: mean + d.e * (0.4 + (d.x - 5.5) ** 2 / 10), "variance by", True
    ),
    "AR(1) errors, 0.5": Scenario(
        compute_linear_mean, lambda d, mean, rng: mean + signal.lfilter([1], [1, -0.5], d.e), "dependence", True
    ),
}
IN_SEARCH_SPACE = {
    "log y": Scenario(lambda d: np.exp(0.2 * d.x + 0.3 * d.z + 3), draw_lognormal, "non-constant"),
    "log x": Scenario(lambda d: 10 + 4 * np.log(d.x) + d.z, check="curvature in x"),
    "quadratic": Scenario(lambda d: compute_linear_mean(d) + 0.06 * (d.x - 5) ** 2, check="curvature in x"),
    "broken line": Scenario(lambda d: compute_linear_mean(d) + np.maximum(d.x - 7, 0), check="curvature in x"),
    "quadratic in log x, x from 1 to 10,000": Scenario(
        lambda d: 10 + 0.2 * (np.log(d.x) - 4) ** 2 + d.z, check="curvature in x", wide=True
    ),
    "counts, fitted by `lm`": Scenario(compute_rate, draw_poisson, "kind of response"),
    "overdispersed Poisson `glm`": Scenario(
        compute_rate,
        lambda d, mean, rng: rng.poisson(mean * rng.gamma(3, 1 / 3, len(d))),
        "overdispersion",
        family="poisson",
    ),
    "quadratic in a logistic `glm`": Scenario(
        lambda d: special.expit(1 - 0.15 * (d.x - 5) ** 2 + 0.5 * d.z),
        draw_bernoulli,
        "curvature in x",
        family="binomial",
    ),
}
OUTSIDE_SEARCH_SPACE = {
    "S-curve": Scenario(lambda d: 10 + 6 * special.expit(1.5 * (d.x - 5)) + d.z, check="curvature in x"),
    "jump": Scenario(lambda d: compute_linear_mean(d) + 3 * (d.x > 6), check="curvature in x"),
    "wave, sin(x)": Scenario(lambda d: compute_linear_mean(d) + np.sin(d.x), check="curvature in x"),
    "fast wave, sin(4 x)": Scenario(lambda d: compute_linear_mean(d) + np.sin(4 * d.x), check="curvature in x"),
    "interaction": Scenario(lambda d: compute_linear_mean(d) + 0.2 * (d.x - 5.5) * d.z, check="interactions"),
}
GROUPS = {
    "sound": CORRECTLY_SPECIFIED,
    "fault in the errors": ERROR_VIOLATIONS,
    "offered": IN_SEARCH_SPACE,
    "not offered": OUTSIDE_SEARCH_SPACE,
}


def generate_data(case, rng, rows):
    x = 10 ** rng.uniform(0, 4, rows) if case.wide else rng.uniform(1, 10, rows)
    d = pd.DataFrame({"x": x, "z": rng.normal(size=rows), "e": rng.normal(size=rows)})
    return d.assign(mean=case.mean(d))


def run_trial(case, rng, rows):
    """Whether diagnose says "problem", or at least "possible"; whether suggest changes the model; and both errors."""
    d, new = generate_data(case, rng, rows), generate_data(case, rng, NEW_ROWS)
    d["y"] = case.draw(d, d["mean"], rng)
    model = tr.glm("y ~ x + z", d, family=case.family) if case.family else tr.lm("y ~ x + z", d)
    checks, best = tr.diagnose(model).to_frame(), tr.suggest(model).best
    status = checks.status[checks.check.str.startswith(case.check)]
    means = (tr.predict(candidate, new, scale="original", target="mean") for candidate in (model, best))
    errors = [np.nanmean((mean - new["mean"]) ** 2) for mean in means]
    return (status == "problem").any(), status.isin(["problem", "possible"]).any(), best is not model, *errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--only", default="", help="run the groups or cases whose names hold this")
    options = parser.parse_args()
    warnings.simplefilter("ignore", tr.TransregWarning)
    print("| truth | kind | `problem` | or `possible` | `suggest` changes it | error left |\n|---|---|--:|--:|--:|--:|")
    for group, cases in GROUPS.items():
        for name, case in cases.items():
            if options.only in f"{group} {name}":
                rng = np.random.default_rng(zlib.crc32(name.encode()))
                results = np.array([run_trial(case, rng, options.rows) for _ in range(options.trials)], float)
                rates = " | ".join(f"{fraction:.0%}" for fraction in results[:, :3].mean(axis=0))
                error_ratio = (
                    "" if case.expects_no_change else f"{np.sqrt(np.median(results[:, 4] / results[:, 3])):.2f}"
                )
                print(f"| {name} | {group} | {rates} | {error_ratio} |", flush=True)


if __name__ == "__main__":
    main()
