"""Torch's private names for torch.compile, torch.export and their symbolic sizes."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

import torch

from ..errors import Error
from .private_names import private_function, uses_private_names

if TYPE_CHECKING:
    from sympy import Expr, Symbol
    from torch._dynamo.comptime import ComptimeContext
    from torch._dynamo.types import DynamoFrameType

_T = TypeVar("_T")
_UNKNOWN_SIZE_HINT = 64  # This is the example of a size that depends on data, and so has none.

assume = private_function(lambda: torch._check)


def hidden_from_dynamo(function: Callable[..., _T]) -> Callable[..., _T]:
    """Wraps `function` so that torch.compile compiles none of the frames that it opens."""

    def call(*args: object) -> _T:
        outer = set_eval_frame(None)
        try:
            return function(*args)
        finally:
            set_eval_frame(outer)

    def call_by_public_names(*args: object) -> _T:
        """This is only the fallback, because torch.compile does look at this frame itself."""
        is_loaded = "torch._dynamo" in sys.modules  # Its import takes seconds.
        return (torch.compiler.disable(function) if is_loaded else function)(*args)

    try:
        set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    except AttributeError:
        return call_by_public_names
    return call if keep_from_dynamo(call) else call_by_public_names


def keep_from_dynamo(function: Callable[..., object]) -> bool:
    """Has torch.compile skip the function's frames and those below. Returns whether it could."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return False
    return True


@uses_private_names
def hint(value: object, chosen: Mapping[Symbol, int] | None = None) -> Any:
    """The plain number that a symbolic one has in the example, with no guard. `chosen` gives some
    of its symbols other values."""
    if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return value
    if value.node.hint is not None and not chosen:
        return value.node.hint
    sizes, expression = value.node.shape_env, value.node.expr

    def example(symbol: Symbol) -> Expr | int:
        if symbol in sizes.backed_var_to_val:
            return sizes.backed_var_to_val[symbol]
        known = sizes.var_to_range[symbol]
        return max(known.lower, min(_UNKNOWN_SIZE_HINT, known.upper))

    examples = {symbol: example(symbol) for symbol in expression.free_symbols}
    return value.node.pytype(expression.subs(examples | dict(chosen or {})))


@uses_private_names
def sizes_that_may_be_small(values: Iterable[object]) -> dict[Symbol, tuple[torch.SymInt, int]]:
    """The SymInt and the least value of each symbol in `values` that can be 0 or 1, such as the
    length of x[mask]. Torch takes every other symbol to be at least 2."""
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
def holds_where(condition: object, replacements: Mapping[Symbol, Expr | int]) -> bool:
    """Whether `condition` is certain once these symbols are replaced. Adds no guard."""
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    expression = condition.node.expr.subs(replacements)
    if not expression.free_symbols:
        return bool(expression)
    return bool(condition.node.shape_env._maybe_evaluate_static(expression))


class DynamicSize(NamedTuple):
    expression: Expr
    low: int
    high: int | None
    step: int


@uses_private_names
def dynamic_size(size: int | torch.SymInt, least: int) -> DynamicSize | None:
    """The range of a size, or None if it is fixed. No symbol counts as less than `least`."""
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
    step = abs(int(expression.as_coeff_Mul()[0]))
    return DynamicSize(expression, int(max(bounds.lower, 0)), high, step)


@uses_private_names
def export_for_onnx(
    model: torch.nn.Module, inputs: tuple[object, ...], dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    """Exports with the settings of torch.onnx.export, which add no guard on a size being 1."""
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
def expression_of(symbolic: torch.SymInt | torch.SymFloat | torch.SymBool) -> Expr:
    return symbolic.node.expr


def constant_for_dynamo(function: _T) -> _T:
    """Does what torch.compiler.assume_constant_result does, without its seconds of imports."""
    function._dynamo_marked_constant = True
    return function


@uses_private_names
def at_compile_time() -> Callable[[Callable[[ComptimeContext], None]], None]:
    """Returns `comptime`, whose argument torch.compile runs with a view of the caller's locals."""
    from torch._dynamo.comptime import comptime

    return comptime


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


@uses_private_names
def note_in_graph(text: str) -> None:
    """Adds a node that holds the text, and of which Inductor makes no code."""
    torch.ops.aten._assert_scalar.default(True, text)


@uses_private_names
def compile_time_object(context: ComptimeContext, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().value


@uses_private_names
def add_guard(holds: Callable[[], bool], text: str) -> None:
    """Makes the graph that is being compiled serve only calls for which `holds()` is true."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def create(builder: Any, guard: object) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [text], None)

    install_guard(GlobalStateSource().make_guard(create))


@uses_private_names
def compile_time_example(context: ComptimeContext, name: str) -> Any:
    """A local's value, with fake tensors and plain numbers. Raises if no graph could hold it."""

    def example(item: object) -> object:
        return hint(item.node.meta["example_value"]) if isinstance(item, torch.fx.Proxy) else item

    return torch.utils._pytree.tree_map(example, context.get_local(name).as_proxy())


class _Offered(Exception):
    """Dynamo was offered a frame to compile. The argument is its code."""


def _report_frame(frame: DynamoFrameType, *_: object, **__: object) -> NoReturn:
    raise _Offered(frame.f_code)


@functools.cache
def check_hiding() -> None:
    """Raises Error if torch.compile would get to see a function that is hidden from it."""

    def inner() -> None:
        pass

    try:
        set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
    except AttributeError:  # hidden_from_dynamo then uses torch.compiler.disable, which is public.
        return
    if any(map(inspect.isroutine, (sys.gettrace(), sys.getprofile()))):
        return  # A debugger's own frames would be offered too.
    hidden, is_seen = hidden_from_dynamo(inner), False
    outer = set_compiler(_report_frame)
    try:
        hidden()
    except _Offered as offered:
        is_seen = offered.args[0] is inner.__code__
    finally:
        set_compiler(outer)
    if is_seen:
        raise Error(
            f"cubin_launcher cannot hide its own code from torch.compile in torch "
            f"{torch.__version__}; upgrade cubin_launcher, or install a torch that it supports"
        )
