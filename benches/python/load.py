"""Loads a Llama-shaped .safetensors file into PyTorch tensors on the GPU.

Each load is the first in a new process, which already has its CUDA context. Ours includes making
the runtime, pinning its staging buffers and growing its pool. Peers that are not installed are left
out: `pip install safetensors instanttensor`.
"""

import argparse
import functools
import importlib.util
import json
import mmap
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch

import custrata

CACHED_LAYERS = 32
COLD_LAYERS = 6
WIDTH, HIDDEN, VOCABULARY = 4096, 11008, 32000
ROUNDS = 3
DIRECT_THREADS, DIRECT_PIECE = 8, 4 << 20
# InstantTensor's other back ends bypass the page cache.
INSTANT_BACKENDS = ["MMAP", "URING_BUFFERED", "AIO_BUFFERED"]

Tensors = dict[str, torch.Tensor]
Loader = Callable[[Path], Tensors]


def write_checkpoint(path: Path, layers: int) -> None:
    layer = {f"{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    layer |= {name: (HIDDEN, WIDTH) for name in ["gate_proj", "up_proj", "down_proj"]}
    layer |= {name: (1, WIDTH) for name in ["input_norm", "output_norm"]}
    shapes = {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes |= {name: (VOCABULARY, WIDTH) for name in ["embed_tokens", "lm_head"]}
    header, end = {}, 0
    for name, (rows, columns) in sorted(shapes.items()):
        start, end = end, end + 2 * rows * columns
        header[name] = {"dtype": "BF16", "shape": [rows, columns], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    # The noise has an odd length, so that no two tensors are alike.
    noise = os.urandom((64 << 20) + 1)
    with path.open("wb", buffering=0) as file:
        data_start = file.write(len(text).to_bytes(8, "little") + text)
        while file.tell() < data_start + end:
            file.write(noise[: data_start + end - file.tell()])
        os.fsync(file.fileno())


def with_custrata(path: Path) -> Tensors:
    gpu = custrata.Runtime()
    views = gpu.acquire(gpu.open_safetensors(path))
    return {name: torch.from_dlpack(view) for name, view in views.items()}


def with_safetensors(path: Path) -> Tensors:
    return dict(importlib.import_module("safetensors.torch").load_file(path, device="cuda:0"))


def with_instanttensor(backend: str, path: Path) -> Tensors:
    peer = importlib.import_module("instanttensor")
    with peer.safe_open(str(path), "pt", 0, backend=peer.Backend[backend]) as file:
        return dict(file.tensors())


def timed_load(load: Loader, path: Path) -> tuple[float, list[int]]:
    """The rate, and a checksum of each tensor."""
    torch.zeros(1, device="cuda").clone()
    torch.cuda.synchronize()
    start = time.perf_counter()
    tensors = load(path)
    torch.cuda.synchronize()
    rate = path.stat().st_size / (time.perf_counter() - start)
    return rate, [int(tensors[name].view(torch.int64).sum()) for name in sorted(tensors)]


def in_new_process(load: Loader, path: Path) -> tuple[float, list[int]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(timed_load, load, path).result()


def drop_from_cache(path: Path) -> Path:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


def direct_rate(path: Path) -> float:
    size, descriptor = path.stat().st_size, os.open(path, os.O_RDONLY | os.O_DIRECT)
    offsets = iter(range(0, size, DIRECT_PIECE))

    def read(buffer: mmap.mmap) -> int:
        return sum(os.preadv(descriptor, [buffer], offset) for offset in offsets)

    buffers = [mmap.mmap(-1, DIRECT_PIECE) for _ in range(DIRECT_THREADS)]
    with ThreadPoolExecutor(DIRECT_THREADS) as threads:
        start = time.perf_counter()
        rate = sum(threads.map(read, buffers)) / (time.perf_counter() - start)
    os.close(descriptor)
    return rate


def report(work: str, ours: float, baseline: str, theirs: float, target: float) -> None:
    rates = f"{ours / 1e9:.2f} GB/s | {baseline} {theirs / 1e9:.2f} GB/s"
    verdict = "met" if ours >= target * theirs else "MISSED"
    print(f"| {work} | {rates} | {ours / theirs:.3f} | at least {target}: {verdict} |")


def compare_cached(path: Path) -> None:
    peers: list[tuple[str, Loader, float]] = []
    if importlib.util.find_spec("instanttensor"):
        importlib.import_module("instanttensor")
        for backend in INSTANT_BACKENDS:
            load = functools.partial(with_instanttensor, backend)
            peers.append((f"InstantTensor's {backend}", load, 1.1))
    if importlib.util.find_spec("safetensors"):
        importlib.import_module("safetensors.torch")
        peers.append(("safetensors' load_file", with_safetensors, 6))
    rates, checksums = zip(
        *(in_new_process(with_custrata, path) for _ in range(ROUNDS)), strict=True
    )
    ours, work = statistics.median(rates), f"A cached file of {path.stat().st_size / 1e9:.1f} GB"
    if not peers:
        print(f"| {work} | {ours / 1e9:.2f} GB/s | no peer is installed | | |")
    for name, peer, target in peers:
        try:
            runs = [in_new_process(peer, path)]
        except (RuntimeError, OSError, ValueError) as error:
            print(f"| {work} | | {name} failed: {error} | | |")
            continue
        # A peer that is far from the target needs no more rounds.
        if 2 * target * runs[0][0] > ours:
            runs += [in_new_process(peer, path) for _ in range(ROUNDS - 1)]
        assert all(own == runs[0][1] for own in checksums), f"{name} read other bytes"
        report(work, ours, name, statistics.median(rate for rate, _ in runs), target)


def compare_cold(path: Path) -> None:
    rounds = [
        (in_new_process(with_custrata, drop_from_cache(path))[0], direct_rate(path))
        for _ in range(ROUNDS)
    ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    report(f"A cold file of {path.stat().st_size / 1e9:.1f} GB", ours, "direct reads", theirs, 0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=CACHED_LAYERS, help="of the cached file")
    parser.add_argument("--cold-layers", type=int, default=COLD_LAYERS, help="of the cold file")
    args = parser.parse_args()
    print("| Work | custrata | Baseline | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    for compare, layers in [(compare_cached, args.layers), (compare_cold, args.cold_layers)]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.safetensors")
            write_checkpoint(path, layers)
            compare(path)


if __name__ == "__main__":
    main()
