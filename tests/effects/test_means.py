"""Means, contrasts and averages, on inputs with derivable results."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import transreg as tr
from transreg.effects import multiplicity
from transreg.sources import source

MPG, WARPBREAKS = tr.datasets.load("mpg"), tr.datasets.load("warpbreaks")
MPG = MPG.assign(late=MPG.year > 2000, id=10**18 + MPG.cyl.astype("int64"))
RESULT_COLUMNS = ["estimate", "std_error"]

pytestmark = pytest.mark.filterwarnings("ignore:no coefficient can be estimated")


def get_estimates(table):
    return (table if isinstance(table, pd.DataFrame) else table.to_frame())[RESULT_COLUMNS].to_numpy()


def test_balanced_design_means_equal_sample_means():
    m = tr.lm("breaks ~ wool * tension", WARPBREAKS)
    actual = tr.emmeans(m, "tension", by="wool").to_frame()
    assert list(actual) == ["tension", "wool", *RESULT_COLUMNS, "df", "conf_low", "conf_high"]
    assert actual.tension.tolist() == list("LMHLMH")
    assert_allclose(actual.estimate, WARPBREAKS.groupby(["wool", "tension"], observed=True).breaks.mean())
    assert_allclose(get_estimates(tr.emmeans(m)), [[WARPBREAKS.breaks.mean(), tr.sigma(m) / 54**0.5]])


def test_notes_state_averaged_variables_and_covariance():
    m = tr.lm("hwy ~ drv * late + displ", MPG, cluster="manufacturer")
    for table in (means := tr.emmeans(m, "drv"), tr.pairs(means)):
        assert "drv interacts with late" in str(table) and "displ = 3.47179" in str(table)
    assert "interacts" not in str(tr.emmeans(m, "drv", by="late"))
    assert set(tr.emmeans(m, "drv", vcov="HC3").to_frame().df) == {14}
    assert means.to_frame().df.between(1, 14).all() and means.to_frame().df.is_unique
    for verb in (tr.emmeans, tr.avg_predictions, tr.avg_comparisons, tr.interpret, tr.delta_method):
        assert "by manufacturer" in str(verb(m, "displ"))
        assert "HC2" in str(verb(tr.lm(m.formula, MPG), "displ", vcov="HC2"))


def test_means_do_not_materialise_billion_cell_grid():
    """Under sum contrasts, a level's marginal mean is the intercept plus its coefficient."""
    rng, names = np.random.default_rng(1), [f"g{k}" for k in range(20)]
    data = {name: rng.choice(list("abc"), 2000) for name in names} | {"y": rng.normal(size=2000)}
    formula = "y ~ " + " + ".join(f"{a} * {b}" for a, b in itertools.pairwise(names))
    coefficients = tr.coef(tr.lm(formula, data, contrasts=dict.fromkeys(names, "contr.sum")))
    actual = tr.emmeans(tr.lm(formula, data), "g4").to_frame().estimate
    assert_allclose(actual[:2], coefficients["(Intercept)"] + coefficients[["g41", "g42"]], atol=1e-12)


@pytest.mark.parametrize(
    "right", ["C(drv, sum) * relevel(factor(cyl), '8')", "interaction(drv, cyl)", "0 + drv:factor(cyl)"]
)
def test_empty_cells_give_nan_for_any_coding(right):
    m, cells = tr.lm(f"hwy ~ {right}", MPG), MPG.pivot_table("hwy", "drv", "cyl")
    assert_allclose(tr.emmeans(m, ["drv", "cyl"]).to_frame().pivot(index="drv", columns="cyl").estimate, cells)
    assert_allclose(tr.emmeans(m, "drv").to_frame().estimate, cells.mean(axis=1, skipna=False))
    assert "does not determine" in str(tr.emmeans(m, "drv"))


@pytest.mark.filterwarnings("ignore:the change makes a level")
@pytest.mark.parametrize("right", ["drv * factor(cyl)", "interaction(drv, cyl)"])
def test_unfitted_combination_gives_nan_only_in_its_group(right):
    actual = tr.avg_predictions(tr.lm(f"hwy ~ {right}", MPG), "drv", by="cyl").to_frame()
    assert_allclose(actual.estimate, MPG.pivot_table("hwy", "drv", "cyl").to_numpy().ravel())


def test_contrast_of_non_estimable_means_can_be_estimable():
    means = tr.emmeans(m := tr.lm("hwy ~ manufacturer + model + late", MPG), "late")
    assert means.to_frame().estimate.isna().all()
    assert_allclose(get_estimates(tr.pairs(means, reverse=True)), get_estimates(tr.tidy(m))[-1:])


def test_means_are_invariant_to_affine_left_side():
    unscaled, scaled = (tr.emmeans(tr.lm(f"{y} ~ drv", MPG), "drv", scale="original") for y in ("hwy", "3 - hwy/7"))
    for compute_table in (lambda means: means, tr.pairs, lambda means: tr.contrast(means, {"sum": [1, 1, 0]})):
        pd.testing.assert_frame_equal(compute_table(scaled).to_frame(), compute_table(unscaled).to_frame())


def test_logit_of_percentage_gives_odds_ratios():
    m = tr.lm("qlogis(hwy/100) ~ late", MPG)
    actual = tr.pairs(tr.emmeans(m, "late", scale="original"), reverse=True)
    assert_allclose(actual.to_frame().estimate, np.exp(tr.coef(m).iloc[1]))
    assert "Odds ratios" in str(actual)


def test_mean_error_includes_estimated_power_as_predict_does():
    """Averaging a 0/1 column equally is predicting at one half."""
    m = tr.lm("boxcox(hwy) ~ drv + z", MPG.assign(z=MPG.late * 1.0))
    expected = tr.predict(m, {"drv": ["4", "f", "r"], "z": 0.5}, scale="original", se_fit=True)
    assert_allclose(get_estimates(tr.emmeans(m, "drv", scale="original")), expected, rtol=1e-9)


def test_averages_use_mean_of_transformed_response():
    m = tr.lm("log(hwy) ~ drv + displ", MPG)
    assert_allclose(tr.avg_predictions(m, by="drv").to_frame().estimate, MPG.groupby("drv").hwy.mean())
    after, before = (tr.predict(m, MPG.assign(displ=k * MPG.displ), scale="original", target="mean") for k in (1.1, 1))
    assert_allclose(tr.avg_comparisons(m, {"displ": "+10%"}).to_frame().estimate, (after - before).mean())


def test_absorbed_factors_match_dummy_contrasts():
    absorbed, dummies = (tr.lm(f"hwy ~ drv * displ {sign} manufacturer", MPG) for sign in "|+")
    for compute_table in (lambda m: tr.pairs(tr.emmeans(m, "drv")), lambda m: tr.avg_comparisons(m, ["drv", "displ"])):
        assert_allclose(get_estimates(compute_table(absorbed)), get_estimates(compute_table(dummies)), rtol=1e-8)
    means = (tr.emmeans(m, "drv", weights="proportional") for m in (absorbed, dummies))
    assert_allclose(*map(get_estimates, means), rtol=1e-8)


@pytest.mark.filterwarnings("ignore:separation")
def test_separated_group_does_not_change_other_means():
    data = WARPBREAKS.assign(breaks=WARPBREAKS.breaks * (WARPBREAKS.tension != "L"))
    m, subset_model = (tr.glm("breaks ~ tension + wool", rows, "poisson") for rows in (data, data[data.tension != "L"]))
    actual = get_estimates(tr.emmeans(m, "tension", scale="original"))
    assert actual[0, 0] == 0
    assert_allclose(actual[1:], get_estimates(tr.emmeans(subset_model, "tension", scale="original")), rtol=1e-7)
    assert_allclose(*(tr.interpret(model, "wool").to_frame().iloc[:, 3:-1] for model in (m, subset_model)), rtol=1e-7)
    assert np.isnan(tr.avg_predictions(m, "tension").to_frame().std_error[0])


def test_by_groups_on_values_of_column_used_in_condition():
    actual = tr.avg_predictions(tr.lm("hwy ~ I(drv == 'f') + I(cyl > 4)", MPG), by=["drv", "cyl"]).to_frame()
    assert list(zip(actual.drv, actual.cyl, strict=True)) == sorted({*zip(MPG.drv, MPG.cyl, strict=True)})


def test_int64_levels_remain_distinct():
    by_id, by_cyl = (tr.lm(f"hwy ~ factor({name}) + displ", MPG) for name in ("id", "cyl"))
    for verb in (tr.emmeans, tr.avg_predictions):
        assert_allclose(get_estimates(verb(by_id, "id")), get_estimates(verb(by_cyl, "cyl")))


def compute_data_free_results(m):
    return [
        tr.emmeans(m, "drv", weights="proportional"),
        tr.pairs(tr.emmeans(m, "late")),
        tr.delta_method(m, "displ^2"),
    ]


def compute_all_results(m):
    return [
        *compute_data_free_results(m),
        tr.emmeans(m, "displ", weights="proportional"),
        tr.avg_predictions(m, "drv", by="class"),
        tr.avg_comparisons(m, by=["late", "cyl"]),
        tr.slopes(m, "displ", by="manufacturer", scale="original"),
    ]


@pytest.mark.parametrize("storage", ["blocks", "file", "dask", "saved", "pickled"])
def test_results_are_invariant_to_storage(storage, tmp_path, set_block_rows):
    def fit_model(table):
        return tr.glm("cty ~ drv * late + drv * displ", table, family="poisson", vcov="HC1")

    table = MPG.assign(displ=MPG.displ.where(MPG.index % 40 > 0))
    expected_results, compute_results = (
        compute_all_results(fit_model(table)),
        compute_data_free_results if storage in ("saved", "pickled") else compute_all_results,
    )
    if storage == "blocks":
        set_block_rows(30)
    elif storage == "file":
        table.to_csv(table := tmp_path / "rows.csv", index=False)
    elif storage == "dask":
        table = pytest.importorskip("dask.dataframe").from_pandas(table, npartitions=3)
    m = fit_model(table)
    if storage == "saved":
        tr.save(m, tmp_path / "model.json")
        m = tr.load(tmp_path / "model.json")
    for actual, expected in zip(
        compute_results(pickle.loads(pickle.dumps(m)) if storage == "pickled" else m), expected_results, strict=False
    ):
        pd.testing.assert_frame_equal(
            *(result if isinstance(result, pd.DataFrame) else result.to_frame() for result in (actual, expected))
        )


def test_emmeans_and_avg_comparisons_take_one_pass_each(monkeypatch):
    m, passes, reduce = tr.lm("hwy ~ drv * displ + class + cty", MPG), [], source.Source.reduce
    monkeypatch.setattr(
        type(m.get_fitting_data().source), "reduce", lambda *arguments: passes.append(1) or reduce(*arguments)
    )
    tr.pairs(tr.emmeans(m, "drv"))
    assert len(passes) == 1
    tr.avg_comparisons(m)
    assert len(passes) == 2


@pytest.mark.parametrize(("means", "df"), [(3, 2), (6, 20), (60, 400)])
def test_tukey_tail_matches_scipy_studentized_range(means, df):
    tail, t = multiplicity.build_tukey_tail(means, df), np.array([0.5, 2.5, 4.5])
    assert_allclose(tail(t), stats.studentized_range.sf(t * 2**0.5, means, df), rtol=1e-7)
    critical = multiplicity.find_critical_value(tail, 0.9, df)
    assert_allclose(stats.studentized_range.sf(critical * 2**0.5, means, df), 0.1, rtol=1e-7)


def test_multivariate_t_of_all_pairs_equals_tukey():
    means = tr.emmeans(tr.lm("breaks ~ wool * tension", WARPBREAKS), ["wool", "tension"])
    simulated, exact = (tr.pairs(means, adjust).to_frame() for adjust in ("dunnett", "tukey"))
    assert_allclose(simulated.p_value, exact.p_value, rtol=5e-3)
    assert_allclose(simulated.conf_high - simulated.conf_low, exact.conf_high - exact.conf_low, rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: tr.emmeans(m, "dvr"), "Did you mean drv"),
        (lambda m: tr.emmeans(m, 3), "must name a variable"),
        (lambda m: tr.emmeans(m, "drv", at={"drv": ["f", "q"]}), "known values are 4, f, r"),
        (lambda m: tr.emmeans(m, "drv", at={"displ": []}), "at least one"),
        (lambda m: tr.emmeans(m, "drv", at={"displ": "big"}), "not a value of displ"),
        (lambda m: tr.emmeans(m, "drv", weights="cells"), "'proportional'"),
        (lambda m: tr.pairs(m), "compares means"),
        (lambda m: tr.pairs(tr.emmeans(m, "displ", at={"displ": np.arange(1, 3001)})), "estimates at once"),
        (lambda m: tr.pairs(tr.emmeans(m, "displ")), "only one mean"),
        (lambda m: tr.pairs(tr.emmeans(m, "drv"), "scheffe"), "'holm'"),
        (lambda m: tr.contrast(tr.emmeans(m, "drv"), "helmert"), "'consec'"),
        (lambda m: tr.contrast(tr.emmeans(m, "drv"), {"a": [1, -1]}), "needs 3 numbers"),
        (lambda m: tr.contrast(tr.emmeans(m, "drv"), "trt.vs.ctrl", ref="x"), "no level x"),
        (lambda m: tr.avg_predictions(m, by="klass"), "Did you mean class"),
        (lambda m: tr.avg_comparisons(m, {"drv": 1}), "must be a pair"),
        (lambda m: tr.slopes(m, "displ", MPG, by="drv"), "only one"),
        (lambda m: tr.delta_method(m, "drvq / 2"), "no coefficient named drvq"),
        (lambda m: tr.delta_method(m, "mean(drvf)"), "learns from data"),
        (lambda m: tr.delta_method(m, "1 + 2"), "depends on the coefficients"),
        (lambda m: tr.delta_method(m, "system(drvf)"), "system"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(tr.TransregError, match=message):
        call(tr.lm("hwy ~ drv + log(displ)", MPG))


def test_change_outside_cut_range_warns_with_row_labels():
    model = tr.lm("dist ~ cut(speed, 2) + speed", tr.datasets.load("cars"))
    with pytest.warns(tr.TransregWarning, match=r"outside cut\(\)'s range, in 1 row \(49\)"):  # the one speed of 25
        assert tr.avg_comparisons(model, {"speed": 1}).to_frame()["estimate"].isna().all()


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_row_with_probability_one_adds_no_variance(link):
    data = pd.DataFrame({"x": [1, 2, 3, 4, 5, 6, 7, 8, 5000], "y": [0, 0, 1, 0, 1, 0, 1, 1, 1]})
    full_model, subset_model = (tr.glm("y ~ x", rows, "binomial", link) for rows in (data, data[:8]))
    assert_allclose(
        *(tr.avg_predictions(m).to_frame()["std_error"] * tr.nobs(m) for m in (full_model, subset_model)), rtol=1e-6
    )
    errors = (tr.slopes(m, "x", scale="original")["std_error"] * tr.nobs(m) for m in (full_model, subset_model))
    assert_allclose(*errors, rtol=1e-6)


@pytest.mark.parametrize(("level_rows", "has_interval"), [(5, False), (100, True)])
def test_mean_has_no_interval_if_average_absorbed_effect_is_biased(level_rows, has_interval):
    # With a mean count of 2 the bias is 1 / (4 * level_rows), and the standard error is about 0.03.
    rng = np.random.default_rng(0)
    data = {"y": rng.poisson(2, 1000), "f": rng.choice(["a", "b"], 1000), "g": np.arange(1000) // level_rows}
    means = tr.emmeans(tr.glm("y ~ f | g", data, "poisson"), "f")
    assert means.to_frame()["conf_low"].notna().tolist() == [has_interval] * 2
    assert tr.pairs(means).to_frame()["conf_low"].notna().all()


def test_tukey_adjustment_with_many_distinct_df_matches_studentized_range():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=300), "f": rng.choice(list("abcdefghijklmn"), 300), "g": rng.integers(12, size=300)}
    frame = tr.pairs(tr.emmeans(tr.lm("y ~ f", data, cluster="g"), "f")).to_frame()
    assert frame["df"].nunique() > 64
    frame = frame.iloc[::15]
    expected = stats.studentized_range.sf(2**0.5 * frame["statistic"].abs(), 14, frame["df"])
    assert_allclose(frame["p_value"], expected, rtol=1e-4)
    critical_values = (frame["conf_high"] - frame["estimate"]) / frame["std_error"]
    assert_allclose(stats.studentized_range.sf(2**0.5 * critical_values, 14, frame["df"]), 0.05, rtol=1e-4)
