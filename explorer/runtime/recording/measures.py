"""What is recorded only on request: statistics, kept tensors and time."""

import functools
import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch

from explorer.runtime.core.copies import Copies
from explorer.runtime.core.paths import text_of
from explorer.runtime.core.sizes import MIB
from explorer.runtime.core.statistics import StatsCollector
from explorer.runtime.core.tensors import TensorRecord, TensorTracker
from explorer.runtime.recording.log import MeasureLog
from explorer.runtime.recording.options import Options
from explorer.runtime.recording.records import FrameRecord, OpRecord, OwnerRecord, enclosing_frames

KEEP_BUDGET = 4096 * MIB


class Measures:
    """Takes the measurements that the options ask for. Results stay on their devices until `finish`."""

    def __init__(self, options: Options, ops: list[OpRecord], tensors: TensorTracker, uninitialised: set[int]) -> None:
        if options.stats:
            tensors.on_new = self._measure
        self.kept = KeptTensors(options.keep, tensors.records) if options.keep else None
        self.clock = Clock() if options.time else None
        self.log = MeasureLog(
            kept=self.kept.copies if self.kept else None, unmatched_globs=self.kept.unmatched if self.kept else []
        )
        self._ops, self._uninitialised = ops, uninitialised
        self._collector = StatsCollector()

    def _measure(self, record: TensorRecord, tensor: torch.Tensor) -> None:
        """Start on the statistics of a new version of a tensor, unless it holds no values yet."""
        is_empty = record.producer is not None and self._ops[record.producer].operator.uninitialised
        if not is_empty and record.storage.id not in self._uninitialised:
            # A write without an operator leaves the count of writes as it was, so a new object stands for the version.
            was_written_unseen = record.producer is None and record.previous is not None
            version = object() if was_written_unseen else record.storage.writes
            self._collector.add(record.id, tensor, record.storage.id, version)

    def finish(self, tensors: list[TensorRecord]) -> None:
        """Fetch the results."""
        stats = self._collector.finish()
        workspaces = self._workspaces(tensors) if stats else ()
        self.log.stats = {index: each for index, each in stats.items() if tensors[index].storage.id not in workspaces}
        if self.clock:
            self.log.seconds = self.clock.collect()

    def _workspaces(self, tensors: list[TensorRecord]) -> set[int]:
        """The storages of kernels' workspaces, which hold no meaningful values."""
        return {
            tensors[value].storage.id
            for op in self._ops
            if op.operator.first_workspace is not None
            for value, position in zip(op.outputs, op.details.results or (), strict=False)
            if position >= op.operator.first_workspace and tensors[value].storage.made
        }


class KeptTensors:
    """Copies to the host the tensors that the matching modules make and use, in forward and in backward."""

    def __init__(self, globs: tuple[str, ...], records: list[TensorRecord]) -> None:
        self.copies = Copies(KEEP_BUDGET, "cpu")
        self.unmatched = [glob for glob in dict.fromkeys(globs) if glob != "*"]
        self._globs, self._records = globs, records
        self._matches: dict[OwnerRecord, bool] = {}
        self._storages: set[int] = set()  # of all that was kept
        self._gradients: set[int] = set()  # the storages of the kept leaves' gradients
        self._functions: set[int] = set()  # the sequence numbers of the autograd.Functions in matching modules

    def keep(self, frame: FrameRecord, ids: tuple[int, ...], tensors: list[torch.Tensor]) -> None:
        """Copy tensors that are used or made inside a matching module."""
        if self._is_in_kept_module(frame):
            self._copy(ids, tensors)

    def keep_operands(
        self, op: OpRecord, forward: OpRecord | None, ids: tuple[int, ...], tensors: list[torch.Tensor]
    ) -> None:
        """Copy an operator's inputs or outputs, if it runs in a matching module or on that module's gradients.

        In backward, `forward` is the operator that is being differentiated.
        """
        leaf = op.details.accumulates
        is_gradient = leaf is not None and leaf.storage.id in self._storages
        is_backward = op.running is not None and (
            self._is_in_kept_module(forward.frame) if forward else op.running.sequence_nr in self._functions
        )
        if self._is_in_kept_module(op.frame) or is_backward or is_gradient:
            self._copy(ids, tensors)
            if op.grad_mode == "function":  # the Function's node was made last, and belongs to no operator
                self._functions.add(op.sequence_nr - 1)
            if is_gradient:
                self._gradients.update(self._records[index].storage.id for index in op.outputs)
        elif op.operator.writes:  # clipping and unscaling write to gradients that were kept
            for index, tensor in zip(ids, tensors, strict=True):
                if self._records[index].storage.id in self._gradients:
                    self.copies.keep(index, tensor)

    def _copy(self, ids: tuple[int, ...], tensors: list[torch.Tensor]) -> None:
        for index, tensor in zip(ids, tensors, strict=True):
            self.copies.keep(index, tensor)
            self._storages.add(self._records[index].storage.id)

    def _is_in_kept_module(self, frame: FrameRecord) -> bool:
        """Whether a frame runs in a matching module. A bare `*` matches all code."""
        owners = filter(None, (above.module or above.optimizer for above in enclosing_frames(frame)))
        matches = [self._matches_a_glob(owner) for owner in owners]  # all are tried, to note which globs match
        return any(matches) or "*" in self._globs

    def _matches_a_glob(self, owner: OwnerRecord) -> bool:
        if owner not in self._matches:
            names = [text_of(owner.path)]
            # A container is never called itself, so its name covers its members.
            while "." in names[-1]:
                names.append(names[-1].rpartition(".")[0])
            # As a pattern, `models[0]` would not match itself.
            matching = [glob for glob in self._globs if glob in names or any(fnmatchcase(n, glob) for n in names)]
            self.unmatched[:] = [glob for glob in self.unmatched if glob not in matching]
            self._matches[owner] = bool(matching)
        return self._matches[owner]


class Clock:
    """Times each operator alone. On CUDA it brackets the kernel with events, which are read at the end."""

    def __init__(self) -> None:
        self._host_seconds = 0.0
        self._seconds: dict[int, float] = {}
        self._events: dict[int, tuple[Any, Any]] = {}

    def timed(self, op: int, run: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
        """`run`, timed as operator `op`."""

        def on_cuda(*args: Any, **kwargs: Any) -> Any:
            stream = torch.cuda.current_stream(device)
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record(stream)
            result = self.on_host(None, run, *args, **kwargs)
            end.record(stream)
            self._events[op] = start, end
            return result

        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            return on_cuda
        # On other devices the host's clock times only the launch.
        return functools.partial(self.on_host, op if device.type == "cpu" else None, run)

    def on_host(self, op: int | None, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `run`, and add to the host's time. If `op` is given, that is also the operator's time."""
        start = time.perf_counter()
        try:
            result = run(*args, **kwargs)
        finally:
            seconds = time.perf_counter() - start
            self._host_seconds += seconds
        if op is not None:
            self._seconds[op] = seconds
        return result

    def take_host_seconds(self) -> float:
        """The host's time in operators since this was last asked."""
        seconds, self._host_seconds = self._host_seconds, 0.0
        return seconds

    def collect(self) -> dict[int, float]:
        """Seconds by operator id."""
        for device in {end.device for _, end in self._events.values()}:
            torch.cuda.synchronize(device)
        return self._seconds | {op: start.elapsed_time(end) / 1000 for op, (start, end) in self._events.items()}
