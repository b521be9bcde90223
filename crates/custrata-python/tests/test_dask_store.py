"""A worker's store, without a cluster. On the simulator, a stand-in plays CuPy."""

import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from dask_support import KIB, MIB, cupy_stand_in, wait_until
from distributed.spill import SpillBuffer

from custrata import DiskError
from custrata.dask._store import Store
from custrata.dask._streams import OrderedThreadPoolExecutor

CHUNK = 128 * KIB
BUDGETS = {"device_budget": 4 * CHUNK, "pinned_budget": 4 * CHUNK, "host_budget": 4 * CHUNK}


@pytest.fixture
def make_store(make_runtime, driver, tmp_path):
    """Gives a store, its runtime, and a library's functions from and to NumPy."""

    def make(library="numpy", fallback=None, **settings):
        runtime = make_runtime(cache_dir=tmp_path / "spill", **BUDGETS | settings)
        cupy = cupy_stand_in(runtime) if driver == "sim" else pytest.importorskip("cupy")
        store = Store(runtime, {} if fallback is None else fallback, cupy)
        if library == "numpy":
            return store, runtime, np.array, np.asarray
        return store, runtime, cupy.asarray, cupy.asnumpy

    return make


both_libraries = pytest.mark.parametrize("library", ["numpy", "cupy"])


def chunk(seed):
    return np.random.default_rng(seed).random(CHUNK // 8)


def spill_all(store):
    while store.fast:
        assert store.evict() >= 0


@both_libraries
def test_arrays_spill_through_the_tiers_within_the_budgets(make_store, library):
    store, runtime, make, read = make_store(library)
    for i in range(48):
        store["x", i] = make(chunk(i))
    for i in [*range(48), *range(48)]:
        assert type(store["x", i]) is type(make(0))
        np.testing.assert_array_equal(read(store["x", i]), chunk(i))

    stats = runtime.stats()["storage"]
    assert 0 < stats["pinned"]["peak_bytes"] <= 4 * CHUNK
    assert 0 < stats["host"]["peak_bytes"] <= 4 * CHUNK
    assert stats["device"]["peak_bytes"] == (4 * CHUNK if library == "cupy" else 0)
    assert min(store.spilled_total) >= 36 * CHUNK
    store.clear()
    assert len(store) == 0
    assert runtime.stats()["storage"]["disk"]["bytes_out"] == stats["disk"]["bytes_out"]
    wait_until(lambda: store.spilled_total == (0, 0))


@both_libraries
@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "f2", "f8", "c16"])
def test_dtype_shape_and_order_survive(make_store, library, dtype):
    store, runtime, make, read = make_store(library)
    cube = make((np.arange(60) % 7).astype(dtype).reshape(3, 4, 5))
    arrays = [cube, cube.T, cube[::-1, :, ::2], cube[0, :, 1], cube[None], cube[1, 1:2, 3]]
    arrays.append(make(np.ones((), dtype)))
    store.update(enumerate(arrays))
    for i in range(12):
        store["filler", i] = make(chunk(i))
    spill_all(store)
    assert runtime.stats()["storage"]["disk"]["bytes"] > 0
    for i, array in enumerate(arrays):
        back = store[i]
        assert back is not array
        np.testing.assert_array_equal(read(back), read(array), strict=True)
        assert back.flags.c_contiguous or array.flags.f_contiguous
        assert back.flags.f_contiguous == array.flags.f_contiguous or back.shape == (4,)


@pytest.mark.parametrize("dtype", [">i4", "M8[ns]", "m8[D]", "U3", "S5", "g", "i1,f8"])
def test_numpys_other_dtypes_spill_too(make_store, dtype):
    store, *_ = make_store()
    store["x"] = array = np.arange(6).reshape(2, 3).astype(dtype)
    spill_all(store)
    assert store.spilled_total.disk > 0
    np.testing.assert_array_equal(store["x"], array, strict=True)


def test_arrays_are_as_writeable_as_they_were(make_store):
    store, *_ = make_store()
    store.update(open=chunk(0), sealed=np.frombuffer(bytes(64)))
    assert store["open"].flags.writeable
    assert not store["sealed"].flags.writeable


@both_libraries
def test_all_results_can_be_in_use_at_once_and_none_twice(make_store, library):
    store, _, make, read = make_store(library)
    store.update((i, make(chunk(i))) for i in range(24))
    in_use = [store[i] for i in range(24)]
    for i, array in enumerate(in_use):
        assert store[i] is array
        np.testing.assert_array_equal(read(array), chunk(i))


def objects(runtime):
    return runtime.stats()["storage"]["objects"]


VIEWS = [
    lambda x: x,
    lambda x: x.T,
    lambda x: x.reshape(-1),
    lambda x: x.view("u1"),
    lambda x: x[::-1, 1:-1],
    lambda x: x[3:][None],
]


@both_libraries
def test_views_of_an_input_share_its_bytes_and_outlive_it(make_store, library):
    store, runtime, make, read = make_store(library)
    values = chunk(0).reshape(64, -1)
    values[0, 0] = np.nan
    store["input"] = make(values)
    for i, view in enumerate(VIEWS):
        store[i] = view(store["input"])
    store["again"] = store[4][::-1]
    assert objects(runtime) == 1
    del store["input"]
    store.update((("filler", i), make(chunk(i))) for i in range(12))
    spill_all(store)
    for i, view in enumerate(VIEWS):
        np.testing.assert_array_equal(read(store[i]), view(values), strict=True)
    np.testing.assert_array_equal(read(store["again"]), values[:, 1:-1])
    store.clear()
    wait_until(lambda: objects(runtime) == 0)


@both_libraries
@pytest.mark.parametrize("view", VIEWS)
def test_a_task_that_changes_its_input_and_returns_it_changes_no_other(make_store, library, view):
    store, runtime, make, read = make_store(library)
    values = np.zeros((64, 64))
    store["input"] = make(values)
    store["before"] = held = store["input"]
    # A negative zero is equal as a number, and not as bytes. CuPy's `fill(-0.0)` would write 0.
    held.view("u1")[-1, -9:-8].fill(0x80)
    assert read(store["before"]).tobytes() == values.tobytes()
    store["after"] = view(held)
    assert objects(runtime) == 2
    assert read(store["after"]).tobytes() == read(view(held)).tobytes()
    assert read(store["input"]).tobytes() == values.tobytes()


def test_the_pieces_of_a_split_are_copied_but_not_over_and_over(make_store):
    store, runtime, *_ = make_store()
    store["input"] = chunk(0).reshape(4, -1)
    store.update((i, store["input"][i % 4]) for i in range(20))
    store["tiny"] = store["input"][0, :8]
    assert objects(runtime) == 1 + 4 + 1
    for i in range(20):
        np.testing.assert_array_equal(store[i], chunk(0).reshape(4, -1)[i % 4])


def test_results_that_share_bytes_can_be_read_with_a_full_disk(make_store):
    store, *_ = make_store(disk_budget=4 * CHUNK)
    for i in range(12):
        store[i] = chunk(i)
        store[i, "back"] = store[i][::-1]
    for i in [*range(12), *range(12)]:
        np.testing.assert_array_equal(store[i, "back"], chunk(i)[::-1])
        np.testing.assert_array_equal(store[i], chunk(i))


def test_prometheus_gets_the_series_of_dasks_own_store(make_store, tmp_path):
    ours, *_ = make_store(fallback=SpillBuffer(str(tmp_path / "dask"), target=64 * MIB))
    theirs = SpillBuffer(str(tmp_path / "own"), target=64 * MIB)
    for store in ours, theirs:
        store.update(first=chunk(0), second=chunk(1), text="text")
        store["first"]
        spill_all(store)
        assert set(store.slow) == {"first", "second", "text"}
        store["first"], store["text"]
        del store["second"]
    assert ours.cumulative_metrics.keys() == theirs.cumulative_metrics.keys()
    for (activity, unit), value in theirs.cumulative_metrics.items():
        found = ours.cumulative_metrics[activity, unit]
        assert found > 0 if unit == "seconds" else found == pytest.approx(value, rel=0.01)


def test_without_a_disk_only_cupy_arrays_are_taken_and_none_is_lost(make_runtime, driver):
    runtime = make_runtime(**BUDGETS)
    cupy = cupy_stand_in(runtime) if driver == "sim" else pytest.importorskip("cupy")
    store = Store(runtime, {}, cupy, has_disk=False)
    store["host"] = array = chunk(0)
    assert store["host"] is array
    store.update((i, cupy.asarray(chunk(i))) for i in range(16))
    assert runtime.stats()["storage"]["host"]["bytes"] > 0
    spill_all(store)
    for i in range(16):
        np.testing.assert_array_equal(cupy.asnumpy(store[i]), chunk(i))


def test_other_values_spill_as_in_dasks_own_store(make_store, tmp_path):
    store, runtime, *_ = make_store(fallback=SpillBuffer(str(tmp_path / "dask"), target=64 * MIB))
    values = {
        "none": None,
        "tuple": (chunk(0), "text"),
        "scalar": np.float32(2),
        "empty": np.zeros((0, 3)),
        "objects": np.array([{}, "a"], object),
        "masked": np.ma.masked_less(np.arange(4), 2),
        "subclass": np.rec.fromarrays([[1, 2]]),
        "broadcast": np.broadcast_to(1.0, (1 << 20, 1 << 20)),
    }
    store.update(values)
    assert all(store[key] is value for key, value in values.items())
    assert runtime.stats()["storage"]["pinned"]["peak_bytes"] == 0
    dasks_own = SpillBuffer(str(tmp_path / "own"), target=64 * MIB)
    dasks_own.update(values)
    spill_all(store)
    spill_all(dasks_own)
    assert store.spilled_total == dasks_own.spilled_total > (CHUNK, CHUNK)
    assert all(repr(store[key]) == repr(dasks_own[key]) for key in values)


def test_the_store_is_a_mapping_whatever_a_key_held_before(make_store):
    store, runtime, *_ = make_store()
    for value in (chunk(0), "text", chunk(1), chunk(2), None):
        store["x"] = value
        assert list(store) == ["x"]
        np.testing.assert_array_equal(store["x"], value)
    assert runtime.stats()["storage"]["pinned"]["bytes"] == 0
    del store["x"]
    assert "x" not in store
    for operation in (store.__getitem__, store.__delitem__):
        with pytest.raises(KeyError):
            operation("x")


def test_evicting_takes_the_oldest_and_gives_its_memory_back(make_store):
    store, runtime, *_ = make_store(pinned_budget=MIB)
    store.update(old=chunk(0), new=np.tile(chunk(1), 2))
    store["old"]
    assert [store.evict() for _ in range(4)] == [0, 2 * CHUNK, CHUNK, -1]
    assert not store.fast
    assert runtime.stats()["pinned_pool"]["reserved_bytes"] == 0
    store["old"]
    assert [store.evict() for _ in range(2)] == [0, CHUNK]


def test_prefetching_takes_at_most_a_quarter_of_the_device(make_store):
    store, runtime, make, read = make_store("cupy")
    store.update(host=chunk(9), text="text")
    store.update((i, make(chunk(i))) for i in range(8))
    spill_all(store)
    store.prefetch(["absent", "text", "host", 0, 1])
    wait_until(lambda: runtime.stats()["storage"]["uploaded_bytes"])
    np.testing.assert_array_equal(read(store[0]), chunk(0))
    assert runtime.stats()["storage"]["uploaded_bytes"] == CHUNK


def test_evicting_leaves_what_is_only_on_the_device(make_store):
    store, runtime, make, _ = make_store("cupy")
    store["x"] = make(chunk(0))
    spill_all(store)
    assert runtime.stats()["storage"]["device"]["bytes"] == CHUNK


@both_libraries
def test_an_array_larger_than_the_budgets_is_kept(make_store, library):
    store, _, make, _ = make_store(library)
    store["x"] = array = make(np.tile(chunk(0), 5))
    assert store["x"] is array


@both_libraries
@pytest.mark.parametrize("trouble", ["full", "gone"])
def test_a_failed_spill_loses_nothing(make_store, library, trouble, tmp_path):
    store, _, make, read = make_store(library, disk_budget=4 * CHUNK)
    if trouble == "gone":
        shutil.rmtree(tmp_path / "spill")
    store.update((i, make(chunk(i))) for i in range(24))
    assert -1 in [store.evict() for _ in range(24)]
    for _ in range(2):
        for i, value in store.items():
            np.testing.assert_array_equal(read(value), chunk(i))
    assert len(store) == 24


@pytest.mark.parametrize("damage", [lambda file: file.write_bytes(bytes(CHUNK)), Path.unlink])
def test_a_damaged_file_fails_only_its_own_key(make_store, tmp_path, damage):
    fallback = {}
    store, *_ = make_store(fallback=fallback)
    store["damaged"] = chunk(0)
    spill_all(store)
    (file,) = tmp_path.rglob("*.spill")
    damage(file)
    store["sound"] = chunk(1)
    with pytest.raises(DiskError):
        store["damaged"]
    np.testing.assert_array_equal(store["sound"], chunk(1))
    assert fallback == {}


def test_a_task_waits_in_its_own_thread_and_its_stream_is_waited_for():
    calls = []

    def note(call):
        return lambda *_: calls.append((call, threading.current_thread().name.startswith("Dask")))

    event = SimpleNamespace(record=note("record"), synchronize=note("host waits"))
    cuda = SimpleNamespace(
        Event=lambda **_: event,
        get_current_stream=object,
        Stream=SimpleNamespace(null=SimpleNamespace(wait_event=note("default stream waits"))),
    )
    with OrderedThreadPoolExecutor(1, SimpleNamespace(cuda=cuda)) as executor:
        executor.submit(note("task")).result()
    in_task_thread = ["host waits", "task", "record", "default stream waits"]
    assert calls == [("record", False), *((call, True) for call in in_task_thread)]
