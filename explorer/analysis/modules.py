"""What each call of a module did, and which tensor a name stands for."""

import difflib
import numbers
from collections import Counter
from typing import Any, NamedTuple

from explorer.analysis.memory import saved_memory
from explorer.graph.errors import ExplorerTypeError, ExplorerValueError
from explorer.graph.model import Graph, Shape


class ModuleCall(NamedTuple):
    """One forward call. Amounts cover all that ran inside it, except `own_saved_bytes`."""

    module: str | None
    type: str
    method: str
    depth: int
    input_shapes: tuple[Shape | None, ...]
    output_shapes: tuple[Shape | None, ...]
    parameters: int
    ops: int
    flops: int | None
    saved_bytes: int | None
    own_saved_bytes: int | None
    seconds: float | None


def _add(total: Any, amount: Any) -> Any:
    return total if amount is None else amount if total is None else total + amount


def module_calls(graph: Graph) -> list[ModuleCall]:
    """The forward calls of modules, in the order they began."""
    calls, memory = graph.calls, saved_memory(graph)
    nearest: list[int | None] = []  # the module call at or around each call
    depths: list[int] = []
    for index, call in enumerate(calls):
        around = None if call.parent is None else nearest[call.parent]
        nearest.append(index if call.kind == "module" else around)
        depths.append(0 if around is None else depths[around] + 1)
    totals: list[list[Any]] = [[0, None, 0, None] for _ in calls]  # operators, FLOPs, saved bytes, seconds
    own: Counter[int | None] = Counter()
    for index, op in enumerate(graph.ops):
        saved = memory.by_op.get(index, 0)
        own[nearest[op.call]] += saved
        totals[op.call] = list(map(_add, totals[op.call], (1, op.flops or None, saved, op.seconds)))
    counted = [True] * len(calls)  # no operator inside has unknown FLOPs
    for op in graph.ops:
        counted[op.call] = counted[op.call] and op.flops is not None
    for index in range(len(calls) - 1, 0, -1):
        parent = calls[index].parent or 0
        if calls[index].phase == "forward":
            totals[parent] = list(map(_add, totals[parent], totals[index]))
            counted[parent] = counted[parent] and counted[index]
    sizes = _parameters_by_module(graph)

    def shapes(values: tuple[int | None, ...]) -> tuple[Shape | None, ...]:
        return tuple(None if value is None else graph.values[value].shape for value in values)

    rows, measured = [], memory.peak is not None
    for index, call in enumerate(calls):
        if call.kind == "module" and call.phase == "forward":
            count, flops, saved, seconds = totals[index]
            rows.append(
                ModuleCall(
                    call.module, call.name, call.method or "forward", depths[index], shapes(call.inputs),
                    shapes(call.outputs), sizes[call.module], count, 0 if flops is None and counted[index] else flops,
                    saved if measured else None, own[index] if measured else None, seconds,
                )
            )  # fmt: skip
    return rows


def _parameters_by_module(graph: Graph) -> Counter[str | None]:
    """Elements under each module path. A tied weight counts once in a module that holds it twice."""
    sizes: Counter[str | None] = Counter()
    for state in graph.states:
        if state.role == "parameter":
            names = state.name, *state.tied_to
            for path in {name[:end] for name in names for end, letter in enumerate(name) if letter == "."}:
                sizes[path] += state.numel or 0
    return sizes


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
        return _choose(outputs, output, "output", f"`{key}` returned {len(outputs)} tensors")  # type: ignore[no-any-return]
    if call is not None:
        raise ExplorerValueError(f"call= chooses among a module's calls, and {key!r} is no module that ran.")
    if not isinstance(key, str):
        if not 0 <= int(key) < len(graph.values):
            raise ExplorerValueError(f"There is no tensor {key}: this trace has {len(graph.values)}, counted from 0.")
        found = [int(key)]
    elif key in variables:
        found = [variables[key]]
    elif not (found := [value for name, value in graph.variables if name.startswith((f"{key}.", f"{key}["))]):
        found = [index for index, value in enumerate(graph.values) if value.name == key]
        found = found[-1:] if found and graph.values[found[0]].role == "gradient" else found[:1]
    if not found:
        known = {*variables, *(each.module for each in graph.calls), *(capture.name for capture in graph.captures)}
        close = difflib.get_close_matches(str(key), [name for name in known if name], 3)
        hint = f" Did you mean {' or '.join(f'`{name}`' for name in close)}?" if close else ""
        if graph.is_truncated:
            raise ExplorerValueError(f"`{key}` was not met before recording stopped at max_ops.{hint}")
        raise ExplorerValueError(f"`{key}` is no variable that the traced code assigned, and no module that ran.{hint}")
    return _choose(found, output, "output", f"`{key}` holds {len(found)} tensors")  # type: ignore[no-any-return]


def _choose(options: Any, choice: int | None, keyword: str, fact: str) -> Any:
    if not options:
        raise ExplorerValueError(f"{fact}.")
    if choice is None and len(options) == 1:
        return options[0]
    if not isinstance(choice, numbers.Integral) or not -len(options) <= choice < len(options):
        raise ExplorerValueError(f"{fact}. Choose with {keyword}=, from 0 to {len(options) - 1}.")
    return options[choice]
