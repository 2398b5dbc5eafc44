"""Random programs with views, writes and cuts, against what autograd really does."""

import random

import pytest
import torch
from torch import nn

import explorer
from explorer.analysis.findings import findings
from explorer.analysis.memory import saved_memory
from tests.cases.memory import hooked_bytes


def write_half(a, b):
    result = a.clone()
    result[:2] = b[2:]
    return result


def scale_half(a, b):
    result = a.clone()
    result[1:].mul_(b[1:])
    return result


STEPS = [
    torch.add,
    torch.mul,
    torch.matmul,
    write_half,
    scale_half,
    lambda a, b: a.t().tanh(),
    lambda a, b: (a + b).relu_(),
    lambda a, b: torch.cat([a, b]).chunk(4)[1].repeat(2, 1),
    lambda a, b: a.sort().values + b.sort().indices,
    lambda a, b: a.detach() * b,
    lambda a, b: a.data + b,
    lambda a, b: torch.no_grad()(torch.sin)(a) + b,
    lambda a, b: torch.where(a > 0, b, 0),
    lambda a, b: b * (a.sum().item() + 0.5),
]


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        self.weights = nn.ParameterList(nn.Parameter(torch.randn(4, 4), choose.random() < 0.8) for _ in range(6))
        self.bias = nn.Parameter(torch.zeros(()))
        self.steps = [(choose.choice(STEPS), choose.randrange(6 + n), choose.randrange(n, 6 + n)) for n in range(12)]

    def forward(self):
        values = list(self.weights)
        for step, first, second in self.steps:
            values.append(step(values[first], values[second]))
        return (values[-1] + values[-2]).sum() + self.bias, values


@pytest.mark.parametrize("seed", range(60))
def test_a_random_step(seed):
    model = Program(seed)
    with explorer.trace() as trace:
        loss, _values = model()
        loss.backward()
    reported = [item.subject for item in findings(trace._graph) if item.kind == "no_gradient"]
    assert sorted(reported) == sorted(f"model.{name}" for name, p in model.named_parameters() if p.grad is None)
    # The hooks also count the eight bytes of each Python number.
    assert 0 <= hooked_bytes(model, model) - saved_memory(trace._graph).peak < 64


@pytest.mark.parametrize("seed", range(20))
def test_a_random_step_on_plain_leaves(seed):
    leaves, bias = [torch.randn(4, 4, requires_grad=True) for _ in range(6)], torch.zeros((), requires_grad=True)
    steps, values = Program(seed).steps, []
    with explorer.trace() as trace:
        values += [leaf * 1 for leaf in leaves]
        for step, first, second in steps:
            values.append(step(values[first], values[second]))
        ((values[-1] + values[-2]).sum() + bias).backward()
    reported = {item.subject for item in findings(trace._graph)}
    assert reported == {f"leaves[{index}]" for index, leaf in enumerate(leaves) if leaf.grad is None}
