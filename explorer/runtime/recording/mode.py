"""The dispatch mode: it runs each operator unchanged, and keeps the recorder from disturbing the traced code."""

import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from explorer.runtime._torch.dispatch import ObservingMode, has_torch_function, no_torch_function
from explorer.runtime._torch.operators import ENTER_RANGE, ZERO_GRAD_RANGE
from explorer.runtime._torch.tensors import FakeTensor, counter_of
from explorer.runtime.core import distributed, randomness
from explorer.runtime.core.arguments import tensors_in
from explorer.runtime.core.operators import OPERATORS, Operator, describe
from explorer.runtime.core.source import origin_of
from explorer.runtime.recording.recorder import Recorder
from explorer.runtime.recording.records import OpRecord

_DEVICE = torch.ops.prim.device.default


class RecordingMode(ObservingMode):
    """Passes each operator to a recorder. An exception in the recorder goes into `faults`, never to the user's code."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder: Recorder | None = None  # None outside the steps that are recorded
        # Called before each operator, recorded or not, to follow the loop's steps. It may `attach` another recorder.
        self.watch: Callable[..., None] | None = None
        self.faults: list[tuple[int, str]] = []  # the moment and the message of each
        self.last_error: tuple[int, int] | None = None  # the last operator to raise, and its exception's id
        self._ops: list[OpRecord] = []
        self._lock = threading.RLock()  # each device's autograd thread records too
        self._no_torch_function = no_torch_function()
        self._is_busy = False  # true while the recorder works, so that operators which it calls are not recorded

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None, caller: Any = None) -> Any:
        if func is _DEVICE and type(args[0]) is FakeTensor and not args[0].fake_mode.in_kernel_invocation:
            return args[0].fake_device  # a shortcut, since autograd asks for it twice per operator
        operator, kwargs = OPERATORS.get(id(func)) or describe(func), kwargs or {}
        if self.watch is not None and not operator.ignored:
            self.watch(operator, args, kwargs, caller or sys._getframe().f_back)
        recorder = self.recorder
        tensors: list[Tensor] = []
        run, op = operator.run, None
        if recorder is not None and not (operator.ignored or recorder.operators.is_truncated):
            op = self.guarded(
                recorder.operators.before, operator, args, kwargs, tensors, caller or sys._getframe().f_back
            )
        elif func is ENTER_RANGE and recorder is not None and args[0].startswith(ZERO_GRAD_RANGE):
            self.guarded(recorder.memory.note_zero_grad, sys._getframe())
        if op is None or recorder is None:
            tensors = tensors_in((args, kwargs))
        elif recorder.clock and (device := self.guarded(randomness.device_of, kwargs, tensors)):
            run = recorder.clock.timed(op, run, device)
        counters = _counters_of_lists(operator, args, kwargs) if operator.uncounted else ()
        try:
            if types and op is not None and any(map(distributed.is_dtensor, tensors)):
                with distributed.Redistributions() as noted:  # DTensor's own collectives do not reach this mode
                    result = run(*args, **kwargs)
                self._ops[op].add_details().attributes += noted.attributes
            elif has_torch_function(tensors) and operator.arguments:
                # `__torch_function__` has already seen this call, or is not meant to because autograd issued it.
                with no_torch_function():
                    result = run(*args, **kwargs)
            else:
                result = run(*args, **kwargs)
        except BaseException as error:
            if op is not None:
                self.last_error = op, id(error)
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        for tensor, counter in counters:
            if counter_of(tensor) == counter:
                torch.autograd.graph.increment_version(tensor)
        if op is not None and recorder is not None:
            self.guarded(recorder.operators.after, op, args, kwargs, tensors, result)
        return result

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Run a part of the recorder, hidden from this mode and from `__torch_function__`.

        Gives the action's result, or None if it raised or the recorder was already at work.
        """
        with self._lock:
            if self._is_busy:
                return None
            try:
                self._is_busy = True
                with self._no_torch_function:
                    return action(*arguments)
            except Exception as fault:
                self._note_fault(fault)
                return None
            finally:
                self._is_busy = False

    def attempt(self, action: Callable[..., Any], *arguments: Any) -> None:
        """Inside `guarded`: run one action, and go on with the rest even if it raises."""
        try:
            action(*arguments)
        except Exception as fault:
            self._note_fault(fault)

    def attach(self, recorder: Recorder | None) -> None:
        """Send the operators to this recorder from now on. None stops the recording."""
        if self.recorder is not None:
            self.faults, self.last_error = [], None
        self.recorder, self._ops = recorder, recorder.ops if recorder else []

    def _note_fault(self, fault: Exception) -> None:
        if _is_from_a_signal_handler(fault):
            raise fault
        self.faults.append((len(self._ops), f"{type(fault).__name__}: {fault}"))


def _counters_of_lists(operator: Operator, args: Any, kwargs: dict[str, Any]) -> list[tuple[Tensor, int | None]]:
    """The tensors whose version counters torch fails to increase under a mode, each with its present counter."""
    bound = operator.bind(args, kwargs)
    return [(t, counter_of(t)) for name in operator.uncounted for t in bound[name] if not t.is_inference()]


def _is_from_a_signal_handler(error: Exception) -> bool:
    """Whether a signal handler interrupted the recorder and raised, as a timeout does.

    A handler is recognised by its arguments: Python passes it the frame that it has interrupted.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if origin_of(frame.f_code.co_filename) != "machinery":
            given = [part for value in frame.f_locals.values() for part in (value if type(value) is tuple else [value])]
            if any(part is frame.f_back for part in given):
                return True
    return False
