"""Triton's decorators around a direct launch: they run as usual, but tuning leaves no trace."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from .. import dtypes
from ..compat import torch_api, triton_api
from ..lowering.binding import Binding
from ..lowering.kernel_arguments import leaves_in, map_leaves
from ..lowering.sites import like_triton
from ..lowering.triton_call import TritonCall
from ..shim import devices
from ..shim.devices import Device
from ..shim.loader import native
from ..shim.request import (
    READ_ONLY,
    Request,
    TensorInfo,
    as_examples,
    check_usable,
    label_tokens,
    read_tokens,
)
from ..symbolic.expr import Values
from ..symbolic.scope import Scope
from ..tuning import policy
from ..tuning.reach import Reach, span_of
from ..tuning.trial_memory import TrialMemory

Arguments = tuple[Any, dict[str, Any]]  # By position, and by name.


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
        key = policy.tuning_key(self, dict(zip(self.arg_names, args, strict=False)) | kwargs)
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
        winner = policy.known_winner(tuner, device, key)
        if winner is None:
            named = dict(zip(self.arg_names, args, strict=False))
            configs = triton_api.pruned_configs(tuner, named, kwargs)
            if len(configs) == 1:
                return self._launch(configs[0], args, kwargs)
            if native().is_capturing(*place) or not torch_api.has_cuda():
                self._launch_first_that_fits(configs, args, kwargs)
                return None
            try:
                with torch_api.working_on(*place):
                    winner = self._tune(configs, device, (args, kwargs))
            except policy.OBSTACLES as obstacle:
                self.chosen[key] = self._launch_first_that_fits(configs, args, kwargs, obstacle)
                return None
            policy.remember(tuner, device, key, winner)
        self.chosen[key] = winner
        return self._launch(winner, args, kwargs)

    def _launch_first_that_fits(
        self, configs: list[Any], args: Any, kwargs: Any, obstacle: Exception | None = None
    ) -> Any:
        """Returns that config."""
        for config in configs:
            error = policy.attempt(functools.partial(self._launch, config, args, kwargs))
            if error is None:
                policy.warn_untuned(self.original, config, obstacle)
                return config
        assert error is not None
        raise error

    def _tune(self, configs: list[Any], device: Device, arguments: Arguments) -> Any:
        with self._reach(configs, device, arguments).trial_memory() as memory:
            args, kwargs = _mapped(self._stand_ins(memory), arguments)
            trials = [
                (functools.partial(self._launch, c, args, kwargs), self._named(c, args, kwargs))
                for c in configs
            ]
            return configs[policy.fastest(self.original, trials, memory.regions)]

    def _reach(self, configs: list[Any], device: Device, arguments: Arguments) -> Reach:
        """Compiles each config, to learn what it does with the arguments."""
        tuner, reach = self.original, Reach(device.ordinal)
        args, kwargs = arguments
        tensors = self._tensors_among(leaves_in([args, [*kwargs.values()]]))
        has_pre_hook = any(config.pre_hook is not None for config in configs)
        hooked = Reach(device.ordinal)
        for tensor in tensors if has_pre_hook else ():
            hooked.add_tensor(tensor, written=True)

        dry_run = with_own_tuning(tuner.fn, _DryRun(tuner, self.entry, device, reach))
        with hooked.trial_memory() as memory:
            for config in configs:
                args, kwargs = self._after_pre_hook(config, memory, arguments)
                run = functools.partial(dry_run.run, *args, **kwargs, **config.all_kwargs())
                policy.attempt(run)
        declared = policy.declared_writes(tuner, self._named(configs[0], *arguments))
        for tensor in self._tensors_among(declared):
            reach.add_declared_write(tensor)
        for tensor in tensors if has_pre_hook or policy.has_hooks(tuner) else ():
            reach.add_tensor(tensor, written=True)
        return reach

    def _after_pre_hook(self, config: Any, memory: TrialMemory, arguments: Arguments) -> Arguments:
        """The caller's own tensors, in descriptors that the hook has changed as it does."""
        if config.pre_hook is None:
            return arguments
        stand_in, originals = self._stand_ins(memory), {}

        def replace(leaf: Any) -> Any:
            originals[id(made := stand_in(leaf))] = leaf
            return made

        replaced = _mapped(replace, arguments)
        config.pre_hook(self._named(config, *replaced))
        return _mapped(lambda leaf: originals.get(id(leaf), leaf), replaced)

    def _tensors_among(self, leaves: list[Any]) -> list[TensorInfo]:
        """Those that can be written."""
        protocols = ("__dlpack__", "__cuda_array_interface__")
        arrays = [leaf for leaf in leaves if any(hasattr(leaf, name) for name in protocols)]
        tokens = read_tokens(self.entry.describe(*arrays))
        return [t.payload for t in tokens if t.kind == "tensor" and not t.tag & READ_ONLY]

    def _stand_ins(self, memory: TrialMemory) -> Callable[[Any], Any]:
        """For each array that `memory` holds, a torch tensor with the same layout over it."""
        made: dict[int, Any] = {}

        def stand_in(leaf: Any) -> Any:
            for tensor in self._tensors_among([leaf]) if id(leaf) not in made else ():
                if memory.covers(tensor.address) and (span := span_of(tensor)):
                    data = memory.bytes_from(tensor.address, span.stop)
                    dtype = torch_api.DTYPES[dtypes.BY_PACKED[tensor.dtype]]
                    # Torch has no negative strides, and a launch takes only the address anyway.
                    is_forward = span.start == tensor.address
                    layout = (tensor.shape, tensor.strides) if is_forward else ((1,), (1,))
                    made[id(leaf)] = torch_api.view_of(data, *layout, dtype, 0)
            return made.get(id(leaf), leaf)

        return stand_in


def _mapped(function: Callable[[Any], Any], arguments: Arguments) -> Arguments:
    args, kwargs = arguments
    return map_leaves(function, args), {k: map_leaves(function, v) for k, v in kwargs.items()}


class _DryRun:
    """Takes the place of the JITFunction. Instead of launching, it tells `reach` of the launch."""

    def __init__(self, tuner: Any, entry: Any, device: Device, reach: Reach) -> None:
        self._function = triton_api.innermost(tuner)
        self.entry, self._device, self._reach = entry, device, reach

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        function, name = self._function, self._function.__name__
        tokens = read_tokens(self.entry.describe(*args, **kwargs))
        labels = label_tokens(tokens, function.arg_names, has_config=False)
        check_usable(name, as_examples(tokens), labels)
        request = Request(name, tokens, labels, self._device, stream=0, facts=())
        values = Values(request.read)
        with Scope(values).entered() as scope:
            binding = Binding(request, scope)
            call = TritonCall(function, (1,), tuple(binding.args), binding.kwargs)
            launch = call.lower(self._device, like_triton)
        self._reach.add_launches([launch], request, values)
