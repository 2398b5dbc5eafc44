"""The graph: what ran, as frozen records that refer to each other by position.

An id is a position in one of `Graph`'s tuples. A moment is the number of operators that had started by then, so
something freed at moment 7 was gone before operator 7 ran. `None` always means unknown or absent, never zero.
"""

from typing import Literal, NewType

import msgspec

Dim = int | str | None
Shape = tuple[Dim, ...]
Phase = Literal["forward", "backward", "recompute", "optimizer"]
Role = Literal["parameter", "buffer", "input", "constant", "activation", "gradient", "optimizer_state", "python"]
GradMode = Literal["on", "no_grad", "inference", "function"]  # "function": inside an autograd.Function's forward
CallKind = Literal["root", "statement", "module", "call", "function", "update", "if", "loop"]
# What torch was asked to do. "partial_backward" is `autograd.grad` or `backward(inputs=...)`, "scale" is
# `GradScaler.scale`, and "functional_call" marks the call of a module that runs on other weights than its own.
Action = Literal["backward", "partial_backward", "step", "zero_grad", "scale", "functional_call"]
# What ends a step: an optimizer's `step`, a hand-written update or, where there is neither, the model's next call.
StepKind = Literal["optimizer", "manual", "call"]
NonFinite = Literal["loss", "gradients", "output"]  # what `until="nan"` stopped at
FailureCause = Literal["no_gradient", "freed_graph", "inplace", "index", "device", "dtype", "shape", "out_of_memory"]
GapCause = Literal["thread", "numpy", "python", "kernel"]
# Why the host waits: for a value, a copy, a size that depends on data, a boolean mask's count, text, or on request.
WaitCause = Literal["read", "copy", "shape", "mask", "print", "synchronize"]
Severity = Literal["info", "warning", "error"]
Status = Literal["same", "mutated", "rebound", "gone"]
# Only `FindingKind.finding` makes these two types, so mypy rejects a `Finding` whose kind or cause was not declared.
DeclaredKind = NewType("DeclaredKind", str)
DeclaredCause = NewType("DeclaredCause", str)
UNNAMED_CELL = "cell"  # the `Graph.name` of a cell's trace that the user did not name


class Record(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Base of all plain data. Records hold no cycles, so the garbage collector can skip them."""


class Site(Record, frozen=True):
    """A line of source. `file` is a shortened path, or `cell 4` for a notebook cell."""

    file: str
    line: int
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


class Stats(Record, frozen=True):
    """A tensor's statistics. The first four cover its finite elements."""

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nans: int
    infs: int
    zeros: int


class Storage(Record, frozen=True):
    """A block of memory, which views share."""

    nbytes: int | None
    freed: int | None = None  # a moment; None if it outlived the trace


class Value(Record, frozen=True):
    """One version of one tensor. Read from a program file, it may be a non-tensor with only a `type`.

    A write makes a new version of every alias that is read afterwards. Such a version has the writer as its
    `producer` without being among the writer's outputs.
    """

    shape: Shape | None
    dtype: str | None
    stop_gradient: bool | None
    device: str | None
    role: Role = "activation"
    name: str | None = None
    producer: int | None = None  # None for a tensor from outside the trace
    nbytes: int | None = None
    storage: int | None = None
    offset: int | None = None
    strides: tuple[int, ...] | None = None
    version: int = 0  # recorded writes to its storage so far
    previous: int | None = None  # the version that this one replaced
    layout: str = "strided"
    type: str | None = None  # a tensor subclass, or the type of a non-tensor
    placement: str | None = None  # of a distributed tensor, whose `shape` is the global one
    local_shape: Shape | None = None
    stats: Stats | None = None


class Op(Record, frozen=True):
    """One run of one operator."""

    name: str  # aten.addmm.default
    call: int  # the innermost enclosing call
    inputs: tuple[int, ...] = ()
    operands: tuple[str, ...] = ()  # the schema argument of each input; the members of a list repeat its name
    outputs: tuple[int, ...] = ()  # returned tensors, then new versions of inputs written but not returned
    results: tuple[int, ...] = ()  # the position among the schema's returns of each returned tensor
    writes: tuple[int, ...] = ()  # the inputs whose data it overwrote
    attributes: tuple[tuple[str, str], ...] = ()  # its other arguments as (name, text); see `graph/arguments.py`
    phase: Phase = "forward"
    grad_mode: GradMode = "on"
    site: int | None = None  # the innermost frame outside torch
    user_site: int | None = None  # the innermost frame outside any installed library
    node: str | None = None  # the autograd node that it made or, in backward, that ran it
    forward_op: int | None = None  # in backward, the operator being differentiated
    view: bool = False  # its outputs are views of its input
    internal: bool = False  # a detach by which autograd stores or fetches a tensor; it cuts no gradient
    opaque: bool = False  # its autograd node does not show what it saved
    flops: int | None = None
    seconds: float | None = None
    expression: int | None = None  # an id for the expression at `user_site`, equal for all its runs
    read: float | None = None  # the finite float that it handed to Python, as `.item()` does
    backward_site: int | None = None  # in backward, the user's own line, since `user_site` is the forward operator's
    graph: int | None = None  # with `compile=True`, the graph that Dynamo captured it in, counted from 1


class Call(Record, frozen=True):
    """A node of the call tree. Call 0 is the root, and a parent comes before its children.

    Backward mirrors the forward calls under the call that started it, and an optimizer's step is divided by module
    and parameter (kind `update`), so the operators of a call need not be consecutive. A call may hold none.
    """

    kind: CallKind
    name: str  # a module's or Function's class, a statement's text, `F.gelu`, `@`, a parameter's last name
    parent: int | None
    start: int  # the moment it began
    module: str | None = None  # the path of this module, or of the nearest one around it
    phase: Phase = "forward"
    site: int | None = None  # where it was called from
    method: str | None = None  # how a module was entered, if not by calling it or its `forward`
    forward_call: int | None = None  # in backward, the call being mirrored
    inputs: tuple[int | None, ...] = ()  # a module's tensor arguments, a Function's by position, backward's roots
    outputs: tuple[int | None, ...] = ()  # what it returned. None stands for a non-tensor or an unrecorded tensor
    action: Action | None = None
    in_library: bool = False  # a function, or a module's other method, of an installed package but torch
    training: bool | None = None  # a module's mode when it was called
    dropout: float | None = None  # the rate at which a module of torch's drops units in training mode, if above 0
    clips: bool = False  # it is `clip_grad_norm_` or `clip_grad_value_`
    wall_seconds: float | None = None  # from its start to its return, without the recorder's own work
    samples: bool = False  # it is the `sample` method of one of torch's distributions
    is_raise: bool = False  # it stands for a `raise`, an `assert` or other failing code that calls nothing


class Save(Record, frozen=True):
    """A tensor that autograd was seen to hold for backward."""

    op: int  # the operator that saved it, or a Function's last operator, or a checkpoint's first
    name: str  # autograd's name for it: `self`, `result1`, `tensors[0]`, `ctx.mask`
    value: int
    released: int | None = None  # the moment backward released it; its graph may have been freed sooner
    call: int | None = None  # the Function or checkpoint call that holds the tensor, if no single operator does


class State(Record, frozen=True):
    """A distinct parameter or buffer of the modules that ran, used or not."""

    name: str
    role: Literal["parameter", "buffer"]
    module: str | None
    shape: Shape | None  # None while a lazy module has not run
    dtype: str
    device: str
    stop_gradient: bool
    numel: int | None
    nbytes: int | None
    tied_to: tuple[str, ...] = ()  # its other names
    values: tuple[int, ...] = ()  # its versions in order; none if it was never touched
    gradient: int | None = None  # the last value that backward left in its `.grad`
    in_optimizer: bool | None = None  # None if no optimizer stepped
    # Whether an optimizer that did not step holds it, as in a GAN. Saved files call this field `spoken_for`.
    in_other_optimizer: bool = msgspec.field(default=False, name="spoken_for")
    alias_of: str | None = None  # an earlier state over the same memory, as after `b.weight.data = a.weight.data`


class Capture(Record, frozen=True):
    """Something that the traced code used but did not make, in order of first use."""

    name: str
    role: Role
    by_ref: bool  # `name` is an expression that evaluates to it; otherwise `name` is only a description
    value: int | None = None  # the placeholder that stands for it; None for a Python value
    defined_in: str | None = None
    text: str | None = None  # a Python value's repr
    has_history: bool = False  # it has a `grad_fn` from before the trace
    from_tensors: bool = False  # it may hold other tensors' numbers, as `torch.tensor([a, b])` does


class Gap(Record, frozen=True):
    """Work that the recorder could not see, between the `sources` it may have read and the `value` it made."""

    cause: GapCause
    value: int
    op: int  # the first operator to read `value`
    sources: tuple[int, ...] = ()


class Finding(Record, frozen=True):
    """A problem, or a fact about the trace that the reader should know. `graph/findings.py` declares the kinds."""

    kind: DeclaredKind
    severity: Severity
    message: str
    subject: str | None = None
    cause: DeclaredCause | None = None
    op: int | None = None
    module: str | None = None
    site: int | None = None


class Failure(Record, frozen=True):
    """The exception that ended the traced code."""

    type: str
    message: str
    call: int  # the innermost call that the exception came through
    op: int | None = None  # the operator that raised it, which then has inputs and no outputs
    site: int | None = None
    forward_op: int | None = None  # in backward, the operator whose gradient was being computed
    cause: FailureCause | None = None
    saved_shape: Shape | None = None  # for the cause `inplace`, the shape of the saved tensor that was overwritten
    requested_bytes: int | None = None  # for the cause `out_of_memory`, as the allocator rounded it


class Need(Record, frozen=True):
    """An operand whose data some gradient formula reads."""

    side: Literal["input", "output"]
    index: int  # among the schema's arguments or returns, or a Function's arguments after `ctx`
    only_for: tuple[str, ...] = ()  # read only if one of these inputs needs a gradient; empty for always


class Rule(Record, frozen=True):
    """What the gradient of an operator or an autograd.Function reads. Tensor operands not in `needs` are unused."""

    inputs: tuple[tuple[int, str], ...]  # the position and name of each tensor operand
    outputs: tuple[tuple[int, str], ...]
    needs: tuple[Need, ...] = ()
    differentiable: tuple[str, ...] = ()  # the inputs that can get a gradient
    unread: tuple[str, ...] = ()  # what a Function saves and never reads, as `Save.name`s
    doubt: str | None = None  # why a Function's source could not be analysed; every operand then counts as needed


class Observation(Record, frozen=True):
    """What an experiment on the live tensors found, for a check to judge. See `runtime/replay/experiments`."""

    name: str
    op: int | None = None
    values: tuple[int, ...] = ()
    numbers: tuple[tuple[str, float | None], ...] = ()  # None stands for a number that is not finite
    skipped: str | None = None  # why the experiment could not be made

    def number(self, name: str) -> float | None:
        """The number of that name, if there is one."""
        return dict(self.numbers).get(name)


class Step(Record, frozen=True):
    """One step of a loop. It begins where the one before it ends."""

    number: int  # counted from 1 since the traced code began, recorded or not
    end: int  # a moment
    kind: StepKind = "optimizer"


class Update(Record, frozen=True):
    """One call of an optimizer's `step`."""

    end: int  # a moment
    rate: float | None = None  # the largest learning rate among the groups
    site: int | None = None  # the user's line


class Optimizer(Record, frozen=True):
    """An optimizer, and its steps within the trace."""

    name: str
    type: str
    parameters: tuple[str, ...] = ()  # the names of the states that it holds
    updates: tuple[Update, ...] = ()
    initial_rate: float | None = None  # the one that it was built with, or that its scheduler starts from
    has_state: bool = False  # such as momentum
    has_weight_decay: bool = False
    frozen: tuple[str, ...] = ()  # the parameters that had a `.grad` at a step, with `requires_grad` off
    marked_frozen: tuple[tuple[str, str], ...] = ()  # a parameter, and an attribute set to False that freezes nothing
    scheduler: str | None = None  # its class. It is looked for only once the rate is nearly zero
    scheduler_site: int | None = None


class StepMetrics(Record, frozen=True):
    """What `until="nan"` measured in one step."""

    step: int
    loss: float | None = None  # the sum over the step's backward passes, without a GradScaler's scale
    gradient_norm: float | None = None  # the 2-norm of all gradients, before any clipping
    optimizer: str | None = None


class Resident(Record, frozen=True):
    """The storage of a parameter, buffer, gradient or optimizer's state that no operator touched."""

    name: str
    role: Role
    nbytes: int
    device: str
    freed: int | None = None  # a moment


class ZeroGrad(Record, frozen=True):
    """A call of an optimizer's `zero_grad`, which need not run any operator."""

    moment: int
    set_to_none: bool = True


class AllocatorReading(Record, frozen=True):
    """The bytes that a device's allocator had handed out, for the whole process, when the recording ended."""

    device: str
    allocated: int
    peak: int | None = None
    is_peak_earlier: bool = False  # `peak` was reached before the recording began
    reserved: int | None = None


class MemoryFacts(Record, frozen=True):
    """What the peak of memory depends on, beyond `Graph.storages`."""

    residents: tuple[Resident, ...] = ()
    gradients: tuple[int, ...] = ()  # the storages that were some tensor's `.grad`
    zero_grads: tuple[ZeroGrad, ...] = ()
    holders: tuple[tuple[str, int], ...] = ()  # a variable or a container inside it, and a value that it held
    allocators: tuple[AllocatorReading, ...] = ()
    was_resized: bool = False  # some storage changed its size without an operator, as sharding does


class Wait(Record, frozen=True):
    """The host waited for a device. If everything ran on the CPU, it would have on a GPU."""

    cause: WaitCause
    moment: int
    call: int  # the innermost call around it that has a box
    site: int | None = None  # the user's line
    expression: int | None = None  # as in `Op`
    op: int | None = None  # None if no operator stands for it


class LineTime(Record, frozen=True):
    """The seconds that passed in one line of the user's code, without those of other lines that it called."""

    site: int | None  # None outside the user's code
    indent: int = 0
    operators: float = 0.0  # on the host, so for a GPU's kernels only the launch and any wait
    python: float = 0.0
    data: float = 0.0  # in a DataLoader or another iterator
    importing: float = 0.0
    compiling: float = 0.0
    total: float = 0.0  # with the lines that it called
    function: str | None = None  # the function that the line is in; None in the traced block itself

    @property
    def wall(self) -> float:
        """The line's own seconds, without the lines that it called."""
        return self.operators + self.python + self.data + self.importing + self.compiling


class Timing(Record, frozen=True):
    """Where the wall time went. The lines' own seconds and the overhead add up to all that passed."""

    lines: tuple[LineTime, ...] = ()
    overhead: float = 0.0  # the seconds that recording itself took
    is_sampled: bool = False  # a profiler held Python's profile function, so only samples and operators were seen


class CompilerEvent(Record, frozen=True):
    """Dynamo ended a graph early, left a function uncompiled, or compiled one again because a guard failed."""

    kind: Literal["break", "skip", "recompile"]
    reason: str
    site: int | None = None
    graph: int | None = None  # the compiled graph that the break ended


class Compilation(Record, frozen=True):
    """What Dynamo captured."""

    graphs: int = 0
    events: tuple[CompilerEvent, ...] = ()


class Graph(Record, frozen=True):
    """Everything that is known about one run or one program."""

    name: str
    calls: tuple[Call, ...]
    ops: tuple[Op, ...] = ()
    values: tuple[Value, ...] = ()
    storages: tuple[Storage, ...] = ()
    sites: tuple[Site, ...] = ()
    saves: tuple[Save, ...] = ()
    states: tuple[State, ...] = ()
    captures: tuple[Capture, ...] = ()
    gaps: tuple[Gap, ...] = ()
    variables: tuple[tuple[str, int], ...] = ()  # what the code left in variables: (`loss`, id), (`out.logits`, id)
    rules: tuple[tuple[str, Rule], ...] = ()  # by operator name, and by the name of a Function's calls
    findings: tuple[Finding, ...] = ()  # those that need the recorder's log; `analysis.findings` adds the rest
    failure: Failure | None = None
    origin: str = "run"  # or `meta`, `torchscript`, `export`, `fx`
    checked: bool = False  # it was recorded with `check=True`
    observations: tuple[Observation, ...] = ()
    steps: tuple[Step, ...] = ()  # none in a program that was only read, or in a file of an earlier release
    optimizers: tuple[Optimizer, ...] = ()  # none in a file of an earlier release
    history: tuple[StepMetrics, ...] = ()  # the latest steps one by one, and a selection of the earlier ones
    memory: MemoryFacts | None = None  # None in a program that was only read, or in a file of an earlier release
    waits: tuple[Wait, ...] | None = None  # without `timing`, only the waits that are operators
    timing: Timing | None = None
    compilation: Compilation | None = None

    @property
    def is_truncated(self) -> bool:
        """Whether the code ran on after recording had stopped."""
        return any(finding.kind == "truncated" for finding in self.findings)
