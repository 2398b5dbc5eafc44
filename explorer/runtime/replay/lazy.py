"""A tensor that is made when it is first needed."""

import operator
import threading
from collections.abc import Callable
from typing import Any

import torch

from explorer.graph.errors import ExplorerError, ExplorerTypeError
from explorer.runtime._torch.pytree import tree_map_only

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
_FORWARDED = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "getitem", "contains")
_CONVERSIONS = ("len", "iter", "bool", "int", "float", "complex", "index")


class LazyTensor:
    """Stands for the tensor that `create()` returns, and calls it at most once, on first use.

    Call it to get the tensor. torch functions, operators and `numpy.asarray` take it in a tensor's place, except as
    a target to write to.

    >>> import explorer
    >>> ones = explorer.LazyTensor(lambda: torch.ones(2))
    >>> ones
    LazyTensor(not computed)
    >>> torch.cat([ones, ones + 1])
    tensor([1., 1., 2., 2.])
    >>> ones
    LazyTensor(float32[2])
    """

    def __init__(self, create: Callable[[], torch.Tensor]) -> None:
        if not callable(create):
            raise ExplorerTypeError(
                f"LazyTensor takes a function that returns a tensor, not a {type(create).__name__}."
            )
        self._create: Callable[[], torch.Tensor] | None = create
        self._tensor: torch.Tensor | None = None
        self._lock = threading.RLock()
        self._creating = False

    def get(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The tensor. If `dtype` is given, it must be the tensor's."""
        with self._lock:
            if self._create is not None:
                self._tensor, self._create = self._run(self._create), None
        assert self._tensor is not None
        if dtype is not None and self._tensor.dtype != dtype:
            raise ExplorerTypeError(f"The tensor is {self._tensor.dtype}, not {dtype}. Convert it with `.to(dtype)`.")
        return self._tensor

    def _run(self, create: Callable[[], Any]) -> torch.Tensor:
        if self._creating:
            raise ExplorerError("A LazyTensor's function asked for that same LazyTensor.")
        self._creating = True
        try:
            made = create()
            made = made.get() if isinstance(made, LazyTensor) else made
        finally:
            self._creating = False
        if not isinstance(made, torch.Tensor):
            raise ExplorerTypeError(f"A LazyTensor's function returned a {type(made).__name__}, not a tensor.")
        return made

    def __call__(self) -> torch.Tensor:
        return self.get()

    def __setitem__(self, index: object, value: object) -> None:
        _refuse_write()

    def __repr__(self) -> str:
        if self._tensor is None:
            return "LazyTensor(not computed)"
        sizes = "nested" if self._tensor.is_nested else ", ".join(map(str, self._tensor.shape))
        return f"LazyTensor({str(self._tensor.dtype).removeprefix('torch.')}[{sizes}])"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self.get().numpy(force=True)
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):  # a notebook's probing must not compute it
            raise AttributeError(f"'LazyTensor' object has no attribute {name!r}")
        if name.endswith("_"):
            _refuse_write()
        return getattr(self.get(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        in_place = (name.endswith("_") and not name.endswith("__")) or name == "__setitem__" or kwargs.get("inplace")
        targets = [kwargs.get("out"), (args[0] if args else next(iter(kwargs.values()), None)) if in_place else None]
        tree_map_only(cls, _refuse_write, targets)
        args, kwargs = tree_map_only(cls, cls.get, (args, kwargs))
        return func(*args, **kwargs)


def _refuse_write(*_: object) -> None:
    raise ExplorerTypeError("A LazyTensor cannot be written to. Write to a copy: `lazy().clone()`.")


def _add_operators() -> None:
    def forwarding(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
        def method(*operands: Any) -> Any:
            tensors = [operand.get() if isinstance(operand, LazyTensor) else operand for operand in operands]
            return function(*(reversed(tensors) if reflected else tensors))

        return method

    for name in (*_BINARY, *_FORWARDED):
        setattr(LazyTensor, f"__{name}__", forwarding(getattr(operator, f"__{name}__")))
    for name in _BINARY:
        setattr(LazyTensor, f"__r{name}__", forwarding(getattr(operator, f"__{name}__"), reflected=True))
        setattr(LazyTensor, f"__i{name}__", _refuse_write)
    for name in _CONVERSIONS:
        setattr(LazyTensor, f"__{name}__", forwarding(getattr(torch.Tensor, f"__{name}__")))


_add_operators()
