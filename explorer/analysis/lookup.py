"""Finds the tensor that a key of `Trace.value` refers to."""

import difflib
import numbers
from collections.abc import Sequence
from typing import TypeVar

from explorer.graph.errors import ExplorerTypeError, ExplorerValueError
from explorer.graph.model import Graph

_Option = TypeVar("_Option")


def find_value(graph: Graph, key: object, call: int | None, output: int | None) -> int:
    """The id of the tensor that `key` means: an id, a variable, a module's output, or any other tensor's name."""
    if isinstance(key, bool) or not isinstance(key, numbers.Integral | str):
        raise ExplorerTypeError(
            f"Give a tensor's id, a variable's name or a module's path, not a {type(key).__name__}."
        )
    calls = [found for found in graph.calls if (found.kind, found.phase, found.module) == ("module", "forward", key)]
    variables = dict(graph.variables)
    if isinstance(key, str) and calls and (key not in variables or call is not None or output is not None):
        outputs = _choose(calls, call, "call", f"`{key}` ran {len(calls)} times").outputs
        chosen = _choose(outputs, output, "output", f"`{key}` returned {len(outputs)} tensors")
        if chosen is None:
            raise ExplorerValueError(f"That output of `{key}` is no tensor that the trace saw.")
        return chosen
    if call is not None:
        raise ExplorerValueError(f"call= chooses among a module's calls, and {key!r} is no module that ran.")
    if not isinstance(key, str):
        if not 0 <= int(key) < len(graph.values):
            raise ExplorerValueError(f"There is no tensor {key}: this trace has {len(graph.values)}, counted from 0.")
        found = [int(key)]
    elif key in variables:
        found = [variables[key]]
    else:
        found = [value for name, value in graph.variables if name.startswith((f"{key}.", f"{key}["))]
        found = found or _tensor_named(graph, key)
    if not found:
        raise ExplorerValueError(_not_found(graph, str(key)))
    return _choose(found, output, "output", f"`{key}` holds {len(found)} tensors")


def _tensor_named(graph: Graph, name: str) -> list[int]:
    """The first version of the tensor with this name, if there is one. Of a gradient, it is the last version."""
    versions = [index for index, value in enumerate(graph.values) if value.name == name]
    return versions[-1:] if versions and graph.values[versions[0]].role == "gradient" else versions[:1]


def _not_found(graph: Graph, key: str) -> str:
    known = {*dict(graph.variables), *(call.module for call in graph.calls), *(each.name for each in graph.captures)}
    close = difflib.get_close_matches(key, [name for name in known if name], 3)
    hint = f" Did you mean {' or '.join(f'`{name}`' for name in close)}?" if close else ""
    if graph.is_truncated:
        return f"`{key}` was not met before recording stopped at max_ops.{hint}"
    return f"`{key}` is no variable that the traced code assigned, and no module that ran.{hint}"


def _choose(options: Sequence[_Option], choice: int | None, keyword: str, fact: str) -> _Option:
    if not options:
        raise ExplorerValueError(f"{fact}.")
    if choice is None and len(options) == 1:
        return options[0]
    if not isinstance(choice, numbers.Integral) or not -len(options) <= choice < len(options):
        raise ExplorerValueError(f"{fact}. Choose with {keyword}=, from 0 to {len(options) - 1}.")
    return options[int(choice)]
