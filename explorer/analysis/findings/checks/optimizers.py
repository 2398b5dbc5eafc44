"""`zero_learning_rate` and `rebuilt_optimizer`: an optimizer that steps, and is set up so that it does little good."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis.findings import wording
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.graph.findings import FindingKind, Report
from explorer.graph.model import Graph, Optimizer, Update

# A schedule may end at zero, but does not spend this share of the steps at a thousandth of its peak.
_VANISHED, _SHARE, _FEWEST_STEPS = 1.001e-3, 0.3, 4
# These schedulers only ever lower the rate, so a step at a millionth of the first rate is no warm-up or planned end.
_GEOMETRIC, _SPENT = ("StepLR", "MultiStepLR", "ExponentialLR"), 1.001e-6


@check(
    FindingKind(
        "zero_learning_rate",
        "warning",
        "An optimizer steps with a learning rate of zero, or nearly. The first step of a warm-up does not count.",
        topic="update",
        needs=("optimizer",),
        causes={
            "zero": "It is zero in every group, from the start.",
            "not_scheduled": "A schedule set it to zero, and it stays there.",
            "decayed": "It fell to a thousandth of its peak for 30% of the steps or more, or a decay took it to a "
            "millionth: the scheduler is stepped too often.",
            "overrun": "`CosineAnnealingLR` was stepped past `T_max`, so it fell to zero and rose again.",
        },
    )
)
def zero_learning_rate(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    for optimizer in graph.optimizers:
        rates = [update.rate for update in optimizer.updates if update.rate is not None]
        if not rates or len(rates) < len(optimizer.updates):
            continue
        report = _always_zero(graph, optimizer, rates) or _run_out(graph, optimizer, rates)
        if report and (applied := facts.gradient_log.applied_by(optimizer)):  # else the code only plots a schedule
            yield report._replace(op=applied[-1].op)


def _always_zero(graph: Graph, optimizer: Optimizer, rates: list[float]) -> Report | None:
    """A report if every step has a learning rate of 0, unless the only step is the first of a warm-up."""
    site, initial = optimizer.updates[-1].site, optimizer.initial_rate
    steps = f"`{optimizer.name}` stepped {wording.times(len(rates))}{wording.at_line(graph, site)}"
    lead = f"{steps} with a learning rate of 0, so no weight changes."
    if not any(rates) and initial == 0:
        return Report(f"{lead} Give it a positive `lr`.", optimizer.name, "zero", site=site)
    if not any(rates) and len(rates) > 1:
        advice = (
            "Give the schedule as many steps as training takes, and start it above zero"
            if optimizer.scheduler
            else "If it warms up from zero, call the scheduler's `step()` after each of the optimizer's"
        )
        return Report(f"{lead} {advice}.", optimizer.name, "not_scheduled", site=site)
    return None


def _run_out(graph: Graph, optimizer: Optimizer, rates: list[float]) -> Report | None:
    """A report if the schedule took the learning rate to nearly 0 too soon."""
    initial, peaks = optimizer.initial_rate, list(itertools.accumulate(rates, max))
    site = optimizer.updates[-1].site if optimizer.scheduler_site is None else optimizer.scheduler_site
    low = next((at for at, rate in enumerate(rates) if rate < peaks[at] / 100), None)
    if optimizer.scheduler == "CosineAnnealingLR" and low is not None and max(rates[low:]) > peaks[low] / 2:
        message = (
            f"The learning rate of `{optimizer.name}` fell from {peaks[low]:.3g} to nearly 0 within {low} steps and "
            f"rose again: `CosineAnnealingLR`{wording.at_line(graph, site)} is stepped past `T_max`. If that counts "
            "epochs, step it once per epoch. For cycles, use `CosineAnnealingWarmRestarts`."
        )
        return Report(message, optimizer.name, "overrun", site=site)
    vanished = sum(peak > 0 and rate <= _VANISHED * peak for rate, peak in zip(rates, peaks, strict=True))
    is_spent = optimizer.scheduler in _GEOMETRIC and rates[-1] <= _SPENT * (initial or 0)
    if not is_spent and vanished < max(_FEWEST_STEPS, _SHARE * len(rates)):
        return None
    share = f", and {vanished} of {len(rates)} steps ran at a thousandth of that or less" if vanished else ""
    schedule = f"`{optimizer.scheduler}`" if optimizer.scheduler else "Its schedule"
    message = (
        f"The learning rate of `{optimizer.name}` fell from {max(peaks[-1], initial or 0):.3g} to {min(rates):.3g}"
        f"{share}. {schedule}"
        f"{wording.at_line(graph, site)} runs out too soon. If it counts epochs, step it once per epoch and not after "
        "each batch; otherwise lengthen it."
    )
    return Report(message, optimizer.name, "decayed", site=site)


@check(
    FindingKind(
        "rebuilt_optimizer",
        "warning",
        "An optimizer with state is built anew for each step on the same weights, so it loses its momentum.",
        topic="update",
        needs=("optimizer", "two_updates"),
    )
)
def rebuilt_optimizer(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    alike: dict[tuple[str, int | None, tuple[str, ...]], list[Update]] = defaultdict(list)
    for each in graph.optimizers:
        # One step of LBFGS is a whole optimisation.
        if each.has_state and each.parameters and len(each.updates) == 1 and each.type != "LBFGS":
            alike[each.type, each.updates[0].site, each.parameters].append(each.updates[0])
    for (kind, site, names), updates in alike.items():
        state = next((state for state in facts.parameters if state.name in names and len(state.values) > 1), None)
        if len(updates) < 2 or state is None or _keeps_state(facts, *updates[-2:]):
            continue
        # Weights that are reset or rebuilt between the steps belong to separate trials.
        makers = [op for value in state.values if (op := graph.values[value].producer) is not None]
        between = [op for op in makers if updates[0].end <= op < updates[-1].end]
        if between and all(graph.ops[op].phase == "optimizer" for op in between):
            message = (
                f"{len(updates)} different `{kind}` optimizers each stepped once on the same weights"
                f"{wording.at_line(graph, site)}, so momentum starts from nothing at every step. Build the optimizer "
                "once, before the loop."
            )
            yield Report(message, kind, op=between[-1], site=site)


def _keeps_state(facts: GraphFacts, update: Update, following: Update) -> bool:
    """Whether the momentum of one step outlives the next step, as it does when optimizers take turns."""
    graph = facts.graph
    step = itertools.takewhile(lambda op: op.phase == "optimizer", reversed(graph.ops[: update.end]))
    written = {graph.values[value].storage for op in step for value in op.outputs}
    weights = (value for state in facts.parameters for value in (*state.values, state.gradient) if value is not None)
    own = written - {graph.values[value].storage for value in weights}
    return any((graph.storages[at].freed or following.end) >= following.end for at in own if at is not None)
