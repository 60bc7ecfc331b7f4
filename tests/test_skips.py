"""CI's rule that only GPU tests may skip."""

import re

from tests.support.project import REPOSITORY

TESTS = """
import pytest

def test_skips_while_running():
    pytest.skip("needs a tool")

@pytest.mark.skipif(True, reason="needs a tool")
def test_is_marked_to_skip(): ...

@pytest.mark.gpu
def test_needs_a_gpu():
    pytest.skip("needs a GPU")

@pytest.mark.xfail(strict=True, reason="a bug in the compiler")
def test_is_expected_to_fail():
    raise RuntimeError
"""


def test_forbid_skips_fails_every_skip_but_those_of_gpu_tests(project):
    project.write("pytest.ini", "[pytest]\nmarkers = gpu")
    project.write("test_functions.py", TESTS)
    project.write("test_module.py", "import pytest\npytest.importorskip('not_installed')")
    options = {
        "program": ["-m", "pytest", "-p", "tests.support.skips", "--continue-on-collection-errors"],
        "env": {"PYTHONPATH": str(REPOSITORY), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    }
    assert "4 skipped, 1 xfailed" in project.run(**options).stdout
    output = project.run("--forbid-skips", expect=1, **options).stdout
    assert set(re.findall(r"^(?:FAILED|ERROR) (\S+)", output, re.MULTILINE)) == {
        "test_functions.py::test_skips_while_running",
        "test_functions.py::test_is_marked_to_skip",
        "test_module.py",
    }
    assert "needs a tool" in output and "1 skipped, 1 xfailed" in output
