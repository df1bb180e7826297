"""The Python of a library's wheel. These files are copied into it, and so import no others."""
