"""Serving host code, and the C++ compiles that it replaces."""
