"""The Plan: plain data that says what a family of calls does. Its JSON, and its text."""
