"""A comparison's differences as they are listed for people."""

import math
import re

import msgspec

from explorer.analysis.comparison import Diff, DiffRow, ValueDiff
from explorer.analysis.comparison.matched_rows import MatchedRow, error_text
from explorer.analysis.view.wording import TIMES, plural
from explorer.graph.view import Difference, ErrorPlot, ErrorPoint

SHORT_LIST = 20
NO_STATS = "Statistics were not compared, because they need both traces recorded with `stats=True` or `--stats`."
_MOST_PLOTTED = 400
_SPARKLINE, _BARS = 60, "▁▂▃▄▅▆▇█"
_POSITION = re.compile(r"(?<=\.)(\d+)\b")  # of a member in a module's path


def listed(diff: Diff) -> list[Difference]:
    """All differences. In a long list, one that recurs from block to block is given once, with its count."""
    if len(diff.rows) <= SHORT_LIST:
        return [_with_phase(row) for row in diff.rows]
    groups: dict[object, list[Difference]] = {}
    for row in diff.rows:
        found = _with_phase(row)
        alike = tuple(_POSITION.split(found.label)[::2]), found.change, found.note, row.left.type, row.right.type
        groups.setdefault(alike, []).append(found)
    return [_joined(group) if len(group) > 1 else group[0] for group in groups.values()]


def verdict(diff: Diff) -> str:
    """Where the statistics first diverge or, if they do not, how far their agreement goes."""
    if diff.statistics is None:
        return NO_STATS
    if diff.divergence is not None:
        return f"Statistics first diverge at {diff.divergence.label}, in {diff.divergence.note}."
    compared = diff.statistics.mismatches
    if not (compared.results or (diff.statistics.by_value and diff.statistics.by_value.has_agreement)):
        return "Statistics were not compared, because no result of one trace corresponds to one of the other."
    sentences = ["Statistics agree."]
    if compared.found or any(row.difference.change != "changed" for row in diff.rows):
        sentences.append("Work that only one trace does, or does in another way, was judged by what follows from it.")
    if compared.unknown:
        sentences.append(f"Only one trace has statistics for {plural(compared.unknown, 'tensor')}.")
    if stale := compared.stale_buffers:
        buffers = f"{plural(len(stale), 'buffer')} (first {stale[0].left.name})"
        sentences.append(f"{buffers} differed from the start, which changed no result.")
    return " ".join(sentences)


def value_report(diff: ValueDiff) -> list[str]:
    """Where the two last agree and first differ, and how the error grows."""
    match, first = diff.match, diff.divergence
    lines = []
    if first:
        divergence = f"First divergence: {first.label}, {first.note}."
        if last := match.last_agreement:
            lines += [f"Last agreement: {_both(last)}, {error_text(last.error, last.tolerance)}.", divergence]
        else:
            lines += [divergence, "Nothing agrees before it."]
        for which, (side, key) in enumerate(zip("ab", (first.left, first.right), strict=True)):
            if key and (line := match.line(which)):
                lines.append(f"  {side}: {match.sides[which].name(diff.views[which].tree.by_key[key])} ({line})")
    elif worst := max(match.rows, key=lambda row: row.error / (row.tolerance or 1), default=None):
        lines.append(f"No divergence. The largest is at {_both(worst)}: {error_text(worst.error, worst.tolerance)}.")
    if len(match.rows) > 1:
        lines.append(f"Error along the depth: {_sparkline(match.rows)}")
    return [*lines, _basis(diff)]


def error_plot(diff: ValueDiff) -> ErrorPlot:
    """The error along the depth, for the viewer."""
    rows, last = _thinned(diff.match.rows, _MOST_PLOTTED), diff.match.last_agreement
    return ErrorPlot(tuple(map(_point, rows)), _basis(diff), last and _point(last))


def _point(row: MatchedRow) -> ErrorPoint:
    error = row.error if math.isfinite(row.error) else None
    return ErrorPoint(_both(row), row.boxes[0].key, row.boxes[1].key, error, row.tolerance)


def _basis(diff: ValueDiff) -> str:
    """What was compared, and what was not."""
    match = diff.match
    real = sum(row.basis == "values" for row in match.rows)
    counts = [(real, "real values"), (len(match.rows) - real, "statistics")]
    parts = [f"{plural(count, 'tensor')} by their {basis}" for count, basis in counts if count]
    sentences = [f"Compared {' and '.join(parts)}." if parts else "The two compute no tensor in common."]
    for which, side in enumerate("ab"):
        if not match.is_live[which]:
            sentences.append(f"Trace {side} was read from a file, which has only statistics.")
        elif match.missing[which]:
            sentences.append(f"Trace {side} lacks values: {match.missing[which]}")
        if not diff.divergence and (own := match.unmatched[which]):
            name = match.sides[which].name(match.box(which, own[-1]))
            sentences.append(f"Only {side} goes on to {name}, which was not compared.")
        if diff.views[which].graph.is_truncated:
            sentences.append(f"Trace {side} stopped recording early.")
    if any(op.phase == "optimizer" for view in diff.views for op in view.graph.ops):
        sentences.append("The optimizer's updates were not compared.")
    return " ".join(sentences)


def _thinned(rows: list[MatchedRow], most: int) -> list[MatchedRow]:
    """The row with the largest error in each of at most `most` stretches."""
    step = math.ceil(len(rows) / most) or 1
    return [max(rows[at : at + step], key=lambda row: row.error) for at in range(0, len(rows), step)]


def _sparkline(rows: list[MatchedRow]) -> str:
    """Dots for what agrees. Bars grow with the logarithm of the error, from the tolerance to 1."""
    bars = ""
    for row in _thinned(rows, _SPARKLINE):
        floor = min(max(row.tolerance, 1e-16), 0.5)
        height = 1 - math.log(min(max(row.error, floor), 1)) / math.log(floor)
        bars += "·" if row.agrees else _BARS[round(height * (len(_BARS) - 1))]
    return bars


def _both(row: MatchedRow) -> str:
    return row.names[0] if row.names[0] == row.names[1] else f"{row.names[0]} and {row.names[1]}"


def _with_phase(row: DiffRow) -> Difference:
    """A block that a checkpoint runs again in backward must not read as an added block."""
    if row.phase == "forward" or not (row.left.module or row.right.module):
        return row.difference
    return msgspec.structs.replace(row.difference, label=f"{row.difference.label} ({row.phase})")


def _joined(group: list[Difference]) -> Difference:
    """The first, with `*` for each position that is not the same in all."""
    parts = zip(*(_POSITION.split(found.label) for found in group), strict=True)
    label = "".join(part[0] if len(set(part)) == 1 else "*" for part in parts)
    return msgspec.structs.replace(group[0], label=f"{label} {TIMES}{len(group):,}")
