"""Installs the modes and hooks for running on shapes alone, and afterwards restores the user's objects."""

import contextlib
import logging
import threading
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook

from explorer.graph.errors import ExplorerError
from explorer.runtime._torch import fake_tensors, script
from explorer.runtime._torch.dispatch import remove_function_mode
from explorer.runtime._torch.fake_tensors import is_real
from explorer.runtime._torch.io import call_before_save
from explorer.runtime._torch.modules import remove_global_hook
from explorer.runtime.core.arguments import tensors_in
from explorer.runtime.core.paths import attributes_of
from explorer.runtime.fake import native_state
from explorer.runtime.fake.dispatcher import unobserved
from explorer.runtime.fake.function_mode import FakeFunctionMode
from explorer.runtime.fake.rollback import Rollback
from explorer.runtime.recording.undo import UndoStack

# With two sandboxes at once, one thread could save the other's fake tensors as the state to restore.
_lock = threading.RLock()
_this_thread = threading.local()  # `has_lock` is set while one of the thread's sandboxes is running


class Sandbox:
    """Call `start`, have `rollback` adopt what the code can get at, and run the code. Then call `undo.run()`."""

    def __init__(self, function_mode: FakeFunctionMode, *, protects_all: bool) -> None:
        """Without `protects_all`, the sandbox restores only modules, optimizers, and objects that got a fake tensor."""
        self.undo = UndoStack()
        self._function_mode, self._dispatcher = function_mode, function_mode.dispatcher
        self.rollback = Rollback(self._to_fake, self._holds_fake, protects_all=protects_all)
        self._thread = threading.get_ident()

    def start(self) -> None:
        """Make new tensors fake. If this fails or is interrupted, `undo.run()` takes off what it had installed."""
        undo, adopt_late = self.undo, self._adopt_late
        if not getattr(_this_thread, "has_lock", False):
            undo.add(_unlock)
            _lock.acquire()
            _this_thread.has_lock = True
        undo.add(self._dispatcher.close)
        with unobserved():
            native_state.save_process_state(undo)
        undo.add(self.rollback.restore)
        for logger in map(logging.getLogger, fake_tensors.LOGGERS):
            undo.add(logger.removeFilter, self._is_other_thread)
            logger.addFilter(self._is_other_thread)
        undo.add(remove_global_hook, adopt_late)
        register_optimizer_step_pre_hook(adopt_late)
        register_module_forward_pre_hook(adopt_late)
        script.stop_optimising(undo.add)
        call_before_save(self._refuse_saving, undo.add)
        fake_tensors.enter_mode(self._dispatcher.mode, undo.add)
        undo.add(remove_function_mode, self._function_mode)
        self._function_mode.__enter__()  # type: ignore[no-untyped-call]

    def _refuse_saving(self) -> None:
        """`torch.save` truncates its file before it looks at any tensor, which would destroy a checkpoint."""
        if not self._is_other_thread():
            raise ExplorerError(
                "Stopped before `torch.save`, which would replace the file with tensors that have no data. "
                "Leave that step out."
            )

    def _is_other_thread(self, record: object = None) -> bool:
        return threading.get_ident() != self._thread

    def _adopt_late(self, owner: Any, *arguments: Any) -> None:
        """Adopt a module or optimizer at its first use, if it was loaded later or no followed reference led to it."""
        if not (torch.compiler.is_compiling() or self._is_other_thread() or self.rollback.protects(owner)):
            self.rollback.adopt(owner)

    def _to_fake(self, tensor: torch.Tensor) -> Any:
        if is_lazy(tensor):
            return self._function_mode.placeholder(tensor)
        try:
            return self._dispatcher.to_fake(tensor) if is_real(tensor) else tensor
        except ExplorerError:  # it is raised again if the code does use this tensor
            return tensor

    def _holds_fake(self, part: Any) -> bool:
        found = tensors_in((part, attributes_of(part)), depth=6)
        return any(fake_tensors.belongs_to(tensor, self._dispatcher.mode) for tensor in found)


def _unlock() -> None:
    _this_thread.has_lock = False
    with contextlib.suppress(RuntimeError):  # an interrupt came before this thread got the lock, or after it let go
        _lock.release()
