"""The bias of the two estimates of a mean, and how often their 95% intervals cover it.

python benchmarks/means.py [TRIALS]
"""

import sys

import numpy as np
from scipy.special import expit

import transreg as tr

NEW_DATA = {"x": np.array([0.1, 0.5, 0.9, 0.1, 0.9]), "z": np.array([0.1, 0.5, 0.9, 0.9, 0.1])}
TRUTHS = {
    ("log(y) ~ x", "constant spread"): lambda x, z, rng: np.exp(rng.normal(1 + 2 * x, 0.5)),
    ("log(y) ~ x", "spread from 0.3 to 1.2"): lambda x, z, rng: np.exp(rng.normal(1 + 2 * x, 0.3 + 0.9 * x)),
    ("log(y) ~ x", "spread V-shaped in x"): lambda x, z, rng: np.exp(rng.normal(1 + 2 * x, 0.3 + 1.6 * abs(x - 0.5))),
    ("log(y) ~ x + z", "spread rising with z"): lambda x, z, rng: np.exp(rng.normal(2 * x + z / 3, 0.3 + 0.9 * z)),
    ("log(y) ~ x + z", "spread V-shaped in z"): lambda x, z, rng: np.exp(rng.normal(2 * x, 0.3 + 1.6 * abs(z - 0.5))),
    ("sqrt(y) ~ x", "spread from 0.3 to 1.3"): lambda x, z, rng: rng.normal(2 + 4 * x, 0.3 + x) ** 2,
    ("qlogis(y) ~ x", "spread from 0.3 to 2"): lambda x, z, rng: expit(rng.normal(4 * x - 2, 0.3 + 1.7 * x)),
    ("qlogis(y) ~ x + z", "spread rising with z"): lambda x, z, rng: expit(rng.normal(4 * x - 3, 0.3 + 1.7 * z)),
    ("boxcox(y) ~ x", "lognormal"): lambda x, z, rng: np.exp(rng.normal(1 + 2 * x, 0.3)),
    ("log(y + 1) ~ x", "overdispersed counts"): lambda x, z, rng: rng.poisson(
        np.exp(2 * x - 1) * rng.gamma(2, 0.5, len(x))
    ),
}


def run_trial(formula, draw, rows, truth, rng):
    x, z = rng.random((2, rows))
    model = tr.lm(formula, {"x": x, "z": z, "y": draw(x, z, rng)})
    for target in ("mean", "smearing"):
        band = tr.predict(model, NEW_DATA, scale="original", target=target, interval="confidence")
        yield band["fit"] / truth - 1, (band["lwr"] <= truth) & (truth <= band["upr"])


def main(trials=400):
    print("| formula | truth | rows | mean: bias | coverage | smearing: bias | coverage |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for (formula, name), draw in TRUTHS.items():
        rng = np.random.default_rng(1)
        truth = np.array([draw(np.full(10**6, x), z, rng).mean() for x, z in zip(*NEW_DATA.values(), strict=True)])
        for rows in (50, 1000):
            result = np.mean([list(run_trial(formula, draw, rows, truth, rng)) for _ in range(trials)], axis=0)
            cells = (f"{np.abs(bias).max():.0%} | {coverage.min():.0%}" for bias, coverage in result)
            print(f"| `{formula}` | {name} | {rows} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
