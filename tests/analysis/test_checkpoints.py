import contextlib

import msgspec
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import explorer
from explorer.analysis.checkpoints import checkpoint_savings
from tests.cases.memory import hooked_bytes, mlp
from tests.cases.models import MODELS


@contextlib.contextmanager
def checkpointed(module, reentrant):
    """Really checkpoint a module, with all its tensor arguments passed by position."""

    def forward(*args, run=module.forward, **kwargs):
        leaves, structure = tree_flatten((args, kwargs))

        def flat(*leaves):
            args, kwargs = tree_unflatten(leaves, structure)
            return run(*args, **kwargs)

        return checkpoint(flat, *leaves, use_reentrant=reentrant)

    module.forward = forward
    yield
    del module.forward


def measure(model, forward):
    with FlopCounterMode(display=False) as counter:
        forward().backward()
    return hooked_bytes(model, forward), counter.get_total_flops()


def predictions(model, forward):
    with explorer.trace() as trace:
        forward().backward()
    return {row.module.partition(".")[2]: row for row in checkpoint_savings(trace.graph)}


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("gpt2", ["transformer.h.0", "transformer.h.1.attn", "transformer.h.1.mlp", "transformer.h.0.mlp.act"]),
        ("bert", ["bert.encoder", "bert.encoder.layer.0", "bert.encoder.layer.1.intermediate", "cls"]),
        ("llama", ["model.layers.0", "model.layers.1.self_attn", "model.layers.1.mlp", "model.norm"]),
        ("resnet", ["resnet.embedder", "resnet.encoder.stages.0", "resnet.encoder.stages.1.layers.2"]),
    ],
)
def test_predictions_match_really_checkpointing(name, paths):
    torch.manual_seed(0)
    model, inputs = MODELS[name](use_cache=False, attn_implementation="eager")  # whose FLOPs torch can count

    def forward():
        return model(**inputs).loss

    predicted = predictions(model, forward)
    saved, flops = measure(model, forward)
    for path in paths:
        with checkpointed(model.get_submodule(path), reentrant=False):
            saved_then, flops_then = measure(model, forward)
        assert predicted[path].bytes_freed == pytest.approx(saved - saved_then, rel=0.01), path
        assert (predicted[path].flops_added or 0) == pytest.approx(flops_then - flops, rel=0.01), path


def test_every_module_of_a_small_model_under_both_kinds():
    squash = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
    model = nn.Sequential(mlp(), squash, nn.Flatten(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))
    x = torch.randn(8, 32, requires_grad=True)

    def forward():
        return model(model(x * 1)).sum()

    predicted = predictions(model, forward)
    saved, flops = measure(model, forward)
    assert predicted["4"].bytes_freed < 0  # the next layer keeps the ReLU's output anyway
    assert predicted.pop("2")[2:] == (0, 0, 0)  # a checkpoint around what saves nothing is dropped at once
    for path, row in predicted.items():
        with checkpointed(model.get_submodule(path), reentrant=False):
            assert measure(model, forward) == (saved - row.bytes_freed, flops + (row.flops_added or 0)), path
        with checkpointed(model.get_submodule(path), reentrant=True):
            assert measure(model, forward)[1] == flops + (row.flops_added_reentrant or 0), path


def test_a_program_that_never_ran_has_unknown_savings():
    model = mlp(1)
    with explorer.trace() as trace:
        model(torch.randn(8, 32))
    rows = checkpoint_savings(msgspec.structs.replace(trace.graph, origin="export"))
    assert [row[2:] for row in rows] == [(None, None, None)] * 5
