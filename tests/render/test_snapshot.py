import base64
import gzip

import msgspec
import pytest
import torch

from explorer.analysis.view import View
from explorer.graph.view import Snapshot, Table
from explorer.render.snapshot import pack, pack_whole, snapshot
from tests.analysis.view.samples import forward, real_step, stack_step


def unpack(packed):
    return msgspec.json.decode(gzip.decompress(base64.b64decode(packed)), type=Snapshot)


def test_packing_loses_nothing():
    tables = [("ops", Table(("op",), (("größe",),), ("model",), 1))]
    whole = snapshot(stack_step(), budget=None, tables=tables)
    assert unpack(pack(whole)) == unpack(pack_whole(stack_step(), tables)) == whole
    assert whole.complete and list(whole.tables) == tables


def test_a_generous_budget_takes_everything():
    whole, taken = snapshot(stack_step(), budget=None), snapshot(stack_step(), budget=10**7)
    assert taken.complete
    assert (set(taken.levels), set(taken.details)) == (set(whole.levels), set(whole.details))


@pytest.mark.parametrize("budget", [15_000, 30_000, 60_000, 90_000])
def test_a_budget_is_kept_and_mostly_used_on_upper_levels(budget):
    view = real_step("gpt2")
    taken = snapshot(view, budget=budget)
    assert budget / 2 < len(pack(taken)) <= budget
    assert not taken.complete
    reachable = {"", *(node.key for level in taken.levels for node in level.nodes)}
    assert {level.key for level in taken.levels} | {details.node.key for details in taken.details} <= reachable


def test_the_first_view_is_there_whatever_the_budget():
    view = stack_step()
    assert [level.key for level in snapshot(view, budget=0).levels] == ["", *view.overview().open]
    elsewhere = snapshot(view, budget=0, at="model.h.2.up")
    assert elsewhere.levels[-1].key == "model.h.2"
    assert elsewhere.details[-1].node.key == elsewhere.overview.selection == "model.h.2.up"


def test_even_without_a_budget_a_vast_trace_keeps_only_its_upper_part(monkeypatch):
    monkeypatch.setattr("explorer.render.snapshot._MOST_DRAWN", 100)
    monkeypatch.setattr("explorer.render.snapshot._MOST_DESCRIBED", 40)
    taken = snapshot(stack_step(), budget=None)
    assert (taken.complete, len(taken.details)) == (False, 40)
    assert unpack(pack_whole(stack_step(), ())) == taken
    assert {"", *taken.overview.open} < {level.key for level in taken.levels}


def test_a_vast_loop_describes_all_of_its_first_and_last_iterations(monkeypatch):
    def spin(x):
        for _ in range(50):
            x = x.sin().cos()

    monkeypatch.setattr("explorer.render.snapshot._MOST_DESCRIBED", 20)
    view = View(forward(spin, torch.ones(1))._graph)
    taken = snapshot(view, budget=None)
    described = {details.node.key for details in taken.details}
    assert [op for op in range(100) if view.key_of_op(op) in described] == [0, 1, 98, 99]
    assert (taken.complete, len(described)) == (False, 20)
    assert len(taken.levels) == sum(bool(box.children) for box in view.tree.boxes)


def test_a_huge_trace_stores_a_bounded_number_of_boxes():
    def spin(x):
        for _ in range(4000):
            x = x.sin().cos()

    taken = snapshot(View(forward(spin, torch.ones(1))._graph), budget=10**7)
    assert not taken.complete
    assert len(taken.details) < 1100
