import csv
import io
import json
import signal
import subprocess
import sys
import webbrowser

import pandas as pd
import pytest
import torch

import explorer
from explorer.cli import main
from tests.cases import jit

TRAIN = """
import os, sys
import torch
from layers import build

model = build()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for size in (1, 2, 3):
    optimizer.zero_grad()
    loss = model(torch.ones(size, 4)).sum()
    loss.backward()
    optimizer.step()
print(__name__, sys.argv)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "layers", raising=False)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/layers.py").write_text("import torch\nbuild = lambda: torch.nn.Sequential(torch.nn.Linear(4, 2))")
    return tmp_path


def run(folder, *words, ending=""):
    (folder / "code/train.py").write_text(TRAIN + ending)
    return main(["run", "code/train.py", "-o", "out.explorer.json", *words])


def test_run_passes_arguments_and_takes_the_magics_options(folder, capsys):
    before = sys.argv[:], sys.path[:], sys.modules["__main__"], signal.getsignal(signal.SIGTERM)
    assert run(folder, "--lr", "3", "--step", "2", "--stat", "--", "--step", "-o", ending="os.chdir('code')") == 0
    assert capsys.readouterr().out == "__main__ ['code/train.py', '--lr', '3', '--stat', '--step', '-o']\n"
    assert before == (sys.argv, sys.path, sys.modules["__main__"], signal.getsignal(signal.SIGTERM))
    trace = explorer.load(folder / "out.explorer.json")
    (product,) = trace.ops().query("op == 'aten.addmm.default'").itertuples()
    assert (product.module, product.line) == ("model.0", 10)
    assert trace.tensors()["shape"][product.outputs[0]] == (2, 2)


@pytest.mark.parametrize(
    ("ending", "status", "said", "failure"),
    [
        ("sys.exit(3)", 3, "", None),
        ("sys.exit()", 0, "", None),
        ("sys.exit('no data')", 1, "no data\n", None),
        ("signal = __import__('signal'); signal.raise_signal(signal.SIGTERM)", 143, "", "Terminated"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt", "KeyboardInterrupt"),
        ("model(torch.ones(5))", 1, "mat1 and mat2 shapes", "RuntimeError"),
    ],
)
def test_run_saves_however_the_script_ends(folder, capsys, ending, status, said, failure):
    assert run(folder, "--quiet", ending=ending) == status
    errors = capsys.readouterr().err
    assert said in errors and "explorer/" not in errors
    trace = explorer.load(folder / "out.explorer.json")
    assert "optimizer" in set(trace.ops().phase)
    assert (trace._graph.failure and trace._graph.failure.type) == failure


TERMINATED_BEFORE_THE_FOURTH_UPDATE = """
import signal
model(torch.ones(1, 4)).sum().backward()
signal.raise_signal(signal.SIGTERM)
"""


def test_a_terminated_script_is_not_taken_for_one_that_ended(folder, capsys):
    assert run(folder, "--until", "nan", ending=TERMINATED_BEFORE_THE_FOURTH_UPDATE) == 143
    said = capsys.readouterr().err
    assert "Interrupted after 3 steps without a NaN. This is step 3." in said and "No NaN came" not in said
    assert run(folder, "--step", "4", "--check", ending=TERMINATED_BEFORE_THE_FOURTH_UPDATE) == 143
    said = capsys.readouterr().err
    assert "the process was sent SIGTERM" in said and "never came" not in said
    assert "leaks" not in said.partition("Not checked")[0] and "The run was interrupted" in said


def test_run_from_shapes_alone(folder):
    assert run(folder, "--meta") == 0
    trace = explorer.load(folder / "out.explorer.json")
    assert trace._graph.origin == "meta" and "backward" in set(trace.ops().phase)


def test_run_tells_of_parameters_with_one_cause_in_one_line(folder, capsys):
    run(folder, ending="extra = torch.nn.Linear(2, 2)\nextra(torch.ones(2)).sum().backward()")
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "warning: " in line]
    assert "`extra.weight` and `extra.bias`" in line


def test_run_says_what_is_wrong_unless_quiet(folder, capsys):
    assert run(folder, "--step", "9") == 0
    assert "warning: Step 9 never came" in capsys.readouterr().err
    assert run(folder, "--step", "9", "--quiet") == 0
    assert capsys.readouterr().err == ""
    run(folder, ending="model.zero_grad()\nmodel(torch.ones(1, 5))")
    assert "explorer: error: " in capsys.readouterr().err


def test_a_notebook_is_no_script(folder, capsys):
    (folder / "demo.ipynb").write_text("{}")
    assert main(["run", "demo.ipynb"]) == 2
    assert "is a notebook" in capsys.readouterr().err and not (folder / "demo.html").exists()


def test_a_syntax_error_is_pythons_own(folder, capsys):
    assert run(folder, ending="def") == 1
    assert "SyntaxError" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [(["-o", "out.txt"], "End it in one of"), (["-o", "no/out.html"], "Cannot write"), (["--step", "0"], "step must")],
)
def test_wrong_options_are_refused_before_the_script_runs(folder, capsys, words, message):
    assert run(folder, *words) == 2
    output = capsys.readouterr()
    assert message in output.err and output.out == ""


@pytest.mark.parametrize("command", [["run"], ["show"], ["export", "-o", "out.svg"]])
def test_a_missing_file_is_one_line(capsys, command):
    assert main([*command, "absent.py"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "absent.py" in line


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_export_needs_trust_for_torchscript(folder, capsys):
    jit.script(torch.nn.Sequential(torch.nn.Linear(2, 2))).save("model.pt")
    assert main(["export", "model.pt", "-o", "out.svg"]) == 2
    assert "--trust" in capsys.readouterr().err and not (folder / "out.svg").exists()
    assert main(["export", "model.pt", "-o", "out.svg", "--trust"]) == 0
    assert "Linear" in (folder / "out.svg").read_text()


def test_show_opens_a_page(folder, capsys, monkeypatch):
    opened = []
    monkeypatch.setattr(webbrowser, "open", opened.append)
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    run(folder)
    assert main(["show", "out.explorer.json"]) == 0
    (page,) = folder.glob("explorer-*/*.html")
    assert opened == [page.as_uri()] and page.read_text().startswith("<!doctype html>")
    assert "no browser" in capsys.readouterr().err


def test_exclusions_in_both_formats(capsys):
    main(["exclusions", "--format", "json"])
    records = json.loads(capsys.readouterr().out)
    main(["exclusions"])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["op"] for row in rows] == [row["op"] for row in records] == explorer.exclusion_table().op.tolist()


def test_csv_keeps_text_as_text(capsys, monkeypatch):
    monkeypatch.setattr(
        "explorer.cli.exclusion_table", lambda: pd.DataFrame({"op": ["=1+1", 'a,"b"'], "count": [-1, 2]})
    )
    main(["exclusions"])
    assert list(csv.reader(io.StringIO(capsys.readouterr().out)))[1:] == [["'=1+1", "-1"], ['a,"b"', "2"]]


def test_as_a_module_it_exits_with_the_scripts_status(folder):
    (folder / "script.py").write_text("import sys, torch\ntorch.ones(2) + 1\nsys.exit(int(sys.argv[1]))")
    command = [sys.executable, "-m", "explorer", "run", "script.py", "7", "-o", "out.dot"]
    assert subprocess.run(command, check=False).returncode == 7
    assert "digraph" in (folder / "out.dot").read_text()


@pytest.mark.parametrize("source", [b"x = (", b"x = 1\0", b"x = '\xe9'", b"import broken"])
def test_a_script_that_cannot_start_leaves_the_last_trace(folder, capsys, source):
    run(folder)
    before = (folder / "out.explorer.json").read_bytes()
    (folder / "code/broken.py").write_text("x = (")
    (folder / "code/train.py").write_bytes(source)
    assert main(["run", "code/train.py", "-o", "out.explorer.json"]) == 1
    assert "Error: " in capsys.readouterr().err
    assert (folder / "out.explorer.json").read_bytes() == before


def test_a_failing_script_is_told_with_its_line(folder):
    run(folder, ending="raise RuntimeError('wrong shape')")
    (error,) = explorer.load("out.explorer.json").findings().itertuples()
    assert error.line == TRAIN.count("\n") + 1 and error.cause is pd.NA


def test_a_tilde_is_the_home_folder(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder / "code"))
    (folder / "code/train.py").write_text(TRAIN)
    assert main(["run", "~/train.py", "--output=~/out.explorer.json"]) == 0
    assert len(explorer.load(folder / "code/out.explorer.json").ops())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("suffix", [".explorer.json", ".html", ".dot", ".svg"])
def test_file_names_that_are_not_utf_8(folder, suffix):
    name = b"caf\xe9".decode(errors="surrogateescape")
    (folder / f"code/{name}.py").write_text(TRAIN + "raise ValueError(__file__)")
    assert main(["run", f"code/{name}.py", "-o", name + suffix, "--quiet"]) == 1
    assert (folder / (name + suffix)).read_text("utf-8")
    if suffix == ".explorer.json":
        assert explorer.load(name + suffix).findings().file[0].endswith("caf?.py")


def test_run_times_the_scripts_lines_and_shows_its_graph_breaks(folder):
    ending = "import time\ntime.sleep(0.05)\ntorch.compile(lambda x: -x if x.sum() > 0 else x, backend='eager')(loss)"
    assert run(folder, "--time", "--compile", ending=ending) == 0
    trace = explorer.load(folder / "out.explorer.json")
    lines = trace.lines().query("file.str.endswith('train.py')").set_index("line")
    assert lines.source[15] == "time.sleep(0.05)" and lines.wall_seconds[15] > 0.04
    assert trace.graph_breaks().line.tolist() == [16]


def test_stop_and_until_end_a_script_cleanly(folder, capsys):
    assert run(folder, "--step", "1-2", "--stop") == 0
    out, err = capsys.readouterr()
    assert not out and "Stopped after step 2" in err and "Traceback" not in err
    assert set(explorer.load("out.explorer.json").ops().step) == {1, 2}
    spoil = "model(torch.zeros(1, 4).log()).sum().backward()\noptimizer.step()\nprint('went on')"
    assert run(folder, "--until", "nan", "--fail-on", "warning", ending=spoil) == 1
    out, err = capsys.readouterr()
    assert "went on" not in out and "Stopped at step 4" in err and "Traceback" not in err


def test_compile_answers_in_the_terminal(folder, capsys):
    assert run(folder, "--compile") == 0
    assert "Nothing was compiled" in capsys.readouterr().err
    assert (
        run(folder, "--compile", ending="torch.compile(lambda x: -x if (x + 1).sum() > 0 else x)(torch.ones(2))") == 0
    )
    assert "The compiled graph breaks" in capsys.readouterr().err
