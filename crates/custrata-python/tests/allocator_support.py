"""What the allocator's tests share: raw driver calls, and a process for each real program."""

import contextlib
import functools
import importlib.util
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from ctypes import byref, c_void_p
from pathlib import Path

import pytest
from foreign import Library
from support import run_python

MIB = 1 << 20
PER_THREAD = 2


class Cuda(Library):
    """Calls the driver as a framework does, unseen by custrata."""

    def blocking_stream(self):
        self.streams.append(self.make("cuStreamCreate", 0))
        return self.streams[-1]

    def write(self, stream, address, size, value=1):
        self.call("cuMemsetD8Async", address, value, size, stream)

    def first_byte(self, stream, address):
        return self.read(address, 1, stream)[0]

    def order(self, first, then):
        event = self.make("cuEventCreate", 2)
        self.call("cuEventRecord", event, first)
        self.call("cuStreamWaitEvent", then, event, 0)
        self.call("cuEventDestroy", event)

    @contextlib.contextmanager
    def capture(self, stream):
        """Captures in the global mode, which is the strictest."""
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


def allow_simulator(monkeypatch):
    """The stand-ins for the frameworks can use simulated memory, unlike the real frameworks."""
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
            _require(framework)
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
    _require(framework)
    example = Path(__file__).parents[1] / "examples" / name
    run_python("import runpy, sys; runpy.run_path(sys.argv[1])", example)


def _require(framework):
    """Skips without the framework. Importing it here could start CUDA in this process."""
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"needs {framework}")


def check_history(snapshot):
    """Plays the history backwards as PyTorch's viewer does, which needs a segment around every
    block at every moment."""
    segments = [(s["address"], s["address"] + s["total_size"]) for s in snapshot["segments"]]
    live = {}
    for segment in snapshot["segments"]:
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]
        live |= {
            b["address"]: b["requested_size"] for b in segment["blocks"] if b["requested_size"]
        }
    for event in reversed(snapshot["device_traces"][0]):
        start = event.get("addr", 0)
        end = start + event["size"]
        match event["action"]:
            case "alloc":
                assert live.pop(start) == event["size"]
            case "free_requested":
                live[start] = event["size"]
            case "segment_map":
                [(low, high)] = [s for s in segments if s[0] <= start and end <= s[1]]
                segments.remove((low, high))
                segments += [s for s in [(low, start), (end, high)] if s[0] < s[1]]
            case "segment_unmap":
                assert not any(low < end and start < high for low, high in segments)
                parts = [(start, end), *(s for s in segments if s[1] == start or s[0] == end)]
                segments = [s for s in segments if s not in parts]
                segments.append((min(parts)[0], max(parts)[1]))
        for address, size in live.items():
            assert any(low <= address and address + size <= high for low, high in segments)
