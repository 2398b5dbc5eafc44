import pytest
import torch
from torch import nn

import explorer
from explorer.analysis.view import View
from explorer.analysis.view.wording import TIMES
from explorer.render.text import summary
from tests.analysis.view.samples import Block, Stack, forward, labels, real_step, stack_step, step
from tests.cases.models import llama
from tests.cases.programs import CASES


class Of(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(self, x)


def view_of(model, batch=None, **options):
    return View(forward(model, torch.randn(5, 8) if batch is None else batch, **options)._graph)


def kinds(view):
    return [box.kind for box in view.tree.boxes]


def test_the_top_level_mirrors_the_cell():
    view = stack_step()
    assert labels(view) == ["batch", "target", "model", "F.cross_entropy", "loss.backward()", "optimizer.step()"]
    edges = {(edge.source, edge.target): edge.label for edge in view.level("").edges}
    assert edges.pop(("model", "loss.backward()")).endswith(" saved")
    assert edges == {
        ("batch", "model"): "[5, 8]",
        ("model", "F.cross_entropy"): "[5, 3]",
        ("target", "F.cross_entropy"): "[5]",
        ("F.cross_entropy", "loss.backward()"): "loss []",
        ("loss.backward()", "optimizer.step()"): f"{len(list(Stack().parameters()))} gradients",
    }


def test_the_first_view_opens_the_model_and_one_block():
    view = stack_step()
    assert labels(view, "model") == [f"h {TIMES}4", "head"]
    assert view.overview().open == ("model", view.locate("model.h"), "model.h.0")
    assert labels(view, "model.h.3") == ["norm", "up", "F.gelu", "down", "+"]


@pytest.mark.parametrize(
    ("name", "sizes", "block"),
    [
        ("gpt2", (), "model.transformer.h.0"),
        ("bert", (), "model.bert.encoder.layer.0"),
        ("llama", (), "model.model.layers.0"),
        ("resnet", (), "model.resnet.encoder.stages.1.layers.1"),
    ],
)
def test_real_models_open_on_a_block_and_stay_small(name, sizes, block):
    view = real_step(name, *sizes)
    opened = view.overview().open
    assert block in opened
    assert sum(view.node(key).children for key in ("", *opened) if view.node(key).kind != "repeat") <= 35


def test_keys_survive_another_batch_size_and_another_layer():
    before = set(stack_step().tree.by_key)
    assert set(View(step(Stack(), rows=7)._graph).tree.by_key) == before
    assert {key for key in before if "@repeat" not in key} < set(View(step(Stack(5))._graph).tree.by_key)


def test_equal_layers_with_different_names_or_widths_do_not_fold():
    layers = {name: nn.Linear(8, 8) for name in ("q_proj", "k_proj", "v_proj", "o_proj")}
    assert "repeat" not in kinds(view_of(Of(lambda m, x: m.o_proj(m.v_proj(m.k_proj(m.q_proj(x)))), **layers)))
    assert "repeat" not in kinds(view_of(nn.Sequential(*(nn.Linear(8 + at, 9 + at) for at in range(5)))))


def test_alternating_layers_fold_as_pairs():
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.ReLU())), nn.Linear(8, 2))
    view = view_of(model)
    assert labels(view, "model") == [f"Linear, ReLU {TIMES}3", "6"]
    assert labels(view, view.level("model").nodes[0].key) == ["0 to 1", "2 to 3", "4 to 5"]


def test_an_unrolled_loop_is_one_box():
    model, (batch,), _ = CASES["long_unrolled_loop"]()
    view = view_of(model, batch)
    assert labels(view, "model") == [f"loop {TIMES}300"]
    assert labels(view, view.level("model").nodes[0].key) == ["1 to 100", "101 to 200", "201 to 300"]
    assert view.node("model.cell#300").ops == view.node("model.cell").ops


def test_a_module_that_is_called_again_keeps_the_number_in_its_name():
    view = view_of(Of(lambda m, x: m.fc1(m.fc1(m.fc1(m.fc1(x)))), fc1=nn.Linear(8, 8)))
    assert [box.label for box in view.tree.boxes if box.kind == "repeat"] == [f"fc1 {TIMES}4"]


def test_iterations_are_numbered_from_a_first_one_that_did_not_fold():
    model, batch = nn.Linear(8, 3), torch.ones(5, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    for expected in ([2, 3, 4, 5], [1, 2, 3, 4, 5]):  # only the very first step makes the optimizer's state
        with explorer.trace() as trace:
            for _ in range(5):
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        view = View(trace._graph)
        (repeat,) = (node for node in view.level("").nodes if node.kind == "repeat")
        assert labels(view, repeat.key) == [f"iteration {number}" for number in expected]


def test_training_iterations_fold_from_the_top_of_the_loop():
    model, batches = Block(), [torch.randn(5, 8) for _ in range(12)]
    optimizer = torch.optim.AdamW(model.parameters())
    with explorer.trace() as trace:
        for batch in batches:
            optimizer.zero_grad()
            loss = model(batch).sum()
            loss.backward()
            optimizer.step()
    view = View(trace._graph)
    body = ["model", ".sum", "loss.backward()", "optimizer.step()"]
    # The first step also makes the optimizer's state.
    assert labels(view) == ["12 inputs", *body, f"training step {TIMES}11"]
    assert labels(view, view.level(view.level("").nodes[-1].key).nodes[4].key) == body
    assert view.result(view.level("").nodes[-1].key) is None


def test_epochs_over_a_loader_open_on_the_model():
    model, loader = Block(), torch.utils.data.DataLoader(torch.randn(100, 8), batch_size=20, collate_fn=torch.stack)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with explorer.trace() as trace:
        for _ in range(3):
            torch.randn(1)
            for batch in loader:
                optimizer.zero_grad()
                model(batch).sum().backward()
                optimizer.step()
    view = View(trace._graph)
    assert labels(view)[-1] == f"loop {TIMES}3"
    assert view.node(view.overview().open[-1]).label == "model"


def test_generation_opens_on_one_pass_that_begins_with_the_model_and_shows_its_cache():
    model, inputs = llama(3)
    prompt, config = inputs["input_ids"], model.config
    with explorer.trace() as trace:
        model.eval().generate(prompt, max_new_tokens=6, min_new_tokens=6, do_sample=False)
    view = View(trace._graph)
    assert view.node(view.overview().focus).label == f"loop {TIMES}5"
    first = view.level(view.overview().open[-1])
    names = [node.label for node in first.nodes]
    assert names.index("model") < names.index("torch.argmax") and not any(name.startswith("self.") for name in names)
    (prepare,) = (node for node in first.nodes if node.label == "prepare_inputs_for_generation")
    assert "prepare_inputs_for_generation(" in view.details(prepare.key).sites[0].text  # not its decorator's line
    cached = [len(prompt), config.num_key_value_heads, prompt.shape[1], config.head_dim]
    assert f"{2 * config.num_hidden_layers} {TIMES} {cached}" in [edge.tag for edge in first.edges]
    assert "torch.cat in model.layers.1.self_attn" in [tensor.name for tensor in view.details("model#2").inputs]


def test_the_first_view_opens_the_part_that_does_the_work_though_another_has_more_operators():
    wide, long = nn.Sequential(Block(512), nn.Linear(512, 8)), nn.Sequential(Block(), nn.Tanh(), Block())
    view = view_of(nn.Sequential(wide, long), torch.randn(5, 512))
    assert view.node("model.0").ops < view.node("model.1").ops
    assert "model.0" in view.overview().open


def test_a_training_step_opens_on_what_learns_and_says_how_much_does():
    model = nn.Sequential(Stack().requires_grad_(False), nn.Linear(3, 3))
    view = View(step(model)._graph)
    assert view.overview().open == ("model",)
    assert (view.node("").parameters - view.node("").frozen, view.node("model.1").frozen) == (12, 0)
    assert "(12 trainable)" in summary(view)


def test_a_refused_backward_leaves_no_output():
    batch = torch.ones(3)
    with pytest.raises(RuntimeError, match="does not require grad"), explorer.trace() as trace:
        loss = batch.sum()
        loss.backward()
    assert "output" not in kinds(View(trace._graph))


def test_a_call_without_operators_has_no_box_and_one_with_one_is_a_leaf():
    view = view_of(nn.Sequential(nn.Linear(8, 8), nn.Identity(), nn.Tanh()))
    assert [(node.label, node.children) for node in view.level("model").nodes] == [("0", 2), ("2", 0)]
    assert view.locate("model.1") == "model"


def test_masks_and_view_chains_are_folded_and_real_work_is_not():
    def attend(_, x):
        steps = torch.arange(5)
        mask = steps[:, None] < steps[None, :]
        keys = x.view(5, 2, 4).transpose(1, 2).reshape(5, 8).t()
        return (x @ keys).masked_fill(mask, 0).softmax(-1)

    view = view_of(Of(attend))
    (call,) = view.level("model").nodes if len(labels(view, "model")) == 1 else [view.node("model")]
    assert [node.label for node in view.level(call.key).nodes if node.kind == "plumbing"] == [
        "masks, indices",
        "view, transpose, reshape, t",
    ]
    assert len(view.level(call.key).nodes) == 5


def test_a_widely_shared_tensor_is_one_line_and_then_tags():
    model, batch, gate = Stack(6), torch.randn(5, 8), torch.rand(5, 8)
    with explorer.trace() as trace:
        for block in model.h:
            batch = block(batch) * gate
    view = View(trace._graph)
    (repeat,) = (node for node in view.level("").nodes if node.kind == "repeat")
    tensor = view.result("gate")
    assert [edge.tag for edge in view.level(repeat.key).edges if edge.tensor == tensor] == [None, *["gate"] * 5]


def test_unseen_work_is_a_gap_between_its_neighbours():
    model, (batch,), _ = CASES["work_in_another_thread"]()
    level = view_of(model, batch).level("model")
    before, gap, after = level.nodes
    assert (before.label, gap.kind, gap.caption, after.label) == ("before", "gap", "another thread", "after")
    assert (gap.key, after.key) in {(edge.source, edge.target) for edge in level.edges}


def test_a_gap_stays_in_the_function_where_it_happened():
    function, (batch,), _ = CASES["python_and_numpy_round_trips"]()
    view = view_of(function, batch)
    (call,) = (node for node in view.level("").nodes if node.children)
    assert [node.caption for node in view.level(call.key).nodes if node.kind == "gap"] == [
        "through Python",
        "through NumPy",
    ]


def test_a_tensor_filled_through_a_view_is_not_taken_for_a_mask():
    model, (batch,), _ = CASES["setitem_into_fresh_tensor"]()
    assert view_of(model, batch).level("model").nodes[-1].kind == "call"


def test_a_failure_opens_on_the_failing_call_with_its_shapes():
    model = Stack(6)
    model.h[4].down = nn.Linear(12, 8)
    view = view_of(model, raises=RuntimeError)
    overview = view.overview()
    assert (overview.open, overview.selection) == (("model", "model.h.4"), "model.h.4.down")
    details = view.details(overview.selection)
    assert details.node.failed and not view.node("model.h.3").failed
    assert [tensor.meta for tensor in details.inputs] == ["float32[5, 16] grad"]
    assert details.outputs == ()
    assert [notice.kind for notice in details.notices] == ["error"]


def test_a_module_that_raises_before_any_operator_is_still_shown():
    class Refuse(nn.Module):
        def forward(self, x):
            raise ValueError("no")

    view = view_of(nn.Sequential(nn.Linear(8, 2), Refuse()), raises=ValueError)
    assert view.overview().selection == "model.1"
    assert [edge.label for edge in view.level("model").edges if edge.target == "model.1"] == ["[5, 2]"]


def test_a_module_that_raises_part_way_is_selected_with_what_it_was_given():
    class Check(nn.Module):
        def forward(self, x):
            x.sin().cos()
            raise ValueError("no")

    view = view_of(Check(), raises=ValueError)
    overview = view.overview()
    assert (overview.selection, view.node(overview.focus).failed) == ("model", True)
    assert [tensor.meta for tensor in view.details("model").inputs] == ["float32[5, 8]"]


def test_a_runaway_recursion_gives_a_shallow_tree():
    class Runaway(nn.Module):
        def forward(self, x):
            return self(x.sin())

    view = view_of(Runaway(), raises=RecursionError)
    assert len(view.graph.ops) > 100
    assert len(view.details(view.overview().selection).path) < 40
    assert view.node("").ops == len(view.graph.ops)


def test_a_result_left_in_a_variable_is_an_output():
    model, batch = Block(), torch.randn(5, 8)
    with explorer.trace() as trace:
        hidden = model(batch)
        scores = hidden.sum(1)
    view = View(trace._graph)
    assert labels(view) == ["batch", "model", "hidden.sum", "scores"]
    assert view.node("scores").caption == f"float32[{len(scores)}] grad"
    assert "hidden [5, 8]" in [edge.label for edge in view.level("").edges]
