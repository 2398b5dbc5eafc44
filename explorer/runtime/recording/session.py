"""Starts and stops a recording, and installs the dispatch mode and the hooks for as long as they are needed."""

import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterable
from traceback import walk_stack
from types import FrameType, TracebackType
from typing import Any

import torch

from explorer.graph.errors import ExplorerError
from explorer.runtime._torch.compiler import Stance, is_in_compiled_call, never_compile, run_eagerly
from explorer.runtime._torch.dispatch import (
    call_without_mode,
    is_active,
    mode_count,
    no_torch_function,
    torch_function_restorer,
)
from explorer.runtime._torch.frames import is_optimizer_step
from explorer.runtime._torch.scaler import forget_scaled_step
from explorer.runtime.core.paths import Path
from explorer.runtime.recording.compiled import GraphCapture
from explorer.runtime.recording.failure import hide_our_frames
from explorer.runtime.recording.installation import Installation
from explorer.runtime.recording.log import RecordingLog
from explorer.runtime.recording.loop import Loop
from explorer.runtime.recording.mode import RecordingMode
from explorer.runtime.recording.options import Options
from explorer.runtime.recording.records import ErrorRecord
from explorer.runtime.recording.timed_mode import TimedMode

_running: dict[str, "Session"] = {}  # at most one entry. `setdefault` claims it in one step, as a lock would


def running_session() -> "Session | None":
    """The session that is recording, or waiting for its step."""
    return _running.get("session")


def _leave_in_child() -> None:
    """A forked process, such as a DataLoader's worker, inherits all that is installed and must not go on recording."""
    if session := running_session():
        session.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)


def traced_frame(frame: FrameType) -> FrameType:
    """The frame whose `with` block is traced, past any context managers that the user built around ours."""
    while frame.f_back and (frame.f_globals.get("__name__") == "contextlib" or _is_context_manager(frame)):
        frame = frame.f_back
    return frame


def _is_context_manager(frame: FrameType) -> bool:
    caller = frame.f_back
    by_contextlib = caller is not None and caller.f_globals.get("__name__") == "contextlib"
    is_generator = bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
    return (is_generator and by_contextlib) or (caller is not None and frame.f_code.co_name == "__enter__")


class Stopped(BaseException):
    """Ends the traced code early, for `stop` and `until`. `except Exception` lets it pass, and the trace catches it."""


class Session:
    """Records the code that `frame` runs from now until `finish`."""

    def __init__(self, frame: FrameType, options: Options, reads: Iterable[Path] = ()) -> None:
        """`reads` are the paths to what a cell reads, which are captures if they are scalars."""
        self._stance = Stance()
        self._whole = Installation()  # lasts as long as the traced code
        self._active = Installation()  # lasts while operators are recorded or watched, which `step` may shorten
        self._thread = threading.get_ident()
        self._depth = mode_count()
        self._is_active = False
        try:
            self._whole.on_removal(lambda: running_session() is self and _running.pop("session"))
            if _running.setdefault("session", self) is not self:
                raise ExplorerError(
                    "A trace is already being recorded, and traces cannot be nested. Remove one of them."
                )
            self._whole.on_removal(torch_function_restorer())
            self._loop = Loop(frame, options, reads)
            self._mode = self._loop.mode
            self._capture = GraphCapture(self._mode) if options.compile else None
            self._whole.on_removal(self._loop.abandon)
            self._whole.add_step_hook(torch.compiler.disable(self._after_step))
            if options.until or options.stop:
                self._whole.add_step_pre_hook(torch.compiler.disable(self._before_step))
            with no_torch_function():
                self._loop.start()
            self._update_installation()
        except BaseException:
            self.abandon()
            raise

    def finish(self, error: BaseException | None, traceback: TracebackType | None) -> RecordingLog:
        """Stop, take everything off, and give what was recorded."""
        noted = None
        try:
            self._mode.watch, error = None, None if isinstance(error, Stopped) else error
            self._tell_loop(self._loop.finish, error)
            if error is not None:
                noted = ErrorRecord(type(error).__name__, "")  # in case even `str(error)` fails
                self._mode.guarded(self._describe_error, noted, error, traceback)
                hide_our_frames(error)
            self._active.remove()
            log = self._loop.close()
        finally:
            self.abandon()
        # Where `until` was interrupted, the step that is shown has not failed.
        log.error, log.ran_compiled_code = None if log.loop.was_interrupted else noted, self._stance.asked
        log.compiled = self._capture.log if self._capture else None
        return log

    def abandon(self) -> None:
        """Take off whatever is still installed, and read nothing more."""
        self._active.remove()
        self._whole.remove()

    def _describe_error(self, noted: ErrorRecord, error: BaseException, traceback: TracebackType | None) -> None:
        noted.message = str(error)
        if (recorder := self._loop.recorder) is not None:
            op, raised = self._mode.last_error or (None, None)
            if raised in (id(error), id(error.__cause__)) and op == len(recorder.ops) - 1:
                noted.op = op
            recorder.note_error(noted, traceback)

    def _update_installation(self) -> None:
        """Install the mode and the hooks on modules if they are needed now, and take them off if not."""
        is_watching = self._loop.is_watching
        self._mode.watch = self._before_operator if is_watching else None
        if not is_watching and self._mode.recorder is None:
            if not is_in_compiled_call():  # else the mode's dispatch key would come back, and every operator fail
                self._is_active = False
                self._active.remove()
        elif not self._is_active:
            self._is_active = True
            run_eagerly(self._stance, self._active.on_removal)
            if self._capture:
                never_compile(self._before_module, self._after_module, RecordingMode.__torch_dispatch__)
                self._capture.start(self._stance, self._active)
            self._active.add_forward_hook(self._after_module)
            if is_watching:
                self._active.add_forward_pre_hook(self._before_module)
            self._active.add_mode(self._mode, self._depth)
            if isinstance(self._mode, TimedMode):
                self._mode.wall.start(self._active)

    def _tell_loop(self, action: Callable[..., None], *arguments: Any) -> None:
        self._mode.guarded(call_without_mode, self._mode, action, *arguments)

    def _before_operator(self, *operator_and_arguments: Any) -> None:
        if not self._loop.must_stop:  # else the recorder is finishing, and has called this operator itself
            self._mode.guarded(self._loop.note_operator, *operator_and_arguments)
            self._stop_if_asked()

    def _before_module(self, module: Any, args: Any) -> None:
        if not torch.compiler.is_compiling() and self._mode.watch is not None and is_active(self._mode):
            self._tell_loop(self._loop.note_call, module, sys._getframe(1))
            self._stop_if_asked()

    def _after_module(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        mode = self._mode
        if torch.compiler.is_compiling() or (recorder := mode.recorder) is None or recorder.operators.is_truncated:
            return
        arguments = (*args, *kwargs.values()) if kwargs else args
        if not is_active(mode):
            mode.guarded(recorder.note_unrecorded_return, arguments, output)
            return
        mode.guarded(recorder.note_return, sys._getframe(1), module, arguments, output)
        if mode.watch is not None:
            self._tell_loop(self._loop.note_output, module, output)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._running_step() is not None:
            has_closure = callable(kwargs.get("closure")) or any(map(callable, args[1:2]))
            self._tell_loop(self._loop.before_optimizer, optimizer, has_closure)
            self._stop_if_asked()

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if (frame := self._running_step()) is not None:
            self._tell_loop(self._loop.after_optimizer, optimizer, frame)
            self._mode.guarded(self._update_installation)
            self._stop_if_asked()

    def _running_step(self) -> FrameType | None:
        """The frame of the optimizer's step, unless it is on another thread or inside that of another optimizer."""
        steps = [frame for frame, _ in walk_stack(sys._getframe()) if is_optimizer_step(frame)]
        return steps[0] if len(steps) == 1 and threading.get_ident() == self._thread else None

    def _stop_if_asked(self) -> None:
        """Raise `Stopped` if the loop is to end.

        After that, operators run freely, so that `finally` blocks work. If a bare `except` has swallowed the
        exception, it is raised again at the next optimizer step.
        """
        if self._loop.must_stop:
            self._mode.watch = None
            forget_scaled_step(sys._getframe())
            raise Stopped
