"""Finds a trace's forward passes: what went into the model, what it predicted, and what that was scored against."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from explorer.graph.flow import copies_behind, expression_of, numel, parents, reachable, sizes, written_through_alias
from explorer.graph.model import Op
from explorer.runtime.core.operators import STATISTICS
from explorer.runtime.replay.live import LiveTrace

# What a tensor was computed from: neither data nor weights ("constant"), one of them, or both ("learned").
Ancestry = Literal["constant", "data", "weight", "learned"]

CLASS_LOSSES = frozenset({"nll_loss_forward", "nll_loss2d_forward", "nll_loss", "nll_loss_nd", "cross_entropy_loss"})
_LOSSES = CLASS_LOSSES | {
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits",
}  # fmt: skip
SOFTMAXES = frozenset({"_softmax", "_safe_softmax", "softmax", "_log_softmax", "log_softmax"})
COPIES = frozenset({"clone", "_to_copy", "contiguous", "to", "reshape", "flatten"})


def base(op: Op) -> str:
    """An operator's name without its namespace and overload."""
    return op.name.split(".")[1]


class ModelRun(NamedTuple):
    """One run of a model. It has a `loss` and its `target` only if the prediction was scored in a known way."""

    prediction: int
    loss: int | None = None
    target: int | None = None


class ForwardFlow:
    """What each tensor of the forward passes was computed from."""

    def __init__(self, live: LiveTrace) -> None:
        self.graph = graph = live.graph
        self.outermost: list[int | None] = []  # for each call, the outermost module's call around it
        for index, call in enumerate(graph.calls):
            around = None if call.parent is None else self.outermost[call.parent]
            is_model = around is None and call.kind == "module" and call.phase == "forward"
            self.outermost.append(index if is_model else around)
        models = {call for call in self.outermost if call is not None}
        self.arguments = {value for call in models for value in graph.calls[call].inputs}
        self.origins: dict[int, Ancestry] = {}
        self.updated: set[int] = set()  # the later versions of weights and running statistics
        self.built: set[int] = set()  # all versions of the weights and buffers that the traced code made
        self.random: set[int] = set()  # the tensors that were computed from random numbers alone
        self.layers: list[int] = []  # the operators that apply a matrix of weights to what depends on data
        self.forward = [index for index, op in enumerate(graph.ops) if op.phase == "forward" and not op.internal]
        # Code that feeds a gradient to a model adapts to the batch or attacks the labels on purpose. That is no leak.
        self.gradients = {value for op in graph.ops if op.phase == "backward" for value in op.outputs}
        self._recipes = live.recipes
        for index in self.forward:
            self._classify_outputs(index)
        self.given = self.updated | self.built | self.gradients  # a replay takes these as they were

    def origin(self, value: int) -> Ancestry:
        """What a tensor was computed from."""
        if value not in self.origins:
            self.origins[value] = self._origin_of_new(value)
        return self.origins[value]

    def _origin_of_new(self, value: int) -> Ancestry:
        """For a tensor that no forward operator returned: a capture, or a version that a write made."""
        record = self.graph.values[value]
        if record.producer is None:
            is_trained = (
                record.stop_gradient is False
                and value not in self.arguments
                and value not in self._captures_with_history
            )
            if record.role == "parameter" or is_trained:
                return "weight"
            return "constant" if record.role == "buffer" else "data"
        if self._is_built(value):
            self.built.add(value)
            return "constant" if record.role == "buffer" else "weight"
        if self._is_weight_updated(value):
            self.updated.add(value)
            return "weight"
        if written_through_alias(self.graph, value) and record.previous is not None:
            written = [self.origins.get(each, "constant") for each in self.graph.ops[record.producer].outputs]
            return _combined([self.origin(record.previous), *written])
        return "constant"

    def _is_weight_updated(self, value: int) -> bool:
        first = value
        while first not in self.updated and (earlier := self.graph.values[first].previous) is not None:
            first = earlier
        is_state = first in self.updated or self.graph.values[first].producer is None
        return first != value and is_state and self.origin(first) == "weight"

    @functools.cached_property
    def _captures_with_history(self) -> set[int | None]:
        return {capture.value for capture in self.graph.captures if capture.has_history}

    def _classify_outputs(self, index: int) -> None:
        graph, op, operator = self.graph, self.graph.ops[index], self._recipes[index].operator
        inputs = () if operator.factory else op.inputs
        origins = [self.origin(value) for value in inputs]
        origin, is_outside = _combined(origins), self.outermost[op.call] is None
        if operator.constant and not is_outside:
            origin = "constant"
        if (operator.random and origin == "constant") or (inputs and self.random.issuperset(inputs)):
            self.random.update(op.outputs)
            origin = "data" if is_outside else origin
        weights = (value for value, each in zip(inputs, origins, strict=True) if each == "weight")
        if origin == "learned" and any(len(self.shape(weight)) > 1 for weight in weights):
            self.layers.append(index)
        statistics = [value for value, name in zip(op.inputs, op.operands, strict=True) if name in STATISTICS]
        for value in op.outputs:
            record = graph.values[value]
            if self._is_built(value):
                self.origins[value] = "constant" if record.role == "buffer" else "weight"
                self.built.add(value)
                self.random.discard(value)
            elif record.previous in statistics:
                self.origins[value] = "constant"
                self.updated.add(value)
            elif record.previous is None or not self._is_weight_updated(value):
                # Tokens that were sampled from one pass are the data of the next.
                is_sampled = origin == "learned" and is_outside and not self.is_float(value)
                self.origins[value] = "data" if is_sampled else origin

    def _is_built(self, value: int) -> bool:
        """Whether a tensor is a weight or a buffer of a model that the traced code made, as a script does."""
        values = self.graph.values
        while value not in self.built and (earlier := values[value].previous) is not None:
            value = earlier
        op = self.producer(value)
        if value in self.built or op is None or op.phase != "forward" or self.outermost[op.call] is not None:
            return value in self.built
        is_leaf = values[value].stop_gradient is False and all(values[each].stop_gradient for each in op.inputs)
        is_plain_weight = is_leaf and value not in self.arguments and len(values[value].shape or ()) > 0
        return values[value].role in ("parameter", "buffer") or is_plain_weight

    def model_of(self, op: int) -> int | None:
        """The call of the outermost module that an operator ran in."""
        return self.outermost[self.graph.ops[op].call]

    def shape(self, value: int) -> tuple[int, ...]:
        """A tensor's sizes, with 0 for one that is not known."""
        return sizes(self.graph, value)

    def numel(self, value: int) -> int:
        """How many elements a tensor has."""
        return numel(self.graph, value)

    def is_float(self, value: int) -> bool:
        """Whether a tensor holds real or complex numbers."""
        dtype = self.graph.values[value].dtype or ""
        return "float" in dtype or "complex" in dtype

    def is_sequence(self, value: int) -> bool:
        """Whether a tensor has two dimensions besides its features, so that either may be the batch."""
        return len(self.shape(value)) == (3 if self.is_float(value) else 2)  # token ids have no features

    def producer(self, value: int) -> Op | None:
        """The operator that made a tensor."""
        index = self.graph.values[value].producer
        return None if index is None else self.graph.ops[index]

    def forms(self, value: int, through: frozenset[str] = COPIES, *, sliced: bool = False) -> Iterator[int]:
        """A tensor, and those that it is a view or a copy of. Only with `sliced` may they have more elements."""
        chain = copies_behind(self.graph, value, lambda op: op.view or base(op) in through)
        return chain if sliced else itertools.takewhile(lambda each: self.numel(each) == self.numel(value), chain)

    def ancestors(self, values: Iterable[int]) -> set[int]:
        """Some tensors and all that went into them, back to the weights and the gradients."""
        return reachable(values, lambda value: () if value in self.given else parents(self.graph, value))

    def inputs(self, layers: Iterable[int]) -> list[int]:
        """The data that went into these layers, as it entered the model. The main input comes first."""
        found: dict[int, None] = {}
        seen, waiting = set(), [value for index in layers for value in self.graph.ops[index].inputs][::-1]
        while waiting:
            if (value := waiting.pop()) in seen or self.origin(value) != "data":
                continue
            seen.add(value)
            op = self.producer(value)
            if value in self.arguments or op is None or self.outermost[op.call] is None:
                found[value] = None
            else:
                waiting += parents(self.graph, value)
        dense = (value for value in found if self.graph.values[value].layout == "strided" and self.numel(value))
        return sorted(dense, key=lambda value: (value not in self.arguments, -self.numel(value)))

    def passes(self) -> Iterator[ModelRun]:
        """The runs that a loss scores, then the others. A loop's repeats of one run are left out."""
        graph, seen = self.graph, set()
        covered: set[int] = set()  # the tensors that belong to a run that has been found
        for index in self.forward:
            if (scored := self._run_scored_by(index)) is not None:
                earlier_layers = bisect.bisect_left(self.layers, index)
                model = self.model_of(self.layers[earlier_layers - 1]) if earlier_layers else None
                key = expression_of(graph, index), graph.calls[model or 0].module, graph.ops[index].grad_mode
                self._add_learned_ancestors(scored.prediction, covered)
                if key not in seen:
                    seen.add(key)
                    yield scored
        unscored: dict[object, ModelRun] = {}
        for layer in reversed(self.layers):
            if covered.isdisjoint(graph.ops[layer].outputs):
                model = self.model_of(layer)
                prediction = self._prediction_of(layer, model)
                self._add_learned_ancestors(prediction, covered)
                self._add_learned_ancestors(graph.ops[layer].outputs[0], covered)
                call = graph.calls[model or graph.ops[layer].call]
                place = call.module, call.site, graph.ops[layer].grad_mode
                if place not in unscored or self.numel(prediction) >= self.numel(unscored[place].prediction):
                    unscored[place] = ModelRun(prediction)  # an agent acts on one state, and learns from a batch
        yield from sorted(unscored.values(), key=lambda each: each.prediction)

    def _add_learned_ancestors(self, value: int, covered: set[int]) -> None:
        waiting = [value]
        while waiting:
            if (value := waiting.pop()) not in covered and self.origin(value) == "learned":
                covered.add(value)
                waiting += parents(self.graph, value)

    def _prediction_of(self, layer: int, model: int | None) -> int:
        """What a model returned, or else the result of its last layer, as when the model returns only its loss."""
        last = self.graph.ops[layer].outputs[0]
        returned = () if model is None else self.graph.calls[model].outputs
        for value in returned:
            if value is not None and self.is_float(value) and self.numel(value) > 1 and self.origin(value) == "learned":
                return self._pooled(value)
        return last

    def _pooled(self, value: int) -> int:
        """The mean of a batch of sequences over its positions, if the caller takes that, as for sentence embeddings."""
        shape = self.shape(value)
        if len(shape) != 3:
            return value
        for op in self.graph.ops[self.graph.values[value].producer or 0 :]:
            if op.name == "aten.mean.dim" and op.inputs == (value,) and self.shape(op.outputs[0]) == shape[::2]:
                return op.outputs[0]
        return value

    def _run_scored_by(self, index: int) -> ModelRun | None:
        """The run that an operator scores, if it is one of torch's losses or the first step of a hand-written loss."""
        op = self.graph.ops[index]
        name, pair = base(op), op.inputs[:2]
        if len(pair) < 2 or not (name in _LOSSES or name in ("sub", "gather")) or not op.outputs:
            return None
        prediction, target = sorted(pair, key=lambda value: self.origin(value) not in ("learned", "weight"))
        if self.origin(prediction) not in ("learned", "weight") or self.origin(target) == "weight":
            return None
        if name in _LOSSES:
            return ModelRun(prediction, index, target) if self.origin(target) != "learned" else None
        if (
            self.origin(target) != "data"
            or self.origin(prediction) != "learned"
            or op.outputs[0] not in self._loss_tensors
        ):
            return None
        if name == "sub":
            return ModelRun(prediction, index, target) if self.shape(prediction) == self.shape(target) else None
        maker = self.producer(list(self.forms(prediction, sliced=True))[-1])
        return ModelRun(prediction, index, target) if maker and base(maker) in SOFTMAXES else None

    @functools.cached_property
    def _loss_tensors(self) -> set[int]:
        """The tensors between the last layers and the calls of backward."""
        graph, layers = self.graph, set(self.layers)

        def after_layers(values: Iterable[int | None]) -> list[int]:
            return [value for value in values if value is not None and graph.values[value].producer not in layers]

        def earlier(value: int) -> list[int]:
            return after_layers(parents(graph, value)) if self.origin(value) == "learned" else []

        roots = after_layers(value for call in graph.calls if call.action == "backward" for value in call.inputs)
        found = reachable(roots, earlier)
        return found - self.ancestors(value for index in layers for value in graph.ops[index].inputs)


def _combined(origins: Iterable[Ancestry]) -> Ancestry:
    kinds = set(origins) - {"constant"}
    return "learned" if len(kinds) > 1 else next(iter(kinds), "constant")
