"""The first view as a Graphviz picture."""

import html
import re
import shutil
import subprocess
from typing import Literal

import graphviz

from explorer.analysis.view import View
from explorer.analysis.view.wording import clip
from explorer.graph.errors import ExplorerError
from explorer.graph.view import Node
from explorer.render.scene import Arrow, Scene
from explorer.render.text import headline

Format = Literal["svg", "png", "pdf"]

_FONT = "Helvetica,Arial,sans-serif"
_INK, _MUTED, _LINE, _ERROR, _WARNING = "#1f2933", "#5f6b7a", "#7b8794", "#c62828", "#a15c00"
_COLOURS = {  # fill and border, by kind or else by phase
    "input": ("#e3f4e6", "#4c9a5f"),
    "output": ("#e3f4e6", "#4c9a5f"),
    "module": ("#e2edfb", "#5b8ccb"),
    "repeat": ("#e2edfb", "#5b8ccb"),
    "plumbing": ("#ffffff", "#b6bec8"),
    "gap": ("#ffffff", _WARNING),
    "forward": ("#f3f4f6", "#98a2ae"),
    "recompute": ("#f3f4f6", "#98a2ae"),
    "backward": ("#fdeedd", "#d08a3c"),
    "optimizer": ("#efe7fa", "#9070c4"),
}
_SECONDS = 20
_PNG_DPI = 200
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def to_graphviz(view: View) -> graphviz.Digraph:
    """The first view, ready to restyle or render. Nodes have generated names; the user's text is only in labels."""
    picture = graphviz.Digraph(
        "trace",
        graph_attr={
            "label": _label(headline(view), colour=_MUTED, bold=False),
            "labelloc": "t",
            "fontname": _FONT,
            "fontsize": "10",
            "compound": "true",
            "newrank": "true",
            "ranksep": "0.14",
            "nodesep": "0.22",
            "pad": "0.1",
            "nslimit": "8",
        },
        node_attr={
            "shape": "box",
            "fontname": _FONT,
            "fontsize": "10",
            "height": "0.24",
            "width": "0.3",
            "margin": "0.09,0.03",
        },
        edge_attr={
            "fontname": _FONT,
            "fontsize": "8",
            "fontcolor": _MUTED,
            "color": _LINE,
            "arrowsize": "0.55",
            "penwidth": "0.8",
        },
    )
    _Painter(Scene(view)).paint(picture)
    return picture


def svg(view: View) -> str:
    """The first view as an `<svg>` element."""
    text = draw(view, "svg").decode()
    return re.sub(r"<!--.*?-->\n?|<title>.*?</title>\n?", "", text[text.index("<svg") :], flags=re.DOTALL)


def draw(view: View, form: Format) -> bytes:
    """The first view as a file's content, by the `dot` program if it is installed and by pygraphviz otherwise."""
    picture = to_graphviz(view)
    if form == "png":
        picture.graph_attr["dpi"] = str(_PNG_DPI)
    if (dot := shutil.which("dot")) is not None:
        try:
            done = subprocess.run(
                [dot, f"-T{form}"], input=picture.source.encode(), capture_output=True, timeout=_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise ExplorerError(f"Graphviz did not lay the picture out in {_SECONDS} s. Save it as .html.") from None
        except OSError:
            return _draw_in_process(picture.source, form)
        if done.returncode == 0:
            return bytes(done.stdout)
    # Also when `dot` fails, since many builds of it lack the plugins for PNG and PDF.
    return _draw_in_process(picture.source, form)


def _draw_in_process(source: str, form: Format) -> bytes:
    try:
        import pygraphviz

        return bytes(pygraphviz.AGraph(string=source).draw(format=form, prog="dot"))
    except (ImportError, OSError, ValueError) as error:
        raise ExplorerError(
            f"Graphviz could not draw the picture: {error}. Install `dot`, or save it as .html."
        ) from error


class _Painter:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._names: dict[str, str] = {}
        self._inner: dict[str, list[str]] = {}  # the nodes in each cluster
        self._tags: dict[str, list[Arrow]] = {}

    def paint(self, picture: graphviz.Digraph) -> None:
        arrows = list(self._scene.arrows())
        for arrow in arrows:
            if arrow.source is None:
                self._tags.setdefault(arrow.target, []).append(arrow)
        self._fill(picture, "")
        labelled: set[tuple[str, int]] = set()
        for source, target, edge in arrows:
            if source is None:
                continue
            style = {"style": "dashed"} if edge.kind != "data" else {}
            if edge.label and (source, edge.tensor) not in labelled:
                labelled.add((source, edge.tensor))
                style["label"] = f"<&nbsp;{_text(edge.label)}>"
            tail, head = self._names[source], self._names[target]
            if source in self._inner:
                style["ltail"], tail = tail, self._inner[source][-1]
            if target in self._inner:
                style["lhead"], head = head, self._inner[target][0]
            picture.edge(tail, head, **style)

    def _fill(self, picture: graphviz.Digraph, key: str) -> list[str]:
        """Draws the inside of an open box. A scene's depth is bounded, so this may recurse."""
        names: list[str] = []
        for node in self._scene.children(key):
            names += self._cluster(picture, node) if node.key in self._scene.levels else [self._node(picture, node)]
        return names

    def _cluster(self, picture: graphviz.Digraph, node: Node) -> list[str]:
        name = f"cluster{len(self._names)}"
        merged = [node]  # a repeat and its open member share one frame
        while (member := self._scene.member.get(merged[-1].key)) is not None and member.key in self._scene.levels:
            merged.append(member)
        self._names.update((inner.key, name) for inner in merged)
        caption = f"{node.caption} ({merged[-1].label})".lstrip() if len(merged) > 1 and node.failed else node.caption
        with picture.subgraph(name=name) as cluster:
            is_repeat = node.kind == "repeat"
            cluster.attr(
                label=_label(node.label, caption),
                labeljust="l",
                style="rounded,filled",
                fillcolor="#f5f9fe" if is_repeat else "#ffffff",
                color=_ERROR if node.failed else "#5b8ccb" if is_repeat else "#c3cad3",
                penwidth="1.4" if is_repeat else "0.8",
                margin="6",
            )
            names = self._fill(cluster, merged[-1].key)
        self._inner.update((inner.key, names) for inner in merged)
        return names

    def _node(self, picture: graphviz.Digraph, node: Node) -> str:
        name = self._names[node.key] = f"n{len(self._names)}"
        fill, border = _COLOURS.get(node.kind if node.phase == "forward" else node.phase) or _COLOURS[node.phase]
        problem = "failed" if node.failed else node.severity if node.severity != "info" else None
        tags = ", ".join(str(arrow.edge.tag) for arrow in self._tags.get(node.key, ()))
        caption = "  ".join(part for part in (node.caption, tags and f"← {tags}", problem and f"({problem})") if part)
        picture.node(
            name,
            _label(
                node.label, caption, colour=_MUTED if node.kind == "plumbing" else _INK, bold=node.kind != "plumbing"
            ),
            style="rounded,filled" + (",dashed" if node.kind in ("gap", "plumbing") else ""),
            fillcolor=fill,
            color=border if problem is None else _WARNING if problem == "warning" else _ERROR,
            penwidth="0.8" if problem is None else "2",
        )
        return name


def _label(title: str, caption: str = "", *, colour: str = _INK, bold: bool = True) -> str:
    title = f"<B>{_text(title)}</B>" if bold else _text(title)
    rest = f'&nbsp;&nbsp;<FONT COLOR="{_MUTED}">{_text(caption)}</FONT>' if caption.strip() else ""
    return f'<<FONT COLOR="{colour}">{title}</FONT>{rest}>'


def _text(text: str) -> str:
    """Text that stays text in an HTML-like label, where Graphviz would also expand `\\N` and its like."""
    return html.escape(_UNPRINTABLE.sub("\ufffd", clip(text, 120))).replace("\\", "\\\\") or "&nbsp;"
