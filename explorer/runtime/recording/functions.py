"""Recognises an `autograd.Function` by the frame of its `forward`, since in recent torch `apply` has no frame."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple, cast

import torch
from msgspec.structs import replace
from torch.autograd import Function

from explorer.runtime._torch.autograd import function_of_node, is_forward_ad_enabled, next_sequence_nr, sequence_nr_of
from explorer.runtime.recording.records import CodeRecord, FrameRecord


def function_of(code: CodeType) -> type | None:
    """A Function whose `forward` is this code or is wrapped by it. Call this while the code runs."""
    # `Function.apply` turns forward-mode gradients off, and otherwise only inference mode does.
    is_inside_apply = not (is_forward_ad_enabled() or torch.is_inference_mode_enabled())
    is_static_forward = code.co_name == "forward" and code.co_varnames[:1] != ("self",)
    if not (is_inside_apply or is_static_forward):
        return None  # the search is too slow to make for all code
    for function in _subclasses(Function):
        innermost = inspect.unwrap(function.forward)
        # A wrapper may serve other functions too, and only a `ctx` among its arguments can tell them apart.
        entries = (function.forward, innermost) if _takes_ctx(function) else (innermost,)
        if any(getattr(entry, "__code__", None) is code for entry in entries):
            return cast(type, function)
    return None


class Application(NamedTuple):
    """One call of `Function.apply`."""

    function: type
    arguments: list[Any]  # without `ctx`
    sequence_nr: int  # of its autograd node


def function_call_in(function: type, code: CodeType, variables: dict[str, Any]) -> Application | None:
    """The call that is running `code` with these variables. `function` is what `function_of(code)` has found."""
    arguments: list[Any] = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if (rest := inspect.getargs(code).varargs) and type(variables.get(rest)) in (tuple, list):
        arguments += variables[rest]
    if not _takes_ctx(function):  # such a `forward` may also be called as a plain function, without `apply`
        return None if is_forward_ad_enabled() else Application(function, arguments, last_sequence_nr())
    if arguments and issubclass(type(ctx := arguments[0]), torch.autograd.function.BackwardCFunction):
        return Application(function_of_node(ctx), arguments[1:], sequence_nr_of(ctx))
    return None


def apply_frame(code: CodeRecord, parent: FrameRecord, called_at: int) -> FrameRecord:
    """A record for the `Function.apply` that `parent` calls. `apply` has no code, so a copy of `code` stands in."""
    return FrameRecord(
        replace(code, kind="function", origin="torch", has_self=False, is_wrapper=True), parent, called_at
    )


def last_sequence_nr() -> int:
    """The number of the autograd node that this thread made last."""
    return next_sequence_nr() - 1


def _takes_ctx(function: Any) -> bool:
    return function.setup_context is Function.setup_context


def _subclasses(cls: type[Any]) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
