"""Who starts the driver, and in which process."""

import shutil

import pytest

from tests.support.stand_ins import compile_stand_in

pytestmark = pytest.mark.triton

# A torch that has a GPU, and that notes its start as the real one does.
TORCH = """
import sys, torch, triton
from build_farm.runtime.drivers import libraries

def start():
    torch.cuda._initialized = True
    return 0

torch.version.hip = "7.0"
torch.cuda.is_available = lambda: True
torch.cuda.current_device = torch._C._cuda_getDevice = start
torch._C._cuda_getCurrentRawStream = lambda device: 0
"""
# The real driver's start: it fails in a child of the process that made it.
ONCE = """
#undef cuInit
#include <unistd.h>
int start(unsigned);
int cuInit(unsigned flags) {
  static pid_t first;
  if (!first) first = getpid();
  return first == getpid() ? start(flags) : 3;
}
"""


def test_torch_knows_that_the_driver_has_started_exactly_when_it_would_under_the_jit(library):
    script = """
driver = triton.runtime.driver.active
print(type(driver).__name__, torch.cuda.is_initialized(), len(libraries._opened))
print(driver.get_current_target().arch, torch.cuda.is_initialized())
"""
    expected = library.python(TORCH + script, env={"TRITON_CACHE_DIR": "cache"}).stdout
    assert library.served(TORCH + script).stdout == expected == "HIPDriver False 0\ngfx942 True\n"


def test_a_child_that_is_forked_after_the_driver_started_gets_the_target(library, tmp_path):
    source = tmp_path / "once.c"
    source.write_text(ONCE)
    driver = compile_stand_in("cuda_stand_in.c", "nvidia", tmp_path / "libcuda.so.1", "-DcuInit=start", source)
    script = f"""
        import ctypes, os, triton
        ctypes.CDLL("{driver}").cuInit(0)
        if not os.fork():
            print(triton.runtime.driver.active.get_current_target().arch, ctypes.CDLL("{driver}").cuInit(0))
        else:
            os.wait()
    """
    env = {"BUILD_FARM_CUDA_LIBRARY": str(driver), "BUILD_FARM_HIP_LIBRARY": ""}
    assert library.served(script, env=env).stdout == "90 3\n"


@pytest.mark.parametrize("place", ["loaded", "variable", "wheel", "torch", "rocm"])
def test_hip_is_found_where_triton_finds_it_and_is_loaded_once(project, hip, hip_library, place):
    names = {"loaded": "a", "variable": "b", "wheel": "c", "torch": "torch/lib", "rocm": "rocm/lib"}
    paths = {name: project.folder / folder / "libamdhip64.so" for name, folder in names.items()}
    present = list(names)[list(names).index(place) :]
    for name in present:
        paths[name].parent.mkdir(parents=True)
        shutil.copy(hip_library, paths[name])
    project.write("torch/__init__.py", "raise SystemExit('torch was imported')")
    if "wheel" in present:
        project.write("rocm_sdk.py", f"def find_libraries(name): return ['{paths['wheel']}']")
    script = f"""
        import ctypes
        from build_farm.runtime.drivers.libraries import find_driver
        if {"loaded" in present}:
            ctypes.CDLL("{paths["loaded"]}")
        find_driver()
        print(*{{line.split()[-1] for line in open("/proc/self/maps") if "libamdhip64" in line}})
    """
    variable = str(paths["variable"]) if "variable" in present else ""
    env = {"BUILD_FARM_HIP_LIBRARY": "", "TRITON_LIBHIP_PATH": variable, "ROCM_PATH": str(project.folder / "rocm")}
    assert project.python(script, env=env).stdout == f"{paths[place]}\n"
