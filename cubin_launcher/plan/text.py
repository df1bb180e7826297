"""Plans, guards and expressions as people read them."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from ..symbolic.expr import Expr, float_from_bits
from ..symbolic.scope import Guard
from .plan import (
    BytesArgument,
    Input,
    Launch,
    Layout,
    Parameter,
    Plan,
    Pointer,
    Scratch,
    Struct,
    TensorMap,
)

_BY_PRECEDENCE = {
    1: {"or": "|"},
    2: {"xor": "^"},
    3: {"and": "&"},
    4: {"lshift": "<<", "rshift": ">>"},
    5: {"add": "+", "sub": "-", "fadd": "+", "fsub": "-"},
    6: {"mul": "*", "floordiv": "//", "mod": "%", "fmul": "*", "fdiv": "/"},
    7: {"pow": "**", "fpow": "**"},
}
_INFIX = {op: (sign, level) for level, ops in _BY_PRECEDENCE.items() for op, sign in ops.items()}
_RELATIONS = {"eq": ("!=", "=="), "lt": (">=", "<"), "le": (">", "<=")}
_MAX_DEPTH = 8


class Printer:
    def __init__(self, labels: Sequence[str], names: Mapping[Expr, str] | None = None) -> None:
        self._labels, self._names = labels, names or {}

    def expr(self, item: Expr, binding: int = 0, depth: int = 0) -> str:
        if not item.operands:
            return self._names.get(item) or self._leaf(item)
        if depth == _MAX_DEPTH:
            return "..."
        if item.op not in _INFIX:
            name = item.literals[0] if item.op == "math" else item.op
            return f"{name}({', '.join(self.expr(o, 0, depth + 1) for o in item.operands)})"
        sign, strength = _INFIX[item.op]
        left, right = item.operands
        is_product = item.op == right.op == "mul"
        first = self.expr(left, strength + (sign == "**"), depth + 1)
        second = self.expr(right, strength + (not is_product), depth + 1)
        return f"({first} {sign} {second})" if strength < binding else f"{first} {sign} {second}"

    def _leaf(self, item: Expr) -> str:
        if item.is_constant:
            return repr(item.constant)
        if item.op in ("fact", "dim"):
            return str(item.literals[0])
        forms = {"size": "{}.shape[{}]", "stride": "{}.stride({})", "address": "{}.data_ptr()"}
        argument, *rest = item.literals
        return forms.get(item.op, "{}").format(self._labels[argument], *rest)

    def exprs(self, items: Iterable[Expr]) -> str:
        return f"({', '.join(map(self.expr, items))})"

    def guard(self, guard: Guard) -> str:
        left = guard.left
        if guard.op == "defined":
            return f"{self.expr(left)} is defined"
        if left.op == "bits" and left.operands[0].is_float:
            return f"{self.expr(left.operands[0])} == {float_from_bits(guard.right.constant)}"
        relation = _RELATIONS[guard.op.removeprefix("f")][guard.outcome]
        return f"{self.expr(left)} {relation} {self.expr(guard.right)}"

    def layout(self, layout: Layout) -> str:
        return f"{layout.dtype}{self.exprs(layout.shape)}"

    def parameter(self, parameter: Parameter) -> str:
        match parameter:
            case Expr():
                is_narrowed = parameter.op.endswith("_bits")
                return self.expr(parameter.operands[0] if is_narrowed else parameter)
            case Pointer(storage=storage, byte_offset=offset):
                at_start = offset.is_constant and offset.constant == 0
                return storage.label + ("" if at_start else f" + {self.expr(offset, 6)} bytes")
            case TensorMap():
                return f"tensor_map({self.parameter(parameter.base)})"
            case Scratch():
                return "scratch" + f" + {parameter.byte_offset} bytes" * bool(parameter.byte_offset)
            case Struct():
                return f"{{{', '.join(self.parameter(p.value) for p in parameter.pieces)}}}"
            case BytesArgument():
                return self._labels[parameter.argument]
            case bytes():
                return f"<{len(parameter)} bytes>"

    def launch(self, launch: Launch) -> list[str]:
        return [
            f"{launch.cubin.name}({', '.join(map(self.parameter, launch.parameters))})",
            f"  grid {self.exprs(launch.grid)}, block {self.exprs(launch.block)}, "
            f"shared {self.expr(launch.shared_bytes)}, {launch.cubin.path.name}",
        ]


def _comparisons(guards: Iterable[Guard]) -> list[Guard]:
    return [guard for guard in guards if guard.op != "defined"]


def describe_plan(
    plan: Plan,
    describe_input: Callable[[Input], str],
    outside: Mapping[str, list[str]] | None = None,
) -> list[str]:
    """`outside` has the sections that say what the wrapper did outside its arguments."""
    show = Printer(plan.labels)
    inputs = zip(plan.labels, plan.inputs, strict=True)
    sections = {
        "arguments": [f"{label}: {describe_input(item)}" for label, item in inputs if label],
        "guards": [f"{show.guard(g)}  # {plan.guards[g]}" for g in _comparisons(plan.guards)],
        **(outside or {}),
        "buffers": [
            f"{buffer.storage.label}: {show.layout(buffer.layout)}, "
            + ("temporary" if buffer.workspace_offset else "result")
            for buffer in plan.memory.buffers
        ],
    }
    for number, variants in enumerate(plan.steps, 1):
        if variants and not any(variant.launches for variant in variants):
            continue  # This step was fused into the next step.
        lines = sections[f"step {number}"] = []
        for variant in variants:
            conditions = " and ".join(map(show.guard, _comparisons(variant.conditions)))
            lines.append(f"if {conditions}:" if conditions else "always:")
            lines += [f"  config {variant.note}"] if variant.note else []
            lines += [f"  {line}" for launch in variant.launches for line in show.launch(launch)]
    sections["result tensors"] = [
        f"{show.layout(t.layout)}, {'' if t.whole else 'a view of '}{t.storage.label}"
        for t in plan.result_tensors
    ]
    text = []
    for title, body in sections.items():
        text += [f"{title}:", *(f"  {line}" for line in body)] if body else []
    written = ", ".join(plan.labels[index] for index in plan.written_inputs())
    return [*text, f"writes: {written or 'no input'}"]
