"""Triton kernels that stand in for torch's small operations."""
