"""The measures of a trace. Each is one entry of `MEASURES`.

The entry gives `ops()` and `modules()` a column, the summary a column and a total, and the viewer a colouring, bars in
the outline and a figure in the inspector. After adding one, run `python labextension/wire.py`.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from explorer.analysis.arrays import Groups, Ids, mask, object_array, running_counts
from explorer.analysis.caching import per_graph
from explorer.analysis.memory import Span, saved_spans
from explorer.analysis.traffic import bytes_moved
from explorer.graph.model import Graph, Op
from explorer.graph.view import Unit


class RangeSums:
    """Sums amounts over any range of `size` positions, in constant time. An amount of None is unknown."""

    def __init__(self, size: int, positions: Ids, amounts: Sequence[float | None]) -> None:
        sums: list[float] = [0] * size  # Python's numbers, since FLOPs can overflow NumPy's
        is_known = mask([amount is not None for amount in amounts])
        for position, amount in zip(positions.tolist(), amounts, strict=True):
            if amount is not None:
                sums[position] += amount
        self._sums, self._known = [0, *accumulate(sums)], running_counts(positions[is_known], size)

    def total(self, start: int, end: int) -> float | None:
        """The sum of the known amounts, or None if there are none."""
        return self._sums[end] - self._sums[start] if self._known[end] > self._known[start] else None


# The amount of the operators whose positions lie from `start` up to, but without, `end`; None if it is unknown.
RangeTotal = Callable[[int, int], float | None]


def unknown_total(start: int, end: int) -> None:
    """The `RangeTotal` of a measure that a graph knows nothing of."""


class Sum(NamedTuple):
    """Each operator has an amount, or None for unknown. A box has the sum of the known ones."""

    of_op: Callable[[Graph, Op], float | None]

    def amounts(self, graph: Graph) -> list[float | None]:
        """The amount of each operator."""
        return _amounts(graph, self.of_op)

    def over(self, graph: Graph, positions: Ids, size: int) -> RangeTotal:
        """Totals over ranges of `size` positions, where operator `i` is at `positions[i]`."""
        amounts = self.amounts(graph)
        if amounts.count(None) == len(amounts):
            return unknown_total
        return RangeSums(size, positions, amounts).total


@per_graph
def _amounts(graph: Graph, of_op: Callable[[Graph, Op], float | None]) -> list[float | None]:
    return [of_op(graph, op) for op in graph.ops]


class MostHeld(NamedTuple):
    """Operators hold amounts for a while. A box has the most that its operators held at once."""

    spans: Callable[[Graph], Sequence[Span] | None]  # None if the graph cannot tell

    def over(self, graph: Graph, positions: Ids, size: int) -> RangeTotal:
        """As `Sum.over`."""
        if (spans := self.spans(graph)) is None:
            return unknown_total
        changes = [change for span in spans for change in ((span.start, span.nbytes), (span.end, -span.nbytes))]
        holders = positions[[span.op for span in spans]].repeat(2)
        by_position: Groups[tuple[int, int]] = Groups(size, holders, object_array(changes))

        def peak(start: int, end: int) -> float:
            inside = by_position.between(start, end)
            return max(accumulate(map(itemgetter(1), sorted(inside)), initial=0)) if inside else 0

        return peak


class Rate(NamedTuple):
    """An amount of each operator, over the time that the operators took."""

    amount: Sum

    def amounts(self, graph: Graph) -> list[float | None]:
        """The rate of each operator."""
        seconds = _SECONDS.amounts(graph)
        return list(map(_ratio, self.amount.amounts(graph), seconds)) if any(seconds) else [None] * len(seconds)

    def over(self, graph: Graph, positions: Ids, size: int) -> RangeTotal:
        """As `Sum.over`."""
        if not any(_SECONDS.amounts(graph)):
            return unknown_total
        amount, seconds = (each.over(graph, positions, size) for each in (self.amount, _SECONDS))
        return lambda start, end: _ratio(amount(start, end), seconds(start, end))


def _ratio(amount: float | None, seconds: float | None) -> float | None:
    return amount / seconds if amount is not None and seconds else None


class Measure(NamedTuple):
    """An amount that operators and boxes have."""

    name: str  # of its column in tables
    title: str  # in the viewer's menu and above the outline's bars
    heading: str  # of its column in the summary
    unit: Unit
    total: Sum | MostHeld | Rate
    suffix: str = ""  # follows the amount where nothing else says what it is, as in "3 MiB saved"
    long_suffix: str = ""  # replaces `suffix` in the summary's headline
    needs: str = ""  # the flag without which it is unknown
    share_rank: int = 0  # share bars show the known measure of highest rank; 0 means only when the user picks it
    in_headline: bool = True


_FLOPS, _SECONDS = Sum(lambda graph, op: op.flops), Sum(lambda graph, op: op.seconds)
MEASURES = (
    Measure("flops", "FLOPs", "FLOPs", "flops", _FLOPS, share_rank=1),
    Measure("saved_bytes", "Saved bytes", "saved", "bytes", MostHeld(saved_spans), "saved", "saved for backward"),
    Measure("seconds", "Time", "time", "seconds", _SECONDS, "in operators", needs="--time", share_rank=2),
    Measure(
        "flops_per_second", "FLOP/s", "FLOP/s", "flops_per_second", Rate(_FLOPS), needs="--time", in_headline=False
    ),
    Measure(
        "bytes_moved", "Bytes moved", "moved", "bytes", Sum(bytes_moved), "moved", needs="--time", in_headline=False
    ),
)
