"""The peak of memory in words: what fills it, what later steps will need, and what is not counted."""

from collections.abc import Iterator, Sequence

from explorer.analysis.amounts import bytes_text
from explorer.analysis.lifetimes import ROLE_WORDS, Lifetime
from explorer.analysis.memory import usage
from explorer.analysis.peak import Peak, alive_at, by_role, in_later_steps, on_device, peaks
from explorer.analysis.saves import was_run
from explorer.analysis.storage_names import storage_names
from explorer.graph.model import AllocatorReading, Graph

_RNN_KERNELS = ("aten.mkldnn_rnn_layer", "aten._cudnn_rnn", "aten.miopen_rnn")  # their fake workspace is empty
_LARGEST = 3
_NOTICEABLE = 1.01
_NOT_COUNTED = (
    "Not counted: kernel workspaces, the allocator's rounding and cache, and tensors that the code never uses."
)


def roles_text(spans: Sequence[Lifetime]) -> str:
    """As in "activations 8 MiB, parameters 2 MiB"."""
    return ", ".join(f"{ROLE_WORDS[role]} {bytes_text(nbytes)}" for role, nbytes in by_role(spans))


def contents_text(graph: Graph, spans: Sequence[Lifetime]) -> str:
    """The roles of some storages, and then the first few by name."""
    names, largest = storage_names(graph), []
    for span in spans[:_LARGEST]:
        name = names.of(span)
        line = "" if name.site is None else f", {graph.sites[name.site]}"
        largest.append(f"{name.text} ({bytes_text(span.nbytes)}{line})")
    return f"{roles_text(spans)}. Largest: {'; '.join(largest)}."


def what_takes_the_room(graph: Graph) -> str:
    """What is alive at the peak of a step that has run before."""
    spans = in_later_steps(graph, peaks(graph)[0].device)
    totals = usage(spans, len(graph.ops))
    return f"The room goes to {contents_text(graph, alive_at(spans, totals.index(max(totals))))}"


def peak_lines(graph: Graph) -> list[str]:
    """The summary's lines: each device's peak by role, and then the notes."""
    lines = []
    for peak in () if graph.is_truncated else peaks(graph):
        where = "" if len(peaks(graph)) == 1 and peak.device == "cpu" else f" on {peak.device}"
        roles = roles_text(alive_at(on_device(graph, peak.device), peak.op))
        lines.append(f"Peak memory{where} {bytes_text(peak.nbytes)}: {roles}.")
    return lines + peak_notes(graph)


def peak_notes(graph: Graph) -> list[str]:
    """What a reader must know before relying on the peak."""
    if not was_run(graph) or not graph.ops:
        return []
    if graph.memory is None:
        return ["The peak memory is unknown, because an earlier release saved this trace. Record it again."]
    if graph.is_truncated:
        return ["The peak memory is unknown, because the code ran on after recording had stopped."]
    notes = [note for peak in peaks(graph)[:1] for note in _later_steps(graph, peak)]
    notes += [_allocator(graph, reading) for reading in graph.memory.allocators]
    notes += lower_bounds(graph)
    if graph.memory.was_resized:
        notes.append("The peak may be off: storages were resized without an operator, and count at their first size.")
    return [*notes, _NOT_COUNTED] if peaks(graph) else notes


def lower_bounds(graph: Graph) -> Iterator[str]:
    """A sentence for each kind of tensor that could not be sized."""
    if any(storage.nbytes is None for storage in graph.storages):
        yield "The peak is a lower bound: it leaves out tensors whose size is unknown."
    if graph.origin == "meta" and any(op.name.startswith(_RNN_KERNELS) and op.node for op in graph.ops):
        yield "The peak is a lower bound: shapes do not tell what an RNN kernel keeps for backward, often most of it."


def _later_steps(graph: Graph, peak: Peak) -> Iterator[str]:
    spans = in_later_steps(graph, peak.device)
    if carried := spans[len(on_device(graph, peak.device)) :]:
        totals = usage(spans, len(graph.ops))
        if (later := max(totals)) > peak.nbytes * _NOTICEABLE:
            left = " and ".join(ROLE_WORDS[role] for role, _ in by_role(alive_at(carried, totals.index(later))))
            yield f"Later steps will peak at {bytes_text(later)}, because they start with this first step's {left}."


def _allocator(graph: Graph, reading: AllocatorReading) -> str:
    figures = []
    if reading.peak is not None:
        when = " from before this trace" if reading.is_peak_earlier else ""
        figures.append(f"a peak of {bytes_text(reading.peak)}{when}")
    ours = sum(span.nbytes for span in on_device(graph, reading.device) if span.outlives)
    figures.append(f"{bytes_text(reading.allocated)} allocated at the end ({bytes_text(ours)} of it counted here)")
    if reading.reserved is not None:
        figures.append(f"{bytes_text(reading.reserved)} reserved")
    return f"The allocator of {reading.device} reports, for the whole process, {', '.join(figures)}."
