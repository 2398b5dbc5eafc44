"""A trace's own tables."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from explorer.analysis.arrays import NO_ID, arrays_of, where
from explorer.analysis.measures import MEASURES, Measure, Rate, Sum
from explorer.analysis.modules import ModuleCalls, names_by_memory, parameters_by_module
from explorer.analysis.uses import tensor_uses
from explorer.graph.flow import enclosing_calls
from explorer.graph.model import Graph, Shape, State, Status, Value
from explorer.tables.frame import Column, frame, frame_of

_META = {"shape": "object", "dtype": "string", "stop_gradient": "boolean", "device": "string", "nbytes": "Int64"}
_STATS = dict.fromkeys(("min", "max", "mean", "std"), "Float64") | dict.fromkeys(("nans", "infs", "zeros"), "Int64")
_NO_STATS = (None,) * len(_STATS)


def file_and_line(graph: Graph, site: int | None) -> tuple[str | None, int | None]:
    """The two cells for a place in the source."""
    return (None, None) if site is None else (graph.sites[site].file, graph.sites[site].line)


def ops(graph: Graph) -> pd.DataFrame:
    """A row per operator."""
    return frame_of(op_columns(graph), index="id")


def op_columns(graph: Graph, count: int | None = None) -> dict[str, Column]:
    """The columns of `ops`, or their first `count` cells."""
    ops = graph.ops[:count]
    names = {call: _call_name(graph, call) for call in {op.call for op in ops}}
    files: dict[int | None, str] = {index: site.file for index, site in enumerate(graph.sites)}
    lines: dict[int | None, int] = {index: site.line for index, site in enumerate(graph.sites)}
    return {
        "op": Column("string", [op.name for op in ops]),
        "call": Column("string", [names[op.call] for op in ops]),
        "phase": Column("string", [op.phase for op in ops]),
        "module": Column("string", [graph.calls[op.call].module for op in ops]),
        "file": Column("string", [files.get(op.site) for op in ops]),
        "line": Column("Int64", [lines.get(op.site) for op in ops]),
        "inputs": Column("object", [op.inputs for op in ops]),
        "outputs": Column("object", [op.outputs for op in ops]),
        "forward_op": Column("Int64", [op.forward_op for op in ops]),
        **{
            measure.name: _amounts(measure, measure.total.amounts(graph)[:count])
            for measure in MEASURES
            if isinstance(measure.total, Sum | Rate)
        },
        "user_file": Column("string", [files.get(op.user_site) for op in ops]),
        "user_line": Column("Int64", [lines.get(op.user_site) for op in ops]),
        "node": Column("string", [op.node for op in ops]),
        "attributes": Column(
            "string", [", ".join(map("=".join, op.attributes)) if op.attributes else "" for op in ops]
        ),
        "step": Column("Int64", _step_numbers(graph, len(ops))),
        "graph": Column("Int64", [op.graph for op in ops]),
    }


def _call_name(graph: Graph, call: int) -> str:
    if graph.calls[call].kind == "update":  # the user wrote `optimizer.step()`, not the boxes that divide it
        call = next((at for at in enclosing_calls(graph.calls, call) if graph.calls[at].kind == "call"), call)
    return graph.calls[call].name


def _step_numbers(graph: Graph, count: int) -> list[int | None]:
    """The step of each of the first `count` operators."""
    numbers: list[int | None] = []
    for step in graph.steps:
        numbers += [step.number] * (min(step.end, count) - len(numbers))
    return numbers + [None] * (count - len(numbers))


def _amounts(measure: Measure, cells: Sequence[float | None]) -> Column:
    return Column("Float64" if measure.unit in ("seconds", "flops_per_second") else "Int64", cells)


def tensors(graph: Graph) -> pd.DataFrame:
    """A row per version of a tensor."""
    columns = {
        "name": "string", "role": "string", "producer": "Int64", **_META, "storage": "Int64", "version": "Int64",
        "layout": "string", "type": "string", "placement": "string", "local_shape": "object", "gap": "string", **_STATS,
    }  # fmt: skip
    gaps = {gap.value: gap.cause for gap in graph.gaps}
    rows = (
        (
            value.name, value.role, value.producer, *_meta(value), value.storage, value.version, value.layout,
            value.type, value.placement, value.local_shape, gaps.get(index),
            *(_NO_STATS if value.stats is None else (getattr(value.stats, name) for name in _STATS)),
        )
        for index, value in enumerate(graph.values)
    )  # fmt: skip
    return frame(columns, rows, index="id")


def _meta(record: Value | State) -> tuple[object, ...]:
    return record.shape, record.dtype, record.stop_gradient, record.device, record.nbytes


def edges(graph: Graph) -> pd.DataFrame:
    """A row per use of a tensor."""
    uses = tensor_uses(graph)
    columns = {
        "source": Column("Int64", [None if op == NO_ID else op for op in uses.source.tolist()]),
        "target": Column("Int64", uses.target.tolist()),
        "tensor": Column("Int64", uses.tensor.tolist()),
        "argument": Column("string", uses.argument.tolist()),
        "kind": Column("string", uses.kind.tolist()),
    }
    return frame_of(columns)


def modules(graph: Graph) -> pd.DataFrame:
    """A row per forward call of a module."""
    return frame_of(module_columns(graph))


def module_columns(graph: Graph, count: int | None = None) -> dict[str, Column]:
    """The columns of `modules`, or their first `count` cells."""

    def shapes(values: tuple[int | None, ...]) -> tuple[Shape | None, ...]:
        return tuple([None if value is None else graph.values[value].shape for value in values])

    found, sizes = ModuleCalls(graph, count), parameters_by_module(graph)
    calls = [row.call for row in found.rows]
    return {
        "module": Column("string", [call.module for call in calls]),
        "type": Column("string", [call.name for call in calls]),
        "parameters": Column("Int64", [sizes[call.module] for call in calls]),
        "ops": Column("Int64", found.op_counts()),
        **{name: _amounts(measure, cells) for name, (measure, cells) in found.measures().items()},
        "wall_seconds": Column("Float64", [call.wall_seconds for call in calls]),
        "input_shapes": Column("object", [shapes(call.inputs) for call in calls]),
        "output_shapes": Column("object", [shapes(call.outputs) for call in calls]),
        "method": Column("string", [call.method or "forward" for call in calls]),
        "depth": Column("Int64", [row.depth for row in found.rows]),
    }


def states(graph: Graph, role: str) -> pd.DataFrame:
    """A row per distinct parameter, or buffer."""
    columns = {
        "name": "string", "module": "string", **_META, "numel": "Int64", "tied_to": "string", "uses": "Int64",
        "tensor": "Int64", "gradient": "Int64", "updated_tensor": "Int64",
    }  # fmt: skip
    chosen = [state for state in graph.states if state.role == role]
    forward = where(arrays_of(graph).phase == "forward") if chosen else []
    counts = Counter([value for op in forward for value in set(graph.ops[op].inputs)])
    names = names_by_memory(graph)
    rows = (
        (
            state.name, state.module, *_meta(state), state.numel,
            ", ".join(name for name in names[state.alias_of or state.name] if name != state.name) or None,
            sum(counts[value] for value in state.values), state.values[0] if state.values else None, state.gradient,
            _updated(graph, state),
        )
        for state in chosen
    )  # fmt: skip
    return frame(columns, rows)


def _updated(graph: Graph, state: State) -> int | None:
    """The last version, unless all that happened to the tensor was to be initialised before its first use."""
    producer = graph.values[state.values[-1]].producer if state.values else None
    if producer is None:
        return None
    made_here, op = graph.values[state.values[0]].producer is not None, graph.ops[producer]
    return None if made_here and op.phase == "forward" and len(op.inputs) <= 1 else state.values[-1]


def captures(graph: Graph, statuses: Sequence[Status] | None) -> pd.DataFrame:
    """A row per thing that came from outside. Without the recording process there are no statuses."""
    columns = {
        "name": "string", "role": "string", "by_ref": "boolean", "defined_in": "string", "status": "string",
        "tensor": "Int64", **_META, "text": "string",
    }  # fmt: skip
    rows = (
        (
            capture.name, capture.role, capture.by_ref, capture.defined_in, statuses[index] if statuses else None,
            capture.value, *((None,) * len(_META) if capture.value is None else _meta(graph.values[capture.value])),
            capture.text,
        )
        for index, capture in enumerate(graph.captures)
    )  # fmt: skip
    return frame(columns, rows)
