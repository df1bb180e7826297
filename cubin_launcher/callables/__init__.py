"""What users call: jit functions and directly launched kernels."""
