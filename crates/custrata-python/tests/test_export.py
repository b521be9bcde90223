"""Another library uses our memory."""

import ctypes
import sys
import threading
import types

import numpy as np
import pytest
from foreign import Legacy, Library, Versioned, View
from support import PART, address_of, assert_same, part

import custrata
from custrata import _native


@pytest.fixture(params=["array", "store"])
def put(gpu, request):
    return getattr(gpu, request.param)


def written_late(gpu, library, byte):
    """A buffer that one of our streams has yet to write."""
    stream = gpu.stream()
    source = gpu.array(part(byte))
    buffer = gpu.zeros(PART, "u1")
    library.stall(stream.handle)
    buffer.copy_from(source, stream=stream)
    return buffer


def test_a_tensor_describes_the_array(gpu, put):
    ours = put(np.zeros((2, 3, 4), "c8"))
    assert ours.__dlpack_device__() == (2, gpu.device)
    for version, form in [
        (None, Legacy),
        ((0, 8), Legacy),
        ((1, 0), Versioned),
        ((7, 0), Versioned),
    ]:
        view = View(ours.__dlpack__(max_version=version, dl_device=(2, gpu.device), copy=False))
        tensor = view.tensor
        assert type(view.managed) is form
        assert form is Legacy or (view.managed.major, view.managed.flags) == (1, 0)
        assert (view.shape, view.strides) == ((2, 3, 4), (12, 4, 1))
        assert (tensor.code, tensor.bits, tensor.lanes, tensor.device_type) == (5, 64, 1, 2)
        assert view.address == address_of(gpu.from_dlpack(ours))
        view.close()


def test_odd_arrays(gpu):
    empty, scalar = View.of(gpu.zeros((2, 0))), View.of(gpu.store_zeros((), "bfloat16"))
    assert (empty.address, empty.shape) == (0, (2, 0))
    assert (scalar.shape, scalar.tensor.code, scalar.tensor.bits) == ((), 4, 16)
    empty.close(), scalar.close()


@pytest.mark.parametrize("named", [None, 1, 2, "own"])
def test_the_consumers_stream_waits_for_our_work(gpu, library, named):
    named = library.stream() if named == "own" else named
    view = View.of(written_late(gpu, library, 7), named)
    assert_same(library.read(view.address, PART, named or 1), part(7))
    view.close()


def test_minus_one_orders_nothing(gpu, library):
    view = View.of(written_late(gpu, library, 7), -1)
    gpu.synchronize()
    assert_same(library.read(view.address, PART, library.stream()), part(7))
    view.close()


def test_bad_requests_are_refused(put):
    ours = put(part(1))
    for stream in [0, -2, 3, 35]:
        with pytest.raises(ValueError, match="no stream"):
            ours.__dlpack__(stream=stream)
    for device in [(2, 5), (10, 0)]:
        with pytest.raises(BufferError, match="device"):
            ours.__dlpack__(dl_device=device)


def test_a_capturing_stream_is_refused_and_goes_on(put, library):
    ours, stream, graph = put(part(1)), library.stream(), ctypes.c_void_p()
    buffer = library.runtime.from_dlpack(ours)
    library.runtime.synchronize()
    library.call("cuStreamBeginCapture", stream, 0)
    with pytest.raises(ValueError, match="before the capture"):
        buffer.__dlpack__(stream=stream)
    library.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    library.call("cuGraphDestroy", graph)


def test_a_copy_is_the_consumers_own(put, library):
    ours, stream = put(part(1)), library.stream()
    view = View.of(ours, stream, copy=True)
    assert view.managed.flags == 2
    assert_same(library.read(view.address, PART, stream), part(1))
    library.fill_late(view.address, PART, 2, stream)
    assert_same(ours.numpy(), part(1))
    view.close()


def test_read_only_is_flagged(gpu):
    buffer = gpu.store(part(1)).read()
    view = View.of(buffer)
    assert view.managed.flags == 1
    view.close()
    assert buffer.readonly and buffer.__cuda_array_interface__["data"][1]
    with pytest.raises(ValueError, match="read-only"):
        buffer.copy_from(part(2))


def test_only_another_librarys_read_only_array_refuses_a_legacy_capsule(gpu, library):
    ours = gpu.store(part(1)).read()
    view = View(ours.__dlpack__())
    assert (type(view.managed), view.address) == (Legacy, address_of(ours))
    view.close()
    theirs = library.array(part(1), tamper=lambda managed: setattr(managed, "flags", 1))
    buffer = gpu.from_dlpack(theirs)
    with pytest.raises(BufferError, match="read-only"):
        buffer.__dlpack__()
    View(buffer.__dlpack__(copy=True)).close()


def test_cupy_is_given_a_view_where_it_would_take_a_copy(put, library, monkeypatch):
    ours, stream = put(part(1)), library.stream()
    cupy = types.SimpleNamespace(from_dlpack=lambda array: View.of(array, stream))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    view = ours.__cupy_get_ndarray__()
    library.fill_late(view.address, PART, 2, stream)
    view.close()
    assert_same(ours.numpy(), part(2))


def test_we_wait_for_a_living_views_work_on_any_stream(gpu, put, library):
    ours = put(part(0))
    view = View.of(ours, -1)
    gpu.synchronize()
    for byte, read in enumerate([np.asarray, gpu.array, gpu.store], 1):
        library.fill_late(view.address, PART, byte, library.stream())
        assert_same(np.asarray(read(ours)), part(byte))
    library.fill_late(view.address, PART, 9, library.stream())
    second = View.of(ours, stream := library.stream())
    assert_same(library.read(second.address, PART, stream), part(9))
    view.close(), second.close()


def test_a_living_view_sees_our_writes(gpu, library):
    buffer, stream, before = gpu.array(part(1)), library.stream(), library.alloc(PART)
    view = View.of(buffer, stream)
    library.stall(stream)
    library.copy(before, view.address, PART, stream)
    buffer.copy_from(gpu.array(part(2)))
    assert_same(library.read(view.address, PART, library.stream()), part(2))
    assert_same(library.read(before, PART, stream), part(1))
    view.close()


def test_memory_is_not_reused_under_the_consumers_work(make_runtime, library):
    gpu, ones = make_runtime(device_pool_limit="2MiB"), np.ones(2 << 20, "u1")
    stream, result = library.stream(), library.alloc(PART)
    view = View.of(gpu.array(ones), stream)
    address = view.address
    library.stall(stream)
    library.copy(result, address, PART, stream)
    library.destroy(stream)
    view.close()
    assert address_of(gpu.zeros(ones.size, "u1")) == address
    gpu.synchronize()
    assert_same(library.read(result, PART, 1), part(1))


@pytest.mark.parametrize("version", [12000, 13000])
def test_an_object_stays_until_the_last_view_goes(make_runtime, driver, version):
    if driver == "sim":
        _native._restart_simulator(1, version=version)
    gpu = make_runtime(device_budget=2 * PART)
    library, stored = Library(gpu), gpu.store(part(1))
    stream = library.stream()
    first, last = View.of(stored, stream), View.of(stored.read(), stream)
    assert first.address == last.address
    library.fill_late(first.address, PART, 2, stream)
    first.close()
    for other in [gpu.store(part(3)) for _ in range(3)]:
        other.read()
    assert stored.tier == "device"
    with pytest.raises(custrata.BusyError, match="view"):
        stored.evict()
    closer = threading.Thread(target=last.close)
    closer.start(), closer.join()
    stored.evict()
    assert stored.tier == "pinned"
    assert_same(stored.numpy(), part(2))
    library.close()


def test_a_view_may_be_freed_in_a_host_function(gpu, library):
    stored, stream = gpu.store(part(1)), library.stream()
    view, later = View.of(stored, stream), library.stream()
    # The handshake orders only `stream` behind the upload.
    library.call("cuStreamSynchronize", stream)
    library.fill_late(view.address, PART, 2, later)
    deleter = ctypes.cast(view.managed.deleter, ctypes.c_void_p)
    library.call("cuLaunchHostFunc", stream, deleter, ctypes.addressof(view.managed))
    library.call("cuStreamSynchronize", stream)
    stored.evict()
    assert_same(stored.numpy(), part(2))


def test_a_capsule_that_nobody_takes_releases_the_memory(gpu):
    for options in [{}, {"max_version": (1, 0)}]:
        capsule = gpu.store(part(1)).__dlpack__(**options)
        assert gpu.stats()["storage"]["device"]["bytes"] == PART
        del capsule
        assert gpu.stats()["storage"]["device"]["bytes"] == 0


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_a_view_may_be_freed_during_a_capture(gpu, library, on_another_thread):
    stored, stream, captured = gpu.store(part(1)), library.stream(), library.stream()
    view, graph = View.of(stored, stream), ctypes.c_void_p()
    library.fill_late(view.address, PART, 2, stream)
    library.call("cuStreamBeginCapture", captured, 0)
    closer = threading.Thread(target=view.close)
    (closer.start(), closer.join()) if on_another_thread else view.close()
    assert stored.tier == "device"
    library.call("cuStreamEndCapture", captured, ctypes.byref(graph))
    library.call("cuGraphDestroy", graph)
    stored.evict()
    assert_same(stored.numpy(), part(2))


@pytest.mark.parametrize("keeps_views", [False, True])
def test_views_on_one_stream_wait_for_no_other(put, library, keeps_views):
    ours, stream, busy = put(part(0)), library.stream(), library.stream()
    views, gate = [], threading.Event()
    blocked = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: gate.wait(20))
    View.of(ours, stream).close()
    library.call("cuStreamSynchronize", stream)
    library.call("cuLaunchHostFunc", busy, ctypes.cast(blocked, ctypes.c_void_p), None)
    for byte in (1, 2, 3):
        views.append(View.of(ours, stream))
        library.call("cuMemsetD8Async", views[-1].address, byte, PART, stream)
        if not keeps_views:
            views.pop().close()
    library.call("cuStreamSynchronize", stream)
    library.call("cuStreamQuery", busy, expect=600)
    gate.set()
    for view in views:
        view.close()
    assert_same(ours.numpy(), part(3))


def test_a_view_follows_earlier_views_on_other_streams_and_our_own_work(gpu, library):
    buffer, streams = gpu.zeros(PART, "u1"), [library.stream(), library.stream(), 1, 2]
    for byte, stream in enumerate([streams[i] for i in (0, 0, 1, 0, 2, 3, 3, 0)]):
        view = View.of(buffer, stream)
        assert_same(library.read(view.address, PART, stream), part(byte))
        library.fill_late(view.address, PART, byte + 1, stream)
        view.close()
    view, ours = View.of(buffer, stream), gpu.stream()
    source = gpu.array(part(77))
    library.stall(ours.handle)
    buffer.copy_from(source, stream=ours)
    view.close()
    view = View.of(buffer, stream)
    assert_same(library.read(view.address, PART, stream), part(77))
    view.close()


def test_the_array_interface_is_ready_when_read(gpu, library):
    buffer = written_late(gpu, library, 7)
    interface = buffer.__cuda_array_interface__
    address = interface["data"][0]
    assert interface == {
        "version": 3,
        "shape": (PART,),
        "typestr": "|u1",
        "strides": None,
        "stream": None,
        "data": (address, False),
    }
    assert_same(library.read(address, PART, library.stream()), part(7))
    assert gpu.zeros(0, "f2").__cuda_array_interface__.items() >= {
        ("typestr", "<f2"),
        ("data", (0, False)),
    }
    assert not hasattr(gpu.zeros(1, "bfloat16"), "__cuda_array_interface__")


def test_work_through_the_array_interface_comes_before_eviction(gpu, library):
    stored = gpu.store(part(1))
    buffer = stored.write()
    library.fill_late(address_of(buffer), PART, 2, library.stream())
    del buffer
    stored.evict("disk")
    assert_same(stored.numpy(), part(2))


@pytest.mark.parametrize("virtual_memory", [None, False])
def test_memory_is_mapped_unless_that_is_turned_off(make_runtime, library, virtual_memory):
    buffer = make_runtime(virtual_memory=virtual_memory).zeros(1)
    is_legacy_ipc_capable = 10
    is_plain = library.make("cuPointerGetAttribute", is_legacy_ipc_capable, address_of(buffer))
    assert is_plain == (virtual_memory is False)
