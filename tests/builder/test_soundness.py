"""A green build holds the code of its own sources: whatever the cache has, and whatever other entries do."""

import os

import pytest

from tests.support.project import statuses

pytestmark = pytest.mark.triton

STORES = "@triton.jit\ndef put(x):\n    tl.store(x, {})\n"
PUT = '- {name: put, kernel: "ops:put", signature: {x: "*i32:16:small"}%s}\n'


def digests(report):
    return {(variant["name"], variant["target"]): variant["digest"] for variant in report["variants"]}


def test_a_change_that_no_identity_can_see_is_found_in_the_ir(project):
    reads = "@triton.constexpr_function\ndef gain():\n    return int(open(__file__[:-2] + 'txt').read().split()[0])\n"
    project.kernels(reads + STORES.format("gain()"))
    project.manifest(PUT % "")
    project.write("ops.txt", "2")
    first = project.build()
    project.write("ops.txt", "2 and a remark")
    assert statuses(same := project.build()) == {"put": "cached"} and same["releases"] == first["releases"]
    project.write("ops.txt", "3")
    assert statuses(other := project.build()) == {"put": "built"} and digests(other) != digests(first)


def test_a_plan_is_made_again_when_a_timestamp_that_it_read_changes_or_a_folder_becomes_a_package(project):
    newest = "int(max(pathlib.Path(__file__).with_name('tables').iterdir(), key=os.path.getmtime).name)"
    constant = f"import os, pathlib, site_data\nGAIN = tl.constexpr({newest} + getattr(site_data, 'BIAS', 0))\n"
    project.kernels(constant + STORES.format("GAIN"))
    project.manifest(PUT % "")
    project.write("site_data/unused.py", "")
    older, newer = (project.write(f"tables/{name}", "") for name in (2, 3))
    os.utime(older, (0, 0))
    seen = [digests(project.build())]
    os.utime(newer, (0, 0))
    os.utime(older, (9, 9))
    seen.append(digests(project.build()))
    project.write("site_data/__init__.py", "BIAS = 5")
    assert digests(project.build()) not in seen and seen[0] != seen[1]


def test_a_cache_segment_under_another_key_is_not_used(project):
    project.kernels(STORES.format(1))
    project.manifest(PUT % "", targets="gfx942, gfx950")
    right = project.build("--cache", "shared")
    first, second = (project.folder / "shared/cache").iterdir()
    spare = first.rename(project.folder / "spare")
    second.rename(first)
    spare.rename(second)
    assert project.build("--cache", "shared", "--store", "fresh")["releases"] == right["releases"]


def test_the_settings_and_patches_of_one_entry_never_reach_another(project):
    host = "def host(x):\n    put[(1,)](x)\n"
    host += "def rebinds(x):\n    globals()['GAIN'] = tl.constexpr(9)\n    host(x)\n"
    project.kernels("GAIN = tl.constexpr(1)\n" + STORES.format("GAIN") + host)
    meddler = "import ops\nops.GAIN = tl.constexpr(7)\ndef host(x):\n    triton.knobs.amd.use_buffer_ops = False\n"
    project.kernels(meddler + "    ops.host(x)\n", "meddler.py")
    traced = '- {name: %s, call: "%s:host", args: ["i32[4]"]}\n'
    project.manifest(PUT % "" + traced % ("plain", "ops"))
    alone = digests(project.build("-j1", "--store", "alone"))
    same_module = (traced % ("b", "ops")).replace(":host", ":rebinds")
    project.manifest(traced % ("a", "meddler") + same_module + PUT % "" + traced % ("plain", "ops"))
    together = digests(project.build("-j1"))
    assert len({together.pop(("a", "gfx942")), together.pop(("b", "gfx942")), *alone.values()}) == 3
    assert together == alone


def test_entries_that_differ_in_a_setting_both_reach_the_release(project):
    project.kernels(STORES.format(1).replace("(x, ", "(x + tl.arange(0, 64), "))
    project.write("no_buffers.py", "import os\nos.environ['AMDGCN_USE_BUFFER_OPS'] = '0'")
    project.manifest(PUT % "" + (PUT % ", setup: no_buffers").replace("name: put", "name: other"))
    built = digests(project.build())
    assert len(set(built.values())) == 2
    assert digests(project.json("show", "demo")) == built


def test_two_binaries_for_one_key_are_an_error(project):
    project.kernels(STORES.format("tl.abs(tl.load(x))"))
    project.write(
        "patched.py",
        "from triton.language import semantic\nkind = semantic.TritonSemantic\nload = kind.load\n"
        "kind.load = lambda self, *a, **k: self.add(load(self, *a, **k), self.to_tensor(1), False)\n",
    )
    project.manifest(PUT % "" + (PUT % ", setup: patched").replace("name: put", "name: other"))
    (problem,) = project.build(expect=2)["error"]["problems"]
    assert problem["code"] == "conflict" and "give different code for one variant of put on gfx942" in problem["cause"]
    assert not (project.store / "refs").exists() or not list((project.store / "refs").iterdir())
