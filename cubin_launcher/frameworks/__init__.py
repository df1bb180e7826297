"""Functions inside the compilers of torch and JAX."""
