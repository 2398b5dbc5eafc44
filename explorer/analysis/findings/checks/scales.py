"""Data, initial weights and loss terms that are far out of scale."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from explorer.analysis.findings import wording
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.losses import trained_losses
from explorer.analysis.findings.magnitudes import REDUCTION_SUM, Magnitudes, WeightUse
from explorer.graph.arguments import arguments
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.flow import expression_of, module_of, user_site

# Initialisations and learning rates assume numbers near 1. These limits are well beyond what standardised data, images
# from 0 to 1 and ordinary control tasks reach, and well short of raw pixels (about 140) or years.
_LARGE_INPUT, _LARGE_OUTPUT = 20, 4
_FEWEST_INPUTS = 16  # with fewer elements, an input can be tiny or nearly constant by chance
_OFFSET = 10  # standard deviations from zero
_TINY_INPUT = 0.005  # pixels that were divided by 255 twice end at 0.004
_LARGE_TARGET = 1000  # returns in reinforcement learning reach hundreds
# Standard initialisations keep a layer's gain below 1.5. Training can raise it to 4, but with weights of 0.1 to 0.2.
_LARGE_GAIN, _LARGE_WEIGHT = 4, 0.5
_LARGE_LINEAR_OUTPUT = 10  # what weights from `torch.randn` make of 100 features
_ACTIVATIONS = frozenset({"relu", "leaky_relu", "gelu", "silu", "elu", "tanh", "sigmoid", "softplus", "mish"})
_DROWNED = 1000  # a squared error that many times larger has about 30 times the gradient
_LARGE_LOSS = 20  # beside a loss of ordinary size, a tiny one is a regulariser or a consistency term
# Over a stack of layers with nothing to restore the scale. Torch's default gives each layer a gain of 0.58.
_STACK_GROWTH, _STACK_GAIN, _STACK_SHRINKING, _SMALL_GAIN = 100, 1.7, 1e-4, 0.15
_EFFECTS = ("saturated_units", "dead_units", "initial_loss", "gradient_scale", "ignored_input")
_STANDARDISE = "Standardise each feature: `(x - mean) / std`, with the mean and std of the training set."


class MisscaledInput(NamedTuple):
    """A layer whose data is out of scale."""

    use: WeightUse
    cause: str
    message: str


@check(
    FindingKind(
        "data_scale",
        "warning",
        "Inputs or targets are far from the size, about 1, that initial weights and learning rates assume.",
        topic="values",
        needs=("check",),
        causes={
            "large": f"The root mean square of a layer's data is {_LARGE_INPUT} or more, and neither its weights nor a "
            "normalisation after it make up for that.",
            "offset": f"Their mean is {_OFFSET} standard deviations from zero.",
            "tiny": f"None is above {_TINY_INPUT}, as when pixels are divided by 255 twice.",
            "targets": f"A regression's targets are above {_LARGE_TARGET:,}, and 100 times its predictions.",
        },
        explains=(*_EFFECTS, "weight_scale"),
    )
)
def data_scale(facts: GraphFacts) -> Iterator[Report]:
    graph, magnitudes = facts.graph, facts.shared(Magnitudes)
    if found := misscaled_input(magnitudes):
        use, cause, message = found
        # A straight line through one feature only needs a small learning rate, and `large_update` checks that.
        is_offset = abs(magnitudes.mean(use.input)) >= _OFFSET * magnitudes.spread(use.input)
        is_line = len(magnitudes.first_uses) == 1 == use.fan_in and not is_offset
        is_meant = (is_line and cause == "large") or _only_tries_backward(facts)
        models = facts.flow.modules_around(use.op)
        site = facts.flow.calling_site(models[-1], use.op) if models else user_site(graph, use.op)
        yield Report(message, use.name, cause, use.op, module_of(graph, use.op), site, is_meant)
        return
    if not facts.step_calls:
        return
    for loss in facts.shared(trained_losses):
        if loss.targets != "numbers" or loss.target is None:
            continue
        targets, predictions = magnitudes.rms(loss.target), magnitudes.rms(loss.scores)
        if targets >= max(_LARGE_TARGET, 100 * predictions):
            message = (
                f"The targets of {wording.as_written(graph, loss.op)} are about {targets:,.0f} in size, and the "
                f"predictions {predictions:.2g}. Standardise the targets, and undo that on the predictions."
            )
            yield report_at(graph, loss.op, message, None, "targets")
            return


def _only_tries_backward(facts: GraphFacts) -> bool:
    """Whether nothing is learnt, and backward starts from the sum or mean of a layer's result."""
    flow = facts.flow
    totals = [flow.maker(loss) for loss in facts.losses]
    is_plain = (op is not None and flow.name(op) in ("sum", "mean") and flow.layer(flow.input(op)) for op in totals)
    return bool(totals) and not facts.step_calls and all(is_plain)


def misscaled_input(magnitudes: Magnitudes) -> MisscaledInput | None:
    """The first layer whose data is out of scale."""
    graph = magnitudes.graph
    for use in magnitudes.first_uses:
        if graph.values[magnitudes.flow.origin(use.input)].role == "buffer" or not _is_data(magnitudes, use.input):
            continue
        size, mean, spread = magnitudes.rms(use.input), magnitudes.mean(use.input), magnitudes.spread(use.input)
        is_direct = False  # whether the layer learns from the data with no normalisation after it
        if (normalised := magnitudes.normalised(use)) is not None:
            # A normalisation fails to bring the size back only if its statistics were gathered on other data.
            stays_large = magnitudes.rms(normalised) >= _LARGE_INPUT
        else:
            is_direct = use.is_trained and spread > 0
            stays_large = is_direct and (
                magnitudes.rms(use.output) >= _LARGE_OUTPUT or magnitudes.peak(use.weight) == 0
            )
        can_judge = is_direct and magnitudes.flow.numel(use.input) >= _FEWEST_INPUTS
        if size >= _LARGE_INPUT and stays_large:
            cause, problem = "large", f"up to {magnitudes.peak(use.input):,.0f}, where its weights suit numbers near 1"
        elif can_judge and abs(mean) >= max(_OFFSET * spread, _LARGE_OUTPUT):
            cause, problem = "offset", "that are all nearly alike, so it can hardly tell examples apart"
        elif can_judge and magnitudes.peak(use.input) < _TINY_INPUT:
            cause, problem = "tiny", f"no larger than {magnitudes.peak(use.input):.2g}, which hardly change its output"
        else:
            continue
        if not magnitudes.is_fitted(use.op):
            advice = _STANDARDISE if use.is_trained else "Prepare the data as it was prepared for training."
            numbers = f"(mean {mean:.3g}, std {spread:.3g})"
            message = f"{wording.as_written(graph, use.op)} gets inputs {problem} {numbers}. {advice}"
            return MisscaledInput(use, cause, message)
    return None


def _is_data(magnitudes: Magnitudes, value: int) -> bool:
    """Whether no weight went into a tensor. An input may require a gradient, as in a physics-informed network."""
    flow = magnitudes.flow
    is_leaf = magnitudes.graph.values[flow.origin(value)].producer is None
    return value not in flow.predicted or (is_leaf and not magnitudes.is_weight(value))


@check(
    FindingKind(
        "weight_scale",
        "warning",
        "The weights of a model that has not learnt yet are badly initialised.",
        topic="values",
        needs=("backward", "check"),
        causes={
            "large": f"A layer magnifies its input {_LARGE_GAIN} times or more, as with weights from `torch.randn`.",
            "constant": "Two layers in a row each have one number for all weights, so their units stay alike.",
            "growing": f"A stack of layers without normalisation magnifies its input {_STACK_GROWTH} times or more.",
            "shrinking": f"The weights of such a stack shrink it {1 / _STACK_SHRINKING:,.0f} times or more.",
        },
        explains=_EFFECTS,
    )
)
def weight_scale(facts: GraphFacts) -> Iterator[Report]:
    magnitudes = facts.shared(Magnitudes)
    trained = [use for use in magnitudes.first_uses if use.is_trained]
    reports = _constant(magnitudes, trained)
    if not magnitudes.was_trained:  # training can make weights large or small, but not constant
        reports = itertools.chain(reports, _large(magnitudes, trained), _stacked(magnitudes, trained))
    yield from itertools.islice(reports, 1)


def _constant(magnitudes: Magnitudes, trained: list[WeightUse]) -> Iterator[Report]:
    for use in trained:
        if magnitudes.spread(use.weight) == 0 and magnitudes.flow.numel(use.weight) > use.fan_in:
            for after in (each for each in _fed_by(magnitudes, use) if magnitudes.spread(each.weight) == 0):
                message = (
                    f"All of `{use.name}` is {magnitudes.mean(use.weight):.3g} and all of `{after.name}` is "
                    f"{magnitudes.mean(after.weight):.3g}, so the units between them{magnitudes.line(use)} get equal "
                    f"gradients and never come to differ. Initialise `{use.name}` at random, as torch does by default."
                )
                yield report_at(magnitudes.graph, use.op, message, use.name, "constant")


def _large(magnitudes: Magnitudes, trained: list[WeightUse]) -> Iterator[Report]:
    if large := [use for use in trained if _is_too_large(magnitudes, use)]:
        use = large[0]
        others = f" So do {len(large) - 1} more layers." if len(large) > 2 else ""
        message = (
            f"`{use.name}`{magnitudes.line(use)} has weights of size {magnitudes.rms(use.weight):.2g} for "
            f"{use.fan_in:,} inputs, and turns numbers of size {magnitudes.rms(use.input):.2g} into "
            f"{magnitudes.rms(use.output):.3g}.{others} {_initialisation_advice(use)}"
        )
        # A linear model has one minimum, which it reaches from any start that is not far off.
        is_near = len(magnitudes.first_uses) == 1 and magnitudes.rms(use.output) < _LARGE_LINEAR_OUTPUT
        is_harmless = is_near or _only_tries_backward(magnitudes.facts)
        yield report_at(magnitudes.graph, use.op, message, use.name, "large", is_benign=is_harmless)


def _stacked(magnitudes: Magnitudes, trained: list[WeightUse]) -> Iterator[Report]:
    """Weights that are each only somewhat out of scale, in layers that feed one another."""
    stacks = {use.op: [use] for use in trained}  # the layers that lead up to each
    for use in trained:
        stacks |= {each.op: [*stacks[use.op], each] for each in _fed_by(magnitudes, use) if each.op in stacks}
    for stack in sorted(stacks.values(), key=len, reverse=True):
        first, last, middle = stack[0], stack[-1], stack[len(stack) // 2]
        if len(stack) < 3 or magnitudes.flow.is_in_library(first.op) or magnitudes.is_fitted(first.op):
            continue
        # The smallest gain is left out, since one layer may start near zero on purpose.
        gains = sorted(magnitudes.rms(use.weight) * math.sqrt(use.fan_in) for use in stack)[1:]
        typical, given, result = gains[len(gains) // 2], magnitudes.rms(first.input), magnitudes.rms(last.output)
        if typical >= _STACK_GAIN and result >= _STACK_GROWTH * max(given, 1) and magnitudes.normalised(last) is None:
            cause, effect = "growing", f"turn numbers of size {given:.2g} into {result:,.0f}"
        elif typical <= _SMALL_GAIN and 0 < math.prod(gains) <= _STACK_SHRINKING:
            cause, effect = "shrinking", f"pass on less than {math.prod(gains):.0e} of their input and of the gradient"
        else:
            continue
        message = (
            f"The {len(stack)} layers from `{first.name}` to `{last.name}`{magnitudes.line(first)} {effect}: "
            f"`{middle.name}` has weights of size {magnitudes.rms(middle.weight):.2g} for {middle.fan_in:,} inputs. "
            f"{_initialisation_advice(middle)}"
        )
        yield report_at(magnitudes.graph, first.op, message, first.name, cause)


def _fed_by(magnitudes: Magnitudes, use: WeightUse) -> list[WeightUse]:
    """The layers that read a layer's result, perhaps after an activation."""
    flow = magnitudes.flow
    activated = (flow.output(op) for op in flow.consumers(use.output) if flow.name(op) in _ACTIVATIONS)
    return [each for value in (use.output, *activated) for each in magnitudes.next_layers(value)]


def _initialisation_advice(use: WeightUse) -> str:
    return (
        f"Initialise with a std of 1/sqrt(inputs), here {use.fan_in**-0.5:.2g}, as `nn.init.kaiming_normal_` and "
        "torch's default roughly do."
    )


def _is_too_large(magnitudes: Magnitudes, use: WeightUse) -> bool:
    """A library's model is left alone, since some, such as T5, are trained with large weights."""
    size, output = magnitudes.rms(use.weight), magnitudes.rms(use.output)
    is_large = size >= _LARGE_WEIGHT and size * math.sqrt(use.fan_in) >= _LARGE_GAIN and output >= _LARGE_OUTPUT
    if not is_large or magnitudes.flow.is_in_library(use.op) or magnitudes.normalised(use) is not None:
        return False
    # Random features and a layer whose output the code scales down are large on purpose.
    readers = {magnitudes.flow.name(op) for op in magnitudes.flow.consumers(use.output)}
    return readers.isdisjoint({"sin", "cos", "mul", "div", "linalg_vector_norm"}) and not magnitudes.is_fitted(use.op)


@check(
    FindingKind(
        "initial_loss",
        "warning",
        "The first loss is far worse than that of guessing. It is `info` up to 20 above chance, which a trained "
        "classifier can reach on other data.",
        topic="values",
        needs=("check",),
        explains=("gradient_scale", "saturated_units"),
    )
)
def initial_loss(facts: GraphFacts) -> Iterator[Report]:
    graph, magnitudes = facts.graph, facts.shared(Magnitudes)
    firsts = set(facts.flow.first_per_expression(level.loss.op for level in magnitudes.levels))
    for loss, value, chance in (level for level in magnitudes.levels if level.loss.op in firsts):
        size = magnitudes.rms(loss.scores)
        if loss.targets == "numbers" and loss.target is not None:
            is_off = size >= 10 * max(1, magnitudes.rms(loss.target))
            is_certain = True
            evidence = f"Its predictions are {size:.3g} in size, and its targets {magnitudes.rms(loss.target):.2g}"
        else:
            is_off = value >= max(3 * chance, chance + 5) and not _is_cosine(magnitudes, loss.scores)
            is_certain = value >= chance + 20
            evidence = "The model is sure of wrong answers"
        if is_off:
            message = (
                f"The first loss of {wording.as_written(graph, loss.op)} is {value:.3g}, where guessing gives "
                f"{chance:.3g}. {evidence}. If it is untrained, make its last layer's weights smaller, and any "
                "factor after that."
            )
            yield report_at(graph, loss.op, message, None, is_benign=not is_certain)
            return


def _is_cosine(magnitudes: Magnitudes, scores: int) -> bool:
    """Contrastive and margin losses multiply the product of unit vectors by a large factor on purpose."""
    since_last_layer = magnitudes.flow.sources([scores], lambda op: op not in magnitudes.uses)
    return any(magnitudes.flow.name(op) == "linalg_vector_norm" for op in magnitudes.flow.producers(since_last_layer))


@check(
    FindingKind(
        "drowned_loss",
        "warning",
        f"Two tasks share weights, and in every step one's loss is {_DROWNED:,} times the other's, which is not "
        "weighted down and has not been learnt.",
        topic="values",
        needs=("backward", "check"),
        explains=("saturated_units",),
    )
)
def drowned_loss(facts: GraphFacts) -> Iterator[Report]:
    graph, flow, magnitudes = facts.graph, facts.flow, facts.shared(Magnitudes)
    unlearnt = {level.loss.op for level in magnitudes.levels if not magnitudes.is_fitted(level.loss.op)}
    sums: dict[object, list[list[int]]] = {}  # for each expression, the terms of each of its runs
    for root in sorted(facts.losses):
        if len(terms := _terms(facts, root)) > 1:
            sums.setdefault(expression_of(graph, _sum_in(facts, root)), []).append(terms)
    for runs in sums.values():
        terms = runs[0]
        large = max(terms, key=magnitudes.rms)
        maker = flow.maker(large) or 0
        # A likelihood that is summed over many elements has its weight by design, as in a VAE.
        is_summed = flow.name(maker) == "sum" or arguments(graph.ops[maker]).get("reduction") == REDUCTION_SUM
        if is_summed or not magnitudes.rms(large) >= _LARGE_LOSS:
            continue
        for small in terms:
            op = flow.maker(small)
            if op is None or op not in unlearnt or not _always_drowns(magnitudes, runs, large, small):
                continue
            shared = flow.sources([large]) & flow.sources([small])
            if use := next((use for use in magnitudes.uses.values() if use.is_trained and use.output in shared), None):
                message = (
                    f"{wording.source(graph, large)} gives {magnitudes.mean(large):,.0f} and is added to "
                    f"{magnitudes.mean(small):.3g} from {wording.as_written(graph, op)}, so `{use.name}` learns almost "
                    "only from the first. Standardise that one's targets, or weight it by about "
                    f"{magnitudes.rms(small) / magnitudes.rms(large):.0e}."
                )
                yield report_at(graph, flow.users(small)[0], message, use.name)
                return


def _always_drowns(magnitudes: Magnitudes, runs: list[list[int]], large: int, small: int) -> bool:
    """Whether the term `large` of the first run is far above the term `small`, and their places are so in every run."""
    first = runs[0]
    return all(
        len(run) == len(first)
        and magnitudes.rms(run[first.index(large)]) >= _DROWNED * magnitudes.rms(run[first.index(small)])
        for run in runs
    )


def _sum_in(facts: GraphFacts, value: int) -> int:
    """The operator that made a loss, before it was scaled as a whole."""
    flow, op = facts.flow, facts.flow.maker(value) or 0
    inputs = facts.graph.ops[op].inputs
    return _sum_in(facts, inputs[0]) if flow.name(op) in ("mul", "div") and flow.requires_grad(inputs[0]) else op


def _terms(facts: GraphFacts, root: int) -> list[int]:
    """The numbers that add up to a loss, and that each send a gradient."""
    flow, ops = facts.flow, facts.graph.ops
    terms = []
    waiting = list(ops[_sum_in(facts, root)].outputs[:1]) if ops else []
    while waiting:
        value = waiting.pop()
        op = flow.maker(value)
        if op is not None and flow.name(op) == "add" and "alpha" not in arguments(ops[op]):
            waiting += [each for each in ops[op].inputs if flow.requires_grad(each)]
        elif flow.numel(value) == 1:
            terms.append(value)
    return terms
