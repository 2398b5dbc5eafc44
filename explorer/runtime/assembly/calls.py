"""From frame records to the tree of calls that the user would recognise."""

from collections import Counter
from types import CodeType
from typing import Any

import msgspec
from msgspec.structs import replace

from explorer.graph.flow import enclosing_calls
from explorer.graph.model import Action, Call, CallKind, Phase, Site
from explorer.runtime._torch.dynamo import RESUME_PREFIX
from explorer.runtime.core.paths import text_of
from explorer.runtime.core.source import source_of
from explorer.runtime.recording.records import (
    GRAPH_FRAME,
    FrameRecord,
    FunctionCall,
    OptimizerStep,
    OwnerRecord,
    enclosing_frames,
)

_INLINE = frozenset({"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<module>", GRAPH_FRAME})
_GENERATED = "GeneratedBackwardFor_"  # the Function behind a library's custom operator


class CallContext(msgspec.Struct, gc=False):
    """The call, phase, module and line that the code in one frame, or at one of its instructions, belongs to."""

    call: int
    phase: Phase
    module: OwnerRecord | None = None
    site: int | None = None
    user_site: int | None = None
    label_from: tuple[FrameRecord, int] | None = None  # the instruction whose source labels the next box
    shows_calls: bool = False  # this frame's own expressions get boxes
    is_entering: bool = False  # between a box's start and the first function that is its body
    expression: int | None = None  # which expression of the user's is at `user_site`
    action: Action | None = None  # for the next module that is called


class CallTree:
    """The calls of a graph. They are added as `locate` is asked for the call of each operator, in running order."""

    def __init__(self, name: str) -> None:
        self.calls: list[Call] = [Call("root", name, None, 0)]
        self.sites: dict[Site, int] = {}
        self.function_calls: dict[int, FunctionCall] = {}  # by call
        self.moment = 0
        self.differentiating: int | None = None  # the forward call whose gradient the engine is computing
        self.module_calls: dict[FrameRecord, int] = {}  # the call that each module's frame began
        self.opened: dict[FrameRecord, int] = {}  # the call that each frame began, if it began one
        self._contexts: dict[FrameRecord, CallContext] = {}
        self._expressions: dict[tuple[int, int], tuple[int | None, str | None]] = {}
        self._positions: dict[tuple[int, object], int] = {}  # numbers the user's expressions
        self._mirrors: dict[tuple[int, int], int] = {}
        self._last_calls: dict[FrameRecord, tuple[int, int]] = {}  # by frame: its latest instruction and call
        # The latest statement of the traced block: its source, its latest instruction and callee, and its call.
        self._statement: tuple[Any, int, FrameRecord | None, int] = (None, -1, None, 0)
        self._children: dict[OwnerRecord, dict[OwnerRecord, list[str]]] = {}
        self._call_counts: Counter[tuple[int, OwnerRecord]] = Counter()

    def locate(
        self, frame: FrameRecord, instruction: int, operator: str | None, *, at_raise: bool = False
    ) -> tuple[int, CallContext]:
        """The call that an operator at this instruction belongs to. Without source it is named after `operator`.

        `operator` is None for an exception that no operator raised. `at_raise` says that the instruction is a `raise`.
        """
        context = self._context_at(frame, instruction, None)
        if context.label_from is None:
            return context.call, context
        frame, at = context.label_from
        # The operators of one expression share a box, unless something else came between them.
        call = len(self.calls) - 1
        if self._last_calls.get(frame) != (at, call):
            site, label = self._site_and_label(frame, at)
            if at_raise:  # Python 3.11 gives a failing `assert` the position of its comparison
                label = None
            name = label or (operator.split(".")[1] if operator else "raise")
            call = self.add("call", name, context.call, context.phase, site=site, is_raise=not (label or operator))
            self._last_calls[frame] = at, call
        return call, context

    def add_idle_step(self, step: OptimizerStep) -> None:
        """Add the call of an optimizer's step that issued no operator."""
        context = self._context_at(step.frame, step.instruction, step.frame)
        name = self._call_name(step.frame, context, f"{text_of(step.optimizer.path)}.step")
        self.add("call", f"{name}()", context.call, "optimizer", site=context.site, action="step")

    def context_of(self, frame: FrameRecord) -> CallContext:
        """The context of all the code in a frame."""
        pending = []
        above: FrameRecord | None = frame
        while above is not None and above not in self._contexts:
            pending.append(above)
            above = above.parent
        for frame in reversed(pending):
            self._contexts[frame] = self._enter(frame)
        return self._contexts[frame]

    def add(self, kind: CallKind, name: str, parent: int, phase: Phase, module: str | None = None, **more: Any) -> int:
        """Add a call, inside its parent's module unless it names another."""
        self.calls.append(Call(kind, name, parent, self.moment, module or self.calls[parent].module, phase, **more))
        return len(self.calls) - 1

    def mirror(self, under: int, forward: int) -> int:
        """The call in backward that mirrors a forward call, below the call `under` that started backward."""
        if (under, forward) not in self._mirrors:
            shared = set(enclosing_calls(self.calls, under))
            mirrored = under
            for index in reversed([index for index in enclosing_calls(self.calls, forward) if index not in shared]):
                call = self.calls[index]
                if call.kind == "statement":
                    continue
                if (under, index) not in self._mirrors:
                    self._mirrors[under, index] = self.add(
                        call.kind, call.name, mirrored, "backward", call.module, site=call.site, forward_call=index
                    )
                mirrored = self._mirrors[under, index]
            self._mirrors[under, forward] = mirrored
        return self._mirrors[under, forward]

    def site_id(self, site: Site) -> int:
        """A site's id, which is new if the site is."""
        return self.sites.setdefault(site, len(self.sites))

    def expression_at(self, code: CodeType, instruction: int) -> tuple[int | None, int]:
        """The site of an instruction of the user's, and the number of its expression."""
        site = source_of(code).expression(instruction).site
        return None if site is None else self.site_id(site), self._expression_number(code, instruction)

    def _site_and_label(self, frame: FrameRecord, instruction: int) -> tuple[int | None, str | None]:
        key = id(frame.code), instruction
        if key not in self._expressions:
            site, _, label, _ = source_of(frame.code.code).expression(instruction)
            self._expressions[key] = None if site is None else self.site_id(site), label
        return self._expressions[key]

    def _context_at(self, frame: FrameRecord, instruction: int, callee: FrameRecord | None) -> CallContext:
        """The context at one instruction of a frame, which is running an operator or calling `callee`."""
        context = self._contexts.get(frame) or self.context_of(frame)
        code = frame.code
        if code.kind == "engine" and self.differentiating is not None:
            return replace(context, call=self.mirror(context.call, self.differentiating))
        if code.origin in ("torch", "machinery"):
            return (
                replace(context, label_from=(frame, instruction), is_entering=False) if context.shows_calls else context
            )
        site = self._site_and_label(frame, instruction)[0]
        if callee is not None and code.origin == "library" and code.is_decorator:  # its line would say nothing
            site = context.site
        user_site, expression = context.user_site, context.expression
        if code.origin == "user":
            user_site, expression = site, self._expression_number(code.code, instruction)
        call = self._statement_at(frame, instruction, callee) if code.kind == "root" else context.call
        if context.shows_calls or (callee is None and context.phase != "optimizer"):
            return CallContext(
                call, context.phase, context.module, site, user_site, (frame, instruction), expression=expression
            )
        return replace(context, call=call, site=site, user_site=user_site, shows_calls=False, expression=expression)

    def _expression_number(self, code: CodeType, instruction: int) -> int:
        """An expression's number. It goes by position, since Python may run one call from two instructions."""
        key = id(code), source_of(code).position(instruction)
        return self._positions.setdefault(key, len(self._positions))

    def _statement_at(self, frame: FrameRecord, instruction: int, callee: FrameRecord | None) -> int:
        statement = source_of(frame.code.code).statement(instruction)
        if statement is None:
            return 0
        last, last_instruction, last_callee, call = self._statement
        again = instruction < last_instruction or (instruction == last_instruction and callee is not last_callee)
        if statement != last or again:  # a loop runs a statement anew
            site = self.site_id(statement[0])
            call = self.add("statement", statement[1], 0, "forward", site=site)
        self._statement = statement, instruction, callee, call
        return call

    def _enter(self, frame: FrameRecord) -> CallContext:
        """The context of a frame that is seen for the first time. If the frame begins a call, this adds the call."""
        code, function_call = frame.code, frame.function_call
        if code.kind == "root" or frame.parent is None:
            return CallContext(0, "forward", shows_calls=code.origin != "machinery")
        caller = self._context_at(frame.parent, frame.called_at, frame)
        context, count = replace(caller, shows_calls=False), len(self.calls)
        if frame.module is not None and self._begins_module(frame, caller):
            self._open_module(frame, frame.module, context)
        elif function_call is not None and function_call.function is not None:
            self._open_call(context, "function", function_call.function.__name__.removeprefix(_GENERATED))
        elif (optimizer := _optimizer_name(frame)) and caller.phase != "optimizer":
            context.phase = "optimizer"
            action: Action | None = "zero_grad" if code.code.co_name == "zero_grad" else "step"
            self._open_call(
                context, "call", f"{self._call_name(frame, caller, f'{optimizer}.{action}')}()", action=action
            )
        elif code.kind == "backward" and not (caller.phase == "backward" and caller.is_entering):
            context.phase = "backward"
            self._open_call(
                context, "call", f"{self._call_name(frame, caller, code.code.co_name)}()", action=frame.action
            )
        elif code.kind == "engine":
            context.phase, context.label_from, context.is_entering = "backward", None, False
            self.calls[context.call] = replace(self.calls[context.call], inputs=frame.roots)
        elif code.kind == "recompute":
            context.phase = "recompute"
            context.call = self._checkpoint_around(context.call)
        elif code.kind == "functional_call":
            context.action = "functional_call"
        elif caller.phase == "optimizer":
            if _is_closure(frame):
                context.phase, context.module = "forward", None  # so a method of the stepping module gets a box
                self._open_call(
                    context,
                    "call",
                    self._call_name(frame, caller, code.code.co_name),
                    in_library=code.origin != "user",
                )
        elif self._begins_function(frame, caller):
            name, action = self._call_name(frame, caller, code.code.co_name), "scale" if code.kind == "scale" else None
            in_library, clips = code.origin == "library", code.kind == "clip"
            samples = code.origin == "torch" and code.code.co_name == "sample"
            self._open_call(context, "call", name, action=action, in_library=in_library, clips=clips, samples=samples)
        if context.call >= count:
            self.opened[frame] = context.call
        if function_call is not None:
            self.function_calls[context.call] = function_call
            self.calls[context.call] = replace(self.calls[context.call], inputs=tuple(function_call.inputs))
        if not code.is_wrapper and context.phase != "optimizer":
            # Of torch's own code, only a module that has parts is worth seeing inside.
            composite = frame.module is not None and bool(frame.module.children)
            context.shows_calls = code.origin != "torch" or composite
        return context

    def _begins_module(self, frame: FrameRecord, caller: CallContext) -> bool:
        if frame.code.kind == "module" or frame.module is not caller.module:
            return True
        above = frame.parent
        while frame.code.code.co_name == "forward" and above is not None and above.code.kind != "module":
            if above.code is frame.code and above.module is frame.module:  # `self.forward` from within itself
                return True
            above = above.parent
        return False

    def _begins_function(self, frame: FrameRecord, caller: CallContext) -> bool:
        code = frame.code
        if code.kind in ("checkpoint", "scale", "clip"):
            return True
        if code.is_wrapper or code.code.co_name in _INLINE or code.code.co_name.startswith(RESUME_PREFIX):
            return False
        if code.origin == "torch":
            return caller.label_from is not None
        in_function = self.calls[caller.call].kind == "function" and code.code.co_name in ("forward", "backward")
        return not (caller.is_entering or (in_function and caller.label_from is None))

    def _open_call(
        self, context: CallContext, kind: CallKind, name: str, module: str | None = None, **more: Any
    ) -> None:
        context.call = self.add(kind, name, context.call, context.phase, module, site=context.site, **more)
        context.label_from = None
        context.is_entering = kind != "call" or context.phase == "backward"

    def _open_module(self, frame: FrameRecord, module: OwnerRecord, context: CallContext) -> None:
        if context.phase != "forward":
            context.phase = "forward" if context.phase == "optimizer" else "recompute"
        method: str | None = frame.code.code.co_name
        if frame.code.kind == "module" or method in ("forward", "__call__"):
            method = None
        path, in_library = self._module_path(module, context), method is not None and frame.code.origin == "library"
        training = frame.training if type(frame.training) is bool else None  # frozen TorchScript has no mode
        more = {"in_library": in_library, "training": training, "dropout": module.dropout}
        self._open_call(context, "module", module.type, path, method=method, action=context.action, **more)
        context.module, context.action = module, None
        self.module_calls[frame] = context.call

    def _module_path(self, module: OwnerRecord, caller: CallContext) -> str:
        """A module's path by way of the module that calls it, since it may have several."""
        around = self.calls[caller.call].module
        if caller.module is module and around:
            return around
        if caller.module is not None and (names := self._descendant_names(caller.module).get(module)):
            if len(names) > 1:  # registered twice, as in `Sequential(layer, act, layer)`
                self._call_counts[caller.call, module] += 1
            return f"{around}.{names[(self._call_counts[caller.call, module] - 1) % len(names)]}"
        if module.path.step == "unnamed" and around:
            written = self._site_and_label(*caller.label_from)[1] if caller.label_from else None
            return f"{around}.<{(written or module.type).rpartition('.')[2]}>"
        return text_of(module.path)

    def _descendant_names(self, module: OwnerRecord) -> dict[OwnerRecord, list[str]]:
        """The names of a module's descendants, through children that did not run, such as a ModuleList."""
        if module not in self._children:
            names: dict[OwnerRecord, list[str]] = {}
            queue = list(module.children or ())
            for name, child in queue:
                if not child.ran and child not in names:
                    queue += [(f"{name}.{inner}", below) for inner, below in child.children or ()]
                names.setdefault(child, []).append(name)
            self._children[module] = names
        return self._children[module]

    def _call_name(self, frame: FrameRecord, caller: CallContext, fallback: str) -> str:
        """A function of torch's is named by what its caller wrote. Any other function keeps its own name."""
        written = self._site_and_label(*caller.label_from)[1] if caller.label_from else None
        is_method = frame.module is not None or frame.optimizer is not None
        is_named = frame.code.origin != "torch" and frame.code.code.co_name.isidentifier() and not is_method
        return fallback if is_named and not fallback.startswith("__") else written or fallback

    def _checkpoint_around(self, mirrored: int) -> int:
        """The call in backward that mirrors the checkpoint whose inside asked for a recomputation."""
        around = enclosing_calls(self.calls, mirrored)
        return next((index for index in around if self.calls[index].forward_call in self.function_calls), mirrored)


def _is_closure(frame: FrameRecord) -> bool:
    """Whether a frame inside an optimizer's step computes the loss, as under LBFGS or Lightning."""
    code = frame.code
    if any(above.closure is code.code for above in enclosing_frames(frame.parent)):
        return True
    # An optimizer may call its closure by any name, and only a closure takes no arguments.
    takes_nothing = code.code.co_argcount == 0 and not code.is_wrapper and code.code.co_name not in _INLINE
    return takes_nothing and code.origin == "user"


def _optimizer_name(frame: FrameRecord) -> str | None:
    """The name of the optimizer, or of the GradScaler around one, whose method a frame runs."""
    if frame.optimizer is not None:
        return text_of(frame.optimizer.path)
    return "GradScaler" if frame.code.kind == "step" else None
