import math
import tracemalloc

import numpy as np
import pytest

from transreg import TransregError
from transreg.passes import quantiles as module
from transreg.passes.quantiles import compute_order_statistics, quantiles
from transreg.passes.scheduler import run_passes
from transreg.passes.threads import merge_in_tree

MAX_FLOAT = np.finfo(float).max

SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "sorted": lambda rng, n: np.sort(rng.exponential(size=n)),
    "reversed": lambda rng, n: -np.arange(float(n)),
    "constant": lambda rng, n: np.full(n, 2.5),
    "three values": lambda rng, n: rng.integers(3, size=n).astype(float),
    "sorted ties": lambda rng, n: np.sort(rng.integers(40, size=n)).astype(float),
    "mostly zero": lambda rng, n: np.where(rng.random(n) < 0.7, 0.0, rng.normal(size=n)),
    "periodic": lambda rng, n: np.arange(n) % 64.0,
    "adjacent floats": lambda rng, n: 1 + rng.integers(50, size=n) * np.finfo(float).eps,
    "extreme": lambda rng, n: rng.choice([-MAX_FLOAT, -1, -5e-324, -0.0, 0.0, 5e-324, 1, MAX_FLOAT], n),
    "not finite": lambda rng, n: np.where(rng.random(n) < 0.4, rng.choice([np.nan, np.inf, -np.inf], n), rng.random(n)),
}


def run_learner(learner, blocks):
    """Return the result of `learner` and its pass count. `blocks()` yields the arrays."""
    passes = []

    def run_pass(summarise, merge):
        passes.append(None)
        return merge_in_tree(map(summarise, blocks()), merge)

    return run_passes(learner, run_pass, lambda _, block: block), len(passes)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("first", "later"), [(1, 4), (4, 16), (32, 64), (64, 10**6)])
def test_order_statistics_are_exact_however_small_sketch(monkeypatch, shape, first, later):
    monkeypatch.setattr(module, "FIRST_SKETCH", first)
    monkeypatch.setattr(module, "LATER_SKETCH", later)
    rng = np.random.default_rng(later)
    for rank_count in (1, 3, 40):  # a few brackets are found by comparing, and many by sorting
        values = SHAPES[shape](rng, 600)
        blocks = np.split(values, np.sort(rng.integers(601, size=12)))  # uneven, and some perhaps empty
        ordered = np.sort(values[np.isfinite(values)])
        ranks = [0, len(ordered) - 1, *rng.integers(len(ordered), size=rank_count).tolist()]
        actual, _ = run_learner(compute_order_statistics(None, lambda _, ranks=ranks: ranks), blocks.__iter__)
        assert actual == (len(ordered), ordered[ranks].tolist())


def test_every_rank_is_exact_with_ties(monkeypatch):
    monkeypatch.setattr(module, "FIRST_SKETCH", 4)
    monkeypatch.setattr(module, "LATER_SKETCH", 16)
    values = np.random.default_rng(1).geometric(0.08, 200).astype(float)
    for rank, expected in enumerate(np.sort(values)):
        actual, _ = run_learner(
            compute_order_statistics(None, lambda _, rank=rank: [rank]), np.split(values, 8).__iter__
        )
        assert actual == (200, [expected])


def test_pass_count_is_bounded_with_small_sketches(monkeypatch):
    monkeypatch.setattr(module, "FIRST_SKETCH", 32)
    monkeypatch.setattr(module, "LATER_SKETCH", 64)
    values = np.random.default_rng(2).permutation(2**16 + 1).astype(float)
    actual, passes = run_learner(quantiles(None, [0.5]), np.array_split(values, 64).__iter__)
    assert actual == (2**15,)
    assert 4 <= passes <= 7


def test_quantiles_interpolate_as_r_does():
    # quantile(c(1, 2, 4, 8, 16), c(0, 0.1, 0.5, 0.8, 1))
    blocks = [np.array([8.0, np.nan, 1]), np.array([]), np.array([16.0, 2, 4])]
    actual, _ = run_learner(quantiles(None, [0, 0.1, 0.5, 0.8, 1]), blocks.__iter__)
    assert actual == pytest.approx((1, 1.4, 4, 9.6, 16), rel=1e-15)


def test_no_finite_values_give_nan():
    actual, passes = run_learner(quantiles(None, [0, 0.5]), [np.array([np.nan, np.inf]), np.array([])].__iter__)
    assert [math.isnan(value) for value in actual] == [True, True]
    assert passes == 1


@pytest.mark.parametrize("p", [-0.1, 1.5, math.nan])
def test_probability_out_of_range_is_rejected(p):
    with pytest.raises(TransregError, match="between 0 and 1"):
        run_learner(quantiles(None, [p]), [np.arange(5.0)].__iter__)


@pytest.mark.parametrize(("size", "count", "passes"), [(2**15, 1, 1), (2**10, 8, 1), (2**15, 32, 2)])
def test_pass_count_depends_on_row_count(size, count, passes):
    values, probabilities = np.random.default_rng(3).normal(size=size * count), np.linspace(0, 1, 7).tolist()
    actual, pass_count = run_learner(quantiles(None, probabilities), np.split(values, count).__iter__)
    assert actual == pytest.approx(np.quantile(values, probabilities), rel=1e-12, abs=1e-15)
    assert pass_count == passes


def test_memory_does_not_grow_with_number_of_knots(monkeypatch):
    monkeypatch.setattr(module, "LATER_SKETCH", 2**15)
    size, count = 2**15, 2**21

    def iter_blocks():  # an odd multiplier shuffles the numbers below a power of two
        return (np.arange(start, start + size) * 2654435761 % count * 1.0 for start in range(0, count, size))

    ranks = list(range(7, count, count // 1000))
    tracemalloc.start()
    actual, passes = run_learner(compute_order_statistics(None, lambda _: ranks), iter_blocks)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert actual == (count, ranks)
    assert peak < 8 * count / 3
    assert passes <= 5  # the first, three that each keep at most 1000 * 6 levels / 2**15 of the values, and the last
