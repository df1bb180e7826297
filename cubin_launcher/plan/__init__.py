"""The Plan, which is plain data that says what a family of calls does, with its JSON and text."""
