"""The message with which `Trace.assert_clean` fails."""

from collections.abc import Iterable

from explorer.analysis.findings import findings
from explorer.analysis.findings.grouping import together
from explorer.analysis.view.wording import plural
from explorer.graph.errors import ExplorerTypeError, ExplorerValueError
from explorer.graph.findings import KINDS
from explorer.graph.model import Graph


def problems(graph: Graph, ignore: str | Iterable[str]) -> str:
    """The warnings and errors whose kind is not ignored, one to a line. Empty if there are none."""
    found = findings(graph)
    ignored = _kinds(ignore, {*KINDS, *(item.kind for item in found)})  # a newer release's file may have other kinds
    lines = []
    for item in together(graph, (item for item in found if item.severity != "info" and item.kind not in ignored)):
        site = "" if item.site is None else str(graph.sites[item.site])
        place = "" if site in item.message else f" ({site})"
        lines.append(f"{item.severity} [{item.kind}]: {item.message}{place}")
    return "\n".join([f"The trace has {plural(len(lines), 'problem')}.", *lines]) if lines else ""


def _kinds(ignore: str | Iterable[str], known: set[str]) -> set[str]:
    """The kinds that `ignore` names. A report's spelling is accepted too: "No gradient" means `no_gradient`."""
    names = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    if not all(isinstance(name, str) for name in names):
        raise ExplorerTypeError(f'ignore takes kinds of finding, as in ignore=["no_gradient"], not {ignore!r}.')
    kinds = {name: "_".join(name.lower().replace("-", " ").split()) for name in names}
    if unknown := [repr(name) for name, kind in kinds.items() if kind not in known]:
        raise ExplorerValueError(
            f"ignore names no kind of finding: {', '.join(unknown)}. The kinds are {', '.join(sorted(known))}."
        )
    return set(kinds.values())
