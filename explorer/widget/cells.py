"""What widgets need to know about the notebook's cells."""

import os
import re
import sys
import threading
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from IPython.core.getipython import get_ipython

from explorer.graph.view import CellRun


class Follower(Protocol):
    """A widget that is told when cells run. The methods are private, to keep them out of the widget's public API."""

    def _before_cell(self, cell: str | None) -> None: ...
    def _catch_up(self) -> None: ...


followers: weakref.WeakSet[Follower] = weakref.WeakSet()
_cell_ids: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()  # by shell and execution count


def follow(follower: Follower) -> None:
    """Call `follower` before and after each cell, for as long as it is in `followers`."""
    followers.add(follower)
    if (shell := get_ipython()) is not None:
        listen(shell)


def listen(shell: Any) -> None:
    """Register the callbacks that IPython calls before and after each cell."""
    shell.events.register("pre_run_cell", _before_cell_run)  # IPython ignores a second registration
    shell.events.register("post_run_cell", _after_cell_run)


def stop_listening(shell: Any) -> None:
    """Undo `listen`, unless widgets still depend on it."""
    if not followers and _after_cell_run in shell.events.callbacks["post_run_cell"]:
        shell.events.unregister("pre_run_cell", _before_cell_run)
        shell.events.unregister("post_run_cell", _after_cell_run)


def runs(names: Iterable[str | None]) -> tuple[CellRun, ...]:
    """For each name such as `cell 4`, the checksum and id by which the viewer finds that cell. Files are skipped."""
    if (shell := get_ipython()) is None or shell.history_manager is None:
        return ()
    _note_id(_running_result())
    sources, ids = shell.history_manager.input_hist_raw, _cell_ids.get(shell, {})
    counts = sorted(int(found[1]) for name in set(names) if (found := re.fullmatch(r"cell (\d+)", name or "")))
    return tuple(
        CellRun(f"cell {count}", zlib.crc32(sources[count].strip().encode(errors="replace")), ids.get(count))
        for count in counts
        if count < len(sources)
    )


def _note_id(result: Any) -> None:
    if result is not None and result.execution_count is not None and (cell := _id_of(result.info)) is not None:
        _cell_ids.setdefault(get_ipython(), {})[result.execution_count] = cell


def _id_of(info: object) -> str | None:
    """The front end's id for a cell. Colab sends it under a key of its own, which IPython does not read."""
    metadata = _kernel_request().get("metadata", {})
    cell: str | None = getattr(info, "cell_id", None) or metadata.get("colab", {}).get("cell_id")
    return cell


def _kernel_request() -> dict[str, Any]:
    """The message that the kernel is working on."""
    return getattr(get_ipython(), "parent_header", None) or {}


def _before_cell_run(info: Any) -> None:
    for follower in list(followers):
        follower._before_cell(_id_of(info))


def _after_cell_run(result: object) -> None:
    _note_id(result)
    for follower in list(followers):
        try:
            follower._catch_up()
        except Exception as error:  # the user's cell is not at fault, and would get this traceback every time
            followers.discard(follower)
            warnings.warn(f"A view is no longer refreshed, because of {error!r}. Show it again.", stacklevel=1)


def has_kernel() -> bool:
    """Whether a browser could be listening, unlike in a script or a terminal."""
    return getattr(get_ipython(), "kernel", None) is not None


def is_unattended() -> bool:
    """Whether a program such as nbconvert runs the cell.

    Such a program sends no cell id, and forbids `input()`. Voila does the same, but then hands the kernel to a browser.
    """
    no_input = _kernel_request().get("content", {}).get("allow_stdin") is False
    return no_input and running_cell() is None and not any(name.startswith("VOILA_") for name in os.environ)


def in_colab() -> bool:
    """Whether this is Colab's kernel, which imports its own package as it starts."""
    return "google.colab.output" in sys.modules


def running_cell() -> str | None:
    """The id that the front end gave the cell that is running."""
    return _id_of(getattr(_running_result(), "info", None))


def _running_result() -> Any:
    """IPython's ExecutionResult for the cell that is running."""
    return getattr(getattr(get_ipython(), "displayhook", None), "exec_result", None)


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
