"""Models larger than the GPU, and custrata's device pool as PyTorch's allocator."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from custrata import _torch_graphs, _torch_history
from custrata._allocator import Limit, configure
from custrata._errors import Error, InvalidInputError
from custrata._native import Runtime, _Allocator

if TYPE_CHECKING:
    from custrata._offload import Offload

__all__ = ["UnsupportedError", "install", "offload"]

_installed: _Allocator | None = None


class UnsupportedError(Error, RuntimeError):
    """Something that custrata's pool or an offloaded module cannot do."""


def offload(
    module: "torch.nn.Module",
    device_budget: Limit = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    runtime: Runtime | None = None,
) -> "Offload":
    """Makes a module run on the current GPU, with at most `device_budget` of its weights there.

    The module is changed in place, and then takes CUDA inputs. `weights` is a `.safetensors` file,
    an index or a folder to read the weights from, so that the module may be on "meta". `runtime`
    brings its own device and budgets; without it or a budget, the one given to `install` is used.
    """
    # Imported late, as it imports PyTorch's compiler, which takes seconds.
    from custrata import _offload

    if runtime is None and device_budget is None and _installed is not None:
        runtime = _installed.runtime
    return _offload.offload(module, device_budget, weights, runtime)


def install(*, limit: Limit = None, runtime: Runtime | None = None) -> None:
    """Makes PyTorch allocate from custrata's pool, on all devices. Call it before using CUDA.

    `limit` caps what the pool reserves on each device, like 8e9, "8GiB" or the share 0.8. With
    `runtime`, its device uses its pool, so that its stored objects spill when PyTorch needs room.
    A later call can only change the limit.
    """
    global _installed
    if _installed is not None:
        if runtime not in (None, _installed.runtime):
            raise InvalidInputError("PyTorch cannot change pools; name `runtime` in the first call")
        configure(_installed, limit, runtime)
        return
    if not hasattr(torch._C, "_cuda_customAllocator") or torch.version.cuda is None:
        raise Error("this PyTorch was built without CUDA; install a build with it")
    if torch.cuda.is_initialized():
        raise Error(
            "PyTorch has started CUDA with its own allocator, and cannot change it; call "
            "custrata.torch.install() earlier, before any CUDA tensor, stream or device query"
        )
    allocator = configure(None, limit, runtime)
    hooks = allocator.serve_torch(torch._C.__file__)
    plugged = torch._C._cuda_customAllocator(hooks.pop("allocate"), hooks.pop("free"))
    if missing := [setter for setter in hooks if not hasattr(plugged, setter)]:
        raise Error(
            f"PyTorch {torch.__version__} lacks {', '.join(missing)}, which the pool needs to be "
            "safe, and keeps its own allocator; use a release that has them, such as 2.11"
        )
    for setter, address in hooks.items():
        getattr(plugged, setter)(address)
    torch._C._cuda_changeCurrentAllocator(plugged)
    allocator.override_methods()
    _replace_memory_functions(allocator)
    _replace_unsupported_functions()
    _installed = allocator


def _replace_memory_functions(allocator: _Allocator) -> None:
    """Replaces the functions that have no hook, and would raise or ask the idle allocator."""

    def memory_stats(device: int) -> dict[str, Any]:
        return _as_torch_stats(allocator.figures(device))

    def memory_fraction(device: int) -> float:
        limit, total = allocator.limit(device), torch.cuda.mem_get_info(device)[1]
        return 1.0 if limit is None else min(float(limit / total), 1.0)

    answers = {
        "_cuda_memoryStats": memory_stats,
        "_cuda_resetPeakMemoryStats": allocator.reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": allocator.reset_sums,
        "_cuda_getMemoryFraction": memory_fraction,
        "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "_accelerator_emptyCache": torch.cuda.empty_cache,
        "_accelerator_getDeviceStats": memory_stats,
        "_accelerator_resetPeakStats": allocator.reset_peaks,
        "_accelerator_resetAccumulatedStats": allocator.reset_sums,
        **_torch_graphs.answers(torch, allocator),
        **_torch_history.answers(torch, allocator),
    }
    for name, answer in answers.items():
        if hasattr(torch._C, name):
            setattr(torch._C, name, answer)


def _replace_unsupported_functions() -> None:
    """Gives these a clear error. PyTorch's own would tell the user to file a bug."""

    def refusal(problem: str, remedy: str) -> Callable[..., NoReturn]:
        def refuse(*_: object, **__: object) -> NoReturn:
            raise UnsupportedError(
                f"{problem} under custrata's pool; {remedy}, or leave out custrata.torch.install()"
            )

        return refuse

    if hasattr(torch.cuda, "MemPool"):
        remedy = "allocate without one (graphs share memory through `graph_pool_handle`)"
        torch.cuda.MemPool.__init__ = refusal("torch.cuda.MemPool does not work", remedy)
    between = refusal("CUDA tensors cannot pass between processes", "send `tensor.cpu()`")
    torch.UntypedStorage._share_cuda_ = between
    torch.UntypedStorage._new_shared_cuda = staticmethod(between)


def _as_torch_stats(figures: dict[str, Any]) -> dict[str, Any]:
    """All of PyTorch's keys. Those about its segments and its two size classes are 0."""
    zero = {"current": 0, "peak": 0, "allocated": 0, "freed": 0}
    totals = {
        "allocation": figures["blocks"],
        "active": figures["blocks"],
        "allocated_bytes": figures["used_bytes"],
        "active_bytes": figures["used_bytes"],
        "requested_bytes": figures["requested_bytes"],
        "reserved_bytes": figures["reserved_bytes"],
        "segment": zero,
        "inactive_split": zero,
        "inactive_split_bytes": zero,
    }
    return {
        **{
            name: {"all": dict(total), "small_pool": dict(zero), "large_pool": dict(zero)}
            for name, total in totals.items()
        },
        "oversize_allocations": dict(zero),
        "oversize_segments": dict(zero),
        "num_alloc_retries": figures["retries"],
        "num_ooms": figures["refusals"],
        "num_sync_all_streams": 0,
        "num_device_alloc": 0,
        "num_device_free": 0,
        "max_split_size": -1,
    }
