"""The viewer's speed in Chromium, beside torchvista's page for the same model where torchvista is installed.

    python -m benchmarks.viewer

Times are taken in the page, up to the frame after the change, and are medians of alternating rounds.
"""

import contextlib
import importlib.util
import io
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from playwright.sync_api import Browser, Page, sync_playwright
from torch import nn

import explorer
from tests.browser import chromium
from tests.browser.viewer.programs import Block
from tests.browser.viewer.screen import load_bundle, serve
from tests.cases.models import gpt2

ROUNDS = 5
SIZES = (1000, 100_000)
PROBE = """
window.blocked = 0;
new PerformanceObserver((list) => list.getEntries().forEach(({duration}) => { blocked = Math.max(blocked, duration); }))
    .observe({type: "longtask"});
window.when = (test) => new Promise((resolve, reject) => {
    setTimeout(reject, 120000, new Error(`${test} never came true`));
    const look = () => test() ? setTimeout(() => resolve(performance.now())) : requestAnimationFrame(look);
    requestAnimationFrame(look);
});
window.firstView = when(() => document.querySelector("svg text"));
"""
OPEN = """async (key) => {
    const [box, start] = [document.querySelector(`[data-node="${key}"]`), performance.now()];
    box.querySelector("[data-action=toggle]").dispatchEvent(new MouseEvent("click", {bubbles: true}));
    return await when(() => box.dataset.open === "true") - start;
}"""
SEARCH = """async (query) => {
    const [field, start] = [document.querySelector("[role=searchbox]"), performance.now()];
    field.value = query;
    field.dispatchEvent(new Event("input", {bubbles: true}));
    const note = () => document.querySelector(".tx-side [role=status]")?.textContent ?? "…";
    const took = await when(() => !note().endsWith("…")) - start;
    if (!document.querySelector("[role=treeitem]")) throw new Error(`${query}: ${note()}`);
    field.value = "";
    field.dispatchEvent(new Event("input", {bubbles: true}));
    await when(() => !document.querySelector("[role=treeitem]"));
    return took;
}"""

Times = dict[str, list[float]]


@contextlib.contextmanager
def fresh_page(browser: Browser) -> Iterator[Page]:
    with browser.new_page(viewport={"width": 1300, "height": 800}) as page:
        page.set_default_timeout(300_000)
        page.add_init_script(PROBE)
        yield page


def gpt2_pages(folder: Path) -> dict[str, Path]:
    """Ours holds a whole AdamW step of 12 blocks. torchvista records the forward pass only."""
    model, inputs = gpt2(layers=12)
    optimizer = torch.optim.AdamW(model.parameters())
    with explorer.trace() as step:
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
    pages = {"explorer": folder / "explorer.html"}
    step.save(pages["explorer"])
    if importlib.util.find_spec("torchvista"):
        import torchvista

        pages["torchvista"] = folder / "torchvista.html"
        with contextlib.redirect_stdout(io.StringIO()):
            torchvista.trace_model(model.eval(), inputs["input_ids"], export_path=str(pages["torchvista"]))
    return pages


def time_files(browser: Browser, pages: dict[str, Path], times: Times) -> None:
    for name, path in pages.items():
        with fresh_page(browser) as page:
            page.goto(path.as_uri())
            times.setdefault(f"GPT-2 file, {name}: first view", []).append(page.evaluate("firstView"))
            if name == "explorer":
                keys = ("model.transformer.h.0.attn", "model.transformer.h.0.mlp", "loss.backward()")
                opening = max(page.evaluate(OPEN, key) for key in keys)
                times.setdefault("GPT-2 file: slowest of three boxes to open", []).append(opening)
            times.setdefault(f"GPT-2 file, {name}: longest block", []).append(page.evaluate("blocked"))


def long_trace(ops: int) -> explorer.Trace:
    """A forward pass of at least that many operators."""
    block, batch = Block(), torch.ones(2, 3, 8)
    with explorer.trace() as one:
        block(batch)
    model = nn.Sequential(*(Block() for _ in range(ops // len(one._graph.ops) + 1)))
    with explorer.trace() as trace:
        model(batch)
    return trace


def time_long(page: Page, name: str, start: float, times: Times) -> None:
    times.setdefault(f"{name}: first view", []).append(page.evaluate("firstView") - start)
    # The first search waits until the file's search table has been read, or the kernel has built its index.
    times.setdefault(f"{name}: first search", []).append(page.evaluate(SEARCH, "norm"))
    search = max(page.evaluate(SEARCH, query) for query in ("gelu", "[2, 3, 32]", r"/^model\.7\d+\.up$/"))
    times.setdefault(f"{name}: slowest of three later searches", []).append(search)
    times.setdefault(f"{name}: longest block", []).append(page.evaluate("blocked"))


def time_widget_and_file(browser: Browser, ops: int, trace: explorer.Trace, folder: Path, times: Times) -> None:
    """The widget's snapshot is the one that a notebook gets, and this process is its kernel."""
    packed = trace.show()._content()
    with fresh_page(browser) as page, serve(page, trace.show()):
        load_bundle(page, folder, packed)
        time_long(page, f"widget, {ops:,} ops", page.evaluate("mountedAt"), times)
    with fresh_page(browser) as page:
        page.goto((folder / f"{ops}.html").as_uri())
        time_long(page, f"file, {ops:,} ops", 0, times)


def report(times: Times) -> None:
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, values in times.items():
        print(f"{name:56}{medians[name]:7.0f} ms   ({min(values):.0f} to {max(values):.0f})")
    pairs = [(f"{kind}, {SIZES[1]:,} ops", f"{kind}, {SIZES[0]:,} ops") for kind in ("widget", "file")]
    for ours, other in [*pairs, ("GPT-2 file, explorer", "GPT-2 file, torchvista")]:
        if base := medians.get(f"{other}: first view"):
            print(f"first view of {ours} against {other}: {medians[f'{ours}: first view'] / base:.2f} x")


def main() -> None:
    times: Times = {}
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = Path(scratch)
        pages, traces = gpt2_pages(folder), {ops: long_trace(ops) for ops in SIZES}
        for ops, trace in traces.items():
            trace.save(folder / f"{ops}.html")
        browser = playwright.chromium.launch(executable_path=chromium.find(playwright), args=["--disable-gpu"])
        for _ in range(ROUNDS):
            time_files(browser, pages, times)
            for ops, trace in traces.items():
                time_widget_and_file(browser, ops, trace, folder, times)
    report(times)


if __name__ == "__main__":
    main()
