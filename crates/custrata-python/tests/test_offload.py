"""An offloaded module gives the resident one's results, bit for bit."""

import contextlib
import copy
import gc
import threading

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
    pair,
    resnet,
    t5,
    tokens,
    torch,
)

import custrata

nn = torch.nn
MODES = [torch.no_grad, torch.inference_mode, contextlib.nullcontext]
MODELS = {
    "decoder": llama,
    "tied decoder": lambda: llama(tie_word_embeddings=True),
    "gpt2": gpt2,
    "encoder and decoder": t5,
    "grouped experts": mixtral,
    "experts in a loop": lambda: mixtral("eager"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_generate_with_and_without_beams(kind, device):
    model = MODELS[kind]()
    resident, handle = pair(model, device)
    assert model.device == device
    for beams in (1, 3):
        prompt = tokens(device)
        found, expected = (generated(it, prompt, num_beams=beams) for it in (model, resident))
        assert_identical(found, expected)
    assert_within_budget(handle)


@pytest.mark.parametrize("mode", MODES)
def test_a_decoder_in_each_mode_of_autograd(mode, device):
    model, prompt = llama(), tokens(device)
    resident, _ = pair(model, device)
    with mode():
        found, expected = (it(prompt, logits_to_keep=2).logits for it in (model, resident))
    assert_identical(found, expected)


def test_a_module_that_is_made_and_offloaded_in_inference_mode(device):
    with torch.inference_mode():
        model, prompt = llama(), tokens(device)
        resident, _ = pair(model, device)
        for one in (model, resident):
            one.lm_head.weight.mul_(2)
        assert_identical(generated(model, prompt), generated(resident, prompt))
    assert f"{model.lm_head.weight[1, 2]:.3f}" == f"{resident.lm_head.weight[1, 2]:.3f}"


def test_tied_weights_are_stored_once_and_stay_tied(device):
    model = llama(tie_word_embeddings=True)
    size = sum(it.nbytes for it in model.parameters() if it.ndim == 2)
    handle = offload(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert handle.stats()["offloaded_bytes"] == size
    handle.undo()
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutional_network_and_its_running_statistics(layout, device):
    model = resnet().to(memory_format=layout)
    resident, handle = pair(model, device)
    assert [it.stride() for it in model.parameters()] == [
        it.stride() for it in resident.parameters()
    ]
    for is_training in (False, True, False):
        images = torch.randn(2, 3, 32, 32).to(device)
        with torch.no_grad():
            assert_identical(*(it.train(is_training)(images).logits for it in (model, resident)))
    assert_identical(model.state_dict(), resident.state_dict())
    assert_within_budget(handle)


def test_large_running_statistics_keep_their_updates(device):
    width = 300_000
    model = nn.Sequential(*(nn.Linear(2, width, bias=False) for _ in range(4)))
    model.append(nn.BatchNorm1d(width, affine=False)).requires_grad_(False)
    resident, _ = pair(model, device, device_budget=17 * width)
    inputs = torch.randn(2, 2).to(device)
    for layer in range(4):
        assert_identical(*(it[4](it[layer](inputs)) for it in (model, resident)))
    assert_identical(model.state_dict(), resident.state_dict())


def test_buffers_larger_than_the_budget_are_offloaded_and_may_change(device):
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            for number in range(6):
                self.register_buffer(f"table{number}", torch.randn(128, 64), number % 2 == 0)

        def forward(self, rows):
            self.table1[rows] += 1
            return sum(table[rows] for table in self.buffers())

    model, rows = Tables(), torch.tensor([3, 5]).to(device)
    resident, _ = pair(model, device)
    for _ in range(3):
        assert_identical(model(rows), resident(rows))
    assert list(model.state_dict()) == ["table0", "table2", "table4"]


@pytest.mark.parametrize("mode", MODES)
def test_a_parent_reads_its_childs_parameter(mode, device):
    layer = nn.TransformerEncoderLayer(48, 4, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 4).eval(), torch.randn(2, 5, 48).to(device)
    resident, _ = pair(model, device)
    with mode():
        assert_identical(model(x), resident(x))
        assert_identical(*(it.layers[1].self_attn(x, x, x) for it in (model, resident)))


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_a_recurrent_network(device):
    model = nn.ModuleList(nn.LSTM(32, 32) for _ in range(6))
    resident, _ = pair(model, device)
    x = torch.randn(5, 2, 32).to(device)
    with torch.no_grad():
        assert_identical([part(x) for part in model], [part(x) for part in resident])


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_an_exception_in_the_middle_of_a_pass(failure, device):
    def fail(_, inputs):
        if failure is RuntimeError:
            return inputs[0][:, 1:]  # so that it is raised while the weight is lent
        raise failure

    model, x = layers(), torch.randn(3, 64).to(device)
    resident, handle = pair(model, device)
    caught = []
    for number in [*range(12), 5, 5]:
        assert_identical(model(x), resident(x))
        with model[number].register_forward_pre_hook(fail), pytest.raises(failure) as error:
            model(x)
        caught.append(error)  # A notebook keeps tracebacks too.
    assert_identical(model(x), resident(x))
    assert_within_budget(handle)


def uploads(handle, work):
    before = handle.stats()["uploaded_bytes"]
    work()
    return handle.stats()["uploaded_bytes"] - before


def test_a_learnt_order_uploads_little_more_than_what_does_not_fit(device):
    model, x = layers(64), torch.randn(3, 64).to(device)
    handle = offload(model, device_budget="512KiB")
    least = handle.stats()["model_bytes"] - (512 << 10)
    shuffled = nn.Sequential(*(model[number] for number in torch.randperm(64)))
    for order in (model, shuffled, model[::-1]):
        order(x)
        assert not handle.stats()["is_order_known"]
        passes = [uploads(handle, lambda order=order: order(x))]
        assert handle.stats()["is_order_known"]
        passes += [uploads(handle, lambda order=order: order(x)) for _ in range(3)]
        assert least <= passes[-1] <= 1.1 * least, passes
        assert sum(passes) <= 1.2 * least * len(passes), passes


def test_experts_that_the_data_chooses_are_not_fetched_in_vain(device):
    model, x = layers(48), torch.randn(3, 64).to(device)
    resident, handle = pair(model, device)
    for _ in range(12):
        chosen = [group * 8 + it for group in range(6) for it in torch.randperm(8)[:2].tolist()]
        found = []
        moved = uploads(handle, lambda: found.extend(model[it](x) for it in chosen))  # noqa: B023
        assert_identical(found, [resident[it](x) for it in chosen])
        assert moved <= (len(chosen) + 2) * model[0].weight.nbytes


def test_weights_that_the_storage_packs_give_the_same_results(device):
    model, x = layers(6, 384).bfloat16(), torch.randn(3, 384).to(device, torch.bfloat16)
    resident, handle = pair(model, device, device_budget="1MiB")
    passes = [uploads(handle, lambda: assert_identical(model(x), resident(x))) for _ in range(7)]
    assert passes[-1] < passes[0]
    assert_within_budget(handle)
    assert_identical(model.state_dict(), resident.state_dict())


def test_a_model_that_fits_is_an_ordinary_one(device):
    model, x = layers(), torch.randn(3, 64)
    expected = layers().to(device)
    expected.load_state_dict(model.state_dict())
    handle = offload(model, device_budget="1MiB")
    assert {type(it) for it in model.parameters()} == {nn.Parameter}
    assert_identical(model(x.to(device)), expected(x.to(device)))
    assert handle.stats()["device"]["bytes"] == handle.stats()["model_bytes"]


def test_modules_share_a_runtime_and_give_its_room_back(device, make_runtime):
    gpu, x = make_runtime(device_budget=BUDGET), torch.randn(3, 64).to(device)
    first, second = layers(), layers()
    resident = nn.Sequential(*(pair(it, device, runtime=gpu)[0] for it in (first, second)))
    for _ in range(3):
        assert_identical(second(first(x)), resident(x))
    assert gpu.stats()["storage"]["device"]["peak_bytes"] <= BUDGET
    del first
    gc.collect()
    assert gpu.stats()["storage"]["objects"] == 2 * len(second)


def test_modules_that_name_no_budget_share_one(device):
    first, second = (offload(layers(), device_budget=None) for _ in range(2))
    assert first.runtime is second.runtime
    assert first.runtime is not offload(layers()).runtime


def test_threads_share_a_module(device):
    model, x = layers(), torch.randn(3, 64).to(device)
    resident, _ = pair(model, device)
    found = []
    threads = [
        threading.Thread(target=lambda: found.extend(model(x) for _ in range(4))) for _ in range(3)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert_identical(found, [resident(x)] * 12)


def test_there_is_no_second_copy_in_host_memory(device, make_runtime):
    from torch.multiprocessing.reductions import StorageWeakRef

    model = layers()
    originals = [StorageWeakRef(it.untyped_storage()) for it in model.parameters()]
    handle = offload(model, runtime=make_runtime(device_budget=BUDGET))
    assert all(it.expired() for it in originals)
    stats = handle.stats()
    assert stats["pinned"]["bytes"] + stats["host"]["bytes"] <= stats["model_bytes"]


def test_weights_that_the_host_tiers_have_no_room_for_stay_where_they_are(device, make_runtime):
    gpu = make_runtime(device_budget=BUDGET, pinned_budget="64KiB", host_budget="32KiB")
    model, x = layers(20), torch.randn(3, 64).to(device)
    resident, _ = pair(model, device, runtime=gpu)
    for _ in range(3):
        assert_identical(model(x), resident(x))


def test_undo_gives_an_ordinary_module_with_the_present_values(device):
    model = llama()
    resident, handle = pair(model, device)
    for one in (model, resident):
        one.lm_head.weight.detach().mul_(2)
        one(tokens(device))
    handle.undo()
    assert {(type(it), it.device.type) for it in model.parameters()} == {(nn.Parameter, "cpu")}
    assert_identical(dict(model.named_buffers()), dict(resident.named_buffers()))
    assert_identical(model.state_dict(), resident.state_dict())
    gc.collect()
    assert handle.runtime.stats()["storage"]["objects"] == 0
    offload(model)


def test_a_tie_to_a_module_that_is_left_out_holds(device):
    model, prompt = llama(tie_word_embeddings=True), tokens(device)
    resident = copy.deepcopy(model).to(device)
    offload(model.model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_identical(generated(model, prompt), generated(resident, prompt))


def test_an_optimiser_trains_the_module_after_undo(device):
    model, seen = layers(), []
    handle = offload(model)
    optimiser = torch.optim.SGD(model.parameters(), lr=1)
    with torch.no_grad():
        model(torch.randn(3, 64).to(device))
    handle.undo()
    before = model[-1].weight.detach().clone()
    model[-1].weight.register_hook(seen.append)
    model(torch.randn(3, 64)).sum().backward()
    optimiser.step()
    assert_identical([model[-1].weight], [before - gradient for gradient in seen])


def test_progress_shows_only_on_a_terminal(device, capsys, monkeypatch):
    offload(layers())
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    offload(layers())
    assert "Offloading" in capsys.readouterr().err


class Packed(nn.Parameter):
    pass


def spoil(model, how):
    last = model[-1]
    if how == "subclass":
        last.weight = Packed(last.weight.detach().to(torch.int8), requires_grad=False)
    elif how == "sparse":
        last.weight = nn.Parameter(last.weight.detach().to_sparse())
    elif how == "bits":
        last.register_buffer("bits", torch.empty(4, 4, dtype=torch.bits8))
    elif how == "lazy":
        model[-1] = nn.LazyLinear(4)
    elif how == "accelerate":
        last._hf_hook = object()
    elif how == "meta":
        last.to("meta")
    elif how == "large":
        model[-1] = nn.Linear(256, 256)


@pytest.mark.parametrize(
    ("how", "error", "words"),
    [
        ("subclass", RuntimeError, "11.weight is a Packed.*quantis"),
        ("sparse", RuntimeError, "11.weight is sparse"),
        ("bits", RuntimeError, "11.bits is torch.bits8"),
        ("lazy", RuntimeError, "11.weight has no shape"),
        ("accelerate", RuntimeError, "accelerate moves 11"),
        ("meta", ValueError, "11.weight, 11.bias.*weights=folder"),
        ("large", MemoryError, "11.weight.*raise `device_budget`"),
    ],
)
def test_what_is_not_supported_is_refused_before_anything_changes(how, error, words, device):
    model = layers()
    spoil(model, how)
    before = [(id(it), it.data_ptr()) for it in model[:-1].parameters()]
    with pytest.raises(error, match=words) as caught:
        offload(model)
    assert isinstance(caught.value, custrata.Error)
    assert [(id(it), it.data_ptr()) for it in model[:-1].parameters()] == before


def test_bad_arguments(device, make_runtime):
    model = layers()
    with pytest.raises(custrata.InvalidInputError, match="its own budget"):
        offload(model, runtime=make_runtime(), device_budget=BUDGET)
    with pytest.raises(TypeError, match=r"not an nn\.Module"):
        offload(model.state_dict())
    with pytest.raises(TypeError, match=r"custrata\.Runtime"):
        offload(model, runtime="cuda")
    offload(model)
    with pytest.raises(custrata.Error, match="offloaded already"):
        offload(model)


def test_an_interrupted_call_leaves_the_module_its_values(device, monkeypatch):
    def interrupt(bar, nbytes):
        bar.n += nbytes
        if bar.n > 100_000:
            raise KeyboardInterrupt

    model = layers()
    expected = {name: it.clone() for name, it in model.state_dict().items()}
    monkeypatch.setattr("tqdm.tqdm.update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        offload(model)
    assert {(type(it), it.device.type) for it in model.parameters()} == {(nn.Parameter, "cpu")}
    assert_identical(model.state_dict(), expected)
