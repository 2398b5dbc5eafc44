"""Each notebook runs in a real kernel, and then one more cell checks what its text claims."""

import textwrap
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from explorer.widget.base import MIME_TYPE

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
# On Linux, ru_maxrss would also count the test process that the kernel was forked from. The limit is 1.5 GB,
# less 0.2 GB for the pages of libraries that a warm kernel inherits and that are not counted until it reads them.
FITS_BINDER = """
import pathlib, re
if (status := pathlib.Path("/proc/self/status")).exists():
    assert int(re.search(r"VmHWM:\\s*(\\d+) kB", status.read_text())[1]) < 1_300_000
"""

CLAIMS = {
    "tour": """
        assert set(cut.findings()["cause"]) == {"detach"}
        assert "Block \N{MULTIPLICATION SIGN}4" in step.summary()
        assert inference.captures().set_index("name").loc["batch", "status"] == "rebound"
        assert all(step.value(index)().shape == shape for index, shape in step.tensors()["shape"].iloc[::7].items())
        truth = []
        model.blocks[1].mlp.register_forward_hook(lambda module, inputs, output: truth.append(output))
        model(text[:, :-1])
        torch.testing.assert_close(hidden, truth[0])
    """,
    "not-learning": """
        assert max(accuracy["at first"], accuracy["model mended"]) < 0.5 and accuracy["data mended"] > 0.9
        kinds = [set(trace.findings()["kind"]) for trace in (first, second, stale, healthy)]
        assert kinds[0] == {"data_scale", "wrong_loss_input", "no_gradient"}
        assert kinds[1:] == [{"large_update"}, {"not_in_optimizer"}, set()]
        assert "Standardise" in second.findings()["message"].iloc[0]
    """,
    "nan": """
        assert late.findings()["kind"].tolist() == ["non_finite_loss"]
        origin, stopped = first.findings().itertuples()
        assert (origin.subject, origin.cause) == ("aten.log.default", "inf") and 100 < origin.step < 400
        assert "diverged" not in stopped.message and logits.max().sigmoid() == 1
        assert final_loss < 12 and all(weight.isfinite().all() for weight in model.parameters())
    """,
    "memory": """
        assert plain.peak_bytes > 48 * MiB and alive["role"][0] == "activation" and "mlp" in alive["name"][0]
        assert list(plans["checkpoint"][1:]) == ["model.blocks.*", "model.blocks.*.mlp"]
        assert list(plans["batch"] >= 96) == [False, True, True]
        assert (plans["flops_added"] / plans["batch"]).idxmax() == 1
        assert 0.99 * plan["peak_bytes"] < lean.peak_bytes <= 48 * MiB and "recompute" in set(lean.ops()["phase"])
        assert leak.findings()[["kind", "subject"]].values.tolist() == [["memory_growth", "losses"]]
    """,
    "slow": """
        lines = slow.lines().set_index("source")
        assert lines["data_seconds"].sum() > 0.6 and lines.loc["if x.max() > 1:", "syncs"] == 1
        assert (lines["syncs"].sum(), fast.lines()["syncs"].sum()) == (1 + 2 * 64, 1)
        assert {"device_wait", "tiny_ops"} <= set(slow.findings()["kind"]) - set(fast.findings()["kind"])
        assert list(broken.graph_breaks()["source"]) == ["if x.max() > 1:"] and whole.graph_breaks().empty
        assert set(whole.ops()["graph"]) == {1}
        torch.testing.assert_close(Net.forward(mended, batch), mended(batch))
    """,
    "shapes-70b": """
        assert weights["numel"].sum() == sum(p.numel() for p in model.parameters()) == 70_553_706_496
        assert all(p.is_meta and p.grad is None for p in model.parameters())
        assert projected.shape == (64, 8192, 2 * HIDDEN)
        assert "layers \N{MULTIPLICATION SIGN}80" in step.summary()
        assert 1 < step.flops / rule_of_thumb < 1.1
        # A checkpointed MLP frees four bfloat16 tensors of its hidden size.
        assert totals.loc["model.layers.*.mlp", "bytes_freed"] == LAYERS * 4 * tokens.numel() * HIDDEN * 2
        assert step.saved_bytes - totals.loc["model.layers.*", "bytes_freed"] < 8 * GiB
    """,
    "live-training": """
        assert stuck_accuracy < 0.2 and healthy_accuracy > 0.9
        assert stuck["grad_norm"].is_monotonic_increasing and stuck["update_ratio"].iloc[0] < 1e-6
        assert healthy["update_ratio"].between(3e-4, 1e-2).all()
        last = watch.history().groupby("name", sort=False)["grad_norm"].last()
        assert all(abs(last[name] / p.grad.norm().item() - 1) < 1e-4 for name, p in net.named_parameters())
        sizes = model.memory()[["parameter_bytes", "grad_bytes", "optimizer_bytes"]]
        assert sizes.values.tolist() == [[sum(p.nbytes for p in net.parameters())] * 3]
    """,
    "port": """
        assert first.first_divergence.label == "gpt2.h.0.c_proj" and "gelu" in second.first_divergence.label
        assert third.first_divergence is None
        torch.testing.assert_close(mended(ids), gpt2(ids), atol=1e-4, rtol=1e-4)
    """,
    "files": """
        assert accuracy > 0.85 and torch.equal(answers, net(images[unseen]).argmax(1))
        assert list(exported.parameters()["name"]) == list(net.state_dict())
        assert isinstance(exported.tensors().set_index("name").loc["images", "shape"][0], str)
        has_softmax = [trace.ops()["op"].str.contains("softmax").any() for trace in (exported, scripted)]
        assert has_softmax == [False, True] and run.flops > 0
        assert "trust=True" in refusal
        assert explorer.load(folder / "digits.explorer.json").ops().equals(exported.ops())
    """,
}
VIEWERS = {
    "tour": ["trace", "trace", "trace", "comparison", "model", "trace"],
    "not-learning": ["trace"] * 3,
    "nan": ["trace"] * 2,
    "memory": ["trace"] * 3,
    "slow": ["trace"] * 4,
    "shapes-70b": ["trace"],
    "live-training": ["model"] * 2,
    "port": ["comparison"],
    "files": ["trace"] * 3,
}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_its_claims_hold(path, tmp_path, monkeypatch, warm_kernels):
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear the outputs before committing."
    notebook.cells.append(nbformat.v4.new_code_cell(FITS_BINDER + textwrap.dedent(CLAIMS[path.stem])))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    if path.stem != "tour":  # the tour gets the kernel that a user gets, with nothing imported yet
        monkeypatch.setenv("JUPYTER_PATH", str(warm_kernels))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    views = [output.data[MIME_TYPE] for output in outputs if MIME_TYPE in output.get("data", ())]
    assert [view["header"]["kind"] for view in views] == VIEWERS[path.stem]
    warned = [output.text for output in outputs if output.get("name") == "stderr"]
    assert [text for text in warned if not text.startswith("\rplan_memory:")] == []
    meant_to_raise = sum("raises-exception" in cell.metadata.get("tags", ()) for cell in notebook.cells)
    assert [output.ename for output in outputs if output.output_type == "error"] == ["RuntimeError"] * meant_to_raise
