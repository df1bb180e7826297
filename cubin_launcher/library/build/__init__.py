"""Finding the plans for all declared calls, and writing a library's files."""
