"""One recording's life: what is installed, when, and that all of it comes off again."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import _python_dispatch as dispatch

from explorer.graph.errors import ExplorerError
from explorer.runtime.naming.paths import Path
from explorer.runtime.recording import closing
from explorer.runtime.recording.eager import Stance, running_eagerly
from explorer.runtime.recording.failure import Raised, hide_our_frames, locate_failure
from explorer.runtime.recording.options import Options
from explorer.runtime.recording.recorder import Recorder

_recording = threading.Lock()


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


class Session:
    """Records the code that `frame` runs from now until `finish`."""

    def __init__(self, frame: FrameType, options: Options, reads: Iterable[Path] = ()) -> None:
        if not _recording.acquire(blocking=False):
            raise ExplorerError("A trace is already being recorded, and traces cannot be nested. Remove one of them.")
        self.options = options
        self.stance = Stance()
        self.steps = 0
        self.failure: Raised | None = None
        self.ending = closing.Ending()
        self._whole = contextlib.ExitStack()
        self._active = contextlib.ExitStack()
        self._whole.callback(_recording.release)
        self._whole.enter_context(self._active)
        self._thread = threading.get_ident()
        self._depth = torch._C._len_torch_dispatch_stack()
        try:
            self.recorder = Recorder(frame, options)
            self._active.callback(self.recorder.close)
            self.recorder.outside.note_scalars(reads)
            self._whole.enter_context(register_optimizer_step_post_hook(torch.compiler.disable(self._stepped)))
            if options.step in (None, 1):
                self._start()
        except BaseException:
            self._whole.close()
            raise

    def finish(self, error: BaseException | None, traceback: TracebackType | None) -> None:
        """Stop, and take everything off."""
        with self._whole:
            if error is not None:
                self.recorder.guarded(self._fail, error, traceback)
                hide_our_frames(error)
            self._active.close()

    def _fail(self, error: BaseException, traceback: TracebackType | None) -> None:
        self.failure = Raised(type(error).__name__, "")  # in case even `str(error)` fails
        self.failure.message = str(error)
        if not self.recorder.closed:
            locate_failure(self.failure, self.recorder, error, traceback)

    def _start(self) -> None:
        with torch._C.DisableTorchFunction():
            self.recorder.names.index_mentioned()
        self._active.enter_context(running_eagerly(self.stance))
        self._active.callback(self.recorder.guarded, self.ending.read, self.recorder)
        self._active.enter_context(_hearing_modules(self.recorder))
        self._active.enter_context(_at_depth(self.recorder, self._depth))

    def _stepped(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        frame: FrameType | None = sys._getframe()
        running = []
        while frame is not None:
            running += [frame] * frame.f_code.co_qualname.startswith("Optimizer.profile_hook_step")
            frame = frame.f_back
        # More than one is an optimizer that wraps or extends another.
        if len(running) != 1 or threading.get_ident() != self._thread:
            return
        self.steps += 1
        if self.options.step in (None, self.steps) and not self.recorder.truncated:
            self.recorder.guarded(self.recorder.optimizer_stepped, running[0], optimizer)
        if self.steps == self.options.step:
            self._active.close()
        elif self.steps + 1 == self.options.step:
            self.recorder.guarded(self._start)


@contextlib.contextmanager
def _hearing_modules(recorder: Recorder) -> Iterator[None]:
    """A global hook, since one on a module would turn off its fused path. Only it can tell what a module returned."""

    def returned(module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if not (torch.compiler.is_compiling() or recorder.truncated):
            recorder.guarded(recorder.module_returned, sys._getframe(1), module, (*args, *kwargs.values()), output)

    with modules.register_module_forward_hook(returned, with_kwargs=True) as handle:
        try:
            yield
        finally:
            modules._global_forward_hooks_with_kwargs.pop(handle.id, None)  # its handle forgets this entry


@contextlib.contextmanager
def _at_depth(mode: Any, depth: int) -> Iterator[None]:
    """Hold a mode under any that the traced code has entered itself, so that those still leave in order."""
    with _set_aside(torch._C._len_torch_dispatch_stack() - depth):
        mode.__enter__()
    try:
        yield
    finally:
        with _set_aside(dispatch._get_current_dispatch_mode_stack()[::-1].index(mode)):
            mode.__exit__(None, None, None)


@contextlib.contextmanager
def _set_aside(count: int) -> Iterator[None]:
    modes = [dispatch._pop_mode() for _ in range(count)]
    try:
        yield
    finally:
        for mode in reversed(modes):
            dispatch._push_mode(mode)
