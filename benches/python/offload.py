"""Runs a Llama-shaped bf16 model of 13.5 GB with 6 GiB of it on the GPU.

It times `generate` for each token, and a batch that is limited by compute, and checks that the
logits are those of the resident model. `--quick` leaves out the batch and the other libraries.
`CUSTRATA_COMPRESSION=off` measures it without compression.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import custrata.torch

BUDGET = 6 << 30
SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
PROMPT_TOKENS = 32
WARM_UP_TOKENS = 8
TOKENS = 16
PEER_TOKENS = 3
BATCH = (16, 1024)
ROUNDS = 3


def new_model() -> Any:
    """A model whose weights are drawn from a normal distribution."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPE, eos_token_id=None)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def link_rate() -> float:
    """The upload rate from pinned memory: the better of PyTorch's and ours."""
    source = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device="cuda")
    # Random bytes, so that there is nothing to compress.
    source.copy_(target.random_())
    times = []
    with custrata.Runtime(device_budget="2GiB", pinned_budget="2GiB") as gpu:
        stored = gpu.store(source.numpy())
        for _ in range(5):
            times += [seconds(lambda: target.copy_(source)), seconds(stored.read)]
            stored.evict()
    return float(source.nbytes / min(times))


def generate(
    model: Any, warm_up: int, tokens: int, prompt: int = PROMPT_TOKENS
) -> tuple[float, Any]:
    """The mean seconds for a token after the warm-up, and the logits of all."""
    times = []

    def note_time(sequences: Any, *_: object, **__: object) -> Any:
        torch.cuda.current_stream().synchronize()
        times.append(time.perf_counter())
        return torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)

    output = model.generate(
        torch.arange(prompt, device="cuda")[None],
        max_new_tokens=warm_up + tokens,
        do_sample=False,
        pad_token_id=0,
        stopping_criteria=[note_time],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return (times[-1] - times[warm_up - 1]) / tokens, torch.cat(output.logits)


def time_batch(*models: Any) -> list[float]:
    """The models take turns, as the GPU's clock falls when it warms up."""
    batch = torch.randint(SHAPE["vocab_size"], BATCH, device="cuda")

    def run(model: Any) -> float:
        return seconds(lambda: model(batch, use_cache=False, logits_to_keep=1))

    with torch.no_grad():
        rounds = [[run(model) for model in models] for _ in range(1 + ROUNDS)][1:]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def with_device_map(model: Any) -> Any:
    import accelerate

    device_map = accelerate.infer_auto_device_map(
        model, {0: BUDGET, "cpu": 1 << 40}, no_split_module_classes=model._no_split_modules
    )
    for name, place in device_map.items():
        model.get_submodule(name).to(place)
    return accelerate.dispatch_model(model, device_map)


def with_group_offloading(model: Any) -> Any:
    """diffusers has no budget, and streams every layer that it is given. So it gets only the
    layers that do not fit, plus two for those in flight."""
    from diffusers.hooks import apply_group_offloading

    layers = model.model.layers
    layer_bytes = sum(it.nbytes for it in layers[0].parameters())
    excess = sum(it.nbytes for it in model.parameters()) - BUDGET
    count = -(-excess // layer_bytes) + 2
    streamed = torch.nn.Module()
    streamed.layers = torch.nn.ModuleList(layers[:count])
    for layer in streamed.layers:
        layer.cpu()
    # diffusers' hooks learn the order from a call of the module that it is given.
    inner = model.model.forward
    streamed.forward = lambda *args, **kwargs: inner(*args, **kwargs)
    apply_group_offloading(streamed, torch.device("cuda"), num_blocks_per_group=1, use_stream=True)
    model.model.forward = streamed.forward
    return model


def report(work: str, ours: float, peer: str, theirs: float, most: float | None = None) -> None:
    verdict = f"at most {most:.3g}: {'met' if ours <= most * theirs else 'MISSED'}" if most else ""
    times = f"{ours * 1e3:.1f} ms | {peer} {theirs * 1e3:.1f} ms"
    print(f"| {work} | {times} | {ours / theirs:.3f} | {verdict} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="time only our tokens")
    is_quick = parser.parse_args().quick

    resident, rate = new_model(), link_rate()
    # Attention by cuDNN makes a plan for each new length, at a cost to whoever comes first.
    resident_unplanned, _ = generate(resident, WARM_UP_TOKENS, TOKENS)
    resident_token, expected = generate(resident, WARM_UP_TOKENS, TOKENS)
    model = copy.deepcopy(resident)
    handle = custrata.torch.offload(model, device_budget=BUDGET)
    token, logits = generate(model, WARM_UP_TOKENS, TOKENS)
    if not torch.equal(logits, expected):
        raise SystemExit("the offloaded model's logits differ from the resident one's")
    before = handle.stats()
    generate(model, 1, 3)
    uploaded = (handle.stats()["uploaded_bytes"] - before["uploaded_bytes"]) / 4
    excess = before["model_bytes"] - BUDGET
    reserved = handle.runtime.stats()["device_pool"]["peak_reserved_bytes"]
    print(
        f"{torch.cuda.get_device_name()}, link {rate / 1e9:.1f} GB/s: {excess / 1e9:.2f} GB do not "
        f"fit, a token uploads {uploaded / 1e9:.2f} GB, and the pool reserved at most "
        f"{reserved / BUDGET:.3f} of the budget. The logits are identical."
    )
    on_device = handle.runtime.stats()["storage"]["device"]
    is_packed = on_device["logical_bytes"] > on_device["bytes"]
    report("A token", token, "the link", excess / rate, 0.65 if is_packed else 1.10)
    report("A token", token, "resident", resident_token)
    if is_quick:
        return
    unplanned, _ = generate(model, 2, PEER_TOKENS, prompt=4 * PROMPT_TOKENS)
    report("A token at a length that is new to cuDNN", unplanned, "resident", resident_unplanned)
    ours, theirs = time_batch(model, resident)
    report(f"A batch of {BATCH[0]} x {BATCH[1]} tokens", ours, "resident", theirs, 1.05)
    del model, handle
    peers: dict[str, tuple[Callable[[Any], Any], float | None]] = {
        "accelerate's device map": (with_device_map, 1 / 7),
        "diffusers' group offloading": (with_group_offloading, None),
    }
    for name, (prepare, most) in peers.items():
        theirs, logits = generate(prepare(copy.deepcopy(resident)), 2, PEER_TOKENS)
        remark = "" if torch.equal(logits, expected[: len(logits)]) else ", with other logits"
        report("A token", token, name + remark, theirs, most)


if __name__ == "__main__":
    main()
