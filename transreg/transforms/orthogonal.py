"""The three-term recurrence of the polynomials orthonormal over a column's values, learned in one pass.

Polynomials up to degree d depend on the values only through their first 2d + 1 moments. The Gauss quadrature rule with
d + 1 nodes has the same moments and, unlike raw moments, is well conditioned. So a block is summarised by its rule,
and two blocks are merged by pooling their nodes. A recurrence converts to a rule by Golub and Welsch (1969), and a
rule to a recurrence by the Lanczos iteration.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.linalg.group_sums import sum_by_code
from transreg.transforms.aggregates import drop_missing_values

# Lanczos reorthogonalises after this step, or when cancellation leaves less than this fraction of the squared norm.
_MAX_SINGLE_PROJECTION_STEP = 2
_CANCELLATION_RATIO = 0.01


class QuadratureRule(NamedTuple):
    """`weights` at `centre + nodes`. As a block's summary, it holds the distinct values and their counts."""

    centre: float
    nodes: Floats
    weights: Floats


class Recurrence(NamedTuple):
    """With t = x - centre: beta[k] q[k + 1] = (t - alpha[k]) q[k] - beta[k - 1] q[k - 1]."""

    centre: float
    size: float
    alpha: list[float]
    beta: list[float]


@dataclass(frozen=True)
class QuadratureStatistic:
    """The `Recurrence` of a column up to `degree`, or its `QuadratureRule` if it has too few distinct values."""

    degree: int

    def summarise(self, values: Floats) -> QuadratureRule | Recurrence:
        x = drop_missing_values(values)
        # A short prefix nearly always has more than `degree` distinct values, which avoids a sort.
        if len(set(x[: 4 * self.degree + 16].tolist())) > self.degree:
            return compute_recurrence(0.0, x, None, self.degree)
        nodes, counts = np.unique(x, return_counts=True)
        return self._compress_nodes(nodes, counts.astype(float))

    def merge(
        self, first: QuadratureRule | Recurrence, second: QuadratureRule | Recurrence
    ) -> QuadratureRule | Recurrence:
        a, b = _to_quadrature_rule(first), _to_quadrature_rule(second)
        weights = np.concatenate([a.weights, b.weights])
        if isinstance(first, QuadratureRule) and isinstance(second, QuadratureRule):
            nodes, node_indices = np.unique(np.concatenate([a.nodes, b.nodes]), return_inverse=True)
            return self._compress_nodes(nodes, sum_by_code(node_indices, weights, len(nodes)))
        centre = first.centre if isinstance(first, Recurrence) else second.centre
        nodes = np.concatenate([a.nodes + (a.centre - centre), b.nodes + (b.centre - centre)])
        return compute_recurrence(centre, nodes, weights, self.degree)

    def _compress_nodes(self, nodes: Floats, counts: Floats) -> QuadratureRule | Recurrence:
        return (
            compute_recurrence(0.0, nodes, counts, self.degree)
            if len(nodes) > self.degree
            else QuadratureRule(0.0, nodes, counts)
        )


def compute_recurrence(origin: float, nodes: Floats, weights: Floats | None, degree: int) -> Recurrence:
    """Return the recurrence up to `degree` for `weights` (1 if None) at the points `origin + nodes`."""
    total_weight = float(len(nodes) if weights is None else weights.sum())
    centre = origin + float(nodes.sum() if weights is None else nodes @ weights) / total_weight
    start = 1 / math.sqrt(total_weight) if weights is None else np.sqrt(weights / total_weight)
    _, alpha, beta = run_lanczos(nodes - (centre - origin), start, degree)
    return Recurrence(centre, total_weight, alpha, beta)


def run_lanczos(t: Floats, start: Floats | float, degree: int) -> tuple[Floats, list[float], list[float]]:
    """Return (basis, alpha, beta) from the Lanczos iteration on diag(t), from the unit vector `start`.

    Row k of `basis`, of shape (degree + 1, len(t)), is `start` times the orthonormal polynomial of degree k in `t`.
    The iteration stops early if a norm is zero or overflows.
    """
    basis = np.empty((degree + 1, len(t)))
    basis[0] = start
    alpha: list[float] = []
    beta: list[float] = []
    for k in range(degree):
        previous, vector = basis[: k + 1], np.multiply(t, basis[k], out=basis[k + 1])
        projections = np.dot(previous, vector)  # unlike @, dot releases the GIL even when its result is small
        vector -= np.dot(projections, previous)
        squared_norm = float(vector.dot(vector))
        if k > _MAX_SINGLE_PROJECTION_STEP or squared_norm < _CANCELLATION_RATIO * float(projections @ projections):
            vector -= np.dot(np.dot(previous, vector), previous)
            squared_norm = float(vector.dot(vector))
        alpha.append(float(projections[k]))
        if not 0 < squared_norm < math.inf:
            return previous, alpha, beta
        beta.append(math.sqrt(squared_norm))
        vector *= 1 / beta[k]
    return basis, [*alpha, float(np.dot(t * basis[degree], basis[degree]))], beta


def _to_quadrature_rule(summary: QuadratureRule | Recurrence) -> QuadratureRule:
    if isinstance(summary, QuadratureRule):
        return summary
    nodes, vectors = np.linalg.eigh(np.nan_to_num(np.diag(summary.alpha) + np.diag(summary.beta, -1)))
    return QuadratureRule(summary.centre, nodes, summary.size * vectors[0] ** 2)
