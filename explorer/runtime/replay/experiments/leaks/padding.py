"""Whether the padded positions of a batch change what is predicted for the real ones."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from explorer.graph.arguments import arguments
from explorer.graph.flow import parents
from explorer.graph.model import Observation
from explorer.runtime.replay import changes
from explorer.runtime.replay.experiments.leaks.mixers import mixing_kind
from explorer.runtime.replay.experiments.leaks.passes import base
from explorer.runtime.replay.experiments.leaks.trials import SLACK, Trials


class Padding(NamedTuple):
    """The padded positions of a sequence. A mask alone does not say which of its two values marks the padding."""

    source: int
    time: int
    candidates: list[torch.Tensor]  # masks over the source's first two dimensions, which are True at padding
    is_masked: bool  # the model was given a mask that marks it


def find_padding(trials: Trials) -> Iterator[Padding]:
    """The padding of each input that has any: a filler at the end of its rows, or what a mask marks."""
    sources = [value for value in trials.sequences if trials.flow.is_sequence(value)]
    masks = _masks(trials) if sources else []
    for source in sources:
        x = trials.tensor(source)
        is_alone = sum(trials.flow.shape(each)[:2] == x.shape[:2] for each in sources) == 1
        for time in (1, 0):
            rows = x.movedim(time, 1)
            fitting = [mask.to(x.device) for mask in masks if mask.shape == rows.shape[:2]]
            candidates = [pads for mask in fitting for pads in (mask, ~mask) if _is_padding(pads)]
            filled = [pads for pads in candidates if pads.sum() > 1 and (rows[pads] == rows[pads][0]).all()]
            is_one_mask = is_alone and all(mask.equal(fitting[0]) or mask.equal(~fitting[0]) for mask in fitting)
            found = filled[:1] or _filler_positions(trials, source, rows)
            if not found and is_one_mask:
                found = candidates[:2]
            if found:
                yield Padding(source, time, [pads.movedim(1, time) for pads in found], bool(candidates))
                break


def _masks(trials: Trials) -> list[torch.Tensor]:
    """The matrices with two distinct values that the model used other than as features, and their transposes."""
    flow, graph = trials.flow, trials.graph
    embedded = [value for value in trials.sequences if not flow.is_float(value)]
    features = {form for value in (*embedded, *trials.inputs[:1]) for form in flow.forms(value)}
    sizes = {flow.shape(value)[0] * flow.shape(value)[1] for value in trials.sequences if flow.is_sequence(value)}
    masks = []
    for value in sorted(trials.values - features):
        is_given = value in trials.leaves or value in flow.arguments
        from_mask = any(graph.values[each].dtype == "bool" for each in parents(graph, value))
        is_made = graph.values[value].dtype == "bool" and not from_mask
        if (is_given or is_made) and flow.origin(value) == "data" and flow.numel(value) in sizes:
            mask = trials.tensor(value).squeeze()
            if mask.dim() == 2 and len(mask.unique()) == 2:
                marks = mask == mask.max()
                masks += [marks] if marks.shape[0] == marks.shape[1] else [marks, marks.T]
    return masks


def _is_padding(pads: torch.Tensor, *, at_end: bool = False) -> bool:
    """Whether these positions are all at the end of their rows, or all at the start, and leave each row something."""
    steps = pads.to(torch.int8).diff(dim=1)
    is_flush = bool((steps >= 0).all()) or (not at_end and bool((steps <= 0).all()))
    return is_flush and bool(pads.any()) and not pads.all(1).any()


def _filler_positions(trials: Trials, source: int, rows: torch.Tensor) -> list[torch.Tensor]:
    """The positions of a filler that ends rows and occurs nowhere else. If undeclared, its runs must vary."""
    if rows.is_floating_point():
        fillers = [((rows == 0).all(2), False)] if rows.shape[2] > 1 else []
    else:
        users = [op for index in trials.layers if source in (op := trials.graph.ops[index]).inputs]
        users += [] if trials.scored.loss is None else [trials.graph.ops[trials.scored.loss]]
        declared = (arguments(op).get(name) for op in users for name in ("padding_idx", "ignore_index"))
        fillers = [*((rows.eq(each), True) for each in declared if isinstance(each, int)), (rows == 0, False)]
    for pads, is_declared in fillers:
        counts = pads.sum(1)
        # A few zeros may end their rows by chance.
        is_evident = is_declared or (counts.min() < counts.max() and counts.sum() >= min(4, pads.numel() / 8))
        if _is_padding(pads, at_end=True) and counts.max() > 1 and is_evident:
            return [pads]
    return [] if rows.is_floating_point() else _undeclared_filler_positions(trials, rows)


def _undeclared_filler_positions(trials: Trials, rows: torch.Tensor) -> list[torch.Tensor]:
    """Long runs of any one id. At the start they may be meant to be read, so the loss must ignore some targets."""
    target = trials.scored.target
    ignores = target is not None and not trials.flow.is_float(target) and bool((trials.tensor(target) < 0).any())
    for edge in (-1, 0) if ignores else (-1,):
        pads = rows == rows[:, edge].mode().values
        counts = pads.sum(1)
        is_plain = counts.min() == 0 and counts.max() > 2 and counts.sum() > 5 and len(rows.unique()) > 4
        if is_plain and _is_padding(pads, at_end=edge == -1):
            return [pads]
    return []


def probe_padding(trials: Trials, padding: Padding) -> Iterator[Observation]:
    """Changes the padding. No larger a share of the prediction may move than is padded, in whatever layout."""
    x, graph, found = trials.tensor(padding.source), trials.graph, []
    forms = [trials.flow.shape(value) for value in trials.flow.forms(trials.scored.prediction)]
    for pads in padding.candidates:
        stand_in = changes.changed_at(x, pads.reshape(pads.shape + (1,) * (x.dim() - 2)))
        moves = trials.moves({padding.source: stand_in})
        share, examples = int(pads.sum()) / pads.numel(), float(pads.any(padding.time).float().mean())
        # Slices and strides shift the share a little, so it is exact only where the positions are the input's.
        is_aligned = any(sorted(shape[:2]) == sorted(pads.shape) and len(shape) > 2 for shape in forms)
        allowed = SLACK * share if is_aligned else (share + examples) / 2
        if trials.scored.target is not None and trials.flow.numel(trials.scored.target) == len(pads.any(padding.time)):
            allowed = 0  # one prediction for each example
        if int(moves.count_nonzero()) <= moves.numel() * allowed:
            return
        found.append((stand_in, share, pads))
    # Every candidate leaks. Padding at the end of the rows is the likelier one.
    stand_in, share, pads = min(found, key=lambda each: bool(each[2].select(padding.time, 0).any()))
    if (start := trials.start_of_growth(padding.source, stand_in, share, x.shape[padding.time])) is None:
        return
    value, spread = start
    kind, index = mixing_kind(trials, value), graph.values[value].producer or 0
    kind = "statistic" if "pool" in base(graph.ops[index]) and trials.flow.shape(value)[-1] == 1 else kind
    # Zeros add nothing to a sum, and are what a convolution pads with itself.
    tensors = ((each, trials.activations.get(each, x)) for each in graph.ops[index].inputs if each in spread)
    is_zero = not any(tensor[spread[each]].any() for each, tensor in tensors if tensor.shape == spread[each].shape)
    is_in_loss = kind == "softmax" and index > trials.layers[-1]  # positions are the classes, as for an answer's span
    if kind == "intended" or is_in_loss or (is_zero and (kind == "layer" or base(graph.ops[index]) == "sum")):
        return
    if kind != "layer" or padding.is_masked:  # a layer over a window of fixed length takes the filler as a symbol
        cause = {"statistic": "pooling", "softmax": "attention", "selection": "last"}.get(kind, kind)
        numbers = ("padded", int(pads.sum())), ("masked", int(padding.is_masked))
        yield Observation(f"padding_leak.{cause}", index, (padding.source,), numbers)
