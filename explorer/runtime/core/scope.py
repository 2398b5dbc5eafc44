"""The variables that a trace's paths start from."""

import ctypes
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from explorer.runtime.core import notebook
from explorer.runtime.core.paths import Path, PathStep, follow, root_of, text_of
from explorer.runtime.core.source import origin_of, short_name


class Scope:
    """The variables of the frame that began a recording. It keeps a module's namespace, but never a frame."""

    def __init__(self, frame: FrameType, given: Mapping[str, Callable[[], Any]]) -> None:
        self.given = given  # the user's `captures=`
        self.code = frame.f_code
        self.line = frame.f_lineno
        self.globals = frame.f_globals
        self.is_function = bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)
        self.is_launcher = origin_of(frame.f_code.co_filename) == "machinery"  # the user's script is yet to start
        self._locals = {} if self.is_function else frame.f_locals
        # Modules and optimizers by their path's id, so that they can be found once a function's variables are gone.
        self.anchors: dict[int, tuple[Path, weakref.ref[Any]]] = {}
        self._frame = id(frame)
        self._cell = notebook.running_cell(self.globals)
        self.is_cell = self._cell is not None and not self.is_function
        self._own = {*self.code.co_varnames, *self.code.co_cellvars, *self.code.co_freevars}

    def frame(self) -> FrameType | None:
        """The frame, while it runs in this thread."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and not (id(frame) == self._frame and frame.f_code is self.code):
            frame = frame.f_back
        return frame

    def locals(self) -> dict[str, Any]:
        """The frame's local variables. A function has none once it has returned."""
        frame = self.frame() if self.is_function else None
        return variables_of(frame) if frame else self._locals

    def defined_in(self, root: Path) -> str | None:
        """The cell or file that last bound a path's first name before the recording."""
        step, key = root.step, root.key
        if step == "global":
            file = getattr(sys.modules.get(key[0]), "__file__", None)
            return file and short_name(file)
        if step != "variable":
            return None
        if self._cell is None or self._is_local(key):
            return short_name(self.code.co_filename)
        here = notebook.cell_number(self.code.co_filename) == self._cell and not self.is_function
        cell = notebook.last_binding(key, self._cell, self.line if here else 0)
        return None if cell is None else f"cell {cell}"

    def is_still_running_cell(self) -> bool:
        """Whether the recording was made in a notebook, and no other cell has started since."""
        return self._cell is not None and self._cell == notebook.running_cell(self.globals)

    def has_lost(self, path: Path) -> bool:
        """Whether a path starts at a local variable of a function that has returned."""
        root = root_of(path)
        return root.step == "local" or (root.step == "variable" and self._is_local(root.key) and self.frame() is None)

    def _is_local(self, name: str) -> bool:
        return self.is_function and name in self._own

    def lookup(self, name: str) -> Any:
        """A variable's value. Raises KeyError."""
        if self._is_local(name):
            return self.locals()[name]
        return self._locals[name] if name in self._locals else self.globals[name]


def resolve(path: Path, scope: Scope, known: dict[int, Any] | None = None) -> Any:
    """The object that a path leads to now. Raises LookupError if it leads nowhere.

    To resolve many paths at once, pass the same dict as `known`. It remembers the steps that they share.
    """
    if known is None:
        known = {}
    elif id(path) in known:
        return known[id(path)]
    parent, step, key = path.parent, path.step, path.key
    if id(path) in scope.anchors and scope.has_lost(path) and (anchor := scope.anchors[id(path)][1]()) is not None:
        found = anchor
    elif parent is None:
        found = _resolve_root(step, key, scope)
    elif step == "forwarded":
        found = resolve(key[1], scope, known)
    else:
        owner = resolve(parent, scope, known)
        try:
            found = follow(owner, step, resolve(key, scope, known) if step == "state" else key)
        except (AttributeError, TypeError, ValueError) as error:
            raise LookupError(text_of(path)) from error
    known[id(path)] = found
    return found


def _resolve_root(step: PathStep, key: Any, scope: Scope) -> Any:
    match step:
        case "variable":
            return scope.lookup(key)
        case "global":
            return vars(sys.modules[key[0]])[key[1]]
        case "given":
            try:
                return scope.given[key]()
            except Exception as error:
                raise LookupError(key) from error
    raise LookupError(key)


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A frame's variables, read without making the frame hold on to them."""
    variables = frame.f_locals
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return variables
    copy = dict(variables)
    # Before Python 3.13, `f_locals` is a snapshot that the frame keeps, so a `del` would no longer free a tensor. Empty
    # it, unless the code holds it as `locals()`, or a debugger is on, which would write it back to the variables.
    only_the_frames = sys.getrefcount(variables) <= 3  # the frame's, ours and this call's
    if type(variables) is dict and only_the_frames and sys.gettrace() is None:
        if sys.getprofile() is not None:  # else calling the profile function would take a new snapshot
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        variables.clear()
    return copy


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames of the user's own code at and above `frame`, outermost last."""
    while frame is not None:
        if origin_of(frame.f_code.co_filename) == "user":
            yield frame
        frame = frame.f_back
