"""Generated glm and fixed-effects cases, compared with R's fit to the same columns or to dummy variables."""

import random
import re
from dataclasses import replace

import numpy as np

import transreg as tr

from .generate import generate_lm_case
from .judge import (
    AGREED,
    DOCUMENTED,
    REFUSED,
    ComparisonVerdict,
    build_disagreement,
    compare_on_same_columns,
    explain_refusal,
    fit_case,
    raise_foreign_warnings,
)

_LINKS = {
    "binomial": "logit logit probit cloglog cauchit",
    "quasibinomial": "logit probit",
    "poisson": "log log log sqrt",
    "quasipoisson": "log",
    "Gamma": "log log inverse identity",
    "gaussian": "identity log",
    "inverse.gaussian": "log",
}
NO_ANSWER = "not compared: R's iteration fails or does not settle"


def generate_glm_case(seed, number):
    return _assign_family(*_draw_base_case(seed, number))


def generate_absorbed_case(seed, number):
    rng, case = _draw_base_case(seed, number)
    case = _assign_family(rng, case) if rng.random() < 0.3 else case
    absorbed = rng.choice([["A"], ["A"], ["A", "B"], ["A", "B"], ["A:B"], ["A", "B:K"]])
    array_rng, row_count = np.random.default_rng(rng.getrandbits(64)), len(case.data)
    first = array_rng.integers(0, row_count // 6, row_count)
    second = array_rng.integers(0, 3, row_count) + rng.choice([0, 3]) * (first % 2)  # which may split the panel in two
    data = case.data.assign(A=first * 10**17, B=np.array([*"abcdef"])[second], K=array_rng.random(row_count) < 0.5)
    return replace(case, data=data, absorbed=tuple(absorbed))


def compare_by_columns_with_r(case, oracle):
    try:
        with raise_foreign_warnings():
            model = fit_case(case.formula, case)
    except tr.TransregError as error:
        answer = oracle.observe(case, careful=True)
        if "error" in answer["coefficients"]:
            return ComparisonVerdict(REFUSED)
        if re.search("did not converge|no coefficients were found", str(error)):
            with raise_foreign_warnings():
                labels = list(tr.coef(fit_case(case.formula, replace(case, options=case.linear_options))).index)
            if not oracle.observe(case, careful=True, labels=labels).get("settled"):
                return ComparisonVerdict(REFUSED)
        return explain_refusal(str(error), answer) or build_disagreement({"fit": str(error)})
    mismatches, reasons, outputs = compare_on_same_columns(model, case, oracle)
    if mismatches is None:
        return ComparisonVerdict(NO_ANSWER)
    return (
        build_disagreement(mismatches)
        if mismatches
        else ComparisonVerdict(DOCUMENTED if reasons else AGREED, reasons, outputs=outputs)
    )


def _draw_base_case(seed, number):
    """Return a random generator and a case with at least 40 rows, no dot and an intercept."""
    rng = random.Random(f"kinds {seed} {number}")
    while True:
        case = generate_lm_case(seed, rng.getrandbits(40))
        if len(case.data) >= 40 and "y" in case.data and not re.search(r"~ ?\.|\+ ?0 ?(-|$)|- ?1 ?(-|$)", case.formula):
            return rng, case


def _assign_family(rng, case):
    family = rng.choice(list(_LINKS))
    y, array_rng = case.data["y"] / case.data["y"].median(), np.random.default_rng(rng.getrandbits(64))
    filled = y.fillna(1)
    responses = {
        "binomial": array_rng.random(len(y)) < filled / (1 + filled),
        "quasibinomial": filled / (1 + filled),
        "poisson": array_rng.poisson(2 * filled),
        "quasipoisson": array_rng.poisson(2 * filled) * 0.3,
    }
    data = case.data.assign(y=np.where(y.isna(), np.nan, responses.get(family, y)))
    options = {**case.options, "family": family, "link": rng.choice(_LINKS[family].split())}
    return replace(case, formula="y ~" + case.formula.partition("~")[2], smaller="y ~ 1", data=data, options=options)
