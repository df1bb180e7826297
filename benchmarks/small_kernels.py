"""Nearly empty kernels. Each writes one sum of its arguments, so that a launch can be checked."""

import triton
import triton.language as tl

CUDA_SOURCE = """
extern "C" __global__ void add_first(const float* a, const float* b, float* out, int n) {
  if (threadIdx.x == 0) *out = *a + *b + n;
}

using In = const float*;
extern "C" __global__ void add_twenty(In a, In b, In c, In d, In e, In f, In g, In h, In i,
                                      float* out, int j, int k, int l, int m, int n, int o, int p,
                                      int q, int r, int s) {
  if (threadIdx.x != 0) return;
  *out = *a + *b + *c + *d + *e + *f + *g + *h + *i + (j + k + l + m + n + o + p + q + r + s);
}

struct Twenty { In a, b, c, d, e, f, g, h, i; float* out; int j, k, l, m, n, o, p, q, r, s; };
extern "C" __global__ void add_fields(Twenty t) {
  if (threadIdx.x != 0) return;
  *t.out = *t.a + *t.b + *t.c + *t.d + *t.e + *t.f + *t.g + *t.h + *t.i +
           (t.j + t.k + t.l + t.m + t.n + t.o + t.p + t.q + t.r + t.s);
}
"""
FIELDS = [*"abcdefghi", "out", *"jklmnopqrs"]


@triton.jit
def add_first(a, b, out, n):
    tl.store(out, tl.load(a) + tl.load(b) + n)


@triton.jit
def add_twenty(a, b, c, d, e, f, g, h, i, out, j, k, m, n, o, p, q, r, s, t):
    total = tl.load(a) + tl.load(b) + tl.load(c) + tl.load(d) + tl.load(e)
    total += tl.load(f) + tl.load(g) + tl.load(h) + tl.load(i)
    tl.store(out, total + (j + k + m + n + o + p + q + r + s + t))
