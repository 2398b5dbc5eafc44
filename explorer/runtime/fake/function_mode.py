"""A TorchFunctionMode for what never reaches the dispatcher, such as `.grad = ...`, `.data = ...` and printing."""

import functools
import sys
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils.data import get_worker_info

from explorer.graph.errors import ExplorerError
from explorer.graph.meta import MetaInfo
from explorer.runtime._torch import pytree
from explorer.runtime._torch.fake_tensors import copy_parameter_flag, is_real
from explorer.runtime._torch.functions import DATA_CHECKS, OVERRIDE_MODULES
from explorer.runtime._torch.symbols import NEEDS_DATA, UndecidedError, as_unknown, python_type
from explorer.runtime._torch.tensors import FakeTensor
from explorer.runtime.core.arguments import tensors_in
from explorer.runtime.fake.assertions import passing_answer
from explorer.runtime.fake.dispatcher import FakeDispatcher, unobserved

_Tensor: Any = torch.Tensor  # untyped, for the getters and setters of its properties
# The modules whose frames lie between the caller of a torch function and this mode: this package's, and torch's.
_RELAYING_MODULES = (f"{__name__.rpartition('.')[0]}.", *OVERRIDE_MODULES)
# These modules run for real. Their tensors only hold a data set's order, a seed or a lazy parameter's placeholder.
_BOOKKEEPING = frozenset({
    "torch.utils.data.sampler", "torch.utils.data.dataloader", "torch.utils.data.distributed", "torch.nn.parameter",
    "torch.random",
})  # fmt: skip


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _import_depth() -> int:
    """How many imports are under way on this thread."""
    return sum(frame.f_code.co_name == "_find_and_load" for frame in _callers())


def _module_name(frame: FrameType) -> object:
    return frame.f_globals.get("__name__")


def _caller() -> FrameType:
    """The frame that called the torch function."""
    return next(frame for frame in _callers() if not str(_module_name(frame)).startswith(_RELAYING_MODULES))


class FakeFunctionMode(TorchFunctionMode):
    """Replaces each real argument of a torch function with its fake tensor, before autograd sees it."""

    def __init__(self, dispatcher: FakeDispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher
        self._import_depth, self._worker = _import_depth(), get_worker_info()
        self._own_storages: set[Any] = set()  # the storages of the real tensors that were made under this mode
        self._overrides = {
            _Tensor.data.__get__: lambda tensor: tensor.data,  # the recorder recognises `.data` by this bytecode
            # `trunc_normal_` reads the values that it draws, unless it is told that there are none.
            _Tensor.is_meta.__get__: lambda tensor: tensor.is_meta or _module_name(_caller()) == "torch.nn.init",
            _Tensor.item: lambda tensor: as_unknown(tensor.item()),
            _Tensor.__bool__: _to_bool,
            _Tensor.__format__: lambda tensor, specification: "?" if specification else repr(tensor),
            **dict.fromkeys(DATA_CHECKS, lambda *operands: True),
            torch.tensor: functools.partial(_from_list, torch.tensor),
            torch.as_tensor: functools.partial(_from_list, torch.as_tensor),
            _Tensor.cuda: self._cuda,
            _Tensor.tolist: lambda tensor: tensor.tolist(),  # a fake tensor has a method of its own
            _Tensor.__deepcopy__: _deep_copy,
            _Tensor.numpy: _refuse_numpy,
            _Tensor.__array__: _refuse_numpy,
        }

    def placeholder(self, lazy: Any) -> Any:
        """A new uninitialised tensor to use in place of a lazy module's own."""
        with unobserved():
            copied = type(lazy)(requires_grad=lazy.requires_grad, device=lazy.device, dtype=lazy.dtype)
            self._own_storages.add(copied.untyped_storage())
        return copied

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # `torch.cond` compiles its branches, and this method with them
            return func(*args, **kwargs)
        if get_worker_info() is not self._worker:
            raise ExplorerError("A worker process cannot hand over tensors without data. Load with num_workers=0.")
        tensors = tensors_in((args, kwargs))
        if tensors and is_lazy(tensors[0]):
            return self._call_on_lazy(func, args, kwargs)
        if all(map(is_real, tensors)) and self._runs_for_real(tensors):
            with unobserved():
                result = func(*args, **kwargs)
                self._own_storages.update(t.untyped_storage() for t in tensors_in(result) if t.layout == torch.strided)
            return result
        if any(map(is_real, tensors)):
            args, kwargs = pytree.tree_map_only(is_real, self.dispatcher.to_fake, (args, kwargs))
        if func is _Tensor.to:
            args = tuple(map(self._with_available_device, args))
        if "device" in kwargs:
            kwargs = kwargs | {"device": self._with_available_device(kwargs["device"])}
        return self.call(self._overrides.get(func, func) if isinstance(func, Hashable) else func, args, kwargs)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a torch function on fake tensors."""
        return func(*args, **kwargs)

    def _with_available_device(self, argument: Any) -> Any:
        """torch selects a device before it runs an operator there, which fails if the machine lacks it."""
        is_device = isinstance(argument, str | torch.device)
        return self.dispatcher.available_device(torch.device(argument)) if is_device else argument

    def _cuda(self, tensor: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        if device is None or isinstance(device, int):
            device = "cuda" if device is None else f"cuda:{device}"
        memory_format = kwargs.get("memory_format", torch.preserve_format)
        return tensor.to(self._with_available_device(device), memory_format=memory_format)

    def _runs_for_real(self, tensors: list[Any]) -> bool:
        """Whether a call should run for real. Imports do, since a module's globals outlive the sandbox."""
        if _import_depth() > self._import_depth:
            return True
        caller = _caller()
        is_bookkeeping = _module_name(caller) in _BOOKKEEPING and caller.f_code.co_name != "materialize"
        return is_bookkeeping and self._owns(tensors)

    def _owns(self, tensors: list[Any]) -> bool:
        with unobserved():
            return all(
                tensor.layout == torch.strided and tensor.untyped_storage() in self._own_storages for tensor in tensors
            )

    def _call_on_lazy(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A lazy module sets `.data` once it knows the shape, and its placeholder then becomes a fake tensor."""
        lazy = args[0]
        if func == _Tensor.data.__get__:
            with unobserved():
                return lazy.data
        if func != _Tensor.data.__set__:
            return func(*args, **kwargs)
        if not self._owns([lazy]):
            raise ExplorerError(
                "Stopped before giving a real lazy module its weights. No variable of the code leads to it, so it "
                "could not be given a stand-in. Put it in a variable or pass it as an argument."
            )
        with unobserved():
            if is_real(args[1]) and not args[1].numel():  # `Module.to`, before there is a shape
                return func(*args)
            fake: Any = self.dispatcher.make(MetaInfo.from_tensor(args[1])).requires_grad_(lazy.requires_grad)
            copy_parameter_flag(lazy, fake)
            fake.cls_to_become = FakeTensor
            return torch.utils.swap_tensors(lazy, fake)


@functools.wraps(_Tensor.__bool__)  # error messages show this name
def _to_bool(tensor: Any) -> bool:
    try:
        return bool(tensor)
    except UndecidedError:
        if (answer := passing_answer(_caller())) is None:
            raise
        return answer


def _deep_copy(tensor: Any, memo: dict[int, Any]) -> Any:
    """`Tensor.__deepcopy__` for fake tensors. torch's own method would copy the fake mode too."""
    if not isinstance(tensor, FakeTensor) or not tensor.is_leaf:
        return tensor.__deepcopy__(memo)
    copied: Any = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    copy_parameter_flag(tensor, copied)
    return copied


def _from_list(build: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor` or `as_tensor` for a list that may hold fake tensors, whose data torch would try to read."""
    leaves, structure = pytree.tree_flatten(data if isinstance(data, list | tuple) else [])
    unknown = _Tensor, torch.SymFloat, torch.SymInt
    if not any(isinstance(leaf, unknown) for leaf in leaves):
        return build(data, *args, **kwargs)
    with unobserved():
        zeros = [_zeros_for(leaf) if isinstance(leaf, unknown) else leaf for leaf in leaves]
    like = build(pytree.tree_unflatten(zeros, structure), *args, **kwargs)
    return torch.empty_like(like, requires_grad=like.requires_grad)


def _zeros_for(leaf: Any) -> Any:
    if isinstance(leaf, _Tensor):  # torch allows only one-element tensors in such a list
        return torch.zeros((), dtype=leaf.dtype, device="cpu").expand(leaf.shape)
    return python_type(leaf)(0)


def _refuse_numpy(*args: Any, **kwargs: Any) -> None:
    raise ExplorerError(f"Converting to NumPy {NEEDS_DATA}")
