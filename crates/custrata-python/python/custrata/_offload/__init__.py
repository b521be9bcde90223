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
from custrata._offload.slots import Slot, check_supported, join_names, slots_of
from custrata._offload.tensor import Offloaded, resolve
from custrata.torch import UnsupportedError

# Vectors up to this size, such as biases and norms, stay resident. Custom kernels take their
# addresses, and uploading one would cost more than its memory is worth.
MAX_RESIDENT_VECTOR_BYTES = 1 << 20
# Buffers, and parameters that are being trained, each stay resident if they take at most the
# budget divided by this.
RESIDENT_DIVISOR = 4

Values = dict[Slot, torch.Tensor]

# Modules with no budget share a reader for each device, as two default budgets would not fit it.
_default_readers: weakref.WeakValueDictionary[int, Reader] = weakref.WeakValueDictionary()


class Offload:
    """A module that has been offloaded. The module stays so if this handle is dropped."""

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
        raise TypeError(f"{type(module).__name__} is not an nn.Module; pass the model")
    slots = slots_of(module)
    check_supported(module, slots)
    if weights is not None and hasattr(module, "save_pretrained"):
        _require_saving_by_rename()
    reader = _reader_for(budget, runtime)
    with torch.inference_mode(False), torch.no_grad():
        values: Values = (
            {} if weights is None else {**checkpoint.match(module, slots, reader, weights)}
        )
        values |= _compute_missing_values(module, [slot for slot in slots if slot not in values])
        resident = _choose_resident(slots, values, reader, has_own_budget=budget is not None)
        _load(slots, values, resident, reader)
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


def _compute_missing_values(module: nn.Module, slots: list[Slot]) -> Values:
    unset = [slot for slot in slots if slot.tensor.is_meta]
    if names := [slot.names[0] for slot in unset if slot.is_saved]:
        raise InvalidInputError(f'{join_names(names)}: no values on "meta"; pass `weights=folder`')
    computed = checkpoint.compute_buffers(module, unset)
    names = [slot.names[0] for slot in unset if slot not in computed]
    for prefix, part in module.named_modules():
        tensors = {name: it for name, it in vars(part).items() if isinstance(it, torch.Tensor)}
        names += [f"{prefix}.{name}".lstrip(".") for name, it in tensors.items() if it.is_meta]
    if names:
        raise InvalidInputError(
            f'{join_names(names)}: no values on "meta", and checkpoints have none; set them first'
        )
    return computed


def _device_bytes_to_use(slot: Slot, values: Values) -> int:
    if isinstance(value := values.get(slot), Offloaded):
        return sum(stored.nbytes for stored in value._weight.value.objects)
    return int(slot.tensor.nbytes)


def _choose_resident(
    slots: list[Slot], values: Values, reader: Reader, has_own_budget: bool
) -> set[Slot]:
    """The tensors that stay on the device as ordinary ones. Fails if the budget is too small."""
    for slot in slots:
        try:
            reader.runtime.store_zeros(0, str(slot.tensor.dtype).removeprefix("torch."))
        except TypeError:
            problem = f"{slot.names[0]} is {slot.tensor.dtype}, which cannot be offloaded"
            raise UnsupportedError(f"{problem}; convert it") from None
    budget = reader.runtime.stats()["storage"]["device"]["budget"] - reader.resident_bytes

    def size(chosen: Iterable[Slot]) -> int:
        return sum(slot.tensor.nbytes for slot in chosen)

    def min_budget(resident: set[Slot]) -> int:
        needs = (_device_bytes_to_use(it, values) - size({it} & resident) for it in slots)
        return size(resident) + max(0, max(needs, default=0))

    if has_own_budget and min_budget(set(slots)) <= budget:
        return set(slots)
    resident = {slot for slot in slots if _is_small_vector(slot.tensor)}
    if min_budget(resident) > budget:
        largest = max(slots, key=lambda slot: _device_bytes_to_use(slot, values))
        raise OutOfMemoryError(
            f"{largest.names[0]} and the module's vectors need {min_budget(resident)} bytes on the "
            f"device at once, and the budget has {budget}; raise `device_budget`"
        )
    trained = {slot for slot in slots if slot.tensor.requires_grad}
    for group in (trained, {slot for slot in slots if not slot.is_parameter}):
        if (
            size(group - resident) <= budget // RESIDENT_DIVISOR
            and min_budget(resident | group) <= budget
        ):
            resident |= group
    return resident


def _is_small_vector(tensor: torch.Tensor) -> bool:
    return bool(
        tensor.numel() <= max(tensor.shape, default=1)
        and tensor.nbytes <= MAX_RESIDENT_VECTOR_BYTES
    )


def _load(slots: list[Slot], values: Values, resident: set[Slot], reader: Reader) -> None:
    """Puts an offloaded or a resident tensor in each slot.

    The module's own tensors are replaced one by one, so that the model is never in memory twice.
    Tensors from `values` go in last, so that a failure leaves the module with its own values.
    """
    moved, total = [], sum(slot.tensor.nbytes for slot in slots)
    pinned = reader.runtime.stats()["storage"]["pinned"]
    room = pinned["budget"] - pinned["bytes"]
    progress = tqdm(None, "Offloading", total, leave=False, disable=None, unit="B", unit_scale=True)
    try:
        for slot in sorted(slots, key=lambda slot: slot not in resident):
            value = values.get(slot, slot.tensor)
            if slot in resident:
                value = reader.make_resident(resolve(value))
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
