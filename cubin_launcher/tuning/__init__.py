"""Choosing each step's variant, which may take trials of autotune configs on safe memory."""
