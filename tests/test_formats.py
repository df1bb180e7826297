"""What earlier releases stored still opens, whole. Add to tests/formats; never change a file."""

import runpy
import struct

import pytest
import torch
from fake_driver.tensors import empty
from libraries import command_line, target_in
from stored import FORMATS, LIBRARY_1, LIBRARY_2, write_library

import cubin_launcher as cl
from cubin_launcher.integrations.tensorrt import node_attribute
from cubin_launcher.library.format import archive


def test_library_1_makes_its_launches_and_results(driver):
    ops, x = cl.load(LIBRARY_1), empty(48)
    y, rest = ops.mixed(x, 6.25)
    _, mix = driver.launches
    assert (mix.symbol[:6], mix.grid, mix.block) == ("_Z3mix", (24, 1, 1), (32, 1, 1))
    assert mix.attributes == {"cluster": [2, 1, 1]}
    assert mix.params[1:] == [
        struct.pack("ii", 1, 2),
        struct.pack("f", 2.5),
        struct.pack("q", 48 % 7),
        struct.pack("Q", y.data_ptr()),
    ]
    assert driver.count("cuMemsetD8Async") == 1
    assert (rest.pop("rest").data_ptr(), rest) == (y.data_ptr() + 4, {"n": 48, "mode": "fast"})

    ops.bumped(empty(4096))
    ops.tile(empty(16, 32))
    *_, bump, tile = driver.launches
    assert (bump.symbol, bump.grid) == ("bump", (64, 1, 1))
    assert (tile.symbol, len(tile.params[0])) == ("copy_tile", 128)


def test_library_1_resolves_and_runs_into_the_callers_memory(driver):
    ops = cl.load(LIBRARY_1)
    answer = ops.mixed_resolve((48,), 1.0)
    assert [*map(tuple, answer["shapes"])] == [(48,), (47,)]
    y, rest, workspace = empty(48), empty(47), empty(answer["workspace_bytes"], dtype=torch.uint8)
    ops.mixed_into(empty(48), 1.0, y, rest, workspace)
    assert driver.launches[-1].integers[:2] == [rest.data_ptr(), y.data_ptr() + 4]
    with pytest.raises(ValueError, match="n from 16 to 4096 and a multiple of 16"):
        ops.bumped(empty(17))


def test_library_1_serves_the_adapters_and_the_command_line(driver):
    op = cl.to_torch(cl.load(LIBRARY_1).mixed, "formats::mixed")
    assert op(empty(32), 1.0)[1]["rest"].shape == (31,)
    assert "mixed(x: float32[n], factor: float)" in command_line("inspect", LIBRARY_1).stdout


def test_library_2_has_its_relations_choices_and_optional_tensor(driver):
    ops, starts, x = cl.load(LIBRARY_2), empty(4, dtype=torch.int32), empty(6, 12)[:, :4]
    for flag, bias, sent in [(True, None, 2), (False, empty(4), 1)]:
        result = ops.noted(starts, x, flag, "quick", torch.int8, bias)
        assert (result.shape, result.dtype) == ((3,), torch.int8)
        assert driver.launches[-1].integers[1:] == [12, sent, 5]
    with pytest.raises(ValueError, match=r"2 \* batch as the size of axis 0, which could be 6"):
        ops.noted(starts, x[:4], True, "FAST", "int8")


def test_tuning_record_1_chooses_its_config(build_here, tmp_path):
    defined, library = runpy.run_path(FORMATS / "ops.py", run_name="__ops__"), cl.Library("ops")
    library.add("f", defined["bumped"], defined["vector"])
    build_here(library, tuning=FORMATS / "tuning-1.json", tune=False)
    (choice,) = target_in(tmp_path)["autotuned"].values()
    assert (choice["tuned"], [config["BLOCK"] for config in choice["chosen"]]) == (True, [64])


def test_tensorrt_node_1_gives_its_arguments():
    stored = (
        b'{"format": 1, "values": [{}, [{}, {}], null, 1e-06, [3, 4], "llama", true, '
        b'{"dtype": "bfloat16"}], "unused_outputs": 2}'
    )
    expected = ["x", ["y", "z"], None, 1e-6, [3, 4], "llama", True, torch.bfloat16]
    assert node_attribute.decode(stored, "xyz") == (expected, 2)
    with pytest.raises(cl.Error, match="got 2; upgrade"):
        node_attribute.decode(stored.replace(b"1", b"2", 1), "xyz")


def test_later_library_or_plan_says_to_upgrade(driver, tmp_path):
    stored = archive.read_archive(LIBRARY_1)
    later = stored.data.replace(b'"format": 1', b'"format": 99', 1)
    with pytest.raises(cl.Error, match="library format 99.*upgrade"):
        cl.load(write_library(tmp_path / "a.so", later))
    parts = {k: v.replace(b'{"format":1,', b'{"format":99,') for k, v in stored.parts.items()}
    with pytest.raises(ValueError, match="format 99; upgrade"):
        cl.load(write_library(tmp_path / "b.so", archive.pack(parts))).bumped(empty(16))
