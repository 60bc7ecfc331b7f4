"""Record under the JIT, build with no GPU, serve in exact mode: the driver must see the same launches."""

import os
import sys

import pytest

from tests.support.project import REPOSITORY

pytestmark = pytest.mark.triton
FOLDERS = [str(REPOSITORY / "tests/support"), str(REPOSITORY / "manifests/kernels")]


def shape_of(launch, hip, index):
    """Addresses differ from run to run, so keep only the argument slots that are too small to be one."""
    small = [slot for slot in hip.slots(index) if len(slot) < 8]
    return {key: value for key, value in launch.items() if key != "arguments"}, small


@pytest.mark.parametrize(
    ("program", "target"),
    [
        ("zoo", "gfx942"),
        ("zoo", "gfx1250"),
        pytest.param("layers", "gfx950", marks=pytest.mark.slow),
        pytest.param("layers", "gfx1250", marks=pytest.mark.slow),
    ],
)
def test_a_recorded_program_runs_on_its_release_as_it_did_under_the_jit(project, hip, program, target):
    command = ["--", sys.executable, REPOSITORY / f"tests/support/{program}.py", "cpu", "results.pt"]
    env = {"STAND_IN_ARCH": target, "PYTHONPATH": os.pathsep.join([*FOLDERS, os.environ.get("PYTHONPATH", "")])}
    jit = env | {"TRITON_CACHE_DIR": str(project.folder / "cache"), "TRITON_DISABLE_LINE_INFO": "1"}
    said = project.run("record", "--to", "seen.jsonl", *command, env=jit).stderr
    assert "No release can serve" not in said
    under_jit = len(hip.launches())

    # General variants triple the build, so one case has them.
    top = "" if (program, target) == ("zoo", "gfx942") else "generalize: false\n"
    project.manifest("- {name: seen, recording: seen.jsonl}", targets=target, top=top)
    project.edit("demo.yaml", "python_path: [.]", f"python_path: {FOLDERS}")
    assert project.build()["warnings"] == []

    bare = env | {"PATH": "", "HOME": "/nowhere", "TRITON_CACHE_DIR": str(project.folder / "empty")}
    project.run("run", "demo", "--exact", *command, env=bare)
    shapes = [shape_of(launch, hip, index) for index, launch in enumerate(hip.launches())]
    assert under_jit >= 11
    assert shapes[under_jit:] == shapes[:under_jit]
    assert not (project.folder / "empty").exists()
