"""Traces that the tests of views and renderings share."""

import contextlib
import functools

import torch
import torch.nn.functional as F
from torch import nn

import explorer
from explorer.analysis.view import View
from tests.cases.models import MODELS


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 16), nn.Linear(16, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, layers=4):
        super().__init__()
        self.h = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        for block in self.h:
            x = block(x)
        return self.head(x)


def forward(model, batch, raises=(), **options):
    with contextlib.suppress(raises), explorer.trace(**options) as trace:
        _ = model(batch)
    return trace


def step(model, rows=5, **options):
    torch.manual_seed(0)
    batch, target = torch.randn(rows, 8), torch.randint(3, (rows,))
    optimizer = torch.optim.AdamW(model.parameters())
    with explorer.trace(**options) as trace:
        loss = F.cross_entropy(model(batch), target)
        loss.backward()
        optimizer.step()
    return trace


@functools.cache
def stack_step():
    return View(step(Stack())._graph)


@functools.cache
def real_step(name, *sizes):
    torch.manual_seed(0)
    model, inputs = MODELS[name](*sizes)
    optimizer = torch.optim.AdamW(model.parameters())
    with explorer.trace() as trace:
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
    return View(trace._graph)


def labels(view, key=""):
    return [node.label for node in view.level(key).nodes]
