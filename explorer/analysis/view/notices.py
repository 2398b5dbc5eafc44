"""Findings as the viewer lists them: worst first, those with one cause together, each with a box to go to."""

from collections.abc import Iterable

from explorer.analysis.view.box import Box
from explorer.analysis.view.wording import plural
from explorer.graph.model import Finding, Graph, Severity
from explorer.graph.view import Notice

RANK: dict[Severity, int] = {"error": 0, "warning": 1, "info": 2}
_NAMED = 3


def to_notices(graph: Graph, placed: Iterable[tuple[Finding, Box | None]]) -> tuple[Notice, ...]:
    """One notice for the findings that share a kind, a cause and a line."""
    groups: dict[object, list[tuple[Finding, Box | None]]] = {}
    for finding, box in placed:
        about_many = finding.subject is not None and finding.severity != "error"
        cause = (finding.kind, finding.severity, finding.cause, finding.site)
        groups.setdefault(cause if about_many else finding, []).append((finding, box))
    notices = [_notice(graph, group) for group in groups.values()]
    return tuple(sorted(notices, key=lambda notice: RANK[notice.severity]))


def worst_inside(placed: Iterable[tuple[Finding, Box | None]]) -> dict[Box, Severity]:
    """The worst severity in each box that holds a finding."""
    worst: dict[Box, Severity] = {}
    for finding, box in sorted(placed, key=lambda pair: RANK[pair[0].severity]):
        while box is not None and box not in worst:
            worst[box] = finding.severity
            box = box.parent
    return worst


def _notice(graph: Graph, group: list[tuple[Finding, Box | None]]) -> Notice:
    first, box = group[0]
    others = [name for name in dict.fromkeys(finding.subject for finding, _ in group) if name and name != first.subject]
    message = first.message
    if others:
        rest = f" and {plural(len(others) - _NAMED, 'other')}" if len(others) > _NAMED else ""
        message += f" The same goes for {', '.join(f'`{name}`' for name in others[:_NAMED])}{rest}."
    site = None if first.site is None else graph.sites[first.site]
    return Notice(first.kind, first.severity, message, None if box is None else box.key, site)
