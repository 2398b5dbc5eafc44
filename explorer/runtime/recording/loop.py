"""Counts the steps of the traced code, and decides which of them are recorded and when the code is stopped.

What ends a step is not known beforehand, so there are three kinds of step. The model's calls are counted until the
weights are updated by hand, and such updates until an optimizer steps. At each change of kind the count starts again.

With `step`, only the wanted steps get a recorder. With `until`, every step gets a new recorder, and the logs of the
latest two are kept.
"""

from collections.abc import Iterable
from types import FrameType
from typing import Any, get_args

import torch

from explorer.graph.model import StepKind
from explorer.runtime.core.operators import Operator
from explorer.runtime.core.paths import Path, text_of
from explorer.runtime.recording.log import LoopLog, RecordingLog
from explorer.runtime.recording.mode import RecordingMode
from explorer.runtime.recording.options import Options
from explorer.runtime.recording.recorder import Recorder
from explorer.runtime.recording.states import parameters_of
from explorer.runtime.recording.steps import EndedBackward, LoopWatcher, names_optimizer, reaches_optimizer
from explorer.runtime.recording.timed_mode import TimedMode
from explorer.runtime.recording.until import NanWatch

_KINDS: tuple[StepKind, ...] = get_args(StepKind)  # an earlier kind overrules a later one
_NEARBY_STEPS = 64  # before and after the wanted steps. For these it is noted which optimizer stepped
_MOST_EVALUATION_OPS = 20_000  # that `until` keeps of an evaluation between two training steps


class Loop:
    """Is told of operators, module calls and optimizer steps, and gives the mode a recorder for the wanted steps."""

    def __init__(self, frame: FrameType, options: Options, reads: Iterable[Path]) -> None:
        self.recorder: Recorder | None = Recorder(frame, options, reads)  # at work, or waiting for its step
        self.mode = TimedMode(frame.f_lasti) if options.time else RecordingMode()
        self.must_stop = False
        self._frame, self._first_instruction, self._options, self._reads = frame, frame.f_lasti, options, reads
        self._log = LoopLog()
        self._recorded: RecordingLog | None = None  # the log of the recorder that ended last
        self._first_step = 1  # the number of the step in which the present recorder began
        self._nan = NanWatch(quiet=options.quiet) if options.until else None
        self._watcher = LoopWatcher(self._end_step, self._note_backward)
        self._optimizer_searches: dict[StepKind, bool] = {}
        self._model: int | None = None  # the id of the outermost module that was called last
        self._is_training = False  # this step has called a model with gradients on
        self._awaits_backward = False  # no backward pass has followed that call yet
        self._closure_calls: int | None = None  # None unless an optimizer is stepping with a closure
        # The wanted calls of the model are recorded, but more calls may show that all belong to one optimizer step.
        self._may_resume = False
        if not (options.step or options.until) or names_optimizer(frame, self._first_instruction):
            self._log.kind, self._watcher.has_optimizer = "optimizer", True

    @property
    def is_watching(self) -> bool:
        """Whether operators and module calls must be seen even while they are not recorded."""
        return not self.must_stop and (self._nan is not None or not self._watcher.has_optimizer)

    def start(self) -> None:
        """Begin to record, if the first step is wanted."""
        if self._options.step is None or 1 in self._options.step:
            self._start_recorder()

    def note_operator(self, operator: Operator, args: Any, kwargs: dict[str, Any], caller: FrameType | None) -> None:
        """Look at an operator that is about to run."""
        self._watcher.note_operator(operator, args, kwargs, caller)
        if self._nan and self._awaits_backward:
            self._nan.note_test(operator, args)
        # A step that a GradScaler skips does not count, and under `until` it need not be kept.
        if self._nan and self._nan.has_overflowed and operator.name.startswith("aten._amp_update_scale"):
            self._log.skipped += 1
            self._nan.forget_step()
            self._start_recorder()

    def note_call(self, module: torch.nn.Module, frame: FrameType) -> None:
        """Look at a module that is about to run."""
        is_model = self._watcher.note_call(module, frame)
        if not is_model or self.must_stop:
            return
        self._model, has_grad = id(module), torch.is_grad_enabled()
        if self._may_resume and has_grad:
            self._may_resume = False
            self._start_recorder()
        elif self._nan and not self._is_training and self.recorder and len(self.recorder.ops) > _MOST_EVALUATION_OPS:
            self._start_recorder()
        self._is_training |= has_grad
        self._awaits_backward |= has_grad

    def note_output(self, module: torch.nn.Module, output: Any) -> None:
        """Look at what a module has returned."""
        if self._nan and id(module) == self._model and self._log.kind == "call":
            self._nan.note_output(output)

    def before_optimizer(self, optimizer: Any, has_closure: bool) -> None:
        """Look at the gradients that an optimizer is about to apply. With a closure they are yet to be computed."""
        self._watcher.end_backward()
        self._closure_calls = 0 if has_closure else None
        if self._nan and not has_closure and not self.must_stop:
            self._nan.before_update(parameters_of(optimizer))
            self._stop_if_nan()

    def after_optimizer(self, optimizer: Any, frame: FrameType) -> None:
        """End the step of the optimizer that `frame` runs."""
        self._watcher.has_optimizer, self._closure_calls = True, None
        self._watcher.end_backward()
        self._watcher.end_update()
        if (recorder := self.mode.recorder) is not None and not recorder.operators.is_truncated:
            self.mode.attempt(recorder.note_step, frame, optimizer)
        self._end_step("optimizer")
        number, wanted = self._log.count, self._options.step
        if wanted and (number == 1 or wanted.start - _NEARBY_STEPS <= number < wanted.stop + _NEARBY_STEPS):
            # Going by class and parameters, an optimizer that is built anew for each step counts as one optimizer.
            self._log.optimizers[number] = hash((type(optimizer), *map(id, parameters_of(optimizer))))

    def finish(self, error: BaseException | None) -> None:
        """Count the step that the end of the code completes, and choose the recording to keep."""
        if self.is_watching:
            self._watcher.end_backward()
            if error is None:
                self._watcher.end_update()
        self._log.has_raised = isinstance(error, Exception)
        if self._nan and not self.must_stop:
            self._look_for_last_nan(self._nan)
        if self.must_stop:
            return
        ends_a_call = self._log.kind == "call" and self._watcher.has_called and error is None
        if self._nan:
            self._finish_without_nan(self._nan, error, ends_a_call)
        else:
            if ends_a_call:
                self._log.count += 1
            self._prefer_finished_log()  # the present recorder was resumed for an optimizer that never stepped

    def close(self) -> RecordingLog:
        """What was recorded. After this nothing of the traced code is held."""
        if self.recorder is not None:
            if self.mode.recorder is self.recorder:
                self.mode.guarded(self.recorder.finish)
                if self._nan and self._log.has_raised:
                    self.mode.guarded(self.recorder.keep_captures)
            self._take_log()
        assert self._recorded is not None
        recorded, self._log.first = self._recorded, self._recorded.loop.first
        if self._nan:
            self._log.non_finite, self._log.history = self._nan.found, self._nan.close()
            self._log.has_measured = self._nan.has_measured
        recorded.loop = self._log
        return recorded

    def abandon(self) -> None:
        """Let go of the recording and the traced frame. Autograd's threads may still hold the mode."""
        self.mode.attach(None)
        self.mode.watch = None
        if self._nan:
            self._nan.close()
        vars(self).update(recorder=None, _recorded=None, _frame=None, _watcher=None)

    def _look_for_last_nan(self, nan: NanWatch) -> None:
        nan.read()
        nan.read_tested()
        if self._log.kind == "call" and not self._expects_optimizer("call"):
            nan.read_outputs()
        if not self._log.has_raised:  # else the recorder is still needed, to locate the error
            self._stop_if_nan()

    def _finish_without_nan(self, nan: NanWatch, error: BaseException | None, ends_a_call: bool) -> None:
        log = self._log
        if error is None:
            if nan.is_in_step or ends_a_call:
                log.count += 1
                nan.end_step(log.count, None)
            else:
                self._prefer_finished_log()
            log.has_bad_weights = nan.has_bad_weights()
        elif isinstance(error, KeyboardInterrupt | SystemExit):
            log.was_interrupted = True
            self._prefer_finished_log()
        elif log.has_raised:  # a NaN often raises before there is a loss, and may come from the previous update
            log.before = self._recorded

    def _prefer_finished_log(self) -> None:
        """Drop the present recorder, unless no earlier recorder has left a log."""
        if self._recorded is not None:
            self.recorder = None

    def _expects_optimizer(self, kind: StepKind) -> bool:
        """Whether the code has an optimizer that may yet step. The search is slow, so it is made once per kind."""
        if kind not in self._optimizer_searches:
            self._optimizer_searches[kind] = reaches_optimizer(self._frame, self._first_instruction)
        return self._optimizer_searches[kind]

    def _note_backward(self, backward: EndedBackward) -> None:
        # `autograd.grad` sets no `.grad`. Beside an optimizer it usually computes a penalty, and starts from no loss.
        is_penalty = not backward.leaves and self._log.kind == "optimizer"
        if self._nan is None or is_penalty:
            return
        if self._closure_calls:
            self._nan.forget_loss()
        if self._closure_calls is not None:
            self._closure_calls += 1
        self._is_training, self._awaits_backward = True, False
        self._nan.note_backward(backward, can_wait=self._log.kind == "optimizer" and self._closure_calls is None)
        self._stop_if_nan()

    def _end_step(self, kind: StepKind) -> None:
        """Count a step of this kind, unless another kind overrules it."""
        log = self._log
        if self._nan is not None:
            self._nan.read_tested()
            self._stop_if_nan()
        if self.must_stop or _KINDS.index(kind) > _KINDS.index(log.kind):
            return
        # Without `until`, calls are counted even if an optimizer is expected, since that optimizer may never step.
        yields_to_optimizer = kind == "manual" or (kind == "call" and self._nan is not None)
        if yields_to_optimizer and self._expects_optimizer(kind):
            return
        is_new_kind, log.kind = kind != log.kind, kind
        if is_new_kind:
            log.count, self._may_resume = 0, False
        log.count += 1
        if self._nan is not None:
            self._end_step_until_nan(self._nan, is_new_kind)
        elif (wanted := self._options.step) is not None:
            if is_new_kind:
                self._restart_count(wanted)
            if log.count + 1 == wanted.start:
                self._start_recorder()
            elif log.count == wanted[-1]:
                self._end_wanted_steps(wanted)

    def _restart_count(self, wanted: range) -> None:
        """The first step of a new kind has ended, so what is recorded so far was chosen by the wrong count."""
        if 1 in wanted and self.mode.recorder is not None:  # the present recorder holds that first step
            self._first_step, self._recorded = 1, None
            return
        self.mode.attach(None)
        self.recorder, self._recorded = Recorder(self._frame, self._options, self._reads), None
        if 1 in wanted and 2 in wanted:
            self._start_recorder()

    def _end_wanted_steps(self, wanted: range) -> None:
        kind = self._log.kind
        expects_optimizer = kind != "optimizer" and self._expects_optimizer(kind)
        if expects_optimizer and 1 in wanted:  # the optimizer's first step is still going on
            return
        self.must_stop = self._log.was_stopped = self._options.stop and not expects_optimizer
        self._may_resume = kind == "call" and 1 in wanted
        self._end_recorder(keeps_captures=True)

    def _end_step_until_nan(self, nan: NanWatch, is_new_kind: bool) -> None:
        nan.read()
        if self._log.kind == "call":
            nan.read_outputs()
        if is_new_kind:
            self._first_step = 1
            nan.forget_history()
        if nan.found:
            self._log.count -= 1  # only the steps that were finite count
            self._stop_if_nan()
            return
        recorder = self.recorder
        self._end_recorder()
        steps = self._recorded.steps if self._recorded else ()
        self._start_recorder(recorder)
        nan.end_step(self._log.count, text_of(steps[-1].optimizer.path) if steps else None)

    def _stop_if_nan(self) -> None:
        if self._nan is not None and self._nan.found and not self.must_stop:
            self.must_stop, self._log.before = True, self._recorded
            self._end_recorder(keeps_captures=True)

    def _start_recorder(self, earlier: Recorder | None = None) -> None:
        """Record from here on, and drop what is being recorded. Under `until`, `earlier` hands on its names."""
        if self.recorder is None or self.mode.recorder is not None:
            earlier = (earlier or self.recorder) if self._nan else None
            self.mode.attach(None)
            self.recorder = Recorder(self._frame, self._options, self._reads, earlier)
        self._first_step, self._is_training = self._log.count + 1, False
        self.recorder.begin()
        self.mode.attach(self.recorder)

    def _end_recorder(self, *, keeps_captures: bool = False) -> None:
        """End what is being recorded, and keep its log."""
        if (recorder := self.mode.recorder) is not None:
            self.mode.attempt(recorder.finish)
            if keeps_captures:
                self.mode.attempt(recorder.keep_captures)
        self._take_log()

    def _take_log(self) -> None:
        if self.recorder is not None:
            self._recorded, self.recorder = self.recorder.log(), None
            self._recorded.faults, self._recorded.loop = self.mode.faults, LoopLog(first=self._first_step)
        self.mode.attach(None)
