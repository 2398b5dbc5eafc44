"""Compares the statistics of all tensors that correspond in two aligned traces."""

import math
from typing import Literal, NamedTuple

from explorer.analysis.comparison.alignment import AlignedPair, outer_pairs
from explorer.analysis.comparison.compared_trace import ComparedTrace
from explorer.analysis.comparison.states import StatePair, pair_states
from explorer.analysis.comparison.statistics import StatsComparer
from explorer.analysis.view.box import Box
from explorer.analysis.view.wiring import user_level
from explorer.graph.model import State

MismatchKind = Literal["input", "state", "result", "variable"]


class Mismatch(NamedTuple):
    """Two tensors that correspond and differ. A gradient may be missing on one side."""

    kind: MismatchKind
    moment: float  # its position among the left trace's operators, for ordering. Inputs come before 0
    boxes: tuple[Box, Box]
    tensors: tuple[int | None, int | None]
    note: str


class Mismatches:
    """The corresponding tensors that differ. Tensors correspond by name or as results of paired boxes."""

    def __init__(
        self, left: ComparedTrace, right: ComparedTrace, pairs: list[AlignedPair], comparer: StatsComparer
    ) -> None:
        self._left, self._right, self._comparer = left, right, comparer
        self.found: list[Mismatch] = []
        self.agreeing: tuple[set[int], set[int]] = set(), set()
        self.stale_buffers: list[StatePair] = []  # buffers that differed before the trace began
        self.results = 0  # how many results, gradients and updated weights were compared
        self.unknown = 0  # how many tensors could not be compared, because only one side has statistics for them

        self._compare_inputs()
        self.states = pair_states(left, right, pairs)
        states = [pair for pair in self.states if self._compare_start(pair)]
        for one, other in outer_pairs(pairs):
            if one and other and one.size and other.size:
                if left.starts_phase(one):
                    self._compare_phase(one, other, [pair for pair in states if pair.left.role == "parameter"])
                elif one.phase in ("forward", "backward"):
                    self._compare_results(one, other)
        self._compare_ends(states)
        self.found.sort(key=lambda found: (found.moment, -found.boxes[0].index))  # on a tie, the inner box first

    def _compare(
        self,
        kind: MismatchKind,
        moment: float,
        boxes: tuple[Box, Box],
        one: int,
        other: int,
        name: str,
        scale: float = 0,
    ) -> None:
        ours, theirs = self._left.graph.values[one].stats, self._right.graph.values[other].stats
        if ours is None or theirs is None:
            if ours or theirs:
                self.unknown += 1
        elif note := self._comparer.difference(one, other, scale):
            self.found.append(Mismatch(kind, moment, boxes, (one, other), f"{name}: {note}"))
        else:
            self._agree([(one, other)])

    def _agree(self, pairs: list[tuple[int, int]]) -> None:
        for one, other in pairs:
            self.agreeing[0].add(one)
            self.agreeing[1].add(other)

    def _compare_inputs(self) -> None:
        sides = self._left, self._right
        ours, theirs = (
            {box.value: box for box in side.tree.boxes if box.kind == "input" and box.value is not None}
            for side in sides
        )
        our_names, their_names = (
            {each.name: each.value for each in side.graph.captures if each.by_ref and each.value is not None}
            for side in sides
        )
        # Inputs are paired by statistics before names, since the same data may have another name.
        matched = self._comparer.match(list(ours), list(theirs))
        self._agree(matched.agreeing)
        lefts, rights = dict.fromkeys(matched.left), dict.fromkeys(matched.right)
        pairs = []
        for name, one in our_names.items():
            other = their_names.get(name)
            if other is not None and one in lefts and other in rights:
                pairs.append((one, other))
                del lefts[one], rights[other]
        rest = matched._replace(left=list(lefts), right=list(rights))
        for one, other in pairs + self._comparer.counterparts(rest, any_shape=len(ours) == len(theirs) == 1):
            name = self._left.graph.values[one].name or "input"
            moment = one - len(self._left.graph.values)  # before any operator, and in order of first use
            self._compare("input", moment, (ours[one], theirs[other]), one, other, name)

    def _compare_start(self, pair: StatePair) -> bool:
        """Compares a state as it was first read, and tells whether its later versions are worth comparing."""
        ours, theirs = _first_read(self._left, pair.left), _first_read(self._right, pair.right)
        if ours is None or theirs is None:
            return pair.same_type
        (one, reader), (other, their_reader) = ours, theirs
        if _inner_tensor_path(self._left, pair.left, one) != _inner_tensor_path(self._right, pair.right, other):
            return False  # such as a float weight, and the integer codes inside a quantized one
        if pair.left.role == "buffer":
            first = pair.left.values[0], pair.right.values[0]
            if pair.same_type and self._comparer.difference(*first):
                self.stale_buffers.append(pair)
            return pair.same_type and self._comparer.agree(*first)
        if pair.same_type:
            boxes = self._boxes(reader, their_reader)
            boxes = (
                _owning_module(self._left, boxes[0], pair.left) or boxes[0],
                _owning_module(self._right, boxes[1], pair.right) or boxes[1],
            )
            self._compare("state", reader - 0.5, boxes, one, other, pair.left.name)
        return self._comparer.agree(one, other)

    def _compare_results(self, one: Box, other: Box) -> None:
        left, right = self._left, self._right
        matched = self._comparer.match(left.results(one), right.results(other))
        self._agree(matched.agreeing)
        self.results += len(matched.agreeing)
        if not (matched.left and matched.right):
            return
        is_forward = one.phase == "forward"
        any_shape = is_forward and (one.kind == "module" or left.operator_names(one) == right.operator_names(other))
        end = max(left.operators(one))
        for ours, theirs in self._comparer.counterparts(matched, any_shape=any_shape):
            if left.graph.values[ours].stats and right.graph.values[theirs].stats:
                self.results += 1
            # The operators of a backward box need not be consecutive.
            moment = end if is_forward else left.graph.values[ours].producer or end
            self._compare("result", moment, (one, other), ours, theirs, "result" if is_forward else "gradient")

    def _compare_phase(self, one: Box, other: Box, states: list[StatePair]) -> None:
        """Compares the gradients that a backward leaves, or the weights that an optimizer's step leaves."""
        left, right = self._left, self._right
        is_backward, span = one.phase == "backward", _operator_range(left, one)
        lefts = _last_written(left, one, [pair.left for pair in states])
        rights = _last_written(right, other, [pair.right for pair in states])
        # A gradient can be pure rounding noise, as for a bias before a BatchNorm. So the tolerance scales with the
        # largest gradient of its layer.
        scales: dict[str | None, float] = {}
        for pair, tensor in zip(states, lefts, strict=True):
            if tensor is not None and pair.left.module and (stats := left.graph.values[tensor].stats):
                scales[pair.left.module] = max(scales.get(pair.left.module, 0), stats.std or 0)
        for pair, ours, theirs in zip(states, lefts, rights, strict=True):
            name = f"{pair.left.name}.grad" if is_backward else pair.left.name
            boxes = _box_for_state(left, ours, pair.left, one), _box_for_state(right, theirs, pair.right, other)
            if ours is not None and theirs is not None:
                self.results += 1
                moment = left.graph.values[ours].producer or 0
                self._compare("state", moment, boxes, ours, theirs, name, scales.get(pair.left.module, 0))
            elif (ours, theirs) != (None, None) and _is_complete(left) and _is_complete(right):
                verb, side = "computed" if is_backward else "updated", "a" if theirs is None else "b"
                note = f"{name}: {verb} only in {side}"
                self.found.append(Mismatch("state", span.stop - 1, boxes, (ours, theirs), note))

    def _compare_ends(self, states: list[StatePair]) -> None:
        """Compares the buffers' last contents and the final variables, which may be results of no paired box."""
        left, right = self._left, self._right
        ends: list[tuple[MismatchKind, str, int, int]] = [
            ("state", ours.name, ours.values[-1], theirs.values[-1])
            for ours, theirs, _ in states
            if ours.role == "buffer" and ours.values and theirs.values
        ]
        variables = dict(right.graph.variables)
        for name, one in left.graph.variables:
            other = variables.get(name)
            if other is not None and name != "_" and _is_final_result(left, one) and _is_final_result(right, other):
                ends.append(("variable", name, one, other))
        for kind, name, one, other in ends:
            makers = left.graph.values[one].producer, right.graph.values[other].producer
            if makers[0] is not None and makers[1] is not None:
                self._compare(kind, math.inf, self._boxes(makers[0], makers[1]), one, other, name)

    def _boxes(self, one: int, other: int) -> tuple[Box, Box]:
        return user_level(self._left.tree.of_op[one]), user_level(self._right.tree.of_op[other])


def _first_read(side: ComparedTrace, state: State) -> tuple[int, int] | None:
    """The first version of a state that an operator computes with, and that operator."""
    for tensor in state.values:
        reader = side.first_reader(tensor)
        if reader is None and state.role == "buffer":  # a running mean is read only by what overwrites it
            reader = next(iter(side.readers.get(tensor, ())), None)
        if reader is not None:
            return tensor, reader
    return None


def _inner_tensor_path(side: ComparedTrace, state: State, tensor: int) -> str:
    """The path from a state to one of its tensors: empty for the state itself, `.qdata` for an inner tensor."""
    name = side.graph.values[tensor].name or ""
    return name.removeprefix(state.name) if name.startswith(state.name) else ""


def _operator_range(side: ComparedTrace, box: Box) -> range:
    ops = [op for inner in side.tree.inside(box) for op in (inner.op, *inner.hidden) if op is not None]
    return range(min(ops), max(ops) + 1)


def _last_written(side: ComparedTrace, phase: Box, states: list[State]) -> list[int | None]:
    """For each parameter, the last gradient that a backward made, or the last version that a step made."""
    span, values = _operator_range(side, phase), side.graph.values
    versions = (side.gradients(state) if phase.phase == "backward" else state.values for state in states)
    made = (
        [tensor for tensor in each if (op := values[tensor].producer) is not None and op in span] for each in versions
    )
    return [each[-1] if each else None for each in made]


def _is_complete(side: ComparedTrace) -> bool:
    return side.graph.failure is None and not side.graph.is_truncated


def _box_for_state(side: ComparedTrace, tensor: int | None, state: State, phase: Box) -> Box:
    """Where to show a parameter's gradient or update: in its module, if that has a box there."""
    maker = None if tensor is None else side.graph.values[tensor].producer
    box = phase if maker is None else user_level(side.tree.of_op[maker])
    keys = (f"{state.module}@{phase.phase}", state.module or "")
    elsewhere = (side.tree.by_key[key] for key in keys if key and key in side.tree.by_key)
    return _owning_module(side, box, state) or next(elsewhere, box)


def _owning_module(side: ComparedTrace, box: Box, state: State) -> Box | None:
    """The box of the module that a state belongs to, if `box` lies inside it."""
    modules = (outer for outer in box.lineage() if outer.kind == "module")
    return next((outer for outer in modules if side.tree.module_of(outer) == state.module), None)


def _is_final_result(side: ComparedTrace, tensor: int) -> bool:
    is_read = any(side.graph.ops[op].phase == "forward" for op in side.readers.get(tensor, ()))
    return side.graph.values[tensor].role == "activation" and not is_read and not side.is_uninitialised(tensor)
