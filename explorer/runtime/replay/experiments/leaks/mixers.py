"""What kind of operator brought two positions or two examples together."""

import itertools
import math
import operator
import re
from collections.abc import Callable, Container, Iterator
from typing import Literal

from explorer.graph.flow import enclosing_calls
from explorer.runtime.replay.changes import downstream
from explorer.runtime.replay.experiments.leaks.passes import COPIES, SOFTMAXES, base
from explorer.runtime.replay.experiments.leaks.trials import SLACK, Spread, Trials

# An "intended" operator exists to couple examples or positions: batch statistics, routing, a graph's edges, a pairing.
MixingKind = Literal["attention", "recurrence", "softmax", "statistic", "layer", "selection", "intended"]

PRODUCTS = ("mm", "bmm", "baddbmm", "addmm", "matmul", "einsum")
_STATISTICS = re.compile(
    r"(nan)?(sum|mean|median)|a?(max|min)|aminmax|(std|var)(_mean)?|logsumexp|.*(vector|layer|group)_norm|norm"
)
_RECURRENCES = re.compile(r".*_rnn(_layer)?|lstm|gru|rnn_(tanh|relu)")
_RESHAPES = ("view", "_unsafe_view", "reshape", "_reshape_alias")
_UPDATES = ("add", "lerp", "copy", "minimum", "maximum", "min", "max")
_BATCH_NORM = re.compile(r"(?i)batch_?(re)?norm|^BN")


def mixing_kind(trials: Trials, value: int) -> MixingKind:
    """The kind of the operator that made `value`."""
    graph = trials.graph
    index = graph.values[value].producer or 0
    op, calls = graph.ops[index], [graph.calls[call] for call in enclosing_calls(graph.calls, graph.ops[index].call)]
    name, module = base(op), next((call for call in calls if call.kind == "module"), None)
    if module and _BATCH_NORM.search(module.name):
        return "intended"
    recurrent = (state.module for state in graph.states if ".weight_hh" in state.name)
    if _RECURRENCES.fullmatch(name) or (module and module.module in recurrent):
        return "recurrence"
    if "attention" in name or "transformer" in name:
        return "attention"
    if name in SOFTMAXES:
        return "attention" if any(weights == value for _, weights in _attention_products(trials)) else "softmax"
    if _STATISTICS.fullmatch(name):
        return "intended" if _is_running_statistic(trials, value) else "statistic"
    if index in trials.layers or "pool" in name or name == "native_batch_norm":
        return "layer"
    if name in PRODUCTS and sum(trials.flow.origin(each) in ("learned", "data") for each in op.inputs) > 1:
        later = downstream(trials, [value])
        for product, weights in _attention_products(trials):
            if product == index or (weights in later and trials.flow.numel(weights) == trials.flow.numel(value)):
                return "attention"
    return "selection" if name in ("select", "slice") else "intended"


def scrambling_reshapes(
    trials: Trials, end: int, values: Container[int], dimension: Callable[[int], int | None]
) -> Iterator[tuple[int, int]]:
    """The reshapes among `values` before `end` that smear a change, each with the dimension that held it before.

    `dimension` gives the dimension along which the change is confined in a value, or None if there is none.
    """
    before = trials.flow.ancestors([end])
    for index in sorted(trials.ops):
        op = trials.graph.ops[index]
        if base(op) not in _RESHAPES or op.outputs[0] not in before or op.inputs[0] not in values:
            continue
        old = dimension(op.inputs[0]) if op.outputs[0] in values else None
        if old is not None and dimension(op.outputs[0]) is None:
            yield index, old


def only_splits(trials: Trials, reshape: int, dim: int) -> bool:
    """Whether a reshape turns one dimension of its input into several, without merging it with others."""
    op = trials.graph.ops[reshape]
    old, new = trials.flow.shape(op.inputs[0]), trials.flow.shape(op.outputs[0])
    return {1, *itertools.accumulate(new, operator.mul)} >= {math.prod(old[:dim]), math.prod(old[: dim + 1])}


def scramble_of_time(trials: Trials, end: int, spread: Spread, share: float) -> int | None:
    """The first reshape before `end` after which a change of `share` of the positions fits no dimension."""

    def time(value: int) -> int | None:
        moved = spread[value]
        lines = (moved.movedim(dim, 0).reshape(size, -1).any(1) for dim, size in enumerate(moved.shape))
        return next((dim for dim, line in enumerate(lines) if int(line.sum()) <= SLACK * share * len(line)), None)

    found = scrambling_reshapes(trials, end, spread, time)
    return next((index for index, dim in found if not only_splits(trials, index, dim)), None)


def _attention_products(trials: Trials) -> Iterator[tuple[int, int]]:
    """Each matrix product that weighs activations by the result of a softmax, with that result."""
    flow = trials.flow
    for index in trials.ops.difference(trials.layers):
        op = trials.graph.ops[index]
        for operand in op.inputs[-2:] if base(op) in PRODUCTS else ():
            weights = list(flow.forms(operand, COPIES | {"mul", "native_dropout", "dropout"}, sliced=True))[-1]
            if (maker := flow.producer(weights)) and base(maker) in SOFTMAXES:
                yield index, weights


def _is_running_statistic(trials: Trials, statistic: int) -> bool:
    """Whether the statistic is soon folded into a tensor that outlives the pass, as into a running mean."""
    graph, flow, start = trials.graph, trials.flow, trials.graph.values[statistic].producer or 0
    reached, first = set(graph.ops[start].outputs), max(start - 16, 0)
    kept: set[int] = set()  # the tensors that outlive the pass, and what is computed from them
    for index, op in enumerate(graph.ops[first : start + 64], first):
        is_small = all(flow.numel(each) <= flow.numel(statistic) for each in (*op.inputs, *op.outputs))
        if not is_small or index in trials.layers or flow.outermost[op.call] != flow.model_of(start):
            continue
        states = (
            each for each in op.inputs if graph.values[each].producer is None or graph.values[each].role == "buffer"
        )
        kept.update(each for each in states if flow.origin(each) != "weight" and each not in flow.arguments)
        is_fed, is_kept = not reached.isdisjoint(op.inputs), not kept.isdisjoint(op.inputs)
        if is_fed and is_kept and base(op).rstrip("_") in _UPDATES and (op.writes or index not in trials.ops):
            return True
        reached.update(op.outputs if is_fed else ())
        kept.update(op.outputs if is_kept else ())
    return False
