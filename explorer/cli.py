"""The `explorer` command."""

import argparse
import os
import sys
import tempfile
import webbrowser
from collections.abc import Sequence
from pathlib import Path

from explorer.api import options
from explorer.api.exclusions import exclusion_table
from explorer.api.recording import load
from explorer.binder import folder, link, notebook
from explorer.graph.errors import ExplorerError, ExplorerValueError
from explorer.graph.file import SUFFIX
from explorer.graph.view import Notice, Overview
from explorer.readers.formats import ANY_FORMAT
from explorer.render.export import SUFFIXES
from explorer.render.report import coverage_lines, notice_line
from explorer.runtime.core import distributed
from explorer.runtime.recording.launching import Script

_SUFFIXES = (SUFFIX, *SUFFIXES)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_MOST_PROBLEMS = 5
# Findings of these kinds are printed even if they are only notes, since a flag such as `--compile` asked for them.
_ANSWERS_TO_FLAGS = ("stopped", "partial_step", "not_compiled", "graph_break", "recompiled", "recompiles_unchecked")
_FAILS_ON = {"warning": ("warning", "error"), "error": ("error",)}
_FAILED = 1
_REFUSED = 2  # the exit status that argparse gives for a wrong argument


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        return int(args.command(args))
    except BrokenPipeError:  # As in `explorer exclusions | head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ExplorerError, OSError) as error:
        _say(error)
        return _REFUSED


def _parse(words: list[str]) -> argparse.Namespace:
    """`run` leaves the words that it does not know, and all after `--`, for the script."""
    parser = _parser()
    if words[:1] != ["run"]:
        return parser.parse_args(words)
    split = words.index("--") if "--" in words else len(words)
    args, unknown = parser.parse_known_args(words[:split])
    if unknown and args.script not in words[: words.index(unknown[0])]:
        parser.error(f"unrecognized arguments: {unknown[0]} (the script's own arguments go after its name)")
    args.arguments = unknown + words[split + 1 :]
    return args


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("explorer", description="See what PyTorch code really did.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    formats = f"its suffix picks the format: {', '.join(_SUFFIXES)}"

    run = commands.add_parser(
        "run",
        help="trace a Python script",
        allow_abbrev=False,
        epilog="Other arguments after the script, and all after --, go to the script. Its exit status is passed on.",
    )
    run.add_argument("script", help="the Python file to run")
    run.add_argument("-o", "--output", help=f"the file to write (default: SCRIPT.html); {formats}")
    options.add_options(run)
    run.add_argument(
        "--fail-on",
        choices=tuple(_FAILS_ON),
        type=lambda word: word.strip().lower(),
        help=f"exit with status {_FAILED} if there is a finding of this severity or worse",
    )
    show = commands.add_parser("show", help="open a saved trace or program in the browser")
    export = commands.add_parser("export", help="write a saved trace or program as a page or a picture")
    export.add_argument("-o", "--output", required=True, help=f"the file to write; {formats}")
    for reading in (show, export):
        reading.add_argument("file", help=ANY_FORMAT)
        reading.add_argument("--trust", action="store_true", help="load TorchScript, which can run the file's code")
    for writing in (run, export):
        writing.add_argument("--no-source", dest="source", action="store_false", help="leave source text out")
    exclusions = commands.add_parser("exclusions", help="print what the gradient of each of torch's operators needs")
    exclusions.add_argument("--format", choices=("csv", "json"), default="csv")
    binder = commands.add_parser("binder", help="write a folder that Binder can launch, from your own notebooks")
    binder.add_argument("notebooks", nargs="+", metavar="NOTEBOOK", type=_path, help="the first one opens at launch")
    binder.add_argument("-o", "--output", required=True, metavar="DIR", type=_path, help="the folder to write into")

    actions = {run: _run, show: _show, export: _export, exclusions: _exclusions, binder: _binder}
    for subparser, command in actions.items():
        subparser.set_defaults(command=command)
    return parser


def _run(args: argparse.Namespace) -> int:
    if args.script.lower().endswith(".ipynb"):
        raise ExplorerValueError(f"{args.script} is a notebook, not a script. Put %%trace on one of its cells.")
    script = Script(_path(args.script), args.arguments)
    output = _checked_output(args.output or f"{script.path.stem}.html")
    try:
        code = script.compile()
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:  # all that `compile` raises for bad source
        return script.report(error)
    recording, trace = options.start(args, script.path.name), None
    status = 0  # it stays 0 if `--stop` or `--until` ends the script
    with script.as_main():
        try:
            with recording as trace:
                status = script.run(code)
        except BaseException as error:
            if trace is None:
                raise
            status = script.report(error)
        output = _path_for_rank(output)
        if trace._graph.failure and not trace._graph.ops and output.exists():  # as after a SyntaxError in an import
            _say(f"the script failed before any operator was recorded, so {output} is left as it was.")
            return status
        try:
            trace.save(output, source=args.source)
        except (ExplorerError, OSError) as error:
            _say(error)
            return status or _REFUSED
    overview = trace._view.overview()
    fails = any(notice.severity in _FAILS_ON.get(args.fail_on, ()) for notice in overview.notices)
    if fails or not args.quiet:
        _say_report(overview)
    if not args.quiet:
        _say(f"wrote {len(trace._graph.ops):,} operators to {output}")
    return status or (_FAILED if fails else 0)


def _is_worth_printing(notice: Notice) -> bool:
    return notice.severity != "info" or notice.kind in _ANSWERS_TO_FLAGS


def _say_report(overview: Overview) -> None:
    lines = list(dict.fromkeys(notice_line(notice) for notice in overview.notices if _is_worth_printing(notice)))
    if len(lines) > _MOST_PROBLEMS and not (overview.coverage and overview.coverage.checked):
        lines[_MOST_PROBLEMS:] = [f"the trace has {len(lines) - _MOST_PROBLEMS:,} more findings."]
    for line in (*lines, *coverage_lines(overview.notices, overview.coverage)):
        _say(line)


def _show(args: argparse.Namespace) -> int:
    trace = load(args.file, trust=args.trust)
    # The page is not deleted, since the browser reads it after this process ends. Only this user can read the folder.
    page = Path(tempfile.mkdtemp(prefix="explorer-")) / "trace.html"
    trace.save(page)
    print(page)
    if not webbrowser.open(page.as_uri()):
        _say("no browser could be started. Open that file in one.")
    return 0


def _export(args: argparse.Namespace) -> int:
    output = _checked_output(args.output)
    load(args.file, trust=args.trust).save(output, source=args.source)
    return 0


def _exclusions(args: argparse.Namespace) -> int:
    table = exclusion_table()
    if args.format == "json":
        print(table.to_json(orient="records", indent=1))
    else:
        print(table.map(_escape_formula).to_csv(index=False, lineterminator="\n"), end="")
    sys.stdout.flush()
    return 0


def _binder(args: argparse.Namespace) -> int:
    for note in folder.write(args.notebooks, args.output):
        _say(note)
    try:
        launch = link.launch_link(args.output, notebook.name_on_binder(args.notebooks[0]))
    except ExplorerError as missing:
        _say(f"wrote {args.output.resolve()}. {missing}, and run this again for the launch link.")
    else:
        _say(f"wrote {args.output.resolve()}. Commit and push it to make this link work.")
        print(launch, link.badge(launch), sep="\n")
    return 0


def _escape_formula(cell: object) -> object:
    """Keep a spreadsheet from taking a cell for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def _path(name: str) -> Path:
    return Path(os.path.expanduser(name))


def _checked_output(name: str) -> Path:
    """The output's path, checked before a long run, and made absolute in case the script changes directory."""
    path = _path(name).absolute()
    if not path.name.lower().endswith(_SUFFIXES):
        raise ExplorerValueError(f"Cannot tell what to write to {name}. End it in one of {', '.join(_SUFFIXES)}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ExplorerValueError(f"Cannot write {name}. Name a file in a folder that exists and is writable.")
    return path


def _path_for_rank(path: Path) -> Path:
    """In a distributed run, `step.html` becomes `step.rank1.html`."""
    if (rank := distributed.rank()) is None:
        return path
    stem = len(path.name) - next(len(suffix) for suffix in _SUFFIXES if path.name.lower().endswith(suffix))
    return path.with_name(f"{path.name[:stem]}.rank{rank}{path.name[stem:]}")


def _say(message: object) -> None:
    sys.stderr.write(f"explorer: {message}\n")  # One write, so that the lines of ranks do not mix.
