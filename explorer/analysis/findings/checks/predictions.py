"""`wrong_prediction`: classes that are read off the scores in a way that cannot match the training."""

from collections.abc import Iterator

from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import Dataflow
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.losses import Targets, trained_losses
from explorer.graph.arguments import arguments
from explorer.graph.findings import FindingKind, Report, report_at

_TEXTS = {
    "argmin": "picks the lowest of the scores from {source}, and the loss makes the right class's the highest. Use "
    "`argmax`.",
    "one_class": "chooses among a single score from {source}, so it always gives 0. Compare a logit with 0, or a "
    "probability with 0.5.",
    "logit_threshold": "compares the logits from {source} with 0.5, which is a probability of 0.62. Compare them with "
    "0, or apply a sigmoid first.",
    "always_true": "compares the probabilities from {source} with a number that all of them exceed. Apply the sigmoid "
    "once, and compare with 0.5.",
}


@check(
    FindingKind(
        "wrong_prediction",
        "warning",
        "Predicted classes that are compared with labels were read off the scores wrongly.",
        topic="loss",
        needs=("run",),
        causes={
            "argmin": "The lowest score is taken, of scores that a softmax or cross-entropy also reads.",
            "one_class": "`argmax` runs over an axis of size 1.",
            "logit_threshold": "The logits of binary cross-entropy are compared with 0.5.",
            "always_true": "A sigmoid's result is compared with 0, or that of two sigmoids with 0.5.",
        },
    )
)
def wrong_prediction(facts: GraphFacts) -> Iterator[Report]:
    flow, graph = facts.flow, facts.graph
    choices = flow.named("argmin", "min", "argmax", "max", "gt", "ge")
    if not choices:
        return
    losses = facts.shared(trained_losses)
    trained_as = {_layer_key(flow, loss.scores): loss.targets for loss in losses if loss.expects == "logits"}
    found = {}
    for op in choices:
        scores = flow.input(op)
        targets = trained_as.get(_layer_key(flow, scores)) if flow.layer(scores) else None
        cause = (
            _wrong_threshold(flow, op, targets) if flow.name(op) in ("gt", "ge") else _wrong_class(flow, op, targets)
        )
        if cause and scores in flow.predicted and _is_compared(flow, op):
            text = _TEXTS[cause].format(source=wording.source(graph, flow.origin(scores)))
            found[op] = report_at(graph, op, f"{wording.as_written(graph, op)} {text}", graph.ops[op].name, cause)
    yield from (found[op] for op in flow.first_per_expression(found))


def _layer_key(flow: Dataflow, scores: int) -> frozenset[int | None]:
    """A key for the layer that gave these scores, which is the same in every pass."""
    layer = flow.layer(scores)
    inputs = () if layer is None else flow.graph.ops[layer.op].inputs
    return frozenset(flow.graph.values[flow.origin(value)].storage for value in inputs if flow.is_weight(value))


def _wrong_threshold(flow: Dataflow, op: int, trained_as: Targets | None) -> str | None:
    """The cause, if `scores > threshold` is wrong. `trained_as` are the targets of the loss on the same layer."""
    ops, scores = flow.graph.ops, flow.input(op)
    threshold, maker = arguments(ops[op]).get("other"), flow.maker(scores)
    if maker is not None and flow.name(maker) == "sigmoid":
        is_twice = flow.name(flow.maker(flow.input(maker))) == "sigmoid"
        readers = map(flow.name, flow.consumers(flow.output(maker)))
        is_trained_so = any("loss" in name or "entropy" in name for name in readers)
        return "always_true" if threshold == 0 or (is_twice and threshold == 0.5 and not is_trained_so) else None
    tests = (user for user in flow.consumers(flow.origin(scores)) if flow.name(user) == flow.name(op))
    is_sweep = any(arguments(ops[test]).get("other") != threshold for test in tests)  # as for an ROC curve
    return "logit_threshold" if threshold == 0.5 and trained_as == "binary" and not is_sweep else None


def _wrong_class(flow: Dataflow, op: int, trained_as: Targets | None) -> str | None:
    """The cause, if an `argmax` or an `argmin` of scores is wrong."""
    scores, axis = flow.input(op), flow.dim(op)
    if axis is None:
        return None
    if flow.sizes(scores)[axis] == 1:
        return "one_class"
    is_highest_best = flow.name(flow.maker(scores)) in ("softmax", "log_softmax") or trained_as in (
        "other",
        "distribution",
    )
    has_argmax = any(flow.name(user) in ("argmax", "max") for user in flow.consumers(flow.origin(scores)))
    return "argmin" if flow.name(op) in ("argmin", "min") and is_highest_best and not has_argmax else None


def _is_compared(flow: Dataflow, op: int) -> bool:
    """Whether the choice is tested for equality with data. The least likely class has other uses, as in an attack."""
    ops = flow.graph.ops
    users = flow.following(
        ops[op].outputs[-1:], lambda user: flow.is_copy(user) or flow.name(user) in ("cat", "detach")
    )
    tests = (user for user in users if flow.name(user) in ("eq", "ne") and len(ops[user].inputs) == 2)
    return any(not flow.predicted.issuperset(ops[test].inputs) for test in tests)
