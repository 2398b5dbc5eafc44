"""Folds repeated siblings into one box, and splits levels that are too large to lay out."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from explorer.analysis.view.box import Box, FoldContent, enclose
from explorer.analysis.view.periods import Repetition, shortest_runs
from explorer.analysis.view.wording import TIMES, clip, plural
from explorer.graph.model import Site

MAX_CHILDREN = 100
_MANY_TIMES = 4
_MANY_OPS = 16

Refold = Callable[[list[Box]], list[Box]]


def unchanged(boxes: list[Box]) -> list[Box]:
    """The `Refold` that folds nothing."""
    return boxes


def fold_repeats(boxes: list[Box], sites: Sequence[Site], refold: Refold = unchanged) -> list[Box]:
    """The siblings with each run of equal ones replaced by a repeat. Inner loops fold before outer ones.

    `refold` may fold each pass of a loop further.
    """
    while len(boxes) > 1 and (
        runs := shortest_runs([box.structure for box in boxes], partial(_run_to_fold, boxes, sites))
    ):
        folded: list[Box] = []
        done = 0
        for run in runs:
            folded += boxes[done : run.start]
            members = [boxes[at : at + run.period] for at in range(run.start, run.stop, run.period)]
            folded.append(_repeat(members, refold, _earlier_iterations(members[0], among=boxes[done : run.start])))
            done = run.stop
        boxes = folded + boxes[done:]
    return boxes


def split_into_ranges(boxes: list[Box]) -> list[Box]:
    """At most `MAX_CHILDREN` boxes that hold all of these."""
    while len(boxes) > MAX_CHILDREN:
        parts = _parts(boxes, min(math.isqrt(len(boxes)) * 2, MAX_CHILDREN))
        boxes = [enclose("range", _span(part), part, plural(sum(box.size for box in part), "op")) for part in parts]
    return boxes


def _parts(boxes: list[Box], most: int) -> list[list[Box]]:
    count = math.ceil(len(boxes) / most)
    return [boxes[len(boxes) * part // count : len(boxes) * (part + 1) // count] for part in range(count)]


def _run_to_fold(boxes: list[Box], sites: Sequence[Site], run: Repetition, slack: int) -> Repetition | None:
    """A `RepetitionChoice`. The run could begin up to `slack` boxes later."""
    if not _worth_folding(boxes[run.start : run.start + run.period], run.times):
        return None

    # A loop whose first pass differs can be cut at several places. Its body begins where the source jumps back.
    body = boxes[run.start : run.start + run.period]
    placed = [(at, sites[box.site]) for at, box in enumerate(body) if box.site is not None]
    if not (slack and placed):
        return run
    home = statistics.mode(site.file for _, site in placed)  # an inlined helper function may be in another file
    lines = [(at, site.line) for at, site in placed if site.file == home]
    jumps = {(at + 1) % run.period: line - next_line for (at, line), (_, next_line) in pairwise([*lines, lines[0]])}
    return run._replace(start=run.start + max(range(slack + 1), key=lambda shift: max(jumps.get(shift, 0), 0)))


def _worth_folding(member: list[Box], times: int) -> bool:
    """Two or three small things in a row read better than a box around them."""
    if times >= _MANY_TIMES or sum(box.size for box in member) >= _MANY_OPS:
        return True
    return any(box.kind == "module" and (times > 2 or not box.is_primitive) for box in member)


def _earlier_iterations(body: list[Box], among: list[Box]) -> int:
    """How many iterations ran before the repeat. A first step that creates optimizer state is not part of it."""
    own, earlier = (Counter((box.label, box.site) for box in boxes if box.site is not None) for boxes in (body, among))
    return statistics.median_low([earlier[place] // count for place, count in own.items()] or [0])


def _repeat(members: list[list[Box]], refold: Refold, passed: int) -> Box:
    """The box of a repeat. Each member is a list of boxes, and `passed` iterations ran before the first member."""
    first = members[0]
    content: FoldContent | None = None
    if len(first) == 1:
        boxes = [box for (box,) in members]
        looped = first[0].label == boxes[1].label
        name = first[0].label if looped else _stem(first[0])
        caption = first[0].caption if name != first[0].caption else _span(boxes)
    else:
        looped = first[0].label == members[1][0].label and first[-1].label == members[1][-1].label
        boxes = [
            enclose("group", f"iteration {number}" if looped else _span(member), split_into_ranges(refold(member)))
            for number, member in enumerate(members, passed + 1)
        ]
        if not any(box.phase == "optimizer" for box in first) or first[0].phase == "optimizer":
            name, caption = _name_of_body(first, looped)
        elif any(box.content == "training_steps" for box in first):  # an epoch
            name, caption = "loop", ""
        else:
            name, caption, content = "training step", "", "training_steps"
    for number, box in enumerate(boxes if looped else (), passed + 1):
        box.iteration = number
    each = 1  # members in each of `boxes`
    while len(boxes) > MAX_CHILDREN:
        parts = [(at * each, boxes[at : at + MAX_CHILDREN]) for at in range(0, len(boxes), MAX_CHILDREN)]
        each *= MAX_CHILDREN
        boxes = [enclose("repeat", f"{at + 1:,} to {min(at + each, len(members)):,}", part) for at, part in parts]
    return enclose("repeat", f"{name} {TIMES}{len(members):,}", boxes, caption, content)


def _stem(box: Box) -> str:
    """`h` for `h.3`, and the class for a module that has only a number."""
    if box.kind != "module":
        return box.label
    return box.label.rstrip("0123456789").rstrip("._") or box.caption


def _name_of_body(body: list[Box], looped: bool) -> tuple[str, str]:
    """A label and a caption for the repeat of these boxes."""
    modules = [box for box in body if box.kind == "module"]
    names = clip(", ".join(dict.fromkeys(box.label if looped else _stem(box) for box in modules or body)))
    return ("loop", names) if looped else (names, "")


def _span(boxes: Sequence[Box]) -> str:
    first, last = boxes[0], boxes[-1]
    while first.kind == "range":
        first = first.children[0]
    while last.kind == "range":
        last = last.children[-1]
    return f"{clip(first.label, 24)} to {clip(last.label, 24)}"
