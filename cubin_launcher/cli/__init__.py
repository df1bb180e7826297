"""The cubin-launcher command."""
