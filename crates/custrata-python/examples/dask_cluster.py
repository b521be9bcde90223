"""Standardises a matrix four times the GPUs' budgets, with a Dask worker for each GPU.

    python examples/dask_cluster.py [--driver sim]

The chunks are CuPy arrays. The simulator cannot run CuPy, so there they are NumPy arrays.
"""

import argparse
import importlib

import dask.array as da
import numpy as np
from distributed import Client

from custrata.dask import LocalCluster, Worker

MIB = 1 << 20
COLUMNS = 1024


def peak_mib(dask_worker: Worker) -> dict[str, int]:
    stats = dask_worker.runtime.stats()["storage"]
    return {tier: stats[tier]["peak_bytes"] // MIB for tier in ("device", "pinned", "disk")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--driver", choices=["cuda", "sim"], default="cuda")
    driver = parser.parse_args().driver
    on_gpu = driver == "cuda"
    xp = importlib.import_module("cupy" if on_gpu else "numpy")
    budget = (256 if on_gpu else 4) * MIB

    cluster = LocalCluster(
        device_budget=budget,
        pinned_budget=2 * budget,
        host_budget=0,
        driver=driver,
        dashboard_address=None,
    )
    with cluster, Client(cluster) as client:
        rows = 4 * len(cluster.workers) * budget // (8 * COLUMNS)
        column = da.arange(rows, dtype=float, chunks=budget // 8 // (8 * COLUMNS))
        column = column[:, None].map_blocks(xp.asarray)
        x = (column * xp.arange(1, COLUMNS + 1)).persist()

        scores = (x - x.mean(axis=0)) / x.std(axis=0)
        means = scores.mean(axis=1).map_blocks(xp.asnumpy if on_gpu else np.asarray).compute()

        expected = np.arange(rows)
        np.testing.assert_allclose(means, (expected - expected.mean()) / expected.std(), atol=1e-9)
        print(f"standardised {x.nbytes // MIB} MiB correctly")
        for address, peaks in client.run(peak_mib).items():
            print(f"{address} peaked at {peaks} MiB")


if __name__ == "__main__":
    main()
