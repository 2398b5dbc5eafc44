"""The problems that a graph shows. `checks/` has the checks, and the other modules hold what they share."""

import importlib
import pkgutil

from explorer.analysis.findings import checks
from explorer.analysis.findings.cuts import FREEZING_CAUSES
from explorer.analysis.findings.facts import CHECKS, GraphFacts
from explorer.analysis.findings.grouping import effects_of
from explorer.graph.model import Finding, Graph

_SEVERITIES = ("error", "warning", "info")

for _module in pkgutil.iter_modules(checks.__path__):
    importlib.import_module(f"{checks.__name__}.{_module.name}")


def findings(graph: Graph) -> tuple[Finding, ...]:
    """The findings of all checks, and those saved with the graph, worst first."""
    facts = GraphFacts(graph)
    found = [*CHECKS.run(facts, is_met=facts.meets), *graph.findings]
    effects = effects_of(found)
    return tuple(sorted((finding for finding in found if finding.kind not in effects), key=_urgency))


def _urgency(finding: Finding) -> tuple[int, bool]:
    """The sort key. Freezing is often deliberate, so it comes after the other findings of its severity."""
    return _SEVERITIES.index(finding.severity), finding.cause in FREEZING_CAUSES
