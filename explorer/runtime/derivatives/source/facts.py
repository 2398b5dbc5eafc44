"""What the interpreter assumes about torch's functions, and how it gets the syntax tree of a Python function."""

import ast
import dis
import functools
import inspect
from types import CodeType, FunctionType
from typing import Any, cast

import torch

from explorer.runtime._torch.operators import OpOverloadPacket, is_dispatched, schema_of
from explorer.runtime.derivatives.rules import has_own_gradient
from explorer.runtime.derivatives.source.values import UnsupportedSource

METADATA_NAMES = frozenset(
    "shape dtype device ndim layout requires_grad is_cuda is_cpu is_sparse itemsize nbytes "  # noqa: SIM905
    "size dim ndimension numel nelement stride storage_offset element_size get_device is_contiguous "
    "is_floating_point is_complex is_tensor len isinstance".split()
)
# The position of the operand, counting a method's receiver, of which only the shape, dtype or device is used.
TEMPLATE_OPERANDS = dict.fromkeys(["view_as", "reshape_as", "expand_as", "type_as"], 1) | {
    name: 0 for fill in ("empty", "zeros", "ones", "full", "rand", "randn") for name in (f"{fill}_like", f"new_{fill}")
}
# Composites known to return new memory. A schema does not tell: `dropout` and `einsum` may return their argument.
_COPYING = frozenset(
    "item tolist matmul linear softmax log_softmax layer_norm conv1d conv2d conv3d square clip outer "  # noqa: SIM905
    "absolute multiply divide subtract concat".split()
)


def in_torch(function: Any) -> bool:
    """Whether this is one of torch's own functions."""
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"
    return inspect.isbuiltin(function) and str(function.__module__).partition(".")[0] == "torch"


@functools.cache
def makes_new_memory(name: str) -> bool:
    """Whether the result of torch's function or tensor method `name` never shares memory with an argument."""
    packet = getattr(torch.ops.aten, name, None)
    if name in _COPYING or not isinstance(packet, OpOverloadPacket) or "unsafe" in name:
        return name in _COPYING
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    overloads = [op for op in overloads if not any(argument.is_out for argument in schema_of(op).arguments)]
    results = [result for op in overloads if is_dispatched(op) for result in schema_of(op).returns]
    return any(map(has_own_gradient, overloads)) and not any(result.alias_info for result in results)


def undecorated(function: Any) -> FunctionType:
    """`function` without torch's decorators (`custom_fwd`, `once_differentiable`), which keep no tensor."""
    while in_torch(function) and isinstance(getattr(function, "__wrapped__", None), FunctionType):
        function = function.__wrapped__
    if not isinstance(function, FunctionType):
        raise UnsupportedSource("it is not written in Python")
    return function


def definition_of(code: CodeType) -> ast.FunctionDef:
    """The syntax tree of the `def` that `code` was compiled from."""
    try:
        source = inspect.getsource(code)
    except (OSError, TypeError, SyntaxError):
        raise UnsupportedSource(f"the source of `{code.co_name}` is not available") from None
    # Nesting it in a function gives it its free variables, and makes any indentation legal.
    body = source if source[:1].isspace() else "".join(f" {line}" for line in source.splitlines(keepends=True))
    try:
        tree = ast.parse(f"def outer({', '.join(code.co_freevars)}):\n{body}")
        outer = cast(ast.FunctionDef, tree.body[0])
        definition = outer.body[0]
        if code.co_name not in code.co_freevars:  # a recursive function finds itself among the globals
            outer.body.insert(0, ast.copy_location(ast.Global([code.co_name]), definition))
        compiled = compile(tree, "<source>", "exec", dont_inherit=True)
    except SyntaxError:
        raise UnsupportedSource(f"the source of `{code.co_name}` cannot be read alone") from None
    recompiled = [inner for around in _inner_code(compiled) for inner in _inner_code(around)]
    if not isinstance(definition, ast.FunctionDef):
        raise UnsupportedSource("it uses a lambda")
    if _identifiers(code) not in map(_identifiers, recompiled):
        raise UnsupportedSource(f"the source of `{code.co_name}` is not what is running")
    return definition


def _inner_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _identifiers(code: CodeType) -> list[object]:
    """The names and integers that code uses, in order. Bytecode cannot be compared: it depends on the whole file."""
    named = {*dis.hasname, *dis.haslocal, *dis.hasfree}
    return [
        item.argval
        for item in dis.get_instructions(code)
        if item.opcode in named or (item.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(item.argval) is int)
    ]
