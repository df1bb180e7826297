"""Whole models whose layers call the kernels of liger-kernel and fla-core."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from fla.modules import FusedRMSNormGated, RMSNorm, ShortConvolution
from fla.ops.gla import chunk_gla
from torch import nn

VOCABULARY = 4096


def llama(width: int = 512, layers: int = 8, device: str = "cuda") -> nn.Module:
    """Returns Hugging Face's Llama with all of Liger's kernels."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers import LlamaConfig, LlamaForCausalLM

    apply_liger_kernel_to_llama()
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=width // 64,
        num_hidden_layers=layers,
        attn_implementation="sdpa",
    )
    return LlamaForCausalLM(config).to(device, torch.bfloat16)


def llama_loss(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


class GlaLayer(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.norm = heads, RMSNorm(width)
        self.inputs = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3))
        self.convolutions = nn.ModuleList(ShortConvolution(width, 4) for _ in range(3))
        self.decay, self.gate, self.output = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.gated_norm = FusedRMSNormGated(width // heads)

    def forward(self, x: torch.Tensor, starts: torch.Tensor | None) -> torch.Tensor:
        h = self.norm(x)
        pairs = zip(self.inputs, self.convolutions, strict=True)
        mixed = [convolve(project(h), cu_seqlens=starts)[0] for project, convolve in pairs]
        rest = F.logsigmoid(self.decay(h)) / 16, self.gate(h)
        q, k, v, decay, gate = (t.unflatten(-1, (self.heads, -1)) for t in (*mixed, *rest))
        attended, _ = chunk_gla(q, k, v, decay, cu_seqlens=starts)
        return x + self.output(self.gated_norm(attended, gate).flatten(-2))


class Gla(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.layers = nn.ModuleList(GlaLayer(width) for _ in range(layers))

    def forward(self, tokens: torch.Tensor, starts: torch.Tensor | None = None) -> torch.Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, starts)
        return F.cross_entropy(self.head(x[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())


def gla(width: int = 512, layers: int = 4, device: str = "cuda") -> nn.Module:
    return Gla(width, layers).to(device, torch.bfloat16)


def gla_loss(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens)


def packed_gla_loss(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """Takes the tokens as three sequences of unequal lengths, in one row."""
    count = tokens.numel()
    starts = torch.tensor([0, count // 5, count // 2, count], dtype=torch.int32)
    return model(tokens.view(1, -1), starts.to(tokens.device, non_blocking=True))


def batches(lengths: list[int], rows: int = 2, device: str = "cuda") -> Iterator[torch.Tensor]:
    """Yields the same batches each time. Their tokens count upwards, which a model can learn."""
    generator = torch.Generator().manual_seed(0)
    for length in itertools.cycle(lengths):
        first = torch.randint(64, (rows, 1), generator=generator)
        yield ((first + torch.arange(length)) % VOCABULARY).to(device)
