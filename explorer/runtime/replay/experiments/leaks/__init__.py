"""Experiments on what a model's prediction depends on: other examples, later positions, padding, input and labels.

`passes` finds each run of a model, and `trials` replays one with some tensors changed. `batch`, `future`, `padding` and
`inputs` each choose a change that must not reach the prediction, and `mixers` names the operator that let it through.

These files share a few words:

- A *layer* is an operator that applies a matrix of weights to something that was computed from data.
- The *forms* of a tensor are the tensor itself and those that it is a view or a copy of.
- A *stand-in* is a changed tensor that a replay uses in place of a recorded one.
- An element *moves* if a stand-in changes it by more than rounding. A *spread* marks the moved elements of each tensor.
"""

from collections.abc import Iterator

import torch

from explorer.graph.errors import ExplorerError
from explorer.graph.model import Observation
from explorer.runtime.replay.experiments import experiment
from explorer.runtime.replay.experiments.leaks.batch import BatchHalves, batch_dimension, probe_batch
from explorer.runtime.replay.experiments.leaks.future import Shift, find_shift, probe_future
from explorer.runtime.replay.experiments.leaks.inputs import NO_DATA, probe_input, probe_labels, unused_input
from explorer.runtime.replay.experiments.leaks.padding import Padding, find_padding, probe_padding
from explorer.runtime.replay.experiments.leaks.passes import ForwardFlow
from explorer.runtime.replay.experiments.leaks.trials import Trials
from explorer.runtime.replay.live import LiveTrace

_MOST_PASSES = 4
_MOST_REPLAYS = 4  # times all the forward operators. Once that many are replayed, no further pass is begun
_NOT_FOUND = {
    "batch_leak": "No prediction has a row for each of several examples.",
    "future_leak": "No loss was found whose targets are later positions of an input.",
    "padding_leak": "No padding was found in the inputs.",
    "ignored_input": NO_DATA,
    "label_leak": "No loss was found that scores a prediction from data against labels.",
}


@experiment
def leaks(live: LiveTrace) -> Iterator[Observation]:
    """Each distinct forward pass gets a few replays, and more only to find where a leak begins."""
    flow, replayed_ops, count = ForwardFlow(live), 0, 0
    wanted = {"batch_leak", "ignored_input", "label_leak"}  # a kind that is wanted and never tried has not passed
    tried: set[str] = set()
    for scored in flow.passes():
        if count == _MOST_PASSES or replayed_ops > _MOST_REPLAYS * len(flow.forward):
            yield Observation("leaks", skipped=f"Only the first {count} of the forward passes could be afforded.")
            break
        trials = Trials(live, flow, scored)
        if any(map(flow.is_sequence, trials.inputs)):
            wanted |= {"future_leak", "padding_leak"}
        try:
            with torch.no_grad():
                found = list(_probe(trials, tried))
        except ExplorerError as refusal:
            found = [Observation("leaks", skipped=str(refusal))]
        yield from found
        replayed_ops, count = replayed_ops + trials.replayed_ops, count + 1
    if not count:
        yield Observation("leaks", skipped="No model was found that applies weights to an input.")
        return
    for kind in sorted(wanted - tried):
        yield Observation(kind, skipped=_NOT_FOUND[kind])


def _probe(trials: Trials, tried: set[str]) -> Iterator[Observation]:
    """Runs each probe that applies to one pass, and adds its kind to `tried`."""
    trials.refuse_gaps()
    if not trials.inputs:
        yield from unused_input(trials)
        return
    tried.add("ignored_input")
    shift, paddings = find_shift(trials), list(find_padding(trials))[:2]
    sequences: list[Shift | Padding] = [shift, *paddings] if shift and shift.is_certain else [*paddings]
    times = (_time_of_input(trials, each.source, each.time) for each in sequences)
    time = next((each for each in times if each is not None), None)
    halves = None
    if (dim := batch_dimension(trials, time)) is not None:
        tried.add("batch_leak")
        halves = BatchHalves(trials, dim)
        found = list(probe_batch(halves, time))
        yield from found
        # Examples that are mixed would set off the other probes too.
        if any(each.name not in ("batch_leak.layout", "batch_leak.positions") for each in found):
            tried.update(_NOT_FOUND)
            for kind in ("label_leak", "future_leak", "padding_leak") if shift or paddings else ("label_leak",):
                yield Observation(kind, skipped="The examples of the batch are mixed.")
            return
    if halves is None or not any(moves.any() for moves in halves.moves):
        yield from probe_input(trials, halves)
    if shift:
        tried.add("future_leak")
        yield from probe_future(trials, shift)
    for padding in paddings:
        tried.add("padding_leak")
        yield from probe_padding(trials, padding)
    if trials.scored.target is not None:
        tried.add("label_leak")
        yield from probe_labels(trials, trials.scored.target)


def _time_of_input(trials: Trials, source: int, time: int) -> int | None:
    """Which dimension of the main input is time, given that of `source`, which may be a transpose or a decoder's."""
    if time > 1:  # channels come before time, so the batch comes first
        return 1
    if source == trials.inputs[0]:
        return time
    main, sizes = trials.flow.shape(trials.inputs[0]), trials.flow.shape(source)
    if not trials.flow.is_sequence(source) or len(main) < 2:
        return None
    batch_dims = [dim for dim in (0, 1) if main[dim] == sizes[1 - time]]
    if len(batch_dims) == 2:  # the sizes are equal, so they would not show a transpose
        makers = (trials.flow.producer(value) for value in trials.flow.forms(source))
        return None if any(op and op.name.startswith(("aten.t", "aten.permute")) for op in makers) else time
    return 1 - batch_dims[0] if batch_dims else None
