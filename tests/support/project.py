"""A user's folder, and the command line run inside it."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
HEADER = "import triton\nimport triton.language as tl\n"

SCALE = """
@triton.jit
def scale(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, mask=at < n) * 2, mask=at < n)
"""
SCALE_ENTRY = """
- name: scale
  kernel: ops:scale
  signature: {x: "*fp32:16:small", n: i32}
  matrix: {BLOCK: [64, 128]}
"""
# No identity sees what `limit.txt` holds: only the IR does.
READS_A_FILE = """
@triton.constexpr_function
def limit():
    with open("limit.txt") as file:
        return int(file.read())

@triton.jit
def fill(x, N: tl.constexpr):
    tl.static_assert(N <= limit(), "N is too large")
    tl.store(x, limit() if N == 1 else N)
"""

# The start of a script that launches the kernels of `ops`, and prints each of our errors.
PRELUDE = """
import build_farm, ops, triton
from fake import Tensor

def attempt(launch, *arguments, **keywords):
    try:
        launch(*arguments, **keywords)
    except build_farm.BuildFarmError as error:
        print(type(error).__name__, error)
"""


class Project:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.store = self.folder / "artifacts"

    def copied_from(self, built):
        """Take over the files and the build report of a project that several tests share."""
        shutil.copytree(built.folder, self.folder, dirs_exist_ok=True)
        self.report = built.report
        return self

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def kernels(self, text, name="ops.py"):
        return self.write(name, HEADER + textwrap.dedent(text))

    def manifest(self, entries, targets="gfx942", name="demo", file="demo.yaml", top=""):
        """The first entry starts on line 6, plus the lines of `top`."""
        head = f"version: 1\nname: {name}\ntargets: [{targets}]\npython_path: [.]\n{top}kernels:\n"
        return self.write(file, head + textwrap.dedent(entries).lstrip("\n"))

    def edit(self, name, old, new):
        path = self.folder / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def start(self, *arguments, env=None, program=("-m", "build_farm"), prefix=(), **options):
        inherited = {name: value for name, value in os.environ.items() if name != "BUILD_FARM_STORE"}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        command = [*prefix, sys.executable, *program, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=inherited | (env or {}), **options)

    def run(self, *arguments, expect=0, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(timeout=300)
        assert process.returncode == expect, out + err
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def python(self, script, *arguments, **options):
        return self.run(*arguments, program=[self.write("script.py", script)], **options)

    def served(self, script, *options, refs=("demo",), **keywords):
        """Run a script under `build-farm run`, where any use of a compiler would fail or leave a trace."""
        cache = self.folder / "triton-cache"
        env = {"TRITON_CACHE_DIR": str(cache), "CC": "/nowhere/cc"} | keywords.pop("env", {})
        done = self.run(
            "run", *refs, *options, "--", sys.executable, self.write("script.py", script), env=env, **keywords
        )
        assert not cache.exists()
        return done

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def build(self, *arguments, **options):
        return self.json("build", "demo.yaml", *arguments, **options)

    def problems(self, *manifests):
        problems = self.json("plan", *(manifests or ["demo.yaml"]), expect=2)["error"]["problems"]
        return [f"{problem['line']}: {problem['cause']} | {problem['remedy']}" for problem in problems]


def statuses(report):
    """Each entry's status in a build report, such as `built` or `built+cached`."""
    by_name = {}
    for variant in report["variants"]:
        by_name.setdefault(variant["name"], set()).add(variant["status"])
    return {name: "+".join(sorted(kinds)) for name, kinds in by_name.items()}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.02)
    return result
