"""Detection of separation: coefficients with no finite estimate.

The likelihood has no maximum if some direction d moves the linear predictor W d of some rows towards the limit where
their response lies (a probability of 0 or 1, a count of 0), and moves no other row (Albert and Anderson 1984). Scoring
then diverges along d, which identifies those rows. The other rows must not move, so d lies in their null space. The
last step, projected on that space, is the candidate, and a pass over all rows proves or refutes it. No row is reported
as separated only because its fitted value is extreme.
"""

import operator
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats, Mask
from transreg.linalg.r_factor import LeastSquaresSolution, RFactor, compute_column_norms, solve_r_factor
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import build_parameter_product
from transreg.solvers.glm.scoring import ETA_TOLERANCE, GlmLikelihood
from transreg.solvers.least_squares import WorkingResponse, factorize_design

_LIMIT_TOLERANCE = 1e-6  # a mean this near a limiting response makes the row a candidate
_MAX_ATTEMPTS = 4
_COEFFICIENT_RTOL = 1e-8  # relative to the largest scaled entry of a direction; a smaller entry is rounding error


class Separation(NamedTuple):
    """`directions`, shape (directions, parameters), fit `row_count` rows exactly, using `rank` parameters.

    `signs` has -1 or 1 for each infinite coefficient, and 0 for the others.
    """

    directions: Floats
    signs: Floats
    row_count: int
    rank: int


def find_separating_direction(
    rows: FittingData, likelihood: GlmLikelihood, coefficients: Floats, last_update: Floats
) -> Floats | None:
    """Return a verified direction of separation among the rows that still have weight, or None."""
    refuted: list[Floats] = []
    while len(refuted) < _MAX_ATTEMPTS and np.any(
        candidates := _build_candidates(rows, likelihood, coefficients, last_update, refuted)
    ):
        counts = _count_moved_rows(rows, likelihood, coefficients, candidates)
        for candidate, (moved_count, violation_count) in zip(candidates, counts, strict=True):
            if moved_count and not violation_count:
                return candidate
        refuted.append(candidates[0])
    return None


def _build_candidates(
    rows: FittingData, likelihood: GlmLikelihood, coefficients: Floats, last_update: Floats, refuted: list[Floats]
) -> list[Floats]:
    """Return `last_update` and `coefficients`, projected on the null space of the rows that are not separated.

    A row that violated one of the `refuted` candidates counts as not separated.
    """
    predictor, width = (
        likelihood.build_eta_evaluator(coefficients, last_update, *refuted),
        len(likelihood.basis.design.names),
    )
    levels = build_parameter_product(
        likelihood.basis, (np.array([last_update, coefficients]) * (np.arange(len(last_update)) >= width)).T
    )

    def weight_unseparated_rows(frame: ModelFrame) -> WorkingResponse:
        assert frame.response is not None
        eta, eta_change, *refuted_changes = predictor(frame)
        is_near_limit = np.abs(likelihood.link.inverse(eta) - frame.response) < _LIMIT_TOLERANCE
        is_suspect = likelihood.is_diverging(frame, eta_change) | (
            is_near_limit & (likelihood.get_limit_signs(frame.response) != 0)
        )
        for refuted_change in refuted_changes:
            is_suspect &= refuted_change * likelihood.get_limit_signs(frame.response) >= -ETA_TOLERANCE
        return WorkingResponse(levels(frame), (~is_suspect & _has_weight(frame, eta)).astype(float))

    r_factor = factorize_design(rows, likelihood.basis, weight_unseparated_rows, 2).r_factor
    solution = solve_r_factor(r_factor)
    candidates = [solution.null @ vector[:width][~solution.is_estimable] for vector in (last_update, coefficients)]
    if r_factor.absorbed is not None:  # add the absorbed effects that leave the other rows unchanged
        means = r_factor.absorbed.means
        candidates = [
            np.append(candidate, vector[width:] - fitted - candidate @ means[:width])
            for candidate, vector, fitted in zip(candidates, (last_update, coefficients), means[width:], strict=True)
        ]
    return candidates


def _count_moved_rows(
    rows: FittingData, likelihood: GlmLikelihood, coefficients: Floats, candidates: list[Floats]
) -> Floats:
    """Return shape (candidates, 2): how many rows each candidate moves, and how many of those away from their limit."""
    evaluate_eta = likelihood.build_eta_evaluator(coefficients, *candidates)

    def count_frame(frame: ModelFrame) -> Floats:
        assert frame.response is not None
        values = evaluate_eta(frame)
        is_moved = (np.abs(values[1:]) > ETA_TOLERANCE) & _has_weight(frame, values[0])
        is_violation = is_moved & (values[1:] * likelihood.get_limit_signs(frame.response) <= 0)
        return np.column_stack([is_moved.sum(axis=1), is_violation.sum(axis=1)])

    return rows.reduce(count_frame, operator.add)


def describe_separation(
    rows: FittingData, likelihood: GlmLikelihood, r_factor: RFactor, limiting: LeastSquaresSolution
) -> Separation | None:
    """Return the separation that `likelihood` found, or None. `limiting` is the solution without the separated rows.

    A coefficient is infinite if it is estimable from all rows but not from the unseparated rows alone.
    """
    if not likelihood.directions:
        return None
    predictor, directions = (
        likelihood.build_eta_evaluator(r_factor.append_level_effects(limiting.working)),
        np.array(likelihood.directions),
    )

    def build_unit_weights(frame: ModelFrame) -> WorkingResponse:
        has_weight = np.ones(frame.size) if frame.weights is None else np.sign(frame.weights)
        return WorkingResponse(np.zeros(frame.size), has_weight, float(has_weight @ np.isinf(predictor(frame)[0])))

    full_factor, _, separated_count = factorize_design(rows, likelihood.basis, build_unit_weights)
    is_estimable, norms = (
        solve_r_factor(full_factor).is_estimable,
        compute_column_norms(full_factor.raw[:, : full_factor.width])[:, None],
    )

    def to_raw_directions(working: Floats) -> Floats:
        raw = working.copy()
        raw[full_factor.centring.rows] += full_factor.centring.backward[:, : full_factor.width] @ working
        magnitudes = np.abs(raw) * norms
        return np.where(magnitudes > _COEFFICIENT_RTOL * magnitudes.max(axis=0, initial=0), raw, 0)

    undetermined = to_raw_directions(limiting.null[:, is_estimable[~limiting.is_estimable]]).any(axis=1)
    signs = np.ones(full_factor.width)
    for direction in to_raw_directions(directions.T[: full_factor.width]).T[::-1]:
        signs = np.where(direction != 0, np.sign(direction), signs)
    rank = int(is_estimable.sum()) + full_factor.absorbed_rank - limiting.rank - r_factor.absorbed_rank
    return Separation(directions, signs * (undetermined & is_estimable), int(separated_count), rank)


def _has_weight(frame: ModelFrame, eta: Floats) -> Mask:
    return np.isfinite(eta) if frame.weights is None else np.isfinite(eta) & (frame.weights > 0)
