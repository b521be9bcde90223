"""The simulator's PTX interpreter against Numba's CUDA simulator, on one core, with every check on.

    cargo build --release -p custrata-sim-dylib
    python benches/python/interpreter.py target/release/libcustrata_sim_dylib.so

It needs NumPy and Numba, and no GPU. Times are of the processor, so a busy machine matters little.
"""

import ctypes as C
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
from numba import cuda, float32

BLOCK = 256
SIZES = 400 * BLOCK, 4000 * BLOCK, 40000 * BLOCK


def saxpy(x: Any, y: Any) -> None:
    i = cuda.grid(1)
    if i < len(x):
        y[i] += 2 * x[i]


def reduce(x: Any, y: Any) -> None:
    tile, t = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x
    tile[t] = x[cuda.grid(1)]
    cuda.syncthreads()
    gap = BLOCK // 2
    while gap > 0:
        if t < gap:
            tile[t] += tile[t + gap]
        cuda.syncthreads()
        gap //= 2
    if t == 0:
        y[cuda.blockIdx.x] = tile[0]


def check(name: str, y: Any) -> None:
    assert (y == 3).all() if name == "saxpy" else (y[: len(y) // BLOCK] == BLOCK).all()


def with_numba(name: str, threads: int) -> float:
    x, y = np.ones((2, threads), "f4")
    kernel = cuda.jit(globals()[name])
    start = time.process_time()
    kernel[threads // BLOCK, BLOCK](x, y)
    seconds = time.process_time() - start
    check(name, y)
    return seconds


def with_ours(library: str, name: str, threads: int) -> tuple[float, int]:
    """Seconds for a launch, and the most bytes that it adds to the process."""
    cu = C.CDLL(library)
    context, module, kernel = C.c_void_p(), C.c_void_p(), C.c_void_p()
    assert not cu.cuInit(0) and not cu.cuDevicePrimaryCtxRetain(C.byref(context), 0)
    assert not cu.cuCtxSetCurrent(context)
    assert not cu.cuModuleLoadData(C.byref(module), Path(__file__).with_suffix(".ptx").read_bytes())
    assert not cu.cuModuleGetFunction(C.byref(kernel), module, name.encode())
    ones, size = np.ones(threads, "f4"), C.c_size_t(4 * threads)
    x, y, count = C.c_uint64(), C.c_uint64(), C.c_int(threads)
    for buffer in x, y:
        assert not cu.cuMemAlloc_v2(C.byref(buffer), size)
        assert not cu.cuMemcpyHtoD_v2(buffer, C.c_void_p(ones.ctypes.data), size)
    assert not cu.cuCtxSynchronize()
    arguments = (C.c_void_p * 3)(*map(C.addressof, (x, y, count)))
    Path("/proc/self/clear_refs").write_text("5")
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    start = time.process_time()
    shape = threads // BLOCK, 1, 1, BLOCK, 1, 1
    assert not cu.cuLaunchKernel(kernel, *shape, 0, None, arguments, None)
    assert not cu.cuCtxSynchronize()
    seconds = time.process_time() - start
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    assert not cu.cuMemcpyDtoH_v2(C.c_void_p(ones.ctypes.data), y, size)
    check(name, ones)
    return seconds, peak - before


def in_new_process(library: str, name: str, threads: int) -> list[float]:
    """Each launch runs in a new process, so that it pays for its own memory."""
    command = [sys.executable, __file__, library, name, str(threads)]
    runs = [subprocess.check_output(command).split() for _ in range(3)]
    return [statistics.median(map(float, column)) for column in zip(*runs, strict=True)]


def main(library: str) -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print("| Kernel | Threads | ns each | Numba's | Ratio (2,000) | Growth (12) | Bytes a thread |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name in "saxpy", "reduce":
        theirs, last = with_numba(name, 4 * BLOCK) / (4 * BLOCK), None
        for threads in SIZES:
            seconds, added = in_new_process(library, name, threads)
            ours, growth = seconds / threads, f"{seconds / last:.1f}" if last else ""
            figures = f"{ours * 1e9:.0f} | {theirs * 1e9:,.0f} | {theirs / ours:,.0f}"
            print(f"| {name} | {threads:,} | {figures} | {growth} | {added / threads:.1f} |")
            last = seconds


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(sys.argv[1])
    else:
        print(*with_ours(sys.argv[1], sys.argv[2], int(sys.argv[3])))
