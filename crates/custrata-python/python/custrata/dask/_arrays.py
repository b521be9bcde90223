"""NumPy and CuPy results as stored bytes, which results that are views of one array share.

Tasks get copies. A view would hold its object in the budget for as long as any result refers to
it, and one task may need more inputs than the budgets hold.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
from dask.typing import Key

from custrata import Runtime

_LEGACY_STREAM = 1
# Bounds the temporary of a comparison on the host.
_COMPARISON_CHUNK_BYTES = 1 << 20


def _extent(array: Any) -> tuple[int, int]:
    """Where the array's bytes start and end, counted from its first element."""
    steps = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps) + array.itemsize


def is_worth_copying(array: Any) -> bool:
    """False for no bytes, for references, and for a broadcast that a copy would expand."""
    start, end = _extent(array)
    return 0 < array.nbytes <= end - start and not array.dtype.hasobject


def _owner(array: Any) -> Any:
    """The object that all views of the array's memory keep alive."""
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array


class StoredBytes:
    """Stored bytes that never change. `cupy` is that module, or None if they came from NumPy."""

    __slots__ = ("copied", "cupy", "keys", "stored")

    def __init__(self, runtime: Runtime, flat: Any, cupy: Any) -> None:
        self.stored = runtime.store(flat, stream=_LEGACY_STREAM if cupy else None)
        self.cupy = cupy
        self.keys: set[Key] = set()
        # The total size of the views of these bytes that were stored as separate copies.
        self.copied = 0

    def load(self) -> Any:
        """A copy, as a flat array."""
        return (
            self.cupy.from_dlpack(self.stored.read()).copy() if self.cupy else self.stored.numpy()
        )

    def address(self, array: Any) -> int:
        """The address of the array's first element."""
        return int(array.data.ptr if self.cupy else array.__array_interface__["data"][0])

    def view(self, owner: Any, offset: int, shape: Any, dtype: Any, strides: Any = None) -> Any:
        """An array over a copy, whose first element is `offset` bytes after that of `owner`."""
        if self.cupy:
            return self.cupy.ndarray(shape, dtype, owner.data + offset, strides)
        return np.ndarray(shape, dtype, owner, offset, strides)

    def holds(self, flat: Any, start: int) -> bool:
        """Whether `flat` equals the bytes from `start` on."""
        if self.cupy:
            ours = self.cupy.from_dlpack(self.stored.read())
            return bool(self.cupy.array_equal(ours[start : start + flat.nbytes], flat))
        ours = self.stored.numpy()[start : start + flat.nbytes]
        pieces = (
            slice(i, i + _COMPARISON_CHUNK_BYTES)
            for i in range(0, len(flat), _COMPARISON_CHUNK_BYTES)
        )
        return all(np.array_equal(ours[piece], flat[piece]) for piece in pieces)

    def is_worth_sharing_with(self, view: Any) -> bool:
        """Loading a shared view loads all the bytes, so a small view is better copied. But once
        the copies add up to the whole, the views must overlap, and large ones are shared."""
        size = self.stored.nbytes
        return bool(2 * view.nbytes > size or (8 * view.nbytes >= size and self.copied >= size))


class StoredArray:
    """An array, as a view of stored bytes."""

    __slots__ = (
        "__weakref__",
        "bytes",
        "dtype",
        "in_use",
        "is_writeable",
        "offset",
        "shape",
        "strides",
    )

    def __init__(
        self, array: Any, bytes: StoredBytes, offset: int, strides: tuple[int, ...]
    ) -> None:
        self.bytes, self.offset, self.strides = bytes, offset, strides
        self.shape, self.dtype = array.shape, array.dtype
        self.is_writeable = bool(bytes.cupy) or array.flags.writeable
        self.in_use: weakref.ref[Any] | None = None

    def over(self, flat: Any) -> Any:
        """The array, given a copy of its bytes."""
        array = self.bytes.view(flat, self.offset, self.shape, self.dtype, self.strides)
        if not self.is_writeable:
            array.flags.writeable = False
        return array


class _LoadedCopy(NamedTuple):
    """A copy that tasks have, whose first byte is at `address`."""

    # A weak reference, so that a copy that lives on does not keep a deleted result's bytes.
    result: "weakref.ref[StoredArray]"
    address: int
    owner: "weakref.ref[Any]"


class ArrayCodec:
    """Turns arrays into results and back."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # The copies that tasks have, by the id of the object that owns their memory.
        self._loaded: dict[int, _LoadedCopy] = {}

    def store(self, array: Any, cupy: Any) -> StoredArray:
        """Shares the bytes of the result that `array` was loaded from, if it has not changed."""
        if shared := self._share(array):
            return shared
        is_transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        source = array.T if is_transposed else array
        packed = (cupy or np).ascontiguousarray(source).reshape(source.shape)
        bytes = StoredBytes(self._runtime, packed.reshape(-1).view(np.uint8), cupy)
        return StoredArray(array, bytes, 0, (packed.T if is_transposed else packed).strides)

    def load(self, result: StoredArray) -> Any:
        """Each result has a copy of its own, so that a task's change to one reaches no other."""
        flat, loaded = result.bytes.load(), self._loaded
        array = result.over(flat)
        result.in_use, owner = weakref.ref(array), _owner(array)
        key = id(owner)
        watch = weakref.ref(owner, lambda _: loaded.pop(key, None))
        loaded[key] = _LoadedCopy(weakref.ref(result), result.bytes.address(flat), watch)
        return array

    def is_loaded(self, array: Any) -> bool:
        """Whether `array` is a view of a result that was loaded."""
        return id(_owner(array)) in self._loaded

    def _share(self, array: Any) -> StoredArray | None:
        owner = _owner(array)
        if not (loaded := self._loaded.get(id(owner))) or not (source := loaded.result()):
            return None
        bytes = source.bytes
        if not bytes.is_worth_sharing_with(array):
            bytes.copied += array.nbytes
            return None
        offset = bytes.address(array) - loaded.address
        start, end = (offset + bound for bound in _extent(array))
        if start < 0 or end > bytes.stored.nbytes:
            return None
        from_owner = loaded.address + start - bytes.address(owner)
        if bytes.holds(bytes.view(owner, from_owner, (end - start,), np.uint8), start):
            return StoredArray(array, bytes, offset, array.strides)
        # Later tasks get the input as it was stored.
        source.in_use = None
        return None
