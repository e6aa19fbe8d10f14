"""Two fits that must be the same model give the same numbers under every public verb.

A new kind of model is one entry in `KINDS`. A new public verb needs an entry in `VERBS`.
A nonzero EQUIVALENCE_SEED in the environment gives other data, and runs `SLOW_VERBS` on every kind.
"""

import html
import os
import re
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure

import transreg as tr
from helpers import assert_close, list_public_verbs

pytestmark = pytest.mark.filterwarnings("ignore::transreg.TransregWarning")

ROW_COUNT = 144
SEED = int(os.environ.get("EQUIVALENCE_SEED", "0"))


def simulate_data():
    generator, index = np.random.default_rng(SEED), np.arange(ROW_COUNT)
    x, z, firm, year = generator.uniform(1, 5, ROW_COUNT), generator.normal(size=ROW_COUNT), index // 18, index % 4
    group = generator.integers(3, size=ROW_COUNT)
    mean = 1 + x - x**2 / 7 + z / 5 + group / 6 + firm / 15 + year / 20
    columns = {
        "y": np.exp(mean + generator.normal(0, 0.2, ROW_COUNT)),
        "count": generator.poisson(np.exp(mean)),
        "overdispersed": generator.poisson(np.exp(mean) * generator.gamma(4, 1 / 4, ROW_COUNT)),
        "success": generator.binomial(1, 1 / (1 + np.exp(2 * (3 - mean)))),
        "g": np.array(["a", "b", "c"])[group],
        "u": generator.uniform(1, 3, ROW_COUNT),
        "w": generator.integers(1, 4, ROW_COUNT),
        "site": generator.integers(12, size=ROW_COUNT),
    }
    columns["instrument"] = z + generator.normal(size=ROW_COUNT)
    return pd.DataFrame({"x": x, "z": z, "firm": firm, "year": year, "t": index, **columns})


DATA = simulate_data()
NEW_DATA = DATA.iloc[[3, 40, 99]].assign(x=[1.5, 3, 4.5]).reset_index(drop=True)


def write_temporary(write, model, name):
    """Return the text of the file that `write(model, path)` creates."""
    with tempfile.TemporaryDirectory() as directory:
        write(model, path := Path(directory, name))
        return path.read_text("utf-8")


def save_and_load(model, data=None):
    with tempfile.TemporaryDirectory() as directory:
        tr.save(model, path := Path(directory, "model.json"))
        return tr.load(path, data)


def extract_report_numbers(model):
    """Return the decimal numbers in the text of the report on `model`."""
    page = write_temporary(tr.report, model, "report.html")
    text = html.unescape(re.sub(r"<(style|svg).*?</\1>|<[^>]*>", " ", page, flags=re.DOTALL))
    return [float(number) for number in re.findall(r"-?\d+\.\d+(?!\d*e|\d*\.\d)", text)]


def run_stepwise(model):
    """Return predictions from a search that keeps the dummies, as it keeps absorbed factors."""
    lower = " + ".join(["~ x", *re.findall(r"factor\(\w+\)", model.formula)])
    return tr.predict(tr.step(tr.update(model, ". ~ . + u"), {"lower": lower, "upper": "~ . + I(z^2)"}), NEW_DATA)


def find_turning_points(model):
    """Return the turning points, or 0 if there are none, which a smooth of another seed's data may have."""
    frame = tr.turning_points(model, "x")
    return 0 if SEED and frame.empty else frame


def compute_means(model):
    return tr.emmeans(model, "g", weights="proportional", at={"x": 2, "z": 0})


# The key is a public verb and then, after a space, any variant of the call.
VERBS = {
    **{
        name: getattr(tr, name)
        for name in (
            *("aic", "bic", "coef", "confint", "deviance", "df_residual", "fixef", "glance", "log_lik", "nobs"),
            *("sigma", "summary", "tidy", "vcov", "vif", "anova", "model_matrix", "modelsummary", "interpret"),
            *("augment", "cooks_distance", "dfbetas", "dffits", "fitted", "hatvalues", "residuals", "rstandard"),
            *("rstudent", "bg_test", "bp_test", "reset_test", "diagnose"),
            *("suggest", "plot", "plot_coefs", "plot_effects", "plot_residuals"),
        )
    },
    "add1": lambda m: tr.add1(m, "~ . + u + z:g", test="Chisq"),
    "anova F": partial(tr.anova, type=2, test="F"),
    "anova type 2": partial(tr.anova, type=2),
    "anova type 3": partial(tr.anova, type=3),
    "anova robust": partial(tr.anova, type=3, vcov="HC1"),
    "anova by variable": partial(tr.anova, by="variable"),
    "anova nested": lambda m: tr.anova(tr.update(m, ". ~ . - z"), m),
    "avg_comparisons": lambda m: tr.avg_comparisons(m, {"x": 1, "z": 2}, weighted=True),
    "avg_comparisons ratio": lambda m: tr.avg_comparisons(m, {"x": 1}, effect="ratio", weighted=True),
    "avg_predictions": lambda m: tr.avg_predictions(m, "g", weighted=True),
    "bootstrap": lambda m: tr.bootstrap(m, repeats=20),
    "bootstrap clusters": partial(tr.bootstrap, repeats=4, cluster="firm"),
    "box_tidwell": lambda m: tr.box_tidwell(tr.update(m, ". ~ . + u"), ["u"]),
    "boxcox": lambda m: tr.boxcox(m).conf_int,
    "compare": lambda m: tr.compare(m, tr.update(m, ". ~ . - z")),
    "contrast": lambda m: tr.contrast(compute_means(m), "consec", adjust="none"),
    "delta_method": lambda m: tr.delta_method(m, "exp(z) / x"),
    "drop1": partial(tr.drop1, test="Chisq"),
    "emmeans": compute_means,
    "linear_hypothesis": lambda m: tr.linear_hypothesis(m, "z = 0.1", test="F"),
    "load": lambda m: tr.predict(save_and_load(m), NEW_DATA, scale="original", target="mean"),
    "pairs": lambda m: tr.pairs(compute_means(m)),
    "plot_basis": lambda m: tr.plot_basis(m, "z"),
    "predict": lambda m: tr.predict(m, NEW_DATA),
    "predict interval": lambda m: tr.predict(m, NEW_DATA, interval="confidence", scale="original"),
    "predict mean": lambda m: tr.predict(m, NEW_DATA, scale="original", target="mean"),
    "predict terms": lambda m: tr.predict(m, NEW_DATA, type="terms").filter(regex=r"^(x|z|s\(x.*)$"),
    "ranef": tr.ranef,
    "var_corr": tr.var_corr,
    "report": extract_report_numbers,
    "residuals pearson": partial(tr.residuals, type="pearson"),
    "save": lambda m: tr.tidy(save_and_load(m)),
    "segmented": lambda m: tr.segmented(tr.update(m, ". ~ . - I(x^2)"), "x").breakpoints,
    "slopes": lambda m: tr.slopes(m, "x"),
    "slopes by group": lambda m: tr.slopes(m, "x", scale="original", by="g"),
    "emtrends": lambda m: tr.emtrends(m, "g", "x", at={"x": 2}),
    "step": run_stepwise,
    "turning_points": find_turning_points,
    "update": lambda m: tr.tidy(tr.update(m, ". ~ . + u")),
    "validate": partial(tr.validate, newdata=NEW_DATA),
    "validate folds": partial(tr.validate, folds=2, groups="site"),
    "vcov clustered": partial(tr.vcov, type="HC3", cluster="site"),
}
# These take most of the time, so only one pair of models compares them.
SLOW_VERBS = {"bootstrap", "suggest", "report", "plot", "plot_basis", "plot_coefs", "plot_effects", "plot_residuals"}


class Kind(NamedTuple):
    """`fit(data)` returns the model. It must raise a TransregError for exactly the `refused` keys of `VERBS`."""

    fit: Callable
    refused: set[str]


def fit_model(formula, data, **options):
    return (tr.gam if "s(" in formula else tr.glm if "family" in options else tr.lm)(formula, data, **options)


def define_kind(formula, refused, **options):
    return Kind(partial(fit_model, formula, **options), refused)


def fit_segmented(data):
    return tr.segmented(tr.lm("log(y) ~ x + z + g", data, vcov=tr.newey_west("t", 3)), "x")


TERMS = "x + I(x^2) + z + g"
LM_REFUSALS = {"fixef"}
GLM_REFUSALS = {"fixef", "boxcox", "bp_test", "reset_test", "bg_test", "segmented", "box_tidwell"}
GAM_REFUSALS = GLM_REFUSALS | {"step", "delta_method"}  # x has no coefficient
ABSORBED_REFUSALS = {"bg_test", "segmented", "predict interval"}
KINDS = {
    "linear": define_kind(f"y ~ {TERMS}", LM_REFUSALS),
    "power": define_kind(f"boxcox(y) ~ {TERMS}", LM_REFUSALS | {"anova nested"}, weights="w", cluster="firm"),
    "segmented": Kind(fit_segmented, LM_REFUSALS | {"bootstrap"}),
    "binomial": define_kind(f"success ~ {TERMS}", GLM_REFUSALS, family="binomial"),
    "quasipoisson": define_kind(f"count ~ {TERMS}", GLM_REFUSALS | {"step"}, family="quasipoisson", vcov="HC1"),
    "negbin": define_kind(f"overdispersed ~ {TERMS}", GLM_REFUSALS, family="negbin"),
    "gam": define_kind("log(y) ~ s(x, k = 6) + z + g", GAM_REFUSALS - {"boxcox"}, weights="w"),
    "binomial gam": define_kind("success ~ s(x, k = 4, bs = 'cr') + z + g", GAM_REFUSALS, family="binomial"),
    "absorbed": define_kind(f"log(y) ~ {TERMS} | firm + year", ABSORBED_REFUSALS, weights="w"),
    "mixed": Kind(
        partial(tr.lmer, f"log(y) ~ {TERMS} + (z | firm) + (1 | year)", weights="w"),
        GLM_REFUSALS - {"fixef", "boxcox"} | {"step", "anova robust", "vcov clustered", "bootstrap"},
    ),
    "instrumented": define_kind(
        "log(y) ~ x + I(x^2) + g | z ~ instrument",
        GLM_REFUSALS | {"step", "add1", "suggest"},
        weights="w",
        cluster="firm",
    ),
    "absorbed instrumented": define_kind(
        "y ~ x + I(x^2) + g | firm | z ~ instrument",
        GLM_REFUSALS - {"fixef"} | ABSORBED_REFUSALS | {"step", "add1", "suggest"},
    ),
    "tweedie": define_kind(f"overdispersed ~ {TERMS}", GLM_REFUSALS | {"step"}, family="tweedie", variance_power=1.5),
    "absorbed glm": define_kind(
        f"count ~ {TERMS} | firm", GLM_REFUSALS - {"fixef"} | ABSORBED_REFUSALS, family="poisson"
    ),
}
KINDS_WITH_SLOW_VERBS = set(KINDS) if SEED else {"linear", "absorbed glm"}


def to_numbers(result):
    """Return the numbers in the `result` of any verb, as a frame that keeps any row and column labels."""
    if hasattr(result, "compute"):
        result = result.compute()
    if isinstance(result, Figure):
        lines = [line.get_xydata() for axes in result.axes for line in axes.lines]
        points = [collection.get_offsets() for axes in result.axes for collection in axes.collections]
        return pd.DataFrame(np.concatenate([np.sort(np.asarray(xy, float), axis=0) for xy in (*lines, *points)]))
    if isinstance(result, dict):
        result = pd.concat(result)
    if isinstance(result, pl.Series | pl.DataFrame):
        result = result.to_pandas()
    if hasattr(result, "to_frame"):
        result = result.to_frame()
    frame = result if isinstance(result, pd.DataFrame) else pd.DataFrame(np.atleast_1d(result))
    if label_columns := [name for name in ("term", "variable", "check") if name in frame]:
        frame = frame.set_index(label_columns[0])
    frame = frame.select_dtypes("number").astype(float)
    return frame.sort_index(kind="stable") if len(frame) >= ROW_COUNT else frame


@cache
def run_verb(verb, model):
    """Return the numbers that `verb` gives for `model`, or the TransregError that it raises."""
    try:
        return to_numbers(VERBS[verb](model))
    except tr.TransregError as error:
        return error


@cache
def get_model(kind):
    return KINDS[kind].fit(DATA)


def drop_labels(frame, pattern):
    """Return `frame` without the rows and columns whose labels have a match of the regular expression `pattern`."""
    rows, columns = ([not re.search(pattern, str(label)) for label in labels] for labels in frame.axes)
    return frame.loc[rows, columns]


def assert_equivalent(actual_model, expected_model, skipped=SLOW_VERBS, select=lambda verb, frame: frame):
    """Assert that each verb not in `skipped` rejects both models, or gives both the same labels and numbers.

    `select(verb, frame)` returns the part of a result that must agree.
    """
    failures = []
    for verb in sorted(VERBS.keys() - skipped):
        actual, expected = run_verb(verb, actual_model), run_verb(verb, expected_model)
        if isinstance(actual, Exception) or isinstance(expected, Exception):
            if type(actual) is not type(expected):
                failures.append(f"{verb} rejected only one model:\n{actual}\n{expected}")
            continue
        try:
            actual, expected = select(verb, actual), select(verb, expected)
            assert expected.size
            assert [*map(list, actual.axes)] == [*map(list, expected.axes)]
            assert_close(actual, expected, rtol=1e-6, atol=1e-8)
        except AssertionError:
            failures.append(f"{verb} differs:\n{actual}\n{expected}")
    assert not failures, "\n\n".join(failures)


def test_every_public_verb_has_an_entry():
    assert {verb.split()[0] for verb in VERBS} == list_public_verbs()


@pytest.mark.parametrize("kind", KINDS)
def test_each_verb_gives_numbers_unless_the_kind_refuses_it(kind):
    skipped = set() if kind in KINDS_WITH_SLOW_VERBS else SLOW_VERBS - KINDS[kind].refused
    results = {verb: run_verb(verb, get_model(kind)) for verb in VERBS.keys() - skipped}
    errors = {verb: result for verb, result in results.items() if isinstance(result, Exception)}
    assert errors.keys() == KINDS[kind].refused | (set() if kind == "mixed" else {"ranef", "var_corr"}), errors
    without_numbers = {verb for verb in results.keys() - errors.keys() if not results[verb].notna().any(axis=None)}
    has_likelihood = not re.search("quasi|tweedie|instrumented", kind)
    assert without_numbers == (set() if has_likelihood else {"aic", "bic", "log_lik"})


@pytest.mark.parametrize("kind", KINDS)
def test_shuffled_rows_match_sorted_rows(kind):
    def drop_serial_correlation(verb, frame):
        return drop_labels(frame, "^dependence$")

    shuffled = KINDS[kind].fit(DATA.sample(frac=1, random_state=0))
    # Correlation in the stored order of the rows also changes the errors that interpret chooses.
    is_serial = any("Newey-West" in str(tr.interpret(model, "z", only=True)) for model in (shuffled, get_model(kind)))
    skipped = SLOW_VERBS | {"bg_test"} | ({"interpret"} if is_serial and kind != "segmented" else set())
    assert_equivalent(shuffled, get_model(kind), skipped, drop_serial_correlation)


@pytest.mark.parametrize("kind", KINDS)
def test_omitted_rows_with_levels_of_their_own_have_no_effect(kind):
    incomplete = DATA[:5].assign(x=np.nan, g="aa", firm=-1, site=-1, t=range(ROW_COUNT, ROW_COUNT + 5))
    assert_equivalent(KINDS[kind].fit(pd.concat([DATA, incomplete], ignore_index=True)), get_model(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_loaded_model_matches_live_model(kind):
    model = get_model(kind)
    assert_equivalent(save_and_load(model, DATA), model, set() if kind == "linear" else SLOW_VERBS)


@pytest.mark.parametrize("kind", KINDS)
def test_loaded_model_without_data_matches_live_model_or_asks_for_data(kind):
    loaded = save_and_load(get_model(kind))
    results = {verb: run_verb(verb, loaded) for verb in VERBS.keys() - SLOW_VERBS}
    needs_data = {verb for verb, result in results.items() if isinstance(result, Exception) and "data=" in str(result)}
    assert needs_data.isdisjoint({"coef", "glance", "predict", "predict mean", "summary", "tidy", "vcov"})
    assert_equivalent(loaded, get_model(kind), SLOW_VERBS | needs_data)


@pytest.mark.parametrize("kind", ["linear", "binomial", "absorbed", "instrumented", "absorbed instrumented"])
def test_group_of_grouped_fit_matches_separate_fit(kind):
    other_rows = DATA.assign(y=DATA["u"], z=-DATA["z"], firm=DATA["firm"] + 4, part="other").set_axis(
        DATA.index + ROW_COUNT
    )
    models = KINDS[kind].fit(pd.concat([other_rows, DATA.assign(part="own")]), by="part")
    assert_equivalent(models["own"], get_model(kind))


@pytest.mark.parametrize("verb", ["diagnose", "rstandard", "rstudent", "cooks_distance"])
def test_checks_of_mixed_model_do_not_depend_on_units(verb):
    small, large = (tr.lmer(f"y ~ {TERMS} + (1 | firm)", DATA.assign(y=unit * DATA["y"])) for unit in (0.001, 1))
    assert tr.deviance(small) < 0 < tr.deviance(large)  # it is -2 log L
    actual, expected = (to_numbers(VERBS[verb](model)) for model in (small, large))
    assert_close(actual.get("p_value", actual), expected.get("p_value", expected), 1e-3, 1e-6)


def write_file(write, path):
    write(path, index=False)
    return path


SOURCES = {
    "dict": lambda _: DATA.to_dict("list"),
    "polars": lambda _: pl.from_pandas(DATA),
    "lazy polars": lambda _: pl.from_pandas(DATA).lazy(),
    "arrow": lambda _: pa.table(DATA),
    "csv": lambda directory: write_file(DATA.to_csv, directory / "data.csv"),
    "parquet": lambda directory: write_file(DATA.to_parquet, directory / "data.parquet"),
    "dask": lambda _: dd.from_pandas(DATA, 2),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_matches_pandas(source, tmp_path):
    with dask.config.set(scheduler="sync"):
        assert_equivalent(KINDS["linear"].fit(SOURCES[source](tmp_path)), get_model("linear"))


def test_gaussian_glm_matches_lm():
    # R gives a glm other table layouts, so these results are compared in the rows and columns that both have.
    shared_labels = {
        "add1": (["u", "z:g"], ["Df", "Pr(>Chi)"]),
        "anova": (["x", "I(x^2)", "z", "g"], ["Df", "Pr(>F)"]),
        "anova F": (["x", "I(x^2)", "z", "g"], ["Sum Sq", "Df", "F value", "Pr(>F)"]),
        "drop1": (["I(x^2)", "z", "g"], ["Df", "Pr(>Chi)"]),
        "glance": (slice(None), ["log_lik", "aic", "bic", "deviance", "df_residual", "nobs"]),
        "linear_hypothesis": (slice(None), ["Res.Df", "Df", "F", "Pr(>F)"]),
        "validate": (slice(None), ["rows", "rmse", "mae", "r_squared"]),  # the default intervals differ
        "validate folds": (slice(None), ["rows", "rmse", "mae", "r_squared"]),
    }

    def select_shared(verb, frame):
        if verb == "anova nested":
            return pd.DataFrame(frame.to_numpy())  # the same columns under other names
        return frame.loc[shared_labels[verb]] if verb in shared_labels else frame

    # As in R, a glm's default tests and intervals use the chi-squared and normal distributions.
    other_defaults = {"anova type 2", "anova type 3", "anova by variable", "confint", "modelsummary"}
    skipped = SLOW_VERBS | GLM_REFUSALS | other_defaults
    assert_equivalent(tr.glm(f"y ~ {TERMS}", DATA, "gaussian"), get_model("linear"), skipped, select_shared)


@pytest.mark.parametrize("kind", ["absorbed", "absorbed glm"])
def test_absorbed_factors_match_dummies(kind):
    response, terms, factors = re.split(r" [~|] ", get_model(kind).formula)
    dummies = " + ".join(f"factor({name})" for name in factors.split(" + "))
    expected = fit_model(f"{response} ~ {dummies} + {terms}", DATA, **KINDS[kind].fit.keywords)
    ignored_labels = {
        "diagnose": "interactions|in groups|by predictors|p_value",  # the dummies are more predictors to test
        "glance": "statistic|p_value|^df$|null|pseudo",  # the null model has the absorbed factors
        "modelsummary": "pseudo",
        "validate": "coverage|width",  # only the dummies give each fitted value a standard error
        "validate folds": "coverage|width",
    }

    def drop_dummies(verb, frame):
        frame = drop_labels(frame, r"firm|year|Intercept|NULL|within")
        return drop_labels(frame, ignored_labels[verb]) if verb in ignored_labels else frame

    assert_equivalent(get_model(kind), expected, SLOW_VERBS | ABSORBED_REFUSALS | {"fixef"}, drop_dummies)


def test_weights_match_repeated_rows():
    # These treat a row as one observation, whatever its weight.
    per_row_verbs = {
        *("anova F", "anova robust", "bic", "cooks_distance", "df_residual", "dfbetas", "dffits", "diagnose"),
        *("nobs", "predict terms", "residuals", "residuals pearson", "rstandard", "rstudent"),
        *("hatvalues", "slopes", "slopes by group", "validate folds"),
    }
    ignored_labels = {
        "augment": "^(w|resid|hat|sigma|cooksd|std_resid)$",
        "compare": "aicc|bic|rmse|r_squared",
        "interpret": "^x$",  # a curve is described between percentiles of the rows
        "validate": "coverage|width",
    }

    def drop_row_counts(verb, frame):
        frame = frame[~frame.index.duplicated()] if len(frame) >= ROW_COUNT else frame
        return drop_labels(frame, ignored_labels.get(verb, r"Resid\. Df|Res\.Df|df_|nobs|bic"))

    weighted = tr.glm(f"count ~ {TERMS}", DATA, "poisson", weights="w")
    repeated = tr.glm(f"count ~ {TERMS}", DATA.loc[DATA.index.repeat(DATA["w"])], "poisson")
    if "since the checks find" in str(tr.interpret(weighted, "z", only=True)):  # robust errors count rows
        per_row_verbs.add("interpret")
    assert_equivalent(weighted, repeated, SLOW_VERBS | per_row_verbs, drop_row_counts)
