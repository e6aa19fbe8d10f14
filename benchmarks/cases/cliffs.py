"""Fits that are awkward for an engine: other storage, missing values, weights, and wide or many-level models."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from harness import Python
from peers import FAST_PEERS, build_fit_case, build_transreg_fit
from tables import MAIN_FORMULA, generate_mixed_data, generate_numeric_data, join_predictors

MILLION = 1_000_000
NUMBERS = ["y", "x", "z", "w"]
build_large_case = partial(build_fit_case, only=FAST_PEERS)


def build_storage_case(name, convert):
    """Only transreg gets the other storage, which some peers cannot read."""
    case = build_large_case(f"1,000,000 rows, {name}", 2, lambda: generate_mixed_data(MILLION), MAIN_FORMULA)
    return dataclasses.replace(case, transreg_job=case.transreg_job._replace(setup=convert))


def generate_incomplete_data():
    """Return data with missing values in x and w only, because peers differ on whether dropped rows affect knots."""
    data, rng = generate_mixed_data(MILLION), np.random.default_rng(3)
    return data.assign(**{name: data[name].mask(rng.random(MILLION) < 0.025) for name in ("x", "w")})


def build_single_core_case():
    def pin_to_one_core(job):
        def set_affinity(data):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
            return job.setup(data)

        return job._replace(setup=set_affinity)

    case = build_large_case(
        "1,000,000 rows, transreg on one core", 2, lambda: generate_mixed_data(MILLION), MAIN_FORMULA
    )
    return dataclasses.replace(case, transreg_job=pin_to_one_core(case.transreg_job))


def build_threaded_case():
    def run_on_four_threads(job):
        def fit_concurrently(arguments):
            with ThreadPoolExecutor(4) as pool:
                return list(pool.map(job.timed, [arguments] * 4))

        return Python(fit_concurrently, job.setup, lambda results: [job.answer(result) for result in results])

    case = build_fit_case(
        "four fits of 250,000 rows on the caller's threads", 2, lambda: generate_mixed_data(250_000), MAIN_FORMULA
    )
    peers = {name: run_on_four_threads(case.peers[name]) for name in ("statsmodels", "pyfixest")}
    hea = case.peers["hea"]
    peers["hea"] = hea._replace(
        setup=f"{hea.setup}; from concurrent.futures import ThreadPoolExecutor",
        timed=f"list(ThreadPoolExecutor(4).map(lambda _: {hea.timed}, range(4)))",
        answer=f"[{hea.answer} for result in result]",
    )
    return dataclasses.replace(case, transreg_job=run_on_four_threads(build_transreg_fit(MAIN_FORMULA)), peers=peers)


CASES = [
    build_large_case(
        "1,000,000 rows, a text column", 2, lambda: generate_mixed_data(MILLION).astype({"g": str}), MAIN_FORMULA
    ),
    build_storage_case("text as Python objects", lambda data: data.astype({"g": object})),
    build_storage_case("nullable columns", lambda data: data.astype(dict.fromkeys(NUMBERS, "Float64"))),
    build_storage_case(
        "Arrow-backed columns", lambda data: data.astype({"g": str}).convert_dtypes(dtype_backend="pyarrow")
    ),
    build_large_case(
        "1,000,000 rows, 5% incomplete",
        2,
        generate_incomplete_data,
        "log(y) ~ poly(x, 3, raw = TRUE) + ns(z, 6) + I(w^2) + g",
    ),
    build_large_case("1,000,000 rows, weights", 2, lambda: generate_mixed_data(MILLION), MAIN_FORMULA, weights="v"),
    build_single_core_case(),
    build_threaded_case(),
    build_large_case(
        "10,000,000 rows, the main formula",
        10,
        lambda: generate_mixed_data(10 * MILLION),
        MAIN_FORMULA,
    ),
    build_large_case(
        "1,000,000 rows, a factor by a spline", 2, lambda: generate_mixed_data(MILLION), "log(y) ~ g * ns(z, 6)"
    ),
    build_large_case(
        "200,000 rows, a slope for each of 200 levels",
        2,
        lambda: generate_mixed_data(200_000),
        "y ~ h * x",
    ),
    build_large_case(
        "200,000 rows, two factors of 200 levels",
        2,
        lambda: generate_mixed_data(200_000),
        "y ~ x + h + k",
    ),
    build_large_case(
        "50,000 rows, 2,000 levels",
        2,
        lambda: generate_mixed_data(50_000, levels=2000),
        "y ~ x + h",
    ),
    # patsy overflows the stack on so many terms.
    build_fit_case(
        "20,000 rows, 1,000 columns",
        2,
        lambda: generate_numeric_data(20_000, 1000),
        f"y ~ {join_predictors(1000)}",
        only=("lm", "pyfixest"),
    ),
    build_large_case(
        "1,000,000 rows, 50 knots",
        2,
        lambda: generate_mixed_data(MILLION),
        "log(y) ~ ns(z, 51)",
    ),
    build_fit_case("20,000 rows, the main formula", 2, lambda: generate_mixed_data(20_000), MAIN_FORMULA),
    build_fit_case("50 rows, `y ~ x`", 2, lambda: generate_mixed_data(50), "y ~ x"),
]
