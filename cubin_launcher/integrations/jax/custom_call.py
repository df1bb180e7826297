"""One call in a JAX program: its shapes and static values, their plan, and the custom call."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
import torch

from ... import dtypes
from ...callables.function import Function
from ...callables.plan_cache import PlanCache
from ...compat import torch_api
from ...library.loaded import Export
from ...plan.decoding import DecodedPlan
from ...shim import devices
from ...shim.arguments import row_major
from ...shim.devices import Device
from ...shim.loader import native
from ...shim.request import Request
from ...symbolic.expr import BUFFER_ALIGNMENT
from ...tracing.trace import call_wrapper
from ...tracing.tracer import ZEROED_FACTS, record, scope_without
from ...tuning.variants import Recording
from .. import plans
from ..plans import ExampleCall, ExampleTensor

try:
    import jax
    import jax_tvm_ffi
except ImportError as error:
    raise ImportError(f"{error}; for JAX arrays, install this package's jax extra") from error

Arrays = Sequence[jax.Array]

_TARGET = "cubin_launcher"


class Leaf(NamedTuple):
    owner: int | str  # The position of its parameter, or the keyword if that has no position.
    label: str
    value: Any


@functools.cache
def _register_target() -> None:
    """All functions share one XLA target, because jax-tvm-ffi has room for only 1024."""
    order = ["attrs.key", "ctx.stream", "args", "rets"]
    target = native().ffi.xla_target()
    jax_tvm_ffi.register_ffi_target(_TARGET, target, order, platform="gpu", allow_cuda_graph=True)


def is_array(value: object) -> bool:
    kind: type = type(value)
    return _is_array_type(kind)


@functools.cache
def _is_array_type(kind: type) -> bool:
    """The answer is cached, because isinstance(value, jax.Array) takes a microsecond."""
    return issubclass(kind, (jax.Array, jax.core.Tracer, numpy.ndarray))


class CustomCall:
    """`run(*arrays)` gives the outputs: the results that are computed, then the written arrays."""

    def __init__(
        self,
        name: str,
        function: Function[..., object] | Export,
        leaves: list[Leaf],
        structure: jax.tree_util.PyTreeDef,
        *,
        is_differentiated: bool,
    ) -> None:
        self._name, self._structure = name, structure
        self._places = [place for place, leaf in enumerate(leaves) if is_array(leaf.value)]
        self._statics = [None if is_array(leaf.value) else leaf.value for leaf in leaves]
        self.arrays = [leaves[place]._replace(value=None) for place in self._places]
        examples = [leaves[place].value for place in self._places]
        device = self._find_device(examples)
        flat = [self._example(leaf) for leaf in leaves]
        if isinstance(function, Export):
            places = self._places_in_export(function, len(flat))
            flat = [None if place is None else flat[place] for place in places]
            plan = plans.plan_for(function, ExampleCall(flat, device), dense=True)
            inputs = [*map(places.index, self._places)]
            # An integer may have been given for a float, and a choice is built into the plan.
            pairs = zip(plan.kinds, flat, strict=True)
            flat = [float(x) if k == "float" else None if k == "none" else x for k, x in pairs]
        else:  # The static values are built into the plan.
            flat, inputs = [flat[place] for place in self._places], [*range(len(examples))]
            plan = self._from_trace(function, ExampleCall(flat, device), examples)
        self._plan, values = plan, plans.values_in(flat, device)
        self._shapes = [values.each(output.layout.shape) for output in plan.outputs]
        value_of = functools.partial(plans.leaf_value, values)
        self._build_result = plans.result_builder(iter(plan.result), value_of)
        self.written = [inputs.index(index) for index in plan.written]
        # A result that only reshapes an input costs JAX nothing, so its copy is declined.
        # But JAX would differentiate a written input as if it were unchanged.
        free = set(inputs) - set(plan.written if is_differentiated else ())
        sources = [output.copy and output.copy.reshapes for output in plan.outputs]
        self._reshapes = [inputs.index(source) if source in free else None for source in sources]
        wanted = [source is None for source in self._reshapes]
        self._types = [
            (shape, self._result_dtype(output.layout.dtype))
            for shape, output, is_wanted in zip(self._shapes, plan.outputs, wanted, strict=True)
            if is_wanted
        ]
        # The key is a digest, so that JAX's persistent cache finds this program again and no other.
        call = ExampleCall(flat, replace(device, ordinal=0))
        described = repr((plan.text, call.arguments(), device.multiprocessors, wanted)).encode()
        self._key = int.from_bytes(hashlib.sha256(described).digest()[:8], "little", signed=True)
        self._workspace_bytes = native().ffi.add_xla_call(
            self._key, plan.text, plan.images, device.multiprocessors, call.ffi_arguments(), wanted
        )
        _register_target()
        self.run = jax.jit(self._custom_call, inline=True)

    def _find_device(self, arrays: Arrays) -> Device:
        for leaf, array in zip(self.arrays, arrays, strict=True):
            is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
            if is_concrete and (platform := next(iter(array.devices())).platform) != "gpu":
                raise ValueError(
                    f"{self._name}(): '{leaf.label}' must be on a CUDA device, got {platform}; "
                    "move it there, with a JAX that has CUDA"
                )
        first = jax.local_devices()[0]
        return devices.real_device(first.local_hardware_id if first.platform == "gpu" else 0)

    def _example(self, leaf: Leaf) -> Any:
        subject, value = f"{self._name}(): '{leaf.label}'", leaf.value
        if not is_array(value):
            return value
        kind = jax.typeof(value)
        if isinstance(value, jax.core.Tracer) and kind.weak_type and kind.shape == ():
            raise TypeError(
                f"{subject} must be a Python number or an array, got a number that JAX has traced; "
                "make it static, with static_argnums or a closure"
            )
        if (dtype := str(kind.dtype)) not in dtypes.BY_NAME or "complex" in dtype:
            raise TypeError(f"{subject} must have a real dtype of torch, got {dtype}; bitcast it")
        return ExampleTensor(getattr(torch, dtype), kind.shape, row_major(kind.shape))

    def _result_dtype(self, dtype: dtypes.DType) -> numpy.dtype:
        wanted = numpy.dtype(getattr(jax.numpy, dtype.name, "void"))
        is_real = wanted.kind != "c" and wanted.itemsize > 0
        if not is_real or jax.dtypes.canonicalize_dtype(wanted) != wanted:
            raise TypeError(
                f"{self._name}(): a result must have a real dtype that JAX has, got {dtype}; "
                "for 64 bits, set jax_enable_x64"
            )
        return wanted

    def _places_in_export(self, export: Export, count: int) -> Sequence[int | None]:
        """Returns the place of each argument among the leaves, of which None is not one."""
        args, kwargs = self._structure.unflatten(range(count))
        if kwargs or not all(value is None or type(value) is int for value in args):
            raise TypeError(
                f"{self._name}(): takes arrays and plain values, got a container or an unknown "
                f"keyword. The library accepts:\n  {export._overloads[0]['signature']}"
            )
        return args

    def _from_trace(
        self, function: Function[..., object], call: ExampleCall, arrays: Arrays
    ) -> DecodedPlan:
        @functools.wraps(function._wrapper, (), ())
        def call_on_tensors(*tensors: torch.Tensor) -> object:
            args, kwargs = self.arguments(tensors, for_torch)
            return call_wrapper(function._wrapper, *args, **kwargs)

        def record_for_any_gpu(request: Request) -> Recording:
            return record(
                call_on_tensors, request, scope_without(request, *ZEROED_FACTS), dense=True
            )

        # Outside jax.jit there is data, and so an autotuner can be run.
        if all(_lies_on(array, call.device) for array in arrays):
            addresses = [array.block_until_ready().unsafe_buffer_pointer() for array in arrays]
            examples = (x for x in call.flat if isinstance(x, ExampleTensor))
            flat = [replace(x, address=at) for x, at in zip(examples, addresses, strict=True)]
            is_aligned = all(at % BUFFER_ALIGNMENT == 0 for at in addresses)
            call = ExampleCall(flat, call.device, has_data=is_aligned)
        labels = [leaf.label for leaf in self.arrays]
        cache = PlanCache(
            self._name, labels, record_for_any_gpu, traces=True, frozen_with=function._plan_cache
        )
        return plans.plan_for(cache, call)

    def varying_alike(self, arrays: Arrays) -> Arrays:
        """Inside shard_map, marks each array as varying along every mesh axis that any does."""
        axes = [frozenset(jax.typeof(array).manual_axis_type.varying) for array in arrays]
        missing = [tuple(sorted(frozenset().union(*axes) - own)) for own in axes]
        pairs = zip(arrays, missing, strict=True)
        return [jax.lax.pcast(x, lacking, to="varying") if lacking else x for x, lacking in pairs]

    def _custom_call(self, *arrays: jax.Array) -> Arrays:
        arrays = tuple(self.varying_alike(arrays))
        workspace = [((self._workspace_bytes,), numpy.uint8)] * (self._workspace_bytes > 0)
        aliased = [(arrays[position].shape, arrays[position].dtype) for position in self.written]
        types = [*self._types, *workspace, *aliased]
        if not types:
            return ()
        first_alias = len(types) - len(aliased)
        like = jax.typeof(arrays[0]) if arrays else None
        outputs = jax.ffi.ffi_call(
            _TARGET,
            [_typed_like(like, shape, dtype) for shape, dtype in types],
            input_output_aliases={p: first_alias + i for i, p in enumerate(self.written)},
            vmap_method="sequential",
        )(*arrays, key=numpy.int64(self._key))
        return (*outputs[: len(self._types)], *outputs[first_alias:])

    def arguments(
        self, arrays: Arrays, convert: Callable[[object], object] = lambda value: value
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        values = list(map(convert, self._statics))
        for place, array in zip(self._places, arrays, strict=True):
            values[place] = array
        return self._structure.unflatten(values)

    def updated(self, arrays: Arrays, outputs: Arrays) -> Arrays:
        new = dict(zip(self.written, outputs[len(self._types) :], strict=True))
        return [new.get(position, array) for position, array in enumerate(arrays)]

    def result(self, arrays: Arrays, outputs: Arrays) -> object:
        if len(self._types) < len(self._reshapes):
            computed, current = iter(outputs), self.updated(arrays, outputs)
            outputs = [
                next(computed) if source is None else current[source].reshape(shape)
                for source, shape in zip(self._reshapes, self._shapes, strict=True)
            ]
        return self._build_result(iter(outputs))

    def gradients(self, cotangents: Arrays) -> object:
        """Puts the cotangents in the result's containers. JAX itself differentiates reshapes."""
        computed = (None if c.dtype == jax.dtypes.float0 else c for c in cotangents)
        gradients = [next(computed) if source is None else None for source in self._reshapes]
        return plans.gradient_builder(self._plan)(iter(gradients))

    def array_gradients(self, gradients: object) -> tuple[object, ...]:
        """Returns each array's gradient, from a tree like the arguments with None for any part."""
        places = self._structure.unflatten(range(len(self._statics)))
        found: dict[int, object] = {}

        def assign(gradient: object, part: int) -> None:
            if gradient is not None:
                found[part] = gradient

        jax.tree_util.tree_map(assign, gradients, places, is_leaf=lambda value: value is None)
        return tuple(found.get(place) for place in self._places)


def for_torch(value: object) -> object:
    """Turns a dtype of JAX or NumPy into torch's, and leaves any other value as it is."""
    is_scalar_type = isinstance(value, type) and hasattr(value, "dtype")
    is_dtype = is_scalar_type or isinstance(value, numpy.dtype)
    known = dtypes.BY_NAME.get(dtypes.name_of(value)) if is_dtype else None
    return torch_api.DTYPES[known] if known else value


def _lies_on(array: jax.Array, device: Device) -> bool:
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return False
    return [held.local_hardware_id for held in array.devices()] == [device.ordinal]


def _typed_like(like: jax.core.ShapedArray | None, shape: tuple[int, ...], dtype: object) -> object:
    if like is None or not like.manual_axis_type.varying:
        return jax.ShapeDtypeStruct(shape, dtype)
    sharding = jax.sharding.NamedSharding(like.sharding.mesh, jax.sharding.PartitionSpec())
    return jax.ShapeDtypeStruct(
        shape, dtype, sharding=sharding, manual_axis_type=like.manual_axis_type
    )
