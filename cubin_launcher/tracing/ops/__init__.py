"""The rules for torch's operations on traced tensors."""
