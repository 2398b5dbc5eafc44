"""What each call of a module did, and which tensor a name stands for."""

import difflib
import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from explorer.analysis.memory import saved_memory
from explorer.graph.errors import ExplorerTypeError, ExplorerValueError
from explorer.graph.model import Graph, Shape

_Option = TypeVar("_Option")


class ModuleCall(NamedTuple):
    """One forward call. Amounts cover all that ran inside it, except `own_saved_bytes`."""

    module: str | None
    type: str
    parameters: int
    ops: int
    flops: int | None
    saved_bytes: int | None
    own_saved_bytes: int | None
    seconds: float | None
    input_shapes: tuple[Shape | None, ...]
    output_shapes: tuple[Shape | None, ...]
    method: str
    depth: int


def known_flops(graph: Graph, ops: Sequence[int]) -> int | None:
    """The sum of the FLOPs that are known; None, not 0, where all the work lacks a formula."""
    flops = [graph.ops[op].flops for op in ops]
    return sum(filter(None, flops)) or (None if None in flops else 0)


def module_calls(graph: Graph) -> list[ModuleCall]:
    """The forward calls of modules, in the order they began."""
    around: list[tuple[int, ...]] = []  # for each call, the module calls of its forward pass that it is or is in
    inside: dict[int, list[int]] = {}  # the operators of each module call
    for index, call in enumerate(graph.calls):
        outer = () if call.parent is None or call.phase != "forward" else around[call.parent]
        if call.kind == "module" and call.phase == "forward":
            outer, inside[index] = (*outer, index), []
        around.append(outer)
    for index, op in enumerate(graph.ops):
        for module_call in around[op.call]:
            inside[module_call].append(index)
    memory, sizes = saved_memory(graph), _parameters_by_module(graph)

    def saved(ops: Iterable[int]) -> int | None:
        return None if memory.peak is None else sum(memory.by_op.get(op, 0) for op in ops)

    def shapes(values: tuple[int | None, ...]) -> tuple[Shape | None, ...]:
        return tuple(None if value is None else graph.values[value].shape for value in values)

    def row(index: int, ops: list[int]) -> ModuleCall:
        call = graph.calls[index]
        times = [seconds for op in ops if (seconds := graph.ops[op].seconds) is not None]
        return ModuleCall(
            module=call.module,
            type=call.name,
            parameters=sizes[call.module],
            ops=len(ops),
            flops=known_flops(graph, ops),
            saved_bytes=saved(ops),
            own_saved_bytes=saved(op for op in ops if around[graph.ops[op].call][-1] == index),
            seconds=sum(times) if times else None,
            input_shapes=shapes(call.inputs),
            output_shapes=shapes(call.outputs),
            method=call.method or "forward",
            depth=len(around[index]) - 1,
        )

    return [row(index, ops) for index, ops in inside.items()]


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
    elif not (found := [value for name, value in graph.variables if name.startswith((f"{key}.", f"{key}["))]):
        found = [index for index, value in enumerate(graph.values) if value.name == key]
        found = found[-1:] if found and graph.values[found[0]].role == "gradient" else found[:1]
    if not found:
        raise ExplorerValueError(_not_found(graph, str(key)))
    return _choose(found, output, "output", f"`{key}` holds {len(found)} tensors")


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
