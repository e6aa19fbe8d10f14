"""`interpret`, `slopes`, `turning_points` and `compare`, on inputs with derivable results."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import transreg as tr

MPG = tr.datasets.load("mpg")
MPG = MPG.assign(day=pd.date_range("2020-01-01", periods=len(MPG)), late=MPG.year > 2000, twice=2 * MPG.displ)
RESULT_COLUMNS = ["estimate", "conf_low", "conf_high"]
pytestmark = pytest.mark.usefixtures("skip_model_checks")
ignore_aliasing_warning = pytest.mark.filterwarnings("ignore:no coefficient can be estimated")


def get_coefficient_intervals(m):
    return np.column_stack([tr.coef(m), tr.confint(m)])[1:]


def test_untransformed_term_effects_equal_coefficients():
    m = tr.lm("hwy ~ displ + drv + late + day + factor(cyl)", MPG, weights="cty")
    actual = tr.interpret(m).to_frame()
    assert_allclose(
        actual[RESULT_COLUMNS], get_coefficient_intervals(m) * np.array([1, 1, 1, 1, 30, 1, 1, 1])[:, None], rtol=1e-9
    )
    expected = ["+1", "4 to f", "4 to r", "FALSE to TRUE", "+30 days", "4 to 5", "4 to 6", "4 to 8"]
    assert actual.change.tolist() == expected and set(actual.effect) == {"difference"}
    assert "depend" not in str(tr.interpret(m))


@pytest.mark.parametrize(
    ("term", "change", "multiple"),
    [
        ("log(displ)", None, np.log(1.1)),
        ("log2(displ)", "x2", 1),
        ("log(displ/3, 5)", "-20%", np.log(0.8) / np.log(5)),
        ("log(displ)", (2, 6), np.log(3)),
        ("log(displ)", 1, np.log(4.3 / 3.3)),
        ("I(displ/4)", -2, -0.5),
        ("displ", "+100%", 3.3),
        ("day", pd.Timedelta(weeks=2), 14),
        ("day", ("2020-02-01", pd.Timestamp("2020-03-01")), 29),
    ],
)
def test_change_effect_is_exact_multiple_of_coefficient(term, change, multiple):
    m = tr.lm(f"log10(hwy) ~ {term}", MPG)
    actual = tr.interpret(m, change and {"day" if term == "day" else "displ": change}).to_frame()
    estimate, *bounds = 10 ** (multiple * get_coefficient_intervals(m)[0])
    assert_allclose(actual[RESULT_COLUMNS].iloc[0], [estimate, *sorted(bounds)], rtol=1e-10)


def test_log_log_sentence_matches_published_example():
    # The figures are those of the textbook example: 16.5% (13.4% to 19.7%).
    assert str(tr.interpret(tr.lm("log(dist) ~ log(speed)", tr.datasets.load("cars")))) == (
        "An increase of 10% in speed is associated with a geometric mean of dist that is 16.5% higher "
        "(95% CI 13.4% to 19.7% higher)."
    )


@pytest.mark.parametrize(
    ("formula", "changes", "phrases"),
    [
        ("hwy ~ displ + drv", None, ["mean hwy", "the other variables held fixed"]),
        ("hwy ~ poly(displ, 2)", None, ["to be curved", "from 1.8 to 2.4", "from 2.4 to 4.6", "from 4.6 to 5.7"]),
        ("hwy ~ poly(displ, 2)", {"displ": (2, 8)}, ["beyond the fitted range of displ, 1.6 to 7"]),
        ("hwy ~ displ + I(displ == 3)", None, ["starting value"]),
        ("hwy ~ poly(displ, 2) * drv", {"displ": (2, 4)}, ["where drv = r", "extrapolation", "displ, 3.8 to 7"]),
        ("sqrt(hwy) ~ displ + drv", None, ["only for the values given", "median hwy", "and drv = f"]),
        ("sqrt(hwy) ~ displ + cty + cyl + year + drv", None, ["are held at displ = 3.3, cty = 17"]),
        ("log1p(hwy) ~ displ", None, ["geometric mean of hwy + 1"]),
        ("log(hwy/cty) ~ displ", None, ["geometric mean of hwy/cty"]),
        ("log(hwy) ~ displ + offset(log(cty))", None, ["10% higher", "The offset assumes this"]),
        ("hwy ~ cut(displ, c(0, 3, 9))", None, ["for displ in (3,9] than for displ in (0,3]"]),
        ("hwy ~ I(drv == 'f')", None, ["for drv = f than for drv other than f"]),
        ("hwy ~ relevel(factor(drv), 'r')", None, ["Compared with drv = r", "for drv = 4", "for drv = f"]),
        ("hwy ~ C(drv, contr.SAS)", None, ["Compared with drv = r"]),
        ("hwy ~ interaction(drv, cyl)", None, ["Where cyl = 6, compared with drv = 4, the mean hwy is"]),
        ("hwy ~ model", None, ["The 38 groups of model differ", "widest gap"]),
        ("hwy ~ 1", None, ["no predictor"]),
    ],
)
def test_sentences_contain_expected_phrases(formula, changes, phrases):
    text = str(tr.interpret(tr.lm(formula, MPG), changes))
    assert [phrase for phrase in phrases if phrase not in text] == []


@pytest.mark.parametrize(
    "right", ["poly(displ, 1)", "I(displ + cty)", "log(displ/cty)", "scale(displ) + I(drv == 'f')"]
)
def test_constant_effect_is_detected_for_any_parameterisation(right):
    assert "depend" not in str(tr.interpret(tr.lm(f"hwy ~ {right}", MPG)))


def test_interaction_effects_by_group_are_invariant_to_coding():
    expected = get_coefficient_intervals(tr.lm("hwy ~ drv/displ", MPG))[2:]
    for right in ("displ * drv", "scale(displ) * C(drv, sum)"):
        actual = tr.interpret(tr.lm(f"hwy ~ {right}", MPG), "displ").to_frame()
        assert_allclose(actual[RESULT_COLUMNS][1:], expected, rtol=1e-9)
        assert_allclose(actual.estimate[0], np.array([103, 106, 25]) @ expected[:, 0] / 234, rtol=1e-9)
        assert actual.change.tolist() == ["+1, averaged over drv", *(f"+1 at drv = {level}" for level in "4fr")]


@ignore_aliasing_warning
def test_aliased_columns_give_nan_only_for_their_effects():
    m, full_rank = tr.lm("hwy ~ displ + twice + cty", MPG), tr.lm("hwy ~ displ + cty", MPG)
    assert_allclose(
        tr.interpret(m).to_frame()[RESULT_COLUMNS],
        [[np.nan] * 3] * 2 + [get_coefficient_intervals(full_rank)[1].tolist()],
    )
    assert_allclose(tr.slopes(m, "cty"), tr.slopes(full_rank, "cty"))
    for newdata in (None, MPG[:2]):
        with pytest.warns(tr.TransregWarning, match="aliased"):
            assert tr.slopes(m, "displ", newdata).isna().all(axis=None)
    redundant = tr.lm("hwy ~ displ + I(2 * displ) + cty", MPG)
    assert_allclose(tr.slopes(redundant, "displ"), tr.slopes(full_rank, "displ"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: tr.interpret(m, {"disp": 1}), "Did you mean displ"),
        (lambda m: tr.interpret(m, {"log(displ)": 1}), "Name the variable itself"),
        (lambda m: tr.interpret(m, 5), "must name a variable"),
        (lambda m: tr.interpret(m, {"displ": "lots"}), "not a change"),
        (lambda m: tr.interpret(m, {"displ": "-100%"}), "not a change"),
        (lambda m: tr.interpret(m, {"displ": (0, 2)}), "undefined where displ is 0"),
        (lambda m: tr.interpret(m, {"displ": (1, None)}), "not a value"),
        (lambda m: tr.interpret(m, {"drv": 1}), "must be a pair"),
        (lambda m: tr.interpret(m, {"drv": ("4", "q")}), '"q"'),
        (lambda m: tr.interpret(m, level=95), "level"),
        (lambda m: tr.slopes(m, "drv"), "no slope"),
        (lambda m: tr.slopes(m, "hwy"), "not a predictor"),
        (lambda m: tr.turning_points(m, "drv"), "no slope"),
        (lambda m: tr.predict(m, type="terms", scale="original"), "add up"),
        (lambda m: tr.predict(m, scale="response"), "'original'"),
        (lambda m: tr.compare(), "at least one"),
        (lambda m: tr.compare([m, m]), r"\*models"),
        (lambda m: tr.compare(m, tr.lm("cty ~ displ", MPG)), "response variables"),
        (lambda m: tr.compare(m, tr.lm("hwy ~ displ", MPG[1:])), "different rows"),
        (lambda m: tr.compare(m, tr.lm("hwy ~ displ", MPG, weights="cyl - 4")), "zero weight"),
        (lambda m: tr.compare(m, tr.lm("hwy/cty ~ displ", MPG)), "cannot be undone"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(tr.TransregError, match=message):
        call(tr.lm("log(hwy) ~ log(displ) + drv", MPG))


def test_interpret_skips_matrix_column():
    data = {"y": MPG.hwy.to_numpy(), "x": MPG.displ.to_numpy(), "m": MPG[["cty", "cyl"]].to_numpy()}
    m = tr.lm("y ~ x + m", data)
    assert_allclose(tr.interpret(m).to_frame()[RESULT_COLUMNS], get_coefficient_intervals(m)[:1])
    assert "m is a matrix" in str(tr.interpret(m))


def test_interpret_escapes_levels_in_html():
    m = tr.lm("y ~ g", {"y": [1, 2, 4, 6], "g": ["<b>", "<b>", "<i>", "<i>"]})
    assert "&lt;b&gt;" in tr.interpret(m).to_html() and "<b>" not in tr.interpret(m).to_html()


def test_slopes_of_uncentred_cubic_keep_precision():
    year = np.arange(1990.0, 2021)
    data = {"year": year, "t": year - 2005, "y": np.sin((year - 2005) / 5)}
    raw, centred = tr.lm("y ~ year + I(year^2) + I(year^3)", data), tr.lm("y ~ t + I(t^2) + I(t^3)", data)
    _, b, c, d = tr.coef(centred)
    assert_allclose(tr.slopes(raw, "year", data).estimate, b + 2 * c * data["t"] + 3 * d * data["t"] ** 2, rtol=1e-10)
    assert_allclose(tr.turning_points(raw, "year").estimate - 2005, sorted(np.roots([3 * d, 2 * c, b])), rtol=1e-10)


def test_slopes_return_nan_for_missing_or_undefined_rows():
    m = tr.lm("hwy ~ sqrt(displ)", MPG)
    with pytest.warns(tr.TransregWarning, match=r"infinite or undefined for 1 row \(c\)"):
        actual = tr.slopes(m, "displ", pd.DataFrame({"displ": [4, None, 0]}, index=list("abc")))
    assert_allclose(actual.estimate, [tr.coef(m).iloc[1] / 4, np.nan, np.nan])


@pytest.mark.parametrize("left", ["hwy", "log(hwy)", "-hwy"])
def test_turning_point_equals_parabola_vertex(left):
    m = tr.lm(f"{left} ~ displ + I(displ^2) + drv", MPG)
    _, b, c, *_ = tr.coef(m)
    gradient = np.array([-1 / (2 * c), b / (2 * c**2)])
    error = np.sqrt(gradient @ tr.vcov(m).iloc[1:3, 1:3] @ gradient)
    actual = tr.turning_points(m, "displ")
    assert_allclose(actual[["estimate", "std_error"]], [[-b / (2 * c), error]], rtol=1e-8)
    assert actual.kind.tolist() == ["minimum"]


def test_turning_points_include_kinks_and_exclude_plateaus_and_poles():
    corner = tr.turning_points(tr.lm("hwy ~ displ + hinge(displ, 4.85)", MPG), "displ")
    assert_allclose(corner[["estimate", "std_error"]], [[4.85, np.nan]], rtol=1e-12)
    for right in ("displ", "hinge(displ, 4)", "I(1/(displ - 3.2345)^2)"):
        assert tr.turning_points(tr.lm(f"hwy ~ {right}", MPG), "displ").empty


def test_turning_point_at_breakpoint_uses_its_standard_error():
    m = tr.segmented(tr.lm("hwy ~ displ", MPG), "displ")
    assert_allclose(tr.turning_points(m, "displ").select_dtypes(float), m.breakpoints, rtol=1e-10)


def test_compare_scores_are_invariant_to_response_rescaling():
    actual = tr.compare(*(tr.lm(f"{left} ~ displ", MPG) for left in ("log(hwy)", "3 - log10(hwy/7)"))).to_frame()
    assert_allclose(*actual.drop(columns="formula").to_numpy(), rtol=1e-11)


def test_compare_accepts_different_weights_and_shared_left_side():
    for models in (
        [tr.lm("hwy ~ displ", MPG), tr.lm("hwy ~ displ", MPG, weights="displ")],
        [tr.lm("hwy/cty ~ displ", MPG), tr.lm("hwy/cty ~ drv", MPG)],
    ):
        assert_allclose(tr.compare(*models).to_frame().aic, [tr.aic(m) for m in models])


def test_compare_gives_nan_aic_for_square_root_of_zero():
    with pytest.warns(tr.TransregWarning, match="no likelihood"):
        actual = tr.compare(tr.lm("sqrt(hwy - 12) ~ displ", MPG)).to_frame().squeeze()
    assert np.isnan(actual.aic) and actual.loo_rmse > actual.rmse > 0


def test_interpret_handles_saturated_model_with_many_groups():
    model = tr.lm("y ~ g", {"y": range(30), "g": [f"g{k:02}" for k in range(30)]})
    assert "29 higher" in str(tr.interpret(model))


def test_empty_cell_splits_only_non_estimable_comparison():
    """The cells' means are exactly additive, so the other comparison needs only its average, which is 2."""
    cells = [(a, b, e) for a in range(3) for b in range(3) for e in (-1, 0, 1) if (a, b) != (1, 0)]
    data = pd.DataFrame([{"a": "pqr"[a], "b": "uvw"[b], "y": a + b + e} for a, b, e in cells])
    with pytest.warns(tr.TransregWarning):
        actual = tr.interpret(tr.lm("y ~ a * b", data), "a").to_frame()
    assert_allclose(actual["estimate"], [2, np.nan, 1, 1])


def test_linear_spline_slopes_equal_hinge_slopes():
    spline, hinge = (
        tr.lm(f"hwy ~ {right}", MPG) for right in ("bs(displ, knots = 4, degree = 1)", "displ + hinge(displ, 4)")
    )
    below, change = tr.coef(hinge).iloc[1:]
    actual = tr.slopes(spline, "displ", {"displ": [2, 4, 6]})["estimate"]
    assert_allclose(actual, [below, below + change / 2, below + change])
