"""The user's names for the tensors, modules and optimizers that a recording meets.

What the traced code mentions is indexed before it runs, since it may rebind those names. Anything wider is searched
only when something turns out to have no name.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from msgspec.structs import replace

from explorer.graph.errors import ExplorerTypeError
from explorer.graph.model import Role
from explorer.runtime._torch.distributed import fsdp_forms
from explorer.runtime._torch.modules import all_registered, module_vars, registered
from explorer.runtime._torch.tensors import address_of
from explorer.runtime.core import search
from explorer.runtime.core.arguments import PLAIN_TENSORS
from explorer.runtime.core.paths import Path, attributes_of, root_of, text_of
from explorer.runtime.core.scope import Scope, resolve, user_frames, variables_of
from explorer.runtime.core.search import NEARBY, VISITS, Found
from explorer.runtime.core.source import source_of
from explorer.runtime.core.tensors import storage_and_geometry, storage_of, view_of_memory
from explorer.runtime.models.members import STATE_KINDS
from explorer.runtime.recording.records import FrameRecord, OwnerRecord, module_around

_CODE = (FunctionType, ModuleType, type)
_OnState = Callable[[torch.Tensor, Any, Path, Role, bool], None]  # as `MemoryTracker.note_state`
_VISITS_PER_STEP = 400


class NameIndex:
    """An index from objects to the paths that lead to them."""

    def __init__(self, frame: FrameType, given: Mapping[str, Callable[[], Any]]) -> None:
        self.owners: dict[int, OwnerRecord] = {}
        self._tensors: dict[int, tuple[Path, Role, weakref.ref[Any]]] = {}  # by the tensor's address
        self._parameters: dict[int, Path] = {}  # by a storage's id: the first parameter in that storage
        self.on_state: _OnState | None = None  # called for each parameter, buffer, gradient and optimizer state
        self._given = given
        self._begun = self._searched_widely = False
        self._nameless_at: set[tuple[int, int]] = set()  # call sites where a search failed, and is not repeated
        self._most_visits = VISITS
        self._pruned_size = 0
        self._optimizers: list[weakref.ref[Any]] | None = None
        self.move_to(frame)

    def move_to(self, frame: FrameType) -> None:
        """Take names from this frame's variables."""
        self.scope = Scope(frame, self._given)
        self.first_instruction = frame.f_lasti
        self.mentioned = source_of(frame.f_code).names_after(frame.f_lasti)
        self.read_first = [name for name, bound in self.mentioned.items() if not bound]

    def renew(self) -> None:
        """Reuse the index for the loop's next step. Searches are short from now on, since each step may repeat them."""
        alive = {
            old: replace(old, ran=False, training_when_called=None)
            for old in self.owners.values()
            if old.ref() is not None
        }
        self.owners = {id(owner.ref()): owner for owner in alive.values()}
        self._most_visits, self._searched_widely = _VISITS_PER_STEP, False
        if len(self._tensors) > 2 * self._pruned_size:
            self._tensors = {address: entry for address, entry in self._tensors.items() if entry[2]() is not None}
            self._pruned_size = len(self._tensors)
        for owner in self.owners.values():
            if owner.children is None:
                self.index_state(owner)
                continue
            owner.children = [(name, alive[child]) for name, child in owner.children if child in alive]
            for kind in STATE_KINDS:
                for name, tensor in registered(owner.ref(), kind).items():
                    if tensor is not None:  # index it again: buffers and `.grad` may have been replaced
                        self._index_tensor(tensor, *self._indexed(tensor) or (Path(owner.path, kind, name), kind))

    def index_mentioned(self) -> None:
        """Index what the code is about to read."""
        for name, getter in self._given.items():
            try:
                found = getter()
            except Exception as error:
                raise ExplorerTypeError(f"captures[{name!r}] raised {error!r} when called.") from error
            if not self.index([(Path(None, "given", name), found)], VISITS):
                raise ExplorerTypeError(f"captures[{name!r}] gave {type(found).__name__}, which holds no tensor.")
        self.index(self.variables(self.read_first), VISITS)
        self._begun = True

    def variables(self, names: Iterable[str] | None = None) -> list[Found]:
        """The scope's variables of these names, or all of them with IPython's output history last."""
        own, shared = self.scope.locals(), self.scope.globals
        if names is None:
            names = sorted((name for name in {**own, **shared} if type(name) is str), key=lambda name: name[:1] == "_")
        return [(Path(None, "variable", name), own[name] if name in own else shared.get(name)) for name in names]

    def index(self, roots: Iterable[Found], visits: int, *, deep: bool = False) -> list[Found]:
        """Name what the roots lead to. An object keeps its first name, unless a model turns out to hold it."""
        found = list(search.walk(roots, min(visits, self._most_visits), deep=deep))
        for path, owner in found:
            if issubclass(type(owner), torch.nn.Module) and not self._is_named(owner):
                self._index_module(owner, path)
        for path, owner in found:
            if self._is_new_tensor(owner):
                role: Role = "parameter" if isinstance(owner, torch.nn.Parameter) else "input"
                self._index_tensor(owner, self._as_written(path), role)
        for path, owner in found:
            if issubclass(type(owner), torch.optim.Optimizer) and not self._is_named(owner):
                self._index_optimizer(owner, path)
        return found

    def is_rebound(self, path: Path) -> bool:
        """Whether a path starts at a variable that the traced code binds before reading it."""
        root = root_of(path)
        return root.step == "variable" and self.mentioned.get(root.key, False)

    def optimizers(self) -> list[Any]:
        """The optimizers that are a few steps from a variable."""
        if self._optimizers is not None and self._most_visits == _VISITS_PER_STEP:  # an earlier step has searched
            return [optimizer for ref in self._optimizers if (optimizer := ref()) is not None]
        scope = self.scope
        values = [
            *scope.locals().values(),
            *(anchor() for _, anchor in scope.anchors.values()),
            *scope.globals.values(),
        ]
        found = search.objects_in((value for value in values if type(value) not in _CODE), NEARBY)
        optimizers = [each for each in found if issubclass(type(each), torch.optim.Optimizer)]
        self._optimizers = [weakref.ref(optimizer) for optimizer in optimizers]
        return optimizers

    def known(self, owner: object) -> OwnerRecord | None:
        """A module's or optimizer's record, if it has one."""
        record = self.owners.get(id(owner))
        return record if record is not None and record.ref() is owner else None

    def owner(self, owner: Any, frame: FrameType, around: OwnerRecord | None) -> OwnerRecord:
        """Search for the name of a module or optimizer whose method `frame` runs, inside the module `around`."""
        caller = next(user_frames(frame.f_back), frame)
        place = id(caller.f_code), caller.f_lasti
        if place not in self._nameless_at:
            for roots, deep in self._wider_searches(around, frame):
                self.index(roots, VISITS if deep else NEARBY, deep=deep)
                if record := self.known(owner):
                    return record
            self._nameless_at.add(place)
        name = type(owner).__name__
        path = Path(None, "unnamed", name if around is None else f"{text_of(around.path)}.<{name}>")
        if isinstance(owner, torch.nn.Module):
            return self._index_module(owner, path)
        return self._register(owner, path)

    def tensor(self, tensor: torch.Tensor, frame: FrameRecord | None) -> tuple[Path, Role] | None:
        """The path to an outside tensor and its role, if a name leads to it."""
        if entry := self._indexed(tensor):
            return entry
        self._index_fsdp()
        if entry := self._indexed(tensor):
            return entry
        for roots, deep in self._wider_searches(module_around(frame), None):
            self.index(roots, VISITS if deep else NEARBY, deep=deep)
            if entry := self._indexed(tensor):
                return entry
        return None

    def view_of_named_memory(self, tensor: torch.Tensor) -> tuple[Path, Role] | None:
        """A path to a nameless view of a parameter's memory, such as the flat buffer under a cuDNN LSTM's weights."""
        storage, geometry = storage_and_geometry(tensor)
        path = self._parameters.get(id(storage))
        if path is None or type(tensor) is not torch.Tensor or geometry.special or tensor.requires_grad:
            return None
        try:
            base_storage, base_geometry = storage_and_geometry(resolve(path, self.scope))
        except (LookupError, AttributeError):
            return None
        if base_storage is not storage:
            return None
        make_view = functools.partial(view_of_memory, base_geometry, geometry)
        return Path(path, "storage", ("<storage>", make_view)), "parameter"

    def index_state(self, record: OwnerRecord) -> list[tuple[Path, torch.Tensor]]:
        """Name an optimizer's state after its parameters."""
        stored = attributes_of(record.ref())
        named: list[Found] = []
        groups = [(Path(record.path, "attribute", "param_groups"), stored.get("param_groups"))]
        held = [found for found in search.walk(groups, VISITS, deep=False) if self._is_new_tensor(found[1])]
        if held:  # the model's names for them are better than the optimizer's
            self.index(self.variables(), NEARBY)
            self.index(held, 0)
        states = Path(record.path, "attribute", "state")
        for parameter, state in stored.get("state", {}).items():
            entry = self._indexed(parameter) if isinstance(parameter, torch.Tensor) else None
            if entry and isinstance(state, dict):
                named += _tensors_in_state(Path(states, "state", entry[0]), state)
        for path, tensor in named:
            self._index_tensor(tensor, path, "optimizer_state")
        return named

    def _wider_searches(
        self, around: OwnerRecord | None, frame: FrameType | None
    ) -> Iterable[tuple[list[Found], bool]]:
        """Where to look for a missing name, cheapest first: the roots of each search, and whether it is deep."""
        if frame is not None and around is None:  # a model or optimizer that the traced code may just have built
            yield self.variables(self.mentioned), False
        if around is not None and not around.searched:
            around.searched = True
            yield [(around.path, around.ref())], True
        if not self._searched_widely:
            yield self.variables(self.mentioned), True
            self._searched_widely = True
            yield self.variables(), True
        if frame is not None and around is None:
            for caller in reversed(list(user_frames(frame.f_back))):
                if caller.f_trace is not None:  # it has a record, so it runs within the recording
                    yield [(Path(None, "local", name), value) for name, value in variables_of(caller).items()], False

    def _index_fsdp(self) -> None:
        """Name FSDP2's shards and gathered copies after their parameters. It creates them while the model runs."""
        for parameter, label, get in fsdp_forms(owner.ref() for owner in self.owners.values()):
            if self._is_new_tensor(form := get()) and (entry := self._indexed(parameter)):
                self._index_tensor(form, Path(entry[0], "fsdp", (label, get)), "parameter")

    def _as_written(self, path: Path) -> Path:
        """`data.x` for `data._store["x"]`, where `__getattr__` lets an object's private mapping pass for attributes."""
        owner, is_key = path.parent, path.step == "item" and type(path.key) is str and path.key.isidentifier()
        while is_key and owner and owner.step == "attribute" and owner.key.startswith("_"):
            owner = owner.parent
        if owner is None or owner is path.parent:
            return path
        try:
            forwards = inspect.getattr_static(type(resolve(owner, self.scope)), "__getattr__", None) is not None
        except LookupError:
            return path
        return Path(owner, "forwarded", (path.key, path)) if forwards else path

    def _is_new_tensor(self, owner: Any) -> bool:
        return issubclass(type(owner), torch.Tensor) and self._indexed(owner) is None

    def _is_named(self, owner: object) -> bool:
        record = self.known(owner)
        return record is not None and record.path.step != "unnamed"

    def _indexed(self, tensor: torch.Tensor) -> tuple[Path, Role] | None:
        """A tensor's entry, unless that belongs to a freed tensor which had the same address."""
        if (entry := self._tensors.get(address_of(tensor))) is None:
            return None
        path, role, storage = entry
        try:
            same = storage() is storage_of(tensor) or resolve(path, self.scope) is tensor
        except LookupError:
            same = False
        return (path, role) if same else None

    def _register(self, owner: Any, path: Path) -> OwnerRecord:
        record = self.known(owner) or OwnerRecord(weakref.ref(owner), path, sys.intern(type(owner).__name__))
        record.path, record.is_late = path, self._begun
        self.owners[id(owner)] = record
        if path.step not in ("module", "unnamed"):
            self.scope.anchors[id(path)] = path, record.ref
        return record

    def _index_optimizer(self, optimizer: Any, path: Path) -> None:
        """Name an optimizer's state, and that of the optimizers that it wraps."""
        self.index_state(self._register(optimizer, path))
        for name, inner in attributes_of(optimizer).items():
            if issubclass(type(inner), torch.optim.Optimizer) and not self._is_named(inner):
                self._index_optimizer(inner, Path(path, "attribute", name))

    def _index_module(self, module: Any, path: Path) -> OwnerRecord:
        """Name a module and all below it. A shared part gets the name that `named_parameters` would give it."""
        return self._index_tree(module, path, set(), root_of(path).step != "unnamed")

    def _index_tree(self, module: Any, path: Path, seen: set[int], renames: bool) -> OwnerRecord:
        """`seen` holds the parts that this tree has named. With `renames`, its names replace any earlier ones."""
        record = self._register(module, path)
        seen.add(id(module))
        if record.training_at_start is None:
            record.training_at_start = module_vars(module).get("training")
        *states, children = all_registered(module)
        for kind, tensors in zip(STATE_KINDS, states, strict=True):
            for name, tensor in tensors.items():
                if tensor is not None and (address := address_of(tensor)) not in seen:
                    seen.add(address)
                    if renames or self._indexed(tensor) is None:
                        self._index_tensor(tensor, Path(path, kind, name), kind)
        record.children = []
        for name, child in children.items():
            if child is None:
                continue
            known = None if renames and id(child) not in seen else self.known(child)
            record.children.append((name, known or self._index_tree(child, Path(path, "module", name), seen, renames)))
        return record

    def _index_tensor(self, tensor: torch.Tensor, path: Path, role: Role) -> None:
        storage = storage_of(tensor)
        self._tensors[address_of(tensor)] = path, role, weakref.ref(storage)
        if role != "input" and self.on_state:
            self.on_state(tensor, storage, path, role, self._searched_widely)
        if role == "parameter":
            self._parameters.setdefault(id(storage), path)
        if role in STATE_KINDS and type(tensor) not in PLAIN_TENSORS:  # a quantized weight, say, and its scales
            for name, part in attributes_of(tensor).items():
                if issubclass(type(part), torch.Tensor) and self._is_new_tensor(part):
                    self._index_tensor(part, Path(path, "attribute", name), role)
        if tensor.is_leaf and (gradient := tensor.grad) is not None:
            self._index_tensor(gradient, Path(path, "grad", "grad"), "gradient")


def _tensors_in_state(path: Path, state: dict[Any, Any]) -> list[Found]:
    if type(state) is dict and all(type(key) is str and type(part) is torch.Tensor for key, part in state.items()):
        return [(Path(path, "item", key), tensor) for key, tensor in state.items()]  # the usual state, without a search
    return [found for found in search.walk([(path, state)], NEARBY, deep=False) if isinstance(found[1], torch.Tensor)]
