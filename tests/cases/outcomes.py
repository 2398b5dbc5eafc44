"""Everything that a run leaves behind, in a form that two runs can be compared by."""

import contextlib
import inspect

import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

import explorer
from explorer.graph.lint import lint


def data(tensor):
    """A tensor's exact content as plain data, so that NaN equals NaN."""
    if is_lazy(tensor):
        return "lazy"
    if tensor.is_meta:
        return tensor.shape, tensor.dtype
    tensor = tensor.detach()
    if hasattr(tensor, "payload"):
        return data(tensor.payload)
    if tensor.is_nested:
        return [data(part) for part in tensor.unbind()]
    dense = tensor.to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
    return tuple(dense.shape), dense.dtype, flat.view(torch.uint8).numpy().tobytes()


def tensors_of(result):
    """The tensors in a result, a distribution's included."""
    leaves = [
        vars(leaf) if isinstance(leaf, torch.distributions.Distribution) else leaf for leaf in tree_leaves(result)
    ]
    return [leaf for leaf in tree_leaves(leaves) if isinstance(leaf, torch.Tensor)]


def state_of(*roots):
    """The tensors that a program's function and arguments hold."""
    found = []
    for root in tree_leaves(roots):
        if isinstance(root, torch.Tensor):
            found.append(root)
        elif isinstance(root, torch.nn.Module):
            found += [*root.parameters(), *root.buffers()]
        elif isinstance(root, torch.optim.Optimizer):
            found += state_of(list(root.state.values()))
        elif inspect.ismethod(root):
            found += state_of(root.__self__)
        elif inspect.isfunction(root):
            found += state_of(*(cell.cell_contents for cell in root.__closure__ or ()))
    return found


def outcome(fn, args, kwargs, context=None):
    """Runs a program forward, and backward if an output requires grad. Gives all that the run left behind."""
    result = error = None
    try:
        with context or contextlib.nullcontext():
            result = fn(*args, **kwargs)
            losses = [(t.values() if t.is_nested else t).sum() for t in tensors_of(result) if t.requires_grad]
            if losses:
                sum(losses).backward()
    except Exception as raised:
        error = type(raised), str(raised)
    state = [tensor for tensor in state_of(fn, args, kwargs) if not is_lazy(tensor)]
    return {
        "error": error,
        "outputs": [(data(t), t.requires_grad) for t in tensors_of(result)],
        "state": [data(tensor) for tensor in state],
        "gradients": [data(tensor.grad) for tensor in state if tensor.is_leaf and tensor.grad is not None],
        "versions": [tensor._version for tensor in state],
        "random": data(torch.get_rng_state()),
    }


def check(trace=None):
    """Fail if a trace is inconsistent, or if the recorder itself raised an error while it ran."""
    trace = trace or explorer.last()
    lint(trace._graph)
    faults = [finding.message for finding in trace._graph.findings if finding.kind == "recorder_error"]
    assert not faults, faults
    return trace
