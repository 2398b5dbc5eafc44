"""Reads a program that is in memory."""

import torch

from explorer.graph.model import Graph
from explorer.readers import fx, torchscript
from explorer.runtime._torch import script


def read(obj: object) -> Graph | None:
    """The graph of an ExportedProgram, an fx GraphModule or a TorchScript function. None for anything else.

    A TorchScript module is a live model with several methods, so `Model.graph` reads it instead.
    """
    if isinstance(obj, torch.export.ExportedProgram):
        return fx.read_program(obj)
    if isinstance(obj, torch.fx.GraphModule):
        return fx.read_module(obj)
    return torchscript.read(obj) if script.is_function(obj) else None
