"""Every test runs on the simulator, or with `--driver cuda` on the installed driver."""

import functools
import gc
import os
import zlib

import pytest
from foreign import Library
from torch_stand_in import torch, torch_library  # noqa: F401

import custrata
from custrata import _native

# Inductor would start a process for each core, in each test's process, to compile a few kernels.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--driver", choices=["sim", "cuda"], default="sim")
    parser.addoption("--seed", type=int, default=0, help="varies the simulator's order of work")


def pytest_configure(config):
    # The slow tests are neighbours, so under `-n` an idle worker must take tests from a busy one.
    if getattr(config.option, "dist", None) == "load":
        config.option.dist = "worksteal"


def pytest_collection_finish():
    # Each test ends with a collection, which would otherwise walk all of PyTorch.
    gc.freeze()


@pytest.fixture(scope="session")
def driver(request):
    name = request.config.getoption("--driver")
    # Keeps the context alive between tests, as making one takes most of a second.
    _runtime = custrata.Runtime() if name == "cuda" else None
    yield name


@pytest.fixture(scope="session")
def real_gpu(driver):
    """For tests of PyTorch, CuPy and JAX, which cannot run on the simulator."""
    if driver != "cuda":
        pytest.skip("needs a GPU: run with --driver cuda")


@pytest.fixture
def make_runtime(driver, request):
    """Makes runtimes. On the simulator, the test must end with no violation or leak."""
    seed = zlib.crc32(request.node.name.encode()) + request.config.getoption("--seed")
    _native._restart_simulator(seed, devices=2)
    yield functools.partial(custrata.Runtime, driver=driver)
    request.node.funcargs.clear()
    gc.collect()
    assert _native._restart_simulator(0) == []


@pytest.fixture
def gpu(make_runtime, tmp_path):
    """Each memory tier has room for four parts of 64 KiB, above a disk."""
    budgets = dict.fromkeys(["device_budget", "pinned_budget", "host_budget"], "256KiB")
    return make_runtime(cache_dir=tmp_path / "cache", **budgets)


@pytest.fixture
def library(gpu):
    library = Library(gpu)
    yield library
    library.close()


@pytest.fixture
def device(driver, make_runtime, monkeypatch):
    """Where offloaded modules run: the GPU, or the CPU in front of the simulator."""
    from offload_support import on_device

    yield from on_device(driver, make_runtime, monkeypatch)
