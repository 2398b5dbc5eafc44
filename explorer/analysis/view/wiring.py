"""The tensors that pass between the innermost boxes, and the borders that they cross on the way."""

from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from explorer.analysis.arrays import NO_ID, Groups, Ids, Mask, arrays_of, id_array, mask, object_array, where
from explorer.analysis.uses import tensor_uses
from explorer.analysis.view.box import Box
from explorer.analysis.view.hierarchy import Hierarchy
from explorer.graph.flow import EdgeKind

STATE_ROLES = frozenset({"parameter", "buffer", "optimizer_state"})


class Wire(msgspec.Struct, gc=False):
    """One use of a tensor by a leaf box. `source` is None if no box made the tensor, as for a parameter."""

    source: Box | None
    target: Box
    tensor: int
    kind: EdgeKind
    argument: str = ""
    # Saved tensors, finished gradients and state pass between phases by the hundred, so they share one line.
    is_bundled: bool = False


class Wiring:
    """The wires of a hierarchy.

    Autograd stores and fetches tensors with `detach` operators of its own, which are not drawn. A wire skips them, and
    carries the original tensor.
    """

    def __init__(self, tree: Hierarchy) -> None:
        graph, arrays = tree.graph, arrays_of(tree.graph)
        self._tree = tree
        self.originals = list(range(len(graph.values)))  # by tensor: itself, or the one that autograd detached
        for index in where(arrays.internal):
            op = graph.ops[index]
            for detached in op.outputs if op.inputs else ():
                self.originals[detached] = self.originals[op.inputs[0]]

        makers = self.maker_positions = np.append(tree.op_positions, NO_ID)[arrays.producer]
        for box in tree.without_ops:
            if box.value is not None and box.kind != "output":
                makers[box.value] = box.index
        boxes = object_array([*tree.boxes, None])  # `NO_ID` picks the None
        self.makers: list[Box | None] = boxes[makers].tolist()  # by tensor

        in_backward = mask([box.phase == "backward" for box in tree.boxes])
        self._targets, self._tensors, self._kinds, arguments = self._columns(in_backward)
        self._sources = makers[self._tensors]
        is_state = mask([value.role in STATE_ROLES for value in graph.values])[self._tensors]
        leaves_backward = in_backward[self._sources] & ~in_backward[self._targets] & (self._sources != NO_ID)
        is_bundled = (self._kinds == "saved") | is_state | leaves_backward
        columns = boxes[self._sources], boxes[self._targets], self._tensors, self._kinds, arguments, is_bundled
        self._wires = object_array(list(map(Wire, *(column.tolist() for column in columns))))

    def _columns(self, in_backward: Mask) -> tuple[Ids, Ids, NDArray[Any], NDArray[Any]]:
        """The wires' targets, tensors, kinds and arguments, sorted by the position of the target."""
        tree, arrays, uses = self._tree, arrays_of(self._tree.graph), tensor_uses(self._tree.graph)
        tensors, kinds = id_array(self.originals)[uses.tensor], uses.kind
        is_fetched = (tensors != uses.tensor) & (arrays.role != "gradient")[tensors]
        kinds[is_fetched & in_backward[tree.op_positions[uses.target]]] = "saved"

        drawn = tree.is_drawn[uses.target]
        reads = [(box.index, self.originals[tensor]) for box in tree.without_ops for tensor in box.reads]
        targets = np.append(tree.op_positions[uses.target[drawn]], id_array([position for position, _ in reads]))
        tensors = np.append(tensors[drawn], id_array([tensor for _, tensor in reads]))
        kinds = np.append(kinds[drawn], object_array(["data"] * len(reads)))
        arguments = np.append(uses.argument[drawn], object_array([""] * len(reads)))
        order = np.argsort(targets, kind="stable")
        return targets[order], tensors[order], kinds[order], arguments[order]

    @cached_property
    def entering(self) -> Groups[Wire]:
        """By a box's position, the wires that end inside the box and do not start there."""
        return self._tree.crossings(self._wires, self._targets, lowest=self._sources, highest=self._sources)

    @cached_property
    def leaving(self) -> Groups[int]:
        """By a box's position, its operators' results that are read outside it, or left in a variable.

        Being saved for backward does not count as being read.
        """
        tree, count, past_the_end = self._tree, len(self.makers), len(self._tree.boxes)
        is_read = self._kinds != "saved"
        first_reader, last_reader = np.full(count, past_the_end), np.full(count, -1)
        np.minimum.at(first_reader, self._tensors[is_read], self._targets[is_read])
        np.maximum.at(last_reader, self._tensors[is_read], self._targets[is_read])
        last_reader[list(self.variables)] = past_the_end

        ops, results = arrays_of(tree.graph).outputs
        positions, results = tree.op_positions[ops[tree.is_drawn[ops]]], results[tree.is_drawn[ops]]
        order = np.argsort(positions, kind="stable")
        positions, results = positions[order], results[order]
        return tree.crossings(results, positions, lowest=first_reader[results], highest=last_reader[results])

    @cached_property
    def readers(self) -> Groups[Wire]:
        """By tensor, the wires that carry it."""
        return Groups(len(self.makers), self._tensors, self._wires)

    def uses_of(self, tensors: list[int]) -> Groups[int]:
        """By a leaf's position, those of `tensors` that the leaf reads."""
        is_wanted = np.isin(self._tensors, tensors)
        return Groups(len(self._tree.boxes), self._targets[is_wanted], self._tensors[is_wanted])

    def reachable(self, start: Box, *, upstream: bool) -> set[Box]:
        """The leaves outside a box that feed it, or that it feeds, however indirectly."""
        next_to: dict[Box, list[Box]] = {}
        for wire in self._wires:
            if wire.source is not None:
                near, far = (wire.target, wire.source) if upstream else (wire.source, wire.target)
                next_to.setdefault(near, []).append(far)
        frontier, found = self._tree.inside(start), set()
        while frontier:
            for leaf in next_to.get(frontier.pop(), ()):
                if leaf not in found and not start.holds(leaf):
                    found.add(leaf)
                    frontier.append(leaf)
        return found

    @cached_property
    def variables(self) -> dict[int, str]:
        """By tensor, the first variable in which the traced code left it."""
        return {tensor: name for name, tensor in reversed(self._tree.graph.variables)}

    def given_name(self, tensor: int) -> str | None:
        """The user's name for a tensor, or else the label of the module that returned it."""
        if name := self.variables.get(tensor) or self._tree.graph.values[tensor].name or self._names.get(tensor):
            return name
        return self._returned_by[tensor].name if tensor in self._returned_by else None

    def name(self, tensor: int) -> str:
        """A tensor's given name, or else the label of the call that made it."""
        if name := self.given_name(tensor):
            return name
        role, maker = self._tree.graph.values[tensor].role, self.makers[tensor]
        return role if maker is None or role == "gradient" else user_level(maker).name

    @cached_property
    def gradients(self) -> dict[int, str]:
        """Each tensor that backward left in a `.grad`, with its name, in running order."""
        graph, arrays = self._tree.graph, arrays_of(self._tree.graph)
        made_in_backward = where((arrays.role == "gradient") & arrays.made_by(arrays.phase == "backward"))
        names = {tensor: name for tensor in made_in_backward if (name := graph.values[tensor].name)}
        for state in graph.states:
            if state.gradient is not None and graph.values[state.gradient].producer is not None:
                names[state.gradient] = f"{state.name}.grad"
        return {tensor: names[tensor] for tensor in sorted(sorted(names), key=arrays.producer.tolist().__getitem__)}

    @cached_property
    def _names(self) -> dict[int | None, str]:
        names = {capture.value: capture.name for capture in self._tree.graph.captures}
        return names | {self.originals[tensor]: name for tensor, name in self.gradients.items()}

    @cached_property
    def _returned_by(self) -> dict[int | None, Box]:
        """By tensor, the innermost module that returned it."""
        calls = self._tree.graph.calls
        return {tensor: box for box in self._tree.modules for tensor in calls[box.call or 0].outputs}


def user_level(box: Box) -> Box:
    """The call that the user wrote, for an operator that is only a part of that call. Any other box is returned."""
    if box.kind != "op":
        return box
    outer = box.parent
    while outer is not None and outer.kind not in ("call", "module", "function", "update"):
        outer = outer.parent
    return outer if outer is not None and outer.is_primitive else box
