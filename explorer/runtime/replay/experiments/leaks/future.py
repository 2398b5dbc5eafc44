"""Whether a loss that predicts the next position of a sequence lets the model read that position."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from explorer.graph.arguments import arguments
from explorer.graph.model import Observation
from explorer.runtime.replay import changes
from explorer.runtime.replay.experiments.leaks.mixers import mixing_kind, scramble_of_time
from explorer.runtime.replay.experiments.leaks.passes import CLASS_LOSSES, SOFTMAXES, base
from explorer.runtime.replay.experiments.leaks.trials import SLACK, Trials, share_moved

_FEWEST_MATCHES = 5  # fewer might agree by chance
_MOST_SHIFTS = 32
_SUMMARIES = ("topk", "sort", "mean", "sum", "var", "std", "var_mean", "aminmax", "max", "min")
# By the number of dimensions: the pairs of dimensions, of the input and of the targets, that may be time.
_TIME_DIMS = {1: [(0, 0)], 2: [(0, 0), (1, 1), (0, 1), (1, 0)], 3: [(0, 0), (1, 1), (2, 2), (0, 1), (1, 0)]}


class Shift(NamedTuple):
    """The targets at position t are the input at t + `by`."""

    source: int
    time: int  # the source's dimension
    by: int
    labels: int  # a form of the targets, which holds a sequence for each example
    shape: tuple[int, ...]  # in which to look at the labels
    label_time: int
    scored: list[int]  # the positions of the source that are some example's target
    is_certain: bool = True  # no other dimension is shifted too, as happens with sliding windows


def find_shift(trials: Trials) -> Shift | None:
    """How the targets repeat an input, going by their values. The last input, such as a decoder's, is tried first."""
    if trials.scored.target is None or trials.flow.origin(trials.scored.target) != "data":
        return None
    flow, sources = trials.flow, dict.fromkeys(_whole_sequence(trials, value) for value in reversed(trials.sequences))
    # An autoencoder's encoder reads the whole of what its decoder is given a slice of.
    forms = ((flow.numel(each), form) for each in sources for form in flow.forms(each, sliced=True))
    wholes = {form for size, form in forms if size < flow.numel(form) <= 2 * size}
    for source in (each for each in sources if each not in wholes):
        if 0 < len(trials.flow.shape(source)) <= 3 and (found := list(_shifts(trials, source))):
            first = min(found, key=lambda shift: (shift.by > 0, shift.time != 1))
            return first._replace(is_certain=first.by > 0 and all(shift.time == first.time for shift in found))
    return None


def _whole_sequence(trials: Trials, ids: int) -> int:
    """The batch of sequences that a loop over time took these ids from, or else the ids."""
    flow = trials.flow
    is_step = not flow.is_float(ids) and flow.shape(ids) and flow.numel(ids) == max(flow.shape(ids))
    wholes = (form for form in flow.forms(ids, sliced=True) if form in trials.inputs and flow.is_sequence(form))
    return next(wholes, ids) if is_step else ids


def _shifts(trials: Trials, source: int) -> Iterator[Shift]:
    """Each way in which the earliest matching form of the targets repeats `source`."""
    flow, x = trials.flow, trials.tensor(source)
    ignored = arguments(trials.graph.ops[trials.scored.loss or 0]).get("ignore_index", -100)
    if flow.is_float(source) and not flow.is_float(trials.scored.target or 0) and x.dim() == 3:
        x = x.argmax(2)  # they may be one-hot
    for labels in reversed(list(flow.forms(trials.scored.target or 0))):
        if flow.is_float(labels) != x.is_floating_point():
            continue
        y = trials.tensor(labels)
        y = y.reshape(x.shape) if y.dim() == 1 and y.numel() == x.numel() else y
        if x.is_floating_point() and y.dim() != x.dim():  # one of them has a dimension for its single feature
            y = y.squeeze(-1) if y.dim() > x.dim() else y.unsqueeze(1 if x.shape[1:2] == (1,) else -1)
        if y.dim() != x.dim():
            continue
        found = []
        for time, label_time in _TIME_DIMS.get(x.dim(), ()):
            xs, ys = x.movedim(time, 0), y.movedim(label_time, 0)
            if xs.shape[1:] == ys.shape[1:] and (match := _least_shift(xs, ys.to(xs.device), ignored)):
                by, scored = match
                found.append(Shift(source, time, by, labels, tuple(y.shape), label_time, scored))
        if found:
            yield from found
            return


def _least_shift(x: torch.Tensor, y: torch.Tensor, ignored: object) -> tuple[int, list[int]] | None:
    """The least shift under which two sequences agree, and the positions that prove it. Time is dimension 0."""
    x, y = x.reshape(len(x), -1), y.reshape(len(y), -1)
    valid = torch.ones_like(y, dtype=torch.bool) if y.is_floating_point() else (y != ignored) & (y >= 0)
    if min(len(x), len(y)) < 2 or (y.is_floating_point() and len(y) < len(x) - 1) or not valid.any():
        return None
    at, column = divmod(int(valid.flatten().byte().argmax()), y.shape[1])
    for by in (x[at:, column] == y[at, column]).nonzero().flatten().tolist()[:_MOST_SHIFTS]:
        length = min(len(x) - by, len(y))
        equal, counted = x[by : by + length] == y[:length], valid[:length]
        # Runs of one value, such as padding, agree under any shift.
        telling = equal & counted & (x != x.roll(1, 0))[by : by + length]
        # An input may have padding where its targets have the token that ends a sequence.
        wrong, allowed = (~equal & counted).sum(0), int(by > 0 and not y.is_floating_point())
        enough = telling.sum() >= _FEWEST_MATCHES + 3 * wrong.sum() and 2 * counted.sum() >= valid.sum()
        if enough and wrong.max() <= allowed:
            return by, (telling.any(1).nonzero().flatten() + by).tolist()
    return None


def moves_by_target(trials: Trials, moves: torch.Tensor) -> torch.Tensor | None:
    """The largest move among the predictions for each element of the targets."""
    loss, shape = trials.graph.ops[trials.scored.loss or 0], trials.flow.shape(trials.scored.target or 0)
    if base(loss) == "gather":
        moves = moves.amax(arguments(loss)["dim"], keepdim=True)  # type: ignore[arg-type]
    elif base(loss) in CLASS_LOSSES and moves.dim() > len(shape):
        moves = moves.amax(min(1, moves.dim() - 1))
    return moves if moves.shape == shape else None


def targets_at(trials: Trials, labels: int, shape: tuple[int, ...], dim: int, chosen: torch.Tensor) -> torch.Tensor:
    """Which of the targets that the loss counts come from the `chosen` positions of `labels`, seen in `shape`."""
    target, original = trials.scored.target or 0, trials.tensor(labels)
    marks = changes.along(chosen, dim, len(shape)).expand(shape).reshape(original.shape)
    marked = trials.tensor(target, {labels: torch.empty_like(original).copy_(marks)}) != 0
    ignored = arguments(trials.graph.ops[trials.scored.loss or 0]).get("ignore_index")
    return marked if ignored is None else marked & (trials.tensor(target) != ignored)


def probe_future(trials: Trials, shift: Shift) -> Iterator[Observation]:
    """Changes the input from one position on. The predictions of that position and of earlier ones must stay."""
    x, targets = trials.tensor(shift.source), torch.arange(shift.shape[shift.label_time], device="cpu") + shift.by
    positions = torch.arange(x.shape[shift.time], device="cpu")

    def moved(moves: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        return moves[targets_at(trials, shift.labels, shift.shape, shift.label_time, chosen)]

    if shift.by:
        # A late position is past any prefix that may be read both ways, and an odd one splits the pairs of a stride.
        at = max(shift.scored, key=lambda at: at + 2 * (at % 2))
        where = positions >= at
    else:  # the targets are the input itself, so only one position is changed
        at = shift.scored[len(shift.scored) // 2]
        where = positions == at
    stand_in = changes.changed_at(x, changes.along(where, shift.time, x.dim()))
    if (moves := moves_by_target(trials, trials.moves({shift.source: stand_in}))) is None:
        return
    if not shift.by:
        # An autoencoder has its input as its target too, but is not causal.
        earlier, own, later = (moved(moves, chosen) for chosen in (targets < at, targets == at, targets > at))
        if not x.is_floating_point() and len(earlier) and not earlier.any() and own.any() and later.any():
            yield Observation("future_leak.unshifted", trials.scored.loss, (shift.source,), (("position", at),))
        elif not x.is_floating_point() and own.any() and _is_scattered(trials, shift):
            yield Observation("label_leak.unmasked", trials.scored.loss, (shift.source,))
        return
    if not (protected := moved(moves, targets <= at)).any():
        return
    if (blamed := _blame(trials, shift.source, stand_in, int(where.sum()) / len(where))) is None:
        return
    cause, op = blamed
    numbers = ("position", at), ("share", share_moved(protected)), ("move", float(protected.max()))
    yield Observation(f"future_leak.{cause}", op, (shift.source,), numbers)


def _blame(trials: Trials, source: int, stand_in: torch.Tensor, share: float) -> tuple[str, int | None] | None:
    """The cause, and the operator that first carries a change back in time. None if that is intended."""
    if (start := trials.start_of_growth(source, stand_in, share)) is None:
        return "other", trials.scored.loss
    graph, (value, spread) = trials.graph, start
    kind, index = mixing_kind(trials, value), graph.values[value].producer or 0
    if kind == "intended" and base(graph.ops[index]) in _SUMMARIES:
        return None
    if (reshape := scramble_of_time(trials, value, spread, share)) is not None:
        return "reshape", reshape
    softmax = next((at for at in sorted(trials.ops) if at > index and base(graph.ops[at]) in SOFTMAXES), None)
    if kind == "attention" and softmax is not None:
        scores, weights = graph.ops[softmax].inputs[0], graph.ops[softmax].outputs[0]
        in_scores, in_weights = (int(spread[each].sum()) if each in spread else 0 for each in (scores, weights))
        # The mask did its work if only the changed rows of the scores moved.
        size = spread[value].numel()
        if trials.flow.numel(scores) == size and in_scores <= SLACK * share * size < in_weights:
            return "softmax", softmax
    if kind in ("attention", "recurrence", "selection"):
        return kind, index
    return "convolution" if "conv" in base(graph.ops[index]) else "other", index


def _is_scattered(trials: Trials, shift: Shift) -> bool:
    """Whether the loss counts positions here and there, as in masked language modelling, and not one run per row."""
    ignored = arguments(trials.graph.ops[trials.scored.loss or 0]).get("ignore_index")
    if not isinstance(ignored, int) or ignored >= 0:
        return False
    counted = trials.tensor(shift.labels).reshape(shift.shape).ne(ignored).movedim(shift.label_time, -1)
    return bool(counted.float().mean() < 0.5) and bool(counted.diff().sum(-1).max() > 2)
