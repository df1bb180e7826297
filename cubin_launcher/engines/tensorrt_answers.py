"""What TensorRT asks about an operator while it builds, answered from a trace or from a manifest.

Each question has the operator's arguments, with an Operand in place of each tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..frameworks.torch_plans import ExportedPlans, TracedPlans
from ..frameworks.torch_schema import flatten, map_tensors_in
from ..library.engines import TENSORRT
from ..runtime import devices
from ..specs import Dim, TensorSpec
from .tensorrt_lowering import Lowering, PtxLaunch, Result, Unfit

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
    def __init__(self, plans: TracedPlans) -> None:
        self._plans = plans
        self._examples: dict[tuple[int, ...], list[Any]] = {}
        self.add_example(plans.example)
        self.example = map_tensors_in(plans.example, lambda spec: Operand(spec.dtype, spec.shape))

    def add_example(self, values: Sequence[Any]) -> None:
        """Sizes that the wrapper accepts, for inputs of these ranks."""
        shapes = [value.shape for value in flatten(values) if isinstance(value, TensorSpec)]
        self._examples[tuple(map(len, shapes))] = shapes

    def example_results(self) -> list[Result]:
        return self.types(self.example)

    def types(self, values: Sequence[Any]) -> list[Result]:
        """For operands of which only the dtype and the rank are known."""
        return self._lowering(values, lambda operand, axis, seen: Range(seen, seen, seen)).results()

    def results(self, values: Sequence[Any]) -> list[Result]:
        return self._lowering(values, _known_or_any).results()

    def parameters(self, values: Sequence[Any]) -> Sequence[Any]:
        """What the numbers in a formula count."""
        return [value for value in flatten(values) if hasattr(value, "shape")]

    def check_fit(self, *, at_any_size: bool) -> None:
        """Raises Unfit, for the example's dtypes and numbers."""
        unknown = map_tensors_in(
            self._plans.example, lambda spec: Operand(spec.dtype, (None,) * len(spec.shape))
        )
        if not at_any_size:
            self._lowering(self.example, _known_or_any).launch()
            return
        try:
            lowering = self._lowering(unknown, _known_or_any)
            results = lowering.results()
        except Exception as error:  # Such as for an axis of 1 that must stay so.
            raise Unfit(f"with every size left open, {error!r}") from error
        lowering.prove(lowering.launch(), results, is_profile=False)

    def launch(self, values: Sequence[Any]) -> PtxLaunch:
        """For operands with a profile. Raises Unfit."""
        lowering = self._lowering(values, lambda operand, axis, seen: operand.profile[axis])
        lowering.prove(launch := lowering.launch(), self.results(values), is_profile=True)
        return launch

    def _lowering(
        self, values: Sequence[Any], range_of: Callable[[Operand, int, int], Range]
    ) -> Lowering:
        ranks = tuple(len(operand.sizes) for operand in operands_in(values))
        if ranks not in self._examples:
            raise ValueError(
                f"{self._plans.name}(): the plugin's inputs must have the ranks of the operator's "
                f"example, {next(iter(self._examples))}, got {ranks}; reshape them, or register "
                "another operator"
            )
        shapes, typical = enumerate(self._examples[ranks]), {}

        def declare(operand: Operand) -> TensorSpec:
            (index, seen), dims = next(shapes), []
            for axis, size in enumerate(seen):
                low, middle, high = range_of(operand, axis, size)
                dims.append(dim := Dim(f"input{index}_size{axis}", min=low, max=high))
                typical[dim] = middle
            return TensorSpec(dims, operand.dtype)

        declared = map_tensors_in(values, declare)
        return Lowering(self._plans, declared, typical, devices.current_or_stand_in())


def _known_or_any(operand: Operand, axis: int, seen: int) -> Range:
    if (size := operand.sizes[axis]) is not None:
        return Range(size, size, size)
    typical = max(seen, 2)  # Wrappers treat 0 and 1 apart.
    largest = min(2 ** (_MAX_ELEMENT_BITS // len(operand.sizes)), _MAX_SIZE)
    return Range(1, typical, max(largest, 2 * typical))


class ExportedAnswers:
    def __init__(self, plans: ExportedPlans) -> None:
        self._name, self._overloads = plans.name, plans.overloads
        self.example = [
            Operand(p["dtype"], (None,) * len(p["shape"])) if "shape" in p else 0
            for p in plans.overloads[0]["parameters"]
        ]

    def add_example(self, values: Sequence[Any]) -> None:
        """The manifest has every rank already."""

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
        def fits(parameter: Any, value: Any) -> bool:
            if "shape" not in parameter:
                return True
            pairs = zip(parameter["shape"], value.sizes, strict=False)
            return (parameter["dtype"], len(parameter["shape"])) == (
                value.dtype,
                len(value.sizes),
            ) and all(isinstance(ours, str) or theirs in (None, ours) for ours, theirs in pairs)

        fitting = [o for o in self._overloads if all(map(fits, o["parameters"], values))]
        found = [self._results_of(overload) for overload in fitting]
        if not found or any(key(other) != key(found[0]) for other in found):
            given = ", ".join(f"{o.dtype}{list(o.sizes)}" for o in operands_in(values))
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
