"""Which outside objects a guard knows by identity, and which by their type and their parts."""

import enum
import functools
import sys
import types
from typing import Any

import torch

from ..compat import torch_autograd, triton_api
from ..shim import objects
from . import trust
from .kinds import cell_value, is_a, is_fixed, type_of
from .trust import Trust


class Forwarding:
    """The base of callables that only call their `_wrapper`, which a trace then does itself."""

    __slots__ = ()


def is_bound(builtin: Any) -> bool:
    if torch_autograd.is_native_apply(builtin):
        return True
    owner = builtin.__self__
    return not (owner is None or builtin.__module__ or is_a(owner, (types.ModuleType, type)))


def is_known_by_identity(value: object) -> bool:
    """Whether another object of the same type would need a trace of its own anyway."""
    if is_a(value, (types.ModuleType, type, enum.Enum, types.BuiltinFunctionType)):
        return True
    if is_a(value, (Forwarding, types.MethodType, torch_autograd.Context)):
        return False
    if objects.field_names(type_of(value)):
        return False
    is_code = callable(value) or type_of(value).__hash__ is object.__hash__
    is_code = (is_code or is_a(value, triton_api.DTYPE)) and not objects.is_constexpr(
        type_of(value)
    )
    return (is_code and trust.of(value) is Trust.UNOBSERVED) or type_of(value) is objects.LRU_CACHE


def is_libraries_data(value: object) -> bool:
    """Whether it is a config, a context or the like, whose attributes are guarded when used."""
    is_listed = is_a(value, (Forwarding, functools.partial, torch_autograd.Context))
    return is_listed or trust.home_of(value).startswith("triton")


def holds_users_callable(cell: types.CellType) -> bool:
    value = cell_value(cell)
    is_wrapped = is_a(value, (torch.nn.Module, Forwarding)) or trust.of(value) is Trust.USERS
    return callable(value) and is_wrapped


def is_named(value: Any) -> bool:
    """Whether a module, class or enum member can be found by its name, unlike one made just now."""
    if is_a(value, types.ModuleType):
        return True
    kind = value if is_a(value, type) else type_of(value)
    if is_fixed(kind):
        return True
    found: object = sys.modules.get(kind.__module__)
    for part in kind.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found is kind
