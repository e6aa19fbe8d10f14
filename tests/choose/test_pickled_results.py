"""Pickles of results contain no training rows, and the live objects are unaffected by pickling."""

import pickle

import numpy as np
import pandas as pd
import pytest

import transreg as tr

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.uniform(1, 9, 200), "w": RNG.uniform(1, 2, 200), "g": np.arange(200) % 4})
DATA["y"] = DATA["x"] * RNG.lognormal(0, 0.2, 200)


@pytest.mark.parametrize("verb", [tr.suggest, tr.boxcox, tr.diagnose, tr.compare, tr.bp_test])
@pytest.mark.parametrize("formula", ["y ~ x", "sqrt(y) ~ x | g"])
def test_pickle_prints_identically_without_training_rows(verb, formula):
    result = verb(tr.lm(formula, DATA, weights=DATA["w"].to_numpy()))
    payload = pickle.dumps(result)
    for name in ("x", "y", "w"):
        assert sum(value.tobytes() in payload for value in DATA[name].to_numpy()) < 10
    assert str(pickle.loads(payload)) == str(result)


def test_unpickled_suggestion_predicts_but_has_no_residuals():
    result = tr.suggest(tr.lm("y ~ x", DATA))
    restored = pickle.loads(pickle.dumps(result))
    pd.testing.assert_series_equal(tr.predict(restored.best, DATA), tr.predict(result.best, DATA))
    assert len(tr.residuals(result.best)) == 200
    with pytest.raises(tr.TransregError, match="fitted rows"):
        tr.residuals(restored.best)


def test_unpickled_power_estimate_has_profile_but_cannot_refit():
    result = tr.boxcox(tr.lm("y ~ x", DATA))
    restored = pickle.loads(pickle.dumps(result))
    pd.testing.assert_frame_equal(restored.profile, result.profile)
    assert tr.plot(restored).axes[0].get_xlabel() == "Box-Cox power of y"
    assert result.refit(0).formula == "log(y) ~ x"
    with pytest.raises(tr.TransregError, match="pickled boxcox result"):
        restored.refit()
