"""Pairs the boxes of two traces by structure."""

from collections.abc import Hashable
from operator import itemgetter
from typing import NamedTuple

from explorer.analysis.matching import match
from explorer.analysis.view.box import FOLDS, Box
from explorer.analysis.view.hierarchy import Hierarchy, without_numbers

_TRAITS = 5


class Pair(NamedTuple):
    """Boxes that correspond, or one that has no counterpart; what is inside such a box is not listed."""

    left: Box | None
    right: Box | None


def align(left: Hierarchy, right: Hierarchy) -> list[Pair]:
    """Pairs in running order, each before those inside it. Folds are looked through, since an edit can move them."""
    aligner = _Aligner(left, right)
    pairs: list[Pair] = []
    stack = [Pair(left.root, right.root)]
    while stack:
        pairs.append(pair := stack.pop())
        if pair.left is not None and pair.right is not None:
            stack += reversed(aligner.children(pair.left, pair.right))
    return pairs


def with_folds(pairs: list[Pair]) -> list[tuple[Box, Box]]:
    """The pairs with two sides, and the folds around them where both sides have one."""
    linked: list[tuple[Box, Box]] = []
    seen: set[Box] = set()
    for one, other in pairs:
        while one is not None and other is not None and not seen & {one, other}:
            linked.append((one, other))
            seen |= {one, other}
            one, other = one.parent, other.parent
            if one is None or other is None or one.kind != other.kind:
                break
    return linked


class _Aligner:
    def __init__(self, left: Hierarchy, right: Hierarchy) -> None:
        self._trees = left, right
        self._paired: tuple[dict[str, object], ...] = {}, {}  # for each side's modules, what they have in common

    def children(self, one: Box, other: Box) -> list[Pair]:
        if one.kind == "module" and one.phase == "forward":
            for paired, tree, box in zip(self._paired, self._trees, (one, other), strict=True):
                paired.setdefault(tree.module_of(box) or "", one)
        lefts, rights = _unfolded(one), _unfolded(other)
        left, right = [self._traits(box, 0) for box in lefts], [self._traits(box, 1) for box in rights]
        pairs: list[Pair] = []
        x = y = 0
        for next_x, next_y in match(left, right, [itemgetter(at) for at in range(_TRAITS)]):
            pairs += [Pair(box, None) for box in lefts[x:next_x]] + [Pair(None, box) for box in rights[y:next_y]]
            pairs.append(Pair(lefts[next_x], rights[next_y]))
            x, y = next_x + 1, next_y + 1
        return pairs + [Pair(box, None) for box in lefts[x:]] + [Pair(None, box) for box in rights[y:]]

    def _traits(self, box: Box, side: int) -> tuple[Hashable, ...]:
        """What makes two boxes the same one, from the strictest test to the loosest."""
        kind = box.kind, box.phase
        if box.kind in ("input", "output"):
            return (kind, box.label), (kind, box.caption), *[kind] * (_TRAITS - 2)
        name = box.label
        if box.kind == "module":
            name = without_numbers(name)
            # Backward meets equal layers in the opposite order, and must still pair them as forward did.
            if box.phase != "forward" and (paired := self._paired[side].get(self._trees[side].module_of(box) or "")):
                return ((kind, paired),) * _TRAITS
        # Two models need share neither their variable's name nor their class.
        outermost = box.kind == "module" and box.parent is not None and self._trees[side].module_of(box.parent) is None
        sort = box.caption or box.label.rpartition(".")[2]
        return box.structure, (kind, name, box.caption), (kind, sort), (kind, box.label), (kind, outermost or box)


def _unfolded(box: Box) -> list[Box]:
    found: list[Box] = []
    stack = list(reversed(box.children))
    while stack:
        child = stack.pop()
        if child.kind in FOLDS or (child.kind == "statement" and child.children):
            stack += reversed(child.children)
        else:
            found.append(child)
    return found
