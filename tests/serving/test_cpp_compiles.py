"""`record` lists the C++ compiles that a program starts, and `run --no-cpp-compiles` refuses them."""

import sys

import pytest

from tests.support import synthetic

JIT = """
import os, subprocess

def native(function):
    return lambda how: function(build(how))

def build(how):
    subprocess.run(["cc", "--version"], stdout=subprocess.DEVNULL, check=True)
    words = ["cc", "-shared", "norm.c", "-o", os.path.join(os.environ.get("MY_JIT_DIR", "."), f"{how}.so")]
    if how == "popen":
        subprocess.run(words, check=True)
    elif how == "system":
        os.system(" ".join(words))
    else:
        os.waitpid(os.posix_spawnp("cc", words, os.environ), 0)
"""
PROGRAM = """
import build_farm, my_ops

for how in ("popen", "system", "spawn"):
    try:
        my_ops.rms_norm(how)
    except build_farm.CompileRefusedError as error:
        print(error)
"""
MODULES = ["popen.so", "spawn.so", "system.so"]


@pytest.fixture
def app(project):
    project.write("jit.py", JIT)
    project.write("my_ops.py", "import jit\n\n@jit.native\ndef rms_norm(how): ...\n")
    project.write("norm.c", "int norm;")
    project.write("script.py", PROGRAM)
    synthetic.release(project.store)
    return project


def modules(project):
    return sorted(path.name for path in project.folder.glob("*.so"))


@pytest.mark.parametrize("options", [(), ("--target", "gfx942")])
def test_record_lists_each_compile_and_no_probe(app, options):
    done = app.run("record", "--to", "run.jsonl", *options, "--", sys.executable, "script.py")
    listed = done.stderr.partition("C++ compile")[2].splitlines()[1:]
    assert listed == [f"  my_ops:rms_norm: cc builds {name} from norm.c" for name in MODULES]
    assert modules(app) == MODULES and "No release can serve" not in done.stderr


def test_the_option_refuses_each_and_names_the_module_and_the_entry(app):
    printed = app.served(PROGRAM, "--no-cpp-compiles").stdout
    assert modules(app) == [] and all(f"cc builds {name} from norm.c" in printed for name in MODULES)
    assert '  - name: popen\n    call: my_ops:rms_norm\n    capture: {MY_JIT_DIR: "*.so"}\n' in printed


def test_check_lists_them_as_misses(app):
    options = ["--target", "gfx942", "--no-cpp-compiles", "--json", "--", sys.executable, "script.py"]
    assert app.run("check", "demo", *options, expect=1).stdout.count("CompileRefusedError") == 3


@pytest.mark.parametrize(
    "options", [(), ("--no-cpp-compiles", "--allow", "my_ops"), ("--no-cpp-compiles", "--on-miss", "compile")]
)
def test_they_go_ahead_without_the_option_or_where_the_policy_permits(app, options):
    done = app.served(PROGRAM, *options)
    assert modules(app) == MODULES and ("compiling, because" in done.stderr) == ("--on-miss" in options)
