"""Another GPU library, as small as can be: it calls the driver through ctypes, so custrata sees
none of its work, and it both takes and gives DLPack tensors."""

import ctypes as c

import numpy as np

from custrata import _native

CUDA = 2
CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
libc = c.CDLL(None)
# A tensor and its deleter must last until that is called, which can be after its test has ended.
GIVEN = []


class Tensor(c.Structure):
    _fields_ = [
        ("data", c.c_uint64),
        ("device_type", c.c_int32),
        ("device_id", c.c_int32),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    ]


Deleter = c.CFUNCTYPE(None, c.c_void_p)


class Legacy(c.Structure):
    name, used = b"dltensor", b"used_dltensor"
    _fields_ = [("tensor", Tensor), ("context", c.c_void_p), ("deleter", Deleter)]


class Versioned(c.Structure):
    name, used = b"dltensor_versioned", b"used_dltensor_versioned"
    _fields_ = [
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        ("context", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("tensor", Tensor),
    ]


def python_api(name, result, *arguments):
    return c.PYFUNCTYPE(result, *arguments)((name, c.pythonapi))


capsule_new = python_api("PyCapsule_New", c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
capsule_name = python_api("PyCapsule_GetName", c.c_char_p, c.py_object)
capsule_pointer = python_api("PyCapsule_GetPointer", c.c_void_p, c.py_object, c.c_char_p)
capsule_rename = python_api("PyCapsule_SetName", c.c_int, c.py_object, c.c_char_p)


class Library:
    def __init__(self, runtime):
        self.runtime = runtime
        self.context = self.make("cuDevicePrimaryCtxRetain", runtime.device, enter=False)
        self.streams, self.blocks, self.given = [], [], []

    def call(self, name, *arguments, enter=True, expect=0):
        if enter:
            self.call("cuCtxPushCurrent", self.context, enter=False)
        prototype = c.CFUNCTYPE(c.c_int, *[c.c_void_p] * len(arguments))
        status = prototype(_native._driver_function(self.runtime, name))(*arguments)
        if enter:
            self.call("cuCtxPopCurrent", c.byref(c.c_void_p()), enter=False)
        assert status == expect, f"{name} gave {status}"

    def make(self, name, *arguments, **options):
        result = c.c_uint64()
        self.call(name, c.byref(result), *arguments, **options)
        return result.value

    def close(self):
        self.call("cuCtxSynchronize")
        for stream in list(self.streams):
            self.destroy(stream)
        for block in self.blocks:
            self.call("cuMemFree", block)
        self.call("cuDevicePrimaryCtxRelease", self.runtime.device, enter=False)
        self.runtime = None

    def stream(self):
        """A stream that does not wait for the default stream."""
        self.streams.append(self.make("cuStreamCreateWithPriority", 1, 0))
        return self.streams[-1]

    def destroy(self, stream):
        self.streams.remove(stream)
        self.call("cuStreamDestroy", stream)

    def stall(self, stream, seconds=0.01):
        """Holds the stream up, so that on a GPU too a missing wait gives wrong values."""
        self.call("cuLaunchHostFunc", stream, c.cast(libc.usleep, c.c_void_p), int(seconds * 1e6))

    def alloc(self, nbytes):
        self.blocks.append(self.make("cuMemAlloc", nbytes))
        return self.blocks[-1]

    def copy(self, target, source, nbytes, stream):
        self.call("cuMemcpyAsync", target, source, nbytes, stream)

    def fill_late(self, address, nbytes, byte, stream):
        self.stall(stream)
        self.call("cuMemsetD8Async", address, byte, nbytes, stream)

    def read(self, address, nbytes, stream):
        values = np.empty(nbytes, np.uint8)
        self.copy(values.ctypes.data, address, nbytes, stream)
        self.call("cuStreamSynchronize", stream)
        return values

    def array(self, base, select=lambda whole: whole, **options):
        """Uploads `base`, late, and gives the view of it that `select` takes."""
        stream, view = self.stream(), select(base)
        address, staged = self.alloc(base.nbytes + 1), self.alloc(base.nbytes + 1)
        self.copy(staged, base.ctypes.data, base.nbytes, stream)
        self.call("cuStreamSynchronize", stream)
        self.stall(stream)
        self.copy(address, staged, base.nbytes, stream)
        offset = view.ctypes.data - base.ctypes.data if view.size else 0
        self.given.append(Array(self, view, address, offset, stream, **options))
        return self.given[-1]


class View:
    """Consumes a capsule. Its deleter runs without the GIL."""

    def __init__(self, capsule):
        form = Versioned if capsule_name(capsule) == Versioned.name else Legacy
        self.managed = form.from_address(capsule_pointer(capsule, form.name))
        capsule_rename(capsule, form.used)
        self.tensor = tensor = self.managed.tensor
        self.address = tensor.data + tensor.byte_offset
        self.shape = tuple(tensor.shape[: tensor.ndim])
        self.strides = tuple(tensor.strides[: tensor.ndim])

    @classmethod
    def of(cls, array, stream=None, **options):
        return cls(array.__dlpack__(stream=stream, max_version=(1, 0), **options))

    def close(self):
        self.managed.deleter(c.addressof(self.managed))


class Array:
    """Gives tensors, and counts those not yet deleted. `tamper` may change each before it goes."""

    def __init__(self, library, like, address, offset, stream, legacy=False, tamper=None):
        self.library, self.like, self.address, self.offset = library, like, address, offset
        self.stream, self.legacy, self.tamper = stream, legacy, tamper
        self.tensors, self.deleted = [], []
        self.deleter = Deleter(self.deleted.append)

    @property
    def lent(self):
        return len(self.tensors) - len(self.deleted)

    def __dlpack_device__(self):
        return CUDA, self.library.runtime.device

    def __dlpack__(self, stream, **options):
        if self.legacy and options:
            raise TypeError("unexpected keyword argument")
        library, like = self.library, self.like
        event = library.make("cuEventCreate", 2)
        library.call("cuEventRecord", event, self.stream)
        library.call("cuStreamWaitEvent", stream, event, 0)
        library.call("cuEventDestroy", event)
        numbers = c.c_int64 * like.ndim
        shape, strides = numbers(*like.shape), numbers(*(s // like.itemsize for s in like.strides))
        dtype = CODES[like.dtype.kind], 8 * like.itemsize, 1
        device = self.__dlpack_device__()
        tensor = Tensor(self.address, *device, like.ndim, *dtype, shape, strides, self.offset)
        form = Legacy if self.legacy else lambda **fields: Versioned(major=1, **fields)
        managed = form(tensor=tensor, deleter=self.deleter)
        if self.tamper:
            self.tamper(managed)
        self.tensors.append(managed)
        GIVEN.append((managed, self.deleter))
        return capsule_new(c.addressof(managed), managed.name, None)

    def described(self, **changes):
        """The same array, with only `__cuda_array_interface__`."""
        like = self.like
        interface = {
            "version": 3,
            "shape": like.shape,
            "strides": like.strides,
            "typestr": like.dtype.str,
            "data": (self.address + self.offset, False),
            "stream": self.stream,
        }
        return type("Described", (), {"__cuda_array_interface__": interface | changes})()
