"""Writes a picture's panels as DOT statements. The viewer's figure/dot.ts writes the same ones.

Nodes have generated names, and the user's text is only in labels.
"""

import html
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from explorer.analysis.amounts import amount_text
from explorer.analysis.view.wording import clip
from explorer.graph.model import Severity
from explorer.graph.view import Node
from explorer.render.scene import Arrow, Panel, rows_per_column
from explorer.render.style import COLOURS, FILLS, LABELS, ROWS

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class Paint(NamedTuple):
    """A box's colour, and the words that say the same."""

    fill: str
    note: str


class Side(NamedTuple):
    """One trace of a picture. A comparison has two."""

    panels: list[Panel]
    paints: Mapping[str, Paint] = {}
    title: str = ""


def statements(
    sides: Sequence[Side],
    heading: Sequence[tuple[str, Severity]],
    labels: Sequence[str] = (),
    legend: tuple[str, Sequence[Paint]] | None = None,
) -> Iterator[str]:
    """The body of the graph. `labels` names what boxes show beside their names, and `legend` has a title."""
    rows = [f"<TR><TD>{_font(line, COLOURS[severity])}</TD></TR>" for line, severity in heading]
    if legend:
        cells = "".join(f'<TD BGCOLOR="{fill}">{_font(note, COLOURS["ink"])}</TD>' for fill, note in legend[1])
        title = f"<TD>{_font(legend[0], COLOURS['ink'], bold=True)}</TD>"
        rows.append(f'<TR><TD><TABLE BORDER="0" CELLPADDING="3"><TR>{title}{cells}</TR></TABLE></TD></TR>')
    yield f'label=<<TABLE BORDER="0" CELLPADDING="0">{"".join(rows)}</TABLE>>'
    is_tall = bool(labels or legend)
    most_rows = rows_per_column([panel for side in sides for panel in side.panels], ROWS[is_tall])
    for number, side in enumerate(sides):
        titles = [panel.title.key for panel in side.panels if panel.title]
        letters = {key: f"({chr(ord('a') + at % 26)}) " for at, key in enumerate(titles)}
        name = _font(side.title, COLOURS["ink"], bold=True)
        yield f'subgraph cluster{number} {{ label=<{name}> color="{COLOURS["frame"]}"' if side.title else "{"
        for at, panel in enumerate(side.panels):
            yield from _Painter(panel, f"{number}_{at}", letters, side.paints, labels).paint(most_rows)
        yield "}"


def _notes(node: Node, labels: Sequence[str]) -> list[str]:
    """A text for each of `LABELS`. It is empty if that was not asked for, or if the box has none."""
    known = {
        "settings": node.settings,
        "parameters": f"{amount_text(node.parameters, 'count')} params" if node.parameters else "",
        "flops": amount_text(node.flops, "flops") if node.flops else "",
    }
    return [known[name] if name in labels else "" for name in LABELS]


class _Painter:
    """Draws one panel.

    A repeat and the panel that enlarges it show the same letter. An arrow that goes on in another column is cut, and
    both cut ends show the same number.
    """

    def __init__(
        self, panel: Panel, prefix: str, letters: Mapping[str, str], paints: Mapping[str, Paint], labels: Sequence[str]
    ) -> None:
        self._panel, self._prefix, self._letters, self._paints, self._labels = panel, prefix, letters, paints, labels
        self._names: dict[str, str] = {}
        self._spine = panel.spine()
        self._nodes = {node.key: node for node in panel.nodes}

    def paint(self, most_rows: int) -> Iterator[str]:
        columns = self._panel.columns(most_rows)
        self._column_of = {node.key: at for at, nodes in enumerate(columns) for node in nodes}
        self._bodies = [list(self._boxes(nodes, at)) for at, nodes in enumerate(columns)]
        self._add_arrows()
        title = self._panel.title
        look = self._frame_style(title, is_panel=True) if title else 'label="" peripheries=0 margin=0'
        yield f"subgraph cluster{self._prefix} {{ {look}"
        for at, body in enumerate(self._bodies):
            yield f'subgraph cluster{self._prefix}_{at} {{ label="" peripheries=0 margin=2 style=solid'
            yield from body
            yield "}"
        yield "}"

    def _node_name(self, thing: str) -> str:
        return self._names.setdefault(thing, f"n{self._prefix}_{len(self._names)}")

    def _boxes(self, nodes: list[Node], column: int) -> Iterator[str]:
        for node in nodes:  # A subgraph that is named again is the same one.
            frames = self._panel.frames[node.key]
            opening = (
                f"subgraph {self._cluster(frame.key, column)} {{ {self._frame_style(frame)} " for frame in frames
            )
            yield "".join(opening) + self._box(node, column) + "}" * len(frames)

    def _cluster(self, key: str, column: int) -> str:
        return f"cluster{self._node_name(f'frame {column} {key}')}"

    def _frame_style(self, node: Node, *, is_panel: bool = False) -> str:
        """Edges cross the top of a nested frame, so its title is kept short."""
        caption = node.caption if is_panel or node.label.isdigit() else ""
        label = _title(self._letters.get(node.key, "") + node.label, caption)
        usual = "accent" if is_panel else "frame"
        border = COLOURS["error" if node.failed else usual]
        look = _look(COLOURS["panel" if is_panel else "ground"], border, is_heavy=is_panel)
        return f"label=<{label}> labeljust=l peripheries=1 margin=6 {look}"

    def _box(self, node: Node, column: int) -> str:
        fill, border = FILLS.get(node.kind if node.phase == "forward" else node.phase) or FILLS[node.phase]
        problem: str | None = None if node.severity == "info" else node.severity
        if node.failed:
            problem = "failed"
        if self._paints:  # a box's usual colour could be taken for one of the legend's
            fill, border = FILLS["forward"]
        letter, paint = self._letters.get(node.key, ""), self._paints.get(node.key, Paint(fill, ""))
        tags = ", ".join(edge.tag or "" for edge in self._panel.tags if edge.target == node.key)
        caption = " ".join(filter(None, (node.caption, tags and f"← {tags}", problem and f"({problem})")))
        is_terminal = node.kind in ("input", "output")
        settings, *amounts = _notes(node, self._labels)
        below = caption if is_terminal else settings, " · ".join(dict.fromkeys(filter(None, (*amounts, paint.note))))
        label = _title(letter + node.label, "" if is_terminal else caption, is_quiet=node.kind == "plumbing")
        label += "".join(f"<BR/>{_font(line, COLOURS['info'])}" for line in below if line)
        if problem:
            border = COLOURS["warning" if problem == "warning" else "error"]
        elif letter:
            border = COLOURS["accent"]
        look = _look(paint.fill, border, is_heavy=bool(problem or letter), is_dashed=node.kind in ("gap", "plumbing"))
        group = f" group=g{self._prefix}_{column}" if node.key in self._spine else ""
        return f"{self._node_name(f'box {node.key}')} [label=<{label}> {look}{group}]"

    def _add_arrows(self) -> None:
        # A shape is written where it first appears and wherever it changes, and always where something failed.
        arriving = {(target, edge.label) for _, target, edge in self._panel.arrows}
        written: set[int] = set()
        numbers: dict[str, int] = {}
        for arrow in self._panel.arrows:
            source, target, edge = arrow
            (tail, start, ltail), (head, end, lhead) = self._end(arrow, leaving=True), self._end(arrow, leaving=False)
            style = "" if edge.kind == "data" else " style=dashed"
            if start != end:
                is_new = tail not in numbers
                number = numbers.setdefault(tail, len(numbers) + 1)
                if is_new:
                    self._bodies[start].append(f"{tail} -> {self._connector(number, start)} [{style}{ltail}]")
                tail, ltail = self._connector(number, end), ""
            if source is not None and target is not None and edge.label:
                is_input = source in self._nodes and self._nodes[source].kind == "input"
                is_news = (source, edge.label) not in arriving and not is_input and edge.tensor not in written
                if is_news or (target in self._nodes and self._nodes[target].failed):
                    written.add(edge.tensor)
                    style += f" label=<&nbsp;{_text(edge.label)}> weight=100"  # the weight keeps it straight
            self._bodies[end].append(f"{tail} -> {head} [{style}{ltail}{lhead}]")

    def _connector(self, number: int, column: int) -> str:
        name = self._node_name(f"connector {number} {column}")
        look = f'shape=circle margin=0 width=0.22 height=0.22 fixedsize=true color="{COLOURS["line"]}" penwidth=0.8'
        self._bodies[column].append(f"{name} [label=<{_font(str(number), COLOURS['info'])}> {look}]")
        return name

    def _end(self, arrow: Arrow, *, leaving: bool) -> tuple[str, int, str]:
        """The node at one end of an arrow, its column, and the attribute that stops the arrow at an open box."""
        key, other = (arrow.source, arrow.target) if leaving else (arrow.target, arrow.source)
        if key is None:
            column = self._column_of[self._panel.inner(other or "", last=not leaving)]
            name = self._node_name(f"tensor {arrow.edge.tensor} {column}")
            self._bodies[column].append(f"{name} [label=<{_font(arrow.edge.label, COLOURS['info'])}> shape=plain]")
            return name, column, ""
        inner = self._panel.inner(key, last=leaving)
        column = self._column_of[inner]
        clipped = "" if inner == key else f" {'ltail' if leaving else 'lhead'}={self._cluster(key, column)}"
        return self._node_name(f"box {inner}"), column, clipped


def _look(fill: str, border: str, *, is_heavy: bool, is_dashed: bool = False) -> str:
    style = "rounded,filled,dashed" if is_dashed else "rounded,filled"
    return f'style="{style}" fillcolor="{fill}" color="{border}" penwidth={1.6 if is_heavy else 0.8}'


def _title(name: str, caption: str, *, is_quiet: bool = False) -> str:
    text = _font(name, COLOURS["info" if is_quiet else "ink"], bold=not is_quiet)
    return f"{text}&nbsp;&nbsp;{_font(caption, COLOURS['info'])}" if caption else text


def _font(text: str, colour: str, *, bold: bool = False) -> str:
    return f'<FONT COLOR="{colour}">{f"<B>{_text(text)}</B>" if bold else _text(text)}</FONT>'


def _text(text: str) -> str:
    """Escapes text for an HTML-like label, where Graphviz would also expand `\\N` and its like."""
    return html.escape(_UNPRINTABLE.sub("\ufffd", clip(text, 160)), quote=False).replace("\\", "\\\\") or "&nbsp;"
