"""The nearest alternative to each function that other packages offer in formulas and this one does not."""

_SPLINE_HINT = "A spline with a fixed number of columns is ns({x}, df = 4)."
_SCALE_HINT = "Write scale({x})."

_NONLINEAR_HINT = "Nonlinear least squares and its self-starting models are not fitted."

# Keys are space-separated function names. {x} is replaced by the call's first argument.
_HINTS = {
    "s te": f"A smooth is a whole term in the formula of gam(), as in gam('y ~ s({{x}})', data). {_SPLINE_HINT}",
    "lo loess lowess supsmu ksmooth locfit lp rqss qss pspline ps tp smooth.spline": (
        f"For a penalised smooth, use gam() with s({{x}}). {_SPLINE_HINT}"
    ),
    "ti t2": "For a surface, use gam() with te({x}, z), or write ns({x}, df = 3) * ns(z, df = 3).",
    "rcs": "A restricted cubic spline with k knots is ns({x}, df = k - 1), though the default knots differ.",
    "cr cs nsk naturalSpline": "A natural cubic spline is ns({x}, df = 4).",
    "bSpline bspline": "A B-spline is bs({x}, df = 5).",
    "cc": "For a cycle, write waves, as in sin(2*pi*{x}/period) + cos(2*pi*{x}/period).",
    "lsp lspline": "A linear spline is {x} + hinge({x}, at), or bs({x}, knots = c(...), degree = 1).",
    "seg": "Fit the straight line, and then call segmented(model, name) to estimate its breakpoints.",
    "pol": "Write poly({x}, 2, raw = TRUE).",
    "fp": "box_tidwell(model, name) estimates a predictor's power.",
    "Q": "Put a name with spaces or symbols in back-quotes, as in `net income`.",
    "center centre": "Write scale({x}, scale = FALSE).",
    "standardize standardise zscore": _SCALE_HINT,
    "std np.std": "Write sd({x}), which divides by n - 1.",
    "catg as_factor Categorical": "Write factor({x}).",
    "Treatment fct_relevel": 'Choose the reference level with relevel(g, ref = "a").',
    "Sum Helmert Poly": "Name the contrast without a call, as in C(g, contr.sum).",
    "fe absorb": "Absorbed factors go after a bar, as in y ~ x | {x}.",
    "cluster": 'Pass the clusters as an argument, as in lm(..., cluster="{x}").',
    "sunab": "The Sun-Abraham estimator is not offered. For one treatment date, write i(period, treated, ref = ...).",
    "Surv strata strat frailty tt coxph survreg": "Survival models are not fitted. Use lifelines, or survival in R.",
    "SSmicmen": (
        f'{_NONLINEAR_HINT} A Michaelis-Menten curve is glm("y ~ I(1/{{x}})", data, family="gaussian", link="inverse").'
    ),
    "SSlogis SSfpl": (
        f"{_NONLINEAR_HINT} If the asymptotes are known, rescale y to lie between 0 and 1, and use "
        'glm("y ~ {x}", data, family="quasibinomial"). Otherwise use ns({x}, df = 4), or scipy.optimize.curve_fit.'
    ),
    "nls nlsLM nlme selfStart SSasymp SSasympOff SSasympOrig SSbiexp SSfol SSgompertz SSweibull": (
        f"{_NONLINEAR_HINT} For a flexible curve write ns(x, df = 4). For the curve's own parameters use "
        "scipy.optimize.curve_fit."
    ),
    "Error re": "For random effects and error strata, use lmer with a term such as (1 | g).",
    "sw csw sw0 csw0 mvsw": "Fit each model, and set them side by side with modelsummary().",
    "l d f L": "Compute lags, leads and differences as columns first, since a new row has no value for them.",
    "ln": "The natural logarithm is log({x}).",
    "logit": "Write qlogis({x}).",
    "expit invlogit inv.logit": "Write plogis({x}).",
    "probit": "Write qnorm({x}).",
    "bcPower BoxCox": "Write boxcox({x}, lambda).",
    "yjPower": "Write yeojohnson({x}, lambda).",
    "if_else case_when fifelse": "Write ifelse(test, yes, no), nested for more cases.",
    "str_detect grep": 'Write grepl("pattern", x).',
    "year": 'Write as.numeric(format({x}, "%Y")).',
    "month": 'Write months({x}), or as.numeric(format({x}, "%m")).',
    "wday": "Write weekdays({x}).",
    "qcut ntile cut2 cut_number": "Write cut({x}, quantile({x}, 0:4/4), include.lowest = TRUE) for four equal groups.",
}
_HINT_BY_FUNCTION = {name: advice for names, advice in _HINTS.items() for name in names.split()}


def get_alternative_hint(function: str, argument: str) -> str | None:
    """Return the hint for `function`, such as "s" or "mgcv::s", or None. `argument` is its first argument's text."""
    hint = _HINT_BY_FUNCTION.get(function.rpartition("::")[2].removeprefix("pd."))
    return None if hint is None else hint.format(x=argument)
