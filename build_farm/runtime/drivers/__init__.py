"""HIP and CUDA, called through ctypes."""
