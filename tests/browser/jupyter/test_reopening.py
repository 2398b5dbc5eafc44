"""A saved notebook, opened again in each state that its kernel can be in."""

import shutil
from pathlib import Path

import nbformat
import pytest
import torch
from playwright.sync_api import expect

import explorer
from explorer.widget.base import MIME_TYPE
from tests.browser.jupyter.scenes import SETUP, TRACE, box, check_navigation, check_picture, inspector
from tests.browser.lab import Notebook

# Written by release 0.1, with its widgets' state. Never write it again: add a file for each new version of the output.
FIRST_RELEASE = Path(__file__).with_name("fixtures") / "output-1.ipynb"


@pytest.fixture
def stop_kernels_afterwards(server, page):
    """For a test that loads a JupyterLab of its own, without `open_notebook`."""
    yield
    page.close()  # or the page would report its kernel's end
    server.stop_kernels()


def is_trusted(page):
    return page.evaluate("[...notebook.model.cells].every((cell) => cell.trusted)")


def test_live_again_on_its_own_kernel_and_saved_on_a_fresh_one(open_notebook, server, page):
    notebook = open_notebook(SETUP, TRACE, "%explore model", "batch = batch + 1\nmodel[0].double();")
    notebook.run(0, 1, 2)
    drawn, tables = notebook.view(1).element_handle(), notebook.view(2).element_handle()
    notebook.run(3)
    notebook.save()
    # With the widget's MIME type, a reader without the extension would get "model not found" for the picture.
    (output,) = nbformat.read(notebook.path, 4).cells[1].outputs
    assert set(output.data) == {MIME_TYPE, "image/svg+xml", "text/html", "text/plain"}
    assert drawn.evaluate("(view) => view.isConnected && !notebook.model.dirty")
    assert tables.evaluate("(view) => view.isConnected")

    page.reload()
    notebook.wait()
    check_navigation(notebook.view(1))
    notebook.until("step.selection", "model.0.0")

    notebook.save()
    notebook.command("application:close")
    expect(notebook.cells).to_have_count(0)
    page.wait_for_timeout(1500)  # longer than the extension waits before it frees an unseen trace
    notebook.command("docmanager:open", path=notebook.name)
    notebook.wait()
    expect(inspector(notebook.view(1))).to_contain_text("model.0.0.weight")

    page.goto("about:blank")
    server.stop_kernels()
    notebook = Notebook(page, server, notebook.name)
    assert is_trusted(page)
    view = notebook.view(1, "saved")
    check_navigation(view)
    expect(inspector(view).get_by_label("Captures")).to_contain_text("rebound")
    view.get_by_role("tab", name="Captures").click()
    expect(view.get_by_role("row").filter(has_text="batch")).to_contain_text("rebound")
    expect(view).to_contain_text("status as last seen")
    expect(notebook.view(2, "saved").get_by_role("row").filter(has_text="0.0.weight")).to_contain_text("float64")


def test_without_the_extension_live_again_on_its_own_kernel_and_a_picture_on_a_fresh_one(open_notebook, server, page):
    notebook = open_notebook(SETUP, TRACE, extension=False)
    notebook.run(0, 1)
    drawn = notebook.view(1).element_handle()
    notebook.save()
    assert drawn.evaluate("(view) => view.isConnected")

    page.reload()
    notebook.wait()
    expect(box(notebook.view(1), "model")).to_be_visible()
    notebook.save()

    page.goto("about:blank")
    server.stop_kernels()
    notebook = Notebook(page, server, notebook.name, extension=False)
    assert is_trusted(page)
    check_picture(notebook.cells.nth(1))


def test_untrusted_and_without_the_extension_it_shows_the_picture(stop_kernels_afterwards, server, page):
    name = server.write(TRACE)
    content = nbformat.read(server.root / name, 4)
    with explorer.trace() as trace:
        torch.ones(2).exp().sum()
    content.cells[0].outputs = [nbformat.v4.new_output("display_data", trace._repr_mimebundle_()[0])]
    nbformat.write(content, server.root / name)
    notebook = Notebook(page, server, name, extension=False)
    assert not is_trusted(page)
    check_picture(notebook.cells.first)


@pytest.fixture
def first_release(server, stop_kernels_afterwards, request):
    return Path(shutil.copy(FIRST_RELEASE, server.root / f"{request.node.name[:30]}.ipynb"))


def test_an_untrusted_notebook_of_the_first_release_is_interactive(first_release, server, page):
    notebook = Notebook(page, server, first_release.name)
    assert not is_trusted(page)
    check_navigation(notebook.view(1, "saved"))
    expect(notebook.view(2, "saved")).to_contain_text("0.0.weight")
    expect(box(notebook.view(3, "saved").first, "batch")).to_have_count(2)
    expect(page.locator('[data-explorer="live"]')).to_have_count(0)


def test_without_a_kernel_and_beside_outputs_that_cannot_be_read(first_release, server, page):
    content = nbformat.read(first_release, 4)
    del content.metadata["kernelspec"], content.metadata["language_info"]
    content.cells[2].outputs[0].data[MIME_TYPE]["version"] = 99
    content.cells[3].outputs[0].data[MIME_TYPE]["packed"] = "damaged"
    nbformat.write(content, first_release)
    notebook = Notebook(page, server, first_release.name, kernel=False)
    page.locator(".jp-Dialog .jp-mod-reject").click()

    check_navigation(notebook.view(1, "saved"))
    expect(notebook.cells.nth(2).get_by_role("alert")).to_contain_text("newer")
    expect(notebook.cells.nth(3).get_by_role("alert")).to_contain_text("damaged")
    assert server.call("GET", "kernels") == []
