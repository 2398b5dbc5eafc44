"""Gradients that also hold the loss of another optimizer's model, as in a GAN. They are a `stale_gradient`."""

import itertools
from collections.abc import Iterator

from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import tensors
from explorer.analysis.findings.facts import GraphFacts
from explorer.analysis.findings.gradient_log import BackwardPass, Gradient
from explorer.graph.findings import Report
from explorer.graph.model import Optimizer


def foreign_losses(facts: GraphFacts) -> Iterator[Report]:
    """At most one report for each optimizer that applies the gradient of another model's loss."""
    if len(facts.graph.optimizers) < 2:
        return
    log = facts.gradient_log
    judged: set[object] = set()
    reported: set[str] = set()
    for gradient in log.gradients:
        applied = gradient.where("apply")
        optimizer = applied[0].optimizer if applied else None
        if optimizer is None or optimizer.name in reported:
            continue
        first_passes = {each.loss: each for each in reversed(log.passes_into(gradient, before=applied[0].op))}
        key = gradient.parameter, *first_passes
        if len(first_passes) < 2 or key in judged:
            continue
        judged.add(key)
        pairs = itertools.permutations(reversed(first_passes.values()), 2)
        if report := next(filter(None, (_report(facts, gradient, optimizer, *pair) for pair in pairs)), None):
            reported.add(optimizer.name)
            yield report


def _report(
    facts: GraphFacts, gradient: Gradient, optimizer: Optimizer, foreign: BackwardPass, own: BackwardPass
) -> Report | None:
    """A report if `foreign` is the loss of another model. A trunk that the losses of several heads train gets none."""
    graph, log, held = facts.graph, facts.gradient_log, set(optimizer.parameters)
    other = next((each for each in log.optimizers_of(foreign.reached.keys() - held) if each.updates), None)
    if other is None:
        return None
    theirs, order = set(other.parameters) - held, list(foreign.reached)
    # Backward reaches a discriminator before the generator, but a trunk after its heads.
    passes_through = theirs.isdisjoint(order[: order.index(gradient.parameter)])
    is_only_ours = not log.optimizers_of(own.reached.keys() - held)
    lead = (
        f"`{optimizer.name}` applies the gradients of its own loss{wording.at_line(graph, own.site)} together with "
        f"those that the loss for `{other.name}`{wording.at_line(graph, foreign.site)} left in "
        f"`{gradient.parameter}` and the like."
    )
    if any(foreign.call.start < update.end <= own.call.start for update in other.updates):
        if (passes_through and is_only_ours) or not theirs.isdisjoint(own.reached):
            message = f"{lead} Call `{optimizer.name}.zero_grad()` after `{other.name}.step()`, before its own loss."
            return Report(message, optimizer.name, "other_loss", own.call.start, site=own.site)
    elif passes_through and is_only_ours and _depends_on(facts, own, theirs):
        message = f"{lead} Pass the parameters of `{other.name}` to that `backward` as `inputs=`."
        return Report(message, optimizer.name, "both_losses", foreign.call.start, site=foreign.site)
    return None


def _depends_on(facts: GraphFacts, backward: BackwardPass, parameters: set[str]) -> bool:
    """Whether a loss was computed from these parameters. If it still gave them no gradient, the code cut it off."""
    ancestors = facts.flow.ancestors(tensors(backward.call.inputs))
    return any(not ancestors.isdisjoint(state.values) for state in facts.parameters if state.name in parameters)
