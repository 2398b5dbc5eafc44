"""Finds stretches of a sequence that repeat, whatever their period."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple


class Repetition(NamedTuple):
    """`times` copies of `period` items, from `start` on."""

    start: int
    period: int
    times: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.times


# Given a run and how many items later it could begin instead, gives the run to fold, or None to skip the run.
RepetitionChoice = Callable[[Repetition, int], Repetition | None]


def shortest_runs(items: Sequence[int], choose: RepetitionChoice) -> list[Repetition]:
    """Disjoint runs, in order, from among those with the shortest periods.

    Each round gives each distinct window of `width` items a number and looks for periods up to twice that width, so a
    round is linear and the width doubles.

    >>> shortest_runs([7, 1, 2, 3, 1, 2, 3, 1, 9], lambda run, slack: run)
    [Repetition(start=1, period=3, times=2)]
    """
    windows, width = items, 1
    while len(set(windows)) < len(windows):
        if runs := list(_runs(items, windows, width, choose)):
            return runs
        names: dict[tuple[int, int], int] = {}
        windows = [names.setdefault(pair, len(names)) for pair in zip(windows, windows[width:], strict=False)]
        width *= 2
    return []


def _runs(items: Sequence[int], windows: Sequence[int], width: int, choose: RepetitionChoice) -> Iterator[Repetition]:
    latest: dict[int, int] = {}
    taken = 0
    examined: dict[int, int] = {}  # by period, where the last stretch with that period ended
    for position, window in enumerate(windows):
        start = latest.get(window, -1)
        latest[window] = position
        period = position - start
        if start < taken or not width <= period <= 2 * width or position < examined.get(period, 0):
            continue
        stop = position + width
        while stop < len(items) and items[stop] == items[stop - period]:
            stop += 1
        while start > taken and items[start - 1] == items[start - 1 + period]:
            start -= 1
        examined[period] = stop
        times, slack = divmod(stop - start, period)
        if times > 1 and (run := choose(Repetition(start, period, times), slack)):
            taken = run.stop
            yield run
