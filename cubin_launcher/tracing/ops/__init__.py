"""The rules for torch's operations on traced tensors.

To add an operation, write a function with torch's parameters and mark it `@operation("name")`. It
then serves both `torch.name(x)` and `x.name()`. Read a tensor with `view_of`, make one with `alias`
or `allocate`, and compute one with `store` in steps.py. Each comparison of sizes becomes a guard,
so compare only what you must. Test the rule against torch in tests/tracing/test_differential.py,
and a kernel in tests/gpu/.
"""
