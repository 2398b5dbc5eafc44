"""What slows a step: waits for the device, loops of tiny operators, and warm-up. Only a timed trace reports them."""

import bisect
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from explorer.analysis.amounts import amount_text
from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import calls_around, tensors
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.lines import wall_parts
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.flow import step_of
from explorer.graph.model import Graph, Wait, WaitCause

_WAITS: dict[WaitCause, tuple[str, str]] = {
    "read": ("reads a tensor's value", "Keep the value a tensor, as with `torch.where`, and read it once afterwards."),
    "copy": ("copies a tensor to or from the host", "Keep the tensors on the device, and copy them once."),
    "shape": ("makes a tensor whose size depends on data", "Keep the shape fixed, as with `torch.where`."),
    "mask": ("indexes with a boolean mask", "`torch.where` and `masked_fill` do not wait."),
    "print": ("prints a tensor", "Print less often."),
    "synchronize": ("synchronizes", "Do so only where a clock is read."),
}
_LOOP = 3  # waits of one expression between two calls of a model
_MANY, _TINY = 50, 4096  # runs of one operator within a step, and the most elements in any of its tensors
_NOTICEABLE = 0.02  # seconds


class _SlowStart(NamedTuple):
    """A call or an operator that ran several times on the same shapes, and took much longer the first time."""

    name: str
    site: int | None
    first: float  # seconds
    later: float  # the median of the other runs

    @property
    def excess(self) -> float:
        return self.first - self.later


@check(
    FindingKind(
        "device_wait",
        "info",
        "With `--time`: a line makes the host [wait for the device](speed.md#waits), or would on a GPU.",
        topic="speed",
        causes={"in_forward": "It does so inside a module's forward.", "in_loop": "It does so in an inner loop."},
    )
)
def device_wait(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    if not (graph.timing and graph.waits):
        return
    by_line: dict[tuple[int | None, int | None, bool], list[Wait]] = defaultdict(list)
    for wait in graph.waits:
        innermost = wait.site if wait.op is None else graph.ops[wait.op].site  # it may be a library's line
        by_line[wait.site, innermost, _is_in_forward(graph, wait.call)].append(wait)
    # A pass of the outer loop begins with a model's call, or after a step.
    models = [call.start for call in facts.module_calls if not graph.calls[call.parent or 0].module]
    passes = sorted([*models, *(step.end for step in graph.steps)])
    has_device = any(value.device not in ("cpu", None) for value in graph.values)
    effect = "the host waits for the device" if has_device else "on a GPU the host would wait"
    for (site, innermost, is_in_forward), waits in by_line.items():
        per_pass = Counter((wait.expression, bisect.bisect_left(passes, wait.moment)) for wait in waits)
        if is_in_forward or max(per_pass.values()) >= _LOOP:
            first, (what, advice) = waits[0], _WAITS[waits[0].cause]
            module = graph.calls[first.call].module
            where = f"The forward of `{module}`" if is_in_forward else "An inner loop"
            message = f"{where} {what}{wording.at_line(graph, innermost)}, so {effect} {wording.times(len(waits))}."
            message += f" {advice}" if innermost == site else ""
            yield Report(message, module, "in_forward" if is_in_forward else "in_loop", first.op, module, site)


def _is_in_forward(graph: Graph, call: int) -> bool:
    around = calls_around(graph, call)
    return graph.calls[call].phase == "forward" and any(each.kind == "module" and not each.method for each in around)


@check(
    FindingKind(
        "tiny_ops",
        "info",
        f"With `--time`: a Python loop runs one small operator {_MANY} times or more within a step.",
        topic="speed",
    )
)
def tiny_ops(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    if graph.timing is None:
        return
    runs: dict[Hashable, list[int]] = defaultdict(list)
    has_updates = any(step.kind != "call" for step in graph.steps)
    for index, op in enumerate(graph.ops):
        if op.phase == "forward" and op.outputs and not op.view and op.user_site is not None:
            step = step_of(graph, index) if has_updates else None
            runs[op.site, op.expression, op.name, graph.calls[op.call].module, step].append(index)
    loops = [ops for ops in runs.values() if len(ops) >= _MANY and all(_size(graph, op) <= _TINY for op in ops)]
    end, reported = -1, set()
    for ops in loops:  # in order of their first operator, so one that begins before `end` is in the same loop
        if ops[0] > end and (site := graph.ops[ops[0]].user_site) not in reported:
            reported.add(site)
            message = (
                f"A Python loop runs {wording.operator(graph, ops[0])} {len(ops):,} times, on tensors of at most "
                f"{max(_size(graph, op) for op in ops):,} elements. Starting an operator then costs more than its "
                "work. Compute on the whole tensor at once, if the passes do not depend on each other."
            )
            yield report_at(graph, ops[0], message, graph.ops[ops[0]].name)
        end = max(end, ops[-1])


def _size(graph: Graph, op: int) -> float:
    """The most elements in any of an operator's tensors."""
    shapes = [graph.values[value].shape for value in (*graph.ops[op].inputs, *graph.ops[op].outputs)]
    return max(math.prod(dim if isinstance(dim, int) else math.inf for dim in shape or ()) for shape in shapes)


@check(
    FindingKind(
        "warm_up",
        "info",
        "With `--time`: work that is done only once takes most of the time.",
        topic="speed",
        causes={
            "first_call": "A first call is much slower than the same call later.",
            "setup": "Python imports modules, or Dynamo compiles.",
        },
    )
)
def warm_up(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    if graph.timing is None:
        return
    parts = wall_parts(graph)
    total, setup = sum(parts.values()), parts.get("importing", 0) + parts.get("compiling", 0)
    advice = "Run the code once before tracing it, or trace a later step with `--step`."
    slow, limit = list(_slow_starts(graph)), max(total / 2, _NOTICEABLE)
    if (excess := sum(each.excess for each in slow)) > limit:
        worst = max(slow, key=lambda each: each.excess)
        message = (
            f"Warm-up takes {excess / total:.0%} of the time: the first call of `{worst.name}` took "
            f"{amount_text(worst.first, 'seconds')}, and later ones {amount_text(worst.later, 'seconds')}. {advice}"
        )
        yield Report(message, worst.name, "first_call", site=worst.site)
    elif setup > limit:
        line = max(graph.timing.lines, key=lambda line: line.importing + line.compiling)
        is_importing = line.importing > line.compiling
        if graph.compilation and not is_importing:
            advice = "--compile compiles anew in each trace, so leave it out to see the time of the rest."
        what = "importing modules" if is_importing else "compiling"
        message = f"Warm-up takes {setup / total:.0%} of the time, which went into {what}. {advice}"
        yield Report(message, None, "setup", site=line.site)


def _slow_starts(graph: Graph) -> Iterator[_SlowStart]:
    runs: dict[tuple[str, int | None, Hashable], list[float]] = defaultdict(list)
    counts = Counter((call.name, call.module, call.site) for call in graph.calls if call.wall_seconds is not None)
    is_covered: list[bool] = []  # for each call, whether it is in a repeated call, so that no time counts twice
    for call in graph.calls:
        is_repeated = call.wall_seconds is not None and counts[call.name, call.module, call.site] > 1
        is_inside = call.parent is not None and is_covered[call.parent]
        is_covered.append(is_inside or is_repeated)
        if call.wall_seconds is not None and not is_inside:
            name = call.module if call.kind == "module" and call.module else call.name
            runs[name, call.site, _shapes(graph, call.inputs)].append(call.wall_seconds)
    for op in graph.ops:
        if op.seconds is not None and not is_covered[op.call]:
            runs[op.name, op.user_site, _shapes(graph, op.inputs)].append(op.seconds)
    for (name, site, _), (first, *rest) in runs.items():
        if rest and first > 3 * (later := statistics.median(rest)):
            yield _SlowStart(name, site, first, later)


def _shapes(graph: Graph, values: tuple[int | None, ...]) -> Hashable:
    return tuple(graph.values[value].shape for value in tensors(values))
