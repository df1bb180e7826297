"""The package's exceptions. A bad argument raises TypeError or ValueError instead."""

from .pickling import public


@public
class Error(RuntimeError):
    """Base of the errors that cubin_launcher raises itself."""


@public
class CompileError(Error):
    """A compiler refused its input. The message ends with the compiler's log."""


class UnfitKernel(CompileError):
    """A static assertion or a resource's limit rules the kernel out. Tuning skips such a config."""


@public
class TraceError(Error):
    """A wrapper did something that cannot become a native call. Names the file and line."""


@public
class DriverError(Error):
    """The CUDA driver is missing or refused a call. Names the call, its error and the kernel."""
