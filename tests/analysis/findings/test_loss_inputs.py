import pytest
import torch
import torch.nn.functional as F
from torch import nn

import explorer
from explorer.analysis.findings import findings


def reported(loss):
    model, x, labels = nn.Linear(4, 3), torch.randn(8, 4), torch.randint(3, (8,))
    with explorer.trace() as trace:
        for _ in range(2):
            loss(model(x), labels).backward()
    return findings(trace._graph), model


@pytest.mark.parametrize(
    ("cause", "source", "loss"),
    [
        ("softmax", "z.softmax", lambda z, y: F.cross_entropy(z.softmax(-1), y)),
        ("softmax", "F.softmax", lambda z, y: F.cross_entropy(F.softmax(z[None], -1).view(-1, 3).double(), y)),
        ("softmax", "z.softmax", lambda z, y: F.cross_entropy(z.softmax(-1), F.one_hot(y, 3).float())),
        ("softmax", "z.softmax", lambda z, y: F.nll_loss(z.softmax(-1), y)),
        ("sigmoid", "z.sigmoid", lambda z, y: F.binary_cross_entropy_with_logits(z.sigmoid()[:, 0], y / 2)),
        ("logits", "model", F.nll_loss),
    ],
)
def test_the_wrong_kind_of_score(cause, source, loss):
    (item,), _ = reported(loss)
    assert (item.kind, item.severity, item.cause) == ("wrong_loss_input", "warning", cause)
    assert f"from `{source}` (" in item.message


def test_a_single_class_gives_no_gradient_worth_having():
    (item,), model = reported(lambda z, y: F.cross_entropy(z[:, :1], y[:, None].float()))
    assert item.cause == "one_class"
    assert not model.weight.grad.any()


def only_in_a_metric(z, y):
    F.cross_entropy(z.softmax(-1), y)
    return F.cross_entropy(z, y)


@pytest.mark.parametrize(
    "loss",
    [
        F.cross_entropy,
        only_in_a_metric,
        lambda z, y: F.cross_entropy(z[:1], y[:1], label_smoothing=0.1),
        lambda z, y: F.cross_entropy(z.log_softmax(-1), y),
        lambda z, y: F.cross_entropy(30 * z.sigmoid(), y),
        lambda z, y: F.nll_loss(z.log_softmax(-1), y),
        lambda z, y: (z.logsumexp(-1) + F.nll_loss(z, y, reduction="none")).mean(),
        lambda z, y: F.nll_loss(z.softmax(-1).log(), y),
        lambda z, y: F.binary_cross_entropy(z.sigmoid()[:, 0], y / 2),
        lambda z, y: F.binary_cross_entropy_with_logits(z, z.detach().sigmoid()),
        lambda z, y: F.kl_div(z.log_softmax(-1), (2 * z).softmax(-1), reduction="batchmean"),
    ],
)
def test_what_is_right_is_not_reported(loss):
    assert reported(loss)[0] == ()


def test_an_lstm_cells_gates_are_each_squashed_once():
    cell = torch.nn.LSTMCell(3, 4)
    with explorer.trace() as trace:
        cell(torch.ones(2, 3))[0].sum().backward()
    assert trace.findings().empty


def test_one_softmax_that_feeds_several_losses_is_one_finding():
    model, labels = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), torch.arange(8) % 3

    def classify():
        return model(torch.randn(8, 4))

    with explorer.trace() as trace:
        real = F.cross_entropy(classify(), labels)
        fake = F.cross_entropy(classify(), labels)
        (real + fake).backward()
    assert list(trace.findings().cause) == ["softmax"]


@pytest.mark.parametrize(("dim", "expected"), [(0, ["wrong_axis"]), (1, [])])
def test_the_axis_of_a_softmax_over_nodes_of_which_some_are_labelled(dim, expected):
    found, _ = reported(lambda z, y: F.nll_loss((torch.rand(8, 8) @ z).log_softmax(dim)[torch.arange(5)], y[:5]))
    assert [item.kind for item in found] == expected


def test_pairs_may_be_normalised_in_either_direction():
    assert reported(lambda z, y: F.nll_loss((z @ z.flip(1).T).log_softmax(0), torch.arange(8)))[0] == ()


@pytest.mark.parametrize(
    ("cause", "loss"),
    [
        ("softmax", lambda z: torch.distributions.Categorical(logits=z.softmax(-1)).entropy().sum()),
        ("not_distribution", lambda z: F.cross_entropy(z, torch.ones(8, 3))),
        ("out_of_reach", lambda z: F.l1_loss(z.sigmoid(), torch.linspace(-9, 9, 24).view(8, 3))),
    ],
)
def test_a_composite_loss_is_recognised_when_a_saved_tensor_hook_runs_inside_it(cause, loss):
    model, x = nn.Linear(4, 3), torch.randn(8, 4)
    with explorer.trace(stats=True) as trace:
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda copy: copy):
            total = loss(model(x))
        total.backward()
    assert list(trace.findings().cause) == [cause]
