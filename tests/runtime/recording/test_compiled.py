"""`compile=True`, against `torch._dynamo.explain` and the untraced run."""

import copy

import pytest
import torch
from torch import nn

import explorer


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


class Backend(list):
    """The user's own. It notes the inputs of each graph that it is given."""

    __hash__, __eq__, __bool__ = object.__hash__, object.__eq__, lambda self: True

    def __call__(self, graph, inputs):
        self.append([type(each).__name__ for each in inputs])
        return graph


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.second = nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 2)

    def forward(self, x):
        x = self.drop(self.first(x))
        if x.abs().sum() > 0:
            x = x * 2
        return self.second(x)


def whole(x):
    return x.sin().cos()


def printing(x):
    x = x.sin()
    print(end="")
    return x.cos()


def nested(x):
    return printing(x + 1) * 2


def messages(trace, kind):
    return trace.findings().query("kind == @kind").message.tolist()


@pytest.mark.parametrize("function", [whole, nested, Branching()], ids=["whole", "nested", "branching"])
def test_the_counts_are_those_of_explain(function):
    x = torch.ones(3, 4)
    explained = torch._dynamo.explain(function)(x)
    compiled = torch.compile(function, backend="eager")
    for _ in range(2):  # a second trace finds the same, though Dynamo has seen the code by then
        with explorer.trace(compile=True) as trace:
            compiled(x)
        breaks = trace.graph_breaks()
        assert trace.ops().graph.nunique() == explained.graph_count
        assert breaks.line.tolist() == [each.user_stack[-1].lineno for each in explained.break_reasons]


def test_a_step_is_unchanged_and_its_operators_know_their_graph(tmp_path):
    model, x = Branching(), torch.ones(3, 4)
    reference, compiled = copy.deepcopy(model), torch.compile(model, backend=Backend())
    torch.manual_seed(0)
    reference(x).sum().backward()
    torch.manual_seed(0)
    with explorer.trace(compile=True, time=True) as trace:
        compiled(x).sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), reference.parameters(), strict=True))
    products = trace.ops().query("flops > 0")
    graphs = products.groupby(products.module.str.rpartition(".")[2]).graph.unique().map(list)
    assert graphs.to_dict() == {"first": [1], "second": [2]} and set(products.phase) == {"forward", "backward"}
    (found,) = trace.graph_breaks().itertuples()
    assert found.source == "if x.abs().sum() > 0:" and found.reason.startswith("Data-dependent branching")
    assert "2 graphs with 1 break" in trace.summary() and len(messages(trace, "graph_break")) == 1
    trace.assert_clean()
    assert trace.lines().query("source == @found.source").syncs.tolist() == [1]
    assert not any("Run the code once" in message for message in messages(trace, "warm_up"))
    trace.save(tmp_path / "a.explorer.json")
    assert explorer.load(tmp_path / "a.explorer.json").graph_breaks().equals(trace.graph_breaks())


@pytest.mark.parametrize("is_capturing", [False, True])
def test_a_compiled_optimizer_ends_a_step_and_our_hooks_are_not_blamed(is_capturing):
    model, x = nn.Linear(4, 1, bias=False), torch.ones(1, 4)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model.weight.detach().clone()
    update = torch.compile(optimizer.step, backend="eager")
    with explorer.trace(compile=is_capturing, step=3) as trace:
        for _ in range(4):
            model(x).backward()
            update()
    updates = trace.ops().query("phase == 'optimizer'")
    assert set(updates.step) == {3} and not messages(trace, "not_compiled")
    assert not is_capturing or updates.graph.notna().all()
    torch.testing.assert_close(model.weight, before - 10)


def test_a_recompilation_names_its_guard():
    compiled = torch.compile(whole, backend="eager")
    with explorer.trace(compile=True) as trace:
        for rows in (2, 2, 3, 4):  # the second size makes it dynamic
            compiled(torch.ones(rows, 4))
    (message,) = messages(trace, "recompiled")
    assert "once" in message and "size mismatch at index 0. expected 2, actual 3" in message
    assert trace.ops().graph.dropna().tolist() == [1] * 4 + [2] * 4


@pytest.mark.parametrize(("step", "times"), [(2, None), (range(1, 3), "once"), (range(1, 4), "2 times")])
def test_it_says_so_when_recompilations_in_other_steps_were_not_looked_for(step, times):
    model = nn.Linear(4, 1)
    compiled = torch.compile(model, backend="eager", dynamic=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with explorer.trace(compile=True, step=step) as trace:
        for rows in (2, 3, 4):
            compiled(torch.ones(rows, 4)).sum().backward()
            optimizer.step()
    assert [times in message for message in messages(trace, "recompiled")] == ([True] if times else [])
    assert bool(messages(trace, "recompiles_unchecked")) == (times != "2 times")


def test_it_says_that_calls_inside_a_graph_are_not_counted_as_steps():
    model = nn.Linear(4, 1)
    compiled = torch.compile(lambda x: model(x), backend="eager")
    with explorer.trace(compile=True, step=2) as trace:
        compiled(torch.ones(4)), compiled(torch.ones(4))
    assert "calls inside compiled code cannot be counted" in messages(trace, "step_not_reached")[0]


@pytest.mark.parametrize("is_warm", [False, True])
def test_the_users_backend_compiles_as_if_there_had_been_no_trace(is_warm):
    def history(is_traced):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        backend = Backend()
        compiled = torch.compile(printing, backend=backend)
        if is_warm:
            compiled(torch.ones(2))
        if is_traced:
            with explorer.trace(compile=True) as trace:
                compiled(torch.ones(3)), compiled(torch.ones(4))
            assert len(backend) == 2 * is_warm and len(trace.graph_breaks()) == 2
        compiled(torch.ones(2))
        return list(backend), dict(torch._dynamo.utils.counters["stats"])

    assert history(is_traced=True) == history(is_traced=False)


@pytest.mark.parametrize("has_one_cache", [False, True])
@torch._dynamo.config.patch(recompile_limit=3)
def test_many_traces_do_not_use_up_the_recompile_limit(has_one_cache, monkeypatch):
    if has_one_cache:  # as in older torch
        monkeypatch.setattr("explorer.runtime._torch.dynamo._has_separate_caches", lambda: False)
    backend = Backend()
    compiled = torch.compile(whole, backend=backend)
    compiled(torch.ones(2))
    for _ in range(3):
        with explorer.trace(compile=True) as trace:
            compiled(torch.ones(2))
        assert trace.ops().graph.max() == 1 and not messages(trace, "recompiled")
    before = len(backend)
    compiled(torch.ones(2, dtype=torch.float64))
    assert len(backend) == before + 1


def test_it_says_when_nothing_is_compiled_and_when_the_flag_is_missing():
    compiled, x = torch.compile(whole, backend="eager"), torch.ones(2)
    with explorer.trace(compile=True) as plain:
        whole(x)
    assert "Nothing was compiled" in plain.summary() and plain.graph_breaks().empty
    with explorer.trace() as eager:
        compiled(x)
    assert "--compile" in messages(eager, "compiled")[0]
    with pytest.raises(explorer.ExplorerError, match="--compile"):
        eager.graph_breaks()


def test_an_error_inside_a_graph_is_the_users_own():
    compiled = torch.compile(lambda x, index: x.sin()[index], backend="eager")
    with pytest.raises(IndexError, match="out of bounds"), explorer.trace(compile=True) as trace:
        compiled(torch.ones(2), torch.tensor([5]))
    assert trace.ops().graph.dropna().tolist() == [1, 1]


def test_fullgraph_shows_the_breaks_that_it_would_refuse():
    compiled = torch.compile(printing, backend="eager", fullgraph=True)
    with explorer.trace(compile=True) as trace:
        compiled(torch.ones(2))
    assert len(trace.graph_breaks()) == 1
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(torch.ones(2))
