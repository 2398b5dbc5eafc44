"""What a call would return, worked out from shapes."""

import traceback
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from explorer.graph.errors import ExplorerError, ExplorerTypeError
from explorer.graph.meta import MetaInfo
from explorer.runtime._torch.compiler import Stance, run_eagerly
from explorer.runtime._torch.dispatch import no_modes
from explorer.runtime._torch.fake_tensors import is_real
from explorer.runtime._torch.symbols import NEEDS_DATA, UndecidedError, UnknownNumber, python_type
from explorer.runtime.core.arguments import tensors_in
from explorer.runtime.core.source import origin_of
from explorer.runtime.fake.dispatcher import FakeDispatcher, is_present, unobserved
from explorer.runtime.fake.function_mode import FakeFunctionMode
from explorer.runtime.fake.nesting import map_leaves
from explorer.runtime.fake.probing import infer_by_trial
from explorer.runtime.fake.sandbox import Sandbox

_MOST_OPERANDS = 8  # that a message shows


class ShapeError(ExplorerError, RuntimeError):
    """torch would refuse these operands."""


class _FailedCall(NamedTuple):
    error: Exception
    function: Any
    operands: list[torch.Tensor]


class _ProbingMode(FakeFunctionMode):
    """Probes a function that refuses symbolic sizes, and remembers the function and operands of a failure."""

    failed: _FailedCall | None = None

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return func(*args, **kwargs)
        except Exception as error:
            wants_numbers = isinstance(error, UndecidedError) or "symbolic" in str(error) or "SymInt" in str(error)
            if wants_numbers and (result := infer_by_trial(self.dispatcher, func, args, kwargs)) is not NotImplemented:
                return result
            self.failed = _FailedCall(error, func, tensors_in((args, kwargs)))
            raise


class Inference:
    """One call on fake tensors."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._fn, self._arguments = fn, (args, kwargs)
        self._stand_in_devices: dict[torch.device, torch.device] = {}  # for the devices that the machine lacks
        self._dispatcher = FakeDispatcher(self._available_device, torch.device("meta"), draws_for_real=False)
        self._dispatcher.mode.shape_env = self._dispatcher.sizes
        self._function_mode = _ProbingMode(self._dispatcher)
        self._inputs: list[torch.Tensor] = []

    def run(self) -> Any:
        """The result, with a MetaInfo for each tensor."""
        sandbox = Sandbox(self._function_mode, protects_all=False)
        with no_modes():
            try:
                return self._call(sandbox)
            finally:
                try:
                    sandbox.undo.run()
                finally:
                    sandbox.undo.run()  # in case an interrupt kept the first call from starting

    def _call(self, sandbox: Sandbox) -> Any:
        sandbox.start()
        run_eagerly(Stance(), sandbox.undo.add)
        with unobserved():
            arguments = map_leaves(self._fake, self._arguments)
            # A model on the meta device goes where its inputs are.
            if self._inputs:
                self._dispatcher.meta_device = self._inputs[0].device
        fn, (args, kwargs) = sandbox.rollback.adopt((self._fn, arguments))
        try:
            result = fn(*args, **kwargs)
        except Exception as error:
            with unobserved():
                explained = self._explained(error)
            if explained is None:
                raise
            raise explained from error
        with unobserved():
            return map_leaves(self._described, result)

    def _available_device(self, device: torch.device) -> torch.device:
        """Map a device that this machine lacks to `cpu:N`, which differs from all others and is safe for autograd."""
        if is_present(device):
            return device
        device = torch.device(device.type, device.index or 0)
        return self._stand_in_devices.setdefault(device, torch.device("cpu", len(self._stand_in_devices) + 1))

    def _fake(self, leaf: Any) -> Any:
        if isinstance(leaf, MetaInfo):
            leaf = self._dispatcher.make(leaf)
        elif is_real(leaf):
            leaf = self._dispatcher.to_fake(leaf, read=False)
        self._inputs += tensors_in(leaf)
        return leaf

    def _described(self, leaf: Any) -> Any:
        sizes = self._dispatcher.sizes
        if isinstance(leaf, torch.Tensor):
            asked_for = {used: absent for absent, used in self._stand_in_devices.items()}
            device = asked_for.get(leaf.device, leaf.device)
            shape = MetaInfo.from_tensor(leaf).shape if leaf.is_nested else map(sizes.dim, leaf.shape)
            return MetaInfo(shape, leaf.dtype, not leaf.requires_grad, device)
        if isinstance(leaf, MetaInfo):
            return leaf
        if isinstance(leaf, torch.SymInt) and not isinstance(leaf, UnknownNumber):
            return sizes.dim(leaf)
        if isinstance(leaf, torch.SymBool) or sizes.is_named(leaf):
            return python_type(leaf)(leaf)  # raises, unless it is the same for all sizes
        raise ExplorerError(f"The number that `{_name(self._fn)}` returns {NEEDS_DATA}")

    def _explained(self, error: Exception) -> ExplorerError | None:
        """torch's error, reworded with the function and its operands. None if the user's own code raised it."""
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        failed = self._function_mode.failed
        if failed is not None and failed.error is error:
            func, operands = failed.function, failed.operands
        elif origin_of(frame.f_code.co_filename) in ("torch", "machinery") and not isinstance(error, ExplorerError):
            func, operands = self._fn, self._inputs
        else:
            return None
        shown = [repr(self._described(tensor)) for tensor in operands[:_MOST_OPERANDS]]
        if len(operands) > _MOST_OPERANDS:
            shown.append("...")
        reason = self._dispatcher.sizes.with_names(str(error).partition("\nException raised from")[0])
        for absent, used in self._stand_in_devices.items():
            reason = reason.replace(str(used), str(absent))
        kind: type[ExplorerError] = ExplorerTypeError if isinstance(error, TypeError) else ShapeError
        return kind(f"`{_name(func)}` failed{' on ' if shown else ''}{', '.join(shown)}: {reason}")


def _name(fn: Any) -> str:
    if isinstance(fn, types.MethodWrapperType):  # the getter of a property such as `.T`
        fn = fn.__self__
    return str(getattr(fn, "__name__", type(fn).__name__))
