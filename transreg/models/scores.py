"""Row scores, leverages and deletion diagnostics.

All follow from two quantities for each row i: its weighted residual e_i, and its row q_i of the orthonormal basis of
the weighted columns. The score is q_i e_i and the leverage is h_i = |q_i|^2.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import DesignProduct
from transreg.solvers.fixed_effects.absorb import DummySystem


class WorkingResiduals(NamedTuple):
    """The working residuals and weights of a frame: those of the fit's final weighted least-squares problem."""

    values: Floats
    weights: Floats | None


class RowInfluence(NamedTuple):
    """The leverages `hat` and weighted residuals of some rows, with the fit's sigma, residual `df` and rank.

    A leverage within `tolerance` of 1 is set to 1, and that row's measures are NaN. A row of zero weight has zero
    leverage and residual. In a mixed model, `fixed_hat` is the part of `hat` that moves the fixed effects.
    """

    hat: Floats
    residual: Floats
    sigma: float
    df: float
    rank: float
    tolerance: float
    fixed_hat: Floats | None = None

    @property
    def one_minus_hat(self) -> Floats:
        """1 - h. A residual divided by it is the leave-one-out prediction error."""
        return np.where(self.hat < 1, 1 - self.hat, np.nan)

    @property
    def standardised(self) -> Floats:
        return self.residual / (self.sigma * np.sqrt(self.one_minus_hat))

    @property
    def deleted_sigma(self) -> Floats:
        """The residual standard error with each row deleted."""
        one_minus_hat, rss = self.one_minus_hat, self.df * self.sigma**2
        deleted_rss = rss - self.residual**2 / one_minus_hat
        deleted_rss[deleted_rss <= rss * self.tolerance / one_minus_hat] = 0  # the other rows fit perfectly
        # Deleting a row of leverage 1 also removes one coefficient, so sigma does not change.
        return np.where(self.hat < 1, np.sqrt(deleted_rss / (self.df - 1)) if self.df > 1 else np.nan, self.sigma)

    @property
    def studentised(self) -> Floats:
        return self.residual / (self.deleted_sigma * np.sqrt(self.one_minus_hat))  # type: ignore[no-any-return]

    @property
    def cooks_distance(self) -> Floats:
        hat = self.hat if self.fixed_hat is None else self.fixed_hat
        return self.standardised**2 * hat / (self.one_minus_hat * self.rank)

    @property
    def dffits(self) -> Floats:
        return self.studentised * np.sqrt(self.hat / self.one_minus_hat)


@dataclass(frozen=True, eq=False)
class ScoreEvaluator:
    """Evaluates the scores and leverages of fitted rows. It holds no data, so a pass may carry it.

    `orthonormal` gives the unweighted q_i. It is separate from the prediction Jacobian, as instruments require.
    """

    orthonormal: DesignProduct
    compute_working: Callable[[ModelFrame], WorkingResiduals]
    sigma: float
    df: float
    rank: float
    tolerance: float
    level_projection: DummySystem | None = None  # gives the absorbed factors' contribution to each leverage
    compute_latent_leverages: Callable[[ModelFrame, slice], Floats] | None = None  # that of random effects, unweighted

    def iter_scores(self, frame: ModelFrame) -> Iterator[tuple[slice, Floats, RowInfluence]]:
        """Yield each chunk of rows, its q_i as a writable array of shape (columns, rows), and its `RowInfluence`."""
        residuals, weights = self.compute_working(frame)
        root_weights = None if weights is None else np.sqrt(weights)
        residuals = residuals if root_weights is None else residuals * root_weights
        for rows, q in self.orthonormal.iter_chunks(frame):
            if root_weights is not None:
                q *= root_weights[rows]
            hat, residual = np.einsum("ij,ij->j", q, q), residuals[rows]
            if (levels := self.level_projection) is not None:
                column_q, level_leverage = (
                    q[: int(self.rank) - levels.dummies.rank],
                    levels.compute_leverages(frame, rows),
                )
                hat = np.einsum("ij,ij->j", column_q, column_q) + (
                    level_leverage if weights is None else level_leverage * weights[rows]
                )
            fixed_hat = None
            if self.compute_latent_leverages is not None:
                latent = self.compute_latent_leverages(frame, rows)
                fixed_hat, hat = hat, hat + (latent if weights is None else latent * weights[rows])
            if (leverage_one := hat > 1 - self.tolerance).any():
                hat[leverage_one], residual[leverage_one] = 1, 0
            yield rows, q, RowInfluence(hat, residual, self.sigma, self.df, self.rank, self.tolerance, fixed_hat)

    def __call__(self, frame: ModelFrame) -> RowInfluence:
        """Return the `RowInfluence` of all rows of `frame`."""
        chunks = [influence for _, _, influence in self.iter_scores(frame)]
        hat, residual = np.concatenate([(chunk.hat, chunk.residual) for chunk in chunks], axis=1)
        fixed_hats = [chunk.fixed_hat for chunk in chunks if chunk.fixed_hat is not None]
        return chunks[0]._replace(
            hat=hat, residual=residual, fixed_hat=np.concatenate(fixed_hats) if fixed_hats else None
        )
