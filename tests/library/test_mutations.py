"""A damaged file is an error, never a crash or a hang. `--mutations N` asks for a longer run.

A checksum stops most damage, so plans and manifests are also altered under a repaired one.
"""

import collections
import faulthandler
import json
import random
import sys

import pytest
from fake_driver.tensors import empty
from sample_kernels import SAXPY
from stored import FORMATS, LIBRARY_1, LIBRARY_2, write_library

import cubin_launcher as cl
from cubin_launcher.cli.summary import summarize
from cubin_launcher.library.format import archive, tuning_record
from cubin_launcher.shim.loader import native

ODD_VALUES = [
    *(None, True, 0.5, "", "tensor", "mod", "é", [], {}, [0], [[]], {"min": 1}),
    *(-1, 0, 1, 2, 3, 7, 255, 2**31 - 1, 2**31, 2**63 - 1, -(2**63), 2**64),
]


@pytest.fixture
def trials(request):
    """Calls a function with a seeded generator for each trial, and counts what it returns."""

    def run(attempt):
        outcomes, seed = collections.Counter(), request.config.getoption("--mutation-seed")
        for number in range(request.config.getoption("--mutations")):
            print("trial", number)
            faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
            try:
                attempt(random.Random(f"{seed} {number}"))
                outcomes["accepted"] += 1
            except (ValueError, TypeError, cl.Error) as error:
                assert "; " in str(error), "an error must give a remedy"
                outcomes["refused"] += 1
            finally:
                faulthandler.cancel_dump_traceback_later()
        return outcomes

    return run


def damaged(data, rng):
    """As disks, transfers and editors do. Tables lie at the ends, so those are hit more often."""
    near_an_end = rng.choice([1, -1]) * rng.randrange(min(2048, len(data))) % len(data)
    at, count = (
        rng.choice([rng.randrange(len(data)), near_an_end]),
        rng.choice([1, 1, 2, 4, 8, 512]),
    )
    before, after = data[:at], data[at + count :]
    return rng.choice(
        [
            before + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            before + rng.choice([rng.randbytes(count), bytes(count), b"\xff" * count]) + after,
            before + rng.randbytes(count) + data[at:],
            before + after,
            before,
        ]
    )


def altered(text, rng):
    """JSON with one to three of its values replaced, dropped or repeated."""
    root = json.loads(text)
    for _ in range(rng.randint(1, 3)):
        places, pending = [], [root]
        while pending:
            node = pending.pop()
            keys = list(node) if isinstance(node, dict) else range(len(node))
            places += [(node, key) for key in keys]
            pending += [node[key] for key in keys if isinstance(node[key], (dict, list))]
        (node, key), (other, other_key) = rng.choice(places), rng.choice(places)
        nearby = node[key] + rng.choice([-1, 1]) if type(node[key]) is int else other[other_key]
        if rng.random() < 0.1:
            del node[key]
        else:
            node[key] = json.loads(json.dumps(rng.choice([rng.choice(ODD_VALUES), nearby])))
    return json.dumps(root).encode()


def use(path):
    """All that reads a library and launches nothing."""
    ops = cl.load(path)
    ops.mixed_resolve(empty(48), 2.0), ops.bumped_resolve((4096,)), ops.tile_resolve((16, 32))
    ops.preload(0)


def test_damaged_library_is_refused_or_unchanged(driver, trials, tmp_path):
    whole = archive.read_archive(LIBRARY_1)
    original = LIBRARY_1.read_bytes()

    def attempt(rng):
        (path := tmp_path / "libops.so").write_bytes(damaged(original, rng))
        assert archive.read_archive(path).data.partition(b"\n")[2] == whole.data.partition(b"\n")[2]
        use(path)

    assert trials(attempt)["refused"]


def test_damaged_section_is_refused_by_the_runtime_of_a_cpp_host(driver, trials):
    section = archive.read_archive(LIBRARY_1).data

    def attempt(rng):
        opened = native().ffi.open_library(data := damaged(section, rng))
        assert data.partition(b"\n")[2] == section.partition(b"\n")[2]
        native().ffi.library_preload(opened)(0)

    assert trials(attempt)["refused"]


@pytest.mark.parametrize("kind", ["plan", "manifest"])
def test_altered_part_is_refused_or_read(driver, trials, tmp_path, kind):
    parts = archive.read_archive(LIBRARY_1).parts
    plans = [name for name, part in parts.items() if part.startswith(b'{"format":1')]

    def attempt(rng):
        name = rng.choice(plans) if kind == "plan" else "manifest"
        part = rng.choice([altered] * 4 + [damaged])(parts[name], rng)
        path = write_library(tmp_path / "libops.so", archive.pack({**parts, name: part}))
        try:
            use(path)
        except AttributeError as error:
            assert "the library has no function" in str(error)
        summarize(archive.read_archive(path))

    assert len(trials(attempt)) == 2


def test_altered_relation_or_choice_is_refused_or_read(driver, trials, tmp_path):
    parts = archive.read_archive(LIBRARY_2).parts

    def attempt(rng):
        packed = archive.pack({**parts, "manifest": altered(parts["manifest"], rng)}, 2)
        resolve = native().ffi.library_function(native().ffi.open_library(packed), 0, 2, False)
        resolve((4,), (6, 4), True, "FAST", "int8", (4,))

    assert len(trials(attempt)) == 2


def test_deep_nesting_is_refused(driver, tmp_path):
    parts = archive.read_archive(LIBRARY_1).parts
    for name in ("manifest", *[k for k, v in parts.items() if v.startswith(b'{"format":1')][:1]):
        section = archive.pack({**parts, name: b"[" * 1_000_000})
        with pytest.raises(ValueError, match="nested too deeply"):
            native().ffi.library_preload(native().ffi.open_library(section))(0)
        with pytest.raises(ValueError, match="build or copy it again"):
            use(write_library(tmp_path / "libops.so", section))


def test_damaged_cubin_is_refused_or_read(trials, build_dir):
    whole = cl.cuda_kernel(SAXPY, "saxpy").compile("sm_90").data

    def attempt(rng):
        kernel = cl.load_kernel(
            damaged(whole, rng), "saxpy", signature="float, float*, float*, int"
        )
        assert kernel.compile("sm_90").layout.parameter_sizes == (4, 8, 8, 4)

    assert len(trials(attempt)) == 2


def test_damaged_tuning_record_is_refused_or_read(trials, tmp_path):
    whole = (FORMATS / "tuning-1.json").read_bytes()

    def attempt(rng):
        (path := tmp_path / "record.json").write_bytes(rng.choice([altered, damaged])(whole, rng))
        assert all(isinstance(entry.config, dict) for entry in tuning_record.read_record(path))

    assert len(trials(attempt)) == 2
