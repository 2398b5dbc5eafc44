"""Works out what a new frame runs: a module, an optimizer, an autograd.Function, a checkpoint or a backward pass."""

import functools
import inspect
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch

from explorer.runtime._torch.frames import ENGINE_ROOTS
from explorer.runtime._torch.modules import dropout_rate, module_vars
from explorer.runtime.core.arguments import tensors_in
from explorer.runtime.core.scope import variables_of
from explorer.runtime.recording.functions import apply_frame, function_call_in, last_sequence_nr
from explorer.runtime.recording.inputs import InputTracker
from explorer.runtime.recording.names import NameIndex
from explorer.runtime.recording.optimizers import OptimizerTracker
from explorer.runtime.recording.records import (
    FrameRecord,
    FunctionCall,
    OwnerRecord,
    enclosing_frames,
    module_around,
)
from explorer.runtime.recording.states import StateTracker

_ENTRY_POINTS = ("forward", "step", "zero_grad")  # torch's other methods, such as `Module.to`, get no box


class OwnerTracker:
    """Fills in each new `FrameRecord` from its frame's variables. An owner is a module or an optimizer."""

    def __init__(
        self,
        names: NameIndex,
        states: StateTracker,
        inputs: InputTracker,
        function_calls: dict[int, FunctionCall],
        optimizers: OptimizerTracker,
    ) -> None:
        self._names, self._states, self._inputs, self._function_calls = names, states, inputs, function_calls
        self._optimizers = optimizers
        # The latest `Function.apply` that each frame has called.
        self._last_apply: dict[FrameRecord | None, FrameRecord] = {}

    def identify(self, record: FrameRecord, frame: FrameType) -> None:
        """Fill in the record of a method's frame, or of one of torch's frames that has a kind."""
        code = record.code
        match code.kind:
            case "module":
                self._note_owner(record, frame)
            case "function" if code.function is not None:
                if call := function_call_in(code.function, code.code, variables_of(frame)):
                    self._note_function(record, *call)
            case "checkpoint":
                self._note_checkpoint(record, variables_of(frame))
            case "backward":
                inputs = variables_of(frame).get("inputs")
                is_whole = inputs is None or (type(inputs) is tuple and not inputs)
                record.action = "backward" if is_whole else "partial_backward"
                self._optimizers.note_backward(frame)
            case "engine":
                record.roots = self._inputs.ids_in(variables_of(frame).get(ENGINE_ROOTS), record)
            case "conversion":
                self._states.note_conversion()
            case _:
                self._note_method(record, frame)

    def frame_after_forward(self, record: FrameRecord, instruction: int, returned: torch.Tensor | None) -> FrameRecord:
        """The frame for an operator that `Function.apply` may have issued itself, once `forward` had returned.

        `apply` detaches the tensors that it saves. If `forward` has `returned` one of its inputs unchanged, `apply`
        also makes a view of that input. If `forward` ran no operator, this view is the first sign of the call, and
        the Function's class stays unknown until its autograd node is seen.
        """
        applying = self._last_apply.get(record)
        if applying is not None and applying.called_at == instruction:
            assert applying.function_call is not None
            if returned is None or applying.function_call.sequence_nr == last_sequence_nr():
                return applying
        if returned is None or not returned.requires_grad or _function_calls_around(record):
            return record
        applying = apply_frame(record.code, record, instruction)
        self._note_function(applying, torch.autograd.Function, [returned], last_sequence_nr())
        return applying

    def _note_method(self, record: FrameRecord, frame: FrameType) -> None:
        code, parent, name = record.code, record.parent, record.code.code.co_name
        if name == "forward" and parent is not None and parent.code.kind == "module":
            record.module = parent.module
            return
        if name == "__init__" or not code.has_self or (code.origin == "torch" and name not in _ENTRY_POINTS):
            return
        # A `__call__` that only hands on to torch's would make one call of the module look like two.
        if not (name == "__call__" and code.is_wrapper):
            self._note_owner(record, frame)

    def _note_owner(self, record: FrameRecord, frame: FrameType) -> None:
        """Note the frame's `self`, if that is a module or an optimizer."""
        variables = variables_of(frame)
        live = variables.get("self")
        owner = self._names.known(live) or self._name_owner(live, record, frame)
        if owner is None:
            return
        is_zero_grad = record.code.code.co_name == "zero_grad"
        if owner.children is None:
            record.optimizer, record.closure = owner, _code_of(variables.get("closure"))
            owner.ran = owner.ran or not is_zero_grad
        elif not is_zero_grad:
            record.module = owner
            self._states.note_call(owner, record.parent)
            owner.ran = True
            record.training = training = module_vars(live).get("training")
            if owner.training_when_called is None:
                owner.training_when_called, owner.dropout = training, dropout_rate(live)

    def _name_owner(self, live: object, record: FrameRecord, frame: FrameType) -> OwnerRecord | None:
        """Search for the name of a module or optimizer that has none yet. None for any other object."""
        if not issubclass(type(live), (torch.nn.Module, torch.optim.Optimizer)):
            return None
        callers = (each.code.code.co_name for each in enclosing_frames(record))
        if record.code.kind != "module" and "__init__" in callers:  # still being built, so it has no name yet
            return None
        return self._names.owner(live, frame, module_around(record.parent))

    def _note_function(self, record: FrameRecord, function: type, arguments: list[Any], sequence_nr: int) -> None:
        if (function, sequence_nr) in _function_calls_around(record.parent):
            return  # this call has a record already: its `forward` is decorated, or calls `super().forward`
        call = FunctionCall(function, self._ids(arguments, record), sequence_nr)
        record.function_call = self._function_calls[sequence_nr] = call
        self._last_apply[record.parent] = record

    def _note_checkpoint(self, record: FrameRecord, variables: dict[str, Any]) -> None:
        if variables.get("use_reentrant") is False and torch.is_grad_enabled():  # a reentrant one is a Function
            inputs = self._ids(variables.get("args", ()), record)
            saves = [(f"args[{index}]", value) for index, value in enumerate(inputs) if value is not None]
            record.function_call = FunctionCall(None, inputs, last_sequence_nr(), saves=saves)

    def _ids(self, arguments: Iterable[Any], record: FrameRecord) -> list[int | None]:
        """The id of each argument that is a tensor."""
        return [self._inputs.ids_in(each, record)[0] if tensors_in(each, 0) else None for each in arguments]


def _code_of(function: Any) -> CodeType | None:
    """The first Python code that runs when `function` is called."""
    while type(function) in (functools.partial, MethodType):
        function = function.func if type(function) is functools.partial else function.__func__
    if type(function) is not FunctionType:
        function = inspect.getattr_static(type(function), "__call__", None)
    return function.__code__ if type(function) is FunctionType else None


def _function_calls_around(record: FrameRecord | None) -> list[tuple[type, int]]:
    calls = (frame.function_call for frame in enclosing_frames(record) if frame.code.kind == "function")
    return [(call.function, call.sequence_nr) for call in calls if call is not None]
