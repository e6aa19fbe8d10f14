"""The inference verbs on a kind of model that has no R factor and no refits, and the contents of their results."""

import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import stats

import transreg as tr
from helpers import assert_close
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.model import FittedModel
from transreg.printing import Lines

MPG, CARS = tr.datasets.load("mpg"), tr.datasets.load("mtcars")


class RankDependentCovariance(Covariance):
    def compute_df(self, jacobian):
        return 10.5 * jacobian.shape[1]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MinimalModel(FittedModel):
    """Exposes the estimates of `inner` through the model interface alone."""

    inner: FittedModel
    capabilities: frozenset = frozenset({Capability.LIKELIHOOD})
    likelihood_method: str = "ML"
    covariance_class: type = Covariance

    function_name = "minimal"
    solution = property(lambda self: self.inner.solution)
    statistics = property(lambda self: replace(self.inner.statistics, likelihood_method=self.likelihood_method))
    response_model = property(lambda self: self.inner.response_model)
    response_scale = property(lambda self: self.inner.response_scale)

    @property
    def log_likelihood(self):
        return self.inner.log_likelihood

    def explain_missing_capability(self, capability):
        return None if capability in self.capabilities else "a minimal model"

    def get_default_covariance(self):
        return self.covariance_class(**vars(super().get_default_covariance()))

    def compute_fit_measures(self, covariance):
        return {"sigma": self.statistics.sigma}

    def get_summary_attributes(self, covariance):
        return {"sigma": lambda: self.statistics.sigma}

    def format_summary(self, tests, headers, covariance):
        return [Lines(tuple(headers))]

    def describe_method(self, response_name):
        return "Minimal model"

    def build_linear_predictor(self, covariance, original=False, new=True):
        raise NotImplementedError

    def build_working_evaluator(self):
        raise NotImplementedError

    def build_score_evaluator(self, leverage=True):
        raise NotImplementedError


def wrap_model(model, **options):
    return MinimalModel(
        spec=model.spec,
        data_name=model.data_name,
        basis=model.basis,
        counts=model.counts,
        fitting_data=model.fitting_data,
        inner=model,
        **options,
    )


@pytest.mark.parametrize("formula", ["hwy ~ displ * drv + cty", "hwy ~ 0 + drv + factor(year) + displ:drv"])
@pytest.mark.parametrize(
    "build_table",
    [
        tr.anova,
        lambda model: tr.anova(model, type=2),
        lambda model: tr.anova(model, type=3),
        lambda model: tr.anova(model, by="variable"),
        lambda model: tr.drop1(model, test="F"),
        lambda model: tr.add1(model, ["cyl", "fl"], test="F"),
    ],
)
def test_wald_tests_of_least_squares_estimates_equal_f_tests(formula, build_table):
    model, columns = tr.lm(formula, MPG, weights="cyl"), ["Df", "F value", "Pr(>F)"]
    actual = build_table(wrap_model(model)).to_frame().drop(columns="Den Df", errors="ignore")
    assert list(actual) == columns
    assert_close(actual, build_table(model).to_frame()[columns], rtol=1e-7)


def test_denominator_df_comes_from_covariance():
    model = wrap_model(tr.lm("hwy ~ displ + drv", MPG), covariance_class=RankDependentCovariance)
    actual = tr.anova(model, type=2).to_frame().iloc[:2]
    assert actual["Den Df"].tolist() == [10.5, 21]
    assert_close(actual["Pr(>F)"], stats.f.sf(actual["F value"], [1, 2], [10.5, 21]))
    assert tr.linear_hypothesis(model, "displ").df == (1, 10.5)


def test_comparison_uses_likelihood_ratio_if_available_and_otherwise_wald():
    small, large = tr.lm("hwy ~ displ", MPG), tr.lm("hwy ~ displ + drv", MPG)
    actual = tr.anova(small, wrap_model(large)).to_frame().iloc[1]
    statistic = len(MPG) * np.log(tr.deviance(small) / tr.deviance(large))
    assert_close(actual[["Chisq", "Df", "Pr(>Chisq)"]], [statistic, 2, stats.chi2.sf(statistic, 2)])
    actual = tr.anova(*(wrap_model(model, capabilities=frozenset()) for model in (small, large))).to_frame()
    assert_close(actual, tr.anova(small, large).to_frame()[["Res.Df", "Df", "F", "Pr(>F)"]])


def test_reml_likelihoods_with_different_fixed_effects_are_rejected():
    models = [wrap_model(tr.lm(formula, MPG), likelihood_method="REML") for formula in ("hwy ~ 1", "hwy ~ displ")]
    with pytest.raises(tr.TransregError, match="REML"):
        tr.anova(*models)
    assert tr.anova(*models, test="Wald").to_frame()["Pr(>Chi)"].notna().tolist() == [False, True]


def test_coefficient_verbs_need_only_the_interface():
    model = tr.lm("hwy ~ displ + drv", MPG)
    minimal = wrap_model(model)
    assert tr.tidy(minimal, conf_int=True).equals(tr.tidy(model, conf_int=True))
    assert tr.confint(minimal).equals(tr.confint(model))
    assert tr.summary(minimal).to_frame().equals(tr.summary(model).to_frame())
    assert tr.summary(minimal).sigma == tr.glance(minimal)["sigma"][0] == tr.sigma(model)
    assert tr.modelsummary(minimal, stats=[]).to_frame().equals(tr.modelsummary(model, stats=[]).to_frame())
    with pytest.raises(tr.TransregError, match="step does not apply"):
        tr.step(minimal)


@pytest.mark.parametrize("family", [None, "Gamma"])
@pytest.mark.parametrize("verb", [tr.summary, tr.anova, tr.drop1, tr.modelsummary])
def test_pickled_result_has_no_training_rows(verb, family):
    random = np.random.default_rng(0)
    data = {"x": random.uniform(1, 2, 200), "y": random.gamma(5, size=200)}
    result = verb(tr.update(tr.lm("y ~ x", data), family=family))
    stored = pickle.dumps(result)
    assert not any(value.tobytes() in stored for value in np.concatenate([*data.values()]))
    assert str(pickle.loads(stored)) == str(result)


def test_pickled_summary_keeps_attributes():
    summary = pickle.loads(pickle.dumps(tr.summary(tr.lm("dist ~ speed", tr.datasets.load("cars")))))
    assert_close([summary.r_squared, *summary.f_statistic], [0.6510794, 89.56711, 1, 48], rtol=1e-6)  # from R


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::transreg.TransregWarning")
def test_zero_dispersion_gives_nan_statistics_without_runtime_warning():
    model = tr.glm("I(2 * wt + hp) ~ wt + hp + drat", CARS, "gaussian")
    assert tr.anova(model, type=2).to_frame()["LR Chisq"].isna().all()
