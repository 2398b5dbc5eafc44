"""`misplaced_clipping` and `scaled_gradient`: what must happen between backward and the step, and in which order."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from explorer.analysis.findings import wording
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.gradient_log import Gradient, GradientLog
from explorer.graph.arguments import arguments
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.flow import user_site
from explorer.graph.model import Op

_NO_LIMIT = 1e6  # from here on, the call only measures the norm
_SCALED_LIMIT = 100  # from here on, the limit may have been multiplied by the loss scale
_MOVE = "Clip between `backward()` and `step()`."
_WHY = {
    "before_backward": f"before `backward()` has made any, so nothing is clipped. {_MOVE}",
    "after_step": f"after the optimizer has applied them, so the update is not clipped. {_MOVE}",
    "no_parameters": "but none of the tensors given has one, so nothing is clipped. Pass a fresh `parameters()` of "
    "the model that is trained: a generator can be read only once.",
}


@dataclass
class _Clip:
    """One call that clips."""

    op: int
    limit: float | None = None
    gradients: set[Gradient] = field(default_factory=set)  # without those that held only the zeros of `zero_grad`
    is_opaque: bool = False  # it wrote gradients that were assigned by hand, whose history is not known


def _clips(facts: GraphFacts) -> list[_Clip]:
    """The calls of torch's clipping functions, and those that clamp a gradient in place."""
    graph = facts.graph
    calls = {index for index, call in enumerate(graph.calls) if call.clips}
    if not calls and not facts.flow.named("clamp", "clamp_min", "clamp_max", "clip"):
        return []
    gradients = facts.gradient_log.gradients
    events = [(event.op, each) for each in gradients for event in each.events if event.kind == "clip"]
    calls |= {graph.ops[op].call for op, _ in events}
    clips: dict[int, _Clip] = {}  # by call
    known_gradients = Counter(op for op, _ in events)
    for index, op in enumerate(graph.ops):
        if op.call in calls:
            clip = clips.get(op.call) or clips.setdefault(op.call, _Clip(index))
            clip.is_opaque |= len(op.writes) > known_gradients[index]
            if clip.limit is None:
                clip.limit = _limit(op)
    for at, gradient in events:
        if not gradient.is_empty(at):
            clips[graph.ops[at].call].gradients.add(gradient)
    return [clip for clip in clips.values() if (clip.limit or 0) < _NO_LIMIT]


def _limit(op: Op) -> float | None:
    """The limit, if this operator of a clipping call has it: as a factor for a norm, or as a bound for the values."""
    if op.name.startswith("aten._foreach_norm"):
        return None
    given = arguments(op)
    limit = given.get("other") if op.name.startswith("aten.mul.") else given.get("max", given.get("scalar"))
    return abs(limit) if isinstance(limit, int | float) else None


@check(
    FindingKind(
        "misplaced_clipping",
        "warning",
        "Gradients are clipped where it has no effect on any step.",
        topic="update",
        needs=("backward",),
        causes={
            "before_backward": "There are no gradients yet.",
            "after_step": "The optimizer has already applied them.",
            "no_parameters": "The tensors given have no gradients, as when a generator is used up.",
        },
    )
)
def misplaced_clipping(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    clips = facts.shared(_clips)
    by_line: dict[int | None, list[_Clip]] = defaultdict(list)
    for clip in clips:
        by_line[user_site(graph, clip.op)].append(clip)
    for site, runs in by_line.items():
        if any(map(_has_effect, runs)):
            continue
        # An empty call is harmless beside one that works: it may be for a part that this step did not use.
        is_alone = not any(map(_has_effect, clips))
        causes = [cause for clip in runs if (clip.gradients or is_alone) and (cause := _cause(facts, clip))]
        if causes:
            cause = "after_step" if "after_step" in causes else causes[0]
            message = f"Gradients are clipped{wording.at_line(graph, site)} {_WHY[cause]}"
            yield report_at(graph, runs[0].op, message, None, cause)


def _has_effect(clip: _Clip) -> bool:
    """Whether some gradient was still to be applied, or had also been clipped in time."""
    return clip.is_opaque or any(
        not (applied := gradient.where("apply", before=clip.op)) or gradient.where("clip", before=applied[0].op)
        for gradient in clip.gradients
    )


def _cause(facts: GraphFacts, clip: _Clip) -> str | None:
    """Why a call clipped nothing that was applied later. None if no step follows that it could have been for."""
    passes, updates = facts.gradient_log.passes, facts.updates
    if clip.gradients:
        return "after_step"
    begun = bisect.bisect_left(passes, clip.op, key=lambda each: each.call.start)
    ended = bisect.bisect_right(updates, clip.op, key=lambda each: each.end)
    is_after_backward = begun and (not ended or passes[begun - 1].call.start >= updates[ended - 1].end)
    if is_after_backward:
        return "no_parameters" if ended < len(updates) else None
    return "before_backward" if begun < len(passes) else "after_step"


@check(
    FindingKind(
        "scaled_gradient",
        "warning",
        "Gradients are used while a `GradScaler`'s factor is still in them.",
        topic="update",
        needs=("backward",),
        causes={
            "clipped": "They are clipped before `unscale_`.",
            "applied": "`optimizer.step()` is called in place of `scaler.step(optimizer)`.",
        },
    )
)
def scaled_gradient(facts: GraphFacts) -> Iterator[Report]:
    if not facts.scale_calls:
        return
    graph, log = facts.graph, facts.gradient_log
    for clip in facts.shared(_clips):
        if (clip.limit or math.inf) < _SCALED_LIMIT and any(_is_scaled(log, each, clip.op) for each in clip.gradients):
            message = (
                f"Gradients are clipped to {clip.limit:g}{wording.at_op(graph, clip.op)} while "
                "they are still scaled up, so unscaling then shrinks them to almost nothing. Call "
                "`scaler.unscale_(optimizer)` before clipping."
            )
            yield report_at(graph, clip.op, message, None, "clipped")
            break
    applied = (event for each in log.gradients for event in each.where("apply") if _is_scaled(log, each, event.op))
    if (event := next(applied, None)) and event.optimizer and event.update:
        name, site = event.optimizer.name, event.update.site
        message = (
            f"`{name}` steps{wording.at_line(graph, site)} on gradients that are still scaled up. Call "
            f"`scaler.step({name})` in its place, and then `scaler.update()`."
        )
        yield Report(message, name, "applied", event.op, site=site)


def _is_scaled(log: GradientLog, gradient: Gradient, op: int) -> bool:
    """Whether a gradient still holds a GradScaler's factor at an operator. A write by the user may remove it."""
    changes = gradient.where("add", "unscale", "write", before=op)
    return bool(changes) and changes[-1].kind == "add" and log.passes_into(gradient, before=op)[-1].is_scaled
