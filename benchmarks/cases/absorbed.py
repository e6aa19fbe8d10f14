"""A fit with absorbed factors and clustered errors, from a pandas frame. The answer is the estimates and errors.

PANEL_ROWS makes the data smaller, for a quick check that the answers agree.
"""

import os

import numpy as np
import pandas as pd
from harness import Case, Python, R
from peers import build_import_setup

import transreg as tr

ROWS = int(os.environ.get("PANEL_ROWS", 1_000_000))
YEARS, PEOPLE, FIRMS = 10, ROWS // 10, ROWS // 200


def generate_panel(movers=None):
    """Rows in no order. Each has a firm at random, or a share of `movers` go to the next firm half-way."""
    rng = np.random.default_rng(15)
    person, year = np.divmod(rng.permutation(ROWS), YEARS)
    firm = rng.integers(FIRMS, size=ROWS)
    if movers:
        firm = person % FIRMS + ((rng.random(PEOPLE) < movers)[person] & (year >= YEARS // 2))
    effects = rng.normal(size=PEOPLE)[person] + rng.normal(size=FIRMS + 1)[firm] + year / 10
    x1, x2 = rng.normal(size=(2, ROWS)) + effects / 2
    y = x1 - x2 / 2 + effects + rng.normal(size=ROWS)
    return pd.DataFrame({"y": y, "x1": x1, "x2": x2, "person": person, "firm": firm, "year": year})


def generate_flows():
    rng, location_count = np.random.default_rng(15), int(ROWS**0.5)
    origin, destination = rng.integers(location_count, size=(2, ROWS))
    effects = rng.normal(0, 0.5, location_count)[origin] + rng.normal(0, 0.5, location_count)[destination]
    x1, x2 = rng.normal(size=(2, ROWS)) + effects / 2
    y = rng.poisson(np.exp(0.3 * x1 - 0.2 * x2 + effects))
    return pd.DataFrame({"y": y, "x1": x1, "x2": x2, "origin": origin, "destination": destination})


def build_case(name, target, data, fixed_effects, poisson=False, tolerance=1e-5):
    formula, cluster, verb = (
        f"y ~ x1 + x2 | {fixed_effects}",
        fixed_effects.split()[0],
        "fepois" if poisson else "feols",
    )

    def run_transreg(table):
        options = {"vcov": "HC1", "cluster": cluster}
        model = tr.glm(formula, table, "poisson", **options) if poisson else tr.lm(formula, table, **options)
        return tr.tidy(model)[["estimate", "std_error"]].T

    def fit_pyfixest(arguments):
        module, table = arguments
        model = getattr(module, verb)(formula, table, vcov={"CRV1": cluster}, copy_data=False, store_data=False)
        return model.coef(), model.se()

    fixest = f"coeftable({verb}({formula}, d, cluster = ~{cluster}))"
    peers = {
        "fixest": R(fixest, "setFixest_nthreads(2)", "result[, 1:2]", ("fixest",)),
        "pyfixest": Python(fit_pyfixest, build_import_setup("pyfixest")),
    }
    return Case(name, target, data, Python(run_transreg), peers, tolerance)


CASES = [
    build_case("person", 2.5, generate_panel, "person"),
    build_case("person + year", 2, generate_panel, "person + year"),
    build_case("person + firms at random + year", 1.5, generate_panel, "person + firm + year"),
    # fixest stops short of the answer here.
    build_case("the same with few movers", 20, lambda: generate_panel(0.2), "person + firm + year", tolerance=1e-3),
    build_case("Poisson, two factors", 2, generate_flows, "origin + destination", poisson=True, tolerance=1e-4),
]
