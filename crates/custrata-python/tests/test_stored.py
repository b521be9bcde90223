"""Stored objects: tiers, views, scans and the disk."""

import errno
import pickle
import re
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from foreign import View
from support import PART, assert_same, eventually, part

import custrata

TIERS = ["device", "pinned", "host", "disk"]


def tiers_of(stored):
    return [tier for tier in TIERS if stored.is_in(tier)]


def test_four_times_the_budgets_spill_to_disk(gpu):
    parts = [gpu.store(gpu.array(part(i)) if i % 2 else part(i)) for i in range(48)]
    for i, stored in enumerate(parts):
        assert_same(stored.numpy(), part(i))
        assert_same(stored.read().numpy(), part(i))
    stats = gpu.stats()["storage"]
    assert stats["objects"] == 48 and stats["disk"]["bytes"] >= 36 * PART
    assert all(stats[tier]["peak_bytes"] == stats[tier]["budget"] for tier in TIERS[:3])
    del parts, stored
    assert [gpu.stats()["storage"][tier]["bytes"] for tier in TIERS[:3]] == [0, 0, 0]
    # Files are deleted in the background.
    eventually(lambda: gpu.stats()["storage"]["disk"]["bytes"] == 0)


def test_an_object_goes_where_it_is_told(gpu):
    stored = gpu.store(gpu.array(part(1)))
    assert tiers_of(stored) == ["device"]
    for tier in TIERS[1:]:
        stored.evict(tier)
        assert (stored.tier, tiers_of(stored)) == (tier, [tier])
    assert_same(stored.numpy(), part(1))
    assert gpu.stats()["storage"]["uploaded_bytes"] == 0
    stored.prefetch()
    stored.read()
    assert stored.is_in("disk") and gpu.stats()["storage"]["uploaded_bytes"] == PART
    stored.write()
    assert tiers_of(stored) == ["device"]
    assert gpu.store_zeros(1 << 40).tier is None
    with pytest.raises(ValueError, match="choose device, pinned"):
        stored.evict("tape")


def test_no_room_is_a_memory_error_that_harms_nothing(gpu):
    parts = [gpu.store(part(i)) for i in range(5)]
    views = [stored.read() for stored in parts[:4]]
    with pytest.raises(MemoryError, match="device budget") as caught:
        parts[4].read()
    assert isinstance(caught.value, custrata.OutOfMemoryError)
    views.pop()
    assert_same(parts[4].read().numpy(), part(4))
    for too_large in [lambda: gpu.zeros(1 << 50), gpu.store_zeros(1 << 50).write]:
        with pytest.raises(custrata.OutOfMemoryError):
            too_large()


def test_an_object_too_large_for_the_host_tiers_is_still_read(make_runtime, tmp_path):
    gpu = make_runtime(pinned_budget=0, host_budget=0, cache_dir=tmp_path)
    stored = gpu.store(gpu.array(part(1)))
    stored.evict("disk")
    assert_same(stored.numpy(), part(1))


def test_a_view_outlives_its_object_and_runtime(make_runtime):
    assert_same(make_runtime().store(part(2)).read().numpy(), part(2))


def test_a_reader_sees_a_later_writer(gpu):
    stored = gpu.store(part(1))
    reader = stored.read()
    stored.write().copy_from(part(2))
    assert_same(reader.numpy(), part(2))
    assert_same(stored.numpy(), part(2))


def test_a_scan_gives_each_part_in_turn(gpu, library):
    parts, stream, byte = [gpu.store(part(0)) for _ in range(6)], library.stream(), 0
    for buffer in gpu.scan([*parts, parts[5]], write=True, passes=2):
        view, byte = View.of(buffer, stream), byte + 1
        library.fill_late(view.address, PART, byte, stream)
        view.close()
    scan = gpu.scan(iter(parts))
    del parts, buffer
    assert [(view.readonly, view.numpy()[-1]) for view in scan] == [
        (True, byte) for byte in [8, 9, 10, 11, 12, 14]
    ]
    assert next(scan, None) is next(gpu.scan([]), None) is None


@pytest.mark.parametrize("write", [False, True])
def test_a_scan_that_ran_out_of_room_skips_nothing(gpu, write):
    scan = gpu.scan([gpu.store(part(i)) for i in range(7)], write=write)
    held = [next(scan) for _ in range(4)]
    for _ in range(2):
        with pytest.raises(custrata.OutOfMemoryError):
            next(scan)
    held.clear()
    assert [(view.numpy()[0], view.readonly) for view in scan] == [
        (i, not write) for i in (4, 5, 6)
    ]


def test_a_scan_keeps_parts_for_the_next_pass(make_runtime):
    gpu = make_runtime(device_budget=16 * PART)
    parts = [gpu.store(part(i)) for i in range(32)]
    for _view in gpu.scan(parts, passes=4):
        pass
    assert gpu.stats()["storage"]["uploaded_bytes"] <= (32 + 3 * 21) * PART


def test_a_scan_takes_only_the_runtimes_objects(gpu, make_runtime):
    with pytest.raises(ValueError, match="another runtime"):
        gpu.scan([make_runtime().store(1)])
    with pytest.raises(TypeError, match="Stored"):
        gpu.scan([gpu.zeros(1)])


def test_a_key_keeps_the_values_shape_and_type(gpu, make_runtime, tmp_path):
    arrays = {
        "cube/ü": np.arange(24, dtype="c8").reshape(2, 3, 4),
        "empty": np.zeros((2, 0), "i2"),
        "line": np.arange(3).astype(ml_dtypes.bfloat16),
        "scalar": np.array(True),
    }
    for key, values in arrays.items():
        gpu.store(values).persist(key)
    other = make_runtime(cache_dir=tmp_path / "cache")
    assert other.keys() == list(arrays)
    for key, values in arrays.items():
        assert_same(other.open(key).numpy(), values)
    assert (other.remove("line"), other.remove("line"), gpu.open("line")) == (True, False, None)


def test_rusts_files_open(make_runtime, tmp_path):
    fixtures = Path(__file__).parents[2] / "custrata-storage/tests/fixtures/v1"
    if not fixtures.exists():
        pytest.skip("needs the checkout")
    gpu = make_runtime(cache_dir=shutil.copytree(fixtures, tmp_path / "v1"))
    assert_same(gpu.open("squares").numpy(), np.arange(100, dtype="u4") ** 2)


def test_files_of_format_1_keep_their_shape_and_type(make_runtime, tmp_path):
    fixtures = Path(__file__).parent / "fixtures/v1"
    gpu = make_runtime(cache_dir=shutil.copytree(fixtures, tmp_path / "v1"))
    assert_same(gpu.open("matrix").numpy(), np.arange(6, dtype="f4").reshape(2, 3))
    assert_same(gpu.open("line").numpy(), np.arange(3).astype(ml_dtypes.bfloat16))
    assert_same(gpu.open("scalar").numpy(), np.array(1 + 2j, "c8"))


def retag(folder, tag, element_size):
    """Rewrites the header of the folder's one object, as if Rust had saved it with that type."""
    (file,) = folder.glob("*.object")
    old = file.read_bytes()
    key_length, tag_length = struct.unpack_from("<II", old, 40)
    rest = old[64 : 64 + key_length] + tag.encode() + old[64 + key_length + tag_length : 2048]
    rest = rest.ljust(4096 - 64, b"\0")
    head = bytearray(old[:60])
    struct.pack_into("<III", head, 36, element_size, key_length, len(tag))
    struct.pack_into("<I", head, 56, zlib.crc32(rest))
    file.write_bytes(head + struct.pack("<I", zlib.crc32(head)) + rest + old[4096:])


@pytest.mark.parametrize(
    "tag", ["[f32; 2]", "app::Point", "app::f64", "app::Pair<half::f16>", "f32", "f64[7]", ""]
)
def test_elements_of_an_unknown_type_open_only_as_asked(gpu, tmp_path, tag):
    values = np.arange(8, dtype="f4")
    gpu.store(values).persist("key")
    retag(tmp_path / "cache", tag, 8)
    with pytest.raises(custrata.InvalidInputError, match=r'no type for.*`dtype`, or "uint8"'):
        gpu.open("key")
    assert_same(gpu.open("key", dtype="uint8").numpy(), values.view("u1"))
    assert_same(gpu.open("key", dtype=np.float32).numpy(), values)
    with pytest.raises(custrata.InvalidInputError, match="cannot be made of complex128"):
        gpu.open("key", dtype="complex128")
    # Rust must still find its own type.
    gpu.open("key", dtype="float32").persist("key")
    with pytest.raises(custrata.InvalidInputError, match=re.escape(f'8 bytes ("{tag}")')):
        gpu.open("key")


def test_known_elements_open_as_themselves_or_as_bytes(gpu, tmp_path):
    values = np.ones((2, 3), "f2")
    gpu.store(values).persist("key")
    assert_same(gpu.open("key", dtype="float16").numpy(), values)
    assert_same(gpu.open("key", dtype="uint8").numpy(), values.view("u1").ravel())
    with pytest.raises(custrata.InvalidInputError, match=r"float16\[2, 3\], not int16"):
        gpu.open("key", dtype="int16")
    retag(tmp_path / "cache", "half::binary16::f16", 2)
    assert_same(gpu.open("key", dtype=None).numpy(), values.ravel())
    assert gpu.open("missing", dtype="uint8") is None


def test_persist_saves_a_views_work_and_lets_it_go_on(gpu, library):
    stored, stream = gpu.store(part(1)), library.stream()
    view = View.of(stored, stream)
    library.fill_late(view.address, PART, 2, stream)
    stored.persist("key")
    library.fill_late(view.address, PART, 3, stream)
    view.close()
    stored.evict("disk")
    assert_same(stored.numpy(), part(3))
    assert_same(gpu.open("key").numpy(), part(2))


def test_the_disks_failures_are_typed(gpu, make_runtime, tmp_path):
    gpu.store(part(1)).persist("key")
    (file,) = (tmp_path / "cache").glob("*.object")
    file.write_bytes(file.read_bytes()[:-1] + b"\x02")
    with pytest.raises(custrata.DiskError) as caught:
        gpu.open("key").numpy()
    assert isinstance(caught.value, OSError) and caught.value.errno == errno.EBADMSG
    earlier = set(tmp_path.rglob("*.spill"))
    spilled = gpu.store(part(2))
    spilled.evict("disk")
    (set(tmp_path.rglob("*.spill")) - earlier).pop().unlink()
    with pytest.raises(custrata.DiskError) as caught:
        spilled.numpy()
    assert pickle.loads(pickle.dumps(caught.value)).errno == errno.ENOENT
    with pytest.raises(custrata.DiskError) as caught:
        make_runtime(cache_dir=file / "folder")
    assert caught.value.errno == errno.ENOTDIR
    with pytest.raises(custrata.InvalidInputError, match="cache_dir"):
        make_runtime().store(1).persist("key")


def test_threads_share_objects(gpu):
    parts = [gpu.store(part(i)) for i in range(14)]

    def work(seed):
        random = np.random.default_rng(seed)
        for i in random.integers(len(parts), size=40):
            stored, choice = parts[i], random.integers(4)
            if choice == 0:
                View.of(stored).close()
            elif choice == 1:
                stored.prefetch()
            else:
                assert_same((stored if choice == 2 else stored.read()).numpy(), part(i))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))


def test_keys_warns_of_the_files_that_it_leaves_out(gpu, tmp_path):
    gpu.store([1]).persist("damaged")
    (file,) = (tmp_path / "cache").glob("*.object")
    file.write_bytes(bytes(8192))
    gpu.store([2]).persist("sound")
    with pytest.warns(RuntimeWarning, match=f"(?s)1 of 2 files.*{file.name}.*corrupt") as caught:
        assert gpu.keys() == ["sound"]
    assert caught[0].filename == __file__
