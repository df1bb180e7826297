"""Reading back from a plan's JSON what its caller needs to know. encoding.py writes that JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import dtypes
from ..symbolic import expr
from ..symbolic.expr import COMPARISONS, FLOAT_RESULTS, OPERATIONS, Expr, const, float_from_bits
from ..symbolic.scope import Guard
from .plan import Copy, Layout, ResultNode, ResultTensor
from .views import Storage

_TAKE_FLOATS = FLOAT_RESULTS - {"float"} | {"trunc", "floor", "ceil", "round", "feq", "flt", "fle"}


@dataclass(frozen=True, eq=False)
class DecodedPlan:
    """What an adapter needs of a plan. The launches stay in `text` and `images` for the runtime."""

    kinds: tuple[str, ...]  # Of the flat arguments, such as "tensor" or "float".
    guards: tuple[Guard, ...]
    buffers: Mapping[Storage, Layout]  # The layout in which each is allocated.
    outputs: tuple[ResultTensor, ...]  # One for each place in the result that has a tensor.
    result: tuple[ResultNode, ...]
    written: tuple[int, ...]  # The flat arguments that a launch may write.
    text: str
    images: Mapping[str, bytes]

    def first_sharing(self, position: int) -> int:
        """Returns the position of the first output that has the same storage as this one."""
        return [output.storage for output in self.outputs].index(self.outputs[position].storage)


def decode(text: str, images: Mapping[str, bytes]) -> DecodedPlan:
    """Reads a plan's JSON. `images` maps digests to CUBINs, and has at least the plan's own."""
    fields = json.loads(text)
    kinds = tuple(item["kind"] for item in fields["inputs"])
    program = _Program(fields["program"], kinds)
    storages = [Storage(f"argument {index}", index) for index in range(len(kinds))]
    buffers = {Storage("buffer"): program.layout(buffer) for buffer in fields["buffers"]}
    storages += buffers
    tensors = [
        ResultTensor(
            storages[tensor["storage"]],
            program.layout(tensor),
            program.expr(tensor["byte_offset"]),
            tensor["whole"],
            tensor["covers"],
            tensor["detached"],
            Copy(tuple(tensor["copy_steps"]), tensor["reshapes"]),
        )
        for tensor in fields["result_tensors"]
    ]
    return DecodedPlan(
        kinds=kinds,
        guards=tuple(program.guards),
        buffers=buffers,
        outputs=tuple(tensors[n["value"]] for n in fields["result"] if n["kind"] == "tensor"),
        result=tuple(program.result_node(**item) for item in fields["result"]),
        written=tuple(fields["written_inputs"]),
        text=text,
        images={kernel["sha256"]: images[kernel["sha256"]] for kernel in fields["kernels"]},
    )


class _Program:
    """Turns the instructions back into expressions and guards."""

    def __init__(self, instructions: list[list[Any]], kinds: tuple[str, ...]) -> None:
        self._slots: dict[int, Expr] = {}
        self.guards: list[Guard] = []
        for slot, (op, *rest) in enumerate(instructions):
            count = (1 if op == "math" else 2) if op in OPERATIONS or op in COMPARISONS else 0
            operands = tuple(self.expr(s, is_float=op in _TAKE_FLOATS) for s in rest[:count])
            if op in COMPARISONS:
                self.guards.append(Guard(op, operands[0], operands[1], rest[2]))
            elif op == "const":
                self._slots[slot] = const(*rest)
            else:
                reads_float = op == "scalar" and kinds[rest[0]] == "float"
                is_float = reads_float or op in FLOAT_RESULTS
                self._slots[slot] = expr.node(op, operands, tuple(rest[count:]), is_float=is_float)

    def expr(self, slot: int, *, is_float: bool = False) -> Expr:
        """A constant is stored as its bits, so only its use tells whether it is a float."""
        item = self._slots[slot]
        return const(float_from_bits(item.constant)) if is_float and item.is_constant else item

    def layout(self, fields: Mapping[str, Any]) -> Layout:
        shape, strides = (tuple(map(self.expr, fields[name])) for name in ("shape", "strides"))
        return Layout(dtypes.BY_PACKED[fields["dtype"]], shape, strides)

    def result_node(self, kind: str, tag: int, value: int, data: str) -> ResultNode:
        if kind in ("int", "unsigned", "float"):
            return ResultNode(kind, tag, self.expr(value, is_float=kind == "float"))
        return ResultNode(kind, tag, value, bytes.fromhex(data))
