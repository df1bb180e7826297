"""What TensorRT asks about an operator while it builds, answered from a trace or from a manifest.

Each question has the operator's arguments, with an Operand in place of each tensor.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...library.format.engines import TENSORRT
from ...library.format.manifest import OverloadFields, ParameterFields, signatures_of
from ...shim import devices
from ...specs import Dim, TensorSpec
from ..torch.operator_plans import ExportedPlans, TracedPlans
from ..torch.schema import flatten, map_tensors
from .aot import PtxLaunch, Result, TracedWrapper, Unfit

Shapes = tuple[tuple[int, ...], ...]

_PLAIN_SIZE = 16
_MAX_SIZE = 2**31 - 1
_MAX_ELEMENT_BITS = 48  # Bounds a tensor whose sizes are open, far above what a GPU holds.


class Range(NamedTuple):
    min: int
    typical: int
    max: int


@dataclass(frozen=True)
class Operand:
    dtype: str
    sizes: tuple[int | None, ...]  # None where it varies, or is not known yet.
    profile: tuple[Range, ...] = ()


def operand_of(spec: Any) -> Operand:
    return Operand(spec.dtype, spec.shape)


def operands_in(values: Sequence[object]) -> list[Operand]:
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
        self.example = map_tensors(operand_of, plans.example)
        self._examples: list[Shapes] = []
        self._results: dict[str, list[Result]] = {}
        self.add_example(self.example)

    def add_example(self, values: Sequence[object]) -> None:
        self._examples.insert(0, self._first_accepted(values, _fixed)[0])

    def example_results(self) -> list[Result]:
        return self.types(self.example)

    def types(self, values: Sequence[object]) -> list[Result]:
        """Returns the results for operands of which only the dtype and the rank are known."""
        return self._first_accepted(values, _fixed)[1].results()

    def results(self, values: Sequence[object]) -> list[Result]:
        """Returns the results' formulas, and keeps them so that `launch` proves the same ones."""
        key = repr(map_tensors(lambda operand: (operand.dtype, operand.sizes), values))
        if key not in self._results:
            self._results[key] = self._first_accepted(values, _open_if_unknown)[1].results()
        return self._results[key]

    def parameters(self, values: Sequence[object]) -> Sequence[object]:
        """Returns the arguments that a formula's indices refer to, which are only the tensors."""
        return [value for value in flatten(values) if hasattr(value, "shape")]

    def check_fit(self, *, at_any_size: bool) -> None:
        """Raises Unfit unless aot_impl can serve calls with the example's dtypes and numbers."""
        if not at_any_size:
            self._first_accepted(self.example, _fixed)[1].launch()
            return
        unknown = map_tensors(lambda o: Operand(o.dtype, (None,) * len(o.sizes)), self.example)
        traced = self._first_accepted(unknown, _open_if_unknown)[1]
        try:
            results = traced.results()
        except ValueError as error:
            raise Unfit(f"with every size left open, {error}") from error
        traced.prove(traced.launch(), results, is_profile=False)

    def launch(self, values: Sequence[object]) -> PtxLaunch:
        """Returns the one launch that serves the operands' whole profile, or raises Unfit."""
        traced = self._trace(values, [operand.profile for operand in operands_in(values)])
        traced.prove(launch := traced.launch(), self.results(values), is_profile=True)
        return launch

    def _first_accepted(
        self, values: Sequence[object], range_of: Callable[[Operand, int, int], Range]
    ) -> tuple[Shapes, TracedWrapper]:
        operands, errors = operands_in(values), {}
        for shapes in dict.fromkeys(_guesses(operands, self._examples)):
            ranges = [
                [range_of(operand, axis, size) for axis, size in enumerate(shape)]
                for operand, shape in zip(operands, shapes, strict=True)
            ]
            try:
                return shapes, self._trace(values, ranges)
            except Exception as error:  # Whatever the wrapper raises.
                errors[shapes] = error
        shapes, cause = next(iter(errors.items()))
        raise ValueError(
            f"{self._plans.name}(): the wrapper must accept the layer's inputs, got {cause!r} for "
            f"shapes {shapes}; sizes that vary are guessed from the operator's example, so give "
            "one that is like the layer"
        ) from cause

    def _trace(self, values: Sequence[object], ranges: Sequence[Sequence[Range]]) -> TracedWrapper:
        remaining, typical = enumerate(ranges), {}

        def declare(operand: Operand) -> TensorSpec:
            (index, own), dims = next(remaining), []
            for axis, (low, middle, high) in enumerate(own):
                dims.append(dim := Dim(f"input{index}_size{axis}", min=low, max=high))
                typical[dim] = middle
            return TensorSpec(dims, operand.dtype)

        declared = map_tensors(declare, values)
        return TracedWrapper(self._plans, declared, typical, devices.device_for_example(None))


def _guesses(operands: Sequence[Operand], examples: Sequence[Shapes]) -> Iterator[Shapes]:
    """Yields shapes that keep an example's equal sizes equal. Sizes of 0 and 1 are tried last,
    because wrappers often treat them specially."""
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

    def add_example(self, values: Sequence[object]) -> None:
        self.types(values)  # No example is needed, but a layer that cannot work is refused now.

    def example_results(self) -> list[Result]:
        return self._results_of(self._overloads[0])

    def types(self, values: Sequence[object]) -> list[Result]:
        return self._agreed(values, lambda results: [(r.dtype, len(r.shape)) for r in results])

    def results(self, values: Sequence[object]) -> list[Result]:
        return self._agreed(values, lambda results: [(r.dtype, r.shape) for r in results])

    def parameters(self, values: Sequence[object]) -> Sequence[object]:
        return values

    def check_fit(self, *, at_any_size: bool) -> None:
        raise Unfit("it is of a built library, which holds CUBINs, and aot_impl takes PTX")

    def _agreed(
        self, values: Sequence[object], key: Callable[[list[Result]], object]
    ) -> list[Result]:
        fitting = [overload for overload in self._overloads if _fits(overload, values)]
        found = [self._results_of(overload) for overload in fitting]
        if not found or any(key(other) != key(found[0]) for other in found):
            given = ", ".join(
                f"{v.dtype}{list(v.sizes)}" if isinstance(v, Operand) else str(v) for v in values
            )
            raise ValueError(
                f"{self._name}(): the plugin's inputs must fit overloads that agree on their "
                f"results, got {given}, which fit {len(found)}. The library accepts:\n  "
                + "\n  ".join(signatures_of(self._overloads))
            )
        return found[0]

    def _results_of(self, overload: OverloadFields) -> list[Result]:
        tensors = overload["result_tensors"]
        if any(tensor["shape"] is None or len(tensor["dtypes"]) > 1 for tensor in tensors):
            raise ValueError(
                f"for TensorRT, each result of {self._name}() must have one dtype, and one formula "
                f"for its shape, got {overload['signature']}; narrow the Dims"
            )
        return [Result(t["dtypes"][0], t["shape"] or [], t["optional"]) for t in tensors]


def _fits(overload: OverloadFields, values: Sequence[object]) -> bool:
    def allows(declared: int | str | None, size: int | None) -> bool:
        if size is None or declared is None or isinstance(declared, int):
            return size is None or declared in (None, size)
        dim = overload["dims"][declared]
        return size in range(dim["min"], dim["max"] + 1, dim["multiple_of"])

    def accepts(parameter: ParameterFields, value: Any) -> bool:
        if "choices" in parameter:
            return value in parameter["choices"][parameter["chosen"]]["spellings"]
        if parameter.get("absent"):
            return False
        if "shape" not in parameter:
            return allows(parameter.get("dim"), value)
        is_alike = (parameter["dtype"], len(parameter["shape"])) == (value.dtype, len(value.sizes))
        return is_alike and all(map(allows, parameter["shape"], value.sizes))

    return all(map(accepts, overload["parameters"], values))
