"""`glm` and `tidy` from a pandas frame. The answer is the sum of the errors or, with a spline, the deviance."""

import numpy as np
from bare_numpy import add_bare_peer, fit_generalised
from harness import Case, IsolatedPython, Python, R
from peers import build_import_setup, to_python_formula
from scipy.special import expit
from tables import generate_mixed_data, generate_numeric_data, join_predictors

import transreg as tr

MILLION = 1_000_000
WIDE = f"y ~ {join_predictors(15)}"
CURVED = "y ~ log(x) + ns(z, 6) + h"
GLUM_SETUP = """
import numpy as np
from glum import GeneralizedLinearRegressor

context, options, y = {"np": np}, {"drop_first": True, "robust": False}, d["y"].to_numpy()

def compute_deviance(model):
    return model.family_instance.deviance(y, model.predict(d, context=context))

def sum_standard_errors(model):  # without the dispersion, which glum estimates for every family
    dispersion = model.family_instance.dispersion(y, mu=model.predict(d, context=context), ddof=len(model.coef_) + 1)
    return np.sqrt(model.covariance_matrix_.diagonal() / dispersion).sum()
"""


def draw_response(table, signal, family):
    rng = np.random.default_rng(3)
    y = rng.random(len(table)) < expit(signal) if family == "binomial" else rng.poisson(np.exp(signal / 2))
    return table.assign(y=np.asarray(y, float))


def generate_wide_data(size, family):
    table = generate_numeric_data(size, 15)
    return draw_response(table, table["y"] / 2, family)


def generate_curved_data(size, family):
    table = generate_mixed_data(size)[["y", "x", "z", "h"]]
    return draw_response(table, np.log(table["y"]) - 2, family)


def build_glm_case(name, target, data, formula, family, only=None, tolerance=5e-3):
    """The peers' splines span another space, and fixest and glum scale variances by n / (n - k)."""
    python, same_columns = to_python_formula(formula), "ns(" not in formula

    def run_transreg(table):
        model = tr.glm(formula, table, family)
        return tr.tidy(model)["std_error"].sum() if same_columns else (tr.tidy(model), model.statistics.deviance)[1]

    def fit_statsmodels(arguments):
        api, table = arguments
        model = api.formula.glm(python, table, family=getattr(api.families, family.title())()).fit()
        return model.bse.sum() if same_columns else (model.bse, model.deviance)[1]

    glum_model = f"GeneralizedLinearRegressor(family={family!r}, alpha=0, formula={python!r}, **options)"
    glum = IsolatedPython(
        "GLUM_PYTHON",
        f"{glum_model}.fit(d, store_covariance_matrix=True, context=context)",
        GLUM_SETUP,
        "sum_standard_errors(result)" if same_columns else "compute_deviance(result)",
    )
    answer = "sum(result[, 2])" if same_columns else "deviance(m)"
    feglm = f"m <- feglm({formula}, d, '{family}', vcov = 'iid'); coeftable(m)"
    peers = {
        "glm": R(f"m <- glm({formula}, {family}, d); coef(summary(m))", answer=answer),
        "fixest": R(feglm, "setFixest_nthreads(2)", answer, ("fixest",)),
        "statsmodels": Python(fit_statsmodels, build_import_setup("statsmodels.api")),
        "glum": glum,
    }
    if not same_columns:
        absorbing = feglm.replace("+ h", "| h")
        peers["fixest absorbing"] = peers["fixest"]._replace(timed=absorbing)
    peers = {peer: job for peer, job in peers.items() if only is None or peer in only}
    case = Case(name, target, data, Python(run_transreg), peers, tolerance)
    return add_bare_peer(case, lambda table: fit_generalised(table, family)) if same_columns else case


SPARSE = ("fixest absorbing", "glum")  # the others hold several dense copies of 200 million values

CASES = [
    case
    for family in ("binomial", "poisson")
    for case in (
        build_glm_case(
            f"1,000,000 rows, 16 columns, {family}", 4, lambda f=family: generate_wide_data(MILLION, f), WIDE, family
        ),
        build_glm_case(
            f"1,000,000 rows, a spline and 200 levels, {family}",
            2,
            lambda f=family: generate_curved_data(MILLION, f),
            CURVED,
            family,
            SPARSE,
        ),
        build_glm_case(
            f"300 rows, 16 columns, {family}",
            1.5,
            lambda f=family: generate_wide_data(300, f),
            WIDE,
            family,
            tolerance=0.04,
        ),
    )
]
