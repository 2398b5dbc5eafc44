"""Pairs the boxes of two traces by structure."""

from collections.abc import Hashable, Iterator
from operator import attrgetter
from typing import NamedTuple

from explorer.analysis.comparison.compared_trace import ComparedTrace
from explorer.analysis.matching import match
from explorer.analysis.view.box import FOLDS, Box
from explorer.analysis.view.hierarchy import without_numbers
from explorer.analysis.view.wording import short_op

_MAX_WRAPPERS = 8  # how many nested modules or functions that only one trace has are looked through
_MAX_UNPAIRED = 50  # if both traces have more unpaired boxes than this, a wrapper is not the reason


class AlignedPair(NamedTuple):
    """Two boxes that correspond. For a box that only one trace has, the other side is None."""

    left: Box | None
    right: Box | None


class _PairingKeys(NamedTuple):
    """The keys by which two boxes can be paired, from the strictest to the loosest."""

    weights: Hashable  # a module's structure, and the statistics of its parameters
    arguments: Hashable  # the structure, and the arguments of the operators
    structure: Hashable
    name_and_type: Hashable
    type: Hashable
    name: Hashable
    position: Hashable  # equal for boxes that pair whatever they are, such as the outermost modules


_BY_STRUCTURE = [attrgetter(key) for key in _PairingKeys._fields]
_BY_NAME = [attrgetter("weights"), attrgetter("name", "structure"), *_BY_STRUCTURE[1:]]


def align(left: ComparedTrace, right: ComparedTrace) -> list[AlignedPair]:
    """The pairs of boxes in running order, each before the pairs inside it. An unpaired box's contents are left out.

    Folds are ignored, since an edit can move their borders. A function or module that only one trace has is ignored
    too, if its contents can then be paired.
    """
    aligner = _Aligner(left, right)
    pairs: list[AlignedPair] = []
    stack = [AlignedPair(left.tree.root, right.tree.root)]
    while stack:
        pair = stack.pop()
        pairs.append(pair)
        if pair.left is not None and pair.right is not None:
            stack += reversed(aligner.children(pair.left, pair.right))
    return pairs


def outer_pairs(pairs: list[AlignedPair]) -> Iterator[AlignedPair]:
    """The pairs below the root, without those inside a call that is compared as a whole."""
    whole = AlignedPair(None, None)  # the latest pair of calls that is compared as a whole
    for one, other in pairs[1:]:
        if (one and whole.left and whole.left.holds(one)) or (other and whole.right and whole.right.holds(other)):
            continue
        if one and other and is_single_call(one, other):
            whole = AlignedPair(one, other)
        yield AlignedPair(one, other)


def is_single_call(one: Box, other: Box) -> bool:
    """Whether either box is a single call of torch. A module that failed before its first operator is not."""
    return any(box.is_primitive and (box.size > 0 or box.call is None) for box in (one, other))


def with_folds(pairs: list[AlignedPair]) -> list[tuple[Box, Box]]:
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
    def __init__(self, left: ComparedTrace, right: ComparedTrace) -> None:
        self._sides = left, right
        # For each side, the forward calls that are paired, by call id and by module path. Both map to the left box.
        self._paired: tuple[dict[int | str, Box], ...] = {}, {}

    def children(self, one: Box, other: Box) -> list[AlignedPair]:
        """The pairs among the children of two paired boxes."""
        if one.phase == "forward":
            self._note_forward_pair(one, other)
        if not (one.children or other.children):
            return []
        best = pairs = self._match(_children_without_folds(one), _children_without_folds(other))
        opened: set[Box] = set()
        for _ in range(_MAX_WRAPPERS):
            only_left = [left for left, right in pairs if left and not right]
            only_right = [right for left, right in pairs if right and not left]
            wrappers = set(filter(_may_be_wrapper, only_left + only_right))
            if not (wrappers and 0 < min(len(only_left), len(only_right)) <= _MAX_UNPAIRED):
                break
            opened |= wrappers
            lefts, rights = [left for left, _ in pairs if left], [right for _, right in pairs if right]
            pairs = self._match(_with_wrappers_opened(lefts, wrappers), _with_wrappers_opened(rights, wrappers))
            if _paired_operators(pairs) > _paired_operators(best):
                best = _close_useless_wrappers(pairs, opened)
        return best

    def _note_forward_pair(self, one: Box, other: Box) -> None:
        for paired, side, box in zip(self._paired, self._sides, (one, other), strict=True):
            if box.call:
                paired[box.call] = one
            if box.kind == "module":
                paired.setdefault(side.tree.module_of(box) or "", one)

    def _match(self, lefts: list[Box], rights: list[Box]) -> list[AlignedPair]:
        if [box.structure for box in lefts] == [box.structure for box in rights]:
            return list(map(AlignedPair, lefts, rights))
        left, right = [self._pairing_keys(box, 0) for box in lefts], [self._pairing_keys(box, 1) for box in rights]
        # Names distinguish equal layers, unless an insertion has renumbered them. So both ways are tried.
        matched = max(
            (match(left, right, keys) for keys in (_BY_NAME, _BY_STRUCTURE)),
            key=lambda found: (sum(left[x].arguments == right[y].arguments for x, y in found), len(found)),
        )
        pairs: list[AlignedPair] = []
        x = y = 0
        for next_x, next_y in matched:
            pairs += _unpaired(lefts[x:next_x], rights[y:next_y])
            pairs.append(AlignedPair(lefts[next_x], rights[next_y]))
            x, y = next_x + 1, next_y + 1
        return pairs + _unpaired(lefts[x:], rights[y:])

    def _pairing_keys(self, box: Box, which: int) -> _PairingKeys:
        """A box's keys. A key that does not apply is set to the box itself, so that it equals no other box's key."""
        side, kind = self._sides[which], (box.kind, box.phase)
        if box.kind in ("input", "output") and box.value is not None:
            value = side.graph.values[box.value]
            named = kind, side.variables.get(box.value) if box.kind == "output" else value.name
            return _PairingKeys(box, named, named, (kind, value.shape, value.dtype), kind, named, kind)
        # Backward runs through equal layers in the opposite order. They must still be paired as they were in forward.
        if box.phase != "forward" and (paired := self._forward_counterpart(box, which)):
            return _PairingKeys(*[(kind, paired)] * len(_PairingKeys._fields))
        operators = side.operators(box) if box.is_primitive else ()
        weights = side.weight_statistics(box) if box.kind == "module" and box.phase == "forward" else ()
        # The outermost modules are paired whatever their names and classes, and so are two optimizers' steps.
        outermost = box.kind == "module" and box.parent is not None and side.tree.module_of(box.parent) is None
        name, type_name = _name_and_type(side, box)
        return _PairingKeys(
            weights=(box.structure, weights) if weights else box,
            arguments=(box.structure, *(tuple(side.arguments(op).items()) for op in operators)),
            structure=box.structure,
            name_and_type=(kind, without_numbers(name) if box.kind == "module" else name, type_name),
            type=(kind, type_name),
            name=(kind, name),
            position=kind if outermost or side.starts_phase(box) else box,
        )

    def _forward_counterpart(self, box: Box, which: int) -> Box | None:
        """For a box in backward or an update, the left box of the pair that its forward call is in."""
        if box.call is None:
            return None
        call, paired = self._sides[which].graph.calls[box.call], self._paired[which]
        by_call = None if call.forward_call is None else paired.get(call.forward_call)
        return by_call or (paired.get(call.module or "") if box.kind == "module" else None)


def _unpaired(lefts: list[Box], rights: list[Box]) -> list[AlignedPair]:
    return [AlignedPair(box, None) for box in lefts] + [AlignedPair(None, box) for box in rights]


def _name_and_type(side: ComparedTrace, box: Box) -> tuple[str, str]:
    """A module's path within its parent and its class, or the name of a function or operator and its last part."""
    if box.kind == "op" and box.op is not None:
        name = side.graph.ops[box.op].name
        return name, short_op(name)
    call = None if box.call is None else side.graph.calls[box.call]
    if call is None or call.kind == "statement":
        return "", ""
    if call.kind != "module":
        return call.name, call.name.rpartition(".")[2]
    path = (call.module or "").removeprefix(f"{side.graph.calls[call.parent or 0].module}.")
    return (f"{path}.{call.method}", call.method) if call.method else (path, call.name)


def _children_without_folds(box: Box) -> list[Box]:
    found: list[Box] = []
    stack = list(reversed(box.children))
    while stack:
        child = stack.pop()
        if child.kind in FOLDS or (child.kind == "statement" and child.children):
            stack += reversed(child.children)
        else:
            found.append(child)
    return found


def _may_be_wrapper(box: Box) -> bool:
    return box.kind in ("call", "module") and not box.is_primitive


def _with_wrappers_opened(boxes: list[Box], wrappers: set[Box]) -> list[Box]:
    return [part for box in boxes for part in (_children_without_folds(box) if box in wrappers else [box])]


def _close_useless_wrappers(pairs: list[AlignedPair], opened: set[Box]) -> list[AlignedPair]:
    """Replaces the contents of each opened wrapper in which nothing was paired with the wrapper itself."""
    useless = opened - {outer for pair in pairs if all(pair) for box in pair if box for outer in box.lineage()}

    def outermost(box: Box | None) -> Box | None:
        return box and next((outer for outer in reversed(list(box.lineage())) if outer in useless), box)

    return list(dict.fromkeys(AlignedPair(outermost(left), outermost(right)) for left, right in pairs))


def _paired_operators(pairs: list[AlignedPair]) -> int:
    return sum(min(left.size, right.size) for left, right in pairs if left and right)
