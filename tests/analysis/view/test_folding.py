import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explorer.analysis.view.box import Box
from explorer.analysis.view.folding import MAX_CHILDREN, fold_repeats, split_into_ranges


def leaves(symbols):
    return [Box("op", str(symbol), op=at, structure=hash((symbol,)), size=1) for at, symbol in enumerate(symbols)]


def walk(boxes):
    for box in boxes:
        yield box
        yield from walk(box.children)


def spelled(box):
    return [inner.label for inner in walk([box]) if not inner.children]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.text("abc", min_size=1, max_size=5), st.integers(1, 6)), max_size=5))
def test_folding_keeps_every_box_in_order_and_joins_only_equal_members(stretches):
    symbols = "".join(text * times for text, times in stretches)
    boxes = list(walk(fold_repeats(leaves(symbols), ())))
    assert [box.op for box in boxes if not box.children] == list(range(len(symbols)))
    for repeat in (box for box in boxes if box.kind == "repeat"):
        assert all(spelled(member) == spelled(repeat.children[0]) for member in repeat.children)


@pytest.mark.parametrize("period", [1, 2, 3, 5, 8, 13, 31, 64, 257])
def test_a_run_of_any_period_becomes_one_box(period):
    body = list(range(period))
    folded = fold_repeats(leaves(["first", *body * 5, "last"]), ())
    assert [box.kind for box in folded] == ["op", "repeat", "op"]
    assert len(folded[1].children) == 5


@pytest.mark.parametrize("seed", range(20))
def test_a_period_is_found_though_no_item_in_it_is_unique(seed):
    body = random.Random(seed).choices("abcdef", k=40)
    folded = fold_repeats(leaves(body * 6), ())
    assert max(box.size for box in folded) >= 40 * 5


def test_inner_loops_fold_inside_outer_ones():
    (outer,) = fold_repeats(leaves(("x" + "ab" * 30 + "y") * 7), ())
    assert len(outer.children) == 7
    assert [len(box.children) for box in outer.children[0].children] == [0, 30, 0]


def test_two_small_things_in_a_row_stay_as_they_are():
    assert [box.kind for box in fold_repeats(leaves("aabab"), ())] == ["op"] * 5


@pytest.mark.parametrize("symbols", [range(25_000), [0] * 25_000], ids=["distinct", "equal"])
def test_no_level_is_oversized(symbols):
    top = split_into_ranges(fold_repeats(leaves(symbols), ()))
    assert max(len(top), *(len(box.children) for box in walk(top))) <= MAX_CHILDREN
    assert sum(box.size for box in top) == 25_000
