"""What `custrata.torch` and `custrata.cupy` have in common."""

from typing import SupportsIndex, TypedDict

from custrata._errors import InvalidInputError
from custrata._native import Runtime, _Allocator

Limit = SupportsIndex | float | str | None


class PoolStats(TypedDict):
    """What a framework uses on one device, and what the whole pool has reserved there."""

    requested_bytes: int
    peak_requested_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int
    live_blocks: int


def configure(current: _Allocator | None, limit: Limit, runtime: Runtime | None) -> _Allocator:
    """Sets the limit of `current`, or of a new allocator if `runtime` names another pool."""
    if current is None or runtime not in (None, current.runtime):
        current = _Allocator(runtime)
        _refuse_simulator(runtime)
    if limit is not None:
        current.set_limit(limit)
    return current


def _refuse_simulator(runtime: Runtime | None) -> None:
    if runtime is not None and runtime.driver == "sim":
        raise InvalidInputError('a GPU cannot use simulated memory; use a runtime on "cuda"')


def require(current: _Allocator | None, module: str) -> _Allocator:
    if current is None:
        raise InvalidInputError(f"the pool is not in use; call {module}.install() first")
    return current


def pool_stats(allocator: _Allocator, device: int) -> PoolStats:
    figures = allocator.figures(device)
    return {
        "requested_bytes": figures["requested_bytes"]["current"],
        "peak_requested_bytes": figures["requested_bytes"]["peak"],
        "reserved_bytes": figures["reserved_bytes"]["current"],
        "peak_reserved_bytes": figures["reserved_bytes"]["peak"],
        "live_blocks": figures["blocks"]["current"],
    }
