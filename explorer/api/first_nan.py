"""Finds the first bad value in the step at which `until="nan"` ended, while that step's tensors are still there."""

from typing import NamedTuple

from msgspec.structs import replace

from explorer.analysis.findings import findings
from explorer.analysis.findings.nan_causes import lost_eps_in_update
from explorer.graph.findings import KINDS, Report, is_nan_stop
from explorer.graph.model import Finding, Graph, Value
from explorer.runtime.core.copies import DEFAULT_BUDGET
from explorer.runtime.recording.log import RecordingLog
from explorer.runtime.replay.live import LiveTrace
from explorer.runtime.replay.measuring import measure_by_replay

_DEVICE_ERRORS = ("OutOfMemoryError", "AcceleratorError")  # after these, a replay would fail as well


class _NonFiniteState(NamedTuple):
    """Names of the weights and buffers that are not finite."""

    before: list[str]  # they were not finite when the step began
    spoiled: list[str]  # they were finite when the step began, and not when it ended


def suspects_nan(log: RecordingLog) -> bool:
    """Whether `until` saw a NaN or an infinity, or the code raised, as many samplers and losses do on a NaN."""
    has_raised = log.options.until and log.loop.has_raised and log.error and log.error.type not in _DEVICE_ERRORS
    return log.loop.non_finite is not None or log.loop.has_bad_weights or bool(has_raised)


def step_of_first_nan(log: RecordingLog, name: str) -> LiveTrace:
    """The trace of the step in which the first NaN arose, with statistics from a replay.

    That is the step at which the run stopped, or the step before if the earlier step's update spoiled the weights.
    """
    before, log.loop.before = log.loop.before, None
    step, has_stopped = log.loop.count + 1, log.loop.non_finite is not None
    if log.loop.has_raised and not has_stopped:  # assume that a NaN caused the error; the replay will tell
        log.loop.non_finite = "output"
    live, refusal = _with_statistics(log, name)
    cause = None
    if before is not None and _non_finite_state(live.graph).before:
        before.loop = replace(log.loop, first=before.loop.first)
        earlier, earlier_refusal = _with_statistics(before, name)
        if _non_finite_state(earlier.graph).spoiled:
            live, refusal = earlier, earlier_refusal
        elif earlier_refusal:  # a large model's old weights are not kept, so the earlier step cannot be replayed
            cause = lost_eps_in_update(earlier.graph)
    graph = live.graph
    found = next((each for each in findings(graph) if each.kind == "non_finite" and each.severity != "info"), None)
    notes = [_with_advice(graph, each, cause) if is_nan_stop(each) else each for each in graph.findings]
    if found is None and has_stopped:
        reason = f" {refusal}" if refusal else ""
        message = (
            f"Step {step:,} is not finite, and a replay did not find where that began.{reason} "
            f"Run again from the same start with --step {step} --stop --stats."
        )
        notes.insert(0, KINDS["non_finite"].finding(Report(message)))
    elif found is None:
        notes = [each for each in notes if not is_nan_stop(each)]
    elif found.op is not None:
        culprit = graph.ops[found.op]
        live.keep(culprit.inputs + (() if culprit.forward_op is None else graph.ops[culprit.forward_op].inputs))
        live.keep(_inputs_to_keep(graph))
    live.graph = replace(graph, findings=tuple(notes))
    return live


def _with_statistics(log: RecordingLog, name: str) -> tuple[LiveTrace, str | None]:
    live = LiveTrace(log, name)
    live.graph, refusal = measure_by_replay(live)
    return live, refusal


def _with_advice(graph: Graph, stopped: Finding, cause: str | None) -> Finding:
    """Adds to the `stopped` finding what the user must do before training on."""
    state, phases = _non_finite_state(graph), {op.phase for op in graph.ops}
    if state.before or "optimizer" in phases:  # the model must be rebuilt, as the findings say already
        return replace(stopped, message=f"{stopped.message} {cause}") if cause else stopped
    advice = " Call `zero_grad()` before you train on." if "backward" in phases else ""
    if state.spoiled:
        others = f" and {len(state.spoiled) - 1} more" if len(state.spoiled) > 1 else ""
        advice = f" Its forward pass has spoiled `{state.spoiled[0]}`{others}, so rebuild or reload the model."
    return replace(stopped, message=stopped.message + advice)


def _inputs_to_keep(graph: Graph) -> list[int]:
    """The step's inputs that fit the budget for copies. The loop's variables may be gone when the user wants them."""
    inputs = [each.value for each in graph.captures if each.role == "input" and each.value is not None]
    return [value for value in inputs if (graph.values[value].nbytes or 0) <= DEFAULT_BUDGET // len(inputs)]


def _non_finite_state(graph: Graph) -> _NonFiniteState:
    first = _weights_built_in_step(graph)
    last: dict[int | None, Value] = {}  # like `first`, a version of each weight and buffer by its storage
    for value in graph.values:
        if value.producer is None and (value.stop_gradient is False or value.role == "buffer"):
            first.setdefault(value.storage, value)
        if value.storage in first and value.stats is not None:
            last[value.storage] = value
    state = _NonFiniteState([], [])
    for storage, value in last.items():
        if not _is_non_finite(first[storage]):
            if _is_non_finite(value):
                state.spoiled.append(str(first[storage].name))
        elif value.role != "buffer" or (value.stats and value.stats.nans):  # infinities in a buffer are a mask
            state.before.append(str(value.name))
    return state


def _weights_built_in_step(graph: Graph) -> dict[int | None, Value]:
    """By storage, the weights that this step has built, as they were when autograd first used them."""
    versions = ((state.name, graph.values[state.values[0]]) for state in graph.states if state.values)
    names = {value.storage: name for name, value in versions if value.producer is not None}
    used = (graph.values[at] for op in reversed(graph.ops) if op.node and op.phase == "forward" for at in op.inputs)
    return {value.storage: replace(value, name=names[value.storage]) for value in used if value.storage in names}


def _is_non_finite(value: Value) -> bool:
    return value.stats is not None and bool(value.stats.nans or value.stats.infs)
