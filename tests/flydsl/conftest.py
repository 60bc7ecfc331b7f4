import os
import shutil

import pytest

from tests.support.project import REPOSITORY, SCALE, Project
from tests.support.stand_ins import compile_stand_in

ENTRIES = """
- name: add
  call: fly:add
  args: {x: "fp32[N]", amount: 0.5, blocks: N, STEP: [1, 2]}
  shapes: {N: 1..100}
- name: host
  call: ops:both
  args: {x: "fp32[M, 64]"}
  shapes: {M: 1..4}
- {name: step, call: "fly:step", args: ["fp32[64]", S], shapes: {S: [5, 6]}}
- name: listed
  kernel: fly:make_pair.pair
  signature: {x: "*fp32:16"}
  matrix: {threads: [32, 256]}
  exclude: {threads: 32}
"""
BOTH = """
import fly

def both(x):
    scale[(1,)](x, 64, BLOCK=64)
    fly.host(x)
"""


@pytest.fixture(scope="session")
def _farm(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("flydsl"))
    project.kernels(SCALE + BOTH)
    project.write("fly.py", (REPOSITORY / "tests/support/flydsl_kernels.py").read_text())
    project.write("elsewhere/helpers.py", "GAIN = 3.0\n\ndef boosted(value):\n    return value * GAIN\n")
    project.manifest(ENTRIES, targets="gfx950")
    project.report = project.build()
    return project


@pytest.fixture
def farm(_farm, project):
    """A copy of a project in which Triton and FlyDSL kernels are built for gfx950."""
    shutil.copytree(_farm.folder, project.folder, dirs_exist_ok=True)
    project.report = _farm.report
    return project


@pytest.fixture(scope="session")
def _rocm_library(tmp_path_factory):
    """FlyDSL's runtime is linked against this name and symbol version."""
    folder = tmp_path_factory.mktemp("rocm")
    (folder / "versions").write_text("hip_4.2 { global: *; };")
    flags = f"-Wl,-soname,libamdhip64.so.7,--version-script={folder / 'versions'}"
    return compile_stand_in("hip_stand_in.c", "amd", folder / "libamdhip64.so.7", flags)


@pytest.fixture
def rocm(_rocm_library, _recorder, monkeypatch, tmp_path):
    """Children see one gfx950, and no other part of ROCm."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(_rocm_library.parent), prepend=os.pathsep)
    monkeypatch.setenv("BUILD_FARM_HIP_LIBRARY", str(_rocm_library))
    monkeypatch.setenv("STAND_IN_ARCH", "gfx950:sramecc+:xnack-")
    monkeypatch.setenv("ROCM_PATH", "/nowhere")
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path / "flydsl-cache"))
    monkeypatch.setenv("FLYDSL_AUTOTUNE_CACHE_DIR", str(tmp_path / "flydsl-winners"))
    return _recorder
