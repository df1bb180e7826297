"""Torch's private names for torch.compile, torch.export and their symbolic sizes."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import torch

from ..errors import Error
from .private_names import private_function, uses_private_names


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile would otherwise compile every frame that a native call in its midst opens."""

    def call(*args: Any) -> Any:
        outer = set_eval_frame(None)
        try:
            return function(*args)
        finally:
            set_eval_frame(outer)

    def call_by_public_names(*args: Any) -> Any:
        """Second choice, because torch.compile looks at this frame itself."""
        is_loaded = "torch._dynamo" in sys.modules  # Its import takes seconds.
        return (torch.compiler.disable(function) if is_loaded else function)(*args)

    try:
        frames = torch._C._dynamo.eval_frame
        set_eval_frame, skip = frames.set_eval_frame, frames._FrameAction.SKIP
        frames.set_code_exec_strategy(call.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return call_by_public_names
    return call


assume = private_function(lambda: torch._check)

# For a size that depends on data, and so has no example.
_UNKNOWN_SIZE_HINT = 64


@uses_private_names
def hint(value: Any, chosen: Mapping[Any, int] | None = None) -> Any:
    """The plain number that a symbolic one has in the example, with no guard. `chosen` gives some
    of its symbols other values."""
    if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return value
    if value.node.hint is not None and not chosen:
        return value.node.hint
    sizes, expression = value.node.shape_env, value.node.expr

    def example(symbol: Any) -> Any:
        if symbol in sizes.backed_var_to_val:
            return sizes.backed_var_to_val[symbol]
        known = sizes.var_to_range[symbol]
        return max(known.lower, min(_UNKNOWN_SIZE_HINT, known.upper))

    examples = {symbol: example(symbol) for symbol in expression.free_symbols}
    return value.node.pytype(expression.subs(examples | dict(chosen or {})))


@uses_private_names
def sizes_that_may_be_small(values: Iterable[Any]) -> dict[Any, tuple[Any, int]]:
    """Among the symbols of these numbers, those that can be 0 or 1, such as the length of x[mask].
    For each its torch.SymInt and its least value. Torch takes any other to be at least 2."""
    found = {}
    for value in values:
        if isinstance(value, torch.SymInt):
            sizes = value.node.shape_env
            for symbol in sorted(value.node.expr.free_symbols, key=str):
                known = sizes.var_to_range[symbol]
                if symbol.is_integer and 0 <= known.lower < 2 <= known.upper:
                    example = sizes.backed_var_to_val.get(symbol)
                    number = sizes.create_symintnode(symbol, hint=example and int(example))
                    found[symbol] = number, int(known.lower)
    return found


@uses_private_names
def holds_where(condition: Any, replacements: Mapping[Any, Any]) -> bool:
    """Whether that is certain once some symbols are replaced. Adds no guard."""
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    expression = condition.node.expr.subs(replacements)
    if not expression.free_symbols:
        return bool(expression)
    return bool(condition.node.shape_env._maybe_evaluate_static(expression))


class DynamicSize(NamedTuple):
    expression: Any
    low: int
    high: int | None
    step: int


@uses_private_names
def dynamic_size(size: Any, least: int) -> DynamicSize | None:
    """None for a size that is fixed. No symbol counts as less than `least`."""
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    if not isinstance(size, torch.SymInt) or not (expression := size.node.expr).free_symbols:
        return None
    known = size.node.shape_env.var_to_range
    # A range that starts at 2 may be torch's own assumption.
    ranges = {
        s: ValueRanges(1 if known[s].lower == 2 else max(known[s].lower, least), known[s].upper)
        for s in expression.free_symbols
    }
    bounds = bound_sympy(expression, ranges)
    high = int(bounds.upper) if bounds.upper < 2**62 else None
    return DynamicSize(
        expression, int(max(bounds.lower, 0)), high, abs(int(expression.as_coeff_Mul()[0]))
    )


@uses_private_names
def export_for_onnx(model: Any, inputs: Any, dynamic_shapes: Any) -> Any:
    """With the settings of torch.onnx.export, which add no guard on a size being 1."""
    from torch.fx.experimental import _config

    with _config.patch(backed_size_oblivious=True):
        return torch.export.export(
            model,
            inputs,
            dynamic_shapes=dynamic_shapes,
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )


@uses_private_names
def expression_of(symbolic: Any) -> Any:
    return symbolic.node.expr


def constant_for_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compiler.assume_constant_result, without the seconds that its import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@uses_private_names
def at_compile_time() -> Callable[[Callable[[Any], None]], None]:
    """What makes torch.compile run a function at once, with a view of the caller's variables."""
    from torch._dynamo.comptime import comptime

    return comptime


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


@uses_private_names
def note_in_graph(text: str) -> None:
    """Adds a node that holds the text, and of which Inductor makes no code."""
    torch.ops.aten._assert_scalar.default(True, text)


@uses_private_names
def compile_time_object(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().value


@uses_private_names
def compile_time_example(context: Any, name: str) -> Any:
    """A variable with fake tensors and plain numbers. Raises if no graph could hold it."""

    def example(item: Any) -> Any:
        return hint(item.node.meta["example_value"]) if isinstance(item, torch.fx.Proxy) else item

    return torch.utils._pytree.tree_map(example, context.get_local(name).as_proxy())


class _Offered(Exception):
    """Dynamo was offered a frame to compile. The argument is its code."""


def _report_frame(frame: Any, *_: object) -> NoReturn:
    raise _Offered(frame.f_code)


def _first_offered(function: Callable[[], None]) -> CodeType | None:
    try:
        set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
    except AttributeError:  # hidden_from_dynamo then uses torch.compiler.disable, which is public.
        return None
    outer = set_compiler(_report_frame)
    try:
        function()
    except _Offered as offered:
        code: CodeType = offered.args[0]
        return code
    finally:
        set_compiler(outer)
    return None


@functools.cache
def check_hiding() -> None:
    """Raises Error if torch.compile would get to see a function that is hidden from it."""

    def inner() -> None:
        pass

    if _first_offered(hidden_from_dynamo(inner)) is inner.__code__:
        raise Error(
            f"cubin_launcher cannot hide its own code from torch.compile in torch "
            f"{torch.__version__}; upgrade cubin_launcher, or install a torch that it supports"
        )
