"""What `init` learns about kernels from their modules and sources."""
