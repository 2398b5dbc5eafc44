"""`Trace.influence`, against Jacobians and against really running the model again."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import explorer
from explorer.graph import progress


def pattern(table):
    assert not table.isna().any().any(), table.attrs
    return (table > 0).to_numpy(bool)


def by_jacobian(function, x, dim):
    """Whether any derivative of each position of the result by each position of `x` is not 0."""
    jacobian, rank = torch.autograd.functional.jacobian(function, x), function(x).dim()
    pairs = jacobian.movedim((rank + dim, dim), (0, 1))
    return (pairs.reshape(*pairs.shape[:2], -1) != 0).any(2).numpy()


class Attention(nn.Module):
    def __init__(self, mask=None, dropout=0.0):
        super().__init__()
        self.block, self.mask = nn.TransformerEncoderLayer(8, 2, 16, dropout=dropout, batch_first=True), mask

    def forward(self, x):
        return self.block(x, src_mask=self.mask)


def causal(size):
    return torch.ones(size, size, dtype=torch.bool).triu(1)


MODELS = {
    "dilated": lambda: (nn.Sequential(nn.Conv1d(2, 4, 3, dilation=2), nn.Tanh(), nn.Conv1d(4, 2, 3, 2)), (2, 2, 15), 2),
    "in place": lambda: (nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(inplace=True)), (1, 1, 6, 5), 3),
    "causal": lambda: (Attention(causal(6)), (2, 6, 8), 1),
    "window": lambda: (Attention(causal(6) | causal(6).T.tril(-2)), (2, 6, 8), 1),
    "fused": lambda: (Attention().eval(), (3, 4, 8), 0),
    "batch norm": lambda: (nn.BatchNorm1d(3), (4, 3), 0),
    "batch norm in eval": lambda: (nn.BatchNorm1d(3).eval(), (4, 3), 0),
    "double": lambda: (Attention(causal(5)).double(), (2, 5, 8), 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_zero_where_the_jacobian_is(name):
    torch.manual_seed(0)
    model, shape, dim = MODELS[name]()
    x = torch.randn(shape, dtype=next(model.parameters()).dtype)
    with explorer.trace() as trace, torch.set_grad_enabled(name != "fused"):
        model(x)
    assert (pattern(trace.influence("x", "model", dim=dim)) == by_jacobian(model, x, dim)).all()


def test_every_element_of_a_pooled_window_counts():
    x = torch.randn(1, 1, 8)
    with explorer.trace() as trace:
        pooled = F.max_pool1d(x.relu(), 2)  # noqa: F841
    assert (pattern(trace.influence("x", "pooled", dim=-1)) == np.eye(4, dtype=bool).repeat(2, 0)).all()


def test_the_numbers_are_how_far_the_target_moved():
    x = torch.randn(3)
    with explorer.trace() as trace:
        y = x.cumsum(0) * torch.tensor([1.0, 10.0, 100.0])  # noqa: F841
    table = trace.influence("x", "y", dim=0)
    assert (table.index.name, table.columns.name) == ("source", "target")
    assert (table.iloc[0] / table.iloc[0, 0]).tolist() == pytest.approx([1, 10, 100], rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_token_ids_after_a_step_with_dropout_and_nothing_of_the_users_changes(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8), Attention(causal(6), 0.2), nn.Linear(8, 9))
    norm, tokens = nn.BatchNorm1d(6), torch.randint(9, (3, 6))
    both = nn.ModuleList([model, norm])
    optimizer = torch.optim.Adam(both.parameters())
    with explorer.trace() as trace:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            logits = model(tokens)
        normed = norm(logits.float())
        normed.square().mean().backward()
        optimizer.step()

    def state():
        tensors = [*both.state_dict().values(), *(p.grad for p in both.parameters()), tokens, torch.get_rng_state()]
        return [(each.clone().tolist(), each._version) for each in tensors]

    before = state()
    assert (pattern(trace.influence("tokens", "logits", dim=1)) == ~causal(6).T.numpy()).all()
    assert (pattern(trace.influence("tokens", "logits", dim=0)) == np.eye(3)).all()
    assert pattern(trace.influence("logits", "normed", dim=0)).all()
    assert state() == before


def test_weights_that_changed_later_are_used_as_they_are_and_it_says_so(capsys):
    model, x = nn.Linear(2, 2), torch.randn(3, 2)
    with explorer.trace() as trace:
        model(x)
    nn.init.ones_(model.weight)
    assert (pattern(trace.influence("x", "model", dim=0)) == np.eye(3)).all()
    assert "today's weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + 30 * x.sum(0)) - 30 * x.sum(0),
        lambda x: (x - x.max()).softmax(1),
        lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=0), dim=0),
    ],
)
def test_rounding_is_no_influence(function):
    torch.manual_seed(0)
    x = torch.randn(6, 16)
    other = x.clone().index_fill_(0, torch.tensor(0), 5.0)
    assert not function(other)[1:].equal(function(x)[1:])
    with explorer.trace() as trace:
        y = function(x)  # noqa: F841
    assert (pattern(trace.influence("x", "y", dim=0)) == np.eye(6)).all()


def test_experts_may_be_given_other_numbers_of_rows():
    torch.manual_seed(0)
    gate, experts, x = nn.Linear(32, 2), nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 32)]), torch.randn(12, 32)
    with explorer.trace() as trace:
        chosen, y = gate(x).argmax(1), torch.zeros_like(x)
        for number, expert in enumerate(experts):
            y[chosen == number] = expert(x[chosen == number])
    assert (pattern(trace.influence("x", "y", dim=0)) == np.eye(12)).all()


def test_a_size_that_python_used_makes_it_unknown():
    x = torch.tensor([1.0, -1.0, 2.0, 3.0, -2.0])
    with explorer.trace() as trace:
        y = x / len(x[x > 0])  # noqa: F841
    table = trace.influence("x", "y", dim=0)
    assert table.isna().all().all() and "selects another number" in table.attrs["reason"]


def test_where_the_data_chose_the_path_it_is_unknown(capsys):
    x = torch.full((4, 2), 100.0) + torch.randn(4, 2)
    with explorer.trace() as trace:
        early = x + 1  # noqa: F841
        y = x * 2 if x[:2].sum() > 0 else x.flip(0)  # noqa: F841
        z = x / x[3].max().item()  # noqa: F841
    assert (pattern(trace.influence("x", "early", dim=0)) == np.eye(4)).all()
    table = trace.influence("x", "y", dim=0)
    assert table.isna().any(axis=1).tolist() == [True, True, False, False] and table.iloc[0, 1] is pd.NA
    assert "The data chose the path" in table.attrs["reasons"][0] and "test_influence.py" in capsys.readouterr().err
    assert trace.influence("x", "z", dim=0).iloc[3].isna().all()


def test_checks_and_logs_choose_no_path():
    x, ids, seen = torch.randn(3, 2), torch.tensor([0, 1, 2]), []
    with explorer.trace() as trace:
        assert x.abs().max() < 100
        seen.append(x.mean().item())
        y = x + F.one_hot(ids, 5)[:, :2] + ids[:, None]  # noqa: F841
    for source in ("x", "ids"):
        assert (pattern(trace.influence(source, "y", dim=0)) == np.eye(3)).all()


def test_a_function_that_is_called_only_after_the_trace_hides_nothing():
    def listed(table):
        return pattern(table).tolist()

    x = torch.randn(2)
    with explorer.trace() as trace:
        y = x * 2  # noqa: F841
    assert listed(trace.influence("x", "y", dim=0)) == [[True, False], [False, True]]


def test_a_gap_hides_it_only_from_what_went_into_the_gap():
    x, other = torch.randn(3), torch.randn(3)
    with explorer.trace() as trace:
        y = torch.from_numpy(x.numpy()[::-1].copy()) + other  # noqa: F841
    table = trace.influence("x", "y", dim=0)
    assert table.isna().all().all() and "gap" in table.attrs["reason"]
    assert (pattern(trace.influence("other", "y", dim=0)) == np.eye(3)).all()


def test_a_source_that_is_written_through_its_base_is_not_guessed_at():
    x = torch.randn(4)
    with explorer.trace() as trace:
        base = x + 1
        part = base[:2]
        base.mul_(0)
        y = part * 2  # noqa: F841
    source = int(trace.edges().query("kind == 'data'").tensor.iloc[-1])
    assert trace.influence(source, "y", dim=0).isna().all().all()


def test_other_layouts_unrelated_tensors_and_nan():
    x, unused = torch.rand(2, 3), torch.randn(4)
    with explorer.trace() as trace:
        y, z = x.T * 2, unused + 1  # noqa: F841
        broken = x * torch.tensor([1.0, torch.nan, 1.0])  # noqa: F841
    assert (pattern(trace.influence("x", "y", dim=(1, 0))) == np.eye(3)).all()
    assert trace.influence("x", "z", dim=0).to_numpy().tolist() == [[0] * 4] * 2
    assert trace.influence("x", "broken", dim=1).isna().all().tolist() == [False, True, False]


def test_bad_arguments_are_named(tmp_path):
    x = torch.randn(2, 3)
    with explorer.trace() as trace:
        y = x.sum(1)
        loss = y.sum()  # noqa: F841
    for target, dim, message in [
        ("y", 2, r"`x` is float32\[2, 3\], and has no dimension 2. Its dimensions are 0 to 1"),
        ("y", 1, r"is float32\[2\], and has no dimension 1"),
        ("loss", 0, "before it was reduced"),
        ("y", "time", "dim must be a whole number"),
        ("yy", 0, "Did you mean `y`"),
    ]:
        with pytest.raises(explorer.ExplorerError, match=message):
            trace.influence("x", target, dim=dim)
    trace.save(tmp_path / "t.explorer.json")
    with pytest.raises(explorer.ExplorerError, match="need the process that recorded"):
        explorer.load(tmp_path / "t.explorer.json").influence("x", "y", dim=0)


def test_a_long_run_shows_progress_and_can_be_interrupted(monkeypatch, capsys):
    x = torch.randn(5, 4)
    with explorer.trace() as trace:
        y = F.dropout(x, 0.1) + x  # noqa: F841

    def interrupting(*texts, **options):
        print(*texts, **options)
        if "positions" in texts[0]:
            raise KeyboardInterrupt

    state = torch.get_rng_state()
    with monkeypatch.context() as patch:
        patch.setattr(progress, "SECONDS_QUIET", 0)
        patch.setattr(progress, "print", interrupting, raising=False)
        with pytest.raises(KeyboardInterrupt):
            trace.influence("x", "y", dim=0)
    assert "1 of 5 positions" in capsys.readouterr().err
    assert torch.get_rng_state().equal(state) and torch.is_grad_enabled()
    assert (pattern(trace.influence("x", "y", dim=0)) == np.eye(5)).all()
