"""A quick batch against a running R. For a long one, see docs/testing.md."""

from collections import Counter
from dataclasses import replace

import pytest

from .classics import iter_classic_cases
from .generate import generate_lm_case
from .judge import AGREED, DISAGREED, compare_with_r
from .kinds import compare_by_columns_with_r, generate_absorbed_case, generate_glm_case
from .mixed import compare_mixed_with_r, generate_mixed_case
from .oracle import R_NOT_FOUND_MESSAGE, ROracle, find_rscript
from .smooths import compare_gam_with_r, generate_gam_case

pytestmark = pytest.mark.skipif(not find_rscript(), reason=R_NOT_FOUND_MESSAGE)


@pytest.fixture(scope="module")
def oracle():
    with ROracle() as running:
        yield running


def assert_cases_agree(cases, oracle, compare_with_r=compare_with_r):
    verdicts = [(case, compare_with_r(case, oracle)) for case in cases]
    mismatches = [f"{case}\n{verdict.details}" for case, verdict in verdicts if verdict.outcome == DISAGREED]
    assert not mismatches, "\n\n".join(mismatches)
    assert Counter(verdict.outcome for _, verdict in verdicts)[AGREED] > len(verdicts) / 3


def test_classic_formulas_match_r(oracle):
    assert_cases_agree(iter_classic_cases(oracle), oracle)


def test_generated_cases(oracle):
    assert_cases_agree((generate_lm_case(0, number) for number in range(300)), oracle)


@pytest.mark.parametrize("generate", [generate_glm_case, generate_absorbed_case])
def test_generated_glm_and_absorbed_cases_match_r(oracle, generate):
    assert_cases_agree((generate(0, number) for number in range(100)), oracle, compare_by_columns_with_r)


def test_generated_gam_cases_match_mgcv(oracle):
    assert_cases_agree((generate_gam_case(0, number) for number in range(10)), oracle, compare_gam_with_r)


def test_generated_mixed_cases_match_lme4(oracle):
    assert_cases_agree((generate_mixed_case(0, number) for number in range(10)), oracle, compare_mixed_with_r)


@pytest.mark.parametrize(("formula", "error"), [("dist ~ I(speed)", 0), ("dist ~ speed", 1e-5)])
def test_comparison_detects_wrong_label_or_number(oracle, formula, error):
    cars = oracle.export("cars")
    case = replace(
        generate_lm_case(0, 0), formula="dist ~ speed", smaller="dist ~ 1", data=cars, new=cars[:2], options={}
    )
    corrupted = replace(case, formula=formula, data=cars.assign(dist=cars["dist"] * (1 + error)))
    vars(corrupted)["request"] = case.request  # R still receives the original case
    assert (compare_with_r(case, oracle).outcome, compare_with_r(corrupted, oracle).outcome) == (AGREED, DISAGREED)
