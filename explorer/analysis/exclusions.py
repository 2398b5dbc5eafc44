"""For each operand of each differentiable step: whether backward needs it, whether autograd saved it, and why."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from explorer.analysis.arrays import arrays_of, where
from explorer.analysis.caching import per_graph
from explorer.analysis.saves import applies, held, is_differentiable, was_run
from explorer.analysis.storage_names import storage_key
from explorer.graph.flow import enclosing_calls
from explorer.graph.model import Graph, Need, Op, Record, Rule, Save

_OperandSide = Literal["input", "output"]


class Operand(Record, frozen=True):
    """An input or output of the operator `op`. For a Function, `call` is set and `op` is its last operator."""

    op: int
    name: str
    side: _OperandSide
    index: int | None
    argument: str
    value: int
    storage: int  # the `storage_key` of `value`
    needed: bool | None
    saved: bool | None
    nbytes: int | None
    reason: str
    call: int | None = None


class _OperandFacts(NamedTuple):
    """The fields of an `Operand` that do not depend on which tensor it is."""

    side: _OperandSide
    position: int | None
    argument: str
    needed: bool | None
    saved: bool | None
    reason: str


@per_graph
def operands(graph: Graph) -> list[Operand]:
    """The operands in running order. In a program that never ran, any operator that has a gradient counts."""
    rules = dict(graph.rules)
    saves, unknown = held(graph)
    opaque = set(unknown)
    by_op: defaultdict[int, list[Save]] = defaultdict(list)
    by_call: defaultdict[int, list[Save]] = defaultdict(list)
    for save in saves:
        (by_op[save.op] if save.call is None else by_call[save.call]).append(save)
    if was_run(graph):
        with_grad = where(arrays_of(graph).grad_mode == "on")
        differentiable = {index for index in with_grad if is_differentiable(graph, graph.ops[index])}
    else:
        names = {name for name, rule in graph.rules if rule.differentiable}
        differentiable = {index for index, op in enumerate(graph.ops) if op.name in names}
    functions = function_calls(graph)
    known: dict[object, list[_OperandFacts]] = {}  # by all that they depend on
    rows: list[Operand] = []
    for index in sorted(differentiable.union(functions)):
        if index in differentiable:
            seen = by_op.get(index, []) if was_run(graph) and index not in opaque else None
            rows += _of_operator(graph, index, rules.get(graph.ops[index].name), seen, known)
        for call in functions.get(index, ()):
            rows += _of_function(graph, index, call, rules.get(graph.calls[call].name), by_call.get(call, []))
    return rows


@per_graph
def function_calls(graph: Graph) -> dict[int, list[int]]:
    """The Function calls that autograd recorded, by their last operator."""
    wanted = {
        index
        for index, call in enumerate(graph.calls)
        if call.kind == "function"
        and call.phase != "backward"
        and any(value is not None and graph.values[value].stop_gradient is False for value in call.outputs)
    }
    last: dict[int, int] = {}
    for index, op in enumerate(graph.ops if wanted else ()):
        last |= dict.fromkeys(wanted.intersection(enclosing_calls(graph.calls, op.call)), index)
    found: dict[int, list[int]] = {}
    for call, index in last.items():
        found.setdefault(index, []).append(call)
    return found


def is_unread(rule: Rule, save: Save) -> bool:
    """Whether a Function's backward never reads this save, or the collection that it is in."""
    return save.name in rule.unread or save.name.partition("[")[0] in rule.unread


def condition(need: Need) -> str:
    """When an operand is needed, in words that follow its name. Empty for always."""
    return f" only if {_either(need.only_for)} needs a gradient" if need.only_for else ""


def _either(names: Sequence[str]) -> str:
    return " or ".join(f"`{name}`" for name in names)


def _of_operator(
    graph: Graph, index: int, rule: Rule | None, saves: list[Save] | None, known: dict[object, list[_OperandFacts]]
) -> Iterator[Operand]:
    """An operator's operands. `saves` is None if they are unknown. `known` keeps the facts of earlier calls."""
    op = graph.ops[index]
    tensors = op.inputs + op.outputs[: len(op.results)]
    # Each save, with the operands that it is.
    saved = None if saves is None else tuple([(save.name, *map(save.value.__eq__, tensors)) for save in saves])
    frozen = [graph.values[value].stop_gradient for value in op.inputs]
    key = op.name, op.operands, op.results, len(tensors), saved, *frozen
    if key not in known:
        known[key] = list(_operand_facts(graph, op, rule, saves))
    for (side, position, argument, needed, is_saved, reason), value in zip(known[key], tensors, strict=True):
        storage, nbytes = storage_key(graph, value), graph.values[value].nbytes
        yield Operand(index, op.name, side, position, argument, value, storage, needed, is_saved, nbytes, reason)


def _operand_facts(graph: Graph, op: Op, rule: Rule | None, saves: list[Save] | None) -> Iterator[_OperandFacts]:
    positions = {name: position for position, name in rule.inputs} if rule else {}
    results = dict(rule.outputs) if rule else {}
    needs = {(need.side, need.index): need for need in rule.needs} if rule else {}
    entries: list[tuple[_OperandSide, int | None, str, int]] = [
        ("input", positions.get(name), name, value) for name, value in zip(op.operands, op.inputs, strict=True)
    ]
    entries += [
        ("output", position, results.get(position, "result"), value)
        for position, value in zip(op.results, op.outputs, strict=False)
    ]
    # Saves are matched by argument name, which separates the operands of `x * x` and finds the copy that an in-place
    # operator saves. A custom node's names are not the schema's, so its saves are matched by tensor.
    names = {save.name.partition("[")[0] for save in saves or ()}
    unnamed = {save.value for save in saves or () if save.name.partition("[")[0] not in (*positions, *results.values())}
    for side, position, argument, value in entries:
        saved = None if saves is None else value in unnamed or (rule is not None and argument in names)
        if rule is None or position is None:
            needed, reason = _without_rule(saved)
        else:
            needed, reason = _by_rule(graph, op, needs.get((side, position)), saved)
        yield _OperandFacts(side, position, argument, needed, saved, reason)


def _without_rule(saved: bool | None) -> tuple[bool | None, str]:
    if saved:
        return True, "autograd saved it; the gradient formula is not known"
    return None, "the gradient formula is not known"


def _by_rule(graph: Graph, op: Op, need: Need | None, saved: bool | None) -> tuple[bool, str]:
    if need is None:
        return (True, "autograd saved it for this kind of tensor") if saved else (False, "no gradient formula reads it")
    readers = _either(need.only_for)
    if not was_run(graph):
        return True, "the gradient formula reads it" + condition(need)
    if not applies(graph, op, need):
        if saved:  # backward still unpacks it, and fails if it was overwritten
            return True, f"autograd saves it regardless, though only the gradient of {readers} reads it"
        return False, f"only the gradient of {readers} reads it, and none is wanted"
    reason = f"the gradient of {readers} reads it" if readers else "the gradient formula reads it"
    return True, reason + ("; a checkpoint or a hook stands in for the saved tensor" if saved is False else "")


def _of_function(graph: Graph, op: int, index: int, rule: Rule | None, saves: list[Save]) -> Iterator[Operand]:
    call = graph.calls[index]
    sides: tuple[tuple[_OperandSide, tuple[int | None, ...]], ...] = (("input", call.inputs), ("output", call.outputs))
    for side, values in sides:
        names = dict(rule.inputs if side == "input" else rule.outputs) if rule else {}
        for position, value in enumerate(values):
            if value is None:
                continue
            storage = graph.values[value].storage
            saved = any(
                save.value == value or (storage is not None and graph.values[save.value].storage == storage)
                for save in saves
            )
            needed: bool | None
            if rule is not None and rule.doubt:
                needed, reason = True, f"taken as needed, because {rule.doubt}"
            elif rule is None or position not in names:
                needed, reason = _without_rule(saved)
            elif Need(side, position) in rule.needs:
                needed, reason = True, "`backward` reads it" if saved else "`backward` may be able to reach it"
            else:
                needed, reason = False, "saved, but `backward` never reads it" if saved else "`backward` never reads it"
            argument = names.get(position, f"{'args' if side == 'input' else 'result'}[{position}]")
            key, nbytes = storage_key(graph, value), graph.values[value].nbytes
            yield Operand(op, call.name, side, position, argument, value, key, needed, saved, nbytes, reason, index)
