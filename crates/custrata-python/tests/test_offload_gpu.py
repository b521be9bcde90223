"""What only PyTorch on a GPU can show of offloading."""

import pytest
from offload_support import assert_identical, generated, layers, llama, pair, tokens, torch
from support import run_python

pytestmark = pytest.mark.usefixtures("real_gpu")


def test_streams_take_turns_while_the_host_runs_ahead(device):
    model, x = layers(16, 1024), torch.randn(64, 1024, device=device)
    resident, _ = pair(model, device, device_budget="24MiB")
    streams, found = [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    with torch.no_grad():
        for stream in streams * 2:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)
                found.append(model(x))
        torch.cuda.synchronize()
        assert_identical(found, [resident(x)] * 6)


@pytest.mark.parametrize("how", ["plain", "autocast", "compiled"])
def test_a_backward_pass_takes_little_of_pytorchs_memory(how, device):
    model, x = layers(32, 1024), torch.randn(8, 1024, device=device, requires_grad=True)
    pair(model.requires_grad_(False), device, device_budget="24MiB")
    run = torch.compile(model) if how == "compiled" else model
    for _ in range(2):  # The first makes cuBLAS's workspaces.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", enabled=how == "autocast"):
            loss = run(x).sum()
        loss.backward()
    assert torch.cuda.max_memory_allocated() - before < 4 * model[0].weight.nbytes


def test_generate_with_a_static_cache_which_compiles_into_cuda_graphs(device):
    model, prompt = llama(torch.float32, num_hidden_layers=2), tokens(device)
    resident, _ = pair(model, device)
    found = generated(model, prompt, cache_implementation="static", max_new_tokens=6)
    expected = generated(resident, prompt, max_new_tokens=6)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_capture_is_refused(device):
    model, x = layers(), torch.randn(3, 64, device=device)
    resident, _ = pair(model, device)
    with (
        pytest.raises(ValueError, match="being captured"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        model(x + 1)
    assert_identical(model(x), resident(x))


def test_weights_and_activations_share_one_limit():
    run_python("""
        import torch
        import custrata.torch

        gpu = custrata.Runtime(device_pool_limit="256MiB")
        custrata.torch.install(runtime=gpu)
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(96)))
        x = torch.randn(8, 1024)
        with torch.no_grad():
            expected = model(x)
            assert custrata.torch.offload(model).runtime is gpu
            first = [model(x.cuda()) for _ in range(3)][-1]
            assert gpu.stats()["storage"]["device"]["bytes"] > 150 << 20
            activations = torch.empty(150 << 20, dtype=torch.uint8, device="cuda")
            assert all(torch.equal(model(x.cuda()), first) for _ in range(3))
        torch.testing.assert_close(first.cpu(), expected, rtol=1e-3, atol=1e-3)
        assert gpu.stats()["device_pool"]["peak_reserved_bytes"] <= 256 << 20
    """)
