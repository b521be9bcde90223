"""PyTorch itself on our pool."""

import copy

import numpy as np
import pytest
from allocator_support import MIB, in_own_process, run_example
from support import eventually

import custrata

with_torch = in_own_process("torch")
# About 100 ms.
LATE = 200_000_000


def test_the_example_runs_and_exits_cleanly(real_gpu):
    run_example("torch_pool.py", "torch")


@with_torch
def test_a_late_call_is_refused(torch):
    kept = torch.ones(1, device="cuda")
    with pytest.raises(custrata.Error, match="earlier"):
        custrata.torch.install()
    assert (kept + 1).item() == 2


@with_torch
def test_record_stream_is_what_protects_a_tensor_on_a_second_stream(torch):
    custrata.torch.install()
    side = torch.cuda.Stream()

    def survives(records):
        source, copied = torch.ones(MIB, device="cuda"), torch.empty(MIB, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(LATE)
            copied.copy_(source)
        if records:
            source.record_stream(side)
        del source
        _successors = [torch.full((MIB,), 2.0, device="cuda") for _ in range(4)]
        torch.cuda.synchronize()
        return bool((copied == 1).all())

    assert [survives(records) for records in (True, False, True)] == [True, False, True]


@with_torch
def test_memory_passes_between_streams_without_a_wait_on_the_host(torch):
    custrata.torch.install(limit="66MiB")
    seen, streams = torch.zeros(4, device="cuda"), [torch.cuda.Stream() for _ in range(4)]
    torch.cuda._sleep(1)
    seen.fill_(-1)
    torch.cuda.synchronize()
    for value, stream in enumerate(streams):
        with torch.cuda.stream(stream):
            large = torch.full((16 * MIB,), float(value), device="cuda")
            torch.cuda._sleep(LATE)
            seen[value].copy_(large[-1])
            del large
    assert not streams[0].query()
    torch.cuda.synchronize()
    assert seen.tolist() == [0, 1, 2, 3]


@with_torch
def test_a_destroyed_external_stream_is_left_alone(torch):
    custrata.torch.install(limit="66MiB")
    torch.cuda.init()
    for value in range(3):
        stream = custrata.Runtime(streams=1).stream()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
            assert torch.full((16 * MIB,), value, dtype=torch.int32, device="cuda")[-1] == value
        del stream
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 2


@with_torch
def test_running_out_raises_pytorchs_error_and_statistics_work(torch):
    custrata.torch.install(limit="64MiB")
    kept = torch.ones(32 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory.*limit of 64 MiB"):
        torch.empty(48 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == 32 * MIB
    assert "CUDA OOMs: 1 " in torch.cuda.memory_summary()
    torch.cuda.set_per_process_memory_fraction(0.5)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.5)
    torch.empty(48 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.max_memory_allocated() == 80 * MIB
    assert torch.empty(0, device="cuda").numel() == 0 and kept.all()
    del kept
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == torch.cuda.max_memory_reserved() == 0


@with_torch
def test_convolutions_work_in_cudnns_benchmark_mode(torch):
    custrata.torch.install(limit="256MiB")
    torch.backends.cudnn.benchmark = True
    layer, images = torch.nn.Conv2d(16, 32, 3), torch.randn(8, 16, 32, 32)
    on_gpu = copy.deepcopy(layer).cuda()
    layer(images).square().mean().backward()
    on_gpu(images.cuda()).square().mean().backward()
    torch.testing.assert_close(on_gpu.weight.grad.cpu(), layer.weight.grad, atol=1e-3, rtol=1e-2)


@with_torch
def test_a_graph_keeps_its_temporaries_and_gives_them_back(torch):
    custrata.torch.install()
    inputs, side = torch.ones(4 * MIB, device="cuda"), torch.cuda.Stream()
    graphs, results, reserved = [torch.cuda.CUDAGraph() for _ in range(2)], [], []
    for graph in graphs:
        with torch.cuda.graph(graph, pool=graphs[0].pool() if results else None):
            x = inputs
            for _ in range(20):
                x = x + 1
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                doubled = x * 2
            torch.cuda.current_stream().wait_stream(side)
            results.append(doubled[:4] + x[:4])
            del x, doubled
        reserved.append(torch.cuda.memory_reserved() / inputs.nbytes)
    # Each graph needs three temporaries at once. The first one's result splits one of them.
    assert reserved[0] < 5 and reserved[1] - reserved[0] < 1.5, reserved
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.graph.default_capture_stream):
        bystanders = [torch.zeros_like(inputs) for _ in range(8)]
    torch.cuda.synchronize()
    inputs.fill_(2)
    for graph in graphs:
        graph.replay()
    assert [result.tolist() for result in results] == [[66] * 4] * 2
    assert not any(bystander.any() for bystander in bystanders)
    del graph, graphs, results, bystanders, inputs
    eventually(lambda: torch.cuda.empty_cache() or torch.cuda.memory_reserved() <= 2 * MIB)


@with_torch
def test_graphed_forward_and_backward_passes_give_the_eager_gradients(torch):
    custrata.torch.install()
    layers = [torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 8)]
    eager = torch.nn.Sequential(*layers).cuda()
    sample = (torch.randn(64, 256, device="cuda"),)
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), sample)
    for _ in range(3):
        torch.cuda.empty_cache()
        inputs = torch.randn(64, 256, device="cuda")
        for model in (eager, graphed):
            model.zero_grad()
            model(inputs).square().sum().backward()
        torch.testing.assert_close(graphed[0].weight.grad, eager[0].weight.grad)


@with_torch
def test_stored_objects_spill_when_pytorch_needs_the_room(torch):
    gpu = custrata.Runtime(device_pool_limit="64MiB")
    custrata.torch.install(runtime=gpu)
    stored = gpu.store(np.full(8 * MIB, 3, dtype="int32"))
    assert torch.from_dlpack(stored.read())[-1] == 3
    assert torch.ones(12 * MIB, device="cuda")[-1] == 1
    assert not stored.is_in("device")
    assert torch.from_dlpack(stored.read())[-1] == 3


@with_torch
def test_graphs_that_come_and_go_leave_no_memory_behind(torch):
    custrata.torch.install()
    with torch.cuda.stream(torch.cuda.Stream()):
        a = torch.ones(1024, 1024, device="cuda")
        assert (a @ a)[0, 0] == 1024
        reserved = torch.cuda.memory_reserved()
        # Unlike `torch.cuda.graph`, these calls do not empty the cache.
        for _ in range(100):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            product = a @ a
            graph.capture_end()
            graph.replay()
            assert product[0, 0] == 1024
    assert torch.cuda.memory_reserved() - reserved < 25 * a.nbytes


@with_torch
def test_views_neither_wait_for_other_streams_nor_spoil_a_capture(torch):
    stored, busy = custrata.Runtime().store(torch.zeros(1000, device="cuda")), torch.cuda.Stream()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1)
        torch.from_dlpack(stored).add_(1)
        with torch.cuda.stream(busy):
            torch.cuda._sleep(5 * LATE)
        for _ in range(2):
            torch.from_dlpack(stored).add_(1)
        torch.cuda.current_stream().synchronize()
    assert not busy.query()
    view, graph, x = torch.from_dlpack(stored), torch.cuda.CUDAGraph(), torch.ones(1, device="cuda")
    with torch.cuda.graph(graph):
        x += 1
        del view
    graph.replay()
    assert x == 2 and (stored.numpy() == 3).all()
