"""Whether one example's prediction depends on another example.

Two replays each change one half of the batch. An element that moves in both depends on both, whatever the layout.
A *meeting* is a tensor that has such an element while its inputs have none.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from explorer.graph.arguments import arguments
from explorer.graph.flow import enclosing_calls
from explorer.graph.model import Observation, Op
from explorer.runtime.replay import changes
from explorer.runtime.replay.experiments.leaks.future import moves_by_target, targets_at
from explorer.runtime.replay.experiments.leaks.mixers import PRODUCTS, mixing_kind, only_splits, scrambling_reshapes
from explorer.runtime.replay.experiments.leaks.passes import COPIES, SOFTMAXES, base
from explorer.runtime.replay.experiments.leaks.trials import Spread, Trials, share_moved

_EXTREMES = ("max", "min", "amax", "amin", "aminmax")
_SUMS_OVER_EDGES = ("index_add", "scatter_add", "scatter_reduce")
_REORDERINGS = ("index", "index_select", "gather", "flip", "roll", "index_put", "index_put_", "index_add", "index_add_")


class BatchHalves:
    """The two replays, with dimension `dim` of the main input taken for the batch."""

    def __init__(self, trials: Trials, dim: int) -> None:
        self.trials, self.dim, self.source = trials, dim, trials.inputs[0]
        x = trials.tensor(self.source)
        self.size, other = x.shape[dim], changes.other_values(x)
        # Going by the parity of the index's bits separates neighbours, and examples that are half a batch apart.
        self.first = torch.tensor([at.bit_count() % 2 == 0 for at in range(self.size)], device="cpu")
        self.mask_repeats = list(self._mask_repeats())
        self.stand_ins = []
        for half in (self.first, ~self.first):
            stand_ins = {self.source: changes.changed_at(x, changes.along(half, dim, x.dim()), other)}
            for value in (trials.graph.ops[index].inputs[0] for index in self.mask_repeats):
                mask = trials.tensor(value)
                stand_ins[value] = changes.changed_at(mask, changes.along(half, 0, mask.dim()), mask.roll(1, 0))
            self.stand_ins.append(stand_ins)
        self.moves = [trials.moves(stand_ins) for stand_ins in self.stand_ins]
        self.both = torch.minimum(*self.moves)

    def _mask_repeats(self) -> Iterator[int]:
        """The operators that repeat a batch of masks, as for each head."""
        trials, flow = self.trials, self.trials.flow
        for index in trials.ops:
            op = trials.graph.ops[index]
            if base(op) == "repeat" and flow.origin(op.inputs[0]) == "data":
                before, after = flow.shape(op.inputs[0]), flow.shape(op.outputs[0])
                is_own = self.source in flow.forms(op.inputs[0])
                if len(after) == len(before) > 1 and after[0] > before[0] == self.size and not is_own:
                    yield index

    @functools.cached_property
    def spreads(self) -> list[Spread]:
        """Which elements each half moves, all along the pass."""
        return [self.trials.spread(stand_ins) for stand_ins in self.stand_ins]

    @functools.cached_property
    def meetings(self) -> list[int]:
        """The values in which the halves first meet, on the way to the prediction."""
        return self.trials.chain_starts(self.mixed().__contains__) if self.both.any() else []

    def mixed(self) -> set[int]:
        """The values with an element that depends on both halves."""
        first, second = self.spreads
        return {value for value in first.keys() & second.keys() if (first[value] & second[value]).any()}

    def unintended(self) -> list[int]:
        """The meetings in operators that do not exist to couple examples."""
        return [value for value in self.meetings if mixing_kind(self.trials, value) != "intended"]

    def scrambles(self, end: int) -> Iterator[tuple[int, bool]]:
        """The reshapes before `end` that leave no dimension to the batch, and whether each only splits it."""
        first, second = self.spreads
        values = first.keys() & second.keys()
        found = scrambling_reshapes(
            self.trials, end, values, lambda each: _separating_dimension(first[each], second[each])
        )
        for index, old in found:
            before = self.trials.flow.shape(self.trials.graph.ops[index].inputs[0])
            yield index, only_splits(self.trials, index, old) and before[old] == self.size

    def observation(self, cause: str, op: int | None, *values: int) -> Observation:
        """The observation of a leak with this cause."""
        share, move = share_moved(self.both), float(self.both.max())
        numbers = ("dim", self.dim), ("share", share), ("move", move)
        return Observation(f"batch_leak.{cause}", op, (self.source, *values), numbers)


def _separating_dimension(first: torch.Tensor, second: torch.Tensor) -> int | None:
    """A dimension along which two sets of elements have no position in common."""
    for dim, size in enumerate(first.shape):
        lines = [each.movedim(dim, 0).reshape(size, -1).any(1) for each in (first, second)]
        if not (lines[0] & lines[1]).any():
            return dim
    return None


def batch_dimension(trials: Trials, time: int | None) -> int | None:
    """The dimension of the main input that may be the batch: the prediction has its size, and it is not `time`."""
    flow = trials.flow
    sizes, is_sequence = flow.shape(trials.inputs[0]), flow.is_sequence(trials.inputs[0])
    rows = {size for shape in _prediction_shapes(trials) for size in shape[: 2 if len(shape) > 2 else 1]}
    if not sizes or sizes[0] == 1 or (len(sizes) == 1 and flow.is_float(trials.inputs[0])):
        return None
    if time != 0 and (sizes[0] in rows or (is_sequence and sizes[0] * sizes[1] in rows)):
        return 0
    return 1 if is_sequence and sizes[1] > 1 and time != 1 and (time == 0 or sizes[1] in rows) else None


def _prediction_shapes(trials: Trials) -> list[tuple[int, ...]]:
    forms = trials.flow.forms(trials.scored.prediction, COPIES | SOFTMAXES, sliced=True)
    return [trials.flow.shape(value) for value in forms]


def probe_batch(halves: BatchHalves, time: int | None) -> Iterator[Observation]:
    """Judges where the halves meet. `time` is the input's dimension that is known to be a sequence."""
    trials, graph = halves.trials, halves.trials.graph
    if not halves.both.any():
        yield from _misordered_targets(halves)
        yield from _left_sorted(halves)
        yield from _positions_along_batch(halves)
        return
    for value in halves.meetings:
        op, kind = graph.values[value].producer, mixing_kind(trials, value)
        before = trials.flow.ancestors([value])
        if mask_repeats := [index for index in halves.mask_repeats if graph.ops[index].outputs[0] in before]:
            alone = [trials.moves({halves.source: each[halves.source]}) for each in halves.stand_ins]
            if not torch.minimum(*alone).any():
                yield halves.observation("tiling", mask_repeats[0], value)
                return
        reshapes = list(halves.scrambles(value))
        if any(is_split for _, is_split in reshapes):  # the rows were frames or choices, and are grouped again
            return
        if reshapes:
            yield halves.observation("reshape", reshapes[0][0], value)
            return
        if kind in ("intended", "selection") or _is_by_design(trials, value):
            continue
        if cause := _cause(halves, value, time):
            yield halves.observation(cause, op, value)
            return


def _cause(halves: BatchHalves, value: int, time: int | None) -> str | None:
    """The kind of a meeting that is a mistake. None where the rows may as well be a sequence, a set or a graph."""
    trials, flow = halves.trials, halves.trials.flow
    kind, sizes, index = mixing_kind(trials, value), flow.shape(halves.source), trials.graph.values[value].producer or 0
    is_last = index > trials.layers[-1]
    if is_last and _is_paired(trials):
        return None
    if kind == "softmax" and is_last:  # over a single column it ranks the examples
        return kind if flow.numel(value) > halves.size else None
    if is_last and flow.model_of(index) != flow.model_of(trials.layers[-1]):
        return None  # part of the loss
    if _has_edges(halves) or (kind == "statistic" and _becomes_a_feature(trials, value)):
        return None
    if kind == "statistic" and _standardises_features(halves, value):
        return "standardised"
    if len(sizes) > 3 or time == 1 - halves.dim:
        return kind
    if kind == "layer" or len(sizes) == 1:  # a convolution takes a single example too
        return None
    return _cause_in_either_layout(halves, kind, index)


def _cause_in_either_layout(halves: BatchHalves, kind: str, index: int) -> str | None:
    """Like `_cause`, where the changed dimension may be time. It gives "layout" if that cannot be decided."""
    trials, flow, sizes = halves.trials, halves.trials.flow, halves.trials.flow.shape(halves.source)
    numbered = {table.length for table in _position_tables(halves)}  # a dimension of such a size is time
    if not flow.is_sequence(halves.source):
        target = trials.scored.target
        has_labels = target is not None and flow.numel(target) == halves.size
        may_be_time = kind in ("recurrence", "attention") and not has_labels
        may_be_time |= kind == "recurrence" and not _folds_rows(halves, index)
        if sizes[0] in numbered:
            return None
        return "layout" if may_be_time else kind
    other = 1 - halves.dim
    if sizes[other] == 1:
        return None if sizes[halves.dim] in numbered else "layout"
    if sizes[other] in numbered and sizes[halves.dim] not in numbered:
        return kind
    across = BatchHalves(trials, other)
    if across.unintended() or not all(moves.any() for moves in across.moves):
        return kind
    # The other dimension may be the batch. Only if the prediction has rows for both is there room for doubt.
    has_both = any(sorted(shape[:2]) == sorted(sizes[:2]) and len(shape) > 2 for shape in _prediction_shapes(trials))
    return "layout" if has_both and sizes[halves.dim] not in numbered else None


def _folds_rows(halves: BatchHalves, index: int) -> bool:
    """Whether the RNN of this operator got each row of the input as a matrix, as the lines of a flattened image."""
    graph = halves.trials.graph
    around = (graph.calls[call] for call in enclosing_calls(graph.calls, graph.ops[index].call))
    given = next((call.inputs[0] for call in around if call.kind == "module" and call.inputs), None)
    return given is not None and sum(size > 1 for size in halves.trials.flow.shape(given)) == 3


def _is_by_design(trials: Trials, value: int) -> bool:
    """Whether a statistic or a softmax over the batch serves to route, to quantise, or to make targets."""
    graph, flow, kind = trials.graph, trials.flow, mixing_kind(trials, value)
    later = changes.downstream(trials, [value])
    users = [op for index in trials.ops if not later.isdisjoint((op := graph.ops[index]).inputs)]
    maker = graph.ops[graph.values[value].producer or 0]
    if kind == "softmax":  # each expert picks its rows
        picks = (op for op in users if base(op) == "topk" and value in flow.forms(op.inputs[0]))
        return any(_length_along(trials, op) == _length_along(trials, maker) for op in picks)
    if kind != "statistic":
        return False
    if base(maker) in _EXTREMES and any(base(op).startswith(("round", "fake_quantize")) for op in users):
        return True
    trains = any(graph.values[graph.ops[index].outputs[0]].stop_gradient is False for index in trials.layers)
    return trains and bool(graph.values[trials.scored.prediction].stop_gradient)  # as in Sinkhorn's assignment


def _standardises_features(halves: BatchHalves, statistic: int) -> bool:
    """Whether both the mean and the spread of each hidden feature are taken over a batch of rows or of images."""
    graph, flow = halves.trials.graph, halves.trials.flow
    hidden = graph.ops[graph.values[statistic].producer or 0].inputs[0]
    shape = flow.shape(hidden)
    if flow.origin(hidden) != "learned" or len(shape) in (0, 1, 3) or flow.numel(statistic) != shape[1]:
        return False
    ops = (graph.ops[index] for index in halves.trials.ops)
    taken = (op for op in ops if base(op).startswith(("mean", "var", "std")) and flow.shape(op.inputs[0]) == shape)
    return sum(flow.numel(value) == shape[1] for op in taken for value in op.outputs) > 1


def _length_along(trials: Trials, op: Op) -> int:
    dim = arguments(op).get("dim")
    return trials.flow.shape(op.inputs[0])[dim if isinstance(dim, int) else -1]


def _has_edges(halves: BatchHalves) -> bool:
    """Whether the model is told how its rows relate: by a matrix of all pairs, or by a list of edges to sum over."""
    trials, flow = halves.trials, halves.trials.flow
    given = trials.values - changes.downstream(trials, [halves.source]) - flow.random
    squares = (value for value in given if [size for size in flow.shape(value) if size > 1] == [halves.size] * 2)
    # An input's own dimensions may be square, and a sequence model's mask is, whichever dimension it runs along.
    origins = ("data",) if flow.is_sequence(halves.source) else ("data", "constant")
    if flow.shape(halves.source)[1:2] != (halves.size,) and any(flow.origin(value) in origins for value in squares):
        return True
    sums = (op for index in trials.ops if base(op := trials.graph.ops[index]).startswith(_SUMS_OVER_EDGES))
    return any(flow.origin(op.inputs[1]) == "data" for op in sums)


def _is_paired(trials: Trials) -> bool:
    """Whether the model ends by scoring rows against each other, as for a contrastive loss."""
    ops = (trials.graph.ops[index] for index in trials.ops if index > trials.layers[-1])
    pairs = (op.inputs[-2:] for op in ops if base(op) in (*PRODUCTS, "_cdist_forward") or _broadcasts(trials, op))
    return any(all(trials.flow.origin(value) == "learned" for value in pair) for pair in pairs)


def _broadcasts(trials: Trials, op: Op) -> bool:
    sizes = [trials.flow.numel(value) for value in op.inputs]
    return len(sizes) == 2 and base(op) in ("mul", "sub") and max(sizes) < trials.flow.numel(op.outputs[0])


def _becomes_a_feature(trials: Trials, statistic: int) -> bool:
    """Whether a statistic is joined to the other features, as a GAN's critic does with the batch's deviation."""
    graph, reached = trials.graph, {statistic}
    for index in sorted(trials.ops.difference(trials.layers)):
        if not reached.isdisjoint(graph.ops[index].inputs):
            if base(graph.ops[index]) == "cat":
                return True
            reached.update(graph.ops[index].outputs)
    return False


class _PositionTable(NamedTuple):
    """A matrix that the model adds to what it computes from the input, as it would a positional encoding."""

    op: int
    value: int
    length: int


def _position_tables(halves: BatchHalves) -> Iterator[_PositionTable]:
    trials, flow = halves.trials, halves.trials.flow
    own = changes.downstream(trials, [halves.source])
    for index in sorted(trials.ops):
        op = trials.graph.ops[index]
        for value in op.inputs if base(op) in ("add", "add_") and not own.isdisjoint(op.inputs) else ():
            sizes = [size for size in flow.shape(value) if size > 1]
            is_apart = value not in own and value not in flow.random and value not in flow.arguments
            if is_apart and len(sizes) == 2 and flow.origin(value) != "learned":
                yield _PositionTable(index, value, sizes[0])


def _positions_along_batch(halves: BatchHalves) -> Iterator[Observation]:
    """A positional encoding that is cut to the size of the batch, while attention runs along the other dimension."""
    trials, flow, other = halves.trials, halves.trials.flow, 1 - halves.dim
    tables = list(_position_tables(halves)) if flow.is_sequence(halves.source) else []
    if any(table.length == flow.shape(halves.source)[other] for table in tables):
        return
    for index, table, length in tables:
        is_cut = any(flow.numel(whole) > flow.numel(table) for whole in flow.forms(table, sliced=True))
        if length == halves.size and is_cut and flow.origin(table) != "data":
            if any(mixing_kind(trials, value) == "attention" for value in BatchHalves(trials, other).meetings):
                yield Observation("batch_leak.positions", index, (halves.source,))
            return


def _misordered_targets(halves: BatchHalves) -> Iterator[Observation]:
    """Examples that are kept apart may still be scored against each other's targets."""
    trials, flow, target = halves.trials, halves.trials.flow, halves.trials.scored.target
    sizes = flow.shape(halves.source)
    if target is None or flow.origin(target) != "data" or halves.dim or not flow.is_sequence(halves.source):
        return
    later = (trials.graph.ops[index] for index in trials.ops if index > trials.layers[0])
    if any(base(op) in _REORDERINGS and flow.is_float(op.outputs[0]) for op in later):
        return
    labels = list(flow.forms(target))[-1]
    shape, moves = flow.shape(labels), moves_by_target(trials, halves.moves[1])
    if moves is None or len(shape) < 2 or shape[:2] != sizes[:2] or shape[0] == shape[1]:
        return
    if (strays := moves[targets_at(trials, labels, shape, 0, halves.first)]).any():
        op = next((index for index, _ in halves.scrambles(trials.scored.prediction)), trials.scored.loss)
        yield Observation("batch_leak.order", op, (halves.source, labels), (("share", share_moved(strays)),))


def _left_sorted(halves: BatchHalves) -> Iterator[Observation]:
    """A model that sorts its batch, as for packing, may fail to put it back in the order of the labels."""
    trials, flow, target = halves.trials, halves.trials.flow, halves.trials.scored.target
    sorts = [index for index in sorted(trials.ops) if base(trials.graph.ops[index]) in ("sort", "argsort")]
    if target is None or not sorts or flow.shape(trials.graph.ops[sorts[0]].inputs[0]) != (halves.size,):
        return
    is_given = flow.ancestors([target]).isdisjoint(value for sort in sorts for value in trials.graph.ops[sort].outputs)
    moves = moves_by_target(trials, halves.moves[1])
    if is_given and moves is not None and moves.shape[:1] == (halves.size,) and moves[halves.first].any():
        yield Observation("batch_leak.sorted", sorts[0], (halves.source,))
