"""Tuning an overload on this machine's GPU, at its Dims' `tune_at` sizes and on made-up data."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch

from ... import dtypes
from ...compat import torch_api
from ...lowering.sites import Site
from ...lowering.triton_containers import kernel_arguments
from ...shim.arguments import FlatArgument
from ...shim.devices import Device
from ...shim.request import Request
from ...symbolic.expr import Values
from ...symbolic.numbers import peek
from ...symbolic.scope import Scope, all_hold
from ...symbolic.search import Point
from ...tuning import policy
from ...tuning.variants import Recording, choose_variants
from ..declare.calls import MULTIPROCESSORS, DeclaredCalls
from ..format.tuning_record import Tuned
from . import recorded_configs
from .coverage import Coverage

_MAX_DEFAULT_INPUT_BYTES = 256 * 2**20


def tune(coverage: Coverage, gpu: Device, known: Sequence[Tuned]) -> list[Tuned]:
    """Tunes each kernel and key that `known` lacks, and returns the new winners."""
    calls = coverage.calls
    added: list[Tuned] = []
    for point in _tuning_points(calls):
        if not calls.space.ranges[MULTIPROCESSORS].is_single:
            point = {**point, MULTIPROCESSORS: gpu.multiprocessors}
        for found in coverage.plans:
            if not found.is_dense and all_hold(found.guards, Values(point.__getitem__)):
                request = replace(found.request_at(point), has_data=True, is_survey=False)
                added += _tune_plan(found.recording, request, gpu, [*known, *added])
                break
    return added


def _tuning_points(calls: DeclaredCalls) -> list[Point]:
    """Returns the calls to tune. A Dim with no `tune_at` is at its maximum, halved to fit."""
    choices = [dim.tune_at or [dim.max] for dim in calls.dims.values()]
    points: list[Point] = []
    for sizes in itertools.product(*choices):
        point = {**calls.space.typical, **dict(zip(calls.dims, sizes, strict=True))}
        while calls.input_bytes(point) > _MAX_DEFAULT_INPUT_BYTES:
            free = [leaf for leaf, d in calls.dims.items() if not d.tune_at and point[leaf] > d.min]
            if not free:
                break
            dim = calls.dims[leaf := max(free, key=point.__getitem__)]
            point[leaf] = max(point[leaf] // 2 // dim.multiple_of * dim.multiple_of, dim.min)
        points.append(point)
    return points


def _tune_plan(
    recording: Recording, request: Request, gpu: Device, known: Sequence[Tuned]
) -> list[Tuned]:
    missing: list[tuple[Site, tuple[object, ...]]] = []
    for site in recording.sites:
        if len(site.candidates) > 1:
            with Scope(Values(request.read), recording.scope).entered():
                key = kernel_arguments.map(peek, site.key)
            same_key = [each for each in known if each.key == recorded_configs.plain(key)]
            if candidate := recorded_configs.nearest(site, key, same_key):
                policy.remember(site.tuner, gpu, key, candidate.config)
            else:
                missing.append((site, key))
    if not missing:
        return []

    with torch_api.working_on(gpu.ordinal, request.stream):
        tensors = [_made_up(argument, gpu) for argument in request.arguments]
    arguments = [
        each if x is None else each.with_tensor(address=x.data_ptr(), ordinal=gpu.ordinal)
        for each, x in zip(request.arguments, tensors, strict=True)
    ]
    device = replace(gpu, multiprocessors=request.device.multiprocessors)
    request = replace(request, arguments=arguments, device=device)
    # The variants that tuning makes are for this one call, so they go to a copy of the plan.
    scratch = replace(recording, plan=replace(recording.plan, steps=[[] for _ in recording.sites]))
    choose_variants(scratch, request, Values(request.read))

    added: list[Tuned] = []
    for site, key in missing:
        if (winner := policy.known_winner(site.tuner, gpu, key)) is None:
            continue  # The kernel could not be tuned safely, and a warning has said why.
        tuned = recorded_configs.as_tuned(site, gpu, key, winner)
        added += [tuned] * (tuned not in added)
    return added


def _made_up(argument: FlatArgument, gpu: Device) -> torch.Tensor | None:
    """Returns random floats for a tensor, or else zeros, since 0 is always a valid index."""
    if argument.kind != "tensor":
        return None
    count, dtype = argument.tensor.span, dtypes.BY_PACKED[argument.tensor.dtype]
    if "float" in dtype.name and dtype.bits >= 16:
        made = torch_api.empty((count,), (1,), torch_api.DTYPES[dtype], gpu.ordinal)
        # A warm-up must not draw from the program's own random numbers.
        return made.uniform_(generator=torch.Generator(made.device))
    return torch_api.empty((count * dtype.itemsize,), (1,), torch.uint8, gpu.ordinal).zero_()
