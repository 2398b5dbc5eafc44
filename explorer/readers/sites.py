"""Source lines, from the stack traces that programs keep as text."""

import re
from typing import NamedTuple

from explorer.graph.model import Site

_PYTHON_FRAME = re.compile(r'^\s*File "([^"\n]*)", line (\d{1,9})[^\n]*(?:\n    ([^\n]*))?', re.MULTILINE)
_TRACED_FRAME = re.compile(r"^([^\n]*)\((\d{1,9})\): ", re.MULTILINE)
_LIBRARY = re.compile(r"(?:site|dist)-packages/")


class NodeSites(NamedTuple):
    """The innermost line outside torch, and the innermost outside any installed library."""

    innermost: Site | None = None
    user: Site | None = None


def from_stack_trace(text: str) -> NodeSites:
    """Read Python's traceback format, in which the innermost frame is last."""
    return _sites_among(_PYTHON_FRAME.findall(text)[::-1])


def from_source_range(text: str) -> NodeSites:
    """Read what TorchScript keeps: an underlined excerpt if it was compiled, a stack if it was traced."""
    compiled = _PYTHON_FRAME.match(text)
    if compiled is None:
        return _sites_among(
            [(file, line, "") for file, line in _TRACED_FRAME.findall(text.partition("Serialized  ")[0])]
        )
    lines = text.splitlines()
    underlined = next((lines[at] for at, line in enumerate(lines[1:]) if line.lstrip().startswith("~")), "")
    return _sites_among([(compiled[1], compiled[2], underlined)])


def _sites_among(frames: list[tuple[str, str, str]]) -> NodeSites:
    """`frames` are each a file, a line number and the line's text, innermost first."""
    innermost = None
    for file, line, text in frames:
        *installed, inside = _LIBRARY.split(file.replace("\\", "/"))
        if inside.startswith(("torch/", "<eval_with_key>", "code/__torch__")):
            continue
        # The path comes from another machine and may show a home folder, so keep only the file's name.
        site = Site(inside if installed else inside.rpartition("/")[2], int(line), text.strip())
        innermost = innermost or site
        if not installed:
            return NodeSites(innermost, site)
    return NodeSites(innermost)
