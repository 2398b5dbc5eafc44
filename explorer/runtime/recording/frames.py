"""Where in the program an operator runs.

Holding a frame would keep its tensors alive after it returns, and a frame's address is reused by the next call. So
each frame gets a `FrameRecord` in its `f_trace` slot, which dies with the frame. The stack is then walked only as far
as the nearest frame that has a record.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from explorer.runtime._torch.frames import PLUMBING, kind_of
from explorer.runtime.core.source import RUNTIME, origin_of, source_of
from explorer.runtime.recording.functions import apply_frame, function_of
from explorer.runtime.recording.records import CodeRecord, FrameRecord

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TAKES_ANYTHING = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class FrameTracker:
    """Gives a record to each frame that runs below the one that began the recording."""

    def __init__(
        self,
        root: FrameType,
        on_frame: Callable[[FrameRecord, FrameType], None],
        on_users_code: Callable[[CodeRecord, FrameType], None],
    ) -> None:
        """`on_frame` fills in what a new frame runs. `on_users_code` is called once for each function of the user's."""
        self.thread = threading.get_ident()
        self._on_frame, self._on_users_code = on_frame, on_users_code
        self._token = object()
        self._codes: dict[int, CodeRecord] = {}
        self._roots: dict[FrameType, FrameRecord] = {}  # the frames that were running when the recording began
        frame: FrameType | None = root
        while frame is not None:
            code = CodeRecord(frame.f_code, "root", origin_of(frame.f_code.co_filename), self._token)
            self._roots[frame] = FrameRecord(code, None, 0)
            frame = frame.f_back
        self._root = self._roots[root]

    def locate(self, frame: FrameType | None) -> tuple[FrameRecord, int]:
        """The record and the current instruction of the innermost frame that is neither ours nor torch's plumbing.

        The stack of one of autograd's threads counts as going on at the frame that waits for the backward pass.
        """
        new_frames, has_switched = [], False
        while True:
            if frame is None:
                if has_switched:
                    record, instruction = self._root, -1
                    break
                frame, has_switched = frame_waiting_for_autograd(self.thread), True
                continue
            found: Any = frame.f_trace
            if type(found) is FrameRecord and found.code.recording is self._token and not found.code.is_resumable:
                record, instruction = found, frame.f_lasti
                break
            if frame in self._roots:
                record, instruction = self._roots[frame], frame.f_lasti
                break
            code = frame.f_code
            if id(code) in self._codes or not (id(code) in PLUMBING or code.co_filename.startswith(RUNTIME)):
                new_frames.append(frame)
            frame = frame.f_back
        while new_frames:
            frame = new_frames.pop()
            record, instruction = self._enter(frame, record, instruction), frame.f_lasti
        return record, instruction

    def follow(self, trail: list[tuple[FrameType, int]]) -> list[tuple[FrameType, FrameRecord, int]]:
        """The records for a traceback's frames and instructions, outermost first."""
        followed: list[tuple[FrameType, FrameRecord, int]] = []
        record, called_at = self._root, -1
        for frame, instruction in trail:
            if id(frame.f_code) in PLUMBING:
                continue
            found: Any = self._roots.get(frame, frame.f_trace)
            is_ours = type(found) is FrameRecord and found.code.recording is self._token
            record = found if is_ours else self._enter(frame, record, called_at)
            called_at = instruction
            followed.append((frame, record, instruction))
        return followed

    def _enter(self, frame: FrameType, parent: FrameRecord, called_at: int) -> FrameRecord:
        """The record for a frame that was called, or resumed, by one of `parent`'s instructions."""
        code = self._codes.get(id(frame.f_code)) or self._describe(frame)
        tracer = frame.f_trace
        if type(tracer) is FrameRecord:  # a generator or a coroutine, which has run before
            if tracer.parent is parent and tracer.called_at == called_at:
                return tracer
            tracer = tracer.tracer
        if code.function is not None:
            applying = apply_frame(code, parent, called_at)
            self._on_frame(applying, frame)
            parent = parent if applying.function_call is None else applying
        record = FrameRecord(code, parent, called_at, tracer)
        if code.has_self or code.kind != "plain":
            self._on_frame(record, frame)
        frame.f_trace = record
        return record

    def _describe(self, frame: FrameType) -> CodeRecord:
        code = frame.f_code
        origin = origin_of(code.co_filename)
        has_self = code.co_argcount > 0 and code.co_varnames[0] == "self"
        if has_self and "locals" in code.co_names:  # reading `f_locals` would change a `locals()` dict that it has kept
            has_self = not source_of(code).keeps_locals()
        record = self._codes[id(code)] = CodeRecord(
            code,
            kind_of(frame) if origin == "torch" else "plain",
            origin,
            self._token,
            is_resumable=bool(code.co_flags & _RESUMABLE),
            has_self=has_self,
            is_wrapper=origin == "machinery" or code.co_flags & _TAKES_ANYTHING == _TAKES_ANYTHING,
            function=function_of(code),
        )
        if origin == "user":
            self._on_users_code(record, frame)
        return record


def frame_waiting_for_autograd(thread: int) -> FrameType | None:
    """The innermost frame in which a thread has handed over to autograd's engine."""
    frame = sys._current_frames().get(thread)
    while frame is not None and kind_of(frame) != "engine":
        frame = frame.f_back
    return frame
