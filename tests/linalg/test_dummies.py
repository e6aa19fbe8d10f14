"""Each solver for absorbed factors agrees with Cholesky, on panels that are too wide for it by default."""

import numpy as np
import pandas as pd
import pytest

import transreg as tr
from transreg.linalg import crosstab, dummies


def simulate_panel(mixing, people=3000, firms=300):
    rng = np.random.default_rng(3)
    person, year = np.repeat(np.arange(people), 4), np.tile(np.arange(4), people)
    home, moved = rng.integers(firms, size=people)[person], (rng.random(people) < 0.3)[person] & (year > 1)
    away = home + 1 if mixing == "chain" else rng.integers(firms, size=people)[person]
    firm = rng.integers(firms, size=len(person)) if mixing == "mixed" else np.where(moved, away, home)
    x = rng.normal(size=len(person)) + firm / firms
    y = x + np.sin(firm) + np.cos(person) + rng.normal(size=len(person))
    return pd.DataFrame(
        {"person": person, "year": year, "firm": firm, "x": x, "y": y, "w": rng.exponential(size=len(y))}
    )


@pytest.mark.filterwarnings("ignore:no coefficient")
@pytest.mark.parametrize("limits", [{}, {"_MAX_LU_FLOPS": 0}, {"_MAX_SCHUR_PRODUCTS": 0}], ids=str)
@pytest.mark.parametrize("bar", ["person + firm", "person + firm + year"])
@pytest.mark.parametrize("mixing", ["mixed", "chain", "few"])
def test_iterative_solvers_match_cholesky(mixing, bar, limits, monkeypatch):
    data, formula = simulate_panel(mixing), f"y ~ x + I(sqrt(firm) + sin(person)) | {bar}"
    monkeypatch.setattr(dummies, "_MAX_CHOLESKY_WIDTH", 2000)
    expected = tr.lm(formula, data, weights="w")
    for name, value in {"_MAX_CHOLESKY_WIDTH": 0, "_MAX_EXACT_RANK_WIDTH": 0, **limits}.items():
        monkeypatch.setattr(dummies, name, value)
    actual = tr.lm(formula, data, weights="w")
    np.testing.assert_allclose(tr.coef(actual), [tr.coef(expected).x, np.nan], rtol=1e-10)
    np.testing.assert_allclose(tr.predict(actual, data), tr.fitted(expected), atol=1e-6)
    assert tr.df_residual(actual) == tr.df_residual(expected)
    assert ("lower bound" in str(actual)) == bar.endswith("year")


def test_non_convergence_raises_data_error(monkeypatch):
    monkeypatch.setattr(dummies, "_MAX_LU_FLOPS", 0)
    monkeypatch.setattr(dummies, "_MAX_CG_ITERATIONS", 5)
    with pytest.raises(tr.DataError, match="did not converge"):
        tr.lm("y ~ x | person + firm", simulate_panel("chain"))


def test_crosstabs_merge_across_blocks(monkeypatch, set_block_rows):
    data = simulate_panel("few").iloc[[*range(12_000), *[7] * 700]].sample(frac=1, random_state=0)  # a count above 255
    expected = tr.lm("y ~ x | person + firm + year", data)
    set_block_rows(500)
    monkeypatch.setattr(crosstab, "_MAX_PENDING_ROWS", 1500)
    np.testing.assert_allclose(tr.fitted(tr.lm(expected.formula, data)), tr.fitted(expected), atol=1e-9)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_iterative_solver_is_scale_invariant(unit):
    data = simulate_panel("mixed")
    expected, scaled = (tr.lm("y ~ x | person + firm", rows) for rows in (data, data.assign(x=data.x * unit)))
    np.testing.assert_allclose(tr.coef(scaled) * unit, tr.coef(expected))
