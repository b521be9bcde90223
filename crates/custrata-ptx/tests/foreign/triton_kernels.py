"""Launches of what Triton emits for everyday kernels."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def matmul(out, a, b, depth):
    rows, inner = tl.arange(0, 64), tl.arange(0, 32)
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, depth, 32):
        left = tl.load(a + rows[:, None] * 128 + k + inner[None, :])
        total += tl.dot(left, tl.load(b + (k + inner[:, None]) * 64 + rows[None, :]))
    tl.store(out + rows[:, None] * 64 + rows[None, :], total)


@triton.jit
def softmax(out, a, b, count):
    at = tl.arange(0, 512)
    row = tl.load(a + tl.program_id(0) * count + at, at < count, -float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * count + at, powers / tl.sum(powers), at < count)


@triton.jit
def scan_and_sort(out, a, b, count):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, tl.cumsum(tl.load(a + at).to(tl.float32)) + tl.sort(tl.load(b + at)))


@triton.jit
def noisy_total(out, a, b, count):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.atomic_add(out + at % 4, tl.load(a + at) * tl.rand(count, at))


def jobs(folder):
    found = []
    for kernel, blocks in [(matmul, 1), (softmax, 3), (scan_and_sort, 2), (noisy_total, 2)]:
        for kind in ("f16", "bf16", "f32"):
            pointer = "*" + kind.replace("f", "fp") if kind != "bf16" else "*bf16"
            signature = dict(zip(kernel.arg_names, ["*fp32", pointer, pointer, "i32"], strict=True))
            aligned = {(index,): [["tt.divisibility", 16]] for index in range(4)}
            source = triton.compiler.ASTSource(kernel, signature, attrs=aligned)
            options = {"num_stages": 2 if kind == "f32" else 3, "ptx_version": 87}
            built = triton.compile(source, GPUTarget("cuda", 89, 32), options)
            module = f"triton-{built.name}-{kind}.ptx"
            (folder / module).write_text(built.asm["ptx"])
            arguments = [{"type": "f32", "written": True}] + 2 * [{"type": kind, "bytes": 1 << 15}]
            # Triton adds two pointers to scratch memory, which these kernels do not use.
            arguments += [{"type": "i32", "value": 128}] + 2 * [{"type": "u64", "value": 0}]
            shape = {"grid": [blocks, 1, 1], "block": [128, 1, 1], "shared": built.metadata.shared}
            found.append({"module": module, "name": built.name, "arguments": arguments} | shape)
    return found
