"""Where custrata's device memory meets PyTorch. Nothing else in this package needs a GPU."""

from typing import Any

import torch

from custrata._errors import Error, InvalidInputError
from custrata._native import Runtime, Stored


def new_runtime(index: int, budget: Any) -> Runtime:
    return Runtime(index, device_budget=budget)


def current_index() -> int:
    if not torch.cuda.is_available():
        raise Error("PyTorch sees no GPU; offloading needs one, and a build of PyTorch with CUDA")
    return int(torch.cuda.current_device())


def of_runtime(runtime: Runtime) -> torch.device:
    if runtime.driver == "sim":
        raise InvalidInputError('PyTorch cannot use simulated memory; use a runtime on "cuda"')
    torch.cuda.init()
    return torch.device("cuda", runtime.device)


def current_stream(index: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(index))


def borrow(capsule: Any) -> torch.Tensor:
    return torch.from_dlpack(capsule)


def resident_tensor(stored: Stored) -> torch.Tensor:
    """An ordinary tensor, which holds the object on the device."""
    return torch.from_dlpack(stored.write())
