"""The part of the model interface that follows from the R factor of one weighted least-squares problem."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from transreg.columns import Floats
from transreg.errors import TransregError
from transreg.linalg.r_factor import LeastSquaresSolution, RFactor, solve_r_factor
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import DesignProduct
from transreg.models.capabilities import Capability
from transreg.models.covariance import Covariance
from transreg.models.model import FittedModel
from transreg.models.parameters import Breakpoint, ResponsePower, SteppedProduct, append_breakpoint_columns
from transreg.passes.threads import serial_blas
from transreg.solvers.fixed_effects.level_contrasts import LevelContrasts, build_average_contrast
from transreg.solvers.least_squares import WorkingResponse, factorize_design
lazy from transreg.models.linear_predictor import LinearPredictor
lazy from transreg.models.scores import ScoreEvaluator
lazy from transreg.solvers.fixed_effects.absorb import DummySystem, format_absorbed_notes, tabulate_dummies

_EPSILON = float(np.finfo(float).eps)
_MIN_LEVERAGE_TOLERANCE = 1e-13
_ABSORBED_LEVERAGE_TOLERANCE = 1e-10  # the additional rounding error of a leverage with absorbed factors
_ZERO_COLUMN_TOLERANCE = 1e-100  # the estimability tolerance of a column that is zero in every fitted row
_ESTIMABILITY_MULTIPLE = 1e4  # a new row's allowed distance from the fitted row space, in rounding errors


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RFactorModel(FittedModel):
    """A base class for models whose coefficients solve the least-squares problem with R factor `r_factor`."""

    r_factor: RFactor
    power: ResponsePower | None = None  # estimated for a left side such as boxcox(y)
    estimated_breakpoints: tuple[Breakpoint, ...] = ()
    extra_level_contrasts: LevelContrasts | None = (
        None  # set while a verb needs more level contrasts than the overall mean
    )

    def __post_init__(self) -> None:
        if self.r_factor.absorbed is not None:  # every product with the basis is then demeaned within levels
            object.__setattr__(self, "basis", replace(self.basis, means=self.r_factor.absorbed.means))

    def explain_missing_capability(self, capability: Capability) -> str | None:
        needs_dummies = Capability.BREAKPOINT_SEARCH, Capability.SERIAL_CORRELATION_TEST, Capability.LEVEL_COVARIANCE
        if self.design.absorbed and capability in needs_dummies:
            return "a model with absorbed factors (write factor(g) before the bar instead)"
        return None

    @cached_property
    def solution(self) -> LeastSquaresSolution:
        return self._solve_r_factor()

    def _solve_r_factor(self) -> LeastSquaresSolution:
        """Return the solution, with one more covariance column for each level contrast or breakpoint."""
        solution = solve_r_factor(self.r_factor)
        if self.level_contrasts is not None:  # the coefficients are uncorrelated with the level contrasts
            padding = (0, 0), (0, len(self.level_contrasts.values))
            return replace(
                solution, root=np.pad(solution.root, padding), working_root=np.pad(solution.working_root, padding)
            )
        return (
            append_breakpoint_columns(solution, self.estimated_breakpoints) if self.estimated_breakpoints else solution
        )

    @cached_property
    def level_contrasts(self) -> LevelContrasts | None:
        """The linear combinations of absorbed levels that the covariance covers, or None with no absorbed factor."""
        if self.extra_level_contrasts or (absorbed := self.r_factor.absorbed) is None:
            return self.extra_level_contrasts
        with serial_blas:  # BLAS threads would compete with the pass that usually follows
            return build_average_contrast(self.design, absorbed)

    @property
    def residual_squares(self) -> float:
        """The weighted sum of squares of the working residuals."""
        return self.solution.rss

    @property
    def mean_rank(self) -> int:
        """The number of finite parameters of the mean: estimable coefficients, breakpoints and absorbed levels."""
        return self.solution.rank + len(self.estimated_breakpoints) + self.r_factor.absorbed_rank

    @property
    def breakpoint_terms(self) -> tuple[str, ...]:
        return tuple(breakpoint.hinge for breakpoint in self.estimated_breakpoints)

    @property
    def notes(self) -> tuple[str, ...]:
        return () if self.r_factor.absorbed is None else format_absorbed_notes(self.design, self.r_factor.absorbed)

    @cached_property
    def fitted_product(self) -> DesignProduct:
        """The evaluator of the fitted values, without the offset and the response's centring constant."""
        return DesignProduct(self.basis, self.solution.working[:, None], self.basis.response_means)

    def build_orthonormal_product(self, leading: Floats | None = None) -> DesignProduct:
        """Return the evaluator of [W `beside`, J R^-1], of shape (columns, rows), for the centred design W.

        A row's J R^-1 has squared norm Var(fit) / sigma^2.
        """
        root = self.solution.working_root
        matrix = root if leading is None else np.column_stack([leading, root])
        if self.estimated_breakpoints:
            return SteppedProduct(self.basis, matrix, self.estimated_breakpoints)
        return DesignProduct(self.basis, matrix, self.pad_level_contrasts(matrix))

    def build_score_product(self, matrix: Floats, levels: Floats | None) -> DesignProduct:
        """Return the evaluator of the columns of the estimating equations times `matrix`, plus the effects `levels`."""
        return DesignProduct(self.basis, matrix, levels)

    def pad_level_contrasts(self, matrix: Floats) -> Floats | None:
        """Return the level effects of a product with `matrix`, whose last columns are those of `level_contrasts`."""
        if self.level_contrasts is None:
            return None
        values = self.level_contrasts.values
        return np.pad(values, ((matrix.shape[1] - len(values), 0), (0, 0)))

    def get_explained_squares(self) -> float:
        """Return the sum of squares that the terms explain beyond the intercept and any absorbed factors."""
        effects = self.solution.effects[int(self.design.terms.intercept) :]
        return float(effects @ effects)

    def build_linear_predictor(
        self, covariance: Covariance | None, original_scale: bool = False, check_estimability: bool = True
    ) -> LinearPredictor:
        has_jacobian = covariance is not None
        key = "linear predictor", has_jacobian, check_estimability
        predictor = self.get_or_build(key, lambda: self._assemble_linear_predictor(has_jacobian, check_estimability))
        return predictor if covariance is None else replace(predictor, covariance=covariance)

    def _assemble_linear_predictor(self, has_jacobian: bool, checks_estimability: bool) -> LinearPredictor:
        solution = self.solution
        null_space = solution.null if checks_estimability else solution.null[:, :0]
        tolerance = (self.r_factor.noise @ np.abs(null_space)) * (_ESTIMABILITY_MULTIPLE / self.counts.weight**0.5)
        scaled_null_space = null_space / np.where(tolerance > 0, tolerance, _ZERO_COLUMN_TOLERANCE)
        leading = np.column_stack([solution.working, scaled_null_space])
        if self.design.absorbed:
            return self._assemble_absorbed_predictor(leading, has_jacobian, checks_estimability)
        if not has_jacobian:
            return LinearPredictor(self.basis, DesignProduct(self.basis, leading), leading, null_space.shape[1])
        matrix = np.column_stack([leading, solution.working_root])
        return LinearPredictor(self.basis, self.build_orthonormal_product(leading), matrix, null_space.shape[1])

    def _assemble_absorbed_predictor(
        self, leading: Floats, has_jacobian: bool, checks_estimability: bool
    ) -> LinearPredictor:
        """Absorbed levels add to the value, and add one aliasing row and one Jacobian row for each level contrast."""
        absorbed, contrasts = self.r_factor.absorbed, self.level_contrasts
        assert absorbed is not None and contrasts is not None
        checks_levels = checks_estimability and bool(absorbed.null.any())
        aliased_count = leading.shape[1] - 1 + int(checks_levels)
        matrix = np.pad(leading, ((0, 0), (0, int(checks_levels))))
        if has_jacobian:
            matrix = np.column_stack([matrix, self.solution.working_root, np.zeros(len(matrix))])
        levels = np.zeros((matrix.shape[1], len(absorbed.null)))
        levels[0] = absorbed.means[-1]
        if checks_levels:
            levels[aliased_count] = absorbed.null
        if has_jacobian:
            levels[-1 - len(contrasts.values) : -1], levels[-1] = contrasts.values, contrasts.marker
        return LinearPredictor(self.basis, DesignProduct(self.basis, matrix, levels), matrix, aliased_count)

    def build_weight_evaluator(self) -> Callable[[ModelFrame], Floats | None]:
        """Return a function from a frame of fitted rows to its working weights."""
        if self.response_model.has_additive_errors:
            return lambda frame: frame.weights
        compute_working = self.build_working_evaluator()
        return lambda frame: compute_working(frame).weights

    def compute_extended_r_factor(self, columns: Callable[[ModelFrame], Floats], count: int) -> RFactor:
        """Return the R factor of the design followed by `columns(frame)`, of shape (count, rows), in one pass.

        The rows have the working weights, and any penalty is included.
        """
        compute_weights = self.build_weight_evaluator()
        return factorize_design(
            self.get_fitting_data(),
            self.basis,
            lambda frame: WorkingResponse(columns(frame), compute_weights(frame)),
            count,
        ).r_factor.add_penalty(self.penalty)

    def build_level_projection(self) -> DummySystem:
        """Return the projection onto the absorbed factors' dummies under the working weights, in one pass."""
        return tabulate_dummies(self.get_fitting_data(), self.build_weight_evaluator())

    def build_score_evaluator(self, leverage: bool = True) -> ScoreEvaluator:
        solution, statistics = self.solution, self.statistics
        column_norms = self.r_factor.column_norms[1][: len(solution.is_estimable)]
        condition_number = float((column_norms @ np.abs(solution.working_root)).max(initial=0))
        tolerance = _MIN_LEVERAGE_TOLERANCE + 16 * _EPSILON * condition_number
        rank = self.counts.positive - statistics.residual_df  # includes a glm's infinite coefficients
        evaluator = ScoreEvaluator(
            self.build_orthonormal_product(),
            self.build_working_evaluator(),
            statistics.sigma,
            statistics.residual_df,
            rank,
            tolerance,
        )
        if not self.design.absorbed:
            return evaluator
        levels = self.build_level_projection() if leverage else None
        if levels is not None and not levels.dummies.has_leverages:
            raise TransregError(
                f"leverages would cost too much with {levels.dummies.width:,} absorbed levels besides the largest "
                'factor\'s. For robust errors, use vcov="HC1" or cluster=.'
            )
        rank = self.mean_rank if levels is None else solution.rank + levels.dummies.rank
        return replace(
            evaluator, rank=rank, tolerance=tolerance + _ABSORBED_LEVERAGE_TOLERANCE, level_projection=levels
        )


def as_r_factor_model(model: FittedModel) -> RFactorModel:
    """Return `model`, or raise `TransregError` if it has no R factor for auxiliary regressions."""
    if not isinstance(model, RFactorModel):
        raise TransregError(f"this operation does not apply to a model from {model.function_name}().")
    return model
