"""GPU memory pools and out-of-core storage. Start from `Runtime`."""

from custrata._errors import (
    BusyError,
    DeviceFaultError,
    DiskError,
    Error,
    InvalidInputError,
    NoDriverError,
    OutOfMemoryError,
    ShutDownError,
)
from custrata._native import Buffer, Pin, Runtime, Stored, Stream, __version__, device_count
from custrata._types import Tier

__all__ = [
    "Buffer",
    "BusyError",
    "DeviceFaultError",
    "DiskError",
    "Error",
    "InvalidInputError",
    "NoDriverError",
    "OutOfMemoryError",
    "Pin",
    "Runtime",
    "ShutDownError",
    "Stored",
    "Stream",
    "Tier",
    "__version__",
    "device_count",
]
