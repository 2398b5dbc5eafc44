"""Replays one run of a model with some tensors changed, and sees which elements move."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from explorer.graph.errors import ExplorerError
from explorer.graph.flow import parents
from explorer.runtime.core.arguments import split_keywords, tensors_in, unflatten_args
from explorer.runtime.replay import changes
from explorer.runtime.replay.experiments.leaks.passes import COPIES, ForwardFlow, ModelRun, base
from explorer.runtime.replay.live import LiveTrace
from explorer.runtime.replay.plan import ReplayPlan
from explorer.runtime.replay.wording import op_text

StandIns = Mapping[int, torch.Tensor]  # by the id of the value that each replaces
Spread = dict[int, torch.Tensor]  # for each value that moved, which of its elements did

SLACK = 1.0001  # allows for rounding when a count of moved elements is compared with a share
_MOST_BYTES = 1 << 30  # of activations that are held to find where a leak begins
# These operators pass token ids on. Other operators make masks, lengths or positions of them.
_KEEP_IDS = COPIES | {
    "cat", "stack", "copy_", "add", "sub", "masked_fill", "masked_fill_", "where", "constant_pad_nd", "index",
    "index_select", "gather", "flip", "roll", "repeat", "scatter_", "one_hot", "_pack_padded_sequence",
}  # fmt: skip


class Trials(ReplayPlan):
    """The replays of one run of a model.

    What couples examples by design is *held*, which means that it keeps its result from the unchanged replay. That is
    always so for the statistics of batch normalisation. With `hold`, it is also so for choices such as the routing to
    experts, and for masks and lengths that are computed from a changed tensor.
    """

    def __init__(self, live: LiveTrace, flow: ForwardFlow, scored: ModelRun) -> None:
        graph, self.flow, self.scored, self._live = live.graph, flow, scored, live
        self.upstream = flow.ancestors([scored.prediction])
        self.layers = [index for index in flow.layers if not self.upstream.isdisjoint(graph.ops[index].outputs)]
        self.inputs = flow.inputs(self.layers)
        self.replayed_ops = 0
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._first_results: dict[int, Any] = {}  # by operator, from the unchanged replay
        self._held_ops: set[int] = set()
        self._tensors: dict[int, torch.Tensor] = {}
        self._leaves: dict[int, torch.Tensor] = {}
        # Making a batch may cost more than the model, so it is done once, unless the labels went into it.
        labels = () if scored.target is None else flow.forms(scored.target)
        made = {value for value in self.inputs[:1] if flow.ancestors([value]).isdisjoint(labels)}
        super().__init__(graph, live.recipes, [scored.prediction], given=flow.given | made)
        learned = [value for value in self.values if flow.origin(value) == "learned"]
        # A warning needs a move that is beyond doubt.
        self._resolution = changes.resolution(self, learned, 256 if changes.spreads_rounding(self, learned) else 4)

    def tensor(self, value: int, stand_ins: StandIns | None = None) -> torch.Tensor:
        """What a value held, or would hold if others held `stand_ins`. Do not write to it."""
        stand_ins = stand_ins or {}
        if stand_ins or value not in self._tensors:
            given = {*self.flow.updated, *(self.flow.built - {value}), *stand_ins}
            plan = ReplayPlan(self.graph, self.recipes, [value], given=given)
            leaves = self._leaf_tensors(set(plan.leaves).difference(stand_ins)) | dict(stand_ins)
            found = self._live.run(plan, leaves)[value] if plan.ops else leaves[value].detach()
            if stand_ins:
                return found
            self._tensors[value] = found
        return self._tensors[value]

    def _leaf_tensors(self, leaves: set[int]) -> dict[int, torch.Tensor]:
        """The tensors of a plan's leaves. Those that the traced code made are replayed once, and then kept."""
        made = {leaf for leaf in leaves - self.flow.updated if self.graph.values[leaf].producer is not None}
        self._leaves |= self._live.leaves_or_current(leaves - made - self._leaves.keys())[0]
        for kind in (self.flow.built, self.flow.gradients):  # one replay gives all the weights, or all the gradients
            if wanted := (made & kind) - self._tensors.keys():
                plan = ReplayPlan(self.graph, self.recipes, wanted, given=self.flow.updated)
                found = self._live.run(plan, self._leaf_tensors(set(plan.leaves)))
                self._tensors |= {value: found[value] for value in wanted}
        return {leaf: self.tensor(leaf) if leaf in made else self._leaves[leaf] for leaf in leaves}

    @functools.cached_property
    def prediction(self) -> torch.Tensor:
        """The prediction when nothing is changed."""
        prediction = self.predict({})
        if prediction.isnan().all():
            raise ExplorerError("The prediction is NaN, so it cannot be seen to move.")
        return prediction

    @functools.cached_property
    def _magnitudes(self) -> torch.Tensor:
        return changes.magnitudes(self.prediction)

    def predict(
        self, stand_ins: StandIns, *, hold: bool = True, observe: Callable[[int, torch.Tensor], None] | None = None
    ) -> torch.Tensor:
        """The prediction with `stand_ins` in place of their values."""
        if stand_ins:
            self.prediction  # noqa: B018 (the unchanged replay must come first, to note the results to hold)
        self._held_ops = set(self._ops_to_hold(stand_ins)) if hold else set()
        self._stand_ins = {value: changes.dense_copy(tensor) for value, tensor in stand_ins.items()}
        self.replayed_ops += len(self.ops)
        return _padded(self._live.run(self, self._leaf_tensors(set(self.leaves)), observe)[self.scored.prediction])

    def moves(self, stand_ins: StandIns, *, hold: bool = True) -> torch.Tensor:
        """How far each element of the prediction moves. Rounding and NaN count as 0."""
        distance = changes.distance(self.prediction, self.predict(stand_ins, hold=hold)).nan_to_num_(0)
        return distance.masked_fill_(distance <= self._resolution * self._magnitudes, 0)

    @functools.cached_property
    def activations(self) -> dict[int, torch.Tensor]:
        """Copies of the earliest values that the unchanged pass computes, as many as fit."""
        copies, room = {}, _MOST_BYTES

        def keep(value: int, tensor: torch.Tensor) -> None:
            nonlocal room
            if value in self.values and (tensor.is_nested or tensor.layout == torch.strided):
                is_weight = self.flow.origin(value) == "weight"  # which needs no copy
                room -= 0 if is_weight else tensor.numel() * tensor.element_size()
                if room >= 0:
                    copies[value] = tensor if is_weight else _padded(tensor).clone()

        self.predict({}, observe=keep)
        return copies

    def spread(self, stand_ins: StandIns, *, hold: bool = True) -> Spread:
        """Which elements move, all along the pass. What did not fit in memory is left out."""
        before, reached = self.activations, changes.downstream(self, stand_ins)
        spread = {value: tensor != self.tensor(value) for value, tensor in stand_ins.items()}

        def compare(value: int, tensor: torch.Tensor) -> None:
            if value in reached and value in before and value not in stand_ins:
                then, now = before[value], _padded(tensor)
                if then.shape == now.shape and then.numel():
                    moved = changes.distance(then, now) > self._resolution / 4 * changes.magnitudes(then)
                    if moved.any():
                        spread[value] = moved

        self.predict(stand_ins, hold=hold, observe=compare)
        return spread

    def chain_starts(self, is_leaking: Callable[[int], bool]) -> list[int]:
        """The first value of each unbroken chain of leaking values that leads to the prediction, earliest first."""
        graph, starts, seen = self.graph, set(), set()
        waiting = [(self.scored.prediction, False)]
        while waiting:
            value, is_on_chain = waiting.pop()
            if value in seen or value not in self.values:
                continue
            earlier = () if value in self.leaves else parents(graph, value)
            if is_leaking(value):
                seen.add(value)
                waiting += [(each, True) for each in earlier]
                if earlier and not any(map(is_leaking, earlier)):
                    starts.add(value)
            elif not is_on_chain and value not in self.activations:  # it did not fit in memory, so look further back
                seen.add(value)
                waiting += [(each, False) for each in earlier]
        return sorted(starts, key=lambda value: graph.values[value].producer or 0)

    def start_of_growth(
        self, source: int, stand_in: torch.Tensor, share: float, length: int | None = None
    ) -> tuple[int, Spread] | None:
        """Where a change of `share` of the positions first moves a larger share, on its way to the prediction.

        A maximum over all `length` positions counts too, however few of its results move.
        """
        graph, spread = self.graph, self.spread({source: stand_in})
        grown: set[int] = set()
        for value in sorted(spread.keys() - {source}, key=lambda value: (graph.values[value].producer, value)):
            operator = self.recipes[graph.values[value].producer or 0].operator
            # A ReLU or a dropout hides some of what moved, so such an operator's result counts as its input does.
            is_elementwise = (
                operator.view or operator.random or torch.Tag.pointwise in getattr(operator.func, "tags", ())
            )
            op, size = graph.ops[graph.values[value].producer or 0], spread[value].numel()
            is_maximum = "max" in base(op).replace("softmax", "")
            is_pooled = length and is_maximum and self.flow.numel(op.inputs[0]) == length * size
            is_inherited = is_elementwise and not grown.isdisjoint(parents(graph, value))
            if int(spread[value].sum()) > SLACK * share * size or is_pooled or is_inherited:
                grown.add(value)
        starts = self.chain_starts(grown.__contains__)
        return (starts[0], spread) if starts else None

    def refuse_gaps(self) -> None:
        """Raises if part of the model ran where no replay can follow."""
        for gap in self.graph.gaps:
            is_inside = self.flow.model_of(gap.op) is not None and gap.value not in self.flow.arguments
            is_learned = any(self.flow.origin(value) == "learned" for value in gap.sources)
            if gap.value in self.upstream and (is_learned or (is_inside and gap.sources)):
                place = op_text(self.graph, self.graph.ops[gap.op])
                raise ExplorerError(f"{place} reads what came through a gap ({gap.cause}), which no replay can follow.")

    @functools.cached_property
    def _discrete_outputs(self) -> dict[int, list[int]]:
        """The operators that give integers or booleans, and so may make a choice, with those outputs' positions."""
        found = {}
        for index in self.ops:
            op, operator = self.graph.ops[index], self.recipes[index].operator
            outputs = list(enumerate(op.outputs[: len(op.results) or 1]))
            positions = [at for at, value in outputs if value in self.values and not self.flow.is_float(value)]
            if positions and op.inputs and not (operator.view or operator.factory):
                found[index] = positions
        return found

    def _ops_to_hold(self, stand_ins: StandIns) -> Iterator[int]:
        """The operators whose discrete results are held. Token ids, and a mask that is a stand-in, are passed on."""
        values = self.graph.values
        masks = [value for value in stand_ins if value not in self.inputs and value not in self.sequences]
        exempt = changes.downstream(self, masks) if masks else set()
        for index, positions in self._discrete_outputs.items():
            op = self.graph.ops[index]
            is_learned = any(self.flow.origin(value) == "learned" for value in op.inputs)
            from_ids = values[op.inputs[0]].dtype != "bool" and not any(map(self.flow.is_float, op.inputs))
            gives_ids = base(op) in _KEEP_IDS and from_ids and values[op.outputs[positions[0]]].dtype != "bool"
            if is_learned or not (gives_ids or exempt.intersection(op.inputs)):
                yield index

    @functools.cached_property
    def sequences(self) -> list[int]:
        """The batches of token ids or of vectors that the model takes, in the order of use."""
        ops = (self.graph.ops[index] for index in self.layers)
        ids = [op.inputs[1] for op in ops if base(op) == "embedding" and op.inputs[1] in self.values]
        found = [*sorted(filter(self.flow.is_float, self.inputs)), *dict.fromkeys(ids)]
        return [value for value in found if self.flow.origin(value) == "data" and value in self.values]

    def _alias(self, index: int, tensors: dict[int, torch.Tensor]) -> torch.Tensor:
        return super()._alias(index, tensors | self._stand_ins)

    def _run_op(self, index: int, inputs: list[torch.Tensor], random: Any) -> Any:
        op, recipe = self.graph.ops[index], self.recipes[index]
        if self._stand_ins:
            inputs[:] = [self._stand_ins.get(value, tensor) for value, tensor in zip(op.inputs, inputs, strict=True)]
        if recipe.operator.training_flag == "training":
            args, kwargs = split_keywords(unflatten_args(recipe.template, iter(inputs)), recipe.keywords)
            given = recipe.operator.bind(args, kwargs)
            # Instance normalisation is the same operator, over a batch of one.
            if given["training"] and (len(given["input"]) > 1 or given["running_mean"] is not None):
                return self._normalise(index, given, functools.partial(super()._run_op, index, inputs, random))
        result = super()._run_op(index, inputs, random)
        if index not in self._discrete_outputs:
            return result
        tensors = tensors_in(result)
        if index not in self._first_results:
            self._first_results[index] = {
                at: tensors[at].clone() for at in self._discrete_outputs[index] if at < len(tensors)
            }
        elif index in self._held_ops and self._stand_ins:
            for at, held in self._first_results[index].items():
                tensors[at] = tensors[at].copy_(held) if op.writes else held.clone()
        return tensors

    def _normalise(self, index: int, given: dict[str, Any], run: Callable[[], Any]) -> list[torch.Tensor]:
        """Batch normalisation by the statistics of the unchanged batch."""
        x = given["input"]
        if index not in self._first_results:
            precise = x if x.dtype == torch.float64 else x.float()
            variance, mean = torch.var_mean(precise, [0, *range(2, x.dim())], correction=0)
            gain = (variance + given["eps"]).rsqrt() * (1 if given["weight"] is None else given["weight"])
            offset = (0 if given["bias"] is None else given["bias"]) - mean * gain
            self._first_results[index] = (
                *(changes.along(each, 1, x.dim()) for each in (gain, offset)),
                tensors_in(run())[1:],
            )
        gain, offset, others = self._first_results[index]
        return [torch.addcmul(offset, x, gain).to(x.dtype), *others]


def share_moved(moves: torch.Tensor) -> float:
    """The share of the elements that moved."""
    return float((moves > 0).float().mean())


def _padded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_padded_tensor(0.0) if tensor.is_nested else tensor
