"""The reasons to refuse a replay: ways in which the real code would not follow the recorded operators."""

import ast
import dis
import functools
import itertools
import sys
from collections.abc import Collection, Iterator, Mapping
from types import CodeType
from typing import Any

import torch

from explorer.graph.model import Graph
from explorer.runtime.assembly.recipes import Recipe
from explorer.runtime.core.paths import root_of, text_of
from explorer.runtime.core.scope import resolve
from explorer.runtime.core.settings import STRUCTURE, settings_of, summary_at, summary_of
from explorer.runtime.core.source import source_of
from explorer.runtime.recording.log import RecordingLog
from explorer.runtime.recording.records import TO_NUMPY, Bypass, CaptureRecord, OpRecord, OwnerRecord
from explorer.runtime.replay.plan import ReplayPlan
from explorer.runtime.replay.reads import ReadUse, use_of
from explorer.runtime.replay.wording import op_text

_Instruction = tuple[CodeType, int]


class Vetting:
    """What Python did between a recording's operators, and what that means for running them again."""

    def __init__(self, log: RecordingLog, graph: Graph, recipes: list[Recipe]) -> None:
        self._graph, self._recipes = graph, recipes
        self._scope, self._code, self._settings = log.scope, log.code, log.states.settings
        # The variable at the start of each name in `Graph.variables`, such as `out` for `out.logits`.
        self.assigned_names = [root_of(path).key for path, _ in log.variables.tensors]
        self._global_names = {
            name for each in log.code.global_tensors for name in (*each.code.co_names, *each.code.co_freevars)
        }
        records = log.ops
        # What each operator such as `item` handed to Python.
        self.reads = {op: record.details.read for op, record in enumerate(records) if record.details.read is not None}
        self._read_sites = {op: _user_instruction(records[op]) for op in self.reads}
        self._split_sites = {
            _user_instruction(b) for a, b in itertools.pairwise(records) if _are_parts_of_one_split(a, b)
        }
        may_steer = [op for op, record in enumerate(records) if op in self.reads or record.operator.dynamic]
        self._block_instructions = {op: _block_instruction(records[op]) for op in may_steer}
        self._last_instruction = _block_instruction(records[-1]) if records else -1

    @functools.cached_property
    def _last_assignment(self) -> int:
        """The last instruction at which the traced block assigns one of the variables that a replay gives."""
        source, line = source_of(self._scope.code), self._scope.line
        blocks = (node for node in source.statements() if isinstance(node, ast.With) and node.lineno == line)
        last_line = next((block.end_lineno for block in blocks), None) or sys.maxsize
        stores = (
            step
            for step in dis.get_instructions(self._scope.code)
            if step.opname.startswith("STORE") and not set(self.assigned_names).isdisjoint(step.argrepr.split(", "))
        )
        return max((step.offset for step in stores if (source.position(step.offset)[0] or 0) <= last_line), default=-1)

    def decisions(self, plan: ReplayPlan) -> list[int]:
        """The operators by which Python read a value or a shape that may have led to the plan's results."""
        ops, use_at = self._graph.ops, functools.cache(self._use_of)
        last, phases = max(plan.ops, default=-1), {ops[index].phase for index in plan.ops} | {"forward"}
        found = []
        for index, instruction in self._block_instructions.items():
            precedes_a_result = index < last or instruction < self._last_assignment
            if index in self._read_sites:
                use = use_at(*self._read_sites[index]) if ops[index].phase in phases else "logged"
                may_decide = use == "decides" or (use == "unknown" and precedes_a_result)
            else:  # the shape of its result depends on data
                may_decide = precedes_a_result and bool(ops[index].outputs)
            if may_decide:
                found.append(index)
        return found

    def only_guards(self, read: int) -> bool:
        """Whether the value that the operator `read` handed to Python decides only whether to raise."""
        code, instruction = self._read_sites[read]
        statement = next(reversed(source_of(code).statements_around(instruction)), None)
        raises = isinstance(statement, ast.If) and not statement.orelse and isinstance(statement.body[-1], ast.Raise)
        return raises or isinstance(statement, ast.Assert)

    def changed_python(self, plan: ReplayPlan) -> Iterator[str]:
        """What has changed among the Python values that the code read, and about its modules and optimizers."""
        for name, left in self._code.scalars_at_end.items():
            path, then, _ = self._code.scalars[name]
            if summary_at(path, self._scope) not in (None, left, summary_of(then)):
                yield f"`{name}` was {then!r} when traced, and has changed."
        for name, (path, then) in self._code.objects.items():
            if summary_at(path, self._scope) not in (None, then):
                yield f"`{name}` has changed since it was traced."
        needs_a_step = any(self._graph.ops[index].phase == "optimizer" for index in plan.ops)
        for owner, left in self._settings:
            is_module = owner.children is not None
            if is_module or needs_a_step:
                yield from self._changed_settings(owner, left)

    def _changed_settings(self, owner: OwnerRecord, left: dict[str, Any]) -> Iterator[str]:
        try:
            live = resolve(owner.path, self._scope)
        except LookupError:
            live = owner.ref()
        if not issubclass(type(live), torch.nn.Module | torch.optim.Optimizer):
            return
        now, name = settings_of(live), text_of(owner.path)
        # If the traced code chose the mode itself, it would do so again.
        code_kept_mode = owner.training_at_start == owner.training_when_called
        if code_kept_mode and owner.training_at_start != now.get("training"):
            modes = ("training", "eval") if owner.training_at_start else ("eval", "training")
            yield "`{}` ran in {} mode when traced, and is in {} mode now.".format(name, *modes)
        if now.get(STRUCTURE) != left.get(STRUCTURE):
            yield f"`{name}` has another class, other members or other hooks than when it was traced."
        for key, value in left.items():
            if key != "training" and key in now and repr(now[key]) != repr(value):
                yield f"`{name}.{key}` was {value!r} when traced, and is {now[key]!r} now."

    def unseen_paths(
        self, plan: ReplayPlan, captures: Mapping[int, CaptureRecord], given: Collection[int], changed: Collection[int]
    ) -> Iterator[str]:
        """The ways in which the `changed` captures could reach the plan's results other than through its operators.

        `given` are the captures that the caller has replaced.
        """
        graph, leaves = self._graph, set(plan.leaves).difference(given)
        for gap in graph.gaps:
            if gap.value in leaves:
                yield (
                    f"{op_text(graph, graph.ops[gap.op])} reads `{graph.values[gap.value].name}`, which came through a "
                    f"gap ({gap.cause}) and would not follow the new captures."
                )
        for index in sorted(plan.ops):
            op = graph.ops[index]
            if self.reads.get(index) is TO_NUMPY:
                yield f"{op_text(graph, op)} hands a tensor to NumPy, whose work cannot be run again with new captures."
            elif op.name == "aten._pack_padded_sequence.default" and self._depends_on(op.inputs[1:], changed):
                problem = "turns the lengths into the steps that run, which would not follow new ones"
                yield f"{op_text(graph, op)} {problem}."
        for leaf in sorted(leaves):
            captured, name = captures[leaf], graph.values[leaf].name
            if captured.from_tensors:
                place = op_text(graph, graph.ops[min(captured.moment, len(graph.ops) - 1)])
                yield f"{place} takes other tensors' numbers without an operator, so it would not follow new captures."
            # A named view is read as it is now, so only a replacement of its base can leave it behind.
            for other in given if captured.by_ref else changed:
                if _is_view_of(captured, captures[other]):
                    yield (
                        f"`{name}` shares its memory with `{graph.values[other].name}`, and would not follow its new "
                        f"data. Give `{name}` too."
                    )
        for bypass in self._code.bypasses:
            if bypass.writes or self._may_steer(bypass):
                site = source_of(bypass.code).expression(bypass.instruction).site
                yield f"`{bypass.name}` ({site}) moves data without an operator, so it would not follow new captures."
        for code, instruction in self._split_sites:
            site, node, *_ = source_of(code).expression(instruction)
            if _splits_at_computed_indices(node, self._code.scalars) and self._depends_on(
                self._index_vectors(), changed
            ):
                yield f"`tensor_split` ({site}) reads its indices without an operator, so it would not follow new ones."

    def _use_of(self, code: CodeType, instruction: int) -> ReadUse:
        if code.co_name == "<lambda>":  # whatever called it gets the value
            return "unknown"
        is_comprehension_in_block = code.co_name.startswith("<") and code in self._scope.code.co_consts
        if code is self._scope.code or is_comprehension_in_block:
            return use_of(code, instruction, self.assigned_names, self._scope.line, self._global_names)
        return use_of(code, instruction)

    def _may_steer(self, bypass: Bypass) -> bool:
        """Whether what a bypass read is used for more than a log, and came before an operator or a result."""
        if self._use_of(bypass.code, bypass.instruction) == "logged":
            return False
        around = source_of(bypass.code).statements_around(bypass.instruction)
        runs_once = bypass.code is self._scope.code and not any(isinstance(s, ast.For | ast.While) for s in around)
        return not runs_once or max(self._last_instruction, self._last_assignment) > bypass.instruction

    def _index_vectors(self) -> list[int]:
        values = enumerate(self._graph.values)
        return [index for index, value in values if value.dtype == "int64" and len(value.shape or ()) == 1]

    def _depends_on(self, values: Collection[int], captures: Collection[int]) -> bool:
        return not ReplayPlan(self._graph, self._recipes, values).values.isdisjoint(captures)


def _user_instruction(record: OpRecord) -> _Instruction:
    """The innermost instruction outside torch that led to an operator."""
    frame, instruction = record.frame, record.instruction
    while frame.parent is not None and frame.code.origin in ("torch", "machinery"):
        frame, instruction = frame.parent, frame.called_at
    return frame.code.code, instruction


def _block_instruction(record: OpRecord) -> int:
    """The instruction of the traced block itself that led to an operator."""
    frame, instruction = record.frame, record.instruction
    while frame.parent is not None and frame.code.kind != "root":
        frame, instruction = frame.parent, frame.called_at
    return instruction


def _are_parts_of_one_split(first: OpRecord, second: OpRecord) -> bool:
    """Whether two operators are slices of one tensor from one instruction, which is all that `tensor_split` shows."""
    if first.operator is not second.operator or first.operator.name != "aten.slice.Tensor":
        return False
    return first.frame is second.frame and first.instruction == second.instruction and first.inputs == second.inputs


def _splits_at_computed_indices(node: Any, scalars: Collection[str]) -> bool:
    """Whether the expression that ran several slices takes their indices from a variable, which may be a tensor."""
    if node is None:  # there is no source
        return True
    if not isinstance(node, ast.Call) or getattr(node.func, "attr", None) == "narrow":  # a loop of these also slices
        return False
    is_function = isinstance(node.func, ast.Name) or getattr(getattr(node.func, "value", None), "id", "") == "torch"
    positional = node.args[1:] if is_function else node.args  # without the tensor that is split
    arguments = [*positional, *(keyword.value for keyword in node.keywords)]
    return any(isinstance(part, ast.Name) and part.id not in scalars for each in arguments for part in ast.walk(each))


def _is_view_of(view: CaptureRecord, base: CaptureRecord) -> bool:
    """Whether a capture lies in another's memory. Named captures that merely overlap count as independent."""
    if view is base or not (view.memory and base.memory) or view.tensor.storage.device != base.tensor.storage.device:
        return False
    if view.tensor.storage is not base.tensor.storage and not (view.is_borrowed or base.is_borrowed):
        return False  # the allocator has used the same addresses twice
    if view.by_ref and view.path is not None and view.path.step != "storage":
        return base.memory.start <= view.memory.start and view.memory.stop <= base.memory.stop
    return view.memory.start < base.memory.stop and base.memory.start < view.memory.stop
