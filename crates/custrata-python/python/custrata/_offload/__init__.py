"""`custrata.torch.offload`: which tensors are offloaded, and putting them in place."""

import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from custrata._errors import InvalidInputError, OutOfMemoryError
from custrata._native import Runtime
from custrata._offload import checkpoint, device
from custrata._offload.reader import Reader
from custrata._offload.slots import Slot, check_supported, listed, slots_of
from custrata._offload.tensor import Offloaded, resolve
from custrata.torch import UnsupportedError

# Biases, norms and running statistics. Custom kernels take their addresses, batch normalisation
# writes some without saying so, and an upload would cost more than it saves.
LARGEST_VECTOR = 1 << 20
# Buffers, and parameters that are being trained, may each take this fraction of the budget.
KEPT_FRACTION = 4

Values = dict[Slot, torch.Tensor]

# By device. Two default budgets would together take more than it has.
_default_readers: weakref.WeakValueDictionary[int, Reader] = weakref.WeakValueDictionary()


class Offload:
    """A module that has been offloaded. Dropping this changes nothing."""

    def __init__(self, module: nn.Module, reader: Reader) -> None:
        self._module, self._reader = module, reader

    @property
    def runtime(self) -> Runtime:
        """The runtime that stores the weights."""
        return self._reader.runtime

    def stats(self) -> dict[str, Any]:
        """The module's bytes, and what its runtime holds and has uploaded."""
        tensors = [slot.tensor for slot in slots_of(self._module)]
        storage = self.runtime.stats()["storage"]
        return {
            "model_bytes": sum(tensor.nbytes for tensor in tensors),
            "offloaded_bytes": sum(it.nbytes for it in tensors if isinstance(it, Offloaded)),
            "is_order_known": self._reader.schedule.scan is not None,
            **{key: storage[key] for key in ("uploaded_bytes", "device", "pinned", "host", "disk")},
        }

    def undo(self) -> None:
        """Makes the module an ordinary one on the CPU, with the values that it has now."""
        _move_to_cpu(slots_of(self._module))
        self.runtime.trim()


def _move_to_cpu(slots: Iterable[Slot]) -> None:
    with torch.inference_mode(False):
        for slot in slots:
            slot.put(resolve(slot.tensor).to("cpu", copy=not isinstance(slot.tensor, Offloaded)))


def offload(
    module: nn.Module,
    budget: Any,
    weights: str | os.PathLike[str] | None,
    runtime: Runtime | None,
) -> Offload:
    if not isinstance(module, nn.Module):
        raise TypeError(f"a {type(module).__name__} is no nn.Module; pass the model that it has")
    slots = slots_of(module)
    check_supported(module, slots)
    if weights is not None and hasattr(module, "save_pretrained"):
        _require_saving_by_rename()
    reader = _reader_for(budget, runtime)
    with torch.inference_mode(False), torch.no_grad():
        values: Values = (
            {} if weights is None else {**checkpoint.match(module, slots, reader, weights)}
        )
        values |= _values_of_the_rest(module, [slot for slot in slots if slot not in values])
        kept = _choose_kept(slots, values, reader, is_alone=budget is not None)
        _load(slots, values, kept, reader)
    return Offload(module, reader)


def _require_saving_by_rename() -> None:
    """Saving into the source folder would otherwise overwrite shards that are still to be read."""
    version = getattr(sys.modules.get("safetensors"), "__version__", None)
    if version and torch.torch_version.TorchVersion(version) < "0.8":
        raise UnsupportedError(
            f"safetensors {version} overwrites files in place, so `save_pretrained` could destroy "
            "those in `weights`; upgrade it to 0.8, or load the model and leave out `weights`"
        )


def _reader_for(budget: Any, runtime: Runtime | None) -> Reader:
    if runtime is not None:
        if not isinstance(runtime, Runtime):
            raise TypeError(f"`runtime` must be a custrata.Runtime, not {runtime!r}")
        if budget is not None:
            raise InvalidInputError(
                "a runtime has its own budget; pass `device_budget` to `Runtime` instead"
            )
        return Reader.of(runtime)
    index = device.current_index()
    if budget is not None:
        return Reader.of(device.new_runtime(index, budget))
    reader = _default_readers.get(index) or Reader.of(device.new_runtime(index, None))
    _default_readers[index] = reader
    return reader


def _values_of_the_rest(module: nn.Module, slots: list[Slot]) -> Values:
    unset = [slot for slot in slots if slot.tensor.is_meta]
    if names := [slot.names[0] for slot in unset if slot.is_saved]:
        raise InvalidInputError(f'{listed(names)}: no values on "meta"; pass `weights=folder`')
    computed = checkpoint.compute_buffers(module, unset)
    names = [slot.names[0] for slot in unset if slot not in computed]
    for prefix, part in module.named_modules():
        tensors = {name: it for name, it in vars(part).items() if isinstance(it, torch.Tensor)}
        names += [f"{prefix}.{name}".lstrip(".") for name, it in tensors.items() if it.is_meta]
    if names:
        raise InvalidInputError(
            f'{listed(names)}: no values on "meta", and checkpoints have none; set them first'
        )
    return computed


def _room_to_use(slot: Slot, values: Values) -> int:
    if isinstance(value := values.get(slot), Offloaded):
        return sum(stored.nbytes for stored in value._weight.value.objects)
    return int(slot.tensor.nbytes)


def _choose_kept(slots: list[Slot], values: Values, reader: Reader, is_alone: bool) -> set[Slot]:
    """The tensors that stay on the device as ordinary ones. It fails if the rest cannot be used."""
    for slot in slots:
        try:
            reader.runtime.store_zeros(0, str(slot.tensor.dtype).removeprefix("torch."))
        except TypeError:
            problem = f"{slot.names[0]} is {slot.tensor.dtype}, which cannot be offloaded"
            raise UnsupportedError(f"{problem}; convert it") from None
    budget = reader.runtime.stats()["storage"]["device"]["budget"] - reader.kept_bytes

    def size(chosen: Iterable[Slot]) -> int:
        return sum(slot.tensor.nbytes for slot in chosen)

    def least_budget(kept: set[Slot]) -> int:
        rooms = (_room_to_use(it, values) - size({it} & kept) for it in slots)
        return size(kept) + max(0, max(rooms, default=0))

    if is_alone and least_budget(set(slots)) <= budget:
        return set(slots)
    kept = {slot for slot in slots if _is_small_vector(slot.tensor)}
    if least_budget(kept) > budget:
        largest = max(slots, key=lambda slot: _room_to_use(slot, values))
        raise OutOfMemoryError(
            f"{largest.names[0]} and the module's vectors need {least_budget(kept)} bytes on the "
            f"device at once, and the budget has {budget}; raise `device_budget`"
        )
    trained = {slot for slot in slots if slot.tensor.requires_grad}
    for group in (trained, {slot for slot in slots if not slot.is_parameter}):
        if size(group - kept) <= budget // KEPT_FRACTION and least_budget(kept | group) <= budget:
            kept |= group
    return kept


def _is_small_vector(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() <= max(tensor.shape, default=1) and tensor.nbytes <= LARGEST_VECTOR)


def _load(slots: list[Slot], values: Values, kept: set[Slot], reader: Reader) -> None:
    """A tensor that the module has is replaced at once, so that there is no second copy of all.
    Those from `values` go in last. A failure thus leaves the module with its own values."""
    moved, total = [], sum(slot.tensor.nbytes for slot in slots)
    pinned = reader.runtime.stats()["storage"]["pinned"]
    room = pinned["budget"] - pinned["bytes"]
    progress = tqdm(None, "Offloading", total, leave=False, disable=None, unit="B", unit_scale=True)
    try:
        for slot in sorted(slots, key=lambda slot: slot not in kept):
            value = values.get(slot, slot.tensor)
            if slot in kept:
                value = reader.keep(resolve(value))
            else:
                value = Offloaded.of_tensor(reader, value)
                room -= reader.preload(value._weight.value.objects, room) if slot in values else 0
            if slot in values:
                values[slot] = value
            else:
                moved.append(slot)
                slot.put(value)
            progress.update(value.nbytes)
    except BaseException:
        _move_to_cpu(moved)
        raise
    finally:
        progress.close()
    for slot, value in values.items():
        slot.put(value)
