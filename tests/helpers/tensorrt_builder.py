"""Stands in for TensorRT's builder and engine around one real plugin of tensorrt.plugin."""

import math
import operator
import sys
from types import SimpleNamespace

import torch
from lean_tensorrt import import_tensorrt

from cubin_launcher.library.format.engines import TENSORRT

_DTYPES = {getattr(torch, name): number for name, number in TENSORRT.dtypes.items()}
_OPERATIONS = {
    "SUM": operator.add,
    "SUB": operator.sub,
    "PROD": operator.mul,
    "FLOOR_DIV": operator.floordiv,
    "MIN": min,
    "MAX": max,
}


class ITensor:
    """An input of the network. A size is a number, or (min, opt, max)."""

    def __init__(self, shape, dtype=torch.float32):
        self.sizes, self.dtype = tuple(shape), import_tensorrt().DataType(_DTYPES[dtype])
        self.shape = tuple(n if isinstance(n, int) else -1 for n in shape)


class Size:
    """An IDimensionExpr: `at` gives its value for the shapes of the inputs."""

    def __init__(self, at, constant=None):
        self.at, self._constant = at, constant

    def is_constant(self):
        return self._constant is not None

    def get_constant_value(self):
        return self._constant


class Expressions:
    def constant(self, value):
        return Size(lambda shapes: value, value)

    def operation(self, op, a, b):
        return Size(lambda shapes: _OPERATIONS[op.name](a.at(shapes), b.at(shapes)))


def stand_in_for_builder(monkeypatch):
    """For the two classes of which only a builder can make objects."""
    trt = import_tensorrt()
    for module in (trt, sys.modules["tensorrt"]):
        monkeypatch.setattr(module, "ITensor", ITensor)
    monkeypatch.setattr(trt, "IDimensionExpr", Size)
    monkeypatch.setattr(trt.plugin.SymInt32.__base__, "_exprBuilder", None)
    if utilities := sys.modules.get("torch_tensorrt.dynamo.conversion.converter_utils"):
        monkeypatch.setattr(utilities, "TRTTensor", ITensor)
    return trt


class Layer:
    """Asks the plugin what a build would, in that order."""

    def __init__(self, create, aot=None):
        trt = self._trt = import_tensorrt()
        request = {None: "UNKNOWN", True: "STRICT_AOT", False: "STRICT_JIT"}[aot]
        self.inputs, _, self.plugin = create(getattr(trt.QuickPluginCreationRequest, request))
        types = [x.dtype for x in self.inputs]
        found = self.plugin.get_output_data_types(types, [len(x.shape) for x in self.inputs])
        self.dtypes = [next(d for d, n in _DTYPES.items() if n == int(kind)) for kind in found]

        trt.plugin.SymInt32.__base__._exprBuilder = Expressions()
        descs = [self._describe(index, kind) for index, kind in enumerate(types)]
        self._outputs = self.plugin.register_function(*descs, **self.plugin.attrs)
        if lower := getattr(self.plugin, "aot_impl_function", None):
            for desc, x in zip(descs, self.inputs, strict=True):
                desc.shape = trt.plugin.Shape(self._profile(x))
            self.symbol, self.ptx, self._launch, self._extra = lower(
                *descs, *self.plugin.attrs.values(), self._outputs, 0
            )
        trt.plugin.SymInt32.__base__._exprBuilder = None

    def get_output(self, index):
        shapes = [[n if isinstance(n, int) else n[1] for n in x.sizes] for x in self.inputs]
        return ITensor(self.output_shapes(shapes)[index], self.dtypes[index])

    def output_shapes(self, shapes):
        return [tuple(n._expr.at(shapes) for n in desc.shape_expr) for desc in self._outputs]

    def launch(self, shapes):
        """The grid, the block, the shared memory and the extra arguments of aot_impl."""
        grid, block = (
            tuple(getattr(self._launch, f"{name}_{axis}")._expr.at(shapes) for axis in "xyz")
            for name in ("grid", "block")
        )
        assert all(isinstance(n, self._trt.plugin.SymInt32) for n in self._extra)
        extra = [n._expr.at(shapes) for n in self._extra]
        return grid, block, self._launch.shared_mem._expr.at(shapes), extra

    def allocate_outputs(self, inputs):
        pairs = zip(self.output_shapes([x.shape for x in inputs]), self.dtypes, strict=True)
        return [torch.zeros(shape, dtype=d, device=inputs[0].device) for shape, d in pairs]

    def enqueue(self, inputs, stream=0):
        """Through impl, with the attributes as an engine would store them and read them back."""
        trt, outputs = self._trt, self.allocate_outputs(inputs)
        name, namespace = self.plugin.plugin_name, self.plugin.plugin_namespace
        creator = trt.get_plugin_registry().get_creator(name, "1", namespace)
        fields = self.plugin.get_fields_to_serialize()
        loaded = creator.create_plugin(name, namespace, fields, trt.TensorRTPhase.RUNTIME)

        def describe(x):
            desc = trt.PluginTensorDesc()
            desc.dims, desc.type = trt.Dims(x.shape), trt.DataType(_DTYPES[x.dtype])
            return desc

        def strides(x):
            return trt.Dims([math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)])

        parts = (describe, torch.Tensor.data_ptr, strides)
        loaded.enqueue(*([*map(part, xs)] for part in parts for xs in (inputs, outputs)), stream)
        return outputs

    def _describe(self, index, kind):
        sizes = [
            Size(lambda shapes, axis=axis: shapes[index][axis], n if isinstance(n, int) else None)
            for axis, n in enumerate(self.inputs[index].sizes)
        ]
        return self._trt.plugin.from_shape_expr(tuple(sizes), kind)

    def _profile(self, x):
        trt = self._trt
        profile = trt.DynamicPluginTensorDesc()
        profile.desc.dims = trt.Dims(x.shape)
        profile.min, profile.opt, profile.max = (
            trt.Dims([n if isinstance(n, int) else n[corner] for n in x.sizes])
            for corner in range(3)
        )
        return profile


def network():
    """An INetworkDefinition, as far as add_plugin goes."""
    layers = []

    def add_plugin(create, aot=None):
        layers.append(Layer(create, aot))
        return layers[-1]

    return SimpleNamespace(add_plugin=add_plugin, layers=layers)
