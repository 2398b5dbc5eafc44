"""A view whose snapshot is small, with a kernel that answers, is busy, or dies."""

import pytest
import torch
from playwright.sync_api import expect

import explorer
from tests.browser.viewer.programs import Net


def test_deeper_boxes_and_hits_come_from_the_kernel(live):
    expect(live.root).to_have_attribute("data-explorer", "live")
    assert live.asked == []
    live.press("model.blocks.0.up", "toggle")
    expect(live.box("model.blocks.0.up")).to_have_attribute("data-open", "true")
    live.go("blocks.3.down linear", "model.blocks.3.down")
    expect(live.section("Parameters")).to_contain_text("model.blocks.3.down.bias")
    live.button("Upstream").click()
    expect(live.box("model.head")).to_have_css("opacity", "0.25")
    assert {request["type"] for request in live.asked} == {"level", "search", "details", "related"}


def test_a_busy_kernel_does_not_stop_navigation(live):
    live.page.evaluate("kernel.busy = true")
    live.press("model.blocks.0.up", "toggle")
    expect(live.box("model.blocks.0.up")).to_contain_text("Waiting for the kernel")
    live.go("blocks.0.down", "model.blocks.0.down")
    expect(live.inspector).to_contain_text("264 parameters")
    live.page.evaluate("kernel.free()")
    expect(live.section("Outputs")).to_contain_text("float32[3, 5, 8]")
    expect(live.box("model.blocks.0.up")).to_have_attribute("data-open", "true")


def test_a_dead_kernel_is_said_to_be_needed(live):
    live.box("model.blocks.0.down").click()
    expect(live.section("Outputs")).to_be_visible()
    live.page.evaluate("kernel.busy = true")
    live.press("model.blocks.0.up", "toggle")
    live.page.evaluate("viewer.setKernel(null)")
    expect(live.root).to_have_attribute("data-explorer", "saved")
    expect(live.root.get_by_role("status")).to_contain_text("Opening this box needs the kernel")
    live.section("Outputs").get_by_role("button", name="Values").click()
    expect(live.section("Outputs")).to_contain_text("Loading a value needs the kernel")
    live.tab("Ops")
    expect(live.root.get_by_role("status")).to_contain_text("The first 10 rows. The other")


def test_a_value_is_loaded_on_request_and_its_slice_can_be_picked(live, step):
    live.box("model.blocks.0.up").click()
    outputs, tensor = live.section("Outputs"), step.value("model.blocks.0.up")()
    assert "value" not in [request["type"] for request in live.asked]
    outputs.get_by_role("button", name="Values").click()
    expect(outputs).to_contain_text("kept")
    expect(outputs).to_contain_text(f"max {tensor.max():.4}")
    expect(outputs.get_by_role("img", name="Histogram")).to_be_visible()
    outputs.get_by_label("Dimension 0").fill("2")
    outputs.get_by_label("Dimension 0").press("Enter")
    outputs.get_by_role("img", name="Heat map").hover(position={"x": 2, "y": 2})
    expect(outputs).to_contain_text(f"[2, 0, 0] {tensor[2, 0, 0].detach().numpy()!s}")


def test_a_value_is_recomputed_or_its_error_is_shown_and_stale_captures_are_marked(connect):
    model, batch = Net(), torch.randint(11, (3, 5))
    with explorer.trace(captures={"batch": lambda: batch}) as step:
        model(batch)
    screen = connect(step)
    screen.go("blocks.0.norm", "model.blocks.0.norm")
    screen.section("Outputs").get_by_role("button", name="Values").click()
    expect(screen.section("Outputs")).to_contain_text("recomputed")

    batch.zero_()
    step.show()._catch_up()
    screen.page.evaluate("(stale) => viewer.setStatuses(stale)", step.show()._stale)
    screen.box("model.blocks.0.up").click()
    screen.section("Outputs").get_by_role("button", name="Values").click()
    expect(screen.section("Outputs").get_by_role("alert")).to_contain_text("batch")
    screen.button("1 stale").click()
    expect(screen.section("Changed since the trace").get_by_role("listitem")).to_have_text(["batch mutated"])
    screen.tab("Captures")
    expect(screen.root.get_by_role("row").filter(has_text="batch")).to_contain_text("mutated")


def test_the_host_sets_the_selection_and_colours_and_hears_of_clicks(live, step):
    live.page.evaluate("viewer.select('model.blocks.2.up')")
    live.expect_selected("model.blocks.2.up")
    live.box("model.blocks.2.norm").click()
    assert live.page.evaluate("state.selection") == "model.blocks.2.norm"
    live.page.evaluate("viewer.setOverlay({title: 'drift', values: {'model.blocks.2.up': -0.5, 'model.head': 4}})")
    expect(live.root.get_by_label("Legend")).to_have_text("drift-0.54")
    expect(live.box("model.blocks.2.up")).to_contain_text("-0.5")


def test_an_earlier_state_is_restored_and_its_unknown_keys_are_ignored(connect, step):
    screen = connect(step, {"open": ["loss.backward()", "model@backward", "no such box"]})
    expect(screen.box("model.head@backward")).to_be_attached()
    expect(screen.box("model")).to_have_attribute("data-open", "false")
    assert [request["key"] for request in screen.asked] == ["loss.backward()", "model@backward"]


def test_the_wheel_scrolls_the_page_until_the_viewer_has_the_focus(live):
    page, key = live.page, "model.blocks.0.up"
    before = live.place(key)
    live.box(key).hover()
    page.mouse.wheel(0, 40)
    page.wait_for_function("scrollY === 40")
    assert live.place(key)["y"] == pytest.approx(before["y"] - 40)
    live.box(key).click()
    page.mouse.wheel(0, 30)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.wait_for_function("!document.querySelector('.tx-picture > g').style.transform.includes('scale(1)')")
    page.keyboard.up("Control")
    assert page.evaluate("scrollY") == 40
    assert live.place(key)["width"] > 1.1 * before["width"]


def test_a_long_layout_shows_progress_and_can_be_cancelled(live):
    live.go("optimizer.step", "optimizer.step()")
    live.page.evaluate("() => { window.send = Worker.prototype.postMessage; Worker.prototype.postMessage = () => {}; }")
    live.page.evaluate("viewer.select('model.blocks.1.up@backward')")
    expect(live.root.get_by_role("progressbar")).to_be_visible()
    live.button("Cancel").click()
    expect(live.graph).to_have_attribute("aria-busy", "false")
    expect(live.box("loss.backward()")).to_have_attribute("data-open", "false")
    live.page.evaluate("() => { Worker.prototype.postMessage = send; }")
    live.press("loss.backward()", "toggle")
    expect(live.box("loss.backward()")).to_have_attribute("data-open", "true")


def test_closing_a_view_ends_its_worker(live):
    (worker,) = live.page.workers
    with worker.expect_event("close"):
        live.page.evaluate("lifetime.abort()")
    expect(live.page.locator("main > *")).to_have_count(0)


def test_one_button_finds_the_first_nan_after_a_whole_step(connect):
    model, batch = Net(), torch.randint(11, (3, 5))
    optimizer = torch.optim.AdamW(model.parameters())
    model.blocks[2].up.register_forward_hook(lambda module, inputs, output: output.log())
    with explorer.trace() as step:
        model(batch).square().mean().backward()
        optimizer.step()
    screen = connect(step)
    screen.button("Check…").click()
    screen.button("Find the first NaN or inf").click()
    findings = screen.root.get_by_role("region", name="Findings")
    expect(findings).to_contain_text("log in model.blocks.2.up")
    expect(findings).not_to_contain_text("No mistake found")
    expect(screen.inspector).to_contain_text("output.log")
    screen.section("Inputs").get_by_role("button", name="Values").click()
    expect(screen.section("Inputs")).to_contain_text("min -")


def test_the_plots_show_each_steps_loss_and_gradient_norm_up_to_the_nan(connect):
    weight = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=500.5)
    with explorer.trace(until="nan") as step:
        for _ in range(20):  # each step multiplies the weight by -1,000
            optimizer.zero_grad()
            weight.square().backward()
            optimizer.step()
    screen = connect(step)
    expect(screen.inspector).to_contain_text("weight.square")
    for title, at_second in (("Loss", 1e6), ("Gradient norm", 2e3)):
        plot = screen.root.get_by_role("slider", name=f"{title} by step")
        expect(plot).to_contain_text("not finite at 8")
        points = [float(number) for number in plot.locator("polyline").get_attribute("points").split()]
        assert points[1::2] == pytest.approx([54, 45, 36, 27, 18, 9, 0], abs=0.2)  # a straight line on a log scale
        plot.press("PageUp")
        plot.press("ArrowRight")
        expect(plot).to_have_attribute("aria-valuenow", "2")
        assert float(plot.get_attribute("aria-valuetext").split()[0].replace(",", "")) == at_second
