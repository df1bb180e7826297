"""A plan's guards and results as plain Python, which runs on torch's symbolic sizes as well.

The code is generated so that torch.compile can inline it. It holds only numbers and this file's own
names: every other value of the plan is a variable in its namespace. Addresses count as aligned.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ... import dtypes
from ...compat import torch_api
from ...shim import objects
from ...shim.request import Token, example_address, plain_value
from ...symbolic import expr
from . import views

_INFIX = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "and": "&", "or": "|"}
_INFIX |= {"fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/", "fpow": "**", "pow": "**"}
_RELATIONS = {"eq": ("!=", "=="), "lt": (">=", "<")}
_FLOAT_RELATIONS = {"feq": "==", "flt": "<", "fle": "<="}
_TAKE_FLOATS = {
    *("trunc", "floor", "ceil", "round", "fadd", "fsub", "fmul", "fdiv", "fpow", "fneg", "fabs"),
    *("math", *_FLOAT_RELATIONS),
}


def _next_power_of_2(n: Any) -> Any:
    """By comparisons, so that a symbolic size is guarded to a range and not to one value."""
    power = 1
    while power < n:
        power *= 2
    return power if n > 0 else 0


def _unguarded(builtin: Any, symbolic: Any) -> Callable[..., Any]:
    """torch.compile makes the built-in symbolic by itself, and refuses torch's on plain numbers."""
    return lambda *args: (builtin if torch.compiler.is_dynamo_compiling() else symbolic)(*args)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **expr.OPERATIONS,
    "min": _unguarded(min, torch.sym_min),
    "max": _unguarded(max, torch.sym_max),
    "float": _unguarded(float, torch.sym_float),
    "next_power_of_2": _next_power_of_2,
    "bit_length": lambda n: int(math.log2(_next_power_of_2(abs(n) + 1))),
    "bits": lambda x: expr.bits_of(float(x) if isinstance(x, (float, torch.SymFloat)) else x),
    "xor": lambda a, b: operator.xor(int(a), int(b)),
    "math": lambda x, name: getattr(math, name)(x),
}


class ExampleTensor:
    """A tensor's plain sizes and strides: those of a fake tensor's example."""

    def __init__(self, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> None:
        self.shape, self.strides, self.dtype = tuple(shape), tuple(strides), dtype
        self.ndim = len(shape)

    def stride(self, dim: int) -> int:
        return self.strides[dim]


class Output(NamedTuple):
    """One tensor of the result."""

    dtype: dtypes.DType
    argument: int | None  # The one that it is a view of.
    first: int  # The first output with the same storage.
    whole: bool
    detached: bool
    reshapes: int | None


class Recipe:
    """Each function takes `a`, the plan's flat arguments.

    conditions(a, fact) yields what must hold for the plan to serve the call, given `signature`, the
    overload's part of a manifest. shapes(a) has those of the outputs. buffers(a) has the shape,
    strides and dtype in which the storage of each is allocated, or None for an argument's.
    placements(a) has the strides and the byte offset of each output in that storage, and
    values(a) all else in the result. views[i](a, source) makes an output of its storage, and
    build(a, tensors) the result of its tensors. hollow(tensors) is the same with None for every
    other value.
    """

    conditions: Callable[[Sequence[Any], Callable[[str], int]], Iterator[Any]]
    shapes: Callable[[Sequence[Any]], tuple[tuple[Any, ...], ...]]
    buffers: Callable[[Sequence[Any]], tuple[Any, ...]]
    placements: Callable[[Sequence[Any]], tuple[tuple[tuple[Any, ...], Any], ...]]
    values: Callable[[Sequence[Any]], tuple[Any, ...]]
    build: Callable[[Sequence[Any], Sequence[Any]], Any]
    hollow: Callable[[Sequence[Any]], Any]

    def __init__(self, plan: dict[str, Any], signature: dict[str, Any] | None = None) -> None:
        nodes = [node for node in plan["result"] if node["kind"] == "tensor"]
        results = [plan["result_tensors"][node["value"]] for node in nodes]
        storages, input_count = [result["storage"] for result in results], len(plan["inputs"])
        self.outputs = tuple(
            Output(
                dtypes.BY_PACKED[result["dtype"]],
                result["storage"] if result["storage"] < input_count else None,
                storages.index(result["storage"]),
                result["whole"],
                result["detached"],
                result["reshapes"],
            )
            for result in results
        )
        self.written: tuple[int, ...] = tuple(plan["written_inputs"])

        writer = _Writer(plan)
        writer.write_conditions(signature)
        writer.define("shapes(a)", lambda: [writer.slots(r["shape"]) for r in results])
        buffers = [plan["buffers"][s - input_count] if s >= input_count else None for s in storages]
        writer.define("buffers(a)", lambda: [b and writer.layout(b) for b in buffers])
        writer.define("placements(a)", lambda: [writer.placement(r) for r in results])
        writer.define("values(a)", lambda: [writer.value(node) for node in plan["result"]])
        for position, result in enumerate(results):
            writer.define(f"view{position}(a, source)", functools.partial(writer.view, result))
        writer.define("build(a, tensors)", lambda: writer.result(hollow=False))
        writer.define("hollow(tensors)", lambda: writer.result(hollow=True))
        exec(compile("\n".join(writer.lines), "<recipe>", "exec"), writer.names)
        for name in ("conditions", "shapes", "buffers", "placements", "values", "build", "hollow"):
            setattr(self, name, writer.names[name])
        self.views = tuple(writer.names[f"view{position}"] for position in range(len(results)))

    def serves(self, arguments: Sequence[Any], fact: Callable[[str], int]) -> bool:
        """For plain sizes."""
        try:
            return all(self.conditions(arguments, fact))
        except (ArithmeticError, ValueError):
            return False


class _Writer:
    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan, self._program = plan, plan["program"]
        self.lines: list[str] = []
        self.names: dict[str, Any] = {"restride": views.restride}
        self._written: set[int] = set()

    def name(self, value: Any) -> str:
        self.names[name := f"k{len(self.names)}"] = value
        return name

    def _begin(self, head: str) -> None:
        self._written = set()
        self.lines.append(f"def {head}:")

    def define(self, head: str, write_result: Callable[[], Any]) -> None:
        self._begin(head)
        result = write_result()
        self.lines.append(f"  return {_tuple(result) if isinstance(result, list) else result}")

    def slot(self, root: int, *, is_float: bool = False) -> str:
        """Writes what computes it, once in each function."""
        op, *operands = self._program[root]
        if op == "const":
            return (
                self.name(expr.float_from_bits(operands[0])) if is_float else f"({operands[0]:d})"
            )
        needed, pending = set(), [root]
        while pending:
            if (top := pending.pop()) not in needed and top not in self._written:
                needed.add(top)
                pending += [s for s in self._operands(top) if self._program[s][0] != "const"]
        for slot in sorted(needed):
            self._written.add(slot)
            self.lines.append(f"  v{slot} = {self._expression(slot)}")
        return f"v{root}"

    def slots(self, roots: Sequence[int]) -> str:
        return _tuple([self.slot(root) for root in roots])

    def _operands(self, slot: int) -> list[int]:
        op, *operands = self._program[slot]
        if op not in expr.OPERATIONS and op not in expr.COMPARISONS:
            return []
        return list(operands[: 1 if op == "math" else 2])

    def _expression(self, slot: int) -> str:
        op, first, *rest = self._program[slot]
        if op == "fact":
            return f"fact({self.name(first)})"
        if op == "address":
            return str(example_address(first))
        if op in ("scalar", "size", "stride"):
            forms = {"scalar": "a[{:d}]", "size": "a[{:d}].shape[{:d}]"}
            return forms.get(op, "a[{:d}].stride({:d})").format(first, *rest)
        operands = [self.slot(s, is_float=op in _TAKE_FLOATS) for s in self._operands(slot)]
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(operands)
        literals = [self.name(rest[0])] if op == "math" else []
        return f"{self.name(_FUNCTIONS[op])}({', '.join(operands + literals)})"

    def write_conditions(self, signature: dict[str, Any] | None) -> None:
        self._begin("conditions(a, fact)")
        inputs = self._plan["inputs"]
        self._require(f"len(a) == {len(inputs)}")
        for index, item in enumerate(inputs):
            self._require(self._is_like(index, item))
        if signature is None:  # A traced plan also knows which of its tensors are distinct.
            own = [
                i
                for i, item in enumerate(inputs)
                if item["kind"] == "tensor" and item["value"] == i
            ]
            self._require(*(f"a[{i}] is not a[{j}]" for i, j in itertools.combinations(own, 2)))
        firsts: dict[str, str] = {}
        for index, parameter in enumerate(signature["parameters"] if signature else ()):
            sizes = {f"a[{index}].shape[{i}]": s for i, s in enumerate(parameter.get("shape", ()))}
            sizes |= {f"a[{index}]": parameter["dim"]} if parameter.get("dim") else {}
            for text, size in sizes.items():
                if isinstance(size, int) or firsts.setdefault(size, text) != text:
                    self._require(f"{text} == {size if isinstance(size, int) else firsts[size]}")
                    continue
                dim = signature["dims"][size]  # type: ignore[index]
                self._require(f"{text} >= {dim['min']:d}", f"{text} <= {dim['max']:d}")
                self._require(f"{text} % {dim['multiple_of']:d} == 0")
        for op, *operands in self._program:
            if op in expr.COMPARISONS:
                self._require(self._comparison(op, *operands))

    def _require(self, *conditions: str) -> None:
        self.lines += [f"  yield {condition}" for condition in conditions]

    def _is_like(self, index: int, item: dict[str, Any]) -> str:
        given, kind = f"a[{index}]", item["kind"]
        if kind == "tensor":
            dtype = self.name(torch_api.DTYPES[dtypes.BY_PACKED[item["dtype"]]])
            has_type = f"getattr({given}, 'dtype', None) is {dtype}"
            has_rank = f"{given}.ndim == {item['rank']:d}"
            return f"{has_type} and {has_rank} and {given} is a[{item['value']:d}]"
        if kind == "group":
            return f"isinstance({given}, (list, tuple)) and len({given}) == {item['value']:d}"
        if kind in ("int", "unsigned", "float"):
            return f"isinstance({given}, {self.name((int, float, torch.SymInt, torch.SymFloat))})"
        return f"{given} == {self.name(_constant(item))}"

    def _comparison(self, op: str, left: int, right: int, outcome: bool) -> str:
        if op in _FLOAT_RELATIONS:
            a, b = (self.slot(side, is_float=True) for side in (left, right))
            return f"bool({a} {_FLOAT_RELATIONS[op]} {b}) == {bool(outcome)}"
        # A bound on a power of two is one on its operand, which guards a far wider range.
        (left_op, a, *_), (right_op, b, *_) = self._program[left], self._program[right]
        if (op, left_op, right_op) == ("lt", "next_power_of_2", "const") and b > 1:
            return f"{self.slot(a)} {'<=' if outcome else '>'} {1 << (b - 1).bit_length() - 1}"
        if (op, left_op, right_op) == ("lt", "const", "next_power_of_2") and a > 0:
            return f"{self.slot(b)} {'>' if outcome else '<='} {1 << a.bit_length() - 1}"
        return f"{self.slot(left)} {_RELATIONS[op][outcome]} {self.slot(right)}"

    def layout(self, layout: dict[str, Any]) -> str:
        dtype = self.name(torch_api.DTYPES[dtypes.BY_PACKED[layout["dtype"]]])
        return _tuple([self.slots(layout["shape"]), self.slots(layout["strides"]), dtype])

    def placement(self, result: dict[str, Any]) -> str:
        return _tuple([self.slots(result["strides"]), self.slot(result["byte_offset"])])

    def value(self, node: dict[str, Any]) -> str:
        """Of a tensor or a container, only its kind."""
        kind = node["kind"]
        if kind in ("tensor", "group"):
            return self.name((kind, node["tag"], node["value"] if kind == "group" else None))
        if kind in ("int", "unsigned", "float"):
            number = self.slot(node["value"], is_float=kind == "float")
            return f"{number} % 2**64" if kind == "unsigned" else number
        return self.name(_constant(node))

    def view(self, result: dict[str, Any]) -> str:
        if result["whole"]:
            return "source"
        source = "source.detach()" if result["detached"] else "source"
        facts = f"{bool(result['covers'])}, {result['storage'] >= len(self._plan['inputs'])}"
        offset = self.slot(result["byte_offset"])
        return f"restride({source}, *{self.layout(result)}, {offset}, {facts})"

    def result(self, *, hollow: bool) -> str:
        nodes, count = iter(self._plan["result"]), iter(range(len(self._plan["result"])))

        def write(*, is_key: bool = False) -> str:
            node = next(nodes)
            kind, tag = node["kind"], node["tag"]
            if kind == "tensor":
                return f"tensors[{next(count)}]"
            if kind != "group":
                return "None" if hollow and not is_key else self.value(node)
            container = objects.constant(tag)
            is_dict = issubclass(container, dict)
            items = [write(is_key=is_dict and i % 2 == 0) for i in range(node["value"])]
            if tag == objects.DICT:
                return "{" + ", ".join(map("{}: {}".format, items[::2], items[1::2])) + "}"
            if tag == objects.TUPLE or (hollow and container is torch.Size):
                return _tuple(items)
            if hasattr(container, "_make"):
                return f"{self.name(container)}(*{_tuple(items)})"
            is_sequence = issubclass(container, (list, tuple))
            make = container if is_sequence else functools.partial(objects.make_group, tag)
            return f"{self.name(make)}({_tuple(items)})"

        return write()


def _tuple(items: Sequence[Any]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _constant(node: dict[str, Any]) -> Any:
    """Of an input or a result that the plan fixes."""
    data = node["data"] and bytes.fromhex(node["data"])
    return plain_value(
        Token(node["kind"], 0, node["value"], None if node["kind"] == "none" else data or b"")
    )
