"""A trace as plain text: its headline, the first view as a tree with share bars, and its findings."""

import unicodedata
from collections import Counter
from collections.abc import Iterator

from explorer.analysis.amounts import amount_text
from explorer.analysis.caching import gc_paused
from explorer.analysis.measures import MEASURES
from explorer.analysis.peak_report import peak_lines
from explorer.analysis.view import View
from explorer.analysis.view.wording import clip, plural, short_op
from explorer.graph.errors import ExplorerValueError
from explorer.graph.meta import shape_text
from explorer.graph.model import Graph, StepMetrics
from explorer.graph.products import may_multiply
from explorer.graph.view import Node
from explorer.render.report import coverage_lines, notice_line
from explorer.render.timing import compilation_lines, wall_time_lines

_BAR = 10
_MAX_DEPTH = 16
_MAX_NOTICES = 10
_MAX_STEPS = 6


def headline(view: View, separator: str = "  ") -> str:
    """A trace's name and totals, on one line."""
    root = view.overview().root
    trainable = f" ({amount_text(root.parameters - root.frozen, 'count')} trainable)" if root.frozen else ""
    parts = [
        root.label,
        plural(root.ops, "op"),
        root.parameters and f"{amount_text(root.parameters, 'count')} parameters{trainable}",
        root.wall_seconds and f"{amount_text(root.wall_seconds, 'seconds')} wall time",
    ]
    for measure in MEASURES:
        if measure.in_headline and (amount := root.amount(measure.name)):
            parts.append(f"{amount_text(amount, measure.unit)} {measure.long_suffix or measure.suffix}".rstrip())
    if peak := view.overview().peak_bytes:
        parts.append(f"{amount_text(peak, 'bytes')} at the peak")
    return separator.join(part for part in parts if part)


@gc_paused()
def summary(view: View, key: str | None = None, depth: int | None = None) -> str:
    """The summary of a box, by default the root. A repeat's row covers all members, and those under it the first."""
    if depth is not None and (type(depth) is not int or depth < 1):
        raise ExplorerValueError(f"depth must be a whole number from 1 up, not {depth!r}.")
    graph, start = view.graph, "" if key is None else view.locate(key)
    notices = view.details(start).notices if start else view.overview().notices
    opened = view.main_path(start) if start else view.overview().open
    boxes = _tree(view, start, set(opened), depth)
    lines = [headline(view), *_table(view, boxes)] if graph.ops else [f"{graph.name}: no tensor work was recorded."]
    if not start:
        lines[1:1] = wall_time_lines(graph)
        lines += [*_flops_note(graph), *compilation_lines(graph)]
    if not start and graph.history:
        lines += _latest_steps(graph.history[-_MAX_STEPS:])
    lines += [] if start else peak_lines(graph)
    lines += map(notice_line, notices[:_MAX_NOTICES])
    if len(notices) > _MAX_NOTICES:
        lines.append(f"`findings()` lists these and {len(notices) - _MAX_NOTICES:,} more.")
    if not start:
        lines += coverage_lines(notices, view.overview().coverage)
    return "\n".join(lines)


def _flops_note(graph: Graph) -> list[str]:
    """The convention, and the operators that may hold a product that was not counted."""
    convention = "FLOPs count matrix products, convolutions and attention, at 2 per multiply-add."
    unknown = Counter(short_op(op.name) for op in graph.ops if op.flops is None and may_multiply(op.name))
    if not unknown:
        return [convention] if any(op.flops for op in graph.ops) else []
    names = ", ".join(name for name, _ in unknown.most_common(3)) + (", …" if len(unknown) > 3 else "")
    return [f"{convention} They are unknown for {plural(unknown.total(), 'op')}: {names}."]


def _latest_steps(steps: tuple[StepMetrics, ...]) -> list[str]:
    def text(number: float | None) -> str:
        return "" if number is None else f"{number:.4g}"

    columns = [("step", "loss", "gradient norm")]
    columns += [(f"{each.step:,}", text(each.loss), text(each.gradient_norm)) for each in steps]
    padded = [_pad(column, right=index > 0) for index, column in enumerate(columns)]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _table(view: View, boxes: Iterator[tuple[str, Node]]) -> list[str]:
    root = view.overview().root
    ranked = sorted((measure for measure in MEASURES if measure.share_rank), key=lambda measure: -measure.share_rank)
    name, heading = next(((each.name, each.heading) for each in ranked if root.amount(each.name)), ("ops", "ops"))
    rows = [["", "output", "ops", "params", *(measure.heading for measure in MEASURES), f"share of {heading}"]]
    for branch, node in boxes:
        share = (node.amount(name) or 0) / (root.amount(name) or 1)
        rows.append([branch + _title(node), _output(view, node), *_amounts(node), _bar(share) if node.ops else ""])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [_pad(column, right=column[0] in rows[0][2:-1]) for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _tree(view: View, start: str, opened: set[str], depth: int | None) -> Iterator[tuple[str, Node]]:
    """The boxes to list, each with the tree lines to its left: those inside `opened` ones, or all down to `depth`."""
    first = [(view.node(start), 0)] if start else [(node, 1) for node in reversed(view.level("").nodes)]
    stack = [("", "", node, level) for node, level in first]
    while stack:
        branch, indent, node, level = stack.pop()
        yield branch, node
        is_open = node.key in opened or not level if depth is None else level < depth
        if is_open and (nodes := view.level(node.key).nodes):
            if node.kind == "repeat":
                nodes = tuple(member for member in nodes if member.key in opened or member.failed)[:1] or nodes[:1]
            indent = indent[-2 * _MAX_DEPTH :]
            stack.append((indent + "└ ", indent + "  ", nodes[-1], level + 1))
            stack += [(indent + "├ ", indent + "│ ", child, level + 1) for child in reversed(nodes[:-1])]


def _title(node: Node) -> str:
    caption = f" ({node.caption})" if node.caption and node.kind not in ("input", "output") else ""
    return clip(node.label + caption, 56) + ("  <- failed" if node.failed else "")


def _output(view: View, node: Node) -> str:
    result = view.result(node.key) if node.phase == "forward" and not node.failed else None
    shape = None if result is None else view.graph.values[result].shape
    return "" if shape is None else shape_text(shape)


def _amounts(node: Node) -> list[str]:
    cells = [f"{node.ops:,}" if node.ops else "", amount_text(node.parameters, "count") if node.parameters else ""]
    for measure in MEASURES:
        amount = node.amount(measure.name)
        cells.append(amount_text(amount, measure.unit).removesuffix(measure.heading).rstrip() if amount else "")
    return cells


def _bar(share: float) -> str:
    filled = round(share * _BAR)
    return f"{'█' * filled}{'·' * (_BAR - filled)} {share:4.0%}" if share else ""


def _pad(column: tuple[str, ...], *, right: bool) -> list[str]:
    widths = [len(cell) if cell.isascii() else sum(map(_display_width, cell)) for cell in column]
    widest = max(widths)
    gaps = [" " * (widest - width) for width in widths]
    return [gap + cell if right else cell + gap for cell, gap in zip(column, gaps, strict=True)]


def _display_width(character: str) -> int:
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1
