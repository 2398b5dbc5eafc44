"""What each line of the user's code cost: wall time, operators, and waits for the device."""

import re
from collections import Counter
from dataclasses import dataclass

from explorer.graph.model import Graph, LineTime, Op, Site

# The parts of the wall time, as fields of `LineTime`, each with what it is called.
PARTS = {
    "data": "waiting for data",
    "python": "Python",
    "operators": "operators",
    "importing": "imports",
    "compiling": "compiling",
}
# Source that may wait without an operator, which only a timed trace sees.
_UNSEEN_WAIT = re.compile(r"\.(tolist|cpu|numpy|synchronize)\(|\.to\(.*cpu|\b(print|str|repr)\(")


@dataclass
class Line:
    """What ran in one line of the user's code, without what ran in other lines of the user's that this one called."""

    site: Site | None  # None for what ran outside the user's code
    time: LineTime | None = None
    ops: int = 0
    seconds: float | None = None  # of its operators
    syncs: int | None = None
    op: int | None = None  # the first operator

    @property
    def source(self) -> str | None:
        """Its text, without the lines that continue it."""
        return (self.site and self.site.text.partition("\n")[0]) or None


def running_site(op: Op) -> int | None:
    """The user's line that was running. For a gradient, that is the line that called `backward`."""
    return op.user_site if op.backward_site is None else op.backward_site


def lines(graph: Graph) -> list[Line]:
    """The lines by file, in the order that the files first ran, and then by number."""
    found: dict[tuple[str, int] | None, Line] = {}

    def line_at(index: int | None) -> Line:
        site = None if index is None else graph.sites[index]
        line = found.setdefault(None if site is None else (site.file, site.line), Line(site))
        line.site = site if site and site.text else line.site  # code that Dynamo has rewritten may have no text
        return line

    for time in graph.timing.lines if graph.timing else ():
        line = line_at(time.site)
        line.time, line.seconds = _added(line.time, time), 0.0
    for index, op in enumerate(graph.ops):
        line = line_at(running_site(op))
        line.ops += 1
        if line.op is None:
            line.op = index
        if op.seconds is not None:
            line.seconds = (line.seconds or 0) + op.seconds
        elif not line.seconds:
            line.seconds = None
    counts = Counter(id(line_at(wait.site)) for wait in graph.waits or ())
    saw_calls = graph.timing is not None and not graph.timing.is_sampled
    for line in found.values():
        if graph.timing and line.time is None:
            line.time = LineTime(None)
        if graph.waits is not None and (saw_calls or counts[id(line)] or not _may_wait_unseen(line)):
            line.syncs = counts[id(line)]
    files = {file: rank for rank, file in enumerate(dict.fromkeys(key[0] for key in found if key))}
    return [found[key] for key in sorted(found, key=lambda key: (files[key[0]], key[1]) if key else (len(files), 0))]


def _may_wait_unseen(line: Line) -> bool:
    return line.source is None or bool(_UNSEEN_WAIT.search(line.source))


def _added(first: LineTime | None, second: LineTime) -> LineTime:
    if first is None:
        return second
    sums = {part: getattr(first, part) + getattr(second, part) for part in PARTS}
    total, function = max(first.total, second.total), first.function or second.function
    return LineTime(first.site, first.indent or second.indent, total=total, function=function, **sums)


def wall_parts(graph: Graph) -> dict[str, float]:
    """The seconds of each of `PARTS` that took any time, longest first."""
    times = graph.timing.lines if graph.timing else ()
    sums = {part: sum(getattr(time, part) for time in times) for part in PARTS}
    return {part: sums[part] for part in sorted(sums, key=lambda part: -sums[part]) if sums[part]}
