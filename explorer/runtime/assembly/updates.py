"""Divides an optimizer's step by module and parameter, so that each update can be found."""

from functools import lru_cache

from msgspec.structs import replace

from explorer.graph.model import Op
from explorer.runtime.assembly.calls import CallTree
from explorer.runtime.assembly.tensors import TensorTable
from explorer.runtime.core.paths import text_of
from explorer.runtime.recording.records import OwnerRecord


def divide_by_parameter(tree: CallTree, ops: list[Op], table: TensorTable, owners: list[OwnerRecord]) -> None:
    """Move each optimizer operator that serves a single parameter into a box for that parameter."""
    stepping = [index for index, op in enumerate(ops) if op.phase == "optimizer"]
    if not stepping:
        return
    owner_of: dict[int | None, str] = dict(table.owner_of.items())
    states = {state.name: state for state in table.states}
    called = {call.module: call.name for call in tree.calls if call.kind == "module"}
    types = {text_of(owner.path): owner.type for owner in owners}
    boxes: dict[tuple[int, str], int] = {}
    # A foreach or fused step writes all parameters at once. What little it does for each one is not its update.
    writing_several = [ops[index] for index in stepping if len(ops[index].writes) > 1]
    batched = {op.call for op in writing_several if _parameters_written(op, table) > 1}
    for index in stepping:
        op = ops[index]
        if op.call in batched:
            continue
        storages = [table.values[value].storage for value in (*op.inputs, *op.outputs)]
        served = {owner_of[storage] for storage in storages if storage in owner_of}
        if len(served) != 1 or (state := states.get(served.pop())) is None:
            continue
        for storage in storages[len(op.inputs) :]:
            owner_of[storage] = state.name
        if (op.call, state.name) not in boxes:
            tree.moment, parent = index, op.call
            for path in _prefixes(state.module):
                if path in called or (path == state.module and path in types):  # containers get no box in forward
                    if (op.call, path) not in boxes:
                        boxes[op.call, path] = tree.add(
                            "module", called.get(path) or types[path], parent, "optimizer", path
                        )
                    parent = boxes[op.call, path]
            label = state.name.removeprefix(f"{state.module}.")
            boxes[op.call, state.name] = tree.add("update", label, parent, "optimizer", state.module)
        ops[index] = replace(op, call=boxes[op.call, state.name])


def _parameters_written(op: Op, table: TensorTable) -> int:
    return sum(table.values[value].role == "parameter" for value in op.writes)


@lru_cache(maxsize=4096)
def _prefixes(path: str | None) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[: length + 1]) for length in range(len(parts))]
