"""`capture`, with a library that compiles HIP with clang, finds its modules by name, and calls them through ctypes."""

import os
import sys

import pytest

from tests.support.clang import CLANG, PRELUDE
from tests.support.project import Project, statuses

pytestmark = pytest.mark.slow

LIBRARY = """
import ctypes, os, subprocess, sys

HERE = os.path.dirname(__file__)
FOLDER = os.environ.get("MY_JIT_DIR", "jit")


def module(name):
    path = os.path.join(FOLDER, f"{name}.so")
    if not os.path.exists(path):
        os.makedirs(FOLDER, exist_ok=True)
        subprocess.run([sys.executable, f"{HERE}/generate.py", f"{FOLDER}/generated.h"], check=True)
        subprocess.run(["hipcc", "--no-such-flag", "-E", "/dev/null"])
        target = os.environ.get("MY_ARCH") or subprocess.check_output("offload-arch", text=True).strip()
        sources = [f"{HERE}/{name}.hip", f"-I{FOLDER}", f"--offload-arch={target}"]
        subprocess.run(["hipcc", "-shared", "-fPIC", *sources, "-o", f"{path}.new"], check=True)
        os.replace(f"{path}.new", path)
    return ctypes.CDLL(path)


def first(address):
    return module("norm").first(ctypes.c_void_p(address))


def norm(x):
    first(x.data_ptr())


def linked():
    subprocess.run(["cc", "-shared", "-lnowhere", "-o", f"{FOLDER}/linked.so"], check=True)


def checked(x):
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", os.path.expanduser("~/other.so")], input=b"")
    assert first(x.data_ptr()) == 7
"""
SOURCE = """
#include "generated.h"
#ifdef __HIP_DEVICE_COMPILE__
#include "tile.h"
#else
#define TILE 1
#endif
struct dim3 { unsigned x, y, z; };
extern "C" {
int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *) { return 0; }
__attribute__((weak)) void **__hipRegisterFatBinary(void *) { return 0; }
void __hipUnregisterFatBinary(void *) {}
void __hipRegisterFunction() {}
void __hipPopCallConfiguration() {}
__global__ void norm(int *x) {
  __attribute__((shared)) volatile int tile[TILE];
  tile[*x] = GAIN;
  *x = tile[x[1]];
}
int first(int *x) { return *x * GAIN; }
}
"""
GENERATOR = """
import os, sys
gain = open(os.path.join(os.path.dirname(__file__), "gain.txt")).read()
open(sys.argv[1], "w").write(f"#define GAIN {gain}\\n")
"""
HIPCC = f"""#!/bin/sh
case " $* " in *" -o "*) echo "$*" >> "$0.log";; esac
exec {CLANG} -O2 -nogpulib -nogpuinc -no-hip-rt -fuse-cuid=none "$@"
"""
ENTRY = '- {name: native, call: "my_ops:norm", args: ["int32[4]"], capture: {MY_JIT_DIR: "*.so"}%s}'
PROGRAM = """
import build_farm, ctypes, my_ops
try:
    print(my_ops.first(ctypes.addressof(value := ctypes.c_int(5))))
except build_farm.MissError as error:
    print(type(error).__name__, error)
"""


def write_library(project):
    project.write("my_ops/__init__.py", LIBRARY)
    project.write("my_ops/norm.hip", PRELUDE + SOURCE)
    project.write("my_ops/tile.h", "#define TILE 64\n")
    project.write("my_ops/generate.py", GENERATOR)
    project.write("my_ops/gain.txt", "3")
    project.write("bin/hipcc", HIPCC).chmod(0o755)
    project.manifest(ENTRY % "")


def with_compiler(project):
    return {"PATH": f"{project.folder}/bin:{os.environ['PATH']}"}


def build(project, *options, **keywords):
    """Return the report, and how many modules were compiled."""
    (log := project.folder / "bin/hipcc.log").write_text("")
    return project.build(*options, env=with_compiler(project), **keywords), len(log.read_text().splitlines())


@pytest.fixture(scope="module")
def _built(tmp_path_factory):
    write_library(project := Project(tmp_path_factory.mktemp("capture")))
    project.report, compiles = build(project)
    assert (statuses(project.report), compiles) == ({"native": "built"}, 1)
    return project


@pytest.fixture
def app(_built, project, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return project.copied_from(_built)


def served(app, *options, **env):
    return app.served(PROGRAM, *options, env={"PATH": "/nowhere"} | env)


def test_the_unmodified_library_finds_its_module_with_no_compiler(app):
    (variant,) = app.json("show", "demo")["variants"]
    assert [file["path"] for file in variant["files"]] == ["MY_JIT_DIR/norm.so"] and variant["host_code"]
    assert variant["resources"]["lds_bytes"] == 256
    assert "hipcc: Debian clang version 22" in app.run("show", "demo", "native").stdout
    assert served(app, "--allow-host-code", "--no-cpp-compiles").stdout == "15\n"
    variables = {"BUILD_FARM_RELEASE": "demo", "BUILD_FARM_ALLOW_HOST_CODE": "1", "PATH": "/nowhere"}
    assert app.python(f"import build_farm.startup\n{PROGRAM}", env=variables).stdout == "15\n"
    activated = f"import build_farm\nbuild_farm.activate('demo', allow_host_code=True)\n{PROGRAM}"
    assert app.python(activated, env={"PATH": "/nowhere"}).stdout == "15\n"


def test_check_does_not_run_the_restored_code(app):
    app.write("script.py", "import my_ops\nmy_ops.first(0)\nprint('returned')")
    options = ["--target", "gfx942", "--allow-host-code", "--no-cpp-compiles", "--", sys.executable, "script.py"]
    assert "returned" in app.run("check", "demo", *options, expect=2).stdout


def test_refused_or_stale_files_are_a_miss_that_the_policy_may_let_compile(app, hip):
    compiling = with_compiler(app) | {"MY_ARCH": "gfx942"}
    refused = served(app, **compiling).stdout
    assert refused.startswith("CompileRefusedError") and "--allow-host-code" in refused

    app.write("my_ops/tile.h", "#define TILE 32\n")
    app.write("my_ops/gain.txt", "4")
    assert "is stale: my_ops/tile.h changed" in served(app, "--allow-host-code", **compiling).stdout
    assert "my_ops/tile.h changed" in app.run("preflight", "demo", "--allow-host-code", expect=1).stdout
    assert served(app, "--allow-host-code", "--allow", "my_ops", **compiling).stdout == "20\n"
    assert "is stale" in served(app, "--allow-host-code", **compiling).stdout  # That module was not kept.

    (app.folder / "my_ops/tile.h").unlink()
    assert served(app, "--allow-host-code").stdout == "15\n"
    app.write("torch/version.py", "__version__ = '1.0'")
    app.write("torch/__init__.py", "")
    assert "and this is 1.0" in served(app, "--allow-host-code", PYTHONPATH=str(app.folder), **compiling).stdout


def test_a_moved_checkout_with_no_local_cache_compiles_nothing(app, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    app.write("notes.txt", "unrelated")
    report, compiles = build(app)
    assert (statuses(report), compiles, report["releases"]) == ({"native": "cached"}, 0, app.report["releases"])


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("my_ops/tile.h", "64", "32"),
        pytest.param("my_ops/gain.txt", "3", "4", marks=pytest.mark.slow),
        pytest.param("my_ops/__init__.py", '"-fPIC"', '"-fPIC", "-O0"', marks=pytest.mark.slow),
        pytest.param("bin/hipcc", "-O2", "-O0", marks=pytest.mark.slow),
    ],
)
def test_a_gpu_only_header_a_generators_input_a_flag_and_the_compiler_are_in_the_key(app, file, old, new):
    assert build(app)[1] == 0  # The local cache now knows this folder too.
    app.edit(file, old, new)
    report, compiles = build(app)
    assert (statuses(report), compiles) == ({"native": "built"}, 1)
    assert "changed MY_JIT_DIR/norm.so" in app.run("diff", app.report["releases"]["demo"], "demo").stdout


def test_a_program_whose_reads_are_unknown_is_captured_again_and_the_bytes_reproduce(app):
    app.edit(
        "my_ops/__init__.py", "        os.makedirs(", "        os.system('sed -n 1q /dev/null')\n        os.makedirs("
    )
    build(app)
    report, compiles = build(app)
    assert (statuses(report), compiles) == ({"native": "cached"}, 1)
    assert "not all of its inputs are known: it runs `sed`" in report["warnings"][0]["cause"]
    app.run("reproduce", "demo.yaml", env=with_compiler(app))


def test_each_target_has_its_own_files_and_serving_asks_the_driver(app, hip, monkeypatch):
    app.manifest(ENTRY % "", targets="gfx942, gfx950")
    build(app)
    script = "import os\nprint(b'gfx950' in open(os.environ['MY_JIT_DIR'] + '/norm.so', 'rb').read())"
    assert app.served(script, "--allow-host-code").stdout == "False\n"
    monkeypatch.setenv("STAND_IN_ARCH", "gfx950:sramecc+:xnack-")
    assert app.served(script, "--allow-host-code").stdout == "True\n"
    assert (
        app.python(f"import build_farm\nbuild_farm.activate('demo', allow_host_code=True)\n{script}").stdout == "True\n"
    )


def test_each_failure_names_its_cause_and_an_error_after_native_code_is_a_warning(project):
    write_library(project)
    project.write("my_ops/broken.hip", "\nint broken = missing;\n")
    project.manifest("""
        - {name: target, call: "my_ops:first", args: [0], capture: {MY_JIT_DIR: "*.so"}, env: {MY_ARCH: gfx950}}
        - {name: limit, call: "my_ops:first", args: [0], capture: {MY_JIT_DIR: "*.so"}, limits: {lds_bytes: 100}}
        - {name: pattern, call: "my_ops:first", args: [0], capture: {MY_JIT_DIR: "*.dll"}}
        - {name: syntax, call: "my_ops:module", args: [broken], capture: {MY_JIT_DIR: "*.so"}}
        - {name: link, call: "my_ops:linked", args: [], capture: {MY_JIT_DIR: "*.so"}}
        - {name: arguments, call: "my_ops:first", args: [0, 1], capture: {MY_JIT_DIR: "*.so"}}
        - {name: checked, call: "my_ops:checked", args: ["int32[4]"], capture: {MY_JIT_DIR: "*.so"}}
    """)
    report, _ = build(project, expect=1)
    messages = {item["name"]: item["failure"]["message"] for item in report["variants"] if "failure" in item}
    assert messages.pop("target") == "MY_JIT_DIR/norm.so cannot be used: it has code for gfx950, and none for gfx942"
    assert messages.pop("limit") == "LDS: needs 256 bytes; the manifest's limit is 100 (norm in MY_JIT_DIR/norm.so)"
    assert messages.pop("pattern") == "no file under $MY_JIT_DIR matches *.dll; it holds generated.h, norm.so"
    assert "broken.hip:2:14: error: use of undeclared identifier 'missing'" in messages.pop("syntax")
    assert "cannot find -lnowhere" in messages.pop("link")
    linked = project.run("build", "demo.yaml", "--only", "link", env=with_compiler(project), expect=1)
    assert "install that library" in linked.stdout
    assert "takes 1 positional argument" in messages.pop("arguments") and not messages
    assert [warning["cause"] for warning in report["warnings"]] == [
        "checked on gfx942 also compiles other.so, outside the captured folders",
        "checked on gfx942: the call raises AssertionError in checked, after using native code that a capture does "
        "not run",
    ]


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ("capture: {}", "`capture` is empty"),
        ("capture: {A: []}", "`A` is empty"),
        ('capture: {A: "../*.so"}', "invalid pattern '../*.so'"),
        ('capture: {PATH: "*"}', "cannot use the variable `PATH`"),
        ('capture: {A: "*"}, dynamic: [N]', "`dynamic` does not apply"),
        ("capture: MY_JIT_DIR", "`capture`"),
    ],
)
def test_an_invalid_capture_is_a_problem_at_its_line(project, keys, problem):
    project.manifest(f'- {{name: native, call: "my_ops:norm", {keys}}}')
    (found,) = project.problems()
    assert found.startswith("6: ") and problem in found


GENERATING = """
import ctypes, multiprocessing, os, subprocess, torch, triton, triton.language as tl

def compile_(path):
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", path], input=b"int first() { return 15; }", check=True)

if not os.path.exists(path := os.path.join(os.environ["MY_JIT_DIR"], "at import.so")):
    compile_(path)
first = ctypes.CDLL(path).first

@triton.jit
def fill(x):
    tl.store(x, 1)

def norm(x):
    fill[(1,)](x)
    multiprocessing.get_context("fork").Process().start()
"""


def test_a_module_that_compiles_its_own_text_at_import_is_stale_after_an_edit(tmp_path, monkeypatch):
    (tmp_path / "my tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "my tmp"))
    project = Project(tmp_path / "my project")
    project.write("my_ops.py", GENERATING)
    project.manifest(ENTRY % "")
    (warning,) = project.build()["warnings"]
    assert warning["cause"].endswith("it forks")
    script = "import build_farm\ntry:\n    import my_ops\n    print(my_ops.first())\n"
    script += "except build_farm.MissError as error:\n    print(error)"
    assert project.served(script, "--allow-host-code").stdout == "15\n"
    project.edit("my_ops.py", "15", "16")
    assert "is stale: my_ops.py changed" in project.served(script, "--allow-host-code").stdout
