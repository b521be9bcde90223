"""What an offloaded tensor has in place of memory."""

import itertools
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Self

import torch

from custrata._errors import OutOfMemoryError
from custrata._native import Stored
from custrata._offload.reader import DeviceTensors, Reader, flat

# Placeholder addresses start beyond every address that a GPU or a host has.
FIRST_ADDRESS = 1 << 62
ADDRESS_SPACING = 1 << 40


class Value(NamedTuple):
    """How to make a weight's memory on the device. It never changes, so copies share it."""

    objects: tuple[Stored, ...]
    build: Callable[[DeviceTensors], torch.Tensor]
    """Gives a dense tensor that starts where its storage does."""
    depth: int = 0
    """The longest chain of operations in `build`."""
    is_stored: bool = True
    """False if `build` holds some of PyTorch's memory, outside the budget."""

    @classmethod
    def of(cls, stored: Stored) -> Self:
        return cls((stored,), lambda loaded: loaded[stored])


class View(NamedTuple):
    """Where a tensor lies in its weight's memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def over(self, memory: torch.Tensor) -> torch.Tensor:
        if memory.dtype != self.dtype:
            empty = memory.new_empty(0, dtype=self.dtype)
            return empty.set_(memory.untyped_storage(), self.offset, self.shape, self.strides)
        return memory.as_strided(self.shape, self.strides, self.offset)


class PlaceholderStorage(torch.UntypedStorage):  # type: ignore[misc]
    """A storage with no bytes, for code that finds tied weights by their addresses."""

    address: int

    def data_ptr(self) -> int:
        return self.address


class Weight:
    """Shared by a tensor and its views, as a storage is. A write gives it a new value."""

    def __init__(self, reader: Reader, value: Value, nbytes: int) -> None:
        self.reader, self.value, self.nbytes = reader, value, nbytes
        self.is_temporary = False
        """True for a copy that is in no module. Once written, it lives in PyTorch's memory."""
        self.number = next(_numbers)
        _weights_by_number[self.number] = self
        with torch.inference_mode(False):
            # An input of compiled graphs, so that one graph serves every block.
            self.key = torch.tensor([self.number], device="cpu")

    @staticmethod
    def with_key(key: torch.Tensor) -> "Weight":
        return _weights_by_number[int(key)]

    @cached_property
    def identity(self) -> PlaceholderStorage:
        storage = PlaceholderStorage(self.nbytes, device="meta")
        storage.address = FIRST_ADDRESS + self.number * ADDRESS_SPACING
        return storage

    def copy(self) -> torch.Tensor:
        """The weight's memory, as a new tensor on the device."""
        value = self.value
        return self.reader.read(value.objects, lambda loaded: value.build(loaded).clone())

    def make_permanent(self) -> None:
        """Moves the value into the storage, and so under the budget, as a module now has it."""
        if not self.value.is_stored:
            self.value = store(self.reader, self.copy())
        self.is_temporary = False

    def replace(self, memory: torch.Tensor) -> None:
        if self.is_temporary:
            self.value = Value((), lambda _: memory, is_stored=False)
        else:
            self.value = store(self.reader, memory)


_numbers = itertools.count()
_weights_by_number: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()


def store(reader: Reader, tensor: torch.Tensor) -> Value:
    """Stores a dense tensor. A CPU tensor that does not fit the host tiers is used in place."""
    elements = flat(tensor.detach())
    try:
        return Value.of(reader.runtime.store(elements))
    except OutOfMemoryError:
        if elements.device.type != "cpu":
            raise
    # NumPy lacks some of PyTorch's types, so use bytes, which `View.over` reinterprets.
    raw = elements.view(torch.uint8).numpy()
    return Value.of(reader.runtime.lazy(raw.shape, raw.dtype, lambda: raw))
