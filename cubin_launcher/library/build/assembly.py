"""Merging what the workers built into a manifest, and into the parts of the archive."""

import importlib.metadata
import itertools
import json
from collections.abc import Sequence

from ... import disk_cache, dtypes
from ...specs import Dim, TensorSpec
from ...version import __version__
from ..declare.overload import Overload, Parameter
from ..format import interfaces
from ..format.archive import FORMAT
from ..format.manifest import ExportFields, Manifest, OverloadFields, ParameterFields
from .target import Built, BuiltOverload

# The first driver for each major version of CUDA, and for each architecture that is newer.
_DRIVER_FOR_CUDA = {13: 580}
_DRIVER_FOR_CAPABILITY = {88: 580, 100: 570, 101: 570, 103: 575, 110: 580, 120: 570, 121: 575}
_OLDEST_DRIVER, _NEWEST_FOR_OLDEST_DRIVER = 525, 90


def assemble(
    name: str, overloads: Sequence[Overload], targets: dict[int, Built]
) -> tuple[Manifest, dict[str, bytes]]:
    parts: dict[str, bytes] = {}
    cubins = {}
    for built in targets.values():
        for digest, (data, facts) in built.cubins.items():
            file = (
                f"cubins/{disk_cache.readable(facts['kernel'])}-{facts['arch']}-{digest[:12]}.cubin"
            )
            parts[digest], cubins[digest] = data, {"file": file, **facts}

    exports: dict[str, ExportFields] = {}
    for index, overload in enumerate(overloads):
        by_arch = {f"sm_{n}": built.overloads[index] for n, built in targets.items()}
        listed = exports.setdefault(overload.name, {"overloads": [], "forms": {}})["overloads"]
        listed.append(_overload(overload, by_arch, parts))
    for export_name, export in exports.items():
        _check_into_is_unambiguous(export_name, export["overloads"])
        export["forms"] = interfaces.forms(export_name, export["overloads"])

    versions = {
        package: importlib.metadata.version(package) for package in ("apache-tvm-ffi", "triton")
    }
    manifest: Manifest = {
        "format": FORMAT,
        "name": name,
        "built_with": {"cubin-launcher": __version__, **versions},
        "archs": {f"sm_{n}": {"oldest_driver": _oldest_driver(n, targets[n])} for n in targets},
        "exports": exports,
        "cubins": cubins,
    }
    return manifest, {"manifest": json.dumps(manifest).encode(), **parts}


def _check_into_is_unambiguous(name: str, overloads: Sequence[OverloadFields]) -> None:
    """One overload's first result must not pass for another's last parameter."""
    for short, long in itertools.permutations(overloads, 2):
        extra = long["parameters"][len(short["parameters"]) :]
        if not extra or len(short["result_tensors"]) != len(extra) + len(long["result_tensors"]):
            continue
        pairs = zip(short["parameters"], long["parameters"], strict=False)
        if all(a.get("dtype") == b.get("dtype") for a, b in pairs) and all(
            "dtype" in p for p in extra
        ):
            raise ValueError(
                f"Library.build(): {name}_into must be able to tell its overloads apart, got "
                f"{short['signature']} and {long['signature']}, which take as many tensors with "
                "their results; give one another name"
            )


def _oldest_driver(capability: int, built: Built) -> int | None:
    """None for an architecture whose first driver is not known."""
    if capability > _NEWEST_FOR_OLDEST_DRIVER and capability not in _DRIVER_FOR_CAPABILITY:
        return None
    majors = [facts["toolkit"] // 10 for _, facts in built.cubins.values()]
    needs = [driver for cuda, driver in _DRIVER_FOR_CUDA.items() if max(majors, default=0) >= cuda]
    return max([_DRIVER_FOR_CAPABILITY.get(capability, _OLDEST_DRIVER), *needs])


def _overload(
    overload: Overload, by_arch: dict[str, BuiltOverload], parts: dict[str, bytes]
) -> OverloadFields:
    def stored(plans: list[str]) -> list[str]:
        named = {disk_cache.digest(plan.encode()): plan.encode() for plan in plans}
        parts.update(named)
        return list(named)

    outline = next(iter(by_arch.values())).outline
    for built in by_arch.values():
        outline = outline.merged(built.outline, overload.name)
    by_result = zip(*(built.shapes for built in by_arch.values()), strict=True)
    shapes = [
        first if all(other == first for other in rest) else None for first, *rest in by_result
    ]
    return {
        "signature": str(overload),
        "dims": {
            name: {"min": dim.min, "max": dim.max, "multiple_of": dim.multiple_of}
            for name, dim in overload.dims.items()
        },
        "parameters": [_parameter(parameter) for parameter in overload.parameters],
        "result": outline.type,
        "result_tensors": [
            {"optional": is_copy, "dtypes": sorted(names), "shape": shape}
            for (is_copy, names), shape in zip(outline.tensors, shapes, strict=True)
        ],
        "targets": {
            arch: built.facts
            | {"plans": stored(built.plans), "dense_plans": stored(built.dense_plans)}
            for arch, built in by_arch.items()
        },
    }


def _parameter(parameter: Parameter) -> ParameterFields:
    name, spec = parameter
    if isinstance(spec, TensorSpec):
        return {
            "name": name,
            "kind": "tensor",
            "dtype": spec.dtype,
            "dlpack_dtype": dtypes.BY_NAME[spec.dtype].packed,
            "shape": [size.name if isinstance(size, Dim) else size for size in spec.shape],
        }
    if spec is float:
        return {"name": name, "kind": "float"}
    return {"name": name, "kind": "int", "dim": spec.name if isinstance(spec, Dim) else None}
