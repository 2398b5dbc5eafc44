"""What keeps a gradient from the early layers: dead or saturated units, and a depth that shrinks or magnifies it."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from explorer.analysis.findings import wording
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.magnitudes import Magnitudes, WeightUse
from explorer.graph.findings import FindingKind, Report, report_at

# The mean slope, as a share of the steepest. A tanh falls to 0.2 when its inputs have a std of 4, and training alone
# can take it there, so a later step must be at 0.05.
_FLAT_AT_FIRST, _FLAT_LATER = 0.2, 0.05
_MOSTLY_DEAD = 0.9  # about half of a healthy layer's units can be off for a whole batch
_FEWEST_ROWS, _FEWEST_UNITS = 16, 16  # with fewer, most can be off by chance
_FEWEST_LAYERS, _FEWEST_TIME_STEPS = 4, 8
# Over 8 layers, torch's default initialisation shrinks a gradient 500 times. Adam makes up for more than SGD does.
_SPAN_FOR_SGD, _SPAN = 1e3, 1e4


class _LayerGradient(NamedTuple):
    """A layer, and the norm of its weight's gradient."""

    use: WeightUse
    norm: float


def _activations(magnitudes: Magnitudes, *names: str) -> Iterator[tuple[WeightUse, list[int]]]:
    """Each trained layer that one of these activations follows, with that activation's runs."""
    flow = magnitudes.flow
    runs: dict[str, tuple[WeightUse, list[int]]] = {}
    for op in magnitudes.flow.named(*names):
        use = magnitudes.layer_behind(flow.input(op))
        if use and use.is_trained and flow.output(op) in magnitudes.facts.in_loss:
            runs.setdefault(use.name, (use, []))[1].append(op)
    yield from runs.values()


def _advice(is_from_start: bool, other: str) -> str:
    if is_from_start:
        return f"Check the scale of its inputs, weights and bias, or {other}."
    return "They were not so in the first step: lower the learning rate."


@check(
    FindingKind(
        "dead_units",
        "warning",
        f"A ReLU after a trained layer gives only zeros, or {_MOSTLY_DEAD:.0%} of its units are off for a whole batch.",
        topic="values",
        needs=("backward", "check"),
        observations=("silent_units",),
        explains=("gradient_scale", "ignored_input"),
    )
)
def dead_units(facts: GraphFacts) -> Iterator[Report]:
    graph, flow, magnitudes = facts.graph, facts.flow, facts.shared(Magnitudes)
    counted = {each.op: each for each in facts.observed("silent_units")}

    def zeros(op: int) -> float:
        """The share of an activation's results that are 0."""
        stats, count = graph.values[flow.output(op)].stats, flow.numel(flow.output(op))
        return stats.zeros / count if stats and count else 0

    for use, runs in _activations(magnitudes, "relu"):
        op = runs[-1]
        last_silent_runs = itertools.takewhile(lambda each: zeros(each) == 1, reversed(runs))
        silent = sum(flow.numel(flow.output(each)) for each in last_silent_runs)
        counts = dict(counted[op].numbers) if op in counted else {}
        units, rows, dead = (counts.get(name) or 0 for name in ("units", "rows", "dead"))
        if silent >= _FEWEST_ROWS:
            what = "gives only zeros, so no gradient passes it"
        elif rows >= _FEWEST_ROWS and units >= _FEWEST_UNITS and dead >= _MOSTLY_DEAD * units:
            what = f"has {dead:,.0f} of {units:,.0f} units that are off for the whole batch, and those get no gradient"
        else:
            continue
        # A hinge that is summed into the loss is 0 once it is met.
        readers = flow.consumers(flow.output(op))
        is_hinge = all(flow.name(each) in ("sum", "mean") and not flow.sizes(flow.output(each)) for each in readers)
        if not magnitudes.is_fitted(op) and not is_hinge and not _feeds_gate(magnitudes, op):
            is_last = not any(each in magnitudes.uses for each in flow.following(graph.ops[op].outputs))
            advice = _advice(zeros(runs[0]) >= _MOSTLY_DEAD, "use `nn.LeakyReLU`")
            advice = "Remove it from the model's output, or use `F.softplus`." if is_last else advice
            yield report_at(
                graph, op, f"{wording.as_written(graph, op)}, after `{use.name}`, {what}. {advice}", use.name
            )
            return


def _feeds_gate(magnitudes: Magnitudes, op: int) -> bool:
    """Without the narrow layer of a squeeze-and-excitation block, the gate is constant and the model still learns."""
    flow, ops = magnitudes.flow, magnitudes.graph.ops
    after = [each for use in magnitudes.next_layers(flow.output(op)) for each in flow.consumers(use.output)]
    gates = [flow.output(each) for each in after if "sigmoid" in flow.name(each)]
    products = (ops[each] for gate in gates for each in flow.consumers(gate) if flow.name(each) == "mul")
    return any(len(set(each.inputs)) == 2 and all(map(flow.requires_grad, each.inputs)) for each in products)


@check(
    FindingKind(
        "saturated_units",
        "warning",
        f"A hidden tanh or sigmoid passes back less than {_FLAT_AT_FIRST:.0%} of the gradient that it could "
        f"before training, or {_FLAT_LATER:.0%} later, and the model has not learnt.",
        topic="values",
        needs=("backward", "check"),
        explains=("gradient_scale", "ignored_input"),
    )
)
def saturated_units(facts: GraphFacts) -> Iterator[Report]:
    graph, flow, magnitudes = facts.graph, facts.flow, facts.shared(Magnitudes)

    def slope(op: int) -> float:
        """Both derivatives are quadratic in the result, so their means follow from its statistics."""
        result = flow.output(op)
        squares = magnitudes.rms(result) ** 2
        return 1 - squares if flow.name(op) == "tanh" else 4 * (magnitudes.mean(result) - squares)

    for use, runs in _activations(magnitudes, "tanh", "sigmoid"):
        first_limit = _FLAT_LATER if magnitudes.was_trained else _FLAT_AT_FIRST
        for op, limit in ((runs[0], first_limit), (runs[-1], _FLAT_LATER)):
            given, result = flow.input(op), flow.output(op)
            # A gate is meant to saturate, and so is the pooler of a pretrained BERT.
            if not slope(op) < limit or not magnitudes.next_layers(result) or flow.is_in_library(op):
                continue
            if op != runs[0] and _gradient_trend(magnitudes):  # the first gradients are the cause
                continue
            if flow.numel(result) >= _FEWEST_UNITS and not magnitudes.is_fitted(op):
                message = (
                    f"{wording.as_written(graph, op)} gets numbers of size {magnitudes.rms(given):.3g} from "
                    f"`{use.name}`, so its units are saturated and pass back {max(0, slope(op)):.0%} of the gradient. "
                    f"{_advice(op == runs[0], 'put a `nn.LayerNorm` before it')}"
                )
                yield report_at(graph, op, message, use.name)
                return


@check(
    FindingKind(
        "gradient_scale",
        "warning",
        f"The weights' gradients change from layer to layer, by a factor of {_SPAN:,.0f} in all, or "
        f"{_SPAN_FOR_SGD:,.0f} under SGD. One jump, as at a layer that starts near zero, does not count.",
        topic="values",
        needs=("backward", "check"),
        causes={
            "vanishing": "They shrink towards the input.",
            "exploding": "They grow towards the input.",
            "recurrent": "They grow over a recurrent layer's time steps, and are not clipped.",
        },
        explains=("ignored_input",),
    )
)
def gradient_scale(facts: GraphFacts) -> Iterator[Report]:
    graph, magnitudes = facts.graph, facts.shared(Magnitudes)
    if not (layers := _gradient_trend(magnitudes)):
        yield from itertools.islice(_exploding_in_time(magnitudes), 1)
        return
    (first, early), (last, late) = layers[0], layers[-1]
    if late > early:
        cause, effect = "vanishing", "so the early layers hardly learn"
        has_sigmoids = any(_activations(magnitudes, "sigmoid"))
        advice = "Use ReLU in place of sigmoid, and initialise" if has_sigmoids else "Initialise"
    else:
        cause, effect, advice = "exploding", "so no learning rate suits both", "Initialise"
    message = (
        f"Over {len(layers)} layers the gradient's norm goes from {late:.2g} at `{last.name}` to {early:.2g} at "
        f"`{first.name}`{magnitudes.line(first)}, {effect}. {advice} with "
        "`nn.init.kaiming_normal_`, or add residual connections."
    )
    yield report_at(graph, first.op, message, first.name, cause)


def _exploding_in_time(magnitudes: Magnitudes) -> Iterator[Report]:
    """A recurrent weight gets the sum over all time steps, so the growth shows against the last layer's gradient."""
    layers = _first_gradients(magnitudes)
    if not layers or any(gradient.where("clip") for gradient in magnitudes.facts.gradient_log.gradients):
        return
    end, (last, late) = magnitudes.facts.gradient_log.passes[0].call.start, layers[-1]
    runs = Counter(use.name for use in magnitudes.uses.values() if use.op < end)
    for use, norm in layers:
        if runs[use.name] >= _FEWEST_TIME_STEPS and norm >= _SPAN_FOR_SGD * max(late, 1):
            message = (
                f"`{use.name}`{magnitudes.line(use)} runs "
                f"{runs[use.name]:,} times in one pass, and its gradient grows to a norm of {norm:.2g}, against "
                f"{late:.2g} at `{last.name}`. Initialise it with `nn.init.orthogonal_`, and clip the gradients."
            )
            yield report_at(magnitudes.graph, use.op, message, use.name, "recurrent")


def _first_gradients(magnitudes: Magnitudes) -> list[_LayerGradient]:
    """The trained layers in running order, with the norms of their gradients in the first backward pass."""
    flow, passes = magnitudes.flow, magnitudes.facts.gradient_log.passes
    reached = passes[0].reached if passes else {}
    layers = []
    for use in magnitudes.first_uses:
        gradient = reached.get(use.name)
        if use.is_trained and gradient and gradient.start != "old":
            value = flow.output(gradient.where("add")[0].op)
            if (norm := magnitudes.rms(value) * math.sqrt(flow.numel(value))) > 0:
                layers.append(_LayerGradient(use, norm))
    return layers


def _gradient_trend(magnitudes: Magnitudes) -> list[_LayerGradient]:
    """The first gradients, if they vanish or explode with depth. Otherwise empty."""
    optimizers, layers = magnitudes.graph.optimizers, _first_gradients(magnitudes)
    span = _SPAN_FOR_SGD if optimizers and all(each.type == "SGD" for each in optimizers) else _SPAN
    if len(layers) < _FEWEST_LAYERS or magnitudes.is_fitted(layers[0].use.op):
        return []
    sign = 1 if layers[-1].norm > layers[0].norm else -1
    steps = [sign * math.log(after.norm / before.norm) for before, after in itertools.pairwise(layers)]
    # On a side branch, such as an adapter or a query, gradients jump up and down. A trend goes one way.
    is_trend = sum(steps) - max(steps) >= math.log(span) and sum(steps) >= 0.6 * sum(map(abs, steps))
    return layers if is_trend else []
