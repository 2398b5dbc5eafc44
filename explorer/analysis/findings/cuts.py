"""For each tensor of the forward pass, whether a gradient can reach it from a loss, and if not, what stops it."""

import enum
import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from explorer.analysis.exclusions import function_calls
from explorer.analysis.findings.dataflow import ITEM_OPS, tensors
from explorer.analysis.findings.facts import GraphFacts
from explorer.graph.arguments import arguments
from explorer.graph.flow import reads_data
from explorer.graph.model import Op

_DETACHES = ("aten.detach.default", "aten.detach_.default", "aten.detach_copy.default")
_NUMBER_ARGUMENTS = ("other", "value", "fill_value", "s")

NoGradientCause = Literal["frozen", "unused", "detach", "no_grad", "not_differentiable", "left_torch", "not_in_loss"]
FREEZING_CAUSES: tuple[NoGradientCause, ...] = ("frozen", "no_grad")  # the two usual ways to freeze part of a model


class PathState(enum.IntEnum):
    """What happens to the gradient on one path. If a tensor has several paths to a loss, the lowest state counts."""

    FLOWS = 0
    IN_FUNCTION = 1  # it goes through an autograd.Function, whose `backward` may return None
    CUT = 2
    SUSPECTED = 3  # it is probably cut by something that runs no operator


class GradientPath(NamedTuple):
    """A path from a tensor to a loss, with the first operator on it that stops the gradient."""

    state: PathState
    op: int = -1
    cause: NoGradientCause = "not_in_loss"  # the default applies if the path looks intact and no gradient came


def gradient_paths(facts: GraphFacts) -> dict[int, GradientPath]:
    """The best path to a loss for each tensor that a loss depends on."""
    return _PathSearch(facts).run()


class _PathSearch:
    """Goes through the forward operators from last to first, and extends the paths from outputs to inputs."""

    def __init__(self, facts: GraphFacts) -> None:
        graph = facts.graph
        self._facts, self._graph, self._flow = facts, graph, facts.flow
        outputs = (value for op in facts.differentiated for value in graph.ops[op].outputs)
        reached = [*facts.losses, *filter(facts.flow.requires_grad, outputs)]
        self._paths = dict.fromkeys(reached, GradientPath(PathState.FLOWS))
        # An updated parameter is still a leaf, so the operator that wrote it cuts no gradient.
        self._leaves = {value for state in graph.states for value in state.values}
        self._differentiable = {name for name, rule in graph.rules if rule.differentiable}
        self._gaps = {gap.value: gap for gap in graph.gaps if gap.cause in ("numpy", "python")}
        self._number_user = -1  # the next operator on the way to a loss that takes a number from Python

    def run(self) -> dict[int, GradientPath]:
        functions = function_calls(self._graph)
        for index, op in reversed(list(enumerate(self._graph.ops))):
            if op.phase not in ("forward", "recompute"):
                continue
            for alias in self._flow.aliases.get(index, ()):
                if alias in self._paths and alias not in self._leaves:
                    self._offer(self._flow.alias_sources(alias), self._paths[alias])
            for call in (self._graph.calls[each] for each in functions.get(index, ())):
                in_function = GradientPath(PathState.IN_FUNCTION, index, "not_differentiable")
                for path in (self._paths[value] for value in call.outputs if value in self._paths):
                    self._offer(tensors(call.inputs), max(path, in_function))
            if op.name in ITEM_OPS and self._may_come_back(index):
                self._offer(op.inputs[:1], GradientPath(PathState.SUSPECTED, index, "left_torch"))
            self._extend(index, op)
        return self._paths

    def _offer(self, values: Iterable[int], path: GradientPath) -> None:
        """Gives these tensors the path, unless they have a better one."""
        for value in values:
            self._paths[value] = min(self._paths.get(value, path), path)

    def _may_come_back(self, read: int) -> bool:
        """Whether the number from an `.item()` may go into the loss. A number that is logged is read after backward."""
        return self._number_user > read and self._facts.pass_of(read) == self._facts.pass_of(self._number_user)

    def _extend(self, index: int, op: Op) -> None:
        values = self._graph.values
        on_path = [value for value in op.outputs if value in self._paths and value not in self._leaves]
        if not on_path or not reads_data(op.name):
            return
        if _takes_python_number(op):
            self._number_user = index
        downstream = min(self._paths[value] for value in on_path)
        through = self._through(index, downstream, on_path)
        for value in op.inputs:
            self._offer([value], downstream if values[value].stop_gradient or op.internal else through)
        for gap in (self._gaps[value] for value in (*op.inputs, *op.outputs) if value in self._gaps):
            for value in gap.sources:
                producer = values[value].producer
                self._offer(
                    [value], GradientPath(PathState.CUT, gap.op if producer is None else producer, "left_torch")
                )

    def _through(self, index: int, downstream: GradientPath, on_path: list[int]) -> GradientPath:
        """The path from an operator's inputs, given the path `downstream` from its outputs `on_path`."""
        op, cut = self._graph.ops[index], max(PathState.CUT, downstream.state)
        if op.grad_mode != "on":
            return GradientPath(cut, index, "no_grad")
        if op.name in _DETACHES:
            # In `.detach().numpy()` the conversion is blamed, since removing the detach would not help.
            return downstream if downstream.cause == "left_torch" else GradientPath(cut, index, "detach")
        if any(map(self._flow.requires_grad, on_path)):  # true for the values of `topk`, and false for its indices
            return downstream
        if op.node is None and op.name in self._differentiable and all(map(self._flow.is_float, op.outputs)):
            return GradientPath(PathState.SUSPECTED, index, "not_in_loss")  # as after `detach_()`
        return GradientPath(cut, index, "not_differentiable")


def last_uses(facts: GraphFacts) -> dict[int, int]:
    """For each tensor, the last forward operator that used it or its descendants, among those that backward skipped."""
    flow, last = facts.flow, dict[int, int]()
    for index in reversed(flow.forward_ops):
        if index in facts.differentiated:
            continue
        for alias in flow.aliases.get(index, ()):
            if alias in last:
                last |= {value: max(last[alias], last.get(value, index)) for value in flow.alias_sources(alias)}
        op = facts.graph.ops[index]
        later = [last[value] for value in op.outputs if value in last] if reads_data(op.name) else []
        if later or not op.internal:
            for value in op.inputs:
                last[value] = max(*later, index, last.get(value, index))
    return last


def _takes_python_number(op: Op) -> bool:
    if op.name.startswith("aten.lift_fresh"):
        return True
    given = arguments(op)
    numbers = (given.get(name) for name in _NUMBER_ARGUMENTS)
    return any(isinstance(each, int | float) and not isinstance(each, bool) and math.isfinite(each) for each in numbers)
