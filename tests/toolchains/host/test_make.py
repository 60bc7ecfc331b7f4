"""`capture`, with a library that runs make or a compiler at every start."""

import pytest

from tests.support.project import Project

pytestmark = pytest.mark.slow

LIBRARY = """
import ctypes, os, subprocess

HERE, FOLDER = os.path.dirname(__file__), os.environ["JIT_DIR"]

def made(goal, *settings):
    with open(f"{FOLDER}/Makefile", "w") as file:
        file.write(f"%.so:\\n\\t$(CC) -g -Werror -shared -fPIC -DGAIN=$(GAIN) $(CFLAGS) {HERE}/gain.c -o $@\\n")
    subprocess.run(["make", "-sB", "-j", "2", "-C", FOLDER, goal, *settings], check=True)
    return ctypes.CDLL(f"{FOLDER}/{goal}").gain(1)

def piped(gain):
    text = b"int gain() { return %d; }" % gain
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", f"{FOLDER}/piped.so"], input=text, check=True)
    return ctypes.CDLL(f"{FOLDER}/piped.so").gain()

def everything():
    made("gcc.so", "GAIN=3"), made("clang.so", "GAIN=4", "CC=clang-22"), piped(5)
"""
PROGRAM = """
import build_farm, os, ops

def attempt(function, *args):
    try:
        print(function(*args))
    except build_farm.MissError as error:
        print(str(error).partition(": ")[2].partition(" since")[0].partition(" from")[0])

attempt(ops.made, "gcc.so", "GAIN=3")
attempt(ops.made, "clang.so", "GAIN=4", "CC=clang-22")
attempt(ops.made, "gcc.so", "GAIN=6")
attempt(ops.made, "other.so", "GAIN=3")
attempt(ops.piped, 7)
os.environ["CFLAGS"] = "-DOTHER"
attempt(ops.made, "gcc.so", "GAIN=3")
"""


def build_in(folder):
    project = Project(folder)
    project.write("ops.py", LIBRARY)
    project.write("gain.c", "#include <assert.h>\nint gain(int n) { assert(n); return GAIN; }\n")
    project.manifest('- {name: native, call: "ops:everything", capture: {JIT_DIR: "*.so"}}')
    project.report = project.build()
    assert not project.report["warnings"]
    return project


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return build_in(tmp_path_factory.mktemp("make"))


def test_only_the_goals_and_variables_that_were_captured_are_served(app, tmp_path):
    done = app.served(PROGRAM, "--allow-host-code", "--no-cpp-compiles", env={"TMPDIR": str(tmp_path)})
    assert done.stdout.splitlines() == [
        "3",
        "4",
        "the command now has GAIN=6 and lacks GAIN=3",
        "cc builds other.so",
        "cc builds piped.so",
        "the command now has CFLAGS=-DOTHER",
    ]


def test_the_programs_other_subprocesses_run_as_without_a_release(app, tmp_path):
    (tmp_path / "Makefile").write_text("$(shell echo once >> runs)\nall:\n")
    script = f"import os, pickle\npickle.loads(pickle.dumps(os.system))('make -C {tmp_path}')"
    app.served(script, "--allow-host-code", env={"TMPDIR": str(tmp_path)})
    assert (tmp_path / "runs").read_text() == "once\n"


def test_the_digest_depends_on_no_folder(app, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert build_in(tmp_path / "elsewhere/café").report["releases"] == app.report["releases"]
