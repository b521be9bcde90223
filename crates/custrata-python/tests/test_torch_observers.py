"""What the profiler, the memory history and the out-of-memory observers are told."""

import random
import sys

import pytest
from allocator_support import MIB, check_history
from torch_stand_in import CaughtError

import custrata


def record(torch, enabled="all", context="all", most=sys.maxsize, clear=False, skipped=()):
    torch._C._cuda_record_memory_history(
        enabled, context, "python", most, clear, False, False, skipped
    )


def events(torch):
    trace = torch._C._cuda_memorySnapshot(None)["device_traces"][0]
    return [event for event in trace if not event["action"].startswith("segment")]


def test_the_profiler_sees_blocks_and_refusals_only_while_it_is_on(torch, torch_library):
    earlier = torch.allocate(512)
    torch_library.set_profile(b"\n")
    torch.free(torch.allocate(1000), earlier)
    with pytest.raises(CaughtError):
        torch.allocate(9 * MIB)
    lines = torch_library.profile_so_far().decode().strip().splitlines()
    torch_library.set_profile(b"")
    assert lines == [
        "1024 of 1536 on 1:0",
        "-1024 of 512 on 1:0",
        "-512 of 0 on 1:0",
        f"refused {9 * MIB}",
    ]


def test_the_history_stays_whole_through_growth_stitching_and_trims(torch):
    choose, streams = random.Random(2), [0, torch.driver.stream()]
    live = [torch.allocate(MIB)]
    record(torch)
    for step in range(300):
        try:
            live.append(torch.allocate(choose.randrange(1, 3 * MIB), choose.choice(streams)))
        except CaughtError:
            torch.free(live.pop(choose.randrange(len(live))))
        if step % 40 == 0:
            torch.record_stream(live[0], streams[1])
            torch.free(live.pop(0))
            torch.empty_cache()
    snapshot = torch._C._cuda_memorySnapshot(None)
    check_history(snapshot)
    assert {event["action"] for event in snapshot["device_traces"][0]} >= {"oom", "segment_unmap"}
    assert sum(s["total_size"] for s in snapshot["segments"]) == torch.figure("reserved_bytes")
    assert sum(s["allocated_size"] for s in snapshot["segments"]) == torch.figure("active_bytes")
    torch.free(*live)


@pytest.mark.parametrize(
    ("context", "in_block", "in_events"),
    [(None, 0, [0, 0, 0]), ("state", 1, [0, 0, 0]), ("alloc", 1, [1, 0, 0]), ("all", 1, [1, 1, 1])],
)
def test_the_context_says_what_has_a_stack(torch, context, in_block, in_events):
    record(torch, context=context)
    block = torch.allocate(1)
    [segment] = torch._C._cuda_memorySnapshot((0, 0, True))["segments"]
    assert ("allocate" in segment["blocks"][0]["frames"]) == in_block
    torch.free(block)
    assert [bool(event["frames"]) for event in events(torch)] == in_events


def test_the_history_is_bounded_filtered_labelled_and_cleared(torch):
    record(torch, most=3, skipped=["free_completed"])
    torch._C._cuda_setMemoryMetadata("step 1")
    for size in range(1, 6):
        torch.free(torch.allocate(size))
    torch._C._cuda_setMemoryMetadata("")
    assert [(e["action"], e["size"], e["user_metadata"]) for e in events(torch)] == [
        ("free_requested", 4, "step 1"),
        ("alloc", 5, "step 1"),
        ("free_requested", 5, "step 1"),
    ]
    record(torch, clear=True)
    assert torch._C._cuda_isHistoryEnabled() and events(torch) == []
    torch._C._cuda_record_memory_history_legacy(
        False, True, 1, False, False, False, False, False, []
    )
    torch.free(torch.allocate(1))
    assert not torch._C._cuda_isHistoryEnabled() and events(torch) == []
    with pytest.raises(custrata.InvalidInputError, match="`context` is 'some'"):
        record(torch, context="some")


def test_an_observer_may_use_the_allocator_and_may_fail(torch, monkeypatch):
    seen, unraisable, block = [], [], torch.allocate(4 * MIB)
    monkeypatch.setattr(sys, "unraisablehook", lambda it: unraisable.append(it.exc_type))

    def observer(device, size, allowed, _free):
        seen.append((device, size, allowed, events(torch)[-1]["action"]))
        torch.free(block)

    record(torch)
    torch._C._cuda_attach_out_of_memory_observer(lambda *_: 1 / 0)
    torch._C._cuda_attach_out_of_memory_observer(observer)
    with pytest.raises(CaughtError, match=r"Tried to allocate 6\.00 MiB\. GPU 0 has a total"):
        torch.allocate(6 * MIB)
    assert (seen, unraisable) == ([(0, 6 * MIB, 8 * MIB, "oom")], [ZeroDivisionError])


def test_what_cannot_work_names_custrata(torch):
    storage = torch.UntypedStorage
    for attempt in (torch.cuda.MemPool, storage()._share_cuda_, storage._new_shared_cuda):
        with pytest.raises(custrata.Error, match=r"leave out custrata\.torch\.install") as raised:
            attempt()
        assert isinstance(raised.value, RuntimeError)
