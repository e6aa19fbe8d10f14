"""Version 1 read long integers, float32 and zoned times differently. Models loaded from its files still do."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import transreg as tr

DIRECTORY = Path(__file__).parents[1] / "fixtures/saved/v1/values"
K = np.arange(48)
DATA = pd.DataFrame(
    {
        "y": np.sin(K).round(3),
        "id": 10**18 + K % 4 * 10**14 + 7,
        "dose": ((K % 4 + 1) / 10).astype("float32"),
        "t": pd.date_range("2024-01-01", periods=48, tz="Europe/Berlin"),
    }
).assign(category=lambda d: d.dose.astype("category"))
WIDE, UTC, ALL = DATA.dose.astype(float), DATA.t.dt.tz_convert(None), K >= 0
# The formula, the subset, and then the groups and the rows that those meant.
CASES = {
    "long_literal": ("y ~ I(id == 1000100000000000007)", None, K % 4 == 1, ALL),
    "long_text": ("y ~ paste(id, 'a')", "y > -0.9", DATA.id, DATA.y > -0.9),
    "single_factor": ("y ~ factor(dose)", "y > -0.9", WIDE, DATA.y > -0.9),
    "single_category": ("y ~ category", None, WIDE, ALL),
    "single_bound": ("y ~ I(dose <= 0.3)", "dose >= median(dose) | dose <= 0.2", WIDE <= 0.3, K % 4 != 1),
    "zoned": ("y ~ months(t)", 't >= "2024-01-08" & weekdays(t) != "Monday"', UTC.dt.month, (K > 7) & (K % 7 != 1)),
}


@pytest.mark.parametrize("storage", ["frame", "parquet"])
@pytest.mark.parametrize("case", CASES)
def test_version_1_model_reads_data_as_version_1_did(case, storage, tmp_path):
    groups, rows = (np.asarray(values) for values in CASES[case][2:])
    means = DATA.y[rows].groupby(groups[rows]).transform("mean")
    DATA.to_parquet(path := tmp_path / "d.parquet")
    data = DATA if storage == "frame" else path
    assert_allclose(tr.predict(tr.load(DIRECTORY / f"{case}.json"), DATA[rows]), means, atol=1e-12)
    assert_allclose(tr.fitted(tr.load(DIRECTORY / f"{case}.json", data)), means, atol=1e-12)
