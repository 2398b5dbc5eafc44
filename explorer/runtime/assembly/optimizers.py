"""A recording's optimizers as records, with their parameters by name."""

from collections import defaultdict

from explorer.graph.model import Optimizer, Site, Update
from explorer.runtime.assembly.calls import CallTree
from explorer.runtime.core.paths import text_of
from explorer.runtime.core.source import source_of
from explorer.runtime.recording.log import RecordingLog
from explorer.runtime.recording.records import (
    MISSPELLINGS,
    FrameRecord,
    OptimizerRecord,
    OptimizerStep,
    OwnerRecord,
    enclosing_frames,
)


def optimizers_of(log: RecordingLog, tree: CallTree) -> tuple[Optimizer, ...]:
    """The optimizers that stepped, or that hold a parameter of a module that ran."""
    if not log.optimizers:
        return ()
    names = {address: text_of(state.paths[0]) for address, state in log.states.records.items()}
    steps: dict[OwnerRecord, list[OptimizerStep]] = defaultdict(list)
    for step in log.steps:
        steps[step.optimizer].append(step)
    marked_modules = [
        (text_of(owner.path), name)
        for owner, settings in log.states.settings
        for name in ("requires_grad", *MISSPELLINGS)
        if settings.get(name) is False
    ]

    def site_id(site: Site | None) -> int | None:
        return None if site is None else tree.site_id(site)

    def optimizer(record: OptimizerRecord) -> Optimizer:
        # Models that the code built one after another share names, so a name counts twice only by one address.
        addresses = {names[address]: address for address in record.parameters if address in names}
        held = tuple(names[at] for at in record.parameters if at in names and addresses[names[at]] == at)
        marks = {
            name: f"{path}.{mark}" for path, mark in marked_modules for name in held if name.startswith(f"{path}.")
        }
        marks |= {names[at]: f"{names[at]}.{mark}" for at, mark in record.misspelt.items() if at in names}
        scheduler, site = record.scheduler or (None, None)
        own = zip(steps[record.owner], record.rates, strict=False)
        return Optimizer(
            name=text_of(record.owner.path),
            type=record.owner.type,
            parameters=held,
            updates=tuple(Update(step.moment, rate, site_id(_user_site(step.frame))) for step, rate in own),
            initial_rate=record.initial_rate,
            has_state=record.has_state,
            has_weight_decay=record.has_weight_decay,
            frozen=tuple(sorted(names[address] for address in record.frozen if address in names)),
            marked_frozen=tuple(marks.items()),
            scheduler=scheduler,
            scheduler_site=site_id(site),
        )

    return tuple(each for each in map(optimizer, log.optimizers) if each.updates or each.parameters)


def _user_site(frame: FrameRecord) -> Site | None:
    """The innermost line of the user's code that led to a frame."""
    for callee in enclosing_frames(frame):
        if callee.parent is not None and callee.parent.code.origin == "user":
            return source_of(callee.parent.code.code).expression(callee.called_at).site
    return None
