"""Scores of held-out predictions, as summaries that merge across blocks in bounded memory."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from transreg.columns import Codes, Floats
from transreg.linalg.group_sums import sum_by_code, sum_sorted_groups
from transreg.passes.hashing import Hashes

MAX_SAMPLE_POINTS = 4000
_MAX_BINS = 2**16
_CALIBRATION_BINS = 10
_MIN_PROBABILITY = 1e-15  # so that one certain and wrong prediction gives a large log loss, and not an infinite one


class OutcomeHistogram(NamedTuple):
    """The weights of failures and successes by predicted probability, as `totals` of shape (2, bins).

    The ascending `keys` are the probabilities' bit patterns without the lowest `shift` bits. `shift` is 0, and so the
    histogram is exact, unless there are more than 65,536 distinct probabilities.
    """

    keys: Codes
    totals: Floats
    shift: int

    def compute_auc(self) -> float:
        """Return the probability that a success is ranked above a failure, with ties counted as one half."""
        failures, successes = self.totals
        pair_count = failures.sum() * successes.sum()
        return float(successes @ (failures.cumsum() - failures / 2) / pair_count) if pair_count else math.nan

    def compute_calibration(self) -> Floats:
        """Return the mean probability and the share of successes in each decile, with shape (2, deciles)."""
        probabilities, weights = (self.keys << self.shift).view(float), self.totals.sum(axis=0)
        deciles = (_CALIBRATION_BINS * (weights.cumsum() - weights / 2) / weights.sum()).astype(np.intp)
        sums = sum_by_code(deciles, np.array([weights * probabilities, self.totals[1], weights]), _CALIBRATION_BINS + 1)
        return sums[:2, sums[2] > 0] / sums[2, sums[2] > 0]  # type: ignore[no-any-return]


class ScoreSums(NamedTuple):
    """Sums over the scored rows for one model. `histogram` is None unless the response is binary."""

    row_count: int
    observed_mean: float
    observed_squares: float  # about `observed_mean`
    totals: Floats  # squared error, absolute error, covered rows, width; then weight, log loss and Brier score
    histogram: OutcomeHistogram | None
    sample_keys: Hashes
    sample: Floats  # (2, points): the predicted and observed values of the rows with the lowest `sample_keys`

    def compute_scores(self) -> dict[str, float]:
        """Return the columns of `validate`."""
        squared_error, absolute_error, coverage, width = self.totals[:4] / self.row_count
        r_squared = 1 - self.totals[0] / self.observed_squares if self.observed_squares else math.nan
        scores = {"rows": self.row_count, "rmse": math.sqrt(squared_error), "mae": absolute_error}
        scores |= {"r_squared": r_squared, "coverage": coverage, "width": width}
        if self.histogram is not None:
            log_loss, brier = self.totals[5:] / self.totals[4]
            scores |= {"log_loss": log_loss, "brier": brier, "auc": self.histogram.compute_auc()}
        return scores


def summarise_predictions(observed: Floats, predicted: Floats, keys: Hashes, trials: Floats | None) -> ScoreSums:
    """Return the sums for `predicted`, of shape (3, rows): the mean and the interval's limits, which may be NaN.

    `keys` are random numbers that select the plotted rows. `trials` is None unless the response may be binary.
    """
    mean, lower, upper = predicted
    errors, widths, totals, histogram = observed - mean, upper - lower, np.zeros(7), None
    covered = math.nan if np.isnan(widths).any() else np.count_nonzero((lower <= observed) & (observed <= upper))
    totals[:4] = errors @ errors, np.abs(errors).sum(), covered, widths.sum()
    if trials is not None:
        probability = mean.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        outcomes = np.array([1 - observed, observed]) * trials
        log_loss = -special.xlog1py(outcomes[0], -probability) - special.xlogy(outcomes[1], probability)
        totals[4:] = trials.sum(), log_loss.sum(), outcomes[0] @ mean**2 + outcomes[1] @ (1 - mean) ** 2
        histogram = _build_histogram(probability.view(np.int64), outcomes, 0)
    centre = float(observed.mean()) if len(observed) else 0.0
    sample = _select_sample(keys, np.array([mean, observed]))
    return ScoreSums(len(observed), centre, float(np.square(observed - centre).sum()), totals, histogram, *sample)


def merge_score_sums(first: ScoreSums, second: ScoreSums) -> ScoreSums:
    """Return the sums over the rows of both, with the update of Chan, Golub and LeVeque (1983) for the squares."""
    row_count, difference = first.row_count + second.row_count, second.observed_mean - first.observed_mean
    second_share = second.row_count / max(row_count, 1)
    squares = first.observed_squares + second.observed_squares + difference**2 * first.row_count * second_share
    histogram = None
    if first.histogram is not None and second.histogram is not None:
        parts = first.histogram, second.histogram
        shift = max(part.shift for part in parts)
        keys = np.concatenate([part.keys >> (shift - part.shift) for part in parts])
        histogram = _build_histogram(keys, np.hstack([part.totals for part in parts]), shift)
    sample = _select_sample(np.append(first.sample_keys, second.sample_keys), np.hstack([first.sample, second.sample]))
    mean = first.observed_mean + difference * second_share
    return ScoreSums(row_count, mean, squares, first.totals + second.totals, histogram, *sample)


def _build_histogram(keys: Codes, totals: Floats, shift: int) -> OutcomeHistogram:
    """Return `totals` summed by `keys`, after dropping the fewest further bits that leave at most `_MAX_BINS` keys."""
    order = np.argsort(keys, kind="stable")
    keys, extra_shift = keys[order], 0
    differing_bits = keys[1:] ^ keys[:-1]
    if len(differing_bits) >= _MAX_BINS:
        extra_shift = int(np.partition(differing_bits, -_MAX_BINS)[-_MAX_BINS]).bit_length()
    starts = np.flatnonzero(np.diff(keys >> extra_shift, prepend=-1))
    sums = sum_sorted_groups(totals[:, order], starts) if len(keys) else totals
    return OutcomeHistogram(keys[starts] >> extra_shift, sums, shift + extra_shift)


def _select_sample(keys: Hashes, points: Floats) -> tuple[Hashes, Floats]:
    if len(keys) <= MAX_SAMPLE_POINTS:
        return keys, points
    lowest = np.sort(np.argpartition(keys, MAX_SAMPLE_POINTS)[:MAX_SAMPLE_POINTS])
    return keys[lowest], points[:, lowest]
