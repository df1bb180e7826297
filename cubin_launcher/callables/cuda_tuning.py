"""A CUDA kernel with configs. Each is a set of macros, and Triton's Autotuner holds the list, so
that the policy, the winners and the tuning records are those of Triton's kernels."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from triton import Config

from .. import disk_cache, locks
from ..compat.triton_api import Autotuner
from ..kernels.cubin import Cubin
from ..kernels.cuda_source import Source
from ..lowering.cuda_call import CudaCall, CudaDefinition, check_positional
from ..tracing.hooks.kernel_hooks import as_launched, record_candidates, record_cuda_call
from ..tracing.trace import current_trace
from .function import Function
from .options import Options

Macros = Mapping[str, int | float | str]
_BRACKETS = "[]"  # The keyword for what was between them. No macro can have this name.


class _MacroConfig(Config):
    def all_kwargs(self) -> dict[str, Any]:
        return dict(self.kwargs)

    def __str__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.kwargs.items())


def read_configs(configs: object) -> list[Macros]:
    def is_macro(name: object, value: object) -> bool:
        is_line = isinstance(value, str) and value.isprintable()
        return (
            isinstance(name, str)
            and name.isidentifier()
            and (is_line or isinstance(value, (int, float)))
        )

    listed: list[Any] = [*configs] if isinstance(configs, (list, tuple)) else [None]
    if not all(
        isinstance(c, Mapping) and all(is_macro(*item) for item in c.items()) for c in listed
    ):
        raise TypeError(
            "cuda_kernel(): 'configs' must be a list of dicts from a macro's name to a number or "
            f"a line of text, such as [{{'BLOCK': 128}}, {{'BLOCK': 256}}], got {configs!r}"
        )
    return [{**config} for config in listed]


def as_options(config: Macros) -> tuple[str, ...]:
    spelled = (
        str(value).lower() if isinstance(value, bool) else value for value in config.values()
    )
    return tuple(map("-D{}={}".format, config, spelled))


class Candidates:
    """What the autotuner takes for a kernel. A launch is always recorded by a trace."""

    def __init__(
        self,
        source: Source,
        definitions: Sequence[CudaDefinition],
        configs: Sequence[Macros],
        key: Sequence[str],
    ) -> None:
        self._name, self.configs, self.key = source.label, configs, key
        self._definitions = {
            str(_MacroConfig(dict(c))): d for c, d in zip(configs, definitions, strict=True)
        }
        names = source.parameter_names(source.label)
        self._names = [name or f"argument {position}" for position, name in enumerate(names)]
        if unknown := [name for name in key if name not in names]:
            raise ValueError(
                f"cuda_kernel(): 'key' must list parameters of {self._name}, got {unknown}; choose "
                f"from {[*filter(None, names)]}"
            )
        self.source_key = disk_cache.digest(
            repr((source.texts, source.options, self._name)).encode()
        )
        # The autotuner wants a Python function. A tuning record lists the kernel under its name.
        self.fn = types.FunctionType(as_options.__code__, {"__name__": "__cuda__"}, self._name)
        self._tuner = Autotuner(
            self, self._names, [_MacroConfig(dict(c)) for c in configs], [*key], None, None
        )

    def compile(self, capability: int) -> Cubin:
        return next(iter(self._definitions.values())).compile(capability)

    @locks.cached_property
    def launch(self) -> Callable[..., None]:
        """Takes what is between the brackets, and then the kernel's arguments."""

        def record(config: object, /, *args: object, **named: object) -> None:
            check_positional(self._name, named)
            given, outside = dict(zip(self._names, args, strict=False)), current_trace().outside

            def grid(config: object, macros: Macros) -> object:
                return outside.call(config, {**given, **macros}) if callable(config) else config

            # The tracer looks into a partial for the user's objects, but not into our closures.
            brackets: dict[str, object] = {_BRACKETS: functools.partial(grid, config)}
            record_candidates(self._tuner, tuple(map(as_launched, args)), brackets)

        record.__name__ = self._name
        return Function(record, Options(graphs=False, strict=True))

    def run(self, /, *args: object, **macros: Any) -> None:
        grid = macros.pop(_BRACKETS)
        definition = self._definitions[str(_MacroConfig(macros))]
        record_cuda_call(CudaCall(definition, grid(macros), args))
