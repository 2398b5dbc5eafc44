"""Correct programs from many fields get no warning, and the mistake that is nearest to each still gets one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import explorer
from explorer.analysis.findings import findings

X = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
Y = torch.arange(16) % 3
TOKENS = torch.randint(1, 20, (4, 9), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(inputs=8, outputs=3, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(inputs, 16), activation(), nn.Linear(16, outputs))


def training(loss, *models, lr=1e-3):
    optimizer = torch.optim.Adam(nn.ModuleList(models).parameters(), lr)

    def step():
        value = loss()
        optimizer.zero_grad()
        value.backward()
        optimizer.step()

    return step


def warnings_of(step):
    with explorer.trace(check=True) as trace:
        step()
    found = findings(trace._graph)
    return [item for item in found if item.severity != "info" or item.kind == "check_error"]


def kinds_of(step):
    return {item.kind for item in warnings_of(step)}


def adversarial_training():
    model = nn.Sequential(mlp(), nn.Dropout(0.1))

    def loss():
        x = X.clone().requires_grad_()
        F.cross_entropy(model.eval()(x), Y).backward()
        return F.cross_entropy(model.train()(X + 0.1 * x.grad.sign()), Y)

    return training(loss, model)


def meta_learning():
    model, y = mlp(8, 1), X.sum(1, keepdim=True)

    def loss():
        weights = dict(model.named_parameters())
        inner = torch.autograd.grad(F.mse_loss(model(X), y), list(weights.values()), create_graph=True)
        adapted = {name: weights[name] - 0.1 * gradient for name, gradient in zip(weights, inner, strict=True)}
        return F.mse_loss(torch.func.functional_call(model, adapted, X), y)

    return training(loss, model)


def functional_descent():
    model = mlp()
    gradient = torch.func.grad(lambda weights: F.cross_entropy(torch.func.functional_call(model, weights, X), Y))

    def steps():
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        for _ in range(2):
            weights = {name: weights[name] - 0.1 * each for name, each in gradient(weights).items()}

    return steps


def conditional_generator():
    generator, critic = mlp(11, 8), mlp().requires_grad_(False)
    return training(lambda: F.cross_entropy(critic(generator(torch.cat([X, F.one_hot(Y)], 1))), Y), generator)


def conditional_autoencoder():
    encoder, decoder, y = nn.Linear(9, 2), mlp(10, 1), torch.randn(16, 1)

    def loss():
        code = encoder(torch.cat([X, y], 1)) + torch.randn(16, 2)
        return F.mse_loss(decoder(torch.cat([code, X], 1)), y)

    return training(loss, encoder, decoder)


def matched_predictions():
    model = mlp()

    def loss():
        scores = model(X)
        return F.cross_entropy(scores[scores[:, Y].argmax(0)], Y)

    return training(loss, model)


def sequence_autoencoder():
    embed, head = nn.Embedding(20, 8), nn.Linear(8, 20)
    encoder, decoder = nn.GRU(8, 8, batch_first=True), nn.GRU(8, 8, batch_first=True)

    def loss():
        hidden, _ = decoder(embed(TOKENS[:, :-1]), encoder(embed(TOKENS))[1])
        return F.cross_entropy(head(hidden).mT, TOKENS[:, 1:])

    return training(loss, embed, encoder, decoder, head)


def answer_span():
    embed, head, tokens = nn.Embedding(20, 8, padding_idx=0), nn.Linear(8, 1), TOKENS.tril(4)
    return training(lambda: F.cross_entropy(head(embed(tokens))[..., 0], Y[:4]), embed, head)


def zeros_by_chance():
    embed, rnn, tokens = nn.Embedding(20, 8), nn.GRU(8, 3, batch_first=True), TOKENS.clone()
    tokens[2:, 1] = 0
    return training(lambda: F.mse_loss(rnn(embed(tokens))[0][..., 0], X.view(4, -1)[:, :9]), embed, rnn)


def attention_over_one_sentence():
    project, y = nn.Linear(8, 24), torch.randn(6, 8)

    def loss():
        query, key, value = project(X[:6]).chunk(3, 1)
        return F.mse_loss(head((query @ key.T).softmax(1) @ value), y)

    head = nn.Linear(8, 8)
    return training(loss, project, head)


def batch_norm_by_hand():
    first, last = nn.Linear(8, 16), nn.Linear(16, 3)

    def loss():
        hidden = first(X)
        return F.cross_entropy(last(((hidden - hidden.mean(0)) / hidden.std(0)).tanh()), Y)

    return training(loss, first, last)


def perceptual_loss(is_fixed=True):
    model, features = mlp(8, 8), mlp().train(not is_fixed)
    return training(lambda: F.mse_loss(features(model(X)), features(X).detach()), model)


class Tasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({name: nn.Linear(8, 3) for name in ("tags", "names", "roles")})

    def forward(self, x, tasks):
        return sum(self.heads[task](x) for task in tasks)


def head_chosen_by_name(tasks=("tags",)):
    model = Tasks()
    return training(lambda: F.cross_entropy(model(X, tasks), Y), model)


def head_chosen_by_the_loop():
    heads = nn.ModuleList(nn.Linear(8, 3) for _ in range(3))
    return training(lambda: F.cross_entropy(heads[1](X), Y), heads)


def pictures_from_a_generator(outputs=64):
    generator = nn.Sequential(nn.Linear(8, outputs), nn.BatchNorm1d(outputs))
    return torch.no_grad()(lambda: generator(X).clamp(0, 1))


def hinge_that_is_met():
    model = mlp(8, 1)
    nn.init.constant_(model[2].bias, -5)
    return training(lambda: model(X).relu().mean(), model)


def nearest_neighbours(reduce=torch.amin):
    model = mlp(8, 1)
    return training(lambda: reduce((model(X) - X[:, 0]).abs(), 0).mean(), model)


def late_step_of_a_handwritten_loss(earlier=101):
    model = mlp(8, 1, nn.Tanh)
    step = training(lambda: (model(X) - 100).square().mean(), model)
    for _ in range(earlier):
        step()
    nn.init.constant_(model[2].weight, 3.0)
    return step


def summed_likelihood_beside_a_classifier():
    encoder, decoder, head, pixels = mlp(8, 8), nn.Linear(8, 2048), nn.Linear(8, 3), torch.rand(16, 2048)

    def loss():
        code = encoder(X).tanh()
        return F.binary_cross_entropy_with_logits(decoder(code), pixels, reduction="sum") + F.cross_entropy(
            head(code), Y
        )

    return training(loss, encoder, decoder, head)


def validation_before_each_step():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())

    def epochs():
        for is_training in (False, True) * 2:
            loss = F.cross_entropy(model.train(is_training)(X), Y)
            if is_training:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

    return epochs


def one_step_at_each_learning_rate():
    def trials():
        for lr in (0.1, 0.01, 0.001):
            model = mlp()
            training(lambda model=model: F.cross_entropy(model(X), Y), model, lr=lr)()

    return trials


@pytest.mark.parametrize(
    "build",
    [
        adversarial_training,
        meta_learning,
        functional_descent,
        conditional_generator,
        conditional_autoencoder,
        matched_predictions,
        sequence_autoencoder,
        answer_span,
        zeros_by_chance,
        attention_over_one_sentence,
        batch_norm_by_hand,
        perceptual_loss,
        head_chosen_by_name,
        head_chosen_by_the_loop,
        pictures_from_a_generator,
        hinge_that_is_met,
        nearest_neighbours,
        late_step_of_a_handwritten_loss,
        summed_likelihood_beside_a_classifier,
        validation_before_each_step,
        one_step_at_each_learning_rate,
    ],
)
def test_a_correct_program(build):
    assert [item.message for item in warnings_of(build())] == []


@pytest.mark.parametrize(
    ("build", "change", "kind"),
    [
        (perceptual_loss, False, "not_in_optimizer"),
        (head_chosen_by_name, ("tags", "names"), "no_gradient"),
        (pictures_from_a_generator, 4, "wrong_mode"),
        (nearest_neighbours, torch.mean, "broadcast"),
        (late_step_of_a_handwritten_loss, 1, "weight_scale"),
    ],
)
def test_the_nearest_mistake(build, change, kind):
    assert kinds_of(build(change)) == {kind}


def test_a_frozen_backbone_that_is_given_random_inputs():
    backbone, head = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)).requires_grad_(False), nn.Linear(4, 3)
    assert kinds_of(training(lambda: F.cross_entropy(head(backbone(torch.randn(16, 8))), Y), head)) == {"batch_norm"}


def test_the_advice_on_sample_repairs_the_program():
    encoder, decoder = mlp(), mlp(3, 8)

    def step(is_repaired):
        def loss():
            code = torch.distributions.Normal(encoder(X), 1)
            draw = code.rsample if is_repaired else code.sample  # so that the call's text does not say `sample`
            return F.mse_loss(decoder(draw()), X)

        return training(loss, encoder, decoder)

    assert {"`rsample()`" in item.message for item in warnings_of(step(False))} == {True}
    assert warnings_of(step(True)) == []


@pytest.mark.parametrize(
    ("scores", "is_wrong"),
    [
        (lambda z: z.softmax(1) + 1e-8, True),
        (lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2, True),
        (lambda z: torch.cat([half.softmax(1) for half in z.chunk(2)]), True),
        (lambda z: F.batch_norm(z, None, None, training=True).relu(), True),
        (lambda z: 30 * z.sigmoid(), False),
        (lambda z: z.sigmoid() / 0.1, False),
        (lambda z: z + z.softmax(1), False),
    ],
)
def test_an_activation_some_way_before_the_loss(scores, is_wrong):
    model = mlp()
    assert kinds_of(training(lambda: F.cross_entropy(scores(model(X)), Y), model)) == (
        {"wrong_loss_input"} if is_wrong else set()
    )


@pytest.mark.parametrize(
    ("shape", "is_wrong"), [((2, 4, 5, 3), True), ((2, 1, 1, 3), False), ((2, 3, 4, 5), False), ((2, 60), False)]
)
def test_a_view_before_a_convolution(shape, is_wrong):
    x, sides = torch.randn(shape), (1, 1) if shape[1] == 1 else (4, 5)
    layer = nn.Conv2d(3, 2, 1)
    assert kinds_of(lambda: layer(x.view(2, 3, *sides))) == ({"scrambled_axes"} if is_wrong else set())


@pytest.mark.parametrize("heads", [2, 5])
@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.parametrize(
    "attend",
    [
        lambda q: F.dropout((q @ q.mT).softmax(-1), 0.1) @ q,
        lambda q: F.scaled_dot_product_attention(q, q, q),
        lambda q: torch.einsum("bhqk,bhkd->bhqd", (q @ q.mT).softmax(-1), q),
    ],
)
def test_heads_that_are_joined_without_a_transpose(attend, is_wrong, heads):
    x, layer = torch.randn(3, 5, 4), nn.Linear(4, heads * 4)

    def attention():
        result = attend(layer(x).view(3, 5, heads, 4).transpose(1, 2))
        return (result if is_wrong else result.transpose(1, 2)).reshape(3, 5, heads * 4)

    assert kinds_of(attention) == ({"scrambled_axes"} if is_wrong else set())


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda own, other: F.smooth_l1_loss(own[:, 0], 1 + 0.9 * other.max(1).values), set()),
        (lambda own, other: (own[:, :1] - other.gather(1, own.argmax(1, keepdim=True))).square().mean(), set()),
        (lambda own, other: F.cross_entropy(own + other, Y), {"not_in_optimizer"}),
        (lambda own, other: F.cross_entropy(own, Y) + F.cross_entropy(other, Y), {"not_in_optimizer"}),
    ],
)
def test_a_second_network_that_no_optimizer_holds_may_only_give_targets(loss, expected):
    online, second = mlp(), mlp()
    assert kinds_of(training(lambda: loss(online(X), second(X.flip(0))), online)) == expected


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_optimizers_that_share_weights_and_a_line_of_code(is_rebuilt):
    model = mlp()
    steps = (training(lambda: F.cross_entropy(model(X), Y), model) for _ in range(3))
    steps = steps if is_rebuilt else list(steps)
    assert kinds_of(lambda: [step() for step in steps]) == ({"rebuilt_optimizer"} if is_rebuilt else set())


@pytest.mark.parametrize(("batches", "expected"), [(1, set()), (2, {"batch_norm"})])
def test_batch_norm_is_trained_on_single_samples_only_if_that_recurs(batches, expected):
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)), X.view(1, 2, -1)
    step = training(lambda: F.mse_loss(model(x), x.flip(2)), model)
    assert kinds_of(lambda: [step() for _ in range(batches)]) == expected


def rnn_that_forgets_its_first_step():
    layer, head, inputs = nn.Linear(12, 4), nn.Linear(4, 3), torch.randn(40, 16, 8)

    def loss():
        state = torch.zeros(16, 4)
        for x in inputs:
            state = layer(torch.cat([x, state], 1)).tanh()
        return F.cross_entropy(head(state), Y)

    return training(loss, layer, head)


def dropped_condition():
    model, layer, condition = mlp(), nn.Linear(32, 8), torch.randn(16, 32)
    return training(lambda: F.cross_entropy(model(X + 0 * layer(condition)), Y), model, layer)


def class_token_behind_a_small_gate():
    layer, head, token = nn.Linear(8, 8), mlp(), torch.randn(8, requires_grad=True)
    return lambda: F.cross_entropy(head(token + 1e-7 * layer(X)), Y).backward()


def only_a_bias():
    bias = torch.zeros(3, requires_grad=True)
    return lambda: F.cross_entropy(bias.expand(len(Y), 3), Y).backward()


def linear_regression_from_randn():
    model, x = nn.Linear(32, 8), torch.randn(16, 32)
    nn.init.normal_(model.weight)
    return training(lambda: F.mse_loss(model(x), X), model)


def trying_backward():
    model = mlp(64)
    nn.init.normal_(model[0].weight)
    return lambda: model(torch.arange(256.0).view(4, 64)).sum().backward()


def looking_at_activations():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(3))
    return torch.no_grad()(lambda: model(X).std().item())


def tuning_the_norms():
    model = nn.Sequential(nn.LayerNorm(8), mlp())
    return training(lambda: F.cross_entropy(model(X), Y), model[0])


def as_many_bins_as_examples():
    model, centres = mlp(8, 1), torch.linspace(-1, 1, len(X))
    return training(lambda: F.cross_entropy(-(model(X) - centres).square(), Y), model)


def trying_thresholds():
    model, y = mlp(8, 1), (Y[:, None] > 0).float()

    def step():
        F.binary_cross_entropy_with_logits(scores := model(X), y).backward()
        return [((scores > threshold) == y).sum() for threshold in (-0.5, 0, 0.5)]

    return step


def trying_optimizers():
    def step():
        for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
            model = mlp()
            F.cross_entropy(model(X), Y).backward()
            kind(model.parameters(), 0.01).step()

    return step


@pytest.mark.parametrize(
    "program",
    [
        rnn_that_forgets_its_first_step,
        dropped_condition,
        class_token_behind_a_small_gate,
        only_a_bias,
        linear_regression_from_randn,
        trying_backward,
        looking_at_activations,
        tuning_the_norms,
        as_many_bins_as_examples,
        trying_thresholds,
        trying_optimizers,
    ],
)
def test_a_small_experiment_gets_no_warning(program):
    assert warnings_of(program()) == []
