"""The mapping in which a worker keeps its tasks' results."""

import logging
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from errno import EBADMSG, ENOENT
from typing import Any

import numpy as np
from dask.typing import Key
from distributed.metrics import context_meter
from distributed.spill import SpilledSize
from distributed.utils import RateLimiterFilter

from custrata import DiskError, Error, OutOfMemoryError, Runtime
from custrata.dask._arrays import ArrayCodec, StoredArray, StoredBytes, is_worth_copying

logger = logging.getLogger("custrata.dask")
logger.addFilter(RateLimiterFilter("Could not"))


class Store(MutableMapping[Key, object]):
    """Keeps plain arrays in a runtime's storage, and whatever else in `fallback`.

    Without `has_disk`, NumPy arrays have nowhere to spill to, and stay in `fallback` too.
    `fast` and `evict` are Dask's `ManualEvictProto`.
    """

    def __init__(
        self,
        runtime: Runtime,
        fallback: MutableMapping[Key, object],
        cupy: Any,
        has_disk: bool = True,
    ) -> None:
        self._runtime, self._fallback, self._cupy, self._has_disk = (
            runtime,
            fallback,
            cupy,
            has_disk,
        )
        self._prefetch_limit = runtime.stats()["storage"]["device"]["budget"] // 4
        self._arrays = ArrayCodec(runtime)
        self._results: dict[Key, StoredArray] = {}
        # Candidates for spilling, least recently used first. One found only on disk is removed.
        self._maybe_in_memory: OrderedDict[StoredBytes, None] = OrderedDict()
        self._pools_may_be_idle = False
        self._metrics: defaultdict[tuple[str, str], float] = defaultdict(float)
        # The event loop makes Dask's own calls, but tasks can reach `get_worker().data`.
        self._lock = threading.RLock()

    def __setitem__(self, key: Key, value: Any) -> None:
        is_cupy = self._is_cupy(value)
        is_ours = is_cupy or (self._has_disk and type(value) is np.ndarray)
        with self._lock:
            if key in self:
                del self[key]
            if is_ours and is_worth_copying(value):
                try:
                    result = self._arrays.store(value, self._cupy if is_cupy else None)
                except (Error, MemoryError) as error:
                    logger.warning("Could not store %r; Dask keeps it: %s", key, str(error))
                else:
                    self._results[key] = result
                    result.bytes.keys.add(key)
                    self._touch(result.bytes)
                    return
            self._fallback[key] = value

    def __getitem__(self, key: Key) -> object:
        with self._lock:
            if (result := self._results.get(key)) is None:
                return self._fallback[key]
            array = result.in_use() if result.in_use else None
            stored, start = result.bytes.stored, time.perf_counter()
            is_from_disk = array is None and stored.tier == "disk"
            if array is None:
                array = self._load(result)
            self._touch(result.bytes)
            activity = "disk-read" if is_from_disk else "memory-read"
            self._count(activity, 1, "count")
            self._count(activity, stored.nbytes, "bytes")
            if is_from_disk:
                self._count(activity, time.perf_counter() - start, "seconds")
            return array

    def __delitem__(self, key: Key) -> None:
        with self._lock:
            if (result := self._results.pop(key, None)) is None:
                del self._fallback[key]
                return
            result.bytes.keys.remove(key)
            if not result.bytes.keys:
                self._maybe_in_memory.pop(result.bytes, None)
                self._pools_may_be_idle = True
                with suppress(Error):
                    self._metrics["disk-write", "count"] += result.bytes.stored.is_in("disk")

    def __contains__(self, key: object) -> bool:
        return key in self._results or key in self._fallback

    def __iter__(self) -> Iterator[Key]:
        # A snapshot, since reading a value can move another to `fallback`.
        with self._lock:
            return iter([*self._results, *self._fallback])

    def __len__(self) -> int:
        return len(self._results) + len(self._fallback)

    def clear(self) -> None:
        # The inherited method would load every value.
        for key in list(self):
            del self[key]

    def is_compared_on_the_device(self, value: Any) -> bool:
        """Whether storing `value` may wait for the GPU, to see if a task changed its input."""
        return self._is_cupy(value) and self._arrays.is_loaded(value)

    def prefetch(self, keys: Iterable[Key]) -> None:
        """Starts to bring CuPy arrays to the device, as many as a quarter of its budget holds."""
        room = self._prefetch_limit
        with self._lock, suppress(Error):
            for key in keys:
                if (result := self._results.get(key)) and result.bytes.cupy:
                    room -= result.bytes.stored.nbytes
                    if room < 0:
                        return
                    result.bytes.stored.prefetch()
                    self._touch(result.bytes)

    @property
    def fast(self) -> bool:
        """Whether `evict` may free some of the process's memory."""
        with self._lock:
            fallback_can = bool(getattr(self._fallback, "fast", False))
            return self._pools_may_be_idle or fallback_can or self._oldest_on_host() is not None

    def evict(self) -> int:
        """Frees some of the process's memory; gives its size, or -1 if that failed."""
        with self._lock:
            try:
                if self._pools_may_be_idle:
                    self._pools_may_be_idle = False
                    self._runtime.trim()
                    return 0
                if oldest := self._oldest_on_host():
                    start = time.perf_counter()
                    oldest.stored.evict("disk")
                    self._count("disk-write", time.perf_counter() - start, "seconds")
                    self._runtime.trim()
                    return oldest.stored.nbytes
            except Error as error:
                logger.warning("Could not spill; the data stays in memory: %s", str(error))
            fallback: Any = self._fallback
            return fallback.evict() if getattr(fallback, "fast", False) else -1

    @property
    def spilled_total(self) -> SpilledSize:
        """The dashboard's figures."""
        on_disk = self._runtime.stats()["storage"]["disk"]["bytes"]
        fallback = getattr(self._fallback, "spilled_total", SpilledSize(0, 0))
        return SpilledSize(on_disk, on_disk) + fallback

    @property
    def slow(self) -> set[Key]:
        """The keys that are only on the disk, which Prometheus counts."""
        with self._lock:
            ours = (key for key, it in self._results.items() if it.bytes.stored.tier == "disk")
            return {*ours, *getattr(self._fallback, "slow", ())}

    @property
    def cumulative_metrics(self) -> dict[tuple[str, str], float]:
        """Prometheus's spill series, by activity and unit."""
        with self._lock:
            metrics = self._metrics.copy()
            # Most writes happen in the background. Stored bytes never change, so are written once.
            living = {result.bytes for result in self._results.values()}
            metrics["disk-write", "count"] += sum(it.stored.is_in("disk") for it in living)
            metrics["disk-write", "bytes"] += self._runtime.stats()["storage"]["disk"]["bytes_in"]
            metrics["disk-write", "seconds"] += 0
            for series, value in getattr(self._fallback, "cumulative_metrics", {}).items():
                metrics[series] += value
            return metrics

    def _count(self, activity: str, value: float, unit: str) -> None:
        self._metrics[activity, unit] += value
        context_meter.digest_metric(activity, value, unit)

    def _is_cupy(self, value: Any) -> bool:
        return bool(self._cupy) and type(value) is self._cupy.ndarray and value.device.id == 0

    def _load(self, result: StoredArray) -> Any:
        while True:
            try:
                return self._arrays.load(result)
            except (OutOfMemoryError, DiskError) as error:
                is_lost = isinstance(error, DiskError) and error.errno in (EBADMSG, ENOENT)
                if is_lost or not self._move_one_to_fallback(result.bytes):
                    raise

    def _touch(self, bytes: StoredBytes) -> None:
        self._maybe_in_memory[bytes] = None
        self._maybe_in_memory.move_to_end(bytes)
        self._pools_may_be_idle = True

    def _oldest_on_host(self) -> StoredBytes | None:
        for _ in range(len(self._maybe_in_memory) if self._has_disk else 0):
            oldest = next(iter(self._maybe_in_memory))
            if oldest.stored.is_in("pinned") or oldest.stored.is_in("host"):
                return oldest
            if oldest.stored.tier == "disk":
                del self._maybe_in_memory[oldest]
            else:
                self._maybe_in_memory.move_to_end(oldest)
        return None

    def _move_one_to_fallback(self, wanted: StoredBytes) -> bool:
        """Frees memory by moving an array to `fallback`. Otherwise, once the disk is full, nothing
        could be evicted to make room for a spilled array."""
        for bytes in list(self._maybe_in_memory):
            if bytes is not wanted and bytes.stored.tier != "disk":
                with suppress(Error, MemoryError):
                    flat = bytes.load()
                    for key in list(bytes.keys):
                        self._fallback[key] = self._results[key].over(flat)
                        del self[key]
                    return True
        return False
