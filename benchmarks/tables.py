"""Seeded data for the benchmarks."""

import numpy as np
import pandas as pd

MAIN_FORMULA = "log(y) ~ poly(x, 3) + ns(z, 6) + I(w^2) + g"


def generate_factor(rng, size, levels, prefix):
    return pd.Categorical.from_codes(rng.integers(levels, size=size), [f"{prefix}{k:04}" for k in range(levels)])


def generate_mixed_data(size, seed=1, levels=200):
    """Return positive `y` and `x`, numbers `z` and `w`, weights `v`, and factors `g` (8 levels), `h` and `k` (200)."""
    rng = np.random.default_rng(seed)
    x, z, w, v = rng.uniform(1, 10, size), rng.normal(size=size), rng.normal(size=size), rng.uniform(0.5, 2, size)
    g, h, k = (
        generate_factor(rng, size, 8, "g"),
        generate_factor(rng, size, levels, "h"),
        generate_factor(rng, size, 200, "k"),
    )
    mean = 1 + 0.5 * np.log(x) + 0.3 * np.sin(z) + 0.1 * w**2 + 0.05 * g.codes + 0.1 * np.cos(h.codes.astype(float))
    y = np.exp(mean + rng.normal(0, 0.3, size))
    return pd.DataFrame({"y": y, "x": x, "z": z, "w": w, "v": v, "g": g, "h": h, "k": k})


def generate_numeric_data(size, width, seed=2):
    """Return `y` and predictors `x1`, `x2`, ..."""
    rng = np.random.default_rng(seed)
    columns = {f"x{j + 1}": rng.normal(size=size) for j in range(width)}
    y = sum(column / (j + 1) for j, column in enumerate(columns.values())) + rng.normal(size=size)
    return pd.DataFrame({"y": y, **columns})


def join_predictors(width):
    return " + ".join(f"x{j + 1}" for j in range(width))
