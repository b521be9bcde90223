"""Another library writes through a read view, as PyTorch and CuPy do. The write is kept."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from foreign import Library, View, libc
from support import PART, address_of, assert_same, part

from custrata import _native


@contextmanager
def versioned(stored, stream):
    view = View.of(stored.read(), stream)
    yield view.address
    view.close()


@contextmanager
def legacy(stored, stream):
    view = View(stored.read().__dlpack__(stream=stream))
    yield view.address
    view.close()


@contextmanager
def interface(stored, stream):
    buffer = stored.read()
    yield address_of(buffer)


@pytest.fixture(params=[versioned, legacy, interface])
def lend(request):
    return request.param


def fill(library, stored, byte):
    """Lends a read view, and unless `byte` is None, fills it."""
    stream = library.streams[0] if library.streams else library.stream()
    with versioned(stored, stream) as address:
        if byte is not None:
            library.call("cuMemsetD8Async", address, byte, stored.nbytes, stream)


def written_back(gpu):
    return gpu.stats()["storage"]["device"]["bytes_out"]


def evicted(stored, to="disk"):
    stored.evict(to)
    return stored.numpy()


def persisted(gpu, stored):
    stored.persist("key")
    return gpu.open("key").numpy()


@pytest.mark.parametrize("loans_before", [0, 1, 2])
@pytest.mark.parametrize("reader", ["numpy", "copy", "persist", "pinned", "host", "disk"])
def test_a_write_is_kept(gpu, library, lend, reader, loans_before):
    stored, stream = gpu.store(part(1)), library.stream()
    for _ in range(loans_before):
        fill(library, stored, None)
    with lend(stored, stream) as address:
        library.fill_late(address, PART, 2, stream)
    readers = {
        "numpy": stored.numpy,
        "copy": lambda: gpu.array(stored).numpy(),
        "persist": lambda: persisted(gpu, stored),
    }
    assert_same(readers.get(reader, lambda: evicted(stored, reader))(), part(2))
    assert_same(evicted(stored), part(2))


def test_a_write_is_seen_while_its_view_lives(gpu, library, lend):
    stored, stream, other = gpu.store(part(0)), library.stream(), library.stream()

    def through_a_second_view():
        with versioned(stored, other) as second:
            return library.read(second, PART, other)

    readers = [
        stored.numpy,
        lambda: np.from_dlpack(stored, device="cpu"),
        lambda: gpu.store(stored).numpy(),
        through_a_second_view,
        lambda: persisted(gpu, stored),
        lambda: persisted(gpu, stored),
    ]
    with lend(stored, stream) as address:
        for byte, read in enumerate(readers, 1):
            library.fill_late(address, PART, byte, stream)
            assert_same(read(), part(byte))
        # Back to what was first hashed, which no lower copy holds now.
        library.fill_late(address, PART, 0, stream)
    assert_same(evicted(stored), part(0))


def test_a_consumer_that_names_no_stream_may_write_once_the_object_is_ready(gpu, library):
    stored, stream = gpu.store(part(1)), library.stream()
    buffer = stored.read()
    gpu.synchronize()
    view = View.of(buffer, -1)
    library.call("cuMemsetD8Async", view.address, 2, PART, stream)
    view.close()
    del buffer
    assert_same(evicted(stored), part(2))


def test_a_scan_writes_back_only_the_parts_that_changed(make_runtime):
    gpu = make_runtime(device_budget=8 * PART)
    library, parts = Library(gpu), [gpu.store(part(0)) for _ in range(24)]
    stream = library.stream()

    def scan(changed):
        for i, buffer in enumerate(gpu.scan(parts, passes=2)):
            view = View.of(buffer, stream)
            if i in changed:
                library.fill_late(view.address, PART, i, stream)
            view.close()
        del buffer
        for stored in parts:
            stored.evict()

    scan(changed=[])
    assert written_back(gpu) == 0
    scan(changed=[1, 13, 23, 24 + 2])
    assert written_back(gpu) == 4 * PART
    expected = {1: 1, 13: 13, 23: 23, 2: 26}
    for i, stored in enumerate(parts):
        assert_same(stored.numpy(), part(expected.get(i, 0)))
    library.close()


@pytest.mark.parametrize("loans", [1, 2, 3])
def test_an_unchanged_object_keeps_its_lower_copies(gpu, library, lend, loans):
    stored, stream = gpu.store(part(1)), library.stream()
    stored.evict("disk")
    for _ in range(loans):
        with lend(stored, stream) as address:
            library.call("cuMemsetD8Async", address, 1, PART, stream)
    stored.evict()
    assert stored.is_in("disk") and written_back(gpu) == 0


@pytest.mark.parametrize("loans_between", [0, 1])
@pytest.mark.parametrize("save", ["evict", "persist", "numpy", "write"])
def test_a_write_that_restores_an_older_value_is_kept(gpu, library, save, loans_between):
    stored = gpu.store(part(1))
    for _ in range(loans_between):
        fill(library, stored, None)
    if save == "write":
        fill(library, stored, None)
        stored.write().copy_from(part(2))
        stored.evict()
    else:
        fill(library, stored, 2)
        getattr(stored, save)(*["key"] if save == "persist" else [])
    fill(library, stored, 1)
    assert_same(evicted(stored), part(1))


@pytest.mark.parametrize("save", ["evict", "persist"])
def test_a_write_that_undoes_one_that_was_never_hashed_is_kept(gpu, library, save):
    stored = gpu.store(part(1))
    fill(library, stored, 2)
    gpu.synchronize()
    # The object is known to be written, so the storage has no need to ask about this.
    fill(library, stored, 3)
    getattr(stored, save)(*["key"] if save == "persist" else [])
    fill(library, stored, 2)
    assert_same(evicted(stored), part(2))


def test_a_write_is_kept_wherever_the_object_came_from(gpu, library):
    gpu.store(part(1)).persist("key")
    for stored in [gpu.store_zeros(PART, "u1"), gpu.open("key"), gpu.store(gpu.array(part(1)))]:
        for byte in [2, 0, 1]:
            fill(library, stored, byte)
            assert_same(evicted(stored, None), part(byte))
        fill(library, stored, 3)
    assert_same(gpu.open("key").numpy(), part(1))
    zeros = gpu.store_zeros(PART, "u1")
    fill(library, zeros, None)
    zeros.evict()
    assert zeros.tier is None


@pytest.mark.parametrize("length", [0, 1, 15, 17, PART - 1])
def test_a_write_to_the_last_byte_is_kept(gpu, library, length):
    values, stream = np.zeros(length, "u1"), library.stream()
    stored = gpu.store(values)
    with versioned(stored, stream) as address:
        if length:
            library.fill_late(address + length - 1, 1, 0x80, stream)
    values[-1:] = 0x80
    assert_same(evicted(stored), values)


@pytest.mark.parametrize("version", [12000, 13000])
@pytest.mark.parametrize("closer", ["thread", "host function", "capture"])
def test_a_write_is_kept_wherever_its_view_goes(make_runtime, driver, closer, version):
    if driver == "sim":
        _native._restart_simulator(1, version=version)
    gpu = make_runtime()
    library, stored = Library(gpu), gpu.store(part(1))
    stream, other = library.stream(), library.stream()
    view = View.of(stored.read(), stream)
    library.fill_late(view.address, PART, 2, stream)
    if closer == "thread":
        thread = threading.Thread(target=view.close)
        thread.start(), thread.join()
    elif closer == "host function":
        deleter = ctypes.cast(view.managed.deleter, ctypes.c_void_p)
        library.call("cuLaunchHostFunc", other, deleter, ctypes.addressof(view.managed))
        library.call("cuStreamSynchronize", other)
    else:
        library.call("cuStreamBeginCapture", other, 0)
        view.close()
        library.call("cuStreamEndCapture", other, ctypes.byref(graph := ctypes.c_void_p()))
        library.call("cuGraphDestroy", graph)
    assert_same(stored.numpy(), part(2))
    assert_same(evicted(stored, None), part(2))
    library.close()


def test_a_graphs_write_is_kept(gpu, library):
    stored, stream = gpu.store(part(1)), library.stream()
    with versioned(stored, stream) as address:
        graph = ctypes.c_void_p()
        library.call("cuStreamBeginCapture", stream, 0)
        library.call("cuMemsetD8Async", address, 2, PART, stream)
        library.call("cuStreamEndCapture", stream, ctypes.byref(graph))
        ready = library.make("cuGraphInstantiateWithFlags", graph, 0)
        library.call("cuGraphLaunch", ready, stream)
    assert_same(evicted(stored), part(2))
    library.call("cuGraphExecDestroy", ready)
    library.call("cuGraphDestroy", graph)


def test_a_loan_does_not_wait_for_the_gpu(gpu, library):
    parts, stream = [gpu.store(part(i)) for i in range(3)], library.stream()
    fill(library, parts[0], None)  # loads the kernel
    parts[1].read(), parts[2].read()
    gate = ctypes.create_string_buffer(64)
    libc.sem_init(gate, 0, 0)
    library.call("cuLaunchHostFunc", stream, ctypes.cast(libc.sem_wait, ctypes.c_void_p), gate)
    try:
        for stored in parts * 2:
            fill(library, stored, 7)
    finally:
        libc.sem_post(gate)
    for stored in parts:
        assert_same(evicted(stored), part(7))


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_lose_no_write(gpu, library, seed):
    """Three values, so that many writes restore one that was hashed before."""
    random, stream, size = np.random.default_rng(seed), library.stream(), 100
    parts = [gpu.store(np.zeros(size, "u1")), gpu.store_zeros(size, "u1")]
    values, views = [0, 0], [[], []]
    for _ in range(400):
        i, action, byte = map(int, random.integers([2, 12, 3]))
        stored, lent = parts[i], views[i]
        if action < 3 and len(lent) < 2:
            lent.append(View.of(stored.read(), stream))
        elif action < 7 and lent:
            if action < 5:
                library.call("cuMemsetD8Async", lent[0].address, byte, size, stream)
                values[i] = byte
            if action > 3:
                lent.pop().close()
        elif action == 7 and byte == 0:
            stored.write().copy_from(np.full(size, values[i] ^ 1, "u1"))
            values[i] ^= 1
        elif action == 8 and byte == 0:
            assert_same(persisted(gpu, stored), np.full(size, values[i], "u1"))
        elif action == 9:
            assert_same(stored.numpy(), np.full(size, values[i], "u1"))
        elif action > 9 and not lent:
            assert_same(
                evicted(stored, [None, "host", "disk"][byte]), np.full(size, values[i], "u1")
            )
    for view in views[0] + views[1]:
        view.close()


def test_threads_that_evict_each_others_objects_lose_no_write(gpu, library):
    def work(stream):
        parts = [gpu.store(part(0)) for _ in range(3)]
        for turn in range(12):
            stored = parts[turn % 3]
            assert_same(stored.numpy(), part(turn // 3 % 2))
            for writes in [False, True][turn % 2 :]:
                with versioned(stored, stream) as address:
                    if writes:
                        library.call("cuMemsetD8Async", address, 1 - turn // 3 % 2, PART, stream)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, [library.stream() for _ in range(3)]))
