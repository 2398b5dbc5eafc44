"""Whether tensors agree, as far as their recorded statistics tell."""

import math
from collections import defaultdict
from typing import NamedTuple

from explorer.graph.model import Graph, Shape, Stats

_MAX_CANDIDATES = (
    64  # tensors that are tried as a match for each tensor, since `unbind` can give thousands of one shape
)


class TensorMatch(NamedTuple):
    """Two lists of tensors, divided into the pairs that agree and those left over on each side."""

    agreeing: list[tuple[int, int]]
    left: list[int]
    right: list[int]


class StatsComparer:
    """Compares a tensor of the left graph with one of the right."""

    def __init__(self, left: Graph, right: Graph, rtol: float) -> None:
        self._left, self._right, self._rtol = left.values, right.values, rtol

    def difference(self, one: int, other: int, scale: float = 0) -> str | None:
        """The first statistic that differs, in words. None also if either has no statistics.

        The tolerance is relative to the largest of the statistic, the tensors' mean and std, and `scale`.
        """
        ours, theirs = self._left[one].stats, self._right[other].stats
        return None if ours is None or theirs is None else _difference(ours, theirs, self._rtol, scale)

    def agree(self, one: int, other: int) -> bool:
        """Whether both tensors have statistics, and the statistics are the same."""
        return bool(self._left[one].stats and self._right[other].stats) and self.difference(one, other) is None

    def match(self, lefts: list[int], rights: list[int]) -> TensorMatch:
        """Pairs tensors that have the same shape and statistics, in whatever order they come."""
        candidates: dict[Shape | None, list[int]] = defaultdict(list)
        for other in rights:
            candidates[self._right[other].shape].append(other)
        agreeing, left = [], []
        for one in lefts:
            alike = candidates[self._left[one].shape]
            found = next((other for other in alike[:_MAX_CANDIDATES] if self.agree(one, other)), None)
            if found is None:
                left.append(one)
            else:
                alike.remove(found)
                agreeing.append((one, found))
        taken = {other for _, other in agreeing}
        return TensorMatch(agreeing, left, [other for other in rights if other not in taken])

    def counterparts(self, matched: TensorMatch, *, any_shape: bool) -> list[tuple[int, int]]:
        """Pairs the tensors that `match` left over, if they have the same shape and both or neither are floats.

        With `any_shape`, tensors that cannot be paired in that way are paired by their order.
        """
        if any_shape and len(matched.left) == len(matched.right) == 1:
            return [(matched.left[0], matched.right[0])]
        candidates: dict[object, list[int]] = defaultdict(list)
        for other in reversed(matched.right):
            candidates[self._right[other].shape, _is_float(self._right[other].dtype)].append(other)
        pairs = []
        for one in matched.left:
            if alike := candidates[self._left[one].shape, _is_float(self._left[one].dtype)]:
                pairs.append((one, alike.pop()))
        if any_shape and not pairs and len(matched.left) == len(matched.right):
            return list(zip(matched.left, matched.right, strict=True))
        return pairs


def _is_float(dtype: str | None) -> bool:
    return "float" in (dtype or "")


def _difference(ours: Stats, theirs: Stats, rtol: float, scale: float) -> str | None:
    for name in ("nans", "infs"):
        if getattr(ours, name) != getattr(theirs, name):
            return f"{name} {getattr(ours, name):,} to {getattr(theirs, name):,}"
    scale = max(scale, *(abs(number or 0) for stats in (ours, theirs) for number in (stats.mean, stats.std)))
    for name in ("mean", "std", "min", "max"):
        one, other = getattr(ours, name), getattr(theirs, name)
        if None not in (one, other) and not math.isclose(one, other, rel_tol=rtol, abs_tol=rtol * scale):
            digits = next(digits for digits in range(7, 18) if f"{one:.{digits}g}" != f"{other:.{digits}g}")
            return f"{name} {one:.{digits}g} to {other:.{digits}g}"
    return None
