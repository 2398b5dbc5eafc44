"""Calls that wait for a device without running an operator. `wall.py` sees them; `assembly/waits.py` has the rest."""

from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from explorer.graph.model import WaitCause
from explorer.runtime._torch.dispatch import no_torch_function
from explorer.runtime.core.source import origin_of
from explorer.runtime.recording.records import TimePlace

_SYNCHRONISING = (
    torch.cuda.synchronize,
    torch.accelerator.synchronize,
    torch.cuda.Event.synchronize,
    torch.cuda.Stream.synchronize,
)
_PRINT = torch.Tensor.__repr__.__code__  # printing turns dispatch modes off
# The Python functions that wait, by the id of their code.
CAUSES_BY_CODE: dict[int, WaitCause] = {id(each.__code__): "synchronize" for each in _SYNCHRONISING}
CAUSES_BY_CODE[id(_PRINT)] = "print"
COPYING_METHODS = frozenset({"tolist", "cpu", "numpy", "to"})
_WAITING_NAMES = frozenset({"tolist", "cpu", "numpy", "synchronize"})


def cause_of_method(method: Any, caller: FrameType) -> WaitCause | None:
    """A wait if one of `COPYING_METHODS` is called on a CPU tensor. On a device, the copy shows as an operator."""
    tensor = method.__self__
    may_go_to_host = method.__name__ != "to" or "cpu" in caller.f_code.co_consts
    if not (issubclass(type(tensor), torch.Tensor) and may_go_to_host):
        return None
    with no_torch_function():
        return "copy" if tensor.is_cpu else None


def prints_device_tensor(frame: FrameType) -> bool:
    """Whether a frame prints a device's tensor."""
    with no_torch_function():
        return frame.f_code is _PRINT and not frame.f_locals["self"].is_cpu


def counts_as_wait(frame: FrameType | None, place: TimePlace) -> bool:
    """False in a DataLoader, which works on the host, and inside the printing of a tensor, which counts once."""
    while frame is not None and origin_of(frame.f_code.co_filename) == "torch":
        if frame.f_code is _PRINT:
            return False
        frame = frame.f_back
    return place.activity in ("python", "iterator")


def callers(frame: FrameType | None) -> tuple[tuple[CodeType, int] | None, tuple[CodeType, int] | None]:
    """The code and instruction of the innermost frame outside torch, and of the innermost frame of the user's code."""
    outside = None
    while frame is not None:
        origin = origin_of(frame.f_code.co_filename)
        if origin in ("user", "library"):
            outside = outside or (frame.f_code, frame.f_lasti)
            if origin == "user":
                return outside, (frame.f_code, frame.f_lasti)
        frame = frame.f_back
    return outside, None


def may_wait_later(frame: FrameType | None, last: FrameType | None) -> bool:
    """Whether one of `_WAITING_NAMES` is in `frame`, its callers up to `last`, or a global function that they name."""
    while frame is not None:
        named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
        codes = [frame.f_code, *(each.__code__ for each in named if type(each) is FunctionType)]
        if any(map(_mentions_wait, codes)):
            return True
        frame = None if frame is last else frame.f_back
    return False


def _mentions_wait(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if type(each) is CodeType and each.co_name.startswith("<"))
    return not _WAITING_NAMES.isdisjoint(code.co_names) or any(map(_mentions_wait, inner))
