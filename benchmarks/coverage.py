"""Coverage of 95% intervals, and acceptance of true hypotheses, for every verb, kind of model and kind of error.

    python benchmarks/coverage.py [--seed 0] [--screen 40] [--worst 40] [--trials 400] [--csv FILE] [PATTERN ...]

A cell is a scenario, a model and a verb. Each PATTERN is a regular expression that "scenario / model / verb" must
match. An error, a NaN or a caution is a refusal, and coverage is taken over the other trials.

Every cell gets `--screen` trials. The `--worst` cells then get `--trials` new ones, and only those are printed, so the
selection does not bias them. Exits with 1 if a default covers less than 90% by more than two simulation errors.
Results are appended to the `--csv` file, and cells that it already has are not run again. So a run can be resumed, or
split by PATTERN with `--worst 0` and then completed without one.

Dependence comes from a Gaussian copula, so every model's mean is correctly specified and its true values are known.
"""

import argparse
import re
import sys
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal, special, stats

import transreg as tr

MIN_COVERAGE = 0.9
TERMS = "x + I(x^2) + d + f"  # d is the treatment, and the factor f has no effect
INTERCEPT, SLOPE, CURVATURE, EFFECT = 1.0, 1.0, -0.5, 0.4
BREAKPOINT = 1.0
POINT = {"x": 0.5, "d": 1, "f": "a", "v": 0.0}


def compute_parabola(x):
    return SLOPE * x + CURVATURE * x**2


class Family(NamedTuple):
    """`draw(mean, error)` gives the response for a normal `error`. The linear predictor is `shift + scale * eta`."""

    draw: Callable
    inverse_link: Callable = np.positive
    shift: float = 0.0
    scale: float = 1.0
    log_sd: float = 0.0  # of a log-normal response, whose mean exceeds its median
    curve: Callable = compute_parabola  # the part of eta that depends on x


def draw_binary(mean, error):
    return (special.ndtr(error) < mean) * 1.0


def draw_tweedie(mean, error):
    """Return a Poisson sum of exponentials, whose variance is `mean ** 1.5`."""
    rate, probability = 2 * np.sqrt(mean), special.ndtr(error)
    count = stats.poisson.ppf(probability, rate)
    remainder = (probability - stats.poisson.cdf(count - 1, rate)) / stats.poisson.pmf(count, rate)  # uniform
    return (count > 0) * stats.gamma.ppf(remainder, np.maximum(count, 1)) * mean / rate


NORMAL = Family(np.add)
BROKEN_LINE = Family(np.add, curve=lambda x: -np.abs(x - BREAKPOINT))
LOGARITHM = Family(np.add, curve=lambda x: np.log(x + 1.2))
TWEEDIE = Family(draw_tweedie, np.exp)
LOG_NORMAL = Family(lambda median, error: median * np.exp(0.5 * error), np.exp, log_sd=0.5)
POISSON = Family(lambda mean, error: stats.poisson.ppf(special.ndtr(error), mean), np.exp)
NEGBIN = Family(lambda mean, error: stats.nbinom.ppf(special.ndtr(error), 3, 3 / (3 + mean)), np.exp)
GAMMA = Family(lambda mean, error: stats.gamma.ppf(special.ndtr(error), 4) * mean / 4, np.exp)
LOGIT = Family(draw_binary, special.expit, shift=-1)
MODERATE_RISK = Family(draw_binary, shift=0.4, scale=0.1)
LOW_RISK = Family(draw_binary, shift=0.052, scale=0.1)  # the least risk is 0.002


SPECIAL_VERBS = ".*endogenous|boxcox|box_tidwell|breakpoints"  # only for the models that name them


class Model(NamedTuple):
    """`requires` is a tag that a scenario must have for this model to be correctly specified."""

    fit: Callable
    family: Family = NORMAL
    requires: str = "pooled"
    verbs: str = f"^(?!{SPECIAL_VERBS})"  # a pattern for the verbs that apply


def bind_glm(family, bar="", **options):
    return partial(tr.glm, f"y ~ {TERMS}{bar}", family=family, **options)


def fit_segmented(data, **options):
    return tr.segmented(tr.lm("y ~ x + d + f", data, **options), "x")


GAM_VERBS = f"^(?!{SPECIAL_VERBS}|delta)"  # x has no coefficient
MEAN_VERBS = "avg_|mean$|original"
MODELS = {
    "lm": Model(partial(tr.lm, f"y ~ {TERMS}"), requires="linear"),
    "weighted lm": Model(partial(tr.lm, f"y ~ {TERMS}", weights="w"), requires="robust"),
    "log(y)": Model(partial(tr.lm, f"log(y) ~ {TERMS}"), LOG_NORMAL),
    "absorbed lm": Model(partial(tr.lm, f"y ~ {TERMS} | g + post"), requires="panel"),
    "unit and period effects": Model(partial(tr.lm, f"y ~ {TERMS} | g + t"), requires="staggered"),
    "two-stage": Model(partial(tr.lm, f"y ~ {TERMS} | v ~ z")),
    "two-stage log(y)": Model(partial(tr.lm, f"log(y) ~ {TERMS} | v ~ z"), LOG_NORMAL, verbs=MEAN_VERBS),
    "absorbed two-stage": Model(partial(tr.lm, f"y ~ {TERMS} | g + post | v ~ z"), requires="panel"),
    "weak instrument": Model(partial(tr.lm, f"y ~ {TERMS} | v ~ I(z + 6 * noise)"), verbs="endogenous"),
    "lmer": Model(partial(tr.lmer, f"y ~ {TERMS} + (1 | g)"), requires="mixed"),
    "lmer of log(y)": Model(partial(tr.lmer, f"log(y) ~ {TERMS} + (1 | g)"), LOG_NORMAL, "mixed"),
    "lmer with random slopes": Model(partial(tr.lmer, f"y ~ {TERMS} + (post | g)"), requires="slopes"),
    "boxcox(y)": Model(
        partial(tr.lm, f"boxcox(y) ~ {TERMS}"), LOG_NORMAL, verbs="boxcox|anova|new row|mean$|avg_|original"
    ),
    "segmented": Model(fit_segmented, BROKEN_LINE, verbs="breakpoints|confint|predict, [cn]|emtrends"),
    "power of x": Model(
        lambda data, **options: tr.lm("y ~ u + d + f", data.assign(u=data.x + 1.2), **options),
        LOGARITHM,
        verbs="box_tidwell",
    ),
    "gam": Model(partial(tr.gam, "y ~ s(x) + d + f"), verbs=GAM_VERBS),
    "gam of log(y)": Model(partial(tr.gam, "log(y) ~ s(x) + d + f"), LOG_NORMAL, verbs=MEAN_VERBS),
    "logistic gam": Model(partial(tr.gam, "y ~ s(x) + d + f", family="binomial"), LOGIT, "common", GAM_VERBS),
    "logit": Model(bind_glm("binomial"), LOGIT),
    "risk difference": Model(bind_glm("binomial", link="identity"), MODERATE_RISK, "independent"),
    "risk difference near 0": Model(bind_glm("binomial", link="identity"), LOW_RISK, "independent", "confint|pairs"),
    "poisson": Model(bind_glm("poisson"), POISSON),
    "negbin": Model(bind_glm("negbin"), NEGBIN),
    "gamma": Model(bind_glm("Gamma", link="log"), GAMMA),
    "quasipoisson": Model(bind_glm("quasipoisson"), POISSON, "independent"),
    "tweedie": Model(bind_glm("tweedie", variance_power=1.5), TWEEDIE, "common"),
    "absorbed negbin": Model(bind_glm("negbin", " | g"), NEGBIN, "short groups"),
    "absorbed poisson": Model(bind_glm("poisson", " | g"), POISSON, "short groups"),
    "absorbed logit": Model(bind_glm("binomial", " | g"), LOGIT, "short groups"),
}


def draw_panel(rng, sizes, treated_count=None, sds=(0.0, 0.0, 0.0)):
    """Return rows in clusters g. `sds` are those of the errors shared by a cluster, its later half and a period t."""
    g = np.repeat(np.arange(len(sizes)), sizes)
    t = np.concatenate([np.arange(size) for size in sizes])
    post, row_count = (2 * t >= np.take(sizes, g)) * 1, len(g)
    is_treated = rng.permutation(len(sizes)) < (treated_count or len(sizes) // 2)
    shared = (rng.normal(0, sd, codes.max() + 1)[codes] for sd, codes in zip(sds, (g, 2 * g + post, t), strict=True))
    error = sum(shared) + rng.normal(0, np.sqrt(1 - np.square(sds).sum()), row_count)
    columns = {"x": rng.uniform(-1, 3, row_count), "f": rng.choice(list("abc"), row_count)}
    columns |= {
        "w": rng.uniform(0.5, 2, row_count),
        "z": rng.normal(size=row_count),
        "noise": rng.normal(size=row_count),
    }
    return pd.DataFrame({"g": g, "t": t, "post": post, "d": is_treated[g] * post, "error": error, **columns})


def draw_unequal_spread(rng):
    data = draw_panel(rng, [4] * 75, treated_count=15)
    return data.assign(error=data.error * (1 + 2 * data.d))


def draw_series(rng):
    data = draw_panel(rng, [10] * 30)
    return data.assign(error=signal.lfilter([np.sqrt(0.75)], [1, -0.5], data.error))


def draw_mistyped_row(rng):
    data = draw_panel(rng, [4] * 25)
    data.loc[data.d.idxmax(), "error"] = -60
    return data


def draw_staggered_adoption(rng):
    """Return a panel whose effect grows with exposure, and averages `EFFECT` over the treated rows."""
    data = draw_panel(rng, [10] * 30)
    exposure = data.t - (2 + 3 * (data.g % 3))
    is_treated = exposure >= 0
    return data.assign(d=is_treated * 1, error=data.error + is_treated * (exposure - exposure[is_treated].mean()))


class Scenario(NamedTuple):
    """`options` go to the fit. Only the `verbs` that match must hold their level. `is_default` excludes named types."""

    draw: Callable
    tags: str
    options: dict
    verbs: str = ""
    is_default: bool = True


def bind_panel(sizes, treated_count=None, sds=(0.4, 0.3, 0.0)):
    return partial(draw_panel, sizes=sizes, treated_count=treated_count, sds=sds)


INDEPENDENT = partial(draw_panel, sizes=[6] * 50)
UNEQUAL_SIZES = np.maximum(2, 8 * np.exp(1.5 * special.ndtri((np.arange(51) + 0.5) / 51))).astype(int)
CLUSTERED, BY_G = "linear pooled robust panel", {"cluster": "g"}
SCENARIOS = {
    "independent": Scenario(INDEPENDENT, "linear pooled independent panel mixed common", {}),
    "independent, HC3": Scenario(INDEPENDENT, "linear pooled robust panel", {"vcov": "HC3"}),
    "groups of 3": Scenario(partial(draw_panel, sizes=[3] * 300), "short groups", {}, "confint|delta|anova"),
    "groups of 5": Scenario(partial(draw_panel, sizes=[5] * 200), "short groups", {}),
    "unequal spread, HC3": Scenario(draw_unequal_spread, "linear robust", {"vcov": "HC3"}, "^(?!predict, new)"),
    "random intercepts": Scenario(bind_panel([10] * 20, sds=(0.6, 0, 0)), "mixed", {}),
    "random slopes": Scenario(bind_panel([10] * 20, sds=(0.5, 0.5, 0)), "slopes", {}),
    "8 clusters": Scenario(bind_panel([30] * 8), f"{CLUSTERED} common", BY_G),
    "200 clusters": Scenario(bind_panel([4] * 200), CLUSTERED, BY_G),
    "1 of 51 treated": Scenario(bind_panel([10] * 51, 1), CLUSTERED, BY_G),
    "2 of 51 treated": Scenario(bind_panel([10] * 51, 2), CLUSTERED, BY_G),
    "3 of 51 treated": Scenario(bind_panel([10] * 51, 3), CLUSTERED, BY_G),
    "unequal clusters": Scenario(bind_panel(UNEQUAL_SIZES), f"{CLUSTERED} common", BY_G),
    "two-way clusters": Scenario(bind_panel([12] * 30, sds=(0.4, 0.2, 0.4)), CLUSTERED, {"cluster": "g + t"}),
    "3 of 51 treated, HC1": Scenario(bind_panel([10] * 51, 3), "linear", BY_G | {"vcov": "HC1"}, "confint", False),
    "series, Newey-West": Scenario(draw_series, "linear pooled robust", {"vcov": tr.newey_west()}),
    "unequal spread, no errors chosen": Scenario(draw_unequal_spread, "linear", {}, "interpret"),
    "panel, no errors chosen": Scenario(bind_panel([10] * 40, sds=(0.4, 0.6, 0)), "panel", {}, "interpret"),
    "series, no errors chosen": Scenario(draw_series, "linear", {}, "interpret"),
    "staggered adoption": Scenario(draw_staggered_adoption, "staggered", BY_G, "interpret"),
    "mistyped row": Scenario(draw_mistyped_row, "linear", {}, "interpret"),
}


class Trial(NamedTuple):
    model: object
    data: pd.DataFrame
    family: Family
    new_error: float
    new_instrument: float

    @property
    def effect(self):
        return EFFECT * self.family.scale

    @property
    def point(self):
        return pd.DataFrame([{**POINT, "g": -1, "post": 1, "w": 1.0}])  # in a new cluster

    def compute_slope(self, x):
        return self.family.scale * (self.family.curve(x + 1e-6) - self.family.curve(x - 1e-6)) / 2e-6

    def compute_mean(self, **changes):
        """Return the true mean response, averaged over the rows with `changes` applied."""
        medians = self.family.inverse_link(compute_eta(self.family, self.data.assign(**changes)))
        return medians.mean() * np.exp(self.family.log_sd**2 / 2)


def compute_eta(family, data):
    return family.shift + family.scale * (INTERCEPT + family.curve(data["x"]) + EFFECT * data["d"])


def check_interval(table, truth, columns=("conf_low", "conf_high")):
    """Return 1 if the first interval in `table` covers `truth`, 0 if not, and NaN if there is none."""
    frame = table if isinstance(table, pd.DataFrame) else table.to_frame()
    low, high = frame[list(columns)].iloc[0] if len(frame) else (np.nan, np.nan)
    return np.nan if np.isnan([low, high]).any() else float(low <= truth <= high)


def check_p_value(p_value):
    return np.nan if np.isnan(p_value) else float(p_value >= 0.05)


def check_prediction(trial):
    response = trial.family.draw(trial.family.inverse_link(compute_eta(trial.family, POINT)), trial.new_error)
    row = trial.point.assign(v=trial.new_instrument + trial.new_error)
    table = tr.predict(trial.model, row, interval="prediction", scale="original")
    return check_interval(table, response, ("lwr", "upr"))


def check_interpretation(trial, variable="d"):
    frame = tr.interpret(trial.model, variable, only=True).to_frame()
    if not len(frame) or frame.iloc[0].get("caution"):
        return np.nan
    if variable == "v":
        return check_interval(frame, 0)
    measure = frame["effect"].iloc[0]
    ratio = np.exp(trial.effect)
    return check_interval(
        frame, ratio if "ratio" in measure else 100 * (ratio - 1) if "percent" in measure else trial.effect
    )


def check_mean(trial):
    table = tr.predict(trial.model, trial.point, interval="confidence", scale="original", target="mean")
    return check_interval(table, trial.compute_mean(**POINT), ("lwr", "upr"))


def check_median_slope(trial):
    rise = trial.compute_mean(x=trial.data.x + 1e-6) - trial.compute_mean(x=trial.data.x - 1e-6)
    truth = rise / 2e-6 / np.exp(trial.family.log_sd**2 / 2)
    return check_interval(tr.slopes(trial.model, "x", scale="original"), truth)


def check_contrasts(trial):
    """Return 1 if both of Dunnett's simultaneous intervals for the levels of f cover 0."""
    frame = tr.contrast(tr.emmeans(trial.model, "f"), "trt.vs.ctrl").to_frame()
    return check_interval(frame, 0) * check_interval(frame.iloc[1:], 0)


def check_power(trial):
    low, high = tr.boxcox(trial.model).conf_int
    return float(low <= 0 <= high)


def check_bootstrap(trial):
    return check_interval(tr.bootstrap(trial.model, repeats=200).to_frame().loc[["d"]], trial.effect)


def check_bootstrapped_ratio(trial):
    return check_interval(
        tr.bootstrap(trial.model, lambda m: tr.coef(m)["d"] / tr.coef(m)["x"], repeats=200), EFFECT / SLOPE
    )


def build_means(trial, variable):
    return tr.emmeans(trial.model, variable, at={"x": POINT["x"], "d": [1, 0]}, scale="model")


VERBS = {
    "confint": lambda t: check_interval(tr.confint(t.model, "d"), t.effect, ("2.5 %", "97.5 %")),
    "linear_hypothesis": lambda t: check_p_value(tr.linear_hypothesis(t.model, [f"d = {t.effect}", "fb = 0"]).p_value),
    "anova": lambda t: check_p_value(tr.anova(t.model, type=2).to_frame().loc["f"].iloc[-1]),
    "delta_method": lambda t: check_interval(tr.delta_method(t.model, "d / x"), EFFECT / SLOPE),
    "predict, confidence": lambda t: check_interval(
        tr.predict(t.model, t.point, interval="confidence"), compute_eta(t.family, POINT), ("lwr", "upr")
    ),
    "predict, mean": check_mean,
    "predict, new row": check_prediction,
    "emmeans": lambda t: check_interval(build_means(t, "d"), compute_eta(t.family, POINT)),
    "pairs": lambda t: check_interval(tr.pairs(build_means(t, "d")), t.effect),
    "contrast": check_contrasts,
    "emtrends": lambda t: check_interval(tr.emtrends(t.model, "f", "x", at={"x": 0}), t.compute_slope(0)),
    "slopes": lambda t: check_interval(tr.slopes(t.model, "x", scale="model"), t.compute_slope(t.data.x).mean()),
    "slopes, original": check_median_slope,
    "turning_points": lambda t: check_interval(tr.turning_points(t.model, "x"), -SLOPE / (2 * CURVATURE)),
    "avg_predictions": lambda t: check_interval(tr.avg_predictions(t.model), t.compute_mean()),
    "avg_comparisons": lambda t: check_interval(
        tr.avg_comparisons(t.model, {"d": (0, 1)}), t.compute_mean(d=1) - t.compute_mean(d=0)
    ),
    "avg_comparisons, ratio": lambda t: check_interval(
        tr.avg_comparisons(t.model, {"d": (0, 1)}, effect="ratio"), t.compute_mean(d=1) / t.compute_mean(d=0)
    ),
    "boxcox": check_power,
    "box_tidwell": lambda t: check_interval(tr.box_tidwell(t.model, "u"), 0),
    "breakpoints": lambda t: check_interval(t.model.breakpoints, BREAKPOINT),
    "bootstrap": check_bootstrap,
    "bootstrap, ratio": check_bootstrapped_ratio,
    "interpret": check_interpretation,
    "interpret, endogenous": partial(check_interpretation, variable="v"),
    "Anderson-Rubin, endogenous": lambda t: check_interval(
        tr.confint(t.model, "v", method="anderson-rubin"), 0, ("2.5 %", "97.5 %")
    ),
}
# With an identity link these repeat "predict, confidence" and "slopes".
ORIGINAL_SCALE_VERBS = {"predict, mean", "slopes, original"}
# A trial of the bootstrap is 200 fits, so it has few cells, and a quarter of the trials in the second stage.
BOOTSTRAP_SCENARIOS = {"independent", "8 clusters", "3 of 51 treated", "unequal clusters", "200 clusters"}
CELL_COLUMNS = ["scenario", "model", "verb"]
COLUMNS = ["seed", "stage", "trials", *CELL_COLUMNS, "answer_count", "refusal_count", "covered_count", "cpu_seconds"]


def select_cells(patterns):
    """Return a frame of the cells that apply and match all `patterns`."""
    cells = [
        (scenario_name, model_name, verb)
        for (scenario_name, scenario), (model_name, model), verb in product(SCENARIOS.items(), MODELS.items(), VERBS)
        if model.requires in scenario.tags
        and re.search(scenario.verbs, verb)
        and re.search(model.verbs, verb)
        and not (verb in ORIGINAL_SCALE_VERBS and model.family.inverse_link is np.positive)
        and ("bootstrap" not in verb or (model_name == "lm" and scenario_name in BOOTSTRAP_SCENARIOS))
        and all(re.search(pattern, f"{scenario_name} / {model_name} / {verb}") for pattern in patterns)
    ]
    return pd.DataFrame(cells, columns=CELL_COLUMNS)


def run_trial(rng, scenario, model, verbs):
    """Yield each of `verbs`, its outcome on one data set (1 if it holds, 0 if not, NaN if refused) and its CPU time."""
    start_time, data, family = time.process_time(), scenario.draw(rng), model.family
    response = family.draw(family.inverse_link(compute_eta(family, data)), data.error)
    data = data.assign(y=response, v=data.z + data.error)  # v is endogenous, with no effect
    new_values, trial = rng.normal(size=2), None
    with suppress(tr.TransregError):
        trial = Trial(model.fit(data, **scenario.options), data, family, *new_values)
    for verb in verbs:
        outcome = np.nan
        with suppress(tr.TransregError):
            outcome = VERBS[verb](trial) if trial else np.nan
        yield verb, outcome, time.process_time() - start_time  # the first verb's time includes the fit
        start_time = time.process_time()


def run_stage(cells, seed, stage, trial_count, path):
    """Return the results for `cells`, after running those that the CSV file at `path` lacks.

    The data of a trial depend only on `seed`, `stage`, the scenario, the model and the trial's index.
    """
    cells = cells.assign(seed=seed, stage=stage, trials=trial_count)
    pending = cells.merge(pd.read_csv(path), how="left").query("answer_count.isna()")
    for (scenario, model), verbs in pending.groupby(["scenario", "model"], sort=False)["verb"]:
        rng, records = np.random.default_rng([seed, stage, zlib.crc32(f"{scenario} / {model}".encode())]), []
        for index in range(trial_count):
            selected = [verb for verb in verbs if "bootstrap" not in verb or stage == 1 or index % 4 == 0]
            records += run_trial(rng, SCENARIOS[scenario], MODELS[model], selected) if selected else []
        results = pd.DataFrame(records, columns=["verb", "outcome", "seconds"]).groupby("verb", sort=False)
        results = results.agg(
            answer_count=("outcome", "count"),
            refusal_count=("outcome", lambda outcomes: outcomes.isna().sum()),
            covered_count=("outcome", "sum"),
            cpu_seconds=("seconds", "sum"),
        )
        results = results.reset_index().assign(
            seed=seed, stage=stage, trials=trial_count, scenario=scenario, model=model
        )
        results[COLUMNS].to_csv(path, mode="a", header=False, index=False, float_format="%.5g")
    results = cells.merge(pd.read_csv(path)).astype({"answer_count": float, "covered_count": float})
    return results.assign(coverage=results.covered_count / results.answer_count)


def print_results(screened, repeated):
    """Print the second stage as a table and a summary of the first. Return the number of defaults that fail."""
    is_default = np.array([SCENARIOS[name].is_default for name in repeated.scenario], bool)
    error = np.sqrt(MIN_COVERAGE * (1 - MIN_COVERAGE) / repeated.answer_count)
    failure_count = (is_default & (repeated.coverage < MIN_COVERAGE - 2 * error)).sum()
    print("| scenario | model | verb | coverage | trials | refused |\n|---|---|---|--:|--:|--:|")
    for cell in repeated.sort_values("coverage").itertuples():
        total = cell.answer_count + cell.refusal_count
        print(
            f"| {cell.scenario} | {cell.model} | {cell.verb} | {cell.coverage:.1%} | {total:.0f} | "
            f"{cell.refusal_count / total:.0%} |"
        )
    always_refused = screened.query("answer_count == 0").groupby("verb").size()
    print(
        f"\n{len(screened):,} cells were screened, with a mean coverage of {screened.coverage.mean():.1%}. "
        f"Defaults clearly under {MIN_COVERAGE:.0%}: {failure_count}. "
        f"Cells always refused: {', '.join(f'{verb} ({count})' for verb, count in always_refused.items()) or 'none'}. "
        f"CPU minutes: {(screened.cpu_seconds.sum() + repeated.cpu_seconds.sum()) / 60:.1f}."
    )
    return failure_count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--screen", type=int, default=40, help="data sets in each cell of the first stage")
    parser.add_argument("--worst", type=int, default=40, help="the number of cells in the second stage")
    parser.add_argument("--trials", type=int, default=400, help="data sets in each cell of the second stage")
    parser.add_argument("--csv", type=Path, help="a file for the results of all cells, which is resumed if it exists")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", tr.TransregWarning)
    cells = select_cells(arguments.patterns)
    if cells.empty:
        parser.error("no cell matches every PATTERN")
    with tempfile.TemporaryDirectory() as directory:
        path = arguments.csv or Path(directory, "coverage.csv")
        if not path.exists():
            pd.DataFrame(columns=COLUMNS).to_csv(path, index=False)
        screened = run_stage(cells, arguments.seed, 1, arguments.screen, path)
        # The one-sided p-value against 95% ranks cells with different numbers of answers.
        p_values = stats.binom.cdf(screened.covered_count, screened.answer_count, 0.95)
        worst = screened.iloc[np.argsort(p_values, kind="stable")[: arguments.worst]]
        repeated = run_stage(worst[CELL_COLUMNS], arguments.seed, 2, arguments.trials, path)
    return int(print_results(screened, repeated) > 0)


if __name__ == "__main__":
    sys.exit(main())
