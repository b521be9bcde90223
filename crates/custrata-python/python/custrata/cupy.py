"""custrata's device pool as CuPy's allocator."""

import gc

import cupy
from cupy.cuda import MemoryPointer, Stream, UnownedMemory, get_current_stream
from cupy.cuda.runtime import getDevice

from custrata._allocator import Limit, PoolStats, configure, pool_stats, require
from custrata._errors import OutOfMemoryError
from custrata._native import Runtime, _Allocation, _Allocator

__all__ = ["PoolStats", "install", "stats", "trim"]

_installed: _Allocator | None = None


def install(*, limit: Limit = None, runtime: Runtime | None = None) -> None:
    """Makes CuPy allocate from custrata's pool from now on, in all threads and on all devices.

    `limit` caps what the pool reserves on each device, in bytes or as text like "8GiB". With
    `runtime`, its device uses its pool, so that its stored objects spill when CuPy needs room. A
    later call changes what it names. Arrays that exist stay where they are.
    """
    global _installed
    allocator = configure(_installed, limit, runtime)
    allocate = allocator.allocate

    def malloc(size: int) -> MemoryPointer:
        device = getDevice()
        stream = get_current_stream(device)
        # Only a stream that CuPy has made is kept alive by its object, and has a device.
        keeper = stream if type(stream) is Stream and stream.device_id >= 0 else None
        try:
            block = allocate(size, device, stream.ptr, keeper)
        except OutOfMemoryError:
            block = _collect_and_allocate(allocator, size, device, stream.ptr, keeper)
        return MemoryPointer(UnownedMemory(block.address, size, block, device), 0)

    cupy.cuda.set_allocator(malloc)
    _installed = allocator


def _collect_and_allocate(
    allocator: _Allocator, size: int, device: int, stream: int, keeper: object
) -> _Allocation:
    """The last resorts of CuPy's own pool, and its exception."""
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    try:
        return allocator.allocate(size, device, stream, keeper)
    except OutOfMemoryError as error:
        used = pool_stats(allocator, device)["requested_bytes"]
        limit = allocator.limit(device) or 0
        raise cupy.cuda.memory.OutOfMemoryError(size, used, limit) from error


def stats(device: int | None = None) -> PoolStats:
    """The figures of a device, by default the current one."""
    return pool_stats(require(_installed, __name__), getDevice() if device is None else device)


def trim() -> int:
    """Gives idle memory back to the driver once its work is done, and returns its bytes."""
    return require(_installed, __name__).trim()
