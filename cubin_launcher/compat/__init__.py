"""Every private name of torch and of Triton, and what differs between their releases."""
