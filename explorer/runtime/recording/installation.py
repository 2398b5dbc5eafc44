"""What a recording installs in the process: hooks and the dispatch mode, each with the step that removes it."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from explorer.runtime._torch import dispatch, modules
from explorer.runtime.recording.undo import UndoStack


class Installation:
    """Changes to the process. `on_removal` registers a change's undo step, and `remove` runs all those steps."""

    def __init__(self) -> None:
        undo = UndoStack()
        self.on_removal, self.remove = undo.add, undo.run

    def add_step_hook(self, hook: Callable[..., None]) -> None:
        """Call `hook` after each step of any optimizer."""
        self.on_removal(modules.remove_global_hook, hook)
        register_optimizer_step_post_hook(hook)

    def add_step_pre_hook(self, hook: Callable[..., None]) -> None:
        """Call `hook` before each step of any optimizer."""
        self.on_removal(modules.remove_global_hook, hook)
        register_optimizer_step_pre_hook(hook)

    def add_forward_pre_hook(self, hook: Callable[..., None]) -> None:
        """Call `hook` before each call of any module."""
        self.on_removal(modules.remove_global_hook, hook)
        register_module_forward_pre_hook(hook)

    def add_forward_hook(self, hook: Callable[..., None]) -> None:
        """Call `hook` after each call of any module. A hook on one module would turn off its fused path."""
        limit = sys.getrecursionlimit()
        # With any hook, torch spends one more frame on each module call, so nested modules need a higher limit.
        raised = min(limit * 3 // 2, 2**31 - 1)
        self.on_removal(_restore_recursion_limit, raised, limit)
        sys.setrecursionlimit(raised)
        self.on_removal(modules.remove_global_hook, hook)
        register_module_forward_hook(hook, with_kwargs=True)

    def add_mode(self, mode: dispatch.ObservingMode, depth: int) -> None:
        """Insert a mode at `depth` of the mode stack, under any that the traced code has entered and will leave."""
        flags = dispatch.mode_flags()
        self.on_removal(dispatch.remove_mode, mode, flags)
        dispatch.insert_mode(mode, depth)


def _restore_recursion_limit(raised: int, original: int) -> None:
    if sys.getrecursionlimit() == raised:  # else the traced code has set a limit of its own
        with contextlib.suppress(RecursionError):  # the stack is deeper than the old limit at this moment
            sys.setrecursionlimit(original)


class interrupt_safe_exit:
    """Decorates an `__exit__`, so that `_abandon` runs even if an interrupt keeps it from starting.

    No Python function can guard its own first instruction. But a `with` statement looks up `__exit__` before it calls
    `__enter__`, and drops the bound method as soon as the statement is left. So a weak reference to the bound method
    calls `_abandon`, unless `__exit__` has finished by then.
    """

    def __init__(self, method: Callable[..., bool]) -> None:
        self._method = method

    def __get__(self, manager: Any, owner: type | None = None) -> Callable[..., bool]:
        if manager is None:
            return self._method
        if manager._is_entered:
            return functools.partial(self._method, manager)
        guard: list[object] = []

        def run(*exception: Any) -> bool:
            is_handled = self._method(manager, *exception)
            guard.clear()  # cancels the callback, in which Python would swallow an interrupt
            return is_handled

        def abandon(_: object) -> None:
            guard.clear()
            manager._abandon()

        bound = functools.partial(run)  # a traceback's frame would keep `run` itself alive
        guard.append(weakref.ref(bound, abandon))
        return bound
