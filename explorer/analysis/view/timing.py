"""A timed trace's source, as the viewer lists it, and what boxes show of wall time and compiled graphs."""

import bisect
from typing import Any

from explorer.analysis.compilation import breaks
from explorer.analysis.lines import PARTS, Line, lines, wall_parts
from explorer.analysis.view.box import Box
from explorer.analysis.view.hierarchy import Hierarchy
from explorer.graph.view import SourceLine, WallTime

_MOST_LINES = 400


def wall_time(tree: Hierarchy) -> WallTime | None:
    """The parts of the wall time, and the lines. Of a long program, only the costliest lines are listed."""
    graph = tree.graph
    if graph.timing is None:
        return None
    parts, rows = wall_parts(graph), [line for line in lines(graph) if line.time]
    by_cost = sorted(rows, key=lambda line: (not line.syncs, -line.time.total if line.time else 0))
    listed = set(map(id, by_cost[:_MOST_LINES]))
    boxes: dict[tuple[str, int], Box] = {}
    for index, call in enumerate(graph.calls):
        if call.site is not None and call.forward_call is None and tree.of_call[index].kind != "root":
            boxes.setdefault((graph.sites[call.site].file, graph.sites[call.site].line), tree.of_call[index])

    def key_of(line: Line) -> str | None:
        box = boxes.get((line.site.file, line.site.line)) if line.site else None
        if box is None and line.op is not None:
            box = tree.of_op[line.op]
        return box.key if box else None

    source = tuple(
        SourceLine(
            file=line.site.file if line.site else "",
            line=line.site.line if line.site else 0,
            text=" " * line.time.indent + (line.source or ""),
            seconds=tuple(getattr(line.time, part) for part in parts) if line.time.wall else (),
            total=line.time.total,
            syncs=line.syncs or 0,
            key=key_of(line),
            function=line.time.function,
        )
        for line in rows
        if line.time and id(line) in listed
    )
    return WallTime(tuple((PARTS[part], seconds) for part, seconds in parts.items()), graph.timing.overhead, source)


class SpeedFields:
    """The fields of a `Node` that only `--time` and `--compile` fill."""

    def __init__(self, tree: Hierarchy) -> None:
        self._tree = tree
        self._breaks = sorted(tree.of_op[op].index for _, op in breaks(tree.graph) if op is not None)

    def of(self, box: Box) -> dict[str, Any]:
        """A box's wall time, the graphs of its operators, and its breaks."""
        graph, fields = self._tree.graph, dict[str, Any]()
        if graph.timing and box.kind == "root":
            fields["wall_seconds"] = sum(wall_parts(graph).values())
        elif graph.timing and box.call is not None:
            fields["wall_seconds"] = graph.calls[box.call].wall_seconds
        if graph.compilation:
            fields["graph"] = _graphs_text({graph.ops[op].graph for op in self._tree.ops.between(box.index, box.end)})
            fields["breaks"] = bisect.bisect_left(self._breaks, box.end) - bisect.bisect_left(self._breaks, box.index)
        return fields


def _graphs_text(numbers: set[int | None]) -> str | None:
    graphs = numbers - {None}
    if len(graphs) > 1:
        return "several graphs"
    if not graphs:
        return None
    return "partly compiled" if None in numbers else f"graph {graphs.pop()}"
