"""Adds 1 to host data in parts with PyTorch's `.cuda()` and `.cpu()`, and prints the rate."""

import time

import torch

PART_BYTES = 128 << 20
PARTS = 8


def update(parts: list[torch.Tensor]) -> float:
    """Returns the seconds that one pass takes."""
    start = time.perf_counter()
    for index, part in enumerate(parts):
        parts[index] = part.cuda().add_(1).cpu()
    return time.perf_counter() - start


def main() -> None:
    parts = [torch.ones(PART_BYTES // 4) for _ in range(PARTS)]
    update(parts[:1])
    print(f"pytorch\tupdate-gb-s\t{PARTS * PART_BYTES / update(parts) / 1e9:.4f}")


if __name__ == "__main__":
    main()
