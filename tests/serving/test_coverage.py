"""`generalize` and `dynamic`: launches that nobody listed are served, and never by a guess."""

import json
import struct

import pytest

from tests.support.project import PRELUDE, REPOSITORY, Project

pytestmark = pytest.mark.triton

KERNELS = """
@triton.jit
def rows(x, stride_x, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + (n + at) * stride_x, n, mask=at < n)

@triton.jit
def spread(tile, TILES, DIES: tl.constexpr = 8):
    tall = TILES % DIES
    tall = DIES if tall == 0 else tall
    return tile % DIES * ((TILES - 1) // DIES) + tall + TILES * 4

@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], [], do_bench=lambda *a, **k: [1] * 3)
@triton.heuristics({"TILES": lambda args: triton.cdiv(args["n"], args["BLOCK"])})
@triton.jit(repr=lambda kernel: "tiles_{TILES}_{BLOCK:d}".format(**kernel.constants))
def tiles(x, n, TILES: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(x + spread(tl.program_id(0), TILES) + tl.arange(0, BLOCK), n)

@triton.jit
def unit(x, step):
    tl.store(x + tl.arange(0, 64 * step), 0)

def host(x):
    tiles[(1,)](x, x.numel())
"""
ENTRIES = """
- {name: seen, recording: seen.jsonl}
- {name: tiles, call: "ops:host", args: ["fp32[N]"], shapes: {N: 2..2048}, dynamic: [TILES], generalize: true}
- {name: unit, kernel: "ops:unit", signature: {x: "*fp32:16:small", step: 1}, generalize: true}
"""
LINE = {"format": 1, "kernel": "ops:rows", "target": "gfx942", "config": {"BLOCK": 1024}}
LINE["signature"] = {"x": "*fp32:16:small", "stride_x": 1, "n": "i32:16"}


@pytest.fixture(scope="module")
def _covered(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("covered"))
    project.kernels(KERNELS)
    project.write("fake.py", (REPOSITORY / "tests/support/tensors.py").read_text())
    project.write("seen.jsonl", json.dumps(LINE))
    project.manifest(ENTRIES)
    project.report = project.build()
    return project


@pytest.fixture
def covered(_covered, project, hip):
    return project.copied_from(_covered)


def launched(project, hip, name):
    """The variant of each launch, among those of one entry."""
    variants = {v["digest"]: v for v in project.report["variants"] if v["name"] == name and "digest" in v}
    return [variants[launch["digest"]] for launch in hip.launches()]


def test_a_recording_serves_any_launch_of_its_config_from_the_closest_variant(covered, hip):
    calls = ["Tensor(), 1, 32", "Tensor(size=2**31), 1, 32", "Tensor(), 1, 17", "Tensor(address=4), 3, 1"]
    program = PRELUDE + "".join(f"ops.rows[(1,)]({call}, 1024)\n" for call in calls)
    covered.served(program, "--miss-log", "slow.jsonl", "--log-inexact")
    assert [v["general"] for v in launched(covered, hip, "seen")] == [None, "common", "layout", "none"]
    assert hip.slots(3)[1:3] == [struct.pack("<i", 3), struct.pack("<i", 1)]
    covered.served(program, "--miss-log", "none.jsonl")
    assert not (covered.folder / "none.jsonl").exists()

    covered.manifest(
        "- {name: a, recording: seen.jsonl}\n- {name: b, recording: slow.jsonl}", top="generalize: false\n"
    )
    # The second launch was of just the variant that the JIT would compile, so it is not in the log.
    assert len(covered.build()["variants"]) == 3
    covered.served(program.replace("size=2**31", ""), "--exact")


def test_a_general_variant_that_fails_is_a_warning_and_its_launches_are_plain_misses(covered):
    (warning,) = covered.report["warnings"]
    assert "general variant of unit on gfx942" in warning["cause"] and "`step`" in warning["cause"]
    assert {v.get("dropped_by") for v in covered.report["variants"] if v["name"] == "unit"} == {None, "generalize"}
    assert covered.served(PRELUDE + "attempt(ops.unit[(1,)], Tensor(), 2)").stdout.startswith("MissError")


def test_a_dynamic_constexpr_is_passed_under_heuristics_autotune_and_a_repr(covered, hip):
    listed = [v for v in covered.report["variants"] if v["name"] == "tiles" and not v["general"]]
    # Two configs, with a multiple of 16 or not. From 2^29 tiles on, four times their number may overflow.
    assert len(listed) == 4 and all(v["dynamic"] == {"TILES": [1, 2**29 - 1]} for v in listed)
    body = "ops.tiles[(1,)](Tensor(address=4), 10**6 + 1)\nprint(build_farm.counts())\n"
    body += "for count in (0, 2**29, True):\n    attempt(ops.tiles.fn.fn[(1,)], Tensor(), 17, count, 64)\n"
    said = covered.served(PRELUDE + body).stdout
    assert hip.launches()[0]["symbol"] == "tiles_dynamic_64"
    assert hip.slots(0)[1:3] == [struct.pack("<i", 10**6 + 1), struct.pack("<i", 15626)]
    assert "hits=0, inexact_hits=1, misses=0" in said
    for count in (0, 2**29, True):
        assert f"`TILES` is {count}, and was built as i32:1..536870911" in said
    assert "MissError" in covered.served(PRELUDE + "attempt(ops.tiles[(1,)], Tensor(), 64)", "--exact").stdout


def test_the_loader_takes_a_dynamic_constexpr_with_the_config_or_with_the_launch(covered, hip):
    body = """
release = build_farm.open_release("demo")
release.kernel("tiles", BLOCK=64, TILES=5)[(1,)](Tensor(), 17)
kernel = release.kernel("tiles", BLOCK=64)
kernel[(1,)](Tensor(), 17, TILES=6)
for count in (7, 7, 7, 0, 2**29):
    attempt(kernel[(1,)], Tensor(), 17, count)
attempt(kernel[(1,)], Tensor(), 17)
"""
    said = covered.python(PRELUDE + body).stdout
    assert [hip.slots(at)[2] for at in range(len(hip.launches()))] == [struct.pack("<i", n) for n in (5, 6, 7, 7, 7)]
    assert said.count("NoVariantError") == 2 and "is missing the argument `TILES`" in said


@pytest.mark.slow
def test_plan_advises_and_every_report_says_what_is_covered(covered, hip):
    covers = "2 of 2 configs for any shape and alignment; TILES from 1 to 536,870,911"
    assert covers in covered.run("plan", "demo.yaml").stdout
    assert covers in covered.run("show", "demo", "--html", "page.html").stdout
    assert covers in (covered.folder / "page.html").read_text()
    assert covered.run("preflight", "demo", "--python-path", ".", "--fail-on-unchecked").returncode == 0
    assert covered.run("reproduce", "demo.yaml", "--sample", 3, "--seed", 1).returncode == 0

    covered.run("tag", "demo", "demo:old")
    sizes = (
        '- {name: rows, kernel: "ops:rows", signature: {x: "*fp32:small", stride_x: i32, n: i32}, matrix: {BLOCK: %s}}'
    )
    traced = '- {name: tiles, call: "ops:host", args: ["fp32[N]"], shapes: {N: 64..1024 step 64}}\n'
    covered.manifest(traced + sizes % [16, 32, 64, 128])
    said = covered.run("plan", "demo.yaml").stdout
    assert "`dynamic: [TILES]` in this entry, which leaves 2 of 24 variants" in said and "dynamic: [BLOCK]" not in said
    assert "With the `dynamic` lines above, 6 of 28 variants would remain." in said
    assert "misses  another alignment, size or value of x, n; other values of TILES, BLOCK" in said
    covered.manifest(traced.replace("64..1024 step 64", "64"))
    covered.build()
    assert (
        f"covers 0 of 2 configs for any shape and alignment (was {covers})"
        in covered.run("diff", "demo:old", "demo").stdout
    )


# Each is the value that a kernel stores, with the values of its dynamic `N` that are safe, or why there are none.
ARITHMETIC = {
    "N + tl.program_id(0) * N": [0, 2**31 - 1],
    "N * N": [0, 2**15 - 1],
    "(N - 5) // 2": [5, 2**31 - 1],
    "(N - 100) % 7 if tl.program_id(0) else 0": [128, 2**31 - 1],
    "1000 // N": [1, 2**31 - 1],
    "1 << N": [0, 15],
    "tl.cdiv(N, 64) * 4096": [0, 2**24 - 1],
    "(9 if N > 3 else 4) * N": [0, 2**27 - 1],
    "N * 65536 * 65536": [0, 0],
    "tl.load(x) / N": [0, 2**31 - 1],
    "1 / N": "would compute in other types",
    "N * 0.1": "would compute in other types",
    "tl.load(x).to(tl.bfloat16) * N": "would compute in other types",
    "tl.load(x).to(tl.int8) + N": "would compute in other types",
    "(-N - 1) // 2": "may divide a negative number",
    "tl.sum(tl.arange(2, N))": "needs its value at compile time",
}


def test_only_values_at_which_python_and_c_agree_are_dynamic_and_an_error_names_the_line(project):
    kernel = "@triton.jit\ndef k%d(x, N: tl.constexpr):\n    tl.store(x, %s)\n"
    project.kernels("".join(kernel % pair for pair in enumerate(ARITHMETIC)))
    entry = '- {name: k%d, kernel: "ops:k%d", signature: {x: "*fp32:small"}, dynamic: N}\n'
    safe = {at: values for at, values in enumerate(ARITHMETIC.values()) if isinstance(values, list)}
    project.manifest("".join(entry % (at, at) for at in safe))
    assert [v["dynamic"]["N"] for v in project.json("plan", "demo.yaml")["variants"]] == list(safe.values())

    refused = {at: why for at, why in enumerate(ARITHMETIC.values()) if at not in safe}
    project.manifest("".join(entry % (at, at) for at in refused))
    for (at, why), problem in zip(refused.items(), project.problems(), strict=True):
        assert f"`N` of k{at} cannot be dynamic: ops.py:{5 + 3 * at} " in problem and why in problem

    project.manifest(entry.replace("dynamic: N", "dynamic: N, configs: [{N: 3}, {N: 5}, {N: 6}, {N: -1}]") % (2, 2))
    assert [v["config"] for v in project.json("plan", "demo.yaml")["variants"]] == [{"N": 3}, {}, {"N": -1}]
    project.manifest(entry.replace("dynamic: N", "dynamic: NN, configs: {N: 3}") % (2, 2))
    assert "did you mean `N`?" in project.problems()[0]
