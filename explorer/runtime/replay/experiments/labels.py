"""Looks for padding among the labels that a loss over sequences counts."""

from collections.abc import Iterator

import torch

from explorer.graph.arguments import arguments
from explorer.graph.flow import expression_of
from explorer.graph.model import Graph, Observation, Op
from explorer.runtime.replay.experiments import experiment
from explorer.runtime.replay.live import LiveTrace

_LOSSES = ("aten.nll_loss_forward.default", "aten.nll_loss2d_forward.default")
_NO_REDUCTION = 0
_LEAST_SHARE = 0.1
_FEWEST_UNDECLARED = 4  # fewer equal labels may end their rows by chance


@experiment
def padded_labels(live: LiveTrace) -> Iterator[Observation]:
    """An observation for each loss whose first batch has padding. A weighted or unreduced loss may mask it itself."""
    graph, seen = live.graph, set()
    lookups = [op for op in graph.ops if op.name == "aten.embedding.default" and op.phase == "forward" and op.outputs]
    if not lookups:
        return
    for index, op in enumerate(graph.ops):
        if op.name not in _LOSSES or op.node is None or op.phase != "forward" or expression_of(graph, index) in seen:
            continue
        seen.add(expression_of(graph, index))
        given, rows = arguments(op), _as_rows(graph, op.inputs[1])
        if rows is None or given.get("reduction") == _NO_REDUCTION or "weight" in op.operands:
            continue
        labels, ignored = live.value(rows)[0].cpu(), given.get("ignore_index")
        if not isinstance(ignored, int) or bool((labels == ignored).any()):
            continue
        candidates = (_declared_padding(live, lookup, op, labels) for lookup in lookups)
        padding = next((each for each in candidates if each is not None), None)
        padding = _undeclared_padding(labels) if padding is None else padding
        if padding is not None and len(numbers := labels[padding].unique()) == 1:
            facts = {"label": int(numbers), "count": int(padding.sum()), "total": labels.numel(), "ignored": ignored}
            facts["is_only_padding"] = torch.equal(labels == numbers, padding)
            yield Observation("padded_labels", index, (rows,), tuple(facts.items()))


def _declared_padding(live: LiveTrace, lookup: Op, loss: Op, labels: torch.Tensor) -> torch.Tensor | None:
    """The labels that are padding by the `padding_idx` of an embedding lookup before the loss."""
    values, scores = live.graph.values, loss.inputs[0]
    declared, (table, tokens) = arguments(lookup).get("padding_idx", -1), lookup.inputs
    if not isinstance(declared, int) or declared < 0 or lookup.outputs[0] > scores:
        return None
    if (values[table].shape or (0,))[0] == (values[scores].shape or (0, 0))[1]:  # the classes are the vocabulary
        return _at_the_edge(labels == declared)
    if values[tokens].shape == tuple(labels.shape):  # a label for each token
        return _at_the_edge(live.value(tokens)[0].cpu() == declared)
    return None


def _as_rows(graph: Graph, value: int) -> int | None:
    """The labels as a table of sequences, from before they were flattened."""
    while len(graph.values[value].shape or ()) != 2:
        producer = graph.values[value].producer
        if producer is None or not (graph.ops[producer].view or graph.ops[producer].name == "aten._to_copy.default"):
            return None
        value = graph.ops[producer].inputs[0]
    return value


def _at_the_edge(mask: torch.Tensor) -> torch.Tensor | None:
    """The mask, if it marks many positions, all in runs at the same end of each sequence. Time may be either axis."""
    if mask.float().mean() < _LEAST_SHARE:
        return None
    for rows in (mask, mask.flip(1), mask.T, mask.T.flip(1)):
        is_run = bool((rows[:, 1:] >= rows[:, :-1]).all())
        if is_run and not rows[:, 0].any() and rows.sum(1).max() > 1:  # a run of one may be an end token
            return mask
    return None


def _undeclared_padding(labels: torch.Tensor) -> torch.Tensor | None:
    """Padding that no embedding declares: one label in runs of several lengths, where others seldom repeat."""
    mask = labels == labels.flatten().mode().values
    if mask.sum() < _FEWEST_UNDECLARED or _at_the_edge(mask) is None:
        return None
    is_along_rows = bool(not mask[:, 0].any() or not mask[:, -1].any())
    rows, marks = (labels, mask) if is_along_rows else (labels.T, mask.T)
    repeats = (rows[:, 1:] == rows[:, :-1])[~marks[:, 1:]].float().mean()
    is_sorted = bool((rows.diff() >= 0).all() or (rows.diff() <= 0).all())
    return mask if len(marks.sum(1).unique()) > 1 and repeats < 0.3 and not is_sorted else None
