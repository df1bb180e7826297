"""How the shim sees Python objects: as tensors, containers, or constants known by a number."""

import collections
import dataclasses
import enum
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from ..containers import Opened, Walker
from ..specs import Dim, DimExpression, TensorSpec
from . import numbering
from .numbering import DICT, KEYWORDS, LIST, OPAQUE, TUPLE, constant

__all__ = ["DICT", "KEYWORDS", "LIST", "OPAQUE", "TUPLE", "constant"]


class Category(enum.IntEnum):
    OPAQUE = 0
    CONSTANT = 1
    CONVERTED = 2
    GROUP = 3
    TORCH_TENSOR = 4
    FOREIGN_TENSOR = 5
    CUPY_ARRAY = 6
    JAX_ARRAY = 7


_ARRAY_PACKAGES = {
    "cupy": Category.CUPY_ARRAY,
    "jax": Category.JAX_ARRAY,
    "jaxlib": Category.JAX_ARRAY,
}


class _Marker:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name


# Stands for a name, a key or a variable that has no value.
ABSENT: Any = _Marker("ABSENT")
RELEASED = _Marker("RELEASED")  # Stands in a register whose value has been freed.
LRU_CACHE = type(functools.cache(int))

# The last key of an opened dict that has attributes too. Its value is a dict of those.
_ATTRIBUTES_KEY = "__dict__"

_classified = weakref.WeakKeyDictionary[type, tuple[Category, int, object]]()

# These compare by identity, yet count as constants: a wrapper would not expect them to change.
_TORCH_ENUMS = (torch.dtype, torch.memory_format, torch.layout)
_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_IDENTITIES = (enum.Enum, *_DEFINITIONS, *_TORCH_ENUMS)


def category_of(value: object) -> Category:
    return classify(type(value))[0]


def is_array(value: object) -> bool:
    """Whether the shim would take `value` for a tensor, or a compile for the example of one."""
    kind = type.__call__(type, value)
    if kind is TensorSpec or classify(kind)[0] >= Category.TORCH_TENSOR:
        return True
    return not issubclass(kind, type) and "__cuda_array_interface__" in _own_attributes(value)


def _own_attributes(value: object) -> dict[str, object]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def spelled_as_text(value: object) -> str | None:
    """Returns the text by which a library knows a member of an enum or a dtype, or else None."""
    if isinstance(value, enum.Enum):
        return value.name
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def is_constexpr(kind: type) -> bool:
    return kind.__name__ == "constexpr"


def number_of(value: object) -> int:
    """Returns the ObjectId that equal values of one type share, or OPAQUE if it has no hash."""
    number = _numberer(type(value))(value)
    return number if number == OPAQUE else numbering.held(number)


def _numberer(kind: type) -> Callable[[object], int]:
    if is_constexpr(kind):
        return numbering.constexpr_by_content
    # A type with a __hash__ of its own must be asked: a mutable one, as in ctypes, raises there.
    is_identity = kind.__eq__ is object.__eq__ and kind.__weakrefoffset__ != 0
    is_identity &= issubclass(kind, _IDENTITIES)
    return numbering.by_identity if is_identity or kind in _TORCH_ENUMS else numbering.by_content


def classify(kind: type) -> tuple[Category, int, Any]:
    """Returns a type's category, its tag, and its handler. A group's tag numbers it, and a tensor's
    is `has_own_rules`. The handler numbers a constant, converts a value, lists a group's items, or
    is torch's DLPack exchange table."""
    if (known := _classified.get(kind)) is None:
        known = _classified[kind] = _classify(kind)
    category, tag, handler = known
    return category, numbering.held(tag) if tag > KEYWORDS else tag, handler


def _classify(kind: type) -> tuple[Category, int, object]:
    # The answer must not refer to the class, or the class would never be freed.
    if issubclass(kind, torch.Tensor):
        return Category.TORCH_TENSOR, int(_overrides_torch(kind)), kind.__dlpack_c_exchange_api__
    if issubclass(kind, (numpy.generic, numpy.ndarray)):
        return Category.CONVERTED, 0, from_numpy
    if hasattr(kind, "__dlpack__"):
        packages = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
        known = (_ARRAY_PACKAGES[name] for name in packages if name in _ARRAY_PACKAGES)
        return next(known, Category.FOREIGN_TENSOR), 0, None
    if hasattr(kind, "__cuda_array_interface__"):
        return Category.FOREIGN_TENSOR, 0, None
    if issubclass(kind, bytearray):
        return Category.CONVERTED, 0, bytes
    if kind is types.MethodType:  # It hashes by its object's identity, and that object can change.
        return Category.OPAQUE, 0, None
    if kind in (TensorSpec, Dim, DimExpression, object) or issubclass(kind, _IDENTITIES):
        return Category.CONSTANT, 0, _numberer(kind)
    is_value = kind.__hash__ not in (None, object.__hash__)
    is_gluon_layout = is_value and str(kind.__module__).startswith("triton.")
    if not is_gluon_layout and (items := _items_getter(kind)):
        tags = {tuple: TUPLE, list: LIST, dict: DICT}
        return Category.GROUP, tags[kind] if kind in tags else numbering.by_identity(kind), items
    if is_value:
        return Category.CONSTANT, 0, _numberer(kind)
    return Category.OPAQUE, 0, None


def has_own_rules(kind: type) -> bool:
    """Whether a class of tensor changes what torch's functions or its methods do."""
    return issubclass(kind, torch.Tensor) and classify(kind)[1] == 1


def _overrides_torch(kind: type) -> bool:
    added = (base for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__)
    return any(
        name == "__torch_function__" and value is not vars(torch.nn.Parameter)[name]
        if name.startswith("__")
        else hasattr(torch.Tensor, name) and not name.startswith("_")
        for base in added
        for name, value in vars(base).items()
    )


def _items_getter(kind: type) -> Callable[[Any], tuple[object, ...]] | None:
    if kind in (tuple, list, torch.Size) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return tuple
    if kind in (dict, collections.OrderedDict):
        return _keys_and_values
    if issubclass(kind, dict) and dataclasses.is_dataclass(kind):
        return lambda value: (*_keys_and_values(value), _ATTRIBUTES_KEY, dict(vars(value)))
    if (fields := field_names(kind)) and not issubclass(kind, (list, tuple, set, frozenset)):
        return functools.partial(_attributes, fields, dataclasses.is_dataclass(kind))
    return None


def _dict_base(kind: type) -> Any:
    return collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict


def _keys_and_values(value: object) -> tuple[object, ...]:
    return tuple(itertools.chain.from_iterable(_dict_base(type(value)).items(value)))


def _attributes(fields: tuple[str, ...], with_others: bool, value: object) -> tuple[object, ...]:
    """Returns the fields, then a dict of any other attributes, such as __post_init__ may set."""
    items = tuple(getattr(value, name) for name in fields)
    attributes = getattr(value, "__dict__", {}) if with_others else {}
    others = {name: item for name, item in attributes.items() if name not in fields}
    return (*items, others) if others else items


def field_names(kind: type) -> tuple[str, ...]:
    """Returns the fields of a named tuple, a dataclass or a triton.reinterpret result, else ()."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if kind.__name__ == "TensorWrapper" and kind.__module__.startswith("triton."):
        return ("base", "dtype")
    return getattr(kind, "_fields", ()) if issubclass(kind, tuple) else ()


def group_of(value: object) -> tuple[int, tuple[Any, ...]] | None:
    """Returns a group's tag and items, else None. A dict's items are keys and values in turn."""
    if isinstance(value, torch.Tensor):
        return None
    category, tag, items = classify(value.__class__)
    return (tag, items(value)) if category == Category.GROUP else None


def _open_group(value: object) -> Opened | None:
    group = group_of(value)
    return group and (group[1], functools.partial(make_group, group[0]))


groups = Walker(_open_group)


def make_group(tag: int, items: Sequence[Any]) -> Any:
    kind = constant(tag)
    if kind is torch.Size and not all(isinstance(item, int) for item in items):
        return tuple(items)
    if kind in (dict, collections.OrderedDict):
        return kind(zip(items[::2], items[1::2], strict=True))
    if issubclass(kind, dict):  # None of its own methods run: they have, on these same items.
        both = dict.__new__(kind)
        for key, item in zip(items[:-2:2], items[1:-2:2], strict=True):
            _dict_base(kind).__setitem__(both, key, item)
        vars(both).update(items[-1])
        return both
    if issubclass(kind, (tuple, list)):
        return getattr(kind, "_make", kind)(items)
    made = object.__new__(kind)  # Its __init__ has run once already, on these same fields.
    fields = field_names(kind)
    for name, item in dict(*items[len(fields) :], **dict(zip(fields, items, strict=False))).items():
        object.__setattr__(made, name, item)
    return made


def plain_scalar(value: Any) -> Any:
    return from_numpy(value) if isinstance(value, numpy.generic) else value


def from_numpy(value: Any) -> object:
    """Converts a NumPy number to Python's, and a struct or complex to bytes. An array stays."""
    if isinstance(value, numpy.ndarray) and (value.ndim > 0 or value.dtype.kind != "V"):
        return value
    if value.dtype.kind in "Vc":
        # ml_dtypes' bfloat16 and float8 are of kind V, but are numbers.
        is_number = value.dtype.type is not numpy.void and value.dtype.kind == "V"
        return float(value) if is_number else value.tobytes()
    return float(value) if value.dtype.kind == "f" else value.item()
