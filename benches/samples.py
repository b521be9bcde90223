"""Writes the samples of real data that the compression benchmarks repeat.

Usage: python benches/samples.py FOLDER, and then CUSTRATA_TEST_DATA=FOLDER for the benchmarks.
Needs `pip install huggingface_hub numpy pyarrow tpchgen-cli`, and downloads 256 MiB.

Each file is little-endian values and nothing else, and its extension is their type.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download

# 8 MiB of weights, and 4.25 MiB of columns.
RUNS, RUN_LENGTH = 256, 1 << 14
ROWS = 1 << 16


def write_weights(folder: Path) -> None:
    """Takes runs from all over the model, whose tensors are all `bf16` and differ in scale."""
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    file = np.memmap(path, mode="r")
    values = file[8 + int(file[:8].view("<u8")[0]) :].view("<u2")
    spread = values[: len(values) // RUNS * RUNS].reshape(RUNS, -1)
    spread[:, :RUN_LENGTH].tofile(folder / "weights.bf16")


def write_columns(folder: Path) -> None:
    """Takes the first rows of TPC-H lineitem at scale 1, with money in cents and dates in days."""
    with tempfile.TemporaryDirectory() as tables:
        options = ["--scale-factor=1", "--tables=lineitem", "--parts=50", "--part=1"]
        subprocess.run(["tpchgen-cli", "parquet", *options, "--output-dir", tables], check=True)
        table = pq.read_table(Path(tables, "lineitem")).slice(0, ROWS)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_decimal(column.type):
            values = np.array([int(value * 100) for value in column.to_pylist()], "<i8")
        elif pa.types.is_date32(column.type):
            values = column.cast(pa.int32()).to_numpy()
        elif pa.types.is_integer(column.type):
            values = column.to_numpy()
        else:
            continue
        values.tofile(folder / f"{name}.i{8 * values.itemsize}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    target = Path(sys.argv[1])
    target.mkdir(parents=True, exist_ok=True)
    write_weights(target)
    write_columns(target)
