"""cl.cuda_kernel and cl.load_kernel."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from .. import locks
from ..kernels.cubin import Cubin
from ..kernels.prebuilt import Prebuilt
from ..limits import read_file
from ..lowering.checks import read_dimensions
from ..lowering.cuda_call import CudaCall, CudaDefinition
from ..pickling import Reduced, public
from ..shim.devices import capability_of
from ..tracing.hooks.kernel_hooks import record_cuda_call
from .direct_launch import Launchable, make_entry

if TYPE_CHECKING:
    from ..kernels.nvrtc_compiler import Source

_T = TypeVar("_T")
# This matches names such as "ns::scale<unsigned int, -4>", but no statement, string or comment.
_KERNEL_NAME = re.compile(r"(::)?[^\W\d][\w$]*(::[\w$]+)*(<[\w\s:<>,*&+\-()]*>)?")
_MAX_CLUSTER_SIZE = 16


class CudaKernel(Launchable):
    """`kernel[grid, block](*args)` or `kernel[grid, block, shared_bytes](*args)` launches it.

    It is compiled on its first launch. Every argument is checked against the parameter's type; a
    bad one raises TypeError or ValueError, and nothing is launched.
    """

    def __init__(
        self,
        name: str,
        code: Source | Prebuilt,
        constructor: functools.partial[CudaKernel],
        strided: Sequence[str | int],
        cluster: int | Sequence[int] | None,
        cooperative: bool,
    ) -> None:
        """`constructor` is the call of cuda_kernel or load_kernel that makes `code` again."""
        function = constructor.func.__name__
        sizes = None if cluster is None else read_dimensions(function, "cluster", cluster)
        if sizes and not (min(sizes) > 0 and math.prod(sizes) <= _MAX_CLUSTER_SIZE):
            raise ValueError(
                f"{function}(): a cluster must have 1 to {_MAX_CLUSTER_SIZE} blocks, got {cluster}"
            )
        positions = tuple(_as_list(function, "strided", strided, str, int))
        self._definition = CudaDefinition(name, self._cubin, positions, sizes, bool(cooperative))
        self._code, self._constructor = code, constructor
        self._cubins: dict[int, Cubin] = {}
        self._compiling = locks.new_lock()

    def compile(self, arch: str | None = None) -> Cubin:
        """Returns the CUBIN for `arch`, such as "sm_90", with no GPU. None is the current GPU."""
        return self._cubin(capability_of(arch, self._definition.name))

    def _cubin(self, capability: int) -> Cubin:
        with locks.delaying_forks(), self._compiling:
            if capability not in self._cubins:
                self._cubins[capability] = self._code.compile(capability)
            return self._cubins[capability]

    def __reduce__(self) -> Reduced:
        """The pickle holds a file's text. Its path is kept as the state, only to find includes."""
        fields = vars(self._definition)
        options = {key: fields[key] for key in ("strided", "cluster", "cooperative")}
        path = getattr(self._code, "path", None)
        return functools.partial(self._constructor, **options), (), path and str(path)

    def __setstate__(self, path: str) -> None:
        assert not isinstance(self._code, Prebuilt)
        self._code = replace(self._code, path=Path(path))

    def __repr__(self) -> str:
        return f"<CUDA kernel {self._definition.name}>"

    @locks.cached_property
    def _targets(self) -> tuple[Callable[..., None], Callable[..., None]]:
        definition, name = self._definition, self._definition.name

        def make_call(config: object, args: Sequence[object], named: dict[str, object]) -> CudaCall:
            if named:
                raise TypeError(f"{name}(): takes its arguments by position, got {list(named)}")
            return CudaCall(definition, config, args)

        def on_trace(config: object, /, *args: object, **kwargs: object) -> None:
            record_cuda_call(make_call(config, args, kwargs))

        entry = make_entry(name, self._code.parameter_names, make_call, on_trace)
        return entry, entry


@public
def cuda_kernel(
    source: str | os.PathLike[str],
    name: str,
    *,
    options: Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
    include_dirs: Sequence[str | os.PathLike[str]] = (),
    strided: Sequence[str | int] = (),
    cluster: int | Sequence[int] | None = None,
    cooperative: bool = False,
) -> CudaKernel:
    """Returns the kernel `name`, such as "scale<float, 4>", of CUDA C++ text or a file's Path.

    `options` are NVRTC's, and `headers` maps include names to their text. Pointers take contiguous
    tensors, except those that `strided` lists by name or position.
    """
    from ..kernels import nvrtc_compiler

    _check_name("cuda_kernel", name)
    text, path = _read_source(source)
    flags = _as_list("cuda_kernel", "options", options, str)
    if arch := [flag for flag in flags if flag.startswith(("-arch", "--gpu-architecture"))]:
        raise ValueError(
            f"cuda_kernel(): 'options' must not name an architecture, got {arch[0]!r}; it is the "
            "GPU's, or the one given to .compile()"
        )
    folders = _as_list("cuda_kernel", "include_dirs", include_dirs, str, os.PathLike)
    flags += [f"-I{os.fspath(folder)}" for folder in folders]
    texts = _as_list("cuda_kernel", "headers", (headers or {}).values(), str)
    named_texts = tuple(sorted(zip(headers or {}, map(_normalize_text, texts), strict=True)))
    options = nvrtc_compiler.normalize_options(flags)
    code = nvrtc_compiler.Source(text, path, name, options, named_texts)
    again = functools.partial(cuda_kernel, text, name, options=options, headers=dict(named_texts))
    return CudaKernel(name, code, again, strided, cluster, cooperative)


@public
def load_kernel(
    image: str | os.PathLike[str] | bytes,
    name: str,
    *,
    signature: str,
    strided: Sequence[str | int] = (),
    cluster: int | Sequence[int] | None = None,
    cooperative: bool = False,
) -> CudaKernel:
    """Returns the kernel `name` of a CUBIN or PTX, given as a path or as bytes.

    `signature` is its C++ parameter list, such as "const float* x, float* y, int n". A ValueError
    says where that differs from the CUBIN's parameter table.
    """
    _check_name("load_kernel", name)
    if not isinstance(image, (str, os.PathLike, bytes, bytearray, memoryview)):
        raise TypeError(
            f"load_kernel(): 'image' must be a path or bytes, got {type(image).__name__}"
        )
    if isinstance(image, str) and "\n" in image:
        raise ValueError("load_kernel(): 'image' must be a path or bytes, got text; .encode() it")
    if not isinstance(signature, str):
        raise TypeError(
            f"load_kernel(): 'signature' must be text, such as 'float*, int', got {signature!r}"
        )
    data = read_file(Path(image)) if isinstance(image, (str, os.PathLike)) else bytes(image)
    again = functools.partial(load_kernel, data, name, signature=signature)
    return CudaKernel(name, Prebuilt(data, name, signature), again, strided, cluster, cooperative)


def _check_name(function: str, name: object) -> None:
    if not isinstance(name, str) or "\n" in name or not _KERNEL_NAME.fullmatch(name):
        raise (ValueError if isinstance(name, str) else TypeError)(
            f"{function}(): 'name' must be a kernel's C++ name, such as 'saxpy' or "
            f"'scale<float, 4>', got {name!r}"
        )


def _as_list(function: str, name: str, items: Iterable[_T], *kinds: type) -> list[_T]:
    is_list = isinstance(items, Iterable) and not isinstance(items, (str, bytes))
    listed = list(items) if is_list else []
    if not is_list or not all(isinstance(item, kinds) for item in listed):
        raise TypeError(f"{function}(): '{name}' must be a list of strings, got {items!r}")
    return listed


def _normalize_text(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _read_source(source: object) -> tuple[str, Path | None]:
    if isinstance(source, os.PathLike):
        path = Path(source).absolute()
        try:
            return _normalize_text(read_file(path).decode()), path
        except UnicodeDecodeError as error:
            raise ValueError(
                f"cuda_kernel(): {path} must be UTF-8, got another encoding ({error}); save it as "
                "UTF-8"
            ) from None
    if not isinstance(source, str):
        raise TypeError(
            f"cuda_kernel(): 'source' must be text or a Path, got {type(source).__name__}"
        )
    if re.fullmatch(r"[^\n;{#]*\.cuh?", source):
        raise ValueError(
            f"cuda_kernel(): a str is source text, got {source!r}; pass Path({source!r})"
        )
    return _normalize_text(source), None
