"""The setting in which code runs on shapes alone, and after which everything is as it was."""

import contextlib
import logging
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook

from explorer.graph.errors import ExplorerError
from explorer.runtime.arguments import tensors_in
from explorer.runtime.paths import attributes_of
from explorer.runtime.shapes.fakes import FakeTensor, is_real, unobserved
from explorer.runtime.shapes.guard import Guard
from explorer.runtime.shapes.rollback import Rollback

# They log each error before they raise it.
_LOGGERS = ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes", "torch.fx.experimental.recording")


class Sandbox:
    """Adopt what the code can reach, then run it inside `running`."""

    def __init__(self, guard: Guard, *, everything: bool) -> None:
        """`everything` is `Rollback`'s."""
        self._guard, self._fakes = guard, guard.fakes
        self._rollback = Rollback(self._twin, self._holds_fake, everything=everything)
        self._thread = threading.get_ident()

    def adopt(self, root: Any) -> Any:
        """Look after all that `root` leads to, and give what the code should get in its place."""
        with unobserved():
            return self._rollback.adopt(root)

    def adopt_variables(self, namespace: dict[str, Any], names: set[str]) -> None:
        """Look after a namespace's bindings, and all that these names lead to."""
        with unobserved():
            self._rollback.adopt_variables(namespace, names)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Inside, tensors are fake. On the way out, all that was adopted is put back."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._fakes.close)
            stack.enter_context(_settings_kept())
            stack.callback(self._restore)
            for name in _LOGGERS:
                logging.getLogger(name).addFilter(self._is_elsewhere)
                stack.callback(logging.getLogger(name).removeFilter, self._is_elsewhere)
            stack.enter_context(register_optimizer_step_pre_hook(self._stepping))
            stack.enter_context(self._fakes)
            stack.enter_context(self._guard)
            yield

    def _restore(self) -> None:
        with unobserved():
            self._rollback.restore()

    def _is_elsewhere(self, record: object = None) -> bool:
        return threading.get_ident() != self._thread

    def _stepping(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """An optimizer may have been found in a way that no walk follows, as through a weak reference."""
        if not self._is_elsewhere():
            self.adopt(optimizer)

    def _twin(self, tensor: torch.Tensor) -> Any:
        if is_lazy(tensor):
            return self._guard.placeholder(tensor)
        try:
            return self._fakes.twin(tensor) if is_real(tensor) else tensor
        except ExplorerError:  # it is raised again if the code does use this tensor
            return tensor

    def _holds_fake(self, part: Any) -> bool:
        found = tensors_in((part, attributes_of(part)), depth=6)
        return any(isinstance(tensor, FakeTensor) and tensor.fake_mode is self._fakes for tensor in found)


@contextlib.contextmanager
def _settings_kept() -> Iterator[None]:
    """The process's random states, and the settings that code changes without a `with`."""
    with contextlib.ExitStack() as stack:
        with unobserved():
            stack.callback(torch.default_generator.set_state, torch.default_generator.get_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch._C._set_grad_enabled, torch.is_grad_enabled())
        yield
