"""What a build spares itself: stages whose input it has seen, and a compiler that it does not need."""

import json

import pytest

from build_farm import api
from build_farm.workers import pool

NAMED = """
def symbol(kernel):
    return f"scale_LABEL_{kernel.constants['LABEL']}"

@triton.jit(repr=symbol)
def scale(x, n, LABEL: tl.constexpr, UNUSED: tl.constexpr, NEGATE: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    value = tl.load(x + at, mask=at < n)
    if NEGATE:
        value = 1 - value
    tl.store(x + at, value * 2, mask=at < n)
"""
ENTRY = """
- name: scale
  kernel: ops:scale
  signature: {x: "*fp32:16:small", n: i32}
  matrix: {LABEL: [1, 22], UNUSED: [0, 1], NEGATE: [false, true]}
"""
PLAIN = """
import hashlib, json, sys, triton, ops
from triton.backends.compiler import GPUTarget
for target, config in json.loads(sys.argv[1]):
    amd = target == "gfx942"
    hints = {(0,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * amd}
    signature = {"x": "*fp32", "n": "i32"} | dict.fromkeys(config, "constexpr")
    source = triton.compiler.ASTSource(ops.scale, signature, config, hints)
    compiled = triton.compile(source, GPUTarget("hip", target, 64) if amd else GPUTarget("cuda", 90, 32))
    print("sha256:" + hashlib.sha256(compiled.kernel).hexdigest())
"""


@pytest.mark.triton
def test_variants_that_reach_the_same_ir_share_stages_and_keep_tritons_bytes(project):
    project.kernels(NAMED)
    project.manifest(ENTRY, targets="gfx942, sm_90")
    report = project.build("-j", "1")
    assert (len(report["variants"]), report["compiled"]) == (16, 8)
    asked = json.dumps([(variant["target"], variant["config"]) for variant in report["variants"]])
    env = {"TRITON_DISABLE_LINE_INFO": "1", "TRITON_CACHE_DIR": str(project.folder / "cache")}
    assert project.python(PLAIN, asked, env=env).stdout.split() == [variant["digest"] for variant in report["variants"]]

    project.edit("ops.py", "1 - value", "2 - value")
    edited = project.build("-j", "1")
    assert (edited["compiled"], {variant["status"] for variant in edited["variants"]}) == (4, {"built"})
    assert project.build("--store", "fresh")["releases"] == edited["releases"] != report["releases"]
    project.run("verify")


def test_a_build_with_nothing_to_do_starts_no_compiler_and_still_sees_every_edit(project, monkeypatch):
    def build():
        started.clear()
        result = api.build(project.folder / "demo.yaml", store=project.store, jobs=1)
        return bool(started), result.compiled, result.releases["demo"]

    started, zygote = [], pool.Zygote
    monkeypatch.setattr(pool, "Zygote", lambda *arguments: started.append(1) or zygote(*arguments))
    project.write("factor.txt", "2")
    project.kernels("""
import os
FACTOR = tl.constexpr(int(open("override.txt" if os.path.exists("override.txt") else "factor.txt").read()))

@triton.jit
def fill(x):
    tl.store(x, FACTOR)
""")
    project.manifest('- {name: fill, kernel: "ops:fill", signature: {x: "*i32"}}', targets="sm_90")
    first = build()
    assert first[:2] == (True, 1) and build() == (False, 0, first[2])
    for name, text in (("factor.txt", "3"), ("override.txt", "4")):
        project.write(name, text)
        assert build()[:2] == (True, 1)
    # A package now hides the module of the same name.
    project.kernels("@triton.jit\ndef fill(x):\n    tl.store(x, 5)", "ops/__init__.py")
    assert build()[:2] == (True, 1)


def test_a_link_that_is_turned_and_a_variable_that_the_library_sets_are_edits_too(project):
    def release():
        return api.build(project.folder / "demo.yaml", store=project.store, jobs=1).releases["demo"]

    for number in "12":
        project.write(f"v{number}/add.txt", number)
    (project.folder / "tuned").symlink_to("v1")
    project.kernels("""
import os, pathlib
ADD = tl.constexpr(int((pathlib.Path("tuned").resolve() / "add.txt").read_text()))

@triton.jit
def add(x):
    at = tl.arange(0, 256)
    tl.store(x + at, tl.load(x + at) + ADD)
""")
    project.manifest('- {name: add, kernel: "ops:add", signature: {x: "*i32:16:small"}}')
    first = release()
    (project.folder / "tuned").unlink()
    (project.folder / "tuned").symlink_to("v2")
    second = release()
    project.edit("ops.py", "ADD = ", "os.environ['AMDGCN_USE_BUFFER_OPS'] = '0'\nADD = ")
    assert len({first, second, release()}) == 3
