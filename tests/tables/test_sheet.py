import math

import msgspec
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import explorer
from explorer.analysis.view import View
from explorer.graph.errors import ExplorerError
from explorer.graph.messages import TableRequest
from explorer.tables.frame import Column, frame
from explorer.tables.memory import plot
from explorer.tables.sheet import LongTable, Sheet
from explorer.tables.tabs import tabs
from tests.analysis.view import samples

ROWS = [("h.10.Attn", (2, None), 3.0), ("h.2.attn", (2, 8), None), ("h.2.mlp", None, -1.5)]
SHEET = Sheet(frame({"name": "string", "shape": "object", "norm": "Float64"}, ROWS, index="id"))


def ids(**query):
    return [row[0] for row in SHEET.page(TableRequest("", **query)).rows]


def test_cells_are_plain_and_the_index_comes_first():
    table = SHEET.head()
    assert table.columns == ("id", "name", "shape", "norm")
    assert table.rows == ((0, "h.10.Attn", "[2, ?]", 3.0), (1, "h.2.attn", "[2, 8]", None), (2, "h.2.mlp", None, -1.5))


def test_a_nan_stays_distinct_from_the_unknown():
    table = Sheet(pd.DataFrame({"norm": [math.nan, math.inf]})).head()
    assert msgspec.json.encode(table.rows) == b'[["nan"],["inf"]]'


def test_names_sort_naturally_and_every_word_of_a_filter_must_occur():
    assert ids(sort="name") == [1, 2, 0]
    assert ids(filter="ATTN") == [0, 1]
    assert ids(filter="attn h.2") == [1]
    assert ids(filter="none") == ids(filter=".*") == []


def test_names_that_differ_only_in_case_keep_their_order():
    sheet = Sheet(frame({"name": "string"}, [("a",), ("A",), ("a",)], index="id"))
    for descending in (False, True):
        assert [row[0] for row in sheet.page(TableRequest("", sort="name", descending=descending)).rows] == [0, 1, 2]


def test_an_unknown_column_is_named():
    with pytest.raises(ExplorerError, match="no column `size`"):
        ids(sort="size")


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.none() | st.integers(-3, 3), max_size=20), st.booleans(), st.integers(0, 22), st.integers(0, 9))
def test_pages_match_pandas(numbers, descending, start, count):
    table = frame({"n": "Int64"}, [(number,) for number in numbers], index="id")
    page = Sheet(table).page(TableRequest("", start, count, "n", descending))
    expected = table.sort_values("n", ascending=not descending, kind="stable").index[start : start + count]
    assert ([row[0] for row in page.rows], page.total) == (list(expected), len(numbers))


def test_rows_lead_to_their_boxes():
    model, batch = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.ReLU()), torch.ones(3, 4)
    with explorer.trace() as step:
        model(batch).sum().backward()
    view = View(step._graph)

    def modules(table, column):
        keys = Sheet(table, view).head().keys
        return dict(zip(table[column], (view.details(key).module for key in keys), strict=True))

    assert modules(step.ops(), "op")["aten.relu.default"] == "model.1"
    assert modules(step.exclusions(), "op")["aten.relu.default"] == "model.1"
    assert modules(step.modules(), "module")["model.1"] == "model.1"
    assert modules(step.parameters(), "name")["model.0.bias"] == "model.0"
    assert modules(step.captures(), "name")["model.0.weight"] == "model.0"
    assert modules(plot(step._graph).head(1), "op") == {0: "model.0"}


def test_a_long_table_makes_only_the_rows_that_are_needed():
    asked = []

    def head(count):
        asked.append(count)
        return {"n": Column("Int64", range(count))}

    sheet = Sheet(LongTable(500, head))
    assert (sheet.head(3).rows, sheet.head(2).total, asked) == (((0,), (1,), (2,)), 500, [3])
    assert sheet.page(TableRequest("", count=1, sort="n", descending=True)).rows == ((499,),)


@pytest.mark.parametrize("count", [0, 7, None])
def test_the_viewers_tables_are_the_first_rows_of_the_frames(count):
    trace = samples.step(samples.Stack(), time=True)
    for name, table in tabs(trace._graph).items():
        if isinstance(source := table(), LongTable):
            shown, whole = Sheet(source).head(count), Sheet(getattr(trace, name)()).head(count)
            assert shown.total == whole.total > 7
            assert [dict(zip(shown.columns, row, strict=True)) for row in shown.rows] == [
                dict(zip(whole.columns, row, strict=True)) for row in whole.rows
            ]
