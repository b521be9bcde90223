"""PyTorch's memory tools on our pool."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
from allocator_support import MIB, check_history, in_own_process

import custrata

with_torch = in_own_process("torch")


def allocate_here(torch, size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@with_torch
def test_the_profiler_records_each_allocation_and_free(torch):
    custrata.torch.install(limit="64MiB")
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        kept = allocate_here(torch, 3 * MIB)
        allocate_here(torch, 1000)
        with pytest.raises(torch.OutOfMemoryError):
            allocate_here(torch, 100 * MIB)
    events = profile.profiler.kineto_results.events()
    assert [e.nbytes() for e in events if e.name() == "[memory]"] == [kept.nbytes, 1024, -1024]
    assert sum(e.name() == "[OutOfMemory]" for e in events) == 1
    empty = next(row for row in profile.key_averages() if row.key == "aten::empty")
    assert empty.device_memory_usage == kept.nbytes + 1024


@with_torch
def test_the_history_opens_in_pytorchs_viewer(torch):
    from torch.cuda import _memory_viz

    custrata.torch.install()
    earlier = allocate_here(torch, MIB)
    torch.cuda.memory._record_memory_history(max_entries=1000)
    kept = allocate_here(torch, 5 * MIB + 1)
    allocate_here(torch, 100 * MIB)
    torch.cuda.empty_cache()
    snapshot = pickle.loads(pickle.dumps(torch.cuda.memory._snapshot()))
    check_history(snapshot)
    blocks = {b["address"]: b for s in snapshot["segments"] for b in s["blocks"]}
    assert blocks[earlier.data_ptr()]["frames"] == []
    assert blocks[kept.data_ptr()]["requested_size"] == kept.nbytes
    assert "allocate_here" in [frame["name"] for frame in blocks[kept.data_ptr()]["frames"]]
    assert (
        sum(s["total_size"] for s in torch.cuda.memory_snapshot()) == torch.cuda.memory_reserved()
    )
    for view in (_memory_viz.segsum, _memory_viz.trace, _memory_viz.trace_plot):
        assert view(snapshot)
    torch.cuda.memory._record_memory_history(None)
    assert torch.cuda.memory._snapshot()["device_traces"][0] == []


@with_torch
def test_an_observer_can_take_a_snapshot_when_memory_runs_out(torch):
    custrata.torch.install(limit="64MiB")
    torch.cuda.memory._record_memory_history(True, trace_alloc_max_entries=10)
    seen = []

    def observer(device, size, allowed, free):
        trace = torch.cuda.memory._snapshot()["device_traces"][device]
        seen.append((size, allowed, trace[-1]["action"]))

    torch._C._cuda_attach_out_of_memory_observer(observer)
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 100\.00 MiB\. GPU 0"):
        allocate_here(torch, 100 * MIB)
    assert seen == [(100 * MIB, 64 * MIB, "oom")]


@with_torch
def test_what_cannot_work_names_custrata_and_the_remedy(torch):
    import torch.multiprocessing

    custrata.torch.install()
    with pytest.raises(RuntimeError, match=r"MemPool.*custrata.*graph_pool_handle"):
        torch.cuda.MemPool()
    with pytest.raises(RuntimeError, match=r"between processes.*custrata.*cpu\(\)"):
        ForkingPickler.dumps(allocate_here(torch, 8))
    assert ForkingPickler.dumps(torch.ones(8))
