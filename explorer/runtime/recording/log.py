"""`RecordingLog`: all that a recording hands to assembly and replay. Each tracker fills one part of it."""

from collections import defaultdict
from types import CodeType
from typing import Any

import msgspec

from explorer.graph.model import AllocatorReading, Gap, NonFinite, Stats, StepKind, StepMetrics, ZeroGrad
from explorer.runtime._torch.autograd import NodeKey
from explorer.runtime._torch.dynamo import Verdict
from explorer.runtime.core.copies import Copies
from explorer.runtime.core.fingerprints import Fingerprint
from explorer.runtime.core.paths import Path
from explorer.runtime.core.scope import Scope
from explorer.runtime.core.tensors import StorageRecord, TensorRecord
from explorer.runtime.recording.options import Options
from explorer.runtime.recording.records import (
    Bypass,
    CaptureRecord,
    CodeRecord,
    ErrorRecord,
    FrameRecord,
    FunctionCall,
    ModuleReturn,
    OpRecord,
    OptimizerRecord,
    OptimizerStep,
    OwnerRecord,
    ResidentRecord,
    Scalar,
    StateRecord,
    TensorState,
    TimePlace,
    WaitRecord,
)


class AutogradLog(msgspec.Struct):
    """The autograd nodes: which operator made each, what it holds, and when it let go."""

    made_by: dict[NodeKey, int] = {}
    saves: list[tuple[int, str, int]] = []  # operator, autograd's name for the tensor, and the tensor
    released: dict[NodeKey, int] = {}  # moments
    function_calls: dict[int, FunctionCall] = {}  # by their node's sequence number


class CaptureLog(msgspec.Struct):
    """The tensors from outside."""

    copies: Copies  # of those that have no name, or that the code overwrote
    records: list[CaptureRecord] = []
    gaps: list[Gap] = []
    # By tensor id, for those that the code may have changed: how it left them. None if the name led to no tensor.
    at_end: dict[int, TensorState | None] = {}
    results: dict[int, Fingerprint] = {}  # by storage id, of what the code left in variables, gradients and weights


class CodeLog(msgspec.Struct):
    """What the user's functions read apart from their arguments."""

    scalars: dict[str, Scalar] = {}
    scalars_at_end: dict[str, Any] = {}  # each one's `summary_of`, or None if its name was gone
    objects: dict[str, tuple[Path, Any]] = {}  # other Python values that it read and left alone, with their summaries
    scalars_read: dict[CodeRecord, list[str]] = {}
    global_tensors: dict[CodeRecord, dict[int, Path]] = {}  # by the tensor's address
    bypasses: list[Bypass] = []


class StateLog(msgspec.Struct):
    """The parameters and buffers of the modules that ran, by address, and what optimizers did with them."""

    records: dict[int, StateRecord] = {}
    replaced: list[StateRecord] = []  # earlier readings, also of tensors that have since died
    gradients: dict[int, int] = {}  # the tensor in each `.grad`
    stepped: set[int] | None = None  # what optimizers held when they stepped; None if none did
    in_other_optimizers: set[int] = set()
    optimizer_state: list[tuple[Path, int]] = []
    settings: list[tuple[OwnerRecord, dict[str, Any]]] = []  # from `settings_of`, at the end


class VariableLog(msgspec.Struct):
    """What the code left in variables."""

    tensors: list[tuple[Path, int]] = []
    structures: dict[str, tuple[Any, list[Any]]] = {}  # for a container: its pytree spec, and its leaves


class WallLog(msgspec.Struct):
    """Where the wall time went, in seconds."""

    first_instruction: int = 0  # of the traced block
    seconds: dict[TimePlace, float] = msgspec.field(default_factory=lambda: defaultdict(float))
    calls: dict[FrameRecord, float] = msgspec.field(default_factory=lambda: defaultdict(float))
    codes: dict[int, CodeType] = {}  # of the places, by id
    waits: list[WaitRecord] = []
    overhead: float = 0.0
    is_sampled: bool = False


class CompileLog(msgspec.Struct):
    """What Dynamo captured."""

    graph_count: int = 0
    verdicts: list[Verdict] = []


class MeasureLog(msgspec.Struct):
    """What is recorded only on request."""

    stats: dict[int, Stats | None] = {}  # by tensor id
    seconds: dict[int, float] = {}  # by operator id
    kept: Copies | None = None
    unmatched_globs: list[str] = []
    wall: WallLog | None = None
    graph_runs: list[tuple[int, range]] = []  # a compiled graph's number, and the operators of one run of it


class LoopLog(msgspec.Struct):
    """How the recorded steps lie among all that ran."""

    first: int = 1  # the number of the first recorded step
    count: int = 0  # of the steps that ended, recorded or not
    kind: StepKind = "call"
    optimizers: dict[int, int] = {}  # by step, near the recorded ones: a number that is the same for one optimizer
    was_stopped: bool = False  # by `stop`
    # The rest is for `until`.
    non_finite: NonFinite | None = None
    was_interrupted: bool = False
    has_raised: bool = False
    has_bad_weights: bool = False  # when the code ended, though each loss and gradient was finite
    has_measured: bool = False  # there was a loss or a gradient to watch
    skipped: int = 0  # steps that a GradScaler skipped
    history: tuple[StepMetrics, ...] = ()
    before: "RecordingLog | None" = None  # the step before the one that was not finite, or that raised


class MemoryLog(msgspec.Struct):
    """What the peak of memory depends on, beyond the storages that operators touched."""

    residents: list[ResidentRecord] = []
    zero_grads: list[ZeroGrad] = []
    holders: list[tuple[Path, int]] = []  # where a loop has put the tensors that it made
    allocators: list[AllocatorReading] = []
    was_resized: bool = False


class RecordingLog(msgspec.Struct, kw_only=True):
    """Plain records of one recording. It holds no frame, and no tensor, module or optimizer of the user's."""

    options: Options
    scope: Scope
    ops: list[OpRecord]
    tensors: list[TensorRecord]
    storages: list[StorageRecord]
    freed: list[int | None]  # storage ids, in the order they died; None for one that no operator touched
    owners: list[OwnerRecord]
    returns: list[ModuleReturn]
    steps: list[OptimizerStep]
    autograd: AutogradLog
    captures: CaptureLog
    code: CodeLog
    states: StateLog
    variables: VariableLog
    measures: MeasureLog
    memory: MemoryLog
    is_truncated: bool
    error: ErrorRecord | None = None
    faults: list[tuple[int, str]] = []  # the recorder's own exceptions, each with its moment
    loop: LoopLog = msgspec.field(default_factory=LoopLog)
    ran_compiled_code: bool = False
    optimizers: list[OptimizerRecord] = []
    compiled: CompileLog | None = None
