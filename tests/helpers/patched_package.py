"""The files of a small package with kernels, for cl.patch to search."""

import itertools
import textwrap

FILES = {
    "__init__": "from .ops import Exp, counted, decorated, fast_exp, launch, unusual",
    "decorators": """
        import functools

        def wrapping(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return function(*args, **kwargs)
            return wrapper

        def nameless(function):
            return lambda *args: function(*args)
    """,
    "ops": """
        import time
        import torch
        import sample_kernels
        from sample_kernels import note
        from .decorators import nameless, wrapping

        CALLS = 0
        KERNELS = {"note": note}

        def launch(x, n=1, /, value=0.0, *rest, flag=False, **more):
            '''Its own text.'''
            note[1, 1](x, n + len(rest) + len(more) + flag, value)

        @torch.no_grad()
        @wrapping
        def decorated(x):
            sample_kernels.note[1, 1](x, 2, 0.0)

        @nameless
        def from_a_table(x):
            KERNELS["note"][1, 1](x, 3, 0.0)

        def no_kernel(x):
            return launch(x)

        def counted(x, action=None):
            global CALLS
            CALLS += 1
            if x.is_cuda or x.numel():
                note[1, 1](x, CALLS, 0.0)
            return action and action(x)

        def unusual(x):
            if x.numel() == 7:
                note[1, 1](x, 0, 0.0)
            return x.exp(), time.time() > 0

        class Exp(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(y := x.exp())
                return y

            @staticmethod
            def backward(ctx, grad):
                return torch.atan2(grad, *ctx.saved_tensors)

        fast_exp = Exp.apply

        class Base(torch.nn.Module):
            def forward(self, x):
                return x

        class Layer(Base):
            def forward(self, x):
                note[1, 1](x, 4, 0.0)
                return super().forward(x)
    """,
    "later": """
        import torch
        from sample_kernels import note
        from .ops import Exp

        LOADER = type(__loader__).__name__

        def late(x):
            note[1, 1](x, 5, 0.0)

        class Sin(Exp):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.sin()

        fast_sin = Sin.apply
    """,
}

_serials = itertools.count()


def write_package(folder):
    """Returns its name, which is new each time."""
    (home := folder / f"kernels{next(_serials)}").mkdir()
    for name, text in FILES.items():
        (home / f"{name}.py").write_text(textwrap.dedent(text))
    return home.name
