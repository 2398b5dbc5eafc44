"""The tensors that the traced code left in variables."""

from types import FunctionType, MethodType
from typing import Any

import torch

from explorer.runtime._torch import pytree
from explorer.runtime.core import search
from explorer.runtime.core.tensors import TensorTracker
from explorer.runtime.recording.inputs import InputTracker
from explorer.runtime.recording.log import VariableLog
from explorer.runtime.recording.names import NameIndex

_NOT_RESULTS = (torch.nn.Module, torch.optim.Optimizer, FunctionType, MethodType)


def read_variables(names: NameIndex, tensors: TensorTracker, inputs: InputTracker) -> VariableLog:
    """Search the scope's variables for tensors that the traced code made. Call it as the recording ends."""

    def is_new(tensor: torch.Tensor) -> bool:
        """Whether the code created a tensor, and did not just write to one from outside, such as a weight."""
        record = inputs.made_here(tensor)
        while record is not None and record.previous is not None:
            record = tensors.records[record.previous]
        return record is not None and record.producer is not None

    log, roots = VariableLog(), names.variables(names.mentioned)
    roots += [  # magics and functions bind names that the code does not mention
        (root, held)
        for root, held in names.variables()
        if issubclass(type(held), torch.Tensor) and root.key not in names.mentioned and not root.key.startswith("_")
        if is_new(held)
    ]
    for root, held in roots:
        if type(held) in search.ATOMS or issubclass(type(held), _NOT_RESULTS):
            continue
        visits = search.VISITS if names.mentioned.get(root.key) else search.NEARBY
        made = [
            (path, record.id)
            for path, tensor in search.walk([(root, held)], visits, deep=False)
            if issubclass(type(tensor), torch.Tensor) and (record := inputs.made_here(tensor))
            if path is root or not isinstance(tensor, torch.nn.Parameter)
        ]
        log.tensors += made
        if made and issubclass(type(held), (tuple, list, dict)):
            log.structures[root.key] = _structure(held, tensors)
    return log


def _structure(container: Any, tensors: TensorTracker) -> tuple[Any, list[Any]]:
    """A container's spec and leaves, with records for its tensors and None for anything that might hold memory."""
    leaves, spec = pytree.tree_flatten(container, is_leaf=pytree.is_leaf)

    def kept(leaf: Any) -> Any:
        if issubclass(type(leaf), torch.Tensor):
            return tensors.find(leaf)
        return leaf if type(leaf) in (bool, int, float, str) else None

    return spec, [kept(leaf) for leaf in leaves]
