"""Experiments leave plain records, which a saved trace keeps."""

import math

import pytest
import torch

import explorer
from explorer.graph.model import Observation
from explorer.runtime.replay import experiments


@pytest.fixture
def only(monkeypatch):
    """Runs a trace with just the given experiments."""

    def run(*functions, check=True):
        with explorer.trace(check=True):  # imports the real ones, which register themselves once
            pass
        monkeypatch.setattr(experiments, "_experiments", list(functions))
        x = torch.arange(3.0)
        with explorer.trace(check=check) as trace:
            x.sum()
        x.zero_()
        return trace

    return run


def total(live):
    value = live.graph.ops[0].outputs[0]
    yield Observation("total", 0, (value,), (("sum", live.value(value)[0].item()), ("huge", math.inf)))


def test_an_observation_is_made_as_the_trace_ends_and_is_saved(only, tmp_path):
    only(total).save(path := tmp_path / "step.explorer.json")
    [observation] = explorer.load(path)._graph.observations
    assert (observation.number("sum"), observation.number("huge")) == (3, None)


def test_none_runs_without_check(only):
    assert only(total, check=False)._graph.observations == ()


def test_one_that_fails_says_why_and_the_others_run(only):
    def refused(live):
        raise explorer.ExplorerError("No room.")

    first, second = only(refused, total)._graph.observations
    assert (first.name, first.skipped, second.skipped) == ("refused", "No room.", None)


def test_an_interrupt_does_not_make_the_experiments_pass(only):
    def leaks(live):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        only(leaks)
    [observation] = explorer.last()._graph.observations
    assert observation.name == "leaks" and "interrupted" in observation.skipped
