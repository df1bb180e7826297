"""A built library, as `cubin-launcher inspect` prints it."""

from collections.abc import Iterator

from ..library.format.archive import Archive, reading
from ..library.format.interfaces import python_type
from ..library.format.manifest import OverloadFields, TargetFields


def summarize(archive: Archive) -> str:
    with reading(archive.path):
        return _summarize(archive)


def _summarize(archive: Archive) -> str:
    manifest = archive.manifest
    versions = ", ".join(f"{name} {version}" for name, version in manifest["built_with"].items())
    lines = [
        f"{archive.path}: {archive.path.stat().st_size:,} bytes, format {manifest['format']}",
        f"built with {versions}",
    ]
    for arch, needs in manifest["archs"].items():
        oldest = needs["oldest_driver"]
        lines.append(f"{arch}: driver {oldest} or newer" if oldest else f"{arch}: driver not known")
    for export in manifest["exports"].values():
        previous = None
        for overload in export["overloads"]:
            lines += ["", overload["signature"]] * (overload["signature"] != previous)
            previous, case = overload["signature"], ", ".join(_describe_case(overload))
            lines.append(
                f"  {f'with {case}: ' * bool(case)}returns {python_type(overload['result'])}"
            )
            for arch, target in overload["targets"].items():
                lines += _describe_target(arch, target)

    rows = [["kernel", "arch", "registers", "static shared", "dynamic shared", "bytes", "sha256"]]
    for digest, cubin in manifest["cubins"].items():
        dynamic = cubin["dynamic_shared_bytes"]
        numbers = (cubin["registers"], cubin["static_shared_bytes"], dynamic, cubin["bytes"])
        cells = ["per call" if number is None else str(number) for number in numbers]
        rows.append([cubin["kernel"], cubin["arch"], *cells, digest[:12]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows[:1] + sorted(rows[1:]))
    return "\n".join([*lines, "", *table])


def _describe_case(overload: OverloadFields) -> Iterator[str]:
    for parameter in overload["parameters"]:
        if "choices" in parameter:
            yield f"{parameter['name']}={parameter['choices'][parameter['chosen']]['label']}"
        elif parameter.get("optional"):
            yield parameter["name"] + "=None" * parameter["absent"]


def _describe_target(arch: str, target: TargetFields) -> list[str]:
    notes = [f"writes {', '.join(target['writes'])}"] * bool(target["writes"])
    counts = target["multiprocessors"]
    if counts["exact"]:
        notes.append(f"only for GPUs with {counts['max']} multiprocessors")
    elif counts["read"]:
        notes.append(f"for GPUs with {counts['min']} to {counts['max']} multiprocessors")
    notes += [f"{name} is not tuned" for name, c in target["autotuned"].items() if not c["tuned"]]
    notes += [f"refuses {refusal}" for refusal in target["refuses"]]
    totals = f"  {arch}: plans {len(target['plans'])}, CUBINs {len(target['cubins'])}"
    return [totals, *(f"    {note}" for note in notes)]
