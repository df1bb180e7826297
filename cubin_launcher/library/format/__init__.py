"""What a built library and a tuning record hold. Needs neither torch nor Triton."""
