"""The part of a trace that stays in the process that recorded it: lookups, kept tensors and recipes."""

import cmath
import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import copy as shallow_copy
from typing import Any, Literal

import torch

from explorer.graph.errors import ExplorerError, ExplorerTypeError, ExplorerValueError
from explorer.graph.messages import Provenance
from explorer.graph.model import Stats, Status
from explorer.runtime._torch import pytree
from explorer.runtime._torch.dispatch import no_subclass_torch_function
from explorer.runtime.assembly.builder import Assembly
from explorer.runtime.core import statistics
from explorer.runtime.core.copies import CHECK_BUDGET, copy_of
from explorer.runtime.core.fingerprints import Fingerprinter
from explorer.runtime.core.scope import resolve
from explorer.runtime.core.settings import summary_at
from explorer.runtime.core.sizes import MIB, is_released
from explorer.runtime.core.tensors import TensorRecord, shape_of, view_of_storage
from explorer.runtime.recording.log import RecordingLog
from explorer.runtime.recording.records import TO_NUMPY
from explorer.runtime.replay.lazy import LazyTensor
from explorer.runtime.replay.plan import Observer, ReplayPlan, private_copies, same_shapes
from explorer.runtime.replay.staleness import CaptureLookup
from explorer.runtime.replay.survivors import SurvivingResults
from explorer.runtime.replay.vetting import Vetting
from explorer.runtime.replay.wording import keep_glob, op_text, value_text

_STATUS_WORDS = {
    "mutated": "has been written to",
    "rebound": "has been bound to another tensor",
    "gone": "has been deleted",
}


class LiveTrace:
    """Answers the questions that need live objects. It keeps only the parts of the log that those need."""

    def __init__(self, log: RecordingLog, name: str) -> None:
        assembly = Assembly(log, name)
        self.graph, self.recipes = assembly.graph, assembly.recipes
        self.vetting = Vetting(log, self.graph, self.recipes)
        self._scope, self._at_end, self._containers = log.scope, log.captures.at_end, log.variables.structures
        self._captures = {captured.tensor.id: captured for captured in log.captures.records}
        self._scalars, self._scalars_at_end = log.code.scalars, log.code.scalars_at_end
        self._kept = log.captures.copies.tensors | (log.measures.kept.tensors if log.measures.kept else {})
        self._copies, self._survivors = log.captures.copies, SurvivingResults(log, self.graph)
        self._random = {op: record.details.random for op, record in enumerate(log.ops) if record.details.random}

    def statuses(self, *, quick: bool = False) -> list[Status]:
        """Each capture's status now, in the order of `Graph.captures`. With `quick`, only samples of data are read."""
        lookup = self._lookup(quick=quick)
        return [
            self._scalar_status(capture.name) if capture.value is None else lookup.status(self._captures[capture.value])
            for capture in self.graph.captures
        ]

    def changes(self) -> dict[int | str, Status | Literal["updated"]]:
        """A quick look at each capture, by value id or, for a Python value, by name.

        A capture is `updated` if the traced code changed it, and it is still as the code left it.
        """
        lookup = self._lookup(quick=True)
        changes: dict[int | str, Status | Literal["updated"]] = {}
        for capture, status in zip(self.graph.captures, self.statuses(quick=True), strict=True):
            since = status  # the status since the traced code ended
            if status != "same" and capture.value in self._at_end:
                since = lookup.compare(self._captures[capture.value], self._at_end[capture.value])
            elif status != "same" and capture.name in self._scalars_at_end:
                now = summary_at(self._scalars[capture.name].path, self._scope)
                since = "same" if now == self._scalars_at_end[capture.name] else status
            key = capture.name if capture.value is None else capture.value
            changes[key] = "updated" if since == "same" and status != "same" else since
        return changes

    def snapshot(self) -> dict[str, Any]:
        """What each by-reference name leads to now. Names that are gone are left out."""
        lookup, found = self._lookup(), {}
        for capture in self.graph.captures:
            try:
                if capture.value is None:
                    found[capture.name] = resolve(self._scalars[capture.name].path, self._scope)
                elif capture.by_ref:
                    found[capture.name] = lookup.current(self._captures[capture.value])
            except LookupError:
                continue
        return found

    def value(self, index: int, key: str | None = None) -> tuple[torch.Tensor, Provenance]:
        """A value's tensor, and where that came from. An error names it by the `key` that the user gave."""
        if (copy := self._saved_copy(index)) is not None:
            return copy_of(copy, self.graph.values[index].device), "kept"
        if (alive := self._survivors.get(index)) is not None:
            return copy_of(alive), "current"
        plan = self.plan([index])
        tensor = self.run(plan, self.leaves(plan, index, key))[index]
        self._compare_statistics(index, tensor)
        return tensor, "recomputed" if plan.ops else "current"

    def keep(self, values: Iterable[int]) -> None:
        """Copy these values to the host now, so that they outlast the captures that they come from."""
        for index in set(values) - self._kept.keys():
            with contextlib.suppress(ExplorerError):  # asking for it later gives the reason
                self._kept[index] = self.value(index)[0].cpu()

    def plan(self, values: Iterable[int], ops: Iterable[int] = ()) -> ReplayPlan:
        """What must run again to get these values, and to run these operators."""
        return ReplayPlan(self.graph, self.recipes, values, ops)

    def leaves(self, plan: ReplayPlan, wanted: int | None = None, key: str | None = None) -> dict[int, torch.Tensor]:
        """A plan's captures as the traced code saw them. Do not write to them. An error names the `wanted` value."""
        lookup = self._lookup()
        return {leaf: self._as_traced(leaf, lookup, wanted, key) for leaf in plan.leaves}

    def leaves_or_current(self, leaves: Iterable[int]) -> tuple[dict[int, torch.Tensor], list[int]]:
        """Like `leaves`, but a weight whose traced version is lost is given as it is now. Those are listed too."""
        lookup, values, tensors, current = self._lookup(), self.graph.values, {}, []
        for leaf in leaves:
            first = leaf  # a leaf may be a later version of a capture, such as an updated weight
            while first not in self._captures:
                first = values[first].previous  # type: ignore[assignment]
            captured = self._captures[first]
            try:
                if first == leaf:
                    tensors[leaf] = self._as_traced(leaf, lookup)
                    continue
            except ExplorerError:
                if captured.role not in ("parameter", "buffer") or not captured.by_ref:
                    raise
            try:
                now = lookup.current(captured) if captured.by_ref else self._saved_copy(first)
                tensors[leaf] = self._conformed(leaf, now)
            except LookupError:
                raise ExplorerError(f"`{values[first].name}` has been deleted since it was traced.") from None
            current.append(leaf)
        return tensors, current

    def unseen_paths(self, plan: ReplayPlan, source: int, unaffected: Iterable[int]) -> str | None:
        """How a change of `source` could reach a plan's targets without an operator, apart from `unaffected`."""
        changed = {source}.intersection(self._captures)
        others = shallow_copy(plan)
        others.leaves = list(set(plan.leaves).difference({source}, unaffected))
        return next(self.vetting.unseen_paths(others, self._captures, changed, changed), None)

    def run(
        self, plan: ReplayPlan, leaves: dict[int, torch.Tensor], observe: Observer | None = None, *, check: bool = False
    ) -> dict[int, torch.Tensor]:
        """A plan's targets, computed from `leaves`, which stay as they are.

        With `check`, it raises where the real code might have taken another path.
        """
        graph = self.graph
        by_storage: defaultdict[int | None, dict[int, torch.Tensor]] = defaultdict(dict)
        with torch.inference_mode(False), no_subclass_torch_function():
            leaves = {leaf: tensor.detach() for leaf, tensor in leaves.items()}
            for leaf, tensor in leaves.items():
                by_storage[graph.values[leaf].storage][leaf] = tensor
            for storage in plan.written_storages().intersection(by_storage):
                leaves |= private_copies(graph, by_storage.pop(storage))
            tensors = plan.run(leaves, self._random, self._refuse_other_path if check else None, observe)
            # A target that is a view of a capture is copied, so that the user's memory is not handed out.
            return {v: copy_of(t) if graph.values[v].storage in by_storage else t for v, t in tensors.items()}

    def value_or_current(self, index: int) -> tuple[torch.Tensor, Provenance]:
        """Like `value`, but a capture that has been overwritten, such as a trained weight, is given as it is now."""
        captured, lookup = self._captures.get(index), self._lookup()
        if captured is None or self._saved_copy(index) is not None or lookup.status(captured) != "mutated":
            return self.value(index)
        tensor = lookup.current(captured)
        return self.value(index) if is_released(tensor) else (tensor.detach(), "current")

    def replay(self, replacements: Mapping[str, Any], *, check: bool) -> dict[str, Any]:
        """The assigned variables, computed again from the present captures or their replacements."""
        graph, lookup = self.graph, self._lookup()
        given = self._replacements_by_value(replacements)
        if graph.is_truncated:
            raise ExplorerError("Recording stopped at max_ops, so how the variables came about is unknown. Raise it.")
        targets = [value for _, value in graph.variables]
        targets += [leaf.id for _, leaves in self._containers.values() for leaf in leaves if type(leaf) is TensorRecord]
        plan = ReplayPlan(graph, self.recipes, targets)
        decisions = self.vetting.decisions(plan) if check else []
        plan = ReplayPlan(graph, self.recipes, targets, decisions) if decisions else plan
        if check and (reason := next(self.vetting.changed_python(plan), None)):
            raise ExplorerError(f"{reason} A replay cannot follow that. Trace again; check=False replays as recorded.")
        leaves = {leaf: given[leaf] if leaf in given else self._as_it_is_now(leaf, lookup) for leaf in plan.leaves}
        if check:
            # A capture that no operator of the plan reads can still reach the results without an operator.
            stale = (index for index, each in self._captures.items() if lookup.status(each) not in ("same", "gone"))
            changed = {*given, *stale}
            if changed and (reason := next(self.vetting.unseen_paths(plan, self._captures, given, changed), None)):
                raise ExplorerError(f"{reason} check=False accepts what was recorded.")
        return self._as_variables(self.run(plan, leaves, check=check))

    def _as_it_is_now(self, leaf: int, lookup: CaptureLookup) -> torch.Tensor:
        """What a capture's name leads to now. A capture without a name can only be had as it was traced."""
        captured = self._captures[leaf]
        if not captured.by_ref:
            return self._as_traced(leaf, lookup)
        try:
            return self._conformed(leaf, lookup.current(captured))
        except LookupError:
            name = str(self.graph.values[leaf].name)
            raise ExplorerError(f"`{name}` no longer exists. Give a replacement: replay({{{name!r}: ...}}).") from None

    def _lookup(self, *, quick: bool = False) -> CaptureLookup:
        # Showing a trace in the cell that made it must not wait for a device.
        return CaptureLookup(
            self._scope, reads_data=not (quick and self._scope.is_still_running_cell()), whole=not quick
        )

    def _scalar_status(self, name: str) -> Status:
        path, then, _ = self._scalars[name]
        try:
            now = resolve(path, self._scope)
        except LookupError:
            return "gone"
        return "same" if now is then or (type(now) is type(then) and now == then) else "rebound"

    def _saved_copy(self, index: int) -> torch.Tensor | None:
        """The copy that was made of a value, or of its storage before the traced code overwrote it."""
        captured = self._captures.get(index)
        if index in self._kept:
            return self._kept[index].to(self.graph.values[index].device)
        if not (captured and captured.is_plain and captured.tensor.storage.id in self._copies.storages):
            return None
        copy = view_of_storage(self._copies.storages[captured.tensor.storage.id], captured.tensor.geometry)
        # Something unseen may have written a capture between its first use and the operator that overwrote it.
        return None if Fingerprinter().differs(copy, captured.fingerprint, whole=True) else copy

    def _as_traced(
        self, leaf: int, lookup: CaptureLookup, wanted: int | None = None, key: str | None = None
    ) -> torch.Tensor:
        """A capture as the traced code saw it, or an error that says how to keep the value that needs it."""
        graph, captured = self.graph, self._captures[leaf]
        if (copy := self._saved_copy(leaf)) is not None:
            return copy
        if captured.by_ref and (status := lookup.status(captured)) == "same":
            return lookup.current(captured)  # type: ignore[no-any-return]
        if captured.by_ref and status != "mutated" and (unnamed := lookup.in_memory(captured)) is not None:
            return unnamed
        wanted = leaf if wanted is None else wanted
        subject, storage = value_text(graph, wanted, key), captured.tensor.storage
        if graph.values[leaf].name != graph.values[wanted].name:
            subject += f" needs `{graph.values[leaf].name}`, which"
        budget = f"did not fit the {self._copies.budget // MIB:,} MiB kept for replay"
        advice = f"To keep the value, trace with --keep {keep_glob(graph, wanted, key)!r}."
        if not captured.by_ref:
            problem, advice = f"has no name and {budget}", f"{advice} Or name it with trace(captures={{...}})."
        elif storage.writes and storage.id not in self._copies.storages and captured.is_plain:
            problem = f"has been written to by the traced code, and its old contents {budget}"
            if not graph.checked and captured.role not in ("optimizer_state", "gradient"):
                advice += f" --check keeps up to {CHECK_BUDGET // MIB:,} MiB."
        else:
            problem = f"{_STATUS_WORDS[status]} since it was traced"
        raise ExplorerError(f"{subject} {problem}. {advice}")

    def _replacements_by_value(self, replacements: Mapping[str, Any]) -> dict[int, torch.Tensor]:
        if not isinstance(replacements, Mapping):
            raise ExplorerTypeError("replay takes a dict from capture names to tensors, such as {'batch': other}.")
        captures = {capture.name: capture.value for capture in self.graph.captures}
        given = {}
        for name, tensor in replacements.items():
            if name not in captures:
                inputs = [f"`{capture.name}`" for capture in self.graph.captures if capture.role == "input"]
                raise ExplorerValueError(
                    f"No capture is named {name!r}. The inputs are {', '.join(inputs[:8]) or 'none'}."
                )
            if (value := captures[name]) is None:
                raise ExplorerValueError(
                    f"`{name}` is a Python value, which operators took as a constant. Trace again."
                )
            given[value] = self._conformed(value, tensor.get() if isinstance(tensor, LazyTensor) else tensor)
        return given

    def _conformed(self, index: int, tensor: Any) -> torch.Tensor:
        """A replacement for a capture, checked, and laid out as the recorded views expect."""
        value: Any = self.graph.values[index]
        if not isinstance(tensor, torch.Tensor):
            raise ExplorerTypeError(f"`{value.name}` must be a tensor, not a {type(tensor).__name__}.")
        found = str(tensor.dtype).removeprefix("torch."), list(shape_of(tensor))
        if found != (value.dtype, list(value.shape)):
            raise ExplorerValueError(
                f"`{value.name}` was {value.dtype}{list(value.shape)} when traced and is {found[0]}{found[1]} now. "
                "A replay needs the same shape and dtype; trace again for others."
            )
        moved: torch.Tensor = tensor.detach().to(value.device)
        if value.strides and not value.type and 0 not in value.strides and moved.stride() != value.strides:
            return moved.new_empty_strided(value.shape, value.strides).copy_(moved)
        return moved

    def _refuse_other_path(self, index: int, result: Any) -> None:
        op, then = self.graph.ops[index], self.vetting.reads.get(index)
        if then not in (None, TO_NUMPY) and _differ(result, then):
            problem = f"gave Python {then!r} when traced and {result!r} now"
        elif not same_shapes(self.graph, op, result):
            problem = "gives another shape than when traced"
        else:
            return
        raise ExplorerError(
            f"{op_text(self.graph, op)} {problem}, so the code might have taken another path. "
            "check=False accepts the recorded one."
        )

    def _compare_statistics(self, index: int, tensor: torch.Tensor) -> None:
        """Raise if a recomputed tensor does not have the statistics that were recorded for it."""
        graph = self.graph
        if (then := graph.values[index].stats) is None:
            return
        collector = statistics.StatsCollector()  # as when it was recorded, so that the rounding is the same
        collector.add(index, tensor)
        now = collector.finish().get(index)
        if now and not _agree(then, now):
            raise ExplorerError(
                f"{value_text(graph, index)} comes out differently now (mean {now.mean}, was {then.mean}), "
                "so something it needs was written unseen, as through `.data` or NumPy. "
                f"Trace with --keep {keep_glob(graph, index)!r}."
            )

    def _as_variables(self, tensors: dict[int, torch.Tensor]) -> dict[str, Any]:
        """The replayed tensors by variable. Those that were in a list, dict or other container get a new one."""
        variables: dict[str, Any] = {}
        for root, (name, value) in zip(self.vetting.assigned_names, self.graph.variables, strict=True):
            spec, leaves = self._containers.get(root, (None, []))
            if not any(type(leaf) is TensorRecord for leaf in leaves):
                variables[name] = tensors[value]
            elif root not in variables:
                filled = [tensors[leaf.id] if type(leaf) is TensorRecord else leaf for leaf in leaves]
                variables[root] = pytree.tree_unflatten(filled, spec)
        return variables


def _differ(a: complex, b: complex) -> bool:
    return a != b and not (cmath.isnan(a) and cmath.isnan(b))


def _agree(then: Stats, now: Stats) -> bool:
    """Equal but for rounding, which may differ between runs on a GPU."""
    scale = max(abs(then.min or 0), abs(then.max or 0))
    pairs = (then.min, now.min), (then.max, now.max), (then.mean, now.mean), (then.std, now.std)
    close = all(
        a == b or (a is not None and b is not None and math.isclose(a, b, abs_tol=2e-6 * scale)) for a, b in pairs
    )
    return close and (then.nans, then.infs) == (now.nans, now.infs)
