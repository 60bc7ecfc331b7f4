"""What stands in for Triton's driver and compiled kernels where there is no GPU."""
