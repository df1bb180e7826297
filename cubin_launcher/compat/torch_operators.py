"""Torch's private names for its dispatcher, its custom operators and their storage."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .private_names import explain_missing_name, private_function, uses_private_names


class PythonOperator(NamedTuple):
    """One overload that torch.library.custom_op or triton_op made."""

    name: str
    parameters: list[torch.Argument]
    bodies: dict[str | None, Callable[..., object]]  # The key is a device type, or None for any.
    # For each dispatch key with a kernel: whether that is the one that custom_op registered.
    is_own: dict[str, bool]
    is_view: bool
    returns_written: bool  # It is tagged as in-place or out=.


@uses_private_names
def is_python_operator(function: object) -> bool:
    """Whether custom_op or triton_op made this overload, or any overload of this operator."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return any(is_python_operator(getattr(function, name)) for name in function.overloads())
    return isinstance(function, torch._ops.OpOverload) and bool(
        torch._library.custom_ops._maybe_get_opdef(function)
    )


@uses_private_names
def home_of_body(function: Any) -> str | None:
    """Returns the module of the function that such an operator was made from. None says that
    triton_op has wrapped that function."""
    is_packet = isinstance(function, torch._ops.OpOverloadPacket)
    overloads = [getattr(function, n) for n in function.overloads()] if is_packet else [function]
    definition = next(filter(None, map(torch._library.custom_ops._maybe_get_opdef, overloads)))
    home = str(getattr(definition._init_fn, "__module__", None))
    return None if home.startswith("torch._library") else home


@uses_private_names
def python_operator(overload: torch._ops.OpOverload) -> PythonOperator:
    definition, schema = torch._library.custom_ops._maybe_get_opdef(overload), overload._schema
    assert definition is not None  # The caller has asked is_python_operator.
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


@uses_private_names
def call_without_kernels(
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    answer: Callable[..., object],
) -> object:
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


@uses_private_names
def call_kernel(
    overload: torch._ops.OpOverload, key: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Runs the kernel of one dispatch key, whatever the tensors are."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return torch.library.get_kernel(overload, key).call_boxed(keys, *args, **kwargs)


any_requires_grad = private_function(lambda: torch._C._any_requires_grad)
storage_id = private_function(lambda: torch._C._storage_id)
share_storage = private_function(lambda: torch._C._is_alias_of)


@uses_private_names
def on_functionalisation(
    operator: torch._ops.OpOverload, rule: Callable[..., object], library: torch.library.Library
) -> None:
    """Makes `rule(mode, operator, types, args, kwargs)` say what a functional graph holds for a
    call of the operator. The rule gets functional tensors, as the next five functions expect."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, rule, lib=library)


@uses_private_names
def are_functional(types: Iterable[type]) -> bool:
    return {*types} == {torch._subclasses.functional_tensor.FunctionalTensor}


@uses_private_names
def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which torch takes `tensor` to be a view, or else `tensor` itself."""
    from torch._higher_order_ops.auto_functionalize import get_base

    return tensor if (base := get_base(tensor)) is None else base


@uses_private_names
def is_whole_storage(tensor: torch.Tensor) -> bool:
    """Whether all other tensors of its storage were made from `tensor`."""
    return bool(tensor.is_base_tensor())


@uses_private_names
def storage_below(tensor: torch.Tensor) -> torch.UntypedStorage:
    """The storage of a functional tensor's present value. Each write gives it a new one."""
    return tensor.from_functional().untyped_storage()


@uses_private_names
def storages_of_graph_inputs() -> set[torch.UntypedStorage]:
    """The storages of the inputs of the graph being recorded, as storage_below gives them."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    nodes = mode.tracer.graph.find_nodes(op="placeholder") if mode else ()
    values = (node.meta.get("val") for node in nodes)
    dense = (x for x in values if isinstance(x, torch.Tensor) and x.layout is torch.strided)
    return {tensor.untyped_storage() for tensor in dense}


@uses_private_names
def operator_name(function: object) -> str:
    """An operator's name, such as "aten::add", or "" if `function` is no operator."""
    packet = function.overloadpacket if isinstance(function, torch._ops.OpOverload) else function
    return packet._qualified_op_name if isinstance(packet, torch._ops.OpOverloadPacket) else ""


def is_forward_mode_on() -> bool:
    try:
        return bool(torch.autograd.forward_ad._current_level >= 0)
    except AttributeError as error:
        raise explain_missing_name(error) from error.__cause__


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
        raise explain_missing_name(error) from error.__cause__


_keysets_seen: dict[int, bool] = {}


def has_only_backend_below_autograd(keyset: torch.DispatchKeySet) -> bool:
    try:
        if (bits := keyset.raw_repr()) not in _keysets_seen:
            below = (keyset & torch._C._after_autograd_keyset).highestPriorityTypeId()
            _keysets_seen[bits] = below == torch._C.DispatchKey.CUDA
    except AttributeError as error:
        raise explain_missing_name(error) from error.__cause__
    return _keysets_seen[bits]


def redispatch_below_autograd(
    operator: torch._ops.OpOverload, keyset: torch.DispatchKeySet, args: Sequence[object]
) -> object:
    try:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keyset & torch._C._after_autograd_keyset, *args)
    except AttributeError as error:
        raise explain_missing_name(error) from error.__cause__


@uses_private_names
def destroy_library(library: torch.library.Library) -> None:
    library._destroy()
