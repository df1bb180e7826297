"""Matching the winners in a tuning record to the autotuned sites of a plan."""

import itertools
from collections.abc import Sequence
from typing import Any

from triton import Config

from ...lowering.sites import Candidate, Site
from ...shim.devices import Device
from ..format.tuning_record import Tuned


def plain(value: object) -> Any:
    """Returns an autotune key or a config's value as JSON holds it. Numbers may stay symbolic."""
    if isinstance(value, (tuple, list)):
        return [plain(item) for item in value]
    if value is None or isinstance(value, (int, float, str)):
        return value
    return getattr(value, "__name__", None) or str(value)


def config_fields(config: Config) -> dict[str, object]:
    return {name: plain(value) for name, value in config.all_kwargs().items()}


def kernel_name(site: Site) -> str:
    """Returns module.kernel. A script's module is left out: its name depends on how it is run."""
    assert site.tuner is not None
    function = site.tuner.base_fn
    return f"{function.__module__}." * (function.__module__[:2] != "__") + str(function.__name__)


def as_tuned(site: Site, gpu: Device, key: Sequence[object], winner: Config) -> Tuned:
    arch = f"sm_{gpu.capability}"
    return Tuned(arch, kernel_name(site), plain(key), config_fields(winner), gpu.name)


def nearest(site: Site, autotune_key: Sequence[object], tuned: Sequence[Tuned]) -> Candidate | None:
    """Returns the candidate that won at the nearest key, comparing numbers from first to last.

    A symbolic number is only compared with a few bounds, so one choice serves a range of sizes.
    """
    candidates = [(config_fields(candidate.config), candidate) for candidate in site.candidates]
    key = plain(autotune_key)
    options = [
        (winner.key, candidate)
        for winner in tuned
        if winner.kernel == kernel_name(site) and len(winner.key) == len(key)
        for fields, candidate in candidates
        if fields == winner.config and all(map(_is_comparable, key, winner.key))
    ]
    for position, value in enumerate(key):
        if _is_number(value) and len({id(candidate) for _, candidate in options}) > 1:
            number = _nearest_number(value, sorted({own[position] for own, _ in options}))
            options = [option for option in options if option[0][position] == number]
    return options[0][1] if options else None


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _is_comparable(ours: object, tuned: object) -> bool:
    return _is_number(tuned) if _is_number(ours) else bool(ours == tuned)


def _nearest_number(value: float, ordered: Sequence[float]) -> float:
    """Returns the number nearest to `value`. Positive ones are sizes, so they compare by ratio."""
    for below, above in itertools.pairwise(ordered):
        if value <= int((below * above) ** 0.5 if below > 0 else (below + above) / 2):
            return below
    return ordered[-1]
