"""Code objects that exist already, such as hand-written assembly kernels."""
