"""The numbers of passes that docs/scale.md gives."""

import numpy as np
import pandas as pd
import pytest

from transreg import anova, drop1, lm, summary
from transreg.sources import Source

ROW_COUNT = 40_000  # two blocks, and too long for one sketch

EXPECTED_PASS_COUNTS = {
    "log(y) ~ x * z + I(x^2)": 1,
    "y ~ category": 1,
    "y ~ g": 2,
    "y ~ poly(x, 3) + scale(z) + cut(w, 4) + factor(k) + I(k - mean(k)):x + g": 2,
    "y ~ ns(x, knots = c(0.3, 0.6))": 2,
    "y ~ ns(x, 4)": 3,
    "log(y) ~ poly(x, 3) + ns(z, 6) + g": 3,
    "y ~ ns(x, 4) + bs(z, 6) + I(w > median(w)) + pmin(w, quantile(w, 0.9)) + factor(k)": 3,
    "y ~ poly(scale(x), 2)": 3,
    "y ~ ns(scale(x), 4) + ns(z, 4)": 4,
    "y ~ x + late": 3,
}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(6)
    frame = pd.DataFrame(rng.uniform(0.1, 1, (ROW_COUNT, 4)), columns=list("xyzw"))
    g, late = rng.choice(list("abc"), ROW_COUNT), np.where(np.arange(ROW_COUNT) < ROW_COUNT - 9, "early", "late")
    return frame.assign(g=g, category=pd.Categorical(g), k=rng.integers(3, size=ROW_COUNT), late=late)


@pytest.fixture
def passes(monkeypatch):
    calls, reduce = [], Source.reduce
    monkeypatch.setattr(Source, "reduce", lambda *arguments: calls.append(None) or reduce(*arguments))
    return calls


@pytest.mark.parametrize("formula", EXPECTED_PASS_COUNTS)
def test_transforms_of_formula_share_their_passes(frame, passes, formula):
    lm(formula, frame)
    assert len(passes) == EXPECTED_PASS_COUNTS[formula]


def test_pass_counts_of_anova_drop1_and_summary(frame, passes):
    model = lm("y ~ x + g", frame)
    for verb, expected in [(anova, 0), (drop1, 0), (summary, 2), (summary, 0)]:
        passes.clear()
        str(verb(model))
        assert len(passes) == expected


def test_dask_adds_profiling_pass_and_first_partition_read(frame):
    dd, reads = pytest.importorskip("dask.dataframe"), []

    def read_partition(number):
        reads.append(number)
        return frame.iloc[number * ROW_COUNT // 4 : (number + 1) * ROW_COUNT // 4]

    lm("log(y) ~ poly(x, 3) + ns(z, 6) + g", dd.from_map(read_partition, range(4), meta=frame.iloc[:0]))
    assert np.bincount(reads).tolist() == [5, 4, 4, 4]
