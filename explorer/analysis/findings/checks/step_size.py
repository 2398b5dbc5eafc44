"""Updates that are too large for the loss, or too small for the dtype."""

import math
from collections.abc import Iterator

from explorer.analysis.findings import wording
from explorer.analysis.findings.checks.scales import misscaled_input
from explorer.analysis.findings.dataflow import tensors
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.magnitudes import Magnitudes
from explorer.graph.arguments import arguments
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.model import Optimizer

_BLOW_UP = 10  # times the first loss; noise between batches can do that too, so the weights must have grown as well
_GROWTH, _SUDDEN_GROWTH = 2, 4  # of the weights' size: over the trace, and in a single step
_MOSTLY_LOST = 0.8
_HALF_STEP = {"bfloat16": 2.0**-9, "float16": 2.0**-12}  # a relative change below this always rounds away
_FLOAT16_NORMAL = 2.0**-14
_KEEP_FLOAT32 = "Keep the weights in float32, and use `torch.autocast` for the forward pass."


@check(
    FindingKind(
        "large_update",
        "warning",
        "The learning rate is far too high for the model and its data.",
        topic="values",
        needs=("backward", "optimizer", "check"),
        causes={
            "diverges": f"The weights double in size, the loss rises to {_BLOW_UP} times its first value, and it ends "
            "no better than it began.",
            "overwrites": f"The only step makes every weight matrix {_SUDDEN_GROWTH} times as large.",
        },
        explains=("data_scale", "dead_units", "saturated_units", "initial_loss", "gradient_scale"),
    )
)
def large_update(facts: GraphFacts) -> Iterator[Report]:
    graph, magnitudes = facts.graph, facts.shared(Magnitudes)
    for optimizer in graph.optimizers:
        growth = _growth(magnitudes, optimizer)
        if not growth or not (applied := facts.gradient_log.applied_by(optimizer)):
            continue
        name, factor = max(growth.items(), key=lambda each: each[1])
        losses = _losses(magnitudes, optimizer)
        if factor >= _GROWTH and _has_blown_up(losses):
            if not _rises_for_good(losses):
                continue
            cause, effect = "diverges", f"the loss rose from {losses[0]:.3g} to {max(losses):.3g}, and `{name}` grew"
        elif len(optimizer.updates) == 1 and len(growth) > 1 and min(growth.values()) >= _SUDDEN_GROWTH:
            cause, effect = "overwrites", f"one step replaced the weights with noise: `{name}` grew"
        else:
            continue
        update, data = optimizer.updates[0], misscaled_input(magnitudes)
        rate = "" if update.rate is None else f" of {update.rate:g}"
        advice = data.message if data and data.cause == "large" else "Divide it by 10 until the loss falls."
        message = (
            f"At the learning rate{rate} of `{optimizer.name}`{wording.at_line(graph, update.site)}, {effect} "
            f"{factor:.3g} times as large. {advice}"
        )
        yield Report(message, optimizer.name, cause, applied[0].op, site=update.site)


def _has_blown_up(losses: list[float]) -> bool:
    """Whether the loss rose far above its first value, and ends no better than it began."""
    return bool(losses) and losses[0] > 0 and max(losses) >= _BLOW_UP * losses[0] and losses[-1] >= 0.9 * losses[0]


def _rises_for_good(losses: list[float]) -> bool:
    """A loss that jumps about with each small batch also has values far below its first."""
    return min(losses) >= losses[0] / 2 and sorted(losses)[len(losses) // 2] >= 0.9 * losses[0]


def _growth(magnitudes: Magnitudes, optimizer: Optimizer) -> dict[str, float]:
    """How many times larger each matrix became. A matrix that starts near zero has to grow, and is left out."""
    held = set(optimizer.parameters)
    starts = {
        use.name: use.weight for use in magnitudes.first_uses if magnitudes.rms(use.weight) ** 2 * use.fan_in > 1e-3
    }
    found = {}
    for state in magnitudes.facts.parameters:
        if state.name in held and state.name in starts and state.gradient is not None:
            start = starts[state.name]
            versions = (value for value in state.values if magnitudes.graph.values[value].shape == state.shape)
            later = [magnitudes.rms(value) for value in versions if value > magnitudes.flow.origin(start)]
            if known := [size for size in later if size > 0]:
                found[state.name] = max(known) / magnitudes.rms(start)
    return found


def _losses(magnitudes: Magnitudes, optimizer: Optimizer) -> list[float]:
    """The finite values of the first loss whose gradient the optimizer applied."""
    graph, log = magnitudes.graph, magnitudes.facts.gradient_log
    passes = log.passes_into(log.applied_by(optimizer)[0].gradient)
    if not passes:
        return []
    roots = [root for each in log.passes if each.loss == passes[-1].loss for root in tensors(each.call.inputs[:1])]
    if passes[-1].is_scaled:  # a GradScaler's factor changes from step to step
        roots = [magnitudes.flow.input(graph.values[root].producer or 0) for root in roots]
    return [value for value in map(magnitudes.mean, roots) if not math.isnan(value)]


@check(
    FindingKind(
        "rounded_away",
        "warning",
        "A change is too small for its dtype.",
        topic="values",
        needs=("check",),
        causes={
            "update": f"The steps leave {_MOSTLY_LOST:.0%} of the weights that have a gradient as they were.",
            "average": "A moving average of half-precision weights has a decay too close to 1.",
            "gradient": "Half of a gradient underflows to zero in float16, and no `GradScaler` is used.",
        },
        observations=("unmoved_weights",),
        explains=("gradient_scale",),
    )
)
def rounded_away(facts: GraphFacts) -> Iterator[Report]:
    for reports in (_lost_gradients(facts), _lost_updates(facts), _lost_averages(facts)):
        if report := next(reports, None):
            yield report


def _lost_updates(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    for optimizer in graph.optimizers:
        held = set(optimizer.parameters)
        seen = [each for each in facts.observed("unmoved_weights") if graph.values[each.values[0]].name in held]
        total, moved = (sum(each.number(name) or 0 for each in seen) for name in ("total", "moved"))
        rate = max((update.rate or 0 for update in optimizer.updates), default=0)
        is_scheduled_down = rate == 0 or rate < (optimizer.initial_rate or 0) / 2  # as in a warm-up
        if total and moved <= (1 - _MOSTLY_LOST) * total and not is_scheduled_down:
            weight, site = graph.values[seen[0].values[0]], optimizer.updates[0].site
            message = (
                f"`{optimizer.name}` stepped {wording.times(len(optimizer.updates))}{wording.at_line(graph, site)}, "
                f"and {1 - moved / total:.0%} of the weights with a gradient did not change: at a learning rate of "
                f"{rate:g}, the update is below the precision of {weight.dtype}. "
                f"{_KEEP_FLOAT32 if weight.dtype in _HALF_STEP else 'Raise the learning rate.'}"
            )
            yield Report(message, optimizer.name, "update", seen[0].op, site=site)


def _lost_averages(facts: GraphFacts) -> Iterator[Report]:
    graph, flow = facts.graph, facts.flow
    for op in flow.first_per_expression(flow.named("lerp", "foreach_lerp", "mul", "foreach_mul")):
        record, given = graph.ops[op], arguments(graph.ops[op])
        number = given.get("weight", given.get("other", given.get("scalar")))
        if not isinstance(number, float) or record.node is not None or not flow.is_weight(record.inputs[0]):
            continue
        dtype = graph.values[record.outputs[0]].dtype or ""
        share = number if "lerp" in flow.name(op) else 1 - number
        if 0 < share < _HALF_STEP.get(dtype, 0):
            message = (
                f"{wording.as_written(graph, op)} changes {dtype} weights by a share of {share:.2g}, which rounds to "
                "nothing, so the average does not follow the model. Keep the averaged copy in float32."
            )
            yield report_at(graph, op, message, None, "average")


def _lost_gradients(facts: GraphFacts) -> Iterator[Report]:
    graph, flow, magnitudes = facts.graph, facts.flow, facts.shared(Magnitudes)
    if facts.scale_calls:
        return
    for op in (op for op in flow.in_phase("backward", "to_copy") if graph.ops[op].outputs):
        source, result = flow.input(op), flow.output(op)
        before, after = graph.values[source].stats, graph.values[result].stats
        if before and after and graph.values[result].dtype == "float16" and magnitudes.peak(source) < _FLOAT16_NORMAL:
            lost, nonzero = after.zeros - before.zeros, flow.numel(source) - before.zeros
            if lost >= nonzero / 2 > 0:
                at = op if (forward := graph.ops[op].forward_op) is None else forward
                message = (
                    f"The gradient of {wording.as_written(graph, at)} is at most {magnitudes.peak(source):.2g}, and "
                    f"{lost / nonzero:.0%} of it underflows to 0 in float16. Use `torch.amp.GradScaler`, or bfloat16."
                )
                yield report_at(graph, at, message, None, "gradient")
