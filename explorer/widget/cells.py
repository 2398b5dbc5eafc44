"""What widgets need to know about the notebook's cells."""

import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from IPython.core.getipython import get_ipython


class Follower(Protocol):
    """A widget. The methods are private there, so that they are not part of what users see."""

    def _before_cell(self, cell: str | None) -> None: ...
    def _catch_up(self) -> None: ...


followers: weakref.WeakSet[Follower] = weakref.WeakSet()


def follow(follower: Follower) -> None:
    """Tell `follower` of each cell, for as long as it is in `followers`."""
    followers.add(follower)
    if (shell := get_ipython()) is not None:
        shell.events.register("pre_run_cell", _before)  # IPython ignores a second registration
        shell.events.register("post_run_cell", _after)


def _before(info: Any) -> None:
    for follower in list(followers):
        follower._before_cell(info.cell_id)


def _after(result: object) -> None:
    for follower in list(followers):
        try:
            follower._catch_up()
        except Exception as error:  # the user's cell is not at fault, and would get this traceback every time
            followers.discard(follower)
            warnings.warn(f"A view is no longer refreshed, because of {error!r}. Show it again.", stacklevel=1)


def has_kernel() -> bool:
    """Whether a browser could be listening, unlike in a script or a terminal."""
    return getattr(get_ipython(), "kernel", None) is not None


def running_cell() -> str | None:
    """The id that the front end gave the cell that is running."""
    result = getattr(getattr(get_ipython(), "displayhook", None), "exec_result", None)
    return getattr(getattr(result, "info", None), "cell_id", None)


def between_cells(work: Callable[[], None]) -> None:
    """Run `work` on the thread that runs cells, once that is free.

    JupyterLab sends widgets' messages to a second thread of the kernel. Work that replays operators must not run
    there, beside a cell that is using the same tensors and random generators.
    """
    loop = getattr(getattr(get_ipython(), "kernel", None), "io_loop", None)
    if loop is None or threading.current_thread() is threading.main_thread():
        work()
    else:
        loop.add_callback(work)
