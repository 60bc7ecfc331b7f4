import importlib.metadata
import json
import shutil
from pathlib import Path

import pytest

from build_farm import api
from build_farm.elf import read_object
from tests.support.project import REPOSITORY, Project, statuses

IS_FLYDSL_0_3 = importlib.metadata.version("flydsl").startswith("0.3")
LOAD_TO_LDS = (REPOSITORY / "tests/support/failing_flydsl_kernel.py").read_text()
MODES = ("fine", "idle", "large", "rejected", "tanh")
BAD = """
import flydsl.compiler as flyc
import flydsl.expr as fx

@flyc.kernel
def kernel(x: fx.Pointer, MODE: fx.Constexpr[str]):
    assert MODE != "rejected", "unsupported mode"
    x[0] = fx.math.tanh(x[1]) if fx.const_expr(MODE == "tanh") else x[1]

@flyc.jit
def launch(x: fx.Pointer, MODE: fx.Constexpr[str]):
    if fx.const_expr(MODE != "idle"):
        kernel(x, MODE).launch(grid=(1, 1, 1), block=(64, 1, 1), smem=400_000 * (MODE == "large"))
"""


def variants_named(report, name):
    return [variant for variant in report["variants"] if variant["name"] == name]


@pytest.mark.flydsl
def test_one_release_holds_both_toolchains_and_every_form_of_launch(farm):
    assert [v["config"] for v in variants_named(farm.report, "add")] == [{"STEP": 1}, {"STEP": 2}]
    assert [v["config"] for v in variants_named(farm.report, "listed")] == [{"threads": 256}]
    assert len({v["digest"] for v in variants_named(farm.report, "step")}) == 2
    host = {json.dumps(v["config"], sort_keys=True): v for v in variants_named(farm.report, "host")}
    assert {config: v["status"] for config, v in host.items()} == {
        '{"BLOCK": 64}': "built",
        '{"STEP": 4}': "built",
        '{"LDS": 1024}': "built",
        '{"LDS": 1048576}': "dropped",
        '{"lds": 512, "threads": 64, "waves_per_eu": 2}': "built",
        '{"lds": 512, "threads": 128, "waves_per_eu": 2}': "built",
    }
    pair = host['{"lds": 512, "threads": 128, "waves_per_eu": 2}']
    assert (pair["shapes"], pair["resources"]["threads"], pair["resources"]["lds_bytes"]) == ([{"M": "3..4"}], 128, 512)

    contents = api.export("demo", farm.folder / "out", store=farm.store)
    assert [toolchain.name for toolchain in contents.root.toolchains] == ["flydsl", "triton"]
    code = read_object((farm.folder / "out" / f"{pair['digest'][7:]}.hsaco").read_bytes())
    assert (code.target, sorted(code.entry_points)) == ("gfx950", ["boost_0", "fill_1"])
    launchers = [v.built.launch.launcher for s in contents.shards if s.kernel.toolchain == "flydsl" for v in s.variants]
    assert all("gpu.launch_func" in text and "ELF" not in text for text in launchers)


def test_paths_comments_and_environment_variables_do_not_change_the_release(farm):
    shutil.rmtree(farm.store)
    farm.edit("fly.py", "@flyc.kernel\ndef add", "# A comment, which moves every line.\n@flyc.kernel\ndef add")
    again = farm.build(env={"ARCH": "gfx942", "ROCM_PATH": "/nowhere", "FLYDSL_DEBUG_ENABLE_DEBUG_INFO": "1"})
    assert (again["releases"], again["compiled"]) == (farm.report["releases"], farm.report["compiled"])


@pytest.mark.slow
def test_a_constant_of_a_helper_in_another_folder_rebuilds_only_its_readers(farm):
    farm.edit("elsewhere/helpers.py", "3.0", "4.0")
    report = farm.build()
    assert [v["config"].get("threads") for v in report["variants"] if v["status"] == "built"] == [64, 128, 256]
    assert statuses(report)["add"] == "cached"


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("failures"))
    project.write("bad.py", BAD)
    launch = "kernel: 'bad:launch', signature: {x: '*fp32'}"
    entries = [f"- {{name: {mode}, {launch}, configs: {{MODE: {mode}}}, targets: gfx1250}}" for mode in MODES]
    project.write("abort.py", LOAD_TO_LDS)
    project.write("silent.py", LOAD_TO_LDS)
    project.edit("silent.py", "fx.rocdl.s_waitcnt(0)", "")
    args = "args: {src: 'fp32[64]', dst: '*fp32'}"
    entries += [f"- {{name: {name}, call: '{name}:launch', {args}}}" for name in ("abort", "silent")]
    project.manifest("\n".join(entries), targets="gfx950, gfx1250")
    report = api.build(project.folder / "demo.yaml", store=project.store)
    assert report.releases == {}
    return {(result.variant.name, result.variant.target.name): result for result in report.variants}


@pytest.mark.flydsl
@pytest.mark.parametrize(("name", "kind"), [("abort", "crash"), ("silent", "crash" if IS_FLYDSL_0_3 else "compile")])
@pytest.mark.slow
def test_a_load_that_the_target_lacks_is_named_whether_llvm_aborts_or_drops_it(failures, name, kind):
    failure = failures[name, "gfx1250"].failure
    assert (failure.kind, failures[name, "gfx1250"].builds_on) == (kind, ("gfx950",))
    assert "gfx1250 lacks llvm.amdgcn.raw.ptr.buffer.load.lds (raw_ptr_buffer_load_lds)" in failure.message
    assert ("Do not know how to expand this operator's operand!" in failure.message) == IS_FLYDSL_0_3
    assert "rocdl.raw.ptr.buffer.load.lds" in Path(failure.ir[0]).read_text() and failure.ir[0] in failure.remedy


@pytest.mark.flydsl
def test_each_failure_has_its_kind_and_does_not_affect_other_variants(failures):
    fine, idle, large, rejected, tanh = (failures[mode, "gfx1250"].failure for mode in MODES)
    assert fine is None and idle is None
    assert "LDS: needs 400,000 bytes; gfx1250 has 327,680" in large.message
    assert (rejected.kind, rejected.message) == ("source", "AssertionError: unsupported mode\nat bad.py:7")
    # FlyDSL prints an error, and returns an empty kernel.
    assert (tanh.kind, tanh.lacks) == ("compile", ("ftanh",))


def test_the_failing_example_names_the_shapes_and_the_missing_instruction(project):
    manifest = REPOSITORY / "manifests/flydsl/experts_abort.yaml"
    output = project.run("build", manifest, "--target", "gfx1250", expect=1).stdout
    assert "3 variants: 1 built, 0 cached, 2 failed" in output
    for phrase in ("example_experts:make_gemm.launch", "tokens=17..63", "tokens=64..256", "(raw_ptr_buffer_load_lds)"):
        assert phrase in output


def test_bad_entries_are_manifest_errors_with_their_lines(farm):
    farm.manifest(
        """
        - {name: a, kernel: "fly:add", signature: {x: "fp32[8]"}, configs: {STEP: 1}}
        - {name: b, kernel: "fly:add", signature: {x: "tensor<fp32[?]>"}, configs: {STEP: 1, wave_per_eu: 2}}
        - {name: c, kernel: "fly:make_pair.pair", signature: {x: "*fp32"}}
        - {name: d, kernel: "fly:make_pair.other", configs: {threads: 64}}
        - {name: e, call: "fly:add_kernel"}
        - {name: f, call: "fly:add", args: ["fp32[8]", 1.0, 1, 1], fallbacks: {STEPS: 2}}
        - {name: g, call: "fly:add", args: ["fp32[8]"]}
        """,
        targets="gfx950",
    )
    expected = [
        "6: `fp32[8]` is not a supported type for a FlyDSL argument",
        "did you mean `waves_per_eu`?",
        "8: make_pair needs `threads`",
        "9: make_pair makes no @flyc.jit function `other`",
        "10: `fly:add_kernel` is a kernel, not a host function",
        "did you mean `STEP`?",
        "missing a required argument: 'amount'",
    ]
    problems = farm.problems()
    assert len(problems) == len(expected) and all(map(str.__contains__, problems, expected)), problems
