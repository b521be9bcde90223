"""The hash that finds writes through read views. On a GPU these test the kernel itself."""

import numpy as np
import pytest

from custrata import _native

LOW = np.uint64(0xFFFFFFFF)


def philox(x, y, z, w, key0, key1):
    for _ in range(7):
        first, second = x * np.uint64(0xD2511F53), z * np.uint64(0xCD9E8D57)
        x, y, z, w = (second >> 32) ^ y ^ key0, second & LOW, (first >> 32) ^ w ^ key1, first & LOW
        key0, key1 = (key0 + 0x9E3779B9) & LOW, (key1 + 0xBB67AE85) & LOW
    return x, y, z, w


def expected_hash(values):
    words = np.pad(values, (0, -len(values) % 16)).view("u4").astype("u8").reshape(-1, 4)
    index = np.arange(len(words), dtype="u8")
    x, y, z, w = philox(*words.T, index & LOW, index >> 32)
    return [int((y << 32 | x).sum()), int((w << 32 | z).sum())]


def hash_of(gpu, values):
    return tuple(_native._hash(gpu.array(values), 0, values.nbytes))


def test_the_hash_matches_numpy_at_any_length_and_alignment(gpu, driver):
    # On a GPU, enough for every thread to go round the kernel's loop more than once.
    most = (50 << 20 if driver == "cuda" else 100_000) + 5
    values = np.random.default_rng(0).integers(256, size=most + 16, dtype="u1")
    buffer = gpu.array(values)
    for length in [0, 1, 15, 16, 17, 4096, 16384, 16385, 70_001, most]:
        for start in [0, 1, 8, 16] if length < most else [0, 3]:
            found = _native._hash(buffer, start, start + length)
            assert found == expected_hash(values[start : start + length])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_every_swap_and_sign_change_changes_the_hash(gpu, dtype):
    values = np.arange(1, 257).astype(dtype)
    variants = [values, -values, values[::-1], np.roll(values, 8), np.roll(values, 128)]
    for distance in [1, 2, 4, 8, 16, 128]:
        for first in [0, 3]:
            pair, swapped, negated, moved = [first, first + distance], *np.tile(values, (3, 1))
            swapped[pair] = values[pair[::-1]]
            negated[pair] *= -1
            # The sum of the bits as integers stays the same.
            moved.view(f"i{values.itemsize}")[pair] += [3, -3]
            variants += [swapped, negated, moved]
    hashes = np.array([hash_of(gpu, variant) for variant in variants], "u8")
    assert all(len(set(half)) == len(variants) for half in hashes.T)


def test_every_bit_counts(gpu):
    flipped = np.packbits(np.eye(8 * 35, dtype="u1"), axis=1)
    hashes = {hash_of(gpu, values) for values in [np.zeros(35, "u1"), *flipped]}
    assert len(hashes) == 1 + 8 * 35
