"""Explains a failure to allocate: what was alive, and which change would free most."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from explorer.analysis.amounts import bytes_text
from explorer.analysis.checkpoints import freed_by_groups
from explorer.analysis.growth import growth
from explorer.analysis.lifetimes import Lifetime
from explorer.analysis.peak import alive_at, by_role, on_device, peaks
from explorer.analysis.peak_report import contents_text
from explorer.analysis.storage_names import storage_names
from explorer.graph.model import Failure, Graph

_WORTHWHILE = 0.02  # of what was alive
_MOST_CHANGES = 3


class _Remedy(NamedTuple):
    """A change to the code, and the bytes that it would have freed by the time of the failure."""

    nbytes: int
    advice: str


def explained(graph: Graph, failure: Failure) -> str:
    """What follows the culprit's name in the message."""
    asked = failure.requested_bytes
    message = "ran out of memory" + ("." if asked is None else f" asking for {bytes_text(asked)}.")
    if not peaks(graph) or graph.is_truncated:
        return message
    # Only a device's allocator raises OutOfMemoryError. The host's raises a RuntimeError.
    is_host = failure.type != "OutOfMemoryError"
    devices = [peak.device for peak in peaks(graph)]
    device = next((each for each in devices if (each == "cpu") == is_host), devices[0])
    if not (alive := alive_at(on_device(graph, device), len(graph.ops) - 1)):
        return message
    total = sum(span.nbytes for span in alive)
    message += f" {bytes_text(total)} of tensors were alive on {device}: {contents_text(graph, alive)}"
    if asked is not None and asked > total:
        message += " The request is larger than all of that, so first check its shape, or compute it in parts."
    for reading in graph.memory.allocators if graph.memory else ():
        if reading.device == device and reading.allocated > 1.5 * total:
            message += f" Tensors that this code did not use hold another {bytes_text(reading.allocated - total)}."
    changes = sorted(
        (each for each in _changes(graph, device, alive) if each.nbytes > _WORTHWHILE * total), reverse=True
    )
    texts = [f"{each.advice} ({bytes_text(each.nbytes)})" for each in changes[:_MOST_CHANGES]]
    if texts:
        message += f" To free most, {texts[0]}." + (f" Or {'; or '.join(texts[1:])}." if texts[1:] else "")
    return message


def _changes(graph: Graph, device: str, alive: list[Lifetime]) -> Iterator[_Remedy]:
    """Each change that applies to this run."""
    piled_up: set[int | None] = set()  # the storages that earlier steps left behind
    for each in growth(graph):
        piled_up.update(span.storage for span in each.spans)
        nbytes = sum(span.nbytes for span in each.spans if span.device == device)
        yield _Remedy(nbytes, "stop keeping every step's tensors" + (f" in `{each.holder}`" if each.holder else ""))
    current = [span for span in alive if span.storage not in piled_up]
    roles = Counter(dict(by_role(current)))

    updating = [span for span in current if span.role == "temporary" and graph.ops[span.start].phase == "optimizer"]
    in_update = sum(span.nbytes for span in updating)
    if any(graph.ops[span.start].name.startswith("aten._foreach_") for span in updating):
        yield _Remedy(in_update, "give the optimizer `fused=True` or `foreach=False`")
    yield _Remedy((roles["activation"] + roles["temporary"] - in_update) // 2, "halve the batch")

    saved = storage_names(graph).savers
    for_backward = sum(span.nbytes for span in current if span.role == "activation" and span.storage in saved)
    modes = {call.training for call in graph.calls if call.kind == "module"}
    is_training = any(op.phase in ("backward", "optimizer") for op in graph.ops) or modes != {False}
    if for_backward and not is_training:
        yield _Remedy(for_backward, "run it under `torch.no_grad()`, unless it needs gradients")
    elif for_backward and not piled_up and (groups := freed_by_groups(graph, device, len(graph.ops) - 1)):
        glob = max(groups, key=groups.__getitem__)
        yield _Remedy(groups[glob], f"checkpoint `{glob}`")

    yield _Remedy(
        _old_gradient_bytes(graph, current), "call `zero_grad()` before the forward pass, unless accumulating"
    )
    yield _Remedy(roles["optimizer_state"], "use an optimizer with little state, such as Adafactor")
    if for_backward or roles["gradient"]:
        yield _Remedy(roles["gradient"] // 2, "freeze half of the parameters")
    else:
        weights = (span for span in alive if span.role == "parameter" and span.value is not None)
        in_float32 = sum(span.nbytes for span in weights if graph.values[span.value or 0].dtype == "float32")
        yield _Remedy(in_float32 // 2, "hold the weights in bfloat16")


def _old_gradient_bytes(graph: Graph, alive: list[Lifetime]) -> int:
    """The bytes of earlier steps' gradients, if the failure came in a step's first forward pass."""
    step_start = graph.steps[-2].end if len(graph.steps) > 1 and graph.steps[-2].kind != "call" else 0
    if graph.ops[-1].phase != "forward" or any(op.phase == "backward" for op in graph.ops[step_start:]):
        return 0
    gradients = (span for span in alive if span.role == "gradient")
    return sum(span.nbytes for span in gradients if span.start < step_start or not span.is_made)
