"""The memory that autograd holds for backward: its peak, and which operators hold it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from explorer.analysis.arrays import NO_ID, arrays_of, id_array, where
from explorer.analysis.caching import per_graph
from explorer.analysis.lifetimes import Lifetime
from explorer.analysis.saves import held, was_run
from explorer.graph.flow import enclosing_calls
from explorer.graph.model import Graph, Record, Save


class Hold(Record, frozen=True):
    """Autograd holds `storage` for `op` while the operators from `op` up to, but without, `end` run."""

    op: int
    end: int
    storage: int
    nbytes: int  # 0 for a parameter or a buffer, which is there anyway
    call: int | None


class Span(Record, frozen=True):
    """A storage is in use, on behalf of `op`, while the operators from `start` up to, but without, `end` run."""

    op: int
    start: int
    end: int
    nbytes: int
    storage: int


class SavedMemory(NamedTuple):
    """The `peak` in bytes, and the `holds` of that moment.

    The peak leaves out what the operators in `unknown` hold, and is None if autograd could not be watched at all.
    """

    peak: int | None
    holds: tuple[Hold, ...] = ()
    unknown: tuple[int, ...] = ()


class ForwardHolds(NamedTuple):
    """The `holds` in running order, and the operators whose holds are `unknown`."""

    holds: list[Hold]
    unknown: tuple[int, ...]


@per_graph
def saved_memory(graph: Graph) -> SavedMemory:
    """The peak size of the distinct storages held for backward, parameters and buffers left out."""
    if not was_run(graph):
        return SavedMemory(None)
    holds, unknown = forward_holds(graph)
    if not holds:
        return SavedMemory(0, unknown=unknown)
    totals = usage(saved_spans(graph) or (), len(graph.ops))
    peak = max(totals)
    at = totals.index(peak)
    while at + 1 < len(totals) and totals[at + 1] == peak and graph.ops[at + 1].phase == "forward":
        at += 1  # Later operators may hold the same storages, and checkpointing has to free all the holds.
    return SavedMemory(peak, tuple(hold for hold in holds if hold.op <= at < hold.end), unknown)


@per_graph
def saved_spans(graph: Graph) -> list[Span] | None:
    """When each storage is held for backward. One that several operators hold is charged to the first of them."""
    return list(_spans(forward_holds(graph).holds)) if was_run(graph) else None


@per_graph
def state_storages(graph: Graph) -> set[int | None]:
    """The storages of parameters and buffers."""
    roles = arrays_of(graph).role
    return {graph.values[value].storage for value in where((roles == "parameter") | (roles == "buffer"))}


@per_graph
def forward_holds(graph: Graph) -> ForwardHolds:
    """What autograd holds for the forward pass. A checkpoint's recomputation is left out."""
    holds, unknown = _holds(graph)
    ops = graph.ops
    return ForwardHolds(
        [hold for hold in holds if ops[hold.op].phase != "recompute"],
        tuple(op for op in unknown if ops[op].phase != "recompute"),
    )


def _holds(graph: Graph) -> tuple[list[Hold], tuple[int, ...]]:
    """The holds in running order, and the operators whose saved tensors are unknown."""
    saves, unknown = held(graph)
    if not saves:
        return [], unknown
    ops, values, storages = graph.ops, graph.values, graph.storages
    states, node_ends = state_storages(graph), _node_ends(graph, saves)
    holds, unsized = [], []
    call_node_ends: dict[int, int] = {}
    for save in saves:
        value = values[save.value]
        # A sparse tensor has no storage, so its value id serves as the key.
        key = ~save.value if value.storage is None else value.storage
        nbytes, freed = (value.nbytes, None) if key < 0 else (storages[key].nbytes, storages[key].freed)
        if value.role in ("parameter", "buffer") or key in states:
            nbytes = 0
        if nbytes is None:
            unsized.append(save.op)
            continue
        if save.call is not None and save.call not in call_node_ends:
            owners = _owning_ops(graph, save.call, save.op)
            call_node_ends[save.call] = max((node_ends[op] for op in owners), default=len(ops))
        end = node_ends[save.op] if save.call is None else call_node_ends[save.call]
        for limit in (save.released, freed):
            if limit is not None and limit < end:
                end = limit
        holds.append(Hold(save.op, max(end, save.op + 1), key, nbytes, save.call))
    return holds, tuple(sorted({*unknown, *unsized}))


def _owning_ops(graph: Graph, call: int, first: int) -> Iterator[int]:
    """The operators whose autograd nodes keep alive what a Function or a checkpoint saved."""
    for result in graph.calls[call].outputs:
        if result is not None and (producer := graph.values[result].producer) is not None:
            yield producer
    for index in range(first, len(graph.ops)):
        if call not in enclosing_calls(graph.calls, graph.ops[index].call):
            break
        # Views are skipped: the transpose of a weight shares a storage that is never freed.
        if graph.ops[index].node is not None and not graph.ops[index].view:
            yield index


def _node_ends(graph: Graph, saves: tuple[Save, ...]) -> list[int]:
    """For each operator, a moment by which its autograd node had been freed."""
    ops, values, storages, arrays = graph.ops, graph.values, graph.storages, arrays_of(graph)
    never = len(ops)
    # A node lives as long as one of its outputs does, or a node that uses one.
    freed_at = id_array([*(storage.freed for storage in storages), None])[arrays.storage[arrays.outputs.values]]
    outputs_freed = np.zeros(len(ops), np.int64)
    np.maximum.at(outputs_freed, arrays.outputs.ops, np.where(freed_at == NO_ID, never, freed_at))
    node_ends: list[int] = outputs_freed.tolist()
    # A live output does not prove that a node is alive, since `loss.detach()` shares the storage but not the graph.
    # If a tensor that the node saved was freed, the node was gone by then.
    saves_freed: dict[int, int] = {}
    for save in saves:
        storage = values[save.value].storage
        if save.released is None and storage is not None and (freed := storages[storage].freed) is not None:
            saves_freed[save.op] = freed if save.call is None else never
    may_have_node = where((arrays.grad_mode == "function") | (arrays.grad_mode == "on"))
    for index in sorted({*may_have_node, *saves_freed}, reverse=True):
        op = ops[index]
        node_ends[index] = node_end = min(node_ends[index], saves_freed.get(index, never))
        if op.grad_mode == "function" or (op.node is not None and op.grad_mode == "on"):
            for value in op.inputs:
                producer = values[value].producer
                if producer is not None and node_ends[producer] < node_end:
                    node_ends[producer] = node_end
    return node_ends


def _spans(holds: list[Hold]) -> Iterator[Span]:
    """The times for which each storage is held by anything, from holds in running order."""
    until: dict[int, int] = {}
    for hold in holds:
        start = max(hold.op, until.get(hold.storage, 0))
        if hold.end > start:
            until[hold.storage] = hold.end
            yield Span(hold.op, start, hold.end, hold.nbytes, hold.storage)


def usage(spans: Iterable[Span | Lifetime], count: int) -> list[int]:
    """The bytes in use at each of `count` operators."""
    changes = [0] * (count + 1)
    for span in spans:
        if span.start < span.end:
            changes[span.start] += span.nbytes
            changes[span.end if span.end < count else count] -= span.nbytes
    return list(itertools.accumulate(itertools.islice(changes, count)))
