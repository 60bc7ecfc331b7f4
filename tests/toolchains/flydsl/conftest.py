import pytest

from tests.support.project import REPOSITORY, SCALE, Project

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
    return project.copied_from(_farm)
