"""Choosing the variant of each step: which autotune config, and trying configs safely."""
