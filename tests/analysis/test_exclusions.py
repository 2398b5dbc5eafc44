import pytest
import torch
from torch.utils.checkpoint import checkpoint

import explorer
from explorer.analysis.exclusions import operands
from explorer.analysis.findings import findings
from tests.cases.models import MODELS


def rows(run):
    with explorer.trace() as trace:
        run()
    return operands(trace._graph)


def verdicts(run, name):
    return [(row.side, row.index, row.needed, row.saved) for row in rows(run) if name in row.name]


def test_a_condition_is_decided_for_each_call():
    x, constant = torch.randn(4, requires_grad=True), torch.randn(4)
    found = rows(lambda: x * constant)
    assert [(row.argument, row.needed, row.saved, row.nbytes, row.reason) for row in found] == [
        ("self", False, False, 16, "only the gradient of `other` reads it, and none is wanted"),
        ("other", True, True, 16, "the gradient of `self` reads it"),
        ("result", False, False, 16, "no gradient formula reads it"),
    ]


def test_operators_without_a_gradient_have_no_rows():
    x = torch.randn(4, requires_grad=True)
    assert rows(lambda: (x.argmax(), x.detach().exp(), torch.no_grad()(x.sin)())) == []


def test_an_in_place_operator_saves_a_copy():
    x = torch.randn(4, requires_grad=True)
    assert verdicts(lambda: (x + 1).sin_(), "sin_") == [("input", 0, True, True), ("output", 0, False, False)]


def test_a_checkpoint_needs_without_saving():
    x = torch.randn(4, requires_grad=True)
    found = verdicts(lambda: checkpoint(torch.sin, x, use_reentrant=False), "sin")
    assert found == [("input", 0, True, False), ("output", 0, False, False)]


@pytest.mark.parametrize("name", MODELS)
def test_in_real_models_what_is_needed_is_what_is_saved(name):
    model, inputs = MODELS[name]()
    found = rows(lambda: model(**inputs).loss.backward())
    assert {row.needed for row in found} == {True, False}
    assert [row for row in found if row.needed != row.saved or "regardless" in row.reason or "kind" in row.reason] == []


class Wasteful(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor, y):
        ctx.save_for_backward(x, y)
        ctx.spare = x[:2] + 1
        return x * y * factor

    @staticmethod
    def backward(ctx, grad):
        _, y = ctx.saved_tensors
        return grad * y, None, None


@pytest.mark.parametrize("backward", [False, True])
def test_a_function_that_saves_in_vain(backward):
    x, y = torch.randn(256, requires_grad=True), torch.randn(256)
    with explorer.trace() as trace:
        out = Wasteful.apply(x, 2, y)
        if backward:
            out.sum().backward()
    found = [row for row in operands(trace._graph) if row.name == "Wasteful"]
    assert [(row.side, row.index, row.argument, row.needed, row.saved) for row in found] == [
        ("input", 0, "x", False, True),
        ("input", 2, "y", True, True),
        ("output", 0, "result", False, False),
    ]
    first, second = findings(trace._graph)
    assert (first.kind, first.severity, first.subject) == ("wasted_save", "warning", "Wasteful")
    assert "keeps float32[256] as `saved_tensors[0]`, and its `backward` never reads it: 1,024 bytes" in first.message
    assert "`ctx.spare`, and its `backward` never reads it: 8 bytes" in second.message
    assert "Wasteful.apply" in trace._graph.sites[first.site].text
