"""custrata's device pool as CuPy's allocator."""

import gc
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import MemoryPointer, Stream, UnownedMemory, get_current_stream
from cupy.cuda.runtime import getDevice

from custrata._allocator import Limit, PoolStats, configure, pool_stats, require
from custrata._errors import Error, OutOfMemoryError
from custrata._native import Runtime, _Allocation, _Allocator

__all__ = ["PoolStats", "install", "stats", "trim"]

MIN_CUPY_VERSION = 13

_installed: _Allocator | None = None
# CuPy's own pool keeps the arrays from before `install`, and the limit for each device.
_own_pool = cupy.get_default_memory_pool()


def install(*, limit: Limit = None, runtime: Runtime | None = None) -> None:
    """Makes CuPy allocate from custrata's pool from now on, in all threads and on all devices.

    `limit` caps what the pool reserves on each device, like 8e9, "8GiB" or the share 0.8. With
    `runtime`, its device uses its pool, so that its stored objects spill when CuPy needs room. A
    later call changes what it names. Arrays that exist stay where they are.
    """
    global _installed
    if int(cupy.__version__.partition(".")[0]) < MIN_CUPY_VERSION:
        raise Error(
            f"custrata cannot serve CuPy {cupy.__version__}, which keeps its own allocator; "
            f"install CuPy {MIN_CUPY_VERSION} or later"
        )
    allocator = configure(_installed, limit, runtime)
    allocate, get_limit = allocator.allocate, _own_pool.get_limit

    def malloc(size: int) -> MemoryPointer:
        device = getDevice()
        if (cupy_limit := get_limit()) and size:
            _enforce_cupy_limit(allocator, size, device, cupy_limit)
        stream = get_current_stream(device)
        # Only a stream that CuPy has made is kept alive by its object, and has a device.
        keeper = stream if type(stream) is Stream and stream.device_id >= 0 else None
        try:
            block = allocate(size, device, stream.ptr, keeper)
        except OutOfMemoryError:
            block = _collect_and_allocate(allocator, size, device, stream.ptr, keeper)
        return MemoryPointer(UnownedMemory(block.address, size, block, device), 0)

    cupy.cuda.set_allocator(malloc)
    cupy._default_memory_pool = _DefaultPool(malloc)
    _installed = allocator


class _DefaultPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """What `cupy.get_default_memory_pool()` gives: CuPy's own pool and ours, as one.

    What the pool's other users hold counts as neither used nor free.
    """

    def __init__(self, malloc: Callable[[int], MemoryPointer]) -> None:
        super().__init__()
        self._malloc = malloc

    def malloc(self, size: int) -> MemoryPointer:
        return self._malloc(size)

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        _own_pool.set_limit(size, fraction)

    def get_limit(self) -> int:
        return int(_own_pool.get_limit())

    def n_free_blocks(self) -> int:
        return int(_own_pool.n_free_blocks())

    def used_bytes(self) -> int:
        return int(_own_pool.used_bytes()) + require(_installed, __name__).used_bytes(getDevice())

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def free_bytes(self) -> int:
        return int(_own_pool.free_bytes()) + require(_installed, __name__).idle_bytes(getDevice())

    def free_all_blocks(self, stream: Any = None) -> None:
        _own_pool.free_all_blocks(stream)
        trim()


def _enforce_cupy_limit(allocator: _Allocator, size: int, device: int, limit: int) -> None:
    """Only CuPy's arrays count against its limit, since other libraries may share the pool."""

    def held() -> int:
        return int(_own_pool.total_bytes()) + allocator.used_bytes(device)

    if held() + size > limit:
        gc.collect()
        _own_pool.free_all_blocks()
        if held() + size > limit:
            raise cupy.cuda.memory.OutOfMemoryError(size, held(), limit)


def _collect_and_allocate(
    allocator: _Allocator, size: int, device: int, stream: int, keeper: object
) -> _Allocation:
    """Retries after a garbage collection, as CuPy's own pool does, and raises its exception."""
    gc.collect()
    _own_pool.free_all_blocks()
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
