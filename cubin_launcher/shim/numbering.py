"""The numbers by which plans know constants and types of container.

No table here keeps an object alive, since a closure or a class may hold a model's weights. Only a
`ObjectId` does, and therefore any plan that holds one. A number is never given out twice.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from .. import locks

# These mirror GroupTag in csrc/call.h.
TUPLE, LIST, DICT, KEYWORDS = range(4)
OPAQUE = -1  # Stands for any object that cannot be given a number.


class ObjectId(int):
    """A number that keeps alive the object that it stands for."""

    anchor: object

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class _Content:
    """Stands for all equal values of one type, for as long as some plan has its number."""

    __slots__ = ("__weakref__", "key", "number", "value")
    key: Hashable
    number: ObjectId
    value: object


_serials = itertools.count(KEYWORDS + 1)
_numbering = locks.new_lock()

_BUILT_IN_GROUPS = {TUPLE: tuple, LIST: list, DICT: dict, KEYWORDS: dict}
# For each number, a function (usually a weak reference) that returns its object or its _Content.
_anchors: dict[int, Callable[[], object]] = {n: weakref.ref(t) for n, t in _BUILT_IN_GROUPS.items()}
_by_id: dict[int, int] = {}
_by_hash: dict[int, tuple[weakref.ref[_Content], ...]] = {}
_stale_hashes: list[int] = []  # Cleaned up later, because a collection may come at any moment.


def constant(number: int) -> Any:
    anchor = _anchors[number]()
    return anchor.value if isinstance(anchor, _Content) else anchor


def held(number: int) -> ObjectId:
    """Returns `number` as an ObjectId. Its object must still be alive."""
    made = ObjectId(number)
    made.anchor = _anchors[number]()
    return made


def by_identity(value: object) -> int:
    """Returns the object's number as a plain int, which is valid while the object lives."""
    try:
        return _by_id[id(value)]
    except KeyError:
        pass
    with _numbering:
        if id(value) not in _by_id:
            number = next(_serials)
            try:
                _anchors[number] = weakref.ref(value, functools.partial(_forget, number, id(value)))
            except TypeError:  # It takes no weak reference. A torch.dtype is never freed anyway.
                _anchors[number] = lambda: value
            _by_id[id(value)] = number
        return _by_id[id(value)]


def _forget(number: int, identity: int, _: object) -> None:
    del _anchors[number]
    _by_id.pop(identity, None)


def by_content(key: object, value: object = None) -> int:
    """Returns the ObjectId that equal keys of one type share, or OPAQUE for an unhashable key.
    The ObjectId stands for `value`, or else for the key itself."""
    try:
        references = _by_hash.get(hash(key), ())
    except TypeError:
        return OPAQUE
    for reference in references:
        content = reference()
        if content is not None and (
            content.key is key or (type(content.key) is type(key) and content.key == key)
        ):
            return content.number
    with _numbering:
        if _by_hash.get(hash(key), ()) is not references:  # Another thread may have added it.
            return by_content(key, value)
        return _add_content(key if value is None else value, key)


def constexpr_by_content(constexpr: Any) -> int:
    """Numbers a tl.constexpr, whose == gives a constexpr and equates 1 with True, 0.0 with -0.0."""
    return by_content((repr(constexpr.value), constexpr.value), constexpr)


def _add_content(value: object, key: Hashable) -> ObjectId:
    while _stale_hashes:
        stale = _stale_hashes.pop()
        if alive := tuple(each for each in _by_hash.get(stale, ()) if each() is not None):
            _by_hash[stale] = alive
        else:
            _by_hash.pop(stale, None)
    content, number, hashed = _Content(), next(_serials), hash(key)
    content.key, content.value = key, value
    reference = weakref.ref(content, functools.partial(_forget_content, number, hashed))
    _anchors[number] = reference
    content.number = held(number)
    _by_hash[hashed] = (*_by_hash.get(hashed, ()), reference)
    return content.number


def _forget_content(number: int, hashed: int, _: object) -> None:
    del _anchors[number]
    _stale_hashes.append(hashed)
