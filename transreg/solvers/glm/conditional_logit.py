"""The logistic likelihood conditional on each level's number of successes (Chamberlain 1980).

It does not depend on the level's effect, so its maximum is consistent however few trials each level has. A level with
k successes has probability prod(u_t for its successes) / e_k(u), where u_t = exp(eta_t) and e_k is the elementary
symmetric polynomial of degree k.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from transreg.columns import Codes, Floats

_MAX_ETA = 60  # a product of eight such odds, one of them forced, stays within float64
_FORCED_ODDS = 1e40  # multiplies the odds of a trial to condition on its success
_BATCH_LEVELS = 2**12  # keeps the polynomials of one batch in cache


class LevelBatch(NamedTuple):
    """Levels with equal numbers of trials. `eta` and `y` have shape (trials, levels), `columns` one more axis."""

    columns: Floats
    eta: Floats
    y: Floats


def iter_level_batches(codes: Codes, trials: Codes, y: Floats, eta: Floats, columns: Floats) -> Iterator[LevelBatch]:
    """Yield the rows by level, with each split into its `trials` binary outcomes. `columns` has shape (p, rows)."""
    rows = np.repeat(np.arange(len(codes)), trials)
    is_success = np.arange(len(rows)) - (np.cumsum(trials) - trials)[rows] < np.rint(y * trials)[rows]
    sizes = np.bincount(codes[rows])[codes[rows]]
    order = np.lexsort((codes[rows], sizes))
    for size in np.unique(sizes).tolist():
        indices = order[sizes[order] == size].reshape(-1, size).T
        for start in range(0, indices.shape[1], _BATCH_LEVELS):
            batch = indices[:, start : start + _BATCH_LEVELS]
            yield LevelBatch(columns[:, rows[batch]], eta[rows[batch]], is_success[batch].astype(float))


def evaluate_conditional_likelihood(batch: LevelBatch, change: Floats) -> tuple[float, Floats, Floats]:
    """Return the log-likelihood, its gradient and an approximate information after a `change` in the coefficients.

    The information is Hajek's (1964) for rejective sampling, which is exact for two trials.
    """
    eta = _compute_eta(batch, change)
    probabilities, normaliser = _compute_probabilities(np.exp(eta), batch.y)
    variances, trial_count = probabilities * (1 - probabilities), len(eta)
    means = np.einsum("ptg,tg->pg", batch.columns, variances) / np.maximum(variances.sum(axis=0), 1e-300)
    centred = (batch.columns - means[:, None]).reshape(len(change), -1)
    information = (centred * variances.ravel()) @ centred.T * (trial_count / max(trial_count - 1, 1))
    log_likelihood = float((batch.y * eta).sum() - np.log(normaliser).sum())
    return log_likelihood, centred @ (batch.y - probabilities).ravel(), information


def compute_conditional_information(batch: LevelBatch, change: Floats) -> Floats:
    """Return the exact information, from Cov(y_s, y_t) = P(y_t = 1) (P(y_s = 1 | y_t = 1) - P(y_s = 1))."""
    odds = np.exp(_compute_eta(batch, change))
    probabilities, information = _compute_probabilities(odds, batch.y)[0], np.zeros((len(change), len(change)))
    for trial in range(len(odds)):
        forced = odds.copy()
        forced[trial] *= _FORCED_ODDS
        covariances = probabilities[trial] * (_compute_probabilities(forced, batch.y)[0] - probabilities)
        information += batch.columns[:, trial] @ np.einsum("ptg,tg->gp", batch.columns, covariances)
    return (information + information.T) / 2


def _compute_eta(batch: LevelBatch, change: Floats) -> Floats:
    return np.clip(batch.eta + np.tensordot(change, batch.columns, 1), -_MAX_ETA, _MAX_ETA)


def _compute_probabilities(odds: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return P(y_t = 1 | k) and e_k(`odds`) for each level's k successes, by a forward and a backward recursion."""
    trial_count, level_count = odds.shape
    forward = np.zeros((trial_count, trial_count + 1, level_count))  # [t, j] is e_j of the trials before t
    forward[0, 0] = 1
    for t in range(1, trial_count):
        forward[t, :t] = forward[t - 1, :t]
        forward[t, 1 : t + 1] += odds[t - 1] * forward[t - 1, :t]
    backward = (np.arange(trial_count + 1)[:, None] == y.sum(axis=0)) * 1.0  # [j] is e_(k - j) of the later trials
    totals = np.empty_like(odds)
    for t in reversed(range(trial_count)):
        successes = odds[t] * backward[1 : t + 2]
        totals[t] = np.einsum("jg,jg->g", forward[t, : t + 1], successes)
        backward[: t + 1] += successes
    return totals / backward[0], backward[0]
