"""`wrong_targets` and `padding_in_loss`: targets whose values the loss was not made for."""

from collections.abc import Iterator
from typing import NamedTuple

from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import Dataflow
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.losses import Loss, trained_losses
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.model import Stats

_ROUNDING = 0.02
_ADD_UP = "Give it probabilities that add up to 1 over the classes"
_RANGES = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1), "relu": (0, None), "softplus": (0, None)}


class _Problem(NamedTuple):
    """What is wrong with some targets, and what to say about it."""

    cause: str
    text: str


@check(
    FindingKind(
        "wrong_targets",
        "warning",
        "A loss's targets are outside the range that it, or the model's last activation, allows.",
        topic="loss",
        needs=("run", "statistics"),
        explains=("initial_loss",),
        causes={
            "not_binary": "Binary cross-entropy has targets outside [0, 1].",
            "not_distribution": "The targets of cross-entropy or `kl_div` do not add up to 1 over the classes.",
            "not_signs": "A loss that takes -1 and 1 has targets of 0.",
            "out_of_reach": "A regression ends in a sigmoid, tanh or ReLU, and many targets lie beyond its range.",
        },
    )
)
def wrong_targets(facts: GraphFacts) -> Iterator[Report]:
    """One report for each expression that has such targets."""
    flow, graph, found = facts.flow, facts.graph, {}
    for loss in facts.shared(trained_losses):
        stats = None if loss.target is None else graph.values[loss.target].stats
        if loss.target is None or stats is None or flow.requires_grad(loss.target):
            continue
        if problem := _problem(flow, loss, loss.target, stats):
            message = (
                f"{wording.as_written(graph, loss.op)} got targets from {stats.min:.3g} to {stats.max:.3g}, from "
                f"{wording.source(graph, flow.origin(loss.target))}. {problem.text}"
            )
            found[loss.op] = report_at(graph, loss.op, message, graph.ops[loss.op].name, problem.cause)
    yield from (found[op] for op in flow.first_per_expression(found))


def _problem(flow: Dataflow, loss: Loss, target: int, stats: Stats) -> _Problem | None:
    if stats.min is None or stats.max is None or stats.mean is None:
        return None
    is_outside = stats.min < -_ROUNDING or stats.max > 1 + _ROUNDING
    if loss.targets == "binary" and is_outside and not _is_masked(flow, loss):
        text = "Outside [0, 1] the loss has no minimum and turns negative. Map the targets to 0 and 1."
        return _Problem("not_binary", text)
    if loss.targets == "signs" and stats.min == 0 and stats.max <= 1:
        return _Problem("not_signs", "It takes -1 and 1, and does not read 0 as -1. Pass `2 * target - 1`.")
    if loss.targets == "distribution" and flow.name(flow.maker(target)) != "log_softmax":
        if loss.axis is not None:
            return _soft_targets(flow.sizes(target), loss.axis, stats.mean, is_outside=is_outside)
        if is_outside:
            return _Problem("not_distribution", f"These are no probabilities. {_ADD_UP}, as `softmax` does.")
    return _out_of_reach(flow, loss, stats) if loss.targets == "numbers" else None


def _is_masked(flow: Dataflow, loss: Loss) -> bool:
    """Whether some of an unreduced loss's terms can be left out afterwards, as for labels of -1 that mean unknown."""
    result = flow.output(loss.op)
    chooses = any(
        flow.name(op) in ("mul", "where", "index", "masked_select", "masked_fill") for op in flow.consumers(result)
    )
    return (flow.numel(result) > 1 and chooses) or flow.operand(loss.op, "weight") is not None


def _soft_targets(sizes: tuple[int, ...], axis: int, mean: float, *, is_outside: bool) -> _Problem | None:
    """Rows of zeros are a way to ignore samples, so a sum below 1 counts only if another axis explains it."""
    total = mean * sizes[axis]
    if not is_outside and abs(total - 1) < _ROUNDING:
        return None
    lead = f"It takes float targets for probabilities along axis {axis}, where these add up to {total:.3g} on average."
    others = [at for at, size in enumerate(sizes) if at and abs(mean * size - 1) < _ROUNDING / 10]
    if others and not is_outside:
        advice = f"Their classes are on axis {others[-1]}: transpose both scores and targets."
        return _Problem("not_distribution", f"{lead} {advice}")
    if is_outside or total > 1:
        return _Problem(
            "not_distribution",
            f"{lead} {_ADD_UP}, or class numbers as `int64`. For several labels at once, or a single score, use "
            "`binary_cross_entropy_with_logits`.",
        )
    return None


def _out_of_reach(flow: Dataflow, loss: Loss, stats: Stats) -> _Problem | None:
    """A few outliers or some noise are no mistake, so the bulk of the targets must cross the bound too."""
    last = flow.maker(loss.scores)
    if last is None or flow.name(last) not in _RANGES or not flow.layer(flow.input(last)):
        return None
    low, high = _RANGES[flow.name(last)]
    least, most, mean, std = (number or 0.0 for number in (stats.min, stats.max, stats.mean, stats.std))
    margin = std / 2 if high is None else (high - low) / 4
    is_below = least < low - margin and mean - std < low - margin / 2
    is_above = high is not None and most > high + margin and mean + std > high + margin / 2
    if not (is_below or is_above):
        return None
    reach = f"nothing below {low}" if high is None else f"only values from {low} to {high}"
    return _Problem(
        "out_of_reach",
        f"The prediction ends in {wording.as_written(flow.graph, last)}, which gives {reach}. Remove that "
        "activation, or scale the targets into its range.",
    )


@check(
    FindingKind(
        "padding_in_loss",
        "warning",
        "Sequences of labels are filled up with one number, and it is not the loss's `ignore_index`.",
        topic="loss",
        needs=("check",),
        observations=("padded_labels",),
    )
)
def padding_in_loss(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    for seen in facts.observed("padded_labels"):
        padding, count, total, ignored = (
            int(seen.number(name) or 0) for name in ("label", "count", "total", "ignored")
        )
        if seen.op is not None:
            advice = f"Set those labels to {ignored}"
            advice += f", or pass `ignore_index={padding}`." if seen.number("is_only_padding") else "."
            message = (
                f"{count} of the {total} labels of {wording.as_written(graph, seen.op)} are padding, with the number "
                f"{padding}, and the loss ignores only {ignored}. So the model is trained to predict padding. {advice}"
            )
            yield report_at(graph, seen.op, message, graph.ops[seen.op].name)
