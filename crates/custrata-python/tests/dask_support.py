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

    class ndarray:
        device = SimpleNamespace(id=0)

        def __init__(self, values):
            self.values = values

        def __getattr__(self, name):
            if name in ("shape", "strides", "dtype", "nbytes", "flags"):
                return getattr(self.values, name)
            if name in ("view", "reshape", "copy"):
                return lambda *args: ndarray(getattr(self.values, name)(*args))
            if name in ("__dlpack__", "__dlpack_device__"):
                return getattr(runtime.array(self.values), name)
            raise AttributeError(name)

        @property
        def T(self):
            return ndarray(self.values.T)

        def __getitem__(self, index):
            return ndarray(self.values[index])

    return SimpleNamespace(
        ndarray=ndarray,
        asarray=lambda values: ndarray(np.array(values)),
        asnumpy=lambda array: array.values,
        ascontiguousarray=lambda array: ndarray(np.ascontiguousarray(array.values)),
        from_dlpack=lambda buffer: ndarray(buffer.numpy()),
    )
