"""Triton kernels that stand in for torch's fills, copies, arithmetic and sums."""
