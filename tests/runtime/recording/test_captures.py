"""Outside tensors: their names, and whether they are still what was traced."""

import collections
import dataclasses
import functools
import gc
import types
import weakref

import pytest
import torch
from torch import nn

import explorer
from explorer.runtime.core import search
from explorer.runtime.recording import captures
from tests.cases.outcomes import check

SCALE = torch.tensor(2.0)
ENCODER = nn.Linear(2, 2)


def statuses(trace):
    return dict(trace.captures()[["name", "status"]].values)


@dataclasses.dataclass(slots=True)
class Config:
    masks: list


def test_names_in_order_of_first_use():
    def scaled(x, shift=torch.zeros(2)):  # noqa: B008
        return x * gain + shift

    class Net(nn.Module):
        table = torch.ones(2)

        def __init__(self):
            super().__init__()
            self.plain = torch.ones(2)
            self.register_buffer("mean", torch.ones(2))
            self.weight = nn.Parameter(torch.ones(2))

        def forward(self, x):
            return x + self.plain + self.mean + self.weight + self.table

    def make(hidden):
        return lambda x: x + hidden

    gain, net, closed = torch.ones(2), Net(), make(torch.ones(2))
    batch, cfg = collections.UserDict(image=torch.ones(2)), Config([torch.ones(2)])
    queue, members = collections.deque([types.SimpleNamespace(item=torch.ones(2))]), {torch.ones(2)}
    with explorer.trace() as trace:
        y = scaled(net(batch["image"] * cfg.masks[0]))
        y = closed(y) + queue[0].item + next(iter(members)) + torch.tensor([1.0, 2.0]) + batch["image"]
    assert check(trace).captures()[["name", "role", "by_ref"]].values.tolist() == [
        ['batch["image"]', "input", True],
        ["cfg.masks[0]", "input", True],
        ["net.plain", "input", True],
        ["net.mean", "buffer", True],
        ["net.weight", "parameter", True],
        ["net.table", "input", True],
        ["gain", "input", True],
        ["scaled.__defaults__[0]", "input", True],
        ["hidden", "input", True],
        ["queue[0].item", "input", True],
        ["<unnamed 1>", "input", False],
        ["<constant 1>", "constant", False],
    ]
    assert set(statuses(trace).values()) == {"same"}
    assert trace.snapshot()["cfg.masks[0]"] is cfg.masks[0]
    assert len(trace.snapshot()) == 10
    assert torch.equal(trace.replay()["y"], y)


def test_a_name_is_the_one_from_before_the_code_ran():
    batches = [torch.ones(1), torch.zeros(1)]
    x = torch.ones(1)
    batch = batches[1]
    with explorer.trace() as trace:
        old, x = x, None
        for batch in batches:
            x = old + batch
    assert statuses(trace) == {"x": "rebound", "batches[0]": "same", "batches[1]": "same"}


def test_optimizer_state_and_gradients():
    model = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).backward()
    optimizer.step()
    with explorer.trace() as trace:
        optimizer.step()
    roles = dict(trace.captures()[["name", "role"]].values)
    assert roles['optimizer.state[model.weight]["exp_avg"]'] == "optimizer_state"
    assert (roles["model.weight.grad"], roles["model.weight"]) == ("gradient", "parameter")
    assert trace.snapshot()['optimizer.state[model.weight]["step"]'] == 2


def test_the_outermost_model_names_its_parts():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2)))
    layer, x = model[0][0], torch.ones(2)
    with explorer.trace() as trace:
        model(layer(x))
    assert list(trace.parameters().name) == ["model.0.0.weight", "model.0.0.bias"]


def test_searching_runs_none_of_the_users_code():
    ran = []

    def spy(name):
        return lambda self, *args: ran.append(name)

    hooks = {name: spy(name) for name in ("__iter__", "__len__", "__getitem__", "items", "values", "keys", "__eq__")}
    hooks |= {"lazy": property(spy("property")), "__class__": property(spy("class")), "__getattr__": spy("getattr")}
    odd = [type("Odd", (base,), hooks)() for base in (object, list, dict, tuple)]
    generator, hidden = (ran.append("generator") for _ in range(1)), {torch.ones(1)}
    with explorer.trace() as trace:
        kept = odd, generator, next(iter(hidden)) + 1
    check(trace).captures()
    assert (ran, len(kept)) == ([], 3)


def test_the_search_is_bounded(monkeypatch):
    parts, visits = search._parts, []
    monkeypatch.setattr(search, "_parts", lambda *args: (visits.append(1) or part for part in parts(*args)))
    huge = [[[0] * 1000 for _ in range(30)]] * 10 + [[[0] * 300] for _ in range(3000)]
    near, hidden = {"x": torch.ones(1)}, {torch.ones(1)}
    with explorer.trace() as trace:
        for _ in range(20):
            len(huge) + near["x"] + next(iter(hidden)) + torch.tensor(1.0)
    assert len(visits) < 250_000
    assert trace.captures().name[0] == 'near["x"]'


def test_given_names_reach_what_the_search_cannot():
    hidden = {torch.ones(1)}
    get = functools.partial(min, hidden)
    with explorer.trace(captures={"secret": get}) as trace:
        get() + 1
    assert statuses(trace) == {"secret": "same"}
    hidden.clear()
    assert statuses(trace) == {"secret": "gone"}
    with pytest.raises(explorer.ExplorerError, match="secret"), explorer.trace(captures={"secret": get}):
        pytest.fail("the code ran")


def test_an_object_that_keeps_its_trace_is_freed_though_it_gave_a_name():
    class Trainer:
        def run(self):
            self.hidden = {torch.ones(1)}
            with explorer.trace(captures={"secret": lambda: min(self.hidden)}) as self.trace:
                min(self.hidden) + 1

    trainer = Trainer()
    trainer.run()
    assert statuses(trainer.trace) == {"secret": "same"}
    ref = weakref.ref(trainer)
    del trainer
    with explorer.trace():  # `explorer.last()` holds the latest trace
        pass
    gc.collect()
    assert ref() is None


def fused_step(model):
    model.weight.grad = torch.ones_like(model.weight)
    model.optimizers[0].step()


def traced_write(model):
    with explorer.trace():
        model.weight.data.add_(1)


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (lambda model: None, "same"),
        (lambda model: model.weight.detach()[0].zero_(), "mutated"),
        (lambda model: setattr(model.weight, "data", torch.ones(1, 2)), "mutated"),
        (lambda model: model.half().float(), "mutated"),
        (fused_step, "mutated"),
        (traced_write, "mutated"),
        (lambda model: setattr(model, "weight", nn.Parameter(model.weight.detach())), "rebound"),
        (lambda model: delattr(model, "weight"), "gone"),
    ],
)
def test_status_follows_the_present(change, status):
    model, x = nn.Linear(2, 1, bias=False), torch.ones(2)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    model.optimizers = [optimizer]
    fused_step(model)
    with explorer.trace() as trace:
        y = model(x)
    y = y.clone()  # so that the traced one is gone
    change(model)
    assert statuses(trace) == {"model.weight": status, "x": "same"}
    if status != "mutated":  # the optimizer still holds the old weight
        assert torch.equal(trace.value("y")(), y)
        optimizer.param_groups[0]["params"][0].data.add_(1)
    with pytest.raises(explorer.ExplorerError, match=r"`model\.weight`.*--keep 'model'"):
        trace.value("y")()


def test_names_outlive_the_function_that_traced():
    def run(net, batch):
        with explorer.trace() as trace:
            net(batch)
        return trace

    model, x = nn.Linear(2, 1), torch.ones(2)
    assert torch.equal(run(model, x).value("net")(), model(x))
    assert statuses(run(model, torch.ones(2)))["batch"] == "gone"


def test_nameless_tensors_are_kept_within_a_budget(monkeypatch):
    monkeypatch.setattr(captures, "DEFAULT_BUDGET", 100)
    small, large = {torch.ones(2)}, {torch.ones(200)}
    with explorer.trace() as trace:
        a, b = min(small) * 2, min(large) * 2
    min(small).zero_()
    a, b = a.clone(), b.clone()
    assert torch.equal(trace.value("a")(), a)
    with pytest.raises(explorer.ExplorerError, match=r"did not fit.*captures="):
        trace.value("b")()
    assert len(b) == 200


def test_a_global_read_inside_forward_is_hidden_state():
    class Net(nn.Module):
        def forward(self, x):
            return x * SCALE

    net, x = Net(), torch.ones(2)
    with explorer.trace() as trace:
        net(x)
    assert trace.findings()[["kind", "subject", "module"]].values.tolist() == [["hidden_capture", "SCALE", "net"]]
    with explorer.trace() as trace:
        nn.ReLU()(x * SCALE)
    assert trace.findings().empty


def test_history_from_before_the_trace():
    weight = torch.ones(2, requires_grad=True)
    features = weight.exp()
    features.sum().backward()
    with pytest.raises(RuntimeError, match="a second time"), explorer.trace() as trace:
        (features * weight).sum().backward()
    findings = trace.findings()
    assert findings[findings.kind == "earlier_graph"][["subject", "severity"]].values.tolist() == [
        ["features", "warning"]
    ]


def test_a_global_module_called_inside_forward_is_hidden_state():
    class Net(nn.Module):
        def forward(self, x):
            return ENCODER(x)

    net, x = Net(), torch.ones(2)
    with explorer.trace() as trace:
        net(x)
    assert trace.findings()[["kind", "subject", "module"]].values.tolist() == [["hidden_capture", "ENCODER", "net"]]


def test_batch_norm_trained_since_is_mutated():
    norm, x = nn.BatchNorm1d(2).eval(), torch.randn(3, 2)
    with explorer.trace() as trace:
        norm(x)
    assert statuses(trace)["norm.running_mean"] == "same"
    norm.train()(x)
    assert statuses(trace)["norm.running_mean"] == "mutated"
