"""Keeps an operator's tensors overlapping as in eager, in a graph that torch has made functional.

Such a graph knows values, not memory. It may give two copies of a tensor that the operator got
twice, and it may drop a clone, so that a source becomes the very tensor that is written. Where
either would matter, the graph gets a second operator instead, which has a Wiring as an argument:

- Tensors that share memory with a written one travel as their common base, of which the operator
  takes the views again.
- A tensor that was apart from a written one is copied if it arrives overlapping it.
"""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ... import dtypes
from ...compat import torch_api, torch_compiler, torch_operators
from .operator_plans import Plans
from .overlap import tensors_overlap
from .schema import Parameter, flatten, positions_in, schema_text, unflatten

_NAMESPACE = "cubin_launcher_graph"
_EXTRA_PARAMETERS = (Parameter("cl_wiring", "str"), Parameter("cl_layouts", "SymInt[]?"))


class _View(NamedTuple):
    places: Sequence[int]  # The flat arguments that are this tensor.
    base: int  # The flat argument in which its base travels.
    dtype: str | None  # None if it is the base itself.
    rank: int  # `cl_layouts` holds this many sizes and strides for it, then a byte offset.


class Wiring(NamedTuple):
    views: Sequence[_View]
    apart: Sequence[tuple[int, int]]  # Pairs of flat arguments: one is read, the other written.


def register(
    target: Any,
    own_library: torch.library.Library,
    plans: Plans,
    run: Callable[..., object],
    fake: Callable[..., object],
    prepare: Callable[[Sequence[object]], object],
) -> torch.library.Library:
    """Registers the second operator for `target`, whose kernels are `run` and `fake`, and returns
    the Library that holds it. `prepare` makes the plan for a call."""
    library = torch.library.Library(_NAMESPACE, "FRAGMENT")
    short_name = target.name().replace("::", "__")
    parameters = [*plans.parameters, *_EXTRA_PARAMETERS]
    schema = schema_text(parameters, plans.written, plans.output_count)
    library.define(short_name + schema, tags=target.tags)
    wired = getattr(getattr(torch.ops, _NAMESPACE), short_name).default
    has_lists = any(parameter.type.endswith("[]") for parameter in plans.parameters)
    library.impl(short_name, _unwiring(run, has_lists), "CompositeExplicitAutograd")
    torch.library.register_fake(wired, _unwiring(fake, has_lists), lib=library)

    def make_functional(
        mode: Any, op: object, types: Sequence[type], args: Sequence[object], kwargs: object
    ) -> object:
        # A subclass is unwrapped first, and comes here again. An exported graph is not optimised,
        # so it keeps the operator, with its backward, unless a write would be lost.
        if torch_operators.are_functional(types) and (plans.written or not mode.export):
            prepare(args)
            with mode:
                wired_args = _wire(plans, args, may_be_optimised=not mode.export)
                if wired_args is not None:
                    return wired(*wired_args)
        return mode.__torch_dispatch__(op, types, args, kwargs)

    torch_operators.on_functionalisation(target, make_functional, own_library)
    return library


def _wire(plans: Plans, args: Sequence[object], *, may_be_optimised: bool) -> list[object] | None:
    """Returns the arguments of the second operator, or None if the first one will do."""
    flat, positions = flatten(args), positions_in(args)
    tensors = {place: x for place, x in enumerate(flat) if isinstance(x, torch.Tensor)}
    written = {place for place in tensors if positions[place] in plans.written}
    # A plan that writes a copy must also know which other arguments are that tensor.
    touched = written | {place for place in tensors if positions[place] in plans.copied_by_plans}
    groups: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {}
    for place, tensor in tensors.items():
        groups.setdefault(tensor.untyped_storage(), {})[place] = tensor

    views: list[_View] = []
    layouts: list[object] = []
    travelling: dict[int, int] = {}  # For each flat argument, the one that carries its tensor.
    for group in groups.values():
        if _may_travel_apart(group, written, touched):
            travelling |= {place: place for place in group}
            continue
        carrier = min(group.keys() & written or group)
        base = _common_base(plans.name, [*group.values()])
        for tensor in {id(x): x for x in group.values()}.values():
            places = [place for place, other in group.items() if other is tensor]
            dtype = None if tensor is base else dtypes.name_of(tensor.dtype)
            views.append(_View(places, carrier, dtype, tensor.ndim))
            if tensor is not base:
                start = tensor.storage_offset() * tensor.itemsize
                offset = start - base.storage_offset() * base.itemsize
                layouts += [*tensor.shape, *tensor.stride(), offset]
        for place in group:
            flat[place] = base if place == carrier else base.new_empty(0)
            travelling[place] = carrier

    # A compiler does not merge two inputs of its graph. If they overlap, they do so in eager too.
    inputs = torch_operators.storages_of_graph_inputs()
    is_input = {place: torch_operators.storage_below(x) in inputs for place, x in tensors.items()}
    apart = {
        (travelling[source], travelling[target])
        for source, target in itertools.product(tensors if may_be_optimised else (), touched)
        if travelling[source] not in written
        and tensors[source].untyped_storage() is not tensors[target].untyped_storage()
        and not (is_input[source] and is_input[target])
    }
    if not (views or apart):
        return None
    return [*unflatten(flat, args), json.dumps(Wiring(views, sorted(apart))), layouts or None]


def _may_travel_apart(group: dict[int, torch.Tensor], written: set[int], touched: set[int]) -> bool:
    """Whether the tensors of one storage, keyed by flat argument, can do without their base."""
    pairs = [pair for pair in itertools.combinations(group, 2) if touched.intersection(pair)]
    if not pairs:
        return True
    if any(group[a] is group[b] or tensors_overlap(group[a], group[b]) for a, b in pairs):
        return False
    if len({id(torch_operators.base_of(group[place])) for place in group.keys() & written}) > 1:
        return False  # Torch would keep the writes through only one of those bases.
    # At other sizes they may overlap, but torch keeps written views of one base together.
    numbers = (n for x in group.values() for n in (*x.shape, *x.stride(), x.storage_offset()))
    return group.keys() <= written or all(isinstance(number, int) for number in numbers)


def _common_base(function: str, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if all(tensor is tensors[0] for tensor in tensors):
        return tensors[0]
    bases = [*map(torch_operators.base_of, tensors)]
    for base in bases:
        if torch_operators.is_whole_storage(base) or all(other is base for other in bases):
            return base
    raise ValueError(
        f"{function}(): in a graph, arguments that share memory with a written one must be views "
        "of one tensor, got some that were detached or viewed in another dtype; pass a .clone()"
    )


@functools.lru_cache(4096)
def _read_wiring(text: str) -> Wiring:
    views, apart = json.loads(text)
    return Wiring([_View(*view) for view in views], apart)


def _unwiring(kernel: Callable[..., object], has_lists: bool) -> Callable[..., object]:
    share_storage = torch_operators.share_storage

    def run(*args: Any) -> object:
        values, (views, apart) = args[:-2], _read_wiring(args[-2])
        flat = flatten(values) if has_lists else [*values]
        for source, target in apart:
            if share_storage(flat[source], flat[target]):
                _separate(flat, source, target, apart)
        if views:
            _take_views(flat, views, args[-1] or ())
        return kernel(*(unflatten(flat, values) if has_lists else flat))

    return run


def _separate(flat: list[Any], source: int, target: int, apart: Sequence[Sequence[int]]) -> None:
    tensor = flat[source]
    if tensor is not flat[target] and not tensors_overlap(tensor, flat[target]):
        return
    # The copy keeps the strides, because the plan and the layout of its results may depend on them.
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    is_empty = torch_compiler.hint(tensor.numel()) == 0
    memory = tensor if is_empty else tensor.as_strided((span,), (1,))
    copy = memory.clone().as_strided(shape, strides)
    for place, other in apart:  # A tensor that was given twice gets one copy.
        if other == target and flat[place] is tensor:
            flat[place] = copy


def _take_views(flat: list[Any], views: Sequence[_View], layouts: Sequence[int]) -> None:
    bases, numbers = [*flat], iter(layouts)
    for view in views:
        tensor = bases[view.base]
        if view.dtype is not None:
            shape, strides = (tuple(itertools.islice(numbers, view.rank)) for _ in range(2))
            dtype = getattr(torch, view.dtype)
            tensor = torch_api.view_of(tensor, shape, strides, dtype, next(numbers))
        for place in view.places:
            flat[place] = tensor
