import numpy as np

from transreg.columns import Factor, Text
from transreg.passes.hashing import HASH_MODULUS, compute_digest, hash_rows


def test_hash_matches_splitmix64_reference():
    """The first two outputs for the seed 0, from Vigna's reference implementation."""
    states = np.array([0, 0x9E3779B97F4A7C15], np.uint64)
    assert hash_rows([states]).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_equal_values_hash_alike_in_any_storage():
    text, factor = Text(np.array([0, 1, -1]), ("a", "b")), Factor(np.array([2, 0, -1]), ("b", "c", "a"))
    first, second = np.array([0.0, 1.5, np.nan]), np.array([-0.0, 1.5, -np.nan])
    assert hash_rows([text, first]).tolist() == hash_rows([factor, second]).tolist()


def test_digest_is_additive_and_depends_on_row_pairing():
    x, z = np.random.default_rng(0).normal(size=(2, 50))
    assert (
        compute_digest([x, z]) == (compute_digest([x[20:], z[20:]]) + compute_digest([x[:20], z[:20]])) % HASH_MODULUS
    )
    assert len({compute_digest([x, z]), compute_digest([z, x]), compute_digest([x[::-1], z])}) == 3
