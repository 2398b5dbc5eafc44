"""Gathers and packs what a viewer needs without a kernel."""

import base64
import gzip
import heapq
import zlib
from collections.abc import Iterable, Iterator

import msgspec

from explorer.analysis.comparison import Diff
from explorer.analysis.view import View
from explorer.graph.view import Contrast, Details, Level, Side, Snapshot, Table

# A budget bounds time as well as size: repeats compress so well that a huge trace would take seconds to fill it.
_MOST_BOXES = 8000
_BOXES_OF_HUGE = 1000
_MOST_DIFFERENCES = 500
_BATCH = 64  # boxes between two looks at the size
_COMPRESSION = 6

_Piece = tuple[Level, list[Details]]


def snapshot(
    view: View, *, budget: int | None, tables: Iterable[tuple[str, Table]] = (), at: str | None = None
) -> Snapshot:
    """The first view and the tables, then as many more levels as fit `budget` bytes when packed, upper ones first.

    A budget of None takes everything. With `at`, the first view is the one that shows that box.
    """
    overview, tables = view.overview(at), tuple(tables)
    first = ("", *overview.open)
    pieces = [_piece(view, key) for key in first]
    rest = (_piece(view, key) for key in _upper_first(view) if key not in first)
    boxes = len(view.tree.boxes)
    if budget is None:
        pieces += rest
    else:
        room = budget - len(pack(Snapshot(overview, (), (view.details(""),), tables, complete=False)))
        pieces += _that_fit(pieces, rest, room, _BOXES_OF_HUGE if boxes > _MOST_BOXES else boxes)
    details = (view.details(""), *(details for _, inside in pieces for details in inside))
    return Snapshot(overview, tuple(level for level, _ in pieces), details, tables, complete=len(details) == boxes)


def contrast(diff: Diff, *, budget: int | None) -> Contrast:
    """Two traces and their differences, opened at the first, in at most `budget` bytes when packed."""
    differences = tuple(row.difference for row in diff.rows[: None if budget is None else _MOST_DIFFERENCES])
    first = diff.divergence or next(iter(differences), None)
    starts = (None, None) if first is None else diff.places(first)
    share = None if budget is None else budget * 2 // 5  # the rest is for marks and pairs, whose keys compress well
    sides, stored = [], []
    for view, at, marks in zip(diff.views, starts, diff.marks(), strict=True):
        taken = snapshot(view, budget=share, at=at)
        stored.append({details.node.key for details in taken.details})
        sides.append(Side(taken, tuple(mark for mark in marks.items() if mark[0] in stored[-1])))
    pairs = tuple((left, right) for left, right in diff.pairs() if left in stored[0] and right in stored[1])
    return Contrast(sides[0], sides[1], pairs, differences, diff.divergence)


def pack(content: Snapshot | Contrast) -> str:
    """JSON, then gzip, then base64. Equal content gives equal text."""
    return base64.b64encode(gzip.compress(msgspec.json.encode(content), _COMPRESSION, mtime=0)).decode("ascii")


def _piece(view: View, key: str) -> _Piece:
    level = view.level(key)
    return level, [view.details(node.key) for node in level.nodes]


def _upper_first(view: View) -> Iterator[str]:
    """The boxes that can be opened, breadth first, but a repeat's later members only after all the first ones."""
    queue = [(False, 0, 0)]
    while queue:
        later, depth, index = heapq.heappop(queue)
        box = view.tree.boxes[index]
        yield box.key
        for position, child in enumerate(box.children):
            if child.children:
                heapq.heappush(queue, (later or (box.kind == "repeat" and position > 0), depth + 1, child.index))


def _that_fit(first: list[_Piece], rest: Iterator[_Piece], room: int, most_boxes: int) -> list[_Piece]:
    gauge = _Gauge()
    gauge.add(first)
    taken: list[_Piece] = []
    for batch in _batches(rest):
        if most_boxes <= 0 or gauge.add(batch) > room:
            break
        taken += batch
        most_boxes -= sum(len(details) for _, details in batch)
    return taken


def _batches(pieces: Iterator[_Piece]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    for piece in pieces:
        batch.append(piece)
        if sum(len(details) for _, details in batch) >= _BATCH:
            yield batch
            batch = []
    yield batch


class _Gauge:
    """Measures pieces as they come. Flushing costs bytes that packing does not, so it errs on the high side."""

    def __init__(self) -> None:
        self._streams = zlib.compressobj(_COMPRESSION), zlib.compressobj(_COMPRESSION)
        self._size = 0

    def add(self, pieces: list[_Piece]) -> int:
        """The packed size of all the pieces so far."""
        parts = [level for level, _ in pieces], [details for _, inside in pieces for details in inside]
        for stream, part in zip(self._streams, parts, strict=True):
            self._size += len(stream.compress(msgspec.json.encode(part))) + len(stream.flush(zlib.Z_SYNC_FLUSH))
        return self._size * 4 // 3 * 101 // 100
