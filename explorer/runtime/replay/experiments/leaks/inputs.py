"""Whether the prediction ignores the input, or is told the labels."""

from collections import Counter
from collections.abc import Container, Iterator

import torch

from explorer.graph.model import Observation
from explorer.runtime.replay import changes
from explorer.runtime.replay.experiments.leaks.batch import BatchHalves
from explorer.runtime.replay.experiments.leaks.future import moves_by_target
from explorer.runtime.replay.experiments.leaks.mixers import mixing_kind
from explorer.runtime.replay.experiments.leaks.passes import CLASS_LOSSES, base
from explorer.runtime.replay.experiments.leaks.trials import Trials, share_moved

_FEWEST_EXAMPLES = 8  # in fewer, a binary feature might equal the labels by chance
_CLEAR = 1e-3  # of the size of a tensor: a change that rounding cannot hide
_BLENDS = ("add", "sub", "lerp", "addcmul", "mul")
NO_DATA = "A prediction comes from no data, or only from what the traced code made. Make the data before the trace."
_MADE_LABELS = Observation(
    "label_leak",
    skipped="The targets go into the model, but the traced code made the data, so they may be noise or a condition "
    "rather than labels. Make the data before the trace.",
)


def unused_input(trials: Trials) -> Iterator[Observation]:
    """For a prediction that no data went into: whether it comes from a module that was given data."""
    flow, graph, target = trials.flow, trials.graph, trials.scored.target
    if target is None:
        return
    last_ops = {flow.model_of(index): index for index in sorted(trials.ops)}
    is_undecided = False
    for call, op in last_ops.items():
        given = () if call is None else graph.calls[call].inputs
        if not given or all(flow.origin(value) != "weight" for value in graph.ops[op].inputs):
            continue
        is_undecided = True
        data = [value for value in given if value is None or flow.origin(value) in ("data", "learned")]
        if data and flow.origin(target) == "data" and target not in data:
            if trials.values.isdisjoint(flow.random) and flow.origin(trials.scored.prediction) == "weight":
                yield Observation("ignored_input.unused", op, tuple(value for value in data[:1] if value is not None))
                return
            break
    if is_undecided:
        yield Observation("ignored_input", skipped=NO_DATA)


def probe_input(trials: Trials, halves: BatchHalves | None) -> Iterator[Observation]:
    """Changes all of the main input, both ways, and finds where the change is lost if the prediction stays."""
    graph, flow, source = trials.graph, trials.flow, trials.inputs[0]
    x = trials.tensor(source)
    for opposite in (False, True):
        stand_ins = {source: changes.other_values(x, opposite=opposite)}
        if _changes_prediction(trials, stand_ins):
            return
    spread = trials.spread(stand_ins, hold=False)
    ends = [  # the operators that are given a change and do not pass it on
        index
        for index in sorted(trials.ops)
        if not spread.keys().isdisjoint(graph.ops[index].inputs)
        and spread.keys().isdisjoint(graph.ops[index].outputs)
        and not trials.recipes[index].operator.factory
    ]
    for op in (graph.ops[index] for index in ends):
        factors = [value for value, name in zip(op.inputs, op.operands, strict=True) if name != "bias"]
        factors = factors[1:] if base(op) == "addmm" else factors
        weights = (value for value in factors if value not in spread and flow.origin(value) in ("weight", "learned"))
        starts_at_zero = any(not trials.tensor(value).any() for value in weights)
        # A codebook may well begin with one entry that is the nearest to everything.
        if starts_at_zero or base(op) in ("argmin", "argmax", "topk", "min", "max"):
            return
    if not ends or trials.scored.prediction in spread:
        return
    # A class token that attends along the batch meets only the other class tokens.
    meeting = min(halves.mixed(), key=lambda value: graph.values[value].producer or 0, default=None) if halves else None
    if meeting is not None and mixing_kind(trials, meeting) == "attention":
        yield Observation("ignored_input.attention", graph.values[meeting].producer, (source,))
    elif _is_cut_at(trials, ends[-1], stand_ins, spread) and not _reads_other_data(trials, {source, *spread}):
        yield Observation("ignored_input.lost", ends[-1], (source,))


def _is_cut_at(trials: Trials, index: int, stand_ins: dict[int, torch.Tensor], moved: Container[int]) -> bool:
    """Whether a clear change ends at this operator. A change may also fade, as behind a gate that starts at 1e-6."""
    op = trials.graph.ops[index]
    if base(op) in ("relu", *CLASS_LOSSES):  # `dead_units` judges a ReLU, and a loss drops ignored labels
        return False
    pairs = ((trials.tensor(value), trials.tensor(value, stand_ins)) for value in op.inputs if value in moved)
    return any((changes.distance(before, after) > _CLEAR * changes.magnitudes(before)).any() for before, after in pairs)


def _reads_other_data(trials: Trials, tried: set[int]) -> bool:
    """Whether other data moves the prediction, as later steps do in an RNN that has forgotten the first step."""
    flow, ops = trials.flow, (trials.graph.ops[index] for index in trials.ops)
    joins = (op for op in ops if any(flow.origin(value) == "learned" for value in op.outputs))
    joined = {value for op in joins for value in op.inputs if flow.origin(value) == "data" and flow.is_float(value)}
    dense = (value for value in joined if trials.graph.values[value].layout == "strided" and flow.numel(value))
    others = {*dense, *trials.inputs} - tried
    return bool(others) and _changes_prediction(
        trials, {value: changes.other_values(trials.tensor(value)) for value in others}
    )


def _changes_prediction(trials: Trials, stand_ins: dict[int, torch.Tensor]) -> bool:
    """Whether the prediction changes by more than its last digits, which is less than a leak must show."""
    before, after = trials.prediction, trials.predict(stand_ins, hold=False)
    return not (changes.distance(before, after) <= 4e-7 * changes.magnitudes(before)).all()


def probe_labels(trials: Trials, target: int) -> Iterator[Observation]:
    """Whether the model is given the labels, as a tensor, as a column of its input or as the last step of a window."""
    flow, main = trials.flow, trials.inputs[0]
    forms, count = list(flow.forms(target)), flow.numel(target)
    fed = [value for value in forms if value in trials.values]
    has_one_per_example = count > 1 and count in flow.shape(main)[:1]
    if fed and has_one_per_example:
        yield from _given_labels(trials, target, fed[-1])
    elif fed and not _reconstructs(trials, target):
        yield Observation("label_leak", skipped="The targets go into the model, and are not one label per example.")
    elif has_one_per_example and flow.origin(target) == "data":
        yield from _label_in_window(trials, target) if flow.is_sequence(main) else _label_column(trials, target)


def _reconstructs(trials: Trials, target: int) -> bool:
    """Whether the targets are the main input itself, as for an autoencoder."""
    return not set(trials.flow.forms(target)).isdisjoint(trials.flow.forms(trials.inputs[0]))


def _given_labels(trials: Trials, target: int, fed: int) -> Iterator[Observation]:
    """Gives each example another label in `fed`, the form of the targets that the prediction is computed from."""
    flow, graph = trials.flow, trials.graph
    others = [value for value in trials.upstream - flow.ancestors([target]) if flow.origin(value) == "data"]
    features = [value for value in others if graph.values[value].producer is None or value in flow.random]
    if not features:  # an autoencoder has no other input, but the labels may also have been computed from the features
        if graph.values[fed].producer is not None and not _reconstructs(trials, target):
            yield _MADE_LABELS
        return
    labels = trials.tensor(fed)
    stand_ins = {fed: changes.changed_at(labels, torch.tensor(True), labels.flatten().roll(1).reshape(labels.shape))}
    if stand_ins[fed].equal(labels):
        yield Observation("label_leak", skipped="The labels go into the model, and are all the same in this batch.")
        return
    moves = moves_by_target(trials, trials.moves(stand_ins, hold=False))
    if moves is None or not moves.any():
        return
    spread, from_features = trials.spread(stand_ins, hold=False), changes.downstream(trials, features)
    moved = (index for index in sorted(trials.ops) if not spread.keys().isdisjoint(graph.ops[index].outputs))
    join = next((index for index in moved if from_features.intersection(graph.ops[index].inputs)), trials.layers[0])
    # After the last layer the labels may only choose the rows to score, or make the task harder, as in ArcFace.
    if join > trials.layers[-1] and not (trials.moves(stand_ins).any() and _helps(trials, target, stand_ins)):
        return
    is_noise = flow.is_float(target) and join < trials.layers[0] and base(graph.ops[join]) in _BLENDS  # of a denoiser
    if is_noise or _is_conditional_generator(trials, join):
        return
    # Made by the traced code, the targets may be noise to predict, or a class that is drawn for a generator.
    is_drawn = target in flow.random or flow.random.issuperset(features)
    is_one_model = len({flow.model_of(index) for index in trials.layers}) == 1
    if flow.origin(target) != "data" or (is_drawn and (flow.is_float(target) or not is_one_model)):
        yield _MADE_LABELS
    else:
        yield Observation("label_leak.given", join, (fed,), (("share", share_moved(moves)),))


def _is_conditional_generator(trials: Trials, join: int) -> bool:
    """Whether the labels go into a generator that another model judges, or into an encoder whose code is sampled."""
    graph, flow = trials.graph, trials.flow
    later = [index for index in trials.layers if index >= join]
    layer_counts = Counter(flow.model_of(index) for index in later)
    # A module with one layer is not counted, since a model that is written as a function calls its layers one by one.
    has_two_models = sum(count > 1 for count in layer_counts.values()) > 1
    draws = (index for index in trials.ops if base(graph.ops[index]).startswith(("randn", "normal")))
    return has_two_models or (bool(later) and any(index > later[0] for index in draws))


def _helps(trials: Trials, labels: int, wrong: dict[int, torch.Tensor]) -> bool:
    """Whether the prediction is better when the model is given the right labels than with `wrong` ones."""
    target = trials.tensor(labels)
    pair = trials.prediction.float(), trials.predict(wrong, hold=False).float()
    if base(trials.graph.ops[trials.scored.loss or 0]) in CLASS_LOSSES:
        errors = [torch.nn.functional.cross_entropy(each, target.clamp(0, each.shape[1] - 1)) for each in pair]
    else:
        errors = [(each - target).square().mean() for each in pair]
    return bool(errors[0] < errors[1])


def _label_column(trials: Trials, target: int) -> Iterator[Observation]:
    """A column of a table of features that holds the labels."""
    flow, source = trials.flow, trials.inputs[0]
    if len(flow.shape(source)) != 2 or not flow.is_float(source) or flow.numel(target) < _FEWEST_EXAMPLES:
        return
    x = trials.tensor(source)
    y = trials.tensor(target).reshape(-1, 1).to(x)
    columns = (x == y).all(0).nonzero().flatten().tolist()
    # A table keeps its targets last. Any other column of the input itself was picked on purpose.
    is_own = source in flow.forms(target, sliced=True)
    if not columns or x.shape[1] < 2 or (y == y[0]).all() or (is_own and columns[-1] != x.shape[1] - 1):
        return
    where = torch.arange(x.shape[1], device="cpu") == columns[-1]
    moves = moves_by_target(trials, trials.moves({source: changes.changed_at(x, where)}, hold=False))
    if moves is not None and moves.any():
        numbers = ("column", columns[-1]), ("share", share_moved(moves))
        yield Observation("label_leak.column", trials.layers[0], (source,), numbers)


def _label_in_window(trials: Trials, target: int) -> Iterator[Observation]:
    """A window that ends with the value that is to follow it. Only windows that overlap are surely a forecast's."""
    source = trials.inputs[0]
    x, y = trials.tensor(source), trials.tensor(target).reshape(-1, 1)
    is_varied = y.is_floating_point() and len(y.unique()) >= _FEWEST_EXAMPLES
    if not is_varied or x.dim() != 3 or x.shape[1] < 2 or x.dtype != y.dtype:
        return
    equal = (x == y.to(x.device)[:, None]).all(0)
    if not equal[-1].any() or equal[:-1].any():  # a feature that is constant over time is no step
        return
    series = x[:, :, int(equal[-1].nonzero()[0])]
    pairs = series.unfold(1, 2, 1).flatten(0, 1)
    if len(pairs.unique(dim=0)) > 0.9 * len(pairs) or len(series.unique()) < series.shape[1]:
        return
    where = changes.along(torch.arange(x.shape[1], device="cpu") == x.shape[1] - 1, 1, x.dim())
    if trials.moves({source: changes.changed_at(x, where)}, hold=False).any():
        yield Observation("label_leak.window", trials.layers[0], (source,))
