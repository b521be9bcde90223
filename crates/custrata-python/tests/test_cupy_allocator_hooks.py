"""CuPy's allocator, called as CuPy calls it. The simulator reports any race that results."""

import gc
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from allocator_support import MIB, PER_THREAD, Cuda, allow_simulator, imported_over
from foreign import View
from support import eventually

import custrata


class Stream:
    def __init__(self, ptr, device_id=-1):
        self.ptr, self.device_id = ptr, device_id


class CupyOutOfMemoryError(MemoryError):
    pass


class MemoryPool:
    """CuPy's own, which holds 1 MiB of older arrays."""

    limit = 0

    def set_limit(self, size=None, fraction=None):
        self.limit = size or 0

    def get_limit(self):
        return self.limit

    def total_bytes(self):
        return MIB

    used_bytes = total_bytes

    def free_bytes(self):
        return 0

    def free_all_blocks(self, stream=None):
        pass


class Cupy:
    """Plays CuPy."""

    def __init__(self):
        self.current, self._default_memory_pool, self.__version__ = Stream(0), MemoryPool(), "13.0"
        self.cuda = SimpleNamespace(
            Stream=Stream,
            MemoryPool=MemoryPool,
            MemoryPointer=lambda memory, offset: memory,
            UnownedMemory=lambda ptr, size, owner, device: SimpleNamespace(ptr=ptr, owner=owner),
            get_current_stream=lambda device: self.current,
            set_allocator=lambda malloc: setattr(self, "malloc", malloc),
            memory=SimpleNamespace(OutOfMemoryError=CupyOutOfMemoryError),
        )
        self.get_default_memory_pool = lambda: self._default_memory_pool
        inner = {"cupy.cuda": self.cuda, "cupy.cuda.runtime": SimpleNamespace(getDevice=lambda: 0)}
        self.pool = imported_over("custrata.cupy", cupy=self, **inner)

    def stream(self):
        """As CuPy's, it is blocking, and is destroyed with its object."""
        stream = Stream(self.driver.blocking_stream(), device_id=0)
        weakref.finalize(stream, self.driver.destroy, stream.ptr)
        return stream

    def full(self, size, stream, value=1):
        self.current = stream
        try:
            memory = self.malloc(size)
        finally:
            self.current = None
        self.driver.write(stream.ptr, memory.ptr, size, value)
        return memory


@pytest.fixture
def cupy(make_runtime, monkeypatch):
    """Its pool has 8 MiB, so that memory has to be used again."""
    allow_simulator(monkeypatch)
    cupy = Cupy()
    cupy.runtime = make_runtime(device_pool_limit="8MiB")
    cupy.pool.install(runtime=cupy.runtime)
    cupy.driver = Cuda(cupy.runtime)
    yield cupy
    gc.collect()
    eventually(lambda: cupy.pool.trim() == cupy.pool.stats()["reserved_bytes"] == 0)
    assert cupy.driver.streams == []
    cupy.driver.close()
    vars(cupy).clear()


def test_memory_passes_between_streams_behind_their_work(cupy):
    external = Stream(cupy.driver.stream())
    for stream in [Stream(0), cupy.stream(), Stream(PER_THREAD), external, cupy.stream()] * 2:
        cupy.full(8 * MIB, stream)
    cupy.driver.destroy(external.ptr)


def test_streams_that_come_and_go_are_let_go_and_their_arrays_stay_valid(cupy):
    kept = cupy.full(MIB, cupy.stream(), 7)
    for value in range(100):
        cupy.full(MIB // 4, cupy.stream(), value)
        assert len(cupy.driver.streams) <= 34
    assert cupy.driver.first_byte(0, kept.ptr) == 7


def test_a_graph_keeps_its_temporaries_though_nothing_announces_the_capture(cupy):
    stream = cupy.stream()
    result = cupy.full(2 * MIB, stream)
    cupy.full(6 * MIB, Stream(0))
    cupy.pool.trim()
    with cupy.driver.capture(stream.ptr) as graph:
        for value in range(10):
            temporary = cupy.full(4 * MIB, stream, value)
            cupy.driver.copy(result.ptr, temporary.ptr, 2 * MIB, stream.ptr)
            del temporary
    with pytest.raises(CupyOutOfMemoryError):
        cupy.full(4 * MIB, stream)
    graph.replay(stream.ptr)
    assert cupy.driver.first_byte(stream.ptr, result.ptr) == 9
    graph.destroy()


def test_a_capture_of_a_blocking_stream_is_not_ruined_by_fencing_the_default_stream(cupy):
    stream = cupy.stream()
    cupy.full(2 * MIB, Stream(0))
    with cupy.driver.capture(stream.ptr) as graph:
        cupy.full(4 * MIB, stream)
    graph.replay(stream.ptr)
    graph.destroy()


def test_running_out_collects_garbage_and_then_raises_cupys_error(cupy):
    cycle = [cupy.full(6 * MIB, Stream(0))]
    cycle.append(cycle)
    del cycle
    kept = cupy.full(6 * MIB, Stream(0))
    with pytest.raises(CupyOutOfMemoryError) as raised:
        cupy.full(4 * MIB, Stream(0))
    assert raised.value.args == (4 * MIB, 6 * MIB, 8 * MIB)
    assert isinstance(raised.value.__cause__, custrata.OutOfMemoryError)
    assert cupy.pool.stats() == {
        "requested_bytes": 6 * MIB,
        "peak_requested_bytes": 6 * MIB,
        "reserved_bytes": 6 * MIB,
        "peak_reserved_bytes": 6 * MIB,
        "live_blocks": 1,
    }
    assert cupy.driver.first_byte(0, kept.ptr) == 1


def test_stored_objects_and_arrays_make_room_for_each_other(cupy):
    stream, values = cupy.stream(), np.arange(MIB, dtype="uint32")
    stored = cupy.runtime.store(values)
    for _ in range(2):
        stored.read()
        assert stored.is_in("device")
        cupy.full(8 * MIB, stream)
        assert not stored.is_in("device")
    assert (stored.read().numpy() == values).all()


def test_figures_need_the_pool_to_be_installed():
    with pytest.raises(custrata.InvalidInputError, match=r"custrata\.cupy\.install"):
        Cupy().pool.stats()


def test_the_default_pool_limits_counts_and_frees_both_pools(cupy):
    pool = cupy.get_default_memory_pool()
    pool.set_limit(size=4 * MIB)
    cycle = [cupy.full(3 * MIB, Stream(0))]
    cycle.append(cycle)
    del cycle
    kept = cupy.full(2 * MIB, Stream(0))
    with pytest.raises(CupyOutOfMemoryError) as raised:
        cupy.full(MIB + 1, Stream(0))
    assert raised.value.args == (MIB + 1, 3 * MIB, 4 * MIB)
    assert (pool.get_limit(), pool.used_bytes(), pool.free_bytes()) == (4 * MIB, 3 * MIB, 2 * MIB)
    pool.set_limit()
    cupy.full(6 * MIB, Stream(0))
    del kept, raised
    pool.free_all_blocks()
    assert pool.total_bytes() == MIB


def test_the_default_pool_counts_no_stored_object_as_free(cupy):
    pool, stored = cupy.get_default_memory_pool(), cupy.runtime.store(np.ones(3 * MIB, "u1"))
    stored.read()
    _kept = cupy.full(2 * MIB, Stream(0))
    assert stored.is_in("device") and cupy.pool.stats()["reserved_bytes"] == 6 * MIB
    assert (pool.used_bytes(), pool.free_bytes(), pool.total_bytes()) == (3 * MIB, MIB, 4 * MIB)


def test_the_default_pools_malloc_stays_in_the_pool(cupy):
    kept = cupy.get_default_memory_pool().malloc(2 * MIB)
    assert kept.ptr and cupy.pool.stats()["requested_bytes"] == 2 * MIB


def test_an_old_release_is_refused_by_name():
    cupy = Cupy()
    cupy.__version__ = "12.3.0"
    with pytest.raises(custrata.Error, match=r"CuPy 12\.3\.0.*install CuPy 13"):
        cupy.pool.install()
    assert not hasattr(cupy, "malloc")


def test_an_array_gets_the_room_of_a_view_that_has_just_gone(cupy):
    stored = cupy.runtime.store(np.ones(4 * MIB, "u1"))
    View.of(stored).close()
    cupy.full(8 * MIB, Stream(0))
    assert stored.numpy().all()


def test_captures_use_the_memory_of_graphs_that_have_ended(cupy):
    stream = cupy.stream()
    cupy.pool.install(limit="64MiB")
    for _ in range(40):
        cupy.full(1, stream)
        with cupy.driver.capture(stream.ptr) as graph:
            cupy.full(4 * MIB, stream)
        graph.replay(stream.ptr)
        graph.destroy()
        # The driver reports the end from a thread of its own.
        time.sleep(0.005)
    assert cupy.pool.stats()["peak_reserved_bytes"] <= 32 * MIB
