"""Memory snapshots and the memory history, in the form that PyTorch's viewer opens."""

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from custrata._errors import InvalidInputError
from custrata._native import _Allocator

NO_POOL = (0, 0)
# The actions whose events have a stack, for each value of `context`.
WITH_STACKS = {
    None: [],
    "state": [],
    "alloc": ["alloc", "oom"],
    "all": ["alloc", "oom", "free_requested", "free_completed"],
}

Record = dict[str, Any]


def answers(torch: Any, allocator: _Allocator) -> dict[str, Callable[..., Any]]:
    """Functions for `torch._C`, by name."""

    def record(
        enabled: str | None,
        context: str | None,
        stacks: str,
        max_entries: int,
        clear: bool = False,
        _compile_context: bool = False,
        _annotations: bool = False,
        skipped: Sequence[str] = (),
    ) -> None:
        choices: list[tuple[str, str | None, list[str | None]]] = [
            ("enabled", enabled, [None, "state", "all"]),
            ("context", context, list(WITH_STACKS)),
            ("stacks", stacks, ["python", "all"]),
        ]
        for name, value, allowed in choices:
            if value not in allowed:
                raise InvalidInputError(f"`{name}` is {value!r}, and must be one of {allowed}")
        gather = functools.partial(torch._C._profiler.gather_traceback, True, True, stacks == "all")
        settings = {
            "gather": None if context is None else gather,
            "with_stacks": WITH_STACKS[context],
            "skipped": list(skipped),
            "most_events": max(max_entries, 1) if enabled == "all" else 1,
        }
        allocator.record_history(None if enabled is None else settings, clear)

    def record_by_flags(
        enabled: bool, in_blocks: bool, max_entries: int, in_events: bool, cpp: bool, *rest: Any
    ) -> None:
        context = ("alloc" if in_events else "state") if in_blocks else None
        record("all" if enabled else None, context, "all" if cpp else "python", max_entries, *rest)

    def snapshot(request: tuple[Any, ...] | None = None) -> Record:
        """A request comes from `memory_snapshot`, which wants only the segments, of one pool."""
        segments: list[Record] = []
        traces: list[list[Record]] = []
        for device in range(torch.cuda.device_count()):
            facts = allocator.snapshot(device, request is None)
            traces.append([_event(*event) for event in facts["events"]] if facts else [])
            if facts:
                segments += _segments(device, facts, by_pool=request is not None)
        if request is not None and request[:2] != NO_POOL:
            segments = [s for s in segments if s["segment_pool_id"] == request[:2]]
        _symbolize(torch, list(itertools.chain(*traces, *(s["blocks"] for s in segments))))
        return {
            "segments": segments,
            "device_traces": traces,
            "allocator_settings": {},
            "external_annotations": [],
        }

    return {
        "_cuda_record_memory_history": record,
        "_cuda_record_memory_history_legacy": record_by_flags,
        "_cuda_isHistoryEnabled": allocator.is_recording_history,
        "_cuda_memorySnapshot": snapshot,
        "_cuda_setMemoryMetadata": allocator.set_metadata,
        "_cuda_getMemoryMetadata": allocator.metadata,
        "_cuda_attach_out_of_memory_observer": allocator.observe_refusals,
    }


def _event(
    action: str, address: int, size: int, stream: int, micros: int, metadata: str, stack: object
) -> Record:
    return {
        "action": action,
        "device_free" if action == "oom" else "addr": address,
        "size": size,
        "stream": stream,
        "time_us": micros,
        "compile_context": "N/A",
        "user_metadata": metadata,
        "frames": stack,
    }


def _segments(device: int, facts: Record, by_pool: bool) -> Iterator[Record]:
    """The viewer replays growth on whole ranges, so only `by_pool` cuts out the private pools."""
    private = facts["private_segments"] if by_pool else []
    pools = {start: pool for start, _, pool in private}
    cuts = sorted({edge for start, end, _ in private for edge in (start, end)})
    for low, high in facts["segments"]:
        inner = cuts[bisect.bisect_right(cuts, low) : bisect.bisect_left(cuts, high)]
        for start, end in itertools.pairwise([low, *inner, high]):
            blocks = list(_blocks(start, end, facts["blocks"]))
            used = sum(block["size"] for block in blocks if block["state"] != "inactive")
            yield {
                "device": device,
                "address": start,
                "total_size": end - start,
                "allocated_size": used,
                "active_size": used,
                "requested_size": sum(block["requested_size"] for block in blocks),
                # Any stream may use any part of it.
                "stream": 0,
                "segment_type": "large",
                "segment_pool_id": pools.get(start, NO_POOL),
                "is_expandable": True,
                "frames": [],
                "blocks": blocks,
            }


def _blocks(start: int, end: int, live: list[tuple[Any, ...]]) -> Iterator[Record]:
    """The live blocks in a range, and the gaps between them."""

    def block(address: int, size: int, requested: int = 0, stack: object = None) -> Record:
        state = "active_allocated" if requested else "inactive"
        return dict(address=address, size=size, requested_size=requested, state=state, frames=stack)

    first, last = (bisect.bisect_left(live, at, key=operator.itemgetter(0)) for at in (start, end))
    for address, size, requested, stack in live[first:last]:
        if start < address:
            yield block(start, address - start)
        yield block(address, size, requested, stack)
        start = address + size
    if start < end:
        yield block(start, end - start)


def _symbolize(torch: Any, records: list[Record]) -> None:
    """Replaces each record's stack with its frames. One call does all, as each call is slow."""
    stacks = {id(r["frames"]): r["frames"] for r in records if r["frames"] is not None}
    symbolized = torch._C._profiler.symbolize_tracebacks(list(stacks.values())) if stacks else []
    frames = dict(zip(stacks, symbolized, strict=True))
    for record in records:
        record["frames"] = frames.get(id(record["frames"]), [])
