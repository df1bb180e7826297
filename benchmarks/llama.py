"""A Hugging Face Llama decoder layer with Liger's kernels."""

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers.models.llama import modeling_llama


def decoder_layer(length: int, device: str = "cuda") -> tuple[torch.nn.Module, tuple, dict]:
    """Returns a layer of width 512, and the arguments for two sequences."""
    apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8}
    config = modeling_llama.LlamaConfig(**sizes, attn_implementation="sdpa")
    layer = modeling_llama.LlamaDecoderLayer(config, 0).to(device, torch.bfloat16).eval()
    x = torch.randn(2, length, 512, device=device, dtype=torch.bfloat16)
    positions = torch.arange(length, device=device)[None]
    rotation = modeling_llama.LlamaRotaryEmbedding(config).to(device)(x, positions)
    return layer, (x,), {"position_embeddings": rotation}
