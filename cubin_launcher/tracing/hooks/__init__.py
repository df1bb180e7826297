"""What is replaced in Python, torch and Triton while a wrapper is traced."""
