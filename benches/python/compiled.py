"""`torch.compile`'s graph modes under custrata's pool, beside PyTorch's own allocator.

Each workload runs in one process for each allocator. All compile at once, and are then timed in
turns. It prints the ratio of the median times, and whether the results are equal.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

WORKLOADS = ["generate", "reduce-overhead", "max-autotune"]
ROUND_SECONDS = 0.1


def generate(torch: Any) -> Callable[[], Any]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 2000, "hidden_size": 256, "intermediate_size": 512}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=4, **sizes)
    model, prompt = LlamaForCausalLM(config).cuda().eval(), torch.randint(3, 2000, (2, 16)).cuda()
    options = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    return lambda: model.generate(prompt, cache_implementation="static", **options)


def train(torch: Any, mode: str) -> Callable[[], Any]:
    # Trying every kernel takes minutes, and two processes might choose different ones.
    torch._inductor.config.test_configs.max_mm_configs = 1
    layers = [torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 256)]
    model, inputs = torch.nn.Sequential(*layers).cuda(), torch.randn(256, 256).cuda()
    compiled = torch.compile(model, mode=mode)

    def step() -> Any:
        model.zero_grad()
        compiled(inputs).square().mean().backward()
        return layers[0].weight.grad

    return step


def serve(workload: str, on_pool: bool, pipe: Connection) -> None:
    """Sends the result, and then the seconds of a step for each request."""
    import torch
    import torch._inductor.config

    if on_pool:
        import custrata.torch

        custrata.torch.install()
    torch.manual_seed(0)
    step = generate(torch) if workload == "generate" else train(torch, workload)
    pipe.send([step().cpu().numpy() for _ in range(4)][-1])
    while pipe.recv():
        start, steps = time.perf_counter(), 0
        while time.perf_counter() - start < ROUND_SECONDS:
            step()
            steps += 1
        torch.cuda.synchronize()
        pipe.send((time.perf_counter() - start) / steps)


def start(workload: str, on_pool: bool) -> Connection:
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    spawn.Process(target=serve, args=(workload, on_pool, theirs)).start()
    return ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    pairs = {w: [start(w, False), start(w, True)] for w in options.workload or WORKLOADS}
    results = {workload: [pipe.recv() for pipe in pair] for workload, pair in pairs.items()}
    for workload, pair in pairs.items():
        times: list[list[float]] = [[], []]
        for _ in range(options.rounds):
            for pipe, seconds in zip(pair, times, strict=True):
                pipe.send(True)
                seconds.append(pipe.recv())
        for pipe in pair:
            pipe.send(False)
        (native, ours), (expected, found) = map(statistics.median, times), results[workload]
        print(
            f"{workload}: {ours * 1e3:.3f} ms against {native * 1e3:.3f} ms, {ours / native:.3f}x; "
            f"results differ by at most {abs(found - expected).max():g}",
            flush=True,
        )


if __name__ == "__main__":
    main()
