"""The differences between two aligned traces."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from explorer.analysis.amounts import seconds_text
from explorer.analysis.comparison.alignment import align, is_single_call, outer_pairs, with_folds
from explorer.analysis.comparison.compared_trace import ComparedTrace
from explorer.analysis.comparison.divergence import StatsDivergence
from explorer.analysis.comparison.summary import BoxSummary, Summarizer, changes
from explorer.analysis.view import View
from explorer.analysis.view.box import Box
from explorer.analysis.view.wiring import user_level
from explorer.graph.model import Phase
from explorer.graph.view import Change, Difference, DiffStatus

SideMarks = tuple[dict[str, DiffStatus], dict[str, DiffStatus]]  # for each side, by the key of a box

# Timings are noisy, so a change counts only if it passes all three of these thresholds.
_TIME_FACTOR = 2
_TIME_SHARE = 0.05
_LEAST_SECONDS = 0.002


class DiffRow(NamedTuple):
    """One difference, with the summary of each side's box."""

    difference: Difference
    phase: Phase
    left: BoxSummary
    right: BoxSummary


def box_marks(views: Sequence[View], differences: Iterable[Difference], *, contents: bool) -> SideMarks:
    """Marks each differing box with its change, and the boxes around it as `inside`.

    With `contents`, the boxes within an added or removed box are marked as well.
    """
    marks: SideMarks = {}, {}
    for difference in differences:
        for view, key, side in zip(views, (difference.left, difference.right), marks, strict=True):
            if key is not None:
                box = view.tree.by_key[key]
                marked = view.tree.inside(box) if contents and difference.change != "changed" else [box]
                side.update((inner.key, difference.change) for inner in marked)
                for outer in box.lineage():
                    side.setdefault(outer.key, "inside")
    return marks


class Diff:
    """The differences between two views, at the level of the calls that the user wrote."""

    def __init__(self, left: View, right: View, rtol: float | None) -> None:
        self.views = left, right
        self._sides = ComparedTrace(left), ComparedTrace(right)
        self._summarizers = Summarizer(self._sides[0]), Summarizer(self._sides[1])
        self._pairs = align(*self._sides)
        self._all_rows = list(self._compare())
        self.rows = self._join_within_phases(_without_consequences(self._all_rows))
        has_stats = all(any(value.stats for value in view.graph.values) for view in self.views)
        self.statistics = (
            StatsDivergence(*self._sides, self._pairs, self._changed_in_forward(), rtol) if has_stats else None
        )
        self.divergence = self.statistics.first if self.statistics else None

    def pairs(self) -> list[tuple[str, str]]:
        """The keys of the boxes that correspond."""
        return [(one.key, other.key) for one, other in with_folds(self._pairs)]

    def marks(self) -> SideMarks:
        """For each side, how each box differs, if it does."""
        return box_marks(self.views, (row.difference for row in self._all_rows), contents=True)

    def places(self, difference: Difference) -> tuple[str | None, str | None]:
        """Where each side shows a difference. The side that lacks the box shows the box that ran before it."""
        if difference.left and difference.right:
            return difference.left, difference.right
        last: list[str | None] = [None, None]
        for pair in self._pairs:
            for side, box in enumerate(pair):
                if box is not None and box.parent is not None:
                    last[side] = user_level(box).key
            if (_key(pair.left), _key(pair.right)) == (difference.left, difference.right):
                break
        return last[0], last[1]

    def _compare(self) -> Iterator[DiffRow]:
        for one, other in outer_pairs(self._pairs):
            if any(box and box.kind == "output" for box in (one, other)):
                continue  # a variable only repeats what the call before it shows
            if one and other and not is_single_call(one, other):
                continue
            left, right = self._summarizers[0].of(one), self._summarizers[1].of(other)
            change: Change
            if one and other:
                box, side, change = other, self._sides[1], "changed"
            elif other:
                box, side, change = other, self._sides[1], "added"
            else:
                assert one
                box, side, change = one, self._sides[0], "removed"
            note = "; ".join(self._changes(left, right)) if change == "changed" else ""
            if note or change != "changed":
                yield DiffRow(Difference(change, side.name(box), _key(one), _key(other), note), box.phase, left, right)

    def _changed_in_forward(self) -> set[Box]:
        """The forward boxes whose computation differs. A change in saved bytes or time alone does not count."""
        return {
            view.tree.by_key[key]
            for difference, phase, left, right in self._all_rows
            if phase == "forward"
            and (difference.change != "changed" or any(changes(left._replace(saved_bytes=None), right)))
            for view, key in zip(self.views, (difference.left, difference.right), strict=True)
            if key is not None
        }

    def _join_within_phases(self, rows: list[DiffRow]) -> list[DiffRow]:
        """Makes one row of the changes within a backward or an update. A new optimizer would give one per parameter."""
        groups: dict[object, list[DiffRow]] = {}
        for row in rows:
            found = row.difference
            if row.phase == "forward" or found.change != "changed" or self._time_differs(row.left, row.right):
                groups[object()] = [row]  # a group of its own
            else:
                groups.setdefault(self._phase_start(0, found.left), []).append(row)
        return [self._joined_row(group) if len(group) > 1 else group[0] for group in groups.values()]

    def _joined_row(self, rows: list[DiffRow]) -> DiffRow:
        first = rows[0].difference
        one, other = self._phase_start(0, first.left), self._phase_start(1, first.right)
        note = f"{len(rows):,} calls differ, first {first.label}: {first.note}"
        difference = Difference("changed", other.label, one.key, other.key, note)
        return DiffRow(difference, other.phase, self._summarizers[0].of(one), self._summarizers[1].of(other))

    def _phase_start(self, which: int, key: str | None) -> Box:
        box = self._sides[which].tree.by_key[key or ""]
        return box.phase_start or box

    def _changes(self, left: BoxSummary, right: BoxSummary) -> Iterator[str]:
        if self._time_differs(left, right):
            yield f"time {seconds_text(left.seconds or 0)} to {seconds_text(right.seconds or 0)}"
        yield from changes(left, right)

    def _time_differs(self, left: BoxSummary, right: BoxSummary) -> bool:
        if left.seconds is None or right.seconds is None:
            return False
        short, long = sorted((left.seconds, right.seconds))
        total = max(view.overview().root.seconds or 0 for view in self.views)
        return long > _TIME_FACTOR * short and long - short > max(_TIME_SHARE * total, _LEAST_SECONDS)


def _key(box: Box | None) -> str | None:
    return None if box is None else box.key


def _without_consequences(rows: list[DiffRow]) -> list[DiffRow]:
    """Leaves out the backward and the update of a module that already differs in forward."""
    reported = {(row.left.module, row.right.module) for row in rows if row.phase == "forward"}
    # A changed layer may have lost or gained a parameter, and with it an update.
    reported |= {half for left, right in reported if left and right for half in ((left, None), (None, right))}
    return [row for row in rows if row.phase == "forward" or (row.left.module, row.right.module) not in reported]
