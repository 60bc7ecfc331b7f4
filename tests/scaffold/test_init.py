import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml
from jsonschema import Draft7Validator

from build_farm import UsageError, api
from tests.support.assembly import assemble

LIBRARY = """
@triton.jit
def fetch(table, at, inside):
    return tl.load(table + at, mask=inside)

@triton.autotune([triton.Config({"TILE": 64}), triton.Config({"TILE": 128})], key=["n"])
@triton.heuristics({"EVEN": lambda given: given["n"] % 128 == 0})
@triton.jit
def gather(source, picks, out, n, alpha, TILE: tl.constexpr, EVEN: tl.constexpr, KIND: tl.constexpr, ON: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    values = fetch(source, tl.load(picks + at), at < n)
    where = out + at
    if EVEN or ON:
        tl.store(where, values.to(KIND) * alpha)

@triton.jit
def wide(x, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 64)

@triton.jit
def hopeless(x):
    tl.static_assert(False, "never\\x1b\\x85- name: injected")

def launch(x, n: int):
    wide[(n,)](x, 128)
"""


def test_init_writes_a_manifest_that_builds_from_any_folder(project):
    project.write("lib/__init__.py", "")
    project.write("lib/broken.py", "import missing_dependency")
    project.kernels(LIBRARY, "lib/ops.py")
    made = project.json("init", "lib", "--target", "gfx950", "--to", "deep/lib.yaml")
    assert (made["entries"], set(made["left_out"])) == (["gather", "wide"], {"hopeless", "lib.broken"})
    text = (project.folder / "deep/lib.yaml").read_text()
    manifest = yaml.safe_load(text)
    Draft7Validator(json.loads((project.folder / made["schema"]).read_text())).validate(manifest)
    gather, wide = manifest["kernels"]
    assert gather["signature"] == {
        "source": "*fp32:16",
        "picks": "*i32:16",
        "out": "*fp32:16",
        "n": "i32",
        "alpha": "fp32",
    }
    assert gather["matrix"] == {"EVEN": [False], "KIND": [{"dtype": "fp32"}], "ON": [False]}
    assert wide["matrix"] == {"BLOCK": [128]} and "#   call: 'lib.ops:launch'" in text
    report = project.json("build", "deep/lib.yaml", "-j1")
    assert {variant["config"].get("TILE") for variant in report["variants"]} == {64, 128, None}


@pytest.mark.parametrize(
    ("module", "options", "said"),
    [
        ("ops", {}, "ops.yaml already exists"),
        ("ops:scale", {}, "invalid module name"),
        ("json", {"targets": ["gfx924"]}, "did you mean `gfx942`?"),
        ("json", {"python_path": ["nowhere"]}, "no such folder"),
        ("op.py", {}, "(?s)did you mean `ops.py`.*module folders from --python-path"),
        ("ops.py", {"to": "new.yaml"}, "ZeroDivisionError: division by zero .at .*ops.py:1"),
    ],
)
def test_init_refuses_bad_input_and_writes_nothing(project, monkeypatch, module, options, said):
    monkeypatch.chdir(project.folder)
    project.write("ops.py", "1 / 0")
    project.write("ops.yaml", "mine")
    with pytest.raises(UsageError, match=said):
        api.init(module, **options)
    assert {path.name: path.read_text() for path in project.folder.iterdir()} == {"ops.py": "1 / 0", "ops.yaml": "mine"}


def variant_on(built, target):
    return next(variant for variant in built.report["variants"] if variant["target"] == target)


def test_show_gives_one_variants_launch_data_and_sass(built):
    variant = variant_on(built, "sm_90")
    result = built.json("show", "demo", variant["id"])
    (shown,) = result["variants"]
    assert (shown["digest"], shown["config"], shown["launch"]["symbol"]) == (variant["digest"], {"BLOCK": 64}, "scale")
    assert shown["arguments"] == [
        {"name": "x", "type": "*fp32:16", "offset": 0},
        {"name": "n", "type": "i32", "offset": 8},
    ]
    assert "STG.E" in result["assembly"] and "STG.E" in built.run("show", "demo", variant["digest"][7:15]).stdout
    listed = built.run("show", "demo", "scale", "--target", "sm_90", expect=2).stderr
    assert "has 2 code objects" in listed and f"{variant['digest'][7:19]}  sm_90  BLOCK=64" in listed


def test_show_gives_amd_assembly_or_says_what_to_install(built, monkeypatch):
    word = variant_on(built, "gfx942")["digest"]
    result = api.show_variant("demo", word, store=built.store)
    has_llvm = shutil.which("llvm-objdump-22")
    monkeypatch.setenv("PATH", str(built.folder))
    monkeypatch.setenv("ROCM_PATH", str(built.folder))
    assert "apt install llvm-22" in api.show_variant("demo", word, store=built.store).no_assembly
    if not has_llvm:
        pytest.skip("needs Debian's llvm-22")
    assert "buffer_store_dword" in result.assembly and "s_endpgm" in result.assembly


def test_show_and_diff_read_prebuilt_objects_too(project):
    project.manifest("- {name: asm, objects: copy.co}")
    for tag, lds in (("old", 0), ("new", 40_000)):
        assemble(project.folder / "copy.co", "gfx942", "copy", lds=lds)
        api.build(project.folder / "demo.yaml", store=project.store, tag=tag, jobs=1)
    (change,) = api.diff("demo:old", "demo:new", store=project.store).changes
    assert (list(map(str, change.causes)), change.new.built.resources.lds_bytes) == (["source: copy.co:copy"], 40_000)
    (shown,) = project.json("show", "demo", "asm")["variants"]
    offsets = [argument["offset"] for argument in shown["arguments"]]
    assert offsets[0] == 0 and set(offsets) < set(shown["launch"]["offsets"])


ASKING = {
    "bash": """
source <(build-farm completion bash)
for line in "$@"; do
  read -a COMP_WORDS <<< "$line"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) COMPREPLY=()
  _build_farm_completion build-farm; echo "${COMPREPLY[*]}"
done""",
    "fish": "build-farm completion fish | source; for line in $argv; echo (complete -C $line | cut -f1); end",
}


@pytest.mark.parametrize("shell", ASKING)
def test_a_shell_completes_commands_flags_targets_and_refs(built, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    built.store.rename(built.folder / "other")
    lines = ["dif", "diff --fail-on-s", "build --target gfx94", "show --store other de"]
    script_name = ["bash"] if shell == "bash" else []
    command = [shell, "-c", ASKING[shell], *script_name, *(f"build-farm {line}" for line in lines)]
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", "HOME": str(built.folder)}
    done = subprocess.run(command, cwd=built.folder, env=env, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["diff", "--fail-on-spills", "gfx942", "demo"], done.stderr
