"""What Inductor's graph trees ask of the allocator, under `torch.compile`."""

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

from custrata._native import _Allocator

PoolId = tuple[int, int]


class Checkpoint(NamedTuple):
    """The blocks of a pool that were live at one time, as address and size."""

    pool: PoolId
    blocks: frozenset[tuple[int, int]]


def answers(torch: Any, allocator: _Allocator) -> dict[str, Callable[..., Any]]:
    """Functions for `torch._C`, by name."""
    begin: Any = getattr(torch._C, "_cuda_beginAllocateCurrentThreadToPool", None)
    hand_over: Any = getattr(torch._C, "_cuda_setCheckpointPoolState", None)

    def route_thread(device: int, pool: PoolId) -> None:
        begin(device, pool)
        allocator.route_thread(device, pool)

    def has_exactly(device: int, pool: PoolId, expected: set[int]) -> bool:
        def matches() -> bool:
            return {address for address, _ in allocator.private_blocks(device, pool)} == expected

        if not matches():
            gc.collect()
        return matches()

    def checkpoint(device: int, pool: PoolId) -> Checkpoint:
        return Checkpoint(pool, frozenset(allocator.private_blocks(device, pool)))

    def restore(device: int, state: Checkpoint, stale: list[int], owners: list[int]) -> None:
        for storage in stale:
            torch._C._free_And_Remove_DeleterFn(storage)
        missing = state.blocks.difference(allocator.private_blocks(device, state.pool))
        # PyTorch notes the blocks under the current device.
        with torch.cuda.device(device):
            allocator.restore(device, state.pool, list(missing))
            hand_over(device, None, [], owners)

    return {
        "_cuda_beginAllocateCurrentThreadToPool": route_thread,
        "_cuda_checkPoolLiveAllocations": has_exactly,
        "_cuda_getCheckpointState": checkpoint,
        "_cuda_setCheckpointPoolState": restore,
    }
