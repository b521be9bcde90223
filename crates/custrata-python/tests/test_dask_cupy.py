"""CuPy itself, in two workers that share the first GPU."""

import dask.array as da
import numpy as np
import pytest
from dask_support import LOOPBACK, MIB
from distributed import Client, wait

from custrata.dask import LocalCluster

BUDGET = 64 * MIB
LENGTH = BUDGET // 8 // 8


@pytest.fixture(scope="module")
def cupy(real_gpu):
    return pytest.importorskip("cupy")


@pytest.fixture(scope="module")
def client(cupy):
    budgets = {"device_budget": BUDGET, "pinned_budget": BUDGET, "host_budget": BUDGET}
    limit = {"CUSTRATA_DEVICE_POOL_LIMIT": 2 * BUDGET}
    cluster = LocalCluster(devices=[0, 0], env=limit, **budgets, **LOOPBACK)
    with cluster, Client(cluster) as client:
        yield client


def stats(dask_worker):
    return dask_worker.runtime.stats()["storage"]


def test_chunks_spill_to_the_disk_and_cross_between_workers(client, cupy):
    pytest.importorskip("numba.cuda", reason="Dask sends CuPy arrays with Numba")
    count = 96 * LENGTH
    x = da.arange(count, chunks=LENGTH, like=cupy.empty(0)).persist()
    wait(x)
    assert any(tiers["disk"]["bytes"] for tiers in client.run(stats).values())
    assert int((x + x[::-1] != count - 1).sum().compute()) == 0

    source, target = client.run(stats)
    sent = client.submit(cupy.arange, 12, workers=[source])
    received = client.submit(
        lambda array: (type(array).__module__, array.get()), sent, workers=[target]
    )
    assert received.result()[0] == "cupy"
    np.testing.assert_array_equal(received.result()[1], np.arange(12))


def slowly_add_one(array, synchronize):
    import cupy

    kernel = cupy.ElementwiseKernel(
        "int64 x",
        "int64 y",
        "y = x + 1; if (i == 0) { y = -1; for (auto t = clock64(); clock64() - t < 4000000;);"
        " *(volatile long long *)&y = x + 1; }",
        "slowly_add_one",
    )
    stream = cupy.cuda.Stream(non_blocking=True)
    if not synchronize:
        stream.use()
        return kernel(array)
    with stream:
        result = kernel(array)
    stream.synchronize()
    return result


@pytest.mark.parametrize("synchronize", [False, True])
def test_tasks_on_non_blocking_streams_are_ordered(client, cupy, synchronize):
    here = {"workers": [min(client.run(stats))], "pure": False}
    arrays = client.map(cupy.full, [LENGTH] * 12, range(12), **here)
    for _ in range(3):
        wait(arrays)
        arrays = client.map(slowly_add_one, arrays, synchronize=synchronize, **here)
    ranges = client.map(lambda array: (int(array.min()), int(array.max())), arrays, **here)
    assert client.gather(ranges) == [(i + 3, i + 3) for i in range(12)]


def test_a_large_temporary_makes_results_spill(client, cupy):
    worker = max(client.run(stats))
    here = {"workers": [worker], "pure": False}
    arrays = client.map(cupy.full, [LENGTH] * 7, range(7), **here)
    wait(arrays)
    assert client.run(stats)[worker]["device"]["bytes"] > BUDGET // 2
    size = 3 * BUDGET // 2
    assert client.submit(lambda: cupy.empty(size, "u1").nbytes, **here).result() == size
    assert client.run(stats)[worker]["device"]["bytes"] <= BUDGET // 2
    assert client.gather(client.map(lambda array: int(array[-1]), arrays, **here)) == [*range(7)]


def add_one_in_place(array):
    array += 1
    return array


def test_views_share_their_inputs_bytes_unless_the_task_changed_them(client, cupy):
    worker = min(client.run(stats))
    here = {"workers": [worker], "pure": False}
    base = client.submit(cupy.ones, (512, 512), **here)
    wait(base)
    before = client.run(stats)[worker]["objects"]
    makers = [lambda x: x, lambda x: x.T, lambda x: x[::-1, 1:]]
    views = [client.submit(make, base, **here) for make in makers]
    changed = client.submit(add_one_in_place, views[1], **here)
    wait([*views, changed])
    assert client.run(stats)[worker]["objects"] <= before + 1
    means = client.map(lambda array: float(array.mean()), [base, *views, changed], **here)
    assert client.gather(means) == [1, 1, 1, 1, 2]
