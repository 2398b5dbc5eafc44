"""Joins the trackers, and gathers what they noted into a `RecordingLog`."""

import threading
from collections.abc import Iterable
from types import FrameType, TracebackType
from typing import Any

from explorer.runtime.core.paths import Path
from explorer.runtime.core.tensors import TensorTracker
from explorer.runtime.recording.autograd import AutogradTracker
from explorer.runtime.recording.captures import CaptureTracker
from explorer.runtime.recording.code import CodeScanner
from explorer.runtime.recording.failure import locate_failure
from explorer.runtime.recording.frames import FrameTracker
from explorer.runtime.recording.inputs import InputTracker
from explorer.runtime.recording.log import RecordingLog, VariableLog
from explorer.runtime.recording.measures import Measures
from explorer.runtime.recording.memory import MemoryTracker
from explorer.runtime.recording.names import NameIndex
from explorer.runtime.recording.operators import OpTracker
from explorer.runtime.recording.optimizers import OptimizerTracker
from explorer.runtime.recording.options import Options
from explorer.runtime.recording.owners import OwnerTracker
from explorer.runtime.recording.records import ErrorRecord, FrameRecord, OpRecord, OptimizerStep, module_around
from explorer.runtime.recording.returns import ReturnTracker, tensors_passed
from explorer.runtime.recording.states import StateTracker
from explorer.runtime.recording.variables import read_variables
from explorer.runtime.recording.watcher import WriteWatcher


class Recorder:
    """Builds the trackers and passes events to them. It holds frames and tensors, so drop it once the log is made."""

    def __init__(
        self, frame: FrameType, options: Options, reads: Iterable[Path], earlier: "Recorder | None" = None
    ) -> None:
        """`reads` are the paths to what a cell reads, which are captures if they are scalars.

        `earlier` has recorded the step before, and hands on the names that it has found.
        """
        self.ops: list[OpRecord] = []
        self._options = options
        self._steps: list[OptimizerStep] = []
        self._variables = VariableLog()
        ops, watcher, uninitialised = self.ops, WriteWatcher(), set[int]()
        self._tensors = tensors = TensorTracker()
        self._measures = measures = Measures(options, ops, tensors, uninitialised)
        names = earlier._names if earlier else NameIndex(frame, options.captures)
        self._names: NameIndex = names
        self.memory = MemoryTracker(ops, tensors)
        names.on_state = self.memory.note_state
        if earlier:
            names.renew()
        self._autograd = autograd = AutogradTracker(ops, tensors)
        self._captures = captures = CaptureTracker(ops, tensors, names, autograd, watcher, options)
        self._inputs = inputs = InputTracker(ops, tensors, captures, autograd, watcher, uninitialised)
        self._states = StateTracker(tensors, names)
        self._code = CodeScanner(names, tensors, watcher)
        self._returns = ReturnTracker(ops, tensors, inputs, measures.kept)
        self._optimizers = OptimizerTracker(names)
        owners = OwnerTracker(names, self._states, inputs, autograd.log.function_calls, self._optimizers)
        self._frames = FrameTracker(frame, owners.identify, self._code.scan_function)
        self.root, self.clock, self.measured = frame, measures.clock, measures.log
        self.operators = OpTracker(
            ops,
            options.max_ops,
            tensors=tensors,
            frames=self._frames,
            owners=owners,
            inputs=inputs,
            captures=captures,
            autograd=autograd,
            returns=self._returns,
            watcher=watcher,
            kept=measures.kept,
            uninitialised=uninitialised,
        )
        self._code.note_scalars(reads, are_captures=True)

    def begin(self) -> None:
        """Name the variables that the code is about to read, before it can rebind them."""
        self.memory.begin()
        self._names.index_mentioned()
        self._code.scan_block()

    def locate(self, frame: FrameType) -> FrameRecord:
        """The record of a running frame."""
        return self._frames.locate(frame)[0]

    def note_return(self, frame: FrameType, module: Any, arguments: Any, output: Any) -> None:
        """Note what a module was given and what it gave back."""
        call = self._frames.locate(frame)[0]
        self._returns.note_return(frame, call, module, arguments, output)
        if module_around(call.parent) is None:
            self.memory.note_repeat(module, frame)

    def note_unrecorded_return(self, arguments: Any, output: Any) -> None:
        """Note a module call whose operators were not seen: on another thread, or else inside an operator."""
        if threading.get_ident() != self._frames.thread:
            self._captures.note_call_in_thread(tensors_passed(arguments), tensors_passed(output))

    def note_step(self, frame: FrameType, optimizer: Any) -> None:
        """Note an optimizer's step, which issues no operator if none of its parameters has a gradient."""
        record, instruction = self._frames.locate(frame)
        owner = self._names.known(optimizer) or self._names.owner(optimizer, frame, None)
        owner.ran = True
        self._steps.append(OptimizerStep(record, len(self.ops), instruction, owner))
        self._states.note_step(owner, optimizer)
        self.memory.note_repeat(optimizer, frame)
        self._optimizers.note_step(owner, optimizer, frame)

    def note_error(self, error: ErrorRecord, traceback: TracebackType | None) -> None:
        """Fill in where the exception that ended the code came from."""
        self.operators.flush()
        if not self.operators.is_truncated:
            locate_failure(error, traceback, self.ops, self._frames, self._inputs)
        if not self.ops:  # a layer may refuse its input before any operator runs, and its weights tell why
            self._states.finish(self._captures.log.records)

    def finish(self) -> None:
        """Read what must be read from live objects at the moment the recording ends."""
        self.operators.flush()
        if self.ops:
            if not self.operators.is_truncated:  # else what the variables hold now may have been made unseen
                self._variables = read_variables(self._names, self._tensors, self._inputs)
            self._states.finish(self._captures.log.records)
            self._captures.finish()
            self.memory.finish(self._names, self._states.log, self._variables)
            if not self.operators.is_truncated:
                variables = (value for _, value in self._variables.tensors)
                self._captures.note_results([*variables, *self._states.log.gradients.values()])
        self._code.finish()
        self._measures.finish(self._tensors.records)

    def keep_captures(self) -> None:
        """Copy the captures that replay needs, before the loop's later steps overwrite them."""
        self._captures.overwrites.copy_remaining()

    def log(self) -> RecordingLog:
        """The trackers' records, gathered for assembly."""
        return RecordingLog(
            options=self._options,
            scope=self._names.scope,
            ops=self.ops,
            tensors=self._tensors.records,
            storages=self._tensors.storages,
            freed=self._tensors.stop(),
            owners=list(self._names.owners.values()),
            returns=self._returns.returns,
            steps=self._steps,
            optimizers=list(self._optimizers.records.values()),
            autograd=self._autograd.log,
            captures=self._captures.log,
            code=self._code.log,
            states=self._states.log,
            variables=self._variables,
            measures=self._measures.log,
            memory=self.memory.log,
            is_truncated=self.operators.is_truncated,
        )
