"""`MetaInfo`: a tensor without its data."""

import ast
import functools
import keyword
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from explorer.graph.errors import ExplorerTypeError, ExplorerValueError
from explorer.graph.model import Dim, Shape, Value

EXAMPLE_SIZE = 8  # of a named dimension; torch.export would take 0 and 1 for constants
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_FUNCTIONS = {"min": torch.sym_min, "max": torch.sym_max}


@dataclass(frozen=True, slots=True, init=False, repr=False)
class MetaInfo:
    """A tensor's shape, dtype and device, and whether gradients stop at it.

    A dimension is a number, a name, an expression of names such as `2*batch`, or None for unknown.

    >>> import explorer, torch
    >>> explorer.MetaInfo(("batch", 128))
    float32[batch, 128]
    >>> explorer.MetaInfo.from_tensor(torch.ones(8, 128, requires_grad=True))
    float32[8, 128] grad
    """

    shape: Shape
    dtype: torch.dtype
    stop_gradient: bool
    device: str

    def __init__(
        self,
        shape: Iterable[Dim],
        dtype: torch.dtype = torch.float32,
        stop_gradient: bool = True,
        device: str | torch.device = "cpu",
    ) -> None:
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise ExplorerTypeError(f"shape must be a sequence, such as (8, 128) or ('batch',), not {shape!r}.")
        if not isinstance(dtype, torch.dtype):
            raise ExplorerTypeError(f"dtype must be a torch.dtype, such as torch.float32, not {dtype!r}.")
        if stop_gradient not in (True, False):
            raise ExplorerTypeError(f"stop_gradient must be True or False, not {stop_gradient!r}.")
        if not (stop_gradient or dtype.is_floating_point or dtype.is_complex):
            raise ExplorerValueError(f"A {dtype} tensor cannot have a gradient. Pass stop_gradient=True.")
        try:
            device = str(torch.device(device))
        except (RuntimeError, TypeError):
            raise ExplorerValueError(f"device must be such as 'cpu' or 'cuda:0', not {device!r}.") from None
        fields = tuple(map(_checked_dim, shape)), dtype, bool(stop_gradient), device
        for name, field in zip(("shape", "dtype", "stop_gradient", "device"), fields, strict=True):
            object.__setattr__(self, name, field)

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> "MetaInfo":
        """What a tensor is, apart from its data. A ragged dimension is None."""
        if not isinstance(tensor, torch.Tensor):
            raise ExplorerTypeError(f"from_tensor takes a tensor, not a {type(tensor).__name__}.")
        if is_lazy(tensor):
            raise ExplorerValueError("A lazy module's tensor has no shape yet. Run the module once.")
        ragged = tensor.is_nested and tensor.layout == torch.strided
        sizes = (tensor.size(0), *[None] * (tensor.dim() - 1)) if ragged else tensor.shape
        shape = [size if isinstance(size, int) else None for size in sizes]
        return cls(shape, tensor.dtype, not tensor.requires_grad, tensor.device)

    def to_input_spec(self, sizes: Mapping[str, int] | None = None) -> tuple[torch.Tensor, dict[int, Any]]:
        """An example tensor of zeros and its dynamic dimensions, as `torch.export.export` takes them.

        In the example a name has its size in `sizes`, or 8.

        >>> example, dynamic = MetaInfo(("batch", 4), torch.float32, True).to_input_spec()
        >>> program = torch.export.export(torch.nn.Linear(4, 2), (example,), dynamic_shapes=(dynamic,))
        >>> program.module()(torch.ones(5, 4)).shape
        torch.Size([5, 2])
        """
        given, named = sizes or {}, functools.cache(torch.export.Dim)
        shape, dynamic = [], {}
        for axis, dim in enumerate(self.shape):
            shape.append(EXAMPLE_SIZE if dim is None else evaluate(dim, lambda name: given.get(name, EXAMPLE_SIZE)))
            if not isinstance(dim, int):
                try:
                    dynamic[axis] = torch.export.Dim.DYNAMIC if dim is None else evaluate(dim, named)
                except (NotImplementedError, TypeError, AssertionError):  # export can only say `a*name + b`
                    dynamic[axis] = torch.export.Dim.DYNAMIC
        return torch.zeros(shape, dtype=self.dtype, device=self.device, requires_grad=not self.stop_gradient), dynamic

    def __repr__(self) -> str:
        return meta_text(Value(self.shape, str(self.dtype).removeprefix("torch."), self.stop_gradient, self.device))


def _checked_dim(dim: Any) -> Dim:
    if dim is None:
        return None
    if isinstance(dim, str):
        if not _is_expression(dim):
            raise ExplorerValueError(f"A dimension must be a name or an expression such as '2*batch', not {dim!r}.")
        return dim
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise ExplorerTypeError(f"A dimension must be a whole number, a name or None, not {dim!r}.")
    if dim < 0:
        raise ExplorerValueError(f"A dimension cannot be {dim}. For one that varies, give a name such as 'batch'.")
    return operator.index(dim)


@functools.lru_cache(maxsize=1024)
def _is_expression(text: str) -> bool:
    names: list[str] = []

    def size(name: str) -> float:
        names.append(name)
        return 1000.0 + len(names)  # a huge power of a float overflows; that of an int would use up the memory

    try:
        evaluate(text, size)
    except (SyntaxError, ValueError, ArithmeticError):
        return False
    return bool(names)


def evaluate(dim: int | str, size_of: Callable[[str], Any]) -> Any:
    """A dimension's size, given that of each name in it.

    >>> evaluate("(width - 1)//2 + 1", {"width": 9}.get)
    5
    """

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return size_of(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -visit(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](visit(left), visit(right))
            case ast.Call(ast.Name(name), [_, _, *_] as operands, []) if name in _FUNCTIONS:
                return functools.reduce(_FUNCTIONS[name], map(visit, operands))
        raise ValueError(dim)

    if isinstance(dim, int):
        return dim
    return size_of(dim) if keyword.iskeyword(dim) else visit(ast.parse(dim, mode="eval").body)  # `in` can name a size


@functools.lru_cache(maxsize=4096)
def shape_text(shape: Shape | None) -> str:
    """A shape, with `?` for what is unknown.

    >>> shape_text((8, "seq", None)), shape_text(None)
    ('[8, seq, ?]', '[…]')
    """
    return "[…]" if shape is None else "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"


def meta_text(value: Value) -> str:
    """`float32[8, 128] grad`, or the type of what is not a tensor."""
    if value.shape is None and value.dtype is None:
        return value.type or "unknown"
    parts = (
        (value.dtype or "") + shape_text(value.shape),
        value.stop_gradient is False and "grad",
        value.device != "cpu" and value.device,
        value.layout != "strided" and value.layout,
        value.type != "Tensor" and value.type,
        value.placement,
    )
    return " ".join(part for part in parts if part)
