"""The bundled data sets are R's."""

import pandas as pd
import pytest

from transreg import datasets
from transreg.errors import TransregError


# From R: dim(d) and sum(unlist(Filter(is.numeric, d)), na.rm = TRUE).
@pytest.mark.parametrize(
    ("name", "shape", "total"),
    [
        ("airquality", (153, 6), 48960.5),
        ("cars", (50, 2), 2919),
        ("Fatalities", (336, 7), 1662216598.45694),
        ("iris", (150, 5), 2078.7),
        ("mpg", (234, 11), 480439.4),
        ("mtcars", (32, 11), 13942.202),
        ("PSID1976", (753, 6), 607121),
        ("ToothGrowth", (60, 3), 1198.8),
        ("trees", (31, 3), 3702),
        ("warpbreaks", (54, 3), 1520),
    ],
)
def test_shape_and_numeric_total_match_r(name, shape, total):
    frame = datasets.load(name)
    assert name in datasets.names()
    assert frame.shape == shape
    assert frame.select_dtypes("number").sum().sum() == pytest.approx(total, rel=1e-12)


def test_factors_keep_their_level_order():
    tension = datasets.load("warpbreaks")["tension"]
    assert list(tension.value_counts(sort=False).items()) == [("L", 18), ("M", 18), ("H", 18)]
    assert not tension.cat.ordered


def test_text_column_is_not_categorical():
    drive = datasets.load("mpg")["drv"]
    assert not isinstance(drive.dtype, pd.CategoricalDtype)
    assert set(drive) == {"4", "f", "r"}


def test_missing_values_and_row_names():
    assert datasets.load("airquality").isna().sum().tolist() == [37, 7, 0, 0, 0, 0]
    assert datasets.load("mtcars").loc["Valiant", "wt"] == 3.46


def test_load_returns_independent_copy():
    cars = datasets.load("cars")
    cars.loc[0, "speed"] = 99
    assert datasets.load("cars").loc[0, "speed"] == 4


@pytest.mark.parametrize(
    ("name", "hint"), [("toothgrowth", "Did you mean ToothGrowth"), ("../cars", "warpbreaks"), (["cars"], "iris")]
)
def test_unknown_name_error_suggests_datasets(name, hint):
    with pytest.raises(TransregError, match=hint):
        datasets.load(name)
