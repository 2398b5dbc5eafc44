"""`lost_batches` and `discarded_update`: a line of the training loop stands at the wrong level of indentation."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import calls_around
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.model import Graph, Op

_ONLY_LOOKS = ("aten._local_scalar_dense.", "aten.detach.")
_OVERWRITES = ("aten.copy_.", "aten.uniform_.", "aten.normal_.", "aten.fill_.", "aten.zero_.")


@check(
    FindingKind(
        "lost_batches",
        "warning",
        "A loop computes a loss for each batch, and `backward()` runs only on the last.",
        topic="update",
        needs=("backward", "optimizer"),
    )
)
def lost_batches(facts: GraphFacts) -> Iterator[Report]:
    graph, flow = facts.graph, facts.flow
    candidates = list(filter(flow.requires_grad, facts.scalars))
    if len(candidates) < 3 or facts.losses.issuperset(candidates):
        return
    passes = {root: each for each in facts.gradient_log.passes for root in each.call.inputs if each.reached}
    by_place: dict[object, list[int]] = defaultdict(list)
    for value in candidates:
        by_place[_place_in_code(graph, graph.values[value].producer or 0)].append(value)
    for losses in by_place.values():
        used = [at for at, loss in enumerate(losses) if loss in passes]
        if not _are_batches_lost(facts, losses, used):
            continue
        backward, op = passes[losses[used[0]]], graph.values[losses[0]].producer or 0
        message = (
            f"The loss{wording.at_op(graph, op)} was computed {len(losses)} times, and "
            f"`backward()`{wording.at_line(graph, backward.site)} ran {wording.times(len(used))}, so the other batches "
            "teach nothing. Call `backward()` on each batch's loss, inside the loop."
        )
        yield Report(message, op=op, site=backward.site)


def _are_batches_lost(facts: GraphFacts, losses: list[int], used: list[int]) -> bool:
    """Whether the `losses` of one expression are for training, although backward ran only on the positions `used`."""
    graph, flow = facts.graph, facts.flow
    # Validation may run the same lines, but does not come before each single step.
    gaps = {after - before for before, after in itertools.pairwise([-1, *used])}
    if not used or len(losses) < 3 or 1 in gaps:
        return False
    lost = set(losses) - {losses[at] for at in used}
    if any(not lost.isdisjoint(op.inputs) and not op.name.startswith(_ONLY_LOOKS) for op in graph.ops):
        return False
    # A recurrent model's last loss depends on the earlier passes too.
    shared = flow.ancestors([losses[used[0]]]) & flow.ancestors([losses[used[0] - 1]])
    if any(graph.values[value].role == "activation" and flow.requires_grad(value) for value in shared):
        return False
    # Full-batch training may validate before each step after all.
    modes = {call.training for call in graph.calls if call.phase == "forward"}
    return not ({True, False} <= modes and gaps == {2})


def _place_in_code(graph: Graph, op: int) -> tuple[object, ...]:
    """A key made of an operator's expression and the lines through which it was reached."""
    record = graph.ops[op]
    return record.name, record.expression, *(call.site for call in calls_around(graph, record.call))


@check(
    FindingKind(
        "discarded_update",
        "warning",
        "After each step the new weights are dropped or overwritten unread, as when the model is built in the loop.",
        topic="update",
        needs=("optimizer", "three_updates"),
    )
)
def discarded_update(facts: GraphFacts) -> Iterator[Report]:
    graph, updates = facts.graph, facts.updates
    settings = {(optimizer.type, update.rate) for optimizer in graph.optimizers for update in optimizer.updates}
    if len(settings) == len(updates):  # each tries another optimizer or learning rate
        return
    overwriter = None
    starts = [0, *(update.end for update in updates)]
    for start, update, following in zip(starts, updates, updates[1:], strict=False):
        written = (
            graph.values[at] for op in graph.ops[start : update.end] if op.phase == "optimizer" for at in op.writes
        )
        weights = {value.storage for value in written if value.role == "parameter"}  # until they are overwritten
        if not weights:
            return
        for index in range(update.end, following.end):
            op = graph.ops[index]
            touched = weights & {graph.values[at].storage for at in op.inputs}
            if touched and not _overwrites(graph, op, touched) and not (op.view and _leads_to_write(graph, index)):
                return
            if touched and not op.view:
                weights, overwriter = weights - touched, index
        # The weights that were not overwritten must have been freed before the next step.
        if any(at is None or (graph.storages[at].freed or len(graph.ops)) >= following.end for at in weights):
            return
    lead = f"The weights that each of {len(updates) - 1} steps{wording.at_line(graph, updates[0].site)} made are"
    if overwriter is None:
        message = f"{lead} dropped unused, so each step starts afresh. Build the model once, before the loop."
        yield Report(message, op=updates[0].end - 1, site=updates[0].site)
    else:
        line = wording.at_op(graph, overwriter)
        message = f"{lead} overwritten{line} before any use. Load or initialise them once, before the loop."
        yield report_at(graph, overwriter, message, None)


def _overwrites(graph: Graph, op: Op, storages: set[int | None]) -> bool:
    return op.name.startswith(_OVERWRITES) and storages == {graph.values[at].storage for at in op.writes}


def _leads_to_write(graph: Graph, view: int) -> bool:
    """Whether the next operator writes to a view, as in `weight.data.normal_()`."""
    return any(set(graph.ops[view].outputs) & set(op.writes) for op in graph.ops[view + 1 : view + 2])
