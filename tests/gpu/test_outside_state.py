"""Modules and other outside state, with what the kernels compute compared to eager."""

import copy
import dataclasses
import pickle
import types

import corpus
import pytest
import torch
import triton
from fla.modules import RMSNorm, ShortConvolution
from liger_kernel.transformers.rms_norm import LigerRMSNorm
from sample_kernels import scale, scaled

import cubin_launcher as cl

WIDTH = 256


@pytest.fixture(autouse=True)
def without_gradients():
    corpus.shorten_autotuning()
    with torch.no_grad():
        yield


def randomized(module):
    for parameter in module.parameters():
        parameter.normal_()
    return module


def change_setting(module):
    for name, value in {"variance_epsilon": 0.5, "eps": 0.5, "activation": None}.items():
        if hasattr(module, name):
            setattr(module, name, value)


CHANGES = [
    lambda module: None,
    lambda module: module.eval(),
    lambda module: module.weight.mul_(2),
    change_setting,
    lambda module: module.to(torch.bfloat16),
    lambda module: module.load_state_dict(
        {k: -v for k, v in module.state_dict().items()}, assign=True
    ),
    lambda module: module.register_forward_pre_hook(double_input),
    lambda module: module.train().float(),
]


def double_input(module, args):
    return args[0] * 2


@pytest.mark.parametrize(
    "make", [LigerRMSNorm, RMSNorm, lambda width: ShortConvolution(width, 4, bias=True)]
)
def test_module_matches_eager_through_changes(make):
    plain = randomized(make(WIDTH).cuda())
    jitted = cl.jit(copy.deepcopy(plain))

    def compare(module):
        for length in (3, 40, 40):
            x = torch.randn(2, length, WIDTH, device="cuda", dtype=plain.weight.dtype)
            traces = module.trace_count
            torch.testing.assert_close(module(x), plain(x), rtol=0, atol=0)
        assert module.trace_count == traces > 0

    for change in CHANGES:
        change(plain), change(jitted)
        compare(jitted)
    copies = copy.deepcopy(jitted), pickle.loads(pickle.dumps(jitted))
    jitted.weight.zero_()
    for each in copies:
        compare(each)


def test_convolution_decodes_with_its_cache():
    plain = randomized(ShortConvolution(WIDTH, 4).cuda())
    jitted, caches = cl.jit(plain), [torch.zeros(2, WIDTH, 4, device="cuda") for _ in "ab"]
    for x in torch.randn(6, 2, 1, WIDTH, device="cuda"):
        ours, theirs = (
            module(x, cache=cache, output_final_state=True)
            for module, cache in zip((jitted, plain), caches, strict=True)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert jitted.trace_count <= 2 and caches[0].any()


def test_one_decorated_method_serves_32_layers():
    class Layer(LigerRMSNorm):
        forward = cl.jit(LigerRMSNorm.forward)

    x = torch.randn(8, WIDTH, device="cuda")
    for layer in [randomized(Layer(WIDTH, eps=n / 100).cuda()) for n in range(1, 33)]:
        assert torch.equal(layer(x), LigerRMSNorm.forward(layer, x))
    assert Layer.forward.trace_count <= 2  # Liger's first call fills its registry.


@dataclasses.dataclass
class Step:
    values: torch.Tensor
    rate: float


@pytest.mark.parametrize("graphs", [False, True])
def test_growing_cache_and_a_new_object_in_each_step(graphs):
    def append(cache, step):
        keys = step.values.new_empty(len(cache.keys) + len(step.values))
        keys[: len(cache.keys)] = cache.keys
        keys[len(cache.keys) :] = scaled(step.values, step.rate * cache.steps)
        cache.keys, cache.steps = keys, cache.steps + 1

    jitted = cl.jit(append, graphs=graphs)
    ours, theirs = (types.SimpleNamespace(keys=torch.ones(2).cuda(), steps=0) for _ in "ab")
    for n in range(60):
        step = Step(torch.randn(2 + n % 3, device="cuda"), n / 7)
        jitted(ours, step), append(theirs, step)
    assert torch.equal(ours.keys, theirs.keys) and ours.steps == 60 and jitted.trace_count == 1


def test_tuning_leaves_an_outside_tensor_as_one_launch_does():
    configs = [triton.Config({"BLOCK": block}) for block in (64, 128)]
    tuned, table = triton.autotune(configs, key=[])(scale), torch.ones(128, device="cuda")
    jitted = cl.jit(lambda: tuned[(2,)](table, table, 2.0, len(table)) and None)
    jitted(), jitted()
    assert table.tolist() == [4.0] * 128


def test_legacy_tensor_types_and_the_gpus_generator():
    x = torch.ones(4, device="cuda")
    kinds = torch.cuda.FloatTensor, torch.FloatTensor, torch.cuda.HalfTensor
    assert cl.jit(lambda x: [isinstance(x, kind) for kind in kinds])(x) == [True, False, False]
    offset = cl.jit(lambda x: torch.cuda.default_generators[0].get_offset())
    for _ in range(3):
        assert offset(x.normal_()) == torch.cuda.default_generators[0].get_offset()


def test_questions_about_the_gpu_leave_no_check():
    def wrapper(x):
        driver = triton.runtime.driver.active
        count = driver.utils.get_device_properties(x.device.index)["multiprocessor_count"]
        with torch.cuda.device(x.device), torch.autocast("cuda", enabled=False):
            return (
                count,
                torch.cuda.get_device_properties(x.device).major,
                torch.cuda.current_device(),
            )

    jitted, x = cl.jit(wrapper), torch.ones(4, device="cuda")
    assert jitted(x) == jitted(x) == wrapper(x) and jitted.trace_count == 1
    assert "repeated" not in jitted.explain() and "properties" not in jitted.explain()


def test_inductor_follows_a_changed_global():
    settings = {"factor": 2.0}
    jitted, x = cl.jit(lambda x: scaled(x, settings["factor"])), torch.ones(64, device="cuda")
    compiled = torch.compile(lambda x: jitted(x) + 1, fullgraph=True)
    for settings["factor"] in (2.0, 5.0, 2.0):
        assert compiled(x).tolist() == [settings["factor"] + 1] * 64


def test_hugging_faces_output_class():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    x = torch.randn(8, device="cuda")
    made = cl.jit(lambda x: outputs.CausalLMOutput(loss=x[0], logits=scaled(x)))(x)
    assert [*made] == ["loss", "logits"] and made[1] is made.logits and made.attentions is None
    assert torch.equal(cl.jit(lambda output: scaled(output[1]))(made), 4 * x)
