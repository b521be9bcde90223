"""Working sets, steering, lazy objects, and the ends of views and runtimes."""

import gc
import threading
import weakref
from collections import namedtuple

import numpy as np
import pytest
from support import PART, assert_same, part

import custrata

Pair = namedtuple("Pair", "left right")


def on_device(parts):
    return [i for i, stored in enumerate(parts) if stored.is_in("device")]


def test_a_scan_gives_each_step_in_its_own_form(gpu):
    a, b, c = (gpu.store(part(i)) for i in range(3))
    steps = gpu.scan([a, (a, b), [c], {"x": b, "tied": [b, Pair(c, a)]}, ()])
    assert_same(next(steps).numpy(), part(0))
    pair = next(steps)
    assert type(pair) is tuple and [view.numpy()[0] for view in pair] == [0, 1]
    assert [view.numpy()[0] for view in next(steps)] == [2]
    named = next(steps)
    assert list(named) == ["x", "tied"] and named["x"] is named["tied"][0]
    assert named["tied"][1].left.numpy()[0] == 2
    assert list(steps) == [()]


def test_a_scan_writes_only_the_objects_that_are_named(gpu):
    sources, targets = ([gpu.store(part(i)) for i in range(first, 12, 2)] for first in (0, 1))
    for source, target in gpu.scan(zip(sources, targets, strict=True), write=targets, passes=2):
        assert source.readonly
        target.copy_from(source)
    assert [target.numpy()[0] for target in targets] == list(range(0, 12, 2))


def test_a_models_layers_upload_little_more_than_what_does_not_fit(make_runtime):
    # SmolLM2-135M, at 256 bytes for each 8 KiB: an embedding that is also the head, and 30 layers.
    mib = 128 * 256
    gpu = make_runtime(device_budget=128 * mib)
    embedding = gpu.store(np.ones(54 * mib, "u1"))
    sizes = dict(zip("nqkvomgud", [1, 81, 27, 27, 81, 1, 216, 216, 216], strict=True))
    layers = [{k: gpu.store(np.ones(256 * n, "u1")) for k, n in sizes.items()} for _ in range(30)]
    for _ in range(4):
        before = gpu.stats()["storage"]["uploaded_bytes"]
        assert sum(1 for _views in gpu.scan([embedding, *layers, embedding])) == 32
    assert gpu.stats()["storage"]["uploaded_bytes"] - before <= 150 * mib


def test_a_bad_set_is_refused_by_name(gpu, make_runtime):
    stored, endless = gpu.store(part(0)), []
    endless.append(endless)
    with pytest.raises(TypeError, match="ndarray is not stored"):
        gpu.acquire([stored, part(0)])
    with pytest.raises(TypeError, match="`write` is True"):
        gpu.scan([stored], write=stored)
    with pytest.raises(custrata.InvalidInputError, match="nested"):
        gpu.acquire(endless)
    with pytest.raises(custrata.InvalidInputError, match="another runtime"):
        make_runtime().acquire({"x": stored})
    with pytest.raises(custrata.OutOfMemoryError, match="smaller parts"):
        gpu.acquire([gpu.store(part(i)) for i in range(5)])


@pytest.mark.parametrize("form", [tuple, list, Pair._make, lambda it: dict(enumerate(it))])
def test_a_sets_views_end_with_their_block(gpu, form):
    parts = [gpu.store(part(i)) for i in range(2)]
    with gpu.acquire(form(parts), write=parts[1:]) as views:
        assert isinstance(views, type(form(parts)))
        views[1].copy_from(views[0])
        with pytest.raises(custrata.BusyError):
            parts[0].evict()
    for stored in parts:
        stored.evict()
        assert_same(stored.numpy(), part(0))
    with pytest.raises(custrata.InvalidInputError, match="released"):
        views[0].numpy()


def test_threads_acquire_overlapping_sets_in_any_order(gpu):
    parts = [gpu.store(part(i)) for i in range(3)]

    def work(order):
        for _ in range(50):
            gpu.acquire(order).release()

    threads = [threading.Thread(target=work, args=(it,)) for it in (parts, parts[::-1])]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert not any(thread.is_alive() for thread in threads)


def test_a_released_view_leaves_another_librarys_array_valid(gpu):
    stored = gpu.store(part(3))
    with stored.write() as view:
        capsule = view.__dlpack__()
    view.release()
    for use in (view.__dlpack__, lambda: gpu.array(view), lambda: view.copy_from(part(0))):
        with pytest.raises(custrata.InvalidInputError, match="released"):
            use()
    with pytest.raises(custrata.BusyError):
        stored.evict()
    del capsule
    stored.evict()
    assert_same(stored.numpy(), part(3))


def test_pins_priorities_and_hints_choose_what_stays(make_runtime):
    gpu = make_runtime(device_budget=3 * PART)
    parts = [gpu.store(part(i)) for i in range(8)]
    parts[1].set_priority("high")
    with parts[0].pin():
        for stored in parts[1:]:
            stored.read()
        assert on_device(parts) == [0, 1, 7]
    parts[0].set_next_use(1)
    parts[7].set_next_use(None)
    parts[2].read()
    assert on_device(parts) == [0, 1, 2]
    with pytest.raises(custrata.InvalidInputError, match="low, normal or high"):
        parts[0].set_priority("urgent")


def test_a_lazy_object_is_loaded_again_until_it_is_written(make_runtime):
    gpu, loads = make_runtime(pinned_budget=PART, host_budget=0), []

    def load(i):
        loads.append(i)
        return part(i)

    parts = [gpu.lazy(PART, "uint8", lambda i=i: load(i)) for i in range(4)]
    assert loads == [] and parts[0].tier is None
    assert [view.numpy()[0] for view in gpu.scan(parts)] == [0, 1, 2, 3] == sorted(loads)
    parts[0].write().copy_from(part(9))
    for stored in parts[1:]:
        stored.evict()
    assert [stored.numpy()[0] for stored in parts] == [9, 1, 2, 3]
    assert loads.count(0) == 1 and len(loads) > 4


def test_a_loaders_exception_reaches_its_caller(gpu):
    other, outcomes = gpu.store(part(0)), [KeyError("row 7"), part(1)[:5], None, part(1)]

    def load():
        outcome = outcomes.pop(0)
        if isinstance(outcome, Exception):
            raise outcome
        return other.numpy() if outcome is None else outcome

    lazy, loader = gpu.lazy(PART, "uint8", load), weakref.ref(load)
    with pytest.raises(KeyError, match="row 7"):
        lazy.read()
    with pytest.raises(custrata.InvalidInputError, match="a loader returned"):
        lazy.numpy()
    with pytest.raises(custrata.Error, match="cannot use stored objects"):
        lazy.read()
    assert_same(lazy.numpy(), part(1))
    del lazy, load
    for _ in range(2):
        gc.collect()
        gpu.stats()
    assert loader() is None


def test_closing_frees_objects_that_are_still_referred_to(make_runtime, tmp_path):
    with make_runtime(cache_dir=tmp_path, pinned_budget=PART, host_budget=0) as gpu:
        parts = [gpu.store(part(i)) for i in range(4)]
        parts[0].persist("kept")
        view = parts[1].read()
        parts[2].evict("disk")
        view.release()
        assert list(tmp_path.rglob("*.spill"))
    gpu.close()
    assert not list(tmp_path.rglob("*.spill"))
    for use in (parts[0].numpy, parts[2].read, gpu.stats, lambda: gpu.zeros(1)):
        with pytest.raises(custrata.ShutDownError, match="closed"):
            use()
    assert_same(make_runtime(cache_dir=tmp_path).open("kept").numpy(), part(0))
