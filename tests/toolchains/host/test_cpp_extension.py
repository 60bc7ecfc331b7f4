"""torch's `cpp_extension` through `capture`. It runs ninja at every start, however much is built already."""

import pytest

# It includes none of torch's headers, which take half a minute to compile.
LIBRARY = '''
import os
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <Python.h>
static PyObject *answer(PyObject *, PyObject *) { return PyLong_FromLong(VALUE * %s); }
static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "inline", 0, -1, methods};
PyMODINIT_FUNC PyInit_inline() { return PyModule_Create(&definition); }
"""

def answer(factor=2, value=21):
    return load_inline("inline", SOURCE % factor, extra_cflags=[f"-DVALUE={value}"], no_implicit_headers=True).answer()
'''
PROGRAM = """
import build_farm, my_ext
from torch.utils import cpp_extension

for arguments in [(), (3,), (2, 22)]:
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()  # As in a new process.
    try:
        print(my_ext.answer(*arguments))
    except build_farm.MissError as error:
        print(type(error).__name__, error)
"""


@pytest.mark.slow
def test_an_inline_extension_is_served_with_no_ninja_and_no_compiler_and_an_edit_is_stale(project, tmp_path):
    project.write("my_ext.py", LIBRARY)
    project.manifest('- {name: inline, call: "my_ext:answer", capture: {TORCH_EXTENSIONS_DIR: "*.so"}}', "sm_90")
    assert not project.build()["warnings"]
    env = {"PATH": "/nowhere", "CXX": "/nowhere/g++", "TMPDIR": str(tmp_path)}
    served, source, flag = project.served(PROGRAM, "--allow-host-code", env=env).stdout.splitlines()
    assert served == "42"
    assert source.startswith("StaleKernelError TORCH_EXTENSIONS_DIR/inline is stale: main.cpp changed")
    assert "the command now has -DVALUE=22 and lacks -DVALUE=21" in flag


@pytest.mark.slow
def test_nvcc_gives_the_same_bytes_twice_and_a_cubin_of_an_earlier_minor_version_serves(project):
    project.write("one.cu", "__global__ void one(int *x) { *x = 1; }")
    project.write(
        "ops.py",
        """
        import os

        def build():
            os.system(f"nvcc -c -arch=sm_80 one.cu -o $OPS_DIR/one.o")
    """,
    )
    project.manifest('- {name: one, call: "ops:build", capture: {OPS_DIR: "*.o"}}', "sm_89")
    (variant,) = project.build()["variants"]
    assert variant["resources"]["registers"] > 0
    project.run("reproduce", "demo.yaml")
