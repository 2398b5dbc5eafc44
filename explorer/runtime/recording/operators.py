"""Notes each operator: its inputs before it runs, and its outputs afterwards. This is the hot path."""

import dis
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from explorer.graph.model import GradMode
from explorer.runtime._torch.autograd import (
    ACCUMULATE,
    current_node,
    describe_node,
    is_forward_ad_enabled,
    next_sequence_nr,
)
from explorer.runtime._torch.dispatch import is_below_view_tracking
from explorer.runtime._torch.tensors import FakeTensor, counter_of
from explorer.runtime.core import distributed, randomness
from explorer.runtime.core.arguments import PLAIN_TENSORS, flatten_args, tensors_in
from explorer.runtime.core.operators import Operator
from explorer.runtime.core.sizes import nbytes
from explorer.runtime.core.tensors import TensorRecord, TensorTracker, storage_of
from explorer.runtime.recording.autograd import AutogradTracker
from explorer.runtime.recording.captures import CaptureTracker
from explorer.runtime.recording.frames import FrameTracker
from explorer.runtime.recording.inputs import InputTracker
from explorer.runtime.recording.measures import KeptTensors
from explorer.runtime.recording.owners import OwnerTracker
from explorer.runtime.recording.records import NO_DETAILS, TO_NUMPY, OpRecord
from explorer.runtime.recording.returns import ReturnTracker
from explorer.runtime.recording.watcher import WriteWatcher

_is_grad_enabled, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype
_LOAD_ATTR = dis.opmap["LOAD_ATTR"]
_VIEW = torch.ops.aten.view.default
_ORDINARY = PLAIN_TENSORS | {FakeTensor}
_NUMBERS = (bool, int, float, complex)


class OpTracker:
    """Appends an `OpRecord` for each operator, and tells the other trackers what concerns them."""

    def __init__(
        self,
        ops: list[OpRecord],
        max_ops: int,
        *,
        tensors: TensorTracker,
        frames: FrameTracker,
        owners: OwnerTracker,
        inputs: InputTracker,
        captures: CaptureTracker,
        autograd: AutogradTracker,
        returns: ReturnTracker,
        watcher: WriteWatcher,
        kept: KeptTensors | None,
        uninitialised: set[int],
    ) -> None:
        self.is_truncated = False
        self._ops, self._max_ops, self._tensors, self._frames, self._owners = ops, max_ops, tensors, frames, owners
        self._inputs, self._captures, self._autograd, self._returns = inputs, captures, autograd, returns
        self._watcher, self._kept, self._uninitialised = watcher, kept, uninitialised
        # Autograd sets an output's `grad_fn` only after the mode has returned the output. So the last operator's id
        # and outputs wait here, and are read at the next operator.
        self._pending: tuple[int, list[Tensor]] | None = None

    def before(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], caller: FrameType | None
    ) -> int | None:
        """Note an operator's start, put its tensor arguments in `tensors`, and give its id if it is recorded."""
        op, node, is_internal = len(self._ops), current_node(), False
        if op >= self._max_ops:
            self.is_truncated = True
            self.flush()
            return None
        if operator.detach:
            if is_lazy(args[0]):  # a lazy module asks which device its weights are to be on
                return None
            is_internal = _is_autograds_own_detach(caller, node)
        is_saving = is_internal and node is None  # the last operator's node is still saving its tensors
        if self._pending is not None and not is_saving:
            self._read_pending()
        frame, instruction = self._frames.locate(caller)
        if self._returns.in_hooks:
            self._returns.finish_hooks(frame)
        template = flatten_args((*args, *kwargs.values()) if kwargs else args, tensors)
        grad_mode = "on" if _is_grad_enabled() else _why_no_grad()
        if is_internal or (grad_mode == "function" and operator.func is _VIEW):
            frame = self._owners.frame_after_forward(frame, instruction, None if is_internal else tensors[0])
        if operator.constant and self._tensors.find(tensors[0]) is None:
            self._captures.add_constant(tensors[0], caller, frame, instruction)
        inputs = self._inputs.operands(operator, tensors, frame, args[0] if args else None, is_internal)
        if operator.writes:
            self._captures.overwrites.before_write(operator, args, kwargs, tensors, inputs)
        elif operator.detach and not is_internal:
            self._captures.overwrites.before_data_access(tensors[0], inputs[0])
        # Positional, since this runs for every operator.
        record = OpRecord(
            operator, frame, instruction, template, inputs, grad_mode, _default_dtype(), next_sequence_nr(),
            len(self._tensors.freed), NO_DETAILS,
        )  # fmt: skip
        if kwargs:
            record.add_details().keywords = tuple(kwargs)
        if is_internal:
            record.add_details().internal = True
        if node is not None:
            record.running = self._autograd.note_running(node)
            if record.running.name == ACCUMULATE and frame.code.kind == "engine":  # else it is a hook's work
                record.add_details().accumulates = self._inputs.use(node.variable, frame)
        if operator.random or operator.collective:
            _note_generator_or_group(record, operator.bind(args, kwargs), tensors)
        if self._kept:
            self._kept.keep_operands(record, self._differentiated(record), inputs, tensors)
        self._ops.append(record)
        return op

    def after(self, op: int, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], result: Any) -> None:
        """Note an operator's results."""
        record, records = self._ops[op], self._tensors.records
        operator = record.operator
        if operator.adopts_storage:  # data from a file or another process, which becomes a capture when it is used
            return
        if type(result) in _ORDINARY and not operator.writes:
            output = self._tensors.add_output(result, op)
            if not operator.view:
                output.counter = counter_of(result)
            elif not record.details.internal:  # torch gives a view its base's counter only after we return
                output.counter = records[record.inputs[0]].counter
            produced, record.outputs = [result], (output.id,)
        elif type(result) in _ORDINARY and operator.writes_only_first and result is args[0]:
            previous = records[record.inputs[0]]
            self._uninitialised.discard(previous.storage.id)
            record.add_details().writes = (previous.id,)
            output = self._tensors.add_write(result, op, previous)
            output.requires_grad = record.grad_mode != "function" and result.requires_grad
            produced, record.outputs = [result], (output.id,)
        else:
            produced = self._note_results_and_writes(op, args, kwargs, tensors, result)
        if operator.uninitialised and result.numel():
            self._uninitialised.add(records[record.outputs[0]].storage.id)
        if (self._watcher.watches_all or operator.writes) and not operator.view:
            self._watcher.accept_writes([records[value] for value in record.outputs])
        # Hold the outputs only if there is something to read later. torch takes over a gradient or a factory's result
        # that nothing else refers to, and copies it otherwise.
        if operator.precedes_numpy:
            if record.running is None and not record.details.internal:
                self._pending = op, produced
                self._watcher.note_detached(records[record.inputs[0]])
        elif record.grad_mode == "on" and not operator.factory:
            for value in record.inputs:
                if records[value].requires_grad:
                    self._pending = op, produced
                    break
        if self._kept:
            self._kept.keep_operands(record, self._differentiated(record), record.outputs, produced)

    def flush(self) -> None:
        """Note all that was waiting for another operator, since none will come."""
        self._read_pending()
        self._returns.finish_hooks(None)

    def _differentiated(self, record: OpRecord) -> OpRecord | None:
        """For an operator of the backward pass: the forward operator whose gradient it helps to compute."""
        op = self._autograd.log.made_by.get(record.running) if record.running else None
        return None if op is None else self._ops[op]

    def _read_pending(self) -> None:
        """Read what has happened to the last operator's outputs since it returned: a `grad_fn`, or `.numpy()`."""
        if self._pending is None:
            return
        (op, tensors), self._pending = self._pending, None
        record = self._ops[op]
        if not record.operator.precedes_numpy:
            self._autograd.note_outputs(op, tensors)
        elif isinstance(storage := storage_of(tensors[0]), torch.UntypedStorage) and not storage.resizable():
            # `.numpy()` shows only as a detach, after which the storage cannot be resized.
            record.add_details().read = TO_NUMPY
            self._captures.note_shared_with_numpy(record.outputs[0])
            self._watcher.note_shared_with_numpy(self._tensors.records[record.outputs[0]].storage)

    def _note_results_and_writes(
        self, op: int, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], result: Any
    ) -> list[Tensor]:
        """Note any number of results and written arguments. Gives all the tensors among them."""
        record = self._ops[op]
        operator, details = record.operator, record.add_details()
        produced: list[Tensor] = []
        details.results = ()
        parts = (result,) if operator.single_return or not isinstance(result, (tuple, list)) else result
        for position, part in enumerate(parts):
            produced += (found := tensors_in(part))
            details.results += (position,) * len(found)
        if type(result) in _NUMBERS:
            details.read = result
        written: dict[int, TensorRecord] = {}  # by the tensor's id
        if operator.writes:
            targets, returned = set(map(id, operator.written_tensors(args, kwargs))), set(map(id, produced))
            for tensor, value in zip(tensors, record.inputs, strict=True):
                if id(tensor) in targets and id(tensor) not in written:
                    written[id(tensor)] = self._tensors.records[value]
                    self._uninitialised.discard(written[id(tensor)].storage.id)
                    if id(tensor) not in returned:
                        produced.append(tensor)
            details.writes = tuple([before.id for before in written.values()])
        outputs = []
        for tensor in produced:
            previous = written.get(id(tensor))
            output = self._tensors.add_write(tensor, op, previous) if previous else self._tensors.add_output(tensor, op)
            output.requires_grad = record.grad_mode != "function" and tensor.requires_grad
            outputs.append(output.id)
        record.outputs = tuple(outputs)
        return produced


def _why_no_grad() -> GradMode:
    if torch.is_inference_mode_enabled():
        return "inference"
    return "no_grad" if is_forward_ad_enabled() else "function"


def _is_autograds_own_detach(frame: FrameType | None, node: Any) -> bool:
    """Whether a detach stores or fetches a tensor for autograd, and is not the user's `.detach()` or `.data`."""
    if is_below_view_tracking():
        return node is not None and describe_node(node)[0].name == ACCUMULATE
    if torch.is_inference_mode_enabled():  # autograd saves nothing there
        return False
    if frame is None or "data" not in frame.f_code.co_names:
        return True
    code = frame.f_code  # `.data` looks like autograd's detach, except that the caller is at `LOAD_ATTR data`
    opcode, argument = code.co_code[frame.f_lasti : frame.f_lasti + 2]
    index = code.co_names.index("data")
    if sys.version_info >= (3, 12):  # the lowest bit is a flag
        argument, index = argument & ~1, index << 1
    return not (opcode == _LOAD_ATTR and argument == index & 0xFF)


def _note_generator_or_group(record: OpRecord, bound: dict[str, Any], tensors: list[Tensor]) -> None:
    operator = record.operator
    if operator.random and (generator := randomness.generator_of(bound, randomness.device_of(bound, tensors))):
        record.add_details().random = generator, generator.get_state()
    if operator.collective:
        size = sum(nbytes(tensor) or 0 for tensor in tensors)
        record.add_details().attributes = distributed.collective_attributes(operator.func, bound, size)
