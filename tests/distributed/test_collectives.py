"""One process that believes itself the first of eight."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import explorer


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    yield init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp"))
    dist.destroy_process_group()


def test_collectives_have_their_group_bytes_and_writes(mesh):
    sent, received = torch.ones(4), [torch.empty(4) for _ in range(8)]
    with explorer.trace() as trace:
        dist.all_gather(received, sent)
        dist.all_reduce(sent, dist.ReduceOp.MAX, group=mesh.get_group("dp"))
        dist.barrier()
    gather, reduce, barrier = (op for op in trace._graph.ops if op.name.startswith("c10d."))
    assert dict(gather.attributes).items() >= {("group", "default_pg (ranks 0 to 7)"), ("bytes", "16")}
    assert dict(reduce.attributes).items() >= {("group", "mesh_dp (ranks 0, 2, 4, 6)"), ("reduce_op", "max")}
    assert dict(barrier.attributes)["bytes"] == "0"
    assert (len(gather.writes), len(reduce.writes)) == (8, 1)
    assert trace.findings().empty


def test_a_dtensor_shows_its_placement_and_both_shapes(mesh):
    x = DTensor.from_local(torch.ones(2, 4), mesh, [Replicate(), Shard(0)])
    with explorer.trace() as trace:
        x.relu()
    row = trace.tensors().iloc[-1]
    assert (row["shape"], row["local_shape"], row["nbytes"]) == ((4, 4), (2, 4), 32)
    assert row.placement == "Replicate() over dp=4, Shard(dim=0) over tp=2"


def test_a_redistribution_inside_an_operator_is_noted(mesh):
    x = DTensor.from_local(torch.ones(2, 4), mesh["tp"], [Shard(0)])
    with CommDebugMode() as oracle:
        x.softmax(0)
    with explorer.trace() as trace:
        x.softmax(0)
    noted = [text for op in trace._graph.ops for name, text in op.attributes if name == "collective"]
    assert noted == ["all_gather_into_tensor of 32 bytes in mesh_tp (ranks 0, 1)"] * oracle.get_total_counts() != []


def test_fsdps_tensors_are_named_after_their_parameters(mesh):
    model, x = fully_shard(torch.nn.Linear(4, 4), mesh=mesh["tp"]), torch.ones(4)
    for forms in (["<shard>"], ["<shard>", "<gathered>", "<whole>"]):
        model.zero_grad()
        with explorer.trace() as trace:
            model(x).sum().backward()
        captures = trace.captures()
        assert set(captures.name) == {"x", *(f"model.{name}.{form}" for name in ("weight", "bias") for form in forms)}
        assert trace.parameters()[["name", "uses"]].values.tolist() == [["model.weight", 1], ["model.bias", 1]]
    assert trace.snapshot()["model.bias.<shard>"].data_ptr() == model.bias.to_local().data_ptr()


def test_sharded_parameters_can_be_set_and_watched(mesh):
    def sharded(value):
        return DTensor.from_local(torch.full((2, 2), value), mesh["tp"], [Shard(0)])

    model = explorer.Model(torch.nn.ParameterList([sharded(2.0)]))
    watch = model.watch()
    model.set_parameters([sharded(3.0)])
    watch.step()
    assert watch.history().update_ratio.tolist() == [0.5]
    with pytest.raises(explorer.ExplorerError, match=r"has placement Shard\(dim=0\) over tp=2 and its value has none"):
        model.set_parameters([torch.ones(4, 2)])
