"""The dispatch mode that notes each operator. It records little, and `assembly` derives the rest later."""

import dis
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import msgspec
import torch
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode

from explorer.graph.model import GradMode
from explorer.runtime import autograd, distributed, randomness
from explorer.runtime.arguments import PLAIN_TENSORS, hollow, tensors_in
from explorer.runtime.frames import Mark, Stack
from explorer.runtime.identity import Identities, Version, counter_of, storage_of, untransformed
from explorer.runtime.measures import Clock, Keeper, Statistics
from explorer.runtime.names import Names, Owner
from explorer.runtime.operators import OPERATORS, Operator, describe
from explorer.runtime.options import Options
from explorer.runtime.outside import Outside
from explorer.runtime.owners import Owners, next_sequence_nr
from explorer.runtime.sizes import nbytes

Tensor = torch.Tensor
_NoTorchFunction = torch._C.DisableTorchFunction
_has_torch_function = torch._C._has_torch_function
_LOAD_ATTR = dis.opmap["LOAD_ATTR"]
_READS = (bool, int, float, complex)


class Extra(msgspec.Struct, gc=False):
    """What few operators have."""

    keywords: tuple[str, ...] = ()  # the names of the last arguments
    writes: tuple[int, ...] = ()
    results: tuple[int, ...] | None = None
    internal: bool = False
    random: tuple[torch.Generator, Tensor] | None = None
    read: Any = None  # the Python number that it returned
    attributes: tuple[tuple[str, str], ...] = ()
    accumulates: Version | None = None  # the leaf whose `.grad` it sets


class Event(msgspec.Struct, gc=False, eq=False):
    """An `Op` in the making."""

    operator: Operator
    mark: Mark
    instruction: int
    template: tuple[Any, ...]
    inputs: tuple[int, ...]
    grad_mode: GradMode
    default_dtype: torch.dtype
    sequence_nr: int
    running: autograd.NodeKey | None = None  # the node that backward was running
    node: str | None = None  # the node that it made
    outputs: tuple[int, ...] = ()
    extra: Extra | None = None

    def more(self) -> Extra:
        """Its `extra`, made on demand."""
        if self.extra is None:
            self.extra = Extra()
        return self.extra


class Return(msgspec.Struct, gc=False):
    """The end of a module's call."""

    mark: Mark
    moment: int
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]


class Recorder(TorchDispatchMode):
    """Runs each operator unchanged, and notes it. A fault of its own is noted too, and never raised."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the guard would double the cost, and compiled code runs eagerly here

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise a function that is compiled meanwhile stays de-optimised for good

    def __init__(self, frame: FrameType, options: Options) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.returns: list[Return] = []
        self.steps: list[tuple[int, Mark, int, Owner]] = []  # moment, place and optimizer
        self.gradients: dict[int, int] = {}  # by their leaf's address
        self.nodes: dict[autograd.NodeKey, int] = {}  # the operator that made each node
        self.saves: list[tuple[int, str, int]] = []  # operator, name, value
        self.released: dict[autograd.NodeKey, int] = {}
        self.faults: list[tuple[int, str]] = []
        self.raised: tuple[int, int] | None = None  # the last operator to raise, and its exception's id
        self.truncated = self.closed = False
        self.identities = Identities(self.events.__len__)
        self.names = Names(frame, options.captures)
        self.outside = Outside(self.identities, self.names, self.nodes)
        self.owners = Owners(self.names, self.use)
        self.applications = self.owners.applications
        self.stack = Stack(frame, self.owners.identify, self.outside.meet)
        self.statistics = Statistics() if options.stats else None
        self.keeper = Keeper(options.keep) if options.keep else None
        self.clock = Clock() if options.time else None
        self.lock = threading.RLock()  # each device's autograd thread records too
        self.busy = False  # our own operators pass through
        self._max_ops = options.max_ops
        self._thread = threading.get_ident()
        self._pending: tuple[int, list[Tensor]] | None = None
        self._blank: set[int] = set()  # blocks that were allocated and not yet written
        if self.statistics:
            self.identities.on_new = self._measure

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = OPERATORS.get(id(func)) or describe(func)
        kwargs = kwargs or {}
        run, op = operator.run, None
        tensors: list[Tensor] = []
        if not (operator.ignored or self.truncated or self.closed):
            with self.lock, _NoTorchFunction():
                if not self.busy:
                    self.busy = True
                    try:
                        op = self._before(operator, args, kwargs, tensors)
                        if self.clock and op is not None:
                            run = self.clock.timed(op, run, randomness.device_of(kwargs, tensors))
                    except Exception as fault:
                        self.fault(fault)
                    finally:
                        self.busy = False
        if op is None:
            tensors = tensors_in((args, kwargs))
        uncounted = _uncounted(operator, args, kwargs) if operator.uncounted else ()
        try:
            if _has_torch_function(tensors) and operator.arguments:
                with _NoTorchFunction():  # it has had its turn, or autograd issued this operator without asking it
                    result = run(*args, **kwargs)
            else:
                result = run(*args, **kwargs)
        except BaseException as error:
            if op is not None:
                self.raised = op, id(error)
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        for tensor, counter in uncounted:
            if tensor._version == counter:
                torch.autograd.graph.increment_version(tensor)
        if op is not None:
            with self.lock, _NoTorchFunction():
                self.busy = True
                try:
                    self._after(op, args, kwargs, tensors, result)
                except Exception as fault:
                    self.fault(fault)
                finally:
                    self.busy = False
        return result

    def guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        """Do some recording outside an operator, unseen by this mode and by `__torch_function__`."""
        with self.lock, _NoTorchFunction():
            if not self.busy:
                self.busy = True
                try:
                    action(*arguments)
                except Exception as fault:
                    self.fault(fault)
                finally:
                    self.busy = False

    def close(self) -> None:
        """Let go of frames, and of what points back here, so that the recording is freed with its last reference."""
        self.closed = True
        self.identities.close()
        del self.stack, self.owners

    def fault(self, fault: Exception) -> None:
        """Note a fault of our own."""
        self.faults.append((len(self.events), f"{type(fault).__name__}: {fault}"))

    def use(self, tensor: Tensor, mark: Mark) -> Version:
        """The present version of a tensor that the code at `mark` uses."""
        version = self.identities.find(tensor) or self.outside.arrive(tensor, mark, len(self.events))
        if not version.requires_grad and tensor.requires_grad:
            self.promote(version, tensor)
        return version

    def promote(self, version: Version, tensor: Tensor) -> None:
        """Note that a tensor needs a gradient after all, as the output of a Function does once it has returned."""
        if version.producer is not None and self.events[version.producer].grad_mode == "function":
            node = tensor.grad_fn
            if node is None or not self._see_function(node):
                version.requires_grad = node is None
                return
            self.applications[node._sequence_nr()].outputs[tensor.output_nr] = version.id
        elif version.producer is not None and tensor._base is None and (node := tensor.grad_fn) is not None:
            key = autograd.key_of(node)  # TorchScript gives a whole run of operators one node, afterwards
            if key not in self.nodes and autograd.is_opaque(key[1]):
                self.nodes[key], self.events[version.producer].node = version.producer, key[1]
        version.requires_grad = True

    def optimizer_stepped(self, frame: FrameType, optimizer: torch.optim.Optimizer) -> None:
        """Note a step, which issues no operator if none of its parameters has a gradient."""
        mark, instruction = self.stack.locate(frame, self._thread)
        owner = self.names.known(optimizer) or self.names.owner(optimizer, frame, None)
        owner.ran = True
        self.steps.append((len(self.events), mark, instruction, owner))
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self.note_gradient(parameter)

    def note_gradient(self, leaf: Tensor) -> None:
        """Note a `.grad` that was made here, since it may have been assigned by hand."""
        if leaf.is_leaf and leaf.grad is not None:
            version = self.identities.find(leaf.grad)
            if version is not None and version.producer is not None:
                self.gradients[leaf._cdata] = version.id

    def module_returned(self, frame: FrameType, arguments: Any, output: Any) -> None:
        """Note what a module was given and what it gave back."""
        inputs = [untransformed(tensor) for tensor in tensors_in(arguments)]
        outputs = [untransformed(tensor) for tensor in tensors_in(output)]
        if not torch._C._len_torch_dispatch_stack():  # another thread, or the inside of an operator
            if threading.get_ident() != self._thread:
                self.outside.made_in_thread(inputs, outputs)
            return
        mark, _ = self.stack.locate(frame, self._thread)
        returned = [self.use(tensor, mark) for tensor in outputs]
        if self.keeper and self.keeper.covers(mark):
            for version, tensor in zip(returned, outputs, strict=True):
                self.keeper.keep(version, tensor)
        given = tuple([(version := self.identities.find(tensor)) and version.id for tensor in inputs])
        self.returns.append(Return(mark, len(self.events), given, tuple([version.id for version in returned])))

    def settle(self) -> None:
        """Read what autograd has since attached to the last operator's outputs."""
        if self._pending is None:
            return
        (op, tensors), self._pending = self._pending, None
        event, versions = self.events[op], self.identities.versions
        if event.operator.detach:
            storage = storage_of(tensors[0])
            if isinstance(storage, torch.UntypedStorage) and not storage.resizable():  # what `.numpy()` leaves
                self.outside.exported.append(event.outputs[0])
        for tensor, value in zip(tensors, event.outputs, strict=True):
            if not tensor.requires_grad or event.grad_mode != "on":
                continue
            versions[value].requires_grad = True
            base = tensor._base if event.operator.writes else None  # a write to a view puts its node on the base
            node = (tensor if base is None else base).grad_fn
            if node is not None and (key := autograd.key_of(node)) not in self.nodes:
                self.nodes[key], event.node = op, key[1]
                for name, saved in autograd.saved_by(getattr(node, "_wrapped_node", None) or node):
                    if (value := self._held(saved)) is not None:
                        self.saves.append((op, name, value))

    def _held(self, tensor: Tensor) -> int | None:
        """The value that a saved tensor is. A Python number that autograd wrapped is none."""
        version = self.identities.known.get(tensor._cdata)
        if version is None or version.block() is not storage_of(tensor):
            version = self.identities.find(tensor)
        return version and version.id

    def _see_function(self, node: Any) -> bool:
        """Read what a Function's node holds, once. False if it is no node of a recorded Function."""
        application = self.applications.get(node._sequence_nr())
        if application is None or getattr(node, "_forward_cls", None) is not application.function:
            return False
        if application.saves is None:
            held = autograd.saved_by(node) + autograd.kept_on_context(node)
            application.saves = [(name, value) for name, tensor in held if (value := self._held(tensor)) is not None]
        return True

    def _before(self, operator: Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> int | None:
        if len(self.events) >= self._max_ops:
            self.settle()
            self.truncated = True
            return None
        if operator.detach and is_lazy(args[0]):  # a lazy module asks which device its weights are to be on
            return None
        frame = sys._getframe(1).f_back
        running = autograd.current_node()
        internal = operator.detach and _is_autograds_own(frame, running)
        if self._pending is not None and not (internal and running is None):  # else its node is still saving
            self.settle()
        mark, instruction = self.stack.locate(frame, self._thread)
        template = hollow((*args, *kwargs.values()) if kwargs else args, tensors)
        if operator.constant and self.identities.find(tensors[0]) is None:
            inputs = [self.outside.constant(tensors[0], mark, instruction, len(self.events))]
        else:
            inputs = [self.use(tensor, mark) for tensor in tensors]
        self._check_writes(operator, tensors, inputs)
        if torch.is_grad_enabled():
            grad_mode: GradMode = "on"
        elif torch.is_inference_mode_enabled():
            grad_mode = "inference"
        else:
            grad_mode = "no_grad" if torch._C._is_fwd_grad_enabled() else "function"
        ids = tuple([version.id for version in inputs])
        event = Event(
            operator, mark, instruction, template, ids, grad_mode, torch.get_default_dtype(), next_sequence_nr()
        )
        if kwargs:
            event.more().keywords = tuple(kwargs)
        if internal:
            event.more().internal = True
        if running is not None:
            self._note_backward(event, running)
        if operator.special:
            _note_special(event, operator.bind(args, kwargs), tensors)
        if self.keeper and self.keeper.covers(mark):
            for version, tensor in zip(inputs, tensors, strict=True):
                if version.block.id not in self._blank:
                    self.keeper.keep(version, tensor)
        self.events.append(event)
        return len(self.events) - 1

    def _check_writes(self, operator: Operator, tensors: list[Tensor], inputs: list[Version]) -> None:
        """Replace the inputs that something unseen has written: torch counted it, or they were empty and are read."""
        for position, version in enumerate(inputs):
            tensor = tensors[position]
            counter = counter_of(tensor)
            if version.counter is None:
                version.counter = counter
            counted = counter is not None and counter > version.counter and not self._marked_dirty(version)  # type: ignore[operator]
            filled = version.block.id in self._blank and not (operator.view or operator.factory or operator.writes)
            if counted or filled:
                self._blank.discard(version.block.id)
                inputs[position] = self.outside.changed(tensor, version, len(self.events))

    def _marked_dirty(self, version: Version) -> bool:
        return version.producer is not None and self.events[version.producer].grad_mode == "function"

    def _note_backward(self, event: Event, node: Any) -> None:
        event.running = key = autograd.key_of(node)
        if key[1] == autograd.ACCUMULATE:
            event.more().accumulates = self.use(node.variable, event.mark)
        elif not autograd.keeps_graph():
            self.released[key] = len(self.events) + 1
        if self.applications:
            self._see_function(node)

    def _after(self, op: int, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], result: Any) -> None:
        event = self.events[op]
        operator, identities = event.operator, self.identities
        if type(result) in PLAIN_TENSORS and not operator.writes:
            produced, versions = [result], [identities.output(result, op)]
            # A view is given its base's counter only after we return.
            versions[0].counter = identities.versions[event.inputs[0]].counter if operator.view else counter_of(result)
        else:
            produced, versions = self._outputs(op, operator.bind(args, kwargs), tensors, result)
        event.outputs = tuple([version.id for version in versions])
        if operator.uninitialised and result.numel():
            self._blank.add(versions[0].block.id)
        # Hold as little as can be: torch copies a gradient, or a factory's result, that it could have taken.
        if operator.detach:
            if event.running is None and not (event.extra and event.extra.internal):
                self._pending = op, produced
        elif event.grad_mode == "on" and not operator.factory:
            for value in event.inputs:
                if identities.versions[value].requires_grad:
                    self._pending = op, produced
                    break
        if self.keeper and not operator.uninitialised and self.keeper.covers(event.mark):
            for version, tensor in zip(versions, produced, strict=True):
                self.keeper.keep(version, tensor)

    def _outputs(
        self, op: int, bound: dict[str, Any], tensors: list[Tensor], result: Any
    ) -> tuple[list[Tensor], list[Version]]:
        """The general case: any number of results, and writes."""
        event = self.events[op]
        operator, extra = event.operator, event.more()
        inputs = dict(zip(map(id, tensors), event.inputs, strict=True))
        written = {id(t): t for name in operator.written_arguments(bound) for t in tensors_in(bound.get(name))}
        extra.writes = tuple(dict.fromkeys(value for key, value in inputs.items() if key in written))
        parts = (result,) if operator.single_return or not isinstance(result, (tuple, list)) else result
        returned = [(position, tensor) for position, part in enumerate(parts) for tensor in tensors_in(part)]
        extra.results = tuple(position for position, _ in returned)
        if type(result) in _READS:
            extra.read = result
        produced = [tensor for _, tensor in returned]
        handed_back = set(map(id, produced))
        produced += [written[key] for key in inputs if key in written and key not in handed_back]
        versions = []
        for tensor in produced:
            before = self.identities.versions[inputs[id(tensor)]] if id(tensor) in written else None
            if before is not None:
                self._blank.discard(before.block.id)
            versions.append(self.identities.output(tensor, op, before))
            versions[-1].requires_grad = event.grad_mode != "function" and tensor.requires_grad
        return produced, versions

    def _measure(self, version: Version, tensor: Tensor) -> None:
        made_empty = version.producer is not None and self.events[version.producer].operator.uninitialised
        if self.statistics and not made_empty and version.block.id not in self._blank:
            self.statistics.measure(version, tensor)


def _uncounted(operator: Operator, args: Any, kwargs: dict[str, Any]) -> list[tuple[Tensor, int]]:
    bound = operator.bind(args, kwargs)
    return [(t, t._version) for name in operator.uncounted for t in bound[name] if not t.is_inference()]


def _is_autograds_own(frame: FrameType | None, running: Any) -> bool:
    """Whether a detach stores or fetches a tensor for autograd, and is not the user's `.detach()` or `.data`."""
    if torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView):
        return running is not None and autograd.key_of(running)[1] == autograd.ACCUMULATE
    if frame is None or "data" not in frame.f_code.co_names:
        return True
    code = frame.f_code
    opcode, argument = code.co_code[frame.f_lasti : frame.f_lasti + 2]
    index = code.co_names.index("data")
    if sys.version_info >= (3, 12):  # the lowest bit is a flag
        argument, index = argument & ~1, index << 1
    return not (opcode == _LOAD_ATTR and argument == index & 0xFF)


def _note_special(event: Event, bound: dict[str, Any], tensors: list[Tensor]) -> None:
    operator = event.operator
    if operator.random and (generator := randomness.generator_of(bound, randomness.device_of(bound, tensors))):
        event.more().random = generator, generator.get_state()
    if operator.collective:
        size = sum(nbytes(tensor) or 0 for tensor in tensors)
        event.more().attributes = distributed.collective_attributes(operator.func, bound, size)
