"""cl.to_jax, and jit functions that are called on JAX arrays."""
