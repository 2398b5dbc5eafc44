"""Predicts the bytes alive along a run if some stretches of its forward pass were checkpointed."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter

import numpy as np

from explorer.analysis.arrays import NO_ID, arrays_of, where
from explorer.analysis.memory import Hold, forward_holds
from explorer.analysis.peak import bytes_alive, on_device
from explorer.graph.model import Graph, Record

_END = attrgetter("end")
_BytesChange = tuple[int, int, int]  # a start, an end, and the bytes more (or fewer) that are alive in between


class Region(Record, frozen=True):
    """The forward operators from `start` up to, but without, `end`, and the storages that they are given."""

    start: int
    end: int
    inputs: tuple[int | None, ...]


class Recomputation:
    """A checkpoint drops what only it saved, keeps its inputs, and runs again when backward first needs a save."""

    def __init__(self, graph: Graph, device: str) -> None:
        spans, arrays = on_device(graph, device), arrays_of(graph)
        self._totals = bytes_alive(graph, device)
        self._total_array = np.array(self._totals, dtype=np.int64)
        self._spans = {span.storage: span for span in spans if span.storage is not None}
        self._holds = forward_holds(graph).holds
        self._hold_ops = [hold.op for hold in self._holds]
        self._holds_of: defaultdict[int, list[Hold]] = defaultdict(list)  # by storage
        for hold in self._holds:
            self._holds_of[hold.storage].append(hold)
        self._made = [0] * len(graph.ops)  # bytes by operator
        for span in spans:
            if span.is_made:
                self._made[span.start] += span.nbytes
        readers, inputs = (column[(arrays.phase == "forward")[arrays.inputs.ops]] for column in arrays.inputs)
        self._last_reads = dict(zip(arrays.storage[inputs].tolist(), readers.tolist(), strict=True))  # in forward
        backward = where(arrays.forward_op != NO_ID)[::-1]
        # The first operator of each forward operator's gradient.
        self._backward = dict(zip(arrays.forward_op[backward].tolist(), backward, strict=True))
        self._second_runs: dict[Region, list[_BytesChange]] = {}

    def peak_change(self, regions: Sequence[Region]) -> int:
        """How the peak changes. The regions are in running order, and do not overlap."""
        steps = defaultdict(int, {0: 0})
        for start, end, nbytes in self._changes(regions):
            if start < end:
                steps[start] += nbytes
                steps[end] -= nbytes
        moments = sorted([moment for moment in steps if moment < len(self._totals)])
        highest = np.maximum.reduceat(self._total_array, moments)
        return int((highest + np.cumsum([steps[moment] for moment in moments])).max() - highest.max())

    def change_at(self, regions: Sequence[Region], op: int) -> int:
        """How the bytes alive at one operator change."""
        return sum(nbytes for start, end, nbytes in self._changes(regions) if start <= op < end)

    def _changes(self, regions: Sequence[Region]) -> list[_BytesChange]:
        inside = [(region, holds) for region in regions if (holds := self._holds_in(region))]
        given_up = {hold.op for _, holds in inside for hold in holds}
        ends: dict[int, int] = {}  # of the storages that were made in the first run
        for region, holds in inside:
            for hold in holds:
                if hold.nbytes and hold.storage in self._spans:
                    needed_until = ends.get(hold.storage) or self._needed_until(hold.storage, given_up)
                    ends[hold.storage] = max(needed_until, region.end)
        changes: list[_BytesChange] = []
        for region, holds in inside:
            done = max(map(_END, holds))
            for taken in region.inputs:
                if taken is not None and taken in self._spans:
                    ends[taken] = max(ends.get(taken, self._spans[taken].end), done)
            if region not in self._second_runs:
                self._second_runs[region] = list(self._second_run(region, holds))
            changes += self._second_runs[region]
        for storage, end in ends.items():
            span = self._spans[storage]
            changes.append((end, span.end, -span.nbytes) if end < span.end else (span.end, end, span.nbytes))
        return changes

    def _holds_in(self, region: Region) -> list[Hold]:
        return self._holds[bisect_left(self._hold_ops, region.start) : bisect_left(self._hold_ops, region.end)]

    def _needed_until(self, storage: int, given_up: set[int]) -> int:
        """When a storage is freed if the operators in `given_up` no longer hold it."""
        span, holds = self._spans[storage], self._holds_of[storage]
        if not span.is_made or span.end > max(map(_END, holds)):  # a variable or a cache holds it longer
            return span.end
        return max([self._last_reads.get(storage, 0) + 1, *[hold.end for hold in holds if hold.op not in given_up]])

    def _second_run(self, region: Region, holds: list[Hold]) -> Iterator[_BytesChange]:
        """What is alive once backward has run a region again."""
        again = min([self._backward[hold.op] for hold in holds if hold.op in self._backward], default=None)
        if again is None:
            return
        saved = 0
        for storage, end in {hold.storage: hold.end for hold in sorted(holds, key=_END)}.items():
            if (span := self._spans.get(storage)) and span.is_made and span.start >= region.start:
                saved += span.nbytes
                yield again, end, span.nbytes
        # The second run has a peak of its own, before operator `again` has made its results.
        before = self._totals[region.start] - self._made[region.start]
        highest = max(self._totals[region.start : holds[-1].op + 1]) - before
        yield again, again + 1, max(0, highest - saved - self._made[again])
