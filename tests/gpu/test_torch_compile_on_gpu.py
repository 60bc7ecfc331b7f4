"""The torch.compile example is recorded, built and served, and gives the same bits."""

import sys

import pytest

from tests.support.project import REPOSITORY

pytestmark = pytest.mark.gpu

MODEL = [sys.executable, REPOSITORY / "manifests/torch_compile/model.py", "--backward"]


@pytest.mark.parametrize("shapes", [[], ["--dynamic", "--lengths", 64, 48, 48]], ids=["static", "dynamic"])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead", pytest.param("max-autotune", marks=pytest.mark.slow)])
def test_a_served_run_repeats_the_recorded_one(project, mode, shapes):
    def run(*command, **env):
        env["TORCHINDUCTOR_CACHE_DIR"] = str(project.folder / f"caches-of-{command[0]}")
        return project.run(*command, "--", *MODEL, "--mode", mode, *shapes, env=env).stdout

    recorded = run("record", "--to", "seen")
    project.manifest("- {name: seen, recording: seen}", targets="sm_90")
    assert not project.build()["warnings"]
    assert run("run", "demo", "--exact", "--allow-host-code", CC="/nowhere/cc", CXX="/nowhere/c++") == recorded
    assert not list(project.folder.glob("caches-of-run/**/*.ptx"))
