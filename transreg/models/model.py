"""The interface that every kind of model implements, and that verbs are written against."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

import transreg
from transreg.columns import Floats, Mask
from transreg.errors import TransregError, check_choice
from transreg.formula import Node, deparse_expression, deparse_formula, parse_expression, parse_formula
from transreg.linalg.r_factor import LeastSquaresSolution, RFactor
from transreg.matrix.centring import CentredDesign
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.model_spec import ARRAY_ARGUMENT_COLUMNS, CLUSTER_COLUMN_PREFIX, ModelSpec, NeweyWest
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.estimate import Estimate
from transreg.models.statistics import AuxiliaryParameter, FitStatistics
from transreg.printing import DocumentBlock, Table, build_model_blocks, render_html, render_text
from transreg.public import public
from transreg.solvers.least_squares import RowCounts
lazy from transreg.models.linear_predictor import LinearPredictor
lazy from transreg.models.model_check import ModelCheck
lazy from transreg.models.response_model import ResponseModel
lazy from transreg.models.scale import ResponseScale
lazy from transreg.models.scores import ScoreEvaluator, WorkingResiduals

# Attributes that users of R, statsmodels and scikit-learn expect, mapped to the equivalent call.
_VERB_FOR_ATTRIBUTE = {
    **dict.fromkeys(("coef", "coef_", "coefficients", "params"), "coef(model)"),
    **dict.fromkeys(("resid", "residuals"), "residuals(model)"),
    **dict.fromkeys(("fitted", "fitted_values", "fittedvalues"), "fitted(model)"),
    **dict.fromkeys(("bse", "tvalues", "pvalues"), "tidy(model)"),
    **dict.fromkeys(("r_squared", "rsquared"), "summary(model).r_squared"),
    **{verb: f"{verb}(model)" for verb in ("aic", "anova", "bic", "confint", "nobs", "plot", "vcov")},
    "conf_int": "confint(model)",
    "cov_params": "vcov(model)",
    "fit": "the model as it is: lm has fitted it",
}


class ModelSearch(NamedTuple):
    """How to repeat the search that `spec.chosen_by` names: its `start` model, without data, and its `arguments`."""

    start: FittedModel
    arguments: Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedModel(ABC):
    """A fitted model, as `lm` or `glm` returns it. Pass it to verbs such as `summary`, `coef` and `predict`.

    >>> from transreg import datasets, lm
    >>> m = lm("dist ~ speed", datasets.load("cars"))
    >>> m.formula, m.predict({"speed": [21]}).round(2).tolist()
    ('dist ~ speed', [65.0])
    """

    spec: ModelSpec
    data_name: str
    basis: CentredDesign
    counts: RowCounts
    fitting_data: FittingData | None  # None if the model was loaded without its data
    path: Table | None = None  # the moves of the `step` search that selected this model
    search: ModelSearch | None = None  # set on the result of `step` or `suggest`, for `validate`; not saved
    summaries: dict[type, Any] = field(default_factory=dict, init=False)  # see `get_or_compute_summary`
    _cache: dict[object, Any] = field(default_factory=dict, init=False)

    function_name: ClassVar[str]
    """The public function that fits this kind of model."""

    default_anova_type: ClassVar[int] = 1

    # Specification and data

    @property
    def design(self) -> Design:
        return self.basis.design

    def get_fitting_data(self) -> FittingData:
        """Return the fitting data. Raises `TransregError` if the model was loaded without it."""
        if self.fitting_data is None:
            raise TransregError(
                "this operation requires the fitted rows, which a saved model or a pickled result does not contain. "
                "Call load(path, data=...), or fit the model again."
            )
        return self.fitting_data

    def get_data_columns(self) -> FittingData:
        """Return the fitting data for a pass that reads only data columns and weights.

        The terms are evaluated only if they may decide which rows were fitted.
        """
        rows = self.get_fitting_data()
        if self.counts.fitted < self.counts.total:
            return rows
        return replace(rows, design=replace(rows.design.without_absorbed, variables=(), response=None))

    @property
    def formula(self) -> str:
        """The formula as R deparses it, with any `.` expanded."""
        return self.design.terms.format_with_dot_expanded()

    @property
    def response(self) -> Node:
        """The syntax tree of the left side, with any estimated power as a constant."""
        assert self.design.terms.response is not None
        return self.design.terms.response

    # Capabilities

    @abstractmethod
    def explain_missing_capability(self, capability: Capability) -> str | None:
        """Return None if the model has `capability`, and otherwise the words that follow "does not apply to"."""

    def has_capability(self, capability: Capability) -> bool:
        return self.explain_missing_capability(capability) is None

    def require_capability(self, capability: Capability, operation: str, advice: str = "") -> None:
        """Raise `TransregError` unless the model has `capability`. The message names `operation`, then `advice`."""
        if (reason := self.explain_missing_capability(capability)) is not None:
            raise TransregError(f"{operation} does not apply to {reason}. {advice}".rstrip())

    # Coefficients and their covariance

    @property
    @abstractmethod
    def solution(self) -> LeastSquaresSolution:
        """The coefficients and a root of their ordinary covariance. Verbs read it through the members below."""

    @property
    def least_squares_r_factor(self) -> RFactor | None:
        """The R factor of the design and the response under the prior weights, if the fit computed it on its way."""
        return None

    @property
    def estimates(self) -> Floats:
        """The coefficients, in the order of `design.names`: NaN if aliased, and infinite under separation."""
        return self.solution.coefficients

    @property
    def is_estimable(self) -> Mask:
        """For each column, whether it is not aliased."""
        return self.solution.is_estimable

    @property
    def penalty(self) -> Floats | None:
        """The diagonal of the matrix S in the penalty b' S b of a gam, or None."""
        return None

    def compute_penalty_root(self) -> Floats:
        """Return L for which L'L is `penalty` in the coordinates of a Jacobian."""
        assert self.penalty is not None
        root: Floats = np.sqrt(self.penalty)[:, None] * self.solution.working_root
        return root

    @property
    def parametric_columns(self) -> slice:
        """The leading columns whose coefficients have a meaning one by one: all but those of smooths."""
        return slice(None)

    @property
    def is_perfect(self) -> bool:
        """Whether the residuals are only rounding error."""
        return self.solution.is_perfect

    @property
    def covariance_size(self) -> int:
        """The number of parameters that a covariance covers, which is the row count of every Jacobian."""
        return int(self.solution.root.shape[1])

    def get_default_covariance(self) -> Covariance:
        """Return the ordinary, model-based covariance."""
        levels_from = self.covariance_size if self.design.absorbed else None
        return Covariance(
            self.covariance_size, self.statistics.sigma, self.statistics.reference_df, uncovered_start=levels_from
        )

    def estimate_coefficients(self, covariance: Covariance) -> Estimate:
        """Return the coefficients with their Jacobian under `covariance`, in the order of `design.names`."""
        return Estimate(self.estimates, self.solution.root.T, np.zeros((0, len(self.design.names))), covariance)

    def get_default_interval_method(self, covariance: Covariance) -> str:
        """Return the `method` that `compute_confidence_intervals` uses under `covariance` when it is None."""
        return "wald"

    def compute_confidence_intervals(
        self, estimate: Estimate, columns: Sequence[int], level: float, method: str | None = None
    ) -> Floats:
        """Return the lower and upper limits, of shape (2, len(columns)), for the coefficients in `estimate`."""
        check_choice("method", method, (None, "profile", "wald"))
        if method == "profile" and not estimate.covariance.is_ordinary:
            raise TransregError('method="profile" cannot use robust errors. Omit method, or pass vcov="iid".')
        return np.array(estimate.compute_interval(level))[:, list(columns)]

    @property
    def effect_interval_method(self) -> str:
        """The `method` of `compute_confidence_intervals` that agrees with `compute_effect_interval`."""
        return "wald"

    def compute_effect_interval(self, estimate: Estimate, level: float) -> tuple[Floats, Floats]:
        """Return the limits that `interpret` reports for contrasts of the linear predictor: by default Wald's."""
        return estimate.compute_interval(level)

    # Other parameters

    def list_auxiliary_parameters(self) -> tuple[AuxiliaryParameter, ...]:
        """Return the estimated parameters other than the coefficients and the dispersion."""
        return ()

    def get_auxiliary_parameter(self, name: str) -> float | None:
        """Return the estimate of the auxiliary parameter `name`, or None if the model has none."""
        matches = (parameter for parameter in self.list_auxiliary_parameters() if parameter.name == name)
        return next((parameter.estimate for parameter in matches), None)

    @property
    def breakpoints(self) -> pd.DataFrame:
        """A row for each breakpoint that `segmented` estimated."""
        return pd.DataFrame(columns=["estimate", "std_error", "conf_low", "conf_high"], dtype=float)

    @property
    def breakpoint_terms(self) -> tuple[str, ...]:
        """The labels of the hinge terms with estimated breakpoints. Each uses one more degree of freedom."""
        return ()

    @property
    def terms_without_wald_test(self) -> tuple[str, ...]:
        """The labels of the terms that have no valid Wald test."""
        return self.breakpoint_terms

    @property
    def separating_terms(self) -> list[str]:
        """The labels of the terms with an infinite coefficient."""
        return [
            part.label for part in self.design.non_intercept_blocks if np.isinf(self.estimates[part.column_slice]).any()
        ]

    # Statistics of the fit

    def get_all_rows_model(self) -> FittedModel:
        """Return the equivalent fit for averages over rows and for `anova`, which is usually the model itself.

        For a glm with absorbed factors it is the fit with dummies. That includes the levels that were dropped, and has
        no bias correction, because in an average the biases of the coefficients and of the effects cancel.
        """
        return self

    @property
    def average_level_bias(self) -> float:
        """The approximate size of the incidental-parameter bias of the average absorbed effect, on the link scale."""
        return 0.0

    @property
    def likelihood_ratio_scale(self) -> float:
        """The divisor that gives a difference in deviance between submodels a chi-squared distribution."""
        return self.statistics.dispersion

    @property
    @abstractmethod
    def statistics(self) -> FitStatistics: ...

    @property
    @abstractmethod
    def log_likelihood(self) -> float:
        """The log-likelihood of the left side as written, or NaN without `Capability.LIKELIHOOD`."""

    def as_maximum_likelihood(self) -> FittedModel:
        """Return the fit whose likelihood is comparable with that of other fixed effects: a REML fit is refitted."""
        return self

    @abstractmethod
    def compute_fit_measures(self, covariance: Covariance) -> dict[str, float]:
        """Return the columns of `glance` that are specific to this kind of model, such as "r_squared"."""

    # The response and row-wise quantities. Each evaluator holds no data, so a pass over the rows may carry it.

    @property
    @abstractmethod
    def response_model(self) -> ResponseModel: ...

    @property
    @abstractmethod
    def response_scale(self) -> ResponseScale:
        """The transformation or link from the response's units to the linear predictor's.

        A left side that cannot be inverted is treated as the response itself.
        """

    def get_original_scale(self) -> ResponseScale:
        """Return `response_scale`, but raise `NotInvertibleError` if the left side cannot be inverted."""
        return self.response_scale

    @abstractmethod
    def build_linear_predictor(
        self, covariance: Covariance | None, original_scale: bool = False, check_estimability: bool = True
    ) -> LinearPredictor:
        """Return the evaluator of the linear predictor of any frame. If `covariance` is None it has no Jacobian.

        Pass `original=True` if the result will go through `response_scale.inverse`: an estimated power is then one
        more parameter. `new=False` skips the estimability check, which fitted rows do not need.
        """

    @abstractmethod
    def build_working_evaluator(self) -> Callable[[ModelFrame], WorkingResiduals]:
        """Return a function from a frame of fitted rows to its working residuals and weights."""

    def build_residual_evaluator(self, residual_type: str | None = None) -> Callable[[ModelFrame], Floats]:
        """Return a function from a frame of fitted rows to its residuals of `residual_type`, as in `residuals`.

        This implementation is for additive errors.
        """
        compute_working, sigma = self.build_working_evaluator(), self.statistics.sigma
        is_weighted = residual_type in ("deviance", "pearson", "quantile")

        def compute_residuals(frame: ModelFrame) -> Floats:
            values, weights = compute_working(frame)
            if is_weighted and weights is not None:
                values = values * np.sqrt(weights)
            return values / sigma if residual_type == "quantile" else values

        return compute_residuals

    @abstractmethod
    def build_score_evaluator(self, leverage: bool = True) -> ScoreEvaluator:
        """Return the evaluator of row scores, from which robust covariances and influence measures follow.

        `leverage=False` allows the leverages to be incomplete, which saves a pass with absorbed factors.
        """

    def with_random_effects(self, random: bool) -> FittedModel:
        """Return the view whose linear predictor includes the predicted random effects if `random` is true."""
        return self

    @property
    def full_model(self) -> FittedModel:
        """The model whose linear predictor includes any random effects, so that it gives the working residuals."""
        return self

    def build_latent_variance_evaluator(self) -> Callable[[ModelFrame], Floats] | None:
        """Return a function from a frame to the variance of each row's unknown random effects, or None with none."""
        return None

    # Contributions to `diagnose` and `interpret`

    @property
    def random_effect_groups(self) -> tuple[str, ...]:
        """The labels of the factors within which the model itself allows rows to be dependent."""
        return ()

    def run_specific_checks(self) -> tuple[ModelCheck, ...]:
        """Return the checks that only this kind of model has. It is called only with the fitting data."""
        return ()

    def write_specific_sentences(self, labels: Mapping[str, str]) -> tuple[str, ...]:
        """Return the sentences that follow the effects in `interpret`. `labels` maps columns to display names."""
        return ()

    # Caches

    def get_or_compute_summary[T](self, summary_type: type[T], compute: Callable[[], T]) -> T:
        """Return the summary of the fitted rows of `summary_type`, calling `compute()` on a miss. It is saved."""
        if summary_type not in self.summaries:
            self.summaries[summary_type] = compute()
        return self.summaries[summary_type]  # type: ignore[no-any-return]

    def get_or_build[T](self, key: object, build: Callable[[], T]) -> T:
        """Return the cached value for `key`, calling `build()` on a miss. The cache is not saved."""
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]  # type: ignore[no-any-return]

    def with_fields(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced, and the same summaries."""
        copied = replace(self, **changes)
        copied.summaries.update(self.summaries)
        return copied

    def with_search(self, start: FittedModel, **arguments: Any) -> Self:
        """Return a copy that records that a search from `start` with `arguments` selected it."""
        return self.with_fields(search=ModelSearch(replace(start, fitting_data=None), arguments))

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields for a pickle, without any cache."""
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)} | {"_cache": {}}

    # Printing

    @property
    def call(self) -> str:
        """The R call that would fit this model."""
        return f"{self.function_name}({', '.join(self._list_call_arguments())})"

    def _list_call_arguments(self) -> list[str]:
        spec = self.spec
        arguments = [f"formula = {deparse_formula(parse_formula(spec.formula))}", f"data = {self.data_name}"]
        for role, text in (("subset", spec.subset), ("weights", spec.weights), ("offset", spec.offset)):
            if text is not None:
                arguments.append(
                    f"{role} = "
                    f"{role if ARRAY_ARGUMENT_COLUMNS[role] in text else deparse_expression(parse_expression(text))}"
                )
        if spec.na_action != "omit":
            arguments.append(f"na.action = na.{spec.na_action}")
        if spec.contrasts:
            pairs = (f'{name} = "{contrast.family}"' for name, contrast in spec.contrasts.items())
            arguments.append(f"contrasts = list({', '.join(pairs)})")
        if spec.vcov is not None:
            arguments.append(f"vcov = {spec.vcov}" if isinstance(spec.vcov, NeweyWest) else f'vcov = "{spec.vcov}"')
        if spec.cluster:
            dimensions = ("cluster" if CLUSTER_COLUMN_PREFIX in dimension else dimension for dimension in spec.cluster)
            arguments.append(f"cluster = {' + '.join(dimensions)}")
        return arguments

    @abstractmethod
    def describe_method(self, response_name: str) -> str:
        """Return the name of the model and its estimation method for a report, given the `response_name`."""

    @property
    def notes(self) -> tuple[str, ...]:
        """The lines that end the printed model and its summary."""
        return ()

    @property
    def table_notes(self) -> tuple[str, ...]:
        """The lines under a table that shows only the coefficients, such as that of `modelsummary`."""
        return self.notes

    @property
    def search_notes(self) -> tuple[str, ...]:
        """The line that says that `step` or `suggest` selected the formula, if one did."""
        if self.spec.chosen_by is None:
            return ()
        return (
            f"The formula came from a search of these data ({self.spec.chosen_by}), so its tests are too optimistic.",
        )

    @abstractmethod
    def get_summary_attributes(self, covariance: Covariance) -> Mapping[str, Callable[[], Any]]:
        """Return the attributes of this model's `summary`, such as "sigma", each as a function that computes it."""

    @abstractmethod
    def format_summary(self, tests: Floats, headers: Sequence[str], covariance: Covariance) -> Sequence[DocumentBlock]:
        """Return the printed summary around the coefficient table `tests`, of shape (len(headers), coefficients)."""

    def build_blocks(self) -> Sequence[DocumentBlock]:
        """Return the printed form of the model itself."""
        return build_model_blocks(self.call, self.design.names, self.estimates, self.notes)

    def __repr__(self) -> str:
        return render_text(self.build_blocks())

    def _repr_html_(self) -> str:
        return render_html(self.build_blocks())

    # Shortcuts for the public verbs

    @public
    def summary(self, **options: Any) -> Any:
        """Return `summary(model, **options)`."""
        return transreg.summary(self, **options)

    @public
    def predict(self, newdata: object = None, **options: Any) -> Any:
        """Return `predict(model, newdata, **options)`."""
        return transreg.predict(self, newdata, **options)

    if not TYPE_CHECKING:  # a type checker would otherwise accept any attribute

        def __getattr__(self, name):
            if name in _VERB_FOR_ATTRIBUTE:
                raise AttributeError(f"a model has no attribute {name}. Use {_VERB_FOR_ATTRIBUTE[name]}.")
            return object.__getattribute__(self, name)


def check_model(model: object) -> None:
    """Raise `TransregError` unless `model` is a fitted model."""
    if not isinstance(model, FittedModel):
        if isinstance(model, Mapping) and hasattr(model, "failures"):
            raise TransregError(
                f"this needs one model, but by= gave one for each group. Select it, as in "
                f"models[{next(iter(model))!r}], "
                "or loop over models.items(). Only coef, tidy, glance and predict take all groups at once."
            )
        description = "a formula" if isinstance(model, str) and "~" in model else type(model).__name__
        hint = (
            "Unpack a list of models, as in anova(*models)"
            if isinstance(model, list)
            else "Pass the fitted model first"
        )
        raise TransregError(f"this needs a model from lm, glm, gam or lmer, but was given {description}. {hint}.")
