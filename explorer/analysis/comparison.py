"""What differs between two aligned traces."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from explorer.analysis.alignment import align, with_folds
from explorer.analysis.memory import state_storages
from explorer.analysis.saves import held
from explorer.analysis.view import View
from explorer.analysis.view.box import FOLDS, Box
from explorer.analysis.view.wiring import user_level
from explorer.analysis.view.wording import bytes_text, seconds_text, short_op
from explorer.graph.meta import shape_text
from explorer.graph.model import Graph, Phase, Shape, Stats, Value
from explorer.graph.view import Change, Difference, Mark

# Timings never repeat, so only a large change in a call that matters is one.
_TIME_FACTOR = 2
_TIME_SHARE = 0.05
_LEAST_SECONDS = 0.002


class Facts(NamedTuple):
    """What is compared of one box."""

    module: str | None = None
    type: str | None = None
    shape: Shape | None = None
    dtype: str | None = None
    parameters: int | None = None
    saved_bytes: int | None = None  # all that it saves, even what a neighbour saves too, so that it is its own affair
    seconds: float | None = None
    operators: tuple[str, ...] = ()


class Row(NamedTuple):
    """One difference, with the facts of each side."""

    difference: Difference
    phase: Phase
    left: Facts
    right: Facts


class Diff:
    """The differences between two views, at the level of the calls that the user wrote."""

    def __init__(self, left: View, right: View, rtol: float) -> None:
        self.views = left, right
        self._sides = _Side(left), _Side(right)
        self._pairs = align(left.tree, right.tree)
        self._all_rows = list(self._compare())
        self.rows = self._by_phase(_without_echoes(self._all_rows))
        self.has_stats = all(any(value.stats for value in view.graph.values) for view in self.views)
        self.divergence = self._diverge(rtol) if self.has_stats else None

    def pairs(self) -> list[tuple[str, str]]:
        """The keys of the boxes that correspond."""
        return [(one.key, other.key) for one, other in with_folds(self._pairs)]

    def marks(self) -> tuple[dict[str, Mark], ...]:
        """For each side, how each box differs, if it does."""
        marks: tuple[dict[str, Mark], ...] = {}, {}
        for difference, *_ in self._all_rows:
            for view, key, side in zip(self.views, (difference.left, difference.right), marks, strict=True):
                if key is not None:
                    box = view.tree.by_key[key]
                    whole = [box] if difference.change == "changed" else view.tree.inside(box)
                    side.update((inner.key, difference.change) for inner in whole)
                    for outer in box.lineage():
                        side.setdefault(outer.key, "inside")
        return marks

    def places(self, difference: Difference) -> tuple[str | None, str | None]:
        """Where each side shows a difference. The side that lacks the box shows the one before it."""
        last: list[str | None] = [None, None]
        for pair in self._pairs:
            for side, box in enumerate(pair):
                if box is not None and box.parent is not None:
                    last[side] = user_level(box).key
            if (_key(pair.left), _key(pair.right)) == (difference.left, difference.right):
                break
        return last[0], last[1]

    def _compare(self) -> Iterator[Row]:
        whole: tuple[Box, Box] | None = None  # the call last compared as one, whose parts need no rows
        for one, other in self._pairs[1:]:
            if whole and (whole[0].holds(one) if one else other and whole[1].holds(other)):
                continue
            if any(box and box.kind == "output" for box in (one, other)):
                continue  # a variable only repeats what the call before it shows
            if one and other:
                if not (_is_one_call(one) or _is_one_call(other)):
                    continue
                whole = one, other
            left, right = self._sides[0].facts(one), self._sides[1].facts(other)
            change: Change = "added" if one is None else "removed" if other is None else "changed"
            note = "; ".join(self._changes(left, right)) if change == "changed" else ""
            if (box := other or one) and (note or change != "changed"):
                label = _name(box, right.module or left.module)
                yield Row(Difference(change, label, _key(one), _key(other), note), box.phase, left, right)

    def _by_phase(self, rows: list[Row]) -> list[Row]:
        """Joins the changes within one backward or one update, since another optimizer changes every parameter's."""
        groups: dict[object, list[Row]] = {}
        for row in rows:
            found = row.difference
            if row.phase == "forward" or found.change != "changed" or self._time_differs(row.left, row.right):
                groups[len(groups)] = [row]
            else:
                groups.setdefault(self._sides[0].phase_start(found.left or ""), []).append(row)
        return [self._joined(group) if len(group) > 1 else group[0] for group in groups.values()]

    def _joined(self, rows: list[Row]) -> Row:
        first = rows[0].difference
        one, other = self._sides[0].phase_start(first.left or ""), self._sides[1].phase_start(first.right or "")
        note = f"{len(rows):,} calls differ, first {first.label}: {first.note}"
        difference = Difference("changed", other.label, one.key, other.key, note)
        return Row(difference, other.phase, self._sides[0].facts(one), self._sides[1].facts(other))

    def _changes(self, left: Facts, right: Facts) -> Iterator[str]:
        if left.type != right.type:
            yield f"type {left.type} to {right.type}"
        if left.shape != right.shape:
            yield f"shape {shape_text(left.shape)} to {shape_text(right.shape)}"
        if left.dtype != right.dtype:
            yield f"dtype {left.dtype} to {right.dtype}"
        if left.parameters != right.parameters:
            yield f"parameters {left.parameters:,} to {right.parameters:,}"
        if left.saved_bytes is not None and right.saved_bytes is not None and left.saved_bytes != right.saved_bytes:
            yield f"saved {bytes_text(left.saved_bytes)} to {bytes_text(right.saved_bytes)}"
        if self._time_differs(left, right):
            yield f"time {seconds_text(left.seconds or 0)} to {seconds_text(right.seconds or 0)}"
        if left.operators != right.operators and left.type == right.type:
            yield f"operators {_listed(left.operators, right.operators)} to {_listed(right.operators, left.operators)}"

    def _time_differs(self, left: Facts, right: Facts) -> bool:
        if left.seconds is None or right.seconds is None:
            return False
        short, long = sorted((left.seconds, right.seconds))
        total = max(view.overview().root.seconds or 0 for view in self.views)
        return long > _TIME_FACTOR * short and long - short > max(_TIME_SHARE * total, _LEAST_SECONDS)

    def _diverge(self, rtol: float) -> Difference | None:
        leaves = [(one, other) for one, other in self._pairs if one and other and not (one.children and other.children)]
        for one, other in sorted(leaves, key=lambda pair: (pair[0].kind != "input", pair[0].moment)):
            for ours, theirs in zip(self._sides[0].observed(one), self._sides[1].observed(other), strict=True):
                for value, counterpart in zip(ours, theirs, strict=False):
                    if value.stats and counterpart.stats and (gap := _gap(value.stats, counterpart.stats, rtol)):
                        one, other = user_level(one), user_level(other)
                        label = _name(one, self.views[0].tree.module_of(one))
                        note = f"{value.name or 'result'}: {gap}"
                        return Difference("changed", label, one.key, other.key, note)
        return None


class _Side:
    def __init__(self, view: View) -> None:
        self._view = view
        self._saved = _saved_by_op(view.graph)

    def facts(self, box: Box | None) -> Facts:
        if box is None:
            return Facts()
        graph, tree = self._view.graph, self._view.tree
        node, result = self._view.node(box.key), self._view.result(box.key)
        ops = [inner.op for inner in tree.inside(box) if inner.op is not None]
        saved = {storage: size for op in ops for storage, size in self._saved.get(op, {}).items()}
        return Facts(
            tree.module_of(box),
            box.caption or box.label if box.kind == "module" else None,
            None if result is None else graph.values[result].shape,
            node.dtype,
            node.parameters if box.kind != "op" else 0,
            None if node.saved_bytes is None else sum(saved.values()),
            node.seconds,
            tuple(short_op(graph.ops[op].name) for op in ops),
        )

    def phase_start(self, key: str) -> Box:
        """The call that began the backward or the update that a box is in."""
        box = self._view.tree.by_key[key]
        return [outer for outer in box.lineage() if outer.phase != "forward" and outer.kind not in FOLDS][-1]

    def observed(self, box: Box) -> tuple[list[Value], list[Value]]:
        """The tensors that a box is the first to show: those it takes from outside the trace, and its results."""
        graph = self._view.graph
        ops = [graph.ops[inner.op] for inner in self._view.tree.inside(box) if inner.op is not None]
        if not ops:
            return [], [] if box.value is None else [graph.values[box.value]]
        taken = [graph.values[tensor] for op in ops for tensor in op.inputs if graph.values[tensor].producer is None]
        # A view shows nothing new, and what `empty` returns is whatever the memory held.
        is_new = not ops[-1].view and "empty" not in ops[-1].name
        return taken, [graph.values[tensor] for tensor in ops[-1].outputs] if is_new else []


def _name(box: Box, module: str | None) -> str:
    if not module:
        return box.label
    return module if box.kind == "module" else f"{box.label} in {module}"


def _key(box: Box | None) -> str | None:
    return None if box is None else box.key


def _is_one_call(box: Box) -> bool:
    """Whether it is compared as a whole. A module that failed before its first operator is not."""
    return box.is_primitive and (box.size > 0 or box.call is None)


def _saved_by_op(graph: Graph) -> dict[int, dict[int, int]]:
    saved: dict[int, dict[int, int]] = {}
    of_state = state_storages(graph)
    for save in held(graph).saves:
        storage = graph.values[save.value].storage
        if storage is not None and storage not in of_state:
            saved.setdefault(save.op, {})[storage] = graph.storages[storage].nbytes or 0
    return saved


def _without_echoes(rows: list[Row]) -> list[Row]:
    """Leaves out the backward and the update of what already differs in forward."""
    told = {(row.left.module, row.right.module) for row in rows if row.phase == "forward"}
    return [row for row in rows if row.phase == "forward" or (row.left.module, row.right.module) not in told]


def _listed(operators: tuple[str, ...], others: tuple[str, ...]) -> str:
    """How many there are, and a few that the other side has fewer of."""
    own = list(Counter(operators) - Counter(others))
    return f"{len(operators)}" + (f" (with {', '.join(own[:3])})" if own else "")


def _gap(ours: Stats, theirs: Stats, rtol: float) -> str | None:
    """The first statistic that differs. Each is measured against the tensor's spread, since a mean can be near 0."""
    for name in ("nans", "infs"):
        if getattr(ours, name) != getattr(theirs, name):
            return f"{name} {getattr(ours, name):,} to {getattr(theirs, name):,}"
    for name in ("mean", "std", "min", "max"):
        one, other = getattr(ours, name), getattr(theirs, name)
        if None not in (one, other) and not math.isclose(one, other, rel_tol=rtol, abs_tol=rtol * (ours.std or 0)):
            return f"{name} {one:.7g} to {other:.7g}"
    return None
