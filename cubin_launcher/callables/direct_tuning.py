"""Triton's decorators around a direct launch: they run as usual, but tuning leaves no trace."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from triton import Config

from .. import dtypes
from ..compat import torch_api, triton_api
from ..lowering.binding import Binding
from ..lowering.sites import like_triton
from ..lowering.triton_call import TritonCall
from ..lowering.triton_containers import kernel_arguments
from ..shim import devices
from ..shim.arguments import READ_ONLY, TensorInfo, as_examples, label_arguments, read_arguments
from ..shim.devices import Device
from ..shim.loader import native
from ..shim.request import Request, check_usable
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
        if winner := policy.known_winner(tuner, device, key):
            configs = [winner]
        else:
            named = dict(zip(self.arg_names, args, strict=False))
            configs = triton_api.pruned_configs(tuner, named, kwargs)
            if len(configs) == 1:
                return self._launch(configs[0], args, kwargs)

        def tune() -> Config:
            with torch_api.working_on(*place):
                return self._tune(configs, device, (args, kwargs))

        launch = functools.partial(self._launch, args=args, kwargs=kwargs)
        can_run = torch_api.has_cuda() and not native().is_capturing(*place)
        config, _ = policy.choose(
            tuner,
            device,
            key,
            configs,
            use=launch,
            use_if_fit=launch,
            tune=tune if can_run else None,
        )
        if config is not None:
            self.chosen[key] = config
        return None

    def _tune(self, configs: list[Any], device: Device, arguments: Arguments) -> Any:
        with self._reach(configs, device, arguments).trial_memory() as memory:
            args, kwargs = kernel_arguments.map_call(self._stand_ins(memory), *arguments)
            trials = [
                (functools.partial(self._launch, c, args, kwargs), self._named(c, args, kwargs))
                for c in configs
            ]
            return configs[policy.fastest(self.original, trials, memory.regions)]

    def _reach(self, configs: list[Any], device: Device, arguments: Arguments) -> Reach:
        """Compiles each config, to learn what it does with the arguments."""
        tuner, reach = self.original, Reach(device.ordinal)
        args, kwargs = arguments
        tensors = self._tensors_among(kernel_arguments.leaves([args, [*kwargs.values()]]))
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

        replaced = kernel_arguments.map_call(replace, *arguments)
        config.pre_hook(self._named(config, *replaced))
        return kernel_arguments.map_call(lambda leaf: originals.get(id(leaf), leaf), *replaced)

    def _tensors_among(self, leaves: list[Any]) -> list[TensorInfo]:
        """Those that can be written."""
        protocols = ("__dlpack__", "__cuda_array_interface__")
        arrays = [leaf for leaf in leaves if any(hasattr(leaf, name) for name in protocols)]
        arguments = read_arguments(self.entry.describe(*arrays))
        return [t.tensor for t in arguments if t.kind == "tensor" and not t.tag & READ_ONLY]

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


class _DryRun:
    """Takes the place of the JITFunction. Instead of launching, it tells `reach` of the launch."""

    def __init__(self, tuner: Any, entry: Any, device: Device, reach: Reach) -> None:
        self._function = triton_api.innermost(tuner)
        self.entry, self._device, self._reach = entry, device, reach

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        function, name = self._function, self._function.__name__
        arguments = read_arguments(self.entry.describe(*args, **kwargs))
        labels = label_arguments(arguments, function.arg_names, has_config=False)
        check_usable(name, as_examples(arguments), labels)
        request = Request(name, arguments, labels, self._device, stream=0, facts=())
        values = Values(request.read)
        with Scope(values).entered() as scope:
            binding = Binding(request, scope)
            call = TritonCall(function, (1,), tuple(binding.args), binding.kwargs)
            launch = call.lower(self._device, like_triton)
        self._reach.add_launches([launch], request, values)
