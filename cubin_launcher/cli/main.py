"""The command line. Each command imports only what it needs, since torch takes seconds."""

import argparse
import contextlib
import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from .. import disk_cache
from ..errors import Error
from ..library.format.engines import ENGINES
from ..version import __version__
from .doctor import examine


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.build_dir:
        disk_cache.set_build_dir(arguments.build_dir)
    try:
        return int(arguments.run(arguments) or 0)
    except Exception as error:  # A wrapper may raise anything.
        if arguments.traceback:
            raise
        is_worded = isinstance(error, (Error, OSError, TypeError, ValueError))
        text = error if is_worded else f"{type(error).__name__}: {error}; see --traceback"
        print(f"cubin-launcher: {text}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cubin-launcher")
    parser.add_argument("--version", action="version", version=__version__)
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--build-dir", metavar="DIR", help="where CUBINs and the shim are kept")
    shared.add_argument("--traceback", action="store_true", help="show where an error was raised")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, purpose: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, parents=[shared], help=purpose, description=purpose)
        added.set_defaults(run=run)
        return added

    build = command("build", _build, "build the cl.Library that a file defines")
    build.add_argument("file", metavar="FILE.py[:object]")
    purpose = "such as sm_80 sm_90; default: the current GPU's"
    build.add_argument("--arch", nargs="+", action="extend", help=purpose)
    build.add_argument("--out", default="build", metavar="DIR", help="default: build")
    build.add_argument("--tuning", metavar="FILE", help="default: DIR/NAME.tuning.json")
    build.add_argument("--no-tune", action="store_true", help="only replay the tuning record")
    purpose = "build ARCH for the GPU model with N of them"
    build.add_argument(
        "--multiprocessors", action="append", type=_arch_and_count, metavar="ARCH=N", help=purpose
    )
    build.add_argument("--max-cubins", type=int, metavar="N", help="for each overload and arch")
    purpose = "also write a wheel; default VERSION: one that is made from its contents"
    build.add_argument(
        "--wheel", nargs="?", const=True, default=False, metavar="VERSION", help=purpose
    )
    for engine in ENGINES:
        purpose = f"also build a library for {engine.title}; HEADERS has {engine.header}"
        build.add_argument(
            f"--{engine.name}",
            nargs="?",
            const=True,
            default=False,
            metavar="HEADERS",
            help=purpose,
        )

    inspect = command("inspect", _inspect, "describe a built library")
    inspect.add_argument("path", type=Path, metavar="PATH", help="the library, or its folder")
    inspect.add_argument("--json", action="store_true", help="print its manifest")

    command("doctor", lambda _: examine(), "check what building and launching need")

    clean = command("clean", _clean, "remove what this package wrote in a directory")
    clean.add_argument("directory", nargs="?", type=Path, help="default: the build directory")
    clean.add_argument("--dry-run", action="store_true", help="list the files and keep them")
    return parser


def _arch_and_count(text: str) -> tuple[str, int]:
    arch, _, count = text.partition("=")
    if not count.isdecimal():
        raise argparse.ArgumentTypeError(f"expected ARCH=N, such as sm_90=114, got {text!r}")
    return arch, int(count)


def _build(arguments: argparse.Namespace) -> None:
    from ..library.build import library, worker
    from ..shim import devices
    from ..tracing.hooks.device_hooks import StandIn

    archs = [name for listed in arguments.arch or () for name in listed.split(",")] or None
    first = devices.stand_in(library.parse_archs(archs)[0])
    with worker.standing_in(StandIn(first)), contextlib.redirect_stdout(sys.stderr):
        found = library.library_in(arguments.file)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        path = found.build(
            arguments.out,
            archs,
            tuning=arguments.tuning,
            tune=not arguments.no_tune,
            multiprocessors=dict(arguments.multiprocessors or ()),
            max_cubins=library.MAX_CUBINS if arguments.max_cubins is None else arguments.max_cubins,
            onnxruntime=arguments.onnxruntime,
            tensorrt=arguments.tensorrt,
            wheel=arguments.wheel,
        )
    print(path)


def _inspect(arguments: argparse.Namespace) -> None:
    from ..library.format.archive import read_archive
    from .summary import summarize

    archive = read_archive(arguments.path)
    print(json.dumps(archive.manifest, indent=1) if arguments.json else summarize(archive))


def _clean(arguments: argparse.Namespace) -> None:
    from ..library.build.output import own_files

    root = arguments.directory or disk_cache.build_dir()
    folders = [root.resolve(), *sorted(root.glob("*/"))]
    files = disk_cache.own_files(root) + [path for folder in folders for path in own_files(folder)]
    size = sum(path.stat().st_size for path in files)
    for path in files:
        print(path) if arguments.dry_run else path.unlink(missing_ok=True)
    if not arguments.dry_run:
        for folder in sorted({path.parent for path in files} - {root, folders[0]}, reverse=True):
            with contextlib.suppress(OSError):  # It holds files of the user's.
                folder.rmdir()
    verb = "would remove" if arguments.dry_run else "removed"
    print(f"{verb} {len(files)} files, {size / 2**20:.1f} MiB, from {root}")
