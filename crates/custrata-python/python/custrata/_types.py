"""Names for annotations."""

from typing import Literal, Protocol, TypedDict

Tier = Literal["device", "pinned", "host", "disk"]


class SupportsCudaStream(Protocol):
    """A stream of any library that follows the `__cuda_stream__` protocol."""

    def __cuda_stream__(self) -> tuple[int, int]: ...


class TierStats(TypedDict):
    """One tier's figures. The pool's include stored objects, and are 0 for the disk."""

    stored_bytes: int
    peak_stored_bytes: int
    budget: int | None
    hits: int
    misses: int
    evictions: int
    bytes_in: int
    bytes_out: int
    pool_used_bytes: int
    pool_peak_used_bytes: int
    pool_reserved_bytes: int
    pool_peak_reserved_bytes: int
