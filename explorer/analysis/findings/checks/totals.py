"""`running_total`: a sum for logging that keeps the autograd graph of every batch."""

from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis.findings import wording
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.flow import expression_of


@check(
    FindingKind(
        "running_total",
        "warning",
        "Losses that require a gradient are added up over batches, and backward never runs from the sum.",
        topic="memory",
        needs=("run",),
    )
)
def running_total(facts: GraphFacts) -> Iterator[Report]:
    """One report for each expression that adds to its own last result."""
    flow, graph = facts.flow, facts.graph
    sums = defaultdict(list)
    for op in flow.named("add"):
        record = graph.ops[op]
        if record.node is not None and flow.numel(record.outputs[0]) == 1 and not flow.modules_around(op):
            sums[expression_of(graph, op)].append(op)
    # A total may have begun in an earlier cell.
    earlier = {capture.value for capture in graph.captures if capture.has_history}
    for ops in sums.values():
        totals = earlier | {flow.output(op) for op in ops}
        # A moving average scales the total before it adds to it.
        given = {op: flow.sources(graph.ops[op].inputs, lambda each: flow.name(each) in ("mul", "div")) for op in ops}
        chained = [op for op in ops if not totals.isdisjoint(given[op])]
        if not chained or any(flow.output(op) in facts.in_loss for op in ops):
            continue
        last = chained[-1]
        is_trained = not facts.in_loss.isdisjoint(given[last] - totals)
        if is_trained or (graph.failure is None and not graph.is_truncated and _is_evaluation(facts, ops)):
            more = "" if is_trained else ", and evaluate under `torch.no_grad()`"
            message = (
                f"{wording.as_written(graph, last)} adds up losses that require a gradient, so the total keeps the "
                f"autograd graph of every batch: {len(chained) + 1} here. Add `loss.item()` or `loss.detach()`{more}."
            )
            yield report_at(graph, chained[0], message, graph.ops[last].name)


def _is_evaluation(facts: GraphFacts, ops: list[int]) -> bool:
    """Whether the terms are from separate calls of a model, and nothing suggests that backward is still to come."""
    flow, graph = facts.flow, facts.graph
    models = [call for call in facts.module_calls if ops[0] < call.start <= ops[-1]]
    if not models:
        return False
    readers = flow.following(graph.ops[ops[-1]].outputs)
    is_read = any(flow.name(op) in ("local_scalar_dense", "item", "detach") for op in readers)
    is_over = bool(facts.backward_ops) and facts.backward_ops[-1] > ops[-1]
    return is_read or is_over or all(call.training is False for call in models)
