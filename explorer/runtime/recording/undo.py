"""Undoes changes, whatever interrupts that.

Ctrl-C or a timeout can land between any two instructions. So each undo step is added before its change is made, and
must be harmless both if the change was never made and if the step runs twice.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


class UndoStack:
    """Undo steps, which `run` takes in reverse order."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def add(self, step: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """Add a step, with its arguments."""
        self._steps.append(functools.partial(step, *args, **kwargs))

    def run(self) -> None:
        """Run all steps, and then raise any error. An interrupted step is repeated; one that fails twice is dropped."""
        try:
            while self._steps:
                try:
                    self._steps[-1]()
                except Exception:  # this may be a timeout from a signal handler, and no fault of the step
                    with contextlib.suppress(Exception):
                        self._steps[-1]()
                    self._steps.pop()
                    raise
                self._steps.pop()
        finally:
            if self._steps:
                self.run()
