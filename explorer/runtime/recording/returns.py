"""What each call of a module was given, and what it gave back."""

from types import FrameType
from typing import Any

import torch

from explorer.runtime._torch.frames import MODULE_RESULT
from explorer.runtime._torch.modules import forward_hooks_of
from explorer.runtime._torch.tensors import are_transforms_active, untransformed
from explorer.runtime.core.arguments import PLAIN_TENSORS, tensors_in
from explorer.runtime.core.paths import attributes_of
from explorer.runtime.core.scope import variables_of
from explorer.runtime.core.tensors import TensorTracker
from explorer.runtime.recording.inputs import InputTracker
from explorer.runtime.recording.measures import KeptTensors
from explorer.runtime.recording.records import FrameRecord, ModuleReturn, OpRecord, enclosing_frames


def tensors_passed(passed: Any) -> list[torch.Tensor]:
    """The tensors in a module's arguments or output, which may be an object such as a dataclass."""
    tensors = [passed] if type(passed) in PLAIN_TENSORS else tensors_in(passed) or tensors_in(attributes_of(passed), 2)
    return list(map(untransformed, tensors)) if are_transforms_active() else tensors


class ReturnTracker:
    """Notes what the global forward hook is told.

    A module's own forward hooks run after the global hook, and may replace the output. So the frame that runs them
    is held until the next operator or return outside the module, and the final output is read from its variables.
    """

    def __init__(
        self, ops: list[OpRecord], tensors: TensorTracker, inputs: InputTracker, kept: KeptTensors | None
    ) -> None:
        self.returns: list[ModuleReturn] = []
        self.in_hooks: list[tuple[FrameType, FrameRecord, tuple[int | None, ...]]] = []  # innermost last
        self._ops, self._tensors, self._inputs, self._kept = ops, tensors, inputs, kept

    def note_return(self, frame: FrameType, call: FrameRecord, module: Any, arguments: Any, output: Any) -> None:
        """Note that a module's `forward` has returned. `call` is its `__call__`, and `frame` runs its hooks."""
        if self.in_hooks:
            self.finish_hooks(call)
        known = map(self._tensors.last_seen, tensors_passed(arguments))
        inputs = tuple([None if record is None else record.id for record in known])
        if forward_hooks_of(module):
            self.in_hooks.append((frame, call, inputs))
        else:
            self._add(call, inputs, output)

    def finish_hooks(self, running: FrameRecord | None) -> None:
        """Note the outputs of the modules whose hooks have ended: those that the `running` frame is not inside."""
        while self.in_hooks and self.in_hooks[-1][1] not in enclosing_frames(running):
            frame, call, inputs = self.in_hooks.pop()
            self._add(call, inputs, variables_of(frame).get(MODULE_RESULT))

    def _add(self, call: FrameRecord, inputs: tuple[int | None, ...], output: Any) -> None:
        tensors = tensors_passed(output)
        outputs = tuple([self._inputs.use(tensor, call).id for tensor in tensors])
        if self._kept:
            self._kept.keep(call, outputs, tensors)
        self.returns.append(ModuleReturn(call, len(self._ops), inputs, outputs))
