"""A module's parameters and buffers, with every submodule that refers to each."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from custrata._offload.tensor import Offloaded, swap_in_place, wrap_like
from custrata.torch import UnsupportedError

MAX_NAMES = 8


@dataclass(eq=False)
class Slot:
    """One tensor. If it is tied, it has several names."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    places: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def is_saved(self) -> bool:
        return any(name not in owner._non_persistent_buffers_set for owner, name in self.places)

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)

    def put(self, new: torch.Tensor) -> None:
        """Replaces the tensor, in place where possible, since an optimiser may refer to it."""
        old = self.tensor
        if not (old.is_meta or old.is_inference() or Offloaded in (type(old), type(new))):
            old.data = new
            if old.grad is not None:
                old.grad = old.grad.to(new.device)
            return
        if self.is_parameter:
            with contextlib.suppress(RuntimeError):
                return swap_in_place(old, new)
        self.tensor = wrap_like(old, new)
        for owner, name in self.places:
            setattr(owner, name, self.tensor)


def slots_of(module: nn.Module) -> list[Slot]:
    slots: dict[int, Slot] = {}
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for name, tensor in (owner._parameters | owner._buffers).items():
            if tensor is not None:
                slot = slots.setdefault(id(tensor), Slot(tensor))
                path = f"{prefix}.{name}" if prefix else name
                # `torch.compile` wraps a module, and checkpoints have either name.
                slot.names += dict.fromkeys([path, path.replace("_orig_mod.", "")])
                slot.places.append((owner, name))
    return list(slots.values())


def join_names(names: Iterable[str]) -> str:
    first = list(names)
    first, rest = first[:MAX_NAMES], first[MAX_NAMES:]
    return ", ".join(first) + (f" and {len(rest)} more" if rest else "")


def check_supported(module: nn.Module, slots: list[Slot]) -> None:
    unquantised = "load the model without quantisation"
    for name, part in module.named_modules():
        name = name or "the module"
        if isinstance(part, torch.jit.ScriptModule):
            raise UnsupportedError(f"{name} is TorchScript; offload the original module")
        if hasattr(part, "_hf_hook"):
            raise UnsupportedError(f"accelerate moves {name}; load it without a `device_map`")
        if hasattr(part, "_packed_params") or getattr(part, "hf_quantizer", None) is not None:
            raise UnsupportedError(f"{name} is quantised, and cannot be offloaded; {unquantised}")
    for slot in slots:
        name, tensor = slot.names[0], slot.tensor
        if isinstance(tensor, Offloaded):
            raise UnsupportedError(f"{name} is offloaded already; call its handle's `undo()` first")
        if nn.parameter.is_lazy(tensor):
            raise UnsupportedError(f"{name} has no shape yet; run the lazy module once first")
        if type(tensor) not in (nn.Parameter, nn.Buffer, torch.Tensor) or tensor.is_quantized:
            raise UnsupportedError(
                f"{name} is a {type(tensor).__name__} of {tensor.dtype}; quantised tensors and "
                f"subclasses cannot be offloaded, so {unquantised} or sharding"
            )
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UnsupportedError(f"{name} is sparse or nested; make it dense")
