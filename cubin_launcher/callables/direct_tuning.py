"""Runs Triton's decorators around a direct launch. Trials do not change the caller's tensors."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from triton import Config, KernelInterface

from .. import dtypes
from ..compat import torch_api, triton_api
from ..lowering.binding import Binding
from ..lowering.sites import nothing_is_loose
from ..lowering.triton_call import TritonCall
from ..lowering.triton_containers import kernel_arguments
from ..shim.arguments import READ_ONLY, TensorInfo, as_examples, label_arguments, read_arguments
from ..shim.devices import Device, real_device
from ..shim.loader import native
from ..shim.request import Request, check_usable
from ..symbolic.expr import Values
from ..symbolic.scope import Scope
from ..tuning import policy
from ..tuning.reach import Reach, addresses_of
from ..tuning.trial_memory import TrialMemory

if TYPE_CHECKING:
    from ..shim.extension import Entry

_Args = tuple[object, ...]
_Kwargs = dict[str, object]
_Arguments = tuple[_Args, _Kwargs]


def with_own_tuning(
    kernel: KernelInterface, entry: Entry, run: Callable[..., None]
) -> KernelInterface:
    """Copies the kernel's decorators, which then call `run` in place of JITFunction.run."""
    if isinstance(kernel, triton_api.JITFunction):
        return types.SimpleNamespace(run=run)
    private = copy.copy(kernel)
    private.fn = with_own_tuning(kernel.fn, entry, run)
    if isinstance(kernel, triton_api.Autotuner):
        # _Tuner goes between a subclass and Autotuner, so that the subclass's own run() is kept.
        bases = (_Tuner,) if type(kernel) is triton_api.Autotuner else (type(kernel), _Tuner)
        private.__class__ = type(type(kernel).__name__, bases, {})
        private.original, private.entry, private.chosen = kernel, entry, {}
    return private


class _Tuner(triton_api.Autotuner):
    original: triton_api.Autotuner
    entry: Entry
    chosen: dict[tuple[object, ...], Config]  # By autotune key.

    def run(self, *args: object, **kwargs: object) -> None:
        configs = self.original.configs
        if len(configs) == 1:
            return self._launch(configs[0], args, kwargs)
        key = policy.tuning_key(self, dict(zip(self.arg_names, args, strict=False)) | kwargs)
        if key in self.chosen:
            return self._launch(self.chosen[key], args, kwargs)
        return self._choose_and_launch(key, args, kwargs)

    def _launch(self, config: Config, args: _Args, kwargs: _Kwargs) -> None:
        if config.pre_hook is not None:
            config.pre_hook(self._named(config, args, kwargs))
        self.fn.run(*args, **kwargs, **config.all_kwargs())

    def _named(self, config: Config, args: _Args, kwargs: _Kwargs) -> _Kwargs:
        return dict(zip(self.arg_names, args, strict=False)) | kwargs | config.all_kwargs()

    def _choose_and_launch(self, key: tuple[object, ...], args: _Args, kwargs: _Kwargs) -> None:
        tuner = self.original
        place = self.entry.place(*args, **{k: v for k, v in kwargs.items() if k != "grid"})
        if place is None:  # The launch will say what is wrong with the tensors.
            return self._launch(tuner.configs[0], args, kwargs)
        device = real_device(place[0])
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
        timed = tune if can_run else None
        config, _ = policy.choose(
            tuner, device, key, configs, use=launch, use_if_fit=launch, tune=timed
        )
        if config is not None:
            self.chosen[key] = config
        return None

    def _tune(self, configs: list[Config], device: Device, arguments: _Arguments) -> Config:
        with self._reach(configs, device, arguments).trial_memory() as memory:
            args, kwargs = kernel_arguments.map_call(self._to_trial_tensor(memory), *arguments)
            trials = [
                (functools.partial(self._launch, c, args, kwargs), self._named(c, args, kwargs))
                for c in configs
            ]
            return configs[policy.fastest(self.original, trials, memory.regions)]

    def _reach(self, configs: list[Config], device: Device, arguments: _Arguments) -> Reach:
        """Compiles each config, to learn what it does with the arguments."""
        tuner, reach = self.original, Reach(device.ordinal)
        args, kwargs = arguments
        tensors = self._writable_tensors(kernel_arguments.leaves([args, [*kwargs.values()]]))
        has_pre_hook = any(config.pre_hook is not None for config in configs)
        hooked = Reach(device.ordinal)
        for tensor in tensors if has_pre_hook else ():
            hooked.add_tensor(tensor, written=True)

        dry = with_own_tuning(tuner.fn, self.entry, functools.partial(self._dry_run, reach, device))
        with hooked.trial_memory() as memory:
            for config in configs:
                args, kwargs = self._pre_hooked(config, memory, arguments)
                policy.attempt(functools.partial(dry.run, *args, **kwargs, **config.all_kwargs()))
        declared = policy.declared_writes(tuner, self._named(configs[0], *arguments))
        for tensor in self._writable_tensors(declared):
            reach.add_declared_write(tensor)
        for tensor in tensors if has_pre_hook or policy.has_hooks(tuner) else ():
            reach.add_tensor(tensor, written=True)
        return reach

    def _pre_hooked(self, config: Config, memory: TrialMemory, arguments: _Arguments) -> _Arguments:
        """Runs the pre_hook on trial tensors. Returns the descriptors as the hook has left them,
        with the caller's own tensors back in place."""
        if config.pre_hook is None:
            return arguments
        substitute, originals = self._to_trial_tensor(memory), {}

        def replace(leaf: object) -> object:
            originals[id(made := substitute(leaf))] = leaf
            return made

        replaced = kernel_arguments.map_call(replace, *arguments)
        config.pre_hook(self._named(config, *replaced))
        return kernel_arguments.map_call(lambda leaf: originals.get(id(leaf), leaf), *replaced)

    def _writable_tensors(self, leaves: list[object]) -> list[TensorInfo]:
        protocols = ("__dlpack__", "__cuda_array_interface__")
        arrays = [leaf for leaf in leaves if any(hasattr(leaf, name) for name in protocols)]
        arguments = read_arguments(self.entry.describe(*arrays))
        return [t.tensor for t in arguments if t.kind == "tensor" and not t.tag & READ_ONLY]

    def _to_trial_tensor(self, memory: TrialMemory) -> Callable[[object], object]:
        """Returns a function that swaps an array for a tensor of the same layout in `memory`."""
        made: dict[int, torch.Tensor] = {}

        def substitute(leaf: object) -> object:
            for tensor in self._writable_tensors([leaf]) if id(leaf) not in made else ():
                if memory.covers(tensor.address) and (span := addresses_of(tensor)):
                    data = memory.bytes_from(tensor.address, span.stop)
                    dtype = torch_api.DTYPES[dtypes.BY_PACKED[tensor.dtype]]
                    # Torch has no negative strides, and a launch takes only the address anyway.
                    is_forward = span.start == tensor.address
                    layout = (tensor.shape, tensor.strides) if is_forward else ((1,), (1,))
                    made[id(leaf)] = torch_api.view_of(data, *layout, dtype, 0)
            return made.get(id(leaf), leaf)

        return substitute

    def _dry_run(self, reach: Reach, device: Device, /, *args: object, **kwargs: object) -> None:
        """Takes the place of JITFunction.run, and tells `reach` of the launch instead."""
        del kwargs["grid"], kwargs["warmup"]
        function = triton_api.innermost(self.original)
        name = function.__name__
        arguments = read_arguments(self.entry.describe(*args, **kwargs))
        labels = label_arguments(arguments, function.arg_names, has_config=False)
        check_usable(name, as_examples(arguments), labels)
        request = Request(name, arguments, labels, device, stream=0, facts=())
        values = Values(request.read)
        with Scope(values).entered() as scope:
            binding = Binding(request, scope)
            call = TritonCall(function, (1,), tuple(binding.args), binding.kwargs)
            launch = call.lower(device, nothing_is_loose)
        reach.add_launches([launch], request, values)
