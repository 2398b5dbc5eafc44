"""Gathers and packs what a viewer needs without a kernel."""

import base64
import heapq
import math
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from explorer.analysis.caching import gc_paused
from explorer.analysis.comparison import Diff, ValueDiff
from explorer.analysis.view import View
from explorer.analysis.view.box import Box
from explorer.graph.view import ComparedSnapshot, Contrast, Details, Level, Overview, SearchTable, Snapshot, Table
from explorer.render.differences import error_plot, listed
from explorer.render.picture import heading

# A budget bounds time as well as size: repeats compress so well that a huge trace would take seconds to fill it.
_HUGE = 10_000  # boxes
_BOXES_OF_HUGE = 1000
_MOST_DRAWN, _MOST_DESCRIBED = 150_000, 30_000  # boxes; about 130 MB of JSON
_LEVELS_SHARE = 0.7  # of the budget; being able to open a box matters more than its details
_BYTES_PER_DIFFERENCE = 300  # of a side's share
_BATCH = 32  # levels or details that are encoded at once
_COMPRESSION = 6
_GZIP = 16 + zlib.MAX_WBITS  # zlib's way to ask for gzip's header
_LARGE_BYTES, _LARGE_COMPRESSION = 20_000_000, 3  # above this much JSON, the usual level takes too long

_LevelOrDetails = TypeVar("_LevelOrDetails", Level, Details)


@gc_paused()
def snapshot(
    view: View, *, budget: int | None, tables: Iterable[tuple[str, Table]] = (), at: str | None = None
) -> Snapshot:
    """The first view and the tables, then as much more as fits `budget` bytes when packed, upper levels first.

    A budget of None takes all that a browser could hold. With `at`, the first view is the one that shows that box.
    """
    overview, tables, boxes = replace(view.overview(at), heading=heading(view)), tuple(tables), view.tree.boxes
    if budget is None:
        all_levels, all_details = _whole(view, overview)
        return Snapshot(overview, tuple(all_levels), tuple(all_details), tables, complete=_is_whole_complete(view))
    first = dict.fromkeys(("", *overview.open))
    shown = dict.fromkeys(("", *overview.open, overview.selection or ""))
    levels, details = [view.level(key) for key in first], [view.details(key) for key in shown]
    room = budget - len(pack(Snapshot(overview, tuple(levels), tuple(details), tables, complete=False)))
    most = _BOXES_OF_HUGE if len(boxes) > _HUGE else len(boxes)
    ordered = list(_upper_first(view, set(first), most))
    more_levels = (view.level(box.key) for box in ordered if box.children and box.key not in first)
    room -= _add_while_fitting(more_levels, levels, int(room * _LEVELS_SHARE), most)
    known = {node.key for level in levels for node in level.nodes} - shown.keys()
    _add_while_fitting((view.details(box.key) for box in ordered if box.key in known), details, room, most)
    return Snapshot(overview, tuple(levels), tuple(details), tables, complete=len(details) == len(boxes))


@gc_paused()
def pack_whole(view: View, tables: Iterable[tuple[str, Table]]) -> str:
    """As `pack(snapshot(view, budget=None, tables=tables))`, without ever holding all the details or all the JSON."""
    overview = replace(view.overview(), heading=heading(view))
    gap: Any = msgspec.Raw(b"\0")  # marks where each of the two long lists goes. JSON holds no such byte
    frame = msgspec.json.encode(Snapshot(overview, gap, gap, tuple(tables), complete=_is_whole_complete(view)))
    (start, middle, end), (levels, details) = frame.split(b"\0"), _whole(view, overview)
    pieces = chain([start], _json_array(levels), [middle], _json_array(details), [end])
    return _packed(pieces, _LARGE_COMPRESSION if len(view.tree.boxes) > _HUGE else _COMPRESSION)


def _json_array(parts: Iterator[_LevelOrDetails]) -> Iterator[bytes]:
    """The pieces of a JSON array of at least one part."""
    separator = b"["
    while batch := list(islice(parts, _BATCH)):
        yield separator + msgspec.json.encode(batch)[1:-1]
        separator = b","
    yield b"]"


def _whole(view: View, overview: Overview) -> tuple[Iterator[Level], Iterator[Details]]:
    """All the levels and details that a browser could hold."""
    drawn = described = boxes = view.tree.boxes
    if len(boxes) > _MOST_DRAWN:
        drawn = list(_upper_first(view, {"", *overview.open}, _MOST_DRAWN))
    if not _is_whole_complete(view):
        described = _worth_describing(drawn, {"", *overview.open})
    levels = (view.level(box.key) for box in drawn if box.children or box.parent is None)
    return levels, (view.details(box.key) for box in described)


def _is_whole_complete(view: View) -> bool:
    return len(view.tree.boxes) <= _MOST_DESCRIBED


def _worth_describing(boxes: list[Box], opened: set[str]) -> list[Box]:
    """The `_MOST_DESCRIBED` of `boxes` that get details. In `boxes`, each box comes before its children.

    Upper levels come first, and the middle members of repeats last, since they add little to the first and last member.
    """
    ranks: dict[Box, tuple[bool, int]] = {boxes[0]: (False, 0)}  # whether it is in a middle member, and its depth
    for box in boxes:
        is_middle, depth = ranks[box]
        for position, child in enumerate(box.children):
            is_inner = box.kind == "repeat" and 0 < position < len(box.children) - 1
            is_shown = child.key in opened or (box.key in opened and not is_inner)
            ranks[child] = (False, 0) if is_shown else (is_middle or is_inner, depth + 1)
    return sorted(boxes, key=ranks.__getitem__)[:_MOST_DESCRIBED]


def contrast(diff: Diff | ValueDiff, *, budget: int | None) -> Contrast:
    """Two traces and their differences, opened at the first. Beyond that view, it keeps to `budget` packed bytes."""
    if budget is None:
        return _contrast(diff, None)
    share = budget * 2 // 5  # the rest is for differences, marks and pairs
    while len(pack(taken := _contrast(diff, share))) > budget and share:
        share = share * 2 // 3 if share > budget // 10 else 0
    return taken


def _contrast(diff: Diff | ValueDiff, share: int | None) -> Contrast:
    most = None if share is None else share // _BYTES_PER_DIFFERENCE + 1
    differences, errors = ((), error_plot(diff)) if isinstance(diff, ValueDiff) else (tuple(listed(diff)[:most]), None)
    first = diff.divergence or next(iter(differences), None)
    starts = (None, None) if first is None else diff.places(first)
    sides, stored = [], []
    for view, at, marks in zip(diff.views, starts, diff.marks(), strict=True):
        taken = snapshot(view, budget=share, at=at)
        stored.append({node.key for level in taken.levels for node in level.nodes})
        sides.append(ComparedSnapshot(taken, tuple(mark for mark in marks.items() if mark[0] in stored[-1])))
    pairs = tuple((left, right) for left, right in diff.pairs() if left in stored[0] and right in stored[1])
    return Contrast(sides[0], sides[1], pairs, differences, diff.divergence, errors)


def pack(content: Snapshot | Contrast | SearchTable) -> str:
    """JSON, then gzip, then base64. Equal content gives equal text."""
    data = msgspec.json.encode(content)
    return _packed([data], _COMPRESSION if len(data) < _LARGE_BYTES else _LARGE_COMPRESSION)


def _packed(pieces: Iterable[bytes], level: int) -> str:
    stream = zlib.compressobj(level, wbits=_GZIP)
    return base64.b64encode(b"".join([*map(stream.compress, pieces), stream.flush()])).decode("ascii")


def _upper_first(view: View, opened: set[str], most: int) -> Iterator[Box]:
    """The `most` boxes that matter most: those of the first view, and then the others breadth first.

    A box is put off for each of three reasons: it is a bare operator, it is in a repeat's later member, or it is not of
    the forward pass.
    """
    queue = [(-1, 0, "", 0, False)]
    while queue and most > 0:
        _, depth, _, index, in_later_member = heapq.heappop(queue)
        box = view.tree.boxes[index]
        yield box
        most -= 1
        for position, child in enumerate(box.children):
            is_later = in_later_member or (box.kind == "repeat" and position > 0)
            reasons = child.kind == "op", is_later, child.phase != "forward"
            delay = -1 if box.key in opened else reasons.count(True)
            # Equal labels come together, which packs them into half the bytes.
            heapq.heappush(queue, (delay, depth + 1, child.label, child.index, is_later))


def _add_while_fitting(
    parts: Iterator[_LevelOrDetails], taken: list[_LevelOrDetails], room: int, most_boxes: int
) -> int:
    """Adds parts to `taken` while they fit, and gives their packed size.

    Flushing the stream after each batch costs bytes that packing does not, so the size errs on the high side.
    """
    stream, compressed, size = zlib.compressobj(_COMPRESSION), 0, 0
    while most_boxes > 0 and (batch := list(islice(parts, _BATCH))):
        compressed += len(stream.compress(msgspec.json.encode(batch))) + len(stream.flush(zlib.Z_SYNC_FLUSH))
        if (packed := math.ceil(compressed * 4 / 3 * 1.01)) > room:
            break
        taken += batch
        size = packed
        most_boxes -= sum(len(part.nodes) if isinstance(part, Level) else 1 for part in batch)
    return size
