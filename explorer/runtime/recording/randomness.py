"""The generator that a random operator draws from."""

from typing import Any

import torch


def device_of(bound: dict[str, Any], tensors: list[torch.Tensor]) -> torch.device:
    """The device that an operator runs on."""
    devices = [tensor.device for tensor in tensors]
    if isinstance(bound.get("device"), torch.device):
        devices.insert(0, bound["device"])
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def generator_of(bound: dict[str, Any], device: torch.device) -> torch.Generator | None:
    """The generator that an operator was given, or its device's own. None where there is none to restore."""
    if isinstance(given := bound.get("generator"), torch.Generator):
        return given
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "cuda" and torch.cuda.is_available() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.init()
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return None
