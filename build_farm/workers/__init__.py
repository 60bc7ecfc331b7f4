"""The isolated processes that import kernels and compile them, and the checks on their output."""
