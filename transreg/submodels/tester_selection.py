"""Selection of a `TermTester` by capability, and its use for a sequence of models."""

import math
from collections.abc import Sequence
from itertools import pairwise

from transreg.covariance.selection import resolve_covariance
from transreg.estimators.glm.model import GeneralisedModel
from transreg.estimators.linear.davies import run_davies_test
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import as_r_factor_model
from transreg.submodels.nesting import find_unnested_rows
from transreg.submodels.refit_testers import DevianceTester, RefitTester, SumsOfSquaresTester
from transreg.submodels.satterthwaite_tester import SatterthwaiteTester
from transreg.submodels.term_tester import CovarianceSelector, TermTest, TermTester, get_model_size
from transreg.submodels.wald_tester import LikelihoodRatioTester, WaldTester
lazy from transreg.submodels.penalised_tester import PenalisedDevianceTester, PenalisedTester


def get_refit_tester(model: FittedModel) -> RefitTester | None:
    """Return the tester that computes the deviances of submodels, or None if `model` does not support that."""
    if model.has_capability(Capability.SUMS_OF_SQUARES):
        return SumsOfSquaresTester(as_r_factor_model(model), model.get_default_covariance())
    if model.has_capability(Capability.DEVIANCE_REFITS):
        assert isinstance(model, GeneralisedModel)
        return DevianceTester(model, model.get_default_covariance())
    return None


def get_term_tester(
    model: FittedModel, covariance: Covariance, select_covariance: CovarianceSelector = resolve_covariance
) -> TermTester:
    """Return the tester for the terms of `model`: by refits if `covariance` is ordinary and they exist, else Wald."""
    if covariance.is_ordinary and covariance.df_approximation is not None:
        return SatterthwaiteTester(model, covariance, select_covariance)
    refit_tester = get_refit_tester(model) if covariance.is_ordinary else None
    return refit_tester or get_wald_tester(model, covariance, select_covariance)


def get_wald_tester(
    model: FittedModel, covariance: Covariance, select_covariance: CovarianceSelector = resolve_covariance
) -> WaldTester:
    """Return the tester that needs only the coefficients of `model` and their `covariance`."""
    return (WaldTester if model.penalty is None else PenalisedTester)(model, covariance, select_covariance)


def get_comparison_tester(
    models: Sequence[FittedModel], covariance: Covariance, select_covariance: CovarianceSelector
) -> TermTester:
    """Return the tester that every one of `models` supports. `covariance` is that of the largest."""
    largest = max(models, key=get_model_size)

    def is_supported(capability: Capability) -> bool:
        return covariance.is_ordinary and all(model.has_capability(capability) for model in models)

    if any(model.penalty is not None for model in models):
        has_deviances = covariance.is_ordinary and largest.get_auxiliary_parameter("theta") is None
        return (PenalisedDevianceTester if has_deviances else PenalisedTester)(largest, covariance, select_covariance)
    if is_supported(Capability.SUMS_OF_SQUARES):
        return SumsOfSquaresTester(as_r_factor_model(largest), covariance, select_covariance)
    # Each negative binomial model has its own theta, so their deviances are on different scales.
    if is_supported(Capability.DEVIANCE_REFITS) and largest.get_auxiliary_parameter("theta") is None:
        return get_term_tester(largest, covariance)
    if is_supported(Capability.LIKELIHOOD):
        return LikelihoodRatioTester(largest, covariance, select_covariance)
    return WaldTester(largest, covariance, select_covariance)


def compare_in_sequence(
    tester: TermTester, models: Sequence[FittedModel], test: str | None, test_name: str
) -> tuple[list[TermTest], tuple[str, ...], tuple[str, ...]]:
    """Return a row for each model, tested against the one before, and the notes on nesting and on breakpoints.

    A row whose models are not nested has no test, and its note refers to that as `test_name`.
    """
    untested_rows, nesting_notes = ([], ()) if test is None else find_unnested_rows(models, test_name)
    rows = [TermTest("1", deviance=models[0].statistics.deviance, residual_df=tester.get_residual_df(models[0]))]
    breakpoint_notes = []
    for index, pair in enumerate(pairwise(models), 1):
        is_tested = test is not None and index not in untested_rows
        row = tester.compare_with(*pair, test if is_tested else None)._replace(label=str(index + 1))
        small, large = sorted(pair, key=get_model_size)
        if not math.isnan(row.statistic) and len(large.breakpoint_terms) > len(small.breakpoint_terms):
            covariance = tester.select_covariance(large)
            p_value, note = run_davies_test(as_r_factor_model(small), as_r_factor_model(large), covariance)
            row = row._replace(p_value=p_value)
            breakpoint_notes.append(f"Row {row.label}: {note}")
        rows.append(row)
    return rows, nesting_notes, tuple(breakpoint_notes)
