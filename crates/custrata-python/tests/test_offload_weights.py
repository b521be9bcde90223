"""Offloaded weights are saved, changed, trained around and compiled as resident ones are."""

import copy
import io

import pytest
from offload_support import (
    assert_identical,
    assert_within_budget,
    generated,
    layers,
    llama,
    mixtral,
    offload,
    pair,
    tokens,
    torch,
)

import custrata

peft = pytest.importorskip("peft")
nn = torch.nn


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def test_a_state_dict_moves_nothing_until_it_is_read(device):
    model = llama()
    resident, handle = pair(model, device)
    before = handle.stats()["uploaded_bytes"]
    state = model.state_dict()
    copies = {name: tensor.clone() for name, tensor in state.items()}
    assert handle.stats()["uploaded_bytes"] == before
    assert_identical(state, resident.state_dict())
    state["lm_head.weight"].zero_()
    assert not model.lm_head.weight.any()
    assert_identical(copies, resident.state_dict())
    model.load_state_dict(copies)
    assert_identical(model.state_dict(), resident.state_dict())


def test_torch_save_writes_ordinary_tensors(device):
    model, file = llama(), io.BytesIO()
    resident, _ = pair(model, device)
    torch.save(model.state_dict(), file)
    file.seek(0)
    assert_identical(torch.load(file, weights_only=True), resident.state_dict())


@pytest.mark.parametrize("make", [lambda: llama(tie_word_embeddings=True), mixtral])
def test_save_pretrained(make, device, tmp_path):
    model = make()
    resident, _ = pair(model, device)
    model.save_pretrained(tmp_path / "ours")
    resident.save_pretrained(tmp_path / "theirs")
    ours, theirs = (tmp_path / it / "model.safetensors" for it in ("ours", "theirs"))
    assert ours.read_bytes() == theirs.read_bytes()


def rebind(weight):
    old = weight.data
    weight.data = weight.data * 3
    weight.data += old


CHANGES = {
    "in place": lambda weight: weight.mul_(2).add_(1),
    "through data": lambda weight: weight.data.add_(1),
    "a row": lambda weight: weight.__setitem__(3, 7),
    "through views": lambda weight: weight.t()[2:9, ::2].neg_(),
    "as other elements": lambda weight: weight.view(torch.int16).bitwise_and_(0x7F0F),
    "from itself": lambda weight: weight[:8].copy_(weight[8:16]),
    "as an output": lambda weight: torch.tanh(weight, out=weight),
    "in a list": lambda weight: torch._foreach_mul_([weight], 2.0),
    "rebound": rebind,
    "reshaped": lambda weight: setattr(weight, "data", torch.cat([weight[:9] * 2, weight[9:]])),
    "to a changed copy": lambda weight: setattr(weight, "data", weight.data.clone().add_(1)),
    "to a cast of one": lambda weight: setattr(weight, "data", weight.half().add_(1).float()),
    "a copy only": lambda weight: weight.clone().add_(1).mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_weight_outlasts_its_eviction(change, device):
    model, x = layers(), torch.randn(3, 64).to(device)
    resident, handle = pair(model, device)
    with torch.no_grad():
        for _ in range(3):
            assert_identical(model(x), resident(x))
            for one in (model, resident):
                CHANGES[change](one[4].weight)
    assert_identical(model.state_dict(), resident.state_dict())
    assert handle.runtime.stats()["storage"]["objects"] == 2 * len(model)


def test_what_a_weight_cannot_do_is_an_error(device):
    model = layers().requires_grad_(False)
    offload(model)
    with pytest.raises(custrata.Error, match="cannot reshape"):
        model[0].weight.t_()
    with pytest.raises(custrata.Error, match="no address"):
        model[0].weight.__dlpack__()


def test_a_result_never_shares_a_weights_lent_memory(device):
    model, x = layers(), torch.randn(3, 64).to(device)
    resident, handle = pair(model, device)
    with torch.no_grad():
        results = [torch.ops.aten._unsafe_view(part.weight, [-1]) for part in model]
        model(x)
    assert_identical(results, [part.weight.flatten() for part in resident])
    pool = handle.runtime.stats()["device_pool"]
    assert pool["requested_bytes"] <= handle.stats()["device"]["budget"]


@pytest.mark.parametrize("safely", [False, True])
def test_merging_an_adapter(safely, device):
    model, prompt = with_lora(llama()), tokens(device)
    resident, handle = pair(model, device)
    plain = generated(model.get_base_model(), prompt)
    model, resident = (it.merge_and_unload(safe_merge=safely) for it in (model, resident))
    assert_identical(model.state_dict(), resident.state_dict())
    assert_identical(generated(model, prompt), generated(resident, prompt))
    assert not torch.equal(plain[1][0], generated(model, prompt)[1][0])
    stats = handle.stats()
    assert stats["offloaded_bytes"] > stats["device"]["budget"]
    assert all(it._weight.value.objects for it in model.parameters() if it.ndim == 2)


def test_a_module_can_be_cast_copied_resized_and_moved(device):
    model, prompt = llama(torch.float32, tie_word_embeddings=True), tokens(device)
    resident, handle = pair(model, device)
    for change in (
        lambda it: it.to(device),
        lambda it: it.bfloat16(),
        lambda it: it.resize_token_embeddings(100, mean_resizing=False) and it,
        copy.deepcopy,
    ):
        torch.manual_seed(2)
        model = change(model)
        torch.manual_seed(2)
        resident = change(resident)
        assert_identical(model(prompt).logits, resident(prompt).logits)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert "Offloaded" in repr(model.lm_head.weight)
    assert_within_budget(handle)
    assert_identical(model.cpu().state_dict(), resident.cpu().state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.device.type == "cpu"


def test_casting_back_and_forth_does_not_slow_a_weight_down_for_ever(device):
    model, x = layers(), torch.randn(3, 64).to(device)
    resident, _ = pair(model, device)
    for _ in range(40):
        for one in (model, resident):
            one[0].half().float()
    assert_identical(model(x), resident(x))
    assert model[0].weight._weight.value.depth <= 8


def train(model, batches, autocast=False):
    optimiser = torch.optim.SGD([it for it in model.parameters() if it.requires_grad], lr=0.1)
    for batch in batches:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=autocast):
            loss = model.train()(input_ids=batch, labels=batch).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield loss.detach()


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "not reentrant"])
@pytest.mark.parametrize("autocast", [False, True])
def test_training_adapters_within_the_budget(checkpointing, autocast, device):
    model = llama(torch.float32, attn_implementation="eager")
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    model, batches = with_lora(model), [tokens(device) for _ in range(3)]
    resident, handle = pair(model, device)
    untrained = copy.deepcopy(peft.get_peft_model_state_dict(model))
    assert_identical(*(list(train(it, batches, autocast)) for it in (model, resident)))
    trained = peft.get_peft_model_state_dict(model)
    assert_identical(trained, peft.get_peft_model_state_dict(resident))
    assert not any(torch.equal(trained[name], untrained[name]) for name in trained)
    assert handle.stats()["is_order_known"]
    assert_within_budget(handle)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_forward_pass_keeps_no_weight_for_the_backward(autocast, device):
    def note(tensor):
        saved.append(tensor.numel() if type(tensor) is torch.Tensor else 0)
        return tensor

    model, saved = layers().requires_grad_(False), []
    offload(model)
    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda it: it)
    with hooks, torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        model(torch.randn(3, 64, requires_grad=True).to(device))
    assert len(saved) >= len(model)
    assert max(saved) < model[0].weight.numel()


def test_adapters_can_be_added_afterwards(device):
    model, batches = llama(attn_implementation="eager"), [tokens(device) for _ in range(2)]
    resident, _ = pair(model, device)
    assert_identical(*(list(train(with_lora(it), batches)) for it in (model, resident)))


def test_an_optimiser_from_before_still_has_the_adapters(device):
    model = with_lora(llama())
    before = [it for it in model.parameters() if it.requires_grad]
    offload(model)
    after = [it for it in model.parameters() if it.requires_grad]
    assert [(id(it), device) for it in before] == [(id(it), it.device) for it in after]


@pytest.mark.parametrize("thawed", [False, True])
def test_training_offloaded_weights_is_refused(thawed, device):
    model = llama().requires_grad_(not thawed)
    resident, _ = pair(model, device)
    for weight in model.to(device).parameters():
        weight.requires_grad = True
    with pytest.raises(custrata.Error, match="cannot be trained"):
        next(train(model, [tokens(device)]))
    # Autograd keeps the rest of a failed pass in its queue until the next one.
    torch.ones(1, requires_grad=True).sum().backward()
    assert_identical(model.state_dict(), resident.state_dict())


class Counting:
    """A back end of `torch.compile`. Inductor would need a C++ compiler's minutes on the CPU."""

    def __init__(self, device):
        self.graphs = 0
        self.backend = "inductor" if device.type == "cuda" else "aot_eager"

    def __call__(self, graph, inputs):
        self.graphs += 1
        # Inductor would time kernels that round differently. Dynamo resets the first setting after
        # each frame, so it is made here.
        with torch._inductor.config.patch(deterministic=True, shape_padding=False):
            return torch._dynamo.lookup_backend(self.backend)(graph, inputs)


def blocks():
    def block():
        return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64))

    return nn.Sequential(*(block() for _ in range(6))).requires_grad_(False)


@pytest.mark.parametrize("how", ["blocks before", "blocks after", "whole"])
def test_compiled_blocks_share_one_graph(how, device):
    model, x, backend = blocks(), torch.randn(8, 64).to(device), Counting(device)
    resident = copy.deepcopy(model).to(device)
    if how != "blocks before":
        handle = offload(model)
    compiled, expected = (
        torch.compile(one, backend=counting, fullgraph=True)
        if how == "whole"
        else nn.Sequential(*(torch.compile(it, backend=counting, fullgraph=True) for it in one))
        for one, counting in ((model, backend), (resident, Counting(device)))
    )
    if how == "blocks before":
        handle = offload(compiled)
    with torch.no_grad():
        for _ in range(3):
            assert_identical(compiled(x), expected(x))
            for one in (model, resident):
                one[2][1].weight.mul_(2)
    assert backend.graphs == 1
    assert_within_budget(handle)
    handle.undo()


def test_a_compiled_backward_pass_fetches_its_weights_again(device):
    model, saved = blocks(), []
    resident, _ = pair(model, device)
    x = torch.randn(8, 64).to(device).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        loss = torch.compile(model, backend=Counting(device))(x).sum()
    assert 0 < max(it.numel() for it in saved) < model[0][1].weight.numel()
    expected = torch.compile(resident, backend=Counting(device))(x).sum()
    # Inductor divides the two graphs differently between the passes, and so rounds differently.
    compare = assert_identical if device.type == "cpu" else torch.testing.assert_close
    compare(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))


def test_a_decoders_compiled_layers(device):
    model, prompt, backend = llama(), tokens(device), Counting(device)
    resident, _ = pair(model, device)
    for one, counting in ((model, backend), (resident, Counting(device))):
        for layer in one.model.layers:
            layer.compile(backend=counting, fullgraph=True)
    with torch.no_grad():
        for _ in range(3):
            assert_identical(*(it(prompt, use_cache=False).logits for it in (model, resident)))
    assert backend.graphs == 1
