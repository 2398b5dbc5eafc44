"""What a new frame belongs to: a module, an autograd.Function, a checkpoint or an optimizer."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from explorer.runtime.naming.names import Names, Owner, module_around
from explorer.runtime.recording.arguments import tensors_in
from explorer.runtime.recording.autograd import Application, next_sequence_nr
from explorer.runtime.recording.frames import Mark, marks, variables_of
from explorer.runtime.recording.identity import Version, untransformed
from explorer.runtime.recording.weights import Weights

_ENTRIES = ("forward", "step", "zero_grad")


class Owners:
    """Reads a frame's variables once, when it is first met."""

    def __init__(
        self,
        names: Names,
        weights: Weights,
        use: Callable[[torch.Tensor, Mark], Version],
        applications: dict[int, Application],
    ) -> None:
        self._names, self._weights, self._use, self._applications = names, weights, use, applications

    def identify(self, mark: Mark, frame: FrameType) -> Owner | Application | tuple[int, ...] | None:
        """The owner of a method's or a landmark's frame. For the autograd engine, the values it starts from."""
        code, parent = mark.code, mark.parent
        if code.kind in ("function", "checkpoint"):
            return self._application(mark, variables_of(frame))
        if code.kind == "engine":
            roots = tensors_in(variables_of(frame).get("t_outputs"))
            return tuple(self._use(untransformed(root), mark).id for root in roots)
        name = code.code.co_name
        if code.kind != "module":
            if name == "forward" and parent is not None and parent.code.kind == "module":
                return parent.owner  # type: ignore[no-any-return]
            # torch's own helpers, such as `to` and `zero_grad`, are no calls of the model.
            if name == "__init__" or not code.has_self or (code.origin == "torch" and name not in _ENTRIES):
                return None
        owner = variables_of(frame).get("self")
        record = self._names.known(owner)
        if record is None and issubclass(type(owner), (torch.nn.Module, torch.optim.Optimizer)):
            if code.kind != "module" and any(above.code.code.co_name == "__init__" for above in marks(mark)):
                return None  # still being built, and not yet assigned to its name
            record = self._names.owner(owner, frame, module_around(parent))
        if record is None or name == "zero_grad":
            return None if record is None or record.children is not None else record
        if record.late and not record.ran and record.children is not None:
            around = module_around(parent)
            if around is None or not around.late or record.path[1] != "_modules":  # else it was read as a part
                self._weights.read_early(record)
        record.ran = True
        return record

    def _application(self, mark: Mark, variables: dict[str, Any]) -> Application | None:
        function = variables.get("cls")
        if function is None and (variables.get("use_reentrant") is not False or not torch.is_grad_enabled()):
            return None
        inputs = [
            self._use(untransformed(argument), mark).id if tensors_in(argument, 0) else None
            for argument in variables.get("args", ())
        ]
        application = Application(function, inputs, next_sequence_nr() - 1)
        if function is None:
            application.saves = [(f"args[{index}]", value) for index, value in enumerate(inputs) if value is not None]
        else:
            self._applications[application.sequence_nr] = application
        return application
