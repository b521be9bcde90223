"""Bringing stored objects to the device for one operation at a time."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from custrata._native import Runtime, Stored, _Lender, _Steps
from custrata._offload import device
from custrata._offload.order import LoopDetector

# About 5 ms of uploads, which keeps the link busy while the host samples a token.
PREFETCH_BYTES = 256 << 20

# The device's copy of each object of an operation.
DeviceTensors = dict[Stored, torch.Tensor]


class Schedule:
    """The scan that follows the order in which sets of objects are read."""

    def __init__(self, on_stale: Callable[[object], None]) -> None:
        self.order = LoopDetector()
        self.scan: _Steps | None = None
        self._on_stale = on_stale
        self._names: dict[tuple[int, ...], str] = {}
        self._sets: list[list[weakref.ref[Stored]]] = []

    def advance(self, objects: Sequence[Stored], lender: _Lender, held: int) -> _Steps | None:
        """The scan whose next step is `objects`, if they are expected."""
        key = tuple(map(id, objects))
        if (name := self._names.get(key)) is None:
            name = self._names[key] = chr(len(self._sets))
            self._sets.append([weakref.ref(one, self._on_stale) for one in objects])
        self.order.observe(name)
        if self.order.taken <= 1:
            self.scan = None
            sets = [self._sets[ord(step)] for step in self.order.loop]
            steps = [[one for ref in refs if (one := ref()) is not None] for refs in sets]
            self.scan = lender.scan(steps, held, PREFETCH_BYTES) if steps else None
        return self.scan


class Reader:
    """Serves all modules on one runtime, so that one plan covers those that take turns."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.device = device.of_runtime(runtime)
        self.resident_bytes = 0
        self._index = runtime.device
        self._lender = _Lender(runtime)
        self._lock = threading.RLock()
        self.forget_order()

    @classmethod
    def of(cls, runtime: Runtime) -> "Reader":
        reader = _readers_by_runtime[id(runtime)] = _readers_by_runtime.get(id(runtime)) or cls(
            runtime
        )
        return reader

    def forget_order(self) -> None:
        """Drops the schedule. Also runs when an object is freed, as the scan would keep it."""
        forget = weakref.WeakMethod(self.forget_order)
        self.schedule = Schedule(lambda _: (method := forget()) and method())

    def read(self, objects: Sequence[Stored], operation: Callable[[DeviceTensors], Any]) -> Any:
        """Runs an operation that only reads `objects`, on the current stream."""
        if not objects:
            return operation({})
        with self._lock:
            try:
                scan = self.schedule.advance(objects, self._lender, self.resident_bytes)
                loan = self._lender.lend(objects, scan, device.current_stream(self._index))
            except BaseException:
                # The scan may be a step behind the order.
                self.forget_order()
                raise
            with loan:
                tensors = map(device.borrow, loan.capsules())
                result = operation(dict(zip(objects, tensors, strict=True)))
                del tensors
                # Some operations give a view of an argument without saying so in their schema.
                if loan.is_borrowed():
                    result = tree_map_only(torch.Tensor, torch.clone, result)
                return result

    def preload(self, objects: Sequence[Stored], max_bytes: int) -> int:
        """Reads objects from their files into host memory if they fit, and gives their bytes."""
        unread = [stored for stored in objects if stored.tier is None]
        if (nbytes := sum(stored.nbytes for stored in unread)) > max_bytes:
            return 0
        for stored in unread:
            self._lender.preload(stored)
        return nbytes

    def make_resident(self, tensor: torch.Tensor) -> torch.Tensor:
        """An ordinary copy on the device, which counts against the budget while it lives."""
        tensor = dense(tensor.detach().to(self.device))
        if tensor.numel() == 0:
            return tensor
        resident = device.resident_tensor(self.runtime.store(flat(tensor)))
        self.resident_bytes += resident.nbytes
        weakref.finalize(resident.untyped_storage(), _release, weakref.ref(self), resident.nbytes)
        self.forget_order()
        return resident.as_strided(tensor.shape, tensor.stride()).detach()


_readers_by_runtime: weakref.WeakValueDictionary[int, Reader] = weakref.WeakValueDictionary()


def _release(reader: weakref.ref[Reader], nbytes: int) -> None:
    if alive := reader():
        alive.resident_bytes -= nbytes


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without gaps or overlaps, with the strides of a copy to another device."""
    is_dense = torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    return (tensor if is_dense else tensor.clone()).resolve_conj().resolve_neg()


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """The elements of a dense tensor, in the order in which they lie in memory."""
    return tensor.as_strided((tensor.numel(),), (1,))
