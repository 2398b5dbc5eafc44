"""Pairs the tensors of two forward passes by their values.

Two tensors agree if their relative error is within a tolerance. The tolerance starts from the dtype's. It grows with
the rounding error that a tensor's inputs were seen to have, since a deep network amplifies that error. It is lower for
elementwise operators, which round very little. Tensors that are close but do not agree are paired too, as one quantity
that the two traces compute differently.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Protocol

from explorer.analysis.comparison.forward_pass import ForwardPass, ForwardTensor
from explorer.graph.model import Stats

Basis = Literal["values", "statistics"]

_NEIGHBOURS = 3  # candidates on each side of a tensor in each sorted list. A fixed number keeps the time at n log n
_GROWTH = 4  # how many times one operator may amplify the rounding error of its inputs
_MOST_GROWTH = 100  # how many times the dtype's tolerance may grow along a deep network
_LEAST_NOISE = (
    1 / 200
)  # the part of the dtype's tolerance that is assumed as rounding error, even after exact agreement
_SHARE_AFTER_FAULT = 1 / 32  # the part of the dtype's tolerance within which tensors must agree to clear a small fault
_SMALL_FAULT = 1e-3  # a residual connection can dilute an error below this to less than the tolerance
# Two tensors are the same quantity if their difference is less than this part of their standard deviation. For
# unrelated tensors the ratio is 1.4. Without values, their statistics must be within the second limit.
_RELATED, _RELATED_STATISTICS = 0.7, 0.05
# These operators add up no long sums, so they get only a part of the tolerance. That tells the exact GELU from its
# tanh approximation, even on inputs near zero.
_POINTWISE = frozenset({"add", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "gelu", "silu"})
_MOST_POINTWISE_STEPS = 16


class TensorValues(Protocol):
    """The real tensors of a live trace. `runtime.replay.distances` has the details."""

    missing: str | None  # why some or all values could not be had

    def stats(self, tensor: int) -> Stats | None:
        """A tensor's statistics."""

    def error(self, ours: Sequence[int], other: Any, theirs: Sequence[int], *, any_order: bool = True) -> float | None:
        """The relative error between two tensors."""


class TensorPair(NamedTuple):
    """Tensors of the two traces that are the same quantity."""

    left: ForwardTensor
    right: ForwardTensor
    error: float
    tolerance: float
    basis: Basis
    same_weights: bool = False  # the operators that made them read equal weights

    @property
    def agrees(self) -> bool:
        """Whether rounding explains the error."""
        return self.error <= self.tolerance


class Pairing:
    """For each left tensor, the right tensors that agree with it, or else the nearest right tensor.

    Only a few candidates are tried for each: the tensors with the most similar statistics, the tensors that follow the
    last pair in running order, and the tensors that were made with the same weights.
    """

    def __init__(
        self, passes: Sequence[ForwardPass], values: Sequence[TensorValues | None], rtol: float | None
    ) -> None:
        self.passes, self.values, self.rtol = passes, values, rtol
        self.stats = {
            tensor: stats
            for which, forward in enumerate(passes)
            for tensor in forward.tensors
            if tensor.numel and (tensor.is_read or tensor.outputs) and (stats := self._stats_if_written(which, tensor))
        }
        self.equals: dict[ForwardTensor, list[ForwardTensor]] = defaultdict(
            list
        )  # a tensor of either side, and the other side's that agree
        self.pairs: dict[ForwardTensor, TensorPair] = {}  # by the left tensor
        self.small_faults: list[TensorPair] = []  # errors that rounding does not explain, though the results may agree
        self._position = {tensor: at for forward in passes for at, tensor in enumerate(forward.tensors)}
        rights = [tensor for tensor in passes[1].tensors if tensor in self.stats]
        self._by_rms = _SortedTensors(rights, lambda tensor: _rms(self.stats[tensor]))
        self._by_max = _SortedTensors(rights, lambda tensor: self.stats[tensor].max or 0)
        self._by_position = _SortedTensors(rights, self._position.__getitem__)
        self._results = _SortedTensors([tensor for tensor in rights if tensor.outputs], self._position.__getitem__)
        self._made_with: dict[ForwardTensor, list[ForwardTensor]] = defaultdict(list)
        for tensor in rights:
            for weight in self._weights(tensor):
                self._made_with[weight].append(tensor)
        self._pair_all()

    def is_informative(self, tensor: ForwardTensor) -> bool:
        """Whether a tensor has elements that vary. A constant, an index or a scalar can agree by chance."""
        stats = self.stats.get(tensor)
        return bool(tensor.is_float and stats and stats.std and stats.std > 1e-5 * abs(stats.mean or 0))

    def measure(self, ours: Sequence[int], theirs: Sequence[int], *, any_order: bool = True) -> tuple[float, Basis]:
        """The error between two tensors, from their values if both are at hand. It is NaN if it is unknown."""
        one, other = self.values
        if one and other and (error := one.error(ours, other, theirs, any_order=any_order)) is not None:
            return error, "values"
        stats = self._stats_of(0, ours), self._stats_of(1, theirs)
        return _stats_error(stats[0], stats[1]) if stats[0] and stats[1] else math.nan, "statistics"

    def pair(self, one: ForwardTensor, other: ForwardTensor) -> TensorPair:
        """Measures the error between a left and a right tensor, whether or not they were paired."""
        error, basis = self.measure(one.ids, other.ids) if one.numel == other.numel else (math.inf, "statistics")
        return TensorPair(one, other, error, self._tolerance(one, other), basis)

    def drop_agreement(self, pair: TensorPair) -> None:
        """Counts a pair as differing after all."""
        self.pairs[pair.left] = pair
        for tensor in (pair.left, pair.right):
            self.equals.pop(tensor, None)

    def _stats_of(self, which: int, ids: Sequence[int]) -> Stats | None:
        """The statistics of a tensor, from the first of its reshapes that has any."""
        values, graph = self.values[which], self.passes[which].graph
        found = (values.stats(index) if values else graph.values[index].stats for index in ids)
        return next(filter(None, found), None)

    def _stats_if_written(self, which: int, tensor: ForwardTensor) -> Stats | None:
        side, first = self.passes[which].side, tensor.ids[0]
        is_unwritten = side.is_uninitialised(first) and not side.graph.values[first].version
        return None if is_unwritten else self._stats_of(which, tensor.ids)

    def _tolerance(self, one: ForwardTensor, other: ForwardTensor) -> float:
        return max(one.tolerance, other.tolerance) if self.rtol is None else self.rtol

    def _weights(self, tensor: ForwardTensor) -> list[ForwardTensor]:
        """The parameters that made a tensor. Constant parameters, such as a new norm's, identify no layer."""
        return [source for source in tensor.sources if source.is_weight and self.is_informative(source)]

    def _pair_all(self) -> None:
        noise: dict[ForwardTensor, float] = {}  # each left tensor's rounding error, measured or else estimated
        faulty: set[ForwardTensor] = set()  # the tensors after a small fault that no later agreement has cleared
        nearest: dict[ForwardTensor, TensorPair] = {}  # for each right tensor, the best of its pairs that differ
        cursor = 0  # the position of the right tensor that was paired last
        for tensor in self.passes[0].tensors:
            inherited = max((noise[each] * self._error_gain(tensor, each) for each in tensor.sources), default=0)
            noise[tensor] = inherited
            after_fault = not faulty.isdisjoint(tensor.sources)
            found = sorted(self._measure_candidates(tensor, cursor, inherited, after_fault), key=attrgetter("error"))
            best: TensorPair | None
            if agreeing := [pair for pair in found if pair.agrees]:
                best = agreeing[0]
                noise[tensor] = max(best.error, tensor.tolerance * _LEAST_NOISE)
                self._note_agreement(agreeing, inherited)
            else:
                best = next(filter(self._is_same_quantity, found), None)
                if after_fault or (best and best.error < _SMALL_FAULT and tensor.is_computed):
                    faulty.add(tensor)
                if best is None or (best.right in nearest and nearest[best.right].error <= best.error):
                    continue
                nearest[best.right] = best
                self.small_faults += self._slightly_differing_operands(best)
            self.pairs[tensor] = best
            if tensor.op is not None and self.is_informative(tensor):
                cursor = self._position[best.right]
        # A pair that differs is kept only if no better partner was found for its right tensor.
        self.pairs = {
            tensor: pair
            for tensor, pair in self.pairs.items()
            if pair.agrees
            or (nearest[pair.right] is pair and pair.right not in self.equals and self._is_in_order(pair))
        }

    def _note_agreement(self, agreeing: list[TensorPair], noise: float) -> None:
        """`agreeing` are one left tensor's pairs, best first. `noise` is the rounding error of that tensor's inputs."""
        for pair in agreeing:
            self.equals[pair.left].append(pair.right)
            self.equals[pair.right].append(pair.left)
        best = agreeing[0]
        if best.error > _GROWTH * noise > 0 and self._has_other_setting(best):
            self.small_faults.append(best._replace(tolerance=_GROWTH * noise))

    def _is_in_order(self, pair: TensorPair) -> bool:
        """False if the right tensor comes a step before the partner of one of the left tensor's inputs."""
        earlier = (self.pairs.get(source) for source in pair.left.sources)
        return not any(before and pair.right in before.right.sources for before in earlier)

    def _measure_candidates(
        self, tensor: ForwardTensor, cursor: int, noise: float, after_fault: bool
    ) -> Iterator[TensorPair]:
        """A left tensor paired with each right tensor that may be the same quantity."""
        if (stats := self.stats.get(tensor)) is None:
            return
        # A weight that is used again and again, as in an RNN, says nothing about which use this is.
        uses = (self._made_with[each] for weight in self._weights(tensor) for each in self.equals.get(weight, ()))
        same_weights = [other for made in uses if len(made) <= _NEIGHBOURS for other in made]
        others = [
            *same_weights,
            *self._by_position.near(tensor.numel, cursor),
            *self._by_rms.near(tensor.numel, _rms(stats)),
            *self._by_max.near(tensor.numel, stats.max or 0),
            *(self._results.near(tensor.numel, math.inf) if tensor.outputs else ()),
        ]
        alike = [
            other for other in dict.fromkeys(others) if (other.numel, other.is_float) == (tensor.numel, tensor.is_float)
        ]
        alike.sort(key=lambda other: _stats_error(stats, self.stats[other]))
        agreed = 0
        for other in alike:
            if agreed == _NEIGHBOURS:
                break
            tolerance = self._adjusted_tolerance(tensor, other, noise, after_fault)
            # The error is at least the relative difference of the norms, which is much cheaper to find.
            ours, theirs = _rms(stats), _rms(self.stats[other])
            must_agree = agreed or tensor.op is None
            limit = 2 * tolerance + 1e-6 if must_agree else _RELATED
            if other in same_weights or tensor.outputs or abs(ours - theirs) <= limit * max(ours, theirs):
                error, basis = self.measure(tensor.ids, other.ids)
                if error <= tolerance:
                    agreed += 1
                yield TensorPair(tensor, other, error, tolerance, basis, other in same_weights)

    def _adjusted_tolerance(self, one: ForwardTensor, other: ForwardTensor, noise: float, after_fault: bool) -> float:
        """The tolerance for two tensors whose inputs have the rounding error `noise`."""
        tolerance = self._tolerance(one, other)
        if self.rtol is not None:
            return tolerance
        if tolerance >= _SMALL_FAULT:  # half precision or less, in which a small fault cannot be seen anyway
            return max(tolerance, 2 * min(noise, tolerance))
        # After a small fault, tensors agree only if their error is back at the level of rounding.
        share = _SHARE_AFTER_FAULT if after_fault else self._tolerance_share(one, other)
        return max(share * tolerance, min(_GROWTH * noise, _MOST_GROWTH * tolerance))

    def _error_gain(self, tensor: ForwardTensor, source: ForwardTensor) -> float:
        """How much an operator magnifies a relative error by cancelling large numbers, as in subtracting a mean."""
        if source.numel != tensor.numel or not (self.is_informative(source) and self.is_informative(tensor)):
            return 1
        size = _rms(self.stats[source])
        if "norm" in tensor.op_name:
            return size / (self.stats[source].std or size)
        return max(1, size / _rms(self.stats[tensor])) if tensor.op_name in ("add", "sub") else 1

    def _tolerance_share(self, one: ForwardTensor, other: ForwardTensor) -> float:
        """The part of the dtype's tolerance that the operators which made two tensors need."""
        if not (self._is_pointwise(one) and self._is_pointwise(other)):
            return 1
        return 0.2 if all(self.values) else 0.5  # statistics are noisier, since a single element sets the maximum

    def _slightly_differing_operands(self, pair: TensorPair) -> Iterator[TensorPair]:
        """For a layer whose output differs, the elementwise activations before it that differ only a little."""
        for source in pair.left.sources if pair.same_weights else ():
            before = self.pairs.get(source)
            if before is None or before.right not in pair.right.sources:
                continue
            is_slight = before.tolerance < before.error < _SMALL_FAULT
            if is_slight and self._is_pointwise(source) and self._is_pointwise(before.right):
                yield before

    def _is_pointwise(self, tensor: ForwardTensor) -> bool:
        """Whether a few elementwise operators made a tensor from tensors that agree."""
        found = [tensor]
        for each in found:
            if each.op_name not in _POINTWISE or len(found) > _MOST_POINTWISE_STEPS:
                return False
            found += [source for source in each.sources if source not in self.equals and source not in found]
        return True

    def _has_other_setting(self, pair: TensorPair) -> bool:
        """Whether the same operator got equal tensors in both traces, but another float argument, such as `eps`."""
        one, other = pair.left, pair.right
        if self.rtol is not None or one.op is None or other.op is None or one.op_name != other.op_name:
            return False
        ours, theirs = self.passes[0].side.arguments(one.op), self.passes[1].side.arguments(other.op)
        differs = any(
            isinstance(mine, float) and isinstance(yours, float) and not math.isclose(mine, yours, rel_tol=1e-6)
            for mine, yours in zip(ours.values(), map(theirs.get, ours), strict=True)
        )
        return differs and self.reads_equal_tensors(one.sources, other)

    def reads_equal_tensors(self, lefts: Iterable[ForwardTensor], right: ForwardTensor) -> bool:
        """Whether each of these left tensors agrees with one that the right tensor was computed from."""
        return all(any(each in right.sources for each in self.equals.get(left, ())) for left in lefts)

    def _is_same_quantity(self, pair: TensorPair) -> bool:
        """Whether two tensors that do not agree still stand for the same step of the computation."""
        if pair.right in self.equals or pair.left.op is None or pair.right.op is None:
            return False
        if pair.same_weights:
            return True
        if not self.is_informative(pair.left):
            return False
        if pair.basis == "statistics":
            return pair.error < _RELATED_STATISTICS
        stats = self.stats[pair.left]
        return pair.error < _RELATED * (stats.std or 0) / _rms(stats)


class _SortedTensors:
    """Tensors by their number of elements, sorted by a key."""

    def __init__(self, tensors: list[ForwardTensor], key: Callable[[ForwardTensor], float]) -> None:
        self._key = key
        self._sorted: dict[int, list[ForwardTensor]] = defaultdict(list)
        for tensor in sorted(tensors, key=key):
            self._sorted[tensor.numel].append(tensor)

    def near(self, numel: int, key: float) -> list[ForwardTensor]:
        """The few tensors of this size whose keys are just above and below `key`."""
        alike = self._sorted[numel]
        at = bisect_left(alike, key, key=self._key)
        return alike[at : at + _NEIGHBOURS] + alike[max(0, at - _NEIGHBOURS) : at]


def _rms(stats: Stats) -> float:
    return math.hypot(stats.mean or 0, stats.std or 0)


def _stats_error(ours: Stats, theirs: Stats) -> float:
    """The largest difference of a statistic, relative to its own size or to that of the tensors."""
    if (ours.nans, ours.infs) != (theirs.nans, theirs.infs):
        return math.inf
    scale = max(_rms(ours), _rms(theirs))
    numbers = (ours.mean, theirs.mean), (ours.std, theirs.std), (ours.min, theirs.min), (ours.max, theirs.max)
    differing = [(one or 0, other or 0) for one, other in numbers if (one or 0) != (other or 0)]
    return max((abs(one - other) / max(scale, abs(one), abs(other)) for one, other in differing), default=0.0)
