"""Every private name of torch that the package uses, and the calls that need torch's GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

import torch

from .. import dtypes
from ..dtypes import DType
from ..errors import CompileError, Error

DTYPES = {dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items()}

_F = TypeVar("_F", bound=Callable[..., Any])


def _explain(error: Exception) -> Exception:
    """An Error if this file asked torch for a name that it lacks, and else `error` itself, which
    may be that of the user's code."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(f.f_globals is not globals() and f.f_code.co_name != "__getattr__" for f in frames):
        return error
    return Error(
        f"cubin_launcher needs a private name that torch {torch.__version__} lacks ({error}); "
        "upgrade cubin_launcher, or install an earlier torch"
    )


def _private(function: _F) -> _F:
    """Marks a function that uses private names. Those that a warm call runs do this inline."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            raise _explain(error) from error.__cause__

    return cast(_F, checked)


def _private_function(find: Callable[[], Any]) -> Callable[..., Any]:
    """For one that few features need, so that only calling it fails where torch lacks it."""
    try:
        return cast(Callable[..., Any], find())
    except AttributeError:
        return lambda *args: _private(find)()(*args)


# Every autograd.Function's apply is this method, or calls it.
AUTOGRAD_APPLY = _private(lambda: torch._C._FunctionBase.apply)()

# Names under which a TorchFunctionMode sees a change of grad mode, and the start of those of a
# profiler's range.
SET_GRAD_MODE, PROFILER_RANGE = "_set_grad_enabled", "_record_function"


def dtype_of(torch_dtype: Any) -> DType:
    return dtypes.BY_NAME[dtypes.name_of(torch_dtype)]


def autocast_state() -> int:
    """0 when autocast is off for CUDA, else its dtype, packed."""
    if not torch.is_autocast_enabled("cuda"):
        return 0
    return dtype_of(torch.get_autocast_dtype("cuda")).packed


# Wrappers choose dtypes, precisions and atomics by these.
SETTING_GETTERS = _private(
    lambda: (
        torch.get_default_dtype,
        torch._C._get_cublas_allow_tf32,
        torch._C._get_float32_matmul_precision,
        torch._C._get_fp32_precision_getter,
        torch._C._get_deterministic_algorithms,
    )
)()


def settings() -> int:
    """A number that changes with what SETTING_GETTERS answer."""
    precisions = (
        torch._C._get_fp32_precision_getter(name, "matmul") for name in ("cuda", "mkldnn")
    )
    state = (torch.get_default_dtype(), torch._C._get_deterministic_algorithms(), *precisions)
    return _settings_seen.setdefault(state, len(_settings_seen))


_settings_seen: dict[tuple[Any, ...], int] = {}


def portable_settings() -> tuple[Any, str, bool]:
    """What SETTING_GETTERS read, for adopt_settings in another process."""
    cuda, cpu = (torch._C._get_fp32_precision_getter(name, "matmul") for name in ("cuda", "mkldnn"))
    precision = "highest" if cuda != "tf32" else "medium" if cpu == "bf16" else "high"
    return torch.get_default_dtype(), precision, torch._C._get_deterministic_algorithms()


@_private
def adopt_settings(dtype: Any, precision: str, deterministic: bool) -> None:
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision(precision)
    torch._C._set_deterministic_algorithms(deterministic)


# State that a wrapper can observe, in the order of Fact in csrc/call.h.
FACTS: dict[str, Callable[[], int]] = {
    "grad_enabled": torch.is_grad_enabled,
    "inference_mode": torch.is_inference_mode_enabled,
    "autocast": autocast_state,
    "settings": settings,
}


@_private
def check_tensor_layout() -> None:
    """csrc/python/torch.cc takes a tensor's TensorImpl from right behind the object's header."""
    probe = torch.empty(0, device="cpu")
    if ctypes.c_void_p.from_address(id(probe) + object.__basicsize__).value != probe._cdata:
        raise CompileError(
            f"the shim cannot read the tensors of torch {torch.__version__}; upgrade cubin_launcher"
        )


# Bound now, because a trace for a stand-in GPU makes torch.cuda say yes.
has_cuda: Callable[[], bool] = torch.cuda.is_available


def on_device(ordinal: int) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(ordinal) if has_cuda() else contextlib.nullcontext()


@contextlib.contextmanager
def working_on(ordinal: int, stream: int) -> Iterator[None]:
    """Makes torch allocate and launch on this device and stream."""
    chosen = (
        torch.cuda.ExternalStream(stream, ordinal)
        if stream > 1  # 0 and 1 both name the legacy default stream.
        else torch.cuda.default_stream(ordinal)
    )
    with torch.cuda.device(ordinal), torch.cuda.stream(chosen):
        yield


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, ordinal: int) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device=f"cuda:{ordinal}")


def bytes_at(address: int, count: int, ordinal: int) -> Any:
    """A uint8 tensor over memory that someone else owns."""
    interface = {"shape": (count,), "typestr": "|u1", "data": (address, False), "version": 2}
    holder = SimpleNamespace(__cuda_array_interface__=interface)
    return torch.as_tensor(holder, device=f"cuda:{ordinal}")


def view_of(
    base: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, byte_offset: int
) -> Any:
    """`byte_offset` counts from the first element of `base`."""
    base = base.detach()
    start = base.storage_offset() * base.element_size() + byte_offset
    if dtype != base.dtype:
        # Through a view of no elements, which any dtype fits and which keeps the version counter.
        base = base.as_strided((0,), (1,), 0).view(dtype)
    return base.as_strided(shape, strides, start // dtype.itemsize)


@_private
def make_dataless(subclass: type, dtype: Any) -> Any:
    return torch.Tensor._make_wrapper_subclass(subclass, (0,), dtype=dtype, device="cpu")


@_private
def plain_triton_launches() -> contextlib.AbstractContextManager[None]:
    """Makes torch.library.wrap_triton return the kernel itself, in this thread."""
    return torch._library.triton.set_wrap_triton_enabled(False)


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile would otherwise compile every frame that a native call in its midst opens."""

    def call(*args: Any) -> Any:
        outer = set_eval_frame(None)
        try:
            return function(*args)
        finally:
            set_eval_frame(outer)

    def call_by_public_names(*args: Any) -> Any:
        """Second choice, because torch.compile looks at this frame itself."""
        is_loaded = "torch._dynamo" in sys.modules  # Its import takes seconds.
        return (torch.compiler.disable(function) if is_loaded else function)(*args)

    try:
        frames = torch._C._dynamo.eval_frame
        set_eval_frame, skip = frames.set_eval_frame, frames._FrameAction.SKIP
        frames.set_code_exec_strategy(call.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return call_by_public_names
    return call


def autograd_context(needs_input_grad: tuple[bool, ...]) -> Any:
    context = torch.autograd.function.FunctionCtx()
    context.needs_input_grad = needs_input_grad
    context.dirty_tensors = context.non_differentiable = ()
    return context


@_private
def has_setup_context(function: Any) -> bool:
    return bool(torch.autograd.function._is_setup_context_defined(function.setup_context))


class PythonOperator(NamedTuple):
    """One overload that torch.library.custom_op or triton_op made."""

    name: str
    parameters: list[Any]  # The schema's torch.Arguments.
    bodies: dict[str | None, Callable[..., Any]]  # By type of device; None is for any other.
    # For each dispatch key with a kernel: whether that is the one that custom_op registered.
    is_own: dict[str, bool]
    is_view: bool
    returns_written: bool  # It is tagged as in-place or out=.


@_private
def is_python_operator(function: Any) -> bool:
    """For torch.ops.<namespace>.<name>, it is enough that one overload is."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return any(is_python_operator(getattr(function, name)) for name in function.overloads())
    return isinstance(function, torch._ops.OpOverload) and bool(
        torch._library.custom_ops._maybe_get_opdef(function)
    )


@_private
def python_operator(overload: Any) -> PythonOperator:
    definition, schema = torch._library.custom_ops._maybe_get_opdef(overload), overload._schema
    # The dump says where the schema and each kernel in use were registered.
    dump = torch._C._dispatch_dump(overload.name())
    places = dict(re.findall(r"^(\w+)(?:\[alias\])?: (registered at .*?)(?: :: .*)?$", dump, re.M))
    home = places.pop("debug")
    return PythonOperator(
        overload.name(),
        schema.arguments,
        definition._backend_fns,
        {key: place == home for key, place in places.items()},
        schema._is_view_op(),
        any(tag.name in ("inplace", "out") for tag in overload.tags),
    )


@_private
def call_without_kernels(
    function: Any, args: Any, kwargs: Any, answer: Callable[[Any, Any, Any], Any]
) -> Any:
    """Calls an operator so that `answer(overload, args, kwargs)` takes the place of its kernels.
    Torch still converts the arguments and the result as the schema says."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Answering(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return answer(func, args, kwargs or {})

    with (
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
        Answering(),
    ):
        return function(*args, **kwargs)


@_private
def call_kernel(overload: Any, key: str, args: Any, kwargs: Any) -> Any:
    """Runs the kernel of one dispatch key, whatever the tensors are."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return torch.library.get_kernel(overload, key).call_boxed(keys, *args, **kwargs)


any_requires_grad = _private_function(lambda: torch._C._any_requires_grad)
assume = _private_function(lambda: torch._check)
storage_id = _private_function(lambda: torch._C._storage_id)
share_storage = _private_function(lambda: torch._C._is_alias_of)


@_private
def on_functionalisation(operator: Any, rule: Callable[..., Any], library: Any) -> None:
    """`rule(mode, operator, types, args, kwargs)` then says what a functional graph holds for a
    call. It gets functional tensors, which the next five functions are about."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, rule, lib=library)


@_private
def are_functional(types: Iterable[type]) -> bool:
    return {*types} == {torch._subclasses.functional_tensor.FunctionalTensor}


@_private
def base_of(tensor: Any) -> Any:
    """What torch takes it for a view of, or else itself."""
    from torch._higher_order_ops.auto_functionalize import get_base

    return tensor if (base := get_base(tensor)) is None else base


@_private
def is_whole_storage(tensor: Any) -> bool:
    """Whether it is the tensor from which all others of its storage were made."""
    return bool(tensor.is_base_tensor())


@_private
def storage_below(tensor: Any) -> Any:
    """That of its present value, which is another one after each write."""
    return tensor.from_functional().untyped_storage()


@_private
def storages_of_graph_inputs() -> set[Any]:
    """Of the graph that is being recorded, as storage_below gives them."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    nodes = mode.tracer.graph.find_nodes(op="placeholder") if mode else ()
    values = (node.meta.get("val") for node in nodes)
    dense = (x for x in values if isinstance(x, torch.Tensor) and x.layout is torch.strided)
    return {tensor.untyped_storage() for tensor in dense}


# For a size that depends on data, and so has no example.
_UNKNOWN_SIZE_HINT = 64


@_private
def hint(value: Any, chosen: Mapping[Any, int] | None = None) -> Any:
    """The plain number that a symbolic one has in the example, with no guard. `chosen` gives some
    of its symbols other values."""
    if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return value
    if value.node.hint is not None and not chosen:
        return value.node.hint
    sizes, expression = value.node.shape_env, value.node.expr

    def example(symbol: Any) -> Any:
        if symbol in sizes.backed_var_to_val:
            return sizes.backed_var_to_val[symbol]
        known = sizes.var_to_range[symbol]
        return max(known.lower, min(_UNKNOWN_SIZE_HINT, known.upper))

    examples = {symbol: example(symbol) for symbol in expression.free_symbols}
    return value.node.pytype(expression.subs(examples | dict(chosen or {})))


@_private
def sizes_that_may_be_small(values: Iterable[Any]) -> dict[Any, tuple[Any, int]]:
    """Among the symbols of these numbers, those that can be 0 or 1, such as the length of x[mask].
    For each its torch.SymInt and its least value. Torch takes any other to be at least 2."""
    found = {}
    for value in values:
        if isinstance(value, torch.SymInt):
            sizes = value.node.shape_env
            for symbol in sorted(value.node.expr.free_symbols, key=str):
                known = sizes.var_to_range[symbol]
                if symbol.is_integer and 0 <= known.lower < 2 <= known.upper:
                    example = sizes.backed_var_to_val.get(symbol)
                    number = sizes.create_symintnode(symbol, hint=example and int(example))
                    found[symbol] = number, int(known.lower)
    return found


@_private
def holds_where(condition: Any, replacements: Mapping[Any, Any]) -> bool:
    """Whether that is certain once some symbols are replaced. Adds no guard."""
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    expression = condition.node.expr.subs(replacements)
    if not expression.free_symbols:
        return bool(expression)
    return bool(condition.node.shape_env._maybe_evaluate_static(expression))


class DynamicSize(NamedTuple):
    expression: Any
    low: int
    high: int | None
    step: int


@_private
def dynamic_size(size: Any, least: int) -> DynamicSize | None:
    """None for a size that is fixed. No symbol counts as less than `least`."""
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    if not isinstance(size, torch.SymInt) or not (expression := size.node.expr).free_symbols:
        return None
    known = size.node.shape_env.var_to_range
    # A range that starts at 2 may be torch's own assumption.
    ranges = {
        s: ValueRanges(1 if known[s].lower == 2 else max(known[s].lower, least), known[s].upper)
        for s in expression.free_symbols
    }
    bounds = bound_sympy(expression, ranges)
    high = int(bounds.upper) if bounds.upper < 2**62 else None
    return DynamicSize(
        expression, int(max(bounds.lower, 0)), high, abs(int(expression.as_coeff_Mul()[0]))
    )


@_private
def export_for_onnx(model: Any, inputs: Any, dynamic_shapes: Any) -> Any:
    """With the settings of torch.onnx.export, which add no guard on a size being 1."""
    from torch.fx.experimental import _config

    with _config.patch(backed_size_oblivious=True):
        return torch.export.export(
            model,
            inputs,
            dynamic_shapes=dynamic_shapes,
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )


@_private
def expression_of(symbolic: Any) -> Any:
    return symbolic.node.expr


@_private
def version_of(tensor: Any) -> int:
    return int(tensor._version)


@_private
def operator_name(function: Any) -> str:
    """Such as "aten::add"; empty for what is no operator."""
    packet = function.overloadpacket if isinstance(function, torch._ops.OpOverload) else function
    return packet._qualified_op_name if isinstance(packet, torch._ops.OpOverloadPacket) else ""


def constant_for_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compiler.assume_constant_result, without the seconds that its import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_private
def at_compile_time() -> Callable[[Callable[[Any], None]], None]:
    """What makes torch.compile run a function at once, with a view of the caller's variables."""
    from torch._dynamo.comptime import comptime

    return comptime


@_private
def note_in_graph(text: str) -> None:
    """Adds a node that holds the text, and of which Inductor makes no code."""
    torch.ops.aten._assert_scalar.default(True, text)


@_private
def compile_time_object(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().value


@_private
def compile_time_example(context: Any, name: str) -> Any:
    """A variable with fake tensors and plain numbers. Raises if no graph could hold it."""

    def example(item: Any) -> Any:
        return hint(item.node.meta["example_value"]) if isinstance(item, torch.fx.Proxy) else item

    return torch.utils._pytree.tree_map(example, context.get_local(name).as_proxy())


def is_forward_mode_on() -> bool:
    try:
        return bool(torch.autograd.forward_ad._current_level >= 0)
    except AttributeError as error:
        raise _explain(error) from error.__cause__


def is_observed() -> bool:
    """Whether a mode, a transform, a tracer or the profiler would see an operator being called."""
    try:
        return bool(
            torch._C._len_torch_dispatch_stack()
            or torch._C._is_torch_function_mode_enabled()
            or torch._C._are_functorch_transforms_active()
            or torch._C._is_tracing()
            or is_forward_mode_on()
            or torch.autograd.profiler._is_profiler_enabled
        )
    except AttributeError as error:
        raise _explain(error) from error.__cause__


_keysets_seen: dict[int, bool] = {}


def has_only_backend_below_autograd(keyset: Any) -> bool:
    try:
        if (bits := keyset.raw_repr()) not in _keysets_seen:
            below = (keyset & torch._C._after_autograd_keyset).highestPriorityTypeId()
            _keysets_seen[bits] = below == torch._C.DispatchKey.CUDA
    except AttributeError as error:
        raise _explain(error) from error.__cause__
    return _keysets_seen[bits]


def redispatch_below_autograd(operator: Any, keyset: Any, args: tuple[Any, ...]) -> Any:
    try:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keyset & torch._C._after_autograd_keyset, *args)
    except AttributeError as error:
        raise _explain(error) from error.__cause__


@_private
def destroy_library(library: Any) -> None:
    library._destroy()
