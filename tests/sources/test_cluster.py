"""A real `distributed` cluster: two worker processes on loopback."""

import os
import signal
import time

import numpy as np
import pandas as pd
import pytest

from helpers import assert_same_fit
from transreg import DataError, TransregWarning, lm, predict, residuals, summary

dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

PARTITIONS = 6
TIMEOUT_SECONDS = 300  # reached only if the cluster is broken

STATEFUL_FORMULAS = [
    "log(y) ~ poly(x, 3) + ns(z, 6) + g",
    "y ~ bs(tied, df = 5) + poly(x, z, degree = 2) + C(g, contr.sum) + ordered(k)",
    "y ~ scale(x) + cut(z, 4) + relevel(factor(k), ref = '2') + unknown",
    "y ~ ns(scale(z), 3) + interaction(g, k) + cut(x, quantile(x), include.lowest = TRUE)",
    "y ~ I(x - mean(x)) + I(z > median(z)) + I(tied / sd(tied)) + I(k^2 / var(k)) + as.numeric(factor(g))",
    "y ~ log(x - min(x) + 1) + I(z / max(z)) + I(k / sum(k)) + pmin(tied, quantile(tied, 0.8)) + I(x^2 / IQR(z))",
    "y ~ I(x / mad(x)) + I(z - mean(z, trim = 0.1)) + custom(tied) + as.factor(k)",
    "boxcox(y) ~ x + g",
]
ENV = {"custom": lambda values: np.sqrt(values)}


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": True, "memory_limit": 0, "silence_logs": 50}
    options["dashboard_address"] = "127.0.0.1:0"  # any free port: with None, parallel test processes all bind 8787
    with (
        distributed.LocalCluster(host="127.0.0.1", **options) as cluster,
        distributed.Client(cluster, timeout=TIMEOUT_SECONDS) as client,
    ):
        client.wait_for_workers(2, timeout=TIMEOUT_SECONDS)
        yield client


@pytest.fixture(scope="module")
def frame():
    """Too long for one sketch, with sorted and tied columns, a blank partition, and a level only in the last."""
    rng = np.random.default_rng(6)
    size = 18_000
    frame = pd.DataFrame({"x": rng.uniform(1, 9, size), "z": np.sort(rng.normal(size=size))})
    frame["tied"], frame["k"] = rng.geometric(0.15, size), rng.integers(1, 4, size)
    frame["g"] = np.where(np.arange(size) < size - 50, rng.choice(["b", "C"], size), "a")
    frame["unknown"] = np.where(np.arange(size) < size // 2, rng.choice(["q", "r"], size), rng.choice(["p", "r"], size))
    frame["y"] = np.exp(frame.x / 9 + np.sin(frame.z) + frame.k / 5 + rng.normal(0, 0.2, size))
    frame.loc[3000:5999, ["x", "z", "g", "y"]] = None
    return frame


def to_dask(frame):
    return dd.from_pandas(frame, PARTITIONS).astype({"unknown": "category"})


def to_categorical_frame(frame):
    return frame.astype({"unknown": pd.CategoricalDtype(["q", "r", "p"])})


@pytest.mark.parametrize("formula", STATEFUL_FORMULAS)
def test_stateful_transforms_match_in_memory_fit(client, frame, formula):
    assert_same_fit(lm(formula, to_dask(frame), env=ENV), lm(formula, to_categorical_frame(frame), env=ENV))


def test_summary_and_residuals_match_in_memory_fit(client, frame):
    data = to_dask(frame).persist()
    actual, expected = lm(STATEFUL_FORMULAS[0], data, weights=data.k), lm(STATEFUL_FORMULAS[0], frame, weights=frame.k)
    assert str(summary(actual)).partition("Residuals")[2] == str(summary(expected)).partition("Residuals")[2]
    pd.testing.assert_series_equal(residuals(actual).compute(), residuals(expected), rtol=0, atol=1e-9)


def test_worker_error_keeps_its_type_and_message(client, frame):
    with pytest.raises(DataError, match=r"log\(y - 1e-09\) is infinite or undefined in 1 row \(17000\)"):
        lm("log(y - 1e-9) ~ x", to_dask(frame.assign(y=frame.y.mask(frame.index == 17000, 0))))
    with pytest.raises(DataError, match="the column x holds values such as"):
        lm("y ~ x", to_dask(frame).assign(x=lambda data: data.x * 1j))


def test_worker_warning_reaches_client(client, frame):
    lazy = predict(lm("y ~ log(x)", frame), dd.from_pandas(pd.DataFrame({"x": [1.0, 2, -1, 3]}), 2))
    with pytest.warns(TransregWarning, match=r"undefined in 1 row \(2\)") as caught:
        assert lazy.compute().isna().sum() == 1
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not caught.list and time.monotonic() < deadline:  # the warning arrives separately
            time.sleep(0.02)


@pytest.mark.parametrize("kill_pass_number", [2, 4])
def test_fit_recovers_from_killed_worker(client, frame, tmp_path, kill_pass_number):
    """The worker that reads the last partition in that pass is killed, and loses whatever it has summarised."""
    last, client_pid = frame.index[-1], os.getpid()

    def read_partition(partition):
        if len(partition) and partition.index[-1] == last and os.getpid() != client_pid:
            with open(tmp_path / "reads", "a") as reads:
                print(os.getpid(), file=reads)
            if len((tmp_path / "reads").read_text().split()) == kill_pass_number:
                os.kill(os.getpid(), signal.SIGKILL)
        return partition

    client.wait_for_workers(2, timeout=TIMEOUT_SECONDS)
    formula = (
        "log(y) ~ poly(x, 3) + ns(z, 6) + bs(tied, df = 5) + g + unknown + cut(x, 3) + I(k > median(k)) + scale(k)"
    )
    data = to_dask(frame)
    actual = lm(formula, data.map_partitions(read_partition, meta=data))
    readers = [int(pid) for pid in (tmp_path / "reads").read_text().split()]
    assert readers[kill_pass_number - 1] not in readers[kill_pass_number:] != []
    assert_same_fit(actual, lm(formula, to_categorical_frame(frame)))
