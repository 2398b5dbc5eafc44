"""What a new frame belongs to: a module, an autograd.Function, a checkpoint or an optimizer."""

from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from explorer.runtime.arguments import tensors_in
from explorer.runtime.autograd import Application, next_sequence_nr
from explorer.runtime.frames import Mark, variables_of
from explorer.runtime.identity import Version, untransformed
from explorer.runtime.names import Names, Owner

_ENTRIES = ("forward", "step", "zero_grad")


def marks(mark: Mark | None) -> Iterator[Mark]:
    """A mark and those above it."""
    while mark is not None:
        yield mark
        mark = mark.parent


def module_around(mark: Mark | None) -> Owner | None:
    """The innermost module that is running at `mark`."""
    owners = (above.owner for above in marks(mark))
    return next((owner for owner in owners if type(owner) is Owner and owner.children is not None), None)


class Owners:
    """Reads a frame's variables once, when it is first met."""

    def __init__(
        self, names: Names, use: Callable[[torch.Tensor, Mark], Version], applications: dict[int, Application]
    ) -> None:
        self._names, self._use, self._applications = names, use, applications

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
        if record is not None:
            if record.children is not None and name == "zero_grad":
                return None
            record.ran = record.ran or name != "zero_grad"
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
