import gc
import json
import os

import pytest

from tests import forkserver, sweeps

# These start first, so that the workers end on short files and finish together. A folder's files stay side by side,
# because they share a browser and a server.
LONGEST_FIRST = ("tests/browser/", "tests/test_notebooks.py", "test_stand_in.py", "test_sweep.py", "tests/test_docs.py")

# Looking for doctests would import these, and with them torch's operator database, which changes process-wide state.
collect_ignore_glob = ["*/sweep_*.py", "cases/operator_samples.py"]


def pytest_configure():
    # Workers inherit this, so they agree on the tenth even if a commit is made meanwhile.
    os.environ["EXPLORER_SEED"] = str(sweeps.seed())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Importing torch and transformers makes a million lasting objects, which every full collection would walk.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def freeze_earlier_objects():
    """Spares this file's garbage collections what earlier files left: imports that came late, and torch's caches."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    def rank(item):
        return next((index for index, part in enumerate(LONGEST_FIRST) if part in item.nodeid), len(LONGEST_FIRST))

    items.sort(key=rank)


def pytest_terminal_summary(terminalreporter):
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    if not sweeps.in_full() and any("sweep" in report.keywords for report in reports):
        terminalreporter.write_line(f"The sweeps ran one tenth. To run it again, set EXPLORER_SEED={sweeps.seed()}")


@pytest.fixture(scope="session")
def warm_python():
    """A command, as a list, that works like `python` but has torch imported already."""
    with forkserver.started() as command:
        yield command


@pytest.fixture(scope="session")
def warm_kernels(warm_python, tmp_path_factory):
    """A folder for JUPYTER_PATH, whose `python3` kernel starts with torch imported already."""
    folder = tmp_path_factory.mktemp("kernels")
    command = [*warm_python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (folder / "kernels/python3").mkdir(parents=True)
    spec = {"argv": command, "display_name": "Python 3 (ipykernel)", "language": "python"}
    (folder / "kernels/python3/kernel.json").write_text(json.dumps(spec))
    return folder
