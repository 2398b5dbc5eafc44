"""When each storage is alive, and what it is there for."""

from typing import Literal, get_args

from explorer.analysis.arrays import arrays_of, where
from explorer.analysis.caching import per_graph
from explorer.graph.model import Graph, Record, Role

# From the most lasting to the most fleeting. A `gradient` is some tensor's `.grad`; the gradients of activations are
# `temporary`, as is all else that backward or an optimizer makes. `other` is what the code made and no model reads.
MemoryRole = Literal["parameter", "buffer", "optimizer_state", "gradient", "input", "activation", "temporary", "other"]
ROLES: tuple[MemoryRole, ...] = get_args(MemoryRole)
ROLE_WORDS: dict[MemoryRole, str] = {
    "parameter": "parameters",
    "buffer": "buffers",
    "optimizer_state": "optimizer state",
    "gradient": "gradients",
    "input": "inputs",
    "activation": "activations",
    "temporary": "temporaries",
    "other": "other tensors",
}
_STATE: dict[Role, MemoryRole] = {"parameter": "parameter", "buffer": "buffer", "optimizer_state": "optimizer_state"}
_FROM_OUTSIDE: dict[Role, MemoryRole] = _STATE | {"gradient": "gradient"}


class Lifetime(Record, frozen=True):
    """A storage that is alive while the operators from `start` up to, but without, `end` run."""

    start: int
    end: int
    nbytes: int
    role: MemoryRole
    device: str
    storage: int | None  # None if no operator touched it
    value: int | None  # the storage's first tensor with a name, or else its first tensor
    is_made: bool = False  # by operator `start`
    outlives: bool = False  # it was still alive when the traced code ended
    name: str | None = None


@per_graph
def lifetimes(graph: Graph) -> list[Lifetime]:
    """The lifetime of each storage that holds any bytes. The list is empty if the graph cannot tell."""
    if graph.memory is None:
        return []
    count, values, gradients = len(graph.ops), graph.values, set(graph.memory.gradients)
    roles, named = _state_roles_and_named_values(graph)
    arrivals, last_uses, made = _arrivals(graph), _last_uses_of_sparse(graph), _roles_of_made(graph)
    found = []
    for storage, first in arrays_of(graph).first_values.items():
        value, record, best = values[first], graph.storages[storage], named.get(storage, first)
        if value.producer is None:
            start, role = arrivals.get(first, 0), _FROM_OUTSIDE.get(value.role, "input")
        else:
            start, role = value.producer, made.get(storage, "temporary")
        role = roles.get(storage, "gradient" if storage in gradients else role)
        freed = last_uses.get(storage, record.freed)
        end = count if freed is None else max(freed, start + 1)
        nbytes, device, is_made = record.nbytes or 0, value.device or "cpu", value.producer is not None
        found.append(
            Lifetime(start, end, nbytes, role, device, storage, best, is_made, freed is None, values[best].name)
        )
    for each in graph.memory.residents:
        end, role = count if each.freed is None else each.freed, _FROM_OUTSIDE.get(each.role, "input")
        found.append(Lifetime(0, end, each.nbytes, role, each.device, None, None, False, each.freed is None, each.name))
    return [each for each in found if each.start < each.end <= count and each.nbytes]


def _state_roles_and_named_values(graph: Graph) -> tuple[dict[int | None, MemoryRole], dict[int | None, int]]:
    """By storage: the role of a parameter, buffer or optimizer state, and the first tensor that has a name."""
    roles: dict[int | None, MemoryRole] = {}
    named: dict[int | None, int] = {}
    for index, value in enumerate(graph.values):
        if value.role in _STATE and value.storage not in roles:
            roles[value.storage] = _STATE[value.role]
            named.pop(value.storage, None)  # a weight's name is better than that of a variable over its memory
        if value.name and value.storage not in named:
            named[value.storage] = index
    return roles, named


def _roles_of_made(graph: Graph) -> dict[int, MemoryRole]:
    """The role of each storage that the forward pass made.

    Activations come from a module or a weight, or in code without modules from any tensor. Inputs lead to them.
    """
    arrays, has_modules = arrays_of(graph), any(call.kind == "module" for call in graph.calls)
    storage_of = arrays.storage.tolist().__getitem__
    # The storages of weights, and then also of the activations so far.
    computed = set(arrays.storage[(arrays.role == "parameter") | arrays.requires_grad].tolist())
    needed: set[int] = set()  # to compute an activation
    preparing: list[int] = []  # the operators that compute none
    is_forward = (arrays.phase == "forward") | (arrays.phase == "recompute")
    for index in where(is_forward):
        op = graph.ops[index]
        reads = set(map(storage_of, op.inputs))
        if graph.calls[op.call].module or not computed.isdisjoint(reads) or (reads and not has_modules):
            computed.update(map(storage_of, op.outputs))
            needed |= reads
        else:
            preparing.append(index)
    for index in reversed(preparing):
        if not needed.isdisjoint(map(storage_of, graph.ops[index].outputs)):
            needed.update(map(storage_of, graph.ops[index].inputs))

    roles: dict[int, MemoryRole] = {}
    preparers, from_forward = set(preparing), arrays.made_by(is_forward).tolist()
    for storage, first in arrays.first_values.items():
        if graph.values[first].producer in preparers:
            roles[storage] = "input" if storage in needed else "other"
        elif from_forward[first]:
            roles[storage] = "activation"
    return roles


def _arrivals(graph: Graph) -> dict[int, int]:
    """The first use of each outside tensor that no lasting name leads to, such as a batch from a worker process."""
    late = {each.value for each in graph.captures if not each.by_ref and each.role in ("input", "constant")}
    found: dict[int, int] = {}
    for index, op in enumerate(graph.ops if late else ()):
        for value in late.intersection(op.inputs):
            found.setdefault(value or 0, index)
    return {value: found.get(value, len(graph.ops) - 1) for value in late if value is not None}


def _last_uses_of_sparse(graph: Graph) -> dict[int | None, int]:
    """A sparse tensor has no one storage to watch, so it counts until its last use, unless a name is left on it."""
    values = graph.values
    unwatched = {
        value.storage
        for value in values
        if value.layout != "strided" and value.producer is not None
        if value.layout.startswith("sparse") or value.layout.endswith("mkldnn")
    }
    if not unwatched:
        return {}
    kept = [value for _, value in graph.variables]
    kept += [value for state in graph.states for value in (*state.values, state.gradient) if value is not None]
    unwatched -= {values[value].storage for value in kept}
    return {
        values[value].storage: index + 1
        for index, op in enumerate(graph.ops)
        for value in (*op.inputs, *op.outputs)
        if values[value].storage in unwatched
    }
