"""Traces a full AdamW step of two pretrained models in a real JupyterLab, and takes screenshots of the first views.

    python -m benchmarks.real_models OUTPUT_FOLDER

It downloads the models, and fails unless the loss and every updated weight are bitwise those of the untraced step. It
then checks values, gradients and a comparison against plain torch.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

from tests.browser import chromium
from tests.browser.lab import Notebook, Server

PATIENCE_MS = 600_000
OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
MODELS = {
    "distilgpt2": (
        """
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
text = torch.randint(model.config.vocab_size, (4, 65))
batch, target = text[:, :-1].clone(), text[:, 1:].flatten()
""",
        "logits = model(batch).logits\nloss = F.cross_entropy(logits.flatten(0, 1), target)",
    ),
    "resnet-50": (
        """
model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train()
batch, target = torch.randn(2, 3, 224, 224), torch.randint(1000, (2,))
""",
        "logits = model(batch).logits\nloss = F.cross_entropy(logits, target)",
    ),
}
IMPORTS = "%load_ext explorer\nimport torch, torch.nn.functional as F, transformers"
REMEMBER = """
def outcome():
    return [loss, torch.get_rng_state(), *model.state_dict().values()]

def bits(tensor):
    return tensor.detach().flatten().view(torch.uint8)

untraced = outcome()
"""
EQUAL = "all(torch.equal(bits(a), bits(b)) for a, b in zip(untraced, outcome(), strict=True))"
PLAIN = """
name, layer = [(name, part) for name, part in model.named_modules() if "bias" in dict(part.named_parameters())][5]
seen = []
with layer.register_forward_hook(lambda module, inputs, output: seen.append(output.detach().clone())):
    torch.manual_seed(1)
    model.zero_grad()
    {forward}
loss.backward()
plain = {{"loss": loss.detach(), f"model.{{name}}": seen[0]}}
plain |= {{f"model.{{path}}.grad": weight.grad for path, weight in list(model.named_parameters())[::20]}}
"""
MEASURED = "%%trace {trace} --stats --quiet\ntorch.manual_seed(1)\nmodel.zero_grad()\n{forward}\nloss.backward()"
VERIFY = """
import explorer
answers = {"values and gradients": all(torch.equal(before.value(key)(), tensor) for key, tensor in plain.items())}
layer.bias.data.add_(0.5)
answers["the loss outlasts a write through .data"] = torch.equal(before.value("loss")(), plain["loss"])
try:  # the layer's output has been freed, so it needs a replay
    answers["a write through .data is refused"] = before.value(f"model.{name}")() is None
except explorer.ExplorerError as error:
    answers["a write through .data is refused"] = f"model.{name}.bias" in str(error)
"""
COMPARE = """
comparison = explorer.compare(before, after)
answers["the comparison names the changed layer"] = comparison.first_divergence.label.startswith(f"model.{name}")
comparison
"""


def check_answers(page: Page, server: Server, name: str, folder: Path) -> bool:
    """Traces forward and backward before and after one layer is changed."""
    build, forward = MODELS[name]
    before, after = (MEASURED.format(trace=trace, forward=forward) for trace in ("before", "after"))
    plain = PLAIN.format(forward=forward.replace("\n", "\n    "))
    notebook = Notebook(page, server, server.write(IMPORTS, build, plain, before, VERIFY, after, COMPARE))
    notebook.command("application:toggle-left-area")
    notebook.run(*range(7))
    print(f"  {notebook.ask('answers')}")
    expect(notebook.cells.last.locator("[data-node]").first).to_be_visible(timeout=60_000)
    notebook.cells.last.screenshot(path=folder / f"{name}-comparison.png")
    return notebook.ask("len(answers) == 3 and all(answers.values())") == "True"


def check(page: Page, server: Server, name: str, folder: Path) -> bool:
    """Runs one model's step untraced and then traced, each from the same start."""
    build, forward = MODELS[name]
    start = f"torch.manual_seed(0){build}optimizer = torch.optim.AdamW(model.parameters())"
    step = f"{forward}\nloss.backward()\noptimizer.step()"
    notebook = Notebook(page, server, server.write(IMPORTS, start, step, REMEMBER, start, f"%%trace step\n{step}"))
    notebook.command("application:toggle-left-area")
    notebook.run(*range(6))
    cell = notebook.cells.last
    expect(notebook.view(-1).locator("[data-node]").first).to_be_visible(timeout=PATIENCE_MS)
    for theme in ("Light", "Dark"):
        notebook.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(page.locator("#jupyterlab-splash")).to_have_count(0, timeout=PATIENCE_MS)
        cell.screenshot(path=folder / f"{name}-{theme.lower()}.png")
    notebook.command("apputils:change-theme", theme="JupyterLab Light")

    notebook.save()
    outputs = json.loads(notebook.path.read_text())["cells"][-1]["outputs"]
    equal = notebook.ask(EQUAL) == "True"
    size = len(json.dumps(outputs, indent=5))
    print(f"{name}: {notebook.ask('len(step.ops())')} operators, {size / 1000:.0f} KB in the notebook")
    print(f"  loss, weights, buffers and random state {'equal' if equal else 'DIFFER from'} the untraced step's")
    return equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the screenshots go")
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    arguments = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium.find(playwright), args=[OFFLINE])
        server = Server(scratch)
        try:
            for name, run in itertools.product(arguments.model or MODELS, (check, check_answers)):
                page = browser.new_page(viewport={"width": 1400, "height": 1000}, device_scale_factor=1.5)
                page.set_default_timeout(PATIENCE_MS)
                results.append(run(page, server, name, arguments.folder))
                page.close()
                server.stop_kernels()
        finally:
            server.stop()
    raise SystemExit(not all(results))


if __name__ == "__main__":
    expect.set_options(timeout=PATIENCE_MS)
    main()
