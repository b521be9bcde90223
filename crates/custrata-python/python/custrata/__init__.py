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
from custrata._native import Runtime, __version__, device_count
from custrata._types import Tier, TierStats

__all__ = [
    "BusyError",
    "DeviceFaultError",
    "DiskError",
    "Error",
    "InvalidInputError",
    "NoDriverError",
    "OutOfMemoryError",
    "Runtime",
    "ShutDownError",
    "Tier",
    "TierStats",
    "__version__",
    "device_count",
]
