"""The bytes of tensor storage that are alive along a run, and their peak."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from explorer.analysis.caching import per_graph
from explorer.analysis.lifetimes import Lifetime, MemoryRole, lifetimes
from explorer.analysis.memory import usage
from explorer.graph.errors import ExplorerValueError
from explorer.graph.model import Graph


class Peak(NamedTuple):
    """The most bytes alive at once on a device, which is first reached at operator `op`."""

    device: str
    nbytes: int
    op: int


@per_graph
def peaks(graph: Graph) -> list[Peak]:
    """Each device's peak, highest first. The list is empty if the graph cannot tell."""
    found = []
    for device in {each.device for each in lifetimes(graph)}:
        totals = bytes_alive(graph, device)
        highest = max(totals)
        found.append(Peak(device, highest, totals.index(highest)))
    return sorted(found, key=lambda peak: (-peak.nbytes, peak.device))


def peak_bytes(graph: Graph) -> int | None:
    """The peak of the device that holds most. It is unknown if the code ran on after recording had stopped."""
    if graph.memory is None or graph.is_truncated:
        return None
    return peaks(graph)[0].nbytes if peaks(graph) else 0


def peak_on(graph: Graph, device: object = None) -> Peak | None:
    """A device's peak, by default the highest. `cuda` stands for the CUDA device that holds most."""
    found, wanted = peaks(graph), str(device).strip().lower()
    for peak in found:
        if device is None or wanted in (peak.device, peak.device.partition(":")[0]):
            return peak
    if found:
        devices = " and ".join(peak.device for peak in found)
        raise ExplorerValueError(f"This trace has no tensor on {str(device)!r}, only on {devices}.")
    return None


@per_graph
def on_device(graph: Graph, device: str) -> list[Lifetime]:
    """The lifetimes of a device's storages."""
    return [each for each in lifetimes(graph) if each.device == device]


@per_graph
def bytes_alive(graph: Graph, device: str) -> list[int]:
    """The bytes that are alive on a device once each operator has run."""
    return usage(on_device(graph, device), len(graph.ops))


def alive_at(spans: Iterable[Lifetime], op: int) -> list[Lifetime]:
    """The storages that are alive once an operator has run, largest first."""
    return sorted((each for each in spans if each.start <= op < each.end), key=lambda each: -each.nbytes)


def by_role(spans: Iterable[Lifetime]) -> list[tuple[MemoryRole, int]]:
    """The bytes of each role, largest first."""
    totals: Counter[MemoryRole] = Counter()
    for each in spans:
        totals[each.role] += each.nbytes
    return totals.most_common()


def in_later_steps(graph: Graph, device: str) -> list[Lifetime]:
    """The lifetimes that a first training step will have when it runs again. Any other run's stay as they are.

    A later step starts with what the first one left: the optimizer's state, the gradients until `zero_grad`, and
    each variable's tensor until it is assigned again.
    """
    spans, steps = on_device(graph, device), graph.steps
    updates = [step for step in steps if step.kind == "optimizer"]
    if graph.memory is None or graph.failure or not updates:
        return spans
    begin = steps[-2].end if len(steps) > 1 else 0
    left = [each for each in spans if each.is_made and each.outlives]
    makes_state = any(each.role == "optimizer_state" and each.start >= begin for each in left)
    had_gradients = any(each.role == "gradient" and not each.is_made for each in spans)
    if not makes_state and (len(steps) > 1 or had_gradients):
        return spans
    begin = next((index for index, op in enumerate(graph.ops) if op.node), 0)  # skips building the model
    cleared = min((each.moment for each in graph.memory.zero_grads if each.moment >= begin), default=begin)
    are_gradients_kept = any(not each.set_to_none for each in graph.memory.zero_grads)
    in_variables = {graph.values[value].storage for _, value in graph.variables}
    earlier = []
    for each in left:
        if each.role == "optimizer_state":
            end = each.start
        elif each.role == "gradient" and not had_gradients:
            end = each.start + 1 if are_gradients_kept else min(cleared, each.start)
        elif each.role == "activation" and each.storage in in_variables:
            end = each.start + 1
        else:
            continue
        if end > begin:
            earlier.append(replace(each, start=begin, end=end))
    return [*spans, *earlier]


def sampled(totals: list[int], rows: int) -> list[int]:
    """At most `rows` operators that keep a curve's outline: its ends, and the lowest and highest of each stretch."""
    count = len(totals)
    if count <= rows:
        return list(range(count))
    width = math.ceil(count / ((rows - 2) // 2))
    stretches = itertools.pairwise([*range(0, count, width), count])
    return sorted(
        {0, count - 1} | {pick(range(*ends), key=totals.__getitem__) for ends in stretches for pick in (min, max)}
    )
