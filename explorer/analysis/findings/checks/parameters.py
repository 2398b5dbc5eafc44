"""`frozen_but_updated` and `shared_layer`: weights that move although they look frozen, or look like several."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import BATCH_NORMS, tensors
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.gradient_log import Gradient
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.flow import enclosing_calls
from explorer.graph.model import Call, Graph, Optimizer

_POSITION = re.compile(r"\.\d+(?=\.|$)|\[\d+\]")


@check(
    FindingKind(
        "frozen_but_updated",
        "warning",
        "An optimizer changes weights that the code tried to freeze.",
        topic="update",
        needs=("backward", "optimizer"),
        causes={
            "old_gradient": "`requires_grad` is off, but the parameter still has a `.grad`.",
            "no_effect": "`requires_grad` was set on a module, or misspelt on a tensor.",
            "masked": "Entries of the gradient are set to zero, and momentum or weight decay moves them. This needs "
            "`--check`.",
        },
        per_parameter=True,
        observations=("masked_gradient",),
    )
)
def frozen_but_updated(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    for optimizer in (each for each in graph.optimizers if each.frozen or each.marked_frozen):
        marks, frozen = dict(optimizer.marked_frozen), set(optimizer.frozen)
        for applied in facts.gradient_log.applied_by(optimizer):
            gradient, name, site = applied.gradient, applied.gradient.parameter, applied.update.site
            steps = f"`{optimizer.name}` goes on updating{wording.at_line(graph, site)}"
            is_first = name in frozen  # only a parameter's first step is judged
            frozen.discard(name)
            if is_first and _moves(facts, optimizer, gradient):
                message = (
                    f"`requires_grad` is off for `{name}`, but an old `.grad` is left, so {steps}. "
                    "Set `.grad` to None when you freeze a parameter."
                )
                yield Report(message, name, "old_gradient", applied.op, site=site)
            elif name in marks and gradient.where("add"):
                message = (
                    f"`{marks.pop(name)} = False` does not freeze `{name}`: it sets an attribute that torch never "
                    f"reads, so {steps}. Call `requires_grad_(False)`."
                )
                yield Report(message, name, "no_effect", applied.op, site=site)
    for seen in facts.observed("masked_gradient"):
        if (moved := seen.number("moved")) and seen.op is not None:
            name = str(graph.values[seen.values[0]].name)
            message = (
                f"The gradient of `{name}` is set to zero{wording.at_op(graph, seen.op)} for "
                f"{seen.number('masked'):,.0f} entries, and the step still moved {moved:,.0f} of them by up to "
                f"{seen.number('largest'):.2g}, through momentum or weight decay. To freeze them, copy their old "
                "values back after each step."
            )
            yield report_at(graph, seen.op, message, name, "masked")


def _moves(facts: GraphFacts, optimizer: Optimizer, gradient: Gradient) -> bool:
    """Whether an old gradient moves a frozen parameter by mistake.

    Plain SGD does nothing with zeros, and a gradient that the code fills in by hand is meant to be applied.
    """
    own = [each for each in facts.gradient_log.gradients if each.parameter == gradient.parameter]
    if any(each.where("write", "sync") for each in own):
        return False
    is_zero = not gradient.where("add") and any(each.start == "zeroed" for each in own)
    return optimizer.has_state or optimizer.has_weight_decay or not is_zero


@check(
    FindingKind(
        "shared_layer",
        "warning",
        "One trained layer is used where the code reads like several.",
        topic="update",
        needs=("backward",),
        causes={
            "repeated": "It fills several positions of one list, as `[layer] * 3` does. This is `info` unless one "
            "position feeds the next, or they get the same input.",
            "batch_norm": "One BatchNorm follows different layers in a forward pass, so its running statistics mix.",
        },
    )
)
def shared_layer(facts: GraphFacts) -> Iterator[Report]:
    yield from _repeated(facts)
    yield from _shared_norms(facts)


def _repeated(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    # A shared parameter of a single number is left out: it is the slope of a PReLU that is used throughout.
    shared = dict.fromkeys(
        positions
        for state in graph.states
        if state.tied_to and state.gradient is not None and state.numel != 1
        if (positions := _positions(state.name, state.tied_to))
    )
    for positions in shared:
        inside = (state for state in graph.states if state.role == "parameter" and state.name.startswith(positions))
        calls = [call for call in facts.module_calls if call.phase == "forward" and f"{call.module}." in positions]
        if len(calls) < 2 or calls[0].name != calls[1].name or not all(state.tied_to for state in inside):
            continue
        first, second = calls[:2]
        is_suspect = first.inputs == second.inputs or _feeds(facts, first, second)
        names = [f"`{position[:-1]}`" for position in positions]
        listed = f"{names[0]} and {names[1]}" if len(names) == 2 else f"{names[0]} to {names[-1]}"
        op = min(second.start, len(graph.ops) - 1)
        message = (
            f"{listed} are one `{first.name}`, so {len(names)} positions train one set of weights"
            f"{wording.at_op(graph, op)}. Unless that is meant, build a layer for each, as in "
            "`[Layer() for _ in range(n)]`."
        )
        yield report_at(graph, op, message, positions[0][:-1], "repeated", is_benign=not is_suspect)


def _positions(name: str, others: tuple[str, ...]) -> tuple[str, ...]:
    """The prefixes, such as `model.layers.0.`, of the names that differ from `name` only in one position."""
    for found in _POSITION.finditer(name):
        head, tail = name[: found.start()], name[found.end() :]
        pattern = re.compile(f"{re.escape(head)}(?:{_POSITION.pattern}){re.escape(tail)}")
        if tail and (siblings := [other for other in others if pattern.fullmatch(other)]):
            return tuple(f"{each.removesuffix(tail)}." for each in (name, *siblings))
    return ()


def _feeds(facts: GraphFacts, first: Call, second: Call) -> bool:
    """Whether the inputs of the second call were computed from the outputs of the first."""
    inputs = set(tensors(second.inputs))
    return not (inputs | facts.flow.ancestors(inputs)).isdisjoint(first.outputs)


def _shared_norms(facts: GraphFacts) -> Iterator[Report]:
    graph, flow = facts.graph, facts.flow
    weighted = {state.module for state in graph.states if state.role == "parameter"}
    # By running mean and by the call of the model around it: the first use after each layer.
    uses: dict[tuple[str | None, int], dict[str, int]] = defaultdict(dict)
    for index in flow.named(*BATCH_NORMS):
        op, mean = graph.ops[index], flow.operand(index, "running_mean")
        if op.writes and mean is not None:
            layer = _layer_before(graph, op.inputs[0], weighted)
            modules = [at for at in enclosing_calls(graph.calls, op.call) if graph.calls[at].kind == "module"]
            if layer and len(modules) > 1:
                uses[graph.values[mean].name, modules[-1]].setdefault(layer, index)
    shared = {name: layers for (name, _), layers in uses.items() if name and len(layers) > 1}
    for name, layers in shared.items():
        (before, first), (after, second) = itertools.islice(layers.items(), 2)
        if flow.output(first) in flow.ancestors([flow.input(second)]) | {flow.input(second)}:
            norm = name.rpartition(".")[0]
            message = (
                f"`{norm}` normalises the results of both `{before}` and `{after}`"
                f"{wording.at_op(graph, second)}. Its running statistics mix the two, so the model "
                "will compute something else after `eval()`. Give each layer a BatchNorm of its own."
            )
            yield report_at(graph, second, message, norm, "batch_norm")


def _layer_before(graph: Graph, value: int, weighted: set[str | None]) -> str | None:
    """Which of the `weighted` modules made a tensor, looking through operators of one input, such as activations."""
    while (producer := graph.values[value].producer) is not None:
        op = graph.ops[producer]
        if graph.calls[op.call].kind == "module" and graph.calls[op.call].module in weighted:
            return graph.calls[op.call].module
        if len(op.inputs) != 1:
            break
        value = op.inputs[0]
    return None
