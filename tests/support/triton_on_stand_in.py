"""Triton's own HIP driver and launcher, with the two questions that it asks of torch answered here."""

import triton
from triton.backends.amd.driver import HIPDriver

STREAM = 0x5150


def install():
    driver = HIPDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: STREAM
    triton.runtime.driver.set_active(driver)
