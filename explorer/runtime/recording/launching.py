"""Runs a script as `python script.py` would, inside a recording."""

import contextlib
import os
import signal
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

from explorer.graph.errors import ExplorerValueError


class Terminated(SystemExit):
    """Raised in the script at SIGTERM. Unlike the script's own `sys.exit`, it means that the code was cut short."""

    def __str__(self) -> str:
        return "the process was sent SIGTERM"


class Script:
    """A Python file and its arguments."""

    def __init__(self, path: Path, arguments: Sequence[str]) -> None:
        try:
            self._source = path.read_bytes()
        except OSError as error:
            raise ExplorerValueError(f"Cannot read the script {path}: {error.strerror}. Check the path.") from error
        self.path = path.absolute()
        self._argv = [str(path), *arguments]
        self._main = types.ModuleType("__main__")
        self._main.__file__ = str(self.path)

    @contextlib.contextmanager
    def as_main(self) -> Iterator[None]:
        """Give the script its arguments, its folder on the path, and the name `__main__`."""
        before = sys.argv, sys.path[:], sys.modules["__main__"]
        sys.argv, sys.modules["__main__"] = self._argv, self._main
        sys.path.insert(0, str(self.path.resolve().parent))
        try:
            with _ending_on_sigterm(self._main):
                yield
        finally:
            sys.argv, sys.path[:], sys.modules["__main__"] = before

    def compile(self) -> types.CodeType:
        """The script's code. It raises SyntaxError as Python would."""
        return compile(self._source, self.path, "exec", dont_inherit=True)

    def run(self, code: types.CodeType) -> int:
        """Run the script's code, and give the status that it exits with. Any other exception is raised."""
        try:
            exec(code, vars(self._main))
        except Terminated:
            raise
        except SystemExit as request:
            if isinstance(request.code, int | None):
                return int(request.code or 0)
            print(request.code, file=sys.stderr)
            return 1
        return 0

    def report(self, error: BaseException) -> int:
        """Print the script's exception as Python does, and give the exit status for it."""
        if isinstance(error, Terminated):  # SIGTERM ends Python without a message
            return 128 + signal.SIGTERM
        entry = error.__traceback__
        while entry is not None and entry.tb_frame.f_globals is not vars(self._main):
            entry = entry.tb_next
        sys.excepthook(type(error), error.with_traceback(entry), entry)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


@contextlib.contextmanager
def _ending_on_sigterm(script: types.ModuleType) -> Iterator[None]:
    """Turn SIGTERM into an exception, so that the trace is saved. torchrun sends it to all ranks when one fails."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    process = os.getpid()

    def end(number: int, frame: types.FrameType | None) -> None:
        if os.getpid() != process:  # A forked worker dies as it would have.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        while frame is not None:
            if frame.f_globals is vars(script):  # Once the script has ended, saving is left to finish.
                raise Terminated(128 + number)
            frame = frame.f_back

    signal.signal(signal.SIGTERM, end)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
