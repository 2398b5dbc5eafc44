"""Which autograd node each operator made, which tensors the node saved, and when backward released them."""

from collections.abc import Iterator
from typing import Any

import torch

from explorer.runtime._torch.autograd import (
    ACCUMULATE,
    NodeKey,
    describe_node,
    function_of_node,
    is_opaque,
    is_retaining_graph,
    sequence_nr_of,
)
from explorer.runtime._torch.tensors import base_of
from explorer.runtime.core.arguments import PLAIN_TENSORS, tensors_in
from explorer.runtime.core.tensors import TensorRecord, TensorTracker
from explorer.runtime.recording.log import AutogradLog
from explorer.runtime.recording.records import FunctionCall, OpRecord

_DEEP = 2000  # a chain of more nodes needs `_keep_destruction_shallow`; at about 20,000 the stack overflows


def _ancestors(node: Any, limit: int = 200) -> Iterator[Any]:
    """A node, and up to about `limit` of the nodes that its gradient flows to, nearest first."""
    queue = [node]
    for node in queue:
        yield node
        if len(queue) < limit:
            queue += [earlier for earlier, _ in node.next_functions if earlier is not None]


def _keep_destruction_shallow(node: Any) -> None:
    """Keep a long chain of nodes from overflowing the stack when it is freed.

    From torch 2.13, a node that Python has seen frees its predecessors recursively. If a Python container holds them
    too, the interpreter frees them, and it bounds its own recursion.
    """
    node.metadata["explorer"] = node.next_functions


class AutogradTracker:
    """Fills an `AutogradLog`. It holds no node, since that would keep the saved tensors alive."""

    def __init__(self, ops: list[OpRecord], tensors: TensorTracker) -> None:
        self.log = AutogradLog()
        self._ops, self._tensors, self._made_by = ops, tensors, self.log.made_by
        self._depths: dict[int, int] = {}  # the length of each storage's history; counted only past `_DEEP` nodes
        self._unrecorded_nodes = 0

    def note_outputs(self, op: int, outputs: list[torch.Tensor]) -> None:
        """Read what autograd attached to an operator's outputs after the operator returned."""
        op_record, position = self._ops[op], -1
        for tensor in outputs:
            position += 1
            base = base_of(tensor) if op_record.operator.writes else None  # a write to a view puts its node on the base
            node = (tensor if base is None else base).grad_fn
            if node is None:
                continue
            self._tensors.records[op_record.outputs[position]].requires_grad = True
            key, slots = describe_node(node)
            if key in self._made_by:
                continue
            self._made_by[key], op_record.node = op, key.name
            if slots:
                for name, value in self._saved_by(node, slots):
                    self.log.saves.append((op, name, value))
            if len(self._made_by) > _DEEP:
                self._note_depth(op_record, node)

    def note_requires_grad(self, record: TensorRecord, tensor: torch.Tensor) -> None:
        """Note that a tensor now requires grad. A Function's output does so only once `apply` has returned."""
        op_record = None if record.producer is None else self._ops[record.producer]
        if op_record is not None and op_record.grad_mode == "function":
            if (node := tensor.grad_fn) is not None:
                if (call := self._function_call_of(node)) is None:
                    return  # the Function is still running, and this is the node of an input that it has overwritten
                call.outputs[tensor.output_nr] = record.id
        elif op_record is not None and base_of(tensor) is None and (node := tensor.grad_fn) is not None:
            key = describe_node(node)[0]  # TorchScript gives a whole run of operators one node, afterwards
            if key not in self._made_by and is_opaque(key.name) and record.producer is not None:
                self._made_by[key], op_record.node = record.producer, key.name
        record.requires_grad = True

    def note_running(self, node: Any) -> NodeKey:
        """Note that backward is running a node."""
        key = describe_node(node)[0]
        if key.name == ACCUMULATE:
            return key
        if key not in self._made_by and key not in self.log.released:
            self._unrecorded_nodes += 1
            if self._function_call_of(node) is None and self._unrecorded_nodes > _DEEP:
                _keep_destruction_shallow(node)
        if not is_retaining_graph():
            self.log.released[key] = len(self._ops) + 1
        return key

    def recorded_ancestor(self, tensor: torch.Tensor) -> int | None:
        """The nearest recorded operator in the autograd history of a tensor that no recorded operator made."""
        if not self._made_by or tensor.grad_fn is None or base_of(tensor) is not None:
            return None
        keys = [describe_node(node)[0] for node in _ancestors(tensor.grad_fn)]
        return next((self._made_by[key] for key in keys[1:] if key in self._made_by), None)

    def _note_depth(self, op_record: OpRecord, node: Any) -> None:
        records, depths = self._tensors.records, self._depths
        depth = 1 + max([depths.get(records[value].storage.id, 0) for value in op_record.inputs], default=0)
        for value in op_record.outputs:
            if records[value].storage.made:  # a view of a weight does not deepen the weight's history
                depths[records[value].storage.id] = depth
        writes_a_capture = not op_record.operator.view and not all(records[v].storage.made for v in op_record.outputs)
        if depth > _DEEP or writes_a_capture:
            _keep_destruction_shallow(node)

    def _function_call_of(self, node: Any) -> FunctionCall | None:
        """The recorded Function call that a node belongs to. The first time, this also reads what the node saved."""
        call = self.log.function_calls.get(sequence_nr_of(node))
        function = function_of_node(node)
        if call is None or not issubclass(function, call.function):
            return None
        if call.saves is None:
            call.function = function  # the frame of an inherited `forward` shows only the base class
            call.saves = self._saved_by(node, describe_node(node)[1])
            for name, attribute in vars(node).items():
                self._add_saves(call.saves, f"ctx.{name}", attribute)
        return call

    def _saved_by(self, node: Any, slots: tuple[tuple[str, str], ...]) -> list[tuple[str, int]]:
        """The name and id of each tensor that a node has saved. After a pack hook, those are what the hook returned."""
        saves: list[tuple[str, int]] = []
        for attribute, name in slots:
            try:
                saved = getattr(node, attribute)
            except RuntimeError:  # a saved list, after backward has freed it
                continue
            if type(saved) is tuple:
                for index, member in enumerate(saved):
                    self._add_saves(saves, f"{name}[{index}]", member and member.data)
            elif saved is not None and (data := saved.data) is not None:
                self._add_saves(saves, name, data)
        return saves

    def _add_saves(self, saves: list[tuple[str, int]], name: str, data: Any) -> None:
        """Add the tensors in `data` that have a record. A Python number that autograd has wrapped has none."""
        for tensor in (data,) if type(data) in PLAIN_TENSORS else tensors_in(data):
            if record := self._tensors.last_seen(tensor) or self._tensors.find(tensor):
                saves.append((name, record.id))
