"""PyTorch's hooks, called as PyTorch calls them. The simulator reports any race that results."""

import contextlib
import ctypes
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t

import pytest
from allocator_support import MIB, PER_THREAD, Cuda
from support import eventually
from torch_stand_in import SIGNATURES, CaughtError, Torch

import custrata
from custrata import _native


def test_a_stream_gets_its_freed_block_again_at_once(torch):
    for stream in (0, PER_THREAD, torch.driver.stream()):
        first = torch.written(1000, stream)
        torch.free(first)
        again, beside = torch.written(1000, stream), torch.written(1, stream)
        assert again == first and first % 512 == beside % 512 == 0
        torch.free(again, beside)
    assert torch.allocate(0) == 0
    torch.free(0)


def test_memory_passes_between_streams_behind_their_work(torch):
    streams = [0, torch.driver.stream(), PER_THREAD, torch.driver.stream(), torch.driver.stream()]
    torch.external.add(streams[-1])
    for value, stream in enumerate(streams * 2):
        block = torch.written(8 * MIB, stream, value)
        assert torch.driver.first_byte(stream, block) == value
        torch.driver.write(stream, block, 8 * MIB)
        torch.free(block)


def test_a_destroyed_external_stream_is_never_touched_nor_taken_for_its_successor(torch):
    for value in range(40):
        stream = torch.driver.stream()
        torch.external.add(stream)
        block = torch.written(MIB // 8, stream, value)
        torch.driver.destroy(stream)
        torch.free(block)
    torch.free(torch.written(8 * MIB))


@pytest.mark.parametrize("size", [MIB, 8 * MIB])
def test_a_block_is_not_used_again_before_its_recorded_stream_is_done(torch, size):
    side = torch.driver.stream()
    for _ in range(5):
        block = torch.written(size)
        torch.driver.order(0, side)
        torch.driver.write(side, block, size, 2)
        torch.record_stream(block, side)
        torch.free(block)
    torch.record_stream(12345, side)  # memory of another library


def test_running_out_throws_pytorchs_type_and_harms_nothing(torch):
    kept = torch.written(6 * MIB, value=7)
    for size in (4 * MIB, 1 << 50, (1 << 64) - 1):
        with pytest.raises(CaughtError, match=r"^OutOfMemoryError: CUDA out of memory.*no room"):
            torch.allocate(size)
    with pytest.raises(CaughtError, match=r"^RuntimeError: custrata: .*99"):
        torch.allocate(1, device=99)
    assert torch.driver.first_byte(0, kept) == 7
    assert torch._C._cuda_memoryStats(0)["num_ooms"] == 3
    torch.free(kept, torch.written(2 * MIB))


def test_a_graph_keeps_its_temporaries_until_it_is_gone(torch):
    origin, elsewhere = torch.driver.stream(), torch.driver.stream()
    torch.free(torch.written(8 * MIB))
    result = torch.allocate(2 * MIB, elsewhere)
    with torch.graph(origin, pool=1) as graph:
        for value in range(10):
            temporary = torch.written(4 * MIB, origin, value)
            torch.driver.copy(result, temporary, 2 * MIB, origin)
            torch.free(temporary)
    torch.empty_cache()
    for stream in (0, origin):
        with pytest.raises(CaughtError, match="OutOfMemoryError"):
            torch.allocate(4 * MIB, stream)
    graph.replay(elsewhere)
    torch.free(torch.written(2 * MIB, origin))
    assert torch.driver.first_byte(elsewhere, result) == 9
    graph.replay(elsewhere)
    torch.free(result)
    graph.destroy()


def test_a_graph_gets_memory_only_when_its_earlier_work_is_done(torch):
    origin = torch.driver.stream()
    torch.driver.stall(0, 0.1)
    torch.free(torch.written(8 * MIB))
    with torch.graph(origin, pool=1) as graph:
        result = torch.written(8 * MIB, origin, 4)
    graph.replay(origin)
    assert torch.driver.first_byte(origin, result) == 4
    torch.free(result)
    graph.destroy()


def test_a_capture_survives_other_threads_side_streams_and_frees(torch):
    origin, side, idle = (torch.driver.stream() for _ in range(3))
    older = [torch.written(MIB, stream) for stream in (0, origin, side)]
    torch.record_stream(older[0], side)
    torch.free(torch.written(5 * MIB, origin))

    def backward():
        cuda = torch.driver
        shared = torch.written(MIB, origin)
        cuda.order(origin, side)
        torch.record_stream(shared, side)
        own = torch.allocate(MIB, side)
        cuda.copy(own, shared, MIB, side)
        torch.free(shared, own, *older)
        torch.free(torch.written(MIB, origin), torch.written(MIB, idle))
        torch.empty_cache()
        cuda.order(side, origin)

    torch.empty_cache()
    with torch.graph(origin, pool=1) as graph, ThreadPoolExecutor(1) as autograd:
        autograd.submit(backward).result()
    graph.replay(origin)
    graph.destroy()


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_graphs_share_memory_only_if_they_name_one_pool(torch, on_side_stream):
    origin, side, graphs, places = torch.driver.stream(), torch.driver.stream(), [], []
    stream = side if on_side_stream else origin
    for pool in (1, 2, 1):
        with torch.graph(origin, pool) as graph:
            torch.driver.order(origin, side)
            places.append(torch.written(4 * MIB, stream))
            torch.free(places[-1])
            torch.driver.order(side, origin)
        graphs.append(graph)
    assert places[0] == places[2] != places[1]
    graphs[0].destroy()
    graphs[1].destroy()
    eventually(lambda: not torch.is_empty() and torch.figure("reserved_bytes") == 4 * MIB)
    graphs[2].replay(0)
    graphs[2].destroy()


def test_a_graphs_result_outlives_it_and_may_be_read_on_the_default_stream(torch):
    origin, other = torch.driver.stream(), torch.driver.stream()
    with torch.graph(origin, pool=1) as graph:
        result = torch.written(8 * MIB, origin, 5)
    graph.replay(0)
    graph.destroy()
    assert not torch.is_empty() and torch.driver.first_byte(0, result) == 5
    torch.driver.write(0, result, 8 * MIB)
    torch.free(result)

    def is_used_again():
        with contextlib.suppress(CaughtError):
            torch.free(torch.written(8 * MIB, other))
            return True

    eventually(is_used_again)


def test_statistics_and_limits_are_what_pytorch_asks_for(torch):
    torch.free(torch.allocate(3 * MIB))
    block, size = torch.allocate(1000), c_size_t()
    assert (torch.figure("allocated_bytes"), torch.figure("requested_bytes")) == (1024, 1000)
    assert (torch.figure("allocated_bytes", "peak"), torch.figure("allocation")) == (3 * MIB, 1)
    assert torch.hook("set_base_alloc_fn", block, ctypes.byref(size)) == block
    assert (size.value, torch.library.largest_workspace(0)) == (1024, 8 * MIB - 1024)
    torch.empty_cache()
    assert torch.figure("reserved_bytes", "peak") == 4 * MIB
    torch._C._cuda_resetPeakMemoryStats(0)
    assert torch.figure("reserved_bytes", "peak") == torch.figure("reserved_bytes") == 2 * MIB
    torch.install(limit=4 * MIB)
    assert torch.library.largest_workspace(0) == 4 * MIB - 1024
    torch.hook("set_memory_fraction_fn", 1.0, 0)
    torch.free(block, torch.allocate(16 * MIB))
    torch.hook("set_memory_fraction_fn", 0.0, 0)
    with pytest.raises(CaughtError, match="limit of 0 B"):
        torch.allocate(1)


def test_each_device_has_a_pool_that_its_peers_can_reach(torch, make_runtime, driver):
    if custrata.device_count(driver) < 2:
        pytest.skip("needs two GPUs")
    near = torch.written(8 * MIB, value=3)
    torch.driver.call("cuCtxSynchronize")
    second = Cuda(make_runtime(1))
    stream = second.stream()
    calls = torch.runtime.stats()["device_pool"]["driver_calls"]
    far = torch.allocate(8 * MIB, stream, device=1)
    # Only a kernel would notice the missing access, so look for the calls that grant it.
    assert torch.runtime.stats()["device_pool"]["driver_calls"] > calls
    with pytest.raises(CaughtError, match="limit of 8 MiB"):
        torch.allocate(1, stream, device=1)
    second.copy(far, near, 8 * MIB, stream)
    second.write(stream, near, 8 * MIB)
    torch.record_stream(near, stream)
    torch.free(near)
    torch.free(torch.allocate(8 * MIB))
    assert second.first_byte(stream, far) == 3
    torch.free(far, device=1)
    torch.empty_cache()
    second.close()


def test_a_forked_child_is_refused_and_frees_nothing(torch):
    block = torch.allocate(1)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        try:
            torch.free(block)
            torch.allocate(1)
        except CaughtError as error:
            os._exit("forked child" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    torch.free(block)


def test_a_call_that_cannot_work_says_why(torch_library):
    torch = Torch(torch_library)
    with pytest.raises(custrata.InvalidInputError, match="simulated memory"):
        torch.install(runtime=custrata.Runtime(driver="sim"))
    with pytest.raises(custrata.InvalidInputError):
        torch.install(limit="plenty")
    torch.is_initialized = True
    with pytest.raises(custrata.Error, match=r"install\(\) earlier"):
        torch.install()
    torch.version.cuda = None
    with pytest.raises(custrata.Error, match="without CUDA"):
        torch.install()
    assert torch.hooks == {}


def test_a_release_that_lacks_a_hook_keeps_its_own_allocator(torch_library, monkeypatch):
    torch = Torch(torch_library)
    torch._C._cuda_changeCurrentAllocator = pytest.fail
    monkeypatch.delitem(SIGNATURES, "set_record_stream_fn")
    with pytest.raises(custrata.Error, match=r"PyTorch 0\.1 lacks set_record_stream_fn"):
        torch.install()
    assert torch._C._cuda_memoryStats is None
    _native._Allocator.stop_serving_torch()


def test_a_release_with_other_symbols_loses_only_conveniences(torch, torch_library):
    other = Torch(torch_library)
    other._C.__file__, other.driver = "libc.so.6", torch.driver
    other.install(runtime=torch.runtime)
    streams = [0, torch.driver.stream(), torch.driver.stream()]
    for value, stream in enumerate(streams * 2):
        other.free(other.written(8 * MIB, stream, value))
    with pytest.raises(CaughtError, match=r"^RuntimeError: CUDA out of memory"):
        other.allocate(9 * MIB)
    with other.graph(streams[1], pool=1) as graph:
        other.free(other.written(8 * MIB, streams[1]))
    with pytest.raises(CaughtError, match="out of memory"):
        other.allocate(1)
    graph.replay(streams[1])
    graph.destroy()
    eventually(other.is_empty)


def test_the_pool_cannot_be_changed_later(torch, make_runtime):
    with pytest.raises(custrata.InvalidInputError, match="in the first call"):
        torch.install(runtime=make_runtime())


def test_captures_use_the_memory_of_graphs_that_have_ended(torch):
    stream = torch.driver.stream()
    torch.install(limit="64MiB")
    for pool in range(1, 40):
        with torch.graph(stream, pool) as graph:
            torch.free(torch.written(4 * MIB, stream))
        graph.replay(stream)
        graph.destroy()
        # The driver reports the end from a thread of its own.
        time.sleep(0.005)
    assert torch.figure("reserved_bytes", "peak") <= 32 * MIB
