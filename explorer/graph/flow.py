"""How tensors flow between a graph's operators."""

import bisect
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, TypeVar

from explorer.graph.model import Call, Graph, Op

_Vertex = TypeVar("_Vertex")
EdgeKind = Literal["data", "alias", "saved"]
# The name prefixes of the operators whose results hold arbitrary data until they are written.
UNINITIALISED_OPS = ("aten.empty", "aten.new_empty", "aten.resize_")
_SHAPE_ONLY = re.compile(r"aten\.(?:(?:empty|zeros|ones|full|rand|randn|randint)_like|new_\w+|sym_\w+)\.")


def sizes(graph: Graph, value: int) -> tuple[int, ...]:
    """A tensor's shape, with 0 for each size that is not a known number."""
    return tuple([size if isinstance(size, int) else 0 for size in graph.values[value].shape or ()])


def numel(graph: Graph, value: int) -> int:
    """How many elements a tensor has, or 0 if one of its sizes is not known."""
    return math.prod(sizes(graph, value))


@functools.cache
def reads_data(operator: str) -> bool:
    """Whether the operator of this name reads more of its inputs than their shape. `zeros_like` does not."""
    return not _SHAPE_ONLY.match(operator)


def written_through_alias(graph: Graph, value_id: int) -> bool:
    """Whether this version of a tensor exists only because another view of its memory was written."""
    value = graph.values[value_id]
    return value.producer is not None and value_id not in graph.ops[value.producer].outputs


def reachable(starts: Iterable[_Vertex], neighbours: Callable[[_Vertex], Iterable[_Vertex]]) -> set[_Vertex]:
    """The `starts`, their neighbours, the neighbours of those, and so on."""
    found = set(starts)
    waiting = list(found)
    while waiting:
        for each in neighbours(waiting.pop()):
            if each not in found:
                found.add(each)
                waiting.append(each)
    return found


def parents(graph: Graph, value: int) -> tuple[int, ...]:
    """The inputs of the operator that made a tensor, and the version of the tensor that this one replaced."""
    record = graph.values[value]
    inputs = () if record.producer is None else graph.ops[record.producer].inputs
    return inputs if record.previous is None else (*inputs, record.previous)


def forward_sources(graph: Graph, values: Iterable[int], through: Callable[[int], bool] | None = None) -> set[int]:
    """These tensors, and all that the forward pass computed them from.

    The search ends at parameters, buffers and gradients, so it does not lead into an earlier step's update. If
    `through` is given, the search also ends at each operator for which that is false.
    """

    def sources(index: int) -> tuple[int, ...]:
        value = graph.values[index]
        if value.producer is None or value.role in ("parameter", "buffer"):
            return ()
        op = graph.ops[value.producer]
        if op.phase != "forward" or not reads_data(op.name) or (through and not through(value.producer)):
            return ()
        return op.inputs if index in op.outputs else parents(graph, index)

    return reachable(values, sources)


def copies_behind(graph: Graph, value: int, is_copy: Callable[[Op], bool]) -> Iterator[int]:
    """A tensor, then the tensor that it is a view or a copy of, and so on. `is_copy` says which operators count."""
    yield value
    while (producer := graph.values[value].producer) is not None:
        op = graph.ops[producer]
        if not (op.inputs and is_copy(op)):
            return
        is_one_of_several = op.name == "aten.broadcast_tensors.default" and value in op.outputs
        value = op.inputs[op.outputs.index(value) if is_one_of_several else 0]
        yield value


def expression_of(graph: Graph, op: int) -> tuple[int | None, int | None]:
    """A key for the user's expression that ran an operator, or for its line if the expression is not known."""
    return graph.ops[op].expression, user_site(graph, op)


def user_site(graph: Graph, op: int) -> int | None:
    """The line of the user's code that ran an operator, or else the innermost line outside torch."""
    record = graph.ops[op]
    return record.site if record.user_site is None else record.user_site


def module_of(graph: Graph, op: int) -> str | None:
    """The path of the module that an operator ran in."""
    return graph.calls[graph.ops[op].call].module


def step_of(graph: Graph, op: int) -> int | None:
    """The number of the step that an operator ran in."""
    at = bisect.bisect_right(graph.steps, op, key=lambda step: step.end)
    return graph.steps[at].number if at < len(graph.steps) else None


def enclosing_calls(calls: Sequence[Call], call: int | None) -> Iterator[int]:
    """A call and those around it, innermost first."""
    while call is not None:
        yield call
        call = calls[call].parent


def outermost_calls(graph: Graph) -> list[int]:
    """For each call, the one directly under the root that it is or lies in, which is usually a statement."""
    outermost = [0]
    for index, call in enumerate(graph.calls[1:], 1):
        outermost.append(outermost[call.parent] if call.parent else index)
    return outermost
