"""The default clustered errors (CR2), beside transreg's own HC1. The answer is the estimates, as the errors differ."""

import numpy as np
import pandas as pd
from harness import Case, Python

import transreg as tr


def generate_data(row_count, level_count, cluster_count):
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, row_count))
    levels, clusters = rng.integers(level_count, size=row_count), rng.permutation(row_count) % cluster_count
    return pd.DataFrame({"y": x + noise, "x": x, "z": z, "g": pd.Categorical(levels), "firm": clusters})


def build_case(name, target, formula, *sizes):
    def build_job(vcov):
        return Python(
            lambda data: tr.tidy(tr.lm(formula, data, vcov=vcov, cluster="firm")),
            answer=lambda frame: frame["estimate"],
        )

    return Case(name, target, lambda: generate_data(*sizes), build_job(None), {"transreg, HC1": build_job("HC1")})


CASES = [
    build_case("CR2, 180 dummies and 50 clusters", 1 / 3, "y ~ x + g", 20_000, 181, 50),
    build_case("CR2, 180 dummies and 500 clusters", 1 / 3, "y ~ x + g", 20_000, 181, 500),
    build_case("CR2, 100,000 clusters", 0.9, "y ~ x + z", 1_000_000, 2, 100_000),
]
