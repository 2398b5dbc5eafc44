"""What recording costs, beside torchview, torchvista and torchlens. Each tool runs in a process of its own.

    python benchmarks/recording.py [speed] [scale] [memory] [--peers FOLDER]

Times are CPU time on one thread, as ratios of the fastest of several runs that alternate with the untraced code.
The peers are installed into FOLDER (build/peers by default) if they are missing there.
"""

import argparse
import contextlib
import gc
import io
import json
import resource
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import explorer

Work = Callable[[], object]
PEERS = ("torchview", "torchvista", "torchlens")


class Logits(torch.nn.Module):
    """Tensor in, tensor out, which every peer accepts."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: torch.Tensor) -> Any:
        return self.model(batch).logits


class PassThrough(TorchDispatchMode):
    """The least that any recorder built on a dispatch mode can cost."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func._op(*args, **kwargs)


def build(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    if name == "ResNet-50":
        resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
        return Logits(resnet), torch.randn(4, 3, 224, 224)
    small = {"n_embd": 64, "n_head": 4, "vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(**(small if name == "small GPT-2" else {}))
    return Logits(transformers.GPT2LMHeadModel(config)), torch.randint(1000, (1, 16 if name == "small GPT-2" else 128))


def workload(name: str, kind: str) -> tuple[torch.nn.Module, torch.Tensor, Work]:
    model, batch = build(name)
    if kind == "forward":
        model.eval()
        return model, batch, lambda: model(batch)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).logsumexp(-1).mean().backward()
        optimizer.step()

    return model, batch, step


def tool(name: str, model: torch.nn.Module, batch: torch.Tensor, work: Work) -> Work:
    def record(**options: bool) -> explorer.Trace:
        with explorer.trace(**options) as trace:  # type: ignore[arg-type]
            work()
        return trace

    def pass_through() -> None:
        with PassThrough():
            work()

    tools: dict[str, Work] = {
        "a mode that records nothing": pass_through,
        "untraced": work,
        "trace()": record,
        "trace(stats=True)": lambda: record(stats=True),
        "trace() + summary + first view": lambda: first_view(record()).summary(),
        "torchview": lambda: __import__("torchview").draw_graph(model, input_data=batch, depth=10, device="cpu"),
        "torchvista": lambda: __import__("torchvista").trace_model(model, batch),
        "torchlens": lambda: __import__("torchlens").trace(model, batch),
    }
    return tools[name]


def first_view(trace: explorer.Trace) -> explorer.Trace:
    for key in ("", *trace._view.overview().open):
        trace._view.level(key)
    return trace


def fastest(works: list[Work], seconds: float = 6, rounds: int = 4) -> list[float]:
    """The best time of each, after a warm-up, taking turns so that all see the same machine."""
    times: list[list[float]] = [[] for _ in works]
    with contextlib.redirect_stdout(io.StringIO()):
        while len(times[0]) <= rounds or sum(sum(each[1:]) for each in times) < seconds:
            for work, each in zip(works, times, strict=True):
                start = time.process_time()
                work()
                each.append(time.process_time() - start)
    return [min(each[1:]) for each in times]


def speed(name: str, kind: str, which: str) -> float:
    model, batch, work = workload(name, kind)
    if which in PEERS:  # they may leave torch patched, so the untraced code goes first
        return 1 / fastest([work], 3)[0] * fastest([tool(which, model, batch, work)], 3, 2)[0]
    untraced, traced = fastest([work, tool(which, model, batch, work)], 6 if kind == "forward" else 40)
    return traced / untraced


def peak(name: str, which: str) -> int:
    run = tool(which, *workload(name, "step"))
    for _ in range(3):
        run()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def loop(count: int) -> explorer.Trace:
    """A training loop of about `count` operators."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.ones(4, 8)
    with explorer.trace() as trace:
        for _ in range(count // 36):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
    return trace


def scale() -> float:
    """Time per operator at 100,000 over that at 10,000, times ten."""
    sizes: dict[int, int] = {}

    def work(count: int) -> Work:
        return lambda: sizes.update({count: len(first_view(loop(count)).ops())})

    small, large = fastest([work(10_000), work(100_000)], rounds=3)
    return 10 * (large / sizes[100_000]) / (small / sizes[10_000])


def held() -> list[float]:
    """Bytes per operator: as recorded, and once the graph has been built."""
    loop(100).ops()
    tracemalloc.start()
    trace, sizes = loop(50_000), []
    for _ in range(2):
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
        count = len(trace._graph.ops)
    return [size / count for size in sizes]


def apart(peers: Path, function: Callable[..., Any], *arguments: str) -> Any:
    command = [sys.executable, __file__, "--peers", str(peers), "--one", json.dumps([function.__name__, *arguments])]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        print(f"{arguments} failed: {done.stderr.strip().splitlines()[-1]}", file=sys.stderr)
        return float("nan")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["speed", "scale", "memory"])
    parser.add_argument("--peers", type=Path, default=Path("build/peers"))
    parser.add_argument("--one", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        sys.path.append(str(args.peers))
        torch.set_num_threads(1)
        name, *arguments = json.loads(args.one)
        print(json.dumps(globals()[name](*arguments)))
        return
    if "speed" in args.parts:
        if not (args.peers / "torchlens").exists():
            install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", str(args.peers), *PEERS]
            subprocess.run(install, check=True)
        ours = ("trace()", "trace() + summary + first view", "trace(stats=True)")
        for name in ("small GPT-2", "GPT-2 124M"):
            for which in ("a mode that records nothing", *ours, *PEERS):
                print(f"{name} forward, {which}: {apart(args.peers, speed, name, 'forward', which):.2f} x", flush=True)
        for name in ("GPT-2 124M", "ResNet-50"):
            for which in ours[::2]:
                print(f"{name} step, {which}: {apart(args.peers, speed, name, 'step', which):.2f} x", flush=True)
    if "scale" in args.parts:
        print(f"100,000 against 10,000 operators: {apart(args.peers, scale):.1f} x", flush=True)
    if "memory" in args.parts:
        for name in ("GPT-2 124M", "ResNet-50"):
            ratio = apart(args.peers, peak, name, "trace()") / apart(args.peers, peak, name, "untraced")
            print(f"{name} step, peak memory: {ratio:.3f} x", flush=True)
        print("bytes per operator: {:.0f} as recorded, {:.0f} as a graph".format(*apart(args.peers, held)))


if __name__ == "__main__":
    main()
