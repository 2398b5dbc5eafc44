"""The inputs and outputs of the module calls that run no hook, such as `module.forward(x)`.

For those calls, the answer is what crosses the call's border.
"""

from collections import defaultdict

from msgspec.structs import replace

from explorer.graph.flow import enclosing_calls
from explorer.graph.model import Op
from explorer.runtime.assembly.calls import CallTree
from explorer.runtime.assembly.tensors import TensorTable
from explorer.runtime.recording.records import ModuleReturn


def infer_borders(tree: CallTree, ops: list[Op], returns: list[ModuleReturn], table: TensorTable) -> None:
    """Set the inputs and outputs of those calls in `tree`."""
    unhooked = {call for frame, call in tree.module_calls.items() if frame.code.kind != "module"}
    if not unhooked:
        return
    inside: dict[int, list[int]] = defaultdict(list)
    last_use = dict.fromkeys((value for _, value in table.variables), len(ops))
    for index, op in enumerate(ops):
        if op.phase != "backward" and not op.internal:
            last_use |= {value: max(index, last_use.get(value, 0)) for value in op.inputs}
            for call in unhooked.intersection(enclosing_calls(tree.calls, op.call)):
                inside[call].append(index)
    for returned in returns:
        last_use |= {value: max(returned.moment - 1, last_use.get(value, 0)) for value in returned.outputs}
    for call, members in inside.items():
        made = dict.fromkeys(value for index in members for value in ops[index].outputs)
        used = dict.fromkeys(value for index in members for value in ops[index].inputs)
        leaving = [value for value in made if last_use.get(value, 0) > members[-1]] or ops[members[-1]].outputs
        inputs = tuple(v for v in used if v not in made and table.values[v].role in ("input", "activation"))
        outputs = tuple(v for v in leaving if table.values[v].role == "activation")
        tree.calls[call] = replace(tree.calls[call], inputs=inputs, outputs=outputs)
