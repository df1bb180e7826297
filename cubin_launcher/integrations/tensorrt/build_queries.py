"""What TensorRT asks about an operator while it builds, answered from a trace or from a manifest.

Each question has the operator's arguments, with an Operand in place of each tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...library.format.engines import TENSORRT
from ...shim import devices
from ...specs import Dim, TensorSpec
from ..torch.operator_plans import ExportedPlans, TracedPlans
from ..torch.schema import flatten, map_tensors
from .aot import Lowering, PtxLaunch, Result, Unfit

Shapes = tuple[tuple[int, ...], ...]

_PLAIN_SIZE = 16
_MAX_SIZE = 2**31 - 1
_MAX_ELEMENT_BITS = 48  # Of a tensor that stands for any; far more than a GPU holds.


class Range(NamedTuple):
    min: int
    typical: int
    max: int


@dataclass(frozen=True)
class Operand:
    dtype: str
    sizes: tuple[int | None, ...]  # None where it varies, or is not known yet.
    profile: tuple[Range, ...] = ()


def operands_in(values: Sequence[Any]) -> list[Any]:
    return [value for value in flatten(values) if isinstance(value, Operand)]


def check_type(function: str, dtype: str, rank: int) -> None:
    if dtype not in TENSORRT.dtypes or rank > (TENSORRT.max_rank or rank):
        raise ValueError(
            f"for TensorRT, the tensors of {function}() must have up to {TENSORRT.max_rank} axes "
            f"and be one of {', '.join(TENSORRT.dtypes)}, got {dtype} of rank {rank}; view it as "
            "one of those"
        )


class TracedAnswers:
    """A trace needs sizes that the wrapper accepts, and TensorRT asks before it knows them all. So
    they are guessed from examples: the operator's, and one for each layer."""

    def __init__(self, plans: TracedPlans) -> None:
        self._plans = plans
        self.example = map_tensors(lambda spec: Operand(spec.dtype, spec.shape), plans.example)
        self._examples: list[Shapes] = []
        self._results: dict[str, list[Result]] = {}
        self.add_example(self.example)

    def add_example(self, values: Sequence[Any]) -> None:
        self._examples.insert(0, self._first_accepted(values, _fixed)[0])

    def example_results(self) -> list[Result]:
        return self.types(self.example)

    def types(self, values: Sequence[Any]) -> list[Result]:
        """For operands of which only the dtype and the rank are known."""
        return self._first_accepted(values, _fixed)[1].results()

    def results(self, values: Sequence[Any]) -> list[Result]:
        """Kept, so that a proof is of the formulas that TensorRT was given."""
        key = repr(map_tensors(lambda operand: (operand.dtype, operand.sizes), values))
        if key not in self._results:
            self._results[key] = self._first_accepted(values, _open_if_unknown)[1].results()
        return self._results[key]

    def parameters(self, values: Sequence[Any]) -> Sequence[Any]:
        """What the numbers in a formula count."""
        return [value for value in flatten(values) if hasattr(value, "shape")]

    def check_fit(self, *, at_any_size: bool) -> None:
        """Raises Unfit, for the example's dtypes and numbers."""
        if not at_any_size:
            self._first_accepted(self.example, _fixed)[1].launch()
            return
        unknown = map_tensors(lambda o: Operand(o.dtype, (None,) * len(o.sizes)), self.example)
        lowering = self._first_accepted(unknown, _open_if_unknown)[1]
        try:
            results = lowering.results()
        except ValueError as error:
            raise Unfit(f"with every size left open, {error}") from error
        lowering.prove(lowering.launch(), results, is_profile=False)

    def launch(self, values: Sequence[Any]) -> PtxLaunch:
        """For operands with a profile. Raises Unfit."""
        lowering = self._lowering(values, [operand.profile for operand in operands_in(values)])
        lowering.prove(launch := lowering.launch(), self.results(values), is_profile=True)
        return launch

    def _first_accepted(
        self, values: Sequence[Any], range_of: Callable[[Operand, int, int], Range]
    ) -> tuple[Shapes, Lowering]:
        operands, errors = operands_in(values), {}
        for shapes in dict.fromkeys(_guesses(operands, self._examples)):
            ranges = [
                [range_of(operand, axis, size) for axis, size in enumerate(shape)]
                for operand, shape in zip(operands, shapes, strict=True)
            ]
            try:
                return shapes, self._lowering(values, ranges)
            except Exception as error:  # Whatever the wrapper raises.
                errors[shapes] = error
        shapes, cause = next(iter(errors.items()))
        raise ValueError(
            f"{self._plans.name}(): the wrapper must accept the layer's inputs, got {cause!r} for "
            f"shapes {shapes}; sizes that vary are guessed from the operator's example, so give "
            "one that is like the layer"
        ) from cause

    def _lowering(self, values: Sequence[Any], ranges: Sequence[Sequence[Range]]) -> Lowering:
        remaining, typical = enumerate(ranges), {}

        def declare(operand: Operand) -> TensorSpec:
            (index, own), dims = next(remaining), []
            for axis, (low, middle, high) in enumerate(own):
                dims.append(dim := Dim(f"input{index}_size{axis}", min=low, max=high))
                typical[dim] = middle
            return TensorSpec(dims, operand.dtype)

        declared = map_tensors(declare, values)
        return Lowering(self._plans, declared, typical, devices.current_or_stand_in())


def _guesses(operands: Sequence[Operand], examples: Sequence[Shapes]) -> Iterator[Shapes]:
    """Sizes that are equal in an example stay so. 0 and 1 come last: wrappers treat them apart."""
    known = [operand.sizes for operand in operands]
    plain = tuple((_PLAIN_SIZE,) * len(sizes) for sizes in known)
    for example in (*examples, plain):
        if [*map(len, example)] != [*map(len, known)]:
            continue
        pairs = [[*zip(*both, strict=True)] for both in zip(example, known, strict=True)]
        now = {seen: size for axes in pairs for seen, size in axes if size is not None}
        for least in (2, 0):
            yield tuple(
                tuple(max(now.get(seen, seen), least) if n is None else n for seen, n in axes)
                for axes in pairs
            )


def _fixed(operand: Operand, axis: int, size: int) -> Range:
    return Range(size, size, size)


def _open_if_unknown(operand: Operand, axis: int, size: int) -> Range:
    if operand.sizes[axis] is not None:
        return Range(size, size, size)
    largest = min(2 ** (_MAX_ELEMENT_BITS // len(operand.sizes)), _MAX_SIZE)
    return Range(min(size, 1), size, max(largest, 2 * size))


class ExportedAnswers:
    def __init__(self, plans: ExportedPlans) -> None:
        self._name, self._overloads = plans.name, plans.overloads
        self.example = [
            Operand(p["dtype"], (None,) * len(p["shape"])) if "shape" in p else 0
            for p in plans.overloads[0]["parameters"]
        ]

    def add_example(self, values: Sequence[Any]) -> None:
        self.types(values)  # The manifest needs none, but a layer that cannot work is refused now.

    def example_results(self) -> list[Result]:
        return self._results_of(self._overloads[0])

    def types(self, values: Sequence[Any]) -> list[Result]:
        return self._agreed(values, lambda results: [(r.dtype, len(r.shape)) for r in results])

    def results(self, values: Sequence[Any]) -> list[Result]:
        return self._agreed(values, lambda results: [(r.dtype, r.shape) for r in results])

    def parameters(self, values: Sequence[Any]) -> Sequence[Any]:
        return values

    def check_fit(self, *, at_any_size: bool) -> None:
        raise Unfit("it is of a built library, which holds CUBINs, and aot_impl takes PTX")

    def _agreed(self, values: Sequence[Any], key: Callable[[list[Result]], Any]) -> list[Result]:
        fitting = [overload for overload in self._overloads if _fits(overload, values)]
        found = [self._results_of(overload) for overload in fitting]
        if not found or any(key(other) != key(found[0]) for other in found):
            given = ", ".join(
                f"{v.dtype}{list(v.sizes)}" if isinstance(v, Operand) else str(v) for v in values
            )
            raise ValueError(
                f"{self._name}(): the plugin's inputs must fit overloads that agree on their "
                f"results, got {given}, which fit {len(found)}. The library accepts:\n  "
                + "\n  ".join(overload["signature"] for overload in self._overloads)
            )
        return found[0]

    def _results_of(self, overload: Any) -> list[Result]:
        tensors = overload["result_tensors"]
        if any(tensor["shape"] is None or len(tensor["dtypes"]) > 1 for tensor in tensors):
            raise ValueError(
                f"for TensorRT, each result of {self._name}() must have one dtype, and one formula "
                f"for its shape, got {overload['signature']}; narrow the Dims"
            )
        return [Result(t["dtypes"][0], t["shape"], t["optional"]) for t in tensors]


def _fits(overload: Any, values: Sequence[Any]) -> bool:
    def allows(declared: Any, size: int | None) -> bool:
        if size is None or declared is None or isinstance(declared, int):
            return size is None or declared in (None, size)
        dim = overload["dims"][declared]
        return size in range(dim["min"], dim["max"] + 1, dim["multiple_of"])

    def accepts(parameter: Any, value: Any) -> bool:
        if "shape" not in parameter:
            return allows(parameter.get("dim"), value)
        is_alike = (parameter["dtype"], len(parameter["shape"])) == (value.dtype, len(value.sizes))
        return is_alike and all(map(allows, parameter["shape"], value.sizes))

    return all(map(accepts, overload["parameters"], values))
