"""`zero_derivative`: backward arrives, and brings only zeros."""

from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import STEPWISE, Dataflow, tensors
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.losses import GradientInLoss, gradients_in_losses
from explorer.graph.findings import FindingKind, Report, report_at


@check(
    FindingKind(
        "zero_derivative",
        "warning",
        "Backward goes through something whose derivative is 0 everywhere.",
        topic="gradients",
        needs=("backward",),
        causes={
            "stepwise": "Every path from a parameter to the loss goes through `round`, `floor`, `ceil` or `sign`.",
            "no_curvature": "A second derivative in the loss is all zeros, as a ReLU network's is. Needs statistics.",
        },
    )
)
def zero_derivative(facts: GraphFacts) -> Iterator[Report]:
    yield from _stepwise(facts)
    yield from _no_curvature(facts)


def _stepwise(facts: GraphFacts) -> Iterator[Report]:
    flow, graph = facts.flow, facts.graph
    steps = [op for op in flow.named(*STEPWISE) if op in facts.differentiated]
    if not steps:
        return
    reached = flow.sources(facts.losses, lambda op: _sends_gradient(flow, op))
    unreached = [state for state in facts.parameters if state.gradient is not None and reached.isdisjoint(state.values)]
    for op in flow.first_per_expression(op for op in steps if flow.output(op) in reached):
        behind = flow.sources(graph.ops[op].inputs)
        if stuck := [state.name for state in unreached if not behind.isdisjoint(state.values)]:
            others = f" and {len(stuck) - 1} more" if len(stuck) > 1 else ""
            message = (
                f"The derivative of {wording.as_written(graph, op)} is 0, so the gradient of `{stuck[0]}`{others} is "
                "all zeros. Leave it out of the loss, or let the gradient pass: "
                f"`x + (x.{flow.name(op)}() - x).detach()`."
            )
            yield report_at(graph, op, message, graph.ops[op].name, "stepwise")


def _sends_gradient(flow: Dataflow, op: int) -> bool:
    record = flow.graph.ops[op]
    if record.grad_mode == "function":  # its Function's `backward` decides
        return True
    return flow.name(op) not in STEPWISE and (record.internal or any(map(flow.requires_grad, record.outputs)))


def _no_curvature(facts: GraphFacts) -> Iterator[Report]:
    """A report for each line whose derivative of a derivative was all zeros every time."""
    flow, graph = facts.flow, facts.graph
    by_line: dict[int | None, list[GradientInLoss]] = defaultdict(list)
    for gradient in facts.shared(gradients_in_losses):
        if graph.values[gradient.value].stats:
            by_line[gradient.call.site].append(gradient)
    for gradients in by_line.values():
        call, value = gradients[0]
        if not all(_is_all_zeros(flow, each.value) for each in gradients):
            continue
        makers = flow.producers(flow.sources(tensors(call.inputs)))
        if not any(graph.ops[op].phase == "backward" for op in makers):  # it is only a first derivative
            continue
        message = (
            f"The second derivative from `{call.name}`{wording.at_line(graph, call.site)} is 0 in all "
            f"{flow.numel(value)} elements, so the loss cannot shape it. A network of ReLUs is piecewise linear: use "
            "a smooth activation, such as `nn.Tanh` or `nn.SiLU`."
        )
        yield Report(message, call.name, "no_curvature", graph.values[value].producer, call.module, call.site)


def _is_all_zeros(flow: Dataflow, value: int) -> bool:
    stats = flow.graph.values[value].stats
    return stats is not None and stats.zeros == flow.numel(value)
