"""Three steps under DDP and three under FSDP2, for two gloo processes. Each rank writes what it saw as JSON.

With `--trace-first-rank`, rank 0 alone traces a second run of each.
"""

import contextlib
import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import explorer


def sharded(module):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    fully_shard(module[0], mesh=mesh)
    return fully_shard(module, mesh=mesh)


def train(wrap, recording):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())
    losses = []
    with recording as trace:
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(torch.randn(5, 4)).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses, explorer.Model(model, optimizer), trace


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank, seen = dist.get_rank(), {}
    for name, wrap in (("ddp", nn.parallel.DistributedDataParallel), ("fsdp", sharded)):
        seen[name], model, _ = train(wrap, contextlib.nullcontext())
        if "--trace-first-rank" in sys.argv:
            table = model.parameters(stats=True)
            seen[f"{name} table"] = json.loads(table.to_json(orient="records"))
            seen[f"{name} traced"], _, trace = train(
                wrap, contextlib.nullcontext() if rank else explorer.trace(stats=True)
            )
            if trace is not None:
                trace.save(f"{name}.explorer.json")
    Path(f"rank{rank}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
