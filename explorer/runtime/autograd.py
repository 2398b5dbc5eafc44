"""What autograd's nodes show of themselves. Nothing here unpacks a saved tensor, which could re-run a checkpoint."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from explorer.runtime.arguments import tensors_in

current_node = torch._C._current_autograd_node
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
ACCUMULATE = "AccumulateGrad"
_PREFIX = "_raw_saved_"

NodeKey = tuple[int, str]  # each thread counts its own sequence numbers, so the name tells more of them apart


@functools.cache
def _short(name: str) -> str:
    return name.removeprefix("torch::autograd::")


def key_of(node: Any) -> NodeKey:
    """What a node is known by."""
    return node._sequence_nr(), _short(node.name())


def is_opaque(node_name: str) -> bool:
    """Whether nodes of this name hide what they save."""
    return node_name.startswith(("CopySlices", "Foreach", "CppNode", "torch::jit"))


@functools.cache
def _slots(cls: type) -> tuple[tuple[str, str], ...]:
    return tuple((name, name.removeprefix(_PREFIX)) for name in dir(cls) if name.startswith(_PREFIX))


def saved_by(node: Any) -> list[tuple[str, torch.Tensor]]:
    """The tensors that a node holds, by name. One that a hook has packed counts as what it was packed into."""
    found = []
    for attribute, name in _slots(type(node)):  # type: ignore[arg-type]
        try:
            held = getattr(node, attribute)
        except RuntimeError:  # a list, after backward has freed it
            continue
        if type(held) is tuple:
            name = "saved_tensors" if isinstance(node, torch._C._FunctionBase) else name
            for index, member in enumerate(held):
                found += [(f"{name}[{index}]", tensor) for tensor in tensors_in(member and member.data)]
        elif (data := held.data) is not None:
            found += [(name, tensor) for tensor in tensors_in(data)]
    return found


def kept_on_context(node: Any) -> list[tuple[str, torch.Tensor]]:
    """The tensors that a Function put on its `ctx`."""
    return [(f"ctx.{name}", tensor) for name, held in vars(node).items() for tensor in tensors_in(held)]


def history(node: Any, limit: int = 200) -> Iterator[Any]:
    """Some of the nodes that a node's gradient would flow to, nearest first."""
    queue = [node]
    for node in queue:
        yield node
        if len(queue) < limit:
            queue += [earlier for earlier, _ in node.next_functions if earlier is not None]
