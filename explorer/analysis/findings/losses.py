"""Recognises torch's losses. Most are composites, so each is known by the operators that it runs in one call."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from explorer.analysis.findings.dataflow import Dataflow, calls_around
from explorer.analysis.findings.facts import GraphFacts
from explorer.graph.arguments import arguments
from explorer.graph.flow import enclosing_calls
from explorer.graph.model import Call

Expectation = Literal["logits", "log_probabilities", "probabilities", "anything"]
Targets = Literal["classes", "distribution", "binary", "signs", "numbers", "other"]
_SINGLE_OPERATORS: dict[str, tuple[Expectation, Targets]] = {
    "nll_loss_forward": ("log_probabilities", "classes"),
    "nll_loss2d_forward": ("log_probabilities", "classes"),
    "binary_cross_entropy_with_logits": ("logits", "binary"),
    "binary_cross_entropy": ("probabilities", "binary"),
    "soft_margin_loss": ("anything", "signs"),
    "mse_loss": ("anything", "numbers"),
    "smooth_l1_loss": ("anything", "numbers"),
    "huber_loss": ("anything", "numbers"),
}
# The operators that compare predictions with targets, in inference mode too.
LOSS_NAMES = frozenset({*_SINGLE_OPERATORS, "cross_entropy_loss", "nll_loss_nd", "nll_loss", "l1_loss", "kl_div"})


class Loss(NamedTuple):
    """A loss, or the normalisation with which a loss begins, such as `log_softmax`."""

    op: int
    scores: int
    expects: Expectation  # what the scores should be
    target: int | None = None
    targets: Targets = "other"  # what `target` should hold
    axis: int | None = None  # of the classes in `scores`


def trained_losses(facts: GraphFacts) -> list[Loss]:
    """The losses that backward went through or, in a trace without backward, could go through."""
    flow, ops = facts.flow, facts.graph.ops

    def is_trained(loss: Loss) -> bool:
        if not any(value is not None and flow.requires_grad(value) for value in (loss.scores, loss.target)):
            return False
        return flow.output(loss.op) in facts.in_loss if facts.backward_ops else ops[loss.op].grad_mode == "on"

    def oriented(loss: Loss) -> Loss:
        """A regression's loss is symmetric, so the prediction may come second."""
        if loss.targets == "numbers" and loss.target is not None and not flow.requires_grad(loss.scores):
            return loss._replace(scores=loss.target, target=loss.scores)
        return loss

    return sorted(map(oriented, filter(is_trained, _all_losses(facts.flow))), key=lambda loss: loss.op)


class GradientInLoss(NamedTuple):
    """A result of a backward pass that a later loss is computed from, as in a gradient penalty."""

    call: Call  # that started the pass
    value: int


def gradients_in_losses(facts: GraphFacts) -> list[GradientInLoss]:
    """The gradients that losses are computed from, in running order."""
    graph, found = facts.graph, list[GradientInLoss]()
    has_later_loss = len(facts.backward_calls) > 1 or facts.backward_refused
    if not (has_later_loss and facts.gradients_read):
        return found
    for value in sorted(facts.gradients_read & facts.in_loss):
        around = calls_around(graph, graph.ops[graph.values[value].producer or 0].call)
        if start := next((call for call in around if call.action in ("backward", "partial_backward")), None):
            found.append(GradientInLoss(start, value))
    return found


def _all_losses(flow: Dataflow) -> Iterator[Loss]:
    ops = flow.graph.ops

    def next_in_call(op: int, name: str) -> int | None:
        """The operator of that name that takes the result of `op` in the same call."""
        call = ops[op].call
        for each in range(op + 1, len(ops)):
            if call not in enclosing_calls(flow.graph.calls, ops[each].call):  # a saved-tensor hook is an inner call
                break
            if ops[each].call == call and flow.name(each) == name and flow.output(op) in ops[each].inputs:
                return each
        return None

    for op in flow.named(*_SINGLE_OPERATORS):
        (expects, targets), (scores, target) = _SINGLE_OPERATORS[flow.name(op)], ops[op].inputs[:2]
        axis = min(1, len(flow.sizes(scores)) - 1) if targets == "classes" else None
        yield Loss(op, scores, expects, target, targets, axis)
    for op in flow.named("ctc_loss", "cudnn_ctc_loss"):
        yield Loss(op, flow.input(op), "log_probabilities", axis=len(flow.sizes(flow.input(op))) - 1)
    for op in flow.named("log_softmax"):  # cross-entropy multiplies it by the targets, if those are probabilities
        loss, product = Loss(op, flow.input(op), "logits", axis=flow.dim(op)), next_in_call(op, "mul")
        if product is not None and len(ops[product].inputs) == 2:
            loss = loss._replace(target=ops[product].inputs[1], targets="distribution")
        yield loss
    for op in flow.named("logsumexp"):  # as `Categorical(logits=...)` normalises
        if (difference := next_in_call(op, "sub")) is not None and flow.input(difference) == flow.input(op):
            yield Loss(op, flow.input(op), "logits", axis=flow.dim(op))
    for op in flow.named("xlogy"):  # `kl_div` is xlogy(target, target) - target * input
        difference = next_in_call(op, "sub") if len(set(ops[op].inputs)) == 1 else None
        product = None if difference is None else flow.maker(ops[difference].inputs[-1])
        if product is not None and flow.name(product) == "mul" and ops[product].call == ops[op].call:
            yield Loss(product, ops[product].inputs[-1], "log_probabilities", flow.input(op), "distribution")
    for op in flow.named("abs"):  # `l1_loss`
        before = flow.maker(flow.input(op))
        if before is not None and flow.name(before) == "sub" and next_in_call(before, "abs") == op:
            yield Loss(op, flow.input(before), "anything", ops[before].inputs[-1], "numbers")
    for op in flow.named("where"):  # the embedding losses choose a term by `target == -1` or `target != -1`
        test = flow.maker(flow.input(op))
        if test is None or flow.name(test) not in ("eq", "ne") or ops[test].call != ops[op].call:
            continue
        if arguments(ops[test]).get("other") == -1 and len(ops[op].inputs) > 1:
            yield Loss(op, ops[op].inputs[1], "anything", flow.input(test), "signs")
