"""What a box shows of itself: its totals, its result, and whether a gradient passes through it."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from explorer.analysis.arrays import NO_ID, Groups, Mask, arrays_of, running_counts, where
from explorer.analysis.measures import MEASURES, unknown_total
from explorer.analysis.view.box import Box
from explorer.analysis.view.hierarchy import Hierarchy
from explorer.analysis.view.layer_settings import layer_settings
from explorer.analysis.view.timing import SpeedFields
from explorer.graph.inventory import under_each_module
from explorer.graph.model import Graph, Severity, Value
from explorer.graph.view import Node

_NO_VALUE = Value(None, None, None, None)


class NodeBuilder:
    """Makes the `Node` of any box."""

    def __init__(self, tree: Hierarchy, severities: Mapping[Box, Severity]) -> None:
        graph, arrays = tree.graph, arrays_of(tree.graph)
        self._tree, self._severities = tree, severities
        positions, size = tree.op_positions, len(tree.boxes)
        totals = [(measure.name, measure.total.over(graph, positions, size)) for measure in MEASURES]
        totals = [(name, total) for name, total in totals if total is not unknown_total]
        self._field_totals = [(name, total) for name, total in totals if name in Node.__struct_fields__]
        self._other_totals = [(name, total) for name, total in totals if name not in Node.__struct_fields__]
        self._reached = _reached_by_gradients(graph)
        is_reached = np.zeros(len(graph.values), bool)
        is_reached[list(self._reached)] = True
        with_gradient = (arrays.phase == "backward") | ((arrays.phase != "optimizer") & arrays.returning(is_reached))
        is_plain = (arrays.phase == "forward") & (arrays.grad_mode != "function") & ~arrays.internal
        # For each position, how many operators of a kind lie in earlier boxes.
        self._ops = running_counts(positions, size)
        self._with_gradient = running_counts(positions[with_gradient], size)
        self._requiring_grad = running_counts(positions[is_plain & arrays.reading(arrays.requires_grad)], size)
        self._speed = SpeedFields(tree) if graph.timing or graph.compilation else None
        self.states = StateIndex(tree)

    def of(self, box: Box) -> Node:
        """A box as its parent shows it."""
        start, end, result = box.index, box.end, self.result(box)
        value = _NO_VALUE if result is None else self._tree.graph.values[result]
        parameters, frozen = (0, 0) if box.phase == "backward" else self.states.count(box)
        fields: dict[str, Any] = self._speed.of(box) if self._speed else {}
        for name, total in self._field_totals:
            fields[name] = total(start, end)
        for name, total in self._other_totals:
            if (amount := total(start, end)) is not None:
                fields["measures"] = (*fields.get("measures", ()), (name, amount))
        if box in self._severities:
            fields["severity"] = self._severities[box]
        if self._tree.failed is not None:
            fields["failed"] = box.holds(self._tree.failed)
        if box.iteration:
            fields["iteration"] = box.iteration
        if box.phase == "forward" and box.kind in ("module", "call") and box.is_primitive:
            fields["settings"] = layer_settings(self._tree.graph, self._tree.ops.between(start, end))
        ops, gradient = self._ops[end] - self._ops[start], self._gradient(box, value)
        return Node(
            box.key, box.kind, box.label, box.caption, len(box.children), box.phase, ops, parameters,
            frozen=frozen, dtype=value.dtype, device=value.device, gradient=gradient, **fields,
        )  # fmt: skip

    def result(self, box: Box) -> int | None:
        """The tensor that best stands for what a box made."""
        graph = self._tree.graph
        if box.call is not None and box.phase == "forward":
            for tensor in graph.calls[box.call].outputs:
                if tensor is not None:
                    return tensor
        last = self._tree.boxes[box.end - 1]
        if box.phase == "forward" and last.phase in ("backward", "optimizer"):  # a whole training step
            return None
        if last.op is None:
            return last.value
        op = graph.ops[last.op]
        # A call that ends by overwriting gradients or weights, as clipping does, has no one result.
        overwrites = op.writes and last is not box and box.phase == "forward"
        if overwrites and any(graph.values[at].role in ("gradient", "parameter") for at in op.writes):
            return None
        return op.outputs[0] if op.outputs else None

    def _gradient(self, box: Box, result: Value) -> Literal["flows", "cut", "none"]:
        if self._with_gradient[box.end] > self._with_gradient[box.index] or box.value in self._reached:
            return "flows"
        requires_grad = self._requiring_grad[box.end] > self._requiring_grad[box.index]
        return "cut" if requires_grad or (result.stop_gradient is False and not box.size) else "none"


class StateIndex:
    """The parameters and buffers of each box, as positions in `Graph.states`. Tied weights count once."""

    def __init__(self, tree: Hierarchy) -> None:
        graph = self._graph = tree.graph
        self._under = under_each_module(((s.name, *s.tied_to), at, at) for at, s in enumerate(graph.states))
        self._counts: dict[tuple[int, ...], tuple[int, int]] = {}
        state_of = np.full(len(graph.values), NO_ID)
        for index, state in enumerate(graph.states):
            state_of[list(state.values)] = index
        ops, inputs = arrays_of(graph).inputs
        is_state = (state_of[inputs] != NO_ID) & tree.is_drawn[ops]
        self._used: Groups[int] = Groups(len(tree.boxes), tree.op_positions[ops[is_state]], state_of[inputs[is_state]])

    def of(self, box: Box) -> Iterable[int]:
        """For a module, all the states that it owns, used or not. For any other box, the states that it used."""
        if box.kind == "root":
            return range(len(self._graph.states))
        if box.kind == "module":
            call = self._graph.calls[box.call or 0]
            if call.module and call.method is None and call.module in self._under:
                return self._under[call.module].values()
        used = self._used.between(box.index, box.end)
        return dict.fromkeys(used) if len(used) > 1 else used

    def count(self, box: Box) -> tuple[int, int]:
        """The number of elements in a box's parameters, and in those of them that are frozen."""
        if (indices := tuple(self.of(box))) not in self._counts:
            found = (self._graph.states[index] for index in reversed(indices))
            states = {state.alias_of or state.name: state for state in found if state.role == "parameter"}.values()
            frozen = sum(state.numel or 0 for state in states if state.stop_gradient)
            self._counts[indices] = sum(state.numel or 0 for state in states), frozen
        return self._counts[indices]


def _reached_by_gradients(graph: Graph) -> set[int]:
    """The tensors that got a gradient. If no backward ran, all those that require one."""
    arrays = arrays_of(graph)
    requiring, is_backward = set(where(arrays.requires_grad)), arrays.phase == "backward"
    if not is_backward.any():
        return requiring
    # Some gradients, such as that of `+`, need no operator, so walk back from the outputs whose gradients did run one.
    is_differentiated = np.isin(arrays.outputs.ops, arrays.forward_op[is_backward])
    reached = set(arrays.outputs.values[is_differentiated].tolist())
    for index in where(is_backward & (arrays.forward_op == NO_ID)):
        if graph.ops[index].node is None:  # it makes the first gradient, from the loss
            reached.update(graph.ops[index].inputs)
    passes_all: Mask = (arrays.grad_mode == "function") | arrays.internal
    for index in reversed(where(~is_backward & (passes_all | (arrays.grad_mode == "on")))):
        op = graph.ops[index]
        if not reached.isdisjoint(op.outputs):
            reached.update(op.inputs if passes_all[index] else requiring.intersection(op.inputs))
    return reached & requiring
