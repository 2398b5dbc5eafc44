"""What the recorder notes as the code runs: the least that the graph can be worked out from.

Records refer to operators and tensors by their position in the log, as the graph does. A `moment` is a point in time,
given as the number of operators that had started.
"""

import dis
import inspect
import weakref
from collections.abc import Hashable, Iterator
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import msgspec
import torch

from explorer.graph.model import Action, GradMode, Role, Site, WaitCause
from explorer.runtime._torch.autograd import NodeKey
from explorer.runtime._torch.frames import FrameKind
from explorer.runtime.core.fingerprints import Fingerprint
from explorer.runtime.core.operators import Operator
from explorer.runtime.core.paths import Path
from explorer.runtime.core.source import Origin
from explorer.runtime.core.tensors import Geometry, TensorRecord

GRAPH_FRAME = "<graph>"  # names the stand-in for a compiled function, whose real frame is on the stack as well
TO_NUMPY = "an array"  # for `OpDetails.read`, where Python read a whole tensor through NumPy
# Setting one of these on a tensor, or `requires_grad` on a module, raises nothing and freezes nothing.
MISSPELLINGS = ("require_grad", "required_grad", "requires_grads", "require_grads", "requires_grad_", "requiresGrad")


class OwnerRecord(msgspec.Struct, gc=False, eq=False):
    """A module or an optimizer that is the `self` of a frame. Look it up by id: modules may be equal or falsy."""

    ref: weakref.ref[Any]
    path: Path
    type: str
    children: list[tuple[str, "OwnerRecord"]] | None = None  # None for an optimizer
    is_late: bool = False  # found only after the recording began, so it may be freed before the recording ends
    ran: bool = False
    searched: bool = False  # its plain attributes have been searched for tensors
    training_at_start: bool | None = None
    training_when_called: bool | None = None
    dropout: float | None = None  # as in `graph.Call`


class FunctionCall(msgspec.Struct, gc=False, eq=False):
    """One call of an autograd.Function, or of a non-reentrant checkpoint, which also saves its inputs for backward."""

    function: Any  # the class; None for a checkpoint
    inputs: list[int | None]
    sequence_nr: int
    outputs: dict[int, int] = {}  # tensor ids by position; each is added when the code first uses that output
    saves: list[tuple[str, int]] | None = None  # None until its node has been seen


class CodeRecord(msgspec.Struct, gc=False, eq=False):
    """What one recording knows about a Python function."""

    code: CodeType
    kind: FrameKind
    origin: Origin
    recording: object  # a token for the recording: a generator's frame may still carry an earlier one's record
    is_resumable: bool = False  # a generator or a coroutine
    has_self: bool = False
    is_wrapper: bool = False  # it takes `*args, **kwargs`, or is in the standard library, so it gets no box
    function: type | None = None  # an autograd.Function whose `forward` it is

    @property
    def is_decorator(self) -> bool:
        """Whether it is the inner function by which a decorator hands all its arguments on."""
        return self.is_wrapper and bool(self.code.co_flags & inspect.CO_NESTED)


class FrameRecord(msgspec.Struct, gc=False, eq=False):
    """One call of a Python function. It sits in the frame's `f_trace` slot, so it must be callable as a tracer."""

    code: CodeRecord
    parent: "FrameRecord | None"
    called_at: int  # the parent's instruction
    tracer: Any = None  # a debugger's trace function that was in the slot before; `__call__` passes events to it
    module: OwnerRecord | None = None  # the module whose method it runs
    optimizer: OwnerRecord | None = None  # or the optimizer
    closure: CodeType | None = None  # in an optimizer's `step`: the code of the closure that it was given
    function_call: FunctionCall | None = None  # in a "function" or "checkpoint" frame
    action: Action | None = None  # in a "backward" frame
    roots: tuple[int, ...] = ()  # in an "engine" frame: the tensors that backward starts from
    training: bool | None = None  # the mode of `module` at this call

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        if self.tracer is not None:
            self.tracer = self.tracer(frame, event, argument) or self.tracer


def enclosing_frames(frame: FrameRecord | None) -> Iterator[FrameRecord]:
    """A frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.parent


def module_around(frame: FrameRecord | None) -> OwnerRecord | None:
    """The innermost module that is running in a frame or its callers."""
    while frame is not None and frame.module is None:
        frame = frame.parent
    return None if frame is None else frame.module


class OpDetails(msgspec.Struct, gc=False):
    """The fields that only some operators need. They are kept apart so that the usual `OpRecord` is small."""

    keywords: tuple[str, ...] = ()  # the names of the last arguments
    writes: tuple[int, ...] = ()  # the versions that it overwrote
    results: tuple[int, ...] | None = None  # as in `graph.Op`; None for a single tensor
    internal: bool = False  # a detach by which autograd stores or fetches a tensor
    random: tuple[torch.Generator, torch.Tensor] | None = None  # its generator, and the generator's state before
    read: Any = None  # the Python number that it returned
    attributes: tuple[tuple[str, str], ...] = ()
    accumulates: TensorRecord | None = None  # the leaf whose `.grad` it sets


NO_DETAILS = OpDetails()


class OpRecord(msgspec.Struct, gc=False, eq=False):
    """One run of an operator. It becomes a `graph.Op`."""

    operator: Operator
    frame: FrameRecord
    instruction: int
    template: tuple[Any, ...]  # its arguments, from `flatten_args`
    inputs: tuple[int, ...]
    grad_mode: GradMode
    default_dtype: torch.dtype
    sequence_nr: int  # the number that the next autograd node would get
    freed: int  # how many storages had been freed before it
    details: OpDetails  # at first the shared `NO_DETAILS`, so write only to what `add_details` gives
    running: NodeKey | None = None  # the node that backward was running
    node: str | None = None  # the node that it made
    outputs: tuple[int, ...] = ()

    def add_details(self) -> OpDetails:
        """The record's own `OpDetails`, which may be written to."""
        if self.details is NO_DETAILS:
            self.details = OpDetails()
        return self.details

    def instruction_in(self, frame: FrameRecord) -> int | None:
        """The instruction of `frame` that led to this operator; None if it ran outside that call."""
        below, instruction = self.frame, self.instruction
        while below is not frame and below.parent is not None:
            below, instruction = below.parent, below.called_at
        return instruction if below is frame else None


class ModuleReturn(msgspec.Struct, gc=False):
    """The end of a module's call."""

    frame: FrameRecord
    moment: int
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]


class OptimizerRecord(msgspec.Struct, gc=False):
    """An optimizer that stepped, or that was at hand when backward ran. It becomes a `graph.Optimizer`."""

    owner: OwnerRecord
    parameters: list[int]  # addresses
    initial_rate: float | None
    misspelt: dict[int, str]  # by a parameter's address: the attribute that was set to False on it
    rates: list[float | None] = []  # one for each step
    has_state: bool = False
    has_weight_decay: bool = False
    frozen: set[int] = set()  # the parameters that had a gradient at a step, with `requires_grad` off
    scheduler: tuple[str, Site | None] | tuple[()] | None = None  # its class and line; () if none was found


class OptimizerStep(msgspec.Struct, gc=False):
    """The end of an optimizer's step."""

    frame: FrameRecord
    moment: int
    instruction: int
    optimizer: OwnerRecord


class TensorState(NamedTuple):
    """The tensor that a name led to at one moment, for comparing with what the name leads to later."""

    address: int
    storage: weakref.ref[Any]
    geometry: Geometry
    counter: int | None
    fingerprint: Fingerprint | None


class CaptureRecord(msgspec.Struct, gc=False):
    """A tensor from outside, as the code first used it. It becomes a `graph.Capture`."""

    tensor: TensorRecord
    path: Path | None
    role: Role
    by_ref: bool
    address: int
    counter: int | None
    has_history: bool
    moment: int
    memory: range | None = None  # the addresses of its data
    is_borrowed: bool = False  # NumPy, a mapped file or a DLPack capsule can reach its memory
    from_tensors: bool = False  # it may hold other tensors' data, taken without an operator
    fingerprint: Fingerprint | None = None
    is_plain: bool = False  # it can be rebuilt from its storage and geometry alone


class Scalar(NamedTuple):
    """A number, string or boolean that the code reads from outside."""

    path: Path
    value: Any
    is_capture: bool  # true for those that a cell reads. The others are not listed, and only replay checks them


class Bypass(NamedTuple):
    """A place where the user's code names a way to move data without an operator. It may not have run."""

    name: str
    writes: bool
    code: CodeType
    instruction: int


class StateRecord(msgspec.Struct, gc=False):
    """A parameter or buffer of a module that ran. It becomes a `graph.State`."""

    paths: list[Path]
    role: Role
    geometry: Geometry | None  # None while it is lazy
    dtype: torch.dtype
    device: str
    requires_grad: bool
    tensor: TensorRecord | None  # None if nothing used it
    memory: Hashable = None  # equal for states over the same memory; None if that is not known


class ResidentRecord(msgspec.Struct, gc=False):
    """State that no operator touched. It becomes a `graph.Resident` if its model took part."""

    path: Path
    role: Role
    nbytes: int
    device: str
    is_incidental: bool  # the traced code does not mention it: it was found by a search of all variables
    freed: int | None = None


class ErrorRecord(msgspec.Struct):
    """The exception that ended the traced code. It becomes a `graph.Failure`."""

    type: str
    message: str
    op: int | None = None
    frame: FrameRecord | None = None
    instruction: int = -1
    node: int | None = None  # the sequence number of the Function whose `backward` it came through
    operands: tuple[int, ...] = ()  # what the failing expression mentions
    module_inputs: dict[FrameRecord, tuple[int, ...]] = {}  # of the modules that it came through

    @property
    def is_raise_statement(self) -> bool:
        """Whether a `raise` or an `assert` outside torch raised it, so that its message can say anything."""
        if self.frame is None or self.frame.code.origin == "torch":
            return False
        return dis.opname[self.frame.code.code.co_code[self.instruction]] == "RAISE_VARARGS"


Activity = Literal["operator", "python", "loader", "iterator", "import", "compile", "overhead"]


class TimePlace(NamedTuple):
    """What the program is doing, and at which of the user's lines. Wall time is added up for each place."""

    activity: Activity
    lines: tuple[tuple[int, int], ...]  # the id of the code and the instruction of each user's frame, innermost first


class WaitRecord(NamedTuple):
    """A call that waits for a device, or would, and that is no operator."""

    cause: WaitCause
    on_device: bool
    caller: tuple[CodeType, int] | None  # the innermost code outside torch, and its instruction
    user: tuple[CodeType, int] | None  # the same for the user's own code
    frame: FrameRecord | None
    moment: int
