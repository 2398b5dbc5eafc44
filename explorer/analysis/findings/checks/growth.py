"""`memory_growth`: tensors that pile up from step to step."""

from collections.abc import Iterator

from explorer.analysis.amounts import bytes_text
from explorer.analysis.findings import wording
from explorer.analysis.findings.checks.totals import running_total
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.growth import Growth, growth
from explorer.analysis.peak import peak_bytes
from explorer.analysis.saves import is_differentiable
from explorer.analysis.storage_names import storage_names
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.flow import module_of, step_of, user_site
from explorer.graph.model import Graph

_SCALARS = 64  # bytes a step: a few losses and metrics
_WORTH_A_NOTE, _WORTH_A_WARNING = 0.001, 0.01  # of the peak, each step


@check(
    FindingKind(
        "memory_growth",
        "warning",
        "Tensors of every step stay alive, in a trace of three steps or more. "
        "`subject` is the variable that holds them.",
        topic="memory",
        needs=("run", "three_steps"),
        causes={
            "graph": "It keeps autograd graphs that backward never frees.",
            "attached": "It keeps tensors that were not detached.",
            "tensors": "It keeps plain tensors, which may be the intention, so this is `info`.",
        },
    )
)
def memory_growth(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    for each in growth(graph):
        share = each.bytes_per_step / (peak_bytes(graph) or 1)
        if each.bytes_per_step <= _SCALARS or share < _WORTH_A_NOTE or _is_running_total(facts, each):
            continue
        largest = each.spans[0]
        name = storage_names(graph).of(largest, by_variable=False)
        line = wording.at_line(graph, name.site)
        holder = f"`{each.holder}`" if each.holder else "something"
        message = f"Memory grows by {bytes_text(each.bytes_per_step)} a step, because {holder} keeps "
        if each.saved_bytes:
            cause, is_benign = "graph", _may_await_backward(graph, each)
            message += (
                f"each step's autograd graph, with tensors such as {name.text}{line}. Unless backward is still to run "
                "through them, store `.detach()` or `.item()` instead, and evaluate under `torch.no_grad()`."
            )
        elif each.is_attached:
            cause, is_benign = "attached", share < _WORTH_A_WARNING or _may_await_backward(graph, each)
            message += f"{name.text}{line} of each step, with its history. Keep only what you need, and detach it."
        else:
            cause, is_benign = "tensors", True
            message += f"{name.text}{line} of each step."
        yield report_at(graph, largest.start, message, each.holder, cause, is_benign=is_benign)


def _is_running_total(facts: GraphFacts, grown: Growth) -> bool:
    """Whether the finding `running_total` has this cause already."""
    graph = facts.graph
    if not grown.saved_bytes or graph.memory is None:
        return False
    sums = {report.site for report in running_total(facts)}
    if not sums:
        return False
    held = {value for name, value in graph.memory.holders if name == grown.holder}
    makers = {graph.values[value].producer for value in held | facts.flow.ancestors(held)}
    return grown.holder is None or any(op is not None and user_site(graph, op) in sums for op in makers)


def _may_await_backward(graph: Graph, grown: Growth) -> bool:
    """Whether the steps may be parts of one forward pass, as an unrolled RNN's are, whose backward is not traced."""
    if graph.steps[0].kind != "call" or any(op.phase == "backward" for op in graph.ops):
        return False
    if grown.holder is None or graph.failure is not None:
        return True
    if all(call.training is False for call in graph.calls if call.kind == "module"):
        return False
    steps: dict[int, int | None] = {}  # by value: the earliest step in which a module contributed to its history
    for index, op in enumerate(graph.ops):
        if is_differentiable(graph, op):
            known = [step for value in op.inputs if (step := steps.get(value)) is not None]
            if module_of(graph, index) is not None:
                now = step_of(graph, index) or 0
                known.append(now)
                if min(known) < now:  # a module continues the graph of an earlier step
                    return True
            steps |= dict.fromkeys(op.outputs, min(known, default=None))
    return False
