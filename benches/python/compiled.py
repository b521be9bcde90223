"""`torch.compile`'s graph modes under custrata's pool, beside PyTorch's own allocator.

Each workload runs in two processes for each allocator. All compile at once, and are then timed in
short turns, in an order that changes each round: a step takes about a millisecond, and the host's
speed drifts by more than the allocators differ. It prints the ratio of the median times, how far
PyTorch's own two processes are apart, and whether the results are equal.
"""

import argparse
import multiprocessing
import os
import random
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

WORKLOADS = ["generate", "reduce-overhead", "max-autotune"]
TURN_SECONDS = 0.02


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
        # The first step after a pause finds the caches cold.
        step()
        torch.cuda.synchronize()
        start, steps = time.perf_counter(), 0
        while time.perf_counter() - start < TURN_SECONDS:
            step()
            steps += 1
        torch.cuda.synchronize()
        pipe.send((time.perf_counter() - start) / steps)


def start(workload: str, on_pool: bool) -> Connection:
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    spawn.Process(target=serve, args=(workload, on_pool, theirs)).start()
    # If the process fails, `recv` then raises instead of waiting for ever.
    theirs.close()
    return ours


def take_turns(pipes: list[Connection], seconds: float) -> list[list[float]]:
    """Each process's seconds for a step, in each of its turns."""
    times: list[list[float]] = [[] for _ in pipes]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for index in random.sample(range(len(pipes)), len(pipes)):
            pipes[index].send(True)
            times[index].append(pipes[index].recv())
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    parser.add_argument("--seconds", type=float, default=6, help="how long each workload is timed")
    options = parser.parse_args()
    # The processes already use every core.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    workers = {
        workload: [start(workload, on_pool) for on_pool in (False, False, True, True)]
        for workload in options.workload or WORKLOADS
    }
    results = {workload: [pipe.recv() for pipe in pipes] for workload, pipes in workers.items()}
    for workload, pipes in workers.items():
        times = take_turns(pipes, options.seconds)
        native, ours = median(times[0] + times[1]), median(times[2] + times[3])
        apart = abs(median(times[0]) / median(times[1]) - 1)
        expected, _, *found = results[workload]
        print(
            f"{workload}: {ours * 1e3:.3f} ms against {native * 1e3:.3f} ms, {ours / native:.3f}x; "
            f"PyTorch's processes are {apart:.1%} apart; "
            f"results differ by at most {max(abs(result - expected).max() for result in found):g}",
            flush=True,
        )
    # A process that exits would disturb those that are still timed.
    for pipes in workers.values():
        for pipe in pipes:
            pipe.send(False)


if __name__ == "__main__":
    main()
