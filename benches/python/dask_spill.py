"""A CuPy-backed `dask.array` job four times the device budget, under three stores.

    python benches/python/dask_spill.py [--budget 1536MiB]

Each store runs in a process of its own, on one worker with one thread and no disk. dask-cuda
is left out unless it is installed.
"""

from __future__ import annotations

import argparse
import importlib.util
import subprocess
import sys
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator, MutableMapping
from typing import Any

import numpy as np

STORES = ("custrata", "asnumpy", "dask-cuda")
COLUMNS = 4096
TARGET = 3


class AsnumpyStore(MutableMapping[Hashable, Any]):
    """Spills the least recently used CuPy array by `cupy.asnumpy`.

    Like custrata it keeps the host copy, so an array is downloaded at most once.
    """

    def __init__(self, budget: int) -> None:
        import cupy

        self.cupy, self.free_bytes = cupy, budget
        self.on_device: OrderedDict[Hashable, Any] = OrderedDict()
        self.on_host: dict[Hashable, Any] = {}
        self.is_cupy: dict[Hashable, bool] = {}

    def evict_for(self, size: int) -> None:
        self.free_bytes -= size
        while self.free_bytes < 0 and self.on_device:
            key, array = self.on_device.popitem(last=False)
            self.free_bytes += array.nbytes
            if key not in self.on_host:
                self.on_host[key] = self.cupy.asnumpy(array)

    def __setitem__(self, key: Hashable, value: Any) -> None:
        if key in self:
            del self[key]
        self.is_cupy[key] = isinstance(value, self.cupy.ndarray)
        if self.is_cupy[key]:
            self.evict_for(value.nbytes)
            self.on_device[key] = value
        else:
            self.on_host[key] = value

    def __getitem__(self, key: Hashable) -> Any:
        if not self.is_cupy[key]:
            return self.on_host[key]
        if key not in self.on_device:
            self.evict_for(self.on_host[key].nbytes)
            self.on_device[key] = self.cupy.asarray(self.on_host[key])
        self.on_device.move_to_end(key)
        return self.on_device[key]

    def __delitem__(self, key: Hashable) -> None:
        del self.is_cupy[key]
        self.on_host.pop(key, None)
        if key in self.on_device:
            self.free_bytes += self.on_device.pop(key).nbytes

    def __contains__(self, key: object) -> bool:
        return key in self.is_cupy

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.is_cupy)

    def __len__(self) -> int:
        return len(self.is_cupy)


def start_cluster(store: str, budget: int) -> Any:
    options: dict[str, Any] = {
        "n_workers": 1,
        "threads_per_worker": 1,
        "memory_limit": max(32 * budget, 16 << 30),
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    if store == "custrata":
        import custrata.dask

        return custrata.dask.LocalCluster(device_budget=budget, **options)
    if store == "dask-cuda":
        import dask_cuda

        return dask_cuda.LocalCUDACluster(device_memory_limit=budget, **options)
    import distributed

    return distributed.LocalCluster(data=(AsnumpyStore, {"budget": budget}), **options)


def outer(rows: Any, columns: Any) -> Any:
    import cupy

    return cupy.asarray(rows) * cupy.asarray(columns)


def job(size: int, chunk: int) -> float:
    """Builds a matrix, standardises its columns and sums its rows; gives the seconds."""
    import cupy
    import dask.array as da
    from distributed import wait

    random = np.random.default_rng(0)
    rows, columns = random.random((size // (8 * COLUMNS), 1)), 1 + random.random(COLUMNS)
    chunk_rows = chunk // (8 * COLUMNS)

    start = time.perf_counter()
    x = da.from_array(rows, chunks=(chunk_rows, 1))
    chunks = (x.chunks[0], (COLUMNS,))
    x = x.map_blocks(outer, columns, chunks=chunks, meta=cupy.empty((0, 0))).persist()
    mean, deviation = x.mean(axis=0).persist(), x.std(axis=0).persist()
    wait([mean, deviation])
    x = ((x - mean) / deviation).persist()
    wait(x)
    sums = x.sum(axis=1).map_blocks(cupy.asnumpy, meta=np.empty(0)).compute()
    seconds = time.perf_counter() - start

    expected = COLUMNS * (rows[:, 0] - rows.mean()) / rows.std()
    np.testing.assert_allclose(sums, expected, atol=1e-5)
    return seconds


def measure(store: str, budget: int, runs: int) -> None:
    """Prints a line when it is warm, waits for its input to close, and prints the best time."""
    from distributed import Client

    chunk = budget // 8
    with start_cluster(store, budget) as cluster, Client(cluster) as client:
        # Compiles the kernels; nothing spills yet.
        job(chunk // 2, chunk // 64)
        job(2 * chunk, chunk)
        print(flush=True)
        sys.stdin.read()
        seconds = []
        for _ in range(runs):
            while any(client.has_what().values()):
                time.sleep(0.01)
            seconds.append(job(4 * budget, chunk))
        print(min(seconds), flush=True)


def main() -> int:
    from dask.utils import format_bytes, parse_bytes

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=parse_bytes, default="1536MiB", help="on the device")
    parser.add_argument("--runs", type=int, default=1, help="the best of them counts")
    parser.add_argument("--only", choices=STORES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.budget < 64 << 20 or args.runs < 1:
        parser.error("--budget must be at least 64MiB, and --runs at least 1")
    if args.only:
        measure(args.only, args.budget, args.runs)
        return 0

    # The clusters start together, and are timed one at a time.
    command = [sys.executable, __file__, *sys.argv[1:], "--only"]
    children = {
        store: subprocess.Popen([*command, store], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        for store in STORES
        if store != "dask-cuda" or importlib.util.find_spec("dask_cuda")
    }
    for child in children.values():
        assert child.stdout
        child.stdout.readline()
    seconds: dict[str, float | None] = {}
    for store, child in children.items():
        output, _ = child.communicate()
        seconds[store] = None if child.returncode else float(output.splitlines()[-1])
        print(f"{store}: {seconds[store] or 'failed'}", file=sys.stderr)
    report(f"Dask job of {format_bytes(4 * args.budget)}, 4 times the budget", seconds)
    return 0 if all(seconds.values()) else 1


def report(work: str, seconds: dict[str, float | None]) -> None:
    print("| Work | custrata | Baseline | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    ours = seconds["custrata"]
    for store, theirs in seconds.items():
        if store != "custrata" and ours and theirs:
            ratio = theirs / ours
            verdict = "met" if ratio >= TARGET else "MISSED"
            target = f"at least {TARGET}: {verdict}" if store == "asnumpy" else ""
            print(f"| {work} | {ours:.2f} s | {store} {theirs:.2f} s | {ratio:.2f} | {target} |")


if __name__ == "__main__":
    sys.exit(main())
