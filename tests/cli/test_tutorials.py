"""Each `sh` block of a tutorial is run, and prints every line of the `text` block that follows it."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.project import REPOSITORY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["edit", "ci", "deploy"])
def test_a_tutorial_does_what_it_says(name, project, tmp_path, hip):
    page = (REPOSITORY / f"docs/guides/tutorial-{name}.md").read_text()
    steps = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", page, re.S)
    assert len(steps) == page.count("```sh") > 3 and sum(bool(said) for _, said in steps) == page.count("```text")
    env = {key: value for key, value in os.environ.items() if key != "BUILD_FARM_STORE"}
    env |= {"EXAMPLES": f"{REPOSITORY}/manifests/kernels", "PATH": f"{os.path.dirname(sys.executable)}:{env['PATH']}"}
    exported = tmp_path / "exported.sh"
    exported.touch()
    for commands, said in steps:
        script = f". {exported}\ntrap 'export -p > {exported}' EXIT\nexec 2>&1\n{commands}"
        done = subprocess.run(["bash", "-ec", script], cwd=project.folder, env=env, capture_output=True, text=True)
        expected = re.search(r"# exits with (\d+)\n$", commands)
        assert done.returncode == (int(expected[1]) if expected else 0), commands + done.stdout
        assert [line for line in said.splitlines() if line not in done.stdout.splitlines()] == [], done.stdout
    assert len(hip.launches()) == (name == "deploy")
