"""The optional operations that a fitted model may support."""

from enum import Enum, auto


class Capability(Enum):
    """An operation that only some kinds of model support. Verbs test these, and never the model's class."""

    SUMS_OF_SQUARES = auto()
    """The fit is ordinary least squares, so submodels, R-squared and exact F tests follow from its R factor."""

    DEVIANCE_REFITS = auto()
    """Submodels can be refitted in the same family and compared by their deviances."""

    UNPENALISED_FIT = auto()
    """No coefficient is shrunk, so a term uses one degree of freedom for each column, and can be tested by them."""

    LIKELIHOOD = auto()
    """The model has a log-likelihood, and so information criteria and likelihood-ratio tests."""

    RESPONSE_POWER = auto()
    """A Box-Cox or Yeo-Johnson power of the response can be estimated."""

    BREAKPOINT_SEARCH = auto()
    """Breakpoints in a numeric term can be estimated."""

    SERIAL_CORRELATION_TEST = auto()
    """The residuals can be regressed on their own lags and on the model's columns."""

    OMITTED_TERM_TESTS = auto()
    """An omitted term can be tested by regressing the working residuals on it and on the model's columns."""

    LEVEL_COVARIANCE = auto()
    """The covariance covers every parameter of the mean, so that each fitted value has a standard error."""

    CONDITIONAL_MEAN = auto()
    """The linear predictor describes the response given the predictors, so the residuals are unrelated to them."""
