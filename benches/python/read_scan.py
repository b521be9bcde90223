"""Sums stored parts with PyTorch in a read-only scan, which has to look for writes to them.

The baselines do the same work on PyTorch's own memory. The two sides take turns, and each counts
with its median.
"""

import statistics
import time
from collections.abc import Callable

import torch

import custrata

PART_BYTES = 128 << 20
BUDGET_PARTS = 16
PASSES = 3
ROUNDS = 5
TARGET = 0.95

Work = Callable[[], None]


def median_seconds(*sides: Work) -> list[float]:
    def timed(work: Work) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    # The first round is a warm-up.
    rounds = [[timed(work) for work in sides] for _ in range(1 + ROUNDS)][1:]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def report(work: str, ours: float, baseline: str, theirs: float, target: float | None) -> None:
    verdict = ""
    if target:
        verdict = f"at least {target}: {'met' if ours >= target * theirs else 'MISSED'}"
    rates = f"{ours / 1e9:.1f} GB/s | {baseline} {theirs / 1e9:.1f} GB/s"
    print(f"| {work} | {rates} | {ours / theirs:.3f} | {verdict} |")


def main() -> None:
    count = 4 * BUDGET_PARTS
    # Packing would download the parts once, which looks like the write-back that must not happen.
    gpu = custrata.Runtime(
        device_budget=BUDGET_PARTS * PART_BYTES,
        pinned_budget=(count + 1) * PART_BYTES,
        compression=False,
    )
    source = torch.rand(PART_BYTES // 4).pin_memory()
    parts = [gpu.store(source) for _ in range(count)]
    tensors = [source.cuda() for _ in range(BUDGET_PARTS // 2)]
    uploaded: list[int] = []

    def scan(chosen: list[custrata.Stored], passes: int) -> None:
        for view in gpu.scan(chosen, passes=passes):
            tensor = torch.from_dlpack(view)
            tensor.sum()

    def scan_all() -> None:
        before = gpu.stats()["storage"]["uploaded_bytes"]
        scan(parts, PASSES)
        uploaded.append(gpu.stats()["storage"]["uploaded_bytes"] - before)

    def upload() -> None:
        for _ in range(count):
            tensors[0].copy_(source, non_blocking=True)

    def sum_tensors() -> None:
        for tensor in tensors * 50:
            tensor.sum()

    print("| Work | custrata | Baseline | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    ours, theirs = median_seconds(scan_all, upload)
    link = count * PART_BYTES / theirs
    work = "Read-only scan through PyTorch, 4 times the budget"
    report(
        f"{work}: uploads", statistics.median(uploaded[1:]) / ours, "pinned upload", link, TARGET
    )
    report(f"{work}: rate", PASSES * count * PART_BYTES / ours, "pinned upload", link, None)

    ours, theirs = median_seconds(lambda: scan(parts[: len(tensors)], 50), sum_tensors)
    read = 50 * len(tensors) * PART_BYTES
    report("The same within the budget", read / ours, "PyTorch's own tensors", read / theirs, None)
    assert gpu.stats()["storage"]["device"]["bytes_out"] == 0, "an unchanged part was written back"


if __name__ == "__main__":
    main()
