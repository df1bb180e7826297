"""The rules for torch's operations on traced tensors.

To add an operation, write a function with torch's parameters and mark it `@operation("name")`. It
then serves both `torch.name(x)` and `x.name()`. Put it in queries.py, views.py, creation.py or, if
it runs a kernel of builtin_kernels/, computations.py. Read a tensor with `view_of`, and make one
with `alias` or `allocate`. Each comparison of sizes becomes a guard, so compare only what you must.
Test the rule against torch in tests/tracing/test_differential.py, and a kernel in tests/gpu/.
"""
