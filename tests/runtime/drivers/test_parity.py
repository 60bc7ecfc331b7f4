"""Our launcher and Triton's must pass the driver library the same code object, configuration and arguments."""

import os
import struct
from importlib.metadata import version

import pytest

from tests.support.project import REPOSITORY, Project
from tests.support.stand_ins import triton_backend

pytestmark = pytest.mark.triton
SUPPORT = REPOSITORY / "tests" / "support"

PRELUDE = """
import sys, torch, triton, types, build_farm
import launch_kernels as kernels, triton_on_stand_in
from triton.tools.tensor_descriptor import TensorDescriptor

triton_on_stand_in.install("cuda" if "sm_90" in sys.argv else "hip")
# The address that the stand-ins allocate.
triton.set_allocator(lambda size, alignment, stream: types.SimpleNamespace(data_ptr=lambda: 0x7000000))
release = build_farm.open_release(*sys.argv[1:3])

def both(entry, function, grid, *arguments, **config):
    function[grid](*arguments, **config)
    release.kernel(entry, **config)[grid](*arguments, stream=triton_on_stand_in.STREAM)
"""
EVERY_KIND = """
out, x, half = torch.zeros(16, dtype=torch.float64), torch.zeros(128, 128), torch.zeros(96, 80, dtype=torch.float16)
print(out.data_ptr(), x.data_ptr(), half.data_ptr())
for single in (0.1, 1e300):
    both("scalars", kernels.scalars, (3, 2), out, True, 100, -7, -300, 200, -(2**40) - 1, 2**63 + 1, 60000,
         4_000_000_001, 0.3, 1e-300, 3.14159, single, 1, None, (32, (x, -2.5)))
for cooperative in (False, True):
    both("copy", kernels.copy, (5, 4, 3), x, x, BLOCK=1024, launch_cooperative_grid=cooperative)
both("transpose", kernels.transpose, (1,), x, x, SIDE=128, num_warps=8)
for padding in ("zero", "nan"):
    descriptor = TensorDescriptor(half, [96, 72], [80, 1], [32, 64], padding)
    both("from_descriptor", kernels.from_descriptor, (3,), descriptor, half, ROWS=32, COLUMNS=64)
both("makes_descriptor", kernels.makes_descriptor, (3,), half, half, 96, ROWS=32, COLUMNS=64)
if sys.argv[3] in ("gfx1250", "sm_90"):
    both("cluster", kernels.copy, (5,), x, x, BLOCK=1024, num_ctas=2)
if sys.argv[3] == "sm_90":
    both("early_start", kernels.copy, (5,), x, x, BLOCK=1024, launch_pdl=True)
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("launches"))
    project.run("build", SUPPORT / "launch_kernels.yaml")
    return project.store


@pytest.fixture(scope="module")
def jit_env(tmp_path_factory):
    return {
        "PYTHONPATH": os.pathsep.join([str(SUPPORT), os.environ.get("PYTHONPATH", "")]),
        "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton-cache")),
        "TRITON_DISABLE_LINE_INFO": "1",
    }


def scalar_slots(printed):
    """The bytes of each argument of the first launch of EVERY_KIND."""
    out, x, _ = map(int, printed.split())
    values = [out, True, 100, -7, -300, 200, -(2**40) - 1, 2**63 + 1, 60000, 4_000_000_001]
    values += [0.3, 1e-300, 0x4049, 0.1, 32, x, -2.5, 0, 0]
    return [struct.pack(f"<{code}", value) for code, value in zip("Q?bihBqQHIedHfiQfQQ", values, strict=True)]


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1250"])
def test_every_kind_of_hip_launch_matches_tritons_launcher(project, hip, store, jit_env, target):
    env = jit_env | {"STAND_IN_ARCH": target}
    printed = project.python(PRELUDE + EVERY_KIND, "launches", store, target, env=env).stdout
    launches = hip.launches()
    assert len(launches) == (18 if target == "gfx1250" else 16)
    assert launches[1::2] == launches[::2]
    assert [launch["cooperative"] for launch in launches[4:8]] == [0, 0, 1, 1]
    assert launches[9]["lds"] > 0
    assert launches[-1]["cluster"] == (2 if target == "gfx1250" else 1)
    assert hip.slots(1) == scalar_slots(printed)


def test_every_kind_of_cuda_launch_matches_tritons_launcher(project, cuda, cuda_library, store, jit_env):
    env = jit_env | dict.fromkeys(["LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"], str(cuda_library.parent))
    # Older releases of Triton lack the workaround that small tensor maps need up to CUDA 13.1.
    has_workaround = "cuDriverGetVersion" in (triton_backend("nvidia") / "driver.c").read_text()
    env["STAND_IN_CUDA_VERSION"] = "13010" if has_workaround else "13020"
    printed = project.python(PRELUDE + EVERY_KIND, "launches", store, "sm_90", env=env).stdout
    launches, maps = cuda.launches(), cuda.calls("tensor_map")
    assert len(launches) == 20
    assert launches[1::2] == launches[::2]
    assert [launch["cooperative"] for launch in launches[4:8]] == [0, 0, 1, 1]
    assert (launches[17]["cluster"], launches[19]["early_start"]) == (2, 1)
    assert cuda.slots(1) == scalar_slots(printed)

    half = int(printed.split()[2])
    assert maps[1::2] == maps[::2]
    assert [(it["address"], it["shape"], it["strides"], it["box"], it["fill"]) for it in maps[1::2]] == [
        (half, [72, 96], [160], [64, 32], fill) for fill in (0, 1)
    ]
    for index, encoded in ((11, maps[1]), (13, maps[3])):
        tensor_map, *sizes = cuda.slots(index)[:5]
        # Bytes 8 to 16 hold the flag that the workaround clears.
        assert tensor_map[:8] + tensor_map[16:] == bytes.fromhex(encoded["bytes"][:16] + encoded["bytes"][32:])
        assert b"".join(sizes) == struct.pack("<iiqq", 96, 72, 80, 1)

    # A descriptor that the kernel makes lives in global scratch memory: 128 bytes for each of the 3 programs.
    assert [call["size"] for call in cuda.calls("allocate")] == [384]
    assert cuda.slots(15)[-2] == struct.pack("<Q", cuda.calls("free")[0]["address"])


def test_tdm_descriptors_match_tritons_launcher(project, hip, jit_env):
    blocks = [[16, 64], [2, 64]]
    if not version("triton").startswith("3.6."):
        blocks += [[128], [2, 4, 32], [2, 2, 4, 32], [2, 1, 2, 4, 32]]
    project.write(
        "layouts.py",
        f"""
        from triton.experimental.gluon import language as gl
        CASES = []
        for block in {blocks}:
            order = list(reversed(range(len(block))))
            CASES.append((block, gl.SwizzledSharedLayout(1, 1, 1, order)))
        CASES.append(([16, 64], gl.PaddedSharedLayout.with_identity_for([[64, 8]], [16, 64], [1, 0])))
        """,
    )
    types = project.python('import layouts\nfor b, l in layouts.CASES: print(f"tensordesc<fp16{b},{l!r}>")').stdout
    entry = '- {{name: tdm{}, kernel: "launch_kernels:from_tdm", signature: {{source: "{}"}}}}\n'
    project.manifest("".join(map(entry.format, range(99), types.splitlines())), targets="gfx1250")
    env = jit_env | {"STAND_IN_ARCH": "gfx1250"}
    project.build(env=env)
    script = """
import layouts
from triton.experimental.gluon.amd.gfx1250 import TensorDescriptor
for number, (block, layout) in enumerate(layouts.CASES):
    shape = [70001, 70003, 70005, 70007, 70008][-len(block):]
    strides = [800032, 700016, 600048, 500064, 1][-len(block):]
    both(f"tdm{number}", kernels.from_tdm, (1,), TensorDescriptor(torch.zeros(8).half(), shape, strides, block, layout))
"""
    project.python(PRELUDE + script, "demo", project.store, env=env)
    launches = hip.launches()
    assert len(launches) == 2 * len(blocks) + 2
    assert launches[1::2] == launches[::2]
