"""`until="nan"`, against the same loops untraced."""

import contextlib
import gc
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import explorer
from explorer.runtime.recording import captures, until
from explorer.runtime.recording.recorder import Recorder
from tests.cases.outcomes import check


class Net(nn.Module):
    """An input of -1 makes a NaN in forward, and one of 0 makes one in backward."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gain, self.drop, self.head = nn.Parameter(torch.ones(2)), nn.Dropout(0.1), nn.Linear(2, 3)
        self.mask = torch.tensor([0, 0, -math.inf])

    def forward(self, x):
        scores = self.head(self.drop((x * self.gain).sqrt())) + self.mask
        return F.cross_entropy(scores, torch.zeros(len(x), dtype=torch.long))


def batches(count, bad=None, number=-1.0):
    return [torch.full((4, 2), number if step == bad else 1.0 + step % 3) for step in range(1, count + 1)]


def plain(model, data, criterion=None):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for x in data:
        optimizer.zero_grad()
        loss = (criterion or model)(x)
        loss.backward()
        optimizer.step()
        loss.item()


def clipped_and_accumulated(model, data):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in data:
        for half in x.chunk(2):
            (model(half) / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()


def with_closure(model, data):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for x in data:

        def closure(x=x):
            optimizer.zero_grad()
            model(x).backward()

        optimizer.step(closure)


def by_hand(model, data):
    for x in data:
        model.zero_grad()
        model(x).backward()
        for weight in model.parameters():
            weight.data -= 0.01 * weight.grad


def scaled(model, data, scale=2.0**16):
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu", init_scale=scale)
    for x in data:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=scale > 2**16):
            loss = model(x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


LOOPS = [plain, clipped_and_accumulated, with_closure, by_hand, scaled]


def weights_after(loop, data, context=None):
    model = Net()
    with context or contextlib.nullcontext():
        loop(model, data)
    return [weight.tolist() for weight in model.parameters()]


def finding(trace, kind):
    [row] = trace.findings().query("kind == @kind").itertuples()
    return row


@pytest.mark.parametrize("bad", [1, 4])
@pytest.mark.parametrize(("loop", "number"), [*itertools.product(LOOPS[:-1], [-1.0, 0.0]), (scaled, -1.0)])
def test_it_stops_before_the_weights_are_spoiled(loop, number, bad):
    assert weights_after(loop, batches(9, bad, number), explorer.trace(until="nan")) == weights_after(
        loop, batches(bad - 1)
    )
    trace = check()
    ops, found = trace.ops(), finding(trace, "non_finite")
    assert set(ops.step) == {bad} == {found.step} and set(trace.findings().kind) == {"non_finite", "stopped"}
    culprit = ops.loc[found.op_id]
    assert (culprit.op if number else ops.op[culprit.forward_op]) == "aten.sqrt.default"
    assert all(trace.value(int(value))().isfinite().all() for value in culprit.inputs)
    assert [each.step for each in trace._graph.history] == list(range(1, bad))


@pytest.mark.parametrize("loop", LOOPS)
def test_a_healthy_loop_runs_unchanged_and_shows_its_last_step(loop):
    assert weights_after(loop, batches(4), explorer.trace(until=" NaN")) == weights_after(loop, batches(4))
    trace = check()
    assert set(trace.ops().step) == {4} and {"forward", "backward", "optimizer"} <= set(trace.ops().phase)
    assert "finite in 4 steps" in trace.findings().message.item()
    assert set(trace.parameters().name) == {"model.gain", "model.head.weight", "model.head.bias"}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_history_has_the_unscaled_loss_and_the_norm_before_clipping(loop, tmp_path):
    model = Net()
    model.drop.p = 0
    loss = model(batches(1)[0])
    norm = nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    with explorer.trace(until="nan") as trace:
        loop(model, batches(3, bad=3))
    first = trace._graph.history[0]
    assert (first.loss, first.gradient_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    trace.save(tmp_path / "nan.explorer.json")
    loaded = explorer.load(tmp_path / "nan.explorer.json")
    assert loaded._graph.history == trace._graph.history and loaded.findings().equals(trace.findings())


def test_steps_that_a_scaler_skips_are_not_it():
    def overflowing(model, data):
        scaled(model, data, 2.0**22)

    assert weights_after(overflowing, batches(12), explorer.trace(until="nan")) == weights_after(
        overflowing, batches(12)
    )
    assert finding(check(), "stopped").cause == "end" and "skipped" in finding(check(), "stopped").message


def test_a_scaler_does_not_hide_gradients_that_are_never_finite():
    weights_after(scaled, [torch.zeros(1, 2)] * 50, explorer.trace(until="nan"))
    assert finding(check(), "stopped").cause == "nan" and finding(check(), "non_finite").severity == "warning"


def test_huge_finite_gradients_are_not_it():
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1e-31)
    with explorer.trace(until="nan") as trace:
        for _ in range(2):
            optimizer.zero_grad()
            (weight * 1e30).sum().backward()
            optimizer.step()
    assert finding(trace, "stopped").cause == "end"
    assert trace._graph.history[-1].gradient_norm == pytest.approx(2**0.5 * 1e30)


def test_gradients_that_are_spoiled_after_backward():
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.25)
    with explorer.trace(until="nan") as trace:
        for factor in (1, 1, 0, 1):
            optimizer.zero_grad()
            (weight * factor).sum().backward()
            weight.grad /= weight.grad.max()
            optimizer.step()
    assert weight.tolist() == [0.5, 0.5] and finding(trace, "non_finite").subject == "aten.div_.Tensor"


@pytest.mark.parametrize(("steps", "says"), [(5, "rebuild or reload"), (1, "left a weight that is not")])
def test_an_update_that_spoils_the_weights_is_the_step_shown(steps, says):
    model, x = nn.Linear(2, 1).half(), torch.tensor([[0.0, 1.0]]).half()
    optimizer = torch.optim.Adam(model.parameters())
    with explorer.trace(until="nan") as trace:
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    found = finding(check(trace), "non_finite")
    assert found.step == 1 and trace.ops().phase[found.op_id] == "optimizer"
    assert says in finding(trace, "stopped").message


def test_an_update_that_is_too_large_to_replay_is_not_blamed_on_the_time_before_the_trace(monkeypatch):
    monkeypatch.setattr(captures, "DEFAULT_BUDGET", 0)
    model, x = nn.Linear(2, 1).half(), torch.tensor([[0.0, 1.0]]).half()
    with explorer.trace(until="nan") as trace:
        plain(model, range(3), lambda _: model(x).sum())
    assert "were bad before step 2." in finding(trace, "non_finite").message
    assert "`eps` of 1e-08 underflows" in finding(trace, "stopped").message


def test_without_backward_the_models_output_is_watched():
    model, outputs = Net(), []
    with explorer.trace(until="nan") as trace, torch.no_grad():
        for x in batches(6, bad=3):
            outputs.append(model(x))
    assert len(outputs) == 3 and (finding(trace, "non_finite").step, finding(trace, "stopped").cause) == (3, "nan")


def test_a_nan_inside_generate():
    class Decoder(nn.Linear):
        def forward(self, x):
            return super().forward(x.sqrt())

        def generate(self, data):
            return [self(x).argmax() for x in data]

    model = Decoder(2, 3)
    with explorer.trace(until="nan") as trace, torch.no_grad():
        model.generate(batches(6, bad=3))
    assert (finding(trace, "non_finite").step, finding(trace, "non_finite").subject) == (3, "aten.sqrt.default")


@pytest.mark.parametrize(
    "refuse",
    [
        lambda p: F.binary_cross_entropy(p, torch.ones_like(p)),
        lambda p: torch.distributions.Normal(p, 1, validate_args=True).log_prob(torch.ones(())).mean(),
        lambda p: p.gather(1, p.multinomial(1)).mean(),
    ],
)
def test_a_nan_that_makes_the_code_raise_before_there_is_a_loss(refuse):
    model = nn.Linear(2, 3)
    with pytest.raises((RuntimeError, ValueError)), explorer.trace(until="nan"):
        plain(model, batches(6, bad=3), lambda x: refuse(model(x.sqrt()).sigmoid()))
    found = finding(check(), "non_finite")
    assert (found.step, found.subject, finding(check(), "error").step) == (3, "aten.sqrt.default", 3)
    assert finding(check(), "stopped").cause == "nan" and "sqrt" in check().show()._view.overview().selection


@pytest.mark.parametrize(
    "is_bad", [torch.isnan, lambda loss: not loss.isfinite(), lambda loss: math.isnan(loss.item())]
)
@pytest.mark.parametrize("skips", [False, True])
def test_a_loop_that_leaves_out_backward_for_a_bad_loss(is_bad, skips):
    def guarded(model, data):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x in data:
            if not is_bad(loss := model(x)):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            elif not skips:
                break

    assert weights_after(guarded, batches(6, 3), explorer.trace(until="nan")) == weights_after(guarded, batches(2))
    assert (finding(check(), "non_finite").step, finding(check(), "non_finite").subject) == (3, "aten.sqrt.default")


def test_a_term_that_the_code_drops_when_it_is_nan_is_not_it():
    model = Net()

    def criterion(x):
        term = model.gain[:0].mean()
        return model(x) + (0 if term.isnan() else term)

    with explorer.trace(until="nan") as trace:
        plain(model, batches(3), criterion)
    assert trace.findings().cause.tolist() == ["end"]


def test_the_stop_says_what_else_is_spoiled():
    model = nn.BatchNorm1d(2)
    with explorer.trace(until="nan") as trace:
        plain(model, batches(3, bad=2, number=math.nan), lambda x: model(x).sum())
    assert model.running_mean.isnan().all() and model.weight.isfinite().all()
    assert "spoiled `model.running_mean` and 1 more" in finding(trace, "stopped").message
    assert "diverged" not in finding(trace, "stopped").message


def test_a_divergence_is_named_and_its_values_outlive_the_model():
    def diverge():
        weight = torch.ones((), requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=500.5)
        for _ in range(20):  # each step multiplies the weight by -1,000
            optimizer.zero_grad()
            weight.square().backward()
            optimizer.step()

    with explorer.trace(until="nan") as trace:
        diverge()
    gc.collect()
    assert "grown from 2 at step 1 to 2e+18 at step 7" in finding(trace, "stopped").message
    assert trace.value("weight")().item() == pytest.approx(-1e21, rel=1e-4)
    assert all(trace.value(int(value))().numel() == 1 for value in trace.tensors().index)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_interrupt_shows_the_latest_whole_step_and_an_error_its_own(error):
    def data():
        yield from batches(3)
        raise error

    with pytest.raises(error):
        weights_after(plain, data(), explorer.trace(until="nan"))
    trace = check()
    if error is KeyboardInterrupt:
        assert set(trace.ops().step) == {3} and trace.findings().cause.item() == "interrupt"
    else:
        assert set(trace.ops().step) == {4} and trace.findings().kind.item() == "error"


def test_only_the_latest_steps_are_held_and_progress_shows(monkeypatch, capsys):
    for name, value in (("_LATEST_STEPS", 4), ("_EARLIER_STEPS", 4)):
        monkeypatch.setattr(until, name, value)
    monkeypatch.setattr("explorer.graph.progress.SECONDS_QUIET", 0)
    logs = []

    def data():
        for step, x in enumerate(batches(30)):
            if step in (5, 29):
                logs.append(sum(type(each) is Recorder for each in gc.get_objects()))
            yield x

    gc.collect()
    weights_after(plain, data(), explorer.trace(until="nan"))
    steps = [each.step for each in explorer.last()._graph.history]
    assert logs[0] == logs[1] and len(steps) <= 8 and steps[-4:] == [27, 28, 29, 30]
    assert "no NaN up to step 1, loss " in capsys.readouterr().err


def test_a_first_update_that_spoils_a_model_built_in_the_same_step():
    with explorer.trace(until="nan") as trace:
        model, x = nn.Linear(2, 1).half(), torch.tensor([[0.0, 1.0]]).half()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    cause, stopped = trace.findings().message
    assert "underflows to 0 in float16" in cause and "This is step 1, which spoiled the weights" in stopped
