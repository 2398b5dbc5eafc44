"""The dispatch mode for `time=True`. It keeps the recorder's own work out of the program's wall time."""

import functools
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from explorer.runtime._torch.compiler import never_compile
from explorer.runtime._torch.dispatch import ObservingMode, no_modes, no_torch_function
from explorer.runtime._torch.frames import kind_of
from explorer.runtime.core.source import origin_of
from explorer.runtime.recording.log import WallLog
from explorer.runtime.recording.mode import RecordingMode
from explorer.runtime.recording.recorder import Recorder
from explorer.runtime.recording.records import FrameRecord
from explorer.runtime.recording.wall import WallClock

_CACHE_BYTES = 2**21  # about a core's own caches


class TimedMode(RecordingMode):
    """Pauses the wall clock while the recorder works. It is a subclass so that untimed traces pay nothing for that."""

    def __init__(self, first_instruction: int) -> None:
        super().__init__()
        self.wall = WallClock(self._locate)
        self._first_instruction, self._thread = first_instruction, threading.get_ident()
        self._dispatch_cost = _dispatch_cost()
        never_compile(TimedMode.__torch_dispatch__)

    def attach(self, recorder: Recorder | None) -> None:
        """Also start a new log of wall time, for this recorder."""
        super().attach(recorder)
        root = recorder.root if recorder else None
        is_launcher = root is not None and origin_of(root.f_code.co_filename) == "machinery"
        self.wall.switch(WallLog(-1 if is_launcher else self._first_instruction), root)
        if recorder is not None:
            recorder.measured.wall = self.wall.log

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None, caller: Any = None) -> Any:
        self.wall.pause()
        caller, recorder = sys._getframe().f_back, self.recorder
        try:
            if recorder and recorder.clock and recorder.operators.is_truncated:
                return recorder.clock.on_host(None, super().__torch_dispatch__, func, types, args, kwargs, caller)
            return super().__torch_dispatch__(func, types, args, kwargs, caller)
        finally:
            clock = self.recorder.clock if self.recorder else None
            self.wall.resume(caller, clock.take_host_seconds() if clock else 0.0, self._dispatch_cost)

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Also pause the wall clock meanwhile."""
        if threading.get_ident() != self._thread:
            return super().guarded(action, *arguments)
        self.wall.pause()
        try:
            return super().guarded(action, *arguments)
        finally:
            self.wall.resume(sys._getframe(1).f_back)  # what ran before our hook was the program's own time

    def _locate(self, frame: FrameType | None) -> tuple[FrameRecord | None, int]:
        """The nearest frame's record, and the moment. Frames without operators are skipped, or they would get boxes."""
        while frame is not None and type(frame.f_trace) is not FrameRecord and kind_of(frame) != "module":
            frame = frame.f_back
        return self.guarded(self.recorder.locate, frame) if frame and self.recorder else None, len(self._ops)


class _EmptyMode(ObservingMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0]


@functools.cache
def _dispatch_cost() -> float:
    """The seconds that torch takes to reach a mode and to come back, which no clock inside the mode can see.

    The recorder's work pushes that path out of the processor's caches, so it is timed with cold ones.
    """
    with no_modes(), no_torch_function():
        tensor, ballast, times = torch.empty(0, device="cpu"), bytearray(_CACHE_BYTES), []
        with _EmptyMode():  # type: ignore[no-untyped-call]
            for _ in range(10):
                ballast.reverse()
                start = perf_counter()
                torch.mul(tensor, tensor)
                times.append(perf_counter() - start)
    return min(times)
