"""Fits a linear model to four times more rows than the device budget holds.

The rows are stored in parts. A scan brings each to the GPU, where CuPy uses it with no copy while
the next ones are on their way. On the simulator, where CuPy cannot run, NumPy stands in.
"""

import argparse

import numpy as np

import custrata

MIB = 1 << 20
COLUMNS = 32  # The last is the target.
PARTS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--driver", choices=["cuda", "sim"], default="cuda")
    parser.add_argument("--budget-mib", type=int, default=256, help="the device budget")
    options = parser.parse_args()
    if options.budget_mib < 1:
        parser.error("the budget must be at least 1 MiB")
    gpu = custrata.Runtime(driver=options.driver, device_budget=options.budget_mib * MIB)
    if options.driver == "cuda":
        from cupy import from_dlpack as as_array
    else:
        as_array = np.asarray

    random = np.random.default_rng(0)
    weights = random.standard_normal(COLUMNS - 1, np.float32)
    parts = []
    for _ in range(PARTS):
        rows = random.standard_normal((options.budget_mib * MIB // PARTS // COLUMNS, COLUMNS), "f4")
        rows[:, -1] = rows[:, :-1] @ weights + 0.01 * rows[:, -1]
        parts.append(gpu.store(rows))

    products = sum(rows.T @ rows for rows in map(as_array, gpu.scan(parts)))

    gram = gpu.array(products).numpy().astype(np.float64)
    fitted = np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
    stored = sum(part.nbytes for part in parts)
    peak = gpu.stats()["storage"]["device"]["peak_bytes"]
    print(f"{stored / MIB:g} MiB of rows, at most {-(-peak // MIB)} MiB on the device")
    print(f"largest error of a weight: {np.abs(fitted - weights).max():.1e}")


if __name__ == "__main__":
    main()
