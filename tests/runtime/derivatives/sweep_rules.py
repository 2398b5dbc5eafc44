"""Checks the exclusions against autograd over torch's operator databases, which must not share a process with others.

Every operator that a sample reaches is run again alone, with gradients for all its inputs and then for each by itself.
"""

import json
import random
import warnings

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from explorer.api.exclusions import exclusions
from explorer.runtime.derivatives.rules import operator_rule, overwritten_outputs
from tests.cases.operator_samples import sample_inputs
from tests.sweeps import chosen

CALLS_PER_OPERATOR = 12


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.by_operator = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        calls = self.by_operator.setdefault(func, [])
        leaves = tensors((args, kwargs))
        if len(calls) < CALLS_PER_OPERATOR and all(t.layout == torch.strided and t.numel() for t in leaves):
            calls.append(tree_map_only(torch.Tensor, lambda t: t.detach().clone(), (args, kwargs)))
        return func(*args, **kwargs)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def collect(entries):
    mode = Calls()
    for entry in entries:
        if torch.float32 not in entry.supported_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        random.seed(0)
        samples = list(sample_inputs(entry, torch.float32))
        for sample in samples[:: max(1, len(samples) // 3)][:4]:
            for variant in (entry.op or entry.method_variant, entry.inplace_variant):
                try:
                    with mode:
                        variant(sample.input, *sample.args, **sample.kwargs)
                except Exception:  # there is no such variant, or the sample does not suit it
                    continue
    return mode.by_operator


def run(op, call, wanted, spoil):
    """The gradients for the arguments `wanted`, and the operands that were saved though called unused."""
    args, kwargs = call
    names = [argument.name for argument in op._schema.arguments]
    given, leaves = dict(zip(names, args, strict=False)) | kwargs, []

    def copy(name, tensor):
        if name in wanted and (tensor.is_floating_point() or tensor.is_complex()):
            leaves.append(tensor.clone().requires_grad_())
            return leaves[-1].clone()
        return tensor.clone()

    given = {name: tree_map_only(torch.Tensor, lambda t, name=name: copy(name, t), v) for name, v in given.items()}
    saved = []
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = op(*(given[name] for name in names[: len(args)]), **{name: given[name] for name in kwargs})
    returned = result if len(op._schema.returns) > 1 else (result,)
    outputs = [t for t in tensors(given.get("self") if result is None else result) if t.requires_grad]
    seeds = [torch.randn_like(t) for t in outputs]

    rule, unused = operator_rule(op), exclusions(op)
    idle = tensors([given.get(names[index]) for index in unused.unused_inputs])
    idle += tensors([returned[index] for index in unused.unused_outputs])
    wrongly_saved = sum(any(t is other for other in saved) for t in idle)
    if spoil:
        unmet = [n for n in rule.needs if n.side == "input" and n.only_for and wanted.isdisjoint(n.only_for)]
        written = set(overwritten_outputs(op).values()) | ({0} if result is None else set())
        idle += tensors([given.get(names[need.index]) for need in unmet if need.index not in written])
        for tensor in idle:
            if tensor.layout == torch.strided:
                memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                memory.fill_(255 if tensor.is_floating_point() or tensor.is_complex() else 0)  # all bits set is NaN
    return torch.autograd.grad(outputs, leaves, seeds, allow_unused=True), wrongly_saved


def check(op, call, wanted):
    try:
        expected, wrongly_saved = run(op, call, wanted, spoil=False)
    except (RuntimeError, ValueError):  # not differentiable with these arguments
        return None
    if wrongly_saved:
        return f"{op} saves an operand that is called unused"
    try:
        torch.testing.assert_close(run(op, call, wanted, spoil=True)[0], expected, equal_nan=True)
    except (AssertionError, RuntimeError):
        return f"{op} reads an operand that is called unused, for {sorted(wanted)}"
    return ""


def main():
    warnings.simplefilter("ignore")
    entries = [*database.op_db, *database.foreach_unary_op_db, *database.foreach_binary_op_db]
    entries += [*database.foreach_pointwise_op_db, *database.foreach_reduce_op_db, *database.foreach_other_op_db]
    entries = chosen(entries)
    checked, runs, faults = set(), 0, set()
    for op, calls in collect(entries).items():
        rule = operator_rule(op)
        if rule is None or not rule.differentiable:
            continue
        for wanted in {frozenset(rule.differentiable), *(frozenset([name]) for name in rule.differentiable)}:
            for fault in (check(op, call, wanted) for call in calls):
                if fault is not None:
                    checked.add(op)
                    runs += 1
                    faults |= {fault} - {""}
    print(json.dumps({"entries": len(entries), "operators": len(checked), "runs": runs, "faults": sorted(faults)}))


if __name__ == "__main__":
    main()
