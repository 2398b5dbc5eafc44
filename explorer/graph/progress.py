"""The progress line of everything that may take long: `until="nan"`, `influence` and `plan_memory`."""

import sys
import time
from typing import Any

SECONDS_QUIET = 2.0  # before the first line, so that short work shows none
_SECONDS_BETWEEN_UPDATES = 0.5
_SECONDS_BETWEEN_LOG_LINES = 30.0


class ProgressLine:
    """One line that a notebook or a terminal overwrites, and that `close` removes. A log file gets few lines."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._next_update = self._start + SECONDS_QUIET
        # In a notebook the line is an output of its own, since text on stderr would leave an empty red box behind.
        self._in_notebook = type(sys.stderr).__module__.startswith(("ipykernel", "google.colab"))
        self._notebook_output: Any = None
        self._terminal_width = 0  # of the longest line that was printed

    @property
    def seconds(self) -> float:
        """The time since the work began."""
        return time.monotonic() - self._start

    def show(self, line: str) -> None:
        """Show this line, unless it is too early for an update."""
        now = time.monotonic()
        if now < self._next_update:
            return
        self._next_update = now + _SECONDS_BETWEEN_UPDATES
        if self._notebook_output is not None:
            self._notebook_output.update({"text/plain": line}, raw=True)
        elif self._in_notebook:
            from IPython.display import display

            self._notebook_output = display({"text/plain": line}, raw=True, display_id=True)
        elif sys.stderr.isatty():
            self._terminal_width = max(len(line), self._terminal_width)
            print(f"\r{line:{self._terminal_width}}", end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)
            self._next_update = now + _SECONDS_BETWEEN_LOG_LINES

    def close(self) -> None:
        """Remove the line."""
        if self._notebook_output is not None:
            self._notebook_output.update({}, raw=True)
        elif self._terminal_width:
            print(f"\r{'':{self._terminal_width}}\r", end="", file=sys.stderr, flush=True)
        self._notebook_output, self._terminal_width = None, 0
