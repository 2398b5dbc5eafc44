"""The first view as one flat drawing: the levels of the open boxes, with their edges joined across borders."""

from collections.abc import Iterator
from typing import NamedTuple

from explorer.analysis.view import View
from explorer.graph.view import Edge, Level, Node

# Graphviz cannot always be interrupted, so what it is given is bounded.
_MAX_NODES = 250
_MAX_OPEN = 24


class Arrow(NamedTuple):
    """An edge between the innermost boxes drawn. An end that is an open box stops at its border."""

    source: str | None  # None for a tag
    target: str
    edge: Edge


class Scene:
    """What is open and what is joined. An open repeat shows one member, which stands for them all."""

    def __init__(self, view: View) -> None:
        overview = view.overview()
        self.levels: dict[str, Level] = {"": view.level("")}
        self.member: dict[str, Node] = {}  # by the repeat's key
        shown = len(self.levels[""].nodes)
        wanted = {*overview.open, overview.focus}
        for key in overview.open[:_MAX_OPEN]:
            level = view.level(key)
            is_repeat = view.node(key).kind == "repeat"
            shown += 1 if is_repeat else len(level.nodes)
            if shown > _MAX_NODES:
                break
            self.levels[key] = level
            if is_repeat:
                self.member[key] = next((node for node in level.nodes if node.key in wanted), level.nodes[0])

    def children(self, key: str) -> tuple[Node, ...]:
        """The boxes drawn inside an open box."""
        return (self.member[key],) if key in self.member else self.levels[key].nodes

    def arrows(self) -> Iterator[Arrow]:
        """Each arrow once."""
        for key, level in self.levels.items():
            member = self.member.get(key)
            for edge in level.edges:
                if edge.target is None or (member is not None and edge.target != member.key):
                    continue
                if edge.tag is not None:
                    if edge.target not in self.levels:  # an open box has the tag inside, where it is used
                        yield Arrow(None, edge.target, edge)
                elif edge.source is not None and member is None:
                    source = self._exit(edge.source, edge)
                    yield from (Arrow(source, target, edge) for target in self._entries(edge.target, edge))

    def _exit(self, key: str, edge: Edge) -> str:
        tensor = edge.tensor
        while key in self.levels and edge.count == 1:
            edges = self.levels[key].edges
            inner = next((e.source for e in edges if e.target is None and e.tensor == tensor), None)
            if inner is not None and key in self.member and inner != self.member[key].key:
                tensor, inner = (
                    _twin(tensor, _ends(edges, inner, 0), _ends(edges, self.member[key].key, 0)),
                    self.member[key].key,
                )
            if inner is None:
                break
            key = inner
        return key

    def _entries(self, key: str, edge: Edge) -> Iterator[str]:
        stack = [(key, edge.tensor)]
        while stack:
            key, tensor = stack.pop()
            edges = self.levels[key].edges if key in self.levels and edge.count == 1 else ()
            inner = [
                (e.target, tensor) for e in edges if e.source is None and e.tensor == tensor and e.target and not e.tag
            ]
            if inner and key in self.member and inner[0][0] != (member := self.member[key].key):
                inner = [(member, _twin(tensor, _ends(edges, inner[0][0], 1), _ends(edges, member, 1)))]
            stack += inner
            if not inner:
                yield key


def _ends(edges: tuple[Edge, ...], key: str, end: int) -> list[int]:
    """The tensors that leave a box (`end` 0) or enter it (1)."""
    return list(dict.fromkeys(edge.tensor for edge in edges if (edge.source, edge.target)[end] == key))


def _twin(tensor: int, own: list[int], others: list[int]) -> int:
    """The tensor that plays, for the member shown, the part that `tensor` plays for its own member."""
    return dict(zip(sorted(own), sorted(others), strict=False)).get(tensor, tensor)
