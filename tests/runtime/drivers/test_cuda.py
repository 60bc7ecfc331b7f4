"""What only the CUDA driver does: contexts and tensor maps."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from build_farm.model.abi import Descriptor
from build_farm.model.errors import DriverError
from build_farm.runtime.drivers.cuda import Cuda

FLOAT16, SWIZZLE_128_BYTES = 6, 3


@pytest.fixture
def driver(cuda, cuda_library):
    driver = Cuda(ctypes.CDLL(str(cuda_library)))
    driver.attach(0)
    return driver


def encode(driver, shape, strides, block, address=2**40, fill_with_nan=False):
    descriptor = Descriptor(kind="tma", block=block, element_bytes=2, swizzle=SWIZZLE_128_BYTES)
    return driver.tensor_map(descriptor, FLOAT16, address, shape, strides, fill_with_nan=fill_with_nan)


def test_attach_says_whether_the_thread_needed_a_context(driver):
    with ThreadPoolExecutor(1) as new_thread:
        assert list(new_thread.map(driver.attach, [0, 0])) == [True, False]


@pytest.mark.parametrize(
    ("shape", "strides", "block", "expected"),
    [
        ([70000], [1], (64,), ([70000], [], [64])),
        ([3, 96, 72], [2**33, 80, 1], (1, 32, 64), ([72, 96, 3], [160, 2**34], [64, 32, 1])),
    ],
)
def test_a_tensor_map_is_innermost_first_with_strides_in_bytes(driver, cuda, shape, strides, block, expected):
    encoded = encode(driver, shape, strides, block, fill_with_nan=True)
    (call,) = cuda.calls("tensor_map")
    assert (call["shape"], call["strides"], call["box"]) == expected
    assert (call["address"], call["type"], call["swizzle"], call["fill"]) == (2**40, FLOAT16, SWIZZLE_128_BYTES, 1)
    assert encoded.hex() == call["bytes"]


@pytest.mark.parametrize(
    ("version", "elements", "flags"), [(13010, 2**16, 0), (13010, 2**16 + 1, 1 << 21), (13020, 2**16, 1 << 21)]
)
def test_the_unsafe_bit_is_cleared_only_for_a_small_tensor_on_an_old_driver(
    driver, monkeypatch, version, elements, flags
):
    monkeypatch.setenv("STAND_IN_CUDA_VERSION", str(version))
    assert struct.unpack_from("<QQ", encode(driver, [elements], [1], (64,))) == (2**40, flags)


def test_a_misaligned_tensor_is_an_error(driver):
    with pytest.raises(DriverError, match="cuTensorMapEncodeTiled failed"):
        encode(driver, [64], [1], (64,), address=2**40 + 8)
