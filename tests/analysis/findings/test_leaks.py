"""Each leak is named at its line and is repaired by its advice. What is coupled by design gets no warning."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import explorer
from tests import sweeps
from tests.cases.leaks import INTENDED, LEAKS
from tests.cases.outcomes import outcome
from tests.cases.repairs import Net

KINDS = {expected.split("/")[0] for expected, _ in LEAKS.values()}
# The first program of each cause always runs, and the others are a sweep.
ALWAYS = {expected: name for name, (expected, _) in reversed(LEAKS.items())}.values()


def traced(build, *arguments):
    torch.manual_seed(0)
    cell = build(*arguments)
    with explorer.trace(check=True) as trace:
        cell()
    assert not [seen.skipped for seen in trace._graph.observations if "failed with" in (seen.skipped or "")]
    return trace


def leaks(trace):
    found = trace.findings()
    assert "check_error" not in set(found.kind)
    return found[found.kind.isin(KINDS) & (found.severity != "info")]


@pytest.mark.sweep
@pytest.mark.parametrize("name", dict.fromkeys([*ALWAYS, *sweeps.chosen(list(LEAKS))]))
def test_a_leak_is_named_at_its_line_and_the_advice_repairs_it(name):
    expected, build = LEAKS[name]
    found, (lines, first) = leaks(traced(build, True)), inspect.getsourcelines(build)
    assert list(found.kind + "/" + found.cause) == [expected], list(found.message)
    assert "# <- here" in lines[found.line.iloc[0] - first], found.message.iloc[0]
    assert list(leaks(traced(build, False)).message) == []


@pytest.mark.sweep
@pytest.mark.parametrize("name", sweeps.chosen(list(INTENDED)))
def test_what_is_so_by_design_is_silent(name):
    assert list(leaks(traced(INTENDED[name])).message) == []


def passed(trace):
    return {kind for family in trace._view.overview().coverage.passed for kind in family.kinds}


# Where the traced code makes the data itself, noise and constants cannot be told from an input or from labels.
NEED_CAPTURED_DATA = [name for name in LEAKS if LEAKS[name][0] in ("ignored_input/unused", "label_leak/given")]


@pytest.mark.sweep
@pytest.mark.parametrize("name", sweeps.chosen([name for name in LEAKS if name not in NEED_CAPTURED_DATA]))
def test_a_leak_is_found_where_the_traced_code_builds_the_model(name):
    expected, build = LEAKS[name]
    found = leaks(traced(lambda: lambda: build(True)()))
    assert list(found.kind + "/" + found.cause) == [expected]
    assert list(leaks(traced(lambda: lambda: build(False)())).message) == []


@pytest.mark.parametrize("name", NEED_CAPTURED_DATA)
def test_a_leak_that_made_data_hides_is_not_listed_as_passed(name):
    expected, build = LEAKS[name]
    assert expected.split("/")[0] not in passed(traced(lambda: lambda: build(True)()))
    assert {"ignored_input", "label_leak"} <= passed(traced(lambda: lambda: build(False)()))


def test_a_model_that_ignores_both_its_input_and_its_labels_does_not_pass():
    model = Net(lambda m, x, y: m.head(m.head.bias.expand(len(x), 3)), head=torch.nn.Linear(3, 3))
    x, y = torch.randn(6, 4), torch.arange(6) % 3
    assert "ignored_input" not in passed(traced(lambda: lambda: F.cross_entropy(model(x, y), y).backward()))


LABELS = {
    "drawn": lambda x: torch.randint(3, (12,)),
    "drawn floats": lambda x: torch.randn(12),
    "computed from the features": lambda x: (x.sum(1) > 0).long(),
    "computed floats": lambda x: x.square().sum(1),
}


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("is_leaking", [False, True])
def test_labels_that_a_script_makes_pass_only_if_the_model_is_not_given_them(labels, is_leaking):
    def script():
        model, y = torch.nn.Linear(5, 3), LABELS[labels](x := torch.randn(12, 4))
        scores = model(torch.cat([x, y[:, None] if is_leaking else torch.ones(12, 1)], 1))
        (F.mse_loss(scores[:, 0], y) if y.is_floating_point() else F.cross_entropy(scores, y)).backward()

    trace = traced(lambda: script)
    assert ("label_leak" in passed(trace)) == (not is_leaking)
    assert is_leaking or leaks(trace).empty


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_whole_script_is_probed_after_its_model_is_gone(batch_first):
    def main():
        torch.manual_seed(0)
        rnn, head = torch.nn.GRU(4, 8, batch_first=batch_first), torch.randn(8, 3).requires_grad_()
        optimizer = torch.optim.Adam([*rnn.parameters(), head])
        data = torch.utils.data.TensorDataset(torch.randn(18, 5, 4), torch.randint(3, (18,)))
        for x, y in torch.utils.data.DataLoader(data, 6):
            optimizer.zero_grad()
            F.cross_entropy(rnn(x)[0][:, -1] @ head, y).backward()
            optimizer.step()
        with torch.no_grad():
            return rnn(x)[0][:, -1] @ head

    trace = traced(lambda: main)
    assert set(leaks(trace).cause) == (set() if batch_first else {"recurrence"})
    assert not [seen.skipped for seen in trace._graph.observations if seen.name == "leaks"]


def test_the_findings_are_saved_with_the_trace(tmp_path):
    trace = traced(LEAKS["second_layer_without_the_mask"][1], True)
    trace.save(tmp_path / "t.explorer.json")
    (message,) = leaks(explorer.load(tmp_path / "t.explorer.json")).message
    assert "Give it a causal mask" in message and [message] == list(leaks(trace).message)


def test_the_experiments_change_nothing_of_the_users():
    outcomes = []
    for context in (None, explorer.trace(check=True)):
        torch.manual_seed(0)
        outcomes.append(outcome(LEAKS["reshape_behind_batch_norm"][1](True), (), {}, context))
    assert len(leaks(explorer.last())) == 1 and outcomes[0] == outcomes[1]


def test_the_batch_is_probed_after_a_rollout_of_single_states():
    model = torch.nn.Linear(4, 2)
    with explorer.trace(check=True) as trace:
        values = [model(states) for states in (torch.randn(4), torch.randn(8, 4))]
        values[-1].square().mean().backward()
    assert not [seen.skipped for seen in trace._graph.observations if seen.name in ("leaks", "batch_leak")]
