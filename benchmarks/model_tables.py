"""`Model.parameters()` on 10,000 tensors, against a bare loop that reads their shapes.

python benchmarks/model_tables.py
"""

import gc
import sys
import time
import timeit

import torch
from torch import nn

import explorer

TARGET = 10


def ratio(module: nn.Module, optimizer: torch.optim.Optimizer | None) -> float:
    model = explorer.Model(module, optimizer)
    runs = (lambda: [parameter.shape for _, parameter in module.named_parameters()], model.parameters)
    rounds = [
        [timeit.timeit(run, "gc.enable()", time.process_time, number=1, globals={"gc": gc}) for run in runs]
        for _ in range(15)
    ]
    bare, table = map(min, zip(*rounds, strict=True))
    print(f"{bare * 1000:7.1f} ms bare {table * 1000:7.1f} ms table {table / bare:5.1f} x", end="  ")
    return table / bare


def main() -> int:
    modules = {
        "5,000 Linear layers": nn.Sequential(*(nn.Linear(2, 2) for _ in range(5000))),
        "one ParameterList": nn.ParameterList(torch.ones(2, 2) for _ in range(10_000)),
    }
    ratios = []
    for name, module in modules.items():
        ratios.append(ratio(module, None))
        print(name)
        optimizer = torch.optim.AdamW(module.parameters())
        sum(parameter.sum() for parameter in module.parameters()).backward()
        optimizer.step()
        ratios.append(ratio(module, optimizer))
        print(f"{name}, with gradients and AdamW's state")
    return max(ratios) > TARGET


if __name__ == "__main__":
    sys.exit(main())
