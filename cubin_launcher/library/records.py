"""The tuning record: a small JSON file that carries the winning configs to builds with no GPU."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import limits, store
from ..errors import Error
from ..launches.sites import Candidate, Site

FORMAT = 1


class Tuned(NamedTuple):
    arch: str
    kernel: str
    key: list[Any]
    config: dict[str, Any]
    gpu: str


def read_record(path: Path) -> list[Tuned]:
    """Empty if there is no such file."""
    if not path.exists():
        return []
    contents = limits.read_file(path)
    try:
        record = json.loads(contents)
        version = record["format"]
        entries = [Tuned(**entry) for entry in record["tuned"]] if version == FORMAT else []
        if any([*map(type, entry)] != [str, str, list, dict, str] for entry in entries):
            raise TypeError("a field has the wrong type")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Error(
            f"the tuning record {path} is damaged ({error!r}); restore it, or delete it and tune "
            "again on a GPU"
        ) from error
    if version != FORMAT:
        raise Error(
            f"the tuning record {path} has format {version!r}, and this release reads {FORMAT}; "
            "upgrade cubin_launcher"
        )
    return entries


def write_record(path: Path, entries: Sequence[Tuned]) -> None:
    """Sorted, one entry a line, so that changes read well in a review."""
    lines = ",\n".join(sorted(f"  {json.dumps(entry._asdict())}" for entry in entries))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        store.publish({path: f'{{"format": {FORMAT}, "tuned": [\n{lines}\n]}}\n'.encode()})
    except OSError as error:
        raise Error(
            f"cannot write the tuning record {path}: {error.strerror}; make room there, or choose "
            "another file with tuning="
        ) from error


def plain(value: Any) -> Any:
    """A key or a config's value as JSON holds it. Numbers may stay symbolic."""
    if isinstance(value, (tuple, list)):
        return [plain(item) for item in value]
    if value is None or isinstance(value, (int, float, str)):
        return value
    return getattr(value, "__name__", None) or str(value)


def config_fields(config: Any) -> dict[str, Any]:
    return {name: plain(value) for name, value in config.all_kwargs().items()}


def kernel_name(site: Site) -> str:
    """With its module, unless that is the building file, whose name depends on how it is run."""
    function = site.tuner.base_fn
    return f"{function.__module__}." * (function.__module__[:2] != "__") + str(function.__name__)


def nearest(site: Site, key: list[Any], entries: Sequence[Tuned]) -> Candidate | None:
    """The candidate that won at the key nearest to `key`, taking its numbers from first to last.

    A symbolic number is only compared with a few bounds, so one choice serves a range of sizes.
    """
    candidates = [(config_fields(candidate.config), candidate) for candidate in site.candidates]
    options = [
        (entry.key, candidate)
        for entry in entries
        if entry.kernel == kernel_name(site) and len(entry.key) == len(key)
        for fields, candidate in candidates
        if fields == entry.config and all(map(_is_comparable, key, entry.key))
    ]
    for position, value in enumerate(key):
        if _is_number(value) and len({id(candidate) for _, candidate in options}) > 1:
            tuned = _nearest_number(value, sorted({own[position] for own, _ in options}))
            options = [option for option in options if option[0][position] == tuned]
    return options[0][1] if options else None


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _is_comparable(ours: Any, tuned: Any) -> bool:
    return _is_number(tuned) if _is_number(ours) else bool(ours == tuned)


def _nearest_number(value: Any, ordered: Sequence[Any]) -> Any:
    """By ratio, since sizes are."""
    for below, above in itertools.pairwise(ordered):
        if value <= int((below * above) ** 0.5 if below > 0 else (below + above) / 2):
            return below
    return ordered[-1]
