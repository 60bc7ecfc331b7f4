"""The `Driver` contract. Every driver passes these tests on its stand-in library."""

import hashlib
import os
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from build_farm.model.abi import DirectLaunch
from build_farm.model.errors import DriverError, NoDeviceError
from build_farm.runtime.driver_call import STREAM_OFFSET, DriverCall
from build_farm.runtime.drivers.cuda import Cuda
from build_farm.runtime.drivers.hip import Hip
from build_farm.runtime.drivers.libraries import find_driver


class Vendor(NamedTuple):
    """A driver, the variable that lists its stand-in's devices, two such devices, and the first one's properties."""

    driver: type
    variable: str
    architectures: list[str]
    properties: list[int]


PROPERTIES = ["max_shared_mem", "max_num_regs", "multiprocessor_count", "warpSize"]
PROPERTIES += ["sm_clock_rate", "mem_clock_rate", "mem_bus_width"]
VENDORS = {
    "hip": Vendor(Hip, "STAND_IN_ARCH", ["gfx942:xnack-", "gfx950"], [65536, 131072, 256, 64, 2100000, 1300000, 8192]),
    "cuda": Vendor(Cuda, "STAND_IN_CUDA_ARCH", ["sm_90", "sm_103"], [232448, 65536, 132, 32, 1980000, 2619000, 5120]),
}
# `x` and `n`, then the two scratch pointers that Triton adds.
ARGUMENTS = [struct.pack("<Q", 0x7F0012345670), struct.pack("<i", -5), struct.pack("<Q", 1), struct.pack("<Q", 2)]
STREAM = 2**40 + 1


def scale(symbol="scale", **fields):
    return DirectLaunch(symbol=symbol, threads=128, dynamic_lds_bytes=60000, offsets=(0, 8, 16, 24), **fields)


@pytest.fixture(params=VENDORS)
def backend(request):
    return request.param


@pytest.fixture
def log(backend, request, monkeypatch, tmp_path):
    """The log of a stand-in with two devices. It is a new copy, so that no test sees another's current device."""
    recorder = request.getfixturevalue(backend)
    variable = f"BUILD_FARM_{backend.upper()}_LIBRARY"
    monkeypatch.setenv(variable, shutil.copy(os.environ[variable], tmp_path))
    monkeypatch.setenv(VENDORS[backend].variable, ",".join(VENDORS[backend].architectures))
    return recorder


@pytest.fixture
def driver(log):
    return find_driver()


@pytest.fixture
def code(backend, code_objects):
    return code_objects[backend]


def launch_prepared(driver, function, launch, grid):
    """Launch as the loader does, from a configuration and argument addresses in memory. Return the status."""
    x, y, z = grid
    codes = [f"{len(argument)}s" for argument in ARGUMENTS]
    launch = replace(launch, offsets=tuple(range(0, 128 * len(codes), 128)))
    call = DriverCall.of(driver, function, launch, (launch.threads, 1, 1), codes).holding(dict(enumerate(ARGUMENTS)))
    memory, fire, _parameters = call.new_buffer()
    struct.pack_into("3I", memory, 0, x * launch.cluster, y, z)
    struct.pack_into("Q", memory, STREAM_OFFSET, STREAM)
    return fire(x, y, z, STREAM)


def in_new_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def test_the_library_in_the_environment_is_opened_once(backend, driver):
    assert (type(driver), driver.backend) == (VENDORS[backend].driver, backend)
    assert find_driver() is driver


def test_the_wanted_vendor_is_preferred_when_both_have_a_gpu(backend, hip, cuda):
    assert find_driver([backend]).backend == backend


def test_a_library_with_no_gpu_is_passed_over(backend, log, hip, cuda, monkeypatch):
    monkeypatch.setenv(VENDORS[backend].variable, "")
    assert find_driver([backend]).backend != backend


def test_a_library_with_no_gpu_is_named_in_the_error(backend, log, monkeypatch, tmp_path):
    monkeypatch.setenv(VENDORS[backend].variable, "")
    with pytest.raises(NoDeviceError, match=f"{tmp_path}.* failed: refused by the stand-in"):
        find_driver()


@pytest.mark.parametrize(("path", "cause"), [("/nowhere/lib.so", "No such file"), ("libm.so.6", "Init not found")])
def test_a_missing_or_wrong_library_is_an_error_with_a_remedy(backend, monkeypatch, path, cause):
    variable = f"BUILD_FARM_{backend.upper()}_LIBRARY"
    monkeypatch.setenv(variable, path)
    with pytest.raises(NoDeviceError, match=f"{path}: .*{cause}.*{variable}"):
        find_driver()


def test_each_device_has_its_architecture(backend, driver):
    assert list(map(driver.architecture, range(driver.device_count()))) == VENDORS[backend].architectures


def test_properties_have_tritons_names(backend, driver):
    properties = driver.properties(0)
    assert [properties[name] for name in PROPERTIES] == VENDORS[backend].properties


@pytest.mark.parametrize("method", ["architecture", "properties", "set_device"])
def test_an_invalid_device_is_an_error(driver, method):
    with pytest.raises(DriverError, match=r"failed: refused by the stand-in \(101\)"):
        getattr(driver, method)(2)


def test_each_thread_has_a_current_device_which_starts_at_0(driver):
    driver.set_device(1)
    driver.synchronize()
    assert (driver.current_device(), in_new_thread(driver.current_device)) == (1, 0)


def test_a_launch_passes_the_code_the_sizes_the_stream_and_every_argument(driver, log, code):
    driver.set_device(1)
    driver.launch(driver.load(code, scale(), 1), 1, (5, 4, 3, 32, 2, 2), 60000, STREAM, ARGUMENTS)
    (launch,) = log.launches()
    assert launch["digest"] == f"sha256:{hashlib.sha256(code).hexdigest()}"
    assert (launch["symbol"], launch["device"], launch["stream"]) == ("scale", 1, STREAM)
    assert (launch["grid"], launch["block"], launch["lds"]) == ([5, 4, 3], [32, 2, 2], 60000)
    assert log.slots() == ARGUMENTS


@pytest.mark.parametrize("cooperative", [False, True])
@pytest.mark.parametrize("cluster", [1, 2, 16])
def test_a_prepared_launch_passes_its_attributes_too(driver, log, code, cluster, cooperative):
    wanted = scale(cluster=cluster, cooperative=cooperative)
    assert launch_prepared(driver, driver.load(code, wanted, 0), wanted, (5, 4, 3)) == 0
    (launch,) = log.launches()
    assert (launch["grid"], launch["block"], launch["lds"]) == ([5 * cluster, 4, 3], [128, 1, 1], 60000)
    assert (launch["cluster"], launch["cooperative"], launch["stream"]) == (cluster, cooperative, STREAM)
    assert log.slots() == ARGUMENTS


def test_a_new_thread_can_launch_in_both_ways(driver, log, code):
    function = driver.load(code, scale(), 0)

    def attach_and_launch():
        driver.attach(0)
        return driver.attach(0), launch_prepared(driver, function, scale(), (1, 1, 1))

    assert in_new_thread(attach_and_launch) == (False, 0)
    in_new_thread(lambda: driver.launch(function, 0, (2, 1, 1, 128, 1, 1), 0, 0, ARGUMENTS))
    assert [launch["grid"][0] for launch in log.launches()] == [1, 2]


def test_a_rejected_launch_raises_or_returns_its_status(driver, log, code):
    function = driver.load(code, scale(), 0)
    with pytest.raises(DriverError, match="LaunchKernel failed: refused by the stand-in"):
        driver.launch(function, 0, (1, 70000, 1, 128, 1, 1), 0, 0, ARGUMENTS)
    status = launch_prepared(driver, function, scale(), (1, 70000, 1))
    assert status and driver.describe(status) == f"refused by the stand-in ({status})"
    assert not log.launches()


def test_invalid_code_and_an_unknown_symbol_are_errors(driver, code):
    with pytest.raises(DriverError, match="ModuleLoadData failed"):
        driver.load(bytes(64), scale(), 0)
    with pytest.raises(DriverError, match="ModuleGetFunction failed"):
        driver.load(code, scale("other"), 0)


def test_memory_is_allocated_and_freed_on_a_stream(driver, log):
    driver.set_device(1)
    address = driver.allocate(2**33, STREAM)
    driver.free(address, STREAM)
    assert address == 0x7000000
    assert log.calls("allocate") == [{"call": "allocate", "device": 1, "size": 2**33, "stream": STREAM}]
    assert log.calls("free") == [{"call": "free", "device": 1, "address": address, "stream": STREAM}]


def test_host_memory_has_a_device_address_only_if_the_gpu_can_access_it(driver, monkeypatch):
    assert driver.device_address(2**40) == 2**40
    monkeypatch.setenv("STAND_IN_NO_HOST_MEMORY", "1")
    assert driver.device_address(2**40) is None
