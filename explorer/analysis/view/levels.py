"""The edges that are drawn inside one box."""

from bisect import bisect_right
from collections import defaultdict
from functools import lru_cache
from operator import attrgetter

from explorer.analysis.view.box import Box
from explorer.analysis.view.hierarchy import Hierarchy
from explorer.analysis.view.wiring import Wire, Wiring
from explorer.analysis.view.wording import TIMES, clip, plural
from explorer.graph.meta import meta_text, shape_text
from explorer.graph.view import Edge

_MAX_PARALLEL = 4  # more lines than this between two boxes become one
_MAX_FAN_OUT = 4  # a tensor that more boxes than this read is tagged
_COUNTED = ("gradient", "parameter", "input")
_POSITION = attrgetter("index")
_shape_text = lru_cache(maxsize=4096)(shape_text)

# By source and target, and then by tensor. A source of None is the border of the box around them.
WiresByPair = dict[tuple[Box | None, Box], dict[int, Wire]]


class EdgeBuilder:
    """Works out each box's edges from the outside in, so a line crosses a border only if it goes on beyond it."""

    def __init__(self, tree: Hierarchy, wiring: Wiring) -> None:
        self._tree, self._wiring, self._values = tree, wiring, tree.graph.values
        self._edges: dict[Box, tuple[Edge, ...]] = {}
        # The tensors whose lines reach a box in its parent's level, and those whose lines leave it.
        self._entering: defaultdict[Box, set[int]] = defaultdict(set)
        self._leaving: defaultdict[Box, dict[int, Wire]] = defaultdict(dict)

    def inside(self, box: Box) -> tuple[Edge, ...]:
        """The edges among a box's children, and between them and its border."""
        if box not in self._edges:
            if box.parent is not None:
                self.inside(box.parent)  # which settles the lines that reach this box and leave it
            self._edges[box] = self._draw(box) if box.children else ()
        return self._edges[box]

    def _draw(self, box: Box) -> tuple[Edge, ...]:
        main, side = self._gather(box)
        edges = self._lines(box, main) if main else []
        for (source, target), wires in side.items():
            if (source, target) not in main:
                edges.append(self._bundle(source, target, list(wires.values())))
        for wire in self._leaving.pop(box, {}).values():
            maker = wire.source or box
            edges.append(self._line(box if maker is box else _child_holding(box, maker), None, wire))
        return tuple(edges)

    def _gather(self, box: Box) -> tuple[WiresByPair, WiresByPair]:
        """The tensors that pass between each two children: those that get a line each, and those that share one."""
        main: WiresByPair = defaultdict(dict)
        side: WiresByPair = defaultdict(dict)
        for target in box.children:
            for wire in self._wiring.entering.at(target.index):
                if wire.source is None:
                    continue
                source = _child_holding(box, wire.source) if box.index < wire.source.index < box.end else None
                if not wire.is_bundled:
                    main[source, target].setdefault(wire.tensor, wire)
                elif source is not None and source.size:
                    side[source, target].setdefault(wire.tensor, wire)
        return main, side

    def _lines(self, box: Box, main: WiresByPair) -> list[Edge]:
        fan_out: dict[int, int] = defaultdict(int)
        for wires in main.values():
            for tensor in wires:
                fan_out[tensor] += 1
        most = 1 if box.kind == "repeat" else _MAX_FAN_OUT
        edges: list[Edge] = []
        drawn: set[int] = set()
        entering = self._entering.pop(box, ())
        for (source, target), wires in main.items():
            if source is not None and len(wires) > _most_parallel(source, target):
                edges.append(self._bundle(source, target, list(wires.values())))
                continue
            tagged = []
            for tensor, wire in wires.items():
                arrives = source is not None or tensor in entering
                if arrives and (fan_out[tensor] <= most or tensor not in drawn):
                    drawn.add(tensor)
                    edges.append(self._line(source, target, wire))
                elif source is not None or target.kind != "group" or self._wiring.given_name(tensor):
                    tagged.append(wire)  # In a loop's iteration, unnamed tensors are tagged further inside.
            if tagged:
                edges += self._tags(source, target, tagged)
        return edges

    def _line(self, source: Box | None, target: Box | None, wire: Wire) -> Edge:
        if source is not None and source.children:
            self._leaving[source].setdefault(wire.tensor, wire)
        if target is not None and target.children:
            self._entering[target].add(wire.tensor)
        label = self._label(wire)
        return Edge(source.key if source else None, target.key if target else None, wire.tensor, label, wire.kind)

    def _bundle(self, source: Box | None, target: Box, wires: list[Wire], tag: str | None = None) -> Edge:
        first, label = wires[0], self._bundle_label(wires)
        return Edge(source.key if source else None, target.key, first.tensor, label, first.kind, tag, len(wires))

    def _tags(self, source: Box | None, target: Box, wires: list[Wire]) -> list[Edge]:
        if len(wires) > 2:
            return [self._bundle(source, target, wires, self._bundle_label(wires))]
        return [self._bundle(source, target, [wire], self._tag(wire.tensor)) for wire in wires]

    def _tag(self, tensor: int) -> str:
        return clip(self._wiring.given_name(tensor) or meta_text(self._values[tensor]).removesuffix(" grad"), 28)

    def _label(self, wire: Wire) -> str:
        value, variable = self._values[wire.tensor], self._wiring.variables.get(wire.tensor)
        label = _shape_text(value.shape) if value.shape is not None else value.type or ""
        if variable and variable.isidentifier() and wire.target.kind != "output":
            return f"{clip(variable, 24)} {label}".rstrip()
        return label

    def _bundle_label(self, wires: list[Wire]) -> str:
        if len(wires) == 1:
            return self._label(wires[0])
        if all(wire.kind == "saved" for wire in wires):
            return f"{len(wires):,} saved"
        first, *others = (self._values[wire.tensor] for wire in wires)
        if first.role in _COUNTED and all(value.role == first.role for value in others):
            return plural(len(wires), first.role)
        if first.shape and all(value.shape == first.shape for value in others):  # such as a cache
            return f"{len(wires):,} {TIMES} {shape_text(first.shape)}"
        return plural(len(wires), "tensor")


def _child_holding(box: Box, inner: Box) -> Box:
    """The child of `box` that is or holds `inner`."""
    return box.children[bisect_right(box.children, inner.index, key=_POSITION) - 1]


def _most_parallel(source: Box, target: Box) -> int:
    """How many lines may join two boxes. Masks and indices get one, so that the data's lines stand out."""
    return 1 if "masks" in (source.content, target.content) else _MAX_PARALLEL
