import copy

import pytest
import torch
from torch import nn

import explorer
from explorer.analysis.findings import findings
from explorer.analysis.findings.grouping import together

X = torch.randn(8, 4)


def told(trace):
    return [(item.kind, item.cause, item.severity) for item in together(trace._graph, findings(trace._graph))]


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


def unchanged(model, before):
    pairs = zip(model.named_parameters(), before.parameters(), strict=True)
    return [f"model.{name}" for (name, now), then in pairs if torch.equal(now, then)]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_an_optimizer_built_for_an_earlier_model(kind):
    model, optimizer = mlp(), kind(mlp().parameters(), lr=0.1)
    with explorer.trace() as trace:
        model(X).sum().backward()
        optimizer.step()
    assert told(trace) == [("not_in_optimizer", "other_parameters", "warning")]


def test_a_head_that_was_replaced_is_found_though_clipping_reads_its_gradient():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(X).sum().backward()
    model[2] = nn.Linear(4, 1)
    before = copy.deepcopy(model)
    with explorer.trace() as trace:
        optimizer.zero_grad(set_to_none=False)
        model(X).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    found = findings(trace._graph)
    assert [item.subject for item in found] == unchanged(model, before) == ["model.2.weight", "model.2.bias"]
    assert trace._graph.sites[found[0].site].text == "optimizer.step()"


def test_a_step_on_zeroed_gradients_leaves_no_stale_gradient():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with explorer.trace() as trace:
        for _ in range(3):
            optimizer.zero_grad(set_to_none=False)
            optimizer.step()
            model(X).sum().backward()
            fresh = torch.autograd.grad(model(X).sum(), model[0].weight)
            assert torch.equal(model[0].weight.grad, *fresh)
            optimizer.step()
    assert "stale_gradient" not in {kind for kind, _, _ in told(trace)}


class Careless(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.out = use, nn.Linear(4, 1)
        self.layers, self.scale = [nn.Linear(4, 4)], torch.ones(4, requires_grad=True)

    def forward(self, x):
        return self.out(self.use(self, x))


@pytest.mark.parametrize(
    ("cause", "use"),
    [
        ("unregistered", lambda self, x: self.layers[0](x)),
        ("unregistered", lambda self, x: self.scale * x),
        ("made_in_forward", lambda self, x: nn.Linear(4, 4)(x)),
    ],
)
def test_weights_that_parameters_does_not_list(cause, use):
    model = Careless(use)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with explorer.trace() as trace:
        model(X).sum().backward()
        optimizer.step()
    assert told(trace) == [("not_in_optimizer", cause, "warning")]


@pytest.mark.parametrize("flat", [False, True])
def test_master_copies_in_float32(flat):
    model = mlp().bfloat16()
    weights = list(model.parameters())
    parts = [weights] if flat else [[weight] for weight in weights]
    masters = [nn.utils.parameters_to_vector(part).detach().float().requires_grad_() for part in parts]
    optimizer = torch.optim.AdamW(masters)
    with explorer.trace() as trace:
        (128 * model(X.bfloat16()).sum()).backward()
        for master, part in zip(masters, parts, strict=True):
            master.grad = torch.cat([weight.grad.flatten() for weight in part]).float() / 128
        optimizer.step()
    assert all(optimizer.state[master]["exp_avg"].any() for master in masters)
    assert told(trace) == []


def test_a_parameter_that_is_updated_by_hand_and_an_input_whose_gradient_is_wanted():
    model, x = mlp(), X.clone().requires_grad_()
    optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1)
    with explorer.trace() as trace:
        model(x).sum().backward()
        optimizer.step()
        for weight in model[2].parameters():
            weight.data -= 0.1 * weight.grad
    assert told(trace) == []


def test_zero_grad_between_backward_and_step():
    model = mlp()
    optimizer, before = torch.optim.AdamW(model.parameters()), copy.deepcopy(model)
    with explorer.trace() as trace:
        model(X).sum().backward()
        optimizer.zero_grad()
        optimizer.step()
    assert [item.subject for item in findings(trace._graph)] == unchanged(model, before)
    assert told(trace) == [("discarded_gradient", None, "warning")]


def by_hand(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}, None])
def test_a_loop_without_zero_grad(options):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), **options or {})
    with explorer.trace() as trace:
        for _ in range(2):
            model(X).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            by_hand(model) if options is None else optimizer.step()
    assert told(trace) == [("stale_gradient", "after_update", "warning")]
    assert len(findings(trace._graph)) == 4


@pytest.mark.parametrize("clearing", [None, {"set_to_none": True}, {"set_to_none": False}])
def test_a_gradient_from_before_the_trace_may_be_meant(clearing):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(X).sum().backward()
    with explorer.trace() as trace:
        model(X).sum().backward()
        optimizer.step()
        if clearing:
            optimizer.zero_grad(**clearing)
    assert told(trace) == ([] if clearing else [("stale_gradient", "before_trace", "info")])


def cleared_in_place(model, optimizer):
    optimizer.zero_grad(set_to_none=False)
    for _ in range(2):
        model(X).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()


def cleared_by_hand(model, optimizer):
    model(X).sum().backward()
    by_hand(model)
    for weight in model.parameters():
        weight.grad.data.mul_(0)


def adversarial(model, optimizer):
    model(X).sum().backward()
    weight = model[0].weight
    weight.data.add_(nudge := 0.1 * weight.grad.sign())
    model(X).sum().backward()
    weight.data.sub_(nudge)
    optimizer.step()
    model.zero_grad()


def with_a_closure(model, _):
    def closure():
        optimizer.zero_grad()
        (loss := model(X).square().sum()).backward()
        return loss

    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
    optimizer.step(closure)


def replaced_gradients(model, optimizer):
    optimizer.zero_grad()
    model(X).sum().backward()
    for weight in model.parameters():
        weight.grad = weight.grad.clamp(-1, 1)
    optimizer.step()


@pytest.mark.parametrize("step", [cleared_in_place, cleared_by_hand, adversarial, with_a_closure, replaced_gradients])
def test_right_loops_are_not_reported(step):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, nesterov=True, foreach=True)
    step(model, optimizer)
    with explorer.trace() as trace:
        for _ in range(2):
            step(model, optimizer)
    assert told(trace) == []


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gan_drops_what_the_generators_loss_gave_the_critic(set_to_none):
    generator, critic = nn.Linear(4, 4), mlp()
    of_generator, of_critic = (torch.optim.Adam(part.parameters()) for part in (generator, critic))
    with explorer.trace() as trace:
        for _ in range(2):
            of_critic.zero_grad(set_to_none)
            (critic(generator(X).detach()) - critic(X)).mean().backward()
            of_critic.step()
            of_generator.zero_grad(set_to_none)
            (-critic(generator(X))).mean().backward()
            of_generator.step()
    assert told(trace) == []


def test_an_optimizer_that_fits_an_input_to_a_model():
    model, image = mlp(), X.clone().requires_grad_()
    optimizer = torch.optim.SGD([image], lr=0.1)
    with explorer.trace() as trace:
        model(image).sum().backward()
        optimizer.step()
    assert told(trace) == [("not_in_optimizer", "other_parameters", "info")]


def test_a_layer_that_is_held_still_by_dropping_its_gradient():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with explorer.trace() as trace:
        model(X).sum().backward()
        model[2].weight.grad = None
        optimizer.step()
    assert told(trace) == []


def test_a_layer_that_is_built_in_forward_is_named_after_its_call():
    model = Careless(lambda self, x: nn.Linear(4, 4)(x))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with explorer.trace() as trace:
        model(X).sum().backward()
        optimizer.step()
    assert list(trace.findings().subject) == ["model.<Linear>.weight", "model.<Linear>.bias"]
    assert "model.<Linear>" in set(trace.modules().module)
