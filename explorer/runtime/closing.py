"""What must be read from live objects at the moment a recording ends."""

from typing import Any

import msgspec
import torch
from torch.nn.parameter import is_lazy
from torch.utils import _pytree as pytree

from explorer.graph.model import Role, Stats
from explorer.runtime import search, staleness
from explorer.runtime.identity import Geometry, Version, inspect
from explorer.runtime.names import NEARBY, REGISTERED, VISITS, Owner
from explorer.runtime.paths import Path, attributes_of, members_of
from explorer.runtime.recorder import Recorder


class Member(msgspec.Struct, gc=False):
    """A `State` in the making."""

    paths: list[Path]
    role: Role
    geometry: Geometry | None
    dtype: torch.dtype
    device: str
    requires_grad: bool
    version: Version | None
    in_optimizer: bool | None


class Ending:
    """The parameters, variables and measures that a recording leaves."""

    def __init__(self) -> None:
        self.members: dict[int, Member] = {}  # by the tensor's address
        self.variables: list[tuple[Path, int]] = []
        self.structures: dict[str, tuple[Any, list[Any]]] = {}  # a container's pytree spec and its leaves
        self.optimizer_state: list[tuple[Path, int]] = []
        self.stats: dict[int, Stats | None] = {}
        self.seconds: dict[int, float] = {}
        self.serial = self.freed = 0
        self.fused_steps: staleness.FusedSteps = {}

    def read(self, recorder: Recorder) -> None:
        """Read it all."""
        recorder.settle()
        self.freed = len(recorder.identities.freed)
        self.serial = staleness.note_writes(recorder.identities.blocks)
        if recorder.events:
            self._read_variables(recorder)
            self._read_members(recorder)
            self.fused_steps = staleness.fused_steps(recorder.names.scope)
        if recorder.statistics:
            self.stats = recorder.statistics.collect()
        if recorder.clock:
            self.seconds = recorder.clock.collect()

    def _read_variables(self, recorder: Recorder) -> None:
        names = recorder.names
        if recorder.truncated:  # what the variables hold now was made, or may have been changed, unseen
            return
        roots = names.variables(names.mentioned)
        # Magics and functions bind names that the code does not mention.
        roots += [
            root
            for root in names.variables()
            if issubclass(type(root[1]), torch.Tensor) and root[0][2] not in names.mentioned and root[0][2][:1] != "_"
        ]
        for root in roots:
            if type(root[1]) in search.ATOMS or issubclass(type(root[1]), (torch.nn.Module, torch.optim.Optimizer)):
                continue
            made = [
                (path, version.id)
                for path, tensor in search.walk(
                    [root], VISITS if names.mentioned.get(root[0][2]) else NEARBY, deep=False
                )
                if issubclass(type(tensor), torch.Tensor) and (version := _made(recorder, tensor))
                if path is root[0] or not isinstance(tensor, torch.nn.Parameter)
            ]
            self.variables += made
            if made and issubclass(type(root[1]), (tuple, list, dict)):
                self.structures[root[0][2]] = _structure(recorder, root[1])

    def _read_members(self, recorder: Recorder) -> None:
        ran = [owner for owner in recorder.names.owners.values() if owner.ran and owner.ref() is not None]
        optimizers = [owner for owner in ran if owner.children is None]
        held = {
            parameter._cdata: parameter
            for owner in optimizers
            for group in attributes_of(owner.ref()).get("param_groups", ())
            for parameter in group["params"]
        }

        def add(tensor: torch.Tensor, path: Path, role: Role) -> None:
            if tensor._cdata in self.members:
                self.members[tensor._cdata].paths.append(path)
                return
            recorder.note_gradient(tensor)
            version = None if is_lazy(tensor) else recorder.identities.find(tensor)
            geometry = version.geometry if version else None if is_lazy(tensor) else inspect(tensor)[1]
            device = version.block.device if version else str(tensor.device)
            in_optimizer = tensor._cdata in held if optimizers and role == "parameter" else None
            member = Member([path], role, geometry, tensor.dtype, device, tensor.requires_grad, version, in_optimizer)
            self.members[tensor._cdata] = member

        inner = {id(child) for owner in ran for child in _descendants(owner)} if len(ran) > 1 else set()
        for owner in ran:
            if owner.children is not None and id(owner) not in inner:
                _each_member(owner.ref(), owner.path, add, ())
        for address, tensor in held.items():
            if address not in self.members and (named := recorder.names.tensor(tensor, lambda: None)):
                add(tensor, named[0], "parameter")
        for arrival in recorder.outside.arrivals:
            if arrival.role in ("parameter", "buffer") and arrival.address not in self.members and arrival.path:
                version, geometry = arrival.version, arrival.version.geometry
                self.members[arrival.address] = Member(
                    [arrival.path], arrival.role, geometry, geometry[3], version.block.device, version.requires_grad,
                    version, False if optimizers and arrival.role == "parameter" else None,
                )  # fmt: skip
        for owner in optimizers:
            for path, tensor in recorder.names.index_state(owner):
                if state := recorder.identities.find(tensor):
                    self.optimizer_state.append((path, state.id))


def _made(recorder: Recorder, tensor: torch.Tensor) -> Version | None:
    version = None if is_lazy(tensor) else recorder.identities.find(tensor)
    if version is None or version.producer is None:
        return None
    if not version.requires_grad and tensor.requires_grad:
        recorder.nodes.promote(version, tensor)
    return version


def _structure(recorder: Recorder, container: Any) -> tuple[Any, list[Any]]:
    """A container with versions for its tensors, and None for anything that might hold memory."""
    leaves, spec = pytree.tree_flatten(container, is_leaf=_is_leaf)
    find = recorder.identities.find
    return spec, [
        find(leaf) if issubclass(type(leaf), torch.Tensor) else leaf if type(leaf) in (bool, int, float, str) else None
        for leaf in leaves
    ]


def _is_leaf(part: object) -> bool:
    """Decided by type alone, since `isinstance` can run a property of the user's."""
    return type(part) not in pytree.SUPPORTED_NODES and not pytree.is_namedtuple_class(type(part))


def _descendants(owner: Owner) -> list[Owner]:
    """A module's children, and what lies below those that did not run themselves."""
    found = [child for _, child in owner.children or ()]
    for child in found:
        if not child.ran:
            found += [below for _, below in child.children or () if below not in found]
    return found


def _each_member(module: Any, path: Path, add: Any, above: tuple[int, ...]) -> None:
    members = members_of(module)
    for step, role in REGISTERED:
        for name, tensor in members[step].items():
            if tensor is not None:
                add(tensor, (path, step, name), role)
    for name, child in members["_modules"].items():
        if child is not None and id(child) not in above:
            _each_member(child, (path, "_modules", name), add, (*above, id(module)))
