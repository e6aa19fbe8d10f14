"""The R factor of [X y], and the least-squares solution computed from it.

The factor is stored for working columns W, which span the same nested spaces as X but are better conditioned: each is
its column of X minus a combination of earlier ones, such as its approximate mean. `Centring` converts between them.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Codes, Floats, Mask
from transreg.linalg.householder import compute_r_factor
from transreg.linalg.rank import RankReduction, back_substitute, reduce_rank

# Relative errors: of a stored value (which may have been written with 15 digits), and of a computed working column.
_STORED_RTOL, _COMPUTED_RTOL = 1e-14, 1e-12
# The same errors for detecting a perfect fit. They are tighter, because a false positive discards residuals.
_PERFECT_STORED_RTOL, _PERFECT_COMPUTED_RTOL = 4e-16, 1e-14
_PERFECT_ABSORBED_DIVISOR = 30  # tightens the error bound of absorbed factors for the same purpose


class Centring(NamedTuple):
    """The change of basis [X y] = [W w] U. In `rows`, U = I + `forward` and U^-1 = I + `backward`; elsewhere U = I."""

    rows: Codes
    forward: Floats
    backward: Floats


class AbsorbedProjection(NamedTuple):
    """The projection of each column on the absorbed factors' dummies, which was subtracted before factorisation.

    An array by level has one entry for the average over the rows, and then each factor's levels. A row's value is the
    sum over its levels. A row is estimable if that sum of `null` is within 1 of zero.
    """

    means: Floats  # (columns, levels): the coefficients of the dummies
    noise: Floats  # (columns,): a bound on the norm of the error left by demeaning
    weights: Floats
    null: Floats
    rank: int  # the number of non-redundant levels
    rank_is_exact: bool  # if false, `rank` is an upper bound
    explained: float  # the sum of squares of the first response's means, about their average
    average: Floats | None = None  # (2, levels): the average level's contrast, if not weighted by `weights`

    def select_columns(self, columns: Codes) -> AbsorbedProjection:
        return self._replace(means=self.means[columns], noise=self.noise[columns])


@dataclass(frozen=True, eq=False)
class RFactor:
    """The upper triangular factor `r` of `row_count` rows, with `width` predictor columns followed by the responses."""

    r: Floats
    width: int
    row_count: int
    centring: Centring
    grouped: Any = None  # the cell summary that `r` was expanded from, if any
    absorbed: AbsorbedProjection | None = None

    @property
    def absorbed_rank(self) -> int:
        return 0 if self.absorbed is None else self.absorbed.rank

    @property
    def max_rank(self) -> int:
        """The maximum number of estimable predictors: the rows minus the absorbed rank."""
        return max(self.row_count - self.absorbed_rank, 0)

    @property
    def absorbed_norm(self) -> float:
        """The norm of the first response's projection on the absorbed factors."""
        if self.absorbed is None:
            return 0.0
        return math.sqrt(self.absorbed.explained + self.absorbed.weights[0] * self.absorbed.means[self.width, 0] ** 2)

    @property
    def absorbed_noise(self) -> Floats | float:
        return 0.0 if self.absorbed is None else self.absorbed.noise

    @cached_property
    def raw(self) -> Floats:
        """The R factor of the uncentred [X y]. A column in the span of the absorbed factors is exactly zero."""
        r = self.r
        if self.absorbed is not None:
            r = r.copy()
            r[:, np.flatnonzero(compute_column_norms(r[:, : self.width]) <= self.noise)] = 0
        return r + r[:, self.centring.rows] @ self.centring.forward  # type: ignore[no-any-return]

    @cached_property
    def column_norms(self) -> tuple[Floats, Floats]:
        """Approximate norms of the stored (unshifted) columns, and the norms of the working columns."""
        working = compute_column_norms(self.r)
        shifts = np.abs(self.centring.forward[0]) if len(self.centring.rows) else np.zeros(len(working))
        shifts[self.centring.rows[1:]] = 0  # raw powers are computed from the shifted x, so they have no shift
        return working + working[0] * shifts, working

    @cached_property
    def noise(self) -> Floats:
        """A bound on the norm of each predictor's rounding error, shape (width,)."""
        stored, working = self.column_norms
        return (_STORED_RTOL * stored + _COMPUTED_RTOL * working + self.absorbed_noise)[: self.width]

    def append_level_effects(self, working: Floats, response: int = 0) -> Floats:
        """Return the coefficients `working` followed by the least-squares absorbed effects for column `response`.

        This is the layout that `build_parameter_product` expects.
        """
        if self.absorbed is None:
            return working
        means = self.absorbed.means
        return np.append(working, means[self.width + response] - working @ means[: self.width])

    def add_penalty(self, penalty: Floats | None) -> RFactor:
        """Return the factor for the sum of squares plus sum(`penalty` * coefficients^2): one more row per entry."""
        if penalty is None or not penalty.any():
            return self
        rows = np.sqrt(penalty)[:, None] * np.eye(self.width, len(self.r))
        r = compute_r_factor(np.vstack([self.r, rows[penalty > 0]]))
        return RFactor(r, self.width, self.row_count + int(np.count_nonzero(penalty)), self.centring)

    def select_columns(self, columns: Codes) -> RFactor:
        """Return the factor of the predictors `columns`, in that order, and the responses. It needs no data pass."""
        selected = np.append(columns, np.arange(self.width, len(self.r)))
        position = np.full(len(self.r), len(self.r))
        position[selected] = np.arange(len(selected))
        rows, forward, backward = self.centring
        absorbed = None if self.absorbed is None else self.absorbed.select_columns(selected)
        if not ((forward[:, selected] != 0) & (position[rows, None] > position[selected])).any():
            used = position[rows] < len(selected)  # each working column still follows its centring columns
            centring = Centring(position[rows[used]], forward[np.ix_(used, selected)], backward[np.ix_(used, selected)])
            return RFactor(
                compute_r_factor(self.r[:, selected]), len(columns), self.row_count, centring, None, absorbed
            )
        if self.absorbed is not None and absorbed is not None:
            change = forward[:, selected].T
            means, noise = change @ self.absorbed.means[rows], np.abs(change) @ self.absorbed.noise[rows]
            absorbed = absorbed._replace(means=absorbed.means + means, noise=absorbed.noise + noise)
        r = compute_r_factor(self.raw[:, selected])
        return RFactor(r, len(columns), self.row_count, create_identity_centring(len(selected)), None, absorbed)


@dataclass(frozen=True, eq=False)
class LeastSquaresSolution:
    """A least-squares solution. Aliased predictors have NaN in `coefficients` and zero rows in the other arrays."""

    is_estimable: Mask
    coefficients: Floats
    root: Floats  # (predictors, rank): root @ root.T is the inverse of X'X
    working: Floats  # the coefficients of W
    working_root: Floats  # W @ working_root has orthonormal columns
    null: Floats  # (predictors, aliased): W @ null is zero on the fitted rows
    effects: Floats  # (rank,): Q'y, the sequential effect of each estimable column
    rss: float
    is_perfect: bool  # the residuals are rounding error, so `rss` is zero

    @property
    def rank(self) -> int:
        return len(self.effects)


def create_identity_centring(column_count: int) -> Centring:
    return Centring(np.zeros(0, np.intp), np.zeros((0, column_count)), np.zeros((0, column_count)))


def compute_column_norms(matrix: Floats) -> Floats:
    """Return the Euclidean norm of each column of `matrix`, without overflow or underflow."""
    return np.hypot.reduce(matrix, axis=0, initial=0.0)  # type: ignore[return-value]


class WorkingSolution(NamedTuple):
    """The coefficients of the working columns, which are zero where aliased, and the `reduction` that gave them."""

    coefficients: Floats
    reduction: RankReduction


@np.errstate(all="ignore")
def solve_working_columns(r_factor: RFactor) -> WorkingSolution:
    """Return the part of the least-squares solution for the first response that each step of an iteration needs."""
    width = r_factor.width
    is_estimable, r, inverse = reduction = reduce_rank(r_factor.r, r_factor.noise, r_factor.max_rank)
    if (rank := len(inverse)) == width:
        return WorkingSolution(back_substitute(r[:width, :width], r[:width, width]), reduction)
    working = np.zeros(width)
    working[is_estimable] = back_substitute(r[:rank, :width][:, is_estimable], r[:rank, width])
    return WorkingSolution(working, reduction)


@np.errstate(all="ignore")
def solve_r_factor(r_factor: RFactor, working_solution: WorkingSolution | None = None) -> LeastSquaresSolution:
    """Return the least-squares solution for the first response of `r_factor`, reusing any `working_solution`."""
    width, max_rank = r_factor.width, r_factor.max_rank
    working, (is_estimable, r, inverse) = working_solution or solve_working_columns(r_factor)
    rank = len(inverse)
    effects, working_root, null = r[:rank, width].copy(), inverse, np.zeros((width, width - rank))
    if rank < width:
        working_root = np.zeros((width, rank))
        working_root[is_estimable] = inverse
        null[is_estimable] = -back_substitute(r[:rank, :width][:, is_estimable], r[:rank, :width][:, ~is_estimable])
        null[~is_estimable] = np.eye(width - rank)

    centring = r_factor.centring
    coefficients, root = to_raw_coefficients(centring, working), to_raw_coefficients(centring, working_root)
    coefficients[centring.rows] -= centring.backward[:, width]
    if rank < width and not is_estimable[centring.rows].all():  # redistribute the coefficient of an aliased raw power
        aliases = to_raw_coefficients(centring, null)
        coefficients -= aliases @ back_substitute(aliases[~is_estimable], coefficients[~is_estimable])
        root -= aliases @ back_substitute(aliases[~is_estimable], root[~is_estimable])

    stored, computed = r_factor.column_norms
    rounding = (
        _PERFECT_STORED_RTOL * stored
        + _PERFECT_COMPUTED_RTOL * computed
        + r_factor.absorbed_noise / _PERFECT_ABSORBED_DIVISOR
    )
    tolerance = rounding[width] + rounding[:width] @ np.abs(working)
    residual_norm = abs(r[rank, width])
    is_perfect = bool(residual_norm <= tolerance or rank == max_rank)
    if is_perfect and rank < max_rank:
        effects[np.abs(effects) <= tolerance] = 0
        coefficients[np.abs(coefficients) <= tolerance * compute_column_norms(root.T)] = 0
    if rank < width:
        coefficients[~is_estimable] = np.nan
    rss = 0.0 if is_perfect else float(residual_norm**2)
    return LeastSquaresSolution(is_estimable, coefficients, root, working, working_root, null, effects, rss, is_perfect)


def to_raw_coefficients(centring: Centring, coefficients: Floats) -> Floats:
    """Return the coefficients of X that correspond to `coefficients` of W."""
    raw = coefficients.copy()
    raw[centring.rows] += centring.backward[:, : len(raw)] @ coefficients
    return raw
