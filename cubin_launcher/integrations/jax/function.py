"""cl.to_jax: a jit function or a library's export as an XLA custom call."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from ...callables.function import Function, names_of
from ...library.format.manifest import omissible_count, written_parameters
from ...library.loaded import Export
from ...pickling import Reduced, public
from ...shim.objects import Category, category_of, plain_scalar
from .. import contract
from .custom_call import Arrays, CustomCall, Leaf, for_torch, is_array, jax

_MAX_CUSTOM_CALLS = 4096

_Prepared = Callable[[Arrays], object]  # Runs one custom call, and returns the function's result.


@public
def to_jax(
    function: Callable[..., object],
    backward: Callable[..., object] | None = None,
    writes: Sequence[str | int] | None = None,
) -> Callable[..., Any]:
    """Returns a function of JAX arrays, for use in jax.jit or outside. Other arguments are static.

    `backward(inputs, results, grads)` gets three tuples and returns a gradient or None for each
    input. The new values of written inputs follow the result; `writes` lists which to return.
    """
    if backward is not None and not callable(backward):
        raise TypeError(f"to_jax(): 'backward' must be a function, got {type(backward).__name__}")
    return JaxFunction(contract.as_function("to_jax", function), backward, writes, may_write=True)


class JaxFunction:
    def __init__(
        self,
        function: Function[..., object] | Export,
        backward: Callable[..., object] | None,
        writes: contract.Writes,
        *,
        may_write: bool,
    ) -> None:
        self._function, self._backward, self._may_write = function, backward, may_write
        if isinstance(function, Export):
            self.__name__ = function.__name__
            first = [parameter["name"] for parameter in function._overloads[0]["parameters"]]
            self._names = first + [name or "" for name in function._keywords[len(first) :]]
            self._unclear = contract.unclear_keywords(function)
            self._omissible = range(len(first) - omissible_count(function._overloads), len(first))
        else:
            self._unclear, self._omissible = (), range(0)
            self.__name__, self._names = names_of(function)
        self._writes, self._is_explicit = writes, writes is not None
        # The parameters whose new values are returned, by position, else by keyword.
        self._returned = contract.read_writes("to_jax", writes, self._names)
        if isinstance(function, Export) and writes is None and may_write:
            self._returned = frozenset(written_parameters(function._overloads))
        self._check_backward()
        self._prepared: dict[Hashable, _Prepared] = {}

    def __reduce__(self) -> Reduced:
        return to_jax, (self._function, self._backward, self._writes), {"_returned": self._returned}

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        if kwargs or len(args) in self._omissible:
            contract.check_keywords(self.__name__, kwargs, self._unclear)
            for position, name in enumerate(self._names[len(args) :], len(args)):
                if name not in kwargs and position not in self._omissible:
                    break
                args = (*args, kwargs.pop(name, None))
        values, structure = jax.tree_util.tree_flatten((args, kwargs))
        arrays, parts = [], [structure]
        for value in values:
            if is_array(value):
                arrays.append(value)
                kind = getattr(value, "aval", value)
                parts.append((kind.shape, kind.dtype, getattr(kind, "weak_type", False)))
            else:  # The type and the hex digits tell 1 from True, and 0.0 from -0.0.
                parts.append((type(value), value.hex() if isinstance(value, float) else value))
        try:
            prepared = self._prepared[key := tuple(parts)]
        except KeyError:
            if len(self._prepared) >= _MAX_CUSTOM_CALLS:
                self._prepared.clear()
            prepared = self._prepared[key] = self._prepare(args, kwargs)
        except TypeError as error:
            raise TypeError(
                f"{self.__name__}(): arguments must be arrays or hashable values, got one of "
                f"{error}; bind it with functools.partial"
            ) from None
        return prepared(arrays)

    def _in_order(self, keywords: Iterable[str]) -> list[str]:
        """Sorts keywords as the wrapper declares them, and then any others alphabetically."""
        declared: list[str] = []
        wrapper = getattr(self._function, "_wrapper", None) if keywords else None
        if wrapper is not None and not inspect.isbuiltin(wrapper):
            declared += inspect.signature(wrapper).parameters
        return sorted(keywords, key=lambda name: ([*declared, name].index(name), name))

    def _label(self, owner: int | str) -> str:
        if isinstance(owner, str):
            return owner
        return "".join(self._names[owner : owner + 1]) or f"argument {owner}"

    def _check_backward(self) -> None:
        if self._backward and self._returned:
            written = sorted(map(self._label, self._returned))
            raise contract.refuse_backward_with_writes("to_jax", self.__name__, written)

    def _prepare(self, args: tuple[object, ...], kwargs: dict[str, object]) -> _Prepared:
        if isinstance(self._function, Export):
            args = tuple(contract.plain_for_export(for_torch(plain_scalar(x))) for x in args)
        for value in jax.tree_util.tree_leaves((args, kwargs)):
            is_fixed = type(value).__hash__ is not object.__hash__ and not inspect.ismethod(value)
            if not (is_array(value) or is_fixed or category_of(value) == Category.CONSTANT):
                raise TypeError(
                    f"{self.__name__}(): arguments must be arrays or immutable values, got "
                    f"{type(value).__name__}, which could change unnoticed; pass its fields instead"
                )
        given: dict[int | str, object] = {**dict(enumerate(args)), **dict(sorted(kwargs.items()))}
        leaves = [
            Leaf(
                self._names.index(owner) if owner in self._names else owner,
                self._label(owner) + jax.tree_util.keystr(path),
                plain_scalar(value),
            )
            for owner, tree in given.items()
            for path, value in jax.tree_util.tree_flatten_with_path(tree)[0]
        ]
        if self._may_write and self._returned is None:
            self._learn_writes_if_empty(args, kwargs)
        structure = jax.tree_util.tree_structure((args, kwargs))
        call = CustomCall(
            self.__name__, self._function, leaves, structure, is_differentiated=bool(self._backward)
        )
        returned = self._choose_returned(call)
        run = self._with_backward(call, self._in_order(kwargs)) if self._backward else call.run
        finish = functools.partial(_finish, call, run, returned)
        if len(call.written) > 1:
            return functools.partial(self._run_if_distinct, call, finish)
        return finish

    def _learn_writes_if_empty(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        """Traces the call with its empty arrays filled. The first call decides which inputs are
        returned, and an empty array would never be written."""

        def is_empty(value: jax.Array) -> bool:
            return is_array(value) and 0 in value.shape

        def filled(x: jax.Array) -> jax.Array:
            return jax.numpy.zeros([max(n, 1) for n in x.shape], x.dtype) if is_empty(x) else x

        def call_filled() -> None:
            filled_args, filled_kwargs = jax.tree_util.tree_map(filled, (args, kwargs))
            self(*filled_args, **filled_kwargs)

        if any(map(is_empty, jax.tree_util.tree_leaves((args, kwargs)))):
            with contextlib.suppress(Exception):  # The wrapper need not accept those sizes.
                jax.eval_shape(call_filled)

    def _run_if_distinct(self, call: CustomCall, run: _Prepared, arrays: Arrays) -> object:
        """Refuses one array for two written parameters: XLA would give the kernel two buffers."""
        firsts: dict[int, int] = {}
        for position in call.written:
            if (first := firsts.setdefault(id(arrays[position]), position)) != position:
                raise ValueError(
                    f"{self.__name__}(): '{call.arrays[first].label}' and "
                    f"'{call.arrays[position].label}' are both written, so each gets memory of its "
                    "own, got one array for both; pass a .copy() for one"
                )
        return run(arrays)

    def _choose_returned(self, call: CustomCall) -> list[int]:
        """Returns the positions of the call's arrays whose new values the caller gets."""
        written = {call.arrays[position].owner for position in call.written}
        if written and not self._may_write:
            raise ValueError(
                f"{self.__name__}(): '{call.arrays[call.written[0]].label}' may be written by a "
                "kernel, got an immutable JAX array; use cl.to_jax, which returns what is written"
            )
        if self._returned is None:
            self._returned = frozenset(written)
        self._check_backward()
        if not self._is_explicit and (others := written - self._returned):
            labels = sorted(map(self._label, others))
            raise contract.refuse_new_write("to_jax", self.__name__, labels)
        owners = [leaf.owner for leaf in call.arrays]
        declared = (
            self._function._overloads[0]["parameters"] if isinstance(self._function, Export) else ()
        )
        optional = {position for position, each in enumerate(declared) if "optional" in each}
        if self._is_explicit and (unknown := self._returned - {*owners, *optional}):
            raise ValueError(
                f"{self.__name__}(): 'writes' must list parameters that hold arrays, got "
                f"{sorted(map(self._label, unknown))}; choose from {[*map(self._label, owners)]}"
            )
        return [position for position, owner in enumerate(owners) if owner in self._returned]

    def _with_backward(self, call: CustomCall, keywords: list[str]) -> Callable[..., Arrays]:
        def forward(*arrays: jax.Array) -> tuple[Arrays, tuple[Arrays, Arrays]]:
            outputs = call.run(*arrays)
            return outputs, (arrays, outputs)

        def backward(saved: tuple[Arrays, Arrays], cotangents: Arrays) -> tuple[object, ...]:
            assert self._backward is not None
            arrays, outputs = saved
            args, kwargs = call.arguments(arrays)
            inputs = (*args, *(kwargs[keyword] for keyword in keywords))
            results = contract.as_tuple(call.result(arrays, outputs))
            grads = contract.as_tuple(call.gradients(cotangents))
            returned = self._backward(inputs, results, grads)
            found = contract.read_gradients(self.__name__, returned, len(inputs))
            by_keyword = dict(zip(keywords, found[len(args) :], strict=True))
            return call.array_gradients((tuple(found[: len(args)]), by_keyword))

        differentiable = jax.custom_vjp(lambda *arrays: call.run(*arrays))
        differentiable.defvjp(forward, backward)
        return lambda *arrays: differentiable(*call.varying_alike(arrays))


def _finish(
    call: CustomCall, run: Callable[..., Arrays], returned: list[int], arrays: Arrays
) -> object:
    outputs = run(*arrays)
    result = call.result(arrays, outputs)
    if not returned:
        return result
    updated = call.updated(arrays, outputs)
    values = [*([] if result is None else [result]), *(updated[position] for position in returned)]
    return values[0] if len(values) == 1 else tuple(values)
