"""Three wrappers of the kind that a server has, and the library that declares their signatures.

cubin-launcher build serving_ops.py --arch sm_90 --wheel && pip install build/serving/*.whl
"""

from typing import Literal

import torch
import triton
import triton.language as tl

import cubin_launcher as cl


@triton.jit
def attend(
    q, keys, values, pages, starts, sinks, out, scale, page_stride,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(0), tl.program_id(1)
    columns = head * WIDTH + tl.arange(0, WIDTH)
    query = tl.load(q + sequence * HEADS * WIDTH + columns).to(tl.float32) * scale
    largest, weight, total = -float("inf"), 0.0, tl.zeros((WIDTH,), tl.float32)
    if sinks is not None:
        largest, weight = tl.load(sinks + head), 1.0
    in_page = tl.arange(0, PAGE)[:, None] * HEADS * WIDTH + columns
    for at in range(tl.load(starts + sequence), tl.load(starts + sequence + 1)):
        places = tl.load(pages + at).to(tl.int64) * page_stride + in_page
        scores = tl.sum(tl.load(keys + places) * query, 1)
        previous, largest = largest, tl.maximum(largest, tl.max(scores))
        weights, decay = tl.exp(scores - largest), tl.exp(previous - largest)
        weight = weight * decay + tl.sum(weights)
        total = total * decay + tl.sum(tl.load(values + places) * weights[:, None], 0)
    tl.store(out + sequence * HEADS * WIDTH + columns, total / weight)


def paged_attention(q, keys, values, pages, starts, sinks=None):
    """Sequence i has one query, and the full pages that pages[starts[i] : starts[i + 1]] name."""
    assert keys.stride() == values.stride()
    (batch, heads, width), out = q.shape, torch.empty_like(q)
    given = q, keys, values, pages, starts, sinks, out, width**-0.5, keys.stride(0)
    attend[batch, heads](*given, heads, width, keys.shape[1])
    return out


@triton.jit
def choose(scores, chosen, stride, EXPERTS: tl.constexpr, COUNT: tl.constexpr):
    token = tl.program_id(0)
    left = tl.load(scores + token * stride + tl.arange(0, EXPERTS))
    for rank in tl.static_range(COUNT):
        best = tl.argmax(left, 0)
        tl.store(chosen + token * COUNT + rank, best)
        left = tl.where(tl.arange(0, EXPERTS) == best, -float("inf"), left)


def route(logits, count, normalize):
    """Returns each token's experts and their weights, and where each expert's tokens end."""
    tokens, experts = logits.shape
    chosen = logits.new_empty((tokens, count), dtype=torch.int64)
    choose[(tokens,)](logits, chosen, logits.stride(0), experts, count)
    weights = logits.gather(1, chosen).sigmoid()
    if normalize:
        weights = weights / weights.sum(1, keepdim=True)
    is_chosen = chosen.view(-1, 1) == torch.arange(experts, device=logits.device)
    return chosen, weights, is_chosen.sum(0).cumsum(0)


def quantize(x):
    """Returns int8 values, and a scale for each group of 64. It has no kernel of its own."""
    groups = x.view(len(x), -1, 64).float()
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-8) / 127
    rounded = groups / scales + torch.where(groups < 0, -0.5, 0.5)
    return rounded.to(torch.int8).view(x.shape), scales.squeeze(2)


batch, tokens = cl.Dim("batch", max=256), cl.Dim("tokens", max=1024)
page_stride = cl.Dim("page_stride", min=4096, max=2**16, multiple_of=16)
cache = cl.TensorSpec(
    (cl.Dim("page_count", max=2**14), 16, 4, 64), "float16", strides=(page_stride, 256, 64, 1)
)

lib = cl.Library("serving")
lib.add(
    "paged_attention",
    paged_attention,
    q=cl.TensorSpec((batch, 4, 64), "float16"),
    keys=cache,
    values=cache,
    pages=cl.TensorSpec((cl.Dim("used", max=2**14),), "int32"),
    starts=cl.TensorSpec((batch + 1,), "int32"),
    sinks=cl.TensorSpec((4,), "float32", optional=True),
)
logits = cl.TensorSpec((tokens, 32), "float32", strides=(cl.Dim("step", min=32, max=128), 1))
lib.add("route", route, logits, Literal[2, 4], bool)
lib.add("quantize", quantize, cl.TensorSpec((tokens, cl.Dim("groups", max=16) * 64), "float16"))
