"""TorchScript's entry points, which `torch.jit` itself no longer has from torch 2.16 on."""

from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load
from torch.jit._trace import trace

__all__ = ["freeze", "load", "script", "trace"]
