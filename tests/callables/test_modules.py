"""cl.jit of a module, a method, a partial or any other callable."""

import copy
import functools
import io
import logging
import pickle

import pytest
import torch
from fake_driver.tensors import plain_tensors_on_gpu
from sample_kernels import note, scaled
from torch.nn.utils import parametrize

import cubin_launcher as cl


@pytest.fixture(autouse=True)
def on_gpu_without_gradients(driver):
    with plain_tensors_on_gpu(), torch.no_grad():
        yield


class Norm(torch.nn.Module):
    def __init__(self, width=4, epsilon=0.5):
        super().__init__()
        self.weight, self.epsilon = torch.nn.Parameter(torch.ones(width)), epsilon

    def forward(self, x):
        if self.weight.dtype is torch.float32:
            note[1, 1](self.weight, len(self.weight), self.epsilon)
        return self.training, self.weight.dtype, len(x)


class Decorated(Norm):
    @cl.jit
    def forward(self, x):
        return super().forward(x)


class Holder(Norm):
    def __init__(self, bind):
        super().__init__()
        self.fast = cl.jit(bind(self))

    def __call__(self, x):
        return self.fast(x)


def with_jitted_child():
    return torch.nn.Sequential(cl.jit(Norm()))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


MODELS = {
    "module": lambda: cl.jit(Norm()),
    "child": with_jitted_child,
    "module of a jitted child": lambda: cl.jit(with_jitted_child()),
    "decorated method": Decorated,
    "bound method": lambda: Holder(lambda self: self.forward),
    "partial": lambda: Holder(lambda self: functools.partial(Norm.forward, self)),
}
COPIES = [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]


def weight_of(model):
    return next(model.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_model_follows_its_mode_its_dtype_and_its_state_dict(driver, name):
    model, x = MODELS[name](), torch.ones(3)
    assert model(x) == (True, torch.float32, 3)
    assert model.eval()(x) == (False, torch.float32, 3)
    (key,) = model.state_dict()
    assert key in ("weight", "0.weight")
    model.load_state_dict({key: (weight := torch.ones(4))}, assign=True)
    model(x)
    assert driver.launches[-1].integers[0] == weight.data_ptr()
    assert model.to(torch.float16).train()(x) == (True, torch.float16, 3)


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("name", MODELS)
def test_copy_has_state_of_its_own(driver, name, duplicate):
    model, x = MODELS[name](), torch.ones(3)
    model(x)
    other = duplicate(model).eval()
    assert (other(x)[0], model(x)[0]) == (False, True)
    addresses = [weight_of(each).data_ptr() for each in (other, model)]
    assert [sent.integers[0] for sent in driver.launches[1:]] == addresses != addresses[::-1]


def test_jitted_module_is_the_same_module_with_a_jit_functions_members(caplog):
    plain = Norm()
    jitted = cl.jit(plain)
    assert (
        isinstance(jitted, Norm) and repr(jitted) == repr(plain) and jitted.weight is plain.weight
    )
    (cubin,) = jitted.compile("sm_90", cl.TensorSpec((3,), "float32"))
    with caplog.at_level(logging.INFO, "cubin_launcher"):
        assert [jitted(torch.ones(2))[0], plain.eval() and jitted(torch.ones(2))[0]] == [
            True,
            False,
        ]
    assert caplog.messages == ["tracing Norm: self.training was True and is now False"]
    assert jitted.trace_count == 2 and cubin.path.name in jitted.explain()
    assert "self.weight: float32 tensor" in jitted.explain()
    assert "self.training is False  # " in jitted.explain()
    assert cl.jit(jitted, graphs=True).weight is plain.weight


def test_hooks_are_followed():
    jitted, x = cl.jit(Norm()), torch.ones(3)
    assert jitted(x)[2] == 3
    for register in (
        jitted.register_forward_pre_hook,
        torch.nn.modules.module.register_module_forward_pre_hook,
    ):
        with register(lambda module, args: args[0][1:]):
            assert jitted(x)[2] == 2
        assert jitted(x)[2] == 3


def test_parametrization_of_a_jitted_module(driver):
    class Tail(torch.nn.Module):
        def forward(self, weight):
            return weight[1:]

    jitted = cl.jit(Norm())
    jitted(torch.ones(3))
    parametrize.register_parametrization(jitted, "weight", Tail(), unsafe=True)
    jitted(torch.ones(3))
    assert [sent.integers[1] for sent in driver.launches] == [4, 3]


def test_one_decorated_method_serves_every_layer(driver):
    class Layer(Norm):
        forward = cl.jit(Norm.forward)

    layers = [Layer(2 + n, n / 8) for n in range(32)]
    for layer in layers:
        layer(torch.ones(3))
    sent = [tuple(launch.unpack("Qqd")) for launch in driver.launches]
    assert sent == [(each.weight.data_ptr(), len(each.weight), each.epsilon) for each in layers]
    assert Layer.forward.trace_count == layers[0].forward.trace_count == 1


def test_function_without_self_is_not_bound_in_a_class():
    class Operations:
        double = cl.jit(scaled)

        @classmethod
        @cl.jit
        def name(cls, x):
            return cls.__name__

    assert Operations().double(torch.ones(3)).shape == (3,)
    assert Operations().name(torch.ones(3)) == "Operations"


def test_module_that_makes_others_of_its_class_or_registers_its_subclasses():
    registered = []

    class Stack(torch.nn.Sequential):
        def __init_subclass__(cls):
            registered.append(cls)

    assert cl.jit(Stack(Norm(), Norm()))[:1](torch.ones(3))[2] == 3 and not registered


def test_bound_method_compiles_for_its_object_and_a_compiled_child_is_followed():
    layer = Decorated()
    assert (
        len(layer.forward.compile("sm_90", torch.ones(3))) == 1 and layer.forward == layer.forward
    )
    assert torch.compile(layer, backend="eager")(torch.ones(3))[2] == 3
    model = cl.jit(torch.nn.Sequential(torch.compile(Norm(), backend="eager")))
    assert [model(torch.ones(3))[0], model.eval()(torch.ones(3))[0]] == [True, False]


def test_callable_object():
    class Scaler:
        calls = 0

        def __call__(self, x, factor=2):
            self.calls += 1
            return len(x) * factor + self.calls

    jitted = cl.jit(Scaler())
    assert [jitted(torch.ones(2)) for _ in range(5)] == [5, 6, 7, 8, 9]
    assert jitted(torch.ones(2), factor=10) == 26


def test_torchs_own_modules_follow_the_mode_and_the_generator():
    layers = torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.LayerNorm(4)
    model, x = torch.nn.Sequential(*layers), torch.randn(3, 4)
    jitted = cl.jit(model)
    for seed, is_training in enumerate([True, True, False, True, False]):
        model.train(is_training)
        ours, eager = ((torch.manual_seed(seed), f(x))[1] for f in (jitted, model))
        assert torch.equal(ours, eager)
    assert jitted.trace_count == 2


def test_operator_refuses_the_data_of_an_outside_tensor():
    with pytest.raises(cl.TraceError, match=r"captured from outside the arguments \(.*weight"):
        cl.to_torch(cl.jit(Norm()), "modules::norm", (torch.ones(3),))


@pytest.mark.parametrize("name", MODELS)
def test_model_with_weights_breaks_a_compiled_graph(driver, name):
    torch.compiler.reset()
    model = MODELS[name]()
    compiled = torch.compile(lambda x: model(x + 1), backend="eager")
    assert [compiled(torch.ones(3))[0], model.eval() and compiled(torch.ones(3))[0]] == [
        True,
        False,
    ]
    assert [sent.integers[0] for sent in driver.launches] == [weight_of(model).data_ptr()] * 2


def test_outside_guards_become_those_of_a_compiled_graph(driver):
    torch.compiler.reset()
    settings, calls = {"factor": 2.0}, []
    jitted = cl.jit(lambda x: scaled(x, settings["factor"]))
    compiled = torch.compile(lambda x: jitted(x) + 1, backend="eager", fullgraph=True)
    for settings["factor"] in (2.0, 3.0, 2.0):
        compiled(torch.ones(32))
    assert [sent.unpack("QQfiQQ")[2] for sent in driver.launches] == [2.0, 3.0, 2.0]

    storing = cl.jit(lambda x: calls.append(len(x)) or scaled(x))
    compiled = torch.compile(lambda x: storing(x) + 1, backend="eager")
    compiled(torch.ones(32)), calls.clear()
    compiled(torch.ones(32)), compiled(torch.ones(32))
    assert calls == [32, 32]
