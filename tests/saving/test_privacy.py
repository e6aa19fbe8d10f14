"""A saved file omits what the model does not need, and the loaded model gives the same results."""

import re

import numpy as np
import pandas as pd
import pytest

import transreg as tr
from transreg.covariance.selection import resolve_covariance

RANDOM = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RANDOM.uniform(1, 2, 240), "y": RANDOM.normal(size=240)}).assign(
    text=["b", "secret1", "c", "a"] * 60,
    category=lambda d: pd.Categorical(d.text, ["c", "secret1", "b", "secret2", "a"]),
    grade=lambda d: d.category.cat.as_ordered(),
    number=[3, 987654, 1, 2] * 60,
    h=["u"] * 120 + ["v"] * 120,
    site=np.arange(240) % 7,
    keep=lambda d: d.text != "secret1",
)
FITTED_ROWS = DATA[DATA.keep]
TERMS = [
    *("text", "category", "grade", "factor(number)", "factor(category)", "relevel(category, 'b')"),
    *("interaction(text, h)", "interaction(h, category, lex.order = TRUE)", "interaction(category, h, drop = TRUE)"),
    *(
        "I(category == 'a')",
        "category + I(category == 'a'):x",
        "paste(category, h)",
        "addNA(text)",
        "x * text",
        "I(factor(text) == 'a')",
    ),
]


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("exclusion", ["subset", "missing"])
@pytest.mark.filterwarnings("ignore:no coefficient")
def test_file_omits_unfitted_levels(term, exclusion, round_trip, path):
    data = DATA if exclusion == "subset" else DATA.assign(y=DATA.y.where(DATA.keep))
    model = tr.lm(f"y ~ {term}", data, subset="keep" if exclusion == "subset" else None)
    loaded, first = round_trip(model), path.read_text()
    assert "secret" not in first
    assert '"987654"' not in first
    assert loaded.predict(FITTED_ROWS, interval="prediction").equals(model.predict(FITTED_ROWS, interval="prediction"))
    assert str(tr.interpret(loaded)) == str(tr.interpret(model))
    for rows in (data, data.assign(category=data.text)):
        attached = round_trip(model, data=rows)
        assert tr.residuals(attached).equals(tr.residuals(model))
        assert tr.vcov(attached, cluster="site", type="HC1").equals(tr.vcov(model, cluster="site", type="HC1"))
    tr.save(round_trip(model, data=data), path)
    assert path.read_text() == first


@pytest.mark.parametrize("term", ["as.numeric(category)", "as.numeric(factor(text))", "I(grade > 'b') + x"])
def test_file_keeps_levels_whose_positions_are_used(term, round_trip):
    model = tr.lm(f"y ~ {term}", DATA, subset="keep")
    assert round_trip(model).predict(DATA).equals(model.predict(DATA))
    assert tr.residuals(round_trip(model, data=DATA)).equals(tr.residuals(model))


def test_loaded_model_rejects_unfitted_level(round_trip):
    for term in ("text", "category"):
        with pytest.raises(tr.DataError, match="secret1"):
            round_trip(tr.lm(f"y ~ {term}", DATA, subset="keep")).predict(DATA)


def test_file_omits_directories_and_unused_constants(tmp_path, round_trip, path):
    (directory := tmp_path / "secret client").mkdir()
    FITTED_ROWS[["x", "y"]].assign(secret=0).to_csv(directory / "rows.csv", index=False)
    for data in (directory / "rows.csv", str(directory / "*.csv")):
        loaded = round_trip(tr.lm("y ~ I(x^d)", data, env={"d": 2, "x": "secret", "spare": "secret"}))
        assert "secret" not in path.read_text()
        assert '.csv")' in str(loaded)


@pytest.mark.parametrize("formula", ["y ~ x + factor(level)", "y ~ x + factor(level) | site"])
def test_wide_clustered_model_saves_no_cluster_vectors(formula, round_trip, path):
    data = DATA.assign(level=np.arange(240) % 19, firm=np.minimum(np.arange(240), 100 + np.arange(240) // 2))
    model = tr.lm(formula, data, cluster="firm")
    loaded, (components,) = round_trip(model), resolve_covariance(model).df_approximation.dimensions
    numbers = np.abs(np.array(re.findall(r"\d+\.\d+(?:e-\d+)?", path.read_text()), float))
    assert np.isin(np.abs(components.vectors[components.vectors != 0]), numbers).mean() < 0.01
    np.testing.assert_allclose(tr.summary(loaded).to_frame(), tr.summary(model).to_frame(), 1e-9)
    np.testing.assert_allclose(tr.summary(loaded).f_statistic, tr.summary(model).f_statistic, 1e-9)
    names = list(tr.coef(model).index[-2:])
    expected = tr.summary(model).to_frame().loc[names, "df"].min()
    assert tr.linear_hypothesis(loaded, " = ".join(names)).df[1] == pytest.approx(expected)
