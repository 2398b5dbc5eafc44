"""Llama at 70B size, forward and backward from shapes alone, against the same step on bare fake tensors.

python benchmarks/llama_70b.py

Each run has a process of its own. Times are CPU seconds, the lesser of two, for the step and the finished graph.
"""

import json
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from torch._subclasses import FakeTensorMode

import explorer

TOKENS = 2048
MOST_BYTES, MOST_RATIO = 1.5e9, 2


def build(layers: int) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=8192,
        intermediate_size=28672,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=8192,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def step(model: torch.nn.Module, tokens: torch.Tensor, mask: torch.Tensor | None) -> None:
    loss = model(tokens, attention_mask=mask, labels=tokens).loss
    loss.backward()


def bare(layers: int, masked: bool) -> dict[str, object]:
    with FakeTensorMode():
        model, tokens = build(layers), torch.zeros(1, TOKENS, dtype=torch.int64)
        start = time.process_time()
        step(model, tokens, torch.ones_like(tokens) if masked else None)
    return {"seconds": time.process_time() - start}


def traced(layers: int, masked: bool) -> dict[str, object]:
    with torch.device("meta"):
        model = build(layers)
    tokens = explorer.MetaInfo((1, TOKENS), torch.int64, True)
    start = time.process_time()
    trace = explorer.trace_meta(step, model, tokens, tokens if masked else None)
    seconds = time.process_time() - start
    folded = f"layers \N{MULTIPLICATION SIGN}{layers} " in trace.summary()
    return {"seconds": seconds, "folded": folded, "ops": len(trace.ops()), "saved": trace.saved_bytes}


def measure(run: str, masked: bool) -> dict[str, float]:
    command = [sys.executable, __file__, run, *["masked"] * masked]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> int:
    missed = False
    for masked in (False, True):
        with ThreadPoolExecutor() as pool:  # side by side, so that other load slows both alike
            rounds = [list(pool.map(measure, ("bare", "traced"), (masked, masked))) for _ in range(2)]
        floor, ours = (min(runs, key=lambda run: run["seconds"]) for runs in zip(*rounds, strict=True))
        ratio = ours["seconds"] / floor["seconds"]
        print(
            f"{'mask' if masked else 'no mask':8} {floor['seconds']:.1f} s bare, {ours['seconds']:.1f} s traced, "
            f"{ratio:.2f} x; {ours['bytes'] / 1e6:.0f} MB; {ours['ops']:,} ops; {ours['saved'] / 2**30:.1f} GiB saved; "
            f"{'one block' if ours['folded'] else 'NOT one block'} x 80"
        )
        missed |= ratio > MOST_RATIO or ours["bytes"] > MOST_BYTES or not ours["folded"]
    return missed


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(main())
    run = {"bare": bare, "traced": traced}[sys.argv[1]]
    run(1, "masked" in sys.argv)  # so that neither side pays for imports
    result = run(80, "masked" in sys.argv)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps(result | {"bytes": peak}))
