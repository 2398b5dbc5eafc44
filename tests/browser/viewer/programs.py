"""What the viewer's tests look at."""

import torch
from torch import nn
from torch.nn import functional as F

import explorer

REPEAT = "model.blocks.0@repeat"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Net(nn.Module):
    """With `cut`, no gradient reaches `side`, which makes a finding."""

    def __init__(self, blocks=4, cut=False):
        super().__init__()
        self.cut = cut
        self.embed, self.side, self.head = nn.Embedding(11, 8), nn.Linear(8, 8), nn.Linear(8, 11)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + (self.side(x).detach() if self.cut else self.side(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def training_step(cut=False, **options):
    """A trace, and what must stay alive for its values."""
    torch.manual_seed(0)
    model, batch, target = Net(cut=cut), torch.randint(11, (3, 5)), torch.randint(11, (15,))
    optimizer = torch.optim.AdamW(model.parameters())
    with explorer.trace(**options) as step:
        loss = F.cross_entropy(model(batch).flatten(0, 1), target)
        loss.backward()
        optimizer.step()
    return step, (model, batch, target)
