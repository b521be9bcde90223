"""What the allocator's tests share: raw driver calls, and a process for each real program."""

import contextlib
import ctypes
import functools
import importlib.util
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

import pytest

from custrata import _native

MIB = 1 << 20
PER_THREAD = 2


class Cuda:
    """Calls the driver as a framework does, unseen by custrata."""

    def __init__(self, runtime):
        self.runtime, self.streams, self.context = runtime, [], c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), runtime.device)
        self.call("cuCtxPushCurrent", self.context)

    def close(self, wait=True):
        if wait:
            self.call("cuCtxSynchronize")
        for stream in self.streams:
            self.call("cuStreamDestroy", stream)
        self.call("cuCtxPopCurrent", None)
        self.call("cuDevicePrimaryCtxRelease", self.runtime.device)

    def call(self, name, *arguments):
        function = ctypes.CFUNCTYPE(c_int, *[c_void_p] * len(arguments))
        status = function(_native._driver_function(self.runtime, name))(*arguments)
        assert status == 0, f"{name} gave {status}"

    def make(self, name, *arguments):
        made = c_size_t()
        self.call(name, byref(made), *arguments)
        return made.value

    def stream(self, blocking=False):
        self.streams.append(self.make("cuStreamCreate", int(not blocking)))
        return self.streams[-1]

    def destroy(self, stream):
        self.streams.remove(stream)
        self.call("cuStreamDestroy", stream)

    def write(self, stream, address, size, value=1):
        self.call("cuMemsetD8Async", address, value, size, stream)

    def copy(self, stream, source, target, size):
        self.call("cuMemcpyAsync", target, source, size, stream)

    def read(self, stream, address):
        value = ctypes.c_uint8()
        self.call("cuMemcpyAsync", byref(value), address, 1, stream)
        self.call("cuStreamSynchronize", stream)
        return value.value

    def order(self, first, then):
        event = self.make("cuEventCreate", 2)
        self.call("cuEventRecord", event, first)
        self.call("cuStreamWaitEvent", then, event, 0)
        self.call("cuEventDestroy", event)

    @contextlib.contextmanager
    def capture(self, stream):
        """Captures in the global mode, which the least is allowed in."""
        graph, template = Graph(self), c_void_p()
        self.call("cuStreamBeginCapture", stream, 0)
        try:
            yield graph
        finally:
            self.call("cuStreamEndCapture", stream, byref(template))
        graph.executable = self.make("cuGraphInstantiateWithFlags", template, 0)
        self.call("cuGraphDestroy", template)


class Graph:
    def __init__(self, cuda):
        self.cuda, self.executable = cuda, None

    def replay(self, stream):
        self.cuda.call("cuGraphLaunch", self.executable, stream)

    def destroy(self):
        self.cuda.call("cuGraphExecDestroy", self.executable)
        self.cuda.call("cuCtxSynchronize")


def eventually(holds):
    """The driver tells of a graph's end a moment later, on a thread of its own."""
    deadline = time.monotonic() + 10
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def allow_simulator(monkeypatch):
    """The stand-ins for the frameworks can use its memory, unlike the real ones."""
    monkeypatch.setattr("custrata._allocator._refuse_simulator", lambda runtime: None)


def imported_over(name, **stand_ins):
    """A fresh copy of one of our modules, which imports the stand-ins."""
    with pytest.MonkeyPatch.context() as patch:
        for module, stand_in in stand_ins.items():
            patch.setitem(sys.modules, module, stand_in)
        spec = importlib.util.find_spec(name)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


def in_own_process(framework):
    """Runs a test where `framework` has not touched the GPU yet, and gives it that module."""

    def decorate(test):
        @functools.wraps(test)
        def run(real_gpu):
            if importlib.util.find_spec(framework) is None:
                pytest.skip(f"needs {framework}")
            server = multiprocessing.get_context("forkserver")
            server.set_forkserver_preload(["torch", "cupy"])
            with ProcessPoolExecutor(1, server) as process:
                process.submit(_run_body, test.__module__, test.__name__, framework).result(100)

        run.body = run.__dict__.pop("__wrapped__")
        return run

    return decorate


def _run_body(module, name, framework):
    importlib.import_module(f"custrata.{framework}")
    getattr(importlib.import_module(module), name).body(importlib.import_module(framework))


def run_example(name, framework):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"needs {framework}")
    example = Path(__file__).parents[1] / "examples" / name
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
