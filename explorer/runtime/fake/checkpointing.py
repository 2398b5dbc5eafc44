"""Runs a function on shapes alone, with some of its modules really checkpointed."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.checkpoint import checkpoint

from explorer.graph.model import Graph
from explorer.runtime.fake.tracing import record_call


class _SeenModule(NamedTuple):
    position: int  # in the order in which a run came across the modules
    module: torch.nn.Module


class CheckpointedRuns:
    """Repeats one call. The call may build its model anew each time, so modules are matched by their position."""

    def __init__(self, fn: Callable[..., Any], frame: FrameType) -> None:
        """Names come from the variables of `frame`."""
        self._fn, self._frame = fn, frame
        self._by_path: dict[str, _SeenModule] = {}  # from the last run without checkpoints

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], paths: Collection[str] = ()) -> Graph:
        """The graph of a call in which the modules at `paths` are checkpointed."""
        checkpointed = dict(self._by_path[path] for path in paths if path in self._by_path)  # by position
        seen: dict[int, _SeenModule] = {}  # by the module's id
        module_paths: dict[int, str] = {}
        thread = threading.get_ident()

        def before_call(called: torch.nn.Module, arguments: object) -> None:
            if id(called) in seen or threading.get_ident() != thread:
                return
            for module in called.modules():
                position = seen.setdefault(id(module), _SeenModule(len(seen), module)).position
                if checkpointed.get(position, module) is not module:  # built by this run, so it needs no restoring
                    _checkpoint(module)
                    checkpointed[position] = module

        with contextlib.ExitStack() as stack:
            for module in checkpointed.values():
                stack.callback(_restore, module, vars(module).get("forward"))
                _checkpoint(module)
            stack.enter_context(register_module_forward_pre_hook(before_call))
            graph = record_call(self._fn, args, kwargs, self._frame, module_paths)
        if not paths:
            self._by_path = {path: seen[key] for key, path in module_paths.items() if key in seen}
        return graph


def _checkpoint(module: torch.nn.Module) -> None:
    original = module.forward

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return original(*args, **kwargs)
        keywords = {name: _without_cache(value) for name, value in kwargs.items()}
        return checkpoint(functools.partial(original, **keywords), *map(_without_cache, args), use_reentrant=False)

    vars(module)["forward"] = forward


def _restore(module: torch.nn.Module, own_forward: object) -> None:
    vars(module).pop("forward", None)
    if own_forward is not None:
        vars(module)["forward"] = own_forward


def _without_cache(argument: Any) -> Any:
    """None for a key-value cache, to which recomputing would append again. transformers' checkpointing drops it too."""
    bases = type(argument).__mro__
    return None if any(base.__module__ == "transformers.cache_utils" for base in bases) else argument
