"""Runs Triton's own driver and launcher on a stand-in library, with no help from torch."""

import triton
from triton.backends.amd.driver import HIPDriver
from triton.backends.nvidia.driver import CudaDriver

STREAM = 0x5150


def install(backend="hip"):
    if backend == "hip":
        driver = HIPDriver()
    else:
        driver = CudaDriver()
        driver.get_device_capability = lambda device: (9, 0)
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: STREAM
    triton.runtime.driver.set_active(driver)
