"""graphs=True sends the same launches as plain calls do, whenever it uses a graph."""

import dataclasses
import itertools
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fake_driver.tensors import empty, plain_tensors_on_gpu
from libraries import build_in_this_process, library_of, vector
from sample_kernels import add_one_with_host_descriptors, increment, scale, scaled

import cubin_launcher as cl

HOT = 32  # The call that makes the graph.
MAX_GRAPHS = 256
PER_THREAD_STREAM = 2

_streams = itertools.count(0x1000, 0x10)


@pytest.fixture(autouse=True)
def fresh(driver):
    """Graphs belong to a context, so in a new one there are none."""
    with driver.new_context(0):
        yield


def twice(x, y, factor):
    scale[(len(x) // 256,)](x, y, factor, len(x), BLOCK=256)
    increment[(len(x) // 128,)](y, len(x), 128)


def repeat(count, function, *args):
    for _ in range(count):
        function(*args)


def graphs_of(driver):
    return [launch.graph for launch in driver.launches]


def sent_by(driver, calls):
    driver.reset()
    calls()
    return [dataclasses.replace(launch, graph=0) for launch in driver.launches]


def test_new_pointers_and_scalars_arrive_in_every_call(driver):
    tensors = [empty(512) for _ in range(101)]

    def calls(function):
        return lambda: [function(*tensors[i : i + 2], i / 2) for i in range(100)]

    assert sent_by(driver, calls(cl.jit(twice))) == sent_by(
        driver, calls(cl.jit(graphs=True)(twice))
    )
    assert [bool(graph) for graph in graphs_of(driver)[::2]] == [i >= HOT for i in range(1, 101)]
    assert driver.count("cuGraphInstantiateWithFlags") == 1


def test_graphs_are_off_unless_asked_for(driver):
    repeat(2 * HOT, cl.jit(twice), empty(512), empty(512), 2.0)
    assert driver.count("cuStreamGetId") == driver.count("cuGraphLaunch") == 0


def test_only_nodes_that_changed_are_rewritten(driver):
    function, x, y = cl.jit(twice, graphs=True), empty(512), empty(512)
    repeat(HOT + 5, function, x, y, 2.0)
    assert driver.count("cuGraphExecKernelNodeSetParams") == 0
    function(x, y, 3.0)
    assert driver.count("cuGraphExecKernelNodeSetParams") == 1
    assert driver.launches[-2].params[2] == struct.pack("f", 3.0)


def test_descriptors_are_rewritten_too(driver):
    function = cl.jit(add_one_with_host_descriptors, graphs=True)
    repeat(HOT, function, empty(64, 32))
    for x in [empty(64, 32), empty(60, 32)]:
        function(x)
        sent = driver.launches[-1]
        assert sent.graph
        words = struct.unpack("16Q", sent.params[0])
        assert (words[0], words[6]) == (x.data_ptr(), len(x))


def test_each_grid_has_its_own_graph_and_a_rare_one_has_none(driver):
    function, x = cl.jit(twice, graphs=True), empty(256 * 99)
    for rare in range(4, 99):
        for blocks in (2, 3, rare):
            function(x[: 256 * blocks], x, 2.0)
    last = driver.launches[-6::2]
    assert [launch.grid[0] for launch in last] == [2, 3, 98]
    assert 0 == last[2].graph != last[0].graph != last[1].graph != 0


def test_an_empty_grid_is_no_node(driver):
    repeat(HOT, cl.jit(twice, graphs=True), empty(128), empty(128), 2.0)
    assert [launch.symbol for launch in driver.launches if launch.graph] == ["increment"]


def test_streams_never_share_a_graph(driver):
    function, x = cl.jit(twice, graphs=True), empty(512)
    for stream in [0x10, 0x20] * (HOT + 1):
        driver.set_torch_stream(stream)
        function(x, x, 2.0)
    pairs = {(launch.stream, launch.graph) for launch in driver.launches if launch.graph}
    assert len(pairs) == len(dict(pairs)) == len({graph for _, graph in pairs}) == 2


def test_threads_never_share_the_graph_of_their_default_streams(driver):
    function, x = cl.jit(twice, graphs=True), empty(512)

    def work():
        with cl.stream(PER_THREAD_STREAM):
            repeat(HOT, function, x, x, 2.0)

    for _ in range(2):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()
    assert len(set(graphs_of(driver)) - {0}) == 2


def test_threads_on_one_stream_keep_their_own_parameters(driver):
    function, stream = cl.jit(twice, graphs=True), next(_streams)
    tensors = [empty(512) for _ in range(8)]

    def work(index):
        with cl.stream(stream):
            repeat(200, function, tensors[index], tensors[index], float(index))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    sent = [launch for launch in driver.launches if launch.symbol == "scale"]
    assert any(launch.graph for launch in sent)
    expected = [[x.data_ptr(), x.data_ptr(), i] for i, x in enumerate(tensors)] * 200
    assert sorted(launch.unpack("QQfiQQ")[:3] for launch in sent) == sorted(expected)


def test_contexts_never_share_a_graph(driver):
    function, x = cl.jit(twice, graphs=True), empty(512)
    repeat(HOT, function, x, x, 2.0)
    with driver.new_context(0):
        repeat(HOT, function, x, x, 2.0)
    assert len(set(graphs_of(driver)) - {0}) == 2


def test_launches_are_plain_during_a_capture(driver):
    function, x = cl.jit(twice, graphs=True), empty(512)
    repeat(HOT, function, x, x, 2.0)
    driver.set_capturing(0)
    function(x, x, 2.0)
    assert [bool(graph) for graph in graphs_of(driver)[-4:]] == [True, True, False, False]


def test_graph_is_made_while_another_stream_captures(driver):
    driver.set_capturing(0x99)
    repeat(HOT, cl.jit(twice, graphs=True), empty(512), empty(512), 2.0)
    assert driver.launches[-1].graph
    assert driver.count("cuThreadExchangeStreamCaptureMode") == 2


def test_attributes_are_kept_and_tell_graphs_apart(driver):
    def wrapper(x, options):
        increment[(2,)](x, len(x), 128, **options)

    function, x = cl.jit(wrapper, graphs=True), empty(256)
    for options, attributes, has_graph in [
        ({}, {}, True),
        ({"launch_cooperative_grid": True}, {"cooperative": 1}, True),
        ({"num_ctas": 2}, {"cluster": [2, 1, 1], "spread": 1}, True),
        ({"launch_pdl": True}, {"dependent": 1}, False),
    ]:
        repeat(HOT, function, x, options)
        assert driver.launches[-1].attributes == attributes
        assert bool(driver.launches[-1].graph) == has_graph


def test_number_of_graphs_is_bounded_and_idle_ones_make_room(driver):
    function, x = cl.jit(twice, graphs=True), empty(256 * 700)
    before = driver.lib.fake_live_graphs()
    driver.set_capturing(0x99)
    driver.lib.fake_set_recording(False)
    for blocks in range(1, 700):
        repeat(HOT, function, x[: 256 * blocks], x, 2.0)
    assert driver.count("cuGraphInstantiateWithFlags") == 699
    assert driver.lib.fake_live_graphs() - before == 2 * MAX_GRAPHS  # Each and its executable.


def test_loop_over_more_graphs_than_fit_does_not_keep_rebuilding(driver):
    function, x = cl.jit(twice, graphs=True), empty(256 * 300)
    driver.lib.fake_set_recording(False)
    for part in [x[: 256 * blocks] for blocks in range(1, 300)] * 3 * HOT:
        function(part, x, 2.0)
    assert driver.count("cuGraphInstantiateWithFlags") == MAX_GRAPHS


@pytest.mark.parametrize(
    "call",
    [
        *("cuStreamGetId", "cuGraphCreate", "cuGraphAddKernelNode", "cuKernelGetFunction"),
        *("cuThreadExchangeStreamCaptureMode", "cuGraphInstantiateWithFlags"),
    ],
)
def test_failure_to_make_a_graph_launches_and_leaks_nothing(driver, call):
    function, x = cl.jit(twice, graphs=True), empty(512)
    repeat(HOT - 1, function, x, x, 2.0)
    before = driver.lib.fake_live_graphs()
    driver.reset()
    driver.fail_once(call, 2)
    with pytest.raises(cl.DriverError, match=f"{call} failed for .* CUDA_ERROR_OUT_OF_MEMORY"):
        function(x, x, 2.0)
    assert (driver.launches, driver.lib.fake_live_graphs()) == ([], before)
    function(x, x, 2.0)
    assert bool(driver.launches[-1].graph) == (call == "cuStreamGetId")  # No second attempt.


@pytest.mark.parametrize("call", ["cuGraphExecKernelNodeSetParams", "cuGraphLaunch"])
def test_call_after_a_failed_replay_has_its_own_parameters(driver, call):
    function, x, y = cl.jit(twice, graphs=True), empty(512), empty(512)
    repeat(HOT, function, x, x, 2.0)
    driver.fail_once(call)
    with pytest.raises(cl.DriverError, match=call):
        function(y, y, 2.0)
    for tensor in (y, x):
        function(tensor, tensor, 2.0)
        assert [sent.integers[0] for sent in driver.launches[-2:]] == [tensor.data_ptr()] * 2


@pytest.mark.parametrize(("size", "has_graph"), [(1024, True), (2**23, False)])
def test_graph_may_hold_more_than_eagers_peak_only_while_that_is_little(driver, size, has_graph):
    repeat(HOT, cl.jit(lambda x: scaled(scaled(scaled(scaled(x)))), graphs=True), empty(size))
    assert bool(driver.launches[-1].graph) == has_graph


def test_every_way_to_call_uses_graphs(driver, tmp_path):
    path = build_in_this_process(library_of(scaled, vector(512)), tmp_path)
    function, library, x = cl.jit(scaled, graphs=True), cl.load(path, graphs=True), empty(512)
    plain = torch.empty(512)
    with plain_tensors_on_gpu():
        for call, args, has_graph in [
            (function.ffi, [x], True),
            (pickle.loads(pickle.dumps(function)), [x], True),
            (cl.to_torch(function, "graphs::traced", [plain]), [plain], True),
            (cl.to_torch(library.f, "graphs::built"), [plain], True),
            (library.f, [x], True),
            (library.f.ffi, [x], True),
            (library.f_into, [x, empty(512), None], True),
            (library.f_into.ffi, [x, empty(512), None], True),
            (cl.load(path).f, [x], False),
        ]:
            driver.set_torch_stream(next(_streams))
            repeat(HOT, call, *args)
            assert bool(driver.launches[-1].graph) == has_graph, call


def test_jitting_again_keeps_the_option(driver):
    jitted, x = cl.jit(cl.jit(scaled, graphs=True)), empty(8)
    for _ in range(100):
        jitted(x)
    assert driver.launches[-1].graph


def test_option_must_be_a_bool():
    with pytest.raises(TypeError, match=r"jit\(\): 'graphs' must be True or False, got 8"):
        cl.jit(twice, graphs=8)
    with pytest.raises(TypeError, match=r"load\(\): 'graphs' must be True or False, got 'yes'"):
        cl.load("libops.so", graphs="yes")


def test_stream_of_a_green_context_gets_no_graph(driver):
    function, x = cl.jit(twice, graphs=True), empty(512)
    driver.lib.fake_set_green_stream(green := next(_streams))
    for stream, gets_graph in ((green, False), (next(_streams), True)):
        with cl.stream(stream):
            repeat(2 * HOT, function, x, x, 2.0)
        assert any(graphs_of(driver)) == gets_graph
