"""One step of Fisher scoring: the weighted least-squares problem that approximates a GLM at given parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from transreg.columns import Floats, Mask
from transreg.linalg.r_factor import (
    LeastSquaresSolution,
    RFactor,
    WorkingSolution,
    solve_r_factor,
    solve_working_columns,
)
from transreg.matrix.centring import CentredDesign
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import build_parameter_product
from transreg.solvers.fixed_effects.absorb import DummySystem
from transreg.solvers.glm.families import Family
from transreg.solvers.glm.links import Link
from transreg.solvers.least_squares import RowCounts, WorkingResponse, factorize_design, project_columns

ETA_TOLERANCE = 1e-7  # a direction of separation changes the eta of an unseparated row by less than this
_MIN_DIVERGING_CHANGE = 0.01  # a separated row's eta changes by about 1 per step, and by more than this under any link
_MAX_TOTAL = 1e200  # a larger deviance or weight would overflow the factorisation, so the step is rejected

FrameSums = Callable[[ModelFrame], Floats]


@dataclass(frozen=True, eq=False)
class ScoringStep:
    """The result of one pass. `working` has the next coefficients; `diverging_count` rows appear to be separated."""

    r_factor: RFactor
    working: WorkingSolution
    counts: RowCounts
    deviance: float
    pearson: float
    diverging_count: int
    unit_squared_norm: float  # the squared norm of a unit change in eta, or 0 if the link's eta has units
    projection: DummySystem | None  # of any absorbed factors
    extra_sums: Floats  # see `GlmLikelihood.solve_working_problem`

    @cached_property
    def solution(self) -> LeastSquaresSolution:
        """The complete solution, which only the last step of a fit needs."""
        return solve_r_factor(self.r_factor, self.working)

    @property
    def parameters(self) -> Floats:
        """The next coefficients, followed by any absorbed levels."""
        return self.r_factor.append_level_effects(self.working.coefficients)

    def compute_cross_products(self, vectors: Floats) -> Floats:
        """Return sum(w * eta_a * eta_b) for each pair of parameter `vectors`: (R a)'(R b) plus the levels' part."""
        width, absorbed = self.r_factor.width, self.r_factor.absorbed
        projected = vectors[:, :width] @ self.r_factor.r[:, :width].T
        within: Floats = projected @ projected.T
        if absorbed is None or self.projection is None:
            return within
        levels = vectors[:, width:] + vectors[:, :width] @ absorbed.means[:width]
        return within + self.projection.compute_cross_products(levels)

    def compute_squared_norm(self, change: Floats) -> float:
        """Return sum(w * eta^2) for `change`. For a scoring step, this is the predicted decrease in deviance."""
        return abs(self.compute_cross_products(change[None]).item())


@dataclass(frozen=True, eq=False)
class GlmLikelihood:
    """A family and link on a design with a zero response shift, so that eta = W @ coefficients + offset.

    In every parameter vector, any absorbed effects follow the coefficients, as in `ScoringStep.parameters`.

    Each of `directions` is a vector d along which the likelihood increases monotonically. Rows where W @ d is not zero
    are separated: they are fitted exactly, with infinite eta, and have zero weight in the rest of the fit.

    With `fixed_coefficients`, each step keeps the coefficients at those values and moves only the absorbed effects.
    """

    basis: CentredDesign
    family: Family
    link: Link
    directions: tuple[Floats, ...] = ()
    fixed_coefficients: Floats | None = None

    def build_eta_evaluator(self, coefficients: Floats, *others: Floats) -> Callable[[ModelFrame], Floats]:
        """Return a function from a frame to shape (1 + len(others), n): eta, followed by W @ each of `others`."""
        product = build_parameter_product(self.basis, np.array([coefficients, *others, *self.directions]).T)
        count = 1 + len(others)

        def evaluate_frame(frame: ModelFrame) -> Floats:
            values = product(frame)
            if frame.offset is not None:
                values[0] += frame.offset
            if self.directions:
                values[0] += compute_eta_limits(values[count:])
            return values[:count]

        return evaluate_frame

    def get_limit_signs(self, y: Floats) -> Floats:
        """Return -1 or 1 where only an eta of minus or plus infinity fits `y` exactly, and 0 elsewhere."""
        low, high = self.link.limits
        return np.subtract(y == high, y == low, dtype=float)

    def compute_working_terms(self, frame: ModelFrame, eta: Floats) -> tuple[Floats, Floats, float]:
        """Return the working residuals (y - mu) / mu', the working weights w mu'^2 / V(mu), and the deviance.

        The deviance is infinite if a mean is out of range. Rows of zero weight may have any mean.
        """
        family, link, y, prior = self.family, self.link, frame.response, frame.weights
        assert y is not None
        if self.directions:
            prior = np.where(np.isinf(eta), 0.0, 1.0 if prior is None else prior)
        if prior is not None and not prior.all():
            eta = np.where(prior > 0, eta, link.forward(np.array([0.5])))
        mu = link.inverse(eta)
        (low, high), min_eta = family.mean_range, eta.min(initial=math.inf)
        is_valid = min_eta > link.min_eta and low <= mu.min(initial=high) and mu.max(initial=low) <= high
        mu = family.clip_mean(mu)
        derivative, deviances = link.mean_derivative(eta, mu), family.compute_unit_deviance(y, mu)
        weights = derivative * derivative / family.compute_variance(mu)
        deviance = float(deviances.sum() if prior is None else deviances @ prior) if is_valid else math.inf
        return (y - mu) / derivative, weights if prior is None else weights * prior, deviance

    def build_working_response(
        self, frame: ModelFrame, eta: Floats, eta_change: Floats | None = None
    ) -> WorkingResponse:
        """Return the working response eta - offset + residual, with the totals that a `ScoringStep` needs.

        `eta_change` is the change in eta from the previous step.
        """
        residuals, weights, deviance = self.compute_working_terms(frame, eta)
        pearson = float((weights * residuals) @ residuals)
        if not deviance + pearson + (weight := weights.sum()) < _MAX_TOTAL:
            return WorkingResponse(np.zeros(frame.size), np.zeros(frame.size), np.array([math.inf, 0, 0, 0]))
        response = eta + residuals if frame.offset is None else eta + residuals - frame.offset
        if self.directions:
            response[weights == 0] = 0
        diverging_count = (
            0 if eta_change is None else np.count_nonzero(self.is_diverging(frame, eta_change) & (weights > 0))
        )
        return WorkingResponse(response, weights, np.array([deviance, pearson, diverging_count, weight]))

    def is_diverging(self, frame: ModelFrame, eta_change: Floats) -> Mask:
        """Return a mask of the rows that `eta_change` moves towards an infinite eta."""
        assert frame.response is not None
        return self.get_limit_signs(frame.response) * eta_change > _MIN_DIVERGING_CHANGE

    def take_step(
        self,
        rows: FittingData,
        coefficients: Floats,
        last_update: Floats | None = None,
        sum_means: Callable[[ModelFrame, Floats], Floats] | None = None,
    ) -> ScoringStep | None:
        """Return the pass at `coefficients`, which `last_update` led to, or None if a mean is out of range.

        `sum_means` maps a frame and its means to the step's `extra_sums`.
        """
        extra_vectors = () if last_update is None or not self.link.has_limits else (last_update,)
        predictor = self.build_eta_evaluator(coefficients, *extra_vectors)

        def build_response(frame: ModelFrame) -> WorkingResponse:
            result = self.build_working_response(frame, *(etas := predictor(frame)))
            if sum_means is None:
                return result
            return result._replace(totals=np.append(result.totals, sum_means(frame, self.link.inverse(etas[0]))))

        return self.solve_working_problem(rows, build_response)

    def solve_working_problem(
        self,
        rows: FittingData,
        working: Callable[[ModelFrame], WorkingResponse],
        build_extra_sums: Callable[[DummySystem | None], FrameSums] | None = None,
    ) -> ScoringStep | None:
        """Return the least-squares pass for `working`, or None if its deviance is infinite.

        `build_extra_sums` takes the projection on any absorbed factors, and gives further sums for the same pass.
        """
        projection = None
        if self.basis.design.absorbed:
            working = _cache_for_second_pass(working) if rows.source.in_memory else working
            projection = project_columns(rows, self.basis, working)
        if build_extra_sums is not None:
            working = _append_totals(working, build_extra_sums(projection))
        r_factor, counts, totals = factorize_design(rows, self.basis, working, projection=projection)
        deviance, pearson, diverging_count, weight = np.asarray(totals)[:4].tolist()
        if math.isinf(deviance):
            return None
        if self.fixed_coefficients is not None:
            r_factor = _fix_solution(r_factor, self.fixed_coefficients, pearson)
        unit = weight if self.link.has_limits else 0.0
        return ScoringStep(
            r_factor,
            solve_working_columns(r_factor),
            counts,
            max(deviance, 0.0),
            pearson,
            int(diverging_count),
            unit,
            projection,
            np.asarray(totals)[4:],
        )


def _fix_solution(r_factor: RFactor, coefficients: Floats, rss: float) -> RFactor:
    """Return `r_factor` with a response whose least-squares solution is `coefficients`, with this `rss`."""
    r = r_factor.r.copy()
    r[:, -1] = r[:, :-1] @ coefficients
    r[-1, -1] = math.sqrt(rss)
    return replace(r_factor, r=r)


def _append_totals(
    working: Callable[[ModelFrame], WorkingResponse], compute_sums: FrameSums
) -> Callable[[ModelFrame], WorkingResponse]:
    def build_working_response(frame: ModelFrame) -> WorkingResponse:
        result = working(frame)
        return result._replace(totals=np.append(result.totals, compute_sums(frame)))

    return build_working_response


def _cache_for_second_pass(working: Callable[[ModelFrame], WorkingResponse]) -> Callable[[ModelFrame], WorkingResponse]:
    """Return `working` wrapped to cache each block's result from the first of two passes until the second."""
    cache: dict[int, WorkingResponse] = {}

    def get_working_response(frame: ModelFrame) -> WorkingResponse:
        if frame.block.start in cache:
            return cache.pop(frame.block.start)
        cache[frame.block.start] = result = working(frame)
        return result

    return get_working_response


def compute_eta_limits(eta_changes: Floats) -> Floats | float:
    """Return each row's limit of eta: infinite, signed by the first direction that changes it, or else 0.

    `eta_changes` has shape (directions, n).
    """
    limit: Floats | float = 0.0
    for eta_change in eta_changes[::-1]:
        limit = np.where(np.abs(eta_change) > ETA_TOLERANCE, np.copysign(np.inf, eta_change), limit)
    return limit
