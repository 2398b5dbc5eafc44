"""For each tensor of the forward pass, whether a gradient can reach it from a loss, and if not, what stops it."""

import bisect
import re
from typing import NamedTuple

from explorer.analysis.exclusions import function_calls
from explorer.analysis.findings.lineage import Lineage, is_forward, reads_data
from explorer.graph.model import Graph, Op

_READS = ("aten._local_scalar_dense.default", "aten.item.default")
_DETACHES = ("aten.detach.default", "aten.detach_.default", "aten.detach_copy.default")
_NUMBER = re.compile(r"-?\d[\d.e+-]*")
# How well a path explains a missing gradient. Of several paths from one tensor, the lowest rank is told.
FLOWS, IN_FUNCTION, CUT, SUSPECTED = range(4)


class Verdict(NamedTuple):
    """The first thing that stops the gradient on a path from a tensor to a loss."""

    rank: int
    op: int = -1
    cause: str = ""


def verdicts(lineage: Lineage) -> dict[int, Verdict]:
    """A verdict for each tensor that a loss depends on."""
    graph = lineage.graph
    outputs = (value for op in lineage.differentiated for value in graph.ops[op].outputs)
    reached = [value for value in outputs if graph.values[value].stop_gradient is False]
    found = dict.fromkeys([*lineage.losses, *reached], Verdict(FLOWS))
    states = {value for state in graph.states for value in state.values}
    functions = function_calls(graph)
    differentiable = {name for name, rule in graph.rules if rule.differentiable}
    gaps = {gap.value: gap for gap in graph.gaps if gap.cause in ("numpy", "python")}
    python_enters = -1  # the next operator on the way to a loss that takes a number from Python

    def offer(value: int | None, verdict: Verdict | None) -> None:
        if value is not None and verdict is not None and (value not in found or verdict < found[value]):
            found[value] = verdict

    for index in range(len(graph.ops) - 1, -1, -1):
        op = graph.ops[index]
        if not is_forward(op):
            continue
        for alias, sources in lineage.alias_sources(index):
            for value in sources if alias not in states else ():
                offer(value, found.get(alias))
        for call in map(graph.calls.__getitem__, functions.get(index, ())):
            for verdict in (found[value] for value in call.outputs if value in found):
                for argument in call.inputs:
                    offer(argument, max(verdict, Verdict(IN_FUNCTION, index, "not_differentiable")))
        if op.name in _READS and _same_pass(lineage, index, python_enters):
            offer(op.inputs[0], Verdict(SUSPECTED, index, "left_torch"))
        # A new version of a parameter is a leaf again: what wrote it cut nothing.
        reached = [value for value in op.outputs if value in found and value not in states]
        if not reached or not reads_data(op.name):
            continue
        onward = min(found[value] for value in reached)
        wanted = any(graph.values[value].stop_gradient is False for value in reached)
        if _takes_python_number(op):
            python_enters = index
        for value in op.inputs:
            offer(value, _through(graph, index, value, onward, wanted, differentiable))
        for gap in (gaps[value] for value in (*op.inputs, *op.outputs) if value in gaps):
            for value in gap.sources:
                producer = graph.values[value].producer
                offer(value, Verdict(CUT, gap.op if producer is None else producer, "left_torch"))
    return found


def last_uses(lineage: Lineage) -> dict[int, int]:
    """For each tensor, the last forward operator that used it or anything computed from it, short of any gradient."""
    last: dict[int, int] = {}
    for index in range(len(lineage.graph.ops) - 1, -1, -1):
        op = lineage.graph.ops[index]
        if op.phase != "forward" or index in lineage.differentiated:
            continue
        for alias, sources in lineage.alias_sources(index):
            last |= {value: max(last[alias], last.get(value, index)) for value in sources if alias in last}
        later = [last[value] for value in op.outputs if value in last] if reads_data(op.name) else []
        for value in op.inputs if later or not op.internal else ():
            last[value] = max(*later, index, last.get(value, index))
    return last


def _through(graph: Graph, index: int, value: int, onward: Verdict, wanted: bool, differentiable: set[str]) -> Verdict:
    """The verdict for an input of an operator whose outputs have the verdict `onward`.

    `wanted` says whether one of those outputs takes a gradient: the values of `topk` do, and its indices do not.
    """
    op = graph.ops[index]
    if graph.values[value].stop_gradient or op.internal:
        return onward
    if op.grad_mode != "on":
        return Verdict(max(CUT, onward.rank), index, "no_grad")
    if op.name in _DETACHES:
        # `.detach().numpy()` is one thought, and removing the detach would not help.
        leaves = onward.cause == "left_torch"
        return onward if leaves else Verdict(max(CUT, onward.rank), index, "detach")
    if not wanted:
        if op.node is None and op.name in differentiable and _is_float(graph, op):
            return Verdict(max(SUSPECTED, onward.rank), index, "not_in_loss")  # cut unseen, as by `detach_()`
        return Verdict(max(CUT, onward.rank), index, "not_differentiable")
    return onward


def _is_float(graph: Graph, op: Op) -> bool:
    return all("float" in (graph.values[value].dtype or "") for value in op.outputs)


def _takes_python_number(op: Op) -> bool:
    if op.name.startswith("aten.lift_fresh"):
        return True
    return any(
        name in ("other", "value", "fill_value", "s") and _NUMBER.fullmatch(text) for name, text in op.attributes
    )


def _same_pass(lineage: Lineage, read: int, enters: int) -> bool:
    """Whether no backward ran between a `.item()` and a later operator, as it does when a loop logs a value."""
    backward = lineage.backward
    return enters > read and bisect.bisect(backward, read) == bisect.bisect(backward, enters)
