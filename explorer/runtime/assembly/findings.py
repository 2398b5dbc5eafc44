"""The checks that need the recorder's log. Their findings are saved with the graph."""

import math
from collections.abc import Iterator

from explorer.graph.findings import CheckRegistry, FindingKind, Report, report_at
from explorer.graph.flow import expression_of
from explorer.graph.model import Gap, GapCause, Graph
from explorer.runtime.assembly import endings
from explorer.runtime.assembly.discarded import discarded_results
from explorer.runtime.assembly.history import earlier_graphs
from explorer.runtime.core.paths import Path, root_of, text_of
from explorer.runtime.core.sizes import MIB
from explorer.runtime.recording.log import RecordingLog
from explorer.runtime.recording.records import FrameRecord, OwnerRecord, enclosing_frames, module_around

_GAPS: dict[GapCause, str] = {
    "thread": "was made on another thread or process, which is not recorded",
    "numpy": "came back from NumPy, whose work is not recorded",
    "python": "was rebuilt from a Python list, so what it came from is not recorded",
    "kernel": "was written by something that bypasses torch's dispatcher",
}
_CHECKS = CheckRegistry[RecordingLog, Graph]()
_check, recording_findings = _CHECKS.register, _CHECKS.run


@_check(FindingKind("truncated", "warning", "Recording stopped at `--max-ops`, and the code ran on."))
def truncated(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    if log.is_truncated:
        yield Report(
            f"Recording stopped after {log.options.max_ops:,} operators, and the code ran on. "
            "Raise --max-ops, or record one iteration with --step."
        )


@_check(FindingKind("step_not_reached", "warning", "The code ended before a step that `--step` asked for."))
def step_not_reached(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    return endings.missing_steps(log, graph)


@_check(FindingKind("partial_step", "info", "Optimizers take turns, and `--step` covers only part of an iteration."))
def partial_step(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    return endings.partial_iteration(log, graph)


@_check(
    FindingKind(
        "stopped",
        "info",
        "How a run with `--stop` or `--until nan` ended.",
        causes={
            "step": "It was stopped after the recorded steps.",
            "nan": "It was stopped at a step that was not finite.",
            "interrupt": "It was interrupted, and the latest step is shown.",
            "end": "It came to its end, and the last step is shown.",
        },
    )
)
def stopped(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    return endings.ending(log, graph)


@_check(
    FindingKind(
        "non_finite_loss",
        "warning",
        "The code itself read a loss that is NaN or infinite, in a trace without statistics.",
        topic="failure",
    )
)
def non_finite_loss(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    if log.options.stats or log.options.until:  # then `non_finite` names the operator that made it
        return
    losses = {
        graph.values[root].storage
        for call in graph.calls
        if call.action == "backward"
        for root in call.inputs
        if root is not None
    }
    for op, record in enumerate(log.ops if losses else ()):
        read = record.details.read
        if type(read) is float and not math.isfinite(read) and graph.values[record.inputs[0]].storage in losses:
            message = (
                f"The loss was {read} when the code read it. To see where that began, press Find the first NaN or inf "
                "in the viewer's Findings tab, or trace with `--check`."
            )
            yield report_at(graph, op, message, graph.values[record.inputs[0]].name)
            return


@_check(FindingKind("compiled", "info", "Code under `torch.compile` ran eagerly while it was traced."))
def compiled(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    if log.ran_compiled_code and log.compiled is None:
        yield Report(
            "Compiled code ran eagerly while traced. It is still compiled. --compile, or compile=True, shows its "
            "graphs and where they break."
        )


@_check(FindingKind("recompiles_unchecked", "info", "With `--compile` and `--step`: Dynamo saw only those steps."))
def recompiles_unchecked(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    return endings.unchecked_recompiles(log)


@_check(FindingKind("recorder_error", "warning", "The recorder itself failed, so the graph may have holes."))
def recorder_error(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    if faults := log.faults:
        moment, first = faults[0]
        yield Report(
            f"The recorder failed {len(faults)} times, first near operator {moment} with {first}. "
            "Your code ran unchanged, but the graph may have holes."
        )


@_check(FindingKind("not_kept", "warning", "`--keep` matched no module, or its tensors did not fit the budget."))
def not_kept(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    measures = log.measures
    for glob in measures.unmatched_globs:
        yield Report(f"--keep {glob!r} matched no module that ran.", glob)
    if (kept := measures.kept) and kept.left_out:
        yield Report(
            f"{len(kept.left_out):,} tensors ({sum(kept.left_out.values()) / MIB:,.1f} MiB) did not fit --keep's "
            f"budget of {kept.budget / MIB:,.0f} MiB. Keep fewer modules."
        )


@_check(
    FindingKind(
        "unobserved",
        "info",
        "An operator read a tensor whose making the recorder could not see.",
        causes={cause: f"The tensor {text}." for cause, text in _GAPS.items()},
    )
)
def unobserved(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    gaps = [gap for gap in graph.gaps if not _is_inside_torch(log, graph, gap)]
    first_per_expression = {(expression_of(graph, gap.op), gap.cause): gap for gap in reversed(gaps)}
    for gap in sorted(first_per_expression.values(), key=lambda gap: gap.op):
        message = f"A tensor that `{graph.calls[graph.ops[gap.op].call].name}` reads {_GAPS[gap.cause]}."
        yield report_at(graph, gap.op, message, graph.values[gap.value].name, gap.cause)


def _is_inside_torch(log: RecordingLog, graph: Graph, gap: Gap) -> bool:
    """Whether a torch function filled a tensor that it had allocated itself, as `pad_packed_sequence` does."""
    producer = graph.values[gap.sources[0]].producer if gap.cause == "kernel" else None
    if producer is None:
        return False
    record = log.ops[producer]
    return record.operator.uninitialised and record.frame.code.origin == "torch"


@_check(FindingKind("hidden_capture", "warning", "A `forward` reads a global tensor. A global number is only `info`."))
def hidden_capture(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    yield from _global_tensors(log, graph)
    yield from _global_scalars(log, graph)


def _global_tensors(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    gaps = {gap.value for gap in graph.gaps}
    captures = {captured.tensor.id: captured for captured in log.captures.records if captured.tensor.id not in gaps}
    reached = {address for found in log.code.global_tensors.values() for address in found}
    suspects = {value for value, captured in captures.items() if captured.address in reached and captured.by_ref}
    for index, op in enumerate(graph.ops if suspects else ()):
        for value in suspects.intersection(op.inputs) if op.phase == "forward" else ():
            path, reader = _read_as_global(log, captures[value].address, log.ops[index].frame) or (None, None)
            if path is not None and reader is not None and root_of(path) != root_of(reader.path):
                module = text_of(reader.path)
                suspects.discard(value)
                message = (
                    f"`{module}` reads the global `{text_of(path)}` inside its forward, so its result depends on "
                    "state that it does not own. Pass it as an argument, or make it a member."
                )
                yield report_at(graph, index, message, text_of(path))._replace(module=module)


def _read_as_global(log: RecordingLog, address: int, frame: FrameRecord) -> tuple[Path, OwnerRecord] | None:
    """If code inside a module reaches the tensor at `address` through a global: that global's path, and the module."""
    for above in enclosing_frames(frame):
        path = log.code.global_tensors.get(above.code, {}).get(address)
        if path is not None and (module := module_around(above)) is not None:
            return path, module
    return None


def _global_scalars(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    """These are benign, since sizes and rates are kept in globals on purpose."""
    waiting = {code: names for code, names in log.code.scalars_read.items() if names and code.has_self}
    for index, record in enumerate(log.ops if waiting else ()):
        for frame in enclosing_frames(record.frame):
            if frame.code in waiting and (owner := module_around(frame)) is not None:
                module = text_of(owner.path)
                for name in waiting.pop(frame.code):
                    message = f"`{module}` reads the global `{name}`, so any cell can change its result."
                    yield report_at(graph, index, message, name, is_benign=True)._replace(module=module)


@_check(FindingKind("earlier_graph", "warning", "A capture has autograd history from before the trace."))
def earlier_graph(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    return earlier_graphs(log, graph)


@_check(
    FindingKind(
        "discarded_result",
        "warning",
        "A statement such as `x.relu()` drops its result, and the code goes on with `x`.",
        topic="loss",
    )
)
def discarded_result(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    return discarded_results(log, graph)
