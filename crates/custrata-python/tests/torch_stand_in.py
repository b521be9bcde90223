"""Plays PyTorch, calling its hooks as it does. The simulator reports any race that results."""

import contextlib
import ctypes
import subprocess
import traceback
from ctypes import CFUNCTYPE, c_double, c_int, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

import pytest
from allocator_support import Cuda, allow_simulator, imported_over
from support import eventually

from custrata import _native

SIGNATURES = {
    "free": (None, c_void_p, c_size_t, c_int, c_void_p),
    "set_record_stream_fn": (None, c_void_p, c_void_p),
    "set_reset_fn": (None,),
    "set_memory_fraction_fn": (None, c_double, c_int),
    "set_base_alloc_fn": (c_void_p, c_void_p, c_void_p),
    "set_begin_allocate_to_pool": (None, c_int, c_size_t, c_size_t, c_void_p),
    "set_end_allocate_to_pool_fn": (None, c_int, c_size_t, c_size_t),
    "set_release_pool": (None, c_int, c_size_t, c_size_t),
}
REPLACED = [
    "memoryStats",
    "resetPeakMemoryStats",
    "resetAccumulatedMemoryStats",
    "checkPoolLiveAllocations",
    "getCheckpointState",
    "record_memory_history",
    "record_memory_history_legacy",
    "isHistoryEnabled",
    "memorySnapshot",
    "setMemoryMetadata",
    "getMemoryMetadata",
    "attach_out_of_memory_observer",
]


@pytest.fixture(scope="session")
def torch_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch") / "caller.so"
    source = Path(__file__).with_name("torch_allocator_caller.cpp")
    subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", "-o", path, source], check=True)
    library = ctypes.CDLL(str(path))
    library.allocate.restype = library.largest_workspace.restype = c_size_t
    library.last_caught.restype = library.profile_so_far.restype = ctypes.c_char_p
    return library


class CaughtError(Exception):
    """What the C++ caller caught."""


class Torch:
    """Plays PyTorch."""

    def __init__(self, library):
        self.library, self.hooks, self.external, self.is_initialized = library, {}, set(), False
        self.version, self.__version__ = SimpleNamespace(cuda="13.0"), "0.1"
        self.cuda = SimpleNamespace(
            is_initialized=lambda: self.is_initialized,
            empty_cache=self.empty_cache,
            device=contextlib.nullcontext,
            device_count=lambda: 2,
            MemPool=type("MemPool", (), {}),
        )
        self.UntypedStorage = type("UntypedStorage", (), {})
        self._C = SimpleNamespace(
            __file__=library._name,
            _cuda_customAllocator=self._plug,
            _cuda_changeCurrentAllocator=lambda _: library.change_allocator(),
            _cuda_beginAllocateCurrentThreadToPool=lambda _, pool: self._begin(pool[1]),
            _cuda_setCheckpointPoolState=self._restore,
            _profiler=SimpleNamespace(
                gather_traceback=lambda *_: traceback.extract_stack(),
                symbolize_tracebacks=lambda stacks: [[f.name for f in s] for s in stacks],
            ),
            **{f"_cuda_{name}": None for name in REPLACED},
        )
        self.install = imported_over("custrata.torch", torch=self).install

    def _plug(self, allocate, free):
        self.hooks.update(allocate=allocate, free=free)
        setters = {name: lambda at, name=name: self.hooks.update({name: at}) for name in SIGNATURES}
        return SimpleNamespace(**setters)

    def _begin(self, pool):
        self.hook("set_begin_allocate_to_pool", 0, 0, pool, None)

    def _restore(self, *_):
        addresses = (c_void_p * 100)()
        count = self.library.restore_checkpoint(c_void_p(self.hooks["allocate"]), addresses)
        self.restored = set(addresses[:count])

    def hook(self, name, *arguments):
        return CFUNCTYPE(*SIGNATURES[name])(self.hooks[name])(*arguments)

    def use(self, stream):
        self.library.set_current_stream(c_void_p(stream), stream in self.external)

    def allocate(self, size, stream=0, device=0):
        self.use(stream)
        address = self.library.allocate(c_void_p(self.hooks["allocate"]), c_size_t(size), device)
        if caught := self.library.last_caught():
            raise CaughtError(caught.decode())
        return address

    def written(self, size, stream=0, value=1):
        address = self.allocate(size, stream)
        self.driver.write(stream, address, size, value)
        return address

    def free(self, *addresses, device=0):
        for address in addresses:
            self.hook("free", address, 0, device, None)

    def record_stream(self, address, stream):
        self.hook("set_record_stream_fn", address, stream)

    def empty_cache(self):
        self.hook("set_reset_fn")

    def figure(self, name, which="current"):
        return self._C._cuda_memoryStats(0)[name]["all"][which]

    def is_empty(self):
        self.empty_cache()
        return self.figure("reserved_bytes") == 0

    @contextlib.contextmanager
    def graph(self, stream, pool):
        self.use(stream)
        self._begin(pool)
        with self.driver.capture(stream) as graph:
            yield graph
        self.hook("set_end_allocate_to_pool_fn", 0, 0, pool)

    def release(self, pool):
        self.hook("set_release_pool", 0, 0, pool)

    @contextlib.contextmanager
    def routed(self, stream, pool):
        """As Inductor does to warm a function up, and to allocate its graph's inputs."""
        self.use(stream)
        self._C._cuda_beginAllocateCurrentThreadToPool(0, (0, pool))
        yield
        self.hook("set_end_allocate_to_pool_fn", 0, 0, pool)
        self.release(pool)


@pytest.fixture
def torch(torch_library, make_runtime, monkeypatch):
    """Its pool has 8 MiB, so that memory has to be used again."""
    allow_simulator(monkeypatch)
    torch = Torch(torch_library)
    torch.runtime = make_runtime()
    torch.install(limit="8MiB", runtime=torch.runtime)
    torch.driver = Cuda(torch.runtime)
    yield torch
    eventually(torch.is_empty)
    _native._Allocator.stop_serving_torch()
    torch.driver.close()
    vars(torch).clear()
