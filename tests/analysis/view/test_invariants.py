"""What must hold for the levels of any graph, checked against the graph's own records."""

import contextlib

import pytest
import torch
from torch import nn

import explorer
from explorer.analysis.memory import saved_memory
from explorer.analysis.storage_names import storage_key
from explorer.analysis.view import View
from explorer.render.picture import to_graphviz
from explorer.render.snapshot import snapshot
from explorer.render.text import summary
from explorer.tables.trace import edges
from tests.analysis.view.samples import Stack, real_step
from tests.cases import jit
from tests.cases.models import MODELS, llama
from tests.cases.programs import CASES


def record(name):
    torch.manual_seed(0)
    fn, args, kwargs = CASES[name]()
    with explorer.trace() as trace, contextlib.suppress(Exception):
        fn(*args, **kwargs)
    return View(trace._graph)


def check(view):
    whole = snapshot(view, budget=None)
    levels = {level.key: level for level in whole.levels}
    details = {entry.node.key: entry for entry in whole.details}
    parents = {node.key: level.key for level in whole.levels for node in level.nodes}
    assert len(parents) == sum(len(level.nodes) for level in whole.levels) == len(details) - 1
    check_totals(view.graph, levels, details)
    check_borders(levels, parents)
    check_uses(view, levels, details)
    for entry in whole.details:
        check_backward(view.graph, entry)
        tensors = (*entry.inputs, *entry.outputs, *entry.parameters)
        links = [
            *entry.path,
            *(link for tensor in tensors for link in tensor.links),
            *filter(None, [entry.counterpart]),
        ]
        assert {link.key for link in links} <= details.keys()
    assert all(parents[key] in ("", *whole.overview.open) for key in whole.overview.open)
    assert summary(view).startswith(view.graph.name)
    assert to_graphviz(view).source.count("->") >= any(edge.source and edge.target for edge in levels[""].edges)
    return whole


def check_totals(graph, levels, details):
    assert details[""].node.ops == len(graph.ops)
    assert details[""].node.saved_bytes == saved_memory(graph).peak
    assert (details[""].node.flops or 0) == sum(op.flops or 0 for op in graph.ops)
    for key, level in levels.items():
        node = details[key].node
        assert node.children == len(level.nodes)
        assert (node.flops or 0) == sum(child.flops or 0 for child in level.nodes)


def check_backward(graph, entry):
    """What is kept adds up to the box's figure, and no storage is listed twice."""
    if "kept" not in dict(entry.omitted):
        assert sum(tensor.nbytes for tensor in entry.kept) == (entry.node.saved_bytes or 0)
    listed = [storage_key(graph, tensor.id) for tensor in (*entry.kept, *entry.also_kept, *entry.not_needed)]
    assert len(listed) == len(set(listed))


def check_borders(levels, parents):
    for key, level in levels.items():
        ends = {None, *(node.key for node in level.nodes)}
        outside = levels[parents[key]].edges if key else ()
        for edge in level.edges:
            assert edge.source in ends and edge.target in ends and edge.source != edge.target
            if edge.source is None and edge.tag is None:
                assert any(outer.target == key and outer.tensor == edge.tensor for outer in outside)
            if edge.target is None:
                assert any(outer.source == key and outer.tensor == edge.tensor for outer in outside)


def check_uses(view, levels, details):
    """Each use of one operator's result by another is an edge in the level where their boxes part."""
    ops, unseen = view.graph.ops, {gap.value for gap in view.graph.gaps}
    joined = {(edge.source, edge.target) for level in levels.values() for edge in level.edges}
    for use in edges(view.graph).dropna().itertuples():
        if ops[use.source].internal or ops[use.target].internal or use.tensor in unseen:
            continue
        keys = view.key_of_op(use.source), view.key_of_op(use.target)
        paths = [[*(link.key for link in details[key].path), key] for key in keys]
        assert next(pair for pair in zip(*paths, strict=False) if pair[0] != pair[1]) in joined


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("compiled_children", "cond_operator")])
def test_awkward_programs(name):
    first, second = check(record(name)), record(name)
    if "scripted" not in name:  # TorchScript runs other operators once it has profiled a class
        assert [entry.node.key for entry in first.details] == [box.key for box in second.tree.boxes]


@pytest.mark.parametrize("name", MODELS)
def test_real_training_steps(name):
    check(real_step(name))


def test_generation_with_a_cache():
    model, inputs = llama()
    with explorer.trace() as trace:
        model.eval().generate(inputs["input_ids"], max_new_tokens=6, min_new_tokens=6, do_sample=False)
    whole = check(View(trace._graph))
    assert any(entry.node.label.startswith("loop \N{MULTIPLICATION SIGN}") for entry in whole.details)


class Branching(nn.Module):
    def forward(self, x: torch.Tensor, times: int):
        for _ in range(times):
            x = x.sin() + 1 if x.sum() > 0 else x.cos()
        return x


@pytest.mark.filterwarnings("ignore")
def test_a_script_with_branches_loops_and_unknown_shapes(tmp_path):
    jit.script(Branching()).save(tmp_path / "model.pt")
    whole = check(View(explorer.load(tmp_path / "model.pt", trust=True)._graph))
    assert {"if", "loop", "input", "output"} <= {entry.node.kind for entry in whole.details}
    assert whole.overview.root.saved_bytes is None


def test_an_exported_program_folds_like_a_run(tmp_path):
    rows = {"x": {0: torch.export.Dim("rows")}}
    torch.export.save(torch.export.export(Stack(), (torch.randn(5, 8),), dynamic_shapes=rows), tmp_path / "model.pt2")
    whole = check(View(explorer.load(tmp_path / "model.pt2")._graph))
    assert [entry.node.children for entry in whole.details if entry.node.kind == "repeat"] == [4]
