"""Small models, and PyTorch on the CPU in place of PyTorch on the simulated GPU."""

import copy
import math

import pytest
from foreign import Library, View

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from custrata._offload import device as seam  # noqa: E402
from custrata._offload.tensor import resolve  # noqa: E402

BUDGET = 128 << 10
VOCABULARY = 96
DTYPES = {(0, 8): "int8", (0, 32): "int32", (0, 64): "int64", (1, 8): "uint8", (6, 8): "bool"}
DTYPES |= {(2, 16): "float16", (2, 32): "float32", (2, 64): "float64", (4, 16): "bfloat16"}
DTYPES |= {(5, 64): "complex64"}


class SimulatedDevice:
    """Gives CPU tensors in place of views. It reads each on a stream of its own, as a kernel
    would, so the simulator reports a missing wait for an upload."""

    def __init__(self, make_runtime, monkeypatch):
        import safetensors.torch

        self.library = Library(make_runtime())
        self.stream = self.library.stream()
        replacements = {
            "new_runtime": lambda index, budget: make_runtime(index, device_budget=budget),
            "current_index": lambda: 0,
            "of_runtime": lambda _: torch.device("cpu"),
            "current_stream": lambda _: self.stream,
            "borrow": self.borrow,
            "resident_tensor": self.keep,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(seam, name, replacement)
        # It copies tensors to the CPU unless they say that they are there.
        as_bytes = safetensors.torch._to_ndarray
        monkeypatch.setattr(safetensors.torch, "_to_ndarray", lambda it: as_bytes(resolve(it)))

    def borrow(self, capsule):
        view = View(capsule)
        dtype = getattr(torch, DTYPES[view.tensor.code, view.tensor.bits])
        tensor = torch.empty(math.prod(view.shape), dtype=dtype, device="cpu")
        self.library.copy(tensor.data_ptr(), view.address, tensor.nbytes, self.stream)
        self.library.call("cuStreamSynchronize", self.stream)
        tensor.untyped_storage().loan = Closing(view)
        return tensor.view(view.shape)

    def keep(self, stored):
        return self.borrow(stored.write().__dlpack__(stream=self.stream))


class Closing:
    def __init__(self, view):
        self.view = view

    def __del__(self):
        self.view.close()


def on_device(driver, make_runtime, monkeypatch):
    torch.manual_seed(0)
    if driver == "cuda":
        yield torch.device("cuda", 0)
        return
    simulated = SimulatedDevice(make_runtime, monkeypatch)
    yield torch.device("cpu")
    torch.compiler.reset()
    monkeypatch.undo()
    simulated.library.close()


def offload(module, **options):
    import custrata.torch

    if "runtime" not in options:
        options.setdefault("device_budget", BUDGET)
    return custrata.torch.offload(module, **options)


def pair(module, device, **options):
    """Offloads the module. Gives a resident copy of it, and the handle."""
    resident = copy.deepcopy(module).to(device)
    handle = offload(module, **options)
    stats = handle.stats()
    assert stats["offloaded_bytes"] > stats["device"]["budget"]
    return resident, handle


def assert_identical(found, expected):
    def plain(it):
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: resolve(t).cpu(), it)

    torch.testing.assert_close(plain(found), plain(expected), rtol=0, atol=0)


def tokens(device, batch=2, length=7):
    return torch.randint(3, VOCABULARY, (batch, length)).to(device)


SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": None,
    "initializer_range": 0.2,
}


def causal(config, dtype=torch.bfloat16, **options):
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options).eval()


def llama(dtype=torch.bfloat16, **changes):
    return causal(transformers.LlamaConfig(**SIZES | changes), dtype)


def mixtral(experts="grouped_mm"):
    sizes = SIZES | {"intermediate_size": 32, "num_local_experts": 4}
    return causal(transformers.MixtralConfig(**sizes), experts_implementation=experts)


def gpt2():
    sizes = {"n_embd": 48, "n_layer": 3, "n_head": 4, "n_positions": 32, "vocab_size": VOCABULARY}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=None)
    return causal(config, torch.float32)


def t5():
    sizes = {"d_model": 48, "d_kv": 12, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(
        **sizes, vocab_size=VOCABULARY, decoder_start_token_id=0, eos_token_id=None
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32], depths=[3, 3], layer_type="basic"
    )
    return transformers.ResNetForImageClassification(config).eval()


def layers(count=12, width=64):
    """Each weight has 16 KiB."""
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(count)))


def generated(model, prompt, **options):
    """The tokens, and the logits of each."""
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0} | options
    output = model.generate(prompt, output_logits=True, return_dict_in_generate=True, **options)
    return output.sequences, output.logits


def assert_within_budget(handle):
    device = handle.stats()["device"]
    assert 0 < device["peak_bytes"] <= device["budget"]
