"""CuPy itself on our pool."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from allocator_support import MIB, in_own_process, run_example
from support import eventually

import custrata

with_cupy = in_own_process("cupy")
SLOW_COPY = """extern "C" __global__ void slow_copy(const int* source, int* target) {
    for (long long start = clock64(); clock64() - start < 20000000;) {}
    *target = *(const volatile int*)source;
}"""


def test_the_example_runs_and_exits_cleanly(real_gpu):
    run_example("cupy_pool.py", "cupy")


@with_cupy
def test_memory_passes_safely_between_all_kinds_of_stream(cupy):
    custrata.cupy.install(limit="66MiB")
    slow_copy, seen = cupy.RawKernel(SLOW_COPY, "slow_copy"), cupy.zeros(16, dtype="int32")
    cupy.cuda.Device().synchronize()
    kinds = [
        lambda: cupy.cuda.Stream(non_blocking=True),
        lambda: cupy.cuda.Stream.ptds,
        lambda: cupy.cuda.Stream.from_external(cupy.cuda.Stream(non_blocking=True)),
        lambda: cupy.cuda.Stream.null,
    ]

    def fill_and_read_late(value):
        with kinds[value % len(kinds)]():
            slow_copy((1,), (1,), (cupy.full(16 * MIB, value, dtype="int32"), seen[value:]))

    for value in range(len(seen)):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(fill_and_read_late, value).result()
    cupy.cuda.Device().synchronize()
    assert seen.tolist() == list(range(len(seen)))


@with_cupy
def test_running_out_raises_cupys_error(cupy):
    custrata.cupy.install(limit="64MiB")
    kept = cupy.ones(32 * MIB, dtype="uint8")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit set to: 67,108,864"):
        cupy.empty(48 * MIB, dtype="uint8")
    assert custrata.cupy.stats()["requested_bytes"] == 32 * MIB
    assert cupy.get_default_memory_pool().used_bytes() == 32 * MIB
    assert cupy.empty(0).size == 0 and kept[-1] == 1
    assert cupy.sort(cupy.arange(1000)[::-1]).tolist() == list(range(1000))
    del kept
    assert custrata.cupy.trim() >= 32 * MIB
    assert custrata.cupy.stats()["reserved_bytes"] == 0


@with_cupy
def test_a_graph_keeps_its_temporaries_and_gives_them_back(cupy):
    custrata.cupy.install()
    with cupy.cuda.Stream() as stream:
        inputs = cupy.ones(4 * MIB, dtype="float32")
        result = (inputs + 1) + 1
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        result = (inputs + 1) + 2
        graph = stream.end_capture()
        bystanders = [cupy.zeros_like(inputs) for _ in range(4)]
        graph.launch(stream)
        assert (result.get() == 4).all()
        assert not any(bystander.get().any() for bystander in bystanders)
    del graph, inputs, result, bystanders
    eventually(lambda: custrata.cupy.trim() == custrata.cupy.stats()["reserved_bytes"] == 0)


@with_cupy
def test_the_default_pools_limit_still_applies(cupy):
    earlier = cupy.get_default_memory_pool()
    earlier.set_limit(size=64 * MIB)
    old = cupy.empty(16 * MIB, dtype="uint8")
    custrata.cupy.install()
    for pool, limit in [(earlier, 64), (cupy.get_default_memory_pool(), 32)]:
        pool.set_limit(size=limit * MIB)
        cupy.empty((limit - 16) * MIB, dtype="uint8")
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit set to"):
            cupy.empty((limit - 15) * MIB, dtype="uint8")
    pool.set_limit()
    cupy.empty(100 * MIB, dtype="uint8")
    del old
    pool.free_all_blocks()
    assert isinstance(pool, cupy.cuda.MemoryPool) and pool.total_bytes() == pool.free_bytes() == 0


@with_cupy
def test_the_default_pool_allocates_from_ours_and_leaves_out_its_other_users(cupy):
    runtime = custrata.Runtime()
    custrata.cupy.install(runtime=runtime)
    pool, stored = cupy.get_default_memory_pool(), runtime.store(np.ones(30 * MIB, "u1"))
    stored.read()
    array = cupy.ndarray(MIB, "int32", pool.malloc(4 * MIB))
    array.fill(3)
    assert custrata.cupy.stats()["requested_bytes"] == pool.used_bytes() == 4 * MIB
    assert stored.is_in("device") and (array.get() == 3).all()
    assert pool.total_bytes() <= custrata.cupy.stats()["reserved_bytes"] - 30 * MIB
    free = pool.free_bytes()
    del array
    assert pool.free_bytes() == pool.total_bytes() == free + 4 * MIB
