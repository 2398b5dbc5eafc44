"""What a trace says about the steps that it was asked for: how the run ended, and what is missing."""

import statistics
from collections.abc import Iterator

from explorer.graph.findings import Report
from explorer.graph.model import Graph, NonFinite, StepKind
from explorer.runtime.recording.log import LoopLog, RecordingLog

_COUNTED: dict[StepKind, str] = {
    "optimizer": "optimizers stepped {}",
    "manual": "the weights were updated by hand {}",
    "call": "nothing updated any weights, and the model was called {}",
}
_BLOW_UP = 1e4  # times the gradient norm that was usual
_NOT_FINITE: dict[NonFinite, str] = {
    "loss": "whose loss is not finite",
    "gradients": "whose gradients are not finite",
    "output": "in which the model returned a NaN",
}


def _steps(numbers: range) -> str:
    return f"step {numbers[0]:,}" if len(numbers) == 1 else f"steps {numbers[0]:,} to {numbers[-1]:,}"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def missing_steps(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    """The wanted steps that never came."""
    wanted, loop = log.options.step, log.loop
    if wanted is None or loop.count >= wanted[-1] or log.error is not None:
        return
    held = "what followed the last one" if loop.count else "all that ran"
    if loop.count in wanted:
        held = _steps(range(wanted.start, loop.count + 1))
    missing = _steps(range(max(wanted.start, loop.count + 1), wanted.stop)).capitalize()
    counted = _COUNTED[loop.kind].format(_count(loop.count, "time"))
    if loop.kind == "call" and log.compiled is not None and log.compiled.graph_count:
        counted += " from uncompiled code (with --compile, calls inside compiled code cannot be counted)"
    yield Report(f"{missing} never came: {counted}. The trace holds {held if graph.ops else 'nothing'}.")


def partial_iteration(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    """That the wanted steps leave out those of other optimizers in the same iteration."""
    wanted, turns = log.options.step, log.loop.optimizers
    if wanted is None or wanted.start not in turns:
        return
    covers = f"{_steps(wanted).capitalize()} cover{'s' * (len(wanted) == 1)} only part of an iteration"
    # An iteration begins whenever the turn comes back to the optimizer that stepped first.
    starts = [number for number, key in turns.items() if key == turns[1] != turns.get(number - 1, number > 1 and key)]
    if len(starts) > 1 and starts[0] <= wanted.start:
        first, period = max(start for start in starts if start <= wanted.start), starts[-1] - starts[-2]
        end = next((start for start in starts if start >= wanted.stop), None)
        end = end or (starts[-1] + period if starts[-1] + period >= wanted.stop else None)
        if end is not None and (first, end) != (wanted.start, wanted.stop):
            count = len({turns[number] for number in range(starts[-2], starts[-1]) if number in turns})
            yield Report(
                f"{covers}, in which {count} optimizers each take a step. For all of it, use --step {first}-{end - 1}."
            )
    elif len(set(turns.values())) == len(turns) and (len(turns) > len(wanted) or _awaits_another(log, graph)):
        end = max(len(turns), 2)
        yield Report(f"{covers}, since each optimizer's step counts. For all of it, try --step 1-{end}.")


def _awaits_another(log: RecordingLog, graph: Graph) -> bool:
    """Whether the code was stopped before an optimizer had its turn that holds weights which were used."""
    is_first = log.loop.was_stopped and log.loop.count == 1
    return is_first and any(state.in_other_optimizer and state.values for state in graph.states)


def unchecked_recompiles(log: RecordingLog) -> Iterator[Report]:
    """That Dynamo was not watched outside the wanted steps. Without an optimizer it is watched throughout."""
    wanted, loop = log.options.step, log.loop
    if wanted is None or log.compiled is None or not log.compiled.graph_count:
        return
    has_other_steps = wanted.start > 1 or loop.count > wanted[-1]
    if loop.was_stopped or (loop.kind == "optimizer" and has_other_steps):
        yield Report(
            f"Recompilations were looked for only within {_steps(wanted)}, so a guard that fails between other steps "
            "does not show. To see those, record more steps, as with --step 1-10."
        )


def ending(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    """How a run with `stop` or `until` ended."""
    loop = log.loop
    if loop.was_stopped:
        what = " A step is one call of the model here." * (loop.kind == "call")
        yield Report(
            f"Stopped after step {loop.count:,}, as --stop asked. The rest of the code did not run.{what}", cause="step"
        )
    elif loop.non_finite is not None:
        yield Report(_at_nan(loop, loop.non_finite) + _divergence(loop) + _skipped(loop), cause="nan")
    elif loop.was_interrupted:
        message = f"Interrupted after {_count(loop.count, 'step')} without a NaN. This is step {loop.first:,}."
        yield Report(message + _skipped(loop), cause="interrupt")
    elif log.options.until and log.error is None:
        steps = _count(loop.count, "step")
        if loop.has_bad_weights:
            message = f"The loss and the gradients were finite in {steps}, but this last one left a weight that is not."
        elif loop.has_measured:
            message = f"No NaN came: the loss and the gradients were finite in {steps}. This is the last one."
        elif loop.count:
            message = f"No NaN came in the model's output in {steps}. No backward pass ran, so no loss was watched."
        else:
            message = "--until nan had nothing to watch, since no backward pass ran. Use --stats to check each tensor."
        yield Report(message + _skipped(loop), cause="end")


def _at_nan(loop: LoopLog, found: NonFinite) -> str:
    message = f"Stopped at step {loop.count + 1:,}, {_NOT_FINITE[found]}"
    if loop.has_raised:
        message = f"Step {loop.count + 1:,} raised, and holds values that are not finite"
    if loop.first <= loop.count:
        return f"{message}. This is step {loop.first:,}, which spoiled the weights: rebuild or reload the model."
    return f"{message}." if found == "output" or loop.has_raised else f"{message}, before that step's update."


def _divergence(loop: LoopLog) -> str:
    """That the gradients had blown up, compared with both their first and their usual size."""
    own = [each for each in loop.history if each.optimizer == loop.history[-1].optimizer and each.gradient_norm]
    norms = [each.gradient_norm or 0 for each in own]
    if not norms or norms[-1] < _BLOW_UP * max(norms[0], statistics.median_low(norms)):
        return ""
    return (
        f" The gradient norm had grown from {norms[0]:.3g} at step {own[0].step:,} to {norms[-1]:.3g} at step "
        f"{own[-1].step:,}, so training had diverged: try a lower learning rate, or clip the gradients."
    )


def _skipped(loop: LoopLog) -> str:
    return f" GradScaler skipped {_count(loop.skipped, 'step')} besides, which do not count." * bool(loop.skipped)
