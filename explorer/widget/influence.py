"""The answers for the viewer's influence map: what may be picked, and a few rows at a time."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from explorer.analysis.view import View
from explorer.graph.errors import ExplorerValueError
from explorer.graph.flow import forward_sources
from explorer.graph.messages import InfluenceChoices, InfluenceRequest, InfluenceRows, InfluenceSource
from explorer.graph.model import Graph

MOST_POSITIONS = 2048
SECONDS = 0.5  # of work for one answer, so that the map fills in and the user's cells can run in between


class Replays(Protocol):
    """What `runtime.replay.influence.Influence` offers."""

    height: int
    width: int
    note: str | None

    def rows(self, start: int) -> Iterator[tuple[list[float], str | None]]:
        """How far each position of the target moved, or NaN and the reason."""


Replayer = Callable[[int, int, tuple[int, int]], Replays]


def choices(view: View, key: str, target: int) -> InfluenceChoices:
    """The inputs of the outermost modules and of the trace, then those of the box `key`."""
    graph = view.graph
    names = {value: name for name, value in reversed(graph.variables)}
    inside: set[int | None] = set()
    found: dict[int, str] = {}
    end = graph.values[target].producer or 0
    earlier = {value for op in graph.ops[: end + 1] if op.phase == "forward" for value in op.inputs}
    for index, call in enumerate(graph.calls):
        if call.parent not in inside and (call.kind, call.phase) == ("module", "forward"):
            given = [(at, value) for at, value in enumerate(call.inputs) if value is not None]
            found |= {value: f"input {at} of {call.module or call.name}" for at, value in given if value not in found}
        if call.parent in inside or call.kind == "module":
            inside.add(index)
    found |= {each.value: each.name for each in graph.captures if each.role == "input" and each.value is not None}
    earlier -= {gap.value for gap in graph.gaps}
    # In a loop, this step's batch is the likely choice.
    feeding = forward_sources(graph, [target])
    order = sorted(earlier.intersection(found), key=lambda value: (value not in feeding, [*found].index(value)))
    labels = {value: graph.values[value].name or names.get(value) or found[value] for value in order[:32]}
    labels |= {each.id: each.name for each in view.details(key).inputs if each.id is not None and each.id not in labels}
    sources = (InfluenceSource(value, name, _sizes(graph, value)) for value, name in labels.items() if value != target)
    return InfluenceChoices(tuple(each for each in sources if each.shape), _sizes(graph, target))


def _sizes(graph: Graph, value: int) -> tuple[int, ...]:
    """Empty for a tensor that has no positions to go through."""
    shape: Sequence[object] = graph.values[value].shape or ()
    sizes = tuple(size for size in shape if isinstance(size, int) and size)
    return sizes if len(sizes) == len(shape) and graph.values[value].layout == "strided" else ()


def rows(replayer: Replayer, request: InfluenceRequest) -> InfluenceRows:
    """The next rows. Nothing is kept between requests, since it would keep the model alive."""
    began, replays = time.monotonic(), replayer(request.source, request.target, request.dims)
    if max(replays.height, replays.width) > MOST_POSITIONS:
        raise ExplorerValueError(f"The map shows at most {MOST_POSITIONS:,} positions a side. Use `trace.influence`.")
    found, reason, allowed = [], None, None
    for moved, why in replays.rows(request.start):
        found.append(tuple(None if math.isnan(each) else min(each, 1e308) for each in moved))
        reason, spent = reason or why, time.monotonic() - began
        allowed = allowed or max(SECONDS, 2 * spent)  # the first row also pays for the unchanged replay
        if spent > allowed:
            break
    return InfluenceRows(tuple(found), reason, replays.note)
