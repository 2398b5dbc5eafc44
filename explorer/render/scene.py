"""Divides the open boxes among the columns of a picture that fits a slide. The viewer's figure/scene.ts does the same.

Open boxes are drawn as frames around their contents, and a long chain wraps into further columns. An open repeat gets
columns of its own, as a paper's figure shows a model beside one of its blocks.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from explorer.analysis.view.wording import plural
from explorer.graph.view import Edge, Level, Node

_COLUMNS = 5  # about as many fit a slide. A larger picture grows in both directions


class Arrow(NamedTuple):
    """An edge between the innermost boxes that it reaches. An end that is None lies on the border of its panel."""

    source: str | None
    target: str | None
    edge: Edge


class Panel:
    """The top level, or the member that stands for a repeat, with all that is open inside it."""

    def __init__(self, title: Node | None, key: str, level_of: Callable[[str], Level], opened: Collection[str]) -> None:
        self.title = title
        self.nodes: list[Node] = []  # the closed boxes, in running order
        self.frames: dict[str, tuple[Node, ...]] = {}  # the open boxes around each
        self._levels: dict[str | None, Level] = {}
        self._add(level_of(key), (), level_of, opened)
        self.tags = [edge for level in self._levels.values() for edge in level.edges if edge.tag is not None]
        self.arrows = self._merged()
        self.rows = self._rows()

    def _add(
        self, level: Level, frames: tuple[Node, ...], level_of: Callable[[str], Level], opened: Collection[str]
    ) -> None:
        self._levels[level.key if frames else None] = level
        for node in level.nodes:
            if node.key in opened and node.children and node.kind != "repeat":
                self._add(level_of(node.key), (*frames, node), level_of, opened)
            else:
                self.nodes.append(node)
                self.frames[node.key] = frames

    def inner(self, key: str, *, last: bool) -> str:
        """A closed box itself, or the first or last one inside an open box."""
        return self.inner(self._levels[key].nodes[-1 if last else 0].key, last=last) if key in self._levels else key

    def _merged(self) -> list[Arrow]:
        """One arrow for each two boxes that lines join, and one for each tensor at the border."""
        parallel: dict[object, list[Arrow]] = {}
        for key, level in self._levels.items():
            for edge in level.edges:
                # What backward saved would add a line from nearly every box.
                if edge.tag is None and edge.kind != "saved" and (key is None or (edge.source and edge.target)):
                    source = next(self._follow(edge.source, edge, leaving=True))
                    for target in self._follow(edge.target, edge, leaving=False):
                        ends = source, target, edge.tensor if None in (source, target) else None
                        parallel.setdefault(ends, []).append(Arrow(source, target, edge))
        merged = []
        for first, *others in parallel.values():
            label = plural(first.edge.count + sum(other.edge.count for other in others), "tensor")
            merged.append(first._replace(edge=replace(first.edge, label=label)) if others else first)
        return merged

    def _follow(self, key: str | None, edge: Edge, *, leaving: bool) -> Iterator[str | None]:
        """The boxes that an edge comes from or goes to, as far as it goes on inside the open box `key`."""
        lines = self._levels[key].edges if key is not None and key in self._levels and edge.count == 1 else ()
        ends = [(line.source, line.target) for line in lines if line.tag is None and line.tensor == edge.tensor]
        inner = [source if leaving else target for source, target in ends if (target if leaving else source) is None]
        if not inner:
            yield key
        for end in inner:
            yield from self._follow(end, edge, leaving=leaving)

    def _rows(self) -> dict[str, int]:
        """The row of each box: below its sources or, if it has none, just above its first reader."""
        order = {node.key: at for at, node in enumerate(self.nodes)}
        self.links = [
            (source, target)
            for arrow in self.arrows
            if arrow.source and arrow.target
            if order[source := self.inner(arrow.source, last=True)]
            < order[target := self.inner(arrow.target, last=False)]
        ]
        rows: dict[str, int] = {}
        for key in order:
            rows[key] = max((rows[source] + 1 for source, target in self.links if target == key), default=0)
        before = 0
        for key, row in rows.items():
            readers = (rows[target] - 1 for source, target in self.links if source == key)
            before = rows[key] = row or min(readers, default=before)
        return rows

    def spine(self) -> set[str]:
        """The boxes on the longest path, which are kept in one line."""
        path = [max(self.rows, key=self.rows.__getitem__)] if self.rows else []
        for key in path:
            path += [s for s, target in self.links if target == key and self.rows[s] == self.rows[key] - 1][:1]
        return set(path)

    def columns(self, most_rows: int) -> list[list[Node]]:
        """The boxes of each column. The cuts are about evenly spaced, where the fewest tensors cross."""
        height = max(self.rows.values(), default=0) + 1
        count = 1 if height <= most_rows else math.ceil(height / (most_rows - 2))  # a cut takes a row on each side

        def crossing(cut: int) -> int:
            return len({source for source, target in self.links if self.rows[source] < cut <= self.rows[target]})

        even = (part * height // count for part in range(1, count))
        cuts = [min((cut, cut + 1, cut - 1), key=crossing) for cut in even]
        bounds = zip([0, *cuts], [*cuts, height], strict=True)
        return [[node for node in self.nodes if top <= self.rows[node.key] < bottom] for top, bottom in bounds]


def panels(level_of: Callable[[str], Level], opened: Collection[str]) -> list[Panel]:
    """The top level's panel, and one for the first open member of each open repeat."""

    def member(node: Node) -> Node | None:
        found = next((each for each in level_of(node.key).nodes if each.key in opened and each.children), None)
        return member(found) if found and found.kind == "repeat" else found

    found = [Panel(None, "", level_of, opened)]
    for panel in found:
        for node in panel.nodes:
            if node.kind == "repeat" and node.key in opened and (shown := member(node)):
                is_first = shown.key == level_of(node.key).nodes[0].key
                title = node if is_first else replace(node, caption=f"{node.caption} ({shown.label})".strip())
                found.append(Panel(title, shown.key, level_of, opened))
    return found


def rows_per_column(drawn: list[Panel], usual: int) -> int:
    """The `usual` number, or more where that would make the picture far wider than a slide."""
    total = sum(max(panel.rows.values(), default=0) + 1 for panel in drawn)
    return max(usual, math.ceil(math.sqrt(total * usual / _COLUMNS)))
