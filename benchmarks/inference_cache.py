"""A hit in `infer_meta`'s cache, against a miss for a shape that torch's own cache has seen.

python benchmarks/inference_cache.py
"""

import sys
import time
import timeit

import torch

from explorer import MetaInfo, infer_meta

TARGET = 10
X = MetaInfo((8, 128), torch.float32, False)
CALLS = {
    "relu": lambda: infer_meta(torch.relu, X),
    "reshape": lambda: infer_meta("reshape", X, (4, -1)),
    "cat of 8": lambda: infer_meta(torch.cat, [X] * 8, dim=1),
}


def main() -> int:
    ratios = []
    for name, call in CALLS.items():
        miss = min(timeit.repeat(call, infer_meta.cache_clear, time.process_time, repeat=50, number=1))
        hit = min(timeit.repeat(call, call, time.process_time, repeat=5, number=1000)) / 1000
        ratios.append(miss / hit)
        print(f"{name:9} {miss * 1e6:6.0f} µs miss {hit * 1e6:5.1f} µs hit {miss / hit:5.0f} x")
    return min(ratios) < TARGET


if __name__ == "__main__":
    sys.exit(main())
