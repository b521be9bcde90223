"""Trains GPT-2 small under PyTorch's allocator, its expandable segments, and custrata's pool.

Each allocator has a process, and every run repeats the same steps from the same weights.

- Time: the processes take turns, and each step counts with its best time.
- Caps: each is a multiple of the most bytes that tensors hold at once, and limits what the
  allocator reserves, by `set_per_process_memory_fraction`. An empty allocator tries them from the
  lowest up, until three runs in a row finish.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

OURS, DEFAULT, EXPANDABLE = ALLOCATORS = ("custrata", "PyTorch", "expandable segments")
CAPS = (1.005, 1.01, 1.02, 1.03, 1.05, 1.075, 1.1, 1.15, 1.2, 1.25, 1.3, 1.4, 1.5, 2.0)
ROUNDS = 3
# Allocating is a small part of a step, whose time repeats to about this.
NOISE = 1.01
GIB = 1 << 30


@dataclass
class Run:
    losses: list[float]
    seconds: list[float]
    peak_live: int
    peak_reserved: int


def choose(allocator: str) -> None:
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{allocator == EXPANDABLE}"
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if allocator == OURS:
        import custrata.torch

        custrata.torch.install()
    import _train_gpt2

    _train_gpt2.be_deterministic()


def run(afresh: bool, cap: int | None = None) -> Run:
    import _train_gpt2
    import torch

    if afresh:
        _train_gpt2.start_afresh(cap)
    losses, seconds = _train_gpt2.train()
    stats = torch.cuda.memory_stats()
    return Run(losses, seconds, stats["requested_bytes.all.peak"], stats["reserved_bytes.all.peak"])


def run_under_lowest_cap(live: int, least: float) -> tuple[float, list[Run]]:
    """One run that fits can be luck, so a cap counts only if every round fits."""
    import torch

    for cap in CAPS[CAPS.index(least) :]:
        try:
            runs = [run(True, int(cap * live)) for _ in range(ROUNDS)]
        except torch.OutOfMemoryError:
            continue
        assert all(one.peak_reserved <= cap * live for one in runs), "the cap was not kept"
        return cap, runs
    raise RuntimeError(f"no run fits {CAPS[-1]} times the live bytes")


def milliseconds(runs: list[Run]) -> float:
    best = [min(times) for times in zip(*(run.seconds for run in runs), strict=True)]
    return 1e3 * sum(best) / len(best)


def report(
    work: str, figures: dict[str, float], unit: str, target: tuple[str, bool] | None
) -> None:
    for peer in (DEFAULT, EXPANDABLE):
        verdict = ""
        if target and peer == DEFAULT:
            verdict = f"{target[0]}: {'met' if target[1] else 'MISSED'}"
        ours, theirs = figures[OURS], figures[peer]
        cells = [work, f"{ours:.4g}{unit}", f"{peer} {theirs:.4g}{unit}", f"{ours / theirs:.3f}"]
        print("|", " | ".join([*cells, verdict]), "|")


def main() -> int:
    spawn = multiprocessing.get_context("spawn")
    workers = {name: ProcessPoolExecutor(1, spawn, choose, (name,)) for name in ALLOCATORS}
    # The first run also loads the kernels, so it is not timed.
    started = {name: worker.submit(run, False) for name, worker in workers.items()}
    first = {name: future.result() for name, future in started.items()}
    live = first[DEFAULT].peak_live

    cold: dict[str, list[Run]] = {name: [] for name in ALLOCATORS}
    warm: dict[str, list[Run]] = {name: [] for name in ALLOCATORS}
    for _ in range(ROUNDS):
        for runs, afresh in ((cold, True), (warm, False)):
            for name, worker in workers.items():
                runs[name].append(worker.submit(run, afresh).result())

    searches = {
        name: worker.submit(run_under_lowest_cap, live, CAPS[0]) for name, worker in workers.items()
    }
    found = {name: future.result() for name, future in searches.items()}
    # The searches shared the GPU, so each goes on alone from its cap, to be timed.
    caps: dict[str, float] = {}
    capped: dict[str, list[Run]] = {}
    for name, worker in workers.items():
        search = worker.submit(run_under_lowest_cap, live, found[name][0])
        caps[name], capped[name] = search.result()
    for worker in workers.values():
        worker.shutdown(wait=False)

    losses = first[DEFAULT].losses
    wrong = [
        name
        for name in ALLOCATORS
        for one in [first[name], *cold[name], *warm[name], *found[name][1], *capped[name]]
        if one.losses != losses
    ]
    print(
        f"{len(losses)} steps, loss {losses[0]:.6f} to {losses[-1]:.6f}; {live / GIB:.2f} GiB live"
    )
    print(f"Runs with other losses than PyTorch's first: {', '.join(wrong) or 'none'}\n")
    print("| Work | custrata | Baseline | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    step = {name: milliseconds(runs) for name, runs in warm.items()}
    is_no_slower = step[OURS] <= NOISE * step[DEFAULT]
    report("GPT-2 training step", step, " ms", (f"at most 1, within {NOISE - 1:.0%}", is_no_slower))
    for work, runs in (("from an empty allocator", cold), ("under each one's lowest cap", capped)):
        report(f"The same {work}", {name: milliseconds(runs[name]) for name in runs}, " ms", None)
    reserved = {name: runs[0].peak_reserved / live for name, runs in cold.items()}
    report("Reserved over live, no cap", reserved, "", None)
    report("Lowest cap that finishes, over live", caps, "", ("below 1", caps[OURS] < caps[DEFAULT]))
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
