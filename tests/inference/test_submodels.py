"""Submodels solved from one R factor equal direct fits, under any factor coding."""

import numpy as np
import pandas as pd
import pytest

from transreg import add1, anova, coef, deviance, df_residual, drop1, fitted, lm, model_matrix, step, update, vcov

pytestmark = pytest.mark.filterwarnings("ignore:no coefficient can be estimated")

VARIABLES = ["x", "I(x^2)", "poly(z, 2)", "poly(u, 2, raw = TRUE)", "a", "b", "c", "I(v > 0)", "C(n, contr.poly, 1)"]


def make_data(rng, size=150):
    data = pd.DataFrame({name: rng.normal(3, 1, size) for name in "xzu"} | {"v": rng.normal(size=size)})
    data = data.assign(
        **{
            name: rng.choice(list(levels), size)
            for name, levels in zip("abcn", ["pqr", "st", "klm", "fgh"], strict=True)
        }
    )
    data.loc[(data.a == "r") & (data.c == "m"), "c"] = "k"  # an empty cell
    return data.assign(y=data.x + (data.a == "q") * data.z + rng.normal(size=size), w=rng.uniform(0.5, 2, size))


def sample_terms(rng, count, variables=VARIABLES):
    """Return random terms, ignoring marginality."""
    return [":".join(rng.choice(variables, rng.choice([1, 1, 2, 2, 3]), replace=False)) for _ in range(count)]


def make_random_model(seed, variables=VARIABLES):
    rng = np.random.default_rng(seed)
    data, terms = make_data(rng), sample_terms(rng, rng.integers(2, 6), variables)
    return rng, data, lm(f"y ~ {rng.choice(['1', '1', '0'])} + {' + '.join(terms)}", data, weights="w")


def approx_fit_difference(small, large):
    return pytest.approx([df_residual(small) - df_residual(large), deviance(small) - deviance(large)], abs=1e-7)


@pytest.mark.parametrize("seed", range(25))
def test_step_result_equals_direct_fit(seed):
    rng, data, model = make_random_model(seed)
    selected = step(model, rng.choice([None, f"~ . + {' + '.join(sample_terms(rng, 3))}"]), k=rng.choice([2, 8]))
    refitted = lm(selected.formula, data, weights="w")
    pd.testing.assert_series_equal(coef(selected), coef(refitted), rtol=1e-7)
    pd.testing.assert_frame_equal(vcov(selected), vcov(refitted), rtol=1e-7)
    np.testing.assert_allclose(fitted(selected), fitted(refitted), rtol=1e-8, atol=1e-9)
    assert selected.path.to_frame()["Resid. Dev"].iloc[-1] == pytest.approx(deviance(refitted))


@pytest.mark.parametrize("seed", range(25))
def test_anova_by_variable_equals_refit_without_variable(seed):
    _, _, model = make_random_model(seed, VARIABLES[:-1])
    terms = model.design.terms
    for name, row in anova(model, by="variable").to_frame().fillna(0).iloc[:-1].iterrows():
        variable_terms = [
            text for text, label in zip(terms.term_texts, terms.labels, strict=True) if name in extract_words(label)
        ]
        assert [row["Df"], row["Sum Sq"]] == approx_fit_difference(
            update(model, f". ~ . - {' - '.join(variable_terms)}"), model
        )


def extract_words(label):
    return "".join(character if character.isalpha() else " " for character in label).split()


@pytest.mark.parametrize("seed", range(25))
def test_add1_equals_refit_with_each_term(seed):
    rng, _, model = make_random_model(seed, VARIABLES[:-1])
    candidates = sample_terms(rng, 3, VARIABLES[:-1])
    rows = add1(model, [*candidates, "I(v^3)"]).to_frame().iloc[1:]
    for label, row in rows.iterrows():
        larger = update(model, f". ~ . + {label}")
        assert [row["Df"], row["Sum of Sq"]] == approx_fit_difference(model, larger)
    assert "I(v^3)" in rows.index


@pytest.mark.parametrize("seed", range(25))
def test_type_3_equals_column_deletion_under_sum_contrasts(seed):
    _, data, model = make_random_model(seed, VARIABLES[:-1])
    factors = [variable.label for variable in model.design.variables if variable.is_factor]
    summed = update(model, contrasts=dict.fromkeys(factors, "contr.sum"))
    columns, response = (
        np.sqrt(data[["w"]].to_numpy()) * frame.to_numpy() for frame in (model_matrix(summed), data[["y"]])
    )
    rows = anova(model, type=3).to_frame().fillna(0)
    for part in summed.design.term_blocks:
        retained = np.delete(columns, part.columns, axis=1)
        solution, _, rank, _ = np.linalg.lstsq(retained, response, rcond=1e-11)
        expected = [summed.solution.rank - rank, ((response - retained @ solution) ** 2).sum() - deviance(model)]
        assert rows.loc[part.label, ["Df", "Sum Sq"]].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(25))
def test_nesting_check_agrees_with_matrix_rank(seed):
    rng, data, large = make_random_model(seed, VARIABLES[:6])
    small = lm(f"y ~ {rng.choice(['0', '1'])} + {sample_terms(rng, 1, VARIABLES[:6])[0]}", data, weights="w")
    small, large = sorted((small, large), key=df_residual, reverse=True)
    nested = np.linalg.matrix_rank(np.hstack([model_matrix(small), model_matrix(large)])) == large.solution.rank
    assert ("not nested" not in str(anova(small, large))) == nested


def test_raw_powers_of_large_values_are_accurate():
    rng = np.random.default_rng(1)
    t, z = rng.uniform(-5, 5, 200), rng.normal(size=200)
    data = pd.DataFrame({"y": t**3 / 50 + rng.normal(size=200), "t": t, "year": t + 2000, "z": z})
    powers = "{0} + I({0}^2) + I({0}^3) + I({0}^4) + I({0}^5) + z"
    uncentred, centred = (lm(f"y ~ {powers.format(name)}", data) for name in ("year", "t"))
    np.testing.assert_allclose(drop1(uncentred).to_frame(), drop1(centred).to_frame(), rtol=1e-9)
    for change in (". ~ .", ". ~ 1"):
        selected_models = [step(update(model, change), model) for model in (uncentred, centred)]
        assert selected_models[0].formula == selected_models[1].formula.replace("t", "year")
        np.testing.assert_allclose(*(selected.path.to_frame()["AIC"] for selected in selected_models), rtol=1e-10)
        np.testing.assert_allclose(*map(fitted, selected_models), atol=1e-9)


def test_lower_power_f_equals_squared_t():
    """For one column, F is the square of its t statistic."""
    data = make_data(np.random.default_rng(2)).assign(x=lambda frame: frame.x + 1000)
    model = lm("y ~ x + I(x^2) + I(x^3) + z", data)
    squares = coef(model) ** 2 / np.diag(vcov(model))
    np.testing.assert_allclose(anova(model, type=3).to_frame()["F value"].iloc[:-1], squares, rtol=1e-9)
    np.testing.assert_allclose(
        drop1(model, "~ .", test="F").to_frame()["F value"].iloc[1:], squares.iloc[1:], rtol=1e-9
    )
