"""Generalised linear models under every verb, beside what R, MASS, car, sandwich and broom recorded."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import transreg

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "glm.json").read_text())
ARGUMENTS = ("family", "link", "weights", "subset", "offset", "na_action")

pytestmark = pytest.mark.filterwarnings("ignore::transreg.TransregWarning")


def build_frame(columns):
    def build_column(values, levels=None, ordered=False):
        return pd.Series(values) if levels is None else pd.Categorical(values, levels, ordered)

    return pd.DataFrame({name: build_column(**spec) for name, spec in columns.items()})


@cache
def build_namespace(case_index):
    case = RECORDED["cases"][case_index]
    data, options = (
        build_frame(RECORDED["data"][case["data"]]),
        {name: case[name] for name in ARGUMENTS if name in case},
    )
    fits = {
        name: transreg.glm(case[key], data, **options)
        for name, key in (("m", "formula"), ("small", "small"))
        if key in case
    }
    return {name: getattr(transreg, name) for name in transreg.__all__} | fits | {"data": data}


def flatten_numbers(result):
    if isinstance(result, transreg.printing.Table):
        result = result.to_frame().select_dtypes("number")
    return np.ravel(np.asarray(result, float))


def get_comparable_lines(text):
    """Return the lines without the call, the iteration count and the fixed-theta note, which is a warning in R."""
    text = re.sub(r"Call:.*?\n\n|Number of Fisher[^\n]*\n|Every fit has[^\n]*", "", text + "\n", flags=re.S)
    return [line.rstrip() for line in text.strip().splitlines()]


def assert_matches_r(case_index, call):
    expected = RECORDED["cases"][case_index]["checks"][call]
    expected = expected if isinstance(expected, dict) else {"values": expected}
    result = eval(call, build_namespace(case_index))
    if call == "glance(m)":  # broom lacks this column
        assert np.allclose(result.pop("pseudo_r_squared"), 1 - result["deviance"] / result["null_deviance"])
    if "values" in expected:
        values = np.ravel(np.array(expected["values"], object))
        values = np.where(values == "NA", np.nan, values).astype(float)
        # R interpolates the profile likelihood between a few points, and a path has small differences of deviances.
        tolerance = (
            2e-3 * np.repeat(np.diff(values.reshape(-1, 2)), 2)
            if call == "confint(m)"
            else 1e-6 * (".path" in call) + 1e-9
        )
        assert flatten_numbers(result).shape == values.shape
        assert np.isclose(
            flatten_numbers(result), values, rtol=2e-6, atol=np.nan_to_num(tolerance), equal_nan=True
        ).all(), (
            flatten_numbers(result),
            values,
        )
    if "text" in expected:
        assert get_comparable_lines(str(result)) == get_comparable_lines(expected["text"])


@pytest.mark.parametrize(
    ("case_index", "call"),
    [(case_index, call) for case_index, case in enumerate(RECORDED["cases"]) for call in case["checks"]],
)
def test_glm_verb_matches_r(case_index, call):
    assert_matches_r(case_index, call)
