"""The magics, in a real IPython shell."""

import atexit
import sys

import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

import explorer
from explorer.graph.model import Site
from explorer.widget import cells
from explorer.widget.model import ModelWidget
from tests.cases.outcomes import check

SETUP = """\
import asyncio, torch
import torch.nn.functional as F
model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU())
batch, runs = torch.ones(2, 4), []
"""


class Notebook:
    def __init__(self, shell):
        self.shell, self.variables = shell, shell.user_ns

    def run(self, cell):
        with capture_output() as self.output:
            return self.shell.run_cell(cell, store_history=True)

    def ok(self, cell):
        result = self.run(cell)
        result.raise_error()
        assert self.output.stderr == ""
        return result.result

    def graphs(self):
        return [output for output in self.output.outputs if "image/svg+xml" in output.data]


@pytest.fixture
def notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config(HistoryManager={"hist_file": ":memory:"}), colors="nocolor")
    notebook = Notebook(shell)
    notebook.ok("%load_ext explorer")
    notebook.ok(SETUP)
    yield notebook
    InteractiveShell.clear_instance()
    atexit.unregister(shell.atexit_operations)  # or each shell would run a full garbage collection at exit


def test_the_cell_runs_once_as_ipython_would_run_it(notebook):
    before = set(notebook.variables)
    result = notebook.ok(
        "%%trace step\n"
        "runs.append(1)\n"
        "!echo hello\n"
        "%time hidden = model(batch)\n"
        "await asyncio.sleep(0)\n"
        "loss = F.gelu(hidden).sum()\n"
        "len(runs) + 41"
    )
    variables = notebook.variables
    assert variables["runs"] == [1]
    assert notebook.output.stdout.split()[0] == "hello"
    assert {name for name in set(variables) - before if name[0] != "_"} == {"step", "hidden", "loss"}
    assert result == 42
    assert len(notebook.graphs()) == 1
    step = check(variables["step"])
    assert step is explorer.last()
    assert step.ops().query("call == 'F.gelu'")[["file", "line"]].values.tolist() == [["cell 3", 6]]
    assert list(step.modules().module) == ["model", "model.0", "model.1"]
    assert step.replay().keys() == {"hidden", "loss"}


@pytest.mark.parametrize(
    "cell",
    [
        "\n%%trace\n\n\nmodel(batch);",
        "%%trace   # a comment\n  y = model(batch)\n  z = 1",
        "%%trace\n%%time\ny = model(batch)",
        "%%time\n%%trace\ny = model(batch)",
        "%%trace\nfrom __future__ import annotations\nfrom math import *\ny: Missing = model(batch)",
        "%trace --keep 'model.*' --stats y = model(batch)",
        "def f(x):\n    %trace model(x)\nf(batch)",
        "get_ipython().run_cell_magic('trace', '--time', 'y = model(batch)')",
        "%reload_ext explorer\n%trace model(batch);",
    ],
)
def test_other_ways_to_write_it(notebook, cell):
    notebook.ok(cell)
    assert len(notebook.graphs()) == 1
    assert list(check().modules().module) == ["model", "model.0", "model.1"]


def test_a_line_magic_gives_its_value_and_its_line(notebook):
    notebook.ok("pass\ny = %trace --quiet model(batch)")
    assert notebook.variables["y"].shape == (2, 3)
    assert notebook.graphs() == []
    assert set(map(tuple, check().ops()[["file", "line"]].values)) == {("cell 3", 2)}


@pytest.mark.parametrize("header", ["%%trace step\n", "%trace "])
def test_a_failing_cell_keeps_its_own_traceback(notebook, header):
    result = notebook.run(f"{header}runs.append(1); model(batch.T); runs.append(2)")
    assert isinstance(result.error_in_exec, RuntimeError)
    assert not result.success
    assert notebook.variables["runs"] == [1]
    assert notebook.output.stdout.count("cannot be multiplied") == 1
    assert "explorer/" not in notebook.output.stdout
    assert len(notebook.graphs()) == 1
    assert check().findings()[["kind", "module"]].values.tolist() == [["error", "model.0"]]


def test_an_interrupt_inside_an_operator(notebook):
    notebook.ok(
        "@torch.library.custom_op('magics::stop', mutates_args=())\n"
        "def stop(x: torch.Tensor) -> torch.Tensor: raise KeyboardInterrupt"
    )
    result = notebook.run("%%trace step\nstop(model(batch))")
    assert isinstance(result.error_in_exec, KeyboardInterrupt)
    assert "explorer/" not in notebook.output.stdout
    assert check(notebook.variables["step"]).ops().op.iloc[-1] == "magics.stop.default"
    notebook.ok("%trace model(batch)")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--stat", "--stat"),
        ("--step 0", "step must"),
        ("--step x", "invalid int"),
        ("a b", "b"),
        ("model", "would replace `model`"),
        ("a.b", "variable name"),
        ("--keep", "expected one"),
        ("--keep 'a", "quotation"),
    ],
)
def test_a_wrong_option_stops_the_cell_before_it_runs(notebook, line, message):
    result = notebook.run(f"%%trace {line}\nruns.append(1)")
    assert isinstance(result.error_in_exec, UsageError)
    assert message in notebook.output.stderr
    assert notebook.variables["runs"] == []


def test_nested_and_empty(notebook):
    assert "cannot be nested" in str(notebook.run("%%trace\n%%trace\nruns.append(1)").error_in_exec)
    assert "needs a statement" in str(notebook.run("%trace --stats").error_in_exec)
    assert "takes no name" in str(notebook.run("%trace step runs.append(1)").error_in_exec)
    assert notebook.variables["runs"] == []
    notebook.ok("%trace for row in batch: model(row) if runs else row")
    notebook.ok("%%trace\nx = 1")
    assert "no tensor" in notebook.output.outputs[0].data["text/plain"].lower()


def test_captures_know_their_cell_and_go_stale(notebook):
    notebook.ok("temperature = 2.0\nunused = 3\ncfg = {'gain': 2, 'other': 3}\nshift = 1\nfor i in range(2): pass")
    notebook.ok("%%time\nbatch = batch * 2\ndef shifted(x): return x + shift")
    notebook.ok("%%trace step\nfor i in range(2):\n    y = shifted(model(batch) / temperature) * i * cfg['gain']")
    notebook.ok("temperature = 0.5")
    assert "`temperature` was 2.0" in str(notebook.run("step.replay()").error_in_exec)
    notebook.ok("temperature = 0.5\nbatch += 1\ndel model")
    assert notebook.variables["step"].captures()[["name", "role", "defined_in", "status"]].values.tolist() == [
        ["model.0.weight", "parameter", "cell 2", "gone"],
        ["model.0.bias", "parameter", "cell 2", "gone"],
        ["batch", "input", "cell 4", "mutated"],
        ["temperature", "python", "cell 3", "rebound"],
        ['cfg["gain"]', "python", "cell 3", "same"],
        ["shift", "python", "cell 3", "same"],
    ]
    assert notebook.variables["step"].snapshot()["temperature"] == 0.5


def test_a_number_read_inside_forward_is_hidden_state(notebook):
    notebook.ok("gain = 2\nclass Net(torch.nn.Module):\n    def forward(self, x): return x * gain\nnet = Net()")
    notebook.ok("%trace net(batch)")
    assert check().findings()[["kind", "subject", "module"]].values.tolist() == [["hidden_capture", "gain", "net"]]


def test_no_name_leads_through_colabs_shell(notebook, monkeypatch):
    monkeypatch.setattr(InteractiveShell, "__module__", "google.colab._shell")
    notebook.ok("%%trace step\n%time y = model(batch)")
    assert set(notebook.variables["step"].captures().name) == {"batch", "model.0.weight", "model.0.bias"}


def test_explore(notebook, tmp_path):
    notebook.ok(f"%trace --quiet model(batch)\nimport explorer\nexplorer.last().save(r'{tmp_path}/a b.explorer.json')")
    for subject in ("explorer.last()", f"{tmp_path}/a b.explorer.json", "torch.fx.symbolic_trace(model)"):
        notebook.ok(f"%explore {subject}")
        assert len(notebook.graphs()) == 1
    notebook.ok("%explore model")
    assert "Sequential" in notebook.output.outputs[0].data["text/plain"]
    for subject, message in (("batch", "not a Tensor"), ("nothing.json", "is no file"), ("", "needs a model")):
        assert message in str(notebook.run(f"%explore {subject}").error_in_exec)


def test_unloading(notebook):
    notebook.ok("%unload_ext explorer")
    assert "not found" in str(notebook.run("%%trace\nruns.append(1)").error_in_exec)


def test_an_old_loop_variable_is_no_result_of_the_cell(notebook):
    notebook.ok("optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\nfor weight in model.parameters(): pass")
    notebook.ok("%%trace step\nloss = model(batch).sum()\nloss.backward()\noptimizer.step()")
    assert [name for name, _ in notebook.variables["step"]._graph.variables] == ["loss"]


@pytest.mark.parametrize(
    ("cell", "line"),
    [
        ("%%trace step\n%%time\n\nx = batch * 2\nloss = F.gelu(x).sum()", 5),
        ("%%time\n%%trace step\nx = batch * 2\nloss = F.gelu(x).sum()", 4),
        ("%%trace step\nx = batch * 2\n%time loss = F.gelu(x).sum()", 3),
    ],
)
def test_timed_code_has_its_source(notebook, cell, line):
    notebook.ok(cell)
    graph = notebook.variables["step"]._graph
    assert graph.sites[graph.ops[-1].user_site] == Site("cell 3", line, "loss = F.gelu(x).sum()")


def test_an_unnamed_trace_is_called_after_its_code_unless_source_is_left_out(notebook, tmp_path):
    notebook.ok("%%trace\nx = batch * 2\nloss = model(x).sum()\nloss.backward()")
    assert explorer.last().summary().startswith("loss = model(x).sum()  ")
    explorer.last().save(tmp_path / "step.explorer.json", source=False)
    assert explorer.load(tmp_path / "step.explorer.json").summary().startswith("cell  ")


def test_explore_lists_a_state_dict_or_a_checkpoint(notebook):
    notebook.ok("%explore {'epoch': 3, 'model': model.state_dict()}")
    rows = [line.split() for line in notebook.output.outputs[0].data["text/plain"].splitlines()[2:]]
    assert [(row[0], row[-1]) for row in rows] == [("model.0.weight", "48"), ("model.0.bias", "12")]


def test_a_model_is_let_go_once_its_name_is_rebound(notebook):
    notebook.ok("%explore model")
    [widget] = [each for each in cells.followers if isinstance(each, ModelWidget) and each._has_variable()]
    notebook.ok("batch = batch + 1")
    assert widget in cells.followers
    notebook.ok("model = torch.nn.Linear(1, 1)")
    assert widget not in cells.followers


def test_a_timed_cell_lists_its_own_lines(notebook):
    notebook.ok("import time")
    notebook.ok("%%trace step --time\ntime.sleep(0.05)\nawait asyncio.sleep(0.05)\nn = 1\nmodel(batch).tolist()")
    lines = notebook.variables["step"].lines()
    assert lines.line.tolist() == [2, 3, 4, 5] and lines.source[2] == "n = 1" and lines.syncs.tolist() == [0, 0, 0, 1]
    assert (lines.wall_seconds[:2] > 0.04).all()


def test_a_cells_graph_break_has_its_line(notebook):
    notebook.ok("@torch.compile(backend='eager')\ndef f(x):\n    x = model(x)\n    print(end='')\n    return x + 1")
    notebook.ok("%%trace step --compile\nf(batch)")
    (found,) = notebook.variables["step"].graph_breaks().itertuples()
    assert (found.file, found.line, found.source) == ("cell 3", 4, "print(end='')")
