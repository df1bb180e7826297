"""The private names of Triton's compiler and JIT that the package uses, for Triton 3.6 to 3.9.

An upgrade also concerns triton_writes.py, which walks its IR; triton_description.py and
kernels/triton_settings.py, which read jit functions and knobs; and what reads an Autotuner's
attributes: tuning/, tracing/hooks/kernel_hooks.py and callables/direct_tuning.py.
"""

import ast
import contextlib
import copy
import functools
import operator
import re
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

import triton
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, CUDAOptions, get_ptxas
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import cache, driver
from triton.runtime.autotuner import Autotuner, Config, Heuristics
from triton.runtime.errors import AutotunerError as AutotunerError
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITCallable, JITFunction, create_function_from_signature
from triton.runtime.jit import TensorWrapper as TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import disk_cache
from ..overrides import override
from ..pickling import Call, Reduced
from .triton_description import Description

ACTIVE_DRIVER = (type(driver), "active")
AUTOTUNER_BENCHMARK = (Autotuner, "_bench")
COMPILATION = (JITFunction, "_do_compile")  # A launch calls this if it has no code in memory.
DTYPE = triton.language.dtype
SET_ALLOCATOR = triton.set_allocator
DRIVER_MODULE = "cuda_utils"  # Triton builds this extension, through which it asks about the GPU.

# The tracer does not observe this code. It launches, asks about the GPU, or computes on constants.
UNOBSERVED_MODULES = (
    *("triton.runtime", "triton.backends", "triton.compiler", "triton.language"),
    *("triton.experimental.gluon._runtime", "triton.experimental.gluon.language", "triton._utils"),
)

_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
_read_knob = vars(knobs.env_base)["__get__"]

_DESCRIPTOR_FIELDS = {"base", "shape", "strides", "block_shape", "padding"}


def is_device_query(function: object) -> bool:
    """Whether a native function's answer is fixed for the GPU, which each plan checks anyway."""
    return getattr(function, "__name__", "") == "get_device_properties"


def interpreted_type() -> type | None:
    """Returns the class of kernels made under TRITON_INTERPRET, or None if there can be none."""
    return getattr(sys.modules.get("triton.runtime.interpreter"), "InterpretedFunction", None)


def is_interpreted(kernel: object) -> bool:
    kind = interpreted_type()
    return kind is not None and isinstance(kernel, kind)


def is_descriptor(value: object) -> bool:
    """Whether `value` is Triton's TensorDescriptor or Gluon's, which share no base class."""
    return _DESCRIPTOR_FIELDS.issubset(getattr(type(value), "__dataclass_fields__", ()))


def descriptor_types() -> list[type]:
    """Triton's, and Gluon's if the program has imported it, which takes a tenth of a second."""
    module = sys.modules.get("triton.experimental.gluon.nvidia.hopper")
    gluons = getattr(module, "TensorDescriptor", None)
    return [TensorDescriptor] if gluons is None else [TensorDescriptor, gluons]


def descriptor_flags(descriptor: TensorDescriptor) -> list[bool]:
    """The flags that a kernel gets with a descriptor if no TMA unit is used. Releases differ."""
    rounding = [descriptor.round_f32_to_tf32] if hasattr(descriptor, "round_f32_to_tf32") else []
    return [descriptor.padding == "nan", *rounding]


def tensor_map_element_type(descriptor: TensorDescriptor, layout: Mapping[str, Any]) -> int:
    """The descriptor's CUtensorMapDataType. Triton's compiler numbers three types differently."""
    if getattr(descriptor, "round_f32_to_tf32", False):
        return 11
    return {8: 10, 9: 8, 10: 9}.get(layout["elem_type"], layout["elem_type"])


def passes_padded_fp4_shape() -> bool:
    """Whether the kernel gets the tensor map's doubled innermost size, or the user's."""
    return _VERSION < (3, 7)


class TargetOnlyDriver:
    """Replaces Triton's active driver, which kernels ask for the target to compile for."""

    def __init__(self, capability: int) -> None:
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self) -> GPUTarget:
        return self._target


def _targeting(capability: int) -> contextlib.AbstractContextManager[None]:
    target_only = TargetOnlyDriver(capability)
    return override(*ACTIVE_DRIVER).applied(lambda _: target_only)


@functools.cache
def _backend(capability: int) -> CUDABackend:
    return make_backend(GPUTarget("cuda", capability, 32))


@functools.cache
def option_names(capability: int) -> set[str]:
    return set(vars(_backend(capability).parse_options({})))


@dataclass(frozen=True)
class Specialization:
    """A kernel as Triton's JIT would compile it for some arguments."""

    capability: int
    types: list[tuple[Any, Any]]  # Each parameter's type and attribute, nested for a tuple.
    source: ASTSource
    options: CUDAOptions

    def describe(self) -> Description:
        source = self.source
        return Description(source.fn, source.signature, source.constants, source.attrs)

    def parameter_names(self, *, has_maps: bool) -> Iterator[str]:
        """Names the CUBIN's parameters. `has_maps` says that descriptors are tensor maps."""

        def names_of(name: str, kind: Any) -> Iterator[str]:
            if isinstance(kind, tuple):
                for index, item in enumerate(kind):
                    yield from names_of(f"{name}[{index}]", item)
            elif kind != "constexpr":
                yield name
                if has_maps and (block := re.match(r"tensordesc<\w+\[(.*?)\]", kind)):
                    dims = range(block[1].count(",") + 1)
                    yield from (
                        f"{name}.{part}[{d}]" for part in ("shape", "strides") for d in dims
                    )

        for name, (kind, _) in zip(self.source.fn.arg_names, self.types, strict=False):
            yield from names_of(name, kind)

    def cache_key(self) -> Hashable:
        """Tells the kernels of one build apart, to count them. Nothing is stored under it."""
        return self.source.hash(), self.describe().values, repr(self.options)

    def generate_ir(self) -> ir.module:
        """Runs Triton's front end. As text, the module includes its source locations."""
        backend, context = _backend(self.capability), _new_context(self.capability)
        functions = backend.get_codegen_implementation(self.options)
        with _targeting(self.capability):
            return self.source.make_ir(
                backend.target, self.options, functions, backend.get_module_map(), context
            )

    def compile(self, module: ir.module, key: str | None) -> CompiledKernel:
        """Compiles `module`. Triton's own key misses some inputs, so `key` is added to it. If
        `key` is None, Triton's cache is not used at all."""
        source = copy.copy(self.source)
        source.make_ir = lambda *_: module
        target, options = _backend(self.capability).target, vars(self.options)
        environment = compiler_environment() | {"cubin_launcher_key": key or ""}
        is_cached = key is not None and not knobs.compilation.store_binary_only
        caching = contextlib.nullcontext() if is_cached else _temporary_cache()
        with _targeting(self.capability), caching:
            return triton.compile(source, target, options, _env_vars=environment)

    def override_files(self) -> list[str]:
        """The files that Triton would read in place of the results of its stages."""
        if not knobs.compilation.override:
            return [self.options.ir_override] if self.options.ir_override else []
        manager = cache.get_override_manager(self.source.hash())
        stages = ("ttir", "glir", "ttgir", "llir", "ptx", "cubin")
        found = (manager.get_file(f"{self.source.name[:150]}.{stage}") for stage in stages)
        return [path for path in found if path]


@contextlib.contextmanager
def _temporary_cache() -> Iterator[None]:
    """Gives this thread an empty cache that keeps the IR too, which tells what a kernel writes."""
    with tempfile.TemporaryDirectory() as folder:
        forced = {
            "TRITON_CACHE_DIR": folder,
            "TRITON_CACHE_MANAGER": None,
            "TRITON_STORE_BINARY_ONLY": False,
        }

        def read(knob: knobs.env_base, *owner: object) -> object:
            return forced[knob.key] if knob.key in forced else _read_knob(knob, *owner)

        with override(knobs.env_base, "__get__").applied(read):
            yield


def compiler_environment() -> dict[str, str]:
    """The environment variables that Triton's C++ reads."""
    return dict(get_cache_invalidating_env_vars())


def compiler_version(capability: int) -> list[str]:
    return [cache.triton_key(), _backend(capability).hash()]


def assembler(capability: int) -> str:
    """The path of ptxas."""
    path: str = get_ptxas(capability).path
    return shutil.which(path) or path


def pipeline_hooks(capability: int) -> list[object]:
    """What is registered to change Triton's passes: the stages' hook, and instrumentation."""
    registry = sys.modules.get("triton._instrumentation")
    hooks = [
        knobs.runtime.add_stages_inspection_hook,
        getattr(_backend(capability), "instrumentation", None),
        *getattr(registry, "_callbacks", {}).values(),
    ]
    return [hook for hook in hooks if hook is not None]


def key_declared_by_hook() -> object:
    hook = knobs.runtime.add_stages_inspection_hook
    return hook() if hook is not None and _VERSION >= (3, 7) else None


def backend_methods(capability: int) -> list[object]:
    """The backend's methods that make code. Programs patch them when the hooks are not enough."""
    backend = type(_backend(capability))
    names = [name for name in vars(backend) if name.startswith(("make_", "gluon_", "add_stages"))]
    return [getattr(backend, name) for name in names]


# A binder takes about a millisecond to make. The key has a kernel's id, as it hashes by its source.
_binders: dict[tuple[int, int], FunctionType] = {}


def _binder(kernel: JITFunction, capability: int) -> FunctionType:
    key = (id(kernel), capability)
    if key not in _binders:
        backend = _backend(capability)
        _binders[key] = create_function_from_signature(kernel.signature, kernel.params, backend)
        weakref.finalize(kernel, _binders.pop, key, None)
    return _binders[key]


def specialize(
    kernel: JITFunction, capability: int, args: list[object], kwargs: Mapping[str, object]
) -> Specialization:
    """Does the first half of JITFunction.run, which cannot be called because it needs a GPU."""
    backend = _backend(capability)
    kwargs = dict(kwargs)
    kwargs["debug"] = kwargs.get("debug", kernel.debug) or knobs.runtime.debug
    for knob in ("instrumentation_mode", "fpsan_homomorphic_casts"):
        if hasattr(knobs.compilation, knob):
            kwargs[knob] = getattr(knobs.compilation, knob)
    bound, types, extra = _binder(kernel, capability)(*args, **kwargs)
    options, signature, constexprs, attrs = kernel._pack_args(backend, kwargs, bound, types, extra)
    source_type = ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        source_type = GluonASTSource
    source = source_type(kernel, signature, constexprs, attrs)
    return Specialization(capability, types, source, options)


def loaded_kernel(kernel: JITFunction, args: list[object], kwargs: Mapping[str, object]) -> Any:
    """Returns what Triton's own launch would, without launching or running the kernel's hooks."""
    if kernel.pre_run_hooks:
        # The copy shares the cache of compiled kernels. Making a GPU's entry there also sets
        # attributes that a compile needs, but only on the original.
        kernel.device_caches[triton.runtime.driver.active.get_current_device()]
        kernel = copy.copy(kernel)
        kernel.pre_run_hooks = []
    compiled = JITFunction.run(kernel, *args, grid=None, warmup=True, **kwargs)
    compiled._init_handles()
    return compiled


def is_of_compiled_kernel(function: Any) -> bool:
    """Whether this is a method of a compiled kernel, or what its brackets or its `run` give."""
    if type(function) is not FunctionType:
        return issubclass(type(function), CudaLauncher)
    owner = function.__module__, function.__qualname__.partition(".")[0]
    return owner == (CompiledKernel.__module__, CompiledKernel.__name__)


def means_unfit_config(error: BaseException | None) -> bool:
    """Whether Triton's autotuner would skip a config that fails with `error`."""
    return isinstance(error, (CompileTimeAssertionFailure, OutOfResources, PTXASError))


def innermost(kernel: object) -> Any:
    """What is under any autotune and heuristics decorators: for a kernel, its JITFunction."""
    while isinstance(kernel, (Autotuner, Heuristics)):
        kernel = kernel.fn
    return kernel


def callbacks(kernel: object) -> Iterator[object]:
    """Yields the user's functions that a launch of the kernel may call, besides its grid."""
    while isinstance(kernel, (Autotuner, Heuristics)):
        if isinstance(kernel, Heuristics):
            yield from kernel.values.values()
        else:
            yield from filter(None, (config.pre_hook for config in kernel.configs))
        kernel = kernel.fn
    yield from kernel.pre_run_hooks if isinstance(kernel, JITFunction) else ()


def reduce_by_value(kernel: JITCallable) -> Reduced:
    """Pickles a JITCallable that cannot be imported, leaving out its lock and its caches."""
    state = vars(kernel) | {"hash": None, "used_global_vals": {}, "device_caches": None}
    # Triton looks names up from the source, which has more of them than the bytecode.
    scope = kernel.__globals__
    names = {node.id for node in ast.walk(kernel.parse()) if isinstance(node, ast.Name)}
    names -= {*kernel.fn.__code__.co_varnames, *kernel.fn.__code__.co_freevars}
    used = {name: scope[name] for name in sorted(names) if name in scope}
    # The kernel shares its function's globals, to which `ior` adds those names in place.
    state["__globals__"] = Call(operator.ior, (Call(getattr, (kernel.fn, "__globals__")), used))
    return object.__new__, (type(kernel),), state | {"_hash_lock": Call(threading.RLock)}


def source_key(kernel: Autotuner | Heuristics | JITFunction) -> str:
    """The kernel's part of the key of a stored tuning result. Triton's own key misses what is
    reached through a module's attribute or a tuple."""
    function = innermost(kernel)
    if not isinstance(function, JITFunction):  # A CUDA kernel with configs.
        return str(function.source_key)
    reached = disk_cache.digest(repr(Description(function).values).encode())
    return f"{triton.__version__}-{function.cache_key}-{reached}"


def pruned_configs(
    tuner: Autotuner, named: Mapping[str, object], kwargs: Mapping[str, object]
) -> list[Config]:
    """The configs left after pruning. A copy prunes, since the arguments are the tuner's state."""
    if len(tuner.configs) == 1:
        return list(tuner.configs)
    private = copy.copy(tuner)
    private.nargs = named
    return list(private.prune_configs(kwargs))


def _new_context(capability: int) -> ir.context:
    context = ir.context()
    ir.load_dialects(context)
    _backend(capability).load_dialects(context)
    return context


@contextlib.contextmanager
def parsed_ir(text: str, capability: int) -> Iterator[ir.module]:
    context = _new_context(capability)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.mlir"
        path.write_text(text, encoding="utf-8")
        module = ir.parse_mlir_module(str(path), context)
    yield module  # The module is valid only while `context` lives.
