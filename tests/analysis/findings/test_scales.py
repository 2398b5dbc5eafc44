"""Numbers out of scale: each gets one warning, its advice repairs the program, and what only looks wrong gets none."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import explorer
from tests.cases.scales import MISTAKES, data, matrices, mlp, training


def warned(step, steps=2):
    with explorer.trace(check=True) as trace:
        for _ in range(steps):
            step()
    found = trace.findings()
    assert "check_error" not in set(found.kind)
    return found[found.severity != "info"]


def built(name, fixed=False):
    torch.manual_seed(0)
    return MISTAKES[name].build(fixed)


@pytest.mark.parametrize("name", MISTAKES)
def test_the_advice_removes_the_warning_and_the_model_learns_better(name):
    _, kind, cause, advice, steps = MISTAKES[name]
    found = warned(built(name), steps)
    assert list(zip(found.kind, found.cause.fillna(""), strict=True)) == [(kind, cause or "")], list(found.message)
    assert advice in found.message.iloc[0] and "cases/scales.py, line" in found.message.iloc[0]
    assert list(warned(built(name, fixed=True), steps).message) == []
    wrong, fixed = ([step() for _ in range(40)][-1] for step in (built(name), built(name, fixed=True)))
    assert not fixed >= 0.8 * wrong


def test_the_share_of_the_gradient_is_autograds():
    torch.manual_seed(0)
    (x, y), model = data(), mlp(nn.Tanh)
    nn.init.constant_(model[0].bias, 2)
    given = model[0](x)
    (slopes,) = torch.autograd.grad(given.tanh().sum(), given)
    (message,) = warned(training(model, x, y)).message
    assert re.search(r"pass back (\d+%)", message)[1] == f"{slopes.mean():.0%}"


def test_a_trained_batch_norm_that_is_given_raw_pixels():
    model, images = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=1)), torch.rand(4, 3, 8, 8)
    model(images)
    model.eval()
    assert list(warned(torch.no_grad()(lambda: model(images * 255))).cause) == ["large"]
    assert warned(torch.no_grad()(lambda: model(images))).empty


def trained_until_its_weights_are_large(bias):
    """A tanh network that has learnt a batch by heart, its optimizer, and the batch."""
    torch.manual_seed(0)
    x, y = torch.randn(256, 16), torch.randint(4, (256,))
    model = nn.Sequential(
        nn.Linear(16, 64, bias), nn.Tanh(), nn.Linear(64, 64, bias), nn.Tanh(), nn.Linear(64, 4, bias)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    step = training(model, x, y, optimizer=lambda *_, lr: optimizer)
    assert [step() for _ in range(120)][-1] < 0.1 and model[2].weight.std() > 0.5
    return model, optimizer, x


def test_new_labels_do_not_make_trained_weights_a_bad_initialisation():
    model, _, x = trained_until_its_weights_are_large(bias=True)
    loaded = copy.deepcopy(model)  # with a new optimizer, only the weights show that they were trained
    assert list(warned(training(loaded, x, torch.randint(4, (256,)), lr=1e-3)).message) == []


def test_the_optimizers_count_of_steps_shows_that_weights_were_trained():
    model, optimizer, x = trained_until_its_weights_are_large(bias=False)
    step = training(model, x, torch.randint(4, (256,)), optimizer=lambda *_, lr: optimizer)
    assert list(warned(step, steps=1).message) == []


@pytest.mark.parametrize("draw", [nn.init.normal_, nn.init.uniform_, lambda weight: nn.init.normal_(weight, std=3)])
def test_biases_that_are_drawn_like_the_weights_do_not_look_trained(draw):
    torch.manual_seed(0)
    model = mlp(nn.Tanh, depth=2, width=64)
    for parameter in model.parameters():
        draw(parameter)
    assert list(warned(training(model, *data())).kind) == ["weight_scale"]


def normalised_after_the_first_layer(x, y):
    return training(mlp().insert(1, nn.BatchNorm1d(32)), x * 100 + 500, y)


def weights_that_suit_large_inputs(x, y):
    model = mlp()
    model[0].weight.data /= 100
    return training(model, x * 100, y, lr=1e-5)


def saturated_after_learning(x, y):
    model = mlp(nn.Tanh)
    step = training(model, x, y, optimizer=torch.optim.Adam, lr=0.3)
    for _ in range(30):
        step()
    return step


def a_hinge_that_is_met(x, y):
    return training(mlp(), x, y, lambda scores, y: F.cross_entropy(scores, y) + (scores.abs() - 10).relu().mean())


def a_last_layer_near_zero(x, y):
    model = mlp(depth=4)
    nn.init.normal_(model[-1].weight, std=1e-6)
    return training(model, x, y, optimizer=torch.optim.Adam, lr=0.01)


def a_small_weight_on_a_second_task(x, y):
    return training(mlp(), x, y, lambda s, y: F.cross_entropy(s, y) + 1e-4 * F.mse_loss(s[:, 0], x[:, 0]))


def eight_default_layers(x, y):
    return training(mlp(depth=7), x, y, optimizer=torch.optim.Adam, lr=1e-3)


def bfloat16_weights_with_a_large_step(x, y):
    return training(mlp().bfloat16(), x.bfloat16(), y, optimizer=torch.optim.Adam, lr=3e-3)


def large_weights_under_normalisation(x, y):
    model = mlp().insert(1, nn.LayerNorm(32))
    nn.init.normal_(matrices(model)[0], std=3)
    return training(model, x, y)


def returns_given_before_the_values(x, y):
    return training(mlp(outputs=1), x, 20 + x[:, :1] * x[:, 1:2], lambda values, y: F.mse_loss(y, values), lr=1e-3)


def cosines_with_a_margin(x, y):
    def loss(features, y):
        return F.cross_entropy(64 * (F.normalize(features) @ centres.T - 0.35 * F.one_hot(y)), y)

    centres = F.normalize(torch.randn(4, 16))
    return training(mlp(outputs=16), x, y, loss, lr=1e-4)


def a_line_through_large_numbers(x, y):
    x = torch.linspace(0, 100, 64)[:, None]
    return training(nn.Linear(1, 1), x, 2 * x + 1, F.mse_loss, lr=1e-4)


def a_gate_whose_narrow_layer_is_off(x, y):
    model, gate = mlp(), nn.Sequential(nn.Linear(32, 2), nn.ReLU(), nn.Linear(2, 32), nn.Sigmoid())
    nn.init.constant_(gate[0].bias, -3)

    def forward(x):
        hidden = model[1](model[0](x))
        return model[2](hidden * gate(hidden))

    forward.parameters = nn.ModuleList([model, gate]).parameters
    return training(forward, x, y)


@pytest.mark.parametrize(
    "build",
    [
        returns_given_before_the_values,
        cosines_with_a_margin,
        a_line_through_large_numbers,
        a_gate_whose_narrow_layer_is_off,
        normalised_after_the_first_layer,
        weights_that_suit_large_inputs,
        saturated_after_learning,
        a_hinge_that_is_met,
        a_last_layer_near_zero,
        a_small_weight_on_a_second_task,
        eight_default_layers,
        bfloat16_weights_with_a_large_step,
        large_weights_under_normalisation,
    ],
)
def test_what_only_looks_wrong(build):
    torch.manual_seed(0)
    assert list(warned(build(*data())).message) == []
