"""Which pointer parameters a Triton kernel may write through, found by following them in its IR.

A pointer flows through the operations known to pass it on and stops at those known to read it.
Any other use, a store or an operation unknown here, counts as a write. A kernel that writes to an
address which it loaded, or was given as a number, may write to any of its tensors.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from triton._C.libtriton import ir

_READS = {
    "tt.load",
    "tt.descriptor_load",
    "tt.descriptor_gather",
    "tt.print",
    "tt.assert",
    "ttg.async_copy_global_to_local",
    "ttng.async_tma_copy_global_to_local",
    "ttng.async_tma_gather",
    "arith.cmpi",
    "llvm.intr.assume",
}
_PASSES_ON = {
    "tt.addptr",
    "tt.advance",
    "tt.bitcast",
    "tt.broadcast",
    "tt.expand_dims",
    "tt.int_to_ptr",
    "tt.join",
    "tt.make_tensor_descriptor",
    "tt.make_tensor_ptr",
    "tt.ptr_to_int",
    "tt.reshape",
    "tt.splat",
    "tt.split",
    "tt.trans",
    "ttg.convert_layout",
}
_ENDS_REGION = {"scf.yield", "scf.condition", "tt.return"}
_STORES_IN_PTX = re.compile(r"\b(st|atom|red|cp)\.")


class Writes(NamedTuple):
    written: list[bool]  # For each parameter, whether the memory behind it may be written.
    # Whether a write goes through a pointer that is no parameter's. None if the pointer is made
    # from a parameter's address as an integer, and so may lead anywhere.
    writes_by_address: bool | None


def find_writes(module: ir.module, symbol: str, count: int) -> Writes:
    """What the kernel `symbol` of `module` may write. Its CUBIN has `count` parameters."""
    flow = _Flow()
    module.walk(flow.add)
    flow.link_calls()
    parameters = flow.functions[symbol][0]
    from_parameters = flow.reached_from(flow.pointers.intersection(parameters))
    by_address = flow.reaches_write(set(flow.addresses) - from_parameters) or any(
        map(from_parameters.isdisjoint, flow.stores_in_ptx)
    )
    if by_address or len(parameters) != count or flow.reaches_write(flow.addresses):
        return Writes([True] * count, by_address or None)
    return Writes([flow.reaches_write([parameter]) for parameter in parameters], False)


def _is_pointer(value: ir.value) -> bool:
    """Whether the value is a pointer, a block of pointers or a descriptor."""
    return "!tt." in str(value.get_type())


class _Flow:
    """Where each IR value, known by its id, flows. A region's operations come before its owner."""

    def __init__(self) -> None:
        self.functions: dict[str, tuple[list[int], list[list[int]]]] = {}
        self.pointers: set[int] = set()  # The arguments of functions that are pointers.
        self.addresses: list[int] = []  # Pointers that were made from an integer.
        self.stores_in_ptx: list[list[int]] = []  # The operands of each inline PTX that stores.
        self._successors: dict[int, list[int]] = defaultdict(list)
        self._written: set[int] = set()
        self._calls: list[tuple[str, list[int], list[int]]] = []
        self._entry_arguments: dict[int, list[int]] = {}
        self._yields: dict[int, list[list[int]]] = defaultdict(list)

    def add(self, op: ir.operation) -> None:
        name = op.get_name()
        operands = [op.get_operand(i).id() for i in range(op.get_num_operands())]
        results = [op.get_result(i).id() for i in range(op.get_num_results())]
        regions = [op.get_region(i).id() for i in range(op.get_num_regions())]
        if (block := op.get_block()) and block.get_parent().id() not in self._entry_arguments:
            arguments = [block.get_argument(i) for i in range(block.get_num_arguments())]
            self._entry_arguments[block.get_parent().id()] = [value.id() for value in arguments]
            self.pointers.update(value.id() for value in arguments if _is_pointer(value))
        if name == "tt.int_to_ptr":
            self.addresses += results
        is_ptx = name == "tt.elementwise_inline_asm"
        if is_ptx and _STORES_IN_PTX.search(op.get_str_attr("asm_string")):
            self.stores_in_ptx.append(operands)

        if name in _ENDS_REGION:
            self._yields[block.get_parent().id()].append(operands)
        elif name == "tt.func":
            body = (self._entry_arguments.get(regions[0], []), self._yields[regions[0]])
            self.functions[op.get_str_attr("sym_name")] = body
        elif name == "tt.call":
            self._calls.append((op.get_flat_symbol_ref_attr("callee"), operands, results))
        elif name in ("scf.for", "scf.if", "scf.while"):
            self._add_control_flow(name, operands, results, regions)
        elif name in _READS:
            pass
        elif name in _PASSES_ON or name.startswith("arith."):
            for source in operands:
                self._successors[source] += results
        else:
            self._written.update(operands)

    def _add_control_flow(
        self, name: str, operands: list[int], results: list[int], regions: list[int]
    ) -> None:
        arguments = [self._entry_arguments.get(region, []) for region in regions]
        yields = [values for region in regions for values in self._yields[region]]
        if name == "scf.if":
            for values in yields:
                self._link(values, results)
        elif name == "scf.for":
            for values in [operands[3:], *yields]:
                self._link(values, arguments[0][1:])
                self._link(values, results)
        else:
            (_, *forwarded), repeated = yields
            self._link(operands, arguments[0])
            self._link(repeated, arguments[0])
            self._link(forwarded, arguments[1])
            self._link(forwarded, results)

    def link_calls(self) -> None:
        for callee, operands, results in self._calls:
            parameters, returns = self.functions[callee]
            self._link(operands, parameters)
            for values in returns:
                self._link(values, results)

    def _link(self, sources: list[int], targets: list[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._successors[source].append(target)

    def reached_from(self, values: Iterable[int]) -> set[int]:
        seen = set(values)
        pending = list(seen)
        while pending:
            fresh = set(self._successors[pending.pop()]) - seen
            seen |= fresh
            pending += fresh
        return seen

    def reaches_write(self, values: Iterable[int]) -> bool:
        return not self.reached_from(values).isdisjoint(self._written)
