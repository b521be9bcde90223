"""Names for annotations."""

from typing import Literal, Protocol

Tier = Literal["device", "pinned", "host", "disk"]


class SupportsCudaStream(Protocol):
    """A stream of any library that follows the `__cuda_stream__` protocol."""

    def __cuda_stream__(self) -> tuple[int, int]: ...
