"""Choosing among an autotuner's configs, with nothing written to the autotuner itself."""

import copy
import functools
import logging
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import torch
from triton import Config

from .. import disk_cache
from ..compat import triton_api
from ..compat.triton_api import Autotuner
from ..errors import CompileError, UnfitKernel
from ..lowering.triton_containers import kernel_arguments
from ..shim import frozen
from ..shim.devices import Device
from .reach import Untunable
from .trial_memory import Region, repeatable

_T = TypeVar("_T")
_Option = TypeVar("_Option")
# A function that makes a trial's launches, and the arguments that the tuner's hooks should see.
_Trial = tuple[Callable[[], object], Mapping[str, object]]
_thread = threading.local()
_log = logging.getLogger("cubin_launcher")

# Each autotuner's winners by GPU model and autotune key, shared by all functions that launch it.
_winners = weakref.WeakKeyDictionary[Autotuner, dict[tuple[str, tuple[object, ...]], Config]]()


def tuning_key(tuner: Autotuner, named: Mapping[str, object]) -> tuple[object, ...]:
    """Returns Triton's autotune key: the `key` arguments, then every dtype among the arguments."""
    arguments = {name: value for name, value in named.items() if name in tuner.arg_names}
    values = [arguments[name] for name in tuner.keys if name in arguments]
    return (*values, *(str(value.dtype) for value in arguments.values() if hasattr(value, "dtype")))


def known_winner(tuner: Autotuner, device: Device, key: tuple[object, ...]) -> Config | None:
    """Returns the config that has already won for this key, or None."""
    if key in tuner.cache:  # Triton's own choice comes first, so that eager gives the same bits.
        return tuner.cache[key]
    own = _winners.setdefault(tuner, {})
    if (device.name, key) not in own and tuner.cache_results:
        stored = _item(tuner, device, key).read()
        if stored is not None:
            own[device.name, key] = tuner.configs[stored.metadata["config"]]
    return own.get((device.name, key))


def winners(tuner: Autotuner, device: Device) -> dict[tuple[object, ...], Config]:
    """Returns, by key, each config that has won in this process."""
    own = {**_winners.get(tuner, {})}
    return {key: config for (name, key), config in own.items() if name == device.name} | tuner.cache


def remember(tuner: Autotuner, device: Device, key: tuple[object, ...], config: Config) -> None:
    _log.info("tuned %s for key %s: %s", tuner.base_fn.__name__, key, config)
    _winners.setdefault(tuner, {})[device.name, key] = config
    if tuner.cache_results and config in tuner.configs:
        metadata = {"config": tuner.configs.index(config), "key": repr(key), "text": str(config)}
        _item(tuner, device, key).write(disk_cache.Stored(metadata, {}))


def _item(tuner: Autotuner, device: Device, key: tuple[object, ...]) -> disk_cache.Item:
    fields = [triton_api.source_key(tuner), list(map(str, tuner.configs)), device.name, repr(key)]
    return disk_cache.Item("tuning", tuner.base_fn.__name__, fields)


def choose(
    tuner: Autotuner,
    device: Device,
    key: tuple[object, ...],
    configs: Sequence[Config],
    *,
    use: Callable[[Config], _T],
    use_if_fit: Callable[[Config], _T],
    tune: Callable[[], Config] | None,
) -> tuple[Config | None, _T]:
    """Uses a known winner, or else the fastest config, or else the first config that fits.

    `tune` is None where nothing can be run. Returns the config, and what using it gave. The config
    is None if the choice is only for now, because a later call may still be able to tune.
    """
    winner, obstacle = known_winner(tuner, device, key), None
    if winner is not None and winner in configs:
        return winner, use(winner)
    frozen.refuse(f"{tuner.base_fn.__name__} to be tuned for the key {key}")
    if tune is not None:
        try:
            winner = tune()
        except (Untunable, torch.OutOfMemoryError) as error:
            obstacle = error.with_traceback(None)  # Its frames hold the trials' memory.
        else:
            remember(tuner, device, key, winner)
            return winner, use(winner)
    config, result = first_that_fits(configs, use_if_fit)
    _warn_untuned(tuner, config, obstacle)
    return None if tune is None else config, result


def first_that_fits(options: Iterable[_Option], use: Callable[[_Option], _T]) -> tuple[_Option, _T]:
    """Returns the first option that fits the GPU with its `use`, or raises the first error."""
    errors = []
    for option in options:
        outcome = attempt(functools.partial(use, option))
        if not isinstance(outcome, Exception):
            return option, outcome
        errors.append(outcome)
    raise errors[0]


def expect_later_tuning() -> None:
    """Stops this thread's warnings. Its plans only tell shapes, and real calls will still tune."""
    _thread.is_quiet = True


def _warn_untuned(tuner: Autotuner, config: Config, obstacle: Exception | None) -> None:
    """Warns that a config was taken untuned. With no `obstacle`, nothing could be run here."""
    if getattr(_thread, "is_quiet", False):
        return
    why, remedy = "with no GPU, inside a compiler or during a graph capture", "on real tensors"
    if obstacle is not None:
        is_memory = isinstance(obstacle, torch.OutOfMemoryError)
        cause = "there is no room to copy the memory that it writes" if is_memory else obstacle
        why, remedy = f"without risk to your tensors, because {cause}", "through Triton"
    warnings.warn(
        f"{tuner.base_fn.__name__} cannot be tuned {why}, so it takes the first config that fits "
        f"({config}); call it once {remedy} first",
        stacklevel=2,
    )


def attempt(action: Callable[[], _T]) -> _T | Exception:
    """Returns the action's result, or its error if that says a config does not fit this GPU."""
    try:
        return action()
    except CompileError as error:
        if not (isinstance(error, UnfitKernel) or triton_api.means_unfit_config(error.__cause__)):
            raise
        return error
    except ValueError as error:
        return error


def has_hooks(tuner: Autotuner) -> bool:
    """Whether the user gave the tuner a pre_hook or a post_hook, which may write any argument."""
    return bool(tuner.user_defined_pre_hook or tuner.user_defined_post_hook)


def declared_writes(tuner: Autotuner, named: Mapping[str, object]) -> list[object]:
    """Returns the leaves of the arguments that `restore_value` and `reset_to_zero` name."""
    names = (*tuner.reset_to_zero, *tuner.restore_value)
    return kernel_arguments.leaves([named.get(name) for name in names])


def fastest(tuner: Autotuner, trials: Sequence[_Trial], regions: Sequence[Region]) -> int:
    """Times the trials and returns the index of the fastest. What a trial writes to `regions` is
    undone, which does all that `restore_value` asks for."""
    benchmark = copy.copy(tuner).do_bench  # Reading do_bench would cache it in the user's tuner.

    def time(launch: Callable[[], object], named: Mapping[str, object]) -> float:
        def between_hooks() -> None:
            if tuner.user_defined_pre_hook:
                tuner.pre_hook(named)
            launch()
            if tuner.user_defined_post_hook:
                tuner.post_hook(named, exception=None)

        timing = benchmark(repeatable(between_hooks, regions), quantiles=(0.5, 0.2, 0.8))
        return float(timing[0] if isinstance(timing, Sequence) else timing)

    outcomes = [attempt(functools.partial(time, *trial)) for trial in trials]
    times = [math.inf if isinstance(outcome, Exception) else outcome for outcome in outcomes]
    best = times.index(min(times))
    if isinstance(error := outcomes[best], Exception):
        raise error
    return best
