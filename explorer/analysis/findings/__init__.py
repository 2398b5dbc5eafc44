"""The problems that a graph shows."""

from explorer.graph.model import Finding, Graph

_ORDER = {"error": 0, "warning": 1, "info": 2}


def findings(graph: Graph) -> tuple[Finding, ...]:
    """The recorder's findings and those that follow from the graph, worst first."""
    return tuple(sorted(graph.findings, key=lambda finding: _ORDER[finding.severity]))
