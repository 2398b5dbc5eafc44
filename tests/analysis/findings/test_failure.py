import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import explorer
from explorer.analysis.findings import findings


def explained(run):
    """The finding, and its message with each place replaced by the text of that line."""
    with pytest.raises(Exception), explorer.trace() as trace:  # noqa: B017
        run()
    (item,) = [item for item in findings(trace._graph) if item.kind == "error"]
    assert findings(trace._graph)[0] == item
    lines = {str(site): site.text for site in trace._graph.sites}
    return item, re.sub(r"\(([^()]*, line \d+)\)", lambda place: f"<{lines[place[1]]}>", item.message)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.flatten, self.head = nn.Flatten(), nn.Linear(512, 10)

    def forward(self, x):
        x = self.flatten(x)
        return self.head(x)


def test_a_layer_of_the_wrong_width():
    model, images = Classifier(), torch.randn(2, 8, 15, 15)
    item, message = explained(lambda: model(images))
    assert (item.cause, item.module, item.subject) == ("shape", "model.head", "aten.addmm.default")
    assert message.startswith(
        "`model.head` expects 512 features and got 1800 from `model.flatten` <x = self.flatten(x)>."
    )
    assert "`mat2` is float32[512, 10] from `model.head.weight`" in message


def test_dtypes_that_differ():
    model, batch = nn.Linear(4, 4), torch.randn(2, 4, dtype=torch.float64)
    item, message = explained(lambda: model(batch))
    assert item.cause == "dtype"
    assert "`mat1` is float64[2, 4] from `batch`; `mat2` is float32[4, 4] from `model.weight`" in message


def test_devices_that_differ():
    def run():
        here = torch.ones(4)
        there = torch.ones(4, device="meta")
        return here + there

    item, message = explained(run)
    assert item.cause == "device"
    assert "`self` is float32[4] on cpu from `torch.ones` <here = torch.ones(4)>" in message
    assert "`other` is float32[4] on meta from `torch.ones` <there = " in message


@pytest.mark.parametrize(
    "run",
    [
        lambda x, y: nn.LayerNorm(5)(x),
        lambda x, y: F.cross_entropy(x, y),
        lambda x, y: F.binary_cross_entropy_with_logits(x, y),
    ],
)
def test_a_check_that_fails_before_any_operator(run):
    batch, target = torch.randn(2, 4), torch.zeros(3, dtype=torch.long)
    item, message = explained(lambda: run(batch, target))
    assert item.cause == "shape"
    assert "float32[2, 4] from" in message


def test_a_saved_tensor_that_is_overwritten():
    def run():
        x = torch.randn(4, requires_grad=True)
        unrelated = x.tanh()
        h = x.sigmoid()
        loss = h.sum()
        h[:2] += 1
        unrelated.mul_(2)
        loss.backward()

    item, message = explained(run)
    assert item.cause == "inplace"
    assert message.startswith("`sigmoid` <h = x.sigmoid()> saved float32[4] for backward, and `add_` <h[:2] += 1> over")


def test_a_tensor_that_was_saved_before_the_trace():
    gate = torch.randn(4, requires_grad=True).sigmoid()
    item, message = explained(lambda: gate.mul_(2).sum().backward())
    assert item.cause == "inplace"
    assert message.startswith("`gate` was saved for backward before this trace, and `mul_` <")


def test_an_optimizer_that_steps_too_soon():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1)), torch.randn(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def run():
        loss = model(x).sum()
        loss.backward(retain_graph=True)
        optimizer.step()
        loss.backward()

    _, message = explained(run)
    assert message.startswith("`addmm` in `model.1` <loss = model(x).sum()> saved")
    assert "<optimizer.step()> overwrote it. Call `backward()` before" in message


def test_any_other_exception():
    def run():
        torch.ones(2)
        raise KeyError("size")

    item, message = explained(run)
    assert (item.cause, item.subject) == (None, "KeyError")
    assert message.endswith("""<raise KeyError("size")> raised KeyError: 'size'.""")


class Unfinished(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        raise NotImplementedError("later")


class Strict(nn.Module):
    def forward(self, x):
        assert x is None, "only None"


def test_an_assert_is_not_blamed_on_its_comparison(tmp_path):
    (path := tmp_path / "checks.py").write_text("def validate(x):\n    assert x.dim() == 2\n")  # pytest leaves it alone
    validate = runpy.run_path(str(path))["validate"]
    _, message = explained(lambda: validate(torch.ones(2)))
    assert message.startswith("`validate` ")


def test_a_raise_is_told_as_the_function_around_it():
    model, x = Strict(), torch.ones(2, requires_grad=True)
    _, message = explained(lambda: Unfinished.apply(x).sum().backward())
    assert re.match(r"`Unfinished\.backward` <raise NotImplementedError.*> raised NotImplementedError", message)
    _, message = explained(lambda: model(x))
    assert message.startswith("`model` <assert x is None")


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda x, index: x[index], "index"),
        (lambda x, index: x[7], "index"),
        (lambda x, index: x.gather(1, index[None]), "index"),
        (lambda x, index: x.index_select(0, index), "index"),
        (lambda x, index: x.clone().scatter_(1, index[None], 1.0), "index"),
        (lambda x, index: F.embedding(index, x), "index"),
        (lambda x, index: F.cross_entropy(x, index), "index"),
        (lambda x, index: F.one_hot(index, 3), "index"),
        (lambda x, index: x[torch.ones(3, dtype=torch.bool)], "shape"),
        (lambda x, index: x.sum(5), "shape"),
        (lambda x, index: x.item(), "shape"),
        (lambda x, index: F.binary_cross_entropy(x * 2, x), None),
        (lambda x, index: torch.normal(x, -x), None),
    ],
)
def test_a_bad_value_is_no_mismatch_of_shapes(run, cause):
    x, index = torch.ones(2, 4), torch.tensor([0, 9])
    item, message = explained(lambda: run(x, index))
    assert item.cause == cause
    assert cause == "shape" or "shapes agree" not in message


def test_a_product_after_a_modules_own_layer_is_not_blamed_on_its_input():
    class Projected(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.projection = nn.Linear(8, 4), nn.Parameter(torch.ones(5, 3))

        def forward(self, x):
            return self.body(x) @ self.projection

    model = Projected()
    with pytest.raises(RuntimeError), explorer.trace() as trace:
        model(torch.ones(2, 8))
    message = findings(trace._graph)[0].message
    assert "expects" not in message and "`model.projection`" in message
