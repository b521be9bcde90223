"""PyTorch, CuPy and JAX, on a real GPU."""

import gc
import importlib
import os

import numpy as np
import pytest
from support import PART, address_of, assert_same, part

import custrata

pytestmark = pytest.mark.usefixtures("real_gpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
GRID = np.arange(24, dtype="f4").reshape(4, 6)
SLOW = 100_000_000  # GPU cycles


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jnp():
    pytest.importorskip("jax")
    return importlib.import_module("jax.numpy")


def test_torch_shares_our_memory(gpu, torch):
    buffer = gpu.array(GRID)
    for tensor in [torch.from_dlpack(buffer), torch.as_tensor(buffer, device="cuda")]:
        assert tensor.data_ptr() == address_of(buffer)
        torch.cuda._sleep(SLOW)
        tensor += 1
    assert_same(buffer.numpy(), GRID + 2)
    assert torch.from_dlpack(gpu.store(GRID).read()).sum() == GRID.sum()
    assert torch.from_dlpack(gpu.zeros((0, 3))).shape == (0, 3)


def test_torch_may_work_on_another_stream_than_it_named(gpu, torch):
    stored, side = gpu.store(part(1)), torch.cuda.Stream()
    tensor = torch.from_dlpack(stored)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW)
        tensor += 1
    with pytest.raises(custrata.BusyError):
        stored.evict()
    del tensor
    stored.evict("disk")
    assert_same(stored.numpy(), part(2))


def test_torchs_writes_through_read_views_are_kept(gpu, torch):
    parts = [gpu.store(part(i)) for i in range(16)]
    torch.from_dlpack(parts[0].read()).add_(1)
    torch.from_dlpack(parts[0].read().__dlpack__()).add_(1)
    for view in gpu.scan(parts, passes=2):
        torch.from_dlpack(view).add_(1)
    assert [stored.numpy()[-1] for stored in parts] == [4, *range(3, 18)]


def test_an_optimizers_step_on_a_read_view_is_kept(gpu, torch):
    stored = gpu.store(GRID)
    weights = torch.from_dlpack(stored.read()).requires_grad_()
    weights.sum().backward()
    torch.optim.SGD([weights], lr=1).step()
    assert_same(stored.numpy(), GRID - 1)
    del weights
    gc.collect()
    stored.evict("disk")
    assert_same(stored.numpy(), GRID - 1)


def test_we_take_torchs_tensors(gpu, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
        tensor = torch.arange(24.0, device="cuda").reshape(4, 6)
        buffer, transposed = gpu.from_dlpack(tensor), gpu.store(tensor.T)
        queued = gpu.store(tensor + 1, stream=torch.cuda.current_stream())
    assert address_of(buffer) == tensor.data_ptr()
    assert_same(transposed.numpy(), GRID.T)
    assert_same(queued.numpy(), GRID + 1)
    for dtype in [torch.bfloat16, torch.bool, torch.complex64, torch.float8_e4m3fn]:
        for source in [tensor.to(dtype), tensor.to(dtype).cpu().T]:
            back = torch.from_dlpack(gpu.store(source))
            assert back.dtype == dtype
            assert back.to(torch.complex64).tolist() == source.to(torch.complex64).tolist()


@pytest.mark.parametrize("is_read_view", [False, True])
def test_a_view_from_before_a_capture_works_in_the_graph(gpu, torch, is_read_view):
    stored, graph = gpu.store(GRID), torch.cuda.CUDAGraph()
    tensor = torch.from_dlpack(stored.read() if is_read_view else stored)
    with torch.cuda.graph(graph):
        tensor += 1
    graph.replay(), graph.replay()
    assert_same(stored.numpy(), GRID + 2)


def test_cupy_shares_our_memory(gpu, cupy):
    buffer = gpu.array(GRID)
    for array in [cupy.from_dlpack(buffer), cupy.asarray(buffer)]:
        assert array.data.ptr == address_of(buffer)
        array += 1
    assert_same(buffer.numpy(), GRID + 2)


def test_cupys_writes_to_a_stored_object_are_kept(gpu, cupy):
    stored = gpu.store(GRID)
    for convert in [cupy.asarray, cupy.from_dlpack]:
        for select in [lambda: stored, stored.read]:
            convert(select())[...] += 1
            stored.evict()
    cupy.array(stored)[...] += 1
    assert_same(stored.numpy(), GRID + 4)


def test_cupys_stream_may_go_before_its_view(gpu, cupy):
    stored = gpu.store(part(1))
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.from_dlpack(stored)
        array += 1
    gc.collect()
    del array
    stored.evict()
    assert_same(stored.numpy(), part(2))


def test_we_take_cupys_arrays(gpu, cupy):
    array = cupy.asarray(GRID)
    assert address_of(gpu.from_dlpack(array)) == array.data.ptr
    assert_same(gpu.store(array[::-1, ::-2]).numpy(), GRID[::-1, ::-2])
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        assert_same(gpu.store(array + 1).numpy(), GRID + 1)
    with cupy.cuda.Stream.from_external(stream := gpu.stream()):
        assert_same(gpu.store(array * 2, stream=stream).numpy(), GRID * 2)


def test_a_scan_through_cupy(gpu, cupy):
    parts = [gpu.store(part(i)) for i in range(16)]
    for view in gpu.scan(parts, write=True, passes=2):
        cupy.from_dlpack(view)[...] += 1
    totals = [cupy.from_dlpack(view).sum() for view in gpu.scan(parts)]
    assert [int(total) for total in totals] == [PART * (i + 2) for i in range(16)]


def test_jax_takes_read_views(make_runtime, jnp):
    # Tight host tiers would drop their copies, which then have to be written again.
    gpu = make_runtime(device_budget=4 * PART)
    parts = [gpu.store(part(i)) for i in range(16)]
    for i, view in enumerate(gpu.scan(parts)):
        assert int(jnp.from_dlpack(view).max()) == i
    assert gpu.stats()["storage"]["device"]["bytes_out"] == 0


def test_jax_both_ways(gpu, jnp):
    stored = gpu.store(GRID)
    array = jnp.from_dlpack(stored, copy=False)
    assert array.unsafe_buffer_pointer() == address_of(stored.read())
    assert_same(gpu.store(array * 2).numpy(), GRID * 2)
    theirs = jnp.arange(5, dtype="bfloat16")
    assert jnp.from_dlpack(gpu.from_dlpack(theirs)).tolist() == [0, 1, 2, 3, 4]
    assert gpu.from_dlpack(array).__cuda_array_interface__["data"][0] == address_of(stored.read())
    del array
    gc.collect()
