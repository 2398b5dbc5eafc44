"""A comparison by value, with the methods of `Diff` that the side-by-side view calls."""

from collections.abc import Sequence

from explorer.analysis.caching import gc_paused
from explorer.analysis.comparison.by_value import ValueLoader, ValueMatch
from explorer.analysis.comparison.compared_trace import ComparedTrace
from explorer.analysis.comparison.diff import SideMarks, box_marks
from explorer.analysis.view import View
from explorer.graph.view import Difference


class ValueDiff:
    """The counterpart of `Diff`, in which boxes correspond if they make the same tensor."""

    @gc_paused()
    def __init__(self, left: View, right: View, loaders: Sequence[ValueLoader | None], rtol: float | None) -> None:
        self.views = left, right
        self.match = ValueMatch([ComparedTrace(left), ComparedTrace(right)], loaders, rtol)
        self.divergence = self.match.first

    def pairs(self) -> list[tuple[str, str]]:
        """The keys of the boxes that correspond. If a box is in several pairs, the viewer follows the last."""
        found = [(row.boxes[0].key, row.boxes[1].key) for row in self.match.rows]
        if (first := self.divergence) and first.left and first.right:
            found.append((first.left, first.right))
        return list(dict.fromkeys(reversed(found)))[::-1]

    def marks(self) -> SideMarks:
        """For each side, the box at which the traces diverge, and the boxes around it."""
        return box_marks(self.views, [self.divergence] if self.divergence else [], contents=False)

    def places(self, difference: Difference) -> tuple[str | None, str | None]:
        """Where each side shows the divergence. The side that lacks the box shows the last agreement."""
        last = [box.key for box in self.match.last_agreement.boxes] if self.match.last_agreement else [None, None]
        return difference.left or last[0], difference.right or last[1]
