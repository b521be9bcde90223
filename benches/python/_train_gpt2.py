"""GPT-2 small with random weights, trained on random tokens. `train.py` runs it."""

import gc
import random
import time

import torch
import torch.nn.functional as F

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 50257, 1024, 768, 12, 12
BATCH, STEPS, SHORTEST = 8, 20, 64

Weights = dict[str, torch.Tensor]


def be_deterministic() -> None:
    torch.use_deterministic_algorithms(True)
    # Filling would add work, and would hide a read of stale memory.
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def new_weights() -> Weights:
    weights = {"tokens": noise(VOCABULARY, WIDTH), "positions": noise(CONTEXT, WIDTH)}
    maps = {"qkv": (3, 1), "mix": (1, 1), "up": (4, 1), "down": (1, 4)}
    for layer in range(LAYERS):
        for name, (rows, columns) in maps.items():
            weights[f"{layer}.{name}"] = noise(rows * WIDTH, columns * WIDTH)
            weights[f"{layer}.{name}.bias"] = torch.zeros(rows * WIDTH, device="cuda")
    for name in [f"{layer}.norm{i}" for layer in range(LAYERS) for i in (1, 2)] + ["norm"]:
        weights[name] = torch.ones(WIDTH, device="cuda")
        weights[f"{name}.bias"] = torch.zeros(WIDTH, device="cuda")
    return {name: weight.requires_grad_() for name, weight in weights.items()}


def noise(*shape: int) -> torch.Tensor:
    return torch.empty(shape, device="cuda").normal_(std=0.02)


def loss_of(weights: Weights, tokens: torch.Tensor) -> torch.Tensor:
    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, weights[name], weights[f"{name}.bias"])

    def norm(name: str, x: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x, (WIDTH,), weights[name], weights[f"{name}.bias"])

    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    x = F.embedding(inputs, weights["tokens"]) + weights["positions"][: inputs.shape[1]]
    for layer in range(LAYERS):
        qkv = linear(f"{layer}.qkv", norm(f"{layer}.norm1", x))
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(f"{layer}.mix", attended.transpose(1, 2).flatten(2))
        hidden = F.gelu(linear(f"{layer}.up", norm(f"{layer}.norm2", x)), approximate="tanh")
        x = x + linear(f"{layer}.down", hidden)
    logits = F.linear(norm("norm", x), weights["tokens"])
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train() -> tuple[list[float], list[float]]:
    """The loss and the seconds of each step."""
    torch.manual_seed(0)
    lengths, weights = random.Random(0), new_weights()
    optimizer = torch.optim.AdamW(weights.values(), lr=1e-4, fused=True)
    losses, seconds = [], []
    for _ in range(STEPS):
        shape = (BATCH, lengths.randint(SHORTEST, CONTEXT) + 1)
        tokens = torch.randint(VOCABULARY, shape, device="cuda")
        torch.cuda.synchronize()
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(weights, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds


def start_afresh(cap: int | None) -> None:
    """Leaves the allocator empty, and caps what it may reserve."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0, torch.cuda.memory_summary()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(1.0 if cap is None else cap / total)
    torch.cuda.reset_peak_memory_stats()
