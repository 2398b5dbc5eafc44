"""Whether weights stay put where the code sets their gradient to zero. Momentum and weight decay may move them."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from explorer.graph.model import Graph, Observation, Op, State
from explorer.runtime.replay.experiments import experiment
from explorer.runtime.replay.live import LiveTrace

_MASKS = re.compile(r"aten\.(?:(?:zero|fill|index_put|_index_put_impl|index_fill|masked_fill|mul)_?|where)\.")
_RANDOM = re.compile(r"rand|bernoulli|uniform|normal|dropout|multinomial")
_MOST_PARAMETERS = 2


class _MaskedWeight(NamedTuple):
    """A parameter whose gradient an operator may have masked, with the value ids of the tensors to compare."""

    name: str
    op: int
    before: tuple[int, int]  # the weight before the step, and its gradient before the mask
    after: tuple[int, int]  # the weight after the step, and the gradient that the optimizer read


@experiment
def masked_gradient(live: LiveTrace) -> Iterator[Observation]:
    """For the first step: how many entries were masked, how many of those moved and are still off, and how far."""
    found = list(itertools.islice(_masked_weights(live.graph), _MOST_PARAMETERS))
    if not found:
        return
    tensors: dict[int, Any] = {}
    present = live.snapshot()
    # These take two replays, since in one the later versions would overwrite the earlier ones.
    for pairs in ([each.before for each in found], [each.after for each in found]):
        plan = live.plan(itertools.chain(*pairs))
        tensors |= live.run(plan, live.leaves(plan))
    for each in found:
        before, unmasked, after, applied = (tensors[value] for value in (*each.before, *each.after))
        masked = (applied == 0) & (unmasked != 0)
        # The code may put the old values back after the step.
        moved = masked & (after != before) & (present.get(each.name, before).detach() != before)
        largest = ((after - before).abs() * moved).max()
        numbers = ("masked", float(masked.sum())), ("moved", float(moved.sum())), ("largest", float(largest))
        yield Observation("masked_gradient", each.op, each.before[:1], numbers)


def _masked_weights(graph: Graph) -> Iterator[_MaskedWeight]:
    for optimizer in graph.optimizers:
        if not (optimizer.updates and (optimizer.has_state or optimizer.has_weight_decay)):
            continue
        ops = graph.ops[: optimizer.updates[0].end]
        if not (masks := _last_masks(graph, ops)):
            continue
        read = [value for op in ops if op.phase == "optimizer" for value in op.inputs]
        # By name, the first version of each masked gradient that the optimizer read.
        applied = {graph.values[value].name: value for value in reversed(read) if graph.values[value].storage in masks}
        for state in (state for state in graph.states if f"{state.name}.grad" in applied and state.numel):
            gradient = applied[f"{state.name}.grad"]
            op, unmasked = masks[graph.values[gradient].storage]
            weights = _around_step(graph, state, len(ops))
            if weights and graph.values[unmasked].shape == state.shape and graph.values[gradient].layout == "strided":
                yield _MaskedWeight(state.name, op, (weights[0], unmasked), (weights[1], gradient))


def _last_masks(graph: Graph, ops: tuple[Op, ...]) -> dict[int | None, tuple[int, int]]:
    """By storage: the user's operator that may have masked a gradient in it, and the gradient before that."""
    values = graph.values
    whole: dict[int | None, int] = {}  # by storage, the gradient as backward left it
    masks: dict[int | None, tuple[int, int]] = {}
    for index, op in enumerate(ops):
        is_hook = op.node == "AccumulateGrad"
        if not (op.inputs and op.outputs and (is_hook or op.phase == "forward")):
            continue
        source, storage = values[op.inputs[0]], values[op.outputs[0]].storage
        if _MASKS.match(op.name) and (source.storage in whole or is_hook) and _is_fixed_mask(graph, op):
            masks[storage] = index, whole.get(source.storage, op.inputs[0])
        elif is_hook and not (op.view and storage in whole) and not (op.view and storage in masks):
            whole[storage] = op.outputs[0]
            masks.pop(storage, None)
    return masks


def _is_fixed_mask(graph: Graph, op: Op) -> bool:
    """A mask that is random, or made from gradients, thins out the gradient and is not meant to freeze anything."""
    if op.name.startswith("aten.mul") and (len(op.inputs) < 2 or not graph.values[op.inputs[1]].shape):
        return False
    pending = list(op.inputs[1:])
    for value in pending:
        record = graph.values[value]
        if record.producer is not None and record.role != "parameter":
            maker = graph.ops[record.producer]
            if maker.forward_op is not None or _RANDOM.search(maker.name):
                return False
            pending += (each for each in maker.inputs if each not in pending)
    return True


def _around_step(graph: Graph, state: State, end: int) -> tuple[int, int] | None:
    """The versions of a weight before and after the step that ends at that moment."""
    makers = {value: graph.values[value].producer for value in state.values}
    stepped = [
        value for value, op in makers.items() if op is not None and op < end and graph.ops[op].phase == "optimizer"
    ]
    before = graph.values[stepped[0]].previous if stepped else None
    return None if before is None else (before, stepped[-1])
