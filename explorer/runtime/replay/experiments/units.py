"""Counts the ReLU units that no example of a batch turns on. Statistics give only the share of zeros."""

from collections.abc import Iterator

from explorer.graph.flow import expression_of, module_of, numel
from explorer.graph.model import Graph, Observation
from explorer.runtime.replay.experiments import experiment
from explorer.runtime.replay.live import LiveTrace

_RELUS = ("aten.relu.default", "aten.relu_.default")
_MOSTLY_ZEROS = 0.9  # the share of dead units cannot be above the share of zeros
_MOST_LAYERS = 3


@experiment
def silent_units(live: LiveTrace) -> Iterator[Observation]:
    """For the last run of each ReLU that gives mostly zeros: how many units it has, and how many never fired."""
    graph = live.graph
    last = {
        (expression_of(graph, index), module_of(graph, index)): index
        for index, op in enumerate(graph.ops)
        if op.name in _RELUS and op.phase == "forward" and op.node and op.outputs and op.site == op.user_site
    }
    suspects = [op for op in last.values() if _is_mostly_zeros(graph, graph.ops[op].outputs[0])]
    wanted = {graph.ops[op].outputs[0]: op for op in suspects[:_MOST_LAYERS]}
    if not wanted:
        return
    plan = live.plan(wanted)
    for value, tensor in live.run(plan, live.leaves(plan)).items():
        units = tensor.movedim(1 if _has_channels(graph, value) else -1, 0).flatten(1)
        numbers = {"units": len(units), "rows": units.shape[1], "dead": int((~units.any(1)).sum())}
        yield Observation("silent_units", wanted[value], (value,), tuple(numbers.items()))


def _is_mostly_zeros(graph: Graph, value: int) -> bool:
    record, count = graph.values[value], numel(graph, value)
    return bool(record.stats and len(record.shape or ()) > 1 and _MOSTLY_ZEROS * count <= record.stats.zeros < count)


def _has_channels(graph: Graph, value: int) -> bool:
    """Whether the units are along the second axis, as after a convolution or a BatchNorm."""
    maker = graph.values[graph.ops[graph.values[value].producer or 0].inputs[0]].producer
    return maker is not None and any(kind in graph.ops[maker].name for kind in ("conv", "batch_norm", "group_norm"))
