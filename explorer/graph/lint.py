"""A graph's invariants."""

from collections.abc import Iterable, Iterator

from explorer.graph.errors import ExplorerValueError
from explorer.graph.model import Failure, Graph, MemoryFacts


def lint(graph: Graph) -> None:
    """Raise for the first record that breaks an invariant. A graph that passes can be analysed and drawn."""
    for check in (_references, _measurements, _calls, _ops, _values):
        for problem in check(graph):
            raise ExplorerValueError(f"The graph is inconsistent: {problem}.")


def _references(graph: Graph) -> Iterator[str]:
    """Every id is in range."""
    # For each of the graph's tables: the tables that its records point into, and the fields that do so.
    fields = {
        "calls": {"calls": "parent forward_call", "sites": "site", "values": "inputs outputs"},
        "ops": {
            "calls": "call",
            "sites": "site user_site backward_site",
            "values": "inputs outputs writes",
            "ops": "forward_op",
        },
        "values": {"ops": "producer", "storages": "storage", "values": "previous"},
        "saves": {"ops": "op", "values": "value", "calls": "call"},
        "states": {"values": "values gradient"},
        "captures": {"values": "value"},
        "gaps": {"values": "value sources", "ops": "op"},
        "findings": {"ops": "op", "sites": "site"},
        "observations": {"ops": "op", "values": "values"},
        "optimizers": {"sites": "scheduler_site"},
        "failure": {"calls": "call", "ops": "op forward_op", "sites": "site"},
    }
    for table, targets in fields.items():
        records = getattr(graph, table) or ()
        if isinstance(records, Failure):
            records = (records,)
        for target, names in targets.items():
            size = len(getattr(graph, target))
            for name in names.split():
                for index, record in enumerate(records):
                    if not _within(getattr(record, name), size):
                        yield f"{table}[{index}].{name} points outside the {size} {target}"


def _measurements(graph: Graph) -> Iterator[str]:
    """The ids and moments in the records of steps, memory and time are in range."""
    updates = [update for optimizer in graph.optimizers for update in optimizer.updates]
    if not all(_within(each.site, len(graph.sites)) and 0 <= each.end <= len(graph.ops) for each in updates):
        yield "an optimizer's step lies outside the run"
    memory = graph.memory or MemoryFacts()
    for name, value in (*graph.variables, *memory.holders):
        if not _within(value, len(graph.values)):
            yield f"the variable {name!r} points outside the values"
    waits, events = graph.waits or (), graph.compilation.events if graph.compilation else ()
    lines = graph.timing.lines if graph.timing else ()
    if not _within([each.site for records in (waits, events, lines) for each in records], len(graph.sites)):
        yield "a wait, a time or a graph break points outside the sites"
    if not all(_within(wait.call, len(graph.calls)) and _within(wait.op, len(graph.ops)) for wait in waits):
        yield "a wait lies outside the run"
    moments = [storage.freed for storage in graph.storages] + [save.released for save in graph.saves]
    moments += [step.end for step in graph.steps]
    moments += [each.freed for each in memory.residents] + [each.moment for each in memory.zero_grads]
    if not _within((*moments, *(call.start for call in graph.calls)), len(graph.ops) + 1):
        yield "a moment lies outside the run"


def _within(ids: int | Iterable[int | None] | None, size: int) -> bool:
    if ids is None or isinstance(ids, int):
        return ids is None or 0 <= ids < size
    return all(each is None or 0 <= each < size for each in ids)


def _calls(graph: Graph) -> Iterator[str]:
    if not graph.calls or graph.calls[0].kind != "root" or graph.calls[0].parent is not None:
        yield "call 0 is not the root"
    for index, call in enumerate(graph.calls[1:], 1):
        if call.parent is None or call.parent >= index or call.kind == "root":
            yield f"call {index} ({call.name}) does not come after a parent"
        if call.forward_call is not None and call.forward_call >= index:
            yield f"call {index} ({call.name}) mirrors a later call"


def _ops(graph: Graph) -> Iterator[str]:
    for index, op in enumerate(graph.ops):
        if len(op.operands) != len(op.inputs) or len(op.results) > len(op.outputs):
            yield f"op {index} ({op.name}) does not name each of its operands once"
        if not set(op.writes) <= set(op.inputs):
            yield f"op {index} ({op.name}) writes a tensor that it was not given"
        if op.forward_op is not None and op.forward_op >= index:
            yield f"op {index} ({op.name}) differentiates a later operator"
        if op.internal and (len(op.inputs), len(op.outputs)) != (1, 1):
            yield f"op {index} ({op.name}) is internal but is no detach"
        for value in op.inputs:
            if (producer := graph.values[value].producer) is not None and producer >= index:
                yield f"op {index} ({op.name}) reads tensor {value} before op {producer} makes it"
        for value in op.outputs:
            if graph.values[value].producer != index:
                yield f"op {index} ({op.name}) is not the producer of its output {value}"


def _values(graph: Graph) -> Iterator[str]:
    for index, value in enumerate(graph.values):
        if value.previous is not None and value.previous >= index:
            yield f"tensor {index} replaces a later one"
        if value.strides is not None and len(value.strides) != len(value.shape or ()):
            yield f"tensor {index} has {len(value.strides)} strides for its shape {value.shape}"
    originals = {state.name for state in graph.states if state.alias_of is None}
    for state in graph.states:
        if state.alias_of is not None and state.alias_of not in originals:
            yield f"{state.name!r} is an alias of no other state"
    for capture in graph.captures:
        if capture.value is not None and graph.values[capture.value].producer is not None:
            yield f"the capture {capture.name!r} was made by an operator"
