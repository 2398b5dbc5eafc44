import contextlib

import pytest

from explorer.render.snapshot import pack, snapshot
from explorer.widget.budget import heads
from tests.browser.viewer.programs import training_step
from tests.browser.viewer.screen import Screen, load_bundle, serve


@pytest.fixture(scope="session")
def step():
    trace, _alive = training_step(time=True, keep=["model.blocks.0*"])
    yield trace


@pytest.fixture(scope="session")
def step_file(step, tmp_path_factory):
    path = tmp_path_factory.mktemp("viewer") / "step.html"
    step.save(path)
    return path


@pytest.fixture
def saved(page, step_file):
    """The step's exported file, with no kernel."""
    page.set_viewport_size({"width": 1200, "height": 800})
    page.goto(step_file.as_uri())
    return Screen(page)


@pytest.fixture
def open_file(page, tmp_path):
    """Exports a trace or a comparison, and opens it."""

    def open_(subject):
        subject.save(tmp_path / "page.html")
        page.goto((tmp_path / "page.html").as_uri())

    return open_


@pytest.fixture
def connect(page, tmp_path):
    """Shows a trace whose snapshot holds only the first view and ten rows of each table. `asked` lists the requests."""

    def connect_(trace, state=None):
        widget = trace.show()
        asked = serving.enter_context(serve(page, widget))
        tables = heads({name: widget._sheet(name) for name in widget._tables}, 10**6, 10)
        load_bundle(page, tmp_path, pack(snapshot(widget._view, budget=0, tables=tables)), state)
        screen = Screen(page)
        screen.asked = asked
        return screen

    with contextlib.ExitStack() as serving:
        yield connect_


@pytest.fixture
def live(connect, step):
    return connect(step)
