"""How a kind of finding is declared, and how a check's reports become `Finding`s.

The checks that need only the graph are in `analysis/findings/checks/`. Those that need the recorder's log are in
`runtime/assembly/findings.py`, and their findings are saved with the graph.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVarTuple, get_args

from explorer.graph.flow import module_of, user_site
from explorer.graph.model import DeclaredCause, DeclaredKind, Finding, Graph, Severity

_Inputs = TypeVarTuple("_Inputs")
# What a trace must have for a check to run. A check that could find nothing without it must not count as passed.
Requirement = Literal[
    "run",  # the code ran, on real or fake tensors; a program that was read from a file did not
    "backward",  # backward was recorded to its end, or was refused
    "step",  # an optimizer stepped, or the code updated the weights by hand
    "optimizer",  # a `torch.optim` optimizer stepped, and its settings were recorded
    "two_backwards",
    "two_updates",  # one line stepped an optimizer twice
    "three_updates",  # optimizers stepped three times in all
    "three_steps",  # of `Graph.steps`, which may also be calls of a model
    "statistics",
    "check",  # it was recorded with `check=True`
]
REQUIREMENTS: tuple[Requirement, ...] = get_args(Requirement)
# Findings of equal severity are listed in this order, so that a likely cause comes before its effects.
Topic = Literal["failure", "values", "leaks", "modes", "loss", "gradients", "update", "memory", "speed", "recording"]
TOPICS: tuple[Topic, ...] = get_args(Topic)
# The topics whose kinds are listed as passed or not checked, with the names that the user sees.
FAMILIES: dict[Topic, str] = {
    "values": "NaNs and scales",
    "leaks": "leaks",
    "modes": "train and eval modes",
    "loss": "losses and labels",
    "gradients": "gradient flow",
    "update": "updates",
    "memory": "memory",
}


class Report(NamedTuple):
    """What a check yields: a finding without its kind. `is_benign` lowers the kind's severity to `info`."""

    message: str
    subject: str | None = None
    cause: str | None = None
    op: int | None = None
    module: str | None = None
    site: int | None = None
    is_benign: bool = False


_Check = Callable[[*_Inputs], Iterable[Report]]


def report_at(
    graph: Graph, op: int, message: str, subject: str | None, cause: str | None = None, *, is_benign: bool = False
) -> Report:
    """A report that points at an operator, its module and the user's line."""
    return Report(message, subject, cause, op, module_of(graph, op), user_site(graph, op), is_benign)


def is_nan_stop(finding: Finding) -> bool:
    """Whether a finding says that `until="nan"` stopped at a step that is not finite."""
    return finding.kind == "stopped" and finding.cause == "nan"


@dataclass(frozen=True)
class FindingKind:
    """The declaration of one kind of finding. The manual's table is generated from these."""

    name: str
    severity: Severity
    summary: str  # for the manual, in Markdown
    topic: Topic = "recording"
    needs: tuple[Requirement, ...] = ()
    causes: Mapping[Any, str] | None = field(default_factory=dict)  # each one's meaning; None allows any text
    per_parameter: bool = False  # each finding is about one parameter, and those with one cause are shown together
    observations: tuple[str, ...] = ()  # it counts as passed only if no observation of these names was skipped
    explains: tuple[str, ...] = ()  # kinds that would only repeat its warning, and are then left out

    def finding(self, report: Report) -> Finding:
        """The finding for a report. Raises ValueError for a cause that this kind does not declare."""
        if report.cause is not None and self.causes is not None and report.cause not in self.causes:
            raise ValueError(f"`{self.name}` has no cause {report.cause!r}. It declares {list(self.causes)}.")
        return Finding(
            kind=DeclaredKind(self.name),
            severity="info" if report.is_benign else self.severity,
            message=report.message,
            subject=report.subject,
            cause=None if report.cause is None else DeclaredCause(report.cause),
            op=report.op,
            module=report.module,
            site=report.site,
        )


KINDS: dict[str, FindingKind] = {}


def declare(kind: FindingKind) -> FindingKind:
    """Adds a kind to `KINDS`."""
    if KINDS.setdefault(kind.name, kind) is not kind:
        raise ValueError(f"The kind `{kind.name}` is declared twice.")
    return kind


class CheckRegistry(Generic[*_Inputs]):
    """Checks that all take the same arguments. Each is a function that yields the reports of one kind."""

    def __init__(self) -> None:
        self._checks: list[tuple[FindingKind, _Check[*_Inputs]]] = []

    def register(self, kind: FindingKind) -> Callable[[_Check[*_Inputs]], _Check[*_Inputs]]:
        """A decorator that declares a kind and registers its check."""

        def add(check: _Check[*_Inputs]) -> _Check[*_Inputs]:
            self._checks.append((declare(kind), check))
            return check

        return add

    def run(self, *given: *_Inputs, is_met: Callable[[Requirement], bool] = lambda _: True) -> Iterator[Finding]:
        """The findings of each check whose requirements are met, by topic and then in order of registration."""
        for kind, check in sorted(self._checks, key=lambda entry: TOPICS.index(entry[0].topic)):
            if all(map(is_met, kind.needs)):
                try:
                    yield from map(kind.finding, check(*given))
                except Exception as fault:  # the other checks' findings still hold
                    message = f"The check for `{kind.name}` failed with {fault!r}."
                    warnings.warn(message, RuntimeWarning, stacklevel=1)
                    yield CHECK_ERROR.finding(Report(message, kind.name))


CHECK_ERROR = declare(FindingKind("check_error", "info", "The check for the kind `subject` itself failed."))
# These two say how a graph was made, so no check looks for them.
META = declare(FindingKind("meta", "info", "The trace was made from [shapes alone](shapes.md), for the device named."))
PROGRAMS = declare(FindingKind("programs", "info", "The `.pt2` file holds several programs, and one is shown."))
