"""Finding each of a module's tensors in a checkpoint. Nothing here changes the module."""

import copy
import importlib.util
import os
from typing import Any

import torch
from torch import nn

from custrata._errors import InvalidInputError
from custrata._offload.reader import Reader
from custrata._offload.slots import Slot, join_names
from custrata._offload.tensor import Offloaded, derive, resolve
from custrata._offload.weight import View

Tensors = dict[str, torch.Tensor]


def match(
    module: nn.Module, slots: list[Slot], reader: Reader, path: str | os.PathLike[str]
) -> dict[Slot, Offloaded]:
    """The checkpoint's tensor for each slot. Only a buffer that has a value may be missing."""
    files = reader.runtime.open_safetensors(path)
    tensors: Tensors = {name: Offloaded.of_stored(reader, it) for name, it in files.items()}
    module = getattr(module, "_orig_mod", module)
    if _is_from_transformers(module) and importlib.util.find_spec(_LOADING):
        tensors = _as_transformers_loads(module, slots, reader, tensors)
    found, problems = {}, []
    for slot in filter(lambda slot: slot.is_saved, slots):
        if not (names := [name for name in slot.names if name in tensors]):
            if slot.is_parameter or slot.tensor.is_meta:
                problems.append(f"{slot.names[0]} is missing")
            continue
        name, *tied = names
        if problem := _mismatch(tensors[name], slot.tensor):
            problems.append(f"{name} {problem}")
        elif others := [it for it in tied if not _are_equal(tensors[it], tensors[name])]:
            problems.append(f"{others[0]} differs from {name}, to which the module ties it")
        else:
            found[slot] = _conform(Offloaded.of_tensor(reader, tensors[name]), slot.tensor)
    if problems:
        unused = sorted(tensors.keys() - {name for slot in slots for name in slot.names})
        spare = f" (it has {join_names(unused)}, which the module lacks)" if unused else ""
        raise InvalidInputError(
            f"{os.fspath(path)} does not fit the module: {join_names(problems)}{spare}; build the "
            "module that was saved, or load it on the CPU and leave `weights` out"
        )
    return found


def _mismatch(saved: torch.Tensor, wanted: torch.Tensor) -> str | None:
    if saved.shape != wanted.shape:
        return f"has the shape {tuple(saved.shape)}, not {tuple(wanted.shape)}"
    # Integers or 8-bit floats in place of a float are quantised, and a cast would lack their scale.
    kinds = {(it.is_floating_point(), it.is_complex()) for it in (saved, wanted)}
    is_quantised = saved.is_floating_point() and 1 in (saved.itemsize, wanted.itemsize)
    if saved.dtype != wanted.dtype and (len(kinds) > 1 or is_quantised):
        return f"is {saved.dtype}, not {wanted.dtype}"
    return None


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    # The budget may have room for only one of the two tensors.
    return first is second or bool(torch.equal(resolve(first), second))


def _conform(saved: Offloaded, wanted: torch.Tensor) -> Offloaded:
    meta = torch.empty_like(wanted.detach(), device="meta")
    return saved if View.of(saved) == View.of(meta) else derive([saved], lambda it: it[0], meta)


_LOADING = "transformers.core_model_loading"


def _is_from_transformers(module: nn.Module) -> bool:
    return any(kind.__module__ == "transformers.modeling_utils" for kind in type(module).__mro__)


def _as_transformers_loads(
    module: Any, slots: list[Slot], reader: Reader, saved: Tensors
) -> Tensors:
    """Renames and rearranges by that library's own rules, which for instance stack experts."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    loading = importlib.import_module(_LOADING)
    rules = get_model_conversion_mapping(module)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    of_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    wanted = {name: slot.tensor for slot in slots for name in slot.names}
    prefix, tensors = module.base_model_prefix, {}
    conversions: dict[str, Any] = {}
    for key in sorted(saved, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if pattern is None or name not in wanted:
            tensors[name] = saved[key]
            continue
        if name not in conversions:
            conversions[name] = copy.deepcopy(of_pattern[pattern])
        conversions[name].add_tensor(name, key, pattern, saved[key])
    for first, conversion in conversions.items():
        try:
            converted = conversion.convert(first, model=module, config=module.config)
        except (RuntimeError, ValueError) as error:
            raise InvalidInputError(f"cannot make {first} from the checkpoint: {error}") from error
        for name, tensor in converted.items():
            tensors[name] = Offloaded.of_tensor(
                reader, tensor[0] if type(tensor) is list else tensor
            )
    # Only one of a tied pair is saved, and accelerate's `init_empty_weights` unties them.
    for target, source in getattr(module, "all_tied_weights_keys", {}).items():
        if source in tensors:
            tensors.setdefault(target, tensors[source])
    return tensors


def compute_buffers(module: nn.Module, slots: list[Slot]) -> dict[Slot, torch.Tensor]:
    """The values of buffers that are on "meta" and are never saved, such as rotary frequencies.

    Only the models of transformers can recompute such buffers. Other buffers are left out.
    """
    found = {}
    for slot in slots:
        path = slot.names[0].split(".")[:-1]
        parents = (
            module.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)
        )
        if model := next(filter(_is_from_transformers, parents), None):
            # Start from two fills: elements that the model does not initialise will differ.
            first, second = (_initialise(model, slot, fill) for fill in (0, 1))
            if torch.equal(first, second):
                found[slot] = resolve(first)
    return found


def _initialise(model: Any, slot: Slot, fill: int) -> torch.Tensor:
    """Initialises the buffer in a copy of its module, as `_init_weights` resets weights too."""
    owner, name = slot.places[0]
    tensors = [*owner.parameters(), *owner.buffers()]
    blanks = {id(tensor): torch.empty_like(tensor, device="meta") for tensor in tensors}
    stand_in = copy.deepcopy(owner, blanks)
    setattr(stand_in, name, torch.full_like(slot.tensor, fill, device="cpu"))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        model._init_weights(stand_in)
    return getattr(stand_in, name).to(slot.tensor.dtype)
