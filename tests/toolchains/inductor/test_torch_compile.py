"""torch.compile from its recording to its launches, with the installed torch, on the HIP stand-in."""

import json
import os
import sys

import pytest

from tests.support.project import REPOSITORY, Project
from tests.support.stand_ins import Recorder

pytestmark = pytest.mark.slow

ON_STAND_IN = [sys.executable, REPOSITORY / "tests/support/inductor_on_stand_in.py", "hip"]
EXAMPLE = REPOSITORY / "manifests/torch_compile"
TRAINING = [EXAMPLE / "model.py", "--device", "cpu", "--backward", "--dynamic", "--lengths", 64, 48]
NO_COMPILERS = {"CC": "/nowhere/cc", "CXX": "/nowhere/c++"}


def run(project, *command, program, env=None, **options):
    """Run a program under a command of ours, with empty caches. Return its last line, and what it wrote."""
    caches = project.folder / f"caches-{os.urandom(4).hex()}"
    caches.mkdir()
    env = {"TORCHINDUCTOR_CACHE_DIR": str(caches), "TMPDIR": str(caches), "PYTHONWARNINGS": "ignore"} | (env or {})
    done = project.run(*command, "--", *program, env=env, **options)
    return json.loads(done.stdout.splitlines()[-1]), done


def shapes_of(launches):
    return [(launch["symbol"], launch["grid"], launch["block"]) for launch in launches]


@pytest.fixture(scope="module")
def _recorded(tmp_path_factory, hip_library):
    project, driver = Project(tmp_path_factory.mktemp("compiled")), Recorder(tmp_path_factory.mktemp("driver"))
    env = dict.fromkeys(["BUILD_FARM_HIP_LIBRARY", "TRITON_LIBHIP_PATH"], str(hip_library))
    env |= {"STAND_IN_DIR": str(driver.folder), "STAND_IN_ARCH": "gfx942"}
    env |= {"TORCHINDUCTOR_COMPILE_THREADS": "2", "FASTEST": "last"}
    counts, _ = run(project, "record", "--to", "seen", program=[*ON_STAND_IN, *TRAINING], env=env)
    assert counts["timed"] > 0
    project.manifest("- {name: seen, recording: seen}")
    (project.folder / "torch").mkdir()
    project.write("torch/__init__.py", "raise ImportError('the build must not need torch')")
    project.report, project.launches = project.build(), shapes_of(driver.launches())
    (project.folder / "torch").rename(project.folder / "no-torch")
    return project


@pytest.fixture
def recorded(_recorded, project, hip):
    project.launches = _recorded.launches
    return project.copied_from(_recorded)


def test_graph_entries_and_winners_repeat_the_recorded_launches_with_no_compiler_and_no_timing(recorded, hip):
    command = ["run", "demo", "--exact", "--allow-host-code"]
    counts, done = run(recorded, *command, program=[*ON_STAND_IN, *TRAINING], env=NO_COMPILERS)
    assert counts["timed"] == 0 and counts["graph_hits"] == [2, 1] and not done.stderr
    assert shapes_of(hip.launches()) == recorded.launches
    built = {variant["digest"] for variant in recorded.report["variants"] if variant["kernel"] != "host-code:inductor"}
    assert {launch["digest"] for launch in hip.launches()} == built  # So no config that lost was built.


def test_untrusted_graph_entries_are_refused_and_the_kernels_are_still_served(recorded, hip):
    counts, done = run(recorded, "run", "demo", "--exact", program=[*ON_STAND_IN, *TRAINING], env=NO_COMPILERS)
    assert counts["timed"] == 0 and counts["graph_hits"] == [0, 0] and "--allow-host-code" in done.stderr
    assert shapes_of(hip.launches()) == recorded.launches


def test_preflight_names_the_setting_that_would_make_the_graph_entries_miss(recorded):
    env = {"TORCHINDUCTOR_SHAPE_PADDING": "0"}
    said = recorded.run("preflight", "demo", "--allow-host-code", env=env, expect=1).stdout
    assert "they would miss: torch._inductor.config.shape_padding is False, and was recorded as True" in said
    assert said.count("generated kernels") == 1


MISSES = """
import build_farm, torch, triton, triton.language as tl
from model import make_model

def attempt(function, *inputs, **options):
    torch._dynamo.reset()
    try:
        torch.compile(function, **options)(*inputs)
        print("ran")
    except Exception as error:
        print(str(error).partition("\\n")[0])

@triton.jit
def plain(x):
    tl.store(x, 1)

def breaks_the_graph(x):
    plain.run(x, grid=(1,), warmup=False, num_ctas=1)

x = torch.ones(2**16)
attempt(make_model("cpu"), torch.arange(64), options={"epilogue_fusion": False})
attempt(lambda x: x.sin(), x, options={"cpu_backend": "cpp"})
frames = torch._dynamo.utils.counters["frames"]
frames.clear()
attempt(breaks_the_graph, x)
print(frames["total"])
build_farm.activate("demo", on_miss="compile", no_autotune=True)
attempt(lambda x: x.cos(), x)
build_farm.activate("demo", on_miss="error", allow=["torch._inductor"])
attempt(lambda x: x.cos(), x)
"""


def test_each_miss_says_why_and_an_allowed_kernel_compiles(recorded):
    program, env = [*ON_STAND_IN, recorded.write("p.py", MISSES)], {"PYTHONPATH": str(EXAMPLE)}
    counts, done = run(recorded, "run", "demo", "--allow-host-code", "--miss-log", "gaps", program=program, env=env)
    other_shapes, cpp, launch, frames, timing, allowed, _ = done.stdout.splitlines()
    assert "is stale: it differs from each kernel of that name" in other_shapes
    assert "torch._inductor.config.epilogue_fusion is False, and was recorded as True" in done.stderr
    assert "would generate and compile a C++ kernel" in cpp and "--allow torch._inductor" in cpp
    assert launch.endswith("plain on gfx942 is not in `demo`.") and frames == "1"  # Dynamo traced none of ours.
    assert "would time triton_poi_fused_cos_0 on gfx942, and autotuning is forbidden" in timing
    assert allowed == "ran" and counts["allowed"] == 1
    assert "only `record` can keep it" in (recorded.folder / "gaps").read_text()


def test_a_cpp_kernel_is_recorded_and_served_with_no_compiler(project, hip):
    script = """
        import torch._inductor.cpu_vec_isa
        torch._inductor.cpu_vec_isa.valid_vec_isa_list = list  # It would test the compiler for half a minute.
        print(torch.compile(lambda x: x * 2 + 1)(torch.arange(3)).tolist())
    """
    program = [sys.executable, project.write("p.py", script)]
    env = {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}
    assert run(project, "record", "--to", "seen", program=program, env=env)[0] == [1, 3, 5]
    project.manifest("- {name: seen, recording: seen}")
    project.build()
    assert run(project, "run", "demo", "--allow-host-code", program=program, env=env | NO_COMPILERS)[0] == [1, 3, 5]
