"""cl.Library: wrappers and the ranges of their arguments, built into one shared library."""

import functools
import numbers
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from ... import disk_cache
from ...compat import torch_api
from ...errors import Error
from ...kernels.arch import parse_arch
from ...pickling import Reduced, public
from ...shim import devices
from ...shim.loader import native
from ..declare import definition_file
from ..declare.overload import Overload
from ..format import tuning_record
from ..format.engines import ONNXRUNTIME, TENSORRT
from ..format.names import FORMS, check_library_name, check_name
from . import assembly, output, transport, worker_pool
from .target import Options
from .wheel import check_option
from .worker import Job

MAX_CUBINS = 256

_DEVICE_QUERIES = {"get_device_capability", "get_device_properties", "get_current_target"}


@public
class Library:
    """The exports of one `lib<name>.so`, which needs no Python, torch or Triton to run."""

    def __init__(self, name: str) -> None:
        self._name = check_library_name(name)
        self._overloads: list[Overload] = []
        self._file: str | None = None  # Set if each worker is to run this FILE.py[:object] itself.

    def add(self, name: str, wrapper: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """Exports `wrapper(*args, **kwargs)`. Adding a name again adds an overload.

        Each TensorSpec, Dim, `int`, `float`, `bool`, `Literal` and enum among the arguments becomes
        a parameter, in the order given. Any other value is built in.
        """
        name = check_name("Library.add", name)
        for taken in {overload.name for overload in self._overloads} - {name}:
            if {name + suffix for suffix in FORMS} & {taken + suffix for suffix in FORMS}:
                raise ValueError(
                    f"Library.add(): 'name' must not clash with a form of another export, got "
                    f"{name!r} beside {taken!r}; choose another"
                )
        overload = Overload(name, wrapper, args, kwargs)
        for case in overload.cases():
            case.solution()  # Raises if a call cannot tell some Dim's value.
        for other in self._overloads:
            if other.name == name and other.hides(overload):
                raise ValueError(
                    f"Library.add(): overloads must differ in their parameters, got {overload} "
                    f"after {other}, which takes all of its calls; give it another name"
                )
        self._overloads.append(overload)

    def build(
        self,
        directory: str | os.PathLike[str],
        arch: str | Sequence[str] | None = None,
        *,
        tuning: str | os.PathLike[str] | None = None,
        tune: bool = True,
        multiprocessors: Mapping[str, int] | None = None,
        max_cubins: int = MAX_CUBINS,
        onnxruntime: bool | str | os.PathLike[str] = False,
        tensorrt: bool | str | os.PathLike[str] = False,
        wheel: bool | str = False,
    ) -> Path:
        """Writes `directory/<name>/lib<name>.so` with its companions, and returns that path.

        `arch` names architectures such as "sm_90", which needs no GPU; None is the current GPU's.
        `tuning` is the tuning record, by default `directory/<name>.tuning.json`. With `tune`, what
        it lacks is tuned on a GPU of the architecture, if there is one. `multiprocessors` names the
        count of the one GPU model that an architecture is for. An overload that needs more than
        `max_cubins` for an architecture raises ValueError before anything is compiled.
        `onnxruntime` and `tensorrt` also write a library for that engine: each is True, or the
        folder of its headers. `wheel` also writes a wheel there: it is True, or the version.
        """
        definition_file.intercept_build(self)
        if os.environ.get(worker_pool.IN_WORKER):
            raise Error(
                f"Library.build(): a module builds {self._name!r} when it is imported, and a build "
                "imports the wrappers' modules again; put the call under "
                "`if __name__ == '__main__':`"
            )
        capabilities = parse_archs(arch)
        counts = _read_multiprocessors(multiprocessors or {}, capabilities)
        if not self._overloads:
            raise ValueError(f"Library.build(): {self._name!r} has no export; call .add() first")
        if not isinstance(max_cubins, numbers.Integral) or max_cubins < 1:
            raise ValueError(f"Library.build(): 'max_cubins' must be 1 or more, got {max_cubins!r}")
        check_option(self._name, wheel)
        wanted = [(ONNXRUNTIME, onnxruntime), (TENSORRT, tensorrt)]
        engines = [(engine, engine.find_headers(given)) for engine, given in wanted if given]
        root = Path(directory).expanduser().absolute()
        record = Path(tuning).expanduser() if tuning else root / f"{self._name}.tuning.json"
        tuned = tuning_record.read_record(record)

        def keep(added: list[tuning_record.Tuned]) -> None:
            if added:
                tuned.extend(added)
                tuning_record.write_record(record, tuned)

        load_overloads = self._pickled_loader()
        threads = -(-worker_pool.cpu_count() // len(capabilities))
        build_dir, settings, jobs = disk_cache.build_dir(), torch_api.portable_settings(), []
        for capability in capabilities:
            own = [winner for winner in tuned if winner.arch == f"sm_{capability}"]
            count = counts.get(capability)
            options = Options(capability, count, int(max_cubins), own, tune, threads)
            jobs.append(Job(options, build_dir, settings, load_overloads))
        native()  # Build the shim once here, so that the workers need not.
        finished = worker_pool.run_workers(self._name, jobs, keep)
        targets = dict(zip(capabilities, finished, strict=True))

        cases = [case for overload in self._overloads for case in overload.cases()]
        for capability, built in targets.items():
            if [each.signature for each in built.overloads] != list(map(str, cases)):
                raise ValueError(
                    f"Library.build(): the exports must be the same for every architecture, got "
                    f"others for sm_{capability}; build a library for each"
                )
            for warning in built.warnings:
                warnings.warn(warning, stacklevel=2)
        text = "".join(f"{each.text}\n" for built in targets.values() for each in built.overloads)
        manifest, parts = assembly.assemble(self._name, cases, targets)
        return output.write_library(root / self._name, manifest, parts, text, engines, wheel)

    def __reduce__(self) -> Reduced:
        added = [(each.name, each.__wrapped__, each.args, each.kwargs) for each in self._overloads]
        return Library, (self._name,), {"added": added}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, wrapper, args, kwargs in state.pop("added", ()):
            self.add(name, wrapper, *args, **kwargs)
        vars(self).update(state)  # The first release stored the attributes themselves.

    def _pickled_loader(self) -> bytes:
        """Returns a pickled function, which a worker calls to get the overloads."""
        if self._file is not None:
            return pickle.dumps(functools.partial(_overloads_of, self._file))
        _warn_if_script_asks_the_gpu()
        try:
            return transport.dumps(functools.partial(list, self._overloads))
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"Library.build(): a wrapper of {self._name!r} uses an object that cannot be sent "
                f"to the process that traces it ({error}); move the wrapper to a module that can "
                "be imported, or build the file with `cubin-launcher build`"
            ) from error


def library_in(file: str) -> Library:
    """Runs FILE.py[:object] and returns its library, whose workers will each run the file again."""
    library = definition_file.find(file, Library)
    library._file = file
    return library


def _overloads_of(file: str) -> list[Overload]:
    return library_in(file)._overloads


def parse_archs(arch: str | Sequence[str] | None) -> list[int]:
    if arch is None:
        return [devices.capability_of(None, "Library.build")]
    names = list(arch) if isinstance(arch, (list, tuple, set)) else [arch]
    if not names:
        raise ValueError("Library.build(): 'arch' must name a GPU, such as 'sm_90', got none")
    return sorted({parse_arch(name, "Library.build") for name in names})


def _read_multiprocessors(counts: Mapping[str, int], capabilities: list[int]) -> dict[int, int]:
    items = counts.items() if isinstance(counts, Mapping) else [("sm_00", counts)]
    read = {parse_arch(name, "Library.build"): count for name, count in items}
    if not all(n in capabilities and count in range(1, 4096) for n, count in read.items()):
        raise ValueError(
            "Library.build(): 'multiprocessors' must map architectures of the build to counts, as "
            f"in {{'sm_90': 114}}, got {counts!r}"
        )
    return {capability: int(count) for capability, count in read.items()}


def _warn_if_script_asks_the_gpu() -> None:
    frame: FrameType | None = sys._getframe()
    top_level = ("__main__", "<module>")
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != top_level:
        frame = frame.f_back
    if frame and (queries := sorted(_DEVICE_QUERIES.intersection(frame.f_code.co_names))):
        warnings.warn(
            f"the building script calls {queries[0]} at its top level, and a wrapper that uses the "
            "answer keeps this machine's for every architecture; ask inside the wrapper, or build "
            "the file with `cubin-launcher build`",
            stacklevel=4,
        )
