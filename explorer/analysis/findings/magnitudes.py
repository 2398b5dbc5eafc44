"""How large the numbers of a training step are: at its layers, and at its losses against what guessing would give."""

import bisect
import functools
import itertools
import math
from typing import NamedTuple

from explorer.analysis.findings import wording
from explorer.analysis.findings.facts import GraphFacts
from explorer.analysis.findings.losses import Loss, trained_losses
from explorer.graph.arguments import arguments

_LAYERS = ("addmm", "mm", "mv", "linear", "convolution", "conv1d", "conv2d", "conv3d", "mkldnn_rnn_layer")
REDUCTION_SUM = 2  # how ATen encodes `reduction="sum"`
_FITTED = 0.5  # of the loss of guessing; a model below this has learnt, whatever its numbers look like
_UNDER_WAY = 100  # steps, after which weights are no longer those of the initialisation
_MOVED_BIAS = 2  # times the bound of torch's default initialisation
_STANDARD_ERRORS = 4  # how far the stds of two draws from one distribution may differ


class WeightUse(NamedTuple):
    """One run of a linear, convolutional or recurrent layer."""

    op: int
    name: str  # of the weight
    weight: int
    input: int
    output: int
    fan_in: int
    is_trained: bool


class LossLevel(NamedTuple):
    """A loss's `value` for each element, and the value that the best constant guess would get (`chance`)."""

    loss: Loss
    value: float
    chance: float


class Magnitudes:
    """Questions that the recorded statistics answer. Checks get it from `facts.shared(Magnitudes)`."""

    def __init__(self, facts: GraphFacts) -> None:
        self.facts, self.graph, self.flow = facts, facts.graph, facts.flow

    def rms(self, value: int) -> float:
        """The root mean square of a tensor. NaN, which fails every comparison, if it is unknown or not finite."""
        stats = self.graph.values[value].stats
        if stats is None or stats.mean is None or stats.nans or stats.infs:
            return math.nan
        count = self.flow.numel(value) or 1
        return math.hypot(stats.mean, (stats.std or 0) * math.sqrt((count - 1) / count))

    def peak(self, value: int) -> float:
        """The largest magnitude in a tensor, or NaN."""
        stats = self.graph.values[value].stats
        return math.nan if stats is None or stats.min is None or stats.max is None else max(-stats.min, stats.max)

    def spread(self, value: int) -> float:
        """A tensor's standard deviation, or NaN."""
        stats = self.graph.values[value].stats
        return math.nan if stats is None or stats.std is None else stats.std

    def mean(self, value: int) -> float:
        """A tensor's mean, or NaN."""
        stats = self.graph.values[value].stats
        return math.nan if stats is None or stats.mean is None else stats.mean

    @functools.cached_property
    def uses(self) -> dict[int, WeightUse]:
        """The layers that ran, by operator and in running order."""
        found = (self._use(op) for op in self.flow.named(*_LAYERS))
        return {use.op: use for use in found if use}

    @functools.cached_property
    def first_uses(self) -> list[WeightUse]:
        """The first run of each layer. A run that trains the layer is preferred to an earlier one that does not."""
        first: dict[str, WeightUse] = {}
        for use in sorted(self.uses.values(), key=lambda use: not use.is_trained):
            first.setdefault(use.name, use)
        return sorted(first.values())

    def layer_behind(self, value: int) -> WeightUse | None:
        """The layer that computed a tensor, looking through the layer's bias and a normalisation."""
        flow, op = self.flow, self.flow.maker(value)
        if op is None:
            return None
        if op in self.uses:
            return self.uses[op]
        return self.layer_behind(flow.input(op)) if self._adds_bias(op) or self._is_norm(op) else None

    def next_layers(self, value: int) -> list[WeightUse]:
        """The layers that read a tensor, perhaps after dropout or pooling."""
        flow = self.flow

        def goes_on(op: int) -> bool:
            is_dropout = flow.name(op) == "mul" and self.graph.ops[op].call in self._calls_that_draw_masks
            return flow.is_copy(op) or is_dropout or "pool" in flow.name(op) or "dropout" in flow.name(op)

        return [self.uses[op] for op in flow.following([value], goes_on) if op in self.uses]

    def normalised(self, use: WeightUse) -> int | None:
        """The result of the normalisation that takes all of a layer's output, if one does."""
        flow = self.flow
        readers = flow.consumers(use.output)
        if len(readers) == 1 and flow.name(readers[0]) == "add" and self.layer_behind(flow.output(readers[0])) == use:
            readers = flow.consumers(flow.output(readers[0]))
        return flow.output(readers[0]) if readers and all(map(self._is_norm, readers)) else None

    def _adds_bias(self, op: int) -> bool:
        inputs = self.graph.ops[op].inputs
        return self.flow.name(op) == "add" and len(inputs) == 2 and self.is_weight(inputs[1])

    def _is_norm(self, op: int) -> bool:
        return any(kind in self.flow.name(op) for kind in ("batch_norm", "layer_norm", "group_norm", "rms_norm"))

    @functools.cached_property
    def _calls_that_draw_masks(self) -> set[int]:
        """On the CPU, dropout is a `bernoulli_` and a `mul` in one call."""
        return {self.graph.ops[op].call for op in self.flow.named("bernoulli")}

    def is_weight(self, value: int) -> bool:
        """Whether a tensor is a parameter or another leaf that learns, or a view or a cast of such a tensor."""
        record = self.graph.values[self.flow.origin(value)]
        return self.flow.is_weight(value) or record.name in self._learning_leaves

    def line(self, use: WeightUse) -> str:
        """The user's line that ran a layer, for a message."""
        return wording.at_line(self.graph, self.graph.ops[use.op].user_site)

    @functools.cached_property
    def levels(self) -> list[LossLevel]:
        """The losses for which the level of guessing is known, in running order."""
        return [level for loss in self.facts.shared(trained_losses) if (level := self._level(loss))]

    def is_fitted(self, op: int) -> bool:
        """Whether the model has learnt its task, judged by the next loss after an operator.

        That loss must be well below guessing. If the level of guessing is unknown, a late step counts as fitted.
        """
        at = bisect.bisect_left(self.levels, op, key=lambda level: level.loss.op)
        if at == len(self.levels):
            return max(self._step_counts, default=0) > _UNDER_WAY
        return self.levels[at].value < _FITTED * self.levels[at].chance

    @functools.cached_property
    def was_trained(self) -> bool:
        """Whether the weights had been trained before the trace. The loss cannot tell, since the labels may be new."""
        skipped_steps = self.graph.steps[0].number if self.graph.steps else 0
        return max([skipped_steps, *self._step_counts[:1]]) > _UNDER_WAY or self._looks_trained()

    @functools.cached_property
    def _step_counts(self) -> list[float]:
        """Optimizers such as Adam read their count of steps at each update. These are the counts, in running order."""
        reads = (op for op in self.graph.ops if op.read and op.phase == "optimizer")
        return [op.read or 0 for op in reads if (self.graph.values[op.inputs[0]].name or "").endswith('["step"]')]

    def _looks_trained(self) -> bool:
        """Whether two layers have large biases, and weights of different stds.

        An initialisation leaves the biases small or constant, or draws all parameters alike, as `torch.randn` does.
        """
        weights = [use.weight for use in self.first_uses if self._has_large_bias(use)]
        for one, other in itertools.pairwise(weights):
            relative_error = math.sqrt(sum(1 / (2 * self.flow.numel(each) or 1) for each in (one, other)))
            low, high = sorted([self.spread(one), self.spread(other)])
            if high > low * (1 + _STANDARD_ERRORS * relative_error):
                return True
        return False

    def _has_large_bias(self, use: WeightUse) -> bool:
        flow = self.flow
        bias = flow.operand(use.op, "self" if flow.name(use.op) == "addmm" else "bias")
        if bias is None:  # as in `x @ weight + bias`
            sums = filter(self._adds_bias, flow.consumers(use.output))
            bias = next((self.graph.ops[op].inputs[1] for op in sums), None)
        if bias is None or not self.is_weight(bias):
            return False
        return self.spread(bias) > 0 and self.peak(bias) * math.sqrt(use.fan_in) > _MOVED_BIAS

    @functools.cached_property
    def _learning_leaves(self) -> set[str]:
        """Plain tensors that an update writes, unlike an input whose gradient is wanted."""
        if not self.facts.leaves:
            return set()
        written = {self.graph.values[value].name for op in self.graph.ops for value in op.writes}
        return {name for name in self.facts.leaves if name in written}

    def _use(self, op: int) -> WeightUse | None:
        flow, record = self.flow, self.graph.ops[op]
        operands = record.inputs[-2:] if flow.name(op) == "addmm" else record.inputs[:2]
        if len(operands) < 2 or self.is_weight(operands[0]) == self.is_weight(operands[1]):
            return None
        data, weight = operands if self.is_weight(operands[1]) else reversed(operands)
        sizes, output = flow.sizes(weight), record.outputs[0]
        if flow.name(op) in ("addmm", "mm", "mv"):
            fan_in = sizes[0] if weight == operands[1] else sizes[-1]
        else:
            fan_in = math.prod(sizes[1:])
        name = self.graph.values[flow.origin(weight)].name or "the weight"
        is_trained = flow.requires_grad(weight) and record.node is not None and output in self.facts.in_loss
        return WeightUse(op, name, weight, data, output, fan_in, is_trained)

    def _level(self, loss: Loss) -> LossLevel | None:
        flow, record = self.flow, self.graph.ops[loss.op]
        # A loss over classes divides by the sum of their weights, so these leave the level of guessing as it is.
        is_weighted = loss.targets != "classes" and not {"weight", "pos_weight"}.isdisjoint(record.operands)
        if loss.target is None or is_weighted:
            return None
        value, count = self.mean(record.outputs[0]), float(flow.numel(loss.target))
        if loss.targets == "classes":
            chance, count = math.log(flow.sizes(loss.scores)[loss.axis or 0] or 1), self.mean(record.outputs[-1])
        elif loss.targets == "binary":
            chance = math.log(2)
        elif flow.name(loss.op) == "mse_loss":
            chance = self.spread(loss.target) ** 2
        else:
            return None
        if arguments(record).get("reduction") == REDUCTION_SUM:
            value /= count or math.nan
        return LossLevel(loss, value, chance) if chance > 0 and math.isfinite(value) else None
