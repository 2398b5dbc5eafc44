"""Counts the half-precision weights that an optimizer's steps left as they were."""

import math
from collections.abc import Iterator

import torch

from explorer.graph.model import Observation
from explorer.runtime.replay.experiments import experiment
from explorer.runtime.replay.live import LiveTrace

_HALF = ("bfloat16", "float16")
_TINY_RATE = 1e-8  # below this, an update is lost even on a float32 weight of ordinary size
_MOST_MATRICES = 4


@experiment
def unmoved_weights(live: LiveTrace) -> Iterator[Observation]:
    """For a few matrices of each optimizer: how many elements have a gradient, and how many of those moved."""
    graph = live.graph
    for optimizer in graph.optimizers:
        is_tiny = all(0 < (update.rate or 0) < _TINY_RATE for update in optimizer.updates)
        held = set(optimizer.parameters) if optimizer.updates else set()
        matrices = [
            (state, gradient)
            for state in graph.states
            if state.name in held and (state.dtype in _HALF or is_tiny) and len(state.shape or ()) > 1
            if state.gradient is not None and (gradient := graph.values[state.gradient].stats)
            if state.values and graph.values[state.values[0]].producer is None
        ]
        if not matrices:
            continue
        present = live.snapshot()
        for state, gradient in matrices[:: math.ceil(len(matrices) / _MOST_MATRICES)]:
            writer = graph.values[state.values[-1]].producer
            now = present.get(state.name)
            if writer is None or graph.ops[writer].phase != "optimizer" or not isinstance(now, torch.Tensor):
                continue
            before = live.value(state.values[0])[0]
            numbers = {"total": before.numel() - gradient.zeros, "moved": int((before != now.detach()).sum())}
            yield Observation("unmoved_weights", writer, state.values[:1], tuple(numbers.items()))
