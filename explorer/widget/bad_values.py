"""The answer to the viewer's button that looks for the first NaN or infinity."""

from explorer.analysis.findings.checks.non_finite import non_finite
from explorer.analysis.findings.facts import GraphFacts
from explorer.analysis.view import View
from explorer.graph.findings import KINDS
from explorer.graph.messages import BadValue
from explorer.graph.model import Graph


def first_bad_value(view: View, measured: Graph, refusal: str | None) -> BadValue:
    """`measured` is the view's graph with statistics from a replay. `refusal` says why the replay was incomplete."""
    found = tuple(view.notice(KINDS["non_finite"].finding(report)) for report in non_finite(GraphFacts(measured)))
    if refusal is None:
        clean = "The operators were run again, and no NaN or infinity reaches a result, the loss or a gradient."
        return BadValue(found, "" if found else clean)
    ops = [op for op in measured.ops if op.outputs]
    count = sum(any(measured.values[value].stats for value in op.outputs) for op in ops)
    note = f"Only {count:,} of {len(ops):,} operators could be run again. {refusal}"
    if not found:
        note += " To check them all, run the cell again with `%%trace --check`."
    return BadValue(found, note)
