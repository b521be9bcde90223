"""Modules whose weights come straight from their files."""

import copy

import pytest
from offload_support import (
    BUDGET,
    assert_identical,
    assert_within_budget,
    generated,
    gpt2,
    layers,
    llama,
    mixtral,
    offload,
    t5,
    tokens,
    torch,
    transformers,
)
from safetensors.torch import load_file, save_file

import custrata

nn = torch.nn


def loaded(kind, folder, device, **options):
    """The model as transformers loads it, and its outline on "meta"."""
    resident = kind.from_pretrained(folder, **options).to(device)
    with torch.device("meta"):
        return resident, kind._from_config(resident.config, **options).eval()


def assert_generate_alike(model, resident, device):
    prompt = tokens(device)
    assert_identical(generated(model, prompt), generated(resident, prompt))


MODELS = {
    "rotary frequencies": llama,
    "tied weights": lambda: llama(tie_word_embeddings=True),
    "an encoder and a decoder": t5,
    "experts that are stacked on loading": mixtral,
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_on_meta_runs_from_its_shards(kind, device, tmp_path):
    saved = MODELS[kind]()
    saved.save_pretrained(tmp_path, max_shard_size="60KB")
    resident, model = loaded(type(saved), tmp_path, device, dtype=saved.dtype)
    handle = offload(model, weights=tmp_path)
    assert_generate_alike(model, resident, device)
    assert_identical(model.state_dict(), resident.state_dict())
    assert_identical(dict(model.named_buffers()), dict(resident.named_buffers()))
    assert_within_budget(handle)
    handle.undo()
    assert_identical(model.state_dict(), resident.state_dict())


def test_from_pretrained_onto_meta(device, tmp_path):
    pytest.importorskip("accelerate")
    resident = llama()
    resident.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="meta")
    offload(model, weights=str(tmp_path))
    assert_generate_alike(model, resident.to(device), device)


def test_a_model_larger_than_host_memory(device, make_runtime, tmp_path):
    llama().save_pretrained(tmp_path)
    resident, model = loaded(transformers.LlamaForCausalLM, tmp_path, device, dtype=torch.bfloat16)
    gpu = make_runtime(device_budget="64KiB", pinned_budget="32KiB", host_budget="16KiB")
    stats = offload(model, weights=tmp_path, runtime=gpu).stats()
    assert stats["model_bytes"] > 2 * sum(
        stats[it]["budget"] for it in ("device", "pinned", "host")
    )
    assert_generate_alike(model, resident, device)


def test_weights_are_read_once_while_pinned_memory_has_room(device, tmp_path):
    model, path = layers(), tmp_path / "model.safetensors"
    save_file(model.state_dict(), path)
    stats = offload(model.to("meta"), weights=path).stats()
    assert stats["offloaded_bytes"] <= stats["pinned"]["bytes"] <= stats["model_bytes"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_checkpoint_of_another_type_and_without_the_prefix(dtype, device, tmp_path):
    gpt2().transformer.save_pretrained(tmp_path)
    assert "wte.weight" in load_file(tmp_path / "model.safetensors")
    resident, model = loaded(transformers.GPT2LMHeadModel, tmp_path, device, dtype=dtype)
    offload(model, weights=tmp_path)
    assert_identical(model.state_dict(), resident.state_dict())
    assert_generate_alike(model, resident, device)


def test_the_module_keeps_its_memory_format_and_the_buffers_that_the_file_lacks(device, tmp_path):
    def network():
        parts = [nn.Sequential(nn.Conv2d(24, 24, 3), nn.BatchNorm2d(24)) for _ in range(8)]
        return nn.Sequential(*parts).eval()

    resident, path = network(), tmp_path / "model.safetensors"
    state = {name: it for name, it in resident.state_dict().items() if "tracked" not in name}
    save_file(state, path)
    model = network().to(memory_format=torch.channels_last)
    offload(model, weights=path)
    resident.to(device, memory_format=torch.channels_last)
    assert model[0][0].weight.stride() == resident[0][0].weight.stride()
    images = torch.randn(1, 24, 20, 20).to(device)
    assert_identical(model(images), resident(images))


SPOILT = {
    "3.weight is missing.*has 3.kernel": lambda it: it.update({"3.kernel": it.pop("3.weight")}),
    "3.bias is missing": lambda it: it.pop("3.bias"),
    r"3.weight has the shape \(4096,\)": lambda it: it["3.weight"].resize_(4096),
    "3.weight is torch.int8": lambda it: it.update({"3.weight": it["3.weight"].to(torch.int8)}),
    "3.weight is torch.float8": lambda it: it.update(
        {"3.weight": it["3.weight"].to(torch.float8_e4m3fn)}
    ),
}


@pytest.mark.parametrize("words", SPOILT)
@pytest.mark.parametrize("place", ["meta", "cpu"])
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(words, place, device, tmp_path):
    model, path = layers().to(place), tmp_path / "model.safetensors"
    state, before = layers().state_dict(), list(model.parameters())
    SPOILT[words](state)
    save_file(state, path)
    with pytest.raises(custrata.InvalidInputError, match=words):
        offload(model, weights=path)
    assert [(id(it), it.device.type) for it in model.parameters()] == [
        (id(it), place) for it in before
    ]


def test_a_missing_expert_is_refused(device, tmp_path):
    mixtral().save_pretrained(tmp_path)
    _, model = loaded(transformers.MixtralForCausalLM, tmp_path, device, dtype=torch.bfloat16)
    state = load_file(tmp_path / "model.safetensors")
    del state["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(custrata.InvalidInputError, match=r"layers\.1\.mlp\.experts\.gate_up_proj"):
        offload(model, weights=tmp_path)


@pytest.mark.parametrize("is_buffer", [True, False])
def test_a_tensor_that_nothing_can_fill_is_refused_by_name(is_buffer, device, tmp_path):
    llama().save_pretrained(tmp_path)
    _, model = loaded(transformers.LlamaForCausalLM, tmp_path, device, dtype=torch.bfloat16)
    scale = torch.empty(3, device="meta")
    model.model.norm.scale = nn.Buffer(scale, persistent=False) if is_buffer else scale
    with pytest.raises(custrata.InvalidInputError, match=r"^model\.norm\.scale: no values"):
        offload(model, weights=tmp_path)


@pytest.mark.parametrize("shard", ["60KB", "45KB", "1GB"])
def test_saving_into_the_source_folder_destroys_nothing(shard, device, make_runtime, tmp_path):
    """No host tier has room, so that every weight is read from the old files again and again."""
    llama().save_pretrained(tmp_path, max_shard_size="60KB")
    resident, model = loaded(transformers.LlamaForCausalLM, tmp_path, device, dtype=torch.bfloat16)
    gpu = make_runtime(device_budget=BUDGET, pinned_budget="16KiB", host_budget="16KiB")
    offload(model, weights=tmp_path, runtime=gpu)
    files = {it: it.read_bytes() for it in tmp_path.iterdir()}
    for one in (model, resident):
        one.model.embed_tokens.weight.data.mul_(2)
    assert_generate_alike(model, resident, device)
    assert files == {it: it.read_bytes() for it in tmp_path.iterdir()}
    model.save_pretrained(tmp_path, max_shard_size=shard)
    assert_generate_alike(model, resident, device)
    again = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    assert_identical(again.state_dict(), resident.state_dict())
    offload(again.to("meta"), weights=tmp_path)
    assert_identical(again.state_dict(), resident.state_dict())


def test_a_safetensors_that_saves_in_place_is_refused(device, monkeypatch, tmp_path):
    model = llama()
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("safetensors.__version__", "0.7.0")
    with pytest.raises(custrata.torch.UnsupportedError, match=r"safetensors 0\.7\.0 overwrites"):
        offload(model.to("meta"), weights=tmp_path)


def test_a_file_that_is_cut_short_is_named_and_the_module_recovers(device, make_runtime, tmp_path):
    model, path, x = layers(20), tmp_path / "model.safetensors", torch.randn(3, 64).to(device)
    save_file(model.state_dict(), path)
    gpu = make_runtime(device_budget=BUDGET, pinned_budget="16KiB", host_budget="16KiB")
    other = layers(1)
    resident = copy.deepcopy(other).to(device)
    offload(other, runtime=gpu)
    offload(model.to("meta"), weights=path, runtime=gpu)
    for _ in range(3):
        model(x)
    path.write_bytes(b"")
    with pytest.raises(custrata.DiskError, match=r"model\.safetensors"):
        model(x)
    assert_identical(other(x), resident(x))


@pytest.mark.parametrize("are_equal", [True, False])
def test_weights_that_the_module_ties_must_be_equal_in_the_file(are_equal, device, tmp_path):
    saved, model = layers(), layers().to("meta")
    model[5].weight = model[2].weight
    if are_equal:
        saved[5].weight.data.copy_(saved[2].weight)
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    if are_equal:
        offload(model, weights=tmp_path)
        assert_identical(model.state_dict(), saved.state_dict())
    else:
        with pytest.raises(custrata.InvalidInputError, match=r"5\.weight differs from 2\.weight"):
            offload(model, weights=tmp_path)


def test_a_tie_that_accelerate_loses_is_served(device, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    resident = llama(tie_word_embeddings=True)
    resident.save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        model = llama(tie_word_embeddings=True)
    offload(model, weights=tmp_path)
    assert_generate_alike(model, resident.to(device), device)


@pytest.mark.parametrize("whole", [True, False])
def test_a_module_that_is_compiled_first_finds_its_names(whole, device, tmp_path):
    mixtral().save_pretrained(tmp_path)
    resident, model = loaded(transformers.MixtralForCausalLM, tmp_path, device, dtype=torch.float)
    if not whole:
        model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    offload(torch.compile(model, backend="eager") if whole else model, weights=tmp_path)
    assert_identical(list(model.parameters()), list(resident.parameters()))
    assert_identical(list(model.buffers()), list(resident.buffers()))


def test_empty_tensors_and_scalars(device, tmp_path):
    saved = layers()
    saved.empty, saved.scalar = nn.Buffer(torch.empty(0, 5)), nn.Buffer(torch.tensor(3))
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    model = copy.deepcopy(saved).to("meta")
    offload(model, weights=tmp_path)
    assert_identical(model.state_dict(), saved.state_dict())


def test_a_weight_is_used_as_it_comes_from_its_file(device, tmp_path):
    model = layers()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    offload(model.to("meta"), weights=tmp_path)
    assert {part.weight._weight.value.depth for part in model} == {0}
