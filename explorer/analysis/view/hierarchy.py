"""Turns a graph's call tree into the tree of boxes that is drawn."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from explorer.analysis.arrays import Groups, Ids, Mask, arrays_of, id_array, object_array, where
from explorer.analysis.view import terminals
from explorer.analysis.view.box import Box
from explorer.analysis.view.folding import Refold, fold_repeats, split_into_ranges, unchanged
from explorer.analysis.view.keys import assign_keys
from explorer.analysis.view.libraries import library_links
from explorer.analysis.view.plumbing import FEW, Plumbing
from explorer.analysis.view.wording import clip, path_shortener, short_op
from explorer.graph.flow import enclosing_calls, outermost_calls
from explorer.graph.model import UNNAMED_CELL, Call, Gap, Graph

_MAX_DEPTH = 32  # deeper calls are laid side by side, so that a runaway recursion costs no more than a loop
_NUMBER = re.compile(r"\d+")
_MOMENT, _SIZE, _STRUCTURE = attrgetter("moment"), attrgetter("size"), attrgetter("structure")
_GAP_CAPTIONS = {
    "thread": "another thread",
    "numpy": "through NumPy",
    "python": "through Python",
    "kernel": "outside the dispatcher",
}

_Item = TypeVar("_Item")


class Hierarchy:
    """Every box of a graph, looked up by key, by operator or by call. A box's position is its `index` in `boxes`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.root = _BoxBuilder(graph).build()
        self.boxes = _number(self.root)  # each before its children
        self.modules = [box for box in self.boxes if box.kind == "module"]
        self.without_ops = [box for box in self.boxes if box.op is None and not box.size]
        self.by_key = assign_keys(graph, self.root, self.modules)
        self.of_op = [self.root] * len(graph.ops)
        for box in self.boxes:
            if box.op is not None:
                self.of_op[box.op] = box
            for op in box.hidden:
                self.of_op[op] = box
        self.op_positions = id_array([box.index for box in self.of_op])
        self.is_drawn = _drawn_ops(graph)
        self.failed: Box | None = None  # the innermost box that the exception came from
        if (failure := graph.failure) is not None:
            self.failed = self.of_call[failure.call] if failure.op is None else self.of_op[failure.op]

    @cached_property
    def of_call(self) -> list[Box]:
        """The box of each call. A call without a box of its own is found in the box around it."""
        found = [self.root] * len(self.graph.calls)
        for box in self.boxes:
            if box.call is not None:
                found[box.call] = box
        for index, call in enumerate(self.graph.calls):
            if found[index] is self.root:
                found[index] = found[call.parent or 0]
        return found

    @cached_property
    def ops(self) -> Groups[int]:
        """The drawn operators, by the position of their box."""
        drawn = np.flatnonzero(self.is_drawn)
        return Groups(len(self.boxes), self.op_positions[drawn], drawn)

    def by_position(self, items: Sequence[_Item], ops: Sequence[int] | Ids) -> Groups[_Item]:
        """Items that each belong to one of `ops`, by the position of that operator's box. Hidden ones are left out."""
        owners = np.asarray(ops, np.int64)
        drawn = self.is_drawn[owners]
        return Groups(len(self.boxes), self.op_positions[owners[drawn]], object_array(items)[drawn])

    def crossings(self, items: NDArray[Any], positions: Ids, *, lowest: Ids, highest: Ids) -> Groups[Any]:
        """By a box's position, the items that lie inside the box and reach beyond it.

        Item `i` lies in the box at `positions[i]`, and reaches the positions `lowest[i]` and `highest[i]`.
        """
        parents, ends = self._parents_and_ends
        climbing, found = np.arange(len(items)), [np.empty(0, np.int64)]
        while len(climbing):  # each round takes all items that still reach outside one box further up
            is_outside = (lowest[climbing] < positions) | (highest[climbing] >= ends[positions])
            climbing, positions = climbing[is_outside], positions[is_outside]
            found.append(positions * len(items) + climbing)  # one number, which sorts by box and then by item
            climbing, positions = climbing[positions > 0], parents[positions[positions > 0]]
        crossed, crossing = np.divmod(np.sort(np.concatenate(found)), len(items))
        return Groups(len(self.boxes), crossed, items[crossing])

    @cached_property
    def _parents_and_ends(self) -> tuple[Ids, Ids]:
        parents = [0 if box.parent is None else box.parent.index for box in self.boxes]
        return id_array(parents), id_array([box.end for box in self.boxes])

    def inside(self, box: Box) -> list[Box]:
        """A box and all its descendants."""
        return self.boxes[box.index : box.end]

    def module_of(self, box: Box) -> str | None:
        """The path of the module that a box is, or ran in."""
        while box.call is None and box.parent is not None:
            box = box.parent
        return self.graph.calls[box.call or 0].module


@lru_cache(maxsize=4096)
def without_numbers(name: str) -> str:
    """What `h.3` and `h.4` have in common."""
    return _NUMBER.sub("0", name)


class _BoxBuilder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._plumbing = Plumbing(graph)
        self._children: defaultdict[int, list[Box]] = defaultdict(list)  # by call, until it has its box
        self._hidden: defaultdict[int, list[int]] = defaultdict(list)
        self._library_links = library_links(graph)
        self._too_deep = _too_deep(graph, self._library_links)
        self._shorten = path_shortener(graph)
        self._never_folded: set[tuple[int, ...]] = set()  # the structures of siblings that stayed as they were
        self._titles: dict[tuple[str | None, ...], tuple[str, str]] = {}
        self._failed_calls = set(enclosing_calls(graph.calls, graph.failure.call)) if graph.failure else set()
        # If no operator failed, the failing call needs a box, even an empty one, to be marked.
        self._raising_call = graph.failure.call if graph.failure and graph.failure.op is None else None

    def build(self) -> Box:
        graph = self._graph
        self._place_ops()
        parents = {call.parent for call in graph.calls} if graph.gaps else set()
        for gap in graph.gaps:
            self._place_gap(gap, parents)
        for index in range(len(graph.calls) - 1, 0, -1):  # children before parents
            self._finish_call(index)
        body, title = self._children[0], _title_of(graph)
        if len(body) == 1 and body[0].kind == "statement" and body[0].call != self._raising_call:
            self._hidden[0] += body[0].hidden
            body = list(body[0].children)
        body = split_into_ranges(fold_repeats(sorted(body, key=_MOMENT), graph.sites))
        children = [*terminals.inputs(graph), *body, *terminals.outputs(graph)]
        return Box(
            "root", title, call=0, hidden=tuple(self._hidden[0]), children=children, size=sum(b.size for b in body)
        )

    def _place_ops(self) -> None:
        """Gives each drawn operator a box. Its structure is its name and the shapes of its weights.

        Other shapes do not count, so that one layer on a growing input folds into a repeat.
        """
        graph, arrays, is_drawn = self._graph, arrays_of(self._graph), _drawn_ops(self._graph)
        structures = [hash(op.name) for op in graph.ops]
        is_weight = (arrays.role == "parameter")[arrays.inputs.values]
        for index, weight in zip(*(column[is_weight].tolist() for column in arrays.inputs), strict=True):
            structures[index] = hash((structures[index], graph.values[weight].shape))
        for index in where(~is_drawn):
            self._hidden[graph.ops[index].call].append(index)
        for index in where(is_drawn):
            op = graph.ops[index]
            leaf = Box("op", short_op(op.name), "", op.phase, index, op.site, None, index, 1, structures[index])
            self._children[op.call].append(leaf)

    def _place_gap(self, gap: Gap, parents: set[int | None]) -> None:
        """Puts a gap's box between its sources and its reader, in the innermost call that holds both."""
        calls, reader = self._graph.calls, self._graph.ops[gap.op]
        made = max((self._graph.values[source].producer or 0 for source in gap.sources), default=gap.op)
        home, moment = reader.call, gap.op
        while (parent := calls[home].parent) is not None and (calls[home].start > made or home not in parents):
            home, moment = parent, calls[home].start
        box = Box("gap", "not observed", _GAP_CAPTIONS[gap.cause], reader.phase, moment - 0.5, reader.site)
        box.reads, box.value, box.structure = gap.sources, gap.value, hash(gap.cause)
        self._children[home].append(box)

    def _finish_call(self, index: int) -> None:
        """Hands a call's box to its parent or, if the call gets no box, its children."""
        call, children = self._graph.calls[index], self._children.pop(index, [])
        parent = call.parent or 0
        too_deep = index in self._too_deep and any(child.kind != "op" for child in children)
        if len(children) > 1 and not too_deep:
            children = self._arrange(call, children)
        # An optimizer step without operators keeps its box, since it shows that nothing was updated.
        if index == self._raising_call or (not children and call.kind == "call" and call.phase == "optimizer"):
            self._children[parent].append(self._box(index, call, split_into_ranges(children)))
        elif too_deep or not children or index in self._library_links or self._is_wrapper(call, children):
            self._children[parent] += children
            if index in self._hidden:
                self._hidden[parent] += self._hidden.pop(index)
        else:
            self._children[parent].append(self._box(index, call, children))

    def _is_wrapper(self, call: Call, children: list[Box]) -> bool:
        """Whether a call needs no box: a statement, or a helper function between a module and its submodules."""
        if call.kind != "call" or len(children) > FEW:
            return call.kind == "statement" and len(children) <= FEW
        calls = self._graph.calls
        own = call if call.forward_call is None else calls[call.forward_call]
        # A checkpoint (the only such call with inputs) and `backward` (which changes the phase) keep their boxes.
        is_plain = own.module is not None and not own.inputs and own.phase == calls[own.parent or 0].phase
        return is_plain and any(child.kind == "module" for child in children)

    def _arrange(self, call: Call, children: list[Box]) -> list[Box]:
        """A call's children in running order, with repeats and plumbing folded."""
        children.sort(key=_MOMENT)
        structures = tuple(map(_STRUCTURE, children))
        if structures in self._never_folded:
            return children
        # Loops come first, or plumbing at the end of one pass would merge with that at the start of the next.
        refold: Refold = unchanged if call.kind == "statement" else self._plumbing.fold
        folded = split_into_ranges(refold(fold_repeats(children, self._graph.sites, refold)))
        if folded is children and len(children) <= FEW:  # too few for plumbing, so only their structures decided
            self._never_folded.add(structures)
        return folded

    def _box(self, index: int, call: Call, children: list[Box]) -> Box:
        named_by = call.kind, call.name, call.module, call.method, self._graph.calls[call.parent or 0].module
        if (title := self._titles.get(named_by)) is None:
            title = self._titles[named_by] = self._title(call)
        label, caption = title
        name = without_numbers(label) if call.kind in ("module", "update") else label
        structure = hash((name, caption, index in self._failed_calls, *map(_STRUCTURE, children)))
        moment, size = (children[0].moment, sum(map(_SIZE, children))) if children else (call.start, 0)
        box = Box(call.kind, label, caption, call.phase, moment, call.site, index, None, size, structure, children)
        if index in self._hidden:
            box.hidden = tuple(self._hidden.pop(index))
        if len(children) == 1 and _merges_with_child(box, only := children[0]):
            box.op, box.children, box.hidden = only.op, only.children, box.hidden + only.hidden
        if not size and not box.children:
            box.reads = tuple(tensor for tensor in call.inputs if tensor is not None)
        return box

    def _title(self, call: Call) -> tuple[str, str]:
        """The label and the caption of a call's box."""
        if call.kind != "module" or not call.module:
            name = call.name.removeprefix("self.") if call.kind == "call" else call.name
            return clip(name, 48), "autograd.Function" if call.kind == "function" else ""
        around = self._graph.calls[call.parent or 0].module
        label = self._shorten(call.module.removeprefix(f"{around}.") if around else call.module)
        if call.method is not None:
            return f"{label}.{call.method}", ""
        return label, "" if label.strip("<>") == call.name else call.name


def _too_deep(graph: Graph, links: set[int]) -> set[int]:
    """The calls with more than `_MAX_DEPTH` calls around them. The library calls in `links` do not count."""
    depths = [0]
    for index, call in enumerate(graph.calls[1:], 1):
        around = depths[call.parent or 0]
        depths.append(around if index in links else around + 1)
    return set(where(id_array(depths) > _MAX_DEPTH))


def _drawn_ops(graph: Graph) -> Mask:
    """Whether each operator gets a box. Autograd's own detaches get none, unless one of them raised."""
    is_drawn = ~arrays_of(graph).internal
    if graph.failure is not None and graph.failure.op is not None:
        is_drawn[graph.failure.op] = True
    return is_drawn


def _title_of(graph: Graph) -> str:
    """A trace's name or, for a cell that was given none, the statement that did most of the forward pass."""
    if graph.name != UNNAMED_CELL:
        return graph.name
    outermost, calls = outermost_calls(graph), graph.calls
    work = Counter(outermost[op.call] for op in graph.ops if op.phase == "forward")
    texts: Counter[str] = Counter()
    for index, count in work.items():
        if calls[index].kind == "statement" and (site := calls[index].site) is not None and graph.sites[site].text:
            texts[calls[index].name] += count
    return clip(texts.most_common(1)[0][0]) if texts else graph.name


def _merges_with_child(box: Box, only_child: Box) -> bool:
    return only_child.kind == "op" or (only_child.kind == "call" and box.kind in ("module", "function", "update"))


def _number(root: Box) -> list[Box]:
    """All boxes, each before its children. It sets their `parent`, `index` and `end`."""
    boxes: list[Box] = []

    def visit(box: Box) -> None:
        box.index = len(boxes)
        boxes.append(box)
        for child in box.children:
            child.parent = box
            visit(child)
        box.end = len(boxes)

    visit(root)
    return boxes
