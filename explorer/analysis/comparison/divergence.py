"""Where the statistics of two aligned traces first differ, and which box is the cause."""

from collections.abc import Collection
from functools import cached_property

from explorer.analysis.comparison.alignment import AlignedPair, is_single_call, outer_pairs
from explorer.analysis.comparison.by_value import ValueMatch
from explorer.analysis.comparison.compared_trace import ComparedTrace
from explorer.analysis.comparison.mismatches import Mismatch, Mismatches
from explorer.analysis.comparison.statistics import StatsComparer
from explorer.analysis.view.box import Box
from explorer.graph.flow import reachable
from explorer.graph.model import Graph, Op
from explorer.graph.view import Difference

_RTOL = 1e-6
_MAX_UNPAIRED = 300  # with more tensors than this between a mismatch and the last agreement, no single box is blamed


class StatsDivergence:
    """The first mismatch that matters. `changed` holds the forward boxes, of either side, that differ in structure."""

    def __init__(
        self,
        left: ComparedTrace,
        right: ComparedTrace,
        pairs: list[AlignedPair],
        changed: Collection[Box],
        rtol: float | None,
    ) -> None:
        self._sides, self._pairs, self._changed = (left, right), pairs, changed
        self._comparer = StatsComparer(left.graph, right.graph, _RTOL if rtol is None else rtol)
        self.mismatches = Mismatches(left, right, pairs, self._comparer)
        # In a rewritten model, the structure may pair the wrong tensors or none. So tensors are also paired by their
        # statistics, as a second opinion.
        self.by_value = ValueMatch(self._sides, [None, None], rtol) if changed else None
        if self.by_value and not all(self.by_value.is_known):
            self.by_value = None
        self.first = self._first_divergence()

    def _first_divergence(self) -> Difference | None:
        counted = (found for found in self.mismatches.found if not self._is_harmless(found))
        first, by_value = next(counted, None), self.by_value
        if first is None:
            return by_value.first if by_value and by_value.has_agreement else None
        blamed = self._blame_unpaired(first) or self._describe(first)
        if by_value is None or not self._is_forward(first):
            return blamed
        if not any(by_value.differing):  # forward agrees after all, so only a gradient or an update can differ
            later = next((found for found in counted if found.kind == "state" and not self._is_forward(found)), None)
            return later and self._describe(later)
        keys = enumerate((blamed.left, blamed.right))
        boxes = {which: self._sides[which].tree.by_key[key] for which, key in keys if key}
        is_only_change = set(self._changed) == set(boxes.values())  # then structure cannot have paired wrongly
        is_confirmed = is_only_change or any(by_value.is_cause(which, box) for which, box in boxes.items())
        return blamed if is_confirmed else by_value.first

    def _is_forward(self, found: Mismatch) -> bool:
        """Whether a mismatch is in a tensor that forward computes with, and not in a gradient or an updated weight."""
        graph, tensor = self._sides[0].graph, found.tensors[0]
        if tensor is None or found.tensors[1] is None or graph.values[tensor].role == "buffer":
            return False
        return (producer := graph.values[tensor].producer) is None or graph.ops[producer].phase == "forward"

    def _is_harmless(self, found: Mismatch) -> bool:
        """Whether a mismatch is in an intermediate result of a calculation that ends up equal in both traces."""
        one = found.boxes[0]
        if found.kind != "result" or (one.kind == "module" and one.phase == "forward"):
            return False
        return found.tensors[0] in self._reconverging and not self._is_random(found)

    def _is_random(self, found: Mismatch) -> bool:
        """Whether the same call gave another result for the same operands, as a random operator does."""
        ours, theirs = (side.operands(box) for side, box in zip(self._sides, found.boxes, strict=True))
        is_same_call = found.boxes[0].phase == "forward" and found.boxes[0] not in self._changed
        return is_same_call and is_single_call(*found.boxes) and not self._comparer.match(ours, theirs).left

    @cached_property
    def _reconverging(self) -> set[int]:
        """The left trace's tensors whose descendants agree again, and none of which still differs at the end."""
        graph, agreeing = self._sides[0].graph, self.mismatches.agreeing[0]
        differing = {found.tensors[0] for found in self.mismatches.found}
        feeds_agreement: set[int] = set()
        feeds_difference: set[int] = set()
        made: list[list[int]] = [[] for _ in graph.ops]  # outputs, and views changed through an alias
        for tensor, value in enumerate(graph.values):
            if value.producer is not None:
                made[value.producer].append(tensor)
        for op, outputs in zip(reversed(graph.ops), reversed(made), strict=True):
            inputs = _sources(graph, op)
            for tensor in outputs:
                stays_different = tensor in feeds_difference or (tensor in differing and tensor not in feeds_agreement)
                if stays_different and tensor not in agreeing:
                    feeds_difference.update(inputs)
                elif tensor in agreeing or tensor in feeds_agreement:
                    feeds_agreement.update(inputs)
        return feeds_agreement - feeds_difference

    def _blame_unpaired(self, found: Mismatch) -> Difference | None:
        """The box without a counterpart that made the tensors differ, such as an inserted layer or a hook."""
        starts = self._differing_sources(found)
        if starts is None:
            return None
        near = [self._upstream(which, starts[which], self.mismatches.agreeing[which]) for which in (0, 1)]
        if max(map(len, near)) > _MAX_UNPAIRED:
            return None
        shared = [(one, other) for one in near[0] for other in near[1] if self._comparer.agree(one, other)]
        one, other = (self._first_unpaired(which, starts[which], {pair[which] for pair in shared}) for which in (0, 1))
        if found.kind == "state":  # the parameter is a better label than an operator in backward or in the update
            one, other = (box if box and box.phase == "forward" else None for box in (one, other))
        left, right = self._sides
        seen_at = left.name(found.boxes[0]) if one else right.name(found.boxes[1])
        note = f"{found.note} (seen at {seen_at})"
        if one and other:
            return Difference("changed", left.name(one), one.key, other.key, note)
        if one:
            return Difference("removed", left.name(one), one.key, None, note)
        return Difference("added", right.name(other), None, other.key, note) if other else None

    def _differing_sources(self, found: Mismatch) -> tuple[list[int], list[int]] | None:
        """The tensors to follow upstream. None if the boxes themselves made the difference."""
        (one, other), (ours, theirs) = found.boxes, found.tensors
        if found.kind == "input" or ours is None or theirs is None:
            return None
        if found.kind != "result" or not is_single_call(one, other):
            return [ours], [theirs]
        _, lefts, rights = self._comparer.match(self._sides[0].inputs(one), self._sides[1].inputs(other))
        return (lefts, rights) if lefts and rights else None

    def _upstream(self, which: int, starts: list[int], ends: Collection[int] = ()) -> set[int]:
        """The tensors `starts` and their ancestors within the same phase, as far back as the tensors `ends`."""
        graph = self._sides[which].graph

        def sources(tensor: int) -> list[int]:
            producer = graph.values[tensor].producer
            return [] if producer is None or tensor in ends else _sources(graph, graph.ops[producer])

        return reachable(starts, sources)

    def _first_unpaired(self, which: int, starts: list[int], shared: set[int]) -> Box | None:
        """The first unpaired box that takes a tensor which both sides have, and gives one that only this side has."""
        side, agreeing = self._sides[which], self.mismatches.agreeing[which]
        unpaired = {pair[which] for pair in outer_pairs(self._pairs) if not all(pair)}
        ends = shared | agreeing
        own = self._upstream(which, starts, ends) - ends
        makers = [op for tensor in own if (op := side.graph.values[tensor].producer) is not None]
        makers.sort(key=lambda op: (ends.isdisjoint(side.graph.ops[op].inputs), op))
        return next((box for op in makers for box in side.tree.of_op[op].lineage() if box in unpaired), None)

    def _describe(self, found: Mismatch) -> Difference:
        one, other = found.boxes
        note = found.note
        if found.kind == "result" and one.phase == "forward" and one not in self._changed:
            note += self._other_cause(found)
        return Difference("changed", self._sides[0].name(one), one.key, other.key, note)

    def _other_cause(self, found: Mismatch) -> str:
        """A clause on what may explain a differing result, for a box whose own structure is unchanged."""
        ours, theirs = (set(side.operands(box)) for side, box in zip(self._sides, found.boxes, strict=True))
        for left, right, _ in self.mismatches.states:
            read = ours.intersection(left.values), theirs.intersection(right.values)
            if all(read) and self._comparer.difference(min(read[0]), min(read[1])):
                return f"; {left.name} differs too"
        # Statistics do not show the order of elements, so a wrong `transpose` shows only in what follows it.
        for which, side in enumerate(self._sides):
            tensors = self._upstream(which, side.inputs(found.boxes[which]))
            makers = (op for tensor in tensors if (op := side.graph.values[tensor].producer) is not None)
            for op in sorted(makers, reverse=True):
                if box := next((box for box in side.tree.of_op[op].lineage() if box in self._changed), None):
                    return f"; the cause may be the earlier change at {side.name(box)}"
        return ""


def _sources(graph: Graph, op: Op) -> list[int]:
    """An operator's inputs. In backward only the gradients count, since a saved tensor was compared in forward."""
    return [tensor for tensor in op.inputs if op.phase != "backward" or graph.values[tensor].role == "gradient"]
