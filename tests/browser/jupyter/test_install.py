"""The package as a user gets it: built from a clean copy into a source distribution, then a wheel, then installed."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser.lab import EXTENSION, Notebook, Server

ROOT = Path(__file__).parents[3]


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(prefix):
    """A new environment that borrows this one's libraries and Jupyter front ends, but not its explorer."""
    venv.create(prefix, symlinks=True)
    libraries = Path(sysconfig.get_path("purelib", vars={"base": str(prefix)}))
    (libraries / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    ours, theirs = Path(sys.prefix, "share/jupyter"), prefix / "share/jupyter"
    (theirs / "labextensions").mkdir(parents=True)
    for part in [ours / "lab", *(ours / "labextensions").iterdir()]:
        if part.name != EXTENSION:
            (theirs / part.relative_to(ours)).symlink_to(part)
    (prefix / "etc").symlink_to(Path(sys.prefix, "etc"))
    return prefix / "bin/python"


@pytest.fixture
def installed(tmp_path):
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "copy" / name)
    run(sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "copy")
    shutil.rmtree(tmp_path / "copy")
    python = environment(tmp_path / "env")
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", *tmp_path.glob("*.whl"))
    server = Server(tmp_path / "jupyter", python)
    yield server
    server.stop()


def test_a_wheel_gives_the_magic_the_widget_the_extension_and_the_command(installed, page, tmp_path):
    cells = "%load_ext explorer\nimport explorer, torch\nx = torch.ones(2, 3)", "%%trace step\ny = x.exp()"
    notebook = Notebook(page, installed, installed.write(*cells))
    notebook.run(0, 1)
    expect(notebook.view(1).locator("[data-node]", has_text="exp").first).to_be_visible()
    expect(page.locator('.lm-TabBar-tab[data-id="explorer-sidebar"]')).to_be_visible()
    assert str(tmp_path / "env") in notebook.ask("explorer.__file__")

    notebook.ask("step.save('step.explorer.json')")
    run(tmp_path / "env/bin/explorer", "export", "step.explorer.json", "-o", "step.html", cwd=installed.root)
    page.goto((installed.root / "step.html").as_uri())
    expect(page.locator("[data-node]", has_text="exp").first).to_be_visible()
