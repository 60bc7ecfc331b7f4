"""Serves unmodified programs from releases. Each toolchain hooks its own JIT."""
