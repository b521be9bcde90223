"""Private pools and their checkpoints, used as Inductor's graph trees use them."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from allocator_support import MIB
from foreign import View
from support import eventually
from torch_stand_in import CaughtError

import custrata

POOL = 7
ID = (0, POOL)


@pytest.fixture
def stream(torch):
    """An empty graph keeps the pool, as in Inductor."""
    stream = torch.driver.stream()
    with torch.graph(stream, POOL) as keeper:
        pass
    yield stream
    keeper.destroy()
    torch.release(POOL)


def has_exactly(torch, *addresses):
    return torch._C._cuda_checkPoolLiveAllocations(0, ID, set(addresses))


def test_only_the_routed_thread_allocates_from_the_pool(torch, stream):
    with torch.routed(stream, POOL), ThreadPoolExecutor(1) as other:
        inside, beside = torch.written(100, stream), other.submit(torch.allocate, 100).result()
    after = torch.written(100, stream)
    assert has_exactly(torch, inside) and not has_exactly(torch, inside, after)
    segments = torch._C._cuda_memorySnapshot((*ID, False))["segments"]
    assert [(s["address"], s["total_size"]) for s in segments] == [(inside, 2 * MIB)]
    torch.free(inside, beside, after)
    assert has_exactly(torch)


def test_a_graph_uses_the_memory_of_the_warm_up_and_keeps_it_from_others(torch, stream):
    with torch.routed(stream, POOL):
        warm = torch.written(6 * MIB, stream)
        torch.free(warm)
    with torch.graph(stream, POOL) as graph:
        output = torch.written(6 * MIB, stream, 5)
    torch.free(output)
    torch.empty_cache()
    with pytest.raises(CaughtError, match="out of memory"):
        torch.allocate(4 * MIB, stream)
    graph.replay(stream)
    assert output == warm and torch.driver.first_byte(stream, output) == 5
    graph.destroy()
    torch.release(POOL)


def test_a_warm_up_gets_the_room_of_a_view_that_has_just_gone(torch, stream):
    stored = torch.runtime.store(np.ones(4 * MIB, "u1"))
    View.of(stored).close()
    with torch.routed(stream, POOL):
        torch.free(torch.written(8 * MIB, stream))
    assert stored.numpy().all()


def test_a_warm_up_gets_the_memory_that_an_external_stream_has_freed(torch, stream):
    external = torch.driver.stream()
    torch.external.add(external)
    torch.free(torch.written(8 * MIB, external))
    with torch.routed(stream, POOL):
        torch.free(torch.written(8 * MIB, stream))


def test_a_restored_checkpoint_protects_the_outputs_of_a_replay(torch, stream):
    with torch.routed(stream, POOL):
        inputs = torch.written(1000, stream)
    with torch.graph(stream, POOL) as first:
        kept, dead = torch.written(3000, stream, 1), torch.written(2000, stream, 2)
        torch.free(inputs)
    state = torch._C._cuda_getCheckpointState(0, ID)
    torch.free(kept, dead)
    first.replay(stream)

    torch._C._cuda_setCheckpointPoolState(0, state, [], [])
    assert torch.restored == {kept, dead} and torch.figure("requested_bytes") == 5000
    torch.free(dead)
    with torch.graph(stream, POOL) as second:
        later = [torch.written(size, stream, 9) for size in (2000, 1000, 3000)]
    second.replay(stream)
    assert later[1] == inputs and torch.driver.first_byte(stream, kept) == 1
    torch.free(kept, *later)
    for graph in (first, second):
        graph.destroy()
        torch.release(POOL)


def test_a_checkpoint_whose_memory_is_taken_restores_nothing(torch, stream):
    with torch.routed(stream, POOL):
        blocks = [torch.allocate(512, stream) for _ in range(9)]
        state = torch._C._cuda_getCheckpointState(0, ID)
        torch.free(*blocks[3:5])
        intruder = torch.allocate(1024, stream)
        torch.free(*blocks[:3], *blocks[5:])
    with pytest.raises(custrata.BusyError, match="without CUDA graphs"):
        torch._C._cuda_setCheckpointPoolState(0, state, [], [])
    assert has_exactly(torch, intruder)
    torch.free(intruder)


def test_blocks_never_overlap_and_merge_again_when_freed(torch, stream):
    choose, live = random.Random(1), {}
    with torch.routed(stream, POOL):
        for _ in range(1000):
            if len(live) > choose.randrange(30):
                torch.free(address := choose.choice(list(live)))
                del live[address]
            size = choose.randrange(1, 30_000)
            new = torch.allocate(size, stream)
            assert all(new + size <= at or at + length <= new for at, length in live.items())
            live[new] = size
        torch.free(*live)
        torch.free(torch.allocate(MIB, stream), torch.allocate(MIB, stream))
    assert torch.figure("reserved_bytes") == 2 * MIB


def test_a_released_pool_lasts_until_its_last_block_goes(torch):
    stream = torch.driver.stream()
    with torch.routed(stream, POOL):
        block = torch.written(8 * MIB, stream, 3)
    assert not torch.is_empty() and torch.driver.first_byte(stream, block) == 3
    torch.free(block)
    eventually(torch.is_empty)


def test_a_released_pool_keeps_only_the_segments_of_its_live_blocks(torch):
    stream = torch.driver.stream()
    with torch.routed(stream, POOL):
        kept = torch.written(100, stream, 3)
        early, late = torch.written(2 * MIB - 512, stream), torch.written(MIB, stream)
        second = torch.written(MIB, stream)
        torch.free(early, late)
    torch.free(second)

    def has_one_segment():
        torch.empty_cache()
        return torch.figure("reserved_bytes") == 2 * MIB

    eventually(has_one_segment)
    assert torch.driver.first_byte(stream, kept) == 3
    torch.free(kept)
    eventually(torch.is_empty)
