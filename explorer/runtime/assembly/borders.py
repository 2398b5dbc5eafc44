"""The inputs and outputs of the module calls that the global hook cannot tell about.

It does not hear `module.forward(x)` at all, and it runs before a module's own hook can replace the output. For those
calls, the answer is what crosses the call's border.
"""

from collections import defaultdict

from msgspec.structs import replace

from explorer.graph.model import Op, Value
from explorer.runtime.assembly.calls import CallTree
from explorer.runtime.assembly.inventory import Inventory
from explorer.runtime.recording.events import Return


def infer_borders(tree: CallTree, ops: list[Op], returns: list[Return], inventory: Inventory) -> None:
    """Fill them in."""
    hooked = {
        call: returned
        for returned in returns
        if returned.moment < len(ops)
        and (call := tree.boxes.get(returned.mark, -1)) in tree.chain(ops[returned.moment].call)
    }
    unknown = {call for mark, call in tree.boxes.items() if mark.code.kind != "module"} | hooked.keys()
    if not unknown:
        return
    inside: dict[int, list[int]] = defaultdict(list)
    last_use = dict.fromkeys((value for _, value in inventory.variables), len(ops))
    for index, op in enumerate(ops):
        if op.phase != "backward" and not op.internal:
            last_use |= {value: max(index, last_use.get(value, 0)) for value in op.inputs}
            for call in unknown.intersection(tree.chain(op.call)):
                inside[call].append(index)
    for returned in returns:
        last_use |= {value: max(returned.moment - 1, last_use.get(value, 0)) for value in returned.outputs}
    for call, members in inside.items():
        made = [value for index in members for value in ops[index].outputs]
        leaving = [value for value in made if last_use.get(value, 0) > members[-1]]
        if call in hooked:
            inputs, outputs = tree.calls[call].inputs, _after_hook(hooked[call], leaving, inventory.values)
        else:
            used = dict.fromkeys(value for index in members for value in ops[index].inputs)
            own = set(made)
            inputs = tuple(v for v in used if v not in own and inventory.values[v].role in ("input", "activation"))
            outputs = tuple(v for v in leaving or ops[members[-1]].outputs if inventory.values[v].role == "activation")
        tree.calls[call] = replace(tree.calls[call], inputs=inputs, outputs=outputs)


def _after_hook(returned: Return, leaving: list[int], values: tuple[Value, ...]) -> tuple[int, ...]:
    """What `forward` returned, unless only something that the hook made is used afterwards."""
    replacements = tuple(value for value in leaving if (values[value].producer or 0) >= returned.moment)
    return replacements if replacements and set(leaving).isdisjoint(returned.outputs) else returned.outputs
