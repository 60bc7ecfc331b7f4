import json

import pytest

from tests.support.project import Project

# It holds a row in registers across a sum, so a wide one spills where `waves_per_eu` leaves few.
NORM = """
@triton.jit
def norm(x, n, BLOCK: tl.constexpr, NOTE: tl.constexpr = None):
    tl.static_assert(NOTE is None, NOTE or "")
    at = tl.arange(0, BLOCK)
    row = tl.load(x + at, mask=at < n)
    tl.store(x + at, row / tl.sum(row), mask=at < n)
"""
ENTRIES = """
- name: tuned
  kernel: ops:norm
  signature: {x: "*fp32:16:small", n: "i32:16"}
  tables: NORM-N=64.json
- name: listed
  kernel: ops:norm
  signature: {x: "*fp16:16:small", n: i32}
  matrix: {BLOCK: [64, 128]}
- name: steady
  kernel: ops:norm
  signature: {x: "*bf16:16:small", n: i32}
  matrix: {BLOCK: [64]}
"""
# It tries to end a script, a comment, CDATA, a code span, a fence and a table cell, and to start a CI command.
HOSTILE = (
    '</script><img src=x onerror="document.title=1"><!-- ]]> &amp; ``` | [a](b) @all %0A \x1b\ufffe\n::error::boo\n'
)


def table(**buckets):
    """A bucket on each line, from line 2."""
    rows = {name: {"num_warps": 4, "waves_per_eu": 0} | row for name, row in buckets.items()}
    return "{\n" + ",\n".join(f'"{name}": {json.dumps(row)}' for name, row in rows.items()) + "\n}"


@pytest.fixture(scope="session")
def edited(tmp_path_factory):
    """`demo:v1`, and `demo` after a tuning change. `plan` is what was foreseen for that, and `report` what it did."""
    project = Project(tmp_path_factory.mktemp("edited"))
    project.kernels(NORM)
    project.manifest(ENTRIES)
    sizes = {"M_LEQ_16": 64, "M_LEQ_64": 128, "M_LEQ_512": 256, "any": 512}
    project.write("NORM-N=64.json", table(**{bucket: {"BLOCK": size} for bucket, size in sizes.items()}))
    project.build("--tag", "v1", "-j1")
    spilling = {"BLOCK": 4096, "num_warps": 1, "waves_per_eu": 8}
    project.write("NORM-N=64.json", table(M_LEQ_16={"BLOCK": 128}, M_LEQ_64={"BLOCK": 128}, M_LEQ_512=spilling))
    project.edit("demo.yaml", "[64, 128]", "[64, 256]")
    project.plan = project.json("plan", "demo.yaml")
    project.report = project.build("-j1", "--html", "report.html")
    return project


@pytest.fixture(scope="session")
def failed(tmp_path_factory):
    """A build in GitHub Actions, in which a table's cell makes a kernel fail with hostile words."""
    project = Project(tmp_path_factory.mktemp("failed") / "kernels")
    project.hostile, project.table = HOSTILE, "a,<b>`|:-N=64.json"
    project.kernels(NORM)
    rows = {"M_LEQ_16": {"BLOCK": 64}, "M_LEQ_64": {"BLOCK": 64, "NOTE": HOSTILE}, "M_LEQ_512": {"BLOCK": 100}}
    project.write(project.table, table(**rows, M_LEQ_7={"BLOCK": 64}, any={"BLOCK": 128}))
    entry = ENTRIES.partition("- name: listed")[0].replace("NORM-N=64.json", f'"{project.table}"')
    project.manifest(f"{entry}  known_failures: {{BLOCK: 100}}\n")
    project.write("summary.md", "An earlier step's.\n\n")
    env = {
        "GITHUB_ACTIONS": "true",
        "GITHUB_WORKSPACE": str(project.folder.parent),
        "GITHUB_STEP_SUMMARY": "summary.md",
    }
    reports = ("--json", "--junit", "out/junit.xml", "--html", "out/report.html")
    project.done = project.run("build", "demo.yaml", "-j1", *reports, env=env, expect=1)
    return project
