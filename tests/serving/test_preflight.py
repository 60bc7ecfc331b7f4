import json
import shutil

import pytest
from msgspec.structs import replace

from build_farm import api
from build_farm.model.calls import Call, Collection, Operand
from build_farm.model.release import HostCall
from build_farm.model.variants import Specialization
from build_farm.serving.host_functions import names_library_code, replayable
from build_farm.toolchains.common.imports import import_object
from tests.support.project import READS_A_FILE, Project

pytestmark = pytest.mark.triton


def mismatches(library, *options, expect=1, **keywords):
    report = library.json("preflight", "demo", *options, expect=expect, **keywords)
    assert report["ok"] == (expect == 0)
    return {item["subject"]: item["detail"] for item in report["findings"] if item["status"] != "ok"}


def test_every_gpu_must_match(library):
    assert list(mismatches(library, env={"STAND_IN_ARCH": "gfx942,gfx950"})) == ["GPU 1"]
    assert "no GPU was found" in mismatches(library, env={"BUILD_FARM_HIP_LIBRARY": "/nowhere.so"})["GPU"]


def test_changed_and_missing_sources_are_named(library):
    library.edit("consts.py", "2", "3")
    library.edit("ops.py", "def scale", "def renamed")
    details = mismatches(library)
    assert list(details) == ["ops:reads", "ops:scale"]
    assert details["ops:reads"].startswith("stale") and "no such kernel" in details["ops:scale"]
    (library.folder / "ops.py").unlink()
    assert "cannot be imported" in mismatches(library)["ops:tuned"]
    assert mismatches(library, "--no-sources", expect=0) == {}


def test_another_triton_is_named(library):
    library.write("other/sitecustomize.py", "import triton\ntriton.__version__ += '.1'")
    assert ".1; the release was built with" in mismatches(library, "--python-path", "other")["Triton"]


def test_a_setting_under_which_launches_would_miss_is_named(library):
    env = {"TRITON_F32_DEFAULT": "ieee", "TRITON_DEBUG": "1"}
    detail = mismatches(library, env=env)["ops:scale"]
    assert "TRITON_F32_DEFAULT" in detail and "TRITON_DEBUG" in detail
    library.edit("consts.py", "GAIN", "import triton\ntriton.knobs.amd.use_buffer_ops = False\nGAIN")
    findings = library.json("preflight", "demo", "--fail-on-unchecked")["findings"]
    assert "AMDGCN_USE_BUFFER_OPS, which changes only its speed" in findings[-1]["detail"]


MADE_AT_RUN_TIME = """
import importlib.util, sys, tempfile

class Holder:
    def __init__(self, kernel):
        self.launch = kernel[(1,)]

@Holder
@triton.jit
def wrapped(x):
    tl.store(x, 1)

@triton.jit
def scoped(x):
    tl.store(x, 2)

@triton.jit
def rescoped(x):
    tl.store(x, 3)

def make_other():
    @triton.jit
    def other(x):
        tl.store(x, 4)

    return other

def make(value):
    VALUE = tl.constexpr(value + 100)

    @triton.jit
    def closure(x):
        tl.store(x, VALUE)

    return closure

def generate():
    with tempfile.NamedTemporaryFile("w", suffix=".py", delete=False) as file:
        file.write("import triton\\nimport triton.language as tl\\n@triton.jit\\ndef made(x):\\n    tl.store(x, 7)\\n")
    spec = importlib.util.spec_from_file_location("generated", file.name)
    spec.loader.exec_module(sys.modules.setdefault("generated", importlib.util.module_from_spec(spec)))
    return sys.modules["generated"].made

def host(x, N, A):
    wrapped.launch(x)
    make(10 * N + A)[(1,)](x)
    make_other()[(1,)](x)
    fill[(1,)](x, 0), fill[(1,)](x, 1)
    generate()[(1,)](x)
    with triton.knobs.language.scope():
        triton.knobs.language.fp32_default = "ieee"
        scoped[(1,)](x)
        triton.knobs.language.fp32_default = "tf32x3"
        rescoped[(1,)](x)
"""


@pytest.fixture(scope="module")
def _traced(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("traced"))
    project.kernels(MADE_AT_RUN_TIME + READS_A_FILE, "lib/ops.py")
    project.write("limit.txt", "8")
    project.manifest(
        "- {name: all, call: 'lib/ops.py:host', args: {x: 'fp32[8]', N: N, A: A}, shapes: {N: [1, 2], A: [3, 4]}}"
    )
    project.write("report.json", json.dumps(project.build()))
    return project


@pytest.fixture
def traced(_traced, tmp_path, hip):
    return Project(shutil.copytree(_traced.folder, tmp_path / "copy"))


def test_wrapped_generated_and_scoped_kernels_are_confirmed_unless_their_source_or_ir_changed(traced):
    for old, new in [("x, 1)", "x, 5)"), ("x, 4)", "x, 6)"), ('"tf32x3"', '"ieee"')]:
        traced.edit("lib/ops.py", old, new)
    traced.write("limit.txt", "7")
    details = mismatches(traced, "--python-path", "lib", env={"AMDGCN_USE_BUFFER_ATOMICS": "0"})
    assert details.pop("ops:rescoped") == "its host function launches it with another TRITON_F32_DEFAULT here"
    assert {name: detail[:5] for name, detail in details.items()} == dict.fromkeys(
        ["ops:fill", "ops:other", "ops:wrapped"], "stale"
    )


def test_with_no_folder_to_write_in_they_are_left_unchecked(traced, monkeypatch):
    monkeypatch.chdir(traced.folder)
    monkeypatch.setattr("tempfile.tempdir", str(traced.folder / "absent"))
    left = {item.subject: item for item in api.preflight("demo", python_path=["lib"]) if item.status != "ok"}
    assert {name: item.status for name, item in left.items()} == dict.fromkeys(
        ["generated:made", "ops:closure", "ops:other", "ops:rescoped", "ops:scoped"], "unchecked"
    )
    assert "TRITON_F32_DEFAULT=ieee" in left["ops:scoped"].detail and "no worker can run" in left["ops:scoped"].detail


def test_a_variants_settings_are_shown(traced):
    for report in (json.loads((traced.folder / "report.json").read_text()), traced.json("show", "demo")):
        settings = {item["kernel"]: item["settings"] for item in report["variants"] if item["settings"]}
        assert settings == {
            "ops:scoped": {"TRITON_F32_DEFAULT": "ieee"},
            "ops:rescoped": {"TRITON_F32_DEFAULT": "tf32x3"},
        }
    assert traced.run("show", "demo", "--html", "page.html").stdout.count("with TRITON_F32_DEFAULT=ieee") == 1
    assert '["TRITON_F32_DEFAULT","ieee"]' in (traced.folder / "page.html").read_text()


def test_what_is_left_unchecked_fails_only_with_the_flag(traced):
    traced.edit("lib/ops.py", "def host", "def renamed")
    traced.write("lib/generated.py", "")
    assert len(mismatches(traced, "--python-path", "lib", expect=0)) == 5
    said = traced.run("preflight", "demo", "--python-path", "lib", "--fail-on-unchecked", expect=1).stdout
    assert said.endswith("Not ready: 5 of these could not be checked.\n")


def test_no_function_of_a_library_is_replayed_or_resolved():
    ours, call = "tests.support.project:statuses", Call((), {}, (), False, {})
    assert replayable(HostCall(ours, call), import_object) == HostCall(ours, call)
    for name in ("os:getcwd", "triton:cdiv", "tests.support.project:os.getcwd", "tests.support.project:Path"):
        argument = Collection("list", {"0": Operand("ref", name)})
        assert replayable(HostCall(name, call), import_object) is None
        assert replayable(HostCall(ours, replace(call, positional=((argument,),))), import_object) is None
    constants = [{"ref": ours}, {"ref": ours, "fields": {}}, [{"ref": "os:getcwd"}]]
    refused = [names_library_code(Specialization((), {"a": value}), import_object) for value in constants]
    assert refused == [False, True, True]
