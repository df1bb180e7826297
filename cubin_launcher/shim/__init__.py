"""Builds and loads the C++ runtime, and answers its questions about Python objects."""

from . import callbacks, loader

loader.register_callbacks(callbacks)
