"""The table that `Trace.influence` gives."""

import contextlib
import sys
from collections.abc import Iterable

import numpy as np
import pandas as pd

from explorer.graph.progress import ProgressLine


def influence(
    rows: Iterable[tuple[list[float], str | None]], height: int, width: int, note: str | None
) -> pd.DataFrame:
    """A row per position of the source. `attrs` has the reason for each row with an `<NA>`, which is also printed."""
    numbers, reasons = np.empty((height, width)), {}
    with contextlib.closing(ProgressLine()) as progress:
        for position, (moved, reason) in enumerate(rows):
            numbers[position] = moved
            if reason:
                reasons[position] = reason
            done = position + 1
            seconds_left = progress.seconds * (height - done) / done
            progress.show(f"influence: {done:,} of {height:,} positions, {seconds_left:,.0f} s left")
    columns = {at: pd.arrays.FloatingArray(column, np.isnan(column)) for at, column in enumerate(numbers.T.copy())}
    table = pd.DataFrame(columns, pd.RangeIndex(height, name="source"), pd.RangeIndex(width, name="target"))
    if reasons:
        table.attrs |= {"reason": next(iter(reasons.values())), "reasons": reasons}
        print(f"<NA> in {len(reasons)} of {height} rows. {table.attrs['reason']}", file=sys.stderr)
    if note:
        table.attrs["note"] = note
        print(note, file=sys.stderr)
    return table
