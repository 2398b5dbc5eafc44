"""Parameters and buffers as the inspector lists them. In a training loop, each box sees those of its own step."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from explorer.analysis.arrays import NO_ID, Groups, id_array
from explorer.analysis.view.box import Box
from explorer.analysis.view.hierarchy import Hierarchy
from explorer.analysis.view.wiring import Wiring, user_level
from explorer.analysis.view.wording import tensor_text
from explorer.graph.model import State, Value
from explorer.graph.view import Link, TensorInfo

GRADIENT_LINK = "gradient"  # the link from a parameter's row to the box that computed its gradient


class _Timeline(NamedTuple):
    """Some tensors in running order, and the operator that made each."""

    tensors: list[int]
    ops: list[int]


class StateInfos:
    """Finds the version, the gradient and the update of a parameter that belong to a box."""

    def __init__(self, tree: Hierarchy, wiring: Wiring) -> None:
        self._graph, self._wiring = tree.graph, wiring
        self._rows: dict[tuple[int, int | None, int | None, int | None], TensorInfo] = {}
        self._timelines: dict[int, tuple[_Timeline, _Timeline]] = {}  # by state: its new versions, and its gradients
        self._gradients: defaultdict[str, list[int]] = defaultdict(list)  # by name
        for gradient, name in wiring.gradients.items():
            self._gradients[name].append(gradient)
        # Autograd may store a gradient in another box than the one that computed it. Both boxes list it.
        stored = id_array(list(wiring.gradients))
        computed = id_array([wiring.originals[gradient] for gradient in wiring.gradients])
        positions, tensors = wiring.maker_positions[np.append(stored, computed)], np.append(computed, computed)
        order = np.argsort(tensors)
        order = order[positions[order] != NO_ID]
        self._left: Groups[int] = Groups(len(tree.boxes), positions[order], tensors[order])

    def gradients_inside(self, box: Box) -> list[int]:
        """The tensors that a box left in a `.grad`."""
        return list(dict.fromkeys(self._left.between(box.index, box.end)))

    def row(self, index: int, box: Box, start: int) -> TensorInfo:
        """`Graph.states[index]` as it was when `box` began, which was at operator `start`."""
        state = self._graph.states[index]
        if index not in self._timelines:
            self._timelines[index] = self._timeline(state.values), self._timeline(self._gradients[f"{state.name}.grad"])
        written, gradients = self._timelines[index]
        done = bisect_left(written.ops, start)
        version = written.tensors[done - 1] if done else next(iter(state.values), None)
        at = bisect_left(gradients.ops, start)  # the next gradient
        if box.phase == "optimizer":  # a step uses the one before
            at -= 1
        gradient = gradients.tensors[at] if 0 <= at < len(gradients.ops) else None
        update = written.tensors[done] if done < len(written.ops) else None
        if update is not None and state.role == "parameter":  # a step can write several times, as AdamW does
            following = bisect_left(gradients.ops, written.ops[done] + 1)
            end = gradients.ops[following] if following < len(gradients.ops) else len(self._graph.ops)
            update = written.tensors[bisect_left(written.ops, end) - 1]
        key = index, version, gradient, update
        if (row := self._rows.get(key)) is None:
            row = self._rows[key] = self._describe(state, version, gradient, None if update == version else update)
        return row

    def _timeline(self, tensors: Iterable[int]) -> _Timeline:
        """The timeline of those of `tensors` that the traced code made."""
        values = self._graph.values
        made = sorted([(op, tensor) for tensor in tensors if (op := values[tensor].producer) is not None])
        return _Timeline([tensor for _, tensor in made], [op for op, _ in made])

    def _describe(self, state: State, version: int | None, gradient: int | None, update: int | None) -> TensorInfo:
        links = []
        for label, tensor in (GRADIENT_LINK, gradient), ("update", update):
            if tensor is not None and (maker := self._wiring.makers[tensor]) is not None:
                links.append(Link(user_level(maker).key, label))
        tied = ", ".join(filter(None, (state.alias_of, *state.tied_to)))
        notes = (f"tied to {tied}" if tied else "", "" if state.values else "not used")
        meta = tensor_text(Value(state.shape, state.dtype, state.stop_gradient, state.device))
        stats = None if version is None else self._graph.values[version].stats
        note = "; ".join(filter(None, notes))
        return TensorInfo(version, state.name, meta, state.role, state.nbytes, stats, tuple(links), note)
