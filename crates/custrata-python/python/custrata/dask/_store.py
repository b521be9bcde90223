"""The mapping in which a worker keeps its tasks' results."""

import logging
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from errno import EBADMSG, ENOENT
from typing import Any

import numpy as np
from dask.typing import Key
from distributed.spill import SpilledSize
from distributed.utils import RateLimiterFilter

from custrata import DiskError, Error, OutOfMemoryError, Runtime

logger = logging.getLogger("custrata.dask")
logger.addFilter(RateLimiterFilter("Could not"))

_LEGACY_STREAM = 1


class _StoredArray:
    """A copy of an array's bytes in the storage, and what it takes to rebuild the array.

    Tasks get copies too. A view would hold its object in the budget for as long as any result
    refers to it, and one task may need more inputs than the budgets hold.
    """

    __slots__ = ("bytes", "cupy", "dtype", "in_use", "is_transposed", "is_writeable", "shape")

    def __init__(self, runtime: Runtime, array: Any, cupy: Any) -> None:
        """`cupy` is the module for a CuPy array, and None for a NumPy one."""
        self.cupy = cupy
        self.in_use: weakref.ref[Any] | None = None
        self.is_writeable = bool(cupy) or array.flags.writeable
        self.is_transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        if self.is_transposed:
            array = array.T
        self.shape, self.dtype = array.shape, array.dtype
        flat = (cupy or np).ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.bytes = runtime.store(flat, stream=_LEGACY_STREAM if cupy else None)

    def load(self) -> Any:
        if self.in_use and (array := self.in_use()) is not None:
            return array
        flat = self.cupy.from_dlpack(self.bytes.read()).copy() if self.cupy else self.bytes.numpy()
        array = flat.view(self.dtype).reshape(self.shape)
        if self.is_transposed:
            array = array.T
        if not self.is_writeable:
            array.flags.writeable = False
        self.in_use = weakref.ref(array)
        return array


def _is_worth_copying(array: Any) -> bool:
    """False for no bytes, for references, and for a broadcast that a copy would expand."""
    steps = zip(array.shape, array.strides, strict=True)
    span: int = array.dtype.itemsize + sum((length - 1) * abs(step) for length, step in steps)
    return 0 < array.nbytes <= span and not array.dtype.hasobject


class Store(MutableMapping[Key, object]):
    """Keeps plain arrays in a runtime's storage, and whatever else in `others`.

    `fast` and `evict` are Dask's `ManualEvictProto`.
    """

    def __init__(self, runtime: Runtime, others: MutableMapping[Key, object], cupy: Any) -> None:
        self._runtime, self._others, self._cupy = runtime, others, cupy
        self._prefetch_limit = runtime.stats()["storage"]["device"]["budget"] // 4
        self._arrays: dict[Key, _StoredArray] = {}
        # Least recently used first, without those already found to be only on the disk.
        self._maybe_in_memory: OrderedDict[Key, None] = OrderedDict()
        self._pools_may_be_idle = False
        # The event loop makes Dask's own calls, but tasks can reach `get_worker().data`.
        self._lock = threading.RLock()

    def __setitem__(self, key: Key, value: Any) -> None:
        is_cupy = bool(self._cupy) and type(value) is self._cupy.ndarray and value.device.id == 0
        with self._lock:
            if key in self:
                del self[key]
            if (is_cupy or type(value) is np.ndarray) and _is_worth_copying(value):
                try:
                    array = _StoredArray(self._runtime, value, self._cupy if is_cupy else None)
                except (Error, MemoryError) as error:
                    logger.warning("Could not store %r; Dask keeps it: %s", key, str(error))
                else:
                    self._arrays[key] = array
                    self._touch(key)
                    return
            self._others[key] = value

    def __getitem__(self, key: Key) -> object:
        with self._lock:
            if key not in self._arrays:
                return self._others[key]
            while True:
                try:
                    array = self._arrays[key].load()
                except (OutOfMemoryError, DiskError) as error:
                    is_lost = isinstance(error, DiskError) and error.errno in (EBADMSG, ENOENT)
                    if is_lost or not self._make_room_without_the_disk(key):
                        raise
                else:
                    self._touch(key)
                    return array

    def __delitem__(self, key: Key) -> None:
        with self._lock:
            if self._arrays.pop(key, None) is None:
                del self._others[key]
            else:
                self._maybe_in_memory.pop(key, None)
                self._pools_may_be_idle = True

    def __contains__(self, key: object) -> bool:
        return key in self._arrays or key in self._others

    def __iter__(self) -> Iterator[Key]:
        # A snapshot, since reading a value can move another to `others`.
        with self._lock:
            return iter([*self._arrays, *self._others])

    def __len__(self) -> int:
        return len(self._arrays) + len(self._others)

    def clear(self) -> None:
        # The inherited method would load every value.
        for key in list(self):
            del self[key]

    def prefetch(self, keys: Iterable[Key]) -> None:
        """Starts to bring CuPy arrays to the device, as many as a quarter of its budget holds."""
        room = self._prefetch_limit
        with self._lock, suppress(Error):
            for key in keys:
                if (array := self._arrays.get(key)) and array.cupy:
                    room -= array.bytes.nbytes
                    if room < 0:
                        return
                    array.bytes.prefetch()
                    self._touch(key)

    @property
    def fast(self) -> bool:
        """Whether `evict` may free some of the process's memory."""
        with self._lock:
            others_can = bool(getattr(self._others, "fast", False))
            return self._pools_may_be_idle or others_can or self._oldest_on_host() is not None

    def evict(self) -> int:
        """Frees some of the process's memory; gives its size, or -1 if that failed."""
        with self._lock:
            try:
                if self._pools_may_be_idle:
                    self._pools_may_be_idle = False
                    self._runtime.trim()
                    return 0
                if array := self._oldest_on_host():
                    array.bytes.evict("disk")
                    self._runtime.trim()
                    return array.bytes.nbytes
            except Error as error:
                logger.warning("Could not spill; the data stays in memory: %s", str(error))
            others: Any = self._others
            return others.evict() if getattr(others, "fast", False) else -1

    @property
    def spilled_total(self) -> SpilledSize:
        """The dashboard's figures."""
        on_disk = self._runtime.stats()["storage"]["disk"]["bytes"]
        others = getattr(self._others, "spilled_total", SpilledSize(0, 0))
        return SpilledSize(on_disk, on_disk) + others

    def _touch(self, key: Key) -> None:
        self._maybe_in_memory[key] = None
        self._maybe_in_memory.move_to_end(key)
        self._pools_may_be_idle = True

    def _oldest_on_host(self) -> _StoredArray | None:
        for _ in range(len(self._maybe_in_memory)):
            key = next(iter(self._maybe_in_memory))
            array = self._arrays[key]
            if array.bytes.is_in("pinned") or array.bytes.is_in("host"):
                return array
            if array.bytes.tier == "disk":
                del self._maybe_in_memory[key]
            else:
                self._maybe_in_memory.move_to_end(key)
        return None

    def _make_room_without_the_disk(self, wanted: Key) -> bool:
        """Hands an array over to `others`, or a full disk would lock in all that is spilled."""
        for key in self._maybe_in_memory:
            if key != wanted and self._arrays[key].bytes.tier != "disk":
                with suppress(Error, MemoryError):
                    self._others[key] = self._arrays[key].load()
                    del self._arrays[key], self._maybe_in_memory[key]
                    return True
        return False
