"""What a recorded launch returns in place of Triton's compiled kernel.

Usually that is a placeholder, whose use is refused. If the launch has run by then, the wrapper
cannot start again as plain Python. So the replay that finishes the call asks Triton for the kernel.
"""

import weakref
from typing import NoReturn

from ...compat import torch_api, triton_api
from ...lowering.address_tables import ReachingCall
from ...lowering.sites import Site
from ...lowering.triton_call import TritonCall
from ...outside import stores
from ...outside.kinds import type_of
from ...symbolic.scope import refuse
from ..tensor import LAUNCH_DIRECTLY
from ..trace import Trace


class _NotCompiledYet(stores.Placeholder):
    what = "the compiled kernel that a launch returns"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return triton_api.CompiledKernel

    def __getitem__(self, grid: object) -> NoReturn:
        raise refuse(f"{self.what} is launched", LAUNCH_DIRECTLY)

    def __getattr__(self, name: str) -> NoReturn:
        what = f"a kernel is compiled after the trace, so it has no {name} yet"
        raise refuse(what, LAUNCH_DIRECTLY)


def result_of_launch(trace: Trace, site: Site | None) -> object:
    """Takes the site that was just added."""
    if site is None:  # The autotuner's launch is the one that the wrapper sees.
        return _NotCompiledYet()
    if (config := config_that_ran(trace, _NotCompiledYet)) is not None:
        return _compiled_kernel(trace, site, config)
    tie_to_launch(trace, placeholder := _NotCompiledYet(), site)
    return placeholder


def tie_to_launch(trace: Trace, placeholder: object, site: Site) -> None:
    """If it outlives the stage, a replay that finishes the call is told the last site's config."""
    place = len(trace.sites) - 1, type_of(placeholder)
    trace.launch_results.append((weakref.ref(placeholder), place, site))


def config_that_ran(trace: Trace, kind: type) -> str | None:
    """Answers for the last site, if it has run and a placeholder of this kind has outlived it."""
    configs = trace.real.cutter.runner.kept_launches if trace.real else {}
    return configs.get((trace.outside.stage, len(trace.sites) - 1, kind))


def _compiled_kernel(trace: Trace, site: Site, config: str) -> object:
    call = next(each.calls[-1] for each in site.candidates if str(each.config) == config)
    call = call.call if isinstance(call, ReachingCall) else call
    assert isinstance(call, TritonCall)
    args, kwargs = call.examples()
    with trace.real.cutter.outside_trace(), torch_api.on_device(trace.device.index):
        kernel = triton_api.loaded_kernel(call.kernel, args, kwargs)
    trace.compiled_kernels.append(kernel)
    return kernel
