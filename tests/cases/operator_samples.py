"""The samples of torch's operator database, for the sweeps. Importing this module changes process-wide state."""

import random

import numpy as np
import torch
from torch.testing._internal.common_utils import SEED


def sample_inputs(entry, dtype, requires_grad=False):
    """The same samples as `entry.sample_inputs("cpu", ...)`, which is slow because it keeps inspecting the stack."""
    samples = iter(entry.sample_inputs_func(entry, "cpu", dtype, requires_grad))
    while True:
        for seed_with in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            seed_with(SEED)
        if (sample := next(samples, None)) is None:
            return
        yield sample
