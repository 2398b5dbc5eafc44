"""The one object through which the viewer, the pictures and the summary read a graph."""

from collections.abc import Container, Mapping
from functools import cached_property
from typing import Literal

from msgspec.structs import replace

from explorer.analysis.caching import GraphCache, gc_paused
from explorer.analysis.peak import peak_bytes
from explorer.analysis.peak_report import peak_notes
from explorer.analysis.view.box import Box
from explorer.analysis.view.details import Inspector, path_to
from explorer.analysis.view.directory import BoxNames
from explorer.analysis.view.hierarchy import Hierarchy
from explorer.analysis.view.levels import EdgeBuilder
from explorer.analysis.view.nodes import NodeBuilder
from explorer.analysis.view.notices import NoticeIndex
from explorer.analysis.view.opening import first_view, main_view
from explorer.analysis.view.overlay import spread
from explorer.analysis.view.search import SearchIndex
from explorer.analysis.view.timing import wall_time
from explorer.analysis.view.wiring import Wiring
from explorer.graph.errors import ExplorerTypeError, ExplorerValueError
from explorer.graph.findings import is_nan_stop
from explorer.graph.model import Finding, Graph
from explorer.graph.view import Details, History, Hit, Level, Node, Notice, Overview, SearchTable


class View:
    """A graph as nested boxes. Each part is worked out when it is first asked for.

    >>> import explorer, torch
    >>> model, batch = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.ReLU()), torch.ones(3, 4)
    >>> with explorer.trace() as step:
    ...     _ = model(batch)
    >>> [node.key for node in View(step._graph).level("model").nodes]
    ['model.0', 'model.1']
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._cache = GraphCache(graph)
        self._known_nodes: dict[Box, Node] = {}

    @cached_property
    def tree(self) -> Hierarchy:
        """All the boxes."""
        with gc_paused():
            return Hierarchy(self.graph)

    def overview(self, at: str | None = None) -> Overview:
        """The headline, the findings and the first view; or, in its place, the view that shows the box `at`."""
        if at is None:
            return self._overview
        box = self._box(at)
        return replace(self._overview, open=tuple(link.key for link in path_to(box)), focus=box.key, selection=box.key)

    def main_path(self, key: str) -> tuple[str, ...]:
        """The keys of the boxes inside this one that a first view of it would open."""
        return tuple(box.key for box in main_view(self.tree, self._box(key), self._node).open)

    def node(self, key: str) -> Node:
        """A box as its parent shows it."""
        return self._node(self._box(key))

    def level(self, key: str) -> Level:
        """The inside of a box; the key "" gives the top level."""
        box = self._box(key)
        return Level(box.key, tuple(map(self._node, box.children)), self._edges.inside(box))

    def details(self, key: str) -> Details:
        """What the inspector shows for a box."""
        box = self._box(key)
        return self._inspector.details(box, self._node(box), self._notices.inside(box))

    def notice(self, finding: Finding) -> Notice:
        """A finding from elsewhere, with the box that it points at."""
        return self._notices.notice([finding])

    def result(self, key: str) -> int | None:
        """The id of the tensor that best stands for what a box made."""
        return self._nodes.result(self._box(key))

    def find(self, name: str) -> str | None:
        """The key of the box for a key, a module's path, or the name of a variable or a parameter."""
        if name in self.tree.by_key:
            return name
        key = self.key_of_module(name)
        if key is None and name in self._directory.tensors:
            return self.key_of_value(self._directory.tensors[name])
        return key

    def locate(self, name: str) -> str:
        """As `find`, but an unknown name raises an error that suggests close ones."""
        if not isinstance(name, str):
            raise ExplorerTypeError(f"A box is named by a string such as a module's path, not by {name!r}.")
        if (key := self.find(name)) is None:
            raise ExplorerValueError(f"This trace has no box or module `{name}`. {self._directory.advice(name)}")
        return key

    def key_of_op(self, op: int) -> str:
        """The key of the innermost box that holds an operator."""
        return self.tree.of_op[op].key

    def key_of_value(self, value: int) -> str | None:
        """The key of the box that made a tensor or, failing that, of the first that used it."""
        box = self._wiring.makers[value]
        if box is None and (readers := self._wiring.readers.at(value)):
            box = readers[0].target
        return None if box is None else box.key

    def key_of_module(self, path: str) -> str | None:
        """The key of a module's first call. A container or a module without operators gives the box around it."""
        box = self._directory.modules.get(path)
        return None if box is None else box.key

    def search(self, query: str) -> tuple[Hit, ...]:
        """The first 200 boxes whose name, operator, shape or dtype have all the query's words, or match a `/regex/`."""
        found = self._search_index.find(query)
        return tuple(Hit(box.key, box.label, box.caption, path_to(box), box.innermost_iteration) for box in found)

    def search_table(self, opened: Container[str]) -> SearchTable:
        """What a page needs to search the levels that have these keys."""
        return self._search_index.table(opened)

    def related(self, key: str, direction: Literal["upstream", "downstream"]) -> tuple[str, ...]:
        """The keys of all the boxes that hold something that this box depends on, or that depends on it."""
        if direction not in ("upstream", "downstream"):
            raise ExplorerValueError(f"direction must be 'upstream' or 'downstream', not {direction!r}.")
        start = self._box(key)
        marked: set[Box] = set()
        for leaf in self._wiring.reachable(start, upstream=direction == "upstream"):
            for box in leaf.lineage():
                if box in marked or box.holds(start):
                    break
                marked.add(box)
        return tuple(box.key for box in self.tree.boxes if box in marked)

    def overlay(self, amounts: Mapping[int, float] | Mapping[str, float]) -> dict[str, float]:
        """An amount for each box, from amounts by operator id or by module path.

        A box gets its own amount if it has one, and otherwise the sum of those inside. NaN counts as unknown.
        """
        return spread(self.tree, self._directory.modules, amounts)

    def _box(self, key: str) -> Box:
        box = self.tree.by_key.get(key) if isinstance(key, str) else None
        return self.tree.by_key[self.locate(key)] if box is None else box

    def _node(self, box: Box) -> Node:
        if (node := self._known_nodes.get(box)) is None:
            node = self._known_nodes[box] = self._nodes.of(box)
        return node

    @cached_property
    @gc_paused()
    def _overview(self) -> Overview:
        notices = tuple(self._notices.inside(self.tree.root))
        first = first_view(self.tree, notices, self._node)
        return Overview(
            self._node(self.tree.root),
            open=tuple(box.key for box in first.open),
            focus=first.focus.key if first.focus else None,
            selection=first.selection.key if first.selection else None,
            notices=notices,
            coverage=self._notices.coverage(),
            history=_history(self.graph),
            peak_bytes=peak_bytes(self.graph),
            peak_notes=tuple(peak_notes(self.graph)),
            wall_time=wall_time(self.tree),
        )

    @cached_property
    def _directory(self) -> BoxNames:
        return BoxNames(self.tree)

    @cached_property
    def _notices(self) -> NoticeIndex:
        return NoticeIndex(self.tree, self._directory)

    @cached_property
    def _wiring(self) -> Wiring:
        return Wiring(self.tree)

    @cached_property
    def _edges(self) -> EdgeBuilder:
        return EdgeBuilder(self.tree, self._wiring)

    @cached_property
    def _nodes(self) -> NodeBuilder:
        return NodeBuilder(self.tree, self._notices.worst)

    @cached_property
    def _inspector(self) -> Inspector:
        return Inspector(self.tree, self._wiring, self._nodes.states)

    @cached_property
    def _search_index(self) -> SearchIndex:
        with gc_paused():
            return SearchIndex(self.tree, self._inspector)


def _history(graph: Graph) -> History | None:
    """The steps that `until="nan"` watched, if any."""
    if not (graph.history and graph.steps):
        return None
    if not any(map(is_nan_stop, graph.findings)):
        return History(graph.history)
    return History(graph.history, stopped_at=max(graph.history[-1].step + 1, graph.steps[-1].number))
