"""A live model in JupyterLab, from its first display to the middle of a training loop."""

from playwright.sync_api import expect

SETUP = """
%load_ext explorer
import pathlib, time, torch, explorer
from torch import nn
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 30))
optimizer = torch.optim.AdamW(net.parameters())
model = explorer.Model(net, optimizer)
"""
TRAIN = """
watch = model.watch()
while not pathlib.Path("stop-training").exists():
    optimizer.zero_grad()
    net(torch.randn(2, 4)).square().mean().backward()
    optimizer.step()
    watch.step()
    time.sleep(0.05)
"""


def test_tables_sort_filter_refresh_and_draw_a_running_loop(open_notebook, server, page):
    notebook = open_notebook(SETUP, "%explore net", "model.freeze('0.*'); net.append(nn.PReLU());", TRAIN)
    notebook.run(0, 1)
    view = notebook.view(1)
    names = view.locator("tbody tr td:first-child")
    expect(names).to_have_text(["0.weight", "0.bias", "2.weight", "2.bias"])
    expect(view).to_contain_text(f"{5 * 8 + 9 * 30} parameters")

    view.get_by_role("button", name="numel", exact=True).click()
    expect(names).to_have_text(["2.weight", "0.weight", "2.bias", "0.bias"])
    view.get_by_label("Filter rows").fill("weight")
    expect(names).to_have_text(["2.weight", "0.weight"])
    notebook.run(2)
    expect(names).to_have_text(["2.weight", "0.weight", "3.weight"])
    expect(view).to_contain_text(f"({9 * 30 + 1} trainable)")

    notebook.activate(3)
    page.evaluate("() => { jupyterapp.commands.execute('notebook:run-cell') }")
    try:
        view.get_by_role("tab", name="History").click()
        line = view.get_by_role("img", name="grad_norm of 2.weight").locator("path")
        expect(line).not_to_have_attribute("d", line.get_attribute("d"))
        assert "L" in line.get_attribute("d")
        assert page.evaluate("notebook.sessionContext.session.kernel.status") == "busy"
    finally:
        (server.root / "stop-training").touch()
