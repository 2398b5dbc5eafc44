"""The problems that a graph shows. Each module here looks for one kind, in time linear in the operators."""

import msgspec

from explorer.analysis.findings import broadcast, failure, missing_gradients, non_finite, saves
from explorer.analysis.findings.losses import Lineage
from explorer.analysis.findings.wording import listing
from explorer.analysis.saves import was_run
from explorer.graph.model import Finding, Graph

_ORDER = {"error": 0, "warning": 1, "info": 2}
_PER_PARAMETER = ("no_gradient", "not_in_optimizer")
_MANY_LINES = ("frozen", "unused", "no_grad", None)  # one such cause reaches each parameter at another line


def findings(graph: Graph) -> tuple[Finding, ...]:
    """The recorder's findings and those that follow from the graph, worst first."""
    found = list(failure.find(graph))
    if was_run(graph):
        lineage = Lineage(graph)
        found += non_finite.find(lineage)
        found += broadcast.find(lineage)
        found += missing_gradients.find(lineage)
        found += saves.find(graph)
    return tuple(sorted([*found, *graph.findings], key=lambda finding: _ORDER[finding.severity]))


def together(graph: Graph, found: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """The findings as people read them, with the parameters that share a cause in one."""
    groups: dict[object, list[Finding]] = {}
    for index, item in enumerate(found):
        site = None if item.cause in _MANY_LINES or item.site is None else graph.sites[item.site]
        key = (item.kind, item.severity, item.cause, site) if item.kind in _PER_PARAMETER else index
        groups.setdefault(key, []).append(item)
    return tuple(
        msgspec.structs.replace(
            first, message=first.message.replace(f"`{first.subject}`", listing([str(x.subject) for x in group]), 1)
        )
        if len(group) > 1
        else first
        for group in groups.values()
        for first in group[:1]
    )
