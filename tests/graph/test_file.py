"""Saved traces: they come back equal, and damaged ones are refused."""

import base64
import codecs
import contextlib
import gzip
import json
import os
from pathlib import Path

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import explorer
from explorer.graph import file
from explorer.graph.lint import lint
from explorer.runtime.core.source import short_name
from tests.cases.models import gpt2
from tests.cases.programs import CASES

FIXTURE = Path(__file__).with_name("version-1.explorer.json")
TABLES = ("ops", "tensors", "edges", "modules", "parameters", "buffers", "exclusions", "checkpoint_savings", "findings")


def assert_equal_after_saving(trace, path):
    trace.save(path)
    loaded = explorer.load(path)
    for table in TABLES:
        pd.testing.assert_frame_equal(getattr(loaded, table)(), getattr(trace, table)())
    pd.testing.assert_frame_equal(loaded.captures().drop(columns="status"), trace.captures().drop(columns="status"))
    assert loaded.captures().status.isna().all()
    assert (loaded.summary(), loaded.saved_bytes, loaded.flops) == (trace.summary(), trace.saved_bytes, trace.flops)
    return loaded


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"long_unrolled_loop", "compiled_children", "cond_operator"}))
def test_awkward_programs_come_back_equal(name, tmp_path):
    fn, args, kwargs = CASES[name]()
    with explorer.trace(stats=True, time=True) as trace:
        fn(*args, **kwargs)
    assert_equal_after_saving(trace, tmp_path / "step.explorer.json")


def test_a_failed_training_step_comes_back_equal_but_without_values(tmp_path):
    model, inputs = gpt2(layers=1)
    optimizer = torch.optim.AdamW(model.parameters())
    with contextlib.suppress(IndexError), explorer.trace() as trace:
        model(**inputs).loss.backward()
        optimizer.step()
        model(inputs["input_ids"] + 5000)
    loaded = assert_equal_after_saving(trace, tmp_path / "step.explorer.json")
    assert loaded.findings().kind[0] == "error"
    for question in (lambda: loaded.value(0), loaded.replay, loaded.snapshot):
        with pytest.raises(explorer.ExplorerError, match="process that recorded"):
            question()


def test_an_empty_trace_has_all_its_columns(tmp_path):
    with explorer.trace() as empty:
        pass
    loaded, full = assert_equal_after_saving(empty, tmp_path / "empty.explorer.json"), explorer.load(FIXTURE)
    for table in (*TABLES, "captures"):
        assert getattr(loaded, table)().empty
        assert dict(getattr(loaded, table)().dtypes) == dict(getattr(full, table)().dtypes)


def test_format_version_1_opens_whole():
    trace = explorer.load(FIXTURE)
    assert list(trace.modules().module) == ["model", "model.0", "model.1", "model.2"]
    assert list(trace.parameters().numel) == [24, 6, 18, 3]
    assert trace.ops().phase.value_counts().to_dict() == {"backward": 24, "optimizer": 12, "forward": 9}
    assert (trace.flops, trace.saved_bytes) == (1020, 304)
    assert trace.tensors().query("name == 'batch'")[["shape", "mean"]].values.tolist() == [[(5, 4), 1]]


def test_format_version_1_1_opens_with_its_recorded_facts():
    trace = explorer.load(FIXTURE.with_name("version-1.1.explorer.json"))
    assert [call.action for call in trace._graph.calls if call.action] == ["partial_backward", "zero_grad", "step"]
    assert trace.modules().parameters.tolist() == [9, 9, 9]  # the two layers share their memory
    assert trace.findings().kind.tolist() == ["discarded_gradient"]


def test_format_version_1_2_opens_with_its_steps_memory_times_and_check():
    trace = explorer.load(FIXTURE.with_name("version-1.2.explorer.json"))
    assert trace.ops().step.value_counts().to_dict() == {1: 23, 2: 25}
    assert trace.peak_bytes == trace.at_peak().nbytes.sum() == 500
    assert trace.lines().set_index("source").syncs["loss.item()"] == 2
    assert trace.findings().kind.tolist() == ["wrong_loss_input"] and "Checked and passed" in trace.summary()


@pytest.mark.parametrize("minor_version", [3, 2, 0])
def test_format_version_1_3_and_the_older_ones_that_lack_its_facts_give_the_same_findings(minor_version, tmp_path):
    content = json.loads(FIXTURE.with_name("version-1.3.explorer.json").read_text())
    if minor_version < 3:
        for call in content["graph"]["calls"]:
            call.pop("samples", None)
            call.pop("is_raise", None)
    (path := tmp_path / "step.explorer.json").write_text(json.dumps(content | {"minor_version": minor_version}))
    trace = explorer.load(path)
    assert [call.name for call in trace._graph.calls if call.samples or call.is_raise] == ["noise.sample", "raise"]
    assert trace.findings().message[0].startswith("`validate` (")


def unpacked(path):
    """A file's text, and that of the view in it."""
    text = path.read_text()
    return text + gzip.decompress(base64.b64decode(json.loads(text)["view"])).decode()


def test_no_data_no_home_folder_and_on_request_no_source(tmp_path):
    x = torch.full((2,), 98765.25)
    with explorer.trace() as trace:
        x.sin().cos().tan().exp().abs()  # a private remark
    trace.save(tmp_path / "with.explorer.json")
    trace.save(tmp_path / "without.explorer.json", source=False)
    with_source, without = (unpacked(tmp_path / f"{name}.explorer.json") for name in ("with", "without"))
    assert with_source.count("private remark") > 1
    assert "98765" not in with_source
    assert "private remark" not in without
    assert "x.sin()" not in without
    assert short_name(os.path.expanduser("~/work/train.py")) == "~/work/train.py"
    assert short_name("/home/someone/env/site-packages/timm/a.py") == "timm/a.py"
    assert short_name("C:\\Users\\someone\\a.py") == "~\\a.py"


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True).replace("\n", "\r\n").encode(),
    ],
)
def test_editors_change_nothing(rewrite, tmp_path):
    (path := tmp_path / "edited.explorer.json").write_bytes(rewrite(FIXTURE.read_text()))
    assert explorer.load(path)._graph == explorer.load(FIXTURE)._graph


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": "explorer", "version": 99, "graph": 1}', "version 99.*Upgrade"),
        ('{"cells": []}', "not a trace"),
        ('{"format": "explorer", "version": 1, "graph": {"name": "x", "calls": []}}', "call 0 is not the root"),
        ('{"format": "explorer", "version": 1, "graph": {', "damaged"),
        ('{"a":' + "[" * 100_000, "damaged"),
    ],
    ids=["newer", "other", "inconsistent", "cut", "deep"],
)
def test_refusals_name_the_cause(content, message, tmp_path):
    (path := tmp_path / "bad.explorer.json").write_text(content)
    with pytest.raises(explorer.ExplorerError, match=message):
        explorer.load(path)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "huge.explorer.json").open("wb") as huge:
        huge.write(b"{")
        huge.truncate(file.LARGEST + 1)
    with pytest.raises(explorer.ExplorerError, match="512 MiB"):
        explorer.load(path)


def places(node):
    """Each (container, key) in some JSON."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(child)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data())
def test_a_damaged_file_is_refused_or_works(tmp_path_factory, data):
    content = json.loads(FIXTURE.read_text())
    del content["view"]
    found = list(places(content))
    container, key = found[data.draw(st.integers(0, len(found) - 1))]
    damage = data.draw(st.integers(-2, 60) | st.sampled_from([None, "", "<b>", 2**70, 1.5, [], {}, True, ...]))
    if damage is ...:
        del container[key]
    else:
        container[key] = damage
    (path := tmp_path_factory.getbasetemp() / "damaged.explorer.json").write_text(json.dumps(content))
    try:
        trace = explorer.load(path)
    except explorer.ExplorerError as error:
        assert path.name in str(error)
    else:
        assert all(len(getattr(trace, table)().columns) for table in TABLES)
        assert trace.summary()


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "step.explorer.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(explorer.ExplorerError, match="No space left"):
        explorer.load(FIXTURE).save(path)
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


def test_lint_names_the_operator():
    graph = explorer.load(FIXTURE)._graph
    early = replace(graph.ops[0], inputs=graph.ops[5].outputs)
    with pytest.raises(explorer.ExplorerError, match=r"op 0 \(aten.t.default\) reads tensor \d+ before op 5"):
        lint(replace(graph, ops=(early, *graph.ops[1:])))
