"""LazyFrames whose row order is undefined, or differs between executions."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import transreg as tr

RNG = np.random.default_rng(1)
ROWS = pl.DataFrame({"id": np.arange(300), "k": np.arange(300) % 30, "x": RNG.normal(size=300)})
ROWS = ROWS.with_columns(y=pl.col("x") + RNG.normal(size=300))
GROUPS = pl.LazyFrame({"k": np.arange(30), "s": np.arange(30) % 12})


def build_shuffled_query():
    """Return a join that gives its rows in a new order at each execution, as a large join does."""
    rng = np.random.default_rng(2)
    return ROWS.lazy().map_batches(lambda frame: frame[rng.permutation(frame.height)]).join(GROUPS, on="k")


def test_columns_collected_later_are_aligned_with_fitted_rows():
    data = build_shuffled_query()
    actual, expected = tr.lm("y ~ x", data), tr.lm("y ~ x", data.collect())
    assert_allclose(tr.vcov(actual, cluster="s"), tr.vcov(expected, cluster="s"))
    assert_allclose(tr.coef(tr.update(actual, ". ~ . + s")), tr.coef(tr.update(expected, ". ~ . + s")))
    assert_allclose(tr.augment(actual).sort_values("x")["resid"], tr.augment(expected).sort_values("x")["resid"])


@pytest.mark.parametrize("formulas", [("y ~ x", "y ~ x + s"), ("y ~ x", "y ~ poly(x, 3) + s"), ("y ~ s", "y ~ x + s")])
def test_anova_compares_fits_from_separate_executions(formulas):
    data = build_shuffled_query()
    actual, expected = (tr.anova(*(tr.lm(formula, rows) for formula in formulas)) for rows in (data, data.collect()))
    assert_allclose(actual.to_frame(), expected.to_frame())


@pytest.mark.parametrize("verb_name", ["diagnose", "interpret", "suggest", "glance"])
def test_summaries_do_not_require_row_order(verb_name):
    verb = getattr(tr, verb_name)
    data = ROWS.lazy().join(GROUPS, on="k")
    assert str(verb(tr.lm("y ~ x + s", data))) == str(verb(tr.lm("y ~ x + s", data.collect())))


@pytest.mark.parametrize(
    "data",
    [
        ROWS.lazy().join(GROUPS, on="k").filter(pl.col("id") > 3),
        ROWS.lazy().group_by("k").mean(),
        ROWS.lazy().unique("k"),
    ],
)
def test_row_results_and_arrays_are_rejected_without_defined_order(data):
    model = tr.lm("y ~ x", data)
    for call in (
        lambda: tr.residuals(model),
        lambda: tr.residuals(pickle.loads(pickle.dumps(model))),
        lambda: tr.predict(model, data),
        lambda: tr.lm("y ~ x", data, weights=np.ones(tr.nobs(model))),
    ):
        with pytest.raises(tr.DataError, match="no defined row order"):
            call()


def test_row_results_are_rejected_after_unseeded_shuffle():
    with pytest.raises(tr.DataError, match="no defined row order"):
        tr.residuals(tr.lm("y ~ x", ROWS.lazy().sort(pl.col("id").shuffle())))


@pytest.mark.parametrize(
    "data",
    [
        ROWS.lazy().join(GROUPS.unique("k"), on="k", maintain_order="left"),
        ROWS.lazy().join(GROUPS, on="k").sort("id"),
        ROWS.lazy().join_asof(GROUPS, left_on="id", right_on="k"),
        ROWS.lazy().group_by("k", maintain_order=True).mean(),
        pl.concat([ROWS.lazy().unique("k", keep="first", maintain_order=True), ROWS.lazy()]),
    ],
)
def test_row_results_follow_defined_order(data):
    assert_allclose(tr.residuals(tr.lm("y ~ x", data)), tr.residuals(tr.lm("y ~ x", data.collect())))
