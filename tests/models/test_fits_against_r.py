"""End-to-end comparison of `lm` with the R results recorded by fixtures/fits.R."""

import json
from pathlib import Path

import numpy as np
import pytest

import transreg as tr
from helpers import assert_close

CASES = json.loads((Path(__file__).parents[1] / "fixtures/fits.json").read_text("utf-8"))
FIT_STATISTICS = tr.nobs, tr.df_residual, tr.sigma, tr.deviance, tr.log_lik, tr.aic, tr.bic
ABSOLUTE_TOLERANCE = 1e-11

pytestmark = [
    pytest.mark.filterwarnings("ignore:no coefficient can be estimated"),
    pytest.mark.parametrize("case", CASES, ids=[case["formula"] for case in CASES]),
]


def fit_case(case):
    return tr.lm(case["formula"], tr.datasets.load(case["data"]), **(case["arguments"] or {}))


def split_lines(text):
    return [line.rstrip() for line in str(text).strip("\n").splitlines()]


@pytest.mark.parametrize("block_rows", [2**15, 7])
def test_estimates_and_predictions_match_r(case, block_rows, set_block_rows):
    set_block_rows(block_rows)
    model = fit_case(case)
    assert list(tr.coef(model).index) == case["names"]
    assert_close(tr.coef(model), case["coef"], atol=ABSOLUTE_TOLERANCE)
    assert_close(np.sqrt(np.diag(tr.vcov(model))), case["errors"], atol=ABSOLUTE_TOLERANCE)
    assert_close([statistic(model) for statistic in FIT_STATISTICS], case["measures"], atol=ABSOLUTE_TOLERANCE)
    assert_close(tr.residuals(model)[:7], case["residuals"], atol=ABSOLUTE_TOLERANCE)
    new_data = tr.datasets.load(case["data"]).iloc[case["rows"]]
    assert_close(tr.predict(model, new_data, interval="confidence"), case["predictions"], atol=ABSOLUTE_TOLERANCE)


def test_printed_summary_and_anova_match_r(case):
    model, expected = fit_case(case), split_lines(case["summary"])
    assert split_lines(tr.summary(model))[-len(expected) :] == expected
    assert split_lines(tr.anova(model)) == split_lines(case["anova"])
