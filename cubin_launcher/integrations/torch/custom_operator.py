"""cl.to_torch: a jit function or a library's export as a torch operator."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ...compat import torch_api, torch_compiler, torch_operators
from ...library.loaded import Export
from ...pickling import public
from ...plan.decoding import DecodedPlan
from ...shim.devices import Device
from ...shim.objects import plain_scalar
from ...tracing.trace import active_trace
from .. import contract
from ..plans import gradient_builder, values_in
from . import aliases, autograd, handoff, schema
from .conditions import conditions_of
from .operator_plans import ExportedPlans, TracedPlans, device_of, gpu_of
from .overlap import tensors_overlap
from .results import write_result_maker
from .symbolic_sizes import SYMBOLIC_OPERATIONS

_R = TypeVar("_R")

_PLAIN_TYPES = frozenset([torch.Tensor, torch.nn.Parameter, type(None)])

_operators: dict[str, Operator] = {}


@public
def to_torch(
    function: Callable[..., _R],
    name: str,
    example: Sequence[object] | None = None,
    backward: Callable[..., object] | None = None,
    writes: Sequence[str | int] | None = None,
) -> Callable[..., _R]:
    """Registers `torch.ops.<namespace>.<name>`, and returns a callable with the function's result.

    `function` is a library's export, or a jit function with `example`, a tuple of its arguments.
    `backward(inputs, results, grads)` gets three tuples and returns a gradient or None for each
    input. `writes` lists the parameters that may be changed; any other is copied if it is written.
    """
    source = contract.as_function("to_torch", function)
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII)):
        raise ValueError(f"to_torch(): 'name' must be like 'mylib::rms_norm', got {name!r}")
    if backward is not None and not callable(backward):
        raise TypeError(f"to_torch(): 'backward' must be a function, got {type(backward).__name__}")
    if isinstance(source, Export):
        return Operator(name, ExportedPlans(source, writes), backward).function
    return Operator(name, TracedPlans(source, example, writes), backward).function


def operator_of(function: object) -> Operator | None:
    """Returns the Operator that cl.to_torch registered as this `torch.ops` function or overload."""
    return _operators.get(torch_operators.operator_name(function))


def operator_behind(function: object) -> Operator | None:
    """Returns the Operator for what cl.to_torch returned, or for its `torch.ops` function."""
    own = (operator for operator in _operators.values() if operator.function is function)
    return next(own, None) or operator_of(function)


def _hand_over_hidden_write(context: Any) -> None:
    operator = torch_compiler.compile_time_object(context, "self")
    handoff.give(operator._hidden_write(torch_compiler.compile_time_example(context, "args")))


class Operator:
    _is_replaced = False
    _libraries: list[torch.library.Library]

    def __init__(
        self, name: str, plans: TracedPlans | ExportedPlans, backward: Callable[..., object] | None
    ) -> None:
        self.name, self.plans, self._backward = name, plans, backward
        self._names = plans.names
        self._written, self._copied = tuple(sorted(plans.written)), tuple(sorted(plans.copied))
        if backward and plans.written:
            written = [self._names[position] for position in self._written]
            raise contract.refuse_backward_with_writes("to_torch", plans.name, written)
        # A gradient belongs to one result, so with a backward no two results may share a buffer.
        self._copies_views = copies = backward is not None
        self._result_maker = functools.cache(functools.partial(write_result_maker, copies))
        self._gradient_builder = functools.cache(gradient_builder)
        form = plans.entry.copied_outputs if backward else plans.entry.outputs
        launch = plans.checking_copies(form)
        run = self._marking_writes(launch)

        namespace, short_name = name.split("::")
        if replaced := _operators.pop(name, None):  # Defined again, as in a notebook.
            replaced._is_replaced = True
            while replaced._libraries:
                torch_operators.destroy_library(replaced._libraries.pop())
        _operators[name] = self
        self._libraries = [library := torch.library.Library(namespace, "FRAGMENT")]
        self._schema = schema.schema_text(plans.parameters, plans.written, plans.output_count)
        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
        library.define(short_name + self._schema, tags=tags)
        self.target = getattr(getattr(torch.ops, namespace), short_name).default
        library.impl(short_name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(name, self._fake, lib=library)
        kernel = autograd.make_kernel(self.target, run, self._check_recordable, self._differentiate)
        library.impl(short_name, kernel, "Autograd", with_keyset=True)
        if plans.written or plans.may_copy:  # A graph bumps the versions of its inputs itself.
            self._libraries.append(
                aliases.register(self.target, library, plans, launch, self._fake, self._plan)
            )
        self.function = self._make_callable()

    def _make_callable(self) -> Callable[..., Any]:
        """Returns the user's callable, which skips torch's dispatcher where nothing can notice."""
        parameters = self.plans.parameters
        tensors = [i for i, p in enumerate(parameters) if p.type in ("Tensor", "Tensor?")]
        can_skip = not self._copied and all(p.type != "Tensor[]" for p in parameters)
        count = len(parameters) if can_skip else -1
        run = self._marking_writes(self.plans.checking_copies(self.plans.entry))
        is_compiling, is_observed = torch.compiler.is_dynamo_compiling, torch_operators.is_observed
        is_grad_enabled, required = torch.is_grad_enabled, len(parameters) - self.plans.omissible

        def call(*args: Any, **kwargs: object) -> object:
            if kwargs or required <= len(args) < len(parameters):
                args = self.positional(args, kwargs)
            if is_compiling() or len(args) != count or is_observed():
                return self.call(args)
            for position in tensors:
                value = args[position]
                if type(value) not in _PLAIN_TYPES:
                    return self.call(args)
                if value is not None and value.requires_grad and is_grad_enabled():
                    return self.call(args)
            return run(*args)

        call.__name__ = call.__qualname__ = self.plans.name
        call.__doc__ = self.name + self._schema
        return call

    def positional(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[object, ...]:
        rest = self._names[len(args) :]
        if isinstance(self.plans, ExportedPlans):
            contract.check_keywords(self.plans.name, kwargs, self.plans.unclear_keywords)
        omissible = self._names[len(self._names) - self.plans.omissible :]
        kwargs = {**{name: None for name in rest if name in omissible}, **kwargs}
        if len(args) > len(self._names) or sorted(kwargs) != sorted(rest):
            raise TypeError(
                f"{self.plans.name}(): the operator takes ({', '.join(self._names)}), got "
                f"{len(args)} arguments and the keywords {list(kwargs)}; pass just those"
            )
        return (*args, *[kwargs[name] for name in rest])

    def _marking_writes(self, run: Callable[..., object]) -> Callable[..., object]:
        def run_and_mark(*args: object) -> object:
            result = run(*args)
            for value in schema.flatten([args[position] for position in self._written]):
                if isinstance(value, torch.Tensor):
                    torch.autograd.graph.increment_version(value)
            return result

        return run_and_mark if self._written else run

    def call(self, args: tuple[object, ...]) -> object:
        is_compiling = torch.compiler.is_dynamo_compiling()
        if not is_compiling and (active_trace() or len(args) != len(self._names)):
            return self.plans.entry(*args)  # The entry traces the wrapper, or raises the error.
        if self._is_replaced:
            raise RuntimeError(
                f"{self.plans.name}(): its operator's name was registered again; call what the "
                "later cl.to_torch returned"
            )
        if isinstance(self.plans, ExportedPlans):
            args = args if is_compiling else tuple(map(plain_scalar, args))
            args = tuple([contract.plain_for_export(x) for x in args])
        if self._copied:
            args = self._with_copies(args)
        if is_compiling and self._written and not torch.compiler.is_exporting():
            # torch.compile's disk caches know only the operator's name, and would otherwise give
            # a graph that was made for other writes.
            torch_compiler.note_in_graph(self._schema)
        outputs = self.target(*args)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if is_compiling:
            return handoff.take()(schema.flatten(args), outputs)
        args = tuple(map(schema.Parameter.as_declared, self.plans.parameters, args))
        gpu = gpu_of(args)
        return self._result_maker(self._plan(args, gpu), gpu)(schema.flatten(args), outputs)

    def _with_copies(self, args: tuple[Any, ...]) -> tuple[object, ...]:
        """Copies the tensors that an export writes though `writes=` omits them. A tensor that is
        given twice gets one copy, or none if `writes=` lists either of its parameters."""
        if torch.compiler.is_dynamo_compiling():
            torch_compiler.at_compile_time()(_hand_over_hidden_write)
            hidden = handoff.take()
        else:
            hidden = self._hidden_write(args)
        if hidden is not None:
            raise contract.refuse_copy_of_shared(self.plans.name, *hidden)
        for position in self._positions_to_copy(args):
            tensor, copy = args[position], args[position].clone()
            args = tuple([copy if value is tensor else value for value in args])
        return args

    def _positions_to_copy(self, args: Sequence[object]) -> list[int]:
        handled = [args[position] for position in self._written if position not in self._copied]
        positions = []
        for position in self._copied:
            if not any([args[position] is other for other in handled]):  # noqa: C419 (for Dynamo)
                positions.append(position)
                handled.append(args[position])
        return positions

    def _hidden_write(self, args: Sequence[object]) -> tuple[str, str] | None:
        """Returns the names of a parameter whose copy is written and of one that it overlaps."""
        for position in self._positions_to_copy(args):
            tensor = args[position]
            for name, other in zip(self._names, args, strict=True):
                if not (isinstance(tensor, torch.Tensor) and isinstance(other, torch.Tensor)):
                    continue
                is_hidden = other is not tensor and tensors_overlap(tensor, other)
                if is_hidden and position in self._plan(args).written:
                    return self._names[position], name
        return None

    def partial_outputs(self, args: Sequence[object]) -> list[int]:
        """Returns the positions at which the result has only a view of the operator's output."""
        plan = self._plan(args)
        return [
            position
            for position, output in enumerate(plan.outputs)
            if plan.first_sharing(position) == position and output.storage.argument is None
            if not (output.whole or self._copies_views)
        ]

    def acts_as_eager(self, args: Sequence[object]) -> bool:
        """Returns False if the wrapper stores outside its arguments, or if it reads requires_grad,
        or a mode of torch, that is now on."""
        self._plan(args)
        if self.plans.leaves_out_stores:
            return False
        tensors = schema.tensors_among(args)
        is_on = {**torch_api.FACTS, "requires_grad": lambda: any(x.requires_grad for x in tensors)}
        return not any(is_on[mode]() for mode in self.plans.observed_modes)

    def _check_recordable(self, args: Sequence[object]) -> None:
        """Raises if autograd would record a wrong gradient for this call."""
        for position in self._written:
            if torch_operators.any_requires_grad(args[position]):
                raise RuntimeError(
                    f"{self.plans.name}(): '{self._names[position]}' is written, so it must not "
                    "require grad; call it under torch.no_grad(), or give writes=() and a backward"
                )
        if self._backward and "requires_grad" in self.plans.observed_modes:
            raise RuntimeError(
                f"{self.plans.name}(): the wrapper reads requires_grad, which is False inside an "
                "operator; pass what it should do as an argument"
            )

    def _plan(self, args: Sequence[object], gpu: Device | None = None) -> DecodedPlan:
        flat = schema.flatten(args)
        if not all(type(value) in _PLAIN_TYPES or type(value) in (int, float) for value in flat):
            flat = schema.with_plain_sizes(flat)
        return self.plans.find(flat, gpu or gpu_of(args))

    def _fake(self, *args: object) -> torch.Tensor | tuple[torch.Tensor, ...] | None:
        flat, device, gpu = schema.flatten(args), device_of(args), gpu_of(args)
        plan, values = self._plan(args, gpu), values_in(flat, gpu, SYMBOLIC_OPERATIONS)
        # These become guards of the compiled graph, which is right only where the plan is.
        for condition in conditions_of(self.plans, plan, flat, gpu):
            torch_compiler.assume(condition)
        handoff.give(self._result_maker(plan, gpu))  # For `call`: torch.compile cannot pick a plan.
        outputs = []
        for position, output in enumerate(plan.outputs):
            buffer = plan.buffers.get(output.storage)
            is_first = plan.first_sharing(position) == position
            is_copy = not (is_first and output.whole) if buffer else output.detached
            if self._copies_views and is_copy:
                dtype = torch_api.DTYPES[output.layout.dtype]
                made = torch.empty(values.each(output.layout.shape), dtype=dtype, device=device)
            elif buffer and is_first:
                shape, strides = values.each(buffer.shape), values.each(buffer.strides)
                dtype = torch_api.DTYPES[buffer.dtype]
                made = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            else:  # The result is a view of an argument, or of an earlier output.
                made = torch.empty(0, dtype=torch.uint8, device=device)
            outputs.append(made)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def _differentiate(
        self, args: Sequence[object], outputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]
    ) -> Sequence[object]:
        if self._backward is None:
            raise RuntimeError(
                f"{self.target.name()} has no backward; give one to cl.to_torch, or call it "
                "under torch.no_grad()"
            )
        flat, gpu = schema.flatten(args), gpu_of(args)
        plan = self._plan(args, gpu)
        results = contract.as_tuple(self._result_maker(plan, gpu)(flat, outputs))
        own = [
            g if x.is_floating_point() or x.is_complex() else None
            for x, g in zip(outputs, grads, strict=True)
        ]
        placed = contract.as_tuple(self._gradient_builder(plan)(iter(own)))
        returned = self._backward(tuple(args), results, placed)
        return contract.read_gradients(self.plans.name, returned, len(args))
