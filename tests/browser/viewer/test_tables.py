"""The tabs of a trace, and a live model's tables."""

from playwright.sync_api import expect

from tests.browser.viewer.screen import load_bundle

TABLES = """(tables) => {
    window.tables = bundle.mountTables(document.querySelector("main"), {title: "model", tables});
}"""


def table(columns, rows):
    return {"columns": columns, "rows": rows, "keys": [], "total": len(rows)}


def test_a_table_sorts_filters_and_shares_the_selection(saved):
    rows = saved.root.locator("tbody tr")
    saved.tab("Parameters")
    expect(saved.inspector).to_have_count(0)
    saved.button("numel").click()
    expect(rows.first).to_contain_text("256")
    saved.root.get_by_label("Filter rows").fill("blocks.2 down")
    expect(rows).to_have_count(2)
    rows.first.click()
    expect(saved.inspector).to_contain_text("model.blocks.2.down.weight")
    expect(rows.first).to_have_attribute("aria-selected", "true")
    saved.tab("Graph")
    expect(saved.selected).to_be_visible()
    saved.go("blocks.3.down", "model.blocks.3.down")
    saved.tab("Modules")
    chosen = saved.root.get_by_role("row", selected=True)
    expect(chosen).to_contain_text("model.blocks.3.down")
    chosen.dblclick()
    expect(saved.graph).to_be_visible()


def test_a_long_name_is_cut_at_its_start(page, tmp_path):
    load_bundle(page, tmp_path)
    page.set_viewport_size({"width": 600, "height": 400})
    page.evaluate(TABLES, [["parameters", table(["name", "numel"], [["block." * 40 + "weight", 1]])]])
    cell = page.locator("td").first
    room, text = cell.bounding_box(), cell.locator("span").bounding_box()
    assert text["x"] < room["x"] < text["x"] + text["width"] <= room["x"] + room["width"]


def test_rows_beyond_the_snapshot_come_from_the_kernel(live, step):
    ops = step.ops()
    live.tab("Ops")
    live.root.get_by_role("region", name="Ops").press("End")
    expect(live.root.locator("tbody tr").last).to_contain_text(f"{len(ops) - 1}{ops['op'].iloc[-1]}")
    live.button("flops").click()
    expect(live.root.locator("tbody tr").first.get_by_title(str(ops["flops"].max()), exact=True)).to_be_attached()


def test_the_memory_tab_shows_the_peak_and_leads_to_an_operator(saved, step):
    saved.tab("Memory")
    weights = step.parameters()["nbytes"].sum() / 1024
    expect(saved.root).to_contain_text(f"Parameters up to {weights:.3} KiB")
    chart = saved.root.get_by_role("slider")
    expect(saved.root).to_contain_text("Peak")
    expect(chart).to_contain_text("backward")
    chart.click(position={"x": 67, "y": 100})
    expect(saved.inspector).to_contain_text("aten.embedding")
    for name in ("Parameters", "Optimizer state", "Gradients"):
        saved.root.get_by_role("button", name=name).click()
    expect(saved.root).to_contain_text(f"Peak {step.saved_bytes / 1024:.3g} KiB")


def test_a_table_scrolls_through_a_million_rows_with_few_elements(page, tmp_path):
    load_bundle(page, tmp_path)
    make = "[['big', {columns: ['id'], keys: [], total: 1e6, rows: Array.from({length: 1e6}, (_, id) => [id])}]]"
    page.evaluate(f"({TABLES})({make})")
    page.get_by_role("region", name="Big").evaluate("(list) => list.scrollTo(0, list.scrollHeight)")
    expect(page.get_by_role("cell", name="999999")).to_be_in_viewport(ratio=0.9)
    assert page.get_by_role("row").count() < 30


def test_live_tables_keep_their_tab_and_filter_when_replaced(page, tmp_path):
    def tables(steps):
        history = [[step, name, 2.0**step, None] for step in range(steps) for name in ("weight", "bias")]
        columns = ["step", "name", "grad_norm", "update_ratio"]
        return [["parameters", table(["name"], [["weight"], ["bias"]])], ["history", table(columns, history)]]

    load_bundle(page, tmp_path)
    page.evaluate(TABLES, tables(2))
    page.get_by_role("tab", name="History").click()
    page.get_by_label("Filter rows").fill("bias")
    page.evaluate("(next) => tables.update({tables: next, live: true})", tables(6))
    expect(page.locator("[data-explorer=live] tbody tr")).to_have_text(["bias532–"])  # noqa: RUF001
    assert page.get_by_role("img", name="grad_norm of bias").locator("path").get_attribute("d").count("L") == 5
