"""torch's own operator samples, traced and untraced. Importing its database changes process-wide state."""

import contextlib
import json
import os
import random
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import explorer
from tests.cases.outcomes import check, data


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
    found = list(entry.sample_inputs("cpu", torch.float32, requires_grad=entry.supports_autograd))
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
    content = (lambda tensor: tensor.shape) if "empty" in entry.name else data
    return {
        "error": error,
        "outputs": [content(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in tree_leaves(result)],
        "inputs": [(data(tensor), tensor._version) for tensor in given],
        "gradients": [data(tensor.grad) for tensor in given if tensor.is_leaf and tensor.grad is not None],
        "random": data(torch.get_rng_state()),
    }


def differences(a, b):
    return [aspect for aspect in a if a[aspect] != b[aspect]]


def main():
    warnings.simplefilter("ignore")
    entries = [entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")]
    if os.environ.get("EXPLORER_SWEEP") != "all":
        entries = random.Random(0).sample(entries, len(entries) // 10)
    count, torchs_own, faults = 0, set(), set()
    for entry in entries:
        for plain, bare, traced in zip(samples(entry), samples(entry), samples(entry), strict=True):
            count += 1
            expected = run(entry, plain, contextlib.nullcontext())
            under_mode = run(entry, bare, mode := PassThrough())
            found = run(entry, traced, explorer.trace())
            if differences(expected, under_mode):
                torchs_own.add(entry.full_name)
            faults |= {
                f"{entry.full_name}: {aspect} differ"
                for aspect in set(differences(expected, found)) - set(differences(expected, under_mode))
            }
            try:
                graph = check()._graph
                assert [op.name for op in graph.ops] == mode.names, "other operators than a bare mode sees"
                assert not graph.gaps, "a gap where there is none"
            except (AssertionError, explorer.ExplorerError) as error:
                faults.add(f"{entry.full_name}: {error}")
    report = {"entries": len(entries), "samples": count, "torchs_own": sorted(torchs_own), "faults": sorted(faults)}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
