"""`Trace.influence`: changes one position of a tensor at a time, replays, and measures how far another moved."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from explorer.graph.arguments import arguments
from explorer.graph.errors import ExplorerError, ExplorerTypeError, ExplorerValueError
from explorer.graph.meta import shape_text
from explorer.graph.model import Graph
from explorer.runtime.core.arguments import tensors_in
from explorer.runtime.core.copies import copy_of
from explorer.runtime.recording.records import TO_NUMPY
from explorer.runtime.replay import changes
from explorer.runtime.replay.live import LiveTrace
from explorer.runtime.replay.plan import ReplayPlan, same_shapes
from explorer.runtime.replay.wording import op_text, value_text

_THRESHOLDS = ("aten.gt.", "aten.ge.", "aten.lt.", "aten.le.", "aten.greater", "aten.less")
_MOST_NOISE = 256  # in units of the resolution. A larger move is a jump of the function, as in `round`


class InfluenceRow(NamedTuple):
    """How far each position of the target moved for one position of the source. NaN is unknown, for `reason`."""

    moved: list[float]
    reason: str | None = None


class _PathChanged(ExplorerError):
    """The real code might not have run the recorded operators."""


class Influence:
    """The replays that lead from a source to a target. `dim` is one dimension, or the source's and the target's."""

    def __init__(self, live: LiveTrace, source: int, target: int, dim: object) -> None:
        graph = live.graph
        dims = tuple(dim) if isinstance(dim, tuple | list) and len(dim) == 2 else (dim, dim)
        self._live, self._source, self._target = live, source, target
        self._source_dim, self.height = _dimension(graph, source, dims[0])
        self._target_dim, self.width = _dimension(graph, target, dims[1])
        self._plan, upstream = _InfluencePlan(live, source, target), live.plan([source])
        self._unseen_path = self._plan.unseen_path(live)
        self._leaves, current = live.leaves_or_current({*self._plan.leaves, *upstream.leaves} - {source})
        if source in upstream.leaves:
            self._leaves |= live.leaves_or_current([source])[0]
        self._original = changes.dense_copy(live.run(upstream, self._leaves_of(upstream))[source])
        self._has_elements = 0 not in (graph.values[target].shape or ())
        self.note: str | None = None
        if current:
            name = graph.values[current[0]].name
            self.note = f"`{name}` has changed since it was traced, so this is the influence with today's weights."

    def _leaves_of(self, plan: ReplayPlan) -> dict[int, torch.Tensor]:
        return {leaf: self._leaves[leaf] for leaf in plan.leaves if leaf in self._leaves}

    def rows(self, start: int = 0) -> Iterator[InfluenceRow]:
        """A row for each position of the source from `start` on. Each takes two replays."""
        positions, original = range(start, self.height), self._original
        reason = self._unseen_path
        if reason is None and self._target in self._plan.affected and original.numel() and self._has_elements:
            try:
                before, compared = self._replay(original)
            except _PathChanged as refusal:
                reason = str(refusal)
            else:
                yield from self._measured_rows(positions, before, compared)
                return
        yield from (InfluenceRow([math.nan if reason else 0.0] * self.width, reason) for _ in positions)

    def _measured_rows(
        self, positions: range, before: torch.Tensor, compared: dict[int, torch.Tensor]
    ) -> Iterator[InfluenceRow]:
        resolution = changes.resolution(self._plan, self._plan.affected, roundings=4)
        original, noise = self._original, self._rounding_noise(before, resolution)
        others = [changes.other_values(original, opposite=opposite) for opposite in (False, True)]
        is_nan = self._largest_by_position(before.isnan().float()) > 0
        for position in positions:
            at = changes.along(torch.arange(self.height, device="cpu") == position, self._source_dim, original.dim())
            try:
                trials = [self._replay(changes.changed_at(original, at, other)) for other in others]
            except ExplorerError as refusal:
                yield InfluenceRow([math.nan] * self.width, str(refusal))
                continue
            up, down = (self._moves(before, after, noise, resolution) for after, _ in trials)
            moved = torch.fmax(up, down)
            reason = "The change made the target NaN." if moved.isnan().any() else None
            # A position that did not move is unknown if it held NaN, or if a larger change might have taken a branch.
            if (is_nan & (moved == 0)).any():
                moved, reason = moved.masked_fill(is_nan & (moved == 0), math.nan), "The target held NaN already."
            for value, op in self._plan.thresholds.items():
                if (moved == 0).any() and any(not seen[value].equal(compared[value]) for _, seen in trials):
                    moved, reason = moved.masked_fill(moved == 0, math.nan), _path_message(self._live.graph, op)
            yield InfluenceRow(moved.tolist(), reason)

    def _moves(self, before: torch.Tensor, after: torch.Tensor, noise: torch.Tensor, resolution: float) -> torch.Tensor:
        """How far each position of the target moved, where that is more than rounding."""
        distance = changes.distance(before, after).masked_fill_(before.isnan(), 0)
        # A large move brings larger rounding errors with it.
        added_noise = noise.max().clamp(max=resolution * distance.nan_to_num(0, 0).max())
        return self._largest_by_position(distance.masked_fill_(distance <= noise + added_noise, 0))

    def _replay(self, source: torch.Tensor) -> tuple[torch.Tensor, dict[int, torch.Tensor]]:
        """The target, and the numbers that were compared to choose a path."""
        self._plan.compared = {}
        target = self._live.run(self._plan, self._leaves_of(self._plan) | {self._source: source})[self._target]
        if target.is_nested or target.layout != torch.strided:
            raise ExplorerValueError(f"{value_text(self._live.graph, self._target)} is no dense tensor. Pick another.")
        if target.shape != self._live.graph.values[self._target].shape:
            raise _PathChanged(f"The data chose the shape of the target, which became {shape_text(target.shape)}.")
        return target, self._plan.compared

    def _rounding_noise(self, before: torch.Tensor, resolution: float) -> torch.Tensor:
        """How far rounding alone may move each element. A replay with jitter shows what cancellation adds."""
        least = resolution * changes.magnitudes(before)
        if resolution > 1e-6:  # in half precision the jitter itself would be large
            return least
        self._plan.jitter = resolution
        try:
            jittered = changes.distance(before, self._replay(self._original)[0]).nan_to_num_(0, 0).max()
        except ExplorerError:
            return least
        finally:
            self._plan.jitter = 0
        return torch.maximum(least, (_MOST_NOISE * least).clamp(max=float(jittered)))

    def _largest_by_position(self, distances: torch.Tensor) -> torch.Tensor:
        return distances.movedim(self._target_dim, 0).reshape(self.width, -1).amax(1)


class _InfluencePlan(ReplayPlan):
    """A plan from a source to a target, which refuses to go on where the real code might not have."""

    def __init__(self, live: LiveTrace, source: int, target: int) -> None:
        graph, self._source, self._reads = live.graph, source, live.vetting.reads
        end = graph.values[target].producer
        decisions = live.vetting.decisions(ReplayPlan(graph, live.recipes, [target], given={source}))
        decisions = [op for op in decisions if end is not None and op < end and not _is_range_check(graph, op)]
        # Only the decisions that depend on the source can come out differently.
        steered = changes.downstream(ReplayPlan(graph, live.recipes, [], decisions, {source}), {source})
        self._decisions = {op for op in decisions if not steered.isdisjoint(graph.ops[op].inputs)}
        super().__init__(graph, live.recipes, [target], self._decisions, {source})
        self.affected = changes.downstream(self, {source}) | ({target} if self._decisions else set())
        branches = (op for op in self._decisions.intersection(self._reads) if not live.vetting.only_guards(op))
        # The floats that a branch compares, each with the operator that hands Python the outcome.
        self.thresholds = {value: op for op in branches for value in self._floats_compared_for(op)}
        self.compared: dict[int, torch.Tensor] = {}  # what each of the `thresholds` held in the last run
        self.jitter = 0.0  # a relative error to add to the results of the operators that read the source

    def unseen_path(self, live: LiveTrace) -> str | None:
        """How the source may reach the target without an operator, so that no replay would show it."""
        graph, source = self.graph, self._source
        source_op, unaffected = graph.values[source].producer or 0, []
        for gap in graph.gaps:
            read = changes.downstream(ReplayPlan(graph, self.recipes, gap.sources, given={source}), {source})
            if gap.op < source_op or (gap.sources and read.isdisjoint(gap.sources)):
                unaffected.append(gap.value)
        for index in sorted(self.ops):
            shared = [v for v in graph.ops[index].writes if graph.values[v].storage == graph.values[source].storage]
            if not self.affected.issuperset(shared):
                return f"{op_text(graph, graph.ops[index])} writes the source through another view. Pick that one."
        return live.unseen_paths(self, source, unaffected)

    def _floats_compared_for(self, read: int) -> Iterator[int]:
        """The single floats whose size decided what Python read, as `x.sum()` does in `if x.sum() > 0`."""
        graph, waiting, seen = self.graph, list(self.graph.ops[read].inputs), set()
        while waiting:
            if (value := waiting.pop()) in seen or (producer := graph.values[value].producer) is None:
                continue
            seen.add(value)
            op = graph.ops[producer]
            for operand in self.affected.intersection(op.inputs):
                if "float" not in (graph.values[operand].dtype or ""):
                    waiting.append(operand)
                elif op.name.startswith(_THRESHOLDS) and set(graph.values[operand].shape or ()) <= {1}:
                    yield operand

    def _run_op(self, index: int, inputs: list[torch.Tensor], random: Any) -> Any:
        graph, op = self.graph, self.graph.ops[index]
        for value, tensor in zip(op.inputs, inputs, strict=True):
            if value in self.thresholds and value not in self.compared:
                self.compared[value] = copy_of(tensor)
        result = super()._run_op(index, inputs, random)
        if self.jitter and not (op.view or op.writes) and self._reads_source(index):
            for tensor in filter(torch.is_floating_point, tensors_in(result)):
                tensor.mul_(1 + self.jitter * changes.fixed_noise(tensor).to(tensor.dtype))
        then = self._reads.get(index)
        if index in self._decisions and then not in (None, TO_NUMPY) and result != then:
            raise _PathChanged(f"{_path_message(graph, index)} It was {then!r} when traced, and became {result!r}.")
        if self.recipes[index].operator.dynamic and not same_shapes(graph, op, result):
            self._refuse_resizing(index, result)
        return result

    def _reads_source(self, index: int) -> bool:
        graph, op = self.graph, self.graph.ops[index]
        memory = graph.values[self._source].storage
        return any(value in self.affected and graph.values[value].storage == memory for value in op.inputs)

    def _refuse_resizing(self, index: int, result: Any) -> None:
        """A selection may grow or shrink, unless Python may have used its size: to skip it, or as an argument."""
        graph = self.graph
        sizes = [
            pair
            for value, new in zip(graph.ops[index].outputs, tensors_in(result), strict=False)
            for pair in zip(graph.values[value].shape or (), new.shape, strict=True)
            if pair[0] != pair[1]
        ]
        later = (arguments(graph.ops[op]).items() for op in self.ops if op > index)
        used = {
            number
            for items in later
            for name, argument in items
            if not name.startswith("dim") and name not in ("index", "step")
            for number in (argument if isinstance(argument, tuple) else (argument,))
            if type(number) in (int, float)
        }
        if any(not (old and new) or old in used or 1 / old in used for old, new in sizes):  # type: ignore[operator]
            raise _PathChanged(
                f"The data chose the path: {op_text(graph, graph.ops[index])} selects another number of elements."
            )


def _path_message(graph: Graph, read: int) -> str:
    return (
        f"The data chose the path: {op_text(graph, graph.ops[read])} hands Python a value that depends on the source."
    )


def _is_range_check(graph: Graph, read: int) -> bool:
    """Whether the read is inside `one_hot`, which reads the extremes of its indices only to check them."""
    following = graph.ops[read : read + 8]
    return any(op.call == graph.ops[read].call and op.name == "aten.scatter_.value" for op in following)


def _dimension(graph: Graph, value: int, dim: object) -> tuple[int, int]:
    """A dimension of a value, counted from 0, and its size."""
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise ExplorerTypeError(f"dim must be a whole number, or a pair for the source and the target, not {dim!r}.")
    record, position = graph.values[value], dim.__index__()
    shape: Any = record.shape
    if shape is None or record.layout != "strided" or not all(type(size) is int for size in shape):
        raise ExplorerValueError(
            f"{value_text(graph, value)} is no dense tensor, so it has no positions to go through."
        )
    if not -len(shape) <= position < len(shape):
        known = f"Its dimensions are 0 to {len(shape) - 1}." if shape else "Pick a tensor from before it was reduced."
        raise ExplorerValueError(
            f"{value_text(graph, value)} is {record.dtype}{shape_text(shape)}, and has no dimension {position}. {known}"
        )
    return position % len(shape), shape[position]
