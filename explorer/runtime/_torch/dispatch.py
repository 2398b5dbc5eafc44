"""Dispatch modes, their stack, and the guards that hide our own work from modes and subclasses."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _python_dispatch

_FLAGS = ("_is_in_torch_dispatch_mode", "_is_in_non_infra_torch_dispatch_mode")

no_torch_function = torch._C.DisableTorchFunction
no_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
no_torch_dispatch = torch._C._DisableTorchDispatch  # for modes and subclasses alike, so only for plain tensors
no_autocast = torch._C._DisableAutocast
has_torch_function: Callable[[Any], bool] = torch._C._has_torch_function
mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
mode_stack: Callable[[], list[Any]] = _python_dispatch._get_current_dispatch_mode_stack  # outermost first
function_mode_stack: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack


class ObservingMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that changes no result, and that the compiler can ignore."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's guard would double the cost, and compiled code runs eagerly under our modes

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise a function that is compiled meanwhile stays de-optimised for good


def no_modes() -> contextlib.AbstractContextManager[object]:
    """Hides our own operators from the user's modes, which may count them, cache them or build a graph from them."""
    return _python_dispatch._disable_current_modes() if mode_count() else contextlib.nullcontext()


def torch_function_restorer() -> Callable[[], object]:
    """A function that restores whether `__torch_function__` is enabled. On older torch it does nothing.

    From Python 3.14, an interrupt can land after `with no_torch_function()` is entered and before its exit is assured.
    """
    names = vars(torch._C)
    if "_set_torch_function_state" not in names:
        return lambda: None
    return functools.partial(names["_set_torch_function_state"], names["_get_torch_function_state"]())


def is_active(mode: object) -> bool:
    """Whether a mode sees this thread's operators now. Inside an operator it does not."""
    top = mode_count() - 1
    return top >= 0 and (torch._C._get_dispatch_stack_at(top) is mode or mode in mode_stack())


def mode_flags() -> dict[str, bool]:
    """The globals in which torch notes that some mode is on."""
    return {name: getattr(_python_dispatch, name) for name in _FLAGS}


def insert_mode(mode: ObservingMode, depth: int) -> None:
    """Enter a mode under all but the outermost `depth` modes, so that those above it still leave in order."""
    above = mode_stack()[depth:]
    for _ in above:
        _python_dispatch._pop_mode()
    try:
        mode.__enter__()  # type: ignore[no-untyped-call]
    finally:
        for other in above:
            _python_dispatch._push_mode(other)


def remove_mode(mode: ObservingMode, flags: dict[str, bool]) -> None:
    """Take a mode off the stack, if it is there, and put back the `mode_flags` from before it."""
    stack = mode_stack()
    if mode in stack:
        above = stack[stack.index(mode) + 1 :]
        for _ in (mode, *above):
            _python_dispatch._pop_mode()
        for other in above:
            _python_dispatch._push_mode(other)
    vars(_python_dispatch).update(flags)


def call_without_mode(mode: ObservingMode, action: Callable[..., object], *arguments: Any) -> None:
    """Call `action` with a mode off the stack, if it is the only one there.

    If an interrupt lands at the start of a `no_modes` block, torch puts the mode back later, after it has been removed.
    """
    is_alone = mode_count() == 1 and is_active(mode)
    try:
        if is_alone:
            _python_dispatch._pop_mode()
        action(*arguments)
    finally:
        if is_alone and not mode_count():
            _python_dispatch._push_mode(mode)


def remove_function_mode(mode: object) -> None:
    """Take a TorchFunctionMode off its stack, if it is there."""
    stack = function_mode_stack()
    if mode in stack:
        above = stack[stack.index(mode) + 1 :]
        for _ in (mode, *above):
            torch._C._pop_torch_function_stack()
        for other in above:
            torch._C._push_on_torch_function_stack(other)


def is_below_view_tracking() -> bool:
    """Whether the running view operator came through autograd's view kernel, as the user's `.detach()` does."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView)
