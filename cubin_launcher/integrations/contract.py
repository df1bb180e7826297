"""Checks of what cl.to_torch and cl.to_jax both take: a function, `writes=` and a backward."""

from collections.abc import Callable, Iterable, Sequence

from ..callables.function import Function, function_of
from ..library.loaded import Export
from ..shim.objects import spelled_as_text

Writes = Sequence[str | int] | None


def as_function(adapter: str, function: Callable[..., object]) -> Function[..., object] | Export:
    if isinstance(function, Export) and function._form != 0:
        raise TypeError(
            f"{adapter}(): expected an export's allocating form, got {function.__name__}; leave "
            "out the suffix"
        )
    return function if isinstance(function, (Function, Export)) else function_of(function)


def plain_for_export(value: object) -> object:
    """Turns a bool, an enum's member, a dtype or a subclass of float into what an export reads."""
    if isinstance(value, int):
        return value if type(value) is int else int(value)
    if isinstance(value, float):
        return value if type(value) is float else float(value)
    return spelled_as_text(value) or value


def unclear_keywords(export: Export) -> tuple[str, ...]:
    """Returns the names that mean different parameters in different overloads, or are missing."""
    names = [p["name"] for overload in export._overloads for p in overload["parameters"]]
    return tuple(name for name in names if name not in export._keywords)


def check_keywords(function: str, keywords: Iterable[str], unclear: Sequence[str]) -> None:
    for keyword in keywords:
        if keyword in unclear:
            raise TypeError(
                f"{function}(): cannot take '{keyword}' by keyword, because the overloads name "
                "their parameters differently; pass it by position"
            )


def read_writes(adapter: str, writes: Writes, names: Sequence[str]) -> frozenset[int | str] | None:
    """Returns the position of each listed parameter, or its name if it is not among `names`."""
    if writes is None:
        return None
    is_list = isinstance(writes, (list, tuple, set, frozenset))
    if not (is_list and all(type(item) in (int, str) for item in writes)):
        raise TypeError(
            f"{adapter}(): 'writes' must list parameters by name or position, got {writes!r}"
        )
    return frozenset(names.index(item) if item in names else item for item in writes)


def refuse_backward_with_writes(adapter: str, name: str, written: Sequence[str]) -> ValueError:
    return ValueError(
        f"{adapter}(): a function with a backward must write no input, got {name}, which writes "
        f"{', '.join(map(repr, written))}; give writes=() to have them copied first"
    )


def refuse_new_write(adapter: str, name: str, written: Sequence[str]) -> ValueError:
    return ValueError(
        f"{name}(): this call writes {', '.join(map(repr, written))}, which its first plan did "
        f"not; list that in {adapter}(writes=...), or give writes= without it to have it copied"
    )


def refuse_copy_of_shared(name: str, written: str, other: str) -> ValueError:
    return ValueError(
        f"{name}(): '{written}' is copied before it is written, so it must not overlap another "
        f"argument, got '{other}', which would miss the writes; pass a .clone(), or list "
        f"'{written}' in writes="
    )


def as_tuple(result: object) -> tuple[object, ...]:
    """Returns a result, or its gradients, as the tuple that a backward is given."""
    if isinstance(result, tuple):
        return result
    return (*result,) if type(result) is list else (result,)


def read_gradients(name: str, returned: object, count: int) -> Sequence[object]:
    gradients = returned if isinstance(returned, (tuple, list)) else (returned,)
    if len(gradients) != count:
        raise ValueError(
            f"the backward of {name} must return a gradient or None for each of its {count} "
            f"inputs, got {len(gradients)}; return None for those that are not tensors"
        )
    return gradients
