"""Unmodified FlyDSL programs on the HIP stand-in."""

import json
import sys

import pytest

import build_farm
from build_farm.model.errors import LaunchError
from build_farm.toolchains.flydsl.rocm import make_rocm
from tests.support.project import REPOSITORY

PROGRAM = """
import torch, fly

# At the same address in every process, so that launches can be compared byte for byte.
storage = torch._C._construct_storage_from_data_pointer(1 << 40, torch.device("cpu"), 4096)
x = torch.empty(0).set_(storage, 0, (4, 64))
fly.add(x[1], 0.5, 7, 2)
fly.add(x[2], 1.5, 9, STEP=2)
fly.host(x)
fly.host(x, address=8192)
fly.step(x[0], 5)
"""
NO_PICKLE = """
import sys

def refuse(event, arguments):
    assert event not in ("pickle.find_class", "subprocess.Popen"), (event, arguments)

import torch
sys.addaudithook(refuse)
"""
COUNTS = "\nimport build_farm\nprint(build_farm.counts())"


@pytest.fixture
def linker(tmp_path):
    return {"ROCM_PATH": str(make_rocm(tmp_path / "rocm", "7.0.0"))}


@pytest.mark.flydsl
def test_the_driver_gets_what_flydsls_own_jit_gives_it_with_no_linker_and_no_pickle(farm, rocm, linker, tmp_path):
    served = farm.served(NO_PICKLE + PROGRAM + COUNTS)
    ours = rocm.launches()
    # Two of the calls launch two kernels each.
    assert f"hits={len(ours) - 2}, inexact_hits=0, misses=1," in served.stdout
    assert "FAILED: fly:tuned on gfx950 failed when the release `demo` was built (resources)" in served.stdout
    assert not (tmp_path / "flydsl-cache").exists()

    (rocm.folder / "calls").unlink()
    farm.python(PROGRAM, env=linker | {"FLYDSL_GPU_ARCH": "gfx950", "FLYDSL_AUTOTUNE_CACHE_DIR": "winners"})
    # The stand-in takes the config that no GPU would.
    assert [launch for launch in rocm.launches() if launch["lds"] < 1 << 20] == ours
    assert [launch["symbol"] for launch in ours[2:4]] == ["boost_0", "fill_1"]
    assert (ours[3]["block"], ours[3]["lds"], ours[3]["stream"]) == ([128, 1, 1], 512, 77)


@pytest.mark.flydsl
def test_asking_for_the_target_does_not_start_hip_and_timing_can_be_forbidden(farm, rocm):
    script = """
        import build_farm, torch, fly
        from flydsl.runtime.device import get_rocm_arch
        from build_farm.runtime.drivers import libraries
        print(get_rocm_arch(), len(libraries._opened))
        try:
            fly.tuned(torch.zeros(64))
        except build_farm.MissError as error:
            print(error)
        """
    said = farm.served(script, "--no-autotune").stdout
    assert said.startswith("gfx950 0\n") and "autotuning is forbidden" in said
    assert not rocm.launches()


def test_tensors_factories_and_methods_in_misses_and_in_preflight(farm, rocm):
    farm.edit("elsewhere/helpers.py", "3.0", "4.0")
    script = """
        import build_farm, torch, fly
        build_farm.activate("demo")
        for call in (lambda: fly.add(torch.zeros(9), 1.0, 1, 3), lambda: fly.host(torch.zeros(4, 64))):
            try:
                call()
            except build_farm.MissError as error:
                print(type(error).__name__, error)
        """
    said = farm.python(script).stdout
    assert "MissError fly:add on gfx950 has no variant for this launch in `demo`" in said
    assert "`STEP` is 3, and was built as" in said and 'signature: {x: "tensor<fp32[?]>", amount: "fp32"' in said
    assert "StaleKernelError fly:make_pair.pair on gfx950 is stale: its source, a helper" in said
    assert not rocm.calls("load")
    findings = farm.json("preflight", "demo", expect=1)["findings"]
    assert {item["subject"]: item["status"] for item in findings if item["status"] != "ok"} == {
        "fly:make_pair.pair": "mismatch"
    }
    assert {"FlyDSL", "Triton", "fly:add", "fly:Stepper.run", "ops:scale"} < {item["subject"] for item in findings}
    with pytest.raises(LaunchError, match="has a host launcher, which only its compiler can run"):
        build_farm.open_release("demo", farm.store).kernel("add", STEP=1)


@pytest.mark.flydsl
def test_the_example_is_served_its_fallback_and_loads_nothing_after_preload(project, rocm, monkeypatch):
    folder = REPOSITORY / "manifests/flydsl"
    report = project.json("build", folder / "experts.yaml", "--target", "gfx1250", "--tag", "t")
    built = {v["config"]["tile_m"]: v["digest"] for v in report["variants"] if v["status"] != "dropped"}
    assert [v["config"]["direct_to_lds"] for v in report["variants"]] == [False, True, True, False]
    script = f"""
        import os, sys, build_farm
        print(build_farm.preload())
        os.environ["STAND_IN_FORBID_LOADS"] = "1"
        sys.path.append({str(folder)!r})
        import torch
        from example_experts import experts
        for tokens in (17, 200):
            experts(torch.zeros(8, tokens, 128), torch.zeros(8, 256, 128))
        """
    monkeypatch.setenv("STAND_IN_ARCH", "gfx1250")
    assert project.served(script, refs=["experts:t"]).stdout == "2\n"
    assert [(launch["digest"], launch["grid"]) for launch in rocm.launches()] == [
        (built[2], [4, 9, 8]),
        (built[4], [4, 50, 8]),
    ]


def test_a_recording_builds_the_code_objects_that_the_jit_made(farm, rocm, linker):
    said = farm.run(
        "record", "--to", "seen.jsonl", "--", sys.executable, farm.write("p.py", PROGRAM), env=linker
    ).stderr
    lines = list(map(json.loads, (farm.folder / "seen.jsonl").read_text().splitlines()))
    assert [line["kernel"] for line in lines if "unservable" in line] == ["fly:Stepper.run"] and "Stepper.run" in said
    farm.manifest("- {name: seen, recording: seen.jsonl, known_failures: {kernel: tuned, LDS: 1048576}}", "gfx950")
    report = farm.build()
    assert report["compiled"] == 0
    launched = {launch["digest"] for launch in rocm.launches()[:-1] if launch["lds"] < 1 << 20}
    assert {v["digest"] for v in report["variants"] if v["status"] == "cached"} == launched


@pytest.mark.flydsl
def test_a_program_is_recorded_built_and_checked_on_a_virtual_gpu(farm):
    program = "import torch, fly\nx = torch.empty(4, 64, device='cuda')\nfly.add(x[1], 0.5, 7, 2)\nfly.host(x)\n"
    command = ["--target", "gfx950", "--", sys.executable, farm.write("program.py", program)]
    farm.run("record", "--to", "virtual.jsonl", *command)
    farm.manifest("- {name: seen, recording: virtual.jsonl}", targets="gfx950", name="virtual", file="virtual.yaml")
    variants = farm.json("build", "virtual.yaml")["variants"]
    assert sorted(v["status"] == "dropped" for v in variants) == [False] * 4 + [True]
    farm.write("program.py", program + "fly.add(x[1], 0.5, 7, 9)")
    (miss,) = json.loads(farm.run("check", "virtual", "--json", *command, expect=1).stdout)["misses"]
    assert (miss["kernel"], miss["call_site"]) == ("fly:add", "program.py:5")
