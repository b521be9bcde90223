"""What the Dask tests share with each other and with their worker processes."""

import functools
import time
from types import SimpleNamespace

import numpy as np

from custrata.dask import Worker

KIB, MIB = 1 << 10, 1 << 20
LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
}

SimulatedWorker = functools.partial(Worker, driver="sim")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def cupy_stand_in(runtime):
    """As much of CuPy as the store uses. What it hands over really is in device memory."""

    class Pointer:
        def __init__(self, owner, ptr):
            self.owner, self.ptr = owner, ptr

        def __add__(self, offset):
            return Pointer(self.owner, self.ptr + offset)

    def wrap(values, view_of=None):
        array = object.__new__(ndarray)
        array.values, array.base = values, None
        if view_of is not None and np.may_share_memory(values, view_of.values):
            array.base = view_of if view_of.base is None else view_of.base
        return array

    class ndarray:
        device = SimpleNamespace(id=0)

        def __init__(self, shape, dtype, memptr, strides):
            """As in CuPy, such an array has no base."""
            offset = memptr.ptr - memptr.owner.ctypes.data
            self.values, self.base = np.ndarray(shape, dtype, memptr.owner, offset, strides), None

        def __getattr__(self, name):
            if name in ("shape", "strides", "dtype", "itemsize", "nbytes", "flags", "fill"):
                return getattr(self.values, name)
            if name in ("view", "reshape", "copy"):
                return lambda *args: wrap(getattr(self.values, name)(*args), self)
            if name in ("__dlpack__", "__dlpack_device__"):
                return getattr(runtime.array(self.values), name)
            raise AttributeError(name)

        @property
        def data(self):
            owner = self.values if self.values.base is None else self.values.base
            return Pointer(owner, self.values.ctypes.data)

        @property
        def T(self):
            return wrap(self.values.T, self)

        def __getitem__(self, index):
            return wrap(self.values[index], self)

    return SimpleNamespace(
        ndarray=ndarray,
        array_equal=lambda first, second: np.array_equal(first.values, second.values),
        asarray=lambda values: wrap(np.array(values)),
        asnumpy=lambda array: array.values,
        ascontiguousarray=lambda array: wrap(np.ascontiguousarray(array.values), array),
        from_dlpack=lambda buffer: wrap(buffer.numpy()),
    )
