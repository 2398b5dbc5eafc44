"""Records a trace from shapes alone, by running a `Session` inside a `Sandbox`."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import FrameType, TracebackType
from typing import Any

import torch
from msgspec.structs import replace
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from explorer.graph.errors import ExplorerValueError
from explorer.graph.findings import META, Report
from explorer.graph.meta import MetaInfo
from explorer.graph.model import Finding, Graph
from explorer.runtime._torch.modules import remove_global_hook
from explorer.runtime.assembly.builder import Assembly
from explorer.runtime.core import search
from explorer.runtime.core.paths import Path, text_of
from explorer.runtime.core.scope import variables_of
from explorer.runtime.fake.dispatcher import FakeDispatcher, is_present, unobserved
from explorer.runtime.fake.function_mode import FakeFunctionMode
from explorer.runtime.fake.nesting import map_leaves
from explorer.runtime.fake.sandbox import Sandbox
from explorer.runtime.recording.options import Options, checked_options
from explorer.runtime.recording.session import Session, running_session

_CPU = torch.device("cpu")


class MetaSession:
    """Records the code that `frame` runs, on shapes alone.

    Call `begin` or `begin_call`, and then `finish`. If any of them raises, call `abandon`.
    """

    def __init__(self, frame: FrameType, options: Options) -> None:
        self._frame, self._options = frame, options
        self._session: Session | None = None
        self._missing_devices: set[str] = set()
        self._dispatcher = FakeDispatcher(self._available_device, _CPU, draws_for_real=True)
        self._sandbox = Sandbox(FakeFunctionMode(self._dispatcher), protects_all=True)

    def begin(self, reads: Iterable[Path]) -> None:
        """Start to record the rest of the frame's own code. `reads` is passed on to `Session`."""
        self._sandbox.start()
        for namespace in (self._frame.f_globals, variables_of(self._frame)):
            self._sandbox.rollback.adopt_variables(namespace, self._frame.f_code)
        self._record(self._options, reads)

    def begin_call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Start to record one call. Gives the function and the arguments to call it with, which hold fake tensors."""
        self._sandbox.start()
        names = _argument_names(self._frame, fn, args, kwargs)
        fn, args, kwargs = self._sandbox.rollback.adopt((fn, *map_leaves(self._fake_for_meta, (args, kwargs))))
        named = dict(zip(names, (getattr(fn, "__self__", fn), *args, *kwargs.values()), strict=True))
        named = _closure_variables(fn) | named
        self._sandbox.undo.add(named.clear)
        captures = {name: functools.partial(named.get, name) for name in named if _has_tensors(named[name])}
        self._record(dataclasses.replace(self._options, captures=captures), ())
        return fn, args, kwargs

    def finish(
        self,
        name: str,
        error: BaseException | None,
        traceback: TracebackType | None,
        module_paths: dict[int, str] | None = None,
    ) -> Graph:
        """Stop, and restore everything. Only the graph is kept, since the fake tensors are gone afterwards.

        `module_paths` is filled with the path of each module that ran, by the module's id.
        """
        assert self._session is not None
        if isinstance(error, ValueError) and "read-only" in str(error):
            error.add_note("While tracing from shapes alone a large NumPy array is read-only, so that it stays as is.")
        try:
            log = self._session.finish(error, traceback)
            if module_paths is not None:
                module_paths.update((id(owner.ref()), text_of(owner.path)) for owner in log.owners)
            with unobserved():
                graph = Assembly(log, name, "meta").graph
        finally:
            self.abandon()
        return replace(graph, findings=(self._device_note(graph), *graph.findings))

    def abandon(self) -> None:
        """Take off whatever is still installed, and restore the user's objects. A second call does nothing."""
        self._sandbox.undo.run()

    def _record(self, options: Options, reads: Iterable[Path]) -> None:
        # A model that the code builds must stay alive until the end, when its parameters are listed.
        built: dict[int, torch.nn.Module] = {}

        def keep_alive(module: torch.nn.Module, *details: Any) -> None:
            built[id(module)] = module

        self._sandbox.undo.add(remove_global_hook, keep_alive)
        register_module_module_registration_hook(keep_alive)
        choose_foreach = self._choose_foreach  # hooks are removed by identity, and each lookup makes a new method
        self._sandbox.undo.add(remove_global_hook, choose_foreach)
        register_optimizer_step_pre_hook(choose_foreach)
        self._sandbox.undo.add(self._abandon_session, running_session())
        self._session = Session(self._frame, options, reads)

    def _choose_foreach(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        """On CUDA most optimizers default to `foreach`, with large temporaries. On fake tensors they never would."""
        if not self._sandbox.rollback.protects(optimizer) or isinstance(optimizer, torch.optim.Adafactor):
            return
        for group in optimizer.param_groups:
            is_default = group.get("foreach", False) is None and not (group.get("fused") or group.get("differentiable"))
            is_on_cuda = "cuda" in self._missing_devices or all(tensor.is_cuda for tensor in group["params"])
            if is_default and is_on_cuda and not isinstance(group.get("lr"), torch.Tensor):
                group["foreach"] = True

    def _abandon_session(self, outer: Session | None) -> None:
        # An interrupt may have come after the session started and before it was assigned.
        if (session := self._session or running_session()) and session is not outer:
            session.abandon()

    def _available_device(self, device: torch.device) -> torch.device:
        if device.type != "meta" and is_present(device):
            return device
        self._missing_devices.add(device.type)
        return _CPU

    def _fake_for_meta(self, leaf: Any) -> Any:
        if not isinstance(leaf, MetaInfo):
            return leaf
        if not all(isinstance(dim, int) for dim in leaf.shape):
            raise ExplorerValueError(
                f"A trace counts bytes and FLOPs, so it needs numbers for the dimensions of {leaf}. "
                "For shapes in terms of names, use infer_meta."
            )
        return self._dispatcher.make(leaf)

    def _device_note(self, graph: Graph) -> Finding:
        devices = sorted({value.device.partition(":")[0] for value in graph.values if value.device} or {"cpu"})
        message = f"Traced from shapes alone, assuming {' and '.join(devices).upper()} kernels."
        if absent := sorted(self._missing_devices - {"meta"}):
            message += f" The code asked for {' and '.join(absent)}, which this machine does not have."
        message += " Another device may choose other kernels, such as for attention, and save other tensors."
        return META.finding(Report(message, ", ".join(devices)))


def record_call(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    frame: FrameType | None = None,
    module_paths: dict[int, str] | None = None,
) -> Graph:
    """The graph of one call on shapes alone, for internal use: it does not become `explorer.last()`.

    Names come from `frame`, by default the caller's. `module_paths` is as for `MetaSession.finish`.
    """
    session = MetaSession(frame or sys._getframe(1), checked_options())
    try:
        fn, args, kwargs = session.begin_call(fn, args, kwargs)
        try:
            fn(*args, **kwargs)
        except BaseException as error:
            session.finish("", error, error.__traceback__)
            raise
        return session.finish("", None, None, module_paths)
    finally:
        session.abandon()


def _argument_names(frame: FrameType, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """Distinct names for a function's owner and its arguments: the caller's variables, or else the parameters."""
    variables = {**frame.f_globals, **variables_of(frame)}
    used = {*frame.f_code.co_names, *frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars}
    variable_names = {id(value): name for name, value in variables.items() if name in used}
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters.values()
    except (TypeError, ValueError, AttributeError):
        parameters = {}.values()
    positional = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    positional += [f"args[{index}]" for index in range(len(positional), len(args))]
    names: list[str] = []
    for value, name in [(getattr(fn, "__self__", fn), "model"), *zip(args, positional, strict=False)]:
        candidates = variable_names.get(id(value), name), name, f"{name}_{len(names)}"
        names.append(next(each for each in candidates if each not in names and each not in kwargs))
    return [*names, *kwargs]


def _closure_variables(fn: Any) -> dict[str, Any]:
    found = {}
    if inspect.isfunction(fn):
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not yet bound
                found[name] = cell.cell_contents
    return found


def _has_tensors(value: Any) -> bool:
    return any(True for _ in search.objects_in([value], search.NEARBY))
