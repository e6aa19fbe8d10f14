"""Each verb gives the in-memory answer on files and on Dask, and sends no rows either way."""

import numpy as np
import pandas as pd
import pytest

import transreg as tr

dd = pytest.importorskip("dask.dataframe")
cloudpickle = pytest.importorskip("cloudpickle")

ROW_COUNT = 40_000
FORMULA = "log(y) ~ poly(x, 2) + ns(z, 3) + g"


def save_and_load(model, directory, **options):
    tr.save(model, directory / "model.json")
    return tr.load(directory / "model.json", **options)


VERBS = {
    "summary": lambda m, data, _: str(tr.summary(m)).partition("Residuals")[2],
    "anova": lambda m, data, _: tr.anova(m),
    "anova of type 3": lambda m, data, _: tr.anova(m, type=3),
    "anova of nested models": lambda m, data, _: tr.anova(tr.lm("log(y) ~ x + g", data), m),
    "anova of other models": lambda m, data, _: tr.anova(tr.lm("log(y) ~ log(x) + w", data), m),
    "drop1": lambda m, data, _: tr.drop1(m, test="F"),
    "step": lambda m, data, _: tr.coef(tr.step(m, "~ . + w + firm")),
    "robust errors": lambda m, data, _: tr.vcov(m, type="HC3"),
    "clustered errors": lambda m, data, _: tr.vcov(m, cluster="firm"),
    "boxcox": lambda m, data, _: pd.Series(tr.boxcox(tr.lm("y ~ x + g", data)).conf_int),
    "compare": lambda m, data, _: tr.compare(m, tr.lm("y ~ x + g", data)),
    "interpret": lambda m, data, _: tr.interpret(m),
    "slopes": lambda m, data, _: tr.slopes(m, "x"),
    "predict": lambda m, data, _: tr.predict(m, data, interval="prediction"),
    "predict the mean": lambda m, data, _: tr.predict(m, scale="original", target="mean"),
    "augment": lambda m, data, _: tr.augment(m),
    "save": lambda m, data, directory: tr.fitted(
        save_and_load(m, directory, data=data), scale="original", target="mean"
    ),
}


@pytest.fixture(scope="module")
def fits(tmp_path_factory):
    """The data and its model, for each storage."""
    rng, directory = np.random.default_rng(6), tmp_path_factory.mktemp("parts")
    frame = pd.DataFrame(
        {"x": rng.uniform(1, 9, ROW_COUNT), "z": rng.normal(size=ROW_COUNT), "w": rng.uniform(1, 2, ROW_COUNT)}
    )
    frame["g"], frame["firm"] = rng.choice(list("abc"), ROW_COUNT), rng.integers(50, size=ROW_COUNT)
    frame["y"] = np.exp(
        frame.x / 9 + np.sin(frame.z) / 3 + frame.w / 50 + (frame.g == "a") + rng.normal(0, 0.2, ROW_COUNT)
    )
    frame.loc[[5, 27_777], "x"] = np.nan
    dd.from_pandas(frame, 3).to_parquet(directory, write_index=False)
    storages = {"memory": frame, "files": str(directory / "*.parquet"), "dask": dd.from_pandas(frame, 3)}
    return {storage: (tr.lm(FORMULA, data), data) for storage, data in storages.items()}


@pytest.fixture
def transfer_sizes(monkeypatch):
    """The bytes of the functions that each pass on Dask sends out, and of the summary that comes back."""
    from transreg.sources.dask.source import DaskSource

    sizes, reduce = [], DaskSource.reduce

    def reduce_and_measure(self, summarise, merge):
        summary = reduce(self, summarise, merge)
        sizes.extend(len(cloudpickle.dumps(item)) for item in ((summarise, merge), summary))
        return summary

    monkeypatch.setattr(DaskSource, "reduce", reduce_and_measure)
    monkeypatch.setattr(
        DaskSource, DaskSource.iter_blocks.__name__, lambda _: pytest.fail("the rows were brought to the client")
    )
    return sizes


def run_verb(verb, fit, directory):
    result = VERBS[verb](*fit, directory)
    result = result.compute() if isinstance(result, dd.Series | dd.DataFrame) else result
    return result.to_frame() if hasattr(result, "to_frame") else result


@pytest.mark.parametrize("storage", ["files", "dask"])
@pytest.mark.parametrize("verb", VERBS)
def test_verb_result_is_independent_of_storage(fits, transfer_sizes, tmp_path, monkeypatch, verb, storage):
    monkeypatch.setattr("transreg.retransformation.spread._SAMPLE_ROWS", 1000)  # small beside ROW_COUNT
    actual, expected = run_verb(verb, fits[storage], tmp_path), run_verb(verb, fits["memory"], tmp_path)
    if isinstance(expected, str):
        assert actual == expected
    else:
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_exact=False, rtol=1e-8, atol=1e-12)
    assert max(transfer_sizes, default=0) < 8 * ROW_COUNT / 2  # half of one column
