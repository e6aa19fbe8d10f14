"""Equivalent fits in transreg and each peer: the model, its table of coefficients, and its residuals."""

import dataclasses
import importlib
import re

import numpy as np
from harness import Case, IsolatedPython, Python, R

import transreg as tr

HEA_SETUP = "import numpy as np, polars as pl; from hea.models import lm; d = pl.from_pandas(d)"
FAST_PEERS = "fixest", "pyfixest"  # on large or wide models the others take longer, or run out of memory
HEA_ANSWER = "np.square(np.asarray(result[-1], float)).sum()"


def to_python_formula(formula):
    """Return `formula` with the same column space for patsy and formulaic, which lack `ns` and orthogonal `poly`."""
    formula = re.sub(
        r"poly\((\w+), (\d+)(?:, raw = TRUE)?\)",
        lambda m: " + ".join(f"I({m[1]}^{k + 1})" for k in range(int(m[2]))),
        formula,
    )
    formula = re.sub(r"ns\((\w+), (\d+)\)", r"cr(\1, df=\2, constraints='center')", formula)
    return formula.replace("^", "**").replace("log(", "np.log(")


def sum_squares(residuals):
    return np.square(np.asarray(residuals, float)).sum()


def copy_without_cache(model):
    """Return a copy of `model` with empty caches, so that a repeat cannot reuse an earlier result."""
    copy = dataclasses.replace(model)
    vars(copy)["solution"] = model.solution
    return copy


def build_import_setup(module):
    """Return a setup that imports `module`, which excludes the import from the measured time and memory."""
    return lambda data: (importlib.import_module(module), data)


def build_transreg_fit(formula, weights=None):
    def fit_model(data):
        model = tr.lm(formula, data, weights=weights)
        return tr.tidy(model), tr.residuals(model)

    return Python(fit_model, answer=lambda result: sum_squares(result[1]))


def build_peer_fits(formula, weights=None):
    python = to_python_formula(formula)

    def fit_statsmodels(arguments):
        smf, data = arguments
        model = (smf.wls(python, data, weights=data[weights]) if weights else smf.ols(python, data)).fit()
        return model.params, model.bse, model.pvalues, model.resid

    def fit_pyfixest(arguments):
        model = arguments[0].feols(python, arguments[1], vcov="iid", weights=weights, context={"np": np})
        return model.tidy(), model.resid()

    def sum_squared_residuals(result):
        return sum_squares(result[-1])

    hea_weights = f", weights=d[{weights!r}].to_numpy()" if weights else ""
    hea = f"((m := lm({formula!r}, d{hea_weights})).bhat, m.se_bhat, m.residuals)"
    lm = f"m <- lm({formula}, d{f', weights = {weights}' if weights else ''}); coef(summary(m)); resid(m)"
    feols = (
        f"m <- feols({formula}, d{f', weights = ~{weights}' if weights else ''}, vcov = 'iid'); coeftable(m); resid(m)"
    )
    return {
        "lm": R(lm, answer="sum(result^2)"),
        "fixest": R(feols, "setFixest_nthreads(2)", "sum(result^2)", ("fixest",)),
        "statsmodels": Python(fit_statsmodels, build_import_setup("statsmodels.formula.api"), sum_squared_residuals),
        "pyfixest": Python(fit_pyfixest, build_import_setup("pyfixest"), sum_squared_residuals),
        "hea": IsolatedPython("HEA_PYTHON", hea, HEA_SETUP, HEA_ANSWER),
    }


def build_fit_case(name, target, data, formula, weights=None, only=None):
    """`only` names the peers to run, where the others need minutes or more memory than there is."""
    peers = {peer: job for peer, job in build_peer_fits(formula, weights).items() if only is None or peer in only}
    return Case(name, target, data, build_transreg_fit(formula, weights), peers)
