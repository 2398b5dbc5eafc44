"""The recording options as flags, which the magics and `explorer run` share."""

import argparse
import re
from collections.abc import Iterable
from dataclasses import fields

from explorer.api.recording import Recording
from explorer.graph.errors import ExplorerValueError
from explorer.runtime.core.paths import Path
from explorer.runtime.recording.options import MAX_OPS, Options, checked_options


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags."""
    parser.add_argument("--check", action="store_true", help="look for mistakes, with statistics and experiments")
    parser.add_argument("--stats", action="store_true", help="record each tensor's range, mean and NaN count")
    parser.add_argument(
        "--keep", action="append", default=[], metavar="GLOB", help="copy the tensors of matching modules to the host"
    )
    parser.add_argument("--time", action="store_true", help="time each line and operator, and count waits")
    parser.add_argument("--compile", action="store_true", help="show where torch.compile breaks and recompiles")
    parser.add_argument("--meta", action="store_true", help="trace from shapes alone, and change nothing")
    parser.add_argument("--step", type=_steps, metavar="N|A-B", help="record only step N, or steps A to B, from 1")
    parser.add_argument("--stop", action="store_true", help="end the code after the steps that --step names")
    parser.add_argument("--until", metavar="nan", help="stop at the first step whose loss or gradients are not finite")
    parser.add_argument("--max-ops", type=int, default=MAX_OPS, metavar="N", help="stop recording after N operators")
    parser.add_argument("--quiet", action="store_true", help="show nothing")


def _steps(text: str) -> int | range:
    found = re.fullmatch(r"\s*(\d[\d_]*)\s*(?:-\s*(\d[\d_]*)\s*)?", text)
    if found is None:
        raise argparse.ArgumentTypeError(f"invalid int or range: {text!r}. Write a step as 3, or several as 3-5")
    first, last = int(found[1]), int(found[2] or found[1])
    if last < first:
        raise argparse.ArgumentTypeError(f"{text!r} ends before it begins. Write the first step first, as in 3-5")
    return first if last == first else range(first, last + 1)


def start(args: argparse.Namespace, name: str = "trace", reads: Iterable[Path] = ()) -> Recording:
    """The context manager that the flags ask for."""
    given = {field.name: getattr(args, field.name) for field in fields(Options) if field.name in args}
    options = checked_options(**given)
    for flag in ("check", "stats", "keep", "time", "compile", "until"):
        if args.meta and getattr(options, flag):
            raise ExplorerValueError(f"--{flag} needs a real run, and --meta has only shapes. Leave one of them out.")
    return Recording(options, name, reads, meta=args.meta)
