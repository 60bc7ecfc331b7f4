import json

import pytest

from tests.support.project import REPOSITORY, SCALE_ENTRY, statuses


def test_a_narrowed_build_never_moves_the_bare_name(built):
    whole = built.report["releases"]["demo"]
    part = built.build("--target", "SM_90", "--tag", "nvidia")["releases"]["demo"]
    assert len(built.build("--only", built.report["variants"][0]["id"])["variants"]) == 1
    assert (built.json("show", "demo")["digest"], built.json("show", "demo:nvidia")["digest"]) == (whole, part)
    assert built.json("show", part)["targets"] == ["sm_90"]
    built.build("--tag", "v1")
    assert built.json("show", "demo:v1")["digest"] == whole


def test_one_failure_among_several_manifests_moves_no_ref(built):
    built.edit("demo.yaml", "[64, 128]", "[64]")
    built.manifest(SCALE_ENTRY.replace("128", "100"), name="other", file="other.yaml")
    assert built.json("build", ".", expect=1)["releases"] == {}
    assert built.json("show", "demo")["digest"] == built.report["releases"]["demo"]
    built.edit("other.yaml", "100", "128")
    assert set(built.json("build", ".")["releases"]) == {"demo", "other"}


def test_the_store_comes_from_the_flag_then_the_environment(built):
    built.store.rename(built.folder / "moved")
    built.run("verify", env={"BUILD_FARM_STORE": "moved"})
    built.run("verify", "--store", "moved", env={"BUILD_FARM_STORE": "nowhere"})
    assert "no store at artifacts" in built.run("verify", expect=3).stderr


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("build missing.yaml", 2, "missing.yaml  cannot be read"),
        ("build demo.yaml --target gfx924", 2, "did you mean `gfx942`?"),
        ("build demo.yaml --only scal", 2, "did you mean `scale`?"),
        ("build demo.yaml --tag a/b", 2, "invalid tag"),
        ("build demo.yaml -j 0", 2, "-j cannot be 0"),
        ("build demo.yaml --timeout nan", 2, "--timeout cannot be nan"),
        ("build demo.yaml --bogus", 2, "No such option"),
        ("build demo.yaml --store ops.py", 3, "ops.py is neither a folder nor a complete bundle. Check the path"),
        ("show dmeo", 2, "did you mean `demo`?"),
        ("show ../demo", 2, "is not a ref"),
        ("verify --store .", 3, "no store at ."),
        ("export demo --to ops.py/out", 2, "cannot export"),
    ],
)
def test_bad_input_gets_its_exit_code_a_message_and_one_json_object(built, arguments, code, message):
    done = built.run(*arguments.split(), "--json", expect=code)
    assert message in done.stderr
    assert message in json.loads(done.stdout)["error"]["message"]


def test_a_kernels_message_is_escaped_in_a_log(project):
    project.kernels('@triton.jit\ndef k():\n    tl.static_assert(False, "\\x1b[2J\\n::error::boo ##[error]")')
    project.manifest('- {name: k, kernel: "ops:k"}')
    message = project.run("build", "demo.yaml", expect=1).stdout
    assert "\\x1b[2J" in message and "\x1b" not in message
    assert not any(line.strip().startswith("::") or "##[" in line for line in message.splitlines())


@pytest.mark.triton
def test_the_failing_example_shows_an_abort_and_an_overflow(project):
    report = project.json("build", REPOSITORY / "manifests/failing", expect=1)
    outcomes = [(v["name"], v["target"], v.get("failure", {}).get("kind")) for v in report["variants"]]
    assert outcomes == [
        ("timestamp", "gfx942", None),
        ("timestamp", "gfx1250", "crash"),
        ("deep_gemm", "gfx942", "resources"),
        ("deep_gemm", "gfx950", None),
    ]


@pytest.mark.triton
@pytest.mark.slow
def test_the_examples_build_and_a_program_launches_them(project, hip):
    report = project.json("build", REPOSITORY / "manifests")
    assert set(statuses(report)) >= {"rms_norm", "gemm", "scaled_gemm", "swiglu"}
    assert {variant["target"] for variant in report["variants"]} == {"gfx942", "gfx950", "gfx1250", "sm_90"}
    project.run("--device", "cpu", program=[REPOSITORY / "manifests/launch.py"])
    assert [launch["symbol"] for launch in hip.launches()] == [
        f"{name}_kernel" for name in ("rms_norm", "gemm", "scaled_gemm", "swiglu")
    ]
