"""A trace as plain text: its headline, the first view as a tree with share bars, and its findings."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator

from explorer.analysis.view import View
from explorer.analysis.view.wording import bytes_text, clip, count_text, parameters_text, plural, seconds_text, short_op
from explorer.graph.meta import shape_text
from explorer.graph.view import Node, Notice

_BAR = 10
_MAX_DEPTH = 16
_MAX_NOTICES = 10


def headline(view: View, separator: str = "  ") -> str:
    """A trace's name and totals, on one line."""
    root = view.overview().root
    trainable = f" ({parameters_text(root.parameters - root.frozen)} trainable)" if root.frozen else ""
    parts = [
        root.label,
        plural(root.ops, "op"),
        root.parameters and f"{parameters_text(root.parameters)} parameters{trainable}",
        root.flops and f"{count_text(root.flops)} FLOPs",
        root.saved_bytes and f"{bytes_text(root.saved_bytes)} saved for backward",
        root.seconds and seconds_text(root.seconds),
    ]
    return separator.join(part for part in parts if part)


def summary(view: View) -> str:
    """The whole summary. A repeat's row covers all its members, and the rows under it show the first."""
    graph, overview = view.graph, view.overview()
    lines = [headline(view), *_table(view)] if graph.ops else [f"{graph.name}: no tensor work was recorded."]
    if unknown := Counter(short_op(op.name) for op in graph.ops if op.flops is None):
        commonest = ", ".join(name for name, _ in unknown.most_common(3))
        lines.append(
            f"FLOPs are unknown for {plural(unknown.total(), 'op')} of {len(graph.ops):,}, such as {commonest}."
        )
    lines += map(_finding, overview.notices[:_MAX_NOTICES])
    if len(overview.notices) > _MAX_NOTICES:
        lines.append(f"`findings()` lists these and {len(overview.notices) - _MAX_NOTICES:,} more.")
    return "\n".join(lines)


def _table(view: View) -> list[str]:
    root = view.overview().root
    measure, amount = _measure(root)
    rows = [["", "output", "ops", "params", "FLOPs", "saved", "time", f"share of {measure}"]]
    for branch, node in _tree(view):
        share = amount(node) / amount(root)
        rows.append([branch + _title(node), _output(view, node), *_amounts(node), _bar(share) if node.ops else ""])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [_pad(column, right=column[0] in rows[0][2:-1]) for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _measure(root: Node) -> tuple[str, Callable[[Node], float]]:
    if root.seconds:
        return "time", lambda node: node.seconds or 0
    if root.flops:
        return "FLOPs", lambda node: node.flops or 0
    return "ops", lambda node: node.ops


def _tree(view: View) -> Iterator[tuple[str, Node]]:
    """The boxes of the first view, each with the lines that lead to it."""
    opened = set(view.overview().open)
    stack = [("", "", node) for node in reversed(view.level("").nodes)]
    while stack:
        branch, indent, node = stack.pop()
        yield branch, node
        if node.key in opened:
            nodes = view.level(node.key).nodes
            if node.kind == "repeat":
                nodes = tuple(member for member in nodes if member.key in opened or member.failed)[:1] or nodes[:1]
            indent = indent[-2 * _MAX_DEPTH :]
            stack.append((indent + "└ ", indent + "  ", nodes[-1]))
            stack += [(indent + "├ ", indent + "│ ", child) for child in reversed(nodes[:-1])]


def _title(node: Node) -> str:
    caption = f" ({node.caption})" if node.caption and node.kind not in ("input", "output") else ""
    return clip(node.label + caption, 56) + ("  <- failed" if node.failed else "")


def _output(view: View, node: Node) -> str:
    result = view.result(node.key) if node.phase == "forward" and not node.failed else None
    shape = None if result is None else view.graph.values[result].shape
    return "" if shape is None else shape_text(shape)


def _amounts(node: Node) -> list[str]:
    return [
        f"{node.ops:,}" if node.ops else "",
        parameters_text(node.parameters) if node.parameters else "",
        count_text(node.flops) if node.flops else "",
        bytes_text(node.saved_bytes) if node.saved_bytes else "",
        seconds_text(node.seconds) if node.seconds else "",
    ]


def _bar(share: float) -> str:
    filled = round(share * _BAR)
    return f"{'█' * filled}{'·' * (_BAR - filled)} {share:4.0%}" if share else ""


def _pad(column: tuple[str, ...], *, right: bool) -> list[str]:
    widths = [len(cell) if cell.isascii() else sum(map(_columns, cell)) for cell in column]
    widest = max(widths)
    gaps = [" " * (widest - width) for width in widths]
    return [gap + cell if right else cell + gap for cell, gap in zip(column, gaps, strict=True)]


def _columns(character: str) -> int:
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _finding(notice: Notice) -> str:
    where = f" ({notice.site})" if notice.site and str(notice.site) not in notice.message else ""
    return f"{notice.severity}: {notice.message}{where}"
