"""Checks `infer_meta` against real execution over torch's `op_db`, which must not share a process with other tests.

An entry counts as answered if all its samples are. An unknown dimension is no wrong answer, and neither is an error.
With `named`, the first size of each sample's input is replaced by a name, wherever it occurs.
"""

import itertools
import json
import random
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_map_only

import explorer
from explorer import MetaInfo
from explorer.graph.meta import evaluate
from tests.cases.operator_samples import sample_inputs
from tests.sweeps import chosen

SAMPLES = 6  # of each entry with and without gradients, spread over its first hundred


def samples(entry, count):
    dtypes = entry.supported_dtypes("cpu")
    if not dtypes:
        return
    dtype = torch.float32 if torch.float32 in dtypes else min(dtypes, key=str)
    for grad in (False, True) if entry.supports_autograd and dtype.is_floating_point else (False,):
        found = list(itertools.islice(sample_inputs(entry, dtype, requires_grad=grad), 100))
        yield from random.Random(grad).sample(found, min(count, len(found)))


def agree(inferred, real, size):
    if not isinstance(real, torch.Tensor):
        return (evaluate(inferred, lambda name: size) if isinstance(inferred, str) else inferred) == real
    if not isinstance(inferred, MetaInfo) or len(inferred.shape) != real.dim():
        return False
    dims = zip(inferred.shape, real.shape, strict=True)
    shape = [actual if dim is None else evaluate(dim, lambda name: size) for dim, actual in dims]
    return MetaInfo(shape, inferred.dtype, inferred.stop_gradient, inferred.device) == MetaInfo.from_tensor(real)


def check(entry, sample, named):
    """None if the real call fails, and otherwise `right`, `refused` or what is wrong."""
    arguments = (sample.input, *sample.args), sample.kwargs
    size = sample.input.size(0) if named and isinstance(sample.input, torch.Tensor) and sample.input.dim() else 0

    def describe(tensor):
        if tensor.layout != torch.strided or not tensor.is_contiguous() or tensor.storage_offset():
            return tensor
        shape = ["n" if dim == size > 1 else dim for dim in tensor.shape]
        return MetaInfo(shape, tensor.dtype, not tensor.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, describe, arguments)
    try:
        real = entry.op(*arguments[0], **arguments[1])
    except Exception:
        return None
    try:
        inferred = explorer.infer_meta(entry.op, *args, **kwargs)
    except explorer.ExplorerError as error:
        print(entry.name, "refused:", str(error)[:200], file=sys.stderr)
        return "refused"
    (ours, our_structure), (theirs, structure) = tree_flatten(inferred), tree_flatten(real)
    if our_structure == structure and all(agree(*pair, size) for pair in zip(ours, theirs, strict=True)):
        return "right"
    expected = tree_map_only(torch.Tensor, MetaInfo.from_tensor, real)
    return f"{entry.name} {args} {kwargs} gave {inferred}, not {expected}"


def main(named):
    warnings.simplefilter("ignore")
    report = {"entries": 0, "answered": 0, "samples": 0, "refused": [], "wrong": []}
    for entry in chosen(op_db):
        torch.manual_seed(0)
        random.seed(0)
        drawn = samples(entry, 1 if named else SAMPLES)  # symbols are slow
        outcomes = [outcome for sample in drawn if (outcome := check(entry, sample, named))]
        report["entries"] += bool(outcomes)
        report["answered"] += set(outcomes) == {"right"}
        report["samples"] += len(outcomes)
        report["refused"] += [entry.name] * ("refused" in outcomes)
        report["wrong"] += [outcome for outcome in outcomes if outcome not in ("right", "refused")][:1]
    print(json.dumps(report))


if __name__ == "__main__":
    main(named="named" in sys.argv)
