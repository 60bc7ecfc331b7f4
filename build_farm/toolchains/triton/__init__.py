"""Triton and Gluon, 3.6 to 3.9. What differs between those releases is in `compat`."""
