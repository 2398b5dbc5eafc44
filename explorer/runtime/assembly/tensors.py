"""A recording's tensors as records: values with their names and roles, parameters, buffers and captures."""

import math
from collections import Counter, defaultdict
from typing import Any

from msgspec.structs import asdict, replace

from explorer.graph.model import Capture, Op, Role, State, Value
from explorer.runtime._torch.distributed import SHARD
from explorer.runtime.core.paths import Path, root_of, text_of
from explorer.runtime.core.tensors import Geometry, TensorRecord
from explorer.runtime.recording.log import RecordingLog, StateLog

_LONGEST = 200


def _blank_value(geometry: Geometry) -> Value:
    """A value with the fields that follow from a geometry."""
    shape, dtype, special = tuple(geometry.shape), geometry.dtype, geometry.special
    value = Value(
        shape, str(dtype).removeprefix("torch."), None, None, offset=geometry.offset, strides=geometry.strides
    )
    if special is None:
        return replace(value, nbytes=math.prod(shape) * dtype.itemsize)
    return replace(value, **{name: field for name, field in asdict(special).items() if name != "members"})


class TensorTable:
    """The names and roles of a recording's tensors, and the records that hold them."""

    def __init__(self, log: RecordingLog, ops: list[Op]) -> None:
        self._log, self._ops = log, ops
        self._tensors = self._log.tensors
        self._labels: dict[int, tuple[str, Role | None]] = {}  # a tensor's later versions inherit its label
        self.owner_of: dict[int, str] = {}  # the parameter that a storage is the data, gradient or state of
        self.gradient_storages: set[int] = set()  # those that backward left in a `.grad`
        self._defined_in = self._log.scope.defined_in

        self.captures = (*self._tensor_captures(), *self._python_captures())
        states = log.states
        for member in (*states.replaced, *states.records.values()):
            self._label(member.tensor, text_of(member.paths[0]), member.role)
        for path, value in states.optimizer_state:
            self._label(self._tensors[value], text_of(path), "optimizer_state")
            self.owner_of[self._tensors[value].storage.id] = text_of(_state_key(path))
        gradients = self._gradients()
        self.variables = tuple((text_of(path), value) for path, value in log.variables.tensors)
        for name, value in self.variables:
            self._labels.setdefault(value, (name, None))
        self.values = self._values()
        named, wholes = defaultdict(list), self._whole_parameters()
        for index, record in enumerate(self.values):
            if record.role in ("parameter", "buffer") and record.name:
                named[wholes.get(record.name, record.name)].append(index)
        self.states = _states(states, named, gradients)
        for state in self.states:
            for index in state.values if state.role == "parameter" else ():
                self.owner_of[self._tensors[index].storage.id] = state.name

    def _whole_parameters(self) -> dict[str, str]:
        """By the name of a part whose use counts as the use of a whole parameter: that parameter's name.

        The part is FSDP's shard, or the first inner tensor that a subclass such as a quantized weight reads.
        """
        parts: dict[str, str] = {}
        for captured in self._log.captures.records:
            if (
                (path := captured.path) is None
                or path.parent is None
                or path.parent.step not in ("parameter", "buffer")
            ):
                continue
            if path.step == "attribute" or (path.step == "fsdp" and path.key[0] == SHARD):
                parts.setdefault(text_of(path.parent), text_of(path))
        return {part: whole for whole, part in parts.items()}

    def _label(self, version: TensorRecord | None, name: str, role: Role) -> None:
        """Label a tensor from its first version on."""
        while version is not None:
            self._labels[version.id] = name, role
            earlier = None if version.previous is None else self._tensors[version.previous]
            version = earlier if earlier is not None and earlier.geometry == version.geometry else None

    def _tensor_captures(self) -> list[Capture]:
        captures = []
        counts: Counter[str] = Counter()
        gaps = {gap.value for gap in self._log.captures.gaps}
        defined_in: dict[Any, str | None] = {}
        for captured in self._log.captures.records:
            value, where = captured.tensor.id, None
            if captured.path is None:
                kind = "unobserved" if value in gaps else "constant" if captured.role == "constant" else "unnamed"
                counts[kind] += 1
                name = f"<{kind} {counts[kind]}>"
            else:
                name, root = text_of(captured.path), root_of(captured.path)
                counts[name] += 1
                if counts[name] > 1 and captured.role == "input":  # the name moved on to another tensor
                    name = f"{name} #{counts[name]}"
                if id(root) not in defined_in:
                    defined_in[id(root)] = self._defined_in(root)
                where = defined_in[id(root)]
                if captured.role == "gradient" and captured.path.parent:
                    self.owner_of[captured.tensor.storage.id] = text_of(captured.path.parent)
            self._labels[value] = name, captured.role
            has_history = captured.has_history and value not in gaps
            capture = Capture(name, captured.role, captured.by_ref, value, where, has_history=has_history)
            captures.append(replace(capture, from_tensors=captured.from_tensors))
        return captures

    def _python_captures(self) -> list[Capture]:
        return [
            Capture(name, "python", True, None, self._defined_in(root_of(path)), repr(value)[:_LONGEST])
            for name, (path, value, is_capture) in self._log.code.scalars.items()
            if is_capture
        ]

    def _gradients(self) -> dict[str, int]:
        """The last gradient of each named leaf."""
        last: dict[str, int] = {}

        def note(name: str, value: int) -> None:
            last[name] = value
            self._labels[value] = f"{name}.grad", "gradient"
            self.owner_of[self._tensors[value].storage.id] = name
            self.gradient_storages.add(self._tensors[value].storage.id)

        for record in self._log.ops:
            if record.details.accumulates and record.outputs and (name := self._name_of(record.details.accumulates)):
                note(name, record.outputs[0])
        states = self._log.states
        for address, value in states.gradients.items():
            if member := states.records.get(address):
                name = text_of(member.paths[0])
                # After `p.data = ...` the leaf has no name yet, so its later gradients were not noted above.
                if name not in last or self._tensors[last[name]].storage.id < self._tensors[value].storage.id:
                    note(name, value)
        return last

    def _name_of(self, version: TensorRecord | None) -> str | None:
        """The label of a version, or of the nearest one before it."""
        while version is not None and version.id not in self._labels:
            version = None if version.previous is None else self._tensors[version.previous]
        return None if version is None else self._labels[version.id][0]

    def _values(self) -> tuple[Value, ...]:
        values: list[Value] = []
        blanks: dict[int, Value] = {}  # by the geometry's id
        stats = self._log.measures.stats
        for version in self._tensors:
            geometry, storage = version.geometry, version.storage
            blank = blanks.get(id(geometry)) or blanks.setdefault(id(geometry), _blank_value(geometry))
            name, role = self._labels.get(version.id, (None, None))
            if version.previous is not None and role is None:
                earlier = values[version.previous]
                name, role = name or earlier.name, earlier.role
            value = replace(
                blank,
                stop_gradient=not version.requires_grad,
                device=storage.device,
                role=role or self._role(version, values),
                name=name,
                producer=version.producer,
                storage=storage.id,
                version=version.writes,
                previous=version.previous,
                stats=stats.get(version.id),
            )
            values.append(value)
        return tuple(values)

    def _role(self, version: TensorRecord, values: list[Value]) -> Role:
        if version.producer is None:
            return "input"
        op = self._ops[version.producer]
        if op.phase != "backward":
            return "activation"
        looks_at_saved = op.view and values[op.inputs[0]].role != "gradient"
        return "activation" if looks_at_saved else "gradient"


def _state_key(path: Path) -> Path:
    """The path of the parameter that a tensor in an optimizer's state belongs to."""
    return path.key if path.step == "state" or path.parent is None else _state_key(path.parent)


def _states(states: StateLog, named: dict[str, list[int]], gradients: dict[str, int]) -> tuple[State, ...]:
    """The parameters and buffers. Of models with one name, the last counts."""
    addresses = {text_of(member.paths[0]): address for address, member in states.records.items()}
    first: dict[object, str] = {}
    found = []
    for address in addresses.values():
        state, memory = _state(states, address, named, gradients), states.records[address].memory
        original = state.name if memory is None else first.setdefault((state.role, memory), state.name)
        found.append(state if original == state.name else replace(state, alias_of=original))
    return tuple(found)


def _state(states: StateLog, address: int, named: dict[str, list[int]], gradients: dict[str, int]) -> State:
    member = states.records[address]
    name, *others = dict.fromkeys(map(text_of, member.paths))
    blank = _blank_value(member.geometry) if member.geometry else Value(None, None, None, None)
    shape, path = blank.shape, member.paths[0]
    return State(
        name=name,
        role="buffer" if member.role == "buffer" else "parameter",
        module=text_of(path.parent) if path.parent and path.step in ("parameter", "buffer") else None,
        shape=shape,
        dtype=str(member.dtype).removeprefix("torch."),
        device=member.device,
        stop_gradient=not member.requires_grad,
        numel=None if shape is None or None in shape else math.prod(shape),  # type: ignore[arg-type]
        nbytes=blank.nbytes,
        tied_to=tuple(others),
        values=tuple(named.get(name, ())),
        gradient=gradients.get(name),
        in_optimizer=None if states.stepped is None or member.role != "parameter" else address in states.stepped,
        in_other_optimizer=address in states.in_other_optimizers,
    )
