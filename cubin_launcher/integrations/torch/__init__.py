"""cl.to_torch, and jit functions under torch.compile."""
