"""Why a parameter's result stops short of the loss, where no operator cuts it. Each reason has its own repair."""

import functools
from typing import NamedTuple

from explorer.analysis.findings import wording
from explorer.analysis.findings.facts import GraphFacts
from explorer.analysis.findings.intent import Intent
from explorer.graph.flow import module_of
from explorer.graph.model import Call, State

REBUILT = "{op} copies its numbers into a new tensor, which has no history. Join tensors with `torch.stack` instead."
AVERAGE = "it follows other weights as a moving average, and needs none. Say so with `requires_grad_(False)`."
_LEAD = "the result does not reach the loss. It was last used by {op}"
_APART = _LEAD + ", apart from training. If it is only evaluated, run it under `torch.no_grad()`."
_SPARE = (
    "`{model}` returns its result, and the loss uses only that model's other outputs. If it is not needed, freeze it "
    "with `requires_grad_(False)` or leave it out."
)
_NEW_LEAF = (
    "the result of {op} loses its history on the way to {user}, as in `nn.Parameter(t)`, `detach_()` or `tolist()`. "
    "Pass on the tensor itself. To use it as a layer's weight, call the function, as in `F.linear(x, weight)`."
)
_BYPASSED = _LEAD + ", and {other} reads the same input as this layer does. Pass it this result in that input's place."
_TERM = _LEAD + ", as a single number. If that is a term of the loss, add the tensor to the loss."
_DROPPED = _LEAD + ", and then dropped. Assign it and pass it on, or remove the layer."


class Explanation(NamedTuple):
    """Why a result stops short of the loss."""

    text: str
    is_benign: bool = False


class DeadEnds:
    """Explains `last`, the last operator that used a parameter's result."""

    def __init__(self, facts: GraphFacts) -> None:
        self._facts, self._flow, self._graph = facts, facts.flow, facts.graph

    def rebuilding_op(self, state: State, last: int | None) -> int | None:
        """The `torch.tensor([a, b])` on the way to a loss that took the result of `last`, or the parameter itself."""
        graph, flow, copies = self._graph, self._flow, self._rebuilding_ops
        # Only a single number can be a member of such a list.
        if last is None:
            return next((op for op in copies if state.numel == 1 and module_of(graph, op) == state.module), None)
        if not graph.ops[last].outputs or flow.numel(flow.output(last)) != 1:
            return None
        copy = next((op for op in copies if op > last), None)
        return copy if copy is not None and self._facts.pass_of(copy) == self._facts.pass_of(last) else None

    def explain(self, state: State, last: int, *, is_meant: bool) -> Explanation:
        """What to tell the user. `is_meant` says that the parameter is evidently not meant to learn."""
        flow, graph = self._flow, self._graph
        op = wording.as_written(graph, last)
        if is_meant:
            is_average = self._facts.shared(Intent).is_averaged(state)
            return Explanation(AVERAGE if is_average else _APART.format(op=op), is_benign=True)
        if (user := self._user_after_cut(last)) is not None:
            return Explanation(_NEW_LEAF.format(op=op, user=wording.as_written(graph, user)))
        if model := self._model_with_spare_output(last):
            return Explanation(_SPARE.format(model=model.module), is_benign=True)
        if flow.numel((graph.ops[last].outputs or graph.ops[last].inputs)[0]) == 1:
            return Explanation(_TERM.format(op=op))
        if (other := self._bypassing_layer(state, last)) is not None:
            return Explanation(_BYPASSED.format(op=op, other=wording.as_written(graph, other)))
        return Explanation(_DROPPED.format(op=op))

    def _is_in_loss(self, op: int) -> bool:
        return not self._facts.in_loss.isdisjoint(self._graph.ops[op].outputs)

    def _user_after_cut(self, last: int) -> int | None:
        """The operator on the way to a loss that read the result, or a tensor rebuilt from it, without its history."""
        users = [op for value in self._graph.ops[last].outputs for op in self._flow.users(value)]
        users += [gap.op for gap in self._graph.gaps if gap.cause == "python" and gap.op == last + 1]
        return next(filter(self._is_in_loss, [*users, last]), None)

    def _model_with_spare_output(self, last: int) -> Call | None:
        """A library's model that returns the result beside others that the loss uses, as BERT does its pooler's."""
        if not self._flow.is_in_library(last):
            return None
        results = set(self._graph.ops[last].outputs)
        returning = (call for call in self._flow.modules_around(last) if not results.isdisjoint(call.outputs))
        return next((call for call in returning if not self._facts.in_loss.isdisjoint(call.outputs)), None)

    def _bypassing_layer(self, state: State, last: int) -> int | None:
        """A later layer on the way to the loss that reads what the parameter's layer read."""
        flow, graph = self._flow, self._graph
        uses = (op for value in state.values for op in flow.consumers(value) if op <= last and graph.ops[op].outputs)
        layer = max(filter(None, (flow.layer(flow.output(op)) for op in uses)), default=None)
        if layer is None:
            return None
        for op in flow.consumers(flow.origin(layer.input)):
            if op > last and self._is_in_loss(op) and flow.layer(flow.output(op)):
                return op if self._facts.pass_of(op) == self._facts.pass_of(last) else None
        return None

    @functools.cached_property
    def _rebuilding_ops(self) -> list[int]:
        flow = self._flow
        built = {capture.value for capture in self._graph.captures if capture.from_tensors}
        return [op for op in flow.named("lift_fresh") if flow.input(op) in built and self._is_in_loss(op)]
