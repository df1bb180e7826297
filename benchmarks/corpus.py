"""Wrappers of liger-kernel and fla-core, unchanged, that the tests and benchmarks run.

A case makes its positional arguments from one dynamic size, T, and a tensor factory, so the same
case gives real tensors or TensorSpecs. A dict at the end holds keyword arguments.
"""

import gc
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from triton.runtime.autotuner import Autotuner

import cubin_launcher as cl

SIZES = (1, 16, 100, 1024)

_DISTRIBUTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": lambda x: x,
    "small": lambda x: x / 32,
    "unit": lambda x: F.normalize(x, dim=-1),
    "gate": torch.sigmoid,
    "log_gate": lambda x: F.logsigmoid(x) / 16,
    "probability": lambda x: x.softmax(-1),
    "log_probability": lambda x: x.log_softmax(-1),
    "index": lambda x: (999 * x.sigmoid()).floor(),
}


def random_tensor(*shape: int, dtype: str = "bfloat16", values: str = "normal") -> torch.Tensor:
    return _DISTRIBUTIONS[values](torch.randn(shape, device="cuda")).to(getattr(torch, dtype))


@dataclass(frozen=True)
class Case:
    path: str
    make: Callable[..., tuple[Any, ...]]
    exact: bool = False  # Otherwise a tuned config or the order of a sum may change the rounding.

    @property
    def wrapper(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.path)

    def arguments(
        self, size: int, tensor: Callable[..., Any] = random_tensor
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        made = self.make(size, tensor)
        return (made[:-1], made[-1]) if isinstance(made[-1], dict) else (made, {})


def shorten_autotuning(count: int = 2) -> None:
    """For every autotuner imported so far; some take most of a minute to tune in full."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), Autotuner):
            candidate.configs = candidate.configs[:count]


def assert_matches(actual: Any, expected: Any, *, exact: bool) -> None:
    """Structure, numbers, dtypes, shapes and strides; values bit for bit or within 1%."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_matches(list(actual.values()), list(expected.values()), exact=exact)
    elif isinstance(expected, (tuple, list)):
        assert type(actual) is type(expected)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_matches(ours, theirs, exact=exact)
    elif isinstance(expected, torch.Tensor):
        assert type(actual) is type(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.stride() == expected.stride()
        if exact:
            assert torch.equal(*(x.flatten().clone().view(torch.uint8) for x in (actual, expected)))
        else:
            error = (actual.double() - expected.double()).norm()
            assert error <= 1e-2 * expected.double().norm()
    else:
        assert (type(actual), actual) == (type(expected), expected)


def _liger(path: str, make: Callable[..., tuple[Any, ...]], exact: bool = True) -> Case:
    return Case(f"liger_kernel.ops.{path}", make, exact)


def _fla(path: str, make: Callable[..., tuple[Any, ...]]) -> Case:
    return Case(f"fla.{path}", make)


def _delta_rule(t: Callable[..., Any], batch: int, length: int, **extra: Any) -> tuple[Any, ...]:
    heads = (batch, length, 8)
    gates = {"g": t(*heads, dtype="float32", values="log_gate"), "beta": t(*heads, values="gate")}
    return (*(t(*heads, 128, values="unit") for _ in "qkv"), gates | extra)


def _attention(t: Callable[..., Any], length: int) -> list[Any]:
    return [t(2, length, 4, 128) for _ in "qkv"]


def _rope(size: int, t: Callable[..., Any]) -> tuple[Any, ...]:
    return t(2, 32, size, 128), t(2, 8, size, 128), t(1, size, 128), t(1, size, 128)


def _statistic(t: Callable[..., Any], *shape: int) -> Any:
    return t(*shape, dtype="float32", values="gate")


# Allocations, views and launches only.
PLAIN = {
    "relu_squared": _liger("relu_squared:relu_squared_forward", lambda T, t: (t(T, 4096),)),
    "swiglu": _liger("swiglu:swiglu_forward", lambda T, t: (t(2, T, 11008), t(2, T, 11008))),
    "softmax": _liger("softmax:_softmax_forward", lambda T, t: (t(64, T),)),
    "layer_norm": _liger(
        "layer_norm:layer_norm_forward", lambda T, t: (t(T, 768), t(768), t(768), 1e-5)
    ),
    "rms_norm": _liger(
        "rms_norm:rms_norm_forward", lambda T, t: (t(2, T, 4096), t(4096), 1e-6, 0.0, "llama", None)
    ),
}

# Autotuning, descriptors, autograd functions, device queries and small torch operations.
FULL = {
    "rms_norm_apply": _liger(
        "rms_norm:LigerRMSNormFunction.apply", lambda T, t: (t(2, T, 4096), t(4096), 1e-6)
    ),
    "embedding": _liger(
        "experimental.embedding:LigerEmbeddingFunction.apply",
        lambda T, t: (t(1000, 512), t(2, T, dtype="int64", values="index")),
    ),
    "group_norm": _liger(
        "group_norm:group_norm_forward", lambda T, t: (t(T, 32, 256), 32, 8, t(32), t(32), 1e-5)
    ),
    "rope": _liger("rope:rope_forward", _rope),
    "kl_div": _liger(
        "kl_div:kldiv_forward_triton",
        lambda T, t: (
            t(T, 32000, values="log_probability"),
            t(T, 32000, values="probability"),
            *(False, "batchmean", 1e-10),
        ),
        exact=False,
    ),
    "layer_norm_backward": _liger(
        "layer_norm:layer_norm_backward",
        lambda T, t: (t(T, 768), t(T, 768), t(768), t(768), t(T), t(T, values="gate")),
        exact=False,
    ),
    "gemm_swiglu": _liger(
        "mlp:gemm_swiglu",
        lambda T, t: (t(2, T, 1024), *(t(4096, 1024, values="small") for _ in "gu"), 1.0, False),
        exact=False,
    ),
    "l2norm": _fla("modules.norm.l2norm:l2norm_fwd", lambda T, t: (t(2, T, 8, 128),)),
    "gated_norm": _fla(
        "modules.norm.fused_norm_gate:layer_norm_gated_fwd",
        lambda T, t: (t(T, 128), t(T, 128), t(128), None, "swish"),
    ),
    "matmul": _fla("ops.utils.matmul:matmul", lambda T, t: (t(T, 512), t(512, 256), "relu")),
    "rotary": _fla(
        "modules.rotary.ops:rotary_embedding_fwdbwd",
        lambda T, t: (t(2, T, 8, 128), t(4096, 64), t(4096, 64)),
    ),
    "conv1d_update": _fla(
        "modules.causal_conv1d.ops:causal_conv1d_update",
        lambda T, t: (t(T, 2048), t(T, 2048, 4), None, t(2048, 4), None, "silu"),
    ),
    "delta_rule_decode": _fla(
        "ops.gated_delta_rule:fused_recurrent_gated_delta_rule",
        lambda T, t: _delta_rule(
            t, T, 1, initial_state=t(T, 8, 128, 128, dtype="float32"), output_final_state=True
        ),
    ),
    "chunk_gla": _fla(
        "ops.gla:chunk_gla", lambda T, t: (*_attention(t, T), t(2, T, 4, 128, values="log_gate"))
    ),
    "chunk_delta_rule": _fla(
        "ops.gated_delta_rule:chunk_gated_delta_rule", lambda T, t: _delta_rule(t, 2, T)
    ),
}

# A wider sample, with backward passes.
FURTHER = {
    "rms_norm_backward": _liger(
        "rms_norm:rms_norm_backward",
        lambda T, t: (
            *(t(T, 1024), t(T, 1024), t(1024), _statistic(t, T)),
            *(0.0, 0, 1024, 4, True, None),
        ),
        exact=False,
    ),
    "swiglu_backward": _liger(
        "swiglu:swiglu_backward", lambda T, t: (t(T, 2048), t(T, 2048), t(T, 2048))
    ),
    "softmax_backward": _liger(
        "softmax:_softmax_backward",
        lambda T, t: (t(T, 500), t(T, 500, values="probability"), 512, 4, False),
    ),
    "rope_backward": _liger("rope:rope_backward", _rope),
    "group_norm_backward": _liger(
        "group_norm:group_norm_backward",
        lambda T, t: (
            *(t(*shape, dtype="float32") for shape in [(T, 32, 64), (T, 32, 64), (32,), (32,)]),
            *(_statistic(t, T, 8), _statistic(t, T, 8), 32, 8),
        ),
        exact=False,
    ),
    "dyt_backward": _liger(
        "dyt:liger_dyt_bwd", lambda T, t: (t(T, 768), t(T, 768), t(1), t(768), t(768)), exact=False
    ),
    "total_variation": _liger(
        "tvd:tv_distance_forward_triton",
        lambda T, t: (*(t(T, 999, values="probability") for _ in "pq"), None, "mean", -100, False),
        exact=False,
    ),
    "jensen_shannon": _liger(
        "jsd:jsd_forward",
        lambda T, t: (*(t(T, 999, values="log_probability") for _ in "pq"), None, 0.5, -100, False),
        exact=False,
    ),
    "add_rms_norm": _liger(
        "fused_add_rms_norm:fused_add_rms_norm_forward",
        lambda T, t: (t(T, 1024), t(T, 1024), t(1024), 1e-6, 1.0, "gemma"),
    ),
    "l2norm_backward": _fla(
        "modules.norm.l2norm:l2norm_bwd",
        lambda T, t: (t(T, 8, 128, values="unit"), _statistic(t, T, 8), t(T, 8, 128)),
    ),
    "gated_norm_backward": _fla(
        "modules.norm.fused_norm_gate:layer_norm_gated_bwd",
        lambda T, t: (
            *(t(T, 128), t(T, 128), t(T, 128), t(128), t(128)),
            {"mean": _statistic(t, T), "rstd": _statistic(t, T), "x_dtype": torch.bfloat16},
        ),
    ),
    "conv1d_backward": _fla(
        "modules.causal_conv1d.ops:causal_conv1d_bwd",
        lambda T, t: (t(2, T, 256), t(2, T, 256), None, t(256, 4), t(256), {"activation": "silu"}),
    ),
    "recurrent_gla": _fla(
        "ops.gla:fused_recurrent_gla",
        lambda T, t: (*_attention(t, T), t(2, T, 4, 128, values="log_gate")),
    ),
    "simple_gla_backward": _fla(
        "ops.simple_gla.chunk:chunk_simple_gla_bwd",
        lambda T, t: (*_attention(t, T), None, None, None, t(2, T, 4, 128), None, 0.1),
    ),
    "parallel_attention": _fla(
        "ops.attn.parallel:parallel_attn", lambda T, t: (*_attention(t, T),)
    ),
    "hgrn": _fla(
        "ops.hgrn.chunk:chunk_hgrn", lambda T, t: (t(2, T, 256), t(2, T, 256, values="log_gate"))
    ),
}


def _packed(size: int, t: Callable[..., Any]) -> dict[str, Any]:
    """Three sequences in a batch of one."""
    ends = torch.tensor([0, size, size + 3, 2 * size + 3], dtype=torch.int32)
    return {"cu_seqlens": t(4, dtype="int32") if t is spec else ends.cuda()}


# These need real calls: for .item(), for torch.sort, and for cached helpers that read lengths.
STAGED = {
    "cross_entropy": _liger(
        "cross_entropy:cross_entropy_forward",
        lambda T, t: (
            *(t(T, 1000), t(T, dtype="int64", values="index")),
            *(None, -100, 0.0, 0.0, "mean", None, False),
        ),
    ),
    "sparsemax": _liger("sparsemax:_sparsemax_forward", lambda T, t: (t(T, 1024), -1)),
    "chunk_gla_packed": _fla(
        "ops.gla:chunk_gla",
        lambda T, t: (
            *(t(1, 2 * T + 3, 4, 128, values=kind) for kind in ("normal",) * 3 + ("log_gate",)),
            _packed(T, t),
        ),
    ),
    "chunk_delta_rule_packed": _fla(
        "ops.gated_delta_rule:chunk_gated_delta_rule",
        lambda T, t: _delta_rule(t, 1, 2 * T + 3, **_packed(T, t)),
    ),
}

# The largest T of each case in `library`.
LIBRARY_RANGES = {"rms_norm": 8192, "softmax": 8192, "chunk_delta_rule": 4096}


def spec(*shape: Any, dtype: str = "bfloat16", values: str = "normal") -> cl.TensorSpec:
    return cl.TensorSpec(shape, dtype)


def library() -> cl.Library:
    made = cl.Library("ops")
    for name, largest in LIBRARY_RANGES.items():
        case = (PLAIN | FULL)[name]
        args, kwargs = case.arguments(cl.Dim("T", max=largest), spec)
        made.add(name, case.wrapper, *args, **kwargs)
    return made
