"""What wrapping a module in `torch.utils.checkpoint.checkpoint` would save, and cost."""

import functools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from explorer.analysis import blocks
from explorer.analysis.arrays import arrays_of, where
from explorer.analysis.memory import Hold, saved_memory, state_storages
from explorer.analysis.modules import known_flops
from explorer.analysis.peak import peak_bytes, peaks
from explorer.analysis.recomputation import Recomputation, Region
from explorer.analysis.saves import held
from explorer.graph.model import Graph


class Saving(NamedTuple):
    """The effect of checkpointing every call of one module. `bytes_freed` is negative if it would cost memory."""

    module: str
    type: str
    group: str  # the same module in every block: `model.h.*.mlp`
    group_share_freed: float | None = None  # of the saved bytes, if all of them are checkpointed; net of recomputation
    bytes_freed: int | None = None
    flops_added: int | None = None  # with `use_reentrant=False`, which stops once backward has all that it needs
    flops_added_reentrant: int | None = None
    peak_change: int | None = None  # of `peak_bytes`, so a saving is negative
    group_peak_change: int | None = None


def checkpoint_savings(graph: Graph) -> list[Saving]:
    """A prediction for each module that was called: the group that frees most first, and otherwise as they ran."""
    calls = _Candidates(graph)
    groups = blocks.groups(calls.types)
    memory = saved_memory(graph)
    if memory.peak is None:
        return [Saving(module, name, groups[module]) for module, name in calls.types.items()]
    freed: Counter[str] = Counter()
    for call, change in _changes(calls, memory.holds, calls.modules.__getitem__).items():
        freed[calls.modules[call]] += change.dropped - change.added
    shares = {
        group: 1 - peak / memory.peak for group, peak in _peaks(calls, memory.holds, groups).items() if memory.peak
    }
    early, whole = _recomputed_ops(calls)
    unsure = {calls.modules[call] for op in memory.unknown for call in calls.around[graph.ops[op].call]}
    unsure_groups = {groups[module] for module in unsure}
    alone: dict[str, int] = {}
    together: dict[str, int] = {}
    if peak_bytes(graph):
        # The cache helps because a module that is in no repeated block is also a group of its own.
        predict = functools.cache(Recomputation(graph, peaks(graph)[0].device).peak_change)
        alone = {module: predict(tuple(regions)) for module, regions in calls.regions(str).items()}
        together = {group: predict(tuple(regions)) for group, regions in calls.regions(groups.__getitem__).items()}
    rows = [
        Saving(
            module,
            name,
            groups[module],
            None if groups[module] in unsure_groups else shares.get(groups[module], 0),
            None if module in unsure else freed[module],
            known_flops(graph, early[module]),
            known_flops(graph, whole[module]),
            None if module in unsure else alone.get(module),
            None if groups[module] in unsure_groups else together.get(groups[module]),
        )
        for module, name in calls.types.items()
    ]
    first = {group: position for position, group in reversed(list(enumerate(groups.values())))}
    return sorted(rows, key=lambda row: (-(row.group_share_freed or 0), first[row.group]))


def freed_by_groups(graph: Graph, device: str, op: int) -> dict[str, int]:
    """For each set of repeated blocks, the bytes fewer that would be alive at an operator if it were checkpointed."""
    calls, recomputation = _Candidates(graph), Recomputation(graph, device)
    repeated = calls.regions(blocks.groups(calls.types).__getitem__).items()
    return {group: -recomputation.change_at(regions, op) for group, regions in repeated if len(regions) > 1}


@dataclass
class _SavedChange:
    """The bytes that a checkpoint around one call stops saving, and those of inputs that only it would keep."""

    dropped: int = 0
    added: int = 0


class _Candidates:
    """The calls that could be checkpointed: the forward calls of modules, but not a module's calls of itself."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.modules: dict[int, str] = {}  # by call
        self.types: dict[str, str] = {}  # by module
        self.around: list[tuple[int, ...]] = []  # for each call, the module calls that enclose it, itself included
        for index, call in enumerate(graph.calls):
            outer = () if call.parent is None else self.around[call.parent]
            is_module = call.kind == "module" and call.phase == "forward"
            if is_module and call.module is not None and call.module not in map(self.modules.get, outer):
                self.modules[index] = call.module
                self.types.setdefault(call.module, call.name)
                outer = (*outer, index)
            self.around.append(outer)

    def regions(self, label: Callable[[str], str]) -> dict[str, list[Region]]:
        """The calls as stretches of operators, by the label of each one's module."""
        found: dict[str, list[Region]] = {label(module): [] for module in self.types}
        for call, region in self._regions.items():
            found[label(self.modules[call])].append(region)
        return found

    @functools.cached_property
    def ops(self) -> dict[int, list[int]]:
        """The forward operators inside each call that has any."""
        found: defaultdict[int, list[int]] = defaultdict(list)
        for index in where(arrays_of(self.graph).phase == "forward"):
            for call in self.around[self.graph.ops[index].call]:
                found[call].append(index)
        return dict(found)

    @functools.cached_property
    def _regions(self) -> dict[int, Region]:
        regions = {}
        for call, ops in self.ops.items():
            given = [self.graph.values[value].storage for value in self.graph.calls[call].inputs if value is not None]
            regions[call] = Region(ops[0], ops[-1] + 1, tuple(given))
        return regions

    def holding(self, op: int, call: int | None) -> tuple[int, ...]:
        """The module calls around a save's holder, which is the Function or checkpoint `call`, or else the operator."""
        return self.around[self.graph.ops[op].call if call is None else call]


def _changes(calls: _Candidates, holds: tuple[Hold, ...], label: Callable[[int], str]) -> dict[int, _SavedChange]:
    """What changes for each call that saves anything, in running order, if all those with its label are checkpointed.

    Checkpoints drop what only they hold, and keep their inputs instead. A storage is charged to the first such call.
    """
    graph = calls.graph
    # By storage: the labels whose calls enclose everything that holds the storage, each with the first of those calls.
    owners: dict[int, dict[str, int]] = {}
    active: set[int] = set()  # the calls that save anything
    for hold in holds:
        around = calls.holding(hold.op, hold.call)
        active.update(around)
        here = {label(call): call for call in around}
        owners[hold.storage] = {name: call for name, call in owners.get(hold.storage, here).items() if name in here}
    changes = {call: _SavedChange() for call in sorted(active)}
    for storage, nbytes in {hold.storage: hold.nbytes for hold in holds}.items():
        for call in owners[storage].values():
            changes[call].dropped += nbytes
    states = state_storages(graph)
    counted: set[tuple[str, int]] = set()
    for call, change in changes.items():
        name = label(call)
        for taken in (graph.values[value].storage for value in graph.calls[call].inputs if value is not None):
            if taken is None or taken in states or (name, taken) in counted:
                continue
            counted.add((name, taken))
            if owners.get(taken, {}).get(name) == call:
                change.dropped -= graph.storages[taken].nbytes or 0
            elif taken not in owners or name in owners[taken]:
                change.added += graph.storages[taken].nbytes or 0
    return changes


def _peaks(calls: _Candidates, holds: tuple[Hold, ...], groups: dict[str, str]) -> dict[str, int]:
    """The most that is saved at once with a group checkpointed: after forward, or while one call is recomputed.

    That call then holds all its saves again, and backward has released whatever was saved after it.
    """
    saved, seen = 0, set()
    saved_by_end: dict[int, int] = {}  # of each call
    for hold in holds:
        saved += 0 if hold.storage in seen else hold.nbytes
        seen.add(hold.storage)
        saved_by_end |= dict.fromkeys(calls.holding(hold.op, hold.call), saved)
    freed: Counter[str] = Counter()  # by the group's calls so far
    peaks: dict[str, int] = {}
    for call, change in _changes(calls, holds, lambda call: groups[calls.modules[call]]).items():
        group = groups[calls.modules[call]]
        peaks[group] = max(peaks.get(group, 0), saved_by_end[call] + change.added - freed[group])
        freed[group] += change.dropped - change.added
    return {group: max(peak, saved - freed[group]) for group, peak in peaks.items()}


def _recomputed_ops(calls: _Candidates) -> tuple[defaultdict[str, list[int]], ...]:
    """By module, the operators that a checkpoint runs again: without `use_reentrant`, and with it.

    Without it, the second run stops at the call's last save. An input is saved before its operator runs, so that
    operator is then left out.
    """
    graph = calls.graph
    stops: dict[int, int] = {}
    for save in held(graph).saves:
        is_saved_afterwards = save.call is not None or save.value in graph.ops[save.op].outputs
        stop = save.op + 1 if is_saved_afterwards else save.op
        for call in calls.holding(save.op, save.call):
            stops[call] = max(stop, stops.get(call, 0))
    early: defaultdict[str, list[int]] = defaultdict(list)
    whole: defaultdict[str, list[int]] = defaultdict(list)
    for call, stop in stops.items():
        ops = calls.ops.get(call, [])
        whole[calls.modules[call]] += ops
        early[calls.modules[call]] += ops[: bisect_left(ops, stop)]
    return early, whole
