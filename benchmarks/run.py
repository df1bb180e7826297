"""Runs the benchmarks, each in a process of its own, and prints their tables as Markdown."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

SECTIONS = (
    *("launch", "outside", "wrappers", "real_calls", "compilers", "graphs", "decode", "training"),
    *("plans", "first_call", "memory", "library", "wheel_calls", "frameworks", "operators"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--chart", type=Path, help="an SVG file for the chart of `wrappers`")
    parser.add_argument("--quick", action="store_true", help="check results, and barely time")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}; there are {', '.join(SECTIONS)}")
    if arguments.quick:
        os.environ["CUBIN_LAUNCHER_BENCHMARK_QUICK"] = "1"

    import measure

    if not measure.torch.cuda.is_available():
        sys.exit("The benchmarks need an NVIDIA GPU, and a torch that sees it.")
    print(measure.machine())
    failed = []
    for section in arguments.sections or SECTIONS:
        print(f"\n## {section}", flush=True)
        options = ["--chart", arguments.chart] if section == "wrappers" and arguments.chart else []
        script = Path(__file__).with_name(f"{section}.py")
        failed += [section] if subprocess.call([sys.executable, script, *options]) else []
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
