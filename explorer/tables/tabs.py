"""The tables that the viewer of a trace shows as tabs."""

from collections.abc import Callable, Sequence
from functools import partial

import pandas as pd

from explorer.analysis.exclusions import operands
from explorer.analysis.modules import module_calls
from explorer.graph.model import Graph, Status
from explorer.tables import gradients, memory, trace
from explorer.tables.frame import Column
from explorer.tables.sheet import LongTable

# The columns that the viewer shows first, so that they need no scrolling.
_WHY_SAVED = ("op_id", "op", "argument", "saved", "nbytes", "reason", "module")
_WHAT_IS_FREED = ("module", "group", "group_peak_change", "group_share_freed", "flops_added", "peak_change")


def tabs(
    graph: Graph, statuses: Callable[[], Sequence[Status]] | None = None
) -> dict[str, Callable[[], pd.DataFrame | LongTable]]:
    """A function that makes each table. `statuses` gives those of the captures, in the process that recorded them.

    The functions must not refer to the `Trace`, or a widget on display would keep it alive.
    """

    def ops(count: int) -> dict[str, Column]:
        return {"id": Column("Int64", range(len(graph.ops))[:count])} | trace.op_columns(graph, count)

    def exclusions(count: int) -> dict[str, Column]:
        columns = gradients.exclusion_columns(graph, count)
        return {name: columns[name] for name in (*_WHY_SAVED, *columns)}

    def savings() -> pd.DataFrame:
        table = gradients.checkpoint_savings(graph)
        return table[list(dict.fromkeys([*_WHAT_IS_FREED, *table.columns]))]

    return {
        "ops": lambda: LongTable(len(graph.ops), ops),
        "modules": lambda: LongTable(len(module_calls(graph)), partial(trace.module_columns, graph)),
        "parameters": lambda: trace.states(graph, "parameter"),
        "buffers": lambda: trace.states(graph, "buffer"),
        "captures": lambda: trace.captures(graph, statuses() if statuses else None),
        "exclusions": lambda: LongTable(len(operands(graph)), exclusions),
        **({"checkpoint_savings": savings} if graph.saves else {}),
        "memory": lambda: memory.plot(graph),
        "largest_storages": lambda: memory.largest_storages(graph),
    }
