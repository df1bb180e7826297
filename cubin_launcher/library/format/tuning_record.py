"""The tuning record: a small JSON file that carries the winning configs to builds with no GPU."""

import contextlib
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ... import disk_cache, limits
from ...errors import Error

FORMAT = 1

_OPENING, _CLOSING = f'{{"format": {FORMAT}, "tuned": [', "]}"


class Tuned(NamedTuple):
    arch: str
    kernel: str
    key: list[Any]  # Triton's autotune key, which holds the user's own values.
    config: dict[str, object]
    gpu: str


_FIELD_TYPES = {"arch": str, "kernel": str, "key": list, "config": dict, "gpu": str}
_TYPE_NAMES = {str: "text", list: "a list", dict: "an object"}

# Deleting a list's last line leaves such a comma. JSON strings hold no newline, so none can match.
_LEFT_OVER_COMMA = re.compile(r",(?=[ \t]*\n\s*[\]}])")
_NEXT_VALUE = re.compile(r"[^\s,]")


def read_record(path: Path) -> list[Tuned]:
    """Returns the winners in a record, or [] if the file is missing or empty. Raises on damage."""
    if not path.exists():
        return []
    contents = limits.read_file(path)
    text = io.TextIOWrapper(io.BytesIO(contents), json.detect_encoding(contents), "replace").read()
    if not text.strip():
        return []

    def damaged(cause: str, position: int) -> Error:
        number = text.count("\n", 0, position) + 1
        line = text.split("\n")[number - 1].strip()
        return Error(
            f"the tuning record {path} is damaged in line {number}: {cause}, got "
            f"{line[:60] + '...' * (len(line) > 60)!r}; mend that line, or delete the file and "
            "tune again on a GPU"
        )

    try:
        record = json.loads(_LEFT_OVER_COMMA.sub(" ", text))
    except json.JSONDecodeError as error:
        raise damaged(*_explain_syntax(text, error)) from error
    except (ValueError, RecursionError) as error:  # A huge number, or endless nesting.
        raise damaged(str(error), 0) from error
    if isinstance(record, dict) and record.get("format", FORMAT) != FORMAT:
        raise Error(
            f"the tuning record {path} has format {record['format']!r}, and this release reads "
            f"{FORMAT}; upgrade cubin_launcher"
        )
    if not (isinstance(record, dict) and "format" in record and type(record.get("tuned")) is list):
        raise damaged(f"it must start with {_OPENING}", 0)
    for index, entry in enumerate(record["tuned"]):
        if cause := _damage_in(entry):
            raise damaged(cause, _position_of_entry(_LEFT_OVER_COMMA.sub(" ", text), index))
    return [Tuned(**entry) for entry in record["tuned"]]


def _explain_syntax(text: str, error: json.JSONDecodeError) -> tuple[str, int]:
    """Returns the cause of a syntax error in plain words, and its position in `text`."""
    before, after = text[: error.pos].rstrip(), text[error.pos :]
    if not after.strip():
        return f"it ends early, without {_CLOSING}", len(before)
    if error.msg == "Extra data" and '"tuned"' not in before:
        return f"it must start with {_OPENING}", 0
    if error.msg.startswith("Expecting ','") and after.startswith("{") and before.endswith("}"):
        return "an entry that another follows must end with a comma", len(before)
    return f"it is not JSON from column {error.colno} on ({error.msg})", error.pos


def _damage_in(entry: object) -> str | None:
    if not isinstance(entry, dict):
        return "an entry must be an object"
    if unknown := [name for name in entry if name not in _FIELD_TYPES]:
        return f"an entry has the fields {', '.join(_FIELD_TYPES)}, and no {unknown[0]!r}"
    for name, kind in _FIELD_TYPES.items():
        if not isinstance(entry.get(name), kind):
            return f"an entry must have {_TYPE_NAMES[kind]} as its {name!r}"
    return None


def _position_of_entry(text: str, index: int) -> int:
    position = opening.end() if (opening := re.search(r'"tuned"\s*:\s*\[\s*', text)) else 0
    with contextlib.suppress(ValueError):  # The match may be a nested "tuned", not the list.
        for _ in range(index):
            end = json.JSONDecoder().raw_decode(text, position)[1]
            position = value.start() if (value := _NEXT_VALUE.search(text, end)) else end
    return position


def write_record(path: Path, winners: Sequence[Tuned]) -> None:
    """Writes the winners sorted and one to a line, so that a diff of the file is easy to read."""
    lines = ",\n".join(sorted(f"  {json.dumps(winner._asdict())}" for winner in winners))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        disk_cache.publish({path: f"{_OPENING}\n{lines}\n{_CLOSING}\n".encode()})
    except OSError as error:
        raise Error(
            f"cannot write the tuning record {path}: {error.strerror}; make room there, or choose "
            "another file with tuning="
        ) from error
