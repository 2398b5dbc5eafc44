"""Wall time: which lines of the user's code the time passes in, without our own overhead.

Python calls the profile function at each call and return (an *event*), and the time since the last event is charged
to the lines that are on the stack. Debuggers and coverage use the trace function, which is left alone. A thread samples
the stack during the stretches in which nothing is called. In a hot loop of Python the profile function would cost more
than the code, so it is removed, and the samples take over until the loop's function returns, or an operator or a module
starts.
"""

import functools
import inspect
import math
import sys
import threading
import time
from asyncio import BaseEventLoop
from collections.abc import Callable
from time import perf_counter, sleep
from types import CodeType, FrameType
from typing import Any

import torch

from explorer.runtime._torch.compiler import is_compiler_file, never_compile
from explorer.runtime.core.source import PACKAGE, origin_of
from explorer.runtime.recording import waits
from explorer.runtime.recording.installation import Installation
from explorer.runtime.recording.log import WallLog
from explorer.runtime.recording.records import Activity, FrameRecord, TimePlace, WaitRecord

_RESOLUTION = 20e-6  # a shorter stretch is added to the next one, since reading the stack costs microseconds
_SAMPLING_PERIOD = 2e-3
_HOT_EVENTS = 4000  # this many events without an operator make a hot loop
_EVENTS_TO_STAY_HOT = 200  # the same after a hot function has returned, since its caller may be a loop too
# From 3.12 on, Python instruments all code again whenever the profile function changes.
_CAN_REMOVE_CHEAPLY = sys.version_info < (3, 12)
# Where the stack shows several activities, the first of these gets the time.
_PRECEDENCE: tuple[Activity, ...] = ("overhead", "compile", "import", "loader", "iterator")
_EVENT_LOOP = id(BaseEventLoop.run_forever.__code__), id(BaseEventLoop.run_until_complete.__code__)
_DATA_FOLDER, _MODULE_FOLDERS = torch.utils.data.__path__[0], (torch.nn.__path__[0], torch.optim.__path__[0])


class WallClock:
    """Charges the time from `start` on to `TimePlace`s. A *reading* is the time minus our own overhead so far."""

    def __init__(self, locate: Callable[[FrameType], tuple[FrameRecord | None, int]]) -> None:
        """For a frame that waits for a device, `locate` gives the frame's record and the present moment."""
        self.log = WallLog()
        self._overhead = self._overhead_before = 0.0  # so far, and when the log began
        self._event_cost, self._resolution = 0.0, _RESOLUTION
        self._root: FrameType | None = None
        self._locate, self._now, self._thread = locate, time.perf_counter, threading.get_ident()
        self._pauses, self._paused_at = 1, 0.0  # pauses nest
        self._charged_until = 0.0  # a reading
        self._event_count = 0  # since the last operator
        self._is_running = False
        self._is_removed_for_pause = False  # the profile function is off until `resume`
        self._call_starts: dict[int, float] = {}  # readings, by the id of a running frame
        self._samples: list[tuple[float, TimePlace]] = []

    def start(self, installation: Installation) -> None:
        """Run until the installation is removed."""

        def before_module(module: Any, args: Any) -> None:
            if (
                not torch.compiler.is_compiling()
                and self._event_count >= _HOT_EVENTS
                and threading.get_ident() == self._thread
            ):
                self.pause()
                self.resume(sys._getframe(1))

        never_compile(before_module, WallClock.on_event, _OnExit.__del__)
        sampler = threading.Thread(target=self._sample, name="explorer-clock", daemon=True)
        installation.add_forward_pre_hook(before_module)
        installation.on_removal(lambda: self._stop(sampler))
        self._event_cost = 0.0 if sys.getprofile() else WallClock._cost_of_event()
        self._is_running = True
        sampler.start()
        self._install_profile_function()
        self._paused_at = self._now()
        self._charged_until, self._pauses = self._paused_at - self._overhead, self._pauses - 1

    def switch(self, log: WallLog, root: FrameType | None) -> None:
        """While paused: end the log, and go on in another. Frames above `root` are no part of the traced code."""
        if self._is_running and self._samples:
            self._charge(self._paused_at - self._overhead, TimePlace("overhead", ()))
        self.log.overhead, self._overhead_before = self._overhead - self._overhead_before, self._overhead
        self.log, self._root, log.is_sampled = log, root, self.log.is_sampled

    @staticmethod
    @functools.cache
    def _cost_of_event() -> float:
        """The seconds that one event adds before and after `on_event` can read a clock."""
        clock = WallClock(lambda frame: (None, 0))
        clock._pauses, clock._resolution, clock._event_count = 0, math.inf, -sys.maxsize

        def four_events() -> int:
            return len("")

        plain = _least_seconds(four_events)
        try:
            sys.setprofile(clock.on_event)
            return max(_least_seconds(four_events, lambda: perf_counter() - clock._overhead) - plain, 0.0) / 4
        finally:
            sys.setprofile(None)

    def _stop(self, sampler: threading.Thread) -> None:
        if self._is_running:
            self._is_running, self._pauses = False, self._pauses + 1
        if sys.getprofile() == self.on_event:
            sys.setprofile(None)
        if sampler.is_alive():
            sampler.join()

    def pause(self) -> None:
        """Count the time from now until `resume` as our own overhead."""
        self._pauses += 1
        if self._pauses == 1:
            self._paused_at = self._now()
            if _CAN_REMOVE_CHEAPLY and sys.getprofile() == self.on_event:
                self._is_removed_for_pause = True
                sys.setprofile(None)

    def resume(self, frame: FrameType | None, operator_seconds: float = 0.0, cost: float = 0.0) -> None:
        """End a pause, of which an operator took `operator_seconds`. `cost` is overhead from outside the pause."""
        if self._pauses == 1 and self._is_running:
            log, is_traced_thread = self.log, threading.get_ident() == self._thread
            place = self._place_of(frame if is_traced_thread else sys._current_frames().get(self._thread))
            self._overhead += cost
            self._charge(self._paused_at - self._overhead, place)
            if operator_seconds:
                log.seconds[TimePlace("operator", place.lines)] += operator_seconds
            if is_traced_thread and self._is_removed_for_pause and sys.getprofile() is None:
                sys.setprofile(self.on_event)
            elif is_traced_thread and sys.getprofile() != self.on_event:
                self._install_profile_function(frame)
            self._is_removed_for_pause = False
            self._event_count, self._charged_until = 0, self._charged_until + operator_seconds
            self._overhead = self._now() - self._charged_until
        self._pauses -= 1

    def on_event(self, frame: FrameType, event: str, function: Any) -> None:
        """The profile function."""
        if self._pauses:
            return
        now, log = self._now() - self._overhead, self.log
        self._event_count += 1
        running: FrameType | None = frame
        wait = None
        if event == "call":
            running, self._call_starts[id(frame)] = frame.f_back, now
            wait = waits.CAUSES_BY_CODE.get(id(frame.f_code))
        elif event == "c_call":
            if function.__name__ in waits.COPYING_METHODS:
                wait = waits.cause_of_method(function, frame)
        elif event == "return":
            start, record = self._call_starts.pop(id(frame), None), frame.f_trace
            if start is not None and type(record) is FrameRecord:
                log.calls[record] += max(now - start, 0.0)
        is_hot = self._event_count >= _HOT_EVENTS and event in ("call", "c_call")
        if wait or is_hot or abs(now - self._charged_until) > self._resolution:
            self._pauses += 1
            try:
                place = self._place_of(running)
                self._charge(now, place)
                if wait and running and waits.counts_as_wait(running, place):
                    self._event_count = 0
                    log.waits.append(
                        WaitRecord(
                            wait, waits.prints_device_tensor(frame), *waits.callers(running), *self._locate(running)
                        )
                    )
                elif is_hot and running:
                    self._leave_to_sampler(running)
                now = self._charged_until
            finally:
                self._pauses -= 1
        self._overhead = self._now() - now + self._event_cost

    def _charge(self, now: float, place: TimePlace) -> None:
        """Charge the time up to the reading `now` to the places that were sampled, or else to `place`."""
        samples, self._samples = self._samples, []
        # The last sample also takes what follows it, since `place` may have only just been reached.
        last_place = samples[-1][1] if samples else place
        for until, sampled in [*samples[:-1], (now, last_place)]:
            if (seconds := min(until, now) - self._charged_until) > 0 and sampled.activity != "overhead":
                self.log.seconds[sampled] += seconds
                self._charged_until += seconds

    def _place_of(self, frame: FrameType | None) -> TimePlace:
        """The user's lines on the stack, innermost first, and what they are waiting for."""
        lines: list[tuple[int, int]] = []
        found, callee, root = set(), None, self._root
        can_await = root is not None and root.f_code.co_flags & inspect.CO_COROUTINE
        while frame is not None:
            code, kind = frame.f_code, _role_of_file(frame.f_code.co_filename)
            if kind == "user":
                lines.append((id(code), frame.f_lasti))
                self.log.codes[id(code)] = code
                if callee is not None and _is_iterator(callee):
                    found.add("iterator")
            elif kind and not (kind == "overhead" and lines):  # our frames above the user's code only launch it
                found.add(kind)
            if frame is root:
                break
            callee, frame = code, frame.f_back
            if can_await and (frame is None or id(frame.f_code) in _EVENT_LOOP):  # the block is waiting at an `await`
                callee, frame = None, root
        if "module" in found:  # an iterator that runs a model, or runs inside a model, loads no data
            found.discard("iterator")
        return TimePlace(next((each for each in _PRECEDENCE if each in found), "python"), tuple(lines))

    def _install_profile_function(self, frame: FrameType | None = None) -> None:
        """Install the profile function, unless a profiler has installed another."""
        if sys.getprofile() is not None:
            self.log.is_sampled, self._call_starts = True, {}
            return
        known, self._call_starts = self._call_starts, {}
        while frame is not None:  # calls and returns were missed while the profile function was off
            self._call_starts[id(frame)], frame = known.get(id(frame), self._charged_until), frame.f_back
        sys.setprofile(self.on_event)

    def _leave_to_sampler(self, frame: FrameType) -> None:
        """Leave a hot loop in `frame` to the sampler, unless a wait could then be missed."""
        is_plain = frame is not self._root and not frame.f_code.co_flags & inspect.CO_GENERATOR
        can_watch_exit = is_plain and frame.f_trace is None and sys.gettrace() is None
        if waits.may_wait_later(frame, frame if can_watch_exit else self._root):
            self._event_count = _HOT_EVENTS - _EVENTS_TO_STAY_HOT
            return
        if can_watch_exit:
            frame.f_trace = _OnExit(self._after_hot_function)
        sys.setprofile(None)

    def _after_hot_function(self, caller: FrameType | None) -> None:
        if not self._pauses and threading.get_ident() == self._thread and sys.getprofile() is None:
            self.pause()
            self.resume(caller)
            self._event_count = _HOT_EVENTS - _EVENTS_TO_STAY_HOT

    def _sample(self) -> None:
        while self._is_running:
            sleep(_SAMPLING_PERIOD)
            now, last = self._now() - self._overhead, self._charged_until
            if not self._pauses and now - last > _SAMPLING_PERIOD / 2:
                place, samples = self._place_of(sys._current_frames().get(self._thread)), self._samples
                if last == self._charged_until and place.activity != "overhead":
                    if samples and samples[-1][1] == place:
                        samples[-1] = now, place
                    else:
                        samples.append((now, place))


def _least_seconds(action: Callable[[], object], clock: Callable[[], float] = perf_counter) -> float:
    """The time of a short action at its fastest, which other processes cannot spoil."""
    times = []
    for _ in range(10):
        start = clock()
        for _ in range(20):
            action()
        times.append(clock() - start)
    return min(times) / 20


class _OnExit:
    """Runs an action when a function returns. It is put in the frame's `f_trace` slot, so it dies with the frame."""

    def __init__(self, action: Callable[[FrameType | None], None]) -> None:
        self._action = action

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        pass

    def __del__(self) -> None:
        self._action(sys._getframe().f_back)


@functools.cache
def _role_of_file(filename: str) -> str | None:
    """What it means to have a frame of this file on the stack."""
    if origin_of(filename) == "user":
        return "user"
    if filename.startswith(_DATA_FOLDER):
        return "loader"
    if filename.startswith(_MODULE_FOLDERS):
        return "module"
    if filename.startswith("<frozen importlib"):
        return "import"
    if filename.startswith(PACKAGE):
        return "overhead"
    return "compile" if is_compiler_file(filename) else None


def _is_iterator(code: CodeType) -> bool:
    is_generator = bool(code.co_flags & inspect.CO_GENERATOR) and code.co_name != "<genexpr>"
    return (is_generator or code.co_name == "__next__") and origin_of(code.co_filename) in ("user", "library")
