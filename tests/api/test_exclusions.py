import os
import subprocess
import sys

import pandas as pd
import pytest
import torch

from explorer.api.exclusions import exclusion_table, exclusions
from explorer.graph.errors import ExplorerError

aten = torch.ops.aten


@pytest.mark.parametrize(
    "op", [aten.addmm.default, aten.addmm, "aten.addmm.default", "aten::addmm", "addmm", "torch.ops.aten.addmm.default"]
)
def test_ways_to_name_an_operator(op):
    found = exclusions(op)
    assert (found.unused_inputs, found.unused_outputs) == (frozenset({0}), frozenset({0}))


def test_only_tensors_are_listed():
    assert exclusions("aten.add.Tensor").unused_inputs == {0, 1}
    assert exclusions("aten.convolution.default").unused_inputs == {2}
    assert exclusions("aten.native_layer_norm.default").unused_outputs == {0}


def test_an_argument_that_becomes_a_needed_result_is_not_unused():
    assert exclusions(aten.relu.default).unused_inputs == {0}
    assert exclusions(aten.relu_.default).unused_inputs == set()


@pytest.mark.parametrize("op", ["aten.linear.default", torch.ops.higher_order.cond, "higher_order.cond"], ids=str)
def test_unknown(op):
    assert exclusions(op) is None


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("aten.nonsense", "no operator named 'aten.nonsense'"),
        ("", "no operator named ''"),
        ("aten.mul.Wrong", "no operator named"),
        (aten.mul, "no default overload. Name one of aten.mul.Tensor"),
        ("add", "Name one of aten.add.Tensor"),
        (torch.mul, "Expected an operator overload"),
        (torch.nn.ReLU(), "got a ReLU"),
    ],
    ids=lambda given: given if isinstance(given, str) else type(given).__name__,
)
def test_bad_arguments(op, message):
    with pytest.raises(ExplorerError, match=message):
        exclusions(op)


def test_the_table_lists_every_operator_with_its_conditions():
    table = exclusion_table().set_index("op")
    assert len(table) > 2000
    assert table.index.is_unique
    assert table.loc["aten.mul.Tensor", "needs"] == (
        "`self` only if `other` needs a gradient; `other` only if `self` needs a gradient"
    )
    assert table.loc["aten.argmax.default"].tolist() == [False, (0,), (0,), "nothing"]
    assert all(cell is pd.NA for cell in table.loc["aten.linear.default"])


def test_it_needs_no_writable_directory_and_no_parser(tmp_path):
    blocked = tmp_path / "a file"
    blocked.write_text("")
    code = (
        "import sys; from explorer.api.exclusions import exclusions;"
        "print(exclusions('aten.relu.default').unused_inputs, {'pandas', 'torchgen.gen'} & set(sys.modules))"
    )
    environment = os.environ | {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert run.stdout == "frozenset({0}) set()\n", run.stderr
