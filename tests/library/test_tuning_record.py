"""A tuning record after a person has edited it."""

import itertools
import json

import pytest
from stored import FORMATS

import cubin_launcher as cl
from cubin_launcher.library.format.tuning_record import Tuned, read_record, write_record

ENTRIES = [Tuned("sm_90", "k", [n, ",\n]"], {"BLOCK": 2 * n}, "H100, ]") for n in (1, 2, 3)]


@pytest.fixture
def record(tmp_path):
    write_record(tmp_path / "record.json", ENTRIES)
    return tmp_path / "record.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \n\n"])
def test_any_entries_can_be_deleted(record, encoding, line_end):
    first, *lines, last = record.read_text().splitlines()
    for kept in itertools.product([False, True], repeat=len(lines)):
        text = line_end.join([first, *itertools.compress(lines, kept), last])
        record.write_bytes(text.encode(encoding))
        assert read_record(record) == [*itertools.compress(ENTRIES, kept)]


def test_last_entry_can_be_deleted_after_a_formatter_ran(record):
    lines = json.dumps(json.loads(record.read_text()), indent=2).splitlines()
    last = max(number for number, line in enumerate(lines) if line == "    {")
    record.write_text("\n".join(lines[:last] + lines[-2:]))
    assert read_record(record) == ENTRIES[:2]


def test_last_entry_of_the_first_format_can_be_deleted(record):
    lines = (FORMATS / "tuning-1.json").read_text().splitlines()
    record.write_text("\n".join(lines[:-2] + lines[-1:]))
    assert read_record(record) == read_record(FORMATS / "tuning-1.json")[:-1]


def test_emptied_file_has_no_entries(record):
    record.write_text("\n")
    assert read_record(record) == []


@pytest.mark.parametrize(
    ("number", "edit", "message"),
    [
        (1, lambda line: "", "line 1: it must start with"),
        (1, lambda line: '{"tuned": [', "line 1: it must start with"),
        (5, lambda line: "", r"line 4: it ends early, without \]\}"),
        (2, lambda line: line[:-1], "line 2: an entry that another follows must end with a comma"),
        (
            3,
            lambda line: "<<<<<<< HEAD",
            "line 3: it is not JSON from column 1 .*got '<<<<<<< HEAD'",
        ),
        (3, lambda line: line.replace("4}", "4,}"), "line 3: it is not JSON from column"),
        (4, lambda line: line.replace('"gpu"', '"GPU"'), "line 4: .* and no 'GPU'"),
        (3, lambda line: line.replace('"k"', "7"), "line 3: .* must have text as its 'kernel'"),
        (4, lambda line: "7", "line 4: an entry must be an object"),
    ],
)
def test_damage_is_named_with_its_line_and_cause(record, number, edit, message):
    lines = record.read_text().splitlines()
    lines[number - 1] = edit(lines[number - 1])
    record.write_text("\n".join(lines))
    with pytest.raises(cl.Error, match=f"record.json is damaged in {message}"):
        read_record(record)
