"""A plan as the JSON that csrc/plan.cc reads, with its expressions laid out in slots."""

from __future__ import annotations

import json
from collections import ChainMap
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..kernels.cubin import Cubin
from ..symbolic.expr import Expr, Values, bits_of, const, postorder
from ..symbolic.formulas import definition_of
from ..symbolic.scope import Guard
from . import plan as parts
from .plan import Input, Launch, Layout, Plan, ResultNode, Variant

FORMAT = 1


class _EncodedVariant(NamedTuple):
    variant: Variant  # It is held so that no other object can take its id.
    first_slot: int
    slot_count: int
    text: str


class _Text(str):
    """A plan's JSON. It names constants and types by number, so it must keep them alive."""

    numbered: tuple[tuple[Input, ...], tuple[ResultNode, ...]]

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


class Memo:
    """What stays the same when a plan is encoded again because it has gained a variant."""

    def __init__(self) -> None:
        self.kernels: dict[tuple[Path, str], tuple[int, Cubin]] = {}  # Each, with its index.
        self.variants: dict[int, _EncodedVariant] = {}  # The key is the variant's id.


def encode(
    plan: Plan, fixed: Values | None = None, memo: Memo | None = None
) -> tuple[str, dict[str, bytes]]:
    """Returns the plan's JSON, and its CUBINs by digest. With `fixed`, each expression is replaced
    by its value in that call. A `memo` must be used for one plan only."""
    memo = memo or Memo()
    text = _Text(_Encoder(plan, fixed, memo).text())
    text.numbered = plan.inputs, plan.result
    return text, {cubin.digest: cubin.data for _, cubin in memo.kernels.values()}


def _as_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


class _Program:
    def __init__(self, fixed: Values | None, base: _Program | None = None, first: int = 0) -> None:
        self.instructions: list[list[object]] = []
        self._fixed, self._first = fixed, first
        self._slots: ChainMap[Expr, int] = base._slots.new_child() if base else ChainMap()

    def slot(self, root: Expr) -> int:
        if self._fixed is not None:
            root = const(self._fixed[root])
        for item in postorder(root, self._slots):
            if item.op == "dim":
                self._slots[item] = self.slot(definition_of(item))
                continue
            literals = [bits_of(item.constant)] if item.is_constant else item.literals
            self._slots[item] = self._first + len(self.instructions)
            self.instructions.append([item.op, *(self._slots[o] for o in item.operands), *literals])
        return self._slots[root]

    def slots(self, roots: Iterable[Expr]) -> list[int]:
        return [self.slot(root) for root in roots]

    def require(self, guards: Iterable[Guard]) -> None:
        for guard in guards:
            operands = self.slots([guard.left, guard.right])
            if guard.op != "defined":
                self.instructions.append([guard.op, *operands, guard.outcome])

    def layout(self, layout: Layout) -> dict[str, object]:
        shape, strides = self.slots(layout.shape), self.slots(layout.strides)
        return {"dtype": layout.dtype.packed, "shape": shape, "strides": strides}


class _Encoder:
    def __init__(self, plan: Plan, fixed: Values | None, memo: Memo) -> None:
        self._plan, self._fixed, self._memo = plan, fixed, memo
        self._program = _Program(fixed)
        self._storages = dict(plan.arguments)
        for index, buffer in enumerate(plan.memory.buffers):
            self._storages[buffer.storage] = len(plan.inputs) + index

    def text(self) -> str:
        document = self._all_but_steps()
        steps = self._steps()  # The steps' slots follow those of the plan's finished program.
        document["kernels"] = [_kernel(cubin) for _, cubin in self._memo.kernels.values()]
        return f'{_as_json(document).removesuffix("}")},"steps":[{",".join(steps)}]}}'

    def _all_but_steps(self) -> dict[str, object]:
        plan, program = self._plan, self._program
        program.require(plan.guards)
        return {
            "format": FORMAT,
            "name": plan.name,
            "capability": plan.capability,
            "inputs": [_input(item) for item in plan.inputs],
            "kernels": None,  # Known once the steps are encoded.
            "buffer_alignment": plan.buffer_alignment(),
            "workspace_bytes": program.slot(plan.memory.workspace_bytes),
            "workspace_budget": program.slot(plan.memory.workspace_budget),
            "buffers": [
                {
                    **program.layout(buffer.layout),
                    "bytes": program.slot(buffer.bytes),
                    "first_step": buffer.first_step,
                    "last_step": buffer.last_step,
                    "workspace_offset": buffer.workspace_offset
                    and program.slot(buffer.workspace_offset),
                }
                for buffer in plan.memory.buffers
            ],
            "result_tensors": [
                {
                    **program.layout(tensor.layout),
                    "storage": self._storages[tensor.storage],
                    "byte_offset": program.slot(tensor.byte_offset),
                    "whole": tensor.whole,
                    "covers": tensor.covers,
                    "detached": tensor.detached,
                    "copy_steps": tensor.copy.steps if tensor.copy else (),
                    "reshapes": tensor.copy and tensor.copy.reshapes,
                }
                for tensor in plan.result_tensors
            ],
            "result": [self._result_node(node) for node in plan.result],
            "version_bumps": plan.version_bumps,
            "written_inputs": plan.written_inputs(),
            "program": program.instructions,
        }

    def _result_node(self, node: ResultNode) -> dict[str, object]:
        value = self._program.slot(node.value) if isinstance(node.value, Expr) else node.value
        return {"kind": node.kind, "tag": node.tag, "value": value, "data": node.data.hex()}

    def _steps(self) -> list[str]:
        steps, first_slot = [], len(self._program.instructions)
        for variants in self._plan.steps:
            encoded = [self._variant(variant, first_slot) for variant in variants]
            steps.append(f"[{','.join(variant.text for variant in encoded)}]")
            first_slot += max((variant.slot_count for variant in encoded), default=0)
        return steps

    def _variant(self, variant: Variant, first_slot: int) -> _EncodedVariant:
        if (known := self._memo.variants.get(id(variant))) and known.first_slot == first_slot:
            return known
        program = _Program(self._fixed, self._program, first_slot)
        program.require(variant.conditions)
        launches = [self._launch(launch, program) for launch in variant.launches]
        text = _as_json({"program": program.instructions, "launches": launches})
        encoded = _EncodedVariant(variant, first_slot, len(program.instructions), text)
        self._memo.variants[id(variant)] = encoded
        return encoded

    def _launch(self, launch: Launch, program: _Program) -> dict[str, object]:
        kernels, cubin = self._memo.kernels, launch.cubin
        return {
            "kernel": kernels.setdefault((cubin.path, cubin.symbol), (len(kernels), cubin))[0],
            "grid": program.slots(launch.grid),
            "block": program.slots(launch.block),
            "shared_bytes": program.slot(launch.shared_bytes),
            "scratch_bytes_per_block": launch.scratch_bytes_per_block,
            "cluster": launch.cluster,
            "spread": launch.spread,
            "cooperative": launch.cooperative,
            "dependent": launch.dependent,
            "parameters": [self._parameter(parameter, program) for parameter in launch.parameters],
            "clears": launch.clears and self._clearing(launch.clears, program),
        }

    def _clearing(self, clearing: parts.Clearing, program: _Program) -> dict[str, object]:
        return {**self._parameter(clearing.start, program), "bytes": program.slot(clearing.bytes)}

    def _parameter(self, parameter: parts.Parameter, program: _Program) -> dict[str, object]:
        match parameter:
            case Expr():
                return {"source": "slot", "slot": program.slot(parameter)}
            case parts.Pointer():
                storage = self._storages[parameter.storage]
                offset = program.slot(parameter.byte_offset)
                return {"source": "pointer", "storage": storage, "byte_offset": offset}
            case parts.TensorMap():
                return {
                    **self._parameter(parameter.base, program),
                    "source": "tensor_map",
                    "shape": program.slots(parameter.shape),
                    "byte_strides": program.slots(parameter.byte_strides),
                    "box": parameter.box,
                    "element_type": parameter.element_type,
                    "element_bytes": parameter.element_bytes,
                    "swizzle": parameter.swizzle,
                    "fill_nan": parameter.fill_nan,
                }
            case parts.Scratch():
                offset = parameter.byte_offset
                return (
                    {"source": "scratch_part", "offset": offset}
                    if offset
                    else {"source": "scratch"}
                )
            case parts.Struct():
                pieces = [
                    [at, size, self._parameter(own, program)] for at, size, own in parameter.pieces
                ]
                return {"source": "struct", "size": parameter.size, "pieces": pieces}
            case parts.BytesArgument():
                return {"source": "argument", "argument": parameter.argument}
            case bytes():
                return {"source": "literal", "data": parameter.hex()}


def _input(item: Input) -> dict[str, object]:
    return {**item._asdict(), "data": None if item.data is None else item.data.hex()}


def _kernel(cubin: Cubin) -> dict[str, object]:
    return {
        "sha256": cubin.digest,
        "name": cubin.name,
        "symbol": cubin.symbol,
        "parameter_sizes": cubin.layout.parameter_sizes,
    }
