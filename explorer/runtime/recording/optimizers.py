"""What optimizers hold and how they are set, which no operator shows."""

import dis
import math
import numbers
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from explorer.graph.model import Site
from explorer.runtime._torch.tensors import address_of
from explorer.runtime.core import search
from explorer.runtime.core.paths import attributes_of, stored_attribute
from explorer.runtime.core.scope import user_frames, variables_of
from explorer.runtime.core.source import source_of
from explorer.runtime.recording.names import NameIndex
from explorer.runtime.recording.records import MISSPELLINGS, OptimizerRecord, OwnerRecord

_TENSOR_FILE = torch.Tensor.backward.__code__.co_filename
_DECAYED_SHARE = 0.01  # of the initial learning rate. Only below this is the scheduler looked for


class OptimizerTracker:
    """Reads an optimizer's groups at each of its steps. It reads no tensor's value."""

    def __init__(self, names: NameIndex) -> None:
        self.records: dict[OwnerRecord, OptimizerRecord] = {}
        self._names = names
        self._backward_counts: Counter[tuple[int, int]] = Counter()

    def note_step(self, owner: OwnerRecord, optimizer: object, frame: FrameType) -> None:
        """Note the settings with which an optimizer has just stepped."""
        record, groups = self._record(owner, optimizer), _groups(optimizer)
        rate = _largest_number([group.get("lr") for group in groups])
        record.rates.append(rate)
        record.has_state = record.has_state or bool(attributes_of(optimizer).get("state"))
        record.has_weight_decay = any(_largest_number([group.get("weight_decay")]) for group in groups)
        frozen = (tensor for group in groups for tensor in group["params"] if not tensor.requires_grad)
        record.frozen.update(address_of(tensor) for tensor in frozen if tensor.grad is not None)
        if record.scheduler is None and rate is not None and rate <= _DECAYED_SHARE * (record.initial_rate or 0):
            record.scheduler = next(_scheduler_steps(optimizer, frame), ())

    def note_backward(self, frame: FrameType) -> None:
        """When a line runs backward for the second time, look around it for optimizers that may never step."""
        caller = next(user_frames(frame), None)
        if caller is None or frame.f_back is None or frame.f_back.f_code.co_filename == _TENSOR_FILE:
            return  # `Tensor.backward` calls `autograd.backward`, and the pair counts once
        place = id(caller.f_code), caller.f_lasti
        self._backward_counts[place] += 1
        if self._backward_counts[place] == 2:
            inner = (each for each in user_frames(frame) if each.f_trace is not None)  # the traced code's frames
            nearby = search.objects_in((x for each in inner for x in variables_of(each).values()), search.NEARBY)
            for found in (*self._names.optimizers(), *nearby):
                if issubclass(type(found), torch.optim.Optimizer):
                    self._record(self._names.known(found) or self._names.owner(found, frame, None), found)

    def _record(self, owner: OwnerRecord, optimizer: object) -> OptimizerRecord:
        groups = _groups(optimizer)
        if (record := self.records.get(owner)) is None:
            default = attributes_of(optimizer).get("defaults", {}).get("lr")
            initial = _largest_number([group.get("initial_lr", default) for group in groups])
            record = self.records[owner] = OptimizerRecord(owner, [], initial, {})
        if len(record.parameters) != sum(len(group["params"]) for group in groups):  # a group may have been added
            held = [tensor for group in groups for tensor in group["params"]]
            record.parameters = list(map(address_of, held))
            record.misspelt = {
                address_of(tensor): name for tensor in held for name in vars(tensor) if _is_misspelt(tensor, name)
            }
        return record


def _is_misspelt(tensor: torch.Tensor, name: str) -> bool:
    return name in MISSPELLINGS and vars(tensor)[name] is False


def _groups(optimizer: object) -> list[dict[str, Any]]:
    return list(attributes_of(optimizer).get("param_groups", ()))


def _largest_number(settings: list[object]) -> float | None:
    """The largest setting, or None unless all are plain numbers. A learning rate may be a tensor or None."""
    rates = [float(each) for each in settings if isinstance(each, numbers.Real) and math.isfinite(each)]
    return max(rates) if rates and len(rates) == len(settings) else None


def _scheduler_steps(optimizer: object, frame: FrameType) -> Iterator[tuple[str, Site | None]]:
    """The class of this optimizer's scheduler, and each line of the running functions that calls its `step`.

    That call runs no operator, so it is looked for in the bytecode.
    """
    for caller in user_frames(frame):
        variables, value, found = {**caller.f_globals, **variables_of(caller)}, None, []
        for step in dis.get_instructions(caller.f_code):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                if step.argval == "step" and _is_scheduler_of(value, optimizer):
                    found.append((step.offset, type(value).__name__))
                value = stored_attribute(value, step.argval)
            elif "LOAD" in step.opname and step.opcode not in dis.hasconst:
                value = variables.get(step.argval[-1] if isinstance(step.argval, tuple) else step.argval)
        for offset, name in sorted(found, key=lambda each: each[0] < caller.f_lasti):  # the next one to run first
            yield name, source_of(caller.f_code).expression(offset).site


def _is_scheduler_of(value: object, optimizer: object) -> bool:
    is_scheduler = issubclass(type(value), torch.optim.lr_scheduler.LRScheduler)
    return is_scheduler and stored_attribute(value, "optimizer") is optimizer
