"""The text of a patch's report."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..callables.lessons import Counts

_HEADINGS = Counts("calls", "in Python", "traces", "real calls")  # type: ignore[arg-type]


class Row(NamedTuple):
    name: str
    counts: Counts
    notes: Iterable[str]


def describe(rows: Sequence[Row], uncalled: int) -> str:
    width = max(map(len, ["function", *(row.name for row in rows)]))
    lines = ["function".ljust(width) + "".join(f"{heading:>12}" for heading in _HEADINGS)]
    for name, counts, notes in rows:
        lines.append(name.ljust(width) + "".join(f"{count:>12,}" for count in counts))
        lines += (f"    {note}" for note in notes)
    calls, plain = (sum(row.counts[column] for row in rows) for column in (0, 1))
    total = (
        f"{calls - plain:,} of {calls:,} calls were native. Patched but not called: {uncalled:,}."
    )
    return "\n".join([*(lines if rows else ()), total])
