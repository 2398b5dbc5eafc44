"""The ways to get a `Trace`: recording code, or opening a file."""

import contextlib
import dis
import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, ParamSpec

from explorer.api.first_nan import step_of_first_nan, suspects_nan
from explorer.api.trace import Trace
from explorer.graph.errors import ExplorerError, ExplorerTypeError
from explorer.runtime.core.paths import Path
from explorer.runtime.recording.installation import interrupt_safe_exit
from explorer.runtime.recording.launching import Terminated
from explorer.runtime.recording.options import MAX_OPS, Options, checked_options
from explorer.runtime.recording.session import Session, Stopped, running_session, traced_frame
from explorer.runtime.replay.experiments import run_experiments, skip_experiments
from explorer.runtime.replay.live import LiveTrace

if TYPE_CHECKING:
    from explorer.runtime.fake.tracing import MetaSession

_Parameters = ParamSpec("_Parameters")
_latest: Trace | None = None


class _Running(NamedTuple):
    """A `with` block that has been entered."""

    session: "Session | MetaSession"
    trace: Trace
    name: Callable[[], str]  # a function, since reading the name from the bytecode is slow


class Recording:
    """The context manager that `trace` gives. Each `with` makes a new Trace."""

    def __init__(
        self, options: Options, name: str | None = None, reads: Iterable[Path] = (), *, meta: bool = False
    ) -> None:
        """`reads` are the variables and attributes that the code reads. Python scalars among them become captures."""
        self._options, self._name, self._reads, self._meta = options, name, tuple(reads), meta
        self._running: _Running | None = None
        self._outer: Session | None = None  # the session of a `with` block around this one
        self._meta_session: MetaSession | None = None
        self._is_entered = False

    def __enter__(self) -> Trace:
        self._outer, self._is_entered = running_session(), True
        frame = traced_frame(sys._getframe(1))
        if not self._meta:
            return self._start_trace(Session(frame, self._options, self._reads), frame)
        session = self._meta_session = _meta_session(frame, self._options)
        try:
            session.begin(self._reads)
        except BaseException:
            self._abandon()
            raise
        return self._start_trace(session, frame)

    @interrupt_safe_exit
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        global _latest
        assert self._running is not None
        session, trace, name = self._running
        self._running = None
        found_nan = False
        if isinstance(session, Session):
            log = session.finish(_real_error(error), traceback)
            found_nan = suspects_nan(log)
            assemble = step_of_first_nan if found_nan else LiveTrace
            trace._source = lambda: assemble(log, name())
        else:
            trace._source = session.finish(name(), _real_error(error), traceback)
        _latest = trace
        self._meta_session, self._is_entered = None, False
        source = trace._source
        if isinstance(error, KeyboardInterrupt | Terminated):  # the user wants no more work done
            if self._options.check and callable(source):
                trace._source = lambda: skip_experiments(source())
        elif (self._options.check or found_nan) and callable(source):  # these need the tensors as they are now
            live = source()
            trace._source = lambda: live
            if self._options.check:
                run_experiments(live)
        return isinstance(error, Stopped)

    def _abandon(self) -> None:
        """Remove the hooks and modes that an interrupt has left installed. `interrupt_safe_exit` calls this."""
        if self._meta_session is not None:
            self._meta_session.abandon()
        elif self._is_entered and (session := running_session()) and session is not self._outer:
            session.abandon()
        self._running, self._outer, self._meta_session, self._is_entered = None, None, None, False

    def _start_trace(self, session: "Session | MetaSession", frame: FrameType) -> Trace:
        trace, code, at = Trace(_unfinished), frame.f_code, frame.f_lasti
        self._running = _Running(session, trace, lambda: self._name or _variable_after(code, at) or "trace")
        return trace


def _meta_session(frame: FrameType, options: Options) -> "MetaSession":
    from explorer.runtime.fake.tracing import MetaSession  # brings sympy, which `import explorer` should not

    return MetaSession(frame, options)


def _variable_after(code: CodeType, at: int) -> str | None:
    """The variable that takes an instruction's result, as in `with ... as step`."""
    following = next((each for each in dis.get_instructions(code) if each.offset > at), None)
    if following is None or not following.opname.startswith("STORE_") or following.opname == "STORE_ATTR":
        return None
    return following.argrepr.partition(",")[0] or None


def _keywords_only(function: Callable[_Parameters, Recording]) -> Callable[_Parameters, Recording]:
    """Refuses positional arguments with a hint, since other tracers are called with a model and its inputs."""

    @functools.wraps(function)
    def checking(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Recording:
        if args:
            raise ExplorerTypeError(
                f"trace takes only keyword options, not a {type(args[0]).__name__}. "
                "It records a block of code: `with explorer.trace() as step: model(batch)`."
            )
        return function(*args, **kwargs)

    return checking


def _real_error(error: BaseException | None) -> BaseException | None:
    """The exception that ended the block, unless it only closed a generator or was `sys.exit(0)`."""
    left_normally = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
    return None if left_normally else error


def _unfinished() -> LiveTrace:
    raise ExplorerError("This trace is still being recorded. Ask for its results after the `with` block.")


@_keywords_only
def trace(
    *,
    stats: bool = False,
    keep: str | Iterable[str] = (),
    time: bool = False,
    step: int | range | None = None,
    captures: Mapping[str, Callable[[], Any]] | None = None,
    max_ops: int = MAX_OPS,
    check: bool = False,
    compile: bool = False,
    stop: bool = False,
    until: Literal["nan"] | None = None,
) -> Recording:
    """Record the code in a `with` block, which runs as it would otherwise.

    `stats` measures every tensor, `keep` copies the tensors of the modules that match these globs, and `time` times
    lines and operators. `step` records only that step, counted from 1, or a range, and `stop` then leaves the
    block. `until="nan"` leaves it at the first step whose loss or gradients are not finite, and records that step.
    `captures` names tensors that no variable leads to. After `max_ops` operators the code runs on unrecorded.
    `check` adds statistics and the checks that need values. `compile` shows how `torch.compile` divides the code.

    >>> import explorer, torch
    >>> x = torch.ones(2, 3)
    >>> with explorer.trace() as step:
    ...     y = x @ x.T
    >>> step.ops()[["op", "call", "flops"]].values.tolist()
    [['aten.permute.default', '.T', 0], ['aten.mm.default', '@', 24]]
    """
    return Recording(
        checked_options(
            stats=stats,
            keep=keep,
            time=time,
            step=step,
            captures=captures,
            max_ops=max_ops,
            check=check,
            compile=compile,
            stop=stop,
            until=until,
        )
    )


def trace_meta(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Trace:
    """Trace `fn(*args, **kwargs)` from shapes alone. Nothing is allocated, and afterwards all is as it was.

    The arguments may hold MetaInfos and tensors. A model may be real, on the meta device, or built by `fn`.

    >>> import explorer, torch
    >>> with torch.device("meta"):
    ...     model = torch.nn.Linear(100_000, 100_000)
    >>> batch = explorer.MetaInfo((512, 100_000), torch.float32, True)
    >>> step = explorer.trace_meta(lambda x: model(x).relu().sum().backward(), batch)
    >>> step.flops, step.saved_bytes
    (20480000000000, 409600000)
    """
    if not callable(fn):
        raise ExplorerTypeError(f"trace_meta takes a function or a module first, not a {type(fn).__name__}.")
    frame, options = sys._getframe(1), checked_options()
    recording = Recording(options, str(getattr(fn, "__name__", type(fn).__name__)))
    session = _meta_session(frame, options)
    try:
        with contextlib.ExitStack() as stack:
            fn, args, kwargs = session.begin_call(fn, args, kwargs)
            step = recording._start_trace(session, frame)
            stack.push(recording)
            fn(*args, **kwargs)
    finally:
        session.abandon()
    return step


def last() -> Trace:
    """The trace that was recorded last, also if its code raised.

    >>> import explorer, torch
    >>> with explorer.trace() as step:
    ...     x = torch.ones(2)
    >>> explorer.last() is step
    True
    """
    if _latest is None:
        raise ExplorerError("Nothing has been traced yet. Put %%trace on a cell, or use `with explorer.trace():`.")
    return _latest


def load(path: str | os.PathLike[str], *, trust: bool = False) -> Trace:
    """Open a `.explorer.json`, `.pt2` or TorchScript file. TorchScript can run the file's code, so it needs `trust`.

    >>> import explorer, tempfile, torch
    >>> with explorer.trace() as step:
    ...     x = torch.ones(2) * 3
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     step.save(f"{folder}/step.explorer.json")
    ...     explorer.load(f"{folder}/step.explorer.json").ops().equals(step.ops())
    True
    """
    from explorer.readers import files

    return Trace(files.read(path, trust=trust))
