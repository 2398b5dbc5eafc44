"""A `%%trace` cell in JupyterLab, and its link to the kernel."""

from playwright.sync_api import expect

from tests.browser.jupyter.scenes import SETUP, TRACE, box, check_navigation, click, inspector, toggle
from tests.browser.lab import EXTENSION


def test_a_traced_cell_shows_shapes_captures_and_values(open_notebook):
    notebook = open_notebook(SETUP, TRACE, "batch = batch + 1")
    notebook.run(0, 1)
    view = notebook.view(1)
    check_navigation(view)
    expect(inspector(view).get_by_label("Captures")).to_contain_text("batch")

    outputs = inspector(view).get_by_label("Outputs")
    outputs.get_by_role("button", name="Values").click()
    expect(outputs).to_contain_text("recomputed")
    expect(outputs.get_by_label("Heat map")).to_have_attribute("width", "24")

    expect(inspector(view)).not_to_contain_text("rebound")
    notebook.run(2)
    expect(inspector(view).get_by_label("Captures")).to_contain_text("rebound")


def test_a_failing_cell_opens_on_the_call_that_failed(open_notebook):
    notebook = open_notebook(SETUP + "model[1][2] = nn.Linear(30, 8)", TRACE, "reached = True")
    notebook.command("notebook:run-all-cells")
    view = notebook.view(1)
    expect(box(view, "model.1.2")).to_be_visible()
    expect(inspector(view).get_by_label("Inputs")).to_contain_text("float32[4, 24]")
    expect(inspector(view)).to_contain_text("model.1.2.weight")
    expect(notebook.cells.nth(1).locator("[data-mime-type$=stderr]")).to_contain_text("cannot be multiplied")
    assert notebook.ask("step.selection, 'reached' in globals()") == repr(("model.1.2", False))


def test_selection_and_colouring_go_both_ways(open_notebook):
    composed = """
label = ipywidgets.Text()
ipywidgets.dlink((step.show(), "selection"), (label, "value"), str)
ipywidgets.VBox([label, step.show()])
"""
    notebook = open_notebook(SETUP, TRACE, composed)
    notebook.run(0, 1)
    view = notebook.view(1)
    click(view, "model.3")
    notebook.until("step.selection", "model.3")

    notebook.ask("step.show('model.2.0')")
    expect(inspector(view)).to_contain_text("model.2.0.weight")
    notebook.ask("setattr(step.show(), 'colouring', step.ops()['flops'].rename('my cost'))")
    expect(view.get_by_label("Colour by").locator(":checked")).to_have_text("my cost")

    notebook.run(2)
    click(notebook.view(2), "model.2.1")
    expect(notebook.cells.nth(2).locator(".widget-text input")).to_have_value("model.2.1")
    expect(inspector(view)).to_contain_text("model.2.1")


def test_a_new_run_keeps_the_view_and_old_views_are_freed(open_notebook, page):
    notebook = open_notebook(SETUP, TRACE)
    notebook.run(0, 1)
    toggle(notebook.view(1), "model.0", opened=False)
    toggle(notebook.view(1), "model.3", opened=True)
    notebook.ask("globals().update(old=weakref.ref(step.show()))")
    workers = set(page.workers)

    notebook.run(1)
    view = notebook.view(1)
    expect(box(view, "model.3")).to_have_attribute("data-open", "true")
    expect(box(view, "model.0")).to_have_attribute("data-open", "false")
    notebook.until("gc.collect() * 0 or old()", None)

    notebook.command("notebook:clear-cell-output")
    notebook.until("len(get_ipython().kernel.comm_manager.comms)", 0)
    assert workers
    assert page.workers == []


def test_navigation_goes_on_while_the_kernel_is_busy_and_after_it_is_gone(open_notebook, page):
    wait = "import os, time\nwhile not os.path.exists(flag): time.sleep(0.05)"
    notebook = open_notebook(SETUP, TRACE, wait)
    flag = notebook.path.with_suffix(".flag")
    notebook.run(0, 1)
    notebook.ask(f"globals().update(flag={str(flag)!r})")
    notebook.activate(2)
    page.evaluate("() => void jupyterapp.commands.execute('notebook:run-cell')")
    expect(notebook.cells.nth(2)).to_contain_text("[*]")

    view = notebook.view(1)
    check_navigation(view)
    outputs = inspector(view).get_by_label("Outputs")
    outputs.get_by_role("button", name="Values").click()
    expect(outputs).to_contain_text("Waiting for the kernel")
    flag.touch()
    expect(outputs).to_contain_text("recomputed")

    page.evaluate("() => notebook.sessionContext.restartKernel()")
    view = notebook.view(1, "saved")
    expect(inspector(view)).to_contain_text("needs the kernel")
    check_navigation(view)


def test_without_the_extension_the_kernel_sends_the_viewer_once(open_notebook, page):
    large = []
    page.on(
        "websocket", lambda socket: socket.on("framereceived", lambda data: len(data) > 500_000 and large.append(1))
    )
    notebook = open_notebook(SETUP, TRACE, "%trace model(batch);", extension=False)
    notebook.run(0, 1, 2)
    expect(page.locator('[data-id="explorer-sidebar"]')).to_have_count(0)
    check_navigation(notebook.view(1))
    notebook.until("step.selection", "model.0.0")
    expect(box(notebook.view(2), "model")).to_be_visible()
    assert len(large) == 1


def test_notebook_7(open_notebook, problems):
    notebook = open_notebook(SETUP, TRACE, app="notebook")
    notebook.run(0)
    # Notebook 7.7 logs errors of its own as it starts, also with our extension disabled.
    problems[:] = [problem for problem in problems if EXTENSION in problem or "notebook_core" not in problem]
    notebook.run(1)
    check_navigation(notebook.view(1))
    notebook.until("step.selection", "model.0.0")
