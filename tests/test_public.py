"""A user's error is reported at the user's own line, without the package's frames."""

import pickle
import traceback

import pytest

import transreg as tr
from transreg.public import public

CARS = tr.datasets.load("cars")
MODEL = tr.lm("dist ~ speed", CARS)


@pytest.mark.parametrize(
    "call",
    [
        lambda: tr.lm("dist ~ sped", CARS),
        lambda: tr.predict(MODEL, {"x": [1]}),
        lambda: MODEL.predict({"x": [1]}),
        lambda: tr.slopes(MODEL, "x"),
        lambda: tr.tidy(MODEL, clustr="speed"),
    ],
)
def test_traceback_has_single_package_frame(call):
    with pytest.raises(tr.TransregError) as caught:
        call()
    assert len(traceback.extract_tb(caught.tb)) == 3  # this test, the lambda and the raise
    assert caught.value.__context__ is None or caught.value.__suppress_context__


def test_misspelt_keyword_gets_nearest_name():
    with pytest.raises(tr.TransregError, match=r"lm has no argument named weight\. Did you mean weights\?"):
        tr.lm("dist ~ speed", CARS, weight="speed")
    with pytest.raises(TypeError, match=r"Did you mean se_fit\?"):
        MODEL.predict(CARS, sefit=True)
    with pytest.raises(tr.TransregError, match="data"):
        tr.lm("dist ~ speed")


def test_type_error_in_user_function_is_not_argument_error():
    with pytest.raises(tr.TransregError, match="f failed"):
        tr.lm("dist ~ f(speed)", CARS, env={"f": lambda x: x + "a"})


def test_public_functions_pickle_by_name():
    assert pickle.loads(pickle.dumps([tr.lm, tr.interpret])) == [tr.lm, tr.interpret]


def test_keyword_error_for_function_without_named_parameters():
    with pytest.raises(tr.TransregError, match=r"no argument named newdata\. It takes only positional arguments\."):
        public(lambda *models: None)(MODEL, newdata=CARS)


def test_compare_points_to_validate_for_new_rows():
    with pytest.raises(
        tr.TransregError, match=r"no argument named newdata\. To score models on new rows, use validate"
    ):
        tr.compare(MODEL, newdata=CARS)


def fit_looms():
    return tr.lm("breaks ~ wool * tension", tr.datasets.load("warpbreaks"))


def fit_cars(fit, formula, **options):
    return fit(formula, tr.datasets.load("mtcars"), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_cars(tr.lm, "am ~ wt", family="binomial"), "Use glm"),
        (lambda: fit_cars(tr.lm, "mpg ~ wt", start={"a": 1}), "Nonlinear least squares"),
        (lambda: fit_cars(tr.lm, "mpg ~ wt", cluster="carb", vcov="CR2"), "which gives CR2"),
        (lambda: fit_cars(tr.lmer, "am ~ wt + (1 | cyl)", family="binomial"), "Generalised mixed models"),
        (lambda: fit_cars(tr.gam, "mpg ~ s(wt) + (1 | cyl)"), "Use lmer, with ns"),
        (lambda: fit_cars(tr.glm, "mpg ~ wt + (1 | cyl)"), "need a mixed model"),
        (lambda: fit_cars(tr.glm, "mpg ~ wt", family="unknown"), "'negbin', 'tweedie'"),
        (lambda: fit_cars(tr.lmer, "mpg ~ (1 | cyl)").predict({"CYL": [4]}), "Did you mean CYL"),
        (lambda: tr.emmeans(fit_looms(), "~ wool | tension"), "without a formula"),
        (lambda: tr.emmeans(fit_looms(), "wool", type="response"), 'scale="original"'),
        (lambda: tr.anova([fit_looms(), fit_looms()]), r"anova\(\*models\)"),
    ],
)
def test_r_idiom_raises_error_naming_the_alternative(call, message):
    with pytest.raises(tr.TransregError, match=message):
        call()


@pytest.mark.parametrize(("name", "message"), [("glmer", "cluster="), ("nls", "curve_fit"), ("unknown", "'unknown'$")])
def test_missing_r_function_raises_attribute_error_naming_the_alternative(name, message):
    with pytest.raises(AttributeError, match=message):
        getattr(tr, name)
