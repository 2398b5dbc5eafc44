"""What wrapping a module in `torch.utils.checkpoint.checkpoint` would save, and cost."""

from collections import Counter, defaultdict
from typing import NamedTuple

from explorer.analysis.memory import Hold, saved_memory, state_storages
from explorer.analysis.saves import held
from explorer.graph.model import Graph


class Saving(NamedTuple):
    """The effect of checkpointing every call of one module. `bytes_freed` is negative if it would cost memory."""

    module: str
    type: str
    bytes_freed: int | None
    flops_added: int | None  # with `use_reentrant=False`, which stops once backward has all that it needs
    flops_added_reentrant: int | None


def checkpoint_savings(graph: Graph) -> list[Saving]:
    """A prediction for each module that was called, in order of first call."""
    around = _module_calls_around(graph)
    types: dict[str, str] = {}
    for index, call in enumerate(graph.calls):
        if index in around[index][-1:] and call.module is not None:
            types.setdefault(call.module, call.name)
    memory = saved_memory(graph)
    if memory.peak is None:
        return [Saving(module, name, None, None, None) for module, name in types.items()]
    freed = _bytes_freed(graph, memory.holds, around)
    early, whole = _flops_added(graph, around)
    unsure = {graph.calls[call].module for op in memory.unknown for call in around[graph.ops[op].call]}
    return [
        Saving(module, name, None if module in unsure else freed[module], early.get(module, 0), whole.get(module, 0))
        for module, name in types.items()
    ]


def _module_calls_around(graph: Graph) -> list[tuple[int, ...]]:
    """For each call, the forward module calls that it is or is in, outermost first, and each module once."""
    around: list[tuple[int, ...]] = []
    for index, call in enumerate(graph.calls):
        outer = () if call.parent is None else around[call.parent]
        new = call.kind == "module" and call.phase == "forward"
        new = new and all(graph.calls[other].module != call.module for other in outer)
        around.append((*outer, index) if new else outer)
    return around


def _bytes_freed(graph: Graph, holds: tuple[Hold, ...], around: list[tuple[int, ...]]) -> Counter[str | None]:
    """A checkpoint drops what only the module holds, and holds the module's inputs instead."""
    sizes: dict[int, int] = {}
    owners: dict[int, set[str | None]] = {}
    active: set[int] = set()
    for hold in holds:
        calls = around[graph.ops[hold.op].call if hold.call is None else hold.call]
        active.update(calls)
        modules = {graph.calls[call].module for call in calls}
        owners[hold.storage] = owners.get(hold.storage, modules) & modules
        sizes[hold.storage] = hold.nbytes
    freed: Counter[str | None] = Counter()
    for storage, modules in owners.items():
        for module in modules:
            freed[module] += sizes[storage]

    inputs: defaultdict[str | None, set[int | None]] = defaultdict(set)
    for call in map(graph.calls.__getitem__, active):
        inputs[call.module] |= {graph.values[value].storage for value in call.inputs if value is not None}
    states = state_storages(graph)
    for module, storages in inputs.items():
        for kept in storages - states:
            if kept is not None and (kept not in owners or module in owners[kept]):
                freed[module] -= graph.storages[kept].nbytes or 0
    return freed


def _flops_added(graph: Graph, around: list[tuple[int, ...]]) -> tuple[dict[str | None, int | None], ...]:
    """The FLOPs up to each call's last save, and of the whole call. An operator saves its inputs before it runs."""
    stops: dict[int, int] = {}
    for save in held(graph).saves:
        op = graph.ops[save.op]
        stop = save.op + (save.call is not None or save.value in op.outputs)
        for call in around[op.call if save.call is None else save.call]:
            stops[call] = max(stop, stops.get(call, 0))
    early: dict[str | None, int | None] = {}
    whole: dict[str | None, int | None] = {}
    for index, op in enumerate(graph.ops):
        for call in around[op.call] if op.phase == "forward" else ():
            for totals, runs in ((early, index < stops.get(call, 0)), (whole, call in stops)):
                module = graph.calls[call].module
                if runs:
                    total = totals.get(module)
                    totals[module] = total if op.flops is None else (total or 0) + op.flops
    return early, whole
