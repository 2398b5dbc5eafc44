"""The viewer shares the keyboard and the style sheets with JupyterLab."""

from playwright.sync_api import expect

from tests.browser.viewer.screen import Screen

SETUP = "%load_ext explorer\nimport torch\nmodel = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh())"


def test_keys_go_to_the_graph_and_not_to_the_notebook_except_to_save(page, open_notebook):
    notebook = open_notebook(SETUP, "%%trace\nout = model(torch.ones(2, 4))")
    notebook.run(0, 1)
    screen = Screen(page, notebook.view(1))
    screen.box("model.0").click()
    for key in ("d", "d", "a", "x", "ArrowDown"):
        page.keyboard.press(key)
    screen.expect_selected("model.1")
    expect(notebook.cells).to_have_count(2)
    screen.root.get_by_label("Keyboard shortcuts").click()
    help_, root = screen.root.locator("footer dl").bounding_box(), screen.root.bounding_box()
    assert root["x"] < help_["x"] < help_["x"] + help_["width"] < root["x"] + root["width"]
    with page.expect_request(lambda request: request.method == "PUT" and "/api/contents/" in request.url):
        page.keyboard.press("Control+s")
