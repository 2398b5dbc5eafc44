"""Where the host waited for a device or, if everything ran on the CPU, where it would wait on a GPU."""

import ast
import functools
from collections.abc import Iterator
from types import CodeType

import torch

from explorer.graph.model import Op, Wait, WaitCause
from explorer.runtime.assembly.calls import CallTree
from explorer.runtime.core.source import source_of
from explorer.runtime.recording.log import RecordingLog
from explorer.runtime.recording.records import OpRecord, enclosing_frames

_READS = ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "_linalg_check_errors")
_SHAPED_BY_DATA = (
    "nonzero", "nonzero_numpy", "argwhere", "masked_select", "_unique", "_unique2", "unique_dim", "unique_consecutive",
    "bincount", "repeat_interleave", "_nested_tensor_from_mask", "_nested_tensor_from_mask_left_aligned",
)  # fmt: skip
_CAUSES: dict[str, WaitCause] = {
    **dict.fromkeys(_READS, "read"),
    **dict.fromkeys(_SHAPED_BY_DATA, "shape"),
    **dict.fromkeys(("index", "index_put", "index_put_", "_index_put_impl_"), "mask"),
    **dict.fromkeys(("_to_copy", "to", "copy_", "lift_fresh"), "copy"),
}
_DRAWS = ("aten.rand.", "aten.randn.", "aten.randint.", "aten.empty.")
_LONGEST_CHAIN = 4  # of operators between such a draw and the reading of its result
_LOADERS, _OPTIMIZERS = torch.utils.data.__path__[0], torch.optim.__path__[0]


def waits_of(log: RecordingLog, tree: CallTree, ops: list[Op]) -> tuple[Wait, ...]:
    """All waits, in running order."""
    has_device = any(storage.device not in ("cpu", "meta") for storage in log.storages)
    waits = []
    for index, op in enumerate(ops):
        if (cause := _cause_by_name(op.name)) and (has_device or not _stays_on_host(log, ops, index)):
            site = op.user_site if op.backward_site is None else op.backward_site
            waits += [Wait(cause, index, op.call, site, op.expression, index)] * _times_waited(
                log, index, op, has_device
            )
    for each in log.measures.wall.waits if log.measures.wall else ():
        would_wait = not has_device and not (each.caller and _reads_host_copy(*each.caller))
        if each.cause == "synchronize" or each.on_device or would_wait:
            site, expression = tree.expression_at(*each.user) if each.user else (None, None)
            waits.append(
                Wait(each.cause, each.moment, tree.context_of(each.frame).call if each.frame else 0, site, expression)
            )
    return tuple(sorted(waits, key=lambda wait: (wait.moment, wait.op is not None)))


@functools.cache
def _cause_by_name(name: str) -> WaitCause | None:
    return _CAUSES.get(name.split(".")[1]) if name.startswith("aten.") else None


def _times_waited(log: RecordingLog, index: int, op: Op, has_device: bool) -> int:
    """How many times the host waited in an operator that can make it wait."""
    record, cause, arguments = log.ops[index], _cause_by_name(op.name), dict(op.attributes)
    inputs = [log.tensors[value] for value in op.inputs]
    on_host = [tensor.storage.device == "cpu" for tensor in inputs]
    if op.name.startswith("aten.lift_fresh."):  # `torch.tensor(data, device=...)` hides its copy from dispatch modes
        return has_device and not all(on_host)
    if cause == "copy":
        ends = {*on_host, *(log.tensors[value].storage.device == "cpu" for value in op.outputs)}
        return len(ends) > 1 and has_device and arguments.get("non_blocking") != "True"
    if not inputs or (has_device and on_host[0]):
        return 0
    if cause == "mask":
        masks = sum(
            operand == "indices" and tensor.geometry.dtype in (torch.bool, torch.uint8) and not (has_device and is_host)
            for operand, tensor, is_host in zip(op.operands, inputs, on_host, strict=True)
        )
        # `x[mask] = 0` becomes a `masked_fill_`, for which nothing needs to be counted.
        is_fill = op.operands[1:] == ("indices", "values") and not inputs[-1].geometry.shape and on_host[-1]
        return 0 if is_fill and arguments.get("accumulate") != "True" else masks
    if "repeat_interleave" in op.name:
        return "_int" not in op.name.split(".")[2] and arguments.get("output_size", "None") == "None"
    return has_device or not _is_range_check(record)


def _frames_outside_torch(record: OpRecord) -> Iterator[tuple[CodeType, int]]:
    instruction = record.instruction
    for frame in enclosing_frames(record.frame):
        if frame.code.origin in ("user", "library"):
            yield frame.code.code, instruction
        instruction = frame.called_at


def _stays_on_host(log: RecordingLog, ops: list[Op], index: int) -> bool:
    """Whether the tensor would be on the host in a GPU run too, as a loader's and an optimizer's step count are."""
    record = log.ops[index]
    if _is_made_on_host(log, ops, ops[index]):
        return True
    if record.frame.code.code.co_filename.startswith(_OPTIMIZERS) and record.frame.code.code.co_name == "_get_value":
        return True
    if any(frame.code.code.co_filename.startswith(_LOADERS) for frame in enclosing_frames(record.frame)):
        return True
    caller = next(_frames_outside_torch(record), None)
    return caller is not None and _reads_host_copy(*caller)


def _is_made_on_host(log: RecordingLog, ops: list[Op], op: Op) -> bool:
    """Whether an operand comes from a packed sequence's batch sizes, or from a coin toss such as `torch.rand(1)`."""
    for _ in range(_LONGEST_CHAIN):
        if len(op.inputs) != 1 or (producer := (tensor := log.tensors[op.inputs[0]]).producer) is None:
            return False
        op, value = ops[producer], op.inputs[0]
        if op.name.startswith("aten._pack_padded_sequence."):
            return value == op.outputs[-1]
        if op.name.startswith(_DRAWS) and tuple(tensor.geometry.shape) in ((), (1,)):
            caller = next(_frames_outside_torch(log.ops[producer]), None)
            call = caller and source_of(caller[0]).expression(caller[1]).node
            return isinstance(call, ast.Call) and all(each.arg not in ("device", None) for each in call.keywords)
    return False


def _is_range_check(record: OpRecord) -> bool:
    """`one_hot` reads its input's range on the CPU. CUDA does so only to count the classes, if it is not told them."""
    caller = next(_frames_outside_torch(record), None)
    match caller and source_of(caller[0]).expression(caller[1]).node:
        case ast.Call(func=ast.Attribute(attr="one_hot") | ast.Name(id="one_hot"), args=args, keywords=keywords):
            return len(args) + len(keywords) > 1
    return False


def _reads_host_copy(code: CodeType, instruction: int) -> bool:
    """Whether the source shows that an expression works on the result of `.cpu()`, which here is the same tensor."""
    source = source_of(code)
    node, line = source.expression(instruction).node, source.position(instruction)[0] or 0
    assignments = [
        each for each in source.statements() if isinstance(each, ast.Assign) and each.lineno >= code.co_firstlineno
    ]

    def is_on_host(node: ast.AST | None, before: int) -> bool:
        match node:
            case ast.Name(id=name):
                earlier = [
                    each for each in assignments if each.lineno < before and ast.unparse(each.targets[0]) == name
                ]
                last = max(earlier, key=lambda each: each.lineno, default=None)
                return last is not None and is_on_host(last.value, last.lineno)
            case ast.Call(func=ast.Attribute(attr="to" | "cuda" | "cpu")):
                return _is_move_to_host(node)
            case ast.Call(func=inner) | ast.Attribute(value=inner) | ast.Subscript(value=inner):
                return is_on_host(inner, before)
            case ast.FormattedValue(value=inner) | ast.BinOp(left=inner) | ast.Compare(left=inner):
                return is_on_host(inner, before)
        return False

    match node:
        case ast.Call(func=ast.Attribute(attr="to")) if not _is_move_to_host(node):
            return True  # nothing says that it moves the tensor at all
        case ast.Call(func=ast.Attribute(value=tensor)) | ast.Call(args=[tensor]) | ast.Subscript(value=tensor):
            return is_on_host(tensor, line)
    return False


def _is_move_to_host(call: ast.Call) -> bool:
    given = (part for each in (*call.args, *call.keywords) for part in ast.walk(each))
    return getattr(call.func, "attr", "") == "cpu" or any(getattr(part, "value", None) == "cpu" for part in given)
