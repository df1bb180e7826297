"""Greedy decoding with a small transformer of Liger's wrappers and torch's matmuls."""

import itertools
import time
from collections.abc import Callable, Iterator

import torch
from liger_kernel.ops.rms_norm import rms_norm_forward
from liger_kernel.ops.rope import rope_forward
from liger_kernel.ops.softmax import _softmax_forward
from liger_kernel.ops.swiglu import swiglu_forward
from measure import QUICK, print_table, torch_calls_of

import cubin_launcher as cl

LAYERS, HEADS, HEAD_SIZE, HIDDEN, VOCABULARY, TOKENS = 8, 8, 64, 1408, 8192, 1000
WIDTH = HEADS * HEAD_SIZE
# Liger's softmax has another block size at each power of two. torch.compile would compile the step
# again for each, and soon give up, so only the positions of the last size are timed.
FIRST_TIMED = 512
TURN = 4  # Tokens that one candidate decodes before the next does.


def weight(*shape: int) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") / shape[0] ** 0.5).bfloat16()


class Transformer:
    def __init__(self) -> None:
        self.embedding, self.head = (
            weight(WIDTH, VOCABULARY).t().contiguous(),
            weight(WIDTH, VOCABULARY),
        )
        self.gain = torch.ones(WIDTH, device="cuda").bfloat16()
        shapes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 2 * HIDDEN), (HIDDEN, WIDTH)]
        self.layers = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]
        rates = 10000 ** -torch.linspace(0, 1, HEAD_SIZE // 2, device="cuda").repeat(2)
        angles = torch.arange(TOKENS, device="cuda").view(-1, 1, 1, 1) * rates
        self.rotations = list(zip(angles.cos().bfloat16(), angles.sin().bfloat16(), strict=True))

    def stepper(
        self, norm: Callable, rope: Callable, softmax: Callable, swiglu: Callable
    ) -> Callable[..., torch.Tensor]:
        """Returns a function that decodes one position, with a cache of its own."""
        caches = torch.zeros(LAYERS, 2, HEADS, TOKENS, HEAD_SIZE, device="cuda").bfloat16()
        caches = [tuple(cache) for cache in caches]

        def step(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, at: int) -> torch.Tensor:
            for (qkv, out, up, down), (keys, values) in zip(self.layers, caches, strict=True):
                normed = norm(x, self.gain, 1e-6, 0.0, "llama", None)[0]
                q, k, v = (normed @ qkv).view(3, 1, HEADS, 1, HEAD_SIZE)
                q, k, *_ = rope(q, k, cos, sin)
                keys[:, at : at + 1], values[:, at : at + 1] = k, v
                weights = softmax(q[0] @ keys[:, : at + 1].mT * HEAD_SIZE**-0.5)[0]
                x = torch.addmm(x, (weights @ values[:, : at + 1]).view(1, WIDTH), out)
                normed = norm(x, self.gain, 1e-6, 0.0, "llama", None)[0]
                x = torch.addmm(x, swiglu(*(normed @ up).chunk(2, 1))[2], down)
            return (x @ self.head).argmax()

        return step

    def decode(self, step: Callable[..., torch.Tensor], first: int) -> Iterator[int]:
        token = 0
        for at, (cos, sin) in enumerate(self.rotations[first:], first):
            yield (token := step(self.embedding[token : token + 1], cos, sin, at).item())


def limits(step: Callable[..., torch.Tensor], model: Transformer) -> dict[str, Callable]:
    """Returns what a jitted step cannot beat. Each repeats a middle position, and decodes none."""
    middle = (FIRST_TIMED + TOKENS) // 2
    given = model.embedding[:1], *model.rotations[middle], middle
    alone = torch_calls_of(lambda: step(*given))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        token = step(*given)
    return {
        "the step's calls of torch alone": lambda *_: alone(),
        "a static CUDA graph": lambda *_: (graph.replay(), token)[1],
    }


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    model = Transformer()
    wrappers = [rms_norm_forward, rope_forward, _softmax_forward, swiglu_forward]
    whole = cl.jit(model.stepper(*wrappers))
    candidates = {
        "eager": model.stepper(*wrappers),
        "`cl.jit` of each wrapper": model.stepper(*map(cl.jit, wrappers)),
        "`cl.jit` of the step": whole,
        "`cl.jit` of the step, graphs": cl.jit(model.stepper(*wrappers), graphs=True),
    }
    exact = [*candidates]  # The compiler rounds otherwise, so its tokens may come to differ.
    expected, *others = ([*model.decode(step, 0)] for step in candidates.values())
    assert all(own == expected for own in others)
    assert len(set(expected)) > 8, "the model repeats itself, so equal tokens prove little"
    if not QUICK:
        compiled = candidates["`torch.compile` of the step"] = torch.compile(
            model.stepper(*wrappers)
        )
        start = time.perf_counter()
        sum(model.decode(compiled, FIRST_TIMED))
        print(f"torch.compile's first pass took {time.perf_counter() - start:.0f} s.")
    candidates |= limits(cl.jit(model.stepper(*wrappers)), model)

    seconds, count = dict.fromkeys(candidates, 0.0), TOKENS - FIRST_TIMED
    tokens: dict[str, list[int]] = {name: [] for name in candidates}
    decoders = {name: model.decode(step, FIRST_TIMED) for name, step in candidates.items()}
    for _ in range(count // TURN):
        for name, decoder in decoders.items():
            start = time.perf_counter()
            tokens[name] += itertools.islice(decoder, TURN)
            seconds[name] += time.perf_counter() - start
    assert all(tokens[name] == tokens["eager"] for name in exact)
    rows = [[name, round(count / own), seconds["eager"] / own] for name, own in seconds.items()]
    print_table(["Decoding", "Tokens per second", "÷ eager"], rows)
    print(f"The step was traced {whole.trace_count} times for {TOKENS:,} positions.")


if __name__ == "__main__":
    main()
