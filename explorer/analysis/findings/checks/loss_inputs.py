"""`wrong_loss_input` and `wrong_axis`: a loss that is given other scores than it expects."""

from collections.abc import Iterator

from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import Dataflow
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.losses import Loss, trained_losses
from explorer.graph.arguments import arguments
from explorer.graph.findings import FindingKind, Report, report_at

_NO_REDUCTION = 0  # how ATen encodes `reduction="none"`
_TWICE = (
    "{loss} expects logits, and got probabilities from {source}. Squashed twice, they give weak gradients. "
    "Pass the scores from before the {cause}."
)
_BOUNDED = "{loss} expects logits, and got them through {source}, so {effect}. Remove that activation."
_EFFECTS = {
    "relu": "no score can fall below 0, and one that is at 0 gets no gradient",
    "tanh": "no score can leave [-1, 1], and no prediction can become confident",
}
_NOT_LOGITS = {"softmax": _TWICE, "sigmoid": _TWICE, "relu": _BOUNDED, "tanh": _BOUNDED}
_NO_LOG = "{loss} expects log-probabilities, and got {what} from {source}. "
_MISTAKES = {
    "logits": _NOT_LOGITS,
    "log_probabilities": {
        "softmax": _NO_LOG + "Use `log_softmax` in its place.",
        "sigmoid": _NO_LOG + "Use `log_softmax` in its place, or `logsigmoid` if the classes are independent.",
        "logits": _NO_LOG + "Apply `log_softmax` to them first.",
        "relu": _NO_LOG + "Use `log_softmax` in its place.",
    },
}
_ONE_CLASS = (
    "{loss} got a single class from {source}, so its result is 0 whatever the scores. Give each class a score, or use "
    "`binary_cross_entropy_with_logits`."
)
_ONE_PROBABILITY = (
    "{source} runs over a single class, so it gives {loss} the same number whatever the scores. Give each class a "
    "score, or use a sigmoid for a single one."
)
_SWAPPED = (
    "{loss} got the targets from {source} as its scores, and the prediction as its target. It is not symmetric: "
    "pass the prediction first."
)
_LOG_TARGET = (
    "{loss} expects probabilities as its target, and got their logarithms. Pass `log_softmax` of the prediction first "
    "and `softmax` of the target second, or set `log_target=True` if both are logarithms."
)


@check(
    FindingKind(
        "wrong_loss_input",
        "warning",
        "A loss is given the wrong kind of score, as by a softmax before `cross_entropy`.",
        topic="loss",
        needs=("run",),
        causes={
            "softmax": "A softmax's result goes to another softmax, or to a loss that expects logits or logarithms.",
            "sigmoid": "The same for a sigmoid's result.",
            "relu": "The last layer's scores pass through a ReLU.",
            "tanh": "They pass through an unscaled tanh.",
            "logits": "A layer's result goes straight to `kl_div`, `ctc_loss` or a reducing `nll_loss`.",
            "one_class": "A softmax or cross-entropy runs over a single class, so it is constant.",
            "swapped": "The target is given as the scores, or a logarithm as the target of `kl_div`.",
        },
    )
)
def wrong_loss_input(facts: GraphFacts) -> Iterator[Report]:
    """One report for each activation to blame, or else each loss, if a gradient is or can be taken through it."""
    flow, losses = facts.flow, facts.shared(trained_losses)
    found: dict[int, Report] = {}
    for loss in (*losses, *_activations(facts, losses)):
        if report := _report(flow, loss):
            activation = flow.maker(loss.scores) if report.cause in _NOT_LOGITS else None
            found.setdefault(loss.op if activation is None else activation, report)
    yield from (found[op] for op in flow.first_per_expression(found))


def _activations(facts: GraphFacts, losses: list[Loss]) -> Iterator[Loss]:
    """The softmaxes and sigmoids that expect logits: those before a loss or a logarithm, and those applied twice."""
    flow, ops = facts.flow, facts.graph.ops
    last = {flow.maker(loss.scores) for loss in losses if loss.expects == "probabilities"}
    for op in flow.named("softmax", "sigmoid"):
        if ops[op].node is None or (facts.backward_ops and op not in facts.differentiated):
            continue
        first = flow.maker(flow.input(op))
        # The first activation may only have written to another part of the storage, as in an LSTM cell's gates.
        is_repeated = flow.name(first) == flow.name(op) and flow.origin(flow.input(op)) in ops[first or 0].outputs
        if is_repeated and flow.name(op) == "softmax":  # over one axis and then another, each does its own work
            axis = flow.dim(op)
            if axis is None or flow.axis_at_origin(flow.input(op), axis) != flow.dim(first or 0):
                continue
        if is_repeated or op in last or "log" in map(flow.name, flow.consumers(flow.output(op))):
            yield Loss(op, flow.input(op), "logits")


def _report(flow: Dataflow, loss: Loss) -> Report | None:
    graph = flow.graph
    if loss.targets == "classes" and arguments(graph.ops[loss.op]).get("reduction") == _NO_REDUCTION:
        return None  # then `nll_loss` is a way to gather
    scores = _before_averaging(flow, loss.scores) or loss.scores
    maker, cause = flow.maker(scores), _kind_of_score(flow, scores, is_classified=_is_classified(flow, loss))
    is_divergence = loss.targets == "distribution" and loss.expects == "log_probabilities"
    if loss.expects == "logits" and loss.axis is not None and flow.sizes(loss.scores)[loss.axis] == 1:
        cause, template = "one_class", _ONE_CLASS
    elif loss.expects != "logits" and cause == "softmax" and _is_over_one_class(flow, maker):
        cause, template = "one_class", _ONE_PROBABILITY
    elif is_divergence and loss.target is not None and flow.name(flow.maker(loss.target)) == "log_softmax":
        cause, template = "swapped", _LOG_TARGET
    elif _is_swapped(flow, loss):
        cause, template = "swapped", _SWAPPED
    elif cause in _MISTAKES.get(loss.expects, ()) and flow.requires_grad(loss.scores):
        template = _MISTAKES[loss.expects][cause]
    else:
        return None
    message = template.format(
        loss=wording.as_written(graph, loss.op),
        source=wording.source(graph, loss.scores) if maker is None else wording.as_written(graph, maker),
        cause=cause,
        effect=_EFFECTS.get(cause),
        what="probabilities" if cause in ("softmax", "sigmoid") else "logits",
    )
    place = maker if cause in _EFFECTS and maker is not None else loss.op
    return report_at(graph, place, message, graph.ops[loss.op].name, cause)


def _before_averaging(flow: Dataflow, value: int, depth: int = 4) -> int | None:
    """If a tensor is only probabilities that were joined, resized, averaged or scaled down, the first of those."""
    if not depth or (op := flow.maker(value)) is None:
        return None
    record, name = flow.graph.ops[op], flow.name(op)
    if name in ("softmax", "sigmoid"):
        return value
    if name in ("mul", "div"):  # a large factor makes bounded logits of them
        factor = arguments(record).get("other")
        if not isinstance(factor, int | float) or factor <= 0:
            return None
        averages = factor <= 1 if name == "mul" else factor >= 1
    else:
        averages = name in ("cat", "stack", "mean", "add") or name.startswith("upsample") or "pool" in name
    found = [_before_averaging(flow, each, depth - 1) for each in record.inputs] if averages else []
    return found[0] if found and None not in found else None


def _is_classified(flow: Dataflow, loss: Loss) -> bool:
    """Whether the scores meet labels. Distillation takes a softmax of hidden features too."""
    users = flow.users(flow.output(loss.op))
    return loss.targets == "binary" or any(flow.name(user).startswith("nll_loss") for user in users)


def _kind_of_score(flow: Dataflow, value: int, *, is_classified: bool) -> str:
    """The word `logits` for a layer's result, the name of the activation that made a tensor, or else nothing."""
    maker = flow.maker(value)
    name = flow.name(maker)
    if maker is not None and name in _EFFECTS:
        given = flow.input(maker)
        is_block = is_classified and "batch_norm" in flow.name(flow.maker(given))
        return name if is_block or flow.layer(given) else ""
    if name in ("softmax", "sigmoid"):
        return name
    return "logits" if flow.layer(value) else ""


def _is_over_one_class(flow: Dataflow, op: int | None) -> bool:
    axis = None if op is None else flow.dim(op)
    return op is not None and axis is not None and flow.sizes(flow.input(op))[axis] == 1


def _is_swapped(flow: Dataflow, loss: Loss) -> bool:
    """Whether the scores are data and the target is a prediction. Reverse cross-entropy takes a logarithm of data."""
    if loss.target is None or loss.targets not in ("binary", "distribution") or not flow.requires_grad(loss.target):
        return False
    is_data = loss.scores not in flow.predicted
    return is_data and flow.name(flow.maker(loss.scores)) not in ("log", "log_softmax", "logit")


@check(
    FindingKind(
        "wrong_axis",
        "warning",
        "The axis that a loss takes for the classes is not the one that holds them.",
        topic="loss",
        needs=("run",),
        explains=("batch_leak",),
        causes={
            "softmax": "A softmax runs along another axis than the loss's classes, such as the batch.",
            "layout": "The last layer's features are on another axis of the same size, or a `view` has mixed them up.",
        },
    )
)
def wrong_axis(facts: GraphFacts) -> Iterator[Report]:
    flow, losses = facts.flow, facts.shared(trained_losses)
    # A hand-written cross-entropy gathers the log-probabilities of the labels.
    picks = [op for op in flow.named("gather") if facts.graph.ops[op].node is not None]
    picked = [Loss(op, flow.input(op), "log_probabilities", axis=flow.dim(op)) for op in picks]
    found: dict[int, Report] = {}
    for loss in (*losses, *picked):
        report = _layout(flow, loss) if loss.expects == "logits" else _normalised_across(flow, loss)
        if report:
            found.setdefault(report.op or 0, report)
    yield from (found[op] for op in flow.first_per_expression(found))


def _normalised_across(flow: Dataflow, loss: Loss) -> Report | None:
    """A report if scores were normalised along another axis than the classes that the loss reads."""
    graph, scores, axis = flow.graph, loss.scores, loss.axis
    while (op := flow.maker(scores)) is not None and _keeps_axes(flow, op):
        axis = None if axis is None else flow.axis_at_origin(scores, axis)
        scores = flow.input(op)
    if op is None or flow.name(op) not in ("softmax", "log_softmax") or (dim := flow.dim(op)) is None:
        return None
    logits = flow.input(op)
    layer, sizes = flow.layer(logits), flow.sizes(logits)
    # Labels tell the classes of a matrix whatever made it, but a square one may score pairs in both directions.
    is_labelled = loss.targets == "classes" and len(sizes) == len(set(sizes)) == 2
    is_suspect = flow.axis_at_origin(logits, dim) not in (layer.axis, None) if layer else is_labelled
    if not is_suspect:
        return None
    if loss.axis is not None:
        classes = None if axis is None else flow.axis_at_origin(scores, axis)
    else:  # the loss is elementwise, so only the samples of a plain batch are known not to be classes
        classes = 1 if len(sizes) == 2 and dim == 0 and loss.expects != "anything" else None
    if classes is None or classes == dim or sizes[classes] < 2:
        return None
    if layer and flow.axis_at_origin(logits, classes) != layer.axis:
        return None
    message = (
        f"{wording.as_written(graph, op)} normalises {wording.meta(graph, logits)} along axis {dim}, and "
        f"{wording.as_written(graph, loss.op)} reads the {sizes[classes]} classes along axis {classes}, where they do "
        f"not add up to 1. Pass `dim={classes}`."
    )
    return report_at(graph, op, message, graph.ops[op].name, "softmax")


def _keeps_axes(flow: Dataflow, op: int) -> bool:
    """Whether an operator takes a safe logarithm of scores, or picks rows of a matrix, such as the training nodes."""
    record = flow.graph.ops[op]
    if flow.name(op) == "index" and len(record.inputs) == 2:
        old, new = flow.sizes(record.inputs[0]), flow.sizes(record.outputs[0])
        return len(old) == 2 and old[1:] == new[1:]
    return flow.name(op) in ("log", "clamp", "add") and len(record.inputs) == 1


def _layout(flow: Dataflow, loss: Loss) -> Report | None:
    """A report if the class axis has the size of the last layer's features and is not theirs."""
    graph, layer = flow.graph, flow.layer(loss.scores)
    origin = flow.origin(loss.scores)
    if layer is None or loss.axis is None or flow.numel(origin) != flow.numel(loss.scores):
        return None
    classes = flow.sizes(origin)[layer.axis]
    if classes < 2 or flow.sizes(loss.scores)[loss.axis] != classes:
        return None
    if flow.axis_at_origin(loss.scores, loss.axis) == layer.axis or graph.values[origin].strides is None:
        return None
    message = (
        f"{wording.as_written(graph, loss.op)} takes axis {loss.axis} of {wording.meta(graph, loss.scores)} for the "
        f"classes, and that is not the axis of the {classes} scores from {wording.as_written(graph, layer.op)}. Move "
        "them there with `transpose` or `permute`; `view` and `reshape` change sizes but move no data."
    )
    return report_at(graph, loss.op, message, graph.ops[loss.op].name, "layout")
