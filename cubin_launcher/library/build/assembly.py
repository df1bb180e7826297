"""Merging what the workers built into a manifest, and into the parts of the archive."""

import itertools
import json
from collections.abc import Sequence
from importlib.metadata import version

from ... import disk_cache, dtypes
from ...specs import Dim, DimExpression, Extent, TensorSpec, bounds_of, text_of
from ...version import __version__
from ..declare.choices import Choices
from ..declare.overload import Overload, Parameter
from ..format import interfaces
from ..format.archive import FORMAT
from ..format.manifest import ExportFields, Manifest, OverloadFields, ParameterFields
from .results import merge_outlines
from .target import Built, BuiltOverload

# The first driver for each CUDA version and each architecture that the oldest driver lacks.
_DRIVER_FOR_CUDA = {13: 580}
_DRIVER_FOR_CAPABILITY = {88: 580, 100: 570, 101: 570, 103: 575, 110: 580, 120: 570, 121: 575}
_OLDEST_DRIVER, _NEWEST_FOR_OLDEST_DRIVER = 525, 90


def assemble(
    name: str, overloads: Sequence[Overload], targets: dict[int, Built]
) -> tuple[Manifest, dict[str, bytes]]:
    parts = {digest: data for built in targets.values() for digest, data in built.data.items()}
    cubins = {digest: each for built in targets.values() for digest, each in built.cubins.items()}

    exports: dict[str, ExportFields] = {}
    for index, overload in enumerate(overloads):
        by_arch = {f"sm_{n}": built.overloads[index] for n, built in targets.items()}
        listed = exports.setdefault(overload.name, {"overloads": [], "forms": {}})["overloads"]
        listed.append(_overload(overload, by_arch, parts))
    for export_name, export in exports.items():
        _check_into_is_unambiguous(export_name, export["overloads"])
        export["forms"] = interfaces.forms(export_name, export["overloads"])

    versions = {package: version(package) for package in ("apache-tvm-ffi", "triton")}
    manifest: Manifest = {
        # An older release would ignore what format 2 adds, and so accept calls that do not fit.
        "format": FORMAT if any(map(_needs_format_2, overloads)) else 1,
        "name": name,
        "built_with": {"cubin-launcher": __version__, **versions},
        "archs": {f"sm_{n}": {"oldest_driver": _oldest_driver(n, targets[n])} for n in targets},
        "exports": exports,
        "cubins": cubins,
    }
    return manifest, {"manifest": json.dumps(manifest).encode(), **parts}


def _needs_format_2(overload: Overload) -> bool:
    return bool(overload.case or overload.solution().relations())


def _check_into_is_unambiguous(name: str, overloads: Sequence[OverloadFields]) -> None:
    """Raises if `_into` could take one overload's first result for another's last parameter."""
    for short, long in itertools.permutations(overloads, 2):
        extra = long["parameters"][len(short["parameters"]) :]
        if not extra or len(short["result_tensors"]) != len(extra) + len(long["result_tensors"]):
            continue
        pairs = zip(short["parameters"], long["parameters"], strict=False)
        start_alike = all(a.get("dtype") == b.get("dtype") for a, b in pairs)
        if start_alike and all("dtype" in parameter for parameter in extra):
            raise ValueError(
                f"Library.build(): {name}_into must be able to tell its overloads apart, got "
                f"{short['signature']} and {long['signature']}, which take as many tensors with "
                "their results; give one another name"
            )


def _oldest_driver(capability: int, built: Built) -> int | None:
    """Returns the first driver that runs these CUBINs, or None for an unknown architecture."""
    if capability > _NEWEST_FOR_OLDEST_DRIVER and capability not in _DRIVER_FOR_CAPABILITY:
        return None
    majors = [cubin["toolkit"] // 10 for cubin in built.cubins.values()]
    needs = [driver for cuda, driver in _DRIVER_FOR_CUDA.items() if max(majors, default=0) >= cuda]
    return max([_DRIVER_FOR_CAPABILITY.get(capability, _OLDEST_DRIVER), *needs])


def _overload(
    overload: Overload, by_arch: dict[str, BuiltOverload], parts: dict[str, bytes]
) -> OverloadFields:
    def stored(plans: list[str]) -> list[str]:
        named = {disk_cache.digest(plan.encode()): plan.encode() for plan in plans}
        parts.update(named)
        return list(named)

    for built in by_arch.values():
        built.fields |= {"plans": stored(built.plans), "dense_plans": stored(built.dense_plans)}
    outline = merge_outlines(overload.name, [built.outline for built in by_arch.values()])
    by_result = zip(*(built.shapes for built in by_arch.values()), strict=True)
    shapes = [each[0] if each.count(each[0]) == len(each) else None for each in by_result]
    specs = [spec for _, spec in overload.parameters]
    extents = [extent for spec in specs for extent in getattr(spec, "shape", [spec])]
    ranged: list[Dim | DimExpression] = [
        *overload.dims.values(),
        *(x for x in extents if isinstance(x, DimExpression)),
    ]
    fields: OverloadFields = {
        "signature": str(overload),
        "dims": {text_of(extent): _range(extent) for extent in ranged},
        "parameters": [
            _parameter(parameter, overload.case.get(position))
            for position, parameter in enumerate(overload.parameters)
        ],
        "result": outline.type,
        "result_tensors": [
            {"optional": is_copy, "dtypes": sorted(names), "shape": shape}
            for (is_copy, names), shape in zip(outline.tensors, shapes, strict=True)
        ],
        "targets": {arch: built.fields for arch, built in by_arch.items()},
    }
    if relations := overload.solution().relations():
        fields["relations"] = relations
    return fields


def _range(extent: Dim | DimExpression) -> dict[str, int]:
    low, high = bounds_of(extent)
    return {"min": low, "max": high, "multiple_of": getattr(extent, "multiple_of", 1)}


def _spelled(extents: Sequence[Extent]) -> list[int | str]:
    return [extent if isinstance(extent, int) else text_of(extent) for extent in extents]


def _parameter(parameter: Parameter, case: int | None) -> ParameterFields:
    name, spec = parameter
    if isinstance(spec, TensorSpec):
        fields: ParameterFields = {
            "name": name,
            "kind": "tensor",
            "dtype": spec.dtype,
            "dlpack_dtype": dtypes.BY_NAME[spec.dtype].packed,
            "shape": _spelled(spec.shape),
        }
        if spec.strides:
            fields["strides"] = _spelled(spec.strides)
        if spec.optional:
            fields["optional"], fields["absent"] = True, case is not None
        return fields
    if isinstance(spec, Choices):
        choices = [choice.fields for choice in spec.options]
        return {"name": name, "kind": "choice", "choices": choices, "chosen": case or 0}
    if spec is float:
        return {"name": name, "kind": "float"}
    return {"name": name, "kind": "int", "dim": None if isinstance(spec, type) else text_of(spec)}
