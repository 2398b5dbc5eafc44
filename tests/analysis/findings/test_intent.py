import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap

import explorer
from explorer.analysis.findings import findings

X = torch.randn(4, 4)


def told(trace):
    return {(item.cause, item.severity) for item in findings(trace._graph)}


@pytest.mark.parametrize(
    "keep_books",
    [
        lambda model, other: other.state_dict(),
        lambda model, other: other.update_parameters(model),
        lambda model, other: [weight.norm().item() for weight in other.parameters()],
    ],
)
def test_a_model_that_never_runs(keep_books):
    model = nn.Linear(4, 4)
    other = torch.optim.swa_utils.AveragedModel(model)
    with explorer.trace() as trace:
        model(X).sum().backward()
        keep_books(model, other)
    assert told(trace) == set()


def test_a_model_that_never_runs_though_the_optimizer_holds_it():
    model, other = nn.Linear(4, 4), nn.Linear(4, 4)
    optimizer = torch.optim.SGD([*model.parameters(), *other.parameters()], lr=0.1)
    with explorer.trace() as trace:
        model(X).sum().backward()
        optimizer.step()
    assert told(trace) == {("unused", "warning")}


def test_a_model_that_runs_on_other_weights():
    model, maker = nn.Linear(4, 4, bias=False), nn.Linear(4, 4)
    weights = {"weight": model.weight.detach()}
    with explorer.trace() as per_sample:
        vmap(grad(lambda weights, x: functional_call(model, weights, x).sum()), (None, 0))(weights, X)
    with explorer.trace() as generated:
        functional_call(model, {"weight": maker(X)}, X).sum().backward()
    assert told(per_sample) == told(generated) == set()


def test_a_saliency_map_passes_the_other_head_by():
    one, other, x = nn.Linear(4, 1), nn.Linear(4, 1), X.clone().requires_grad_()
    with explorer.trace() as trace:
        scores = one(x), other(x)
        torch.autograd.grad(scores[0].sum(), x)
    assert told(trace) == set()


@pytest.mark.parametrize(("feeds", "severity"), [(False, "info"), (True, "warning")])
def test_a_teacher_and_an_encoder(feeds, severity):
    model, other = nn.Linear(4, 4), nn.Linear(4, 4)
    with explorer.trace() as trace:
        with torch.no_grad():
            result = other(X)
        F.mse_loss(model(result if feeds else X), result).backward()
    assert told(trace) == {("no_grad", severity)}


def assigned(key, query):
    key.data = 0.9 * key.data + 0.1 * query.data


@pytest.mark.parametrize(
    ("follow", "severity"),
    [
        (assigned, "info"),
        (lambda key, query: key.data.lerp_(query.data, 0.1), "info"),
        (lambda key, query: key.copy_(0.9 * key + 0.1 * query), "info"),
        (lambda key, query: key.clamp_(-1, 1), "warning"),
    ],
)
def test_a_momentum_encoder_that_the_optimizer_holds_too(follow, severity):
    query = nn.Linear(4, 4)
    key = copy.deepcopy(query)
    optimizer = torch.optim.SGD([*query.parameters(), *key.parameters()], lr=0.1)
    with explorer.trace() as trace:
        with torch.no_grad():
            for pair in zip(key.parameters(), query.parameters(), strict=True):
                follow(*pair)
            target = key(X)
        F.mse_loss(query(X), target).backward()
        optimizer.step()
    assert told(trace) == {("no_grad", severity)}


class Experts(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.choose, self.experts = choose, nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        return self.experts[self.choose(x)](x)


@pytest.mark.parametrize(("choose", "severity"), [(lambda x: int(x.sum() > 0), "info"), (lambda x: 0, "warning")])
def test_an_expert_that_was_not_chosen(choose, severity):
    model = Experts(choose)
    with explorer.trace() as trace:
        model(X).sum().backward()
    assert told(trace) == {("unused", severity)}
