"""The tables about memory: along the run, at its peak, and for the viewer's plot."""

import heapq
from typing import Any

import pandas as pd

from explorer.analysis.caching import per_graph
from explorer.analysis.lifetimes import ROLES, Lifetime
from explorer.analysis.memory import usage
from explorer.analysis.peak import alive_at, bytes_alive, on_device, peak_on, sampled
from explorer.analysis.storage_names import storage_names
from explorer.graph.flow import module_of
from explorer.graph.meta import shape_text
from explorer.graph.model import Graph
from explorer.tables.frame import Column, frame, frame_of
from explorer.tables.trace import file_and_line

_PLOTTED = 300  # operators
_LISTED, _MOST_LISTED = 12, 600  # storages: at each plotted operator, and in all
_SUMMED = ("parameter", "buffer", "optimizer_state", "gradient")  # the viewer gives each of these roles one row
_STORAGE = {
    "name": "string", "role": "string", "nbytes": "Int64", "module": "string", "file": "string", "line": "Int64",
    "shape": "object", "dtype": "string", "device": "string", "saved": "boolean", "tensor": "Int64",
}  # fmt: skip


def memory(graph: Graph, device: object = None) -> pd.DataFrame:
    """A row per operator, with the bytes that are alive once it has run."""
    ops = graph.ops
    columns = {
        "op": Column("string", [op.name for op in ops]),
        "phase": Column("string", [op.phase for op in ops]),
        "module": Column("string", [module_of(graph, index) for index in range(len(ops))]),
    }
    amounts = _amounts(graph, _spans(graph, device))
    unknown = [None] * len(ops)
    columns |= {name: Column("Int64", cells if graph.memory else unknown) for name, cells in amounts.items()}
    return frame_of(columns, index="id")


def at_peak(graph: Graph, device: object = None) -> pd.DataFrame:
    """A row per storage that is alive at the peak, largest first."""
    peak = peak_on(graph, device)
    alive = alive_at(on_device(graph, peak.device), peak.op) if peak and not graph.is_truncated else []
    return frame(_STORAGE, (_cells(graph, span) for span in alive))


def plot(graph: Graph) -> pd.DataFrame:
    """A few hundred rows of `memory`, among which is the peak. Recomputation is a part of backward here."""
    amounts = _amounts(graph, _spans(graph))
    rows = []
    for op in _plotted_ops(graph) if graph.memory else ():
        phase = graph.ops[op].phase.replace("recompute", "backward")
        rows.append((op, phase, module_of(graph, op), *(each[op] for each in amounts.values())))
    return frame({"op": "Int64", "phase": "string", "module": "string", **dict.fromkeys(amounts, "Int64")}, rows)


def largest_storages(graph: Graph) -> pd.DataFrame:
    """The largest few storages at each operator of `plot`, but for the model's state, and when each is alive."""
    spans = sorted((span for span in _spans(graph) if span.role not in _SUMMED), key=lambda span: -span.nbytes)
    peak = peak_on(graph)
    arriving = sorted(range(len(spans)), key=lambda rank: -spans[rank].start)
    alive: list[int] = []
    places: dict[int, int] = {}  # by a storage's rank in size: its best place in the list at any operator
    for op in _plotted_ops(graph):
        while arriving and spans[arriving[-1]].start <= op:
            heapq.heappush(alive, arriving.pop())
        largest: list[int] = []
        while alive and len(largest) < _LISTED:
            if spans[rank := heapq.heappop(alive)].end > op:
                place = -1 if peak and op == peak.op else len(largest)
                places[rank] = min(place, places.get(rank, _LISTED))
                largest.append(rank)
        for rank in largest:
            heapq.heappush(alive, rank)
    rows = []
    for span in (spans[rank] for rank in sorted(sorted(places, key=places.__getitem__)[:_MOST_LISTED])):
        name, role, nbytes, _, file, line, shape, dtype, _, saved, tensor = _cells(graph, span)
        meta, source = dtype and f"{dtype}{shape_text(shape)}", file and f"{file}, line {line}"
        rows.append((name, role, nbytes, meta, source, saved, tensor, span.start, span.end))
    texts = {"meta": "string", "source": "string", "saved": "boolean"}
    numbers = dict.fromkeys(("tensor", "start", "end"), "Int64")
    return frame({"name": "string", "role": "string", "nbytes": "Int64", **texts, **numbers}, rows)


@per_graph
def _plotted_ops(graph: Graph) -> list[int]:
    peak = peak_on(graph)
    return sampled(bytes_alive(graph, peak.device) if peak else [0] * len(graph.ops), _PLOTTED)


def _spans(graph: Graph, device: object = None) -> list[Lifetime]:
    peak = peak_on(graph, device)
    return on_device(graph, peak.device) if peak else []


def _amounts(graph: Graph, spans: list[Lifetime]) -> dict[str, list[int]]:
    by_role = {role: [span for span in spans if span.role == role] for role in ROLES}
    return {name: usage(own, len(graph.ops)) for name, own in ({"total": spans} | by_role).items()}


def _cells(graph: Graph, span: Lifetime) -> tuple[Any, ...]:
    names = storage_names(graph)
    name, value = names.of(span), None if span.value is None else graph.values[span.value]
    return (
        name.text.replace("`", ""), span.role, span.nbytes, name.module, *file_and_line(graph, name.site),
        value and value.shape, value and value.dtype, span.device, span.storage in names.savers, span.value,
    )  # fmt: skip
