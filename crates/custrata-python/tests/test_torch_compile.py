"""`torch.compile`'s graph trees on our pool."""

import copy
import gc

import pytest
from allocator_support import MIB, in_own_process
from support import eventually

import custrata

with_torch = in_own_process("torch")


def graphed(torch, function):
    """Graph trees with no code generation, which would take most of a test's time."""
    custrata.torch.install()
    return torch.compile(function, backend="cudagraphs", dynamic=False)


def trees(torch):
    return torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)


@with_torch
def test_training_in_reduce_overhead_mode_gives_the_eager_results(torch):
    custrata.torch.install()
    layers = [torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 8)]
    eager = torch.nn.Sequential(*layers).cuda()
    compiled = torch.compile(copy.deepcopy(eager), mode="reduce-overhead")
    for _ in range(5):
        inputs = torch.randn(64, 256, device="cuda")
        for model in (eager, compiled):
            model.zero_grad()
            model(inputs).square().sum().backward()
        for found, expected in zip(compiled.parameters(), eager.parameters(), strict=True):
            torch.testing.assert_close(found.grad, expected.grad, atol=1e-3, rtol=1e-3)
    assert any(trees(torch).roots.values())


@with_torch
def test_a_branch_that_is_recorded_after_a_replay_spares_the_live_outputs(torch):
    trunk = graphed(torch, lambda x: (x + 1, x + 2))
    branches = [graphed(torch, lambda x: (x * 2 + 1) * 3), graphed(torch, lambda x: (x - 5) * 7)]
    expected = [lambda x: (x * 2 + 1) * 3, lambda x: (x - 5) * 7]
    for step, turn in enumerate([0, 0, 0, 0, 1, 1, 1, 0, 1]):
        torch.compiler.cudagraph_mark_step_begin()
        kept, dropped = trunk(torch.full((MIB,), float(step), device="cuda"))
        del dropped
        result = branches[turn](kept)
        assert (kept == step + 1).all() and (result == expected[turn](step + 1)).all()
        del kept, result
    assert trees(torch).debug_checkpointing_counter > 0


@with_torch
def test_graphs_of_many_shapes_share_their_memory_and_give_it_back(torch):
    function = graphed(torch, lambda x: ((x + 1) * 2).sum())
    for size in range(16, 10, -1):
        for _ in range(3):
            assert function(torch.zeros(size * MIB, device="cuda")) == 2 * size * MIB
    torch.cuda.empty_cache()
    # One graph has an input and two temporaries of 64 MiB.
    assert torch.cuda.memory_reserved() < 4 * 64 * MIB
    del function
    torch.compiler.reset()
    gc.collect()
    eventually(lambda: torch.cuda.empty_cache() or torch.cuda.memory_reserved() <= 2 * MIB)


@with_torch
def test_a_tensor_that_outlives_the_graphs_keeps_only_its_own_segment(torch):
    function = graphed(torch, lambda x: ((x + 1) * 2).sum())
    kept = function(torch.zeros(16 * MIB, device="cuda"))
    del function
    torch.compiler.reset()
    gc.collect()
    eventually(lambda: torch.cuda.empty_cache() or torch.cuda.memory_reserved() <= 4 * MIB)
    assert kept == 32 * MIB


@with_torch
def test_a_static_cache_generates_the_eager_tokens(torch):
    transformers = pytest.importorskip("transformers")
    custrata.torch.install()
    sizes = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 64}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config).cuda().double().eval()
    prompt = torch.randint(3, 200, (2, 8), device="cuda")
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    for _ in range(3):
        assert model.generate(prompt, cache_implementation="static", **options).equal(expected)
    assert any(trees(torch).roots.values())
