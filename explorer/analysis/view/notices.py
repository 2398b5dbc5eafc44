"""Findings as the viewer lists them: worst first, those with one cause together, each with a box to go to."""

from bisect import bisect_left

from explorer.analysis.findings import findings
from explorer.analysis.findings.coverage import coverage
from explorer.analysis.findings.grouping import grouped, joined
from explorer.analysis.view.box import Box
from explorer.analysis.view.directory import BoxNames
from explorer.analysis.view.hierarchy import Hierarchy
from explorer.analysis.view.wiring import user_level
from explorer.analysis.view.wording import path_shortener
from explorer.graph.findings import KINDS
from explorer.graph.model import Finding, Severity
from explorer.graph.view import Coverage, Notice


class NoticeIndex:
    """A graph's findings, placed in its boxes."""

    def __init__(self, tree: Hierarchy, directory: BoxNames) -> None:
        self._tree, self._directory = tree, directory
        self._shorten = path_shortener(tree.graph)
        self._findings = findings(tree.graph)  # worst first
        self.worst: dict[Box, Severity] = {}  # for each box that holds any finding
        self._positions: list[tuple[int, int]] = []  # of each finding: that of its box, and its own
        for position, finding in enumerate(self._findings):
            place = self._box_of(finding) or tree.root
            self._positions.append((place.index, position))
            box: Box | None = place
            while box is not None and box not in self.worst:
                self.worst[box] = finding.severity
                box = box.parent
        self._positions.sort()

    def inside(self, box: Box) -> list[Notice]:
        """The notices of a box and all that it holds."""
        if box not in self.worst:
            return []
        first, end = (bisect_left(self._positions, (index, 0)) for index in (box.index, box.end))
        found = (self._findings[at] for at in sorted(position for _, position in self._positions[first:end]))
        return [self.notice(group) for group in grouped(found)]

    def coverage(self) -> Coverage:
        """What became of the checks that found nothing."""
        return coverage(self._tree.graph, self._findings)

    def notice(self, group: list[Finding]) -> Notice:
        """A notice that links to the innermost box around the whole group or, failing that, to the first finding."""
        finding = joined(self._tree.graph, group)
        places = [self._box_of(member) or self._tree.root for member in group]
        key = next((box for box in places[0].lineage() if all(map(box.holds, places))), places[0]).key or None
        site = None if finding.site is None else self._tree.graph.sites[finding.site]
        return Notice(finding.kind, finding.severity, self._shorten(finding.message), key, site)

    def _box_of(self, finding: Finding) -> Box | None:
        if finding.op is not None:
            box, kind = self._tree.of_op[finding.op], KINDS.get(finding.kind)
            if kind and kind.topic == "update":  # the mistake is in the order of the calls, and not inside them
                return box.phase_start or user_level(box)
            return box
        if finding.kind == "error" and self._tree.failed is not None:
            return self._tree.failed
        path = finding.module or ""
        while path and path not in self._directory.modules:  # a module that never ran: try its parent
            path = path.rpartition(".")[0]
        return self._directory.modules.get(path)
