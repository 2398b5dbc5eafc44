"""`constant_term`: a part of a loss that trains nothing, although every parameter gets a gradient."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import STEPWISE
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.losses import gradients_in_losses
from explorer.graph.arguments import arguments
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.flow import expression_of, reads_data, user_site

_LEAD = "A term of the loss trains nothing: "
_TEXTS = {
    "left_torch": "it leaves torch at {op}, and a Python number has no gradient. Add the tensor itself.",
    "rebuilt": "{op} copies its numbers into a new tensor, which has no history. Join tensors with `torch.stack`.",
    "detach": "its gradient is cut by {op}. Compute it from the tensor itself.",
    "no_grad": "{op} ran with gradients off. Compute it outside `no_grad`.",
    "not_differentiable": "it goes through {op}, which has no gradient. Use a smooth stand-in, such as a probability.",
}
_SUMS = ("add", "sub", "rsub", "stack")


class _Cut(NamedTuple):
    """The operator that cuts a term off from its gradient."""

    op: int
    cause: str


@check(
    FindingKind(
        "constant_term",
        "warning",
        "A term of the loss is computed from parameters that learn, and sends them no gradient.",
        topic="gradients",
        needs=("backward",),
        causes={
            "left_torch": "It was added as a Python number, from `.item()` or `float()`.",
            "rebuilt": "It was copied by `torch.tensor([a, b])`.",
            "detach": "It passed through `.detach()` or `.data`.",
            "no_grad": "It was computed under `no_grad`.",
            "not_differentiable": "It passed through `argmax`, a comparison or a cast to integers.",
            "no_create_graph": "It is made of gradients that were computed without `create_graph=True`.",
        },
    )
)
def constant_term(facts: GraphFacts) -> Iterator[Report]:
    """One report for each expression that cuts a term. A parameter that gets no gradient at all is `no_gradient`."""
    graph = facts.graph
    causes = dict(_Terms(facts).cuts()) if facts.flow.named(*_SUMS) else {}
    for op in facts.flow.first_per_expression(sorted(causes)):
        text = wording.SAMPLED if wording.is_sample(graph, op) else _TEXTS[causes[op]]
        message = _LEAD + text.format(op=wording.as_written(graph, op))
        yield report_at(graph, op, message, graph.ops[op].name, causes[op])
    yield from without_create_graph(facts)


class _Terms:
    """Takes each loss apart into the numbers that were added up. `parts` are the numbers that get its gradient."""

    def __init__(self, facts: GraphFacts) -> None:
        self._facts, self._flow, self._graph = facts, facts.flow, facts.graph
        self._reads = [op for op in facts.flow.forward_ops if facts.graph.ops[op].read]
        self._rebuilt = {capture.value for capture in facts.graph.captures if capture.from_tensors}

    def cuts(self) -> Iterator[_Cut]:
        """Each operator that cuts a term."""
        flow, graph = self._flow, self._graph
        for loss in sorted(self._facts.losses):
            summed = flow.sources([loss], lambda op: graph.ops[op].node is not None and self._is_sum(op))
            parts = set(filter(flow.requires_grad, summed))
            sums = [op for op in flow.producers(parts) if flow.name(op) in _SUMS]
            for op in filter(self._is_sum, sums):
                number = arguments(graph.ops[op]).get("other")
                if isinstance(number, float) and (read := self._read_behind(number, op, parts)) is not None:
                    yield _Cut(read, "left_torch")
                for term in graph.ops[op].inputs:
                    if term not in parts and (cut := self._cut_behind(term, op, parts)):
                        yield cut
            for op in flow.producers(parts) if sums else ():  # `requires_grad=True` hides the cut, and mends nothing
                if flow.name(op) == "lift_fresh" and (cut := self._cut_by_copy(op, parts)):
                    yield cut

    def _is_sum(self, op: int) -> bool:
        """Whether an operator adds up or scales single numbers."""
        flow, inputs = self._flow, self._graph.ops[op].inputs
        if flow.name(op) in ("sum", "mean"):
            return flow.name(flow.maker(inputs[0])) == "stack"
        is_linear = flow.is_copy(op) or flow.name(op) in (*_SUMS, "neg", "mul", "div")
        return is_linear and all(flow.numel(value) == 1 for value in inputs)

    def _learns_elsewhere(self, value: int) -> bool:
        """Whether a tensor was computed from trainable parameters, all of which got a gradient by another path."""
        parameter_of = self._facts.parameter_of
        behind = (parameter_of[each] for each in self._flow.sources([value]) if each in parameter_of)
        return {state.gradient is not None for state in behind if not state.stop_gradient} == {True}

    def _reads_new_term(self, op: int, parts: set[int]) -> bool:
        """Whether an operator reads a term that the loss does not have already, unlike logging or a baseline."""
        given = filter(self._flow.requires_grad, self._graph.ops[op].inputs)
        copies = (each for value in self._graph.ops[op].inputs for each in self._flow.copies_behind(value))
        return parts.isdisjoint(copies) and parts.isdisjoint(self._flow.sources(given, self._is_sum))

    def _start_of_pass(self, op: int) -> int:
        """The first operator after the last backward pass before `op`."""
        earlier = self._facts.pass_of(op)
        return self._facts.backward_ops[earlier - 1] + 1 if earlier else 0

    def _read_behind(self, number: float, op: int, parts: set[int]) -> int | None:
        """The `.item()` of this pass that a number comes from. It may have been summed over a loop, and scaled."""
        ops, by_expression = self._graph.ops, defaultdict(list)
        first, end = (bisect.bisect_left(self._reads, moment) for moment in (self._start_of_pass(op), op))
        for read in self._reads[first:end]:
            by_expression[expression_of(self._graph, read)].append(read)
        for *others, last in by_expression.values():
            numbers = ops[last].read or 0.0, sum(ops[read].read or 0.0 for read in (*others, last))
            is_source = any(_is_multiple(number, each) for each in numbers)
            if is_source and self._reads_new_term(last, parts) and self._learns_elsewhere(self._flow.input(last)):
                return last
        return None

    def _cut_behind(self, term: int, added: int, parts: set[int]) -> _Cut | None:
        """The first operator of this pass to cut a term that requires no gradient off from a tensor that does."""
        flow, ops, start = self._flow, self._graph.ops, self._start_of_pass(added)

        def is_constant(op: int) -> bool:
            return not any(map(flow.requires_grad, ops[op].inputs))

        behind = flow.producers(flow.sources([term], lambda op: op >= start and is_constant(op)))
        makers = (flow.maker(value) for op in behind for value in (*ops[op].inputs, *ops[op].outputs))
        if any(flow.name(op) in ("max", "amax") for op in makers):  # a stable logsumexp adds its shift back
            return None
        for op in behind:
            if op < start or ops[op].phase != "forward" or not reads_data(ops[op].name):
                continue
            if flow.name(op) == "lift_fresh" and (cut := self._cut_by_copy(op, parts)):
                return cut
            if not is_constant(op):
                if not (self._reads_new_term(op, parts) and self._learns_elsewhere(term)):
                    return None
                if flow.name(op) == "detach":
                    return _Cut(op, "detach")
                return _Cut(op, "not_differentiable" if ops[op].grad_mode == "on" else "no_grad")
        return None

    def _cut_by_copy(self, op: int, parts: set[int]) -> _Cut | None:
        """The cut, if `torch.tensor` was given tensors, or a number that its own line had just read."""
        flow, graph, start = self._flow, self._graph, self._start_of_pass(op)
        if op > start and graph.ops[op - 1].read is not None and user_site(graph, op) == user_site(graph, op - 1):
            is_cut = self._reads_new_term(op - 1, parts) and self._learns_elsewhere(graph.ops[op - 1].inputs[0])
            return _Cut(op - 1, "left_torch") if is_cut else None
        if self._rebuilt.isdisjoint(graph.ops[op].inputs):
            return None
        made = (value for each in graph.ops[start:op] for value in each.outputs if flow.numel(value) == 1)
        dropped = [value for value in made if flow.requires_grad(value) and not flow.users(value)]
        return _Cut(op, "rebuilt") if dropped and self._learns_elsewhere(dropped[-1]) else None


def _is_multiple(number: float, read: float) -> bool:
    """Whether `number` is `read` times or over a factor of a few digits. A round `read` may match by chance."""
    if not number or not read or not math.isfinite(number) or _is_round(read):
        return False
    return _is_round(number / read) or _is_round(read / number)


def _is_round(number: float) -> bool:
    return math.isclose(number, float(f"{number:.3g}"), rel_tol=1e-12)


def without_create_graph(facts: GraphFacts) -> Iterator[Report]:
    """A report for each line whose gradients have no graph, and are made into a term of a loss."""
    graph, lines = facts.graph, set()
    for call, gradient in facts.shared(gradients_in_losses):
        if call.site in lines or facts.flow.requires_grad(gradient) or (op := _as_term(facts, gradient)) is None:
            continue
        lines.add(call.site)
        message = (
            f"{_LEAD}it is made of the gradient from `{call.name}`{wording.at_line(graph, call.site)}, which has no "
            "graph of its own. Get it from `torch.autograd.grad(..., create_graph=True)`."
        )
        yield Report(message, call.name, "no_create_graph", op, call.module, call.site)


def _as_term(facts: GraphFacts, gradient: int) -> int | None:
    """The operator that adds a gradient into a loss. A gradient that weighs a term or perturbs an input is no term."""
    flow, ops = facts.flow, facts.graph.ops

    def stays_constant(op: int) -> bool:
        is_smooth = flow.name(op) not in ("detach", *STEPWISE) and ops[op].grad_mode == "on"
        is_float = all(map(flow.is_float, ops[op].outputs))
        return is_smooth and is_float and not any(map(flow.requires_grad, ops[op].inputs))

    # Under `torch.func.grad` nothing is seen to require a gradient, and the next step's loss would seem to be a term.
    roots = {root for call in facts.backward_calls if call.action == "backward" for root in call.inputs}
    losses = facts.losses if facts.backward_refused else roots
    for op in flow.following([gradient], stays_constant):
        if stays_constant(op) and not losses.isdisjoint(ops[op].outputs):
            return op
        is_added = flow.name(op) in ("add", "sub", "stack", "mse_loss") and any(map(flow.requires_grad, ops[op].inputs))
        if is_added and not facts.in_loss.isdisjoint(ops[op].outputs) and not flow.reaches_layer(op):
            return op
    return None
