"""Arrays that the storage packs by itself."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_same
from test_files import save_safetensors
from test_read_views import fill

BYTES = 256 << 10


def weights(dtype, seed=0):
    """Values that are packed only if their element type is known."""
    random, count = np.random.default_rng(seed), BYTES // np.dtype(dtype).itemsize
    if dtype == np.int64:
        return random.integers(-1000, 1000, count) + (1 << 60) // 3
    return random.normal(0, 0.02, count).astype(dtype)


@pytest.fixture
def gpu(make_runtime, tmp_path):
    return make_runtime(cache_dir=tmp_path / "cache", device_budget=4 * BYTES)


def uploaded_by(gpu, work):
    before = gpu.stats()["storage"]["uploaded_bytes"]
    work()
    return gpu.stats()["storage"]["uploaded_bytes"] - before


def pack(gpu, stored, uploads=3):
    def upload():
        stored.evict()
        stored.read().release()

    sizes = [uploaded_by(gpu, upload) for _ in range(uploads)]
    assert sizes[-1] < 0.72 * BYTES, sizes
    return stored


def from_key(gpu, array, folder):
    gpu.store(array).persist("source")
    return gpu.open("source")


def from_safetensors(gpu, array, folder):
    return gpu.open_safetensors(save_safetensors(folder / "a.safetensors", {"w": array}))["w"]


SOURCES = {
    "host": lambda gpu, array, _: gpu.store(array),
    "device": lambda gpu, array, _: gpu.store(gpu.array(array)),
    "loader": lambda gpu, array, _: gpu.lazy(array.shape, array.dtype, lambda: array),
    "key": from_key,
    "safetensors": from_safetensors,
}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.int64])
@pytest.mark.parametrize("source", SOURCES)
def test_the_third_upload_is_packed_and_the_values_stay(gpu, tmp_path, source, dtype):
    array = weights(dtype)
    stored = pack(gpu, SOURCES[source](gpu, array, tmp_path))
    assert_same(stored.read().numpy(), array)
    stored.evict()
    stored.persist("key")
    assert_same(gpu.open("key").numpy(), array)
    assert_same(stored.numpy(), array)


@pytest.mark.parametrize("uploads_before", [0, 1, 2])
def test_a_write_through_a_read_view_is_kept(gpu, library, uploads_before):
    stored = gpu.store(weights(np.int64))
    for _ in range(uploads_before):
        stored.read().release()
        stored.evict()
    fill(library, stored, 0xFF)
    assert_same(stored.numpy(), np.full(BYTES // 8, -1))
    assert_same(pack(gpu, stored, 5).read().numpy(), np.full(BYTES // 8, -1))


@pytest.mark.parametrize("lends", [False, True])
def test_a_loop_that_fits_only_when_packed_comes_to_upload_nothing(gpu, library, lends):
    arrays = [weights(np.int64, seed) for seed in range(6)]
    parts = [gpu.store(array) for array in arrays]

    def run():
        for stored in parts:
            fill(library, stored, None) if lends else stored.read().release()

    uploads = [uploaded_by(gpu, run) for _ in range(6)]
    assert uploads[-1] == 0, uploads
    for stored, array in zip(parts, arrays, strict=True):
        assert_same(stored.numpy(), array)
