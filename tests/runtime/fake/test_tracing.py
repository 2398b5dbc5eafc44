"""Traces from shapes alone, against traces of real runs."""

import copy

import pytest
import torch
import transformers
from torch import nn

import explorer
from explorer import ExplorerError, MetaInfo, trace_meta
from tests.cases.models import MODELS, llama
from tests.cases.outcomes import check, outcome
from tests.cases.programs import CASES

NEEDING_DATA = {"data_dependent_routing", "python_and_numpy_round_trips", "sparse_input_and_buffer"}
# Fake tensors replay views after a write, and take neither TorchScript's optimised path nor the encoder's fused one.
OTHER_OPERATORS = {
    "inplace_through_views", "scripted_and_traced_children", "transformer_encoder_fast_path", "distribution_as_output",
    "empty_and_scalar_tensors",
}  # fmt: skip


def shapes(trace):
    graph = trace._graph
    return [(op.name, op.phase, [graph.values[value].shape for value in op.outputs]) for op in graph.ops]


def step(model, inputs):
    loss = model(**inputs).loss
    loss.backward()


def both(model, inputs):
    meta = check(trace_meta(step, model, inputs))
    with explorer.trace() as real:
        step(model, inputs)
    return meta, real


@pytest.mark.parametrize("name", CASES)
def test_awkward_programs_trace_as_real_ones_and_are_left_alone(name):
    def build():
        torch.manual_seed(0)
        return CASES[name]()

    for _ in range(3 if "scripted" in name else 1):  # TorchScript's rounding settles once it has optimised a class
        expected = outcome(*build())
    fn, args, kwargs = build()
    if name in NEEDING_DATA:
        with pytest.raises(ExplorerError, match="for real"):
            trace_meta(fn, *args, **kwargs)
    else:
        trace_meta(fn, *args, **kwargs)
    meta = check()
    assert outcome(fn, args, kwargs) == expected
    if name not in NEEDING_DATA | OTHER_OPERATORS:
        fn, args, kwargs = build()
        with explorer.trace() as real:
            fn(*args, **kwargs)
        assert (shapes(meta), meta.flops, meta.saved_bytes) == (shapes(real), real.flops, real.saved_bytes)


@pytest.mark.parametrize("name", MODELS)
def test_real_architectures_give_the_same_tables(name):
    meta, real = both(*MODELS[name]())
    assert (shapes(meta), meta.flops, meta.saved_bytes) == (shapes(real), real.flops, real.saved_bytes)
    for table in ("modules", "parameters", "exclusions", "checkpoint_savings"):
        assert getattr(meta, table)().equals(getattr(real, table)()), table
    columns = ["call", "module", "file", "line", "forward_op"]
    assert meta.ops()[columns].equals(real.ops()[columns])


def test_llama_with_a_padded_mask():
    model, inputs = llama()
    inputs["attention_mask"] = (torch.arange(16) < torch.tensor([[16], [9]])).long()
    meta, real = both(model, inputs)
    assert meta.flops == real.flops
    assert meta.saved_bytes == pytest.approx(real.saved_bytes, rel=0.02)


def test_a_model_may_be_real_on_the_meta_device_or_built_inside():
    model, inputs = llama()
    inputs = {name: MetaInfo.from_tensor(tensor) for name, tensor in inputs.items()}
    with torch.device("meta"):
        empty = llama()[0]

    def built_on_meta():
        with torch.device("meta"):
            return llama()[0]

    traces = [trace_meta(step, model, inputs), trace_meta(step, empty, inputs)]
    for build in (lambda: llama()[0], built_on_meta, lambda: copy.deepcopy(model)):
        traces.append(trace_meta(lambda inputs, build=build: step(build(), inputs), inputs))
    assert len({(check(trace).flops, trace.saved_bytes) for trace in traces}) == 1
    assert all(parameter.is_meta and parameter.grad is None for parameter in empty.parameters())


def test_models_that_read_values_while_they_are_built():
    def build_and_run(x):
        config = transformers.ConvNextConfig(depths=[1, 1], hidden_sizes=[4, 8], num_stages=2, drop_path_rate=0.1)
        model = transformers.ConvNextModel(config).to(torch.bfloat16)
        head = nn.LazyLinear(3, dtype=torch.bfloat16)
        pooled = model(x).pooler_output
        head(pooled)
        nn.init.trunc_normal_(head.weight)
        head(pooled).sum().backward()

    trace = check(trace_meta(build_and_run, MetaInfo((2, 3, 32, 32), torch.bfloat16, True)))
    assert set(trace.parameters()["dtype"]) == {"bfloat16"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_autocast(reentrant):
    model, inputs = MODELS["gpt2"]()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.config.use_cache = False
    inputs["attention_mask"] = torch.arange(16) < torch.tensor([[16], [9]])
    with torch.autocast("cpu"):
        meta, real = both(model, inputs)
    assert (meta.flops, meta.saved_bytes) == (real.flops, real.saved_bytes)
    assert "recompute" in set(meta.ops()["phase"])


def test_a_whole_run_built_inside():
    def train():
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(torch.randn(2, 5, 8)).sum().backward()
            optimizer.step()

    meta = check(trace_meta(train))
    with explorer.trace() as real:
        train()
    assert meta.flops == real.flops
    assert (meta.ops()["phase"] == "optimizer").sum() == (real.ops()["phase"] == "optimizer").sum()
    assert meta.parameters()["numel"].sum() == 1200


def test_a_large_llama_opens_as_one_block():
    with torch.device("meta"):
        config = transformers.LlamaConfig(num_hidden_layers=5, hidden_size=8192, intermediate_size=28672)
        model = transformers.LlamaForCausalLM(config)
    tokens = MetaInfo((1, 2048), torch.int64, True)
    trace = trace_meta(step, model, {"input_ids": tokens, "labels": tokens, "attention_mask": tokens})
    assert "layers \N{MULTIPLICATION SIGN}5" in trace.summary()
    assert trace.saved_bytes > 2**32


def test_names_are_the_callers():
    net, batch = nn.Sequential(nn.Linear(4, 2)), torch.ones(3, 4)
    assert list(trace_meta(net, batch).captures()["name"]) == ["net.0.weight", "net.0.bias", "batch"]
    nameless = trace_meta(nn.Linear(4, 2), torch.ones(4))
    assert set(nameless.captures()["name"]) == {"input", "model.weight", "model.bias"}


def test_says_which_kernels_it_assumed():
    (finding,) = trace_meta(torch.relu, torch.ones(2)).findings().itertuples()
    assert (finding.kind, finding.severity) == ("meta", "info")
    assert "assuming CPU kernels" in finding.message


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_absent_device_is_replaced():
    model = nn.Linear(4, 2)
    x = MetaInfo((3, 4), torch.float32, False, "cuda")
    trace = trace_meta(lambda x: (model.cuda()(x) * torch.ones(2, device="cuda")).sum().backward(), x)
    assert "asked for cuda" in trace.summary()
    assert set(trace.tensors()["device"]) == {"cpu"}


def test_there_are_no_values(tmp_path):
    trace = trace_meta(nn.Linear(4, 2), torch.ones(3, 4))
    for ask in (lambda: trace.value(0), trace.replay, trace.snapshot):
        with pytest.raises(ExplorerError, match="from shapes alone"):
            ask()
    trace.save(tmp_path / "meta.explorer.json")
    assert explorer.load(tmp_path / "meta.explorer.json")._graph == trace._graph


def test_a_number_can_be_logged_but_not_decided_by(capsys):
    def log(x):
        loss = x.sum()
        print(f"{loss:.2f} {(0 + loss.item()) / 2:.3f} {100 * (x > 0).sum().item() / 3:.1f}", loss.item())

    check(trace_meta(log, torch.ones(3)))
    assert capsys.readouterr().out == "? ? ? ?\n"
    with pytest.raises(ExplorerError, match="depends on a tensor's data"):
        trace_meta(lambda x: x.sum().item() > 0 and x + 1, torch.ones(3))


def test_a_size_that_depends_on_data_is_unknown():
    trace = check(trace_meta(lambda x: x[x > 0].exp().sum().backward(), MetaInfo((5,), torch.float32, False)))
    assert (None,) in list(trace.tensors()["shape"])
    assert "exp" in set(trace.exclusions()["op"].str.split(".").str[1])


def test_a_failure_is_the_users_own_and_has_its_graph():
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(3, 1))
    with pytest.raises(RuntimeError):
        trace_meta(model, torch.ones(5, 4))
    assert check().findings().iloc[0][["severity", "module"]].tolist() == ["error", "model.1"]
    assert type(model[0].weight) is nn.Parameter


def test_cuts_are_found_as_in_a_real_run():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))

    def cut(x):
        model[1](model[0](x).data).sum().backward()

    meta = trace_meta(cut, torch.ones(2, 4)).findings()
    with explorer.trace() as real:
        cut(torch.ones(2, 4))
    assert list(meta["cause"].dropna()) == list(real.findings()["cause"].dropna()) != []


def test_bad_arguments():
    with pytest.raises(ExplorerError, match="function or a module"):
        trace_meta("relu", torch.ones(1))
    with pytest.raises(ExplorerError, match=r"numbers for the dimensions of float32\[n\]"):
        trace_meta(torch.relu, MetaInfo(("n",), torch.float32, True))
    model = nn.Linear(1, 1)
    with explorer.trace(), pytest.raises(ExplorerError, match="nested"):
        trace_meta(model, torch.ones(1))
    assert type(model.weight) is nn.Parameter
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0


def test_an_operator_with_more_flops_than_fit_in_64_bits(tmp_path):
    size = 10**7
    trace = trace_meta(lambda x: x @ x, MetaInfo((size, size), torch.float32, True))
    trace.save(path := tmp_path / "huge.explorer.json")
    assert trace.flops == explorer.load(path).ops().flops.sum() == 2 * size**3
