"""How a graph of `torch.compile` gets a weight: through a custom operator that is opaque to it."""

import itertools

import torch

from custrata._offload.weight import View, Weight

_uses = itertools.count()


def _fetch(
    key: torch.Tensor, numel: int, dtype: torch.dtype, device: torch.device, use: int
) -> torch.Tensor:
    """Gives a copy, as the graph may reuse the memory for other results."""
    return View(dtype, (numel,), (1,), 0).over(Weight.with_key(key).copy())


_operator = torch.library.custom_op(
    "custrata::fetch", _fetch, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
_operator.register_fake(
    lambda key, numel, dtype, device, use: torch.empty(numel, dtype=dtype, device=device)
)


def trace_fetch(key: torch.Tensor, nbytes: int, like: torch.Tensor) -> torch.Tensor:
    # `use` makes each call distinct. The compiler would merge equal calls, and the forward pass
    # would then keep its copy of the weight for the backward pass.
    memory = _operator(key, nbytes // like.itemsize, like.dtype, like.device, next(_uses))
    return View.of(like).over(memory)
