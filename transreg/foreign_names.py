"""The nearest alternative to each model function of R's packages that transreg does not export."""

GENERALISED_MIXED_HINT = (
    'Generalised mixed models are not supported. For errors that allow for the groups, use glm(..., cluster="g").'
)
NONLINEAR_HINT = (
    "Nonlinear least squares is not supported. For a flexible curve use gam, and for a curve's own parameters use "
    "scipy.optimize.curve_fit."
)

# Keys are space-separated function names.
_HINTS = {
    "glmer glmmTMB glmmPQL": GENERALISED_MIXED_HINT,
    "nls nlsLM nlme": NONLINEAR_HINT,
    "aov": "Use anova(lm(...)), or lmer with a term such as (1 | g) for an Error() stratum.",
    "lme": 'Use lmer("y ~ x + (1 | g)", data).',
    "feols felm plm": 'Use lm("y ~ x | firm + year", data).',
    "feglm fepois fenegbin": 'Use glm("y ~ x | firm + year", data, family).',
    "ivreg": 'Use lm("y ~ w | x ~ z", data), where z is the instrument for x.',
    "glm_nb": 'Use glm(formula, data, "negbin").',
}
HINT_BY_NAME = {name: hint for names, hint in _HINTS.items() for name in names.split()}
