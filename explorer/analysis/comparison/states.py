"""Pairs the parameters and buffers of two traces by their names within paired modules."""

from collections.abc import Iterator
from typing import NamedTuple

from explorer.analysis.comparison.alignment import AlignedPair
from explorer.analysis.comparison.compared_trace import ComparedTrace
from explorer.graph.model import State


class StatePair(NamedTuple):
    """One parameter or buffer in both traces."""

    left: State
    right: State
    same_type: bool  # their modules have the same class. A BatchNorm's `weight` is not a LayerNorm's


class _StateKey(NamedTuple):
    """A state's name, in a form that is equal in both traces."""

    module_pair: int | None  # the number of the pair that the nearest module which ran is in
    role: str
    name_in_module: str


def pair_states(left: ComparedTrace, right: ComparedTrace, pairs: list[AlignedPair]) -> list[StatePair]:
    """The states that both traces have, in the order of the left side."""
    modules: tuple[dict[str, int], ...] = {}, {}  # for each side, the number of each paired module's pair
    same_type: dict[int | None, bool] = {None: True}
    for number, (one, other) in enumerate(pairs):
        if one and other and one.kind == other.kind == "module":
            ours, theirs = left.graph.calls[one.call or 0], right.graph.calls[other.call or 0]
            if ours.module and theirs.module and ours.module not in modules[0] and theirs.module not in modules[1]:
                modules[0][ours.module] = modules[1][theirs.module] = number
                same_type[number] = ours.name == theirs.name
    rights = dict(_keyed(right, modules[1]))
    found: dict[str, StatePair] = {}
    for key, state in _keyed(left, modules[0]):
        if key in rights:
            found.setdefault(state.name, StatePair(state, rights[key], same_type[key.module_pair]))
    return list(found.values())


def _keyed(side: ComparedTrace, paired: dict[str, int]) -> Iterator[tuple[_StateKey, State]]:
    """Each state with a key for each of its names. States of a module that only this trace has are left out."""
    ran = {side.tree.module_of(box) for box in side.tree.boxes if box.kind == "module"}
    for state in side.graph.states:
        for name in (state.name, *state.tied_to):
            module = name
            while module and module not in ran:
                module = module.rpartition(".")[0]
            if not module or module in paired:
                yield _StateKey(paired.get(module), state.role, name.removeprefix(module)), state
