"""Sees where backward passes end while the code runs, and where steps end in a loop without an optimizer.

`assembly/steps.py` applies the same rules to what was recorded.
"""

import itertools
import sys
import threading
from collections.abc import Callable, Iterable
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from explorer.graph.model import StepKind
from explorer.runtime._torch.autograd import ACCUMULATE, current_node
from explorer.runtime._torch.frames import ENGINE_ROOTS, kind_of
from explorer.runtime.core import search
from explorer.runtime.core.arguments import tensors_in
from explorer.runtime.core.operators import Operator
from explorer.runtime.core.paths import attributes_of
from explorer.runtime.core.scope import variables_of
from explorer.runtime.core.source import origin_of, source_of
from explorer.runtime.core.tensors import storage_of
from explorer.runtime.recording.frames import frame_waiting_for_autograd

# These operators still belong to the update that they follow.
_ZEROING_GRADIENTS = ("aten.zero_.", "aten._foreach_zero_.", "aten.detach.")


class EndedBackward(NamedTuple):
    """What is known of a backward pass when it has ended."""

    loss: Tensor | None  # None if it started from more than one number
    scale: Tensor | None  # what a GradScaler multiplied the loss by
    leaves: dict[int, Tensor]  # the tensors whose `.grad` it set, by id


class LoopWatcher:
    """Is told of operators and module calls, and reports the ends of backward passes and of steps."""

    def __init__(self, on_step: Callable[[StepKind], None], on_backward: Callable[[EndedBackward], None]) -> None:
        self.has_optimizer = False  # once this is known, only an optimizer's step ends a step
        self.has_called = False  # some model has been called
        self._on_step, self._on_backward = on_step, on_backward
        self._thread = threading.get_ident()
        self._called: set[int] = set()  # the ids of the models that this step has called
        self._scaled: tuple[Tensor, Tensor] | None = None  # the loss that a GradScaler was last given, and the scale
        self._backward: EndedBackward | None = None
        self._update: _ManualUpdate | None = None

    def note_operator(self, operator: Operator, args: Any, kwargs: dict[str, Any], caller: FrameType | None) -> None:
        """Look at an operator that is about to run."""
        if (node := current_node()) is not None:
            self._backward = self._backward or self._begin_backward()
            if type(node).__name__ == ACCUMULATE:
                self._backward.leaves[id(node.variable)] = node.variable
            return
        if self._backward is not None:
            if frame_waiting_for_autograd(self._thread) is not None:  # a callback, such as DDP's, is still at work
                return
            self.end_backward()
        if operator.name == "aten.mul.Tensor" and caller is not None and kind_of(caller) == "scale":
            self._scaled = args[0], args[1]
        if self._update is not None and self._update.is_over_at(operator, args, kwargs):
            self.end_update()

    def note_call(self, module: Module, frame: FrameType) -> bool:
        """Look at a module that `frame` is about to run, and tell whether it is a model that no other module calls."""
        if threading.get_ident() != self._thread or current_node() is not None or _is_inside_another_module(frame):
            return False
        if next(Module.parameters(module), None) is None:  # such as a loss
            return False
        self.has_called = True
        self.end_backward()
        self.end_update()
        if id(module) in self._called:
            self._called.clear()
            self._on_step("call")
        self._called.add(id(module))
        return True

    def end_backward(self) -> None:
        """Report the backward pass that ran last, unless it has been reported."""
        ended, self._backward = self._backward, None
        if ended is not None:
            self._update = None if self.has_optimizer else _ManualUpdate(ended)
            self._on_backward(ended)

    def end_update(self) -> None:
        """Report a step if the weights have been updated by hand since the last backward pass."""
        update = self._update
        if update is None or self.has_optimizer:
            self._update = None
        elif update.has_happened():
            self._update = None
            self._on_step("manual")
        elif update.has_leaves and not self.has_called:  # the model is a plain function, so backward passes count
            update.has_leaves = False
            self._on_step("call")

    def _begin_backward(self) -> EndedBackward:
        self.end_update()
        if self._scaled is not None:
            (loss, scale), self._scaled = self._scaled, None
            return EndedBackward(loss if loss.numel() == 1 else None, scale, {})
        engine = frame_waiting_for_autograd(self._thread)
        roots = tensors_in(variables_of(engine).get(ENGINE_ROOTS)) if engine else []
        is_one_number = len(roots) == 1 and roots[0].numel() == 1
        return EndedBackward(roots[0] if is_one_number else None, None, {})


def _is_inside_another_module(frame: FrameType) -> bool:
    """Whether the stack holds a second module call, besides the one that `frame` belongs to."""
    calls = (above for above, _ in walk_stack(frame) if kind_of(above) == "module")
    return next(itertools.islice(calls, 1, None), None) is not None


class _ManualUpdate:
    """Follows the writes to the weights after a backward pass. A weight is known by the id of its storage."""

    def __init__(self, backward: EndedBackward) -> None:
        self.has_leaves = bool(backward.leaves)
        self._unwritten = {id(storage_of(leaf)): leaf for leaf in backward.leaves.values()}
        self._weights = set(self._unwritten)
        self._has_written = False

    def has_happened(self) -> bool:
        """Whether a weight has been written, or has been given other `.data`."""
        return self._has_written or any(id(storage_of(leaf)) != key for key, leaf in self._unwritten.items())

    def is_over_at(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether this operator comes after the update: all weights are written, or autograd is recording again."""
        tensors = tensors_in((args, kwargs))
        differentiable = [tensor for tensor in tensors if tensor.requires_grad]
        makes_no_node = operator.detach or operator.factory or operator.name == "aten._local_scalar_dense.default"
        if differentiable and torch.is_grad_enabled() and not makes_no_node:
            return True
        self._weights.update(id(storage_of(tensor)) for tensor in differentiable if tensor.is_leaf)
        written = {id(storage_of(each)) for each in operator.written_tensors(args, kwargs)} if operator.writes else ()
        if len(tensors) > 1 and not self._weights.isdisjoint(written):  # with one operand it is a decay or a clamp
            self._has_written = True
            self._unwritten = {key: leaf for key, leaf in self._unwritten.items() if key not in written}
            return False
        for key, leaf in list(self._unwritten.items()):
            if id(storage_of(leaf)) == key:
                return False
            self._has_written = True  # by `leaf.data = ...`, which is no operator
            del self._unwritten[key]
        return self._has_written and self.has_leaves and not operator.name.startswith(_ZEROING_GRADIENTS)


def names_optimizer(root: FrameType, start: int) -> bool:
    """Whether the code that `root` runs, from the instruction `start` on, reads a variable that is an optimizer."""
    return _any_optimizer(search.objects_in(_variables_read(root, start), 0))


def reaches_optimizer(root: FrameType, start: int) -> bool:
    """Like `names_optimizer`, but it also looks inside those variables, and in the functions that are running."""
    values = _variables_read(root, start)
    for frame, _ in walk_stack(sys._getframe()):
        if frame is root:
            break
        if (origin := origin_of(frame.f_code.co_filename)) != "machinery":
            values += variables_of(frame).values()
        if origin == "user":
            values += (value for _, value in search.globals_read(frame, frame.f_globals))
    found = list(search.objects_in(values, search.VISITS))
    # An agent is often a module that holds its own optimizer.
    attributes = [part for each in found if issubclass(type(each), Module) for part in attributes_of(each).values()]
    return _any_optimizer([*found, *attributes])


def _variables_read(root: FrameType, start: int) -> list[Any]:
    own = variables_of(root)
    return [own.get(name, root.f_globals.get(name)) for name in source_of(root.f_code).names_after(start)]


def _any_optimizer(objects: Iterable[Any]) -> bool:
    return any(issubclass(type(each), torch.optim.Optimizer) for each in objects)
