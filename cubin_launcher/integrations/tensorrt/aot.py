"""A wrapper in the terms of tensorrt.plugin: formulas of sizes, and at most one launch.

TensorRT checks no guard, so a launch is handed over only with a proof that it is the wrapper's at
every shape that an engine can be given.
"""

from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import NamedTuple

from ...kernels import elf
from ...kernels.cubin import Cubin
from ...library.declare.calls import MULTIPROCESSORS, DeclaredCalls
from ...library.declare.overload import Overload
from ...lowering.checks import check_grids
from ...lowering.cuda_call import CudaCall
from ...plan.plan import Launch, Plan, Pointer
from ...shim.devices import Device
from ...specs import Dim
from ...symbolic import formulas
from ...symbolic.expr import Expr, const
from ...symbolic.formulas import Formula
from ...symbolic.numbers import number, peek
from ...symbolic.scope import Guard, Scope
from ...symbolic.search import Point
from ...tracing.tracer import ZEROED_FACTS, in_new_thread, record, scope_without
from ...tuning.variants import Recording
from ..torch.operator_plans import TracedPlans

_MAX_PLANS = 64
_MAX_SHARED_BYTES = 48 * 1024  # More needs an attribute of the kernel, which aot_impl cannot set.
_FORMULAS = "sums, products and quotients of the inputs' sizes"


class Unfit(Exception):
    """Says why aot_impl cannot serve."""


class _OutOfRange(Unfit):
    """The launch is refused in torch as well, so no engine needs it."""


class Result(NamedTuple):
    dtype: str
    shape: Sequence[Formula]
    is_copy: bool


class PtxLaunch(NamedTuple):
    cubin: Cubin
    # The grid, the block, the bytes of shared memory, then the arguments between the pointers.
    numbers: Sequence[Formula]

    def ptx(self) -> bytes:
        return self.cubin.path.with_suffix(".ptx").read_bytes()


class TracedWrapper:
    """Traces a wrapper for TensorRT. `values` are the operator's arguments, with TensorSpecs."""

    def __init__(
        self,
        plans: TracedPlans,
        values: Sequence[object],
        typical: Mapping[Dim, int],
        device: Device,
    ) -> None:
        self._name, self._device = plans.name, device
        overload = Overload(plans.name, plans.wrapper, *plans.wrapper_arguments(values))
        calls = self._calls = DeclaredCalls(overload, device, (device.multiprocessors,) * 2)
        # TensorRT aligns every tensor to 256 bytes.
        self._space = calls.space.fixing({a: calls.space.typical[a] for a in calls.addresses})
        sizes = {leaf: typical[dim] for leaf, dim in calls.dims.items()}
        self._space.typical = {**self._space.typical, **sizes}
        self._typical = in_new_thread(self._record, self._space.typical)

    def results(self) -> list[Result]:
        results = []
        for index, tensor in enumerate(self._typical.plan.result_tensors):
            if (shape := _formulas(tensor.layout.shape)) is None:
                raise ValueError(
                    f"for TensorRT, the sizes of result {index} of {self._name}() must be "
                    f"{_FORMULAS}, got ({', '.join(map(self._show, tensor.layout.shape))}); leave "
                    "that result out, or give those inputs fixed sizes"
                )
            results.append(Result(tensor.layout.dtype.name, shape, tensor.copy is not None))
        return results

    def launch(self) -> PtxLaunch:
        """Returns the launch of the typical call, or raises Unfit."""

        def lower() -> PtxLaunch:
            with _scope_below(self._typical).entered():
                cubin, numbers = self._lower(self._typical)
            if (found := _formulas(numbers)) is None:
                odd = self._show(next(n for n in numbers if formulas.formula_of(n) is None))
                raise Unfit(f"its launch needs {odd}, and TensorRT has only {_FORMULAS}")
            return PtxLaunch(cubin, found)

        return in_new_thread(lower)

    def prove(self, launch: PtxLaunch, results: Sequence[Result], *, is_profile: bool) -> None:
        """Raises Unfit unless the wrapper has just this launch and these results in every call.

        Only with `is_profile` must the launch also stay within the limits of grids and parameters.
        """
        points = []

        def serve(point: Point) -> Iterable[Guard]:
            points.append(point)
            if len(points) > _MAX_PLANS:
                raise Unfit(f"the wrapper tells more than {_MAX_PLANS} kinds of shape apart")
            where = f"at {self._calls.describe(point)}, " if self._calls.dims else ""
            try:
                recording = self._record(point)
            except Exception as error:
                raise Unfit(f"{where}the wrapper raises {error!r}") from error
            scope = _scope_below(recording)
            try:
                with scope.entered():
                    self._check_call(recording, launch, results)
            except Unfit as reason:
                if is_profile or not isinstance(reason, _OutOfRange):
                    raise Unfit(f"{where}{reason}") from None
            return [*recording.plan.guards, *scope.guards]

        space = self._space.fixing({})
        in_new_thread(space.cover, (), space.typical, serve)
        if space.undecided:
            guard = self._calls.printer().guard(space.undecided[0])
            raise Unfit(f"it could not be proven that no shapes have {guard}")

    def _show(self, item: Expr) -> str:
        return self._calls.printer().expr(item)

    def _record(self, point: Point) -> Recording:
        overload, request = self._calls.overload, self._calls.request(point)
        scope = scope_without(request, *ZEROED_FACTS)
        scope.pinned[MULTIPROCESSORS] = self._device.multiprocessors  # An engine is for one GPU.
        return record(overload, request, scope, dense=True)

    def _lower(self, recording: Recording) -> tuple[Cubin, list[Expr]]:
        calls = [call for site in recording.sites for call in site.candidates[0].calls]
        if len(calls) != 1:
            copies = any(tensor.copy for tensor in recording.plan.result_tensors)
            note = ", counting copies of results that are views" * copies
            raise Unfit(f"it makes {len(calls)} launches{note}, and aot_impl takes one")
        if not isinstance(calls[0], CudaCall):
            raise Unfit(
                f"{calls[0].name} is a Triton kernel, whose PTX takes two pointers that TensorRT "
                "does not pass"
            )
        try:
            (launch,) = recording.sites[0].candidates[0].lower(self._device)
            check_grids([launch])
        except ValueError as error:
            raise _OutOfRange(str(error)) from error
        _check_attributes(launch)
        between = [*map(_signed, _between_pointers(launch, recording.plan))]
        return launch.cubin, [*launch.grid, *launch.block, launch.shared_bytes, *between]

    def _check_call(
        self, recording: Recording, launch: PtxLaunch, results: Sequence[Result]
    ) -> None:
        tensors = recording.plan.result_tensors
        actual = [(tensor.layout.dtype.name, len(tensor.layout.shape)) for tensor in tensors]
        if actual != [(result.dtype, len(result.shape)) for result in results]:
            raise Unfit("its results have other dtypes or ranks")
        for result, tensor in zip(results, tensors, strict=True):
            self._compare(result.shape, tensor.layout.shape)
        if all(0 in map(number, tensor.layout.shape) for tensor in tensors):
            return  # There is nothing to compute.
        cubin, numbers = self._lower(recording)
        if cubin.digest != launch.cubin.digest:
            raise Unfit("it launches another kernel")
        self._compare(launch.numbers, numbers)

    def _compare(self, claimed: Sequence[Formula], actual: Sequence[Expr]) -> None:
        """Compares symbolic numbers, so that the search goes on to wherever they might differ."""
        declared = map(self._calls.sizes_of, range(len(self._calls.addresses)))
        tensors = [SimpleNamespace(shape=[*map(number, sizes)]) for sizes in declared]
        for formula, item in zip(claimed, actual, strict=True):
            if (value := formulas.evaluate(formula, tensors)) != number(item):
                raise Unfit(
                    f"its launch or result has {self._show(item)} where the formula of other "
                    f"shapes gives {peek(value)}"
                )


def _scope_below(recording: Recording) -> Scope:
    return Scope(recording.scope.values, recording.scope)


def _formulas(items: Sequence[Expr]) -> list[Formula] | None:
    """Returns each item's formula, whose indices count only tensors, or None if any has none."""
    found = [formula for item in items if (formula := formulas.formula_of(item)) is not None]
    return found if len(found) == len(items) else None


def _check_attributes(launch: Launch) -> None:
    cubin = launch.cubin
    if not cubin.path.with_suffix(".ptx").is_file():
        raise Unfit(f"{cubin.name} was loaded as a CUBIN, and aot_impl takes PTX")
    if launch.cluster or cubin.layout.cluster or launch.cooperative:
        raise Unfit(f"{cubin.name} needs a cluster or a cooperative launch, which aot_impl lacks")
    static = elf.resources(cubin.data, cubin.symbol).static_shared_bytes
    if number(launch.shared_bytes) + static > _MAX_SHARED_BYTES:
        raise Unfit(f"{cubin.name} needs over {_MAX_SHARED_BYTES} bytes of shared memory")


def _between_pointers(launch: Launch, plan: Plan) -> list[Expr]:
    name, parameters = launch.cubin.name, launch.parameters
    if plan.written_inputs():
        raise Unfit(f"{name} may write an input, through a pointer that is not const")
    if any(buffer.workspace_offset for buffer in plan.memory.buffers):
        raise Unfit("it needs a temporary, and aot_impl gives no workspace")
    inputs = sorted(plan.arguments, key=plan.arguments.__getitem__)
    outputs = [tensor.storage for tensor in plan.result_tensors]
    between = slice(len(inputs), len(parameters) - len(outputs))
    expected = [*inputs, *[None] * len(parameters[between]), *outputs]
    found = [
        p.storage if isinstance(p, Pointer) and p.byte_offset is const(0) else None
        for p in parameters
    ]
    if found != expected or any(isinstance(p, Pointer) for p in parameters[between]):
        raise Unfit(f"{name} does not take each input, then numbers, then each output")
    sizes = launch.cubin.layout.parameter_sizes[between]
    for position, (parameter, size) in enumerate(zip(parameters[between], sizes, strict=True)):
        if size != 4 or not isinstance(parameter, Expr):
            raise Unfit(
                f"parameter {len(inputs) + position} of {name} is not a number of 32 bits, the "
                "only kind that aot_impl passes"
            )
    return [parameter for parameter in parameters[between] if isinstance(parameter, Expr)]


def _signed(item: Expr) -> Expr:
    """Returns an argument as an int32. A constant, even a float, becomes the one with its bits."""
    if item.is_constant:
        return const((item.constant + 2**31) % 2**32 - 2**31)
    if number(item) >= 2**31:
        raise _OutOfRange("an argument does not fit in an int32")
    return item
