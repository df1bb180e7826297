"""Triton's decorators around a direct launch: they run as usual, but tune on copies."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch

from ..kernels import triton_api
from ..launches import tuning
from ..launches.containers import map_leaves
from ..launches.rehearsal import Region
from ..runtime import devices, foreign, torch_api
from ..runtime.shim import native


def with_own_tuning(kernel: Any, launch: Any) -> Any:
    """A copy of the kernel's decorators, with `launch` at their centre."""
    if isinstance(kernel, triton_api.JITFunction):
        return launch
    private = copy.copy(kernel)
    private.fn = with_own_tuning(kernel.fn, launch)
    if isinstance(kernel, triton_api.Autotuner):
        # Between a subclass and Autotuner, so that the subclass's own run() is kept.
        bases = (_Tuner,) if type(kernel) is triton_api.Autotuner else (type(kernel), _Tuner)
        private.__class__ = type(type(kernel).__name__, bases, {})
        private.original, private.entry, private.chosen = kernel, launch.entry, {}
    return private


class _Tuner(triton_api.Autotuner):
    original: Any
    entry: Any
    chosen: dict[tuple[Any, ...], Any]

    def run(self, *args: Any, **kwargs: Any) -> None:
        configs = self.original.configs
        if len(configs) == 1:
            return self._launch(configs[0], args, kwargs)
        key = tuning.tuning_key(self, dict(zip(self.arg_names, args, strict=False)) | kwargs)
        if key in self.chosen:
            return self._launch(self.chosen[key], args, kwargs)
        return self._choose_and_launch(key, args, kwargs)

    def _launch(self, config: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if config.pre_hook is not None:
            config.pre_hook(self._named(config, args, kwargs))
        self.fn.run(*args, **kwargs, **config.all_kwargs())

    def _named(self, config: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.arg_names, args, strict=False)) | kwargs | config.all_kwargs()

    def _choose_and_launch(self, key: tuple[Any, ...], args: Any, kwargs: dict[str, Any]) -> None:
        tuner = self.original
        place = self.entry.place(*args, **{k: v for k, v in kwargs.items() if k != "grid"})
        if place is None:  # The launch will say what is wrong with the tensors.
            return self._launch(tuner.configs[0], args, kwargs)
        device = devices.real_device(place[0])
        winner = tuning.known_winner(tuner, device, key)
        if winner is None:
            named = dict(zip(self.arg_names, args, strict=False))
            configs = triton_api.pruned_configs(tuner, named, kwargs)
            if len(configs) == 1:
                return self._launch(configs[0], args, kwargs)
            if native().is_capturing(*place) or not torch_api.has_cuda():
                return self._launch_first_that_fits(configs, args, kwargs)
            winner = self._tune(configs, place, args, kwargs)
            tuning.remember(tuner, device, key, winner)
        self.chosen[key] = winner
        return self._launch(winner, args, kwargs)

    def _launch_first_that_fits(self, configs: list[Any], args: Any, kwargs: Any) -> None:
        for config in configs:
            error = tuning.attempt(functools.partial(self._launch, config, args, kwargs))
            if error is None:
                return tuning.warn_untuned(self.original, config)
        assert error is not None
        raise error

    def _tune(self, configs: list[Any], place: tuple[int, int], args: Any, kwargs: Any) -> Any:
        with torch_api.working_on(*place):
            copy_of = functools.partial(_copy_of, *place, {})
            args = map_leaves(copy_of, args)
            kwargs = {name: map_leaves(copy_of, value) for name, value in kwargs.items()}
            trials = [
                (functools.partial(self._launch, c, args, kwargs), self._named(c, args, kwargs))
                for c in configs
            ]
            return configs[tuning.fastest(self.original, trials)]


def _copy_of(ordinal: int, stream: int, made: dict[int, Any], value: Any) -> Any:
    """A torch tensor with the same values, strides and alignment, whoever owns the original."""
    if not hasattr(value, "__dlpack__"):
        return value
    if id(value) not in made:
        if isinstance(value, torch.Tensor):
            tensor, dtype, strides = value, value.dtype, value.stride()
        else:
            tensor = foreign.import_tensor(value, stream)
            dtype, strides = getattr(torch, str(tensor.dtype)), tuple(tensor.strides)
        shape = tuple(tensor.shape)
        region = Region.around(tensor.data_ptr(), shape, strides, dtype.itemsize, ordinal)
        made[id(value)] = torch_api.view_of(region.copy().from_start(), shape, strides, dtype, 0)
    return made[id(value)]
