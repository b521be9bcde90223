"""A tensor that is on the device only while an operation uses it.

PyTorch hands every operation on it to `__torch_dispatch__`, below autograd. So it does not matter
which module reads a weight, and a backward pass saves the offloaded tensor rather than its memory.
It has no `__torch_function__`, which would turn off fast paths and so change results.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch._C import DispatchKey
from torch.utils._pytree import tree_map, tree_map_only

from custrata._native import Stored
from custrata._offload.compiled import trace_fetch
from custrata._offload.reader import DeviceTensors, Reader, dense
from custrata._offload.weight import Value, View, Weight, store
from custrata.torch import UnsupportedError

aten = torch.ops.aten
Operator = Any
Arguments = Sequence[Any]
Keywords = dict[str, Any]

# A chain of deferred operations this long is computed and stored. A module that is cast back and
# forth would otherwise get ever slower.
MAX_DEFERRED_DEPTH = 8


class Offloaded(torch.Tensor):  # type: ignore[misc]
    _weight: Weight
    """Missing while `torch.compile` traces the tensor."""
    _key: torch.Tensor
    _nbytes: int
    _view: View

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def _make_wrapper(cls, view: View, device: torch.device) -> Self:
        dtype, shape, strides, offset = view
        made: Self = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=device
        )
        made._view = view
        return made

    @classmethod
    def of_weight(cls, weight: Weight, view: View) -> Self:
        tensor = cls._make_wrapper(view, weight.reader.device)
        tensor._weight, tensor._key, tensor._nbytes = weight, weight.key, weight.nbytes
        return tensor

    @classmethod
    def of_value(cls, reader: Reader, value: Value, like: torch.Tensor) -> Self:
        view = View.of(like)._replace(offset=0)
        return cls.of_weight(Weight(reader, value, like.nbytes), view)

    @classmethod
    def of_stored(cls, reader: Reader, stored: Stored) -> Self:
        like = torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device="meta")
        return cls.of_value(reader, Value.of(stored), like)

    @classmethod
    def of_tensor(cls, reader: Reader, tensor: torch.Tensor) -> Self:
        """A copy of any tensor."""
        if isinstance(tensor, Offloaded) and tensor._weight.reader is reader and tensor.numel():
            copy: Self = tensor.detach().clone()
            copy._weight.make_permanent()
            return copy
        tensor = dense(resolve(tensor))
        tensor = tensor if tensor.device == reader.device else tensor.cpu()
        return cls.of_value(reader, store(reader, tensor), tensor)

    def _with_view(self, view: View) -> Self:
        # A view is an inference tensor only if its base is, whatever the current mode.
        if torch.is_inference_mode_enabled() != self.is_inference():
            with torch.inference_mode(self.is_inference()):
                return self._with_view(view)
        tensor = self._make_wrapper(view, self.device)
        tensor._key, tensor._nbytes = self._key, self._nbytes
        if hasattr(self, "_weight"):
            tensor._weight = self._weight
        return tensor

    def _on_meta(self) -> torch.Tensor:
        memory = torch.empty(self._nbytes // self.itemsize, dtype=self.dtype, device="meta")
        return self._view.over(memory)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, func: Operator, _: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        return _handler(func)(func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["_key"], (self.dtype, self.device, self.storage_offset(), self._nbytes)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], context: tuple[Any, ...], shape: Any, strides: Any
    ) -> "Offloaded":
        (dtype, device, offset, nbytes), key = context, inner["_key"]
        tensor = Offloaded._make_wrapper(View(dtype, tuple(shape), tuple(strides), offset), device)
        tensor._key, tensor._nbytes = key, nbytes
        if type(key) is torch.Tensor and not key.is_meta:
            tensor._weight = Weight.with_key(key)
        return tensor

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """`nn.Parameter` calls this, whether or not the parameter is frozen."""
        if hasattr(self, "_weight") and self.is_leaf:
            self._weight.make_permanent()
            can_train = (self.is_floating_point() or self.is_complex()) and not self.is_inference()
            if can_train and not self._backward_hooks:
                super().requires_grad_(True).register_hook(_refuse_training)
        super().requires_grad_(requires_grad)
        return self

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        if tensor.device != self.device:
            return swap_in_place(self, tensor.detach())
        if not isinstance(tensor, Offloaded):
            tensor = Offloaded.of_tensor(self._weight.reader, tensor)
        tensor._weight.make_permanent()
        torch.Tensor.data.__set__(self, tensor)
        self._weight, self._key, self._nbytes = tensor._weight, tensor._key, tensor._nbytes
        self._view = tensor._view

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._weight.identity if hasattr(self, "_weight") else super().untyped_storage()

    def data_ptr(self) -> int:
        """A number that tells weights apart. It is not an address, and Triton refuses it."""
        return int(self._weight.identity.address + self.storage_offset() * self.itemsize)

    def __dlpack__(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError("an offloaded weight has no address to share; pass `weight * 1`")

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise AttributeError("an offloaded weight has no address to share; pass `weight * 1`")

    def tolist(self) -> Any:
        return resolve(self).tolist()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __repr__(self) -> str:
        if not hasattr(self, "_weight"):
            return f"Offloaded(size={tuple(self.shape)}, dtype={self.dtype})"
        return f"Offloaded({resolve(self)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return memo.setdefault(
            id(self), wrap_like(self, Offloaded.of_tensor(self._weight.reader, self))
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not hasattr(self, "_weight"):
            # The compiler pickles a graph's inputs for the key of its cache.
            return (
                self._make_wrapper,
                (self._view, self.device),
                {"requires_grad": self.requires_grad},
            )
        return wrap_like(self, resolve(self).cpu()).__reduce_ex__(protocol)


def wrap_like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """`new`, as a parameter if `old` is one, and with the attributes that users gave `old`."""
    if isinstance(old, torch.nn.Parameter):
        new = torch.nn.Parameter(new, old.requires_grad)
    ours = (
        ("_weight", "_key", "_nbytes", "_view", "_is_param") if isinstance(old, Offloaded) else ()
    )
    vars(new).update({name: value for name, value in vars(old).items() if name not in ours})
    return new


def resolve(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor with the same values: for an offloaded one, a copy on the device."""
    if not isinstance(tensor, Offloaded):
        return tensor.detach()
    return _read(torch.clone, [tensor], {})


def swap_in_place(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Turns `tensor` into `new`, so that tied weights stay tied. Fails if `tensor` is in use."""
    new = wrap_like(tensor, new)
    torch.utils.swap_tensors(tensor, new)
    # The swap does not move the dictionary of hooks, and hooks added to the old one never run.
    if tensor._backward_hooks is not new._backward_hooks:
        tensor._backward_hooks = new._backward_hooks


def _refuse_training(_: torch.Tensor) -> NoReturn:
    raise UnsupportedError(
        "offloaded weights cannot be trained; freeze them with `requires_grad_(False)` and train "
        "adapters, such as LoRA"
    )


def _offloaded_in(values: Iterable[Any]) -> list[Offloaded]:
    found = []
    for value in values:
        if type(value) is Offloaded:
            found.append(value)
        elif type(value) in (list, tuple):
            found += _offloaded_in(value)
    return found


def _substitute(values: Iterable[Any], new: Callable[[Any], Any]) -> list[Any]:
    """As `tree_map_only`, which costs several times as much."""
    return [
        new(it)
        if type(it) is Offloaded
        else _substitute(it, new)
        if type(it) in (list, tuple)
        else it
        for it in values
    ]


def _call(
    func: Operator, args: Arguments, kwargs: Keywords, new: Callable[[Offloaded], Any]
) -> Any:
    if kwargs:
        kwargs = dict(zip(kwargs, _substitute(kwargs.values(), new), strict=True))
    return func(*_substitute(args, new), **kwargs)


def _objects(tensors: Iterable[Offloaded]) -> tuple[Stored, ...]:
    return tuple({one: None for tensor in tensors for one in tensor._weight.value.objects})


def _read(func: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Runs an operation that changes no offloaded tensor."""
    tensors = _offloaded_in((*args, *kwargs.values()))
    if not tensors:
        return func(*args, **kwargs)
    if not hasattr(tensors[0], "_weight"):
        return _call(func, args, kwargs, lambda it: trace_fetch(it._key, it._nbytes, it))
    reader, objects = tensors[0]._weight.reader, tensors[0]._weight.value.objects
    if len(tensors) > 1:
        objects = _objects(it for it in tensors if it._weight.reader is reader)

    def operation(loaded: DeviceTensors) -> Any:
        def on_device(tensor: Offloaded) -> torch.Tensor:
            weight = tensor._weight
            memory = weight.value.build(loaded) if weight.reader is reader else weight.copy()
            return tensor._view.over(memory)

        return _call(func, args, kwargs, on_device)

    return reader.read(objects, operation)


# These operators write their running statistics although their schemas do not say so.
_UPDATES_STATISTICS = (
    aten.native_batch_norm,
    aten.cudnn_batch_norm,
    aten.batch_norm_update_stats,
    aten.batch_norm_gather_stats,
    aten.batch_norm_gather_stats_with_counts,
)


def _write(func: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Runs the operation on copies of the weights that it changes, which then replace them."""
    schema = func._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    written = [it.name for it in schema if it.alias_info and it.alias_info.is_write]
    if func.overloadpacket in _UPDATES_STATISTICS and given.get("training", True):
        written += ["running_mean", "running_var"]
    targets = _offloaded_in(map(given.get, written))
    if not targets:
        return _read(func, args, kwargs)
    if torch.Tag.inplace_view in func.tags:
        raise UnsupportedError(f"{func} cannot reshape an offloaded weight; assign to its `data`")
    if not all(hasattr(target, "_weight") for target in targets):
        raise UnsupportedError("compiled code cannot change an offloaded weight; do that outside")
    copies = {weight: weight.copy() for weight in {target._weight for target in targets}}
    originals = {}

    def on_copy(tensor: Offloaded) -> torch.Tensor:
        if tensor._weight not in copies:
            return tensor
        view = tensor._view.over(copies[tensor._weight])
        originals[view] = tensor
        return view

    result = _call(lambda *args, **kwargs: _read(func, args, kwargs), args, kwargs, on_copy)
    for weight, memory in copies.items():
        weight.replace(memory)
    return tree_map_only(torch.Tensor, lambda it: originals.get(it, it), result)


def _view(func: Operator, args: Arguments, kwargs: Keywords) -> Any:
    source = args[0]
    if type(source) is not Offloaded or func in (aten._conj.default, aten._neg_view.default):
        return _read(func, args, kwargs)
    views = func(source._on_meta(), *args[1:], **kwargs)
    return tree_map(lambda view: source._with_view(View.of(view)), views)


def _transpose(func: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """A fast path for `_view` that makes no meta tensor, since every linear layer transposes."""
    dtype, shape, strides, offset = args[0]._view
    if len(shape) != 2:
        return _view(func, args, kwargs)
    return args[0]._with_view(View(dtype, shape[::-1], strides[::-1], offset))


def _defer(func: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """A copy, cast or concatenation of weights is made at each use, and takes no room until then.

    Otherwise autocast's cache, or a copy of a state dict, would hold the whole model on the device.
    """
    inputs = args[0] if type(args[0]) in (list, tuple) else args[:1]
    readers = {it._weight.reader if hasattr(it, "_weight") else None for it in inputs}
    reader = readers.pop()
    leaves_device = reader and kwargs.get("device", reader.device) not in (None, reader.device)
    if readers or not reader or leaves_device:
        return _read(func, args, kwargs)
    on_meta = {name: value for name, value in kwargs.items() if name != "device"}
    result = _call(func, args, on_meta, Offloaded._on_meta)
    if result.numel() == 0:
        return _read(func, args, kwargs)
    first = inputs[0]
    is_whole = first._view == View.of(result) and first._nbytes == result.nbytes
    if func is aten.clone.default and is_whole:
        copy = Offloaded.of_value(reader, first._weight.value, result)
    else:
        copy = derive(inputs, lambda parts: func(*_with_inputs(args, parts), **kwargs), result)
    copy._weight.is_temporary = True
    return copy


def _with_inputs(args: Arguments, parts: list[torch.Tensor]) -> Arguments:
    return [parts if type(args[0]) in (list, tuple) else parts[0], *args[1:]]


def derive(
    inputs: Sequence[Offloaded], make: Callable[[list[torch.Tensor]], torch.Tensor], meta: Any
) -> Offloaded:
    """What `make` gives from the present values of `inputs`, with the type and layout of `meta`."""
    for weight in (tensor._weight for tensor in inputs):
        if weight.value.depth >= MAX_DEFERRED_DEPTH:
            weight.replace(weight.copy())
    parts = [(tensor._weight.value, tensor._view) for tensor in inputs]
    reader, view = inputs[0]._weight.reader, View.of(meta)

    def build(loaded: DeviceTensors) -> torch.Tensor:
        made = make([part.over(value.build(loaded)) for value, part in parts])
        return (
            made
            if View.of(made) == view
            else torch.empty_like(meta, device=made.device).copy_(made)
        )

    depth = 1 + max(value.depth for value, _ in parts)
    is_stored = all(value.is_stored for value, _ in parts)
    return Offloaded.of_value(reader, Value(_objects(inputs), build, depth, is_stored), meta)


def _decompose(func: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Inference mode hands composite operations over whole. They choose their kernels by flags
    such as `requires_grad`, which only the offloaded tensor has, and may return views."""
    with torch.overrides.enable_reentrant_dispatch():
        return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


Handler = Callable[[Operator, Arguments, Keywords], Any]
_SPECIAL: dict[Operator, Handler] = {
    aten.t.default: _transpose,
    aten.clone.default: _defer,
    aten._to_copy.default: _defer,
    aten.cat.default: _defer,
    aten.stack.default: _defer,
    aten.record_stream.default: lambda *_: None,
}


@functools.cache
def _handler(func: Operator) -> Handler:
    if func in _SPECIAL:
        return _SPECIAL[func]
    if torch._C._dispatch_has_kernel(func.name()):
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
        if has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CUDA):
            return _decompose
    may_write = func._schema.is_mutable or func.overloadpacket in _UPDATES_STATISTICS
    return _view if func.is_view else _write if may_write else _read
