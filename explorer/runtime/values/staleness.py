"""Whether a capture is still what the traced code saw, told without reading its data."""

import contextlib
import itertools
import sys
import weakref
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

from explorer.graph.model import Status
from explorer.runtime.naming import search
from explorer.runtime.naming.names import NEARBY, VISITS
from explorer.runtime.naming.paths import Scope, attributes_of, resolve
from explorer.runtime.recording.frames import user_frames, variables_of
from explorer.runtime.recording.identity import Block, counter_of, inspect, storage_of
from explorer.runtime.recording.operators import STATISTICS
from explorer.runtime.recording.outside import Arrival
from explorer.runtime.sizes import is_released

# By a tensor's address: the identity and version of the counters that move when it is written without a sign.
Witnesses = dict[int, frozenset[tuple[int, int | None]]]

_serials = itertools.count(1)
# The last recording to write each living storage. Version counters miss many writes that recordings see.
_last_writer: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def note_writes(blocks: Iterable[Block]) -> int:
    """Remember a recording's writes, and give it its place among all recordings."""
    serial = next(_serials)
    for block in blocks:
        if block.writes and isinstance(storage := block.storage(), torch.UntypedStorage):
            _last_writer[storage] = serial
    return serial


def optimizers_in(scope: Scope) -> list[Any]:
    """The optimizers that are a few steps from a variable."""
    variables = [*scope.locals().values(), *(anchor() for _, anchor in scope.anchors.values())]
    variables += scope.globals.values()
    roots = [
        ((None, "unnamed", ""), value) for value in variables if type(value) not in (FunctionType, ModuleType, type)
    ]
    return [found for _, found in search.walk(roots, NEARBY, deep=False) if issubclass(type(found), Optimizer)]


def witnesses(scope: Scope, optimizers: list[Any], arrivals: Iterable[Arrival]) -> Witnesses:
    """Fused optimizers and BatchNorm write without moving a version, but their counts of steps and batches do move."""
    steps: Witnesses = {}
    for arrival in arrivals:
        if arrival.role == "buffer" and arrival.path and arrival.path[2] in STATISTICS:
            with contextlib.suppress(LookupError):
                if (batches := resolve((arrival.path[0], "_buffers", "num_batches_tracked"), scope)) is not None:
                    steps[arrival.address] = frozenset({(batches._cdata, counter_of(batches))})
    for stored in map(attributes_of, optimizers):
        for group in stored.get("param_groups", ()):
            for parameter in group["params"] if group.get("fused") else ():
                if isinstance(step := stored["state"].get(parameter, {}).get("step"), torch.Tensor):
                    mine = {(step._cdata, counter_of(step))}
                    steps[parameter._cdata] = steps.get(parameter._cdata, frozenset()) | mine
    return steps


class Lookup:
    """Finds a recording's by-reference captures as they are now. Make a new one for each question."""

    def __init__(self, scope: Scope, serial: int, steps_then: Witnesses, arrivals: Iterable[Arrival]) -> None:
        self._scope, self._serial, self._steps_then = scope, serial, steps_then
        with torch._C.DisableTorchFunction():
            self._steps_now = witnesses(scope, optimizers_in(scope), arrivals)

    def current(self, arrival: Arrival) -> Any:
        """What a capture's name leads to. Raises LookupError."""
        assert arrival.path is not None
        try:
            return resolve(arrival.path, self._scope)
        except LookupError:
            if self._scope.has_lost(arrival.path) and (tensor := _among_callers(arrival)) is not None:
                return tensor
            raise

    def status(self, arrival: Arrival) -> Status:
        """How a capture compares with what was traced."""
        if not arrival.by_ref:
            return "same"
        try:
            tensor = self.current(arrival)
        except LookupError:
            return "gone"
        with torch._C.DisableTorchFunction():
            if not issubclass(type(tensor), torch.Tensor) or tensor._cdata != arrival.address:
                return "rebound"
            storage, geometry = inspect(tensor)
            if storage is not arrival.version.block.storage():
                # Either `.data` was assigned, as `Module.to` does, or a new tensor has the old one's address.
                return "mutated" if arrival.role in ("parameter", "buffer") else "rebound"
            stepped = self._steps_now.get(arrival.address, frozenset()) - self._steps_then.get(arrival.address, set())
            changed = (
                geometry != arrival.version.geometry
                or is_released(tensor)
                or counter_of(tensor) != arrival.counter
                or arrival.version.block.writes > arrival.version.writes
                or _last_writer.get(storage, 0) > self._serial
            )
        return "mutated" if changed or stepped else "same"


def _among_callers(arrival: Arrival) -> torch.Tensor | None:
    """A tensor that was a variable of a function that has returned, if the functions now running still hold it."""
    if arrival.version.block.storage() is None:
        return None
    frames = list(user_frames(sys._getframe()))
    values = [value for frame in frames for value in (*variables_of(frame).values(), frame.f_globals)]
    for _, found in search.walk([((None, "unnamed", ""), value) for value in values], VISITS, deep=False):
        same = issubclass(type(found), torch.Tensor) and found._cdata == arrival.address
        if same and storage_of(found) is arrival.version.block.storage():
            return found  # type: ignore[no-any-return]
    return None
