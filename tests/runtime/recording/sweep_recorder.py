"""torch's own operator samples, traced and untraced. Importing its database changes process-wide state."""

import contextlib
import json
import random
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import explorer
from tests.cases.operator_samples import sample_inputs
from tests.cases.outcomes import check, data
from tests.sweeps import chosen

# torch's backward formulas for these ask `isTensorSubclassLike`, which is true under any dispatch mode, and then take
# another path. Their traced gradients must equal those under a mode that does nothing, and all else the untraced run's.
OTHER_GRADIENTS_UNDER_A_MODE = {
    "masked.prod": "`prod` multiplies cumulative products instead of dividing the result, which rounds differently",
    "median": "the gradient is multiplied by a mask instead of filled in, so a negative one leaves -0.0 for 0.0",
    "nanmedian": "it has the backward formula of `median`",
    "min.reduction_no_dim": "it has the backward formula of `median`",
}
# These return uninitialized memory. They run in deterministic mode, where torch fills it, so they need no excuse.
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


class PassThrough(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        return func(*args, **(kwargs or {}))


def tensors(structure):
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, torch.Tensor)]


def samples(entry):
    """The first, a middle and the last, since the first are often trivial."""
    torch.manual_seed(0)
    random.seed(0)
    found = list(sample_inputs(entry, torch.float32, requires_grad=entry.supports_autograd))
    return [found[index] for index in sorted({0, len(found) // 2, len(found) - 1})] if found else []


def run(entry, sample, context):
    given = tensors((sample.input, sample.args, sample.kwargs))
    result = error = None
    torch.manual_seed(0)
    try:
        with context:
            result = entry(sample.input, *sample.args, **sample.kwargs)
            outputs = [output for output in tensors(result) if output.requires_grad]
            if outputs:
                torch.autograd.backward(outputs, [output.detach().clone() for output in outputs])
    except Exception as raised:
        error = type(raised), str(raised).partition("\n")[0]
    return {
        "error": error,
        "outputs": [data(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in tree_leaves(result)],
        "inputs": [(data(tensor), tensor._version) for tensor in given],
        "gradients": [data(tensor.grad) for tensor in given if tensor.is_leaf and tensor.grad is not None],
        "random": data(torch.get_rng_state()),
    }


def differences(a, b):
    return {aspect for aspect in a if a[aspect] != b[aspect]}


def faults_in(entry):
    """What is wrong with each of an entry's samples, and then with its excuse."""
    excused = {"gradients"} if entry.full_name in OTHER_GRADIENTS_UNDER_A_MODE else set()
    changed_by_a_mode = set()
    for plain, bare, traced in zip(samples(entry), samples(entry), samples(entry), strict=True):
        expected = run(entry, plain, contextlib.nullcontext())
        under_mode = run(entry, bare, mode := PassThrough())
        found = run(entry, traced, explorer.trace())
        changed_by_a_mode |= differences(expected, under_mode)
        expected |= {aspect: under_mode[aspect] for aspect in excused}
        yield from (f"{aspect} differ" for aspect in differences(expected, found))
        try:
            graph = check()._graph
            assert [op.name for op in graph.ops] == mode.names, "other operators than a bare mode sees"
            assert not graph.gaps, "a gap where there is none"
        except (AssertionError, explorer.ExplorerError) as error:
            yield str(error)
    yield from (f"{aspect} differ under a bare mode too" for aspect in changed_by_a_mode - excused)
    yield from (f"the excuse for its {aspect} is no longer needed" for aspect in excused - changed_by_a_mode)


def main():
    warnings.simplefilter("ignore")
    entries = [entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")]
    unknown = {*OTHER_GRADIENTS_UNDER_A_MODE, *UNINITIALIZED} - {entry.full_name for entry in entries}
    faults = {f"{name}: listed, but not in op_db" for name in unknown}
    entries = chosen(entries)
    for entry in entries:
        torch.use_deterministic_algorithms(entry.full_name in UNINITIALIZED)
        faults |= {f"{entry.full_name}: {fault}" for fault in faults_in(entry)}
    count = sum(len(samples(entry)) for entry in entries)
    print(json.dumps({"entries": len(entries), "samples": count, "faults": sorted(faults)}))


if __name__ == "__main__":
    main()
