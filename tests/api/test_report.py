"""The report of a check: in text, as an assertion, and as the exit status of `explorer run`."""

import json
import re

import pytest
import torch
from msgspec.structs import replace
from torch import nn

import explorer
from explorer.analysis.findings import facts
from explorer.cli import main
from explorer.graph.errors import ExplorerError
from explorer.graph.findings import FAMILIES, KINDS, FindingKind
from explorer.graph.model import Observation

SCRIPT = """
import sys, torch
torch.manual_seed(0)
model, x = torch.nn.Linear(4, 1), torch.randn(16, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=float(sys.argv[1]))
for _ in range(3):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
    optimizer.step()
sys.exit(int(sys.argv[2]))
"""


def train(rate=0.1, steps=3, **options):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1), torch.randn(16, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    with explorer.trace(**options) as trace:
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
            optimizer.step()
    return trace


def outcome(trace, kind):
    """Where the report lists a kind: as "found", as "passed", or under the reason why it was not checked."""
    overview = trace._view.overview()
    places = ["found"] * (kind in {notice.kind for notice in overview.notices})
    places += ["passed" for family in overview.coverage.passed if kind in family.kinds]
    [place] = places + [omission.reason for omission in overview.coverage.omissions if kind in omission.kinds]
    return place


def test_every_kind_of_mistake_has_one_place_in_the_report():
    trace = train(rate=0, check=True)
    outcomes = {name: outcome(trace, name) for name, kind in KINDS.items() if kind.topic in FAMILIES}
    assert (outcomes["zero_learning_rate"], outcomes["non_finite"]) == ("found", "passed")
    text = " ".join(trace.summary().split())
    assert text.index("warning: ") < text.index("The check found 1 problem.") < text.index("Checked and passed")
    counts = re.findall(r"\((\d+)\)", text.partition("Checked and passed")[2].partition(".")[0])
    assert sum(map(int, counts)) == list(outcomes.values()).count("passed") and len(counts) <= len(FAMILIES)


def test_what_could_not_be_checked_is_not_said_to_have_passed():
    model = nn.Linear(4, 1)
    with explorer.trace(check=True) as forward:
        model(torch.randn(2, 4))
    with explorer.trace(check=True) as backward:
        model(torch.randn(2, 4)).sum().backward()
    assert "No backward pass ran" in outcome(forward, "no_gradient")
    assert outcome(backward, "no_gradient") == "passed"
    assert "No optimizer stepped" in outcome(backward, "zero_learning_rate")
    assert "several training steps" in outcome(train(steps=1), "rebuilt_optimizer")
    assert "Recording stopped" in outcome(train(max_ops=20), "no_gradient")
    assert "Not checked: " in forward.summary()


@pytest.mark.parametrize(
    ("backwards", "steps", "unchecked"),
    [
        (2, 1, {"rebuilt_optimizer", "discarded_update", "memory_growth"}),
        (1, 2, {"discarded_update", "memory_growth"}),
        (1, 3, set()),
    ],
)
def test_a_check_of_the_loop_passes_only_if_the_trace_is_long_enough_for_it(backwards, steps, unchecked):
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    optimizer = torch.optim.Adam(model.parameters())
    with explorer.trace() as trace:
        for _ in range(steps):
            optimizer.zero_grad()
            for _ in range(backwards):
                model(x).square().mean().backward()
            optimizer.step()
    for kind in ("rebuilt_optimizer", "discarded_update", "memory_growth", "no_step", "uncleared_gradient"):
        assert ("several training steps" if kind in unchecked else "passed") in outcome(trace, kind), kind


def test_two_optimizers_that_step_once_each_are_no_loop():
    models, x = [nn.Linear(4, 1), nn.Linear(4, 1)], torch.randn(8, 4)
    first, second = (torch.optim.Adam(model.parameters()) for model in models)
    with explorer.trace() as trace:
        (models[0](x) + models[1](x)).square().mean().backward()
        first.step()
        second.step()
    for kind in ("rebuilt_optimizer", "no_step", "uncleared_gradient"):
        assert "several training steps" in outcome(trace, kind), kind


def test_nothing_has_passed_if_the_step_was_never_reached():
    trace = train(check=True, step=9)
    assert outcome(trace, "wrong_loss_input") == outcome(trace, "non_finite") == "No operator was recorded."
    assert "Checked and passed" not in trace.summary()


def test_an_update_by_hand_is_the_reason_why_the_optimizer_was_not_checked():
    model = nn.Linear(4, 1)
    with explorer.trace() as trace:
        model(torch.randn(2, 4)).sum().backward()
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.1)
    assert "updated by hand" in outcome(trace, "zero_learning_rate")


def test_a_skipped_experiment_gives_its_reason():
    skipped = Observation("masked_gradient", skipped="It did not fit."), Observation("newer", skipped="No data.")
    trace = explorer.Trace(replace(train(check=True)._graph, observations=skipped))
    assert (outcome(trace, "frozen_but_updated"), outcome(trace, "newer")) == ("It did not fit.", "No data.")


def test_a_check_that_fails_leaves_the_others_their_findings(monkeypatch):
    kind = FindingKind("faulty", "warning", "", topic="loss")
    monkeypatch.setitem(KINDS, kind.name, kind)
    monkeypatch.setattr(facts.CHECKS, "_checks", [*facts.CHECKS._checks, (kind, lambda _: 1 / 0)])
    trace = train(rate=0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert "ZeroDivisionError" in outcome(trace, "faulty")
    assert outcome(trace, "zero_learning_rate") == "found"


def test_an_unseen_nan_is_never_passed_over_in_silence():
    with explorer.trace() as trace:
        torch.tensor([-1.0]).log().sum()
    assert "NaN" in trace.summary() and "--check" in trace.summary()
    assert "--check" in outcome(trace, "non_finite")


def test_a_saved_trace_keeps_its_report_and_an_older_one_admits_what_it_lacks(tmp_path):
    trace = train(rate=0, check=True)
    trace.save(path := tmp_path / "step.explorer.json")
    assert explorer.load(path).summary() == trace.summary()
    content = json.loads(path.read_text())
    del content["graph"]["optimizers"]
    path.write_text(json.dumps(content))
    assert "Record it again" in outcome(explorer.load(path), "zero_learning_rate")


def test_assert_clean_raises_with_the_messages():
    assert train(check=True).assert_clean() is None
    trace = train(rate=0, check=True)
    with pytest.raises(AssertionError) as raised:
        trace.assert_clean(ignore=["broadcast"])
    assert all(message in str(raised.value) for message in trace.findings().query("severity != 'info'").message)
    for ignore in ("zero_learning_rate", {"zero_learning_rate"}, iter([" Zero learning rate"])):
        trace.assert_clean(ignore=ignore)


@pytest.mark.parametrize(("ignore", "words"), [(["no_gradeint"], "'no_gradeint'.* no_gradient,"), (3, "takes kinds")])
def test_an_unknown_kind_is_refused_even_on_a_clean_trace(ignore, words):
    with pytest.raises(ExplorerError, match=words):
        train().assert_clean(ignore)


@pytest.mark.parametrize(
    ("flags", "rate", "own_status", "status"),
    [
        ("", 0, 0, 0),
        ("--fail-on warning", 0.1, 0, 0),
        ("--fail-on Warning", 0, 0, 1),
        ("--fail-on=warning --quiet", 0, 0, 1),
        ("--fail-on error", 0, 0, 0),
        ("--fail-on warning", 0, 7, 7),
    ],
)
def test_the_command_line_is_a_gate(flags, rate, own_status, status, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    words = ["run", "train.py", "-o", "out.explorer.json", "--check", *flags.split(), str(rate), str(own_status)]
    assert main(words) == status
    report = capsys.readouterr().err
    assert ("learning rate of 0" in report) == (rate == 0) and "Checked and passed" in report
