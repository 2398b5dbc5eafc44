"""The tensors saved for backward: those recorded, and those that follow from the formulas of opaque nodes."""

from collections.abc import Iterator
from typing import NamedTuple

from explorer.analysis.caching import per_graph
from explorer.graph.model import Graph, Need, Op, Rule, Save

# An opaque autograd node does not show what it saved. These ones use the operator's own gradient formula.
_WRAPPERS = ("CopySlices", "Foreach")


class AutogradSaves(NamedTuple):
    """The `saves` in running order, and the operators whose saves are `unknown`."""

    saves: tuple[Save, ...]
    unknown: tuple[int, ...]


def was_run(graph: Graph) -> bool:
    """Whether the graph is of a run, in which autograd was recorded, and not of a program read from a file."""
    return graph.origin in ("run", "meta")


def is_differentiable(graph: Graph, op: Op) -> bool:
    """Whether the operator made an autograd node of its own."""
    if op.node is None or op.grad_mode != "on" or op.internal:
        return False
    # In backward, `node` is the one that ran the operator.
    return op.phase != "backward" or any(graph.values[value].stop_gradient is False for value in op.outputs)


def applies(graph: Graph, op: Op, need: Need) -> bool:
    """Whether this run of the operator computes a gradient that reads the operand."""
    return not need.only_for or any(
        name in need.only_for and graph.values[value].stop_gradient is False
        for name, value in zip(op.operands, op.inputs, strict=True)
    )


@per_graph
def held(graph: Graph) -> AutogradSaves:
    """Every tensor that autograd holds for backward at some time."""
    opaque = [index for index, op in enumerate(graph.ops) if op.opaque and op.phase == "forward"]
    if not opaque:
        return AutogradSaves(graph.saves, ())
    rules = dict(graph.rules)
    released = {op.forward_op: index + 1 for index, op in enumerate(graph.ops) if op.phase == "backward"}
    saves, unknown = list(graph.saves), []
    for index in opaque:
        op = graph.ops[index]
        rule = rules.get(op.name) if any(word in (op.node or "") for word in _WRAPPERS) else None
        implied = list(_saves_by_rule(graph, index, rule)) if rule else []
        saves += [Save(index, name, value, released.get(index)) for name, value in implied if value is not None]
        if rule is None or any(value is None for _, value in implied):
            unknown.append(index)
    return AutogradSaves(tuple(sorted(saves, key=lambda save: save.op)), tuple(unknown))


def _saves_by_rule(graph: Graph, index: int, rule: Rule) -> Iterator[tuple[str, int | None]]:
    op = graph.ops[index]
    clones = _clones_before(graph, index)
    for need in rule.needs:
        if not applies(graph, op, need):
            continue
        if need.side == "output":
            name = dict(rule.outputs)[need.index]
            yield from ((name, value) for value, at in zip(op.outputs, op.results, strict=False) if at == need.index)
            continue
        name = dict(rule.inputs)[need.index]
        for argument, value in zip(op.operands, op.inputs, strict=True):
            if argument == name:
                yield name, clones.get(value) if value in op.writes else value


def _clones_before(graph: Graph, index: int) -> dict[int, int]:
    """The clones, by original, that autograd made of the tensors that an in-place operator was about to overwrite."""
    clones = {}
    for op in reversed(graph.ops[max(0, index - len(graph.ops[index].writes)) : index]):
        if op.name != "aten.clone.default" or not op.outputs:
            break
        clones[op.inputs[0]] = op.outputs[0]
    return clones
