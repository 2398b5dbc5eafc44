"""The ways to get a `Trace`: recording code, or opening a file."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from explorer.api.trace import Trace
from explorer.graph.errors import ExplorerError, ExplorerTypeError
from explorer.runtime.naming.paths import Path
from explorer.runtime.recording.options import Options, checked
from explorer.runtime.recording.session import Session, traced_frame
from explorer.runtime.values.live import Live

if TYPE_CHECKING:
    from explorer.runtime.shapes.tracing import MetaSession

_latest: Trace | None = None


class Recording:
    """The context manager that `trace` gives. Each `with` makes a new Trace."""

    def __init__(self, options: Options, name: str = "trace", reads: Iterable[Path] = ()) -> None:
        """`reads` are the paths to what the code reads, which are captures if they are scalars."""
        self._options, self._name, self._reads = options, name, tuple(reads)
        self._running: tuple[Session, Trace] | None = None

    def __enter__(self) -> Trace:
        trace = Trace(_unfinished)
        self._running = Session(traced_frame(sys._getframe(1)), self._options, self._reads), trace
        return trace

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        global _latest
        assert self._running is not None
        (session, trace), self._running = self._running, None
        session.finish(_failure(error), traceback)
        trace._source = functools.partial(Live, session, self._name)
        _latest = trace


class MetaRecording:
    """Like `Recording`, but from shapes alone, and it leaves everything as it was."""

    def __init__(self, options: Options, name: str = "trace", reads: Iterable[Path] = ()) -> None:
        self._options, self._name, self._reads = options, name, tuple(reads)
        self._running: tuple[MetaSession, Trace] | None = None

    def __enter__(self) -> Trace:
        session, trace = self._prepare(traced_frame(sys._getframe(1)))
        session.begin(self._reads)
        return trace

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        global _latest
        assert self._running is not None
        (session, trace), self._running = self._running, None
        trace._source = session.finish(self._name, _failure(error), traceback)
        _latest = trace

    def call(self, frame: FrameType, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        """Record one call, as if `frame` had made it."""
        session, trace = self._prepare(frame)
        with contextlib.ExitStack() as stack:
            fn, args, kwargs = session.begin_call(fn, args, kwargs)
            stack.push(self)
            fn(*args, **kwargs)
        return trace

    def _prepare(self, frame: FrameType) -> "tuple[MetaSession, Trace]":
        from explorer.runtime.shapes.tracing import MetaSession  # brings sympy, which `import explorer` should not

        self._running = MetaSession(frame, self._options), Trace(_unfinished)
        return self._running


def _failure(error: BaseException | None) -> BaseException | None:
    left_normally = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
    return None if left_normally else error


def _unfinished() -> Live:
    raise ExplorerError("This trace is still being recorded. Ask for its results after the `with` block.")


def trace(
    *,
    stats: bool = False,
    keep: str | Iterable[str] = (),
    time: bool = False,
    step: int | None = None,
    captures: Mapping[str, Callable[[], Any]] | None = None,
    max_ops: int = 1_000_000,
) -> Recording:
    """Record the code in a `with` block, which runs as it would otherwise.

    `stats` measures every tensor, `keep` copies the tensors of the modules that match these globs, and `time` times
    each operator. `step` records only that optimizer step, counted from 1, and what led to it. `captures` names
    tensors that no variable leads to. After `max_ops` operators the code runs on unrecorded.

    >>> import explorer, torch
    >>> x = torch.ones(2, 3)
    >>> with explorer.trace() as step:
    ...     y = x @ x.T
    >>> step.ops()[["op", "call", "flops"]].values.tolist()
    [['aten.permute.default', '.T', 0], ['aten.mm.default', '@', 24]]
    """
    return Recording(checked(stats=stats, keep=keep, time=time, step=step, captures=captures, max_ops=max_ops))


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
    name = getattr(fn, "__name__", type(fn).__name__)
    return MetaRecording(checked(), str(name)).call(sys._getframe(1), fn, args, kwargs)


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
