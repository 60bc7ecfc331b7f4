"""A failed variant is left out of a release only under a rule that the user can see."""

import pytest

import build_farm
from tests.support.project import REPOSITORY
from tests.support.tensors import Tensor

pytestmark = pytest.mark.triton

KERNELS = """
@triton.jit
def fill(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 16, "not sixteen")
    for _ in tl.static_range(100000 if BLOCK == 8 else 1):
        tl.store(x + tl.arange(0, BLOCK), n)

def up_to_n(configs, named, **keywords):
    return [config for config in configs if config.kwargs["BLOCK"] <= named["n"]]

CONFIGS = [triton.Config({"BLOCK": block}, num_warps=32 if block == 32 else 4) for block in (16, 32, 64, 100, 128)]
tuned = triton.autotune(CONFIGS, [], {"early_config_prune": up_to_n})(fill)

def launch(x, n):
    tuned[(1,)](x, n)

def follow_up(x, n):
    launch(x, n)
    fill[(1,)](x, 1, tuned.best_config.kwargs["BLOCK"] * 16)
"""
CALL = '- {{name: t, call: "ops:{}", args: ["fp32[8]", N], shapes: {{N: {}}}}}'
FILL = """
- name: fill
  kernel: ops:fill
  signature: {x: "*fp32:16:small", n: i32}
"""


@pytest.fixture
def project(project):
    project.kernels(KERNELS)
    return project


def outcomes(report):
    return sorted((v["config"]["BLOCK"], v["status"], v.get("dropped_by")) for v in report["variants"])


def test_autotune_drops_what_the_jit_would_skip_and_lists_it(project):
    project.manifest(CALL.format("launch", 65))
    expected = [(16, "dropped", "autotune"), (32, "dropped", "autotune")]
    first = project.build()
    assert outcomes(first) == [*expected, (64, "built", None)]
    again = project.build()
    assert (again["compiled"], again["releases"]) == (0, first["releases"])
    said = project.run("build", "demo.yaml").stdout
    assert "dropped by `autotune`" in said and "not sixteen" in said and "threads: needs 2,048" in said
    assert len(project.json("show", "demo")["dropped"]) == 2
    project.manifest(FILL.replace("ops:fill", "ops:tuned") + "  exclude: {BLOCK: [100, 128]}")
    assert outcomes(project.build()) == [*expected, (64, "cached", None)]


def test_any_other_failure_or_a_shape_with_no_config_left_fails_the_build(project):
    project.manifest(CALL.format("launch", [33, 101]))
    report = project.build(expect=1)
    assert [status for _, status, _ in outcomes(report)] == ["failed", "failed", "built", "failed"]
    assert "no config of this @autotune is left" in str(report["variants"])


def test_host_code_that_reads_the_winner_is_traced_for_each(project):
    project.manifest(CALL.format("follow_up", 65))
    blocks = [variant["config"]["BLOCK"] for variant in project.json("plan", "demo.yaml")["variants"]]
    assert sorted(blocks) == [16, 32, 64, 256, 512, 1024]


def test_the_first_fallback_that_builds_takes_a_failed_configs_place(project, hip):
    project.manifest(FILL + "  configs: {BLOCK: 16}\n  fallbacks: [{BLOCK: 100}, {BLOCK: 64}, {BLOCK: 128}]")
    report = project.build()
    assert outcomes(report) == [(16, "dropped", "fallbacks"), (64, "built", None)]
    assert report["variants"][0]["substitute"]["config"] == {"BLOCK": 64}
    assert "instead BLOCK=64" in project.run("show", "demo").stdout
    assert project.build()["compiled"] == 0

    release = build_farm.open_release("demo", project.store)
    warmed = release.kernel("fill")
    for _ in range(3):  # Enough for it to have a launch plan.
        warmed[lambda meta: (640 // meta["BLOCK"],)](Tensor(), 5)
    for kernel in (warmed, release.kernel("fill", BLOCK=16)):
        with pytest.warns(UserWarning, match="falls back to BLOCK=64") as caught:
            kernel[(3,)](Tensor(), 5)
            kernel[(3,)](Tensor(), 5)
        assert [warning.filename for warning in caught] == [__file__]
    release.kernel("fill", BLOCK=64)[(2,)](Tensor(), 5)
    assert [(x["digest"], x["grid"][0]) for x in hip.launches()] == [
        (report["variants"][1]["digest"], n) for n in (10, 10, 10, 3, 3, 3, 3, 2)
    ]


def test_a_build_fails_if_every_fallback_does_and_a_timeout_is_never_dropped(project):
    project.manifest(FILL + "  configs: {BLOCK: 16}\n  fallbacks: {BLOCK: 100}")
    assert "the fallback BLOCK=100 fails too" in project.build(expect=1)["variants"][0]["failure"]["message"]
    project.manifest(FILL + "  configs: {BLOCK: 8}\n  fallbacks: {BLOCK: 64}\n  known_failures: {BLOCK: 8}")
    assert outcomes(project.build("--timeout", "1", expect=1)) == [(8, "failed", None)]


def test_insisting_on_a_known_failure_raises_the_builds_message_even_where_misses_may_compile(project, hip):
    project.write("clock.py", (REPOSITORY / "manifests/failing/clock.py").read_text())
    entry = '- {name: t, kernel: "clock:timestamp_kernel", signature: {out: "*i64:small"}, known_failures: {%s}}'
    project.manifest(entry % "target: gfx942", targets="gfx942, gfx1250")
    project.build(expect=1)
    project.manifest(entry % "trget: gfx1250", targets="gfx942, gfx1250")
    assert "did you mean `target`?" in project.problems()[0]
    project.manifest(entry % "target: gfx1250, kernel: timestamp_kernel", targets="gfx942, gfx1250")
    assert [variant["status"] for variant in project.build()["variants"]] == ["cached", "dropped"]
    project.write("fake.py", (REPOSITORY / "tests/support/tensors.py").read_text())
    script = """
        import build_farm, clock, fake
        for launch in (clock.timestamp_kernel[(1,)], build_farm.open_release("demo").kernel("t")[(1,)]):
            try:
                launch(fake.Tensor("int64"))
            except build_farm.KnownFailureError as error:
                print(error)
    """
    said = project.served(script, "--on-miss", "compile", env={"STAND_IN_ARCH": "gfx1250"}).stdout
    assert said.count("(crash): LLVM ERROR: Cannot select") == 2
